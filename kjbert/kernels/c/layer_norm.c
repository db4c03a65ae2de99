// LayerNorm of a residual plus a branch after dropout, and its gradients. x_hat is the normalized
// value, before gamma and beta are applied.

#include <math.h>

#include "random.h"

static void normalize_rows(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *keys = call->arrays, *xs = keys + 1, *residuals = keys + 2, *ys = keys + 5;
  const Array *x_hats = keys + 6, *inverses = keys + 7;
  const float *gamma = keys[3].data, *beta = keys[4].data;
  float epsilon = attribute(call, "epsilon");
  Dropout dropout = dropout_of(call);
  for (long i = start, width = xs->width; i < stop; i++) {
    const float *x = row_of(xs, i), *residual = row_of(residuals, i);
    float *y = row_of(ys, i), *x_hat = row_of(x_hats, i);
    Bits counters = dropout_counters(dropout, integers(keys)[i], 0);
    Floats sum = {0}, squares = {0};
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats both = load_up_to(residual + j, left) + drop(dropout, &counters, load_up_to(x + j, left));
      store_up_to(x_hat + j, both, left);
      sum += both;
    }
    float mean = sum_of_lanes(sum) / width;
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats centred = zero_unless(lane_numbers() < (int)left, load_up_to(x_hat + j, left) - mean);
      squares += centred * centred;
    }
    float inverse = *row_of(inverses, i) = 1 / sqrtf(sum_of_lanes(squares) / width + epsilon);
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats value = (load_up_to(x_hat + j, left) - mean) * inverse;
      store_up_to(x_hat + j, value, left);
      store_up_to(y + j, value * load_up_to(gamma + j, left) + load_up_to(beta + j, left), left);
    }
  }
}

// keys, x, residual, gamma, beta -> y, x_hat (which may be y), 1 / the standard deviation
KERNEL(add_norm) { parallel_for_rows(call, call->arrays + 1, normalize_rows); }

static void normalize_rows_backward(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *keys = call->arrays, *x_hats = keys + 1, *inverses = keys + 2, *dys = keys + 4;
  const Array *dxs = keys + 5, *d_residuals = keys + 6;
  const float *gamma = keys[3].data;
  Dropout dropout = dropout_of(call);
  for (long i = start, width = dys->width; i < stop; i++) {
    if (!(dxs->present[i] = d_residuals->present[i] = dys->present[i])) continue;
    const float *x_hat = row_of(x_hats, i), *dy = row_of(dys, i);
    float *dx = row_of(dxs, i), *d_residual = row_of(d_residuals, i);
    Floats sum = {0}, products = {0};
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats d_x_hat = load_up_to(dy + j, left) * load_up_to(gamma + j, left);
      sum += d_x_hat;
      products += d_x_hat * load_up_to(x_hat + j, left);
    }
    float mean = sum_of_lanes(sum) / width, projection = sum_of_lanes(products) / width, inverse = *row_of(inverses, i);
    Bits counters = dropout_counters(dropout, integers(keys)[i], 0);
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats d_x_hat = load_up_to(dy + j, left) * load_up_to(gamma + j, left);
      Floats d_both = (d_x_hat - mean - load_up_to(x_hat + j, left) * projection) * inverse;
      store_up_to(d_residual + j, d_both, left);
      store_up_to(dx + j, drop(dropout, &counters, d_both), left);
    }
  }
}

// keys, x_hat, 1 / the standard deviation, gamma, dy -> dx, d_residual
KERNEL(add_norm_gradients) { parallel_for_rows(call, call->arrays + 4, normalize_rows_backward); }

enum { STRIP = 64 };  // columns

static void sum_strips(const void *context, long start, long stop) {
  const Call *call = context;
  Array x_hats = of_team(call->arrays + 1), dys = of_team(call->arrays + 2);
  long first = start * STRIP, count = min(stop * STRIP, dys.width) - first;
  float *d_gamma = (float *)call->arrays[3].data + first, *d_beta = (float *)call->arrays[4].data + first;
  if (!adds_to_gradient(call, call->arrays)) memset(d_gamma, 0, 4 * count), memset(d_beta, 0, 4 * count);
  for (long i = 0; i < dys.rows; i++) {
    if (!dys.present[i]) continue;
    const float *x_hat = row_of(&x_hats, i) + first, *dy = row_of(&dys, i) + first;
    prefetch(x_hat + 4 * dys.width, count), prefetch(dy + 4 * dys.width, count);
    for (long j = 0, left = count; left > 0; j += LANES, left -= LANES) {
      Floats d = load_up_to(dy + j, left);
      store_up_to(d_gamma + j, load_up_to(d_gamma + j, left) + d * load_up_to(x_hat + j, left), left);
      store_up_to(d_beta + j, load_up_to(d_beta + j, left) + d, left);
    }
  }
}

// micro-batch, x_hat, dy -> d_gamma, d_beta, from the rows of all devices
KERNEL(norm_weight_gradients) { team_for(call->device, ceil_div(call->arrays[2].width, STRIP), sum_strips, call); }
