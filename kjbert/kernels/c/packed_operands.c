// Packs the weights and the rows, as packed.h describes them.

#include <math.h>

#include "call.h"
#include "packed.h"

#define HALF_NORM 177.0f
#define FLOOR 1e-33f  // as in pack.c

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

// Rounds a line to int8, and returns what a 1 stands for. `depth` is a multiple of 32.
//
// x86 adds two neighbouring products with saturation, and the rows' bytes reach 255 there. So two
// neighbours of the `weights` may together have a size of only 128.
INLINE float round_to_bytes(const float *line, long depth, bool weights, int offset, uint8_t *bytes) {
  Floats squares[2] = {0}, top[2] = {0};
  for (long k = 0; k < depth; k += 2 * LANES) {
    UNROLLED for (int i = 0; i < 2; i++) {
      Floats x = load(line + k + i * LANES, LANES), size = __builtin_elementwise_abs(x), pair = size;
      UNROLLED for (int j = 0; j < LANES; j++) pair[j] += weights ? size[j ^ 1] : 0;
      squares[i] += x * x;
      top[i] = larger(weights ? pair : size, top[i]);
    }
  }
  Ints first = (lane_numbers() & 2) == 0;
  Floats both = squares[0] + squares[1];
  float low = sum_of(only(first, both)), high = sum_of(only(~first, both));
  // NaN and infinity pass into the unit, and so into the product.
  float unit = sqrtf((low > high ? low : high) + 0 * low + FLOOR) * (1 / HALF_NORM);
  float by_size = largest_of(larger(top[0], top[1])) * (1 / 126.9f);
  if (by_size > unit) unit = by_size;
  Floats scale = all(1 / unit);
  for (long k = 0; k < depth; k += LANES) {
    typedef uint8_t Few __attribute__((vector_size(LANES)));
    Few few = __builtin_convertvector((Bits)(load(line + k, LANES) * scale + (ROUNDER + offset)), Few);
    memcpy(bytes + k, &few, LANES);
  }
  return unit;
}

// 2 to the x, within 2e-7 of it, for x between -125 and 125; beyond them, as at them.
INLINE Floats power_of_two(Floats x) {
  x = larger(smaller(x, all(125)), all(-125));
  Floats rounded = x + ROUNDER, r = x - (rounded - ROUNDER), square = r * r;
  Floats high = (r * 1.32647272e-3f + 9.67151264e-3f) * square + (r * 5.55073374e-2f + 0.240222421f);
  return (Floats)((Bits)(high * square + (r * 0.693146978f + 1)) + ((Bits)rounded << 23));
}

// The functions of gelu.c, without what only a gradient needs. In two passes, because a processor
// overlaps the work on several vectors only if each is short.
INLINE void apply_gelu(Gelu gelu, const float *line, long depth, float *to) {
  const float linear = -1.59576912f * 1.44269504f, cubic = linear * 0.044715f;
  for (long k = 0; k < depth; k += LANES) {
    Floats x = load(line + k, LANES);
    store(to + k, power_of_two(gelu == ERF_GELU ? x * x * -0.72134752f : x * (linear + cubic * (x * x))), LANES);
  }
  for (long k = 0; k < depth; k += LANES) {
    Floats x = load(line + k, LANES), power = load(to + k, LANES), size = __builtin_elementwise_abs(x);
    Floats t = 1 / (1 + 0.2316419f * size);
    Floats series = (((0.530702714f * t - 0.726576013f) * t + 0.710706871f) * t - 0.142248368f) * t + 0.127414796f;
    store(to + k, gelu == ERF_GELU ? larger(all(0), x) - size * power * t * series : x / (1 + power), LANES);
  }
}

