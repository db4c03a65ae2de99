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
