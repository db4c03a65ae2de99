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

#include "matmul.h"

// A value is the log2 of the numbers in a word.
typedef enum { FLOAT32, INT16, INT8 } Precision;

enum { CHUNK = 8, BYTE_DEPTH = 128, DEEPEST = BLOCK_WORDS << INT16 };

// A panel of the weights is PANEL biases and then its blocks. A block is PANEL units, in int8 PANEL
// sums to start from, and then the words as in a `Right`.
//
// A tile of the rows is its blocks. A block is CHUNK floats, of which the first ROWS are units, and
// then the words: CHUNK of the first row, CHUNK of the second, and so on, round and round.
typedef struct {
  Precision precision;
  long depth, block_depth, blocks, words;  // zeros fill the last block
  long right_block, left_block, panel, tile;  // their sizes, in floats
} Layout;

INLINE long header_of(Precision precision) { return precision * PANEL; }

INLINE Layout layout_of(Precision precision, long depth) {
  long block = block_depth_for(depth, precision == INT8 ? BYTE_DEPTH : BLOCK_WORDS << precision);
  long blocks = parts_of(depth, block), words = block >> precision;
  long right = header_of(precision) + words * PANEL, left = CHUNK + words * ROWS;
  return (Layout){precision, depth, block, blocks, words, right, left, PANEL + blocks * right, blocks * left};
}

typedef enum { NO_GELU, TANH_GELU, ERF_GELU } Gelu;

// Writes a block of a tile. `depth` floats remain in each row.
void pack_rows(const Layout *layout, Lines x, long rows, long depth, Gelu gelu, float *block);
