// AVX-512, with or without VNNI: 24 of the 32 registers hold sums. portable.h says what these
// functions compute, and avx2.h why they are assembly.

#define LANES 16
#define PANEL_VECTORS 4
#include "../types.h"

INLINE Ints add_int16_products(Ints sum, Ints a, Ints b) {
#ifdef __AVX512VNNI__
  __asm__("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  Ints products;
  __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
#endif
  return sum;
}

#define INT8_OFFSET 128
INLINE Ints add_int8_products(Ints sum, Ints a, Ints b) {
#ifdef __AVX512VNNI__
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  Ints products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
#endif
  return sum;
}
INLINE Ints int8_total(Ints sum) {
#ifndef __AVX512VNNI__
  __asm__("vpmaddwd %1, %0, %0" : "+v"(sum) : "v"(0x10001 + (Ints){0}));
#endif
  return sum;
}

// Intel's AMX, for amx.c. Every processor that has it also has VNNI.
#if defined(__AVX512VNNI__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

#define AMX_IS_BUILT true

// Linux grants the tile registers on request, where the processor has them.
INLINE bool request_amx(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

#define AMX_CONFIGURE(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes))
#define AMX_RELEASE() __asm__ volatile("tilerelease")
#define AMX_LOAD(hint, tile, from, row_bytes) \
  __asm__ volatile("tileloadd" #hint " (%0,%1), %%tmm" #tile ::"r"(from), "r"((long)(row_bytes)) : "memory")
#define AMX_MULTIPLY(kind, sum, a, b) __asm__ volatile("tdpb" #kind " %tmm" #b ", %tmm" #a ", %tmm" #sum)
#define AMX_STORE_AND_ZERO(tile, to) \
  __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1); tilezero %%tmm" #tile ::"r"(to), "r"(64L) : "memory")
#endif
