// A weight matrix as the right operand of a product.
//
// `x @ w` needs its columns packed, and `dy @ w.T` its rows. Either is made tile by tile, so that the
// optimizer can pack each tile as soon as it has updated it.
#pragma once

#include "packing.h"

typedef struct {
  long rows, columns;
  Layout by_columns, by_rows;
  float *packed_columns, *packed_rows;  // Either may be NULL.
} PackedMatrix;

// An array of no rows stands for a form that is not wanted.
INLINE PackedMatrix packed_matrix(const Array *matrix, const Array *columns, Precision columns_precision,
                                  const Array *rows, Precision rows_precision) {
  return (PackedMatrix){matrix->rows, matrix->width, layout_of(columns_precision, matrix->rows, 16),
                        layout_of(rows_precision, matrix->width, 16), columns->rows ? columns->data : NULL,
                        rows->rows ? rows->data : NULL};
}

// Packs the tile of BLOCK × BLOCK that starts at `row` and `column`. Its element i, j is x[i * step + j].
INLINE void pack_weight_tile(const PackedMatrix *m, const float *x, long step, long row, long column) {
  if (m->packed_columns) {
    pack_columns(&m->by_columns, x, step, row / BLOCK, column, min(BLOCK, m->columns - column), m->packed_columns);
  }
  if (m->packed_rows) {
    pack_rows_as_columns(&m->by_rows, x, step, column / BLOCK, row, min(BLOCK, m->rows - row), m->packed_rows);
  }
}
