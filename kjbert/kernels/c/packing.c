// Quantizes and lays out the operands of a matrix product, in the formats of packing.h.

#include "packing.h"

#include <math.h>
#include <stdatomic.h>

#define INT16_NORM 32000.0f
#define INT8_HALF_NORM 177.0f
#define INT8_LARGEST 126.9f
// This is above all that squares too small for float32 could add up to. It also serves lines of zeros.
#define SMALLEST_SQUARE 1e-33f

bool kjbert_has_amx(void) {
#if AMX_IS_BUILT
  static atomic_int answer;
  if (!answer) answer = request_amx() ? 1 : -1;
  return answer > 0;
#else
  return false;
#endif
}

Layout layout_of(Precision precision, long depth, long spread) {
  Layout layout = {precision, .amx = precision != FLOAT32 && kjbert_has_amx(), .spread = spread, .depth = depth};
  layout.shift = precision == INT8 ? 2 : precision == INT16 || layout.amx;
  long multiple = layout.amx ? (precision == INT16 ? 32 : 16) : max(spread, UNROLLED_WORDS);
  layout.blocks = ceil_div(depth, BLOCK);
  layout.block_words = BLOCK >> layout.shift;
  layout.last_words = round_up(ceil_div(depth - (layout.blocks - 1) * BLOCK, 1 << layout.shift), multiple);
  layout.tile_rows = layout.amx ? AMX_TILE_ROWS : TILE_ROWS;
  layout.tile_header = round_up(layout.tile_rows, LINE_FLOATS);
  layout.tile_block = layout.tile_header + layout.tile_rows * layout.block_words;
  layout.panel_block = PANEL_HEADER + PANEL * layout.block_words;
  layout.tile_size = layout.blocks * layout.tile_block;
  layout.panel_size = layout.blocks * layout.panel_block;
  return layout;
}

// ---- Rounding the numbers of LANES words ----

// How a word is made. Unlike a Layout, this is known when the functions below are compiled.
typedef enum { ONE_FLOAT32, ONE_BFLOAT16, TWO_BFLOAT16, TWO_INT16, FOUR_INT8 } Word;

INLINE int numbers_in(Word word) { return word == FOUR_INT8 ? 4 : word >= TWO_BFLOAT16 ? 2 : 1; }

#define FOR_THE_WORD_OF(layout, function, ...)                          \
  ((layout)->precision == INT8      ? function(FOUR_INT8, __VA_ARGS__)    \
   : (layout)->precision == INT16   ? function(TWO_INT16, __VA_ARGS__)    \
   : (layout)->precision == FLOAT32 ? function(ONE_FLOAT32, __VA_ARGS__)  \
   : (layout)->amx                  ? function(TWO_BFLOAT16, __VA_ARGS__) \
                                    : function(ONE_BFLOAT16, __VA_ARGS__))

// The statistics of a line's block, from which its quantization scale follows.
typedef struct {
  Floats low_squares, high_squares, largest;
} Sizes;

// x86 adds two neighbouring int8 products with saturation, and the left operand's bytes reach 255
// there. So in the right operand, two neighbours together may have a size of only 128.
INLINE void measure(Word word, bool is_right, const Floats x[4], Sizes *sizes) {
  if (word != FOUR_INT8) {
    sizes->low_squares += x[0] * x[0];
    if (numbers_in(word) == 2) sizes->high_squares += x[1] * x[1];
    return;
  }
  sizes->low_squares += x[0] * x[0] + x[1] * x[1];
  sizes->high_squares += x[2] * x[2] + x[3] * x[3];
  Floats low = is_right ? absolute(x[0]) + absolute(x[1]) : maximum(absolute(x[0]), absolute(x[1]));
  Floats high = is_right ? absolute(x[2]) + absolute(x[3]) : maximum(absolute(x[2]), absolute(x[3]));
  sizes->largest = maximum(maximum(low, high), sizes->largest);
}

// Returns the value of an integer 1. NaN and infinity pass into the scale, and so into the product.
INLINE Floats scale_of(Word word, Sizes sizes) {
  Floats both = sizes.low_squares + sizes.high_squares;
  if (word == TWO_INT16) return __builtin_elementwise_sqrt(both + SMALLEST_SQUARE) * (1 / INT16_NORM);
  if (word != FOUR_INT8) return broadcast(1);
  Floats squares = maximum(sizes.low_squares, sizes.high_squares) + (0 * both + SMALLEST_SQUARE);
  return maximum(sizes.largest * (1 / INT8_LARGEST), __builtin_elementwise_sqrt(squares) * (1 / INT8_HALF_NORM));
}

// Rounds to the nearest bfloat16, and on a tie to the even one.
INLINE Bits to_bfloat16(Floats x) {
  Bits bits = (Bits)x;
  return (Bits)where(x == x, (Floats)(bits + 0x7FFF + (bits >> 16 & 1)), broadcast(NAN)) & 0xFFFF0000;
}

