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
