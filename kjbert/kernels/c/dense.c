// A dense layer on packed weights, and the gradient of its input.

#include "matmul.h"
#include "weights.h"

// Returns how many floats `lines` lines of a packed operand take.
EXPORTED long kjbert_packed_size(long precision, long lines, long depth, bool is_left) {
  Layout layout = layout_of(precision, depth, 16);
  return is_left ? ceil_div(lines, layout.tile_rows) * layout.tile_size : ceil_div(lines, PANEL) * layout.panel_size;
}

static void pack_weight_tiles(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *matrix = call->arrays;
  PackedMatrix packed = packed_matrix(matrix, matrix + 1, attribute(call, "columns_precision"), matrix + 2,
                                      attribute(call, "rows_precision"));
  _Alignas(64) float tile[BLOCK][BLOCK];  // The matrix's own rows would compete for a few sets of the cache.
  for (long n = start, across = ceil_div(matrix->width, BLOCK); n < stop; n++) {
    long row = n / across * BLOCK, column = n % across * BLOCK;
    for (long i = 0; i < min(BLOCK, matrix->rows - row); i++) {
      prefetch(row_of(matrix, row + i + 4) + column, BLOCK);
      memcpy(tile[i], row_of(matrix, row + i) + column, 4 * min(BLOCK, matrix->width - column));
    }
    pack_weight_tile(&packed, *tile, BLOCK, row, column);
  }
}

// a matrix -> its packed columns, its packed rows
KERNEL(pack_weights) {
  const Array *matrix = call->arrays;
  team_for(call->device, ceil_div(matrix->rows, BLOCK) * ceil_div(matrix->width, BLOCK), pack_weight_tiles, call);
}

// The rows that become a left operand.
typedef struct {
  const Layout *layout;
  const Array *x;
  const int32_t *chosen;  // NULL for all rows
  const float *factors;  // by row of x, if there are `chosen` rows
  Activation activation;
  float *left, *squares;
} LeftRows;

static void pack_left_rows(const void *context, long start, long stop) {
  const LeftRows *rows = context;
  for (long i = start; i < stop; i++) {
    long row = rows->chosen ? rows->chosen[i] : i;
    float factor = rows->chosen ? rows->factors[row] : 1;
    float squares = pack_row(rows->layout, row_of(rows->x, row), rows->activation, factor, rows->left, i);
    if (rows->squares) rows->squares[row] = squares;
  }
}

// Returns one allocation, with the left operand of `count` rows and then room for as many ResultRows.
static float *pack_left(const Call *call, LeftRows rows, long count, ResultRow **results) {
  long floats = ceil_div(count, rows.layout->tile_rows) * rows.layout->tile_size;
  if (!(rows.left = allocate(call->device, 4 * floats + count * sizeof(ResultRow)))) return NULL;
  *results = (ResultRow *)(rows.left + floats);
  parallel_for(call->device, count, rows.layout->tile_rows, pack_left_rows, &rows);
  return rows.left;
}

static void multiply(const Call *call, Product product) {
  parallel_for(call->device, plan_product(&product, threads_of(call->device)), 1, multiply_parts, &product);
}

// Computes y = activation(x) @ weights + bias for one or more layers that read the same x:
// x -> the squared norm of each row of activation(x); and for each layer: packed weights, bias -> y
KERNEL(dense) {
  const Array *x = call->arrays;
  Layout layout = layout_of(attribute(call, "precision"), x->width, 16);
  ResultRow *results;
  LeftRows rows = {&layout, x, .activation = attribute(call, "activation"), .squares = x[1].data};
  float *left = pack_left(call, rows, x->rows, &results);
  for (const Array *weights = x + 2; left && weights < x + call->array_count; weights += 3) {
    const Array *bias = weights + 1, *y = weights + 2;
    for (long i = 0; i < x->rows; i++) results[i] = (ResultRow){bias->data, row_of(y, i)};
    multiply(call, (Product){layout, left, weights->data, results, x->rows, y->width});
  }
  free(left);
}

// dy, a factor for each of its rows (0 leaves the row out), the packed weights -> the sparse gradient
// of the input, which is added to
KERNEL(dense_input_gradient) {
  const Array *dy = call->arrays, *weights = dy + 2, *dx = dy + 3;
  const float *factors = dy[1].data;
  int32_t *chosen = allocate(call->device, 4 * dy->rows);
  if (!chosen) return;
  long count = 0;
  for (long i = 0; i < dy->rows; i++) {
    if (factors[i] != 0) chosen[count++] = i;
  }
  Layout layout = layout_of(attribute(call, "precision"), dy->width, 16);
  ResultRow *results;
  float *left = pack_left(call, (LeftRows){&layout, dy, chosen, factors}, count, &results);
  for (long i = 0; left && i < count; i++) {
    float *row = row_of(dx, chosen[i]);
    results[i] = (ResultRow){dx->present[chosen[i]] ? row : NULL, row};
    dx->present[chosen[i]] = 1;
  }
  if (left) multiply(call, (Product){layout, left, weights->data, results, count, dx->width});
  free(left), free(chosen);
}