// Integers are rounded as unsigned ones, so that they can be added into a word without masks. An
// int8 keeps that offset of 128 if `is_unsigned`.
INLINE Floats make_words(Word word, const Floats x[4], Floats factor, bool is_unsigned) {
  const uint32_t rounder = 0x4B400000;  // the bits of ROUNDER
  if (word == ONE_FLOAT32) return x[0] * factor;
  if (word == ONE_BFLOAT16) return (Floats)to_bfloat16(x[0] * factor);
  if (word == TWO_BFLOAT16) return (Floats)(to_bfloat16(x[0] * factor) >> 16 | to_bfloat16(x[1] * factor));
  int bits = word == TWO_INT16 ? 16 : 8;
  Bits sum = {0};
  UNROLLED for (int j = 0; j < numbers_in(word); j++) {
    sum += ((Bits)(x[j] * factor + (ROUNDER + (1 << (bits - 1)))) - rounder) << (j * bits);
  }
  return (Floats)(sum ^ (word == TWO_INT16 ? 0x80008000 : is_unsigned ? 0 : 0x80808080));
}

// AMX multiplies bytes, so there an int16 is cut into a signed high byte and an unsigned low one. Of
// every 32 words, the first 16 get the high bytes and the others the low ones. It takes word k and
// word k + 16.
INLINE void split_bytes(float *first, float *second) {
  Bits a = (Bits)load(first), b = (Bits)load(second);
  store(first, (Floats)((a >> 8 & 0x00FF00FF) | (b & 0xFF00FF00)));
  store(second, (Floats)((a & 0x00FF00FF) | (b << 8 & 0xFF00FF00)));
}

// ---- Lines that run along memory ----

enum { BLOCKS_AT_A_TIME = 8 };

INLINE void load_along(Word word, const float *block, long k, Floats x[4]) {
  UNROLLED for (int j = 0; j < numbers_in(word); j++) x[j] = load(block + k / 16 * 16 * numbers_in(word) + k % 16 + 16 * j);
}

// All scales come first, so that the processor can overlap their square roots and divisions.
INLINE float pack_blocks_of_row(Word word, const Layout *layout, const float *x, long blocks, float factor,
                                float *tile, long row) {
  const long words = BLOCK / numbers_in(word);
  float factors[BLOCKS_AT_A_TIME], squares = 0;
  Floats numbers[4];
  for (long n = 0; n < blocks; n++) {
    Sizes sizes = {0};
    UNROLLED for (long k = 0; k < words; k += LANES) {
      load_along(word, x + n * BLOCK, k, numbers);
      measure(word, false, numbers, &sizes);
    }
    float low = sum_of_lanes(sizes.low_squares), high = sum_of_lanes(sizes.high_squares);
    float scale = scale_of(word, (Sizes){{low}, {high}, {maximum_of_lanes(sizes.largest)}})[0];
    squares += low + high;
    tile[n * layout->tile_block + row] = scale * factor;
    factors[n] = word >= TWO_INT16 ? 1 / scale : factor;
  }
  bool amx = AMX_IS_BUILT && layout->amx;
  for (long n = 0; n < blocks; n++) {
    float *to = tile + n * layout->tile_block + layout->tile_header + row * words;
    UNROLLED for (long k = 0; k < words; k += LANES) {
      load_along(word, x + n * BLOCK, k, numbers);
      store(to + k, make_words(word, numbers, broadcast(factors[n]), INT8_OFFSET != 0 && !amx));
    }
    for (long k = 0; amx && word == TWO_INT16 && k < words; k += 32) split_bytes(to + k, to + k + 16);
  }
  return squares;
}

float pack_row(const Layout *layout, const float *x, Activation activation, float factor, float *left, long row) {
  _Alignas(64) float staged[BLOCKS_AT_A_TIME * BLOCK];
  float *tile = left + (uint32_t)row / (uint32_t)layout->tile_rows * layout->tile_size, squares = 0;
  row = (uint32_t)row % (uint32_t)layout->tile_rows;
  for (long n = 0; n < layout->blocks; n += BLOCKS_AT_A_TIME) {
    long blocks = min(BLOCKS_AT_A_TIME, layout->blocks - n), count = min(blocks * BLOCK, layout->depth - n * BLOCK);
    const float *from = x + n * BLOCK;
    if (activation != IDENTITY || count % BLOCK) {
      activate(activation, from, count, staged);
      memset(staged + count, 0, 4 * (blocks * BLOCK - count));
      from = staged;
    }
    float *to = tile + n * layout->tile_block;
    squares += FOR_THE_WORD_OF(layout, pack_blocks_of_row, layout, from, blocks, factor, to, row);
  }
  return squares;
}

// ---- Lines that run across memory ----

INLINE long depth_of_block(const Layout *layout, long block) { return min(BLOCK, layout->depth - block * BLOCK); }
INLINE long words_of_block(const Layout *layout, long block) {
  return block == layout->blocks - 1 ? layout->last_words : layout->block_words;
}

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

