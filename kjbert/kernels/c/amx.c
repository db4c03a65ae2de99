// The microkernel on Intel's AMX, whose eight registers each hold 16 × 16 words.
//
// Registers 0 to 3 hold sums, 4 and 5 the left operand, and 6 and 7 the right one. In int8 and
// bfloat16 the four sums make a square of 32 × 32 results. In int16 they are the four products of
// high and low bytes for a square of 16 × 16. The integer sums are exactly those of matmul.c, so no
// result depends on which of the two ran.

#include "matmul.h"

#if AMX_IS_BUILT

enum { SIDE = 16 };

void configure_amx(void) {
  static const struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {[0 ... 7] = 4 * SIDE}, {[0 ... 7] = SIDE}};
  AMX_CONFIGURE(shapes);
}

void release_amx(void) { AMX_RELEASE(); }

// Registers 0 and 1 make the first half, and 2 and 3 the second.
typedef Bits Sums[2][2 * SIDE];

// One block's square of sums, which is still to be scaled and added to the result.
typedef struct {
  const float *row_scales, *column_scales;
  const ResultRow *results;
  long rows, column;
  bool is_first, is_last;  // of the call's blocks. Between them, the result waits in `partial`.
} Square;

INLINE void finish_rows(Precision precision, const Square *square, bool continues, Sums sums, Sums partial,
                        long start, long stop) {
  for (long i = start; i < min(stop, square->rows); i++) {
    const ResultRow *row = square->results + i;
    const float *base = continues ? row->result : row->base;
    UNROLLED for (int half = 0; half < (precision == INT16 ? 1 : 2); half++) {
      long column = square->column + half * SIDE;
      Floats total = !square->is_first ? (Floats)partial[half][i] : base ? load(base + column) : (Floats){0};
      Bits sum = sums[half][i];
      if (precision == INT16) sum = (sum << 16) + ((sums[0][SIDE + i] + sums[1][i]) << 8) + sums[1][SIDE + i];
      if (precision == BFLOAT16) {
        total += (Floats)sum;
      } else {
        Floats scaled = __builtin_convertvector((Ints)sum, Floats) * square->row_scales[i];
        total = scaled * load(square->column_scales + half * SIDE) + total;
      }
      store(square->is_last ? row->result + column : (float *)&partial[half][i], total);
    }
  }
}

#define MULTIPLY(int16_kind, sum, a, b)                               \
  if (precision == INT16) AMX_MULTIPLY(int16_kind, sum, a, b);        \
  else if (precision == INT8) AMX_MULTIPLY(ssd, sum, a, b);           \
  else AMX_MULTIPLY(f16ps, sum, a, b)

// The vector units finish one square while AMX works on the next.
INLINE void multiply_tile(Precision precision, const TileProduct *p) {
  const bool int16 = precision == INT16;
  const long block_words = precision == INT8 ? BLOCK / 4 : BLOCK / 2, side = int16 ? SIDE : 2 * SIDE;
  const long word_step = int16 ? 2 * SIDE : SIDE;
  // From the words of register 4 to those of 5, and from those of 6 to those of 7.
  const long second_left = int16 ? SIDE : SIDE * block_words, second_right = int16 ? SIDE * PANEL : SIDE;
  const char *ahead = p->ahead;
  long ahead_lines = ceil_div(p->ahead_step * word_step / UNROLLED_WORDS, 64 * (PANEL / side) * ceil_div(p->rows, side));
  Sums sums, partial;
  Square previous = {0};
  for (long i = 0; i < p->rows; i += side) {
    for (long j = 0; j < PANEL; j += side) {
      bool has_second_left = int16 || p->rows > SIDE;
      for (long n = 0; n < p->blocks; n++) {
        const float *tile = p->left + n * AMX_TILE_ROWS * (1 + block_words);
        const float *panel = p->right + n * (PANEL_HEADER + PANEL * block_words) + j;
        long words = n == p->blocks - 1 ? p->last_words : block_words;
        long rows_per_step = ceil_div(side, words / word_step);
        for (long k = 0, row = 0; k < words; k += word_step, row += rows_per_step) {
          const float *left = tile + AMX_TILE_ROWS + i * block_words + k, *right = panel + PANEL_HEADER + k * PANEL;
          AMX_LOAD(, 4, left, 4 * block_words);
          AMX_LOAD(t1, 6, right, 4 * PANEL);
          MULTIPLY(ssd, 0, 4, 6);
          AMX_LOAD(t1, 7, right + second_right, 4 * PANEL);
          MULTIPLY(sud, 2, 4, 7);
          if (has_second_left) {
            AMX_LOAD(, 5, left + second_left, 4 * block_words);
            MULTIPLY(usd, 1, 5, 6);
            MULTIPLY(uud, 3, 5, 7);
          }
          for (long line = 0; line < ahead_lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
          finish_rows(precision, &previous, p->continues, sums, partial, row, row + rows_per_step);
        }
        AMX_STORE_AND_ZERO(0, sums[0]);
        AMX_STORE_AND_ZERO(2, sums[1]);
        if (has_second_left) {
          AMX_STORE_AND_ZERO(1, sums[0] + SIDE);
          AMX_STORE_AND_ZERO(3, sums[1] + SIDE);
        }
        previous = (Square){tile + i, panel, p->results + i, min(side, p->rows - i), p->column + j, n == 0,
                            n == p->blocks - 1};
      }
    }
  }
  finish_rows(precision, &previous, p->continues, sums, partial, 0, side);
}

static void multiply_int8(const TileProduct *p) { multiply_tile(INT8, p); }
static void multiply_int16(const TileProduct *p) { multiply_tile(INT16, p); }
static void multiply_bfloat16(const TileProduct *p) { multiply_tile(BFLOAT16, p); }

Microkernel *amx_microkernel(Precision precision) {
  return precision == INT8 ? multiply_int8 : precision == INT16 ? multiply_int16 : multiply_bfloat16;
}

#endif
