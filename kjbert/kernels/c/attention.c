// Self-attention in float32, for one head of one example at a time.
//
// Example e has the queries from query_starts[e] to query_starts[e + 1], and likewise its keys and
// values. The queries go through in blocks, so no square of scores is ever held. The backward pass
// computes the probabilities again, and only for the queries whose gradient is present.

#include <math.h>

#include "random.h"

enum { QUERY_STARTS, KEY_STARTS, DROPOUT_KEYS, QUERIES, KEYS, VALUES, CONTEXT, D_QUERIES, D_KEYS, D_VALUES };
enum { QUERY_BLOCK = 48, TILE_ROWS = 6 };

// ---- Small matrix products, on operands that are not packed ----

// Element i, k is data[i * row_step + k * depth_step].
typedef struct {
  const float *data;
  long row_step, depth_step;
} Left;

// Rows of floats, each padded to whole vectors.
typedef struct {
  float *data;
  long step;
} Matrix;

INLINE float *row_in(Matrix matrix, long i) { return matrix.data + i * matrix.step; }
INLINE Left as_left(Matrix matrix) { return (Left){matrix.data, matrix.step, 1}; }
INLINE Left transposed(Matrix matrix) { return (Left){matrix.data, 1, matrix.step}; }

INLINE void multiply_tile(int rows, int vectors, const Left *a, Matrix b, long depth, Matrix c, bool adds) {
  Floats sums[TILE_ROWS][PANEL_VECTORS];
  const float *left[TILE_ROWS], *right = b.data;
  UNROLLED for (int i = 0; i < rows; i++) {
    left[i] = a->data + i * a->row_step;
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = adds ? load(row_in(c, i) + j * LANES) : (Floats){0};
  }
#pragma clang loop unroll_count(2)
  for (long k = 0, step = a->depth_step; depth--; k += step, right += b.step) {
    UNROLLED for (int i = 0; i < rows; i++) {
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += left[i][k] * load(right + j * LANES);
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < vectors; j++) store(row_in(c, i) + j * LANES, sums[i][j]);
  }
}

typedef void Tile(const Left *a, Matrix b, long depth, Matrix c, bool adds);
#define DEFINE(rows, vectors)                                                                       \
  static void tile_##rows##_##vectors(const Left *a, Matrix b, long depth, Matrix c, bool adds) { \
    multiply_tile(rows, min(vectors, PANEL_VECTORS), a, b, depth, c, adds);                       \
  }
#define NAME(rows, vectors) tile_##rows##_##vectors,
#define FOR_ALL_ROWS(each, v) each(1, v) each(2, v) each(3, v) each(4, v) each(5, v) each(6, v)
#define FOR_ALL_TILES(each) FOR_ALL_ROWS(each, 1) FOR_ALL_ROWS(each, 2) FOR_ALL_ROWS(each, 3) FOR_ALL_ROWS(each, 4)
FOR_ALL_TILES(DEFINE)
static Tile *const TILES[] = {FOR_ALL_TILES(NAME)};

// c = a @ b, or c += a @ b.
static void multiply(Left a, Matrix b, long rows, long depth, long columns, Matrix c, bool adds) {
  for (long j = 0; j < columns; j += PANEL_VECTORS * LANES) {
    Tile *const *tiles = TILES + (min(PANEL_VECTORS, ceil_div(columns - j, LANES)) - 1) * TILE_ROWS;
    Left tile = a;
    for (long i = 0; i < rows; i += TILE_ROWS, tile.data += TILE_ROWS * a.row_step) {
      Matrix result = {row_in(c, i) + j, c.step};
      tiles[min(TILE_ROWS, rows - i) - 1](&tile, (Matrix){b.data + j, b.step}, depth, result, adds);
    }
  }
}

// ---- One head of one example ----

typedef struct {
  const Array *arrays;
  Dropout dropout;
  long number, size;  // of the head
  long first_query, queries, first_key, keys;
  // The head's part of the keys and values, as [keys, size] and as [size, keys].
  Matrix key_rows, value_rows, key_columns, value_columns;
  Matrix scores, d_scores;  // [QUERY_BLOCK, keys]
  Matrix query_rows, context_rows, d_query_rows;  // [QUERY_BLOCK, size]
  Matrix d_key_rows, d_value_rows;  // [keys, size]
  float *probabilities;  // [keys]
} Head;

INLINE float *part_of(const Head *h, int array, long row) { return row_of(h->arrays + array, row) + h->number * h->size; }

INLINE void read_row(const Head *h, int array, long row, float *to) {
  const float *from = part_of(h, array, row);
  for (long j = 0; j < h->size; j += LANES) store(to + j, load_up_to(from + j, h->size - j));
}

INLINE void write_row(const Head *h, const float *from, float factor, int array, long row) {
  float *to = part_of(h, array, row);
  for (long j = 0; j < h->size; j += LANES) store_up_to(to + j, load(from + j) * factor, h->size - j);
}

