// The kernels that treat each token alone: dropout, the residual with LayerNorm, and look-ups.

#include "rows.h"

#include <math.h>

enum { GRAIN = 1 << 13 };  // elements that are worth a thread

static void share_rows(Call *call, Task *task) {
  share_out(call, real_rows(call), parts_of(GRAIN, width_of(result(call, 0))), task);
}

static void drop_rows(Call *call, long start, long stop) {
  long width = width_of(result(call, 0));
  const uint32_t *keys = in(call, 1);
  const float *x = in(call, 2);
  float *y = out(call, 0);
  Dropout dropout = dropout_of(call);
  for (long i = start; i < stop; i++) {
    Bits mask = counters(dropout, keys[i], 0);
    for (long at = i * width, left = width; left > 0; at += LANES, left -= LANES) {
      store(y + at, drop(dropout, &mask, load(x + at, left)), left);
    }
  }
}

// rows, keys, x -> y. It is linear, so it is also its own gradient.
KERNEL(dropout) { share_rows(call, drop_rows); }

static void normalize_rows(Call *call, long start, long stop) {
  long width = width_of(result(call, 0));
  const uint32_t *keys = in(call, 1);
  const float *x = in(call, 2), *residual = in(call, 3), *gamma = in(call, 4), *beta = in(call, 5);
  float *y = out(call, 0), *normal = out(call, 1), *inverses = out(call, 2);
  float epsilon = attribute(call, "epsilon");
  Dropout dropout = dropout_of(call);
  for (long i = start, at = i * width; i < stop; i++, at += width) {
    Bits mask = counters(dropout, keys[i], 0);
    Floats sum = {0}, squares = {0};
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats both = load(residual + at + j, left) + drop(dropout, &mask, load(x + at + j, left));
      store(normal + at + j, both, left);
      sum += both;
    }
    float mean = sum_of(sum) / width;
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats centred = only(lane_numbers() < (int)left, load(normal + at + j, left) - mean);
      squares += centred * centred;
    }
    float inverse = inverses[i] = 1 / sqrtf(sum_of(squares) / width + epsilon);
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats value = (load(normal + at + j, left) - mean) * inverse;
      store(normal + at + j, value, left);
      store(y + at + j, value * load(gamma + j, left) + load(beta + j, left), left);
    }
  }
}

// rows, keys, x, residual, gamma, beta -> y, y before gamma and beta, 1 / deviation
KERNEL(add_norm) { share_rows(call, normalize_rows); }

static void normalize_rows_back(Call *call, long start, long stop) {
  long width = width_of(result(call, 0));
  const uint32_t *keys = in(call, 1);
  const float *normal = in(call, 2), *inverses = in(call, 3), *gamma = in(call, 4), *dy = in(call, 5);
  float *dx = out(call, 0), *d_residual = out(call, 1);
  Dropout dropout = dropout_of(call);
  for (long i = start, at = i * width; i < stop; i++, at += width) {
    Floats sum = {0}, products = {0};
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats scaled = load(dy + at + j, left) * load(gamma + j, left);
      sum += scaled;
      products += scaled * load(normal + at + j, left);
    }
    float mean = sum_of(sum) / width, along = sum_of(products) / width, inverse = inverses[i];
    Bits mask = counters(dropout, keys[i], 0);
    for (long j = 0, left = width; left > 0; j += LANES, left -= LANES) {
      Floats scaled = load(dy + at + j, left) * load(gamma + j, left);
      Floats d_both = (scaled - mean - load(normal + at + j, left) * along) * inverse;
      store(d_residual + at + j, d_both, left);
      store(dx + at + j, drop(dropout, &mask, d_both), left);
    }
  }
}

static void sum_norm_columns(Call *call, long start, long stop) {
  long rows = real_rows(call), width = width_of(result(call, 0));
  const float *normal = in(call, 2), *dy = in(call, 5);
  float *d_gamma = out(call, 2), *d_beta = out(call, 3);
  for (long i = 0, at = start; i < rows; i += 8, at += 8 * width) {
    add_rows(d_gamma + start, dy + at, normal + at, least(8, rows - i), stop - start, width);
    add_rows(d_beta + start, dy + at, NULL, least(8, rows - i), stop - start, width);
  }
}

// rows, keys, normal, inverses, gamma, dy -> dx, d_residual, d_gamma, d_beta
KERNEL(add_norm_gradients) {
  long width = width_of(result(call, 0));
  share_rows(call, normalize_rows_back);
  memset(out(call, 2), 0, 4 * width);
  memset(out(call, 3), 0, 4 * width);
  share_out(call, width, round_up(parts_of(GRAIN, real_rows(call) + 1), 16), sum_norm_columns);
}

// Where an index outside the table leads: an array of the caller's is never left.
INLINE long row_in(const Array *table, uint32_t index) {
  return least(index * width_of(table), size_of(table) - width_of(table));
}

static void look_up_rows(Call *call, long start, long stop) {
  long width = width_of(result(call, 0));
  const uint32_t *indices = in(call, 1);
  const float *table = in(call, 2);
  float *y = out(call, 0);
  for (long i = start; i < stop; i++) {
    memcpy(y + i * width, table + row_in(argument(call, 2), indices[i]), 4 * width);
  }
}

// rows, indices, table -> y
KERNEL(look_up) { share_rows(call, look_up_rows); }

static void add_to_table_rows(Call *call, long start, long stop) {
  long width = width_of(result(call, 0));
  const uint32_t *indices = in(call, 1);
  const float *dy = in(call, 2);
  float *d_table = out(call, 0);
  memset(d_table + start * width, 0, 4 * (stop - start) * width);
  for (long i = 0; i < real_rows(call); i++) {
    long at = row_in(result(call, 0), indices[i]);
    if (start * width <= at && at < stop * width) add_rows(d_table + at, dy + i * width, NULL, 1, width, 0);
  }
}

// rows, indices, dy -> d_table
KERNEL(look_up_gradient) {
  long width = width_of(result(call, 0));
  share_out(call, size_of(result(call, 0)) / width, parts_of(8 * GRAIN, width), add_to_table_rows);
}
