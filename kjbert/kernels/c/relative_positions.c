// The terms of attention's scores that depend on the distance from query i to key j, and their gradients.
//
// MPNet adds a learnt bias[j - i]. DeBERTa's disentangled attention adds query[i] · relative_key[j - i]
// and key[j] · relative_query[j - i]. Each of these tables comes as two arrays with a row for each
// token: row p of an example has the entry for the distance +p in the first, and for -p in the second.
// Here a table's rows run from the distance 1 - keys to keys - 1. There is no window.

#include "attention.h"

enum { BIAS = RELATIVE, RELATIVE_KEYS = RELATIVE, RELATIVE_QUERIES = RELATIVE + 2 };

INLINE long distances_of(const Head *h) { return 2 * h->keys - 1; }

// The array and the row that hold row t of the table whose first array is `table`.
INLINE int array_for(const Head *h, int table, long t) { return table + (t < h->keys - 1); }
INLINE long row_for(const Head *h, long t) { return h->first_key + labs(t - (h->keys - 1)); }

static void read_vectors(const Head *h, int table, const DistanceVectors *vectors) {
  long count = distances_of(h);
  for (long t = 0; t < count; t++) read_row(h, array_for(h, table, t), row_for(h, t), row_in(vectors->rows, t));
  zero_rows(from_row(vectors->rows, count), LANES);
  transpose_matrix(vectors->rows, count, h->size, vectors->columns);
  zero_rows(vectors->d_rows, count);
}

void read_relative_terms(const Head *h) {
  if (h->terms == DISENTANGLED) {
    read_vectors(h, RELATIVE_KEYS, &h->relative_keys), read_vectors(h, RELATIVE_QUERIES, &h->relative_queries);
    return;
  }
  for (long t = 0; t < distances_of(h); t++) {
    h->bias.data[t] = row_of(h->arrays + array_for(h, BIAS, t), row_for(h, t))[h->number];
  }
  zero_rows(h->d_bias, 1);
}

// The rows of a table that a block's queries meet with `keys` keys from `first_key` on.
typedef struct {
  long first, count;
} Distances;

INLINE long last_query(const Block *block) { return block->queries[block->rows - 1]; }

INLINE Distances distances_met(const Head *h, const Block *block, long first_key, long keys) {
  return (Distances){first_key - last_query(block) + h->keys - 1, keys + last_query(block) - block->queries[0]};
}

// Where query i meets the first of those keys, within those distances.
INLINE long shift_of(const Block *block, long i) { return last_query(block) - block->queries[i]; }

// band = the products of `rows` vectors of `x` with those distances' vectors
static void multiply_band(const Head *h, Matrix x, long rows, const DistanceVectors *vectors, Distances met) {
  small_product(as_left(x), from_column(vectors->columns, met.first), rows, h->size, met.count, h->band, false);
}

// The gradients of `multiply_band`, from that of its result, which is in `band`.
static void differentiate_band(const Head *h, Matrix x, Matrix dx, long rows, const DistanceVectors *vectors, Distances met) {
  small_product(as_left(h->band), from_row(vectors->rows, met.first), rows, met.count, h->size, dx, true);
  small_product(transposed(h->band), x, met.count, rows, h->size, from_row(vectors->d_rows, met.first), true);
}

void add_relative_scores(const Head *h, const Block *block) {
  Distances met = distances_met(h, block, 0, h->keys);
  if (h->terms == RELATIVE_BIAS) {
    for (long i = 0; i < block->rows; i++) {  // The scores are divided later, and the bias must not be.
      add_scaled(row_in(h->scores, i), h->bias.data + met.first + shift_of(block, i), h->divisor, h->keys);
    }
    return;
  }
  multiply_band(h, h->query_rows, block->rows, &h->relative_keys, met);
  for (long i = 0; i < block->rows; i++) add_scaled(row_in(h->scores, i), row_in(h->band, i) + shift_of(block, i), 1, h->keys);
  // The keys go in blocks too, since each block meets only a short run of distances.
  for (long first = 0; first < h->keys; first += QUERY_BLOCK) {
    long keys = min(QUERY_BLOCK, h->keys - first);
    multiply_band(h, from_row(h->key_rows, first), keys, &h->relative_queries, distances_met(h, block, first, keys));
    for (long i = 0; i < block->rows; i++) {
      float *scores = row_in(h->scores, i) + first, *diagonal = h->band.data + shift_of(block, i);
      for (long j = 0; j < keys; j++) scores[j] += diagonal[j * (h->band.step + 1)];
    }
  }
}

void add_relative_gradients(const Head *h, const Block *block) {
  Distances met = distances_met(h, block, 0, h->keys);
  if (h->terms == RELATIVE_BIAS) {
    for (long i = 0; i < block->rows; i++) {
      add_scaled(h->d_bias.data + met.first + shift_of(block, i), row_in(h->d_scores, i), h->divisor, h->keys);
    }
    return;
  }
  zero_rows(h->band, block->rows);
  for (long i = 0; i < block->rows; i++) memcpy(row_in(h->band, i) + shift_of(block, i), row_in(h->d_scores, i), 4 * h->keys);
  differentiate_band(h, h->query_rows, h->d_query_rows, block->rows, &h->relative_keys, met);
  for (long first = 0; first < h->keys; first += QUERY_BLOCK) {
    long keys = min(QUERY_BLOCK, h->keys - first);
    met = distances_met(h, block, first, keys);
    for (long j = 0; j < keys; j++) memset(row_in(h->band, j), 0, 4 * met.count);
    for (long i = 0; i < block->rows; i++) {
      float *d_scores = row_in(h->d_scores, i) + first, *diagonal = h->band.data + shift_of(block, i);
      for (long j = 0; j < keys; j++) diagonal[j * (h->band.step + 1)] = d_scores[j];
    }
    differentiate_band(h, from_row(h->key_rows, first), from_row(h->d_key_rows, first), keys, &h->relative_queries, met);
  }
}

// The second array's row for the distance 0 is never read, so its gradient is zero.
static void write_vector_gradients(const Head *h, int table, const DistanceVectors *vectors) {
  table = gradient_of(h, table);
  for (long t = 0; t < distances_of(h); t++) write_row(h, row_in(vectors->d_rows, t), 1, array_for(h, table, t), row_for(h, t));
  memset(part_of(h, table + 1, h->first_key), 0, 4 * h->size);
}

void write_relative_gradients(const Head *h) {
  if (h->terms == DISENTANGLED) {
    write_vector_gradients(h, RELATIVE_KEYS, &h->relative_keys), write_vector_gradients(h, RELATIVE_QUERIES, &h->relative_queries);
    return;
  }
  int table = gradient_of(h, BIAS);
  for (long t = 0; t < distances_of(h); t++) row_of(h->arrays + array_for(h, table, t), row_for(h, t))[h->number] = h->d_bias.data[t];
  row_of(h->arrays + table + 1, h->first_key)[h->number] = 0;
}
