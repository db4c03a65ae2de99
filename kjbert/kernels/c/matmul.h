// One block of a matrix product, from packed operands.
//
// The microkernel multiplies ROWS lines of the left operand with PANEL lines of the right, word by
// word along the depth. A word is one float32, or two int16 that are neighbours in depth.
//
// For int16, each line is scaled to a Euclidean norm of 32,000 within the block. By Cauchy-Schwarz
// no sum can then leave int32, whatever the values.
#pragma once

#include "vector.h"

enum { ROWS = 6, PANEL = PANEL_VECTORS * LANES, BLOCK_WORDS = 256 };

// Equal blocks, the same on every processor, since int16's rounding depends on them.
INLINE long block_depth_for(long depth, long most) {
  return round_up(parts_of(depth, parts_of(depth, most)), 32);
}

// Element k of line i is data[i * line_step + k * depth_step]. One of the two steps is 1.
typedef struct {
  const float *data;
  long line_step, depth_step;
} Lines;

INLINE Lines rows_of(const float *data, long width) { return (Lines){data, width, 1}; }
INLINE Lines columns_of(const float *data, long width) { return (Lines){data, 1, width}; }
INLINE Lines from(Lines x, long line, long k) {
  return (Lines){x.data + line * x.line_step + k * x.depth_step, x.line_step, x.depth_step};
}

// Word k of line i is words[i / ROWS * tile_step + i % ROWS * line_step + k * word_step].
typedef struct {
  const float *words;
  long tile_step, line_step, word_step;
  const float *units;  // int16 only: what a 1 stands for, in each line
} Left;

// Word k of line j is words[(j / PANEL * words in a line + k) * PANEL + j % PANEL].
typedef struct {
  float *words;
  float *units;  // as in Left; NULL for float32
} Right;

// Memory that the next block will read: `runs` runs of `length` floats, `step` apart.
typedef struct {
  const float *data;
  long runs, length, step;
} Ahead;

// Cache lines to ask for, so many before each stretch of the depth. Asked for all at once, they
// would fill the processor's queue and stall it.
typedef struct {
  Ahead ahead;
  long at, lines;
} Fetch;

INLINE Fetch fetch_over(Ahead ahead, long stretches) {
  long lines = ahead.runs * parts_of(ahead.length, 16);
  return (Fetch){ahead, 0, lines ? parts_of(lines, stretches) : 0};
}

INLINE void fetch(Fetch *f) {
  for (long n = 0; n < f->lines && f->ahead.runs; n++) {
    __builtin_prefetch(f->ahead.data + f->at, 0, 2);
    if ((f->at += 16) >= f->ahead.length) f->at = 0, f->ahead.data += f->ahead.step, f->ahead.runs--;
  }
}

typedef struct {
  float *data;
  long step, rows, columns;
  // The product is added to row i of this, if it is not NULL: to a bias, or to the result so far.
  const float *base;
  long base_step;
} Target;

INLINE long words_in(long depth, bool int16) { return int16 ? (depth + 1) / 2 : depth; }
// The words that packing may write for each line. Lines are rounded up to ROWS or PANEL.
INLINE long room_for(long depth, bool int16) { return round_up(words_in(depth, int16), LANES); }

// float32 can be multiplied where it lies.
INLINE Left unpacked(Lines x) { return (Left){x.data, ROWS * x.line_step, x.line_step, x.depth_step, 0}; }
// What `pack_left` makes of `x`.
INLINE Left packed_left(Lines x, long room, const float *words, const float *units) {
  bool along = x.depth_step == 1;
  return (Left){words, ROWS * room, along ? room : 1, along ? 1 : ROWS, units};
}

void pack_left(Lines x, long lines, long depth, long room, float *words, float *units);
void pack_right(Lines x, long lines, long depth, Right to);
void multiply(Left a, Right b, long depth, Target c, Ahead ahead);