// Writes LANES lines of a panel's block. `x` has all the depth that the words hold.
INLINE void pack_lanes(Word word, const Layout *layout, const float *x, long step, long words, float *block) {
  // Words come in runs. Within a run, the numbers of the next word lie `next` further on.
  long apart = layout->spread * step, run = layout->spread > 1 ? layout->spread : words;
  long next = layout->spread > 1 ? step : numbers_in(word) * step;
  Floats numbers[4];
  Sizes sizes = {0};
  for (long k = 0; word >= TWO_INT16 && k < words;) {
    const float *first = x + k * numbers_in(word) * step;
#pragma clang loop unroll_count(2)
    for (long stop = k + run; k < stop; k++, first += next) {
      UNROLLED for (int j = 0; j < numbers_in(word); j++) numbers[j] = load(first + j * apart);
      __builtin_prefetch(block + PANEL_HEADER + k * PANEL, 1);
      measure(word, true, numbers, &sizes);
    }
  }
  Floats scale = scale_of(word, sizes), factor = 1 / scale;
  Ints start = {0};  // Starting from this sum takes the left operand's INT8_OFFSET out again.
  for (long k = 0; k < words;) {
    const float *first = x + k * numbers_in(word) * step;
#pragma clang loop unroll_count(2)
    for (long stop = k + run; k < stop; k++, first += next) {
      UNROLLED for (int j = 0; j < numbers_in(word); j++) numbers[j] = load(first + j * apart);
      Floats packed = make_words(word, numbers, factor, false);
      store(block + PANEL_HEADER + k * PANEL, packed);
      if (word != FOUR_INT8 || INT8_OFFSET == 0) continue;
      start = add_int8_products(start, (Ints)(INT8_OFFSET + (Bytes){0}), (Ints)-(Bytes)packed);
    }
  }
  store(block, scale), store(block + PANEL, (Floats)start);
  for (long k = 0; AMX_IS_BUILT && layout->amx && word == TWO_INT16 && k < words; k++) {
    if (!(k & 16)) split_bytes(block + PANEL_HEADER + k * PANEL, block + PANEL_HEADER + (k + 16) * PANEL);
  }
}

// Writes one block of one panel. Element k of line j is x[k * depth_step + j * line_step].
static void pack_panel(const Layout *layout, const float *x, long depth_step, long line_step, long block,
                       long lines, float *to) {
  long depth = depth_of_block(layout, block), words = words_of_block(layout, block), padded = words << layout->shift;
  Floats staged[BLOCK];
  for (long j = 0; j < PANEL; j += LANES) {
    const float *from = (float *)staged;
    long step = LANES, k = 0;
    bool whole = j + LANES <= lines;
    if (line_step == 1 && whole && depth == padded) {
      from = x + j, step = depth_step;
    } else {
      for (; line_step == 1 && j < lines && k < depth; k++) staged[k] = load_up_to(x + k * depth_step + j, lines - j);
      for (; line_step != 1 && whole && k + LANES <= depth; k += LANES) {
        Floats square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(x + (j + i) * line_step + k);
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++) staged[k + i] = square[i];
      }
      memset(staged + k, 0, sizeof(Floats) * (padded - k));
      for (; k < depth; k++) {
        for (long i = 0; i < min(LANES, lines - j); i++) staged[k][i] = x[k * depth_step + (j + i) * line_step];
      }
    }
    FOR_THE_WORD_OF(layout, pack_lanes, layout, from, step, words, to + j);
  }
}

INLINE float *block_of_panel(const Layout *layout, float *right, long line, long block) {
  return right + line / PANEL * layout->panel_size + block * layout->panel_block;
}

void pack_columns(const Layout *layout, const float *x, long step, long block, long first, long count, float *right) {
  for (long j = 0; j < count; j += PANEL) {
    pack_panel(layout, x + j, step, 1, block, count - j, block_of_panel(layout, right, first + j, block));
  }
}

void pack_rows_as_columns(const Layout *layout, const float *x, long step, long block, long first, long count,
                          float *right) {
  for (long j = 0; j < count; j += PANEL) {
    pack_panel(layout, x + j * step, 1, step, block, count - j, block_of_panel(layout, right, first + j, block));
  }
}

// This packs panels and transposes their words. That would be wrong in int8, where it is never used.
void pack_columns_as_rows(const Layout *layout, const float *x, long step, long block, long first, long count,
                          float *left) {
  _Alignas(64) float panel[PANEL_HEADER + PANEL * BLOCK];
  float *tile = left + first / layout->tile_rows * layout->tile_size + block * layout->tile_block;
  long words = words_of_block(layout, block), row = 0;
  for (long j = 0; j < count; j += LANES) {
    if (j % PANEL == 0) pack_panel(layout, x + j, step, 1, block, count - j, panel);
    float *lines[LANES], unused[BLOCK];
    for (long i = 0; i < LANES; i++) {
      lines[i] = j + i < count ? tile + layout->tile_header + row * layout->block_words : unused;
      if (j + i < count) tile[row] = panel[j % PANEL + i];
      if (++row == layout->tile_rows) row = 0, tile += layout->tile_size;
    }
    for (long k = 0; k < words; k += LANES) {
      Floats square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(panel + PANEL_HEADER + (k + i) * PANEL + j % PANEL);
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(lines[i] + k, square[i]);
    }
  }
}
