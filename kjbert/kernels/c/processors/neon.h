// NEON, with or without the dot product of ARMv8.2: 24 of the 32 registers hold sums. portable.h
// says what these functions compute.

#include <arm_neon.h>

#define LANES 4
#define PANEL_VECTORS 4
#include "../types.h"

// NEON has no instruction for this, so it is slower than float32.
INLINE Ints add_int16_products(Ints sum, Ints a, Ints b) {
  int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y));
  return (Ints)vaddq_s32((int32x4_t)sum, vpaddq_s32(low, vmull_high_s16(x, y)));
}
#define INT16_IS_SLOW true

#define INT8_OFFSET 0
#ifdef __ARM_FEATURE_DOTPROD
INLINE Ints add_int8_products(Ints sum, Ints a, Ints b) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)b, (int8x16_t)a);
}
INLINE Ints int8_total(Ints sum) { return sum; }
#else
// A lane holds two int16 sums: one of bytes 0 and 1, and one of bytes 2 and 3.
INLINE Ints add_int8_products(Ints sum, Ints a, Ints b) {
  int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
  int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(y));
  return (Ints)vaddq_s16((int16x8_t)sum, vpaddq_s16(low, vmull_high_s8(x, y)));
}
INLINE Ints int8_total(Ints sum) { return (Ints)vpaddlq_s16((int16x8_t)sum); }
#endif
