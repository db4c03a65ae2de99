// Pools each example's tokens into one vector, and the gradient of that.

#include <math.h>

#include "kernel.h"

// In the order of POOLING_MODES in tasks/sentence_encoder.py.
typedef enum { FIRST_TOKEN, MAXIMUM, MEAN, SUM_OVER_ROOT, WEIGHTED_MEAN, LAST_TOKEN } Pooling;

// An example's rows go from `start` to `stop`. Those from `first` on are pooled.
typedef struct {
  long start, first, stop;
} Span;

INLINE Span span_of(const Call *call, long example) {
  const int32_t *starts = integers(call->arrays + 1), *firsts = integers(call->arrays + 2);
  return (Span){starts[example], firsts[example], starts[example + 1]};
}

// Every pooling but the maximum is a weighted sum of the rows, divided by `divisor_of`.
INLINE float weight_of(Pooling mode, Span span, long row) {
  if (mode == FIRST_TOKEN) return row == span.first;
  if (mode == LAST_TOKEN) return row == span.stop - 1;
  return mode == WEIGHTED_MEAN ? row - span.start + 1 : 1;
}

static float divisor_of(Pooling mode, Span span) {
  float total = 0;
  for (long i = span.first; i < span.stop; i++) total += weight_of(mode, span, i);
  return mode == SUM_OVER_ROOT ? sqrtf(total) : total;
}

static long row_of_maximum(const Array *x, Span span, long column) {
  long best = span.first;
  for (long i = best + 1; i < span.stop; i++) best = row_of(x, i)[column] > row_of(x, best)[column] ? i : best;
  return best;
}

static void pool_examples(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *modes = call->arrays, *x = modes + 3, *y = modes + 4;
  for (long e = start; e < stop; e++) {
    Span span = span_of(call, e);
    for (long m = 0; m < modes->width; m++) {
      Pooling mode = integers(modes)[m];
      float *pooled = memset(row_of(y, e) + m * x->width, 0, 4 * x->width);
      if (mode == MAXIMUM) {
        for (long j = 0; j < x->width; j++) pooled[j] = row_of(x, row_of_maximum(x, span, j))[j];
        continue;
      }
      for (long i = span.first; i < span.stop; i++) {
        add_scaled(pooled, row_of(x, i), weight_of(mode, span, i), x->width);
      }
      float divisor = divisor_of(mode, span);
      for (long j = 0; j < x->width; j++) pooled[j] /= divisor;
    }
  }
}

// modes, starts, each example's first row to pool, x -> the result of each mode, side by side
KERNEL(pool) { parallel_for(call->device, call->arrays[4].rows, 1, pool_examples, call); }

static void spread_over_examples(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *modes = call->arrays, *dy = modes + 3, *dx = modes + 4, *x = modes + 5;
  for (long e = start; e < stop; e++) {
    Span span = span_of(call, e);
    for (long m = 0; m < modes->width && dy->present[e]; m++) {
      Pooling mode = integers(modes)[m];
      const float *gradient = row_of(dy, e) + m * dx->width;
      if (mode == MAXIMUM) {
        for (long j = 0; j < dx->width; j++) {
          long i = row_of_maximum(x, span, j);
          if (!dx->present[i]) add_to_row(dx, i, gradient, 0);  // which makes it a row of zeros
          row_of(dx, i)[j] += gradient[j];
        }
        continue;
      }
      float divisor = divisor_of(mode, span);
      for (long i = span.first; i < span.stop; i++) {
        float weight = weight_of(mode, span, i);
        if (weight) add_to_row(dx, i, gradient, weight / divisor);
      }
    }
  }
}

// modes, starts, first rows, dy -> the sparse gradient of x, which is added to. If a mode is the
// maximum, x itself follows.
KERNEL(pool_gradient) { parallel_for(call->device, call->arrays[3].rows, 1, spread_over_examples, call); }
