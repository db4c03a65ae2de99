// Any processor: the compiler maps these vectors to what it has.

#ifndef LANES  // the tests also build it as wide as AVX-512, for machines without that
#define LANES 4
#define PANEL_VECTORS 2
#endif
#include "../types.h"

// Each lane of `a` and `b` holds two int16. Adds their two products to the lane of `sum`.
INLINE Ints add_products(Ints sum, Ints a, Ints b) {
  Ints low_a = (Ints)((Bits)a << 16) >> 16, low_b = (Ints)((Bits)b << 16) >> 16;
  return (Ints)((Bits)sum + (Bits)(low_a * low_b) + (Bits)((a >> 16) * (b >> 16)));
}
