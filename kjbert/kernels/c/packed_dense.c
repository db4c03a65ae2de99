// Prediction's dense layers. Each panel of the weights is read from memory once, and all the rows
// pass it. On a short text that reading takes as long as the arithmetic, so the two run side by side.

#include <stdlib.h>

#include "call.h"
#include "packed.h"

#ifndef IN_ORDER
#define IN_ORDER(sum)
#endif

enum { GROUP = 2, STRETCH_WORDS = 768, FEW_ROWS = 48 };
// On AMX, a stretch of the rows stays in the first cache while a group of panels passes.
enum { AMX_GROUP = 4, AMX_WORDS = 192 };

typedef struct {
  Layout layout;
  long rows, tiles, panels, gelu;  // `panels` of each layer
  float *left;
} Product;

INLINE void multiply_tile(Precision precision, int rows, const Stretch *stretch) {
  const float *left = stretch->left, *right = stretch->right, *base = stretch->base;
  const char *ahead = stretch->ahead;
  unsigned long base_step = stretch->base_step, ahead_step = stretch->ahead_step;
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < PANEL; j += 16) __builtin_prefetch(stretch->to + i * stretch->step + j, 1);
  }
  for (long n = stretch->blocks; n--; base = stretch->to, base_step = stretch->step) {
    const float *row_units = left, *column_units = right;
    Floats sums[ROWS][PANEL_VECTORS];
    UNROLLED for (int j = 0; j < PANEL_VECTORS; j++) {
      Floats start = precision == INT8 ? load(right + PANEL + j * LANES, LANES) : (Floats){0};
      UNROLLED for (int i = 0; i < ROWS; i++) sums[i][j] = start;
    }
    left += RUN, right += header_of(precision);
    const float *stop = left + stretch->words * ROWS;
#pragma clang loop unroll(disable)
    do {
      __builtin_prefetch(ahead, 0, 2);
      if (ahead_step > 64) {
        UNROLLED for (int i = 1; i < PANEL / 4; i++) __builtin_prefetch(ahead + i * (ahead_step / (PANEL / 4)), 0, 2);
      }
      ahead += ahead_step;
      UNROLLED for (int k = 0; k < RUN; k++, right += PANEL) {
        Floats panel[PANEL_VECTORS];
        UNROLLED for (int j = 0; j < PANEL_VECTORS; j++) panel[j] = load(right + j * LANES, LANES);
        UNROLLED for (int i = 0; i < rows; i++) {
          int32_t word;
          memcpy(&word, left + i * RUN + k, sizeof word);
          Ints a = word + (Ints){0};
          UNROLLED for (int j = 0; j < PANEL_VECTORS; j++) {
            Ints sum = (Ints)sums[i][j], b = (Ints)panel[j];
            sums[i][j] = precision == INT8    ? (Floats)add_byte_products(sum, a, b)
                         : precision == INT16 ? (Floats)add_products(sum, a, b)
                                              : sums[i][j] + (Floats)a * panel[j];
            IN_ORDER(sums[i][j]);
          }
        }
      }
    } while ((left += RUN * ROWS) < stop);
    float *to = stretch->to;
    long step = stretch->step;
    UNROLLED for (int i = 0; i < rows; i++, to += step, base += base_step) {
      UNROLLED for (int j = 0; j < PANEL; j += LANES) {
        Floats sum = sums[i][j / LANES], so_far = load(base + j, LANES);
        if (precision == INT8) {
          sum = __builtin_convertvector(byte_total((Ints)sum), Floats) * row_units[i];
          sum = sum * load(column_units + j, LANES) + so_far;
        } else {
          if (precision == INT16) {
            sum = __builtin_convertvector((Ints)sum, Floats) * row_units[i] * load(column_units + j, LANES);
          }
          sum += so_far;
        }
        store(to + j, sum, LANES);
      }
    }
  }
}

// A function for each precision and number of rows: no empty row is multiplied.
typedef void Tile(const Stretch *);
#define DEFINE(precision, rows) \
  static void precision##_##rows(const Stretch *stretch) { multiply_tile(precision, rows, stretch); }
#define NAME(precision, rows) precision##_##rows,
#define HEIGHTS(each, p) each(p, 1) each(p, 2) each(p, 3) each(p, 4) each(p, 5) each(p, 6)
HEIGHTS(DEFINE, FLOAT32)
HEIGHTS(DEFINE, INT16)
HEIGHTS(DEFINE, INT8)
static Tile *const TILES[][ROWS] = {{HEIGHTS(NAME, FLOAT32)}, {HEIGHTS(NAME, INT16)}, {HEIGHTS(NAME, INT8)}};

