// The matrix product: its microkernel, and the loops that block it for the caches.
//
// The right operand is usually a weight matrix, which comes from main memory. A group of its panels
// stays in the second-level cache while all tiles of the left operand pass, and meanwhile the next
// group is prefetched.

#include "matmul.h"

enum {
  DEPTH_WORDS = 768,  // of a tile, which stay in the first-level cache while the group's panels pass
  AMX_DEPTH_WORDS = 192,
  GROUP_WORDS = 32 << 10,  // of a group of panels
  FEW_ROWS = 48,  // With these, reading the weights takes as long as the arithmetic, so groups are small.
  GROUP_ROWS = 768,  // at most, in a group of tiles
  PARTS_PER_THREAD = 8,
};

INLINE Floats multiply_add(Precision precision, Floats sum, Ints left, Floats right) {
  if (precision == INT8) return (Floats)add_int8_products((Ints)sum, left, (Ints)right);
  if (precision == INT16) return (Floats)add_int16_products((Ints)sum, left, (Ints)right);
  return sum + (Floats)left * right;
}

typedef Floats Sums[TILE_ROWS][PANEL_VECTORS];

// Scales one block's sums and adds them up. Between a call's first block and its last, the result
// waits in `partial`, whose addresses need no registers.
INLINE void add_block(Precision precision, int rows, bool is_first, bool is_last, const TileProduct *p,
                      const float *row_scales, const float *column_scales, Sums sums, Sums partial) {
  static const float zeros[PANEL];
  const ResultRow *results = p->results;
  long column = p->column;
  bool continues = p->continues;
  UNROLLED for (int i = 0; i < rows; i++) {
    const float *base = continues ? results[i].result : results[i].base;
    base = !is_first ? (float *)partial[i] : base ? base + column : zeros;
    float *to = is_last ? results[i].result + column : (float *)partial[i], row_scale = row_scales[i];
    UNROLLED for (int j = 0; j < PANEL; j += LANES) {
      Floats sum = sums[i][j / LANES];
      if (precision == FLOAT32) {
        store(to + j, sum + load(base + j));
      } else {
        sum = __builtin_convertvector(precision == INT8 ? int8_total((Ints)sum) : (Ints)sum, Floats) * row_scale;
        store(to + j, sum * load(column_scales + j) + load(base + j));
      }
    }
  }
}

// The microkernel. `rows` × PANEL sums stay in registers over a block.
INLINE void multiply_tile(Precision precision, int rows, const TileProduct *p) {
  const long block_words = precision == INT8 ? BLOCK / 4 : precision == INT16 ? BLOCK / 2 : BLOCK;
  const float *left = p->left, *right = p->right;
  const char *ahead = p->ahead;
  unsigned long ahead_step = p->ahead_step;
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < PANEL; j += LINE_FLOATS) {
      __builtin_prefetch(p->results[i].result + p->column + j, 1);
      if (p->blocks == 1) __builtin_prefetch(p->results[i].result + p->column + 3 * PANEL + j, 1);
    }
  }
  Sums partial;
  for (long n = 0, last = p->blocks - 1; n <= last; n++, left += LINE_FLOATS + TILE_ROWS * block_words) {
    const float *column_scales = right, *words = left + LINE_FLOATS;
    const float *stop = words + (n == last ? p->last_words : block_words);
    Sums sums;
    UNROLLED for (int j = 0; j < PANEL_VECTORS; j++) {
      Floats start = precision == INT8 && INT8_OFFSET != 0 ? load(right + PANEL + j * LANES) : (Floats){0};
      UNROLLED for (int i = 0; i < rows; i++) sums[i][j] = start;
    }
    right += PANEL_HEADER;
#pragma clang loop unroll(disable)
    do {
      __builtin_prefetch(ahead, 0, 2);
      if (__builtin_expect(ahead_step > 64, 0)) {
        UNROLLED for (int i = 1; i < PANEL / 4; i++) __builtin_prefetch(ahead + i * (ahead_step / (PANEL / 4)), 0, 2);
      }
      ahead += ahead_step;
      UNROLLED for (int k = 0; k < UNROLLED_WORDS; k++, right += PANEL) {
        Floats panel[PANEL_VECTORS];
        UNROLLED for (int j = 0; j < PANEL_VECTORS; j++) panel[j] = load(right + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++) {
          int32_t word;
          memcpy(&word, words + i * block_words + k, sizeof word);
          UNROLLED for (int j = 0; j < PANEL_VECTORS; j++) {
            sums[i][j] = multiply_add(precision, sums[i][j], word + (Ints){0}, panel[j]);
            IN_ORDER(sums[i][j]);
          }
        }
      }
    } while ((words += UNROLLED_WORDS) < stop);
    if (n && n < last) add_block(precision, rows, false, false, p, left, column_scales, sums, partial);
    else if (n) add_block(precision, rows, false, true, p, left, column_scales, sums, partial);
    else if (last) add_block(precision, rows, true, false, p, left, column_scales, sums, partial);
    else add_block(precision, rows, true, true, p, left, column_scales, sums, partial);
  }
}

// There is a function for each precision and number of rows, so that no empty row is multiplied.
#define DEFINE(precision, rows) \
  static void multiply_##precision##_##rows(const TileProduct *p) { multiply_tile(precision, rows, p); }
