#include "amx.h"

#ifdef __AVX512VNNI__

#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

// Linux grants the tiles' registers on request, where the processor has them.
int has_amx(void) {
#ifdef __linux__
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  static atomic_int state;
  if (!state) state = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? -1 : 1;
  return state > 0;
#else
  return false;
#endif
}

// Row i of the chunk is made of the vectors at `first + i * step` and `second + i * step`.
INLINE void split(const float *first, long firsts, const float *second, long seconds, long step,
                  bool turn, float *chunk) {
  UNROLLED for (int low = 0; low < 2; low++) {
    Floats rows[TILE];
    UNROLLED for (int i = 0; i < TILE; i++) {
      Bits a = i < firsts ? (Bits)load(first + i * step, LANES) : (Bits){0};
      Bits b = i < seconds ? (Bits)load(second + i * step, LANES) : (Bits){0};
      rows[i] = (Floats)(((low ? a : a >> 8) & 0x00FF00FF) | ((low ? b << 8 : b) & 0xFF00FF00));
    }
    if (turn) transpose(rows);
    UNROLLED for (int i = 0; i < TILE; i++) store(chunk + (low * TILE + i) * LANES, rows[i], LANES);
  }
}

// Each word pairs an element with the one TILE further in depth. What `x` lacks is 0.
INLINE void round_tile(Lines x, long lines, long depth, bool along, bool turn, float *tile) {
  static const uint16_t zipped[2 * LANES] = {ZIP(0), ZIP(LANES / 2)};
  Floats rows[TILE], order = load((const float *)zipped, LANES);
  UNROLLED for (int i = 0; i < TILE; i++) {
    Floats halves[2];
    UNROLLED for (int h = 0; h < 2; h++) {
      halves[h] = along ? load(from(x, i, h * TILE).data, i < lines ? depth - h * TILE : 0)
                        : load(from(x, 0, h * TILE + i).data, h * TILE + i < depth ? lines : 0);
    }
    __asm__("vcvtne2ps2bf16 %1, %2, %0\n\tvpermw %0, %3, %0"
            : "=&v"(rows[i]) : "v"(halves[0]), "v"(halves[1]), "v"(order));
  }
  if (turn) transpose(rows);
  UNROLLED for (int i = 0; i < TILE; i++) store(tile + i * LANES, rows[i], LANES);
}

// It goes along memory first.
INLINE void pack_bfloat16(Lines x, long lines, long depth, bool along, bool turn, Tiles to) {
  long groups = 2 * parts_of(lines, 2 * TILE), chunks = parts_of(depth, 2 * TILE);
  for (long outer = 0; outer < (along ? groups : chunks); outer++) {
    for (long inner = 0; inner < (along ? chunks : groups); inner++) {
      long group = along ? outer : inner, j = group * TILE, k = (along ? inner : outer) * 2 * TILE;
      float *tile = to.words + group / 2 * 2 * TILE * to.room + (k + group % 2 * TILE) * LANES;
      bool whole = j + TILE <= lines && k + 2 * TILE <= depth;
      if (whole) round_tile(from(x, j, k), TILE, 2 * TILE, along, turn, tile);
      else round_tile(from(x, j, k), lines - j, depth - k, along, turn, tile);
    }
  }
}

// A left tile has a row for each line, and a right one a column.
void pack_tiles(Lines x, long lines, long depth, bool left, Tiles to, float *staged) {
  bool along = x.depth_step == 1;
  if (!to.units && along) return pack_bfloat16(x, lines, depth, true, !left, to);
  if (!to.units) return pack_bfloat16(x, lines, depth, false, left, to);
  long words = words_in(depth, true), at_once = along ? TILE : STAGED_LINES;
  for (long start = 0; start < lines; start += at_once) {
    long count = least(at_once, lines - start);
    if (along) pack_left(from(x, start, 0), count, depth, to.room, staged, to.units + start);
    else pack_right(from(x, start, 0), count, depth, (Right){staged, to.units + start});
    for (long j = 0; j < count; j += TILE) {
      for (long k = 0; k < words; k += CHUNK) {
        float *chunk = to.words + (start + j) * to.room + k * TILE;
        if (along) {
          split(staged + k, count, staged + k + TILE, k + TILE < words ? count : 0, to.room, !left, chunk);
        } else {
          const float *first = staged + (j / PANEL * words + k) * PANEL + j % PANEL;
          split(first, words - k, first + TILE * PANEL, words - k - TILE, PANEL, left, chunk);
        }
      }
    }
  }
}

