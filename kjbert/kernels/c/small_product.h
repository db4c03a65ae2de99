// Small matrix products in float32, on operands that are not packed. Attention is made of them.
#pragma once

#include "kernel.h"

// A left operand. Its element i, k is data[i * row_step + k * depth_step].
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
INLINE Matrix from_row(Matrix matrix, long i) { return (Matrix){row_in(matrix, i), matrix.step}; }
INLINE Matrix from_column(Matrix matrix, long j) { return (Matrix){matrix.data + j, matrix.step}; }
INLINE Left as_left(Matrix matrix) { return (Left){matrix.data, matrix.step, 1}; }
INLINE Left transposed(Matrix matrix) { return (Left){matrix.data, 1, matrix.step}; }
INLINE void zero_rows(Matrix matrix, long rows) { memset(matrix.data, 0, 4 * rows * matrix.step); }

// c = a @ b, or c += a @ b. It reads and writes whole vectors, so up to LANES - 1 further columns.
void small_product(Left a, Matrix b, long rows, long depth, long columns, Matrix c, bool adds);

// Writes the transpose of `from` to `to`. Both sizes count as rounded up to whole vectors.
void transpose_matrix(Matrix from, long rows, long columns, Matrix to);
