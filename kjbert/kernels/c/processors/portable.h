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

// Each lane of `a` and `b` holds four int8, those of `a` with BYTE_OFFSET added. Adds their four
// products to a sum that is in the processor's own form until `byte_total` makes it an int32.
#define BYTE_OFFSET 0
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Wrapping __attribute__((vector_size(4 * LANES)));
INLINE Ints add_byte_products(Ints sum, Ints a, Ints b) {
  Shorts low_a = (Shorts)((Wrapping)a << 8) >> 8, low_b = (Shorts)((Wrapping)b << 8) >> 8;
  return (Ints)((Shorts)sum + low_a * low_b + ((Shorts)a >> 8) * ((Shorts)b >> 8));
}
INLINE Ints byte_total(Ints sum) { return ((Ints)((Bits)sum << 16) >> 16) + (sum >> 16); }
