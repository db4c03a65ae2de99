// Self-attention, one head of one example at a time, in float32.
//
// Example e has the queries from query_starts[e] to query_starts[e + 1], and likewise its keys and
// values. The gradients compute the probabilities again, so none is stored.

#include <math.h>
#include <stdlib.h>

#include "matmul.h"
#include "rows.h"

enum { QUERY_STARTS = 1, KEY_STARTS, DROPOUT_KEYS, QUERIES, KEYS, VALUES, D_CONTEXT };

typedef struct {
  long number, size, width;  // of the head, and of a token's row
  long queries, keys;
  long query_at, key_at;  // the head's first float in those arrays
  const uint32_t *dropout_keys;
  Dropout dropout;
  long step;  // between the rows of the two arrays [queries, keys]
  float *weights, *d_weights, *packed;
} Head;

INLINE const float *of_queries(Call *call, const Head *h, int i) { return (float *)in(call, i) + h->query_at; }
INLINE const float *of_keys(Call *call, const Head *h, int i) { return (float *)in(call, i) + h->key_at; }

// [queries, keys], from two arrays with a row for each. Whole panels are written.
static void compare(const Head *h, const float *queries, const float *keys, float *result) {
  Right right = {h->packed, NULL};
  pack_right(rows_of(keys, h->width), h->keys, h->size, right);
  Target target = {result, h->step, h->queries, .columns = round_up(h->keys, PANEL)};
  multiply(unpacked(rows_of(queries, h->width)), right, h->size, target, (Ahead){0});
}

// Row i of the result is the sum of the `count` tokens' rows, weighted by line i.
static void mix(const Head *h, Lines weights, long lines, const float *tokens, long count, float *to) {
  Right right = {h->packed, NULL};
  pack_right(columns_of(tokens, h->width), h->size, count, right);
  multiply(unpacked(weights), right, count, (Target){to, h->width, lines, .columns = h->size}, (Ahead){0});
}

// Turns a row of scores into softmax's numerators, and returns 1 / their sum.
INLINE float exponentiate(const Head *h, float *row) {
  float scale = 1 / sqrtf(h->size);
  Floats top = all(row[0]), sum = {0};
  for (int j = 0; j < h->keys; j += LANES) {
    Floats score = load(row + j, LANES);
    top = choose((score > top) & (lane_numbers() < (int)h->keys - j), score, top);
  }
  float highest = top[0];
  UNROLLED for (int i = 1; i < LANES; i++) highest = top[i] > highest ? top[i] : highest;
  for (int j = 0; j < h->keys; j += LANES) {
    Floats weight = exponential((load(row + j, LANES) - highest) * scale);
    weight = only(lane_numbers() < (int)h->keys - j, weight);
    store(row + j, weight, LANES);
    sum += weight;
  }
  return 1 / sum_of(sum);
}

INLINE Bits mask_of(const Head *h, long query) {
  return counters(h->dropout, h->dropout_keys[query], h->number << 20);
}

static void attend(Call *call, const Head *h) {
  compare(h, of_queries(call, h, QUERIES), of_keys(call, h, KEYS), h->weights);
  for (long i = 0; i < h->queries; i++) {
    float *row = h->weights + i * h->step, inverse = exponentiate(h, row);
    Bits mask = mask_of(h, i);
    for (long j = 0; j < h->keys; j += LANES) {
      store(row + j, drop(h->dropout, &mask, load(row + j, LANES) * inverse), LANES);
    }
  }
  mix(h, rows_of(h->weights, h->step), h->queries, of_keys(call, h, VALUES), h->keys,
      (float *)out(call, 0) + h->query_at);
}

static void attend_back(Call *call, const Head *h) {
  const float *queries = of_queries(call, h, QUERIES), *keys = of_keys(call, h, KEYS);
  const float *d_context = of_queries(call, h, D_CONTEXT);
  compare(h, queries, keys, h->weights);
  compare(h, d_context, of_keys(call, h, VALUES), h->d_weights);
  float scale = 1 / sqrtf(h->size), *probabilities = h->packed;
  // `weights` become the probabilities after dropout, and `d_weights` the scores' gradient.
  for (long i = 0; i < h->queries; i++) {
    float *row = h->weights + i * h->step, *d_row = h->d_weights + i * h->step;
    float inverse = exponentiate(h, row);
    Bits mask = mask_of(h, i);
    Floats products = {0};
    for (long j = 0; j < h->keys; j += LANES) {
      Floats probability = load(row + j, LANES) * inverse;
      Floats kept = drop(h->dropout, &mask, probability), product = kept * load(d_row + j, LANES);
      store(probabilities + j, probability, LANES);
      store(row + j, kept, LANES);
      store(d_row + j, product, LANES);
      products += product;
    }
    float along = sum_of(products);
    for (long j = 0; j < h->keys; j += LANES) {
      Floats d_score = load(d_row + j, LANES) - load(probabilities + j, LANES) * along;
      store(d_row + j, d_score * scale, LANES);
    }
  }
  float *d_queries = out(call, 0), *d_keys = out(call, 1), *d_values = out(call, 2);
  mix(h, rows_of(h->d_weights, h->step), h->queries, keys, h->keys, d_queries + h->query_at);
  mix(h, columns_of(h->d_weights, h->step), h->keys, queries, h->queries, d_keys + h->key_at);
  mix(h, columns_of(h->weights, h->step), h->keys, d_context, h->queries, d_values + h->key_at);
}

// An odd number of cache lines, or a column would fall into few of the cache's sets.
INLINE long step_for(long keys) { return round_up(keys, PANEL > 16 ? PANEL : 16) | 16; }

static void over_heads(Call *call, long start, long stop) {
  const int32_t *query_starts = in(call, QUERY_STARTS), *key_starts = in(call, KEY_STARTS);
  long heads = attribute(call, "heads"), longest = 0;
  for (long e = start / heads; e <= (stop - 1) / heads; e++) {
    if (key_starts[e + 1] - key_starts[e] > longest) longest = key_starts[e + 1] - key_starts[e];
  }
  Head h = {.width = width_of(argument(call, QUERIES)), .dropout = dropout_of(call)};
  h.size = h.width / heads;
  long square = longest * step_for(longest);
  if (!(h.weights = scratch(call, 2 * square + step_for(longest) * round_up(h.size, PANEL)))) return;
  h.d_weights = h.weights + square, h.packed = h.d_weights + square;
  for (long n = start; n < stop; n++) {
    long e = n / heads;
    h.number = n % heads;
    h.queries = query_starts[e + 1] - query_starts[e], h.keys = key_starts[e + 1] - key_starts[e];
    h.query_at = query_starts[e] * h.width + h.number * h.size;
    h.key_at = key_starts[e] * h.width + h.number * h.size;
    h.dropout_keys = (uint32_t *)in(call, DROPOUT_KEYS) + query_starts[e];
    h.step = step_for(h.keys);
    (call->argument_count > D_CONTEXT ? attend_back : attend)(call, &h);
  }
  free(h.weights);
}

// examples, query starts, key starts, dropout keys, queries, keys, values -> context
KERNEL(attention) { share_out(call, real_rows(call) * attribute(call, "heads"), 2, over_heads); }

// the same, d_context -> d_queries, d_keys, d_values
KERNEL(attention_gradients) { attention_kernel(call); }
