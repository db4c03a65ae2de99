// The small kernels that move, add or drop whole rows, and their gradients.

#include "random.h"

// Does nothing, but gives its arrays their memory from here on.
KERNEL(reserve) {}

// x -> a copy of it
KERNEL(copy) {
  const Array *x = call->arrays, *y = x + 1;
  memcpy(y->data, x->data, 4 * x->rows * x->width);
}

// x -> the rows of all devices, in their places among zeros. It runs after a barrier.
KERNEL(all_gather) {
  Array x = of_team(call->arrays), y = of_team(call->arrays + 1);
  const Array *whole = call->arrays + 2;  // the same memory as y, with all rows that it has room for
  memset(whole->data, 0, 4 * whole->rows * whole->width);
  memcpy(y.data, x.data, 4 * x.rows * x.width);
}

// a dense gradient -> the same as a sparse one, with every row present
KERNEL(to_sparse) {
  const Array *x = call->arrays, *y = x + 1;
  copy_kernel(call);
  for (long i = 0; i < x->rows; i++) y->present[i] = 1;
}

// -> a sparse gradient with no row present
KERNEL(clear) { memset(call->arrays->present, 0, 4 * call->arrays->rows); }

static void add_rows(const void *context, long start, long stop) {
  const Array *a = ((const Call *)context)->arrays, *b = a + 1, *sum = a + 2;
  for (long i = start; i < stop; i++) {
    memcpy(row_of(sum, i), row_of(a, i), 4 * a->width);
    add_scaled(row_of(sum, i), row_of(b, i), 1, a->width);
  }
}

// a, b -> a + b
KERNEL(add) { parallel_for_rows(call, call->arrays, add_rows); }

static void accumulate_rows(const void *context, long start, long stop) {
  const Array *x = ((const Call *)context)->arrays, *sum = x + 1;
  for (long i = start; i < stop; i++) {
    if (x->present[i]) add_to_row(sum, i, row_of(x, i), 1);
  }
}

// a sparse gradient -> another, to which it is added
KERNEL(accumulate) { parallel_for_rows(call, call->arrays, accumulate_rows); }

static void drop_rows(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *keys = call->arrays, *x = keys + 1, *y = keys + 2;
  Dropout dropout = dropout_of(call);
  for (long i = start; i < stop; i++) {
    if (x->present && !(y->present[i] = x->present[i])) continue;
    Bits counters = dropout_counters(dropout, integers(keys)[i], 0);
    const float *from = row_of(x, i);
    float *to = row_of(y, i);
    for (long j = 0, left = x->width; left > 0; j += LANES, left -= LANES) {
      store_up_to(to + j, drop(dropout, &counters, load_up_to(from + j, left)), left);
    }
  }
}

// keys, x -> y. Dropout is linear, so this is also its gradient.
KERNEL(dropout) { parallel_for_rows(call, call->arrays + 1, drop_rows); }

// An index outside the table gets its last row, so that no other memory is ever read.
INLINE long clamped(const Array *table, uint32_t index) { return min(index, table->rows - 1); }

static void look_up_rows(const void *context, long start, long stop) {
  const Array *indices = ((const Call *)context)->arrays, *table = indices + 1, *y = indices + 2;
  for (long i = start; i < stop; i++) {
    memcpy(row_of(y, i), row_of(table, clamped(table, integers(indices)[i])), 4 * y->width);
  }
}

// indices, table -> y. The table is a weight, or has a row for each token.
KERNEL(look_up) { parallel_for_rows(call, call->arrays + 2, look_up_rows); }

// indices, dy -> the sparse gradient of a table of tokens, which is added to
KERNEL(look_up_gradient) {
  const Array *indices = call->arrays, *dy = indices + 1, *d_table = indices + 2;
  for (long i = 0; i < dy->rows; i++) {
    if (dy->present[i]) add_to_row(d_table, clamped(d_table, integers(indices)[i]), row_of(dy, i), 1);
  }
}

enum { TABLE_PART_FLOATS = 1 << 16 };

static void sum_into_table_rows(const void *context, long start, long stop) {
  const Call *call = context;
  const Array indices = of_team(call->arrays + 1), dy = of_team(call->arrays + 2), *d_table = call->arrays + 3;
  long part = ceil_div(TABLE_PART_FLOATS, d_table->width), first = start * part, last = min(stop * part, d_table->rows);
  if (!adds_to_gradient(call, call->arrays)) memset(row_of(d_table, first), 0, 4 * (last - first) * dy.width);
  for (long i = 0; i < dy.rows; i++) {
    long row = clamped(d_table, integers(&indices)[i]);
    if (dy.present[i] && first <= row && row < last) add_scaled(row_of(d_table, row), row_of(&dy, i), 1, dy.width);
  }
}

// micro-batch, indices, dy -> the gradient of an embedding table, from the rows of all devices
KERNEL(embedding_gradient) {
  const Array *d_table = call->arrays + 3;
  long parts = ceil_div(d_table->rows, ceil_div(TABLE_PART_FLOATS, d_table->width));
  team_for(call->device, parts, sum_into_table_rows, call);
}
