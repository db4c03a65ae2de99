// Chooses the examples that go through the backward pass, and the rows that each dense layer's
// backward pass multiplies.
//
// Either is kept with the probability p = min(1, its gradient's size / a threshold), and is then scaled
// by 1 / p, so that the gradient stays unbiased. The threshold is a multiple of the root mean square
// of the sizes: for an example, those of its micro-batch, and for a row, those of its example. The
// largest is always kept. The choice does not depend on how the examples are shared among the devices.

#include <math.h>
#include <stdatomic.h>

#include "random.h"

// Turns `sizes`, which are squared, into 1 / p for a kept row and 0 for any other. Returns how many
// are kept. This is systematic sampling: one uniform number places a comb of evenly spaced teeth on
// the probabilities laid end to end, which varies less than a draw for each row.
static long sample(float *sizes, long count, float multiple, double uniform) {
  double sum = 0;
  float largest = 0;
  for (long i = 0; i < count; i++) sum += sizes[i], largest = fmaxf(largest, sizes[i]);
  float threshold = fminf(multiple * sqrt(sum / count), sqrtf(largest));
  long kept = 0;
  for (long i = 0; i < count; i++) {
    if (sizes[i] == 0) continue;
    float size = sqrtf(sizes[i]), probability = size < threshold ? size / threshold : 1;  // NaN is kept.
    bool is_kept = (uniform += probability) >= 1;
    uniform -= is_kept, kept += is_kept;
    sizes[i] = is_kept ? 1 / probability : 0;
  }
  return kept;
}

// The int64 counts that both kernels add to.
enum { ALL_EXAMPLES, KEPT_EXAMPLES, ALL_ROWS, KEPT_INPUT_ROWS, KEPT_WEIGHT_ROWS };

// Chooses the examples that go through the backward pass:
// this device's rows of the logits' gradient, the same memory with the rows of the whole micro-batch,
// each row's example (or past the last row, a number that no example has), a uniform number -> this
// device's rows as a sparse gradient, the counts
KERNEL(sample_examples) {
  const Array *local = call->arrays, *whole = local + 1, *gradient = local + 4;
  const int32_t *example_of = integers(local + 2);
  float *factors = allocate(call->device, 4 * whole->rows);
  if (!factors) return;
  long examples = 0, first = (row_of(local, 0) - row_of(whole, 0)) / local->width;
  for (long i = 0; i < whole->rows && example_of[i] < whole->rows; i++) {
    while (examples <= example_of[i]) factors[examples++] = 0;
    factors[example_of[i]] += sum_of_squares(row_of(whole, i), whole->width);
  }
  sample(factors, examples, attribute(call, "threshold"), *row_of(local + 3, 0));
  atomic_long *counts = local[5].data;
  for (long i = 0; i < local->rows; i++) {
    float factor = factors[example_of[first + i]];
    gradient->present[i] = 0;
    if (factor != 0) add_to_row(gradient, i, row_of(local, i), factor);
    if (first + i && example_of[first + i - 1] == example_of[first + i]) continue;
    counts[ALL_EXAMPLES]++, counts[KEPT_EXAMPLES] += factor != 0;
  }
  free(factors);
}

static void sample_rows_of_examples(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *arrays = call->arrays, *dy = arrays + 3;
  const int32_t *starts = integers(arrays), *keys = integers(arrays + 1);
  const float *x_squares = arrays[2].data;
  float *for_input = arrays[4].data, *for_weight = arrays[5].data;
  float input_multiple = attribute(call, "input_threshold"), weight_multiple = attribute(call, "weight_threshold");
  uint32_t salt = attribute(call, "salt");
  long input_rows = 0, weight_rows = 0;
  for (long e = start; e < stop; e++) {
    long first = starts[e], count = starts[e + 1] - first;
    if (!count) continue;
    for (long i = first; i < first + count; i++) {
      for_input[i] = dy->present[i] ? sum_of_squares(row_of(dy, i), dy->width) : 0;
      for_weight[i] = for_input[i] * (x_squares[i] + 1);  // The 1 is the input of the bias.
    }
    double uniform = hash(keys[first], salt) * 0x1p-32;
    input_rows += sample(for_input + first, count, input_multiple, uniform);
    weight_rows += sample(for_weight + first, count, weight_multiple, uniform);
  }
  atomic_long *counts = arrays[6].data;
  counts[ALL_ROWS] += starts[stop] - starts[start];
  counts[KEPT_INPUT_ROWS] += input_rows, counts[KEPT_WEIGHT_ROWS] += weight_rows;
}

// Chooses the rows that one dense layer's backward pass multiplies:
// starts, keys, the squared norms of x's rows, dy -> each row's factor in the input's gradient, its
// factor in the weight's gradient, the counts
KERNEL(sample_rows) { parallel_for(call->device, call->arrays[0].rows, 1, sample_rows_of_examples, call); }
