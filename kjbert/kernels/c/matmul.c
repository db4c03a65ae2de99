#include "matmul.h"

enum { STRETCH = LANES == 16 ? 16 : 512 };  // words; smaller tiles lose by being interrupted

// The microkernel: ROWS × PANEL sums stay in registers over the whole depth. Only the ragged tiles
// at the edges, which are not `whole`, pay for checks.
INLINE void multiply_tile(bool int16, bool whole, const Left *a, const Right *b, long words,
                          const Target *target, Fetch *next) {
  const float *lines[ROWS], *panel = b->words;
  UNROLLED for (int i = 0; i < ROWS; i++) {
    lines[i] = a->words + (whole ? i : least(i, target->rows - 1)) * a->line_step;
  }
  Floats sums[ROWS][PANEL_VECTORS] = {0};
  for (long k = 0, step = a->word_step, done = 0, row = 0; done < words; done += STRETCH) {
    fetch(next);
    for (long stop = least(row + STRETCH / 8, target->rows); row < stop; row++) {
      const float *sums_to = target->data + row * target->step;
      UNROLLED for (int j = 0; j < PANEL; j += 16) __builtin_prefetch(sums_to + j, 1);
    }
#pragma clang loop unroll(disable)
    for (long stop = least(done + STRETCH, words) * step; k < stop; k += step, panel += PANEL) {
      Floats right[PANEL_VECTORS];
      UNROLLED for (int j = 0; j < PANEL_VECTORS; j++) right[j] = load(panel + j * LANES, LANES);
      UNROLLED for (int i = 0; i < ROWS; i++) {
        int32_t word;
        memcpy(&word, lines[i] + k, sizeof word);
        Ints left = word + (Ints){0};
        UNROLLED for (int j = 0; j < PANEL_VECTORS; j++) {
          sums[i][j] = int16 ? (Floats)add_products((Ints)sums[i][j], left, (Ints)right[j])
                             : sums[i][j] + (Floats)left * right[j];
        }
      }
    }
  }
  Target c = *target;
  const float *row_units = a->units, *column_units = b->units;
  UNROLLED for (int i = 0; i < ROWS; i++) {
    UNROLLED for (int j = 0; j < PANEL; j += LANES) {
      if (!whole && i >= c.rows) continue;
      long left = whole ? LANES : c.columns - j;
      Floats sum = sums[i][j / LANES];
      if (int16) {
        sum = __builtin_convertvector((Ints)sum, Floats) * row_units[i] * load(column_units + j, LANES);
      }
      if (c.base) sum += load(c.base + i * c.base_step + j, left);
      store(c.data + i * c.step + j, sum, left);
    }
  }
}

// A function for each case: inlined, the loops around it would take the microkernel's registers.
#define TILE(name, int16, whole)                                                            \
  static void name(const Left *a, const Right *b, long words, const Target *c, Fetch *next) { \
    multiply_tile(int16, whole, a, b, words, c, next);                                      \
  }
TILE(ragged_float32, false, false)
TILE(whole_float32, false, true)
TILE(ragged_int16, true, false)
TILE(whole_int16, true, true)
static typeof(whole_int16) *const TILES[2][2] = {{ragged_float32, whole_float32}, {ragged_int16, whole_int16}};

// The left tile stays in the first cache while the right block passes it from the second.
void multiply(Left a, Right b, long depth, Target c, Ahead ahead) {
  bool int16 = b.units;
  long words = words_in(depth, int16), tiles = parts_of(c.rows, ROWS) * parts_of(c.columns, PANEL);
  Fetch next = fetch_over(ahead, tiles * parts_of(words, STRETCH));
  for (long i = 0; i < c.rows; i += ROWS, a.words += a.tile_step) {
    for (long j = 0; j < c.columns; j += PANEL) {
      Right panel = {b.words + j * words, int16 ? b.units + j : NULL};
      Target tile = {c.data + i * c.step + j, c.step, least(ROWS, c.rows - i), c.columns - j,
                     c.base ? c.base + i * c.base_step + j : NULL, c.base_step};
      TILES[int16][tile.rows == ROWS && tile.columns >= PANEL](&a, &panel, words, &tile, &next);
    }
    if (int16) a.units += ROWS;
  }
}
