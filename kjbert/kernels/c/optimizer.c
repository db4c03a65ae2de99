// Adam and its variants. The team shares one copy of the weights, the moments and the gradient, and
// each device updates a slice of them. A dense layer's weights are packed for the next step while
// their tile is still in the cache.

#include <math.h>

#include "weights.h"

enum { PART_COLUMNS = 6 * BLOCK };  // Shorter runs of a row stream more slowly from memory.
enum { PART_FLOATS = BLOCK * BLOCK, NORM_PART_FLOATS = 1 << 16 };

static void square_parts(const void *context, long start, long stop) {
  const Array *gradient = ((const Call *)context)->arrays;
  for (long part = start; part < stop; part++) {
    long first = part * NORM_PART_FLOATS, count = min(NORM_PART_FLOATS, gradient->width - first);
    double sum = 0;
    for (long i = 0; i < count; i += 1024) sum += sum_of_squares(row_of(gradient, 0) + first + i, min(1024, count - i));
    ((double *)gradient[1].data)[part] = sum;
  }
}

// all gradients end to end -> a float64 sum of squares for every 65,536 of them
KERNEL(square_gradient) { team_for(call->device, ceil_div(call->arrays->width, NORM_PART_FLOATS), square_parts, call); }

// The arrays of `update`. After the first ones, each weight has six.
enum { SQUARES, FACTORS, OPTIONS, NORM, FIRST_WEIGHT };
enum { WEIGHT, FIRST_MOMENT, SECOND_MOMENT, GRADIENT, PACKED_COLUMNS, PACKED_ROWS, ARRAYS_PER_WEIGHT };

typedef struct {
  int32_t decays;
  int32_t is_lazy;  // Whether its rows that have no gradient stay as they are.
  int32_t columns_precision, rows_precision;  // of its packed forms
  int32_t share, shares;  // Of so many shares of the weight, the one that this team updates.
} Options;

// A weight first decays, and then moves by (a m + b g) / (sqrt(c v) + epsilon). In Adamax, v is a
// running maximum and takes no root.
typedef struct {
  float a, b, c, decay;  // FACTORS has these four.
  float gradient_scale, one_minus_beta_1, one_minus_beta_2, beta_2, epsilon;
  bool is_adamax;
} Rule;

typedef struct {
  const Call *call;
  Rule rule;
  const long *first_parts;  // of each weight, and then their number
} Update;

// Updates `count` floats from `at` on. `copy` also gets the new values, unless it is NULL. The floats
// that lie `ahead` further on are prefetched.
INLINE void update_run(Rule rule, const Array *arrays, long at, long count, long ahead, float *copy) {
  float *w = row_of(arrays + WEIGHT, 0) + at, *g = row_of(arrays + GRADIENT, 0) + at;
  float *m = row_of(arrays + FIRST_MOMENT, 0) + at, *v = row_of(arrays + SECOND_MOMENT, 0) + at;
  for (long i = 0, left = count; left > 0; i += LANES, left -= LANES) {
    if (i % LINE_FLOATS == 0) {
      __builtin_prefetch(w + i + ahead), __builtin_prefetch(g + i + ahead);
      __builtin_prefetch(m + i + ahead), __builtin_prefetch(v + i + ahead);
    }
    Floats gradient = load_up_to(g + i, left) * rule.gradient_scale, value = load_up_to(w + i, left);
    Floats first = load_up_to(m + i, left), second = load_up_to(v + i, left), divisor;
    first += (gradient - first) * rule.one_minus_beta_1;
    if (rule.is_adamax) {
      divisor = second = maximum(second * rule.beta_2, absolute(gradient));
    } else {
      second += (gradient * gradient - second) * rule.one_minus_beta_2;
      divisor = __builtin_elementwise_sqrt(second * rule.c);
    }
    value -= value * rule.decay;
    value -= (first * rule.a + gradient * rule.b) / (divisor + rule.epsilon);
    store_up_to(m + i, first, left), store_up_to(v + i, second, left), store_up_to(w + i, value, left);
    if (copy) store(copy + i, value);
  }
}

INLINE bool is_zero(const float *x, long count) {
  for (long i = 0; i < count; i++) {
    if (x[i] != 0) return false;
  }
  return true;
}

