// A dense layer and its gradients: matrix products of any size, in blocks that fit the caches.

#include <stdlib.h>

#include "amx.h"
#include "call.h"
#include "rows.h"

// A block of the right operand stays in the second cache. Many rows do not, and are read again for
// each block, so they get wider ones where that cache is large, as it is with AVX-512.
enum { NARROW = 128, WIDE = LANES == 16 ? 256 : NARROW, MANY_ROWS = 400 };
enum { PARTS_A_THREAD = 4 };  // beyond the first, so that all end together
enum { GROUP = 192 };  // rows that stay in the second cache while the panels of a shared b pass them

typedef struct {
  Lines a, b;
  long rows, columns, depth;
  float *result;
  const float *bias;
  float *line_sums;  // of b, if they are wanted
  bool int16, amx;
  bool shared_b;  // whether b is packed beforehand too, since its blocks are too few for the threads
  long block_depth, blocks, room, block_columns, group_rows;
  long grain, padded[2];  // lines that are packed together; all lines of a and of b, rounded up to that
  float *words, *units;  // a, block by block, and then a shared b
} Product;

INLINE bool on_amx(const Product *p) { return AMX_IS_BUILT && p->amx; }

// Where the lines from `line` on lie packed, of the block at depth k.
INLINE Tiles packed(const Product *p, bool of_b, long line, long k) {
  long at = of_b * p->blocks * p->padded[0] + k / p->block_depth * p->padded[of_b] + line;
  return (Tiles){p->words + at * p->room, p->int16 ? p->units + at : NULL, p->room};
}

INLINE void pack(const Product *p, bool of_b, long line, long lines, long k, Tiles to, float *staged) {
  Lines block = from(of_b ? p->b : p->a, line, k);
  long depth = least(p->block_depth, p->depth - k);
  if (on_amx(p)) pack_tiles(block, lines, depth, !of_b, to, staged);
  else if (of_b) pack_right(block, lines, depth, (Right){to.words, to.units});
  else pack_left(block, lines, depth, p->room, to.words, to.units);
}

// A part is `grain` lines of a block of a, or a panel of a block of b.
static void pack_parts(Call *call, long start, long stop) {
  const Product *p = call->shared;
  float *staged = NULL;
  if (on_amx(p) && !(staged = scratch(call, STAGED_LINES * p->room))) return;
  for (long of_a = p->blocks * p->padded[0] / p->grain, parts; start < stop; start += parts) {
    bool of_b = start >= of_a;
    long grain = of_b ? PANEL : p->grain, in_block = p->padded[of_b] / grain, own = start - of_b * of_a;
    long line = own % in_block * grain, k = own / in_block * p->block_depth;
    parts = of_b ? 1 : least(stop - start, in_block - own % in_block);
    long lines = least(parts * grain, (of_b ? p->columns : p->rows) - line);
    pack(p, of_b, line, lines, k, packed(p, of_b, line, k), staged);
  }
  free(staged);
}

// Weights come from main memory. Fetching them beside the arithmetic hides the wait.
static Ahead block_after(const Product *p, long column, long k) {
  if ((k += p->block_depth) >= p->depth) k = 0, column += p->block_columns;
  if (column >= p->columns || p->shared_b) return (Ahead){0};
  long lines = least(p->block_columns, p->columns - column), depth = least(p->block_depth, p->depth - k);
  const float *data = from(p->b, column, k).data;
  return p->b.depth_step == 1 ? (Ahead){data, lines, depth, p->b.line_step}
                              : (Ahead){data, depth, lines, p->b.depth_step};
}

// A part is a block of columns. With a shared b, it is a group of the rows of one panel.
static void multiply_parts(Call *call, long start, long stop) {
  const Product *p = call->shared;
  long size = p->block_columns * (p->room + 1), across = parts_of(p->columns, p->block_columns);
  float *own = NULL;
  if (!p->shared_b && !(own = scratch(call, size + p->amx * STAGED_LINES * p->room))) return;
  for (long part = start; part < stop; part++) {
    long column = part % across * p->block_columns, row = part / across * p->group_rows;
    Target c = {p->result + row * p->columns + column, p->columns, least(p->group_rows, p->rows - row),
                least(p->block_columns, p->columns - column), p->bias ? p->bias + column : NULL, 0};
    for (long k = 0; k < p->depth; k += p->block_depth) {
      long depth = least(p->block_depth, p->depth - k);
      Tiles a = packed(p, false, row, k);
      Tiles b = own ? (Tiles){own, p->int16 ? own + p->block_columns * p->room : NULL, p->room}
                    : packed(p, true, column, k);
      if (own) pack(p, true, column, c.columns, k, b, own + size);
      if (p->line_sums && !row) {
        add_rows(p->line_sums + column, from(p->b, column, k).data, NULL, depth, c.columns, p->columns);
      }
      Ahead ahead = block_after(p, column, k);
      if (on_amx(p)) multiply_tiles(a, b, depth, c, ahead);
      else multiply(packed_left(p->a, p->room, a.words, a.units), (Right){b.words, b.units}, depth, c, ahead);
      c.base = c.data, c.base_step = c.step;
    }
  }
  free(own);
}

static void product(Call *call, Product p) {
  if (p.line_sums) memset(p.line_sums, 0, 4 * p.columns);
  if (!p.depth) memset(p.result, 0, 4 * p.rows * p.columns);
  if (!p.depth || !p.rows) return;
  p.int16 = attribute(call, "int16");
  bool in_pairs = p.int16 || attribute(call, "bfloat16");  // which is asked for only with AMX
  p.block_depth = block_depth_for(p.depth, BLOCK_WORDS << in_pairs);
  p.blocks = parts_of(p.depth, p.block_depth);
  p.amx = in_pairs && has_amx();
  p.room = round_up(room_for(p.block_depth, in_pairs), p.amx ? CHUNK : 1);
  p.grain = p.amx ? PANEL : 8 * ROWS;
  long wanted = PARTS_A_THREAD * (call->threads - 1);
  p.block_columns = p.rows > MANY_ROWS && p.columns >= wanted * WIDE ? WIDE : NARROW;
  p.shared_b = parts_of(p.columns, p.block_columns) < wanted;
  if (p.shared_b) p.block_columns = PANEL;
  long across = parts_of(p.columns, p.block_columns), groups = p.shared_b ? parts_of(2 * wanted, across) : 1;
  p.group_rows = round_up(parts_of(p.rows, groups), p.amx ? 2 * TILE : 4 * ROWS);
  if (p.shared_b) p.group_rows = least(p.group_rows, GROUP);
  p.padded[0] = round_up(p.rows, p.grain), p.padded[1] = p.shared_b * across * PANEL;
  long lines = p.blocks * (p.padded[0] + p.padded[1]);
  if (!(p.words = scratch(call, lines * (p.room + 1)))) return;
  p.units = p.words + lines * p.room;
  call->shared = &p;
  share_out(call, p.blocks * (p.padded[0] / p.grain + p.padded[1] / PANEL), 1, pack_parts);
  share_out(call, across * parts_of(p.rows, p.group_rows), 1, multiply_parts);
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
