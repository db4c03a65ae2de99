// AMX's instructions in plain C, as Intel's manual defines them, so that any machine can test amx.c.
// It stands in for the end of processors/avx512.h.

#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// A test sets this before the library's first use.
__attribute__((weak, visibility("default"))) bool emulates_amx;

#define AMX_IS_BUILT true
static inline bool request_amx(void) { return emulates_amx; }

__attribute__((weak)) _Thread_local struct {
  bool is_configured;
  union {
    uint8_t bytes[16][64];
    uint16_t halves[16][32];
    uint32_t words[16][16];
    float floats[16][16];
  } tiles[8];
} amx_state;

// Only palette 1 with eight whole tiles is emulated.
static inline void amx_configure(const uint8_t *shapes) {
  uint8_t expected[64] = {1};
  for (int i = 0; i < 8; i++) expected[16 + 2 * i] = 64, expected[48 + i] = 16;
  if (memcmp(shapes, expected, 64)) abort();
  memset(&amx_state, 0, sizeof amx_state);
  amx_state.is_configured = true;
}

static inline void amx_load(int tile, const void *from, long row_bytes) {
  if (!amx_state.is_configured) abort();
  for (int i = 0; i < 16; i++) memcpy(amx_state.tiles[tile].bytes[i], (const char *)from + i * row_bytes, 64);
}

static inline float amx_widen(uint16_t half) {
  union {
    uint32_t bits;
    float value;
  } both = {(uint32_t)half << 16};
  return both.value;
}

// `kind` is "f16ps", or starts with the signedness of a's bytes and of b's.
__attribute__((weak, noinline)) void amx_multiply(const char *kind, int sum, int a, int b) {
  typeof(*amx_state.tiles) *c = amx_state.tiles + sum, *x = amx_state.tiles + a, *y = amx_state.tiles + b;
  int x_sign = kind[0] == 's' ? 128 : 0, y_sign = kind[1] == 's' ? 128 : 0;
  for (int m = 0; m < 16; m++) {
    for (int k = 0; k < 16; k++) {
      for (int n = 0; n < 16 && kind[0] == 'f'; n++) {
        for (int i = 0; i < 2; i++) c->floats[m][n] += amx_widen(x->halves[m][2 * k + i]) * amx_widen(y->halves[k][2 * n + i]);
      }
      for (int n = 0; n < 16 && kind[0] != 'f'; n++) {
        for (int i = 0; i < 4; i++) {
          c->words[m][n] += ((x->bytes[m][4 * k + i] ^ x_sign) - x_sign) * ((y->bytes[k][4 * n + i] ^ y_sign) - y_sign);
        }
      }
    }
  }
}

#define AMX_CONFIGURE(shapes) amx_configure((const uint8_t *)&(shapes))
#define AMX_RELEASE() (amx_state.is_configured = false)
#define AMX_LOAD(hint, tile, from, row_bytes) amx_load(tile, from, row_bytes)
#define AMX_MULTIPLY(kind, sum, a, b) amx_multiply(#kind, sum, a, b)
#define AMX_STORE_AND_ZERO(tile, to) (memcpy(to, amx_state.tiles + tile, 1024), memset(amx_state.tiles + tile, 0, 1024))
