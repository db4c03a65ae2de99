// Lays operands out as the microkernel reads them, and rounds them to int16 if they have units.

#include <math.h>

#include "matmul.h"

#define NORM 32000.0f
// Above all that squares too small for float32 could add up to. It also serves lines of zeros.
#define FLOOR 1e-33f

// NaN and infinity pass into the unit, and so into the product.
INLINE float unit_of(float squares) { return sqrtf(squares + FLOOR) * (1 / NORM); }
INLINE Bits rounded(Floats x, Floats scale) { return (Bits)(x * scale + ROUNDER); }

// ---- Lines that run along memory ----

INLINE float unit_along(const float *line, long depth) {
  Floats squares[4] = {0};
  long k = 0;
  for (; k + 4 * LANES <= depth; k += 4 * LANES) {
    UNROLLED for (int i = 0; i < 4; i++) {
      Floats x = load(line + k + i * LANES, LANES);
      squares[i] += x * x;
    }
  }
  for (; k < depth; k += LANES) {
    Floats x = load(line + k, depth - k);
    squares[0] += x * x;
  }
  return unit_of(sum_of(squares[0] + squares[1] + (squares[2] + squares[3])));
}

// Writes whole vectors.
INLINE void pack_line(const float *line, long depth, float *words, float *unit) {
  if (!unit) {
    for (long k = 0; k < depth; k += LANES) store(words + k, load(line + k, depth - k), LANES);
    return;
  }
  *unit = unit_along(line, depth);
  Floats scale = all(1 / *unit);
  for (long k = 0; k < depth; k += 2 * LANES) {
    Bits low = rounded(load(line + k, depth - k), scale);
    Bits high = rounded(load(line + k + LANES, depth - k - LANES), scale);
    Halves halves[2] = {__builtin_convertvector(low, Halves), __builtin_convertvector(high, Halves)};
    memcpy(words + k / 2, halves, sizeof halves);
  }
}

static void transpose_lines(Lines x, long lines, long depth, Right to) {
  enum { MOST = 512 };  // words: LANES lines of them stay in the first cache
  long words = words_in(depth, to.units);
  Floats staged[LANES][MOST / LANES + 1];
  for (long j = 0; j < round_up(lines, PANEL); j += LANES) {
    const float *line[LANES];
    for (long i = 0; i < LANES; i++) {
      line[i] = from(x, least(j + i, lines - 1), 0).data;  // the last line fills the panel
      if (to.units) {
        pack_line(line[i], depth, (float *)staged[i], to.units + j + i);
        line[i] = (float *)staged[i];
      }
    }
    float *panel = to.words + j / PANEL * words * PANEL + j % PANEL;
    for (long k = 0; k < words; k += LANES) {
      Floats square[LANES];
      if (k + LANES <= words) {
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(line[i] + k, LANES);
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++) store(panel + (k + i) * PANEL, square[i], LANES);
      } else {
        for (long w = k; w < words; w++) {
          for (int i = 0; i < LANES; i++) memcpy(panel + w * PANEL + i, line[i] + w, 4);
        }
      }
    }
  }
}

// ---- Lines that run across memory ----

enum { STRIP = 192 };  // lines at a time: a multiple of ROWS and of every PANEL

// Word k of a group of `group` lines goes to words[k * group]; groups lie `group_step` apart.
INLINE void pack_strip(Lines x, long lines, long depth, long group, long group_step, float *words,
                       float *units) {
  long padded = round_up(lines, group), step = x.depth_step, k = 0;
  Floats scales[STRIP / LANES] = {0};
  if (units) {
    for (; k + 4 <= depth; k += 4) {
      for (long j = 0; j < lines; j += LANES) {
        Floats squares = scales[j / LANES];
        UNROLLED for (int i = 0; i < 4; i++) {
          Floats value = load(x.data + (k + i) * step + j, lines - j);
          squares += value * value;
        }
        scales[j / LANES] = squares;
      }
    }
    for (; k < depth; k++) {
      for (long j = 0; j < lines; j += LANES) {
        Floats value = load(x.data + k * step + j, lines - j);
        scales[j / LANES] += value * value;
      }
    }
    for (long j = 0; j < padded; j++) {
      units[j] = unit_of(((float *)scales)[j]);
      ((float *)scales)[j] = 1 / units[j];
    }
  }
  for (k = 0; k < words_in(depth, units); k++) {
    const float *first = x.data + (units ? 2 * k : k) * step;
    bool paired = 2 * k + 1 < depth;
    float staged[STRIP], *to = words + k * group;
    for (unsigned long j = 0; j < (unsigned long)padded; j += LANES) {
      Floats word = load(first + j, lines - j);
      if (units) {
        Bits high = {0}, low = rounded(word, scales[j / LANES]);
        if (paired) high = rounded(load(first + step + j, lines - j), scales[j / LANES]);
        word = (Floats)((low & 0xFFFF) | high << 16);
      }
      store(group % LANES ? staged + j : to + j / group * group_step + j % group, word, LANES);
    }
    for (long j = 0; group % LANES && j < padded; j += group, to += group_step) {
      memcpy(to, staged + j, 4 * group);
    }
  }
}

INLINE void pack_across(Lines x, long lines, long depth, long group, long room, float *words,
                        float *units) {
  for (long j = 0; j < lines; j += STRIP) {
    long count = least(STRIP, lines - j);
    // Apart, so that each is compiled without the other's branches.
    if (units) {
      pack_strip(from(x, j, 0), count, depth, group, group * room, words + j * room, units + j);
    } else {
      pack_strip(from(x, j, 0), count, depth, group, group * room, words + j * room, NULL);
    }
  }
}

void pack_left(Lines x, long lines, long depth, long room, float *words, float *units) {
  if (x.depth_step != 1) return pack_across(x, lines, depth, ROWS, room, words, units);
  for (long i = 0; i < lines; i++) {
    pack_line(from(x, i, 0).data, depth, words + i * room, units ? units + i : NULL);
  }
}

void pack_right(Lines x, long lines, long depth, Right to) {
  if (x.depth_step == 1) return transpose_lines(x, lines, depth, to);
  pack_across(x, lines, depth, PANEL, words_in(depth, to.units), to.words, to.units);
}
