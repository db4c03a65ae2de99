// What several kernels do to rows: sums over them, and dropout.
#pragma once

#include "call.h"

// Adds the rows of `x` to `sums`, each times that row of `factors` if there are any.
INLINE void add_rows(float *sums, const float *x, const float *factors, long rows, long width,
                     long step) {
  for (long i = 0; i < rows; i += 8) {
    for (long j = 0; j < width; j += LANES) {
      Floats sum = {0};
      for (long at = i * step + j, n = least(8, rows - i); n--; at += step) {
        sum += load(x + at, width - j) * (factors ? load(factors + at, width - j) : all(1));
      }
      store(sums + j, load(sums + j, width - j) + sum, width - j);
    }
  }
}

// The hash of kernels/dropout.py.
#define GOLDEN 0x9E3779B9u
#define SCRAMBLE(x) ((x) = ((x) ^ (x) >> 16) * 0x7FEB352Du, (x) = ((x) ^ (x) >> 15) * 0x846CA68Bu)

typedef struct {
  uint32_t salt, threshold;
  float scale;
} Dropout;

INLINE Dropout dropout_of(const Call *call) {
  return (Dropout){attribute(call, "salt"), attribute(call, "threshold"), attribute(call, "scale")};
}

// The counters of a token's LANES features from `feature` on.
INLINE Bits counters(Dropout dropout, uint32_t key, uint32_t feature) {
  key ^= dropout.salt;
  SCRAMBLE(key);
  return (key ^ key >> 16) + ((Bits)lane_numbers() + feature) * GOLDEN;
}

// Drops from `x`, and moves the counters on to the next vector.
INLINE Floats drop(Dropout dropout, Bits *counters, Floats x) {
  if (!dropout.threshold) return x;
  Bits hash = *counters;
  *counters += LANES * GOLDEN;
  SCRAMBLE(hash);
  return only(hash >= dropout.threshold, x * dropout.scale);
}
