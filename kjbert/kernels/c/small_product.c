#include "small_product.h"

enum { TILE_ROWS = 6 };

// Computes a tile of the product, with its sums in registers.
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

void small_product(Left a, Matrix b, long rows, long depth, long columns, Matrix c, bool adds) {
  for (long j = 0; j < columns; j += PANEL_VECTORS * LANES) {
    Tile *const *tiles = TILES + (min(PANEL_VECTORS, ceil_div(columns - j, LANES)) - 1) * TILE_ROWS;
    Left tile = a;
    for (long i = 0; i < rows; i += TILE_ROWS, tile.data += TILE_ROWS * a.row_step) {
      Matrix result = {row_in(c, i) + j, c.step};
      tiles[min(TILE_ROWS, rows - i) - 1](&tile, (Matrix){b.data + j, b.step}, depth, result, adds);
    }
  }
}

void transpose_matrix(Matrix from, long rows, long columns, Matrix to) {
  for (long i = 0; i < rows; i += LANES) {
    for (long j = 0; j < columns; j += LANES) {
      Floats square[LANES];
      UNROLLED for (int k = 0; k < LANES; k++) square[k] = load(row_in(from, i + k) + j);
      transpose(square);
      UNROLLED for (int k = 0; k < LANES; k++) store(row_in(to, j + k) + i, square[k]);
    }
  }
}
