// Products of int16 on Intel's AMX, which multiplies tiles of bytes.
//
// Each number is cut into a signed high byte and an unsigned low one. The four products of those
// add up to the very sums of `multiply`, so a result does not depend on which of the two ran.
#pragma once

#include "matmul.h"

// A tile has TILE lines. A chunk is CHUNK words of each: a tile of high bytes, then one of low.
enum { TILE = 16, CHUNK = 32, STAGED_LINES = 192 };

// The chunks of TILE lines follow each other. `room` words a line is a multiple of CHUNK.
typedef struct {
  float *words, *units;  // lines are rounded up to PANEL
  long room;
} Tiles;

#ifdef __AVX512VNNI__
enum { AMX_IS_BUILT = true };
bool has_amx(void);
#else
enum { AMX_IS_BUILT = false };
INLINE bool has_amx(void) { return false; }
#endif

// `staged` has room for STAGED_LINES lines.
void pack_tiles(Lines x, long lines, long depth, bool left, Tiles to, float *staged);
void multiply_tiles(Tiles a, Tiles b, long depth, Target c, Ahead ahead);
