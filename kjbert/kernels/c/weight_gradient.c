// The gradient of a dense layer's weights, x.T @ dy, over the kept rows of all devices.
//
// The team first packs the two operands, and after a barrier multiplies them. Each device does a
// slice of either job. The sums go over the rows in the batch's own order, so no bit depends on the
// number of devices.

#include "matmul.h"

enum { STRIP = 192 };  // columns that are packed together: a multiple of every tile's rows, and of PANEL

// Returns the precision of the weights' gradient when training in `precision`. That product sums
// over tokens whose gradients differ widely in size, for which int8 is too coarse.
EXPORTED long kjbert_weight_gradient_precision(long precision) {
  return precision != INT8 ? precision : INT16_IS_SLOW ? FLOAT32 : INT16;
}

static long count_kept(const Array *factors, int32_t *chosen) {
  long count = 0;
  for (long i = 0; i < factors->rows; i++) {
    if (*row_of(factors, i) == 0) continue;
    if (chosen) chosen[count] = i;
    count++;
  }
  return count;
}

typedef struct {
  Layout layout;
  Array x, dy, factors;
  const int32_t *chosen;
  Activation activation;
  bool transposed;
  float *left, *right, *bias_sums;
} Operands;

// A part is one block of the kept rows, in one strip of x or of dy.
static void pack_strips(const void *context, long start, long stop) {
  const Operands *o = context;
  enum { STEP = STRIP + LINE_FLOATS };  // An odd number of cache lines spreads a column over the cache's sets.
  _Alignas(64) float staged[BLOCK][STEP];
  long x_strips = ceil_div(o->x.width, STRIP), strips = x_strips + ceil_div(o->dy.width, STRIP);
  for (long part = start; part < stop; part++) {
    long block = part / strips, strip = part % strips, depth = min(BLOCK, o->layout.depth - block * BLOCK);
    bool is_dy = strip >= x_strips;
    const Array *source = is_dy ? &o->dy : &o->x;
    const int32_t *chosen = o->chosen + block * BLOCK;
    long first = (is_dy ? strip - x_strips : strip) * STRIP, count = min(STRIP, source->width - first);
    Floats sums[STRIP / LANES] = {0};
    for (long k = 0; k < depth; k++) {
      prefetch(row_of(source, chosen[min(k + 4, depth - 1)]) + first, count);
      const float *row = row_of(source, chosen[k]) + first;
      if (!is_dy) activate(o->activation, row, count, staged[k]);
      float factor = *row_of(&o->factors, chosen[k]);
      for (long j = 0; is_dy && j < count; j += LANES) {
        Floats scaled = load_up_to(row + j, count - j) * factor;
        store(staged[k] + j, scaled);
        sums[j / LANES] += scaled;
      }
    }
    if (is_dy) memcpy(o->bias_sums + block * source->width + first, sums, 4 * count);
    if (is_dy == o->transposed) {
      pack_columns_as_rows(&o->layout, *staged, STEP, block, first, count, o->left);
    } else {
      pack_columns(&o->layout, *staged, STEP, block, first, count, o->right);
    }
  }
}

// x, dy, a factor for each row (0 leaves the row out) -> the left operand, the right operand, each
// block's sum of dy, the number of kept rows. If the layer multiplies by its weights `transposed`, dy
// is the left operand.
KERNEL(pack_gradient_operands) {
  const Array *arrays = call->arrays;
  Operands o = {.x = of_team(arrays), of_team(arrays + 1), of_team(arrays + 2), NULL, attribute(call, "activation"),
                attribute(call, "transposed"), arrays[3].data, arrays[4].data, arrays[5].data};
  int32_t *chosen = allocate(call->device, 4 * o.x.rows);
  if (!(o.chosen = chosen)) return;
  o.layout = layout_of(attribute(call, "precision"), count_kept(&o.factors, chosen), 1);
  __atomic_store_n((int32_t *)arrays[6].data, o.layout.depth, __ATOMIC_RELAXED);  // All devices write the same.
  long strips = ceil_div(o.x.width, STRIP) + ceil_div(o.dy.width, STRIP);
  team_for(call->device, o.layout.blocks * strips, pack_strips, &o);
  free(chosen);
}

static void copy_rows(const void *context, long start, long stop) {
  const Operands *o = context;
  for (long i = start; i < stop; i++) {
    activate(o->activation, row_of(&o->x, o->chosen[i]), o->x.width, o->left + i * o->x.width);
    memcpy(o->right + i * o->dy.width, row_of(&o->dy, o->chosen[i]), 4 * o->dy.width);
  }
}

// Sets the team's kept rows aside, for sending them to other ranks:
// x, dy, a factor for each row -> the kept rows of activation(x) and of dy, their factors and then zeros
KERNEL(copy_kept_rows) {
  const Array *arrays = call->arrays;
  Operands o = {.x = of_team(arrays), of_team(arrays + 1), of_team(arrays + 2), NULL, attribute(call, "activation"),
                .left = of_team(arrays + 3).data, .right = of_team(arrays + 4).data};
  int32_t *chosen = allocate(call->device, 4 * o.x.rows);
  if (!(o.chosen = chosen)) return;
  long kept = count_kept(&o.factors, chosen);
  for (long i = 0, at = arrays[5].earlier_rows; i < arrays[5].rows; i++, at++) {
    *row_of(arrays + 5, i) = at < kept ? *row_of(&o.factors, chosen[at]) : 0;
  }
  team_for(call->device, kept, copy_rows, &o);
  free(chosen);
}

static void sum_bias_blocks(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *d_bias = call->arrays + 6;
  const float *bias_sums = call->arrays[3].data;
  if (!adds_to_gradient(call, call->arrays)) memset(d_bias->data, 0, 4 * d_bias->width);
  for (long block = 0; block < ceil_div(*integers(call->arrays + 4), BLOCK); block++) {
    add_scaled(d_bias->data, bias_sums + block * d_bias->width, 1, d_bias->width);
  }
}

static void clear_rows(const void *array, long start, long stop) {
  memset(row_of(array, start), 0, 4 * (stop - start) * ((const Array *)array)->width);
}

// micro-batch, the four results of `pack_gradient_operands` -> the gradients of the weights and the bias
KERNEL(dense_weight_gradients) {
  const Array *arrays = call->arrays, *d_weights = arrays + 5;
  long kept = *integers(arrays + 4);
  bool adds = adds_to_gradient(call, arrays);
  team_for(call->device, 1, sum_bias_blocks, call);
  if (!kept) return team_for(call->device, adds ? 0 : d_weights->rows, clear_rows, d_weights);
  ResultRow *results = allocate(call->device, d_weights->rows * sizeof *results);
  if (!results) return;
  for (long i = 0; i < d_weights->rows; i++) results[i] = (ResultRow){adds ? row_of(d_weights, i) : NULL, row_of(d_weights, i)};
  Product product = {layout_of(attribute(call, "precision"), kept, 1), arrays[1].data, arrays[2].data, results,
                     d_weights->rows, d_weights->width};
  team_for(call->device, plan_product(&product, attribute(call, "team_threads")), multiply_parts, &product);
  free(results);
}
