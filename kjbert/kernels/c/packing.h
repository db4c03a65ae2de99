// The formats of a matrix product's operands, and the functions that write them.
//
// The product sums along the depth, between the lines of its two operands: the rows of the left
// one and the columns of the right one. The depth is cut into blocks of 128. A word of 32 bits holds
// one float32, two int16 or four int8 of the same line.
//
// In int16 and int8, each line has a scale of its own in each block. That keeps BERT's few huge
// activations from costing the others their digits, and no line's rounding depends on another line.
// The scale bounds the line's Euclidean norm, so by Cauchy-Schwarz no sum can overflow:
// - In int16 the norm is 32,000, and a block's sum of products fits int32.
// - In int8, bytes 0 and 1 of the words make one half of a line, and bytes 2 and 3 the other. Neither
//   half has a norm above 177, or 181 once rounded, so a half's sum fits int16. Without VNNI, that
//   doubles the speed.
//
// bfloat16 has two numbers in a word on AMX. Elsewhere it is float32 that was rounded to bfloat16.
#pragma once

#include "kernel.h"

// In the order of PRECISIONS in kernels/recording.py.
typedef enum { FLOAT32, INT16, INT8, BFLOAT16 } Precision;

enum {
  BLOCK = 128,
  TILE_ROWS = 6,
  AMX_TILE_ROWS = 32,
  PANEL = PANEL_VECTORS * LANES,
  UNROLLED_WORDS = 8,
  PANEL_HEADER = 2 * PANEL,
};

// The left operand is cut into tiles of `tile_rows` lines, and a tile is a run of blocks. A block is
// the lines' scales, and then each line's words.
//
// The right operand is cut into panels of PANEL lines, and a panel is a run of blocks. A block is the
// lines' scales, the int8 sums to start from, and then word 0 of each line, word 1 of each, and so on.
typedef struct {
  Precision precision;
  bool amx;
  int shift;  // A word holds 1 << shift numbers.
  // The numbers of one word lie this far apart in depth: 16 lets a row be packed with whole vectors,
  // and 1 needs the least padding.
  long spread;
  long depth, blocks;
  long block_words, last_words;  // of a line, in a whole block and in the last one, which zeros fill up
  long tile_rows, tile_header;
  long tile_block, tile_size, panel_block, panel_size;  // in words
} Layout;

Layout layout_of(Precision precision, long depth, long spread);
EXPORTED bool kjbert_has_amx(void);

// Packs `factor` times the activation of `x` as row `row` of a left operand whose spread is 16.
// Returns the sum of the squares of the activation.
float pack_row(const Layout *layout, const float *x, Activation activation, float factor, float *left, long row);

// Packs block `block` of `count` lines of a right operand, from line `first` on. Element k of line
// j of that part is x[k * step + j]. `first` is a multiple of PANEL.
void pack_columns(const Layout *layout, const float *x, long step, long block, long first, long count, float *right);

// The same, where element k of line j is x[j * step + k].
void pack_rows_as_columns(const Layout *layout, const float *x, long step, long block, long first, long count,
                          float *right);

// Like `pack_columns`, for a left operand. `first` is a multiple of `tile_rows`.
void pack_columns_as_rows(const Layout *layout, const float *x, long step, long block, long first, long count,
                          float *left);
