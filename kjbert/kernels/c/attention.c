// Self-attention in float32, for one head of one example at a time.
//
// Example e has the queries from query_starts[e] to query_starts[e + 1], and likewise its keys and
// values. The queries go through in blocks, so no square of scores is ever held, and with a window a
// block meets only the keys near it. The backward pass computes the probabilities again, and only for
// the queries whose gradient is present. A window or relative terms need a query at every token.

#include "attention.h"

#include <math.h>

// Copies the head's keys or values to `rows`, which zeros fill up to whole vectors both ways.
static void read_rows(const Head *h, int array, Matrix rows) {
  for (long i = 0; i < h->keys; i++) {
    prefetch(part_of(h, array, h->first_key + i) + h->size, h->size);  // the next head's
    read_row(h, array, h->first_key + i, row_in(rows, i));
  }
  zero_rows(from_row(rows, h->keys), round_up(h->keys, LANES) - h->keys);
}

static void read_example(const Head *h) {
  read_rows(h, KEYS, h->key_rows), read_rows(h, VALUES, h->value_rows);
  transpose_matrix(h->key_rows, h->keys, h->size, h->key_columns);
  if (h->terms) read_relative_terms(h);
}

// Fills the block with the queries from `*next` on, leaving out those that are not `present`.
// Returns false when none is left.
static bool next_block(const Head *h, const float *present, long *next, Block *block) {
  long span = h->window || h->terms ? QUERY_BLOCK : h->queries;
  for (block->rows = 0; *next < h->queries && block->rows < QUERY_BLOCK; ++*next) {
    if (block->rows && *next - block->queries[0] >= span) break;
    if (!present || present[h->first_query + *next]) block->queries[block->rows++] = *next;
  }
  if (!block->rows) return false;
  long reach = h->window ? h->window : h->keys + h->queries;
  block->first_key = max(0, block->queries[0] - reach) / LANES * LANES;
  block->keys = min(h->keys, block->queries[block->rows - 1] + reach + 1) - block->first_key;
  return true;
}

static void mask_outside_window(const Head *h, const Block *block) {
  for (long i = 0; i < block->rows; i++) {
    float *row = row_in(h->scores, i);
    long centre = block->queries[i] - block->first_key;
    for (long j = 0; j < centre - h->window; j++) row[j] = -INFINITY;
    for (long j = centre + h->window + 1; j < block->keys; j++) row[j] = -INFINITY;
  }
}

// Computes the block's scores, with their padding masked, and the highest of each row.
static void score_block(const Head *h, const Block *block, float *highest) {
  for (long i = 0; i < block->rows; i++) {
    prefetch(part_of(h, QUERIES, h->first_query + block->queries[i]) + h->size, h->size);
    prefetch(part_of(h, CONTEXT, h->first_query + block->queries[i]), h->size);
    read_row(h, QUERIES, h->first_query + block->queries[i], row_in(h->query_rows, i));
  }
  Matrix keys = from_column(h->key_columns, block->first_key);
  small_product(as_left(h->query_rows), keys, block->rows, h->size, block->keys, h->scores, false);
  if (h->terms) add_relative_scores(h, block);
  if (h->window) mask_outside_window(h, block);
  // The highest scores take a pass of their own, so that the processor can overlap the rows.
  long last = (block->keys - 1) / LANES * LANES;
  Ints is_real = lane_numbers() < (int)(block->keys - last);
  for (long i = 0; i < block->rows; i++) {
    float *row = row_in(h->scores, i);
    Floats top = where(is_real, load(row + last), broadcast(-INFINITY));
    store(row + last, top);
    for (long j = 0; j < last; j += LANES) top = maximum(load(row + j), top);
    highest[i] = maximum_of_lanes(top);
  }
}

