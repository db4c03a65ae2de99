#include "amx.h"

#ifdef __AVX512VNNI__

#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

// Linux grants the tiles' registers on request, where the processor has them.
bool has_amx(void) {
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

// A left tile has a row for each line, and a right one a column.
void pack_tiles(Lines x, long lines, long depth, bool left, Tiles to, float *staged) {
  bool along = x.depth_step == 1;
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

#define LOAD(hint, tile, from) \
  __asm__ volatile("tileloadd" #hint " (%0,%1), %%tmm" #tile ::"r"(from), "r"(64L) : "memory")
#define ADD(signs, sum, a, b) __asm__ volatile("tdpb" #signs "d %tmm" #b ", %tmm" #a ", %tmm" #sum)
#define TAKE(tile, to) \
  __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1); tilezero %%tmm" #tile ::"r"(to), "r"(64L) : "memory")

// A tile of the result, from the sums of its bytes' products.
typedef struct {
  Target c;
  const float *row_units, *column_units;
} Pending;

INLINE void finish_rows(const Pending *p, Bits sums[4][TILE], long start, long stop) {
  for (long i = start; i < least(stop, p->c.rows); i++) {
    Ints whole = (Ints)((sums[0][i] << 16) + ((sums[1][i] + sums[2][i]) << 8) + sums[3][i]);
    Floats sum = __builtin_convertvector(whole, Floats) * p->row_units[i] * load(p->column_units, LANES);
    if (p->c.base) sum += load(p->c.base + i * p->c.base_step, p->c.columns);
    store(p->c.data + i * p->c.step, sum, p->c.columns);
  }
}

// The vector units finish one tile while AMX works on the next.
void multiply_tiles(Tiles a, Tiles b, long depth, Target c, Ahead ahead) {
  static const struct {
    uint8_t palette, unused[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {[0 ... 7] = 4 * LANES}, {[0 ... 7] = TILE}};
  __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
  long chunks = parts_of(words_in(depth, true), CHUNK), rows_at_once = parts_of(TILE, chunks);
  Fetch next = fetch_over(ahead, parts_of(c.rows, TILE) * parts_of(c.columns, TILE) * chunks);
  Bits sums[4][TILE];
  Pending last = {0};
  for (long i = 0; i < c.rows; i += TILE) {
    for (long j = 0; j < c.columns; j += TILE) {
      const float *left = a.words + i * a.room, *right = b.words + j * b.room;
      Target tile = {c.data + i * c.step + j, c.step, least(TILE, c.rows - i), c.columns - j,
                     c.base ? c.base + i * c.base_step + j : NULL, c.base_step};
      for (long k = 0, row = 0; k < chunks; k++, left += CHUNK * TILE, right += CHUNK * TILE) {
        LOAD(, 4, left);
        LOAD(t1, 6, right);
        ADD(ss, 0, 4, 6);
        LOAD(, 5, left + TILE * LANES);
        ADD(us, 1, 5, 6);
        LOAD(t1, 7, right + TILE * LANES);
        ADD(su, 2, 4, 7);
        ADD(uu, 3, 5, 7);
        finish_rows(&last, sums, row, row + rows_at_once);
        for (long stop = least(row + rows_at_once, TILE); row < stop; row++) {
          __builtin_prefetch(tile.data + row * tile.step, 1);
        }
        fetch(&next);
      }
      TAKE(0, sums[0]);
      TAKE(1, sums[1]);
      TAKE(2, sums[2]);
      TAKE(3, sums[3]);
      last = (Pending){tile, a.units + i, b.units + j};
    }
  }
  finish_rows(&last, sums, 0, TILE);
  __asm__ volatile("tilerelease");
}

#endif