#define ADD(signs, sum, a, b) if (int16) PRODUCT(signs##d, sum, a, b); else PRODUCT(f16ps, sum, a, b)

// A square of the result, whose four tiles of sums are done.
typedef struct {
  Target c;
  const float *row_units, *column_units;
} Pending;

INLINE void finish_rows(bool int16, const Pending *p, Bits sums[4 * TILE], long start, long stop) {
  for (long i = start; i < least(stop, p->c.rows); i++) {
    UNROLLED for (int j = 0; j < (int16 ? 1 : 2) * TILE; j += TILE) {
      Floats sum = (Floats)sums[2 * j + i];
      if (int16) {
        Bits whole = (sums[i] << 16) + ((sums[TILE + i] + sums[2 * TILE + i]) << 8) + sums[3 * TILE + i];
        sum = __builtin_convertvector((Ints)whole, Floats) * p->row_units[i] * load(p->column_units, LANES);
      }
      if (p->c.base) sum += load(p->c.base + i * p->c.base_step + j, p->c.columns - j);
      store(p->c.data + i * p->c.step + j, sum, p->c.columns - j);
    }
  }
}

// The vector units finish one square while AMX works on the next.
INLINE void multiply_squares(bool int16, Tiles a, Tiles b, long depth, Target c, Ahead ahead) {
  static const AmxShapes shapes = {1, {0}, {[0 ... 7] = 4 * LANES}, {[0 ... 7] = TILE}};
  __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
  long side = int16 ? TILE : 2 * TILE, chunks = parts_of(words_in(depth, true), CHUNK * TILE / side);
  long rows_at_once = parts_of(side, chunks);
  Fetch next = fetch_over(ahead, parts_of(c.rows, side) * parts_of(c.columns, side) * chunks);
  Bits sums[4 * TILE];
  Pending last = {0};
  for (long i = 0; i < c.rows; i += side) {
    for (long j = 0; j < c.columns; j += side) {
      const float *left = a.words + i * a.room, *right = b.words + j * b.room;
      Target tile = {c.data + i * c.step + j, c.step, least(side, c.rows - i), c.columns - j,
                     c.base ? c.base + i * c.base_step + j : NULL, c.base_step};
      for (long k = 0, row = 0; k < chunks; k++, left += CHUNK * TILE, right += CHUNK * TILE) {
        LOAD(, 4, left, 4 * LANES);
        LOAD(t1, 6, right, 4 * LANES);
        ADD(ss, 0, 4, 6);
        LOAD(, 5, left + TILE * LANES, 4 * LANES);
        ADD(us, 1, 5, 6);
        LOAD(t1, 7, right + TILE * LANES, 4 * LANES);
        ADD(su, 2, 4, 7);
        ADD(uu, 3, 5, 7);
        finish_rows(int16, &last, sums, row, row + rows_at_once);
        for (long stop = least(row + rows_at_once, side); row < stop; row++) {
          UNROLLED for (int h = 0; h < side; h += TILE) __builtin_prefetch(tile.data + row * c.step + h, 1);
        }
        fetch(&next);
      }
      TAKE(0, sums);
      TAKE(1, sums + TILE);
      TAKE(2, sums + 2 * TILE);
      TAKE(3, sums + 3 * TILE);
      last = (Pending){tile, int16 ? a.units + i : NULL, int16 ? b.units + j : NULL};
    }
  }
  finish_rows(int16, &last, sums, 0, side);
  __asm__ volatile("tilerelease");
}

void multiply_tiles(Tiles a, Tiles b, long depth, Target c, Ahead ahead) {
  if (b.units) multiply_squares(true, a, b, depth, c, ahead);
  else multiply_squares(false, a, b, depth, c, ahead);
}

#endif
