// The loss of masked language modelling, whose logits over the vocabulary are too many to hand to JAX.

#include <math.h>

#include "kernel.h"

static void score_rows(const void *context, long start, long stop) {
  const Array *targets = ((const Call *)context)->arrays, *logits = targets + 1, *scores = targets + 2;
  for (long i = start, width = logits->width; i < stop; i++) {
    const float *row = row_of(logits, i);
    Floats highest = broadcast(row[0]), sum = {0};
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      highest = where(lane_numbers() < (int)left, maximum(load_up_to(row + j, left), highest), highest);
    }
    float top = maximum_of_lanes(highest), target_logit = row[min((uint32_t)integers(targets)[i], width - 1)];
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      sum += zero_unless(lane_numbers() < (int)left, power_of_two((load_up_to(row + j, left) - top) * LOG2_E));
    }
    row_of(scores, i)[0] = logf(sum_of_lanes(sum)) + (top - target_logit);
    row_of(scores, i)[1] = target_logit >= top;
  }
}

// targets, logits -> for each row its loss, and 1 if its target has the highest logit
KERNEL(cross_entropy) { parallel_for_rows(call, call->arrays + 1, score_rows); }

static void differentiate_rows(const void *context, long start, long stop) {
  const Array *targets = ((const Call *)context)->arrays, *logits = targets + 1, *scores = targets + 2;
  const Array *d_scores = targets + 3, *d_logits = targets + 4;
  for (long i = start, width = logits->width; i < stop; i++) {
    if (!(d_logits->present[i] = d_scores->present[i])) continue;
    const float *row = row_of(logits, i);
    long target = min((uint32_t)integers(targets)[i], width - 1);
    float *to = row_of(d_logits, i), log_sum = *row_of(scores, i) + row[target], d_loss = *row_of(d_scores, i);
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats exponent = minimum(broadcast(1), (load_up_to(row + j, left) - log_sum) * LOG2_E);
      store_up_to(to + j, power_of_two(exponent) * d_loss, left);
    }
    to[target] -= d_loss;
  }
}

// targets, logits, the scores, their gradient -> the gradient of the logits
KERNEL(cross_entropy_gradient) { parallel_for_rows(call, call->arrays + 1, differentiate_rows); }
