// Arithmetic on vectors, written once for all processors.
#pragma once

#include <string.h>

#include PROCESSOR

// Defaults for what a processor's header leaves out.
#ifndef AMX_IS_BUILT
#define AMX_IS_BUILT false
#endif
#ifndef INT16_IS_SLOW
#define INT16_IS_SLOW false
#endif
#ifndef IN_ORDER
#define IN_ORDER(sum)
#endif

enum { LINE_FLOATS = 16 };  // in a cache line

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long size, long part) { return (size + part - 1) / part; }
INLINE long round_up(long size, long part) { return ceil_div(size, part) * part; }

INLINE Floats broadcast(float x) { return x - (Floats){0}; }
INLINE Floats zero_unless(Ints mask, Floats x) { return (Floats)(mask & (Ints)x); }
INLINE Floats where(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}
INLINE Floats absolute(Floats x) { return __builtin_elementwise_abs(x); }
// These two return `b` if either is NaN.
INLINE Floats maximum(Floats a, Floats b) { return where(a > b, a, b); }
INLINE Floats minimum(Floats a, Floats b) { return where(a < b, a, b); }

INLINE Ints lane_numbers(void) {
  Ints numbers;
  UNROLLED for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

// Lane i gets the value of lane i ^ distance.
INLINE Floats swap_lanes(Floats x, int distance) {
  Floats swapped;
  UNROLLED for (int i = 0; i < LANES; i++) swapped[i] = x[i ^ distance];
  return swapped;
}

INLINE float sum_of_lanes(Floats x) {
  UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x += swap_lanes(x, distance);
  return x[0];
}

INLINE float maximum_of_lanes(Floats x) {
  UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x = maximum(x, swap_lanes(x, distance));
  return x[0];
}

INLINE Floats load(const float *from) {
  Floats x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

// For the end of a row, where `count` floats remain. Lanes past them read as 0, and are not written.
INLINE Floats load_up_to(const float *from, long count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  Floats x = {0};
  for (int i = 0; i < count; i++) x = where(lane_numbers() == i, broadcast(from[i]), x);
  return x;
}

INLINE void store_up_to(float *to, Floats x, long count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, x);
  UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < count) to[i] = x[i];
}

// Asks for `count` floats to be brought into the second-level cache.
INLINE void prefetch(const float *from, long count) {
  for (long i = 0; i < count; i += LINE_FLOATS) __builtin_prefetch(from + i, 0, 2);
}

// Adding this to a small float leaves the nearest integer in its low bits. Unlike a conversion, that
// is defined for NaN too.
#define ROUNDER 0x1.8p23f
#define LOG2_E 1.44269504f

// 2 to the x, with a relative error of 2e-7, for x up to 125. Below -125 it is as at -125.
INLINE Floats power_of_two(Floats x) {
  x = maximum(broadcast(-125), x);
  Floats rounded = x + ROUNDER, r = x - (rounded - ROUNDER), square = r * r;
  Floats high = (r * 1.32647272e-3f + 9.67151264e-3f) * square + (r * 5.55073374e-2f + 0.240222421f);
  return (high * square + (r * 0.693146978f + 1)) * (Floats)(((Bits)rounded + 127) << 23);
}

// Lane i of the result is lane INDEX(i, size) of `a` and `b` laid end to end.
#define FOUR_LANES(INDEX, size, i) INDEX((i), size), INDEX((i + 1), size), INDEX((i + 2), size), INDEX((i + 3), size)
#define EIGHT_LANES(INDEX, size, i) FOUR_LANES(INDEX, size, i), FOUR_LANES(INDEX, size, i + 4)
#if LANES == 4
#define SHUFFLE(a, b, INDEX, size) __builtin_shufflevector(a, b, FOUR_LANES(INDEX, size, 0))
#elif LANES == 8
#define SHUFFLE(a, b, INDEX, size) __builtin_shufflevector(a, b, EIGHT_LANES(INDEX, size, 0))
#else
#define SHUFFLE(a, b, INDEX, size) __builtin_shufflevector(a, b, EIGHT_LANES(INDEX, size, 0), EIGHT_LANES(INDEX, size, 8))
#endif

// Within each four lanes, these interleave the first two lanes of `a` and `b`, or the last two.
#define ZIP_LOW(i, unused) (i / 4 * 4 + i % 4 / 2 + i % 2 * LANES)
#define ZIP_HIGH(i, unused) (ZIP_LOW(i, unused) + 2)
// These swap the odd blocks of `size` lanes in `a` with the even ones in `b`.
#define SWAP_LOW(i, size) (i & size ? LANES + i - size : i)
#define SWAP_HIGH(i, size) (i & size ? LANES + i : (i + size) % LANES)
#define SWAP_BLOCKS(rows, size)                                                  \
  UNROLLED for (int i = 0; i + size < LANES; i++) {                              \
    if (i & size) continue;                                                      \
    Floats a = rows[i], b = rows[i + size];                                      \
    rows[i] = SHUFFLE(a, b, SWAP_LOW, size), rows[i + size] = SHUFFLE(a, b, SWAP_HIGH, size); \
  }

// Transposes a square of floats: first each of its squares of 4 × 4, and then the blocks they form.
INLINE void transpose(Floats rows[LANES]) {
  UNROLLED for (int round = 0; round < 2; round++) {
    UNROLLED for (int i = 0; i < LANES; i += 4) {
      Floats a = rows[i], b = rows[i + 1], c = rows[i + 2], d = rows[i + 3];
      rows[i] = SHUFFLE(a, c, ZIP_LOW, 0), rows[i + 1] = SHUFFLE(a, c, ZIP_HIGH, 0);
      rows[i + 2] = SHUFFLE(b, d, ZIP_LOW, 0), rows[i + 3] = SHUFFLE(b, d, ZIP_HIGH, 0);
    }
  }
  SWAP_BLOCKS(rows, 4)
  SWAP_BLOCKS(rows, 8)
}
