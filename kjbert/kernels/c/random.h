// Random numbers from a hash, for dropout and for sampling. model/dropout.py has the same hash.
#pragma once

#include "kernel.h"

#define GOLDEN 0x9E3779B9u
#define SCRAMBLE(x) ((x) = ((x) ^ (x) >> 16) * 0x7FEB352Du, (x) = ((x) ^ (x) >> 15) * 0x846CA68Bu)

// Returns random bits for one token of one step (`key`) at one place in the model (`salt`).
INLINE uint32_t hash(uint32_t key, uint32_t salt) {
  key ^= salt;
  SCRAMBLE(key);
  return key ^ key >> 16;
}

typedef struct {
  uint32_t salt, threshold;  // A hash below the threshold drops its element.
  float scale;
} Dropout;

INLINE Dropout dropout_of(const Call *call) {
  return (Dropout){attribute(call, "salt"), attribute(call, "threshold"), attribute(call, "scale")};
}

// The counters that `drop` hashes, for a token's LANES features from `feature` on.
INLINE Bits dropout_counters(Dropout dropout, uint32_t key, uint32_t feature) {
  return hash(key, dropout.salt) + ((Bits)lane_numbers() + feature) * GOLDEN;
}

// Applies dropout to `x`, and moves the counters on to the next LANES features.
INLINE Floats drop(Dropout dropout, Bits *counters, Floats x) {
  if (!dropout.threshold) return x;
  Bits hashes = *counters;
  *counters += LANES * GOLDEN;
  SCRAMBLE(hashes);
  return zero_unless(hashes >= dropout.threshold, x * dropout.scale);
}
