// What a program needs beside the other kernels, and training leaves to XLA.

#include "rows.h"

#define EACH_VECTOR(name, expression)                                                          \
  KERNEL(name) {                                                                               \
    const float *a = in(call, 1), *b = in(call, call->argument_count - 1);                     \
    for (long i = 0, left = real_rows(call) * width_of(result(call, 0)); left > 0; i += LANES, left -= LANES) { \
      __attribute__((unused)) Floats x = load(a + i, left), y = load(b + i, left);             \
      store((float *)out(call, 0) + i, expression, left);                                      \
    }                                                                                          \
  }

INLINE Floats hyperbolic_tangent(Floats x) {
  Floats small = exponential(-2 * __builtin_elementwise_abs(x)), size = (1 - small) / (1 + small);
  return choose(x < 0, -size, size);
}

// rows, x, y -> x + y
EACH_VECTOR(add, x + y)
// rows, x -> y
EACH_VECTOR(tanh, hyperbolic_tangent(x))
EACH_VECTOR(relu, only(~(x < 0), x))

// runs, starts, x -> the mean of the rows from each start to the next
KERNEL(mean_of_runs) {
  long width = width_of(result(call, 0));
  const int32_t *starts = in(call, 1);
  const float *x = in(call, 2);
  for (long i = 0; i < real_rows(call); i++) {
    float *mean = memset((float *)out(call, 0) + i * width, 0, 4 * width);
    for (long row = starts[i]; row < starts[i + 1]; row++) add_rows(mean, x + row * width, NULL, 1, width, 0);
    for (long j = 0; j < width; j++) mean[j] /= starts[i + 1] - starts[i];
  }
}
