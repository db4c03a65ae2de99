// AVX2 with FMA: 12 of the 16 registers hold sums.

#define LANES 8
#define PANEL_VECTORS 2
#include "../types.h"

// As assembly, since compilers move the additions apart from the products and then spill the sums.
INLINE Ints add_products(Ints sum, Ints a, Ints b) {
  Ints products;
  __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(a), "x"(b));
  return sum;
}

// int8, as in portable.h. A lane holds two sums of int16, which may wrap on the way.
#define BYTE_OFFSET 128
INLINE Ints add_byte_products(Ints sum, Ints a, Ints b) {
  Ints products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(a), "x"(b));
  return sum;
}
INLINE Ints byte_total(Ints sum) {
  __asm__("vpmaddwd %1, %0, %0" : "+x"(sum) : "x"(0x10001 + (Ints){0}));
  return sum;
}

// Keeps the compiler from moving loads ahead in an unrolled loop, for which no register is left.
#define IN_ORDER(sum) __asm__ volatile("" : "+x"(sum) : : "memory")
