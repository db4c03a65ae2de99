// NEON, as ARMv8.0 has it: 24 of the 32 registers hold sums.

#include <arm_neon.h>

#define LANES 4
#define PANEL_VECTORS 4
#include "../types.h"

// Slower than float32 here. It lets a job that began in int16 go on.
INLINE Ints add_products(Ints sum, Ints a, Ints b) {
  int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y));
  return (Ints)vaddq_s32((int32x4_t)sum, vpaddq_s32(low, vmull_high_s16(x, y)));
}

// int8, as in portable.h. A lane holds two sums of int16: of bytes 0 and 1, and of 2 and 3.
#define BYTE_OFFSET 0
INLINE Ints add_byte_products(Ints sum, Ints a, Ints b) {
  int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
  int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(y));
  return (Ints)vaddq_s16((int16x8_t)sum, vpaddq_s16(low, vmull_high_s8(x, y)));
}
INLINE Ints byte_total(Ints sum) { return (Ints)vpaddlq_s16((int16x8_t)sum); }
