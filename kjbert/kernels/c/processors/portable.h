// Any processor: the compiler maps these vectors to the instructions that it has. This header also
// documents what the others must define.

#ifndef LANES  // The tests also build this header with the vector sizes of AVX-512.
#define LANES 4
#define PANEL_VECTORS 2  // The matmul keeps six times this many vectors of sums in registers.
#endif
#include "../types.h"

// Each lane of `a` and `b` holds two int16. Adds their two products to that lane of `sum`.
INLINE Ints add_int16_products(Ints sum, Ints a, Ints b) {
  Ints low_a = (Ints)((Bits)a << 16) >> 16, low_b = (Ints)((Bits)b << 16) >> 16;
  return (Ints)((Bits)sum + (Bits)(low_a * low_b) + (Bits)((a >> 16) * (b >> 16)));
}

// Each lane of `a` and `b` holds four int8, and those of `a` have INT8_OFFSET added. Adds their four
// products to `sum`, which is in the processor's own form until `int8_total` makes it an int32.
#define INT8_OFFSET 0
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));
INLINE Ints add_int8_products(Ints sum, Ints a, Ints b) {
  Shorts low_a = (Shorts)((UnsignedShorts)a << 8) >> 8, low_b = (Shorts)((UnsignedShorts)b << 8) >> 8;
  return (Ints)((Shorts)sum + low_a * low_b + ((Shorts)a >> 8) * ((Shorts)b >> 8));
}
INLINE Ints int8_total(Ints sum) { return ((Ints)((Bits)sum << 16) >> 16) + (sum >> 16); }