void pack_rows(const Layout *layout, Lines x, long rows, long depth, Gelu gelu, float *block) {
  _Alignas(64) float padded[DEEPEST], gated[DEEPEST], rounded[BLOCK_WORDS];
  long whole = layout->block_depth, words = layout->words;
  for (long i = 0; i < rows; i++) {
    const float *line = from(x, i, 0).data;
    // The same rows' next block. Six short runs at a time are more than the processor foresees.
    for (long k = 0; k < whole; k += 16) __builtin_prefetch(line + whole + k);
    if (depth < whole) line = memcpy(memset(padded, 0, 4 * whole), line, 4 * depth);
    if (gelu == TANH_GELU) apply_gelu(TANH_GELU, line, whole, gated), line = gated;
    if (gelu == ERF_GELU) apply_gelu(ERF_GELU, line, whole, gated), line = gated;
    if (on_amx(layout)) {
      block[i] = round_to_bytes(line, whole, false, 0, (uint8_t *)(block + AMX_ROWS + i * words));
      continue;
    }
    if (layout->precision == INT8) {
      block[i] = round_to_bytes(line, whole, false, BYTE_OFFSET, (uint8_t *)rounded), line = rounded;
    } else if (layout->precision == INT16) {
      pack_left(rows_of(line, 0), 1, whole, 0, rounded, block + i), line = rounded;
    }
    for (long k = 0; k < words; k += RUN) memcpy(block + (1 + i) * RUN + k * ROWS, line + k, 4 * RUN);
  }
}

static void pack_bytes(const Layout *layout, Lines x, long lines, long depth, float *block) {
  float staged[PANEL][BYTE_DEPTH] = {0}, rounded[BYTE_DEPTH / 4], *words = block + header_of(INT8);
  for (long k = 0; k < depth; k++) {
    for (long j = 0; j < lines; j++) staged[j][k] = *from(x, j, k).data;
  }
  for (long j = 0; j < lines; j++) {
    block[j] = round_to_bytes(staged[j], layout->block_depth, true, 0, (uint8_t *)rounded);
    for (long k = 0; k < layout->words; k++) memcpy(words + k * PANEL + j, rounded + k, 4);
  }
  // Starting from here takes the rows' offset out again.
  for (long j = 0; j < PANEL; j += LANES) {
    Ints sum = {0}, offsets = (Ints)(BYTE_OFFSET + (Bytes){0});
    for (long k = 0; k < layout->words; k++) {
      sum = add_byte_products(sum, offsets, (Ints)-(Bytes)load(words + k * PANEL + j, LANES));
    }
    store(block + PANEL + j, (Floats)sum, LANES);
  }
}

static void pack_panels(Call *call, long start, long stop) {
  const Layout *layout = call->shared;
  long outputs = size_of(argument(call, 1));
  Lines kernel = columns_of(in(call, 0), outputs);
  float *packed = out(call, 0);
  memset(packed + start * layout->panel, 0, 4 * (stop - start) * layout->panel);
  for (long n = 0, k = 0; n < layout->blocks; n++, k += layout->block_depth) {
    for (long i = start; i < stop; i++) {
      long lines = least(PANEL, outputs - i * PANEL), depth = least(layout->block_depth, layout->depth - k);
      float *panel = packed + i * layout->panel, *block = panel + PANEL + n * layout->right_block;
      memcpy(panel, (float *)in(call, 1) + i * PANEL, 4 * lines);
      if (layout->precision == INT8) {
        pack_bytes(layout, from(kernel, i * PANEL, k), lines, depth, block);
      } else {
        Right to = {block + header_of(layout->precision), layout->precision == INT16 ? block : NULL};
        pack_right(from(kernel, i * PANEL, k), lines, depth, to);
      }
    }
  }
}

// The floats that `pack_weights` writes.
EXPORTED long kjbert_packed_size(long precision, long inputs, long outputs) {
  return parts_of(outputs, PANEL) * layout_of(precision, inputs).panel;
}

// kernel, bias -> both, packed
KERNEL(pack_weights) {
  long outputs = size_of(argument(call, 1));
  Layout layout = layout_of(attribute(call, "precision"), size_of(argument(call, 0)) / outputs);
  call->shared = &layout;
  share_out(call, parts_of(outputs, PANEL), 4, pack_panels);
}