// Turns row i of the scores into softmax's numerators after dropout, and returns 1 / their sum before
// it. The numerators before dropout go to `undropped`, unless that is NULL.
INLINE float exponentiate(const Head *h, const Block *block, long i, float highest, float *undropped) {
  float *row = row_in(h->scores, i), scale = LOG2_E / h->divisor;
  Dropout dropout = h->dropout;
  uint32_t key = integers(h->arrays + DROPOUT_KEYS)[h->first_query + block->queries[i]];
  Bits counters = dropout_counters(dropout, key, (h->number << 20) + block->first_key);
  Floats sum = {0};
  for (long j = 0, keys = block->keys; j < keys; j += LANES) {
    Floats numerator = power_of_two((load(row + j) - highest) * scale);
    sum += numerator;
    if (undropped) store(undropped + j, numerator);
    store(row + j, drop(dropout, &counters, numerator));
  }
  return 1 / sum_of_lanes(sum);
}

static void attend(const Head *h) {
  read_example(h);
  Block block;
  for (long next = 0; next_block(h, NULL, &next, &block);) {
    float highest[QUERY_BLOCK], inverses[QUERY_BLOCK];
    score_block(h, &block, highest);
    for (long i = 0; i < block.rows; i++) inverses[i] = exponentiate(h, &block, i, highest[i], NULL);
    Matrix values = from_row(h->value_rows, block.first_key);
    small_product(as_left(h->scores), values, block.rows, block.keys, h->size, h->context_rows, false);
    for (long i = 0; i < block.rows; i++) {
      write_row(h, row_in(h->context_rows, i), inverses[i], CONTEXT, h->first_query + block.queries[i]);
    }
  }
}

// Row i of `scores` becomes the probabilities after dropout, and that of `d_scores` goes from their
// gradient to that of the scores.
INLINE void differentiate_softmax(const Head *h, const Block *block, long i, float highest) {
  float *row = row_in(h->scores, i), *d_row = row_in(h->d_scores, i), *undropped = h->numerators.data;
  float inverse = exponentiate(h, block, i, highest, undropped), scale = 1 / h->divisor;
  Floats products = {0};
  long keys = block->keys;
  for (long j = 0; j < keys; j += LANES) products += load(row + j) * load(d_row + j);
  float projection = sum_of_lanes(products) * inverse * inverse;
  for (long j = 0; j < keys; j += LANES) {
    Floats kept = load(row + j) * inverse;
    store(row + j, kept);
    store(d_row + j, (kept * load(d_row + j) - load(undropped + j) * projection) * scale);
  }
}

static void differentiate_block(const Head *h, const Block *block) {
  long rows = block->rows, first = block->first_key, keys = block->keys, size = h->size;
  float highest[QUERY_BLOCK];
  score_block(h, block, highest);
  for (long i = 0; i < rows; i++) read_row(h, CONTEXT, h->first_query + block->queries[i], row_in(h->context_rows, i));
  small_product(as_left(h->context_rows), from_column(h->value_columns, first), rows, size, keys, h->d_scores, false);
  for (long i = 0; i < rows; i++) differentiate_softmax(h, block, i, highest[i]);
  small_product(as_left(h->d_scores), from_row(h->key_rows, first), rows, keys, size, h->d_query_rows, false);
  small_product(transposed(h->d_scores), h->query_rows, keys, rows, size, from_row(h->d_key_rows, first), true);
  small_product(transposed(h->scores), h->context_rows, keys, rows, size, from_row(h->d_value_rows, first), true);
  if (h->terms) add_relative_gradients(h, block);
  for (long i = 0; i < rows; i++) {
    write_row(h, row_in(h->d_query_rows, i), 1, gradient_of(h, QUERIES), h->first_query + block->queries[i]);
  }
}

