// AVX2 with FMA: 12 of the 16 registers hold sums. portable.h says what these functions compute.

#define LANES 8
#define PANEL_VECTORS 2
#include "../types.h"

// This is assembly because compilers move the additions away from the products, and then run out of
// registers for the sums.
INLINE Ints add_int16_products(Ints sum, Ints a, Ints b) {
  Ints products;
  __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(a), "x"(b));
  return sum;
}

// x86 multiplies unsigned by signed bytes. A lane holds two int16 sums, which may wrap on the way.
#define INT8_OFFSET 128
INLINE Ints add_int8_products(Ints sum, Ints a, Ints b) {
  Ints products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(a), "x"(b));
  return sum;
}
INLINE Ints int8_total(Ints sum) {
  __asm__("vpmaddwd %1, %0, %0" : "+x"(sum) : "x"(0x10001 + (Ints){0}));
  return sum;
}

// Keeps the compiler from moving loads ahead in an unrolled loop, for which no register is left.
#define IN_ORDER(sum) __asm__ volatile("" : "+x"(sum) : : "memory")