// Copies the head's keys or values to `rows`, which zeros fill up to whole vectors both ways.
static void read_rows(const Head *h, int array, Matrix rows) {
  for (long i = 0; i < h->keys; i++) {
    prefetch(part_of(h, array, h->first_key + i) + h->size, h->size);  // the next head's
    read_row(h, array, h->first_key + i, row_in(rows, i));
  }
  memset(row_in(rows, h->keys), 0, 4 * rows.step * (round_up(h->keys, LANES) - h->keys));
}

static void transpose_rows(const Head *h, Matrix rows, Matrix columns) {
  for (long i = 0; i < h->keys; i += LANES) {
    for (long j = 0; j < h->size; j += LANES) {
      Floats square[LANES];
      UNROLLED for (int k = 0; k < LANES; k++) square[k] = load(row_in(rows, i + k) + j);
      transpose(square);
      UNROLLED for (int k = 0; k < LANES; k++) store(row_in(columns, j + k) + i, square[k]);
    }
  }
}

// Masks the padding of each row of scores, and finds its highest score. This is a pass of its own,
// so that the processor can overlap the rows.
static void find_highest(const Head *h, long rows, float *highest) {
  long last = (h->keys - 1) / LANES * LANES;
  Ints is_real = lane_numbers() < (int)(h->keys - last);
  for (long i = 0; i < rows; i++) {
    float *row = row_in(h->scores, i);
    Floats top = where(is_real, load(row + last), broadcast(-INFINITY));
    store(row + last, top);
    for (long j = 0; j < last; j += LANES) top = maximum(load(row + j), top);
    highest[i] = maximum_of_lanes(top);
  }
}

// Turns a row of scores into softmax's numerators after dropout, and returns 1 / their sum before it.
// The numerators before dropout go to `undropped`, unless that is NULL.
INLINE float exponentiate(const Head *h, float *row, float highest, long query, float *undropped) {
  float scale = LOG2_E / sqrtf(h->size);
  Dropout dropout = h->dropout;
  Bits counters = dropout_counters(dropout, integers(h->arrays + DROPOUT_KEYS)[query], h->number << 20);
  Floats sum = {0};
  for (long j = 0, keys = h->keys; j < keys; j += LANES) {
    Floats numerator = power_of_two((load(row + j) - highest) * scale);
    sum += numerator;
    if (undropped) store(undropped + j, numerator);
    store(row + j, drop(dropout, &counters, numerator));
  }
  return 1 / sum_of_lanes(sum);
}

static void attend(const Head *h) {
  read_rows(h, KEYS, h->key_rows), read_rows(h, VALUES, h->value_rows);
  transpose_rows(h, h->key_rows, h->key_columns);
  for (long first = h->first_query, stop = first + h->queries; first < stop; first += QUERY_BLOCK) {
    long rows = min(QUERY_BLOCK, stop - first);
    float highest[QUERY_BLOCK], inverses[QUERY_BLOCK];
    for (long i = 0; i < rows; i++) {
      prefetch(part_of(h, QUERIES, first + i) + h->size, h->size);
      prefetch(part_of(h, CONTEXT, first + i), h->size);
      read_row(h, QUERIES, first + i, row_in(h->query_rows, i));
    }
    multiply(as_left(h->query_rows), h->key_columns, rows, h->size, h->keys, h->scores, false);
    find_highest(h, rows, highest);
    for (long i = 0; i < rows; i++) inverses[i] = exponentiate(h, row_in(h->scores, i), highest[i], first + i, NULL);
    multiply(as_left(h->scores), h->value_rows, rows, h->keys, h->size, h->context_rows, false);
    for (long i = 0; i < rows; i++) write_row(h, row_in(h->context_rows, i), inverses[i], CONTEXT, first + i);
  }
}

// `scores` become the probabilities after dropout, and `d_scores` goes from their gradient to that
// of the scores.
INLINE void differentiate_softmax(const Head *h, long i, float highest, long query) {
  float *row = row_in(h->scores, i), *d_row = row_in(h->d_scores, i), *undropped = h->probabilities;
  float inverse = exponentiate(h, row, highest, query, undropped), scale = 1 / sqrtf(h->size);
  Floats products = {0};
  long keys = h->keys;
  for (long j = 0; j < keys; j += LANES) products += load(row + j) * load(d_row + j);
  float projection = sum_of_lanes(products) * inverse * inverse;
  for (long j = 0; j < keys; j += LANES) {
    Floats kept = load(row + j) * inverse;
    store(row + j, kept);
    store(d_row + j, (kept * load(d_row + j) - load(undropped + j) * projection) * scale);
  }
}