// Tiles are about equally high, since a low one waits for its own sums.
INLINE long first_row(const Product *p, long tile) { return (uint32_t)(tile * p->rows) / (uint32_t)p->tiles; }

static void pack_blocks(Call *call, long start, long stop) {
  const Product *p = call->shared;
  const Layout *layout = &p->layout;
  for (long part = start; part < stop; part++) {
    long tile = part / layout->blocks, k = part % layout->blocks * layout->block_depth;
    long first = first_row(p, tile), rows = first_row(p, tile + 1) - first;
    Lines x = from(rows_of(in(call, 1), layout->depth), first, k);
    pack_rows(layout, x, rows, layout->depth - k, p->gelu, p->left + part * layout->left_block);
  }
}

// The tile's last columns, where they do not fill a panel.
static void multiply_ragged(Tile *multiply_by, Stretch s, long columns) {
  float staged[AMX_ROWS][PANEL], *to = s.to;
  long rows = s.rows, step = s.step;
  memset(staged, 0, rows * sizeof *staged);
  for (long i = 0; i < rows; i++) memcpy(staged[i], s.base + i * s.base_step, 4 * columns);
  s.base = s.to = staged[0], s.base_step = s.step = PANEL;
  multiply_by(&s);
  for (long i = 0; i < rows; i++) memcpy(to + i * step, staged[i], 4 * columns);
}

// A stretch of a few panels stays in the second cache while all tiles pass, and the next arrives.
static void multiply_group(const Product *p, const float *panels, long count, float *to, long outputs, long columns) {
  const Layout *layout = &p->layout;
  Stretch s = {.words = layout->words, .step = outputs};
  long most = parts_of(layout->blocks, parts_of(layout->blocks * layout->words, on_amx(layout) ? AMX_WORDS : STRETCH_WORDS));
  for (long n = 0; n < layout->blocks; n += s.blocks) {
    s.blocks = least(most, layout->blocks - n);
    long next = n + s.blocks < layout->blocks ? (n + s.blocks) * layout->right_block : count * layout->panel;
    long share = 4 * (PANEL + most * layout->right_block) / p->tiles;
    s.ahead_step = parts_of(share, s.blocks * s.words / RUN);
    for (long tile = 0, first = 0; tile < p->tiles; tile++, first += s.rows) {
      s.rows = first_row(p, tile + 1) - first;
      Tile *multiply_by = on_amx(layout) ? multiply_on_amx : TILES[layout->precision][s.rows - 1];
      s.left = p->left + tile * layout->tile + n * layout->left_block;
      for (long j = 0; j < count; j++) {
        const float *panel = panels + j * layout->panel;
        s.right = panel + PANEL + n * layout->right_block, s.to = to + first * outputs + j * PANEL;
        s.base = n ? s.to : panel, s.base_step = n ? outputs : 0;
        s.ahead = (char *)(panel + next) + tile * share;
        if ((j + 1) * PANEL <= columns) {
          multiply_by(&s);
        } else {
          multiply_ragged(multiply_by, s, columns - j * PANEL);
        }
      }
    }
  }
}

static void multiply_panels(Call *call, long start, long stop) {
  const Product *p = call->shared;
  long outputs = width_of(result(call, 0));
  bool amx = on_amx(&p->layout);
  if (amx) take_amx(&p->layout);
  for (long part = start, count; part < stop; part += count) {
    long layer = part / p->panels, panel = part % p->panels;
    count = least(p->rows > FEW_ROWS ? (amx ? AMX_GROUP : GROUP) : 1, least(stop - part, p->panels - panel));
    multiply_group(p, (float *)in(call, 2 + layer) + panel * p->layout.panel, count,
                   (float *)out(call, layer) + panel * PANEL, outputs, outputs - panel * PANEL);
  }
  if (amx) release_amx();
}

// rows, x, the packed weights of some layers of one size -> the result of each, on x or on its GELU
KERNEL(packed_dense) {
  Product p = {layout_of(attribute(call, "precision"), width_of(argument(call, 1))), real_rows(call)};
  p.tiles = parts_of(p.rows, p.layout.rows), p.panels = parts_of(width_of(result(call, 0)), PANEL);
  p.gelu = attribute(call, "gelu");
  if (!p.rows || !(p.left = scratch(call, p.tiles * p.layout.tile))) return;
  call->shared = &p;
  share_out(call, p.tiles * p.layout.blocks, 2, pack_blocks);
  share_out(call, (call->argument_count - 2) * p.panels, 2, multiply_panels);
  free(p.left);
}
