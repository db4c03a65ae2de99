// Arithmetic on vectors, written once for all processors.
#pragma once

#include <string.h>

#include PROCESSOR

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long parts_of(long size, long part) { return (size + part - 1) / part; }
INLINE long round_up(long size, long part) { return parts_of(size, part) * part; }

INLINE Floats all(float x) { return x - (Floats){0}; }
INLINE Floats only(Ints mask, Floats x) { return (Floats)(mask & (Ints)x); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE Ints lane_numbers(void) {
  Ints numbers;
  UNROLLED for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

INLINE float sum_of(Floats x) {
#pragma clang fp reassociate(on)
  float sum = 0;
  UNROLLED for (int i = 0; i < LANES; i++) sum += x[i];
  return sum;
}

INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE float largest_of(Floats x) { return __builtin_reduce_max(x); }

// `left` floats remain in the row, perhaps none. Lanes past them read as 0, and are not written.
INLINE Floats load(const float *from, long left) {
  Floats x = {0};
  if (__builtin_expect(left >= LANES, 1)) {
    memcpy(&x, from, sizeof x);
  } else {
    for (int i = 0; i < left; i++) x = choose(lane_numbers() == i, all(from[i]), x);
  }
  return x;
}

INLINE void store(float *to, Floats x, long left) {
  if (__builtin_expect(left >= LANES, 1)) {
    memcpy(to, &x, sizeof x);
  } else {
    UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < left) to[i] = x[i];
  }
}

// Adding this leaves the nearest integer in a float's low bits, and is defined for NaN too.
#define ROUNDER 0x1.8p23f

// For x up to 88. Below -87 it gives e^-87, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
  x = choose(x < -87.0f, all(-87.0f), x);
  Floats rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = (((r * (1.0f / 720) + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
  return ((series * r + 1) * r + 1) * (Floats)(((Bits)rounded + 127) << 23);
}

#if LANES == 4
#define ZIP(i) i, i + 4, i + 1, i + 5
#elif LANES == 8
#define ZIP(i) i, i + 8, i + 1, i + 9, i + 2, i + 10, i + 3, i + 11
#else
#define ZIP(i) i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, \
  i + 4, i + 20, i + 5, i + 21, i + 6, i + 22, i + 7, i + 23
#endif

// Interleaving the upper rows with the lower, log2(LANES) times, transposes a square.
INLINE void transpose(Floats rows[LANES]) {
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Floats zipped[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], ZIP(0));
      zipped[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], ZIP(LANES / 2));
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
  }
}