// Here CONTEXT is the context's gradient.
static void attend_backward(const Head *h) {
  const float *present = h->arrays[CONTEXT].present;
  bool has_gradient = false;
  for (long next = h->first_query, stop = next + h->queries; next < stop;) {
    long chosen[QUERY_BLOCK], rows = 0;
    for (; next < stop && rows < QUERY_BLOCK; next++) {
      if (present[next]) chosen[rows++] = next;
    }
    if (!rows) break;
    if (!has_gradient) {
      read_rows(h, KEYS, h->key_rows), transpose_rows(h, h->key_rows, h->key_columns);
      read_rows(h, VALUES, h->value_rows), transpose_rows(h, h->value_rows, h->value_columns);
    }
    for (long i = 0; i < rows; i++) {
      prefetch(part_of(h, QUERIES, chosen[i]) + h->size, h->size);
      read_row(h, QUERIES, chosen[i], row_in(h->query_rows, i));
      read_row(h, CONTEXT, chosen[i], row_in(h->context_rows, i));
    }
    multiply(as_left(h->query_rows), h->key_columns, rows, h->size, h->keys, h->scores, false);
    multiply(as_left(h->context_rows), h->value_columns, rows, h->size, h->keys, h->d_scores, false);
    float highest[QUERY_BLOCK];
    find_highest(h, rows, highest);
    for (long i = 0; i < rows; i++) differentiate_softmax(h, i, highest[i], chosen[i]);
    multiply(as_left(h->d_scores), h->key_rows, rows, h->keys, h->size, h->d_query_rows, false);
    multiply(transposed(h->d_scores), h->query_rows, h->keys, rows, h->size, h->d_key_rows, has_gradient);
    multiply(transposed(h->scores), h->context_rows, h->keys, rows, h->size, h->d_value_rows, has_gradient);
    for (long i = 0; i < rows; i++) write_row(h, row_in(h->d_query_rows, i), 1, D_QUERIES, chosen[i]);
    has_gradient = true;
  }
  for (long i = 0; i < h->keys && has_gradient; i++) {
    write_row(h, row_in(h->d_key_rows, i), 1, D_KEYS, h->first_key + i);
    write_row(h, row_in(h->d_value_rows, i), 1, D_VALUES, h->first_key + i);
  }
  if (h->number) return;
  memcpy(h->arrays[D_QUERIES].present + h->first_query, present + h->first_query, 4 * h->queries);
  for (long i = h->first_key; i < h->first_key + h->keys; i++) {
    h->arrays[D_KEYS].present[i] = h->arrays[D_VALUES].present[i] = has_gradient;
  }
}

// Lays the head's matrices out from `memory`, and returns the floats that they take.
static long lay_out(Head *h, long keys, float *memory) {
  // An odd number of cache lines, or a column would fall into few of the cache's sets.
  long size = round_up(h->size, LANES), wide = round_up(keys, LINE_FLOATS) | LINE_FLOATS, used = wide;
  struct {
    Matrix *matrix;
    long rows, step;
  } parts[] = {
      {&h->key_rows, wide, size}, {&h->value_rows, wide, size}, {&h->key_columns, size, wide},
      {&h->scores, QUERY_BLOCK, wide}, {&h->query_rows, QUERY_BLOCK, size}, {&h->context_rows, QUERY_BLOCK, size},
      {&h->value_columns, size, wide}, {&h->d_scores, QUERY_BLOCK, wide}, {&h->d_query_rows, QUERY_BLOCK, size},
      {&h->d_key_rows, wide, size}, {&h->d_value_rows, wide, size},
  };
  h->probabilities = memory;
  for (unsigned long i = 0; i < sizeof parts / sizeof *parts; i++) {
    if (memory) *parts[i].matrix = (Matrix){memory + used, parts[i].step};
    used += parts[i].rows * parts[i].step;
  }
  return used;
}

static void over_heads(const void *context, long start, long stop) {
  const Call *call = context;
  const int32_t *query_starts = integers(call->arrays + QUERY_STARTS), *key_starts = integers(call->arrays + KEY_STARTS);
  long heads = attribute(call, "heads"), longest = 0;
  for (long e = start / heads; e <= (stop - 1) / heads; e++) longest = max(longest, key_starts[e + 1] - key_starts[e]);
  Head h = {call->arrays, dropout_of(call), .size = call->arrays[QUERIES].width / heads};
  float *memory = allocate(call->device, 4 * lay_out(&h, longest, NULL));
  for (long n = start; memory && n < stop; n++) {
    long e = n / heads;
    h.number = n % heads;
    h.first_query = query_starts[e], h.queries = query_starts[e + 1] - query_starts[e];
    h.first_key = key_starts[e], h.keys = key_starts[e + 1] - key_starts[e];
    if (n == start || !h.number) lay_out(&h, h.keys, memory);
    (call->array_count > D_QUERIES ? attend_backward : attend)(&h);
  }
  free(memory);
}

// query starts, key starts, dropout keys, queries, keys, values -> context
KERNEL(attention) {
  parallel_for(call->device, call->arrays[KEY_STARTS].rows * attribute(call, "heads"), 2, over_heads, call);
}

// the inputs of `attention`, the context's gradient -> the gradients of the queries, the keys and the values
KERNEL(attention_gradients) { attention_kernel(call); }
