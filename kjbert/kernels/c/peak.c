// The microkernel's arithmetic on registers alone: what a core could do at most, for the benchmark.

#include "call.h"
#include "matmul.h"

INLINE Floats repeated(bool int16, long repeats, float seed) {
  Floats sums[ROWS * PANEL_VECTORS], factor = all(seed), total = {0};
  UNROLLED for (int i = 0; i < ROWS * PANEL_VECTORS; i++) sums[i] = all(i);
  for (long n = 0; n < repeats; n++) {
    UNROLLED for (int i = 0; i < ROWS * PANEL_VECTORS; i++) {
      Floats other = sums[(i + 1) % (ROWS * PANEL_VECTORS)];  // so that no product is a constant
      sums[i] = int16 ? (Floats)add_products((Ints)sums[i], (Ints)other, (Ints)factor)
                      : sums[i] + other * factor;
    }
  }
  UNROLLED for (int i = 0; i < ROWS * PANEL_VECTORS; i++) total += sums[i];
  return total;
}

// -> the operations of one repeat
KERNEL(peak) {
  long repeats = attribute(call, "repeats");
  bool int16 = attribute(call, "int16");
  volatile float used = 0;
  used = sum_of(int16 ? repeated(true, repeats, used) : repeated(false, repeats, used));
  *(float *)out(call, 0) = 2 * ROWS * PANEL << int16;
}
