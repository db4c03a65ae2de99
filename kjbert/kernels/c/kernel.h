// What a kernel is given (its arrays, its attributes and its device), and what kernels share.
#pragma once

#include <stdlib.h>

#include "threads.h"
#include "vector.h"

// A matrix of float32 or of 32-bit integers. An array with a row for each token lies once in the
// team's memory, where each device owns a run of its rows. `data` points at this device's first.
typedef struct {
  void *data;
  long rows, width;
  // A gradient is sparse. Where present[i] is 0, row i counts as zeros and its memory holds anything.
  float *present;
  long earlier_rows, team_rows;  // the rows of the devices before this one, and of all devices
} Array;

typedef struct {
  const char *name;
  double value;
} Attribute;

typedef struct {
  const Array *arrays;  // the arguments, and then the results
  const Attribute *attributes;
  long array_count, attribute_count;
  Device *device;
} Call;

// Defines a kernel, which kernels/program.py finds by its name. The comment above each kernel lists
// its arrays in order, as "inputs -> results". dy and dx are the loss's gradients for y and x.
typedef void Kernel(const Call *call);
#define KERNEL(name)             \
  EXPORTED Kernel name##_kernel; \
  void name##_kernel(const Call *call)

double attribute(const Call *call, const char *name);

// In the order of ACTIVATIONS in kernels/recording.py.
typedef enum { IDENTITY, GELU_TANH, GELU_ERF, TANH, RELU } Activation;
void activate(Activation activation, const float *x, long count, float *y);  // y must not overlap x.

INLINE float *row_of(const Array *array, long i) { return (float *)array->data + i * array->width; }
INLINE const int32_t *integers(const Array *array) { return array->data; }

// Returns a view of the rows of all devices. A kernel may read the others' only between two barriers.
INLINE Array of_team(const Array *array) {
  float *present = array->present ? array->present - array->earlier_rows : NULL;
  return (Array){row_of(array, -array->earlier_rows), array->team_rows, array->width, present};
}

// Runs `task` on ranges of the rows of `array`, each large enough to be worth a thread.
INLINE void parallel_for_rows(const Call *call, const Array *array, Task *task) {
  parallel_for(call->device, array->rows, ceil_div(8192, array->width), task, call);
}

// to[i] += factor * x[i], for `count` floats.
INLINE void add_scaled(float *to, const float *x, float factor, long count) {
  for (long i = 0; i < count; i += LANES) {
    store_up_to(to + i, load_up_to(to + i, count - i) + load_up_to(x + i, count - i) * factor, count - i);
  }
}

// Adds a multiple of `x` to row i of a sparse gradient, which is then present.
INLINE void add_to_row(const Array *gradient, long i, const float *x, float factor) {
  if (!gradient->present[i]) memset(row_of(gradient, i), 0, 4 * gradient->width);
  gradient->present[i] = 1;
  add_scaled(row_of(gradient, i), x, factor, gradient->width);
}

// Whether a kernel adds to a weight's gradient, or replaces it. It adds after a batch's first
// micro-batch, and where an earlier kernel has written the gradient of a shared weight.
INLINE bool adds_to_gradient(const Call *call, const Array *micro_batch) {
  return *integers(micro_batch) > 0 || attribute(call, "shared");
}

INLINE float sum_of_squares(const float *x, long count) {
  Floats sums[4] = {0};
  long i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES) {
    UNROLLED for (int j = 0; j < 4; j++) sums[j] += load(x + i + j * LANES) * load(x + i + j * LANES);
  }
  for (; i < count; i += LANES) sums[0] += load_up_to(x + i, count - i) * load_up_to(x + i, count - i);
  return sum_of_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}
