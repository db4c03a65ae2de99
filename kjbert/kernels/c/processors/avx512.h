// AVX-512, with or without VNNI: 24 of the 32 registers hold sums.

#define LANES 16
#define PANEL_VECTORS 4
#include "../types.h"

// As assembly, for the reason in avx2.h.
INLINE Ints add_products(Ints sum, Ints a, Ints b) {
#ifdef __AVX512VNNI__
  __asm__("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  Ints products;
  __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
#endif
  return sum;
}

// int8, as in portable.h, and without VNNI as in avx2.h.
#define BYTE_OFFSET 128
INLINE Ints add_byte_products(Ints sum, Ints a, Ints b) {
#ifdef __AVX512VNNI__
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  Ints products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
#endif
  return sum;
}
INLINE Ints byte_total(Ints sum) {
#ifndef __AVX512VNNI__
  __asm__("vpmaddwd %1, %0, %0" : "+v"(sum) : "v"(0x10001 + (Ints){0}));
#endif
  return sum;
}
