// The working memory of attention for one head of one example, which attention.c shares with
// relative_positions.c.
#pragma once

#include "random.h"
#include "small_product.h"

// The kernel's arrays. Any terms for relative positions follow VALUES. In the backward pass, CONTEXT
// is the context's gradient, and the inputs from QUERIES on are followed by their gradients.
enum { QUERY_STARTS, KEY_STARTS, DROPOUT_KEYS, CONTEXT, QUERIES, KEYS, VALUES, RELATIVE };
enum { QUERY_BLOCK = 48 };

// What relative positions add to the scores. Each value is the number of its arrays.
typedef enum { NO_TERMS = 0, RELATIVE_BIAS = 2, DISENTANGLED = 4 } RelativeTerms;

// A vector for each distance from a query to a key, which runs from 1 - keys to keys - 1.
typedef struct {
  Matrix rows, columns, d_rows;  // [distances, size], its transpose, and its gradient
} DistanceVectors;

typedef struct {
  const Array *arrays;
  Dropout dropout;
  RelativeTerms terms;
  long window;  // If not 0, a query attends only to the keys that are at most so far from it.
  long size, number;  // of the head
  float divisor;  // of the scores, before softmax
  long first_query, queries, first_key, keys;  // the example's rows in the arrays
  // The head's part of the keys and values, as [keys, size] and as [size, keys].
  Matrix key_rows, value_rows, key_columns, value_columns;
  Matrix scores, d_scores;  // [QUERY_BLOCK, keys]
  Matrix query_rows, context_rows, d_query_rows;  // [QUERY_BLOCK, size]
  Matrix d_key_rows, d_value_rows;  // [keys, size]
  Matrix numerators;  // [1, keys]
  // For relative positions alone:
  Matrix bias, d_bias;  // [1, distances]
  DistanceVectors relative_keys, relative_queries;
  Matrix band;  // [QUERY_BLOCK, keys + QUERY_BLOCK]: products with a run of distance vectors
} Head;

// The queries that go through together, and the run of keys that they attend to. All count from the
// start of the example.
typedef struct {
  long rows, queries[QUERY_BLOCK], first_key, keys;
} Block;

INLINE int gradient_of(const Head *h, int input) { return input + RELATIVE - QUERIES + h->terms; }

INLINE float *part_of(const Head *h, int array, long row) { return row_of(h->arrays + array, row) + h->number * h->size; }

// Copies the head's part of a row, and fills its last vector with zeros.
INLINE void read_row(const Head *h, int array, long row, float *to) {
  const float *from = part_of(h, array, row);
  for (long j = 0; j < h->size; j += LANES) store(to + j, load_up_to(from + j, h->size - j));
}

INLINE void write_row(const Head *h, const float *from, float factor, int array, long row) {
  float *to = part_of(h, array, row);
  for (long j = 0; j < h->size; j += LANES) store_up_to(to + j, load(from + j) * factor, h->size - j);
}

// The forward pass calls the first two, and the backward pass all four.
void read_relative_terms(const Head *h);
void add_relative_scores(const Head *h, const Block *block);
void add_relative_gradients(const Head *h, const Block *block);
void write_relative_gradients(const Head *h);
