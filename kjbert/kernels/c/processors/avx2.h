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
