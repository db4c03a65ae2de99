// The operands of prediction's dense layers. The weights are packed once, when a model is opened.
//
// float32 and int16 have the blocks and the arithmetic of dense.c, and so its errors.
//
// In int8 a word is four bytes, and a block is at most 128 deep. Bytes 0 and 1 of its words make one
// half of a line, and bytes 2 and 3 the other. Each line is scaled so that neither half has a norm
// above 177, or 181 once rounded. By Cauchy-Schwarz a half's sum of products then fits int16, and
// needs no widening on the way. Without VNNI that doubles the speed. And a scale for every 128
// features of every token keeps BERT's few huge activations from costing the others their digits.
#pragma once

#include "amx.h"

// A value is the log2 of the numbers in a word.
typedef enum { FLOAT32, INT16, INT8 } Precision;

enum { RUN = 8, AMX_ROWS = 2 * TILE, BYTE_DEPTH = 128, DEEPEST = BLOCK_WORDS << INT16 };

// A panel of the weights is PANEL biases and then its blocks. A block is PANEL units, in int8 PANEL
// sums to start from, and then the words as in a `Right`.
//
// A tile of the rows is its blocks. A block is RUN floats, of which the first ROWS are units, and
// then the words: RUN of the first row, RUN of the second, and so on, round and round. On AMX a
// tile has AMX_ROWS, and a block is their units and then each row's words.
typedef struct {
  Precision precision;
  long rows;  // of a tile, at most
  long depth, block_depth, blocks, words;  // zeros fill the last block
  long right_block, left_block, panel, tile;  // their sizes, in floats
} Layout;

INLINE long header_of(Precision precision) { return precision * PANEL; }

INLINE Layout layout_of(Precision precision, long depth) {
  long block = block_depth_for(depth, precision == INT8 ? BYTE_DEPTH : BLOCK_WORDS << precision);
  long blocks = parts_of(depth, block), words = block >> precision;
  long right = header_of(precision) + words * PANEL, rows = precision == INT8 && has_amx() ? AMX_ROWS : ROWS;
  long left = round_up(rows, RUN) + words * rows;
  return (Layout){precision, rows, depth, block, blocks, words, right, left, PANEL + blocks * right, blocks * left};
}

INLINE bool on_amx(const Layout *layout) { return AMX_IS_BUILT && layout->rows == AMX_ROWS; }

// Some blocks of a tile of the rows, and of a panel.
typedef struct {
  const float *left, *right;
  long rows, blocks, words;
  const float *base;  // what the product is added to: the biases, or the result so far
  float *to;
  long base_step, step;
  // Memory that is asked for beside the arithmetic: `ahead_step` bytes for each RUN of words.
  const char *ahead;
  long ahead_step;
} Stretch;

// In packed_amx.c. A thread multiplies between the other two.
void take_amx(const Layout *layout);
void multiply_on_amx(const Stretch *stretch);
void release_amx(void);

typedef enum { NO_GELU, TANH_GELU, ERF_GELU } Gelu;

// Writes a block of a tile. `depth` floats remain in each row.
void pack_rows(const Layout *layout, Lines x, long rows, long depth, Gelu gelu, float *block);