static void attend_backward(const Head *h) {
  const float *present = h->arrays[CONTEXT].present;
  Block block;
  long next = 0;
  bool has_gradient = next_block(h, present, &next, &block);
  if (has_gradient) {
    read_example(h);
    transpose_matrix(h->value_rows, h->keys, h->size, h->value_columns);
    zero_rows(h->d_key_rows, h->keys), zero_rows(h->d_value_rows, h->keys);
    do differentiate_block(h, &block);
    while (next_block(h, present, &next, &block));
    for (long i = 0; i < h->keys; i++) {
      write_row(h, row_in(h->d_key_rows, i), 1, gradient_of(h, KEYS), h->first_key + i);
      write_row(h, row_in(h->d_value_rows, i), 1, gradient_of(h, VALUES), h->first_key + i);
    }
    if (h->terms) write_relative_gradients(h);
  }
  if (h->number) return;  // The first head marks the rows that are present.
  memcpy(h->arrays[gradient_of(h, QUERIES)].present + h->first_query, present + h->first_query, 4 * h->queries);
  for (int input = KEYS; input < RELATIVE + h->terms; input++) {
    for (long i = 0; i < h->keys; i++) h->arrays[gradient_of(h, input)].present[h->first_key + i] = has_gradient;
  }
}

// An odd number of cache lines, or a column would fall into few of the cache's sets.
INLINE long padded(long floats) { return round_up(floats, LINE_FLOATS) | LINE_FLOATS; }

// Lays the head's matrices out from `memory`, and returns the floats that they take.
static long lay_out(Head *h, long keys, float *memory) {
  long size = round_up(h->size, LANES), wide = padded(keys), used = 0;
  long biases = h->terms == RELATIVE_BIAS ? padded(2 * keys) : 0;
  long distances = h->terms == DISENTANGLED ? padded(2 * keys + LANES) : 0;
  DistanceVectors *relative_keys = &h->relative_keys, *relative_queries = &h->relative_queries;
  struct {
    Matrix *matrix;
    long rows, step;
  } parts[] = {
      {&h->numerators, 1, wide}, {&h->key_rows, wide, size}, {&h->value_rows, wide, size}, {&h->key_columns, size, wide},
      {&h->scores, QUERY_BLOCK, wide}, {&h->query_rows, QUERY_BLOCK, size}, {&h->context_rows, QUERY_BLOCK, size},
      {&h->value_columns, size, wide}, {&h->d_scores, QUERY_BLOCK, wide}, {&h->d_query_rows, QUERY_BLOCK, size},
      {&h->d_key_rows, wide, size}, {&h->d_value_rows, wide, size},
      {&h->bias, 1, biases}, {&h->d_bias, 1, biases}, {&h->band, distances ? QUERY_BLOCK : 0, padded(keys + QUERY_BLOCK)},
      {&relative_keys->rows, distances, size}, {&relative_keys->columns, size, distances},
      {&relative_keys->d_rows, distances, size}, {&relative_queries->rows, distances, size},
      {&relative_queries->columns, size, distances}, {&relative_queries->d_rows, distances, size},
  };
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
  Head h = {call->arrays, dropout_of(call), attribute(call, "relative_arrays"), attribute(call, "window"),
            call->arrays[QUERIES].width / heads};
  h.divisor = sqrtf(h.size * (h.terms == DISENTANGLED ? 3 : 1));
  float *memory = allocate(call->device, 4 * lay_out(&h, longest, NULL));
  for (long n = start; memory && n < stop; n++) {
    long e = n / heads;
    h.number = n % heads;
    h.first_query = query_starts[e], h.queries = query_starts[e + 1] - query_starts[e];
    h.first_key = key_starts[e], h.keys = key_starts[e + 1] - key_starts[e];
    if (n == start || !h.number) lay_out(&h, h.keys, memory);
    (call->array_count > gradient_of(&h, QUERIES) ? attend_backward : attend)(&h);
  }
  free(memory);
}

// query starts, key starts, dropout keys, the context (the result), queries, keys, values, and any
// arrays of relative terms
KERNEL(attention) {
  parallel_for(call->device, call->arrays[KEY_STARTS].rows * attribute(call, "heads"), 2, over_heads, call);
}

// the same, with the context's gradient in place of the context -> the gradient of each input
KERNEL(attention_gradients) { attention_kernel(call); }