// The work is cut into parts: up to PART_COLUMNS columns of a packed matrix, or whole rows of any other.
INLINE bool is_packed(const Array *arrays) { return arrays[PACKED_COLUMNS].rows || arrays[PACKED_ROWS].rows; }
INLINE long part_rows(const Array *arrays) { return is_packed(arrays) ? BLOCK : ceil_div(PART_FLOATS, arrays->width); }
INLINE long part_columns(const Array *arrays) { return is_packed(arrays) ? PART_COLUMNS : arrays->width; }

INLINE long first_part(const Array *arrays, long share, long shares) {
  return ceil_div(arrays->rows, part_rows(arrays)) * ceil_div(arrays->width, part_columns(arrays)) * share / shares;
}

static void update_parts(const void *context, long start, long stop) {
  const Update *update = context;
  const Array *all = update->call->arrays;
  enum { STEP = PART_COLUMNS + LINE_FLOATS };
  _Alignas(64) float tile[BLOCK][STEP];
  for (long part = start, weight = 0; part < stop; part++) {
    while (update->first_parts[weight + 1] <= part) weight++;
    const Array *arrays = all + FIRST_WEIGHT + weight * ARRAYS_PER_WEIGHT;
    Options options = ((const Options *)all[OPTIONS].data)[weight];
    Rule rule = update->rule;
    rule.decay *= options.decays;
    long width = arrays->width, across = ceil_div(width, part_columns(arrays));
    long index = first_part(arrays, options.share, options.shares) + part - update->first_parts[weight];
    long row = index / across * part_rows(arrays), rows = min(part_rows(arrays), arrays->rows - row);
    long column = index % across * part_columns(arrays), columns = min(part_columns(arrays), width - column);
    bool packs = is_packed(arrays);
    for (long i = 0; i < rows; i++) {
      if (!options.is_lazy || !is_zero(row_of(arrays + GRADIENT, row + i), width)) {
        update_run(rule, arrays, (row + i) * width + column, columns, packs ? width : 256, packs ? tile[i] : NULL);
      } else if (packs) {
        memcpy(tile[i], row_of(arrays, row + i) + column, 4 * columns);
      }
    }
    if (!packs) continue;
    PackedMatrix packed = packed_matrix(arrays, arrays + PACKED_COLUMNS, options.columns_precision,
                                        arrays + PACKED_ROWS, options.rows_precision);
    for (long j = 0; j < columns; j += BLOCK) pack_weight_tile(&packed, *tile + j, STEP, row, column + j);
  }
}

// The result of `square_gradient`, the rule's factors, each weight's Options, the gradient's norm (a
// result), and the weights' arrays, which change in place. If the norm is not finite, nothing changes.
KERNEL(update) {
  const Array *arrays = call->arrays;
  const float *factors = arrays[FACTORS].data;
  double squares = 0, limit = attribute(call, "max_norm");
  for (long i = 0; i < arrays[SQUARES].rows; i++) squares += ((const double *)arrays[SQUARES].data)[i];
  float norm = *row_of(arrays + NORM, 0) = sqrt(squares);
  if (!isfinite(norm)) return;
  long weights = (call->array_count - FIRST_WEIGHT) / ARRAYS_PER_WEIGHT, first_parts[weights + 1];
  first_parts[0] = 0;
  for (long n = 0; n < weights; n++) {
    const Array *weight = arrays + FIRST_WEIGHT + n * ARRAYS_PER_WEIGHT;
    Options o = ((const Options *)arrays[OPTIONS].data)[n];
    first_parts[n + 1] = first_parts[n] + first_part(weight, o.share + 1, o.shares) - first_part(weight, o.share, o.shares);
  }
  Rule rule = {factors[0], factors[1], factors[2], factors[3], 0 < limit && limit < norm ? limit / norm : 1,
               1 - attribute(call, "beta_1"), 1 - attribute(call, "beta_2"), attribute(call, "beta_2"),
               attribute(call, "epsilon"), attribute(call, "adamax")};
  team_for(call->device, first_parts[weights], update_parts, &(Update){call, rule, first_parts});
}