#define NAME(precision, rows) multiply_##precision##_##rows,
#define FOR_ALL_ROWS(each, p) each(p, 1) each(p, 2) each(p, 3) each(p, 4) each(p, 5) each(p, 6)
FOR_ALL_ROWS(DEFINE, FLOAT32)
FOR_ALL_ROWS(DEFINE, INT16)
FOR_ALL_ROWS(DEFINE, INT8)
static Microkernel *const MICROKERNELS[][TILE_ROWS] = {
    [FLOAT32] = {FOR_ALL_ROWS(NAME, FLOAT32)},
    [INT16] = {FOR_ALL_ROWS(NAME, INT16)},
    [INT8] = {FOR_ALL_ROWS(NAME, INT8)},
    [BFLOAT16] = {FOR_ALL_ROWS(NAME, FLOAT32)},
};

// For the product's last columns, where they do not fill a panel.
static void multiply_ragged(Microkernel *microkernel, TileProduct p, long columns) {
  _Alignas(64) float staged[AMX_TILE_ROWS][PANEL];
  ResultRow staged_rows[AMX_TILE_ROWS];
  const ResultRow *results = p.results;
  long column = p.column;
  memset(staged, 0, p.rows * sizeof *staged);
  for (long i = 0; i < p.rows; i++) {
    const float *base = p.continues ? results[i].result : results[i].base;
    if (base) memcpy(staged[i], base + column, 4 * columns);
    staged_rows[i] = (ResultRow){staged[i], staged[i]};
  }
  p.results = staged_rows, p.column = 0;
  microkernel(&p);
  for (long i = 0; i < p.rows; i++) memcpy(results[i].result + column, staged[i], 4 * columns);
}

// Multiplies the tiles from `first_tile` to `stop_tile` with `panels` panels from `first_panel` on,
// `depth_blocks` blocks at a time.
static void multiply_group(const Product *product, long first_tile, long stop_tile, long first_panel, long panels,
                           long depth_blocks) {
  const Layout *layout = &product->layout;
  TileProduct p;
  for (long n = 0; n < layout->blocks; n += p.blocks) {
    p.blocks = min(depth_blocks, layout->blocks - n), p.continues = n;
    bool is_last = n + p.blocks == layout->blocks;
    p.last_words = is_last ? layout->last_words : layout->block_words;
    // From a panel to the blocks that take its place next, which the tiles prefetch in shares.
    long next = is_last ? panels * layout->panel_size - n * layout->panel_block : p.blocks * layout->panel_block;
    long share = 4 * depth_blocks * layout->panel_block / (stop_tile - first_tile);
    p.ahead_step = ceil_div(share, p.blocks * layout->block_words / UNROLLED_WORDS);
    for (long tile = first_tile; tile < stop_tile; tile++) {
      p.rows = min(layout->tile_rows, product->rows - tile * layout->tile_rows);
      p.left = product->left + tile * layout->tile_size + n * layout->tile_block;
      p.results = product->results + tile * layout->tile_rows;
      Microkernel *microkernel = AMX_IS_BUILT && layout->amx ? amx_microkernel(layout->precision)
                                                             : MICROKERNELS[layout->precision][p.rows - 1];
      for (long panel = first_panel; panel < first_panel + panels; panel++) {
        p.right = product->right + panel * layout->panel_size + n * layout->panel_block;
        p.ahead = (const char *)(p.right + next) + (tile - first_tile) * share;
        p.column = panel * PANEL;
        if (p.column + PANEL <= product->columns) {
          microkernel(&p);
        } else {
          multiply_ragged(microkernel, p, product->columns - p.column);
        }
      }
    }
  }
}

long plan_product(Product *product, long threads) {
  long tiles = ceil_div(product->rows, product->layout.tile_rows), panels = ceil_div(product->columns, PANEL);
  if (!tiles) return 0;
  long groups = max(ceil_div(product->rows, GROUP_ROWS), ceil_div(PARTS_PER_THREAD * (threads - 1), panels));
  product->group_tiles = ceil_div(tiles, groups);
  return ceil_div(tiles, product->group_tiles) * panels;
}

void multiply_parts(const void *context, long start, long stop) {
  const Product *product = context;
  const Layout *layout = &product->layout;
  bool amx = AMX_IS_BUILT && layout->amx;
  long tiles = ceil_div(product->rows, layout->tile_rows), panels = ceil_div(product->columns, PANEL);
  long passes = ceil_div(layout->blocks * layout->block_words, amx ? AMX_DEPTH_WORDS : DEPTH_WORDS);
  long depth_blocks = ceil_div(layout->blocks, passes);
  long max_panels = product->rows > FEW_ROWS ? max(2, GROUP_WORDS / (depth_blocks * layout->panel_block)) : 1;
  if (amx) configure_amx();
  for (long part = start, count; part < stop; part += count) {
    long first_tile = part / panels * product->group_tiles, panel = part % panels;
    long left = min(stop - part, panels - panel);
    count = ceil_div(left, ceil_div(left, max_panels));
    multiply_group(product, first_tile, min(first_tile + product->group_tiles, tiles), panel, count, depth_blocks);
  }
  if (amx) release_amx();
}
