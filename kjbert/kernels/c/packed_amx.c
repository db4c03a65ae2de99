// Prediction's int8 products on AMX. The sums, and so the results, are those of packed_dense.c.
//
// Registers 0 to 3 hold a square of the result, 4 and 5 its rows, and 6 and 7 its columns. A block
// goes through them in two halves.

#include "packed.h"

#ifdef __AVX512VNNI__

void take_amx(const Layout *layout) {
  uint8_t half = layout->words / 2;
  AmxShapes shapes = {1, {0}, {[0 ... 3] = 4 * LANES, 4 * half, 4 * half, 4 * LANES, 4 * LANES},
                      {[0 ... 5] = TILE, half, half}};
  __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

void release_amx(void) { __asm__ volatile("tilerelease"); }

typedef Ints Sums[2][AMX_ROWS];

// A block's square, which is to be scaled and added to `base`.
typedef struct {
  const float *row_units, *column_units, *base;
  float *to;
  long base_step, step;
} Square;

INLINE void finish(const Square *q, Sums sums, long first, long stop) {
  Floats units[2] = {load(q->column_units, LANES), load(q->column_units + LANES, LANES)};
  const float *base = q->base + first * q->base_step;
  float *to = q->to + first * q->step;
  for (long i = first; i < stop; i++, base += q->base_step, to += q->step) {
    UNROLLED for (int j = 0; j < 2; j++) {
      Floats sum = __builtin_convertvector(sums[j][i], Floats) * q->row_units[i];
      store(to + j * LANES, sum * units[j] + load(base + j * LANES, LANES), LANES);
    }
  }
}

// The vector units finish one square while AMX works on the next.
void multiply_on_amx(const Stretch *s) {
  long words = s->words, half = words / 2, rows = s->rows, lines = parts_of(s->ahead_step * words, 4 * 64 * RUN);
  const char *ahead = s->ahead;
  Sums sums;
  _Alignas(64) float so_far[AMX_ROWS][2 * LANES];
  Square last = {0};
  for (long j = 0; j < PANEL; j += 2 * LANES) {
    const float *left = s->left, *right = s->right + j;
    for (long n = 0; n < s->blocks; n++) {
      Square square = {left, right, so_far[0], so_far[0], 2 * LANES, 2 * LANES};
      if (n == 0) square.base = s->base + j, square.base_step = s->base_step;
      if (n == s->blocks - 1) square.to = s->to + j, square.step = s->step;
      left += AMX_ROWS, right += header_of(INT8);
      UNROLLED for (int k = 0; k < 2; k++, left += half, right += half * PANEL) {
        LOAD(, 4, left, 4 * words);
        LOAD(t1, 6, right, 4 * PANEL);
        PRODUCT(ssd, 0, 4, 6);
        LOAD(t1, 7, right + LANES, 4 * PANEL);
        PRODUCT(ssd, 2, 4, 7);
        if (rows > TILE) {
          LOAD(, 5, left + TILE * words, 4 * words);
          PRODUCT(ssd, 1, 5, 6);
          PRODUCT(ssd, 3, 5, 7);
        }
        for (long i = 0; i < lines; i++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
        if (last.to) finish(&last, sums, k * rows / 2, (k + 1) * rows / 2);
      }
      TAKE(0, sums[0]);
      TAKE(2, sums[1]);
      if (rows > TILE) {
        TAKE(1, sums[0] + TILE);
        TAKE(3, sums[1] + TILE);
      }
      left += (AMX_ROWS - 1) * words, last = square;
    }
  }
  finish(&last, sums, 0, rows);
}

#endif
