// A dense layer and its gradients: matrix products of any size, in blocks that fit the caches.

#include <stdlib.h>

#include "amx.h"
#include "call.h"
#include "rows.h"

// A block of the right operand stays in the second cache. Many rows do not, and are read again for
// each block, so they get wider ones where that cache is large, as it is with AVX-512.
enum { NARROW = 128, WIDE = LANES == 16 ? 256 : NARROW, MANY_ROWS = 400 };

typedef struct {
  Lines a, b;
  long rows, columns, depth;
  float *result;
  const float *bias;
  float *line_sums;  // of b, if they are wanted
  bool int16, amx;
  long block_depth, block_columns, room, padded_rows, row_groups;
  float *words, *units;  // all of a, packed block by block
} Product;

INLINE bool on_amx(const Product *p) { return AMX_IS_BUILT && p->amx; }
INLINE long rows_at_once(const Product *p) { return on_amx(p) ? PANEL : ROWS; }

static void pack_rows(Call *call, long start, long stop) {
  const Product *p = call->shared;
  float *staged = scratch(call, p->amx * STAGED_LINES * p->room);
  if (!staged) return;
  for (long k = 0, at = start; k < p->depth; k += p->block_depth, at += p->padded_rows) {
    Lines block = from(p->a, start, k);
    long depth = least(p->block_depth, p->depth - k);
    Tiles to = {p->words + at * p->room, p->int16 ? p->units + at : NULL, p->room};
    if (on_amx(p)) pack_tiles(block, stop - start, depth, true, to, staged);
    else pack_left(block, stop - start, depth, p->room, to.words, to.units);
  }
  free(staged);
}

// Weights come from main memory. Fetching them beside the arithmetic hides the wait.
static Ahead block_after(const Product *p, long column, long k) {
  if ((k += p->block_depth) >= p->depth) k = 0, column += p->block_columns;
  if (column >= p->columns) return (Ahead){0};
  long lines = least(p->block_columns, p->columns - column), depth = least(p->block_depth, p->depth - k);
  const float *data = from(p->b, column, k).data;
  return p->b.depth_step == 1 ? (Ahead){data, lines, depth, p->b.line_step}
                              : (Ahead){data, depth, lines, p->b.depth_step};
}

// A part is a block of columns, or a group of its rows where threads would otherwise stay idle.
static void multiply_parts(Call *call, long start, long stop) {
  const Product *p = call->shared;
  long packed = p->block_columns * (p->room + 1);
  float *memory = scratch(call, packed + p->amx * STAGED_LINES * p->room);
  if (!memory) return;
  Right right = {memory, p->int16 ? memory + p->block_columns * p->room : NULL};
  long group = round_up(parts_of(p->rows, p->row_groups), rows_at_once(p));
  for (long part = start; part < stop; part++) {
    long column = part / p->row_groups * p->block_columns, row = part % p->row_groups * group;
    if (row >= p->rows) continue;
    Target c = {p->result + row * p->columns + column, p->columns, least(group, p->rows - row),
                least(p->block_columns, p->columns - column), p->bias ? p->bias + column : NULL, 0};
    for (long k = 0, at = row; k < p->depth; k += p->block_depth, at += p->padded_rows) {
      long depth = least(p->block_depth, p->depth - k);
      Lines block = from(p->b, column, k);
      Tiles left = {p->words + at * p->room, p->units + at, p->room};
      Tiles tiles = {right.words, right.units, p->room};
      if (on_amx(p)) pack_tiles(block, c.columns, depth, false, tiles, memory + packed);
      else pack_right(block, c.columns, depth, right);
      if (p->line_sums && !row) {
        add_rows(p->line_sums + column, block.data, NULL, depth, c.columns, p->columns);
      }
      Ahead ahead = block_after(p, column, k);
      if (on_amx(p)) multiply_tiles(left, tiles, depth, c, ahead);
      else multiply(packed_left(p->a, p->room, left.words, left.units), right, depth, c, ahead);
      c.base = c.data, c.base_step = c.step;
    }
  }
  free(memory);
}

static void product(Call *call, Product p) {
  if (p.line_sums) memset(p.line_sums, 0, 4 * p.columns);
  if (!p.depth) memset(p.result, 0, 4 * p.rows * p.columns);
  if (!p.depth || !p.rows) return;
  p.int16 = attribute(call, "int16");
  bool in_pairs = p.int16 || attribute(call, "bfloat16");  // which is asked for only with AMX
  p.block_depth = block_depth_for(p.depth, BLOCK_WORDS << in_pairs);
  p.amx = in_pairs && has_amx();
  p.room = round_up(room_for(p.block_depth, in_pairs), p.amx ? CHUNK : 1);
  p.padded_rows = round_up(p.rows, rows_at_once(&p));
  long lines = parts_of(p.depth, p.block_depth) * p.padded_rows;
  p.block_columns = p.rows > MANY_ROWS ? WIDE : NARROW;
  long blocks = parts_of(p.columns, p.block_columns);
  p.row_groups = least(parts_of(2 * call->threads - 1, blocks), parts_of(p.rows, 8 * ROWS));
  if (!(p.words = scratch(call, lines * (p.room + 1)))) return;
  p.units = p.words + lines * p.room;
  call->shared = &p;
  share_out(call, p.rows, p.amx ? PANEL : 16 * ROWS, pack_rows);
  share_out(call, blocks * p.row_groups, 1, multiply_parts);
  free(p.words);
}

// rows, x, kernel, bias -> y
KERNEL(dense) {
  long inputs = width_of(argument(call, 1)), outputs = width_of(result(call, 0));
  product(call, (Product){rows_of(in(call, 1), inputs), columns_of(in(call, 2), outputs),
                          real_rows(call), outputs, inputs, out(call, 0), .bias = in(call, 3)});
}

// rows, x, kernel, dy -> dx, d_kernel, d_bias
KERNEL(dense_gradients) {
  long inputs = width_of(argument(call, 1)), outputs = width_of(argument(call, 3));
  product(call, (Product){columns_of(in(call, 1), inputs), columns_of(in(call, 3), outputs), inputs,
                          outputs, real_rows(call), out(call, 1), .line_sums = out(call, 2)});
  product(call, (Product){rows_of(in(call, 3), outputs), rows_of(in(call, 2), outputs),
                          real_rows(call), inputs, outputs, .result = out(call, 0)});
}
