// Products of int16 and of bfloat16 on Intel's AMX, which multiplies tiles of 1 KB.
//
// An int16 is cut into a signed high byte and an unsigned low one. The four products of those
// add up to the very sums of `multiply`, so a result does not depend on which of the two ran.
#pragma once

#include "call.h"
#include "matmul.h"

// A tile has TILE lines, and a chunk two tiles. For int16 they hold the high and the low bytes of
// CHUNK words. For bfloat16 they hold half as many words, of twice as many lines.
enum { TILE = 16, CHUNK = 32, STAGED_LINES = 192 };

// The chunks of the same lines follow each other. `room` words a line is a multiple of CHUNK.
typedef struct {
  float *words, *units;  // lines are rounded up to PANEL; bfloat16 has no units
  long room;
} Tiles;

#ifdef __AVX512VNNI__
enum { AMX_IS_BUILT = true };
EXPORTED int has_amx(void);
#else
enum { AMX_IS_BUILT = false };
INLINE int has_amx(void) { return false; }
#endif

// For int16, `staged` has room for STAGED_LINES lines.
void pack_tiles(Lines x, long lines, long depth, bool left, Tiles to, float *staged);
void multiply_tiles(Tiles a, Tiles b, long depth, Target c, Ahead ahead);

// What `ldtilecfg` reads: the size of each register.
typedef struct {
  uint8_t palette, unused[15];
  uint16_t bytes[16];
  uint8_t rows[16];
} AmxShapes;

#define LOAD(hint, tile, from, bytes) \
  __asm__ volatile("tileloadd" #hint " (%0,%1), %%tmm" #tile ::"r"(from), "r"((long)(bytes)) : "memory")
#define PRODUCT(kind, sum, a, b) __asm__ volatile("tdpb" #kind " %tmm" #b ", %tmm" #a ", %tmm" #sum)
#define TAKE(tile, to) \
  __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1); tilezero %%tmm" #tile ::"r"(to), "r"(64L) : "memory")
