// Rotary position embeddings (RoPE). In each head, channel c and channel c + size / 2 form a pair,
// which is turned by an angle that grows with the token's position.

#include "kernel.h"

static void rotate_rows(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *positions = call->arrays, *table = positions + 1, *x = positions + 2, *y = positions + 3;
  long half = table->width / 2;
  float direction = attribute(call, "direction");
  for (long i = start; i < stop; i++) {
    if (x->present && !(y->present[i] = x->present[i])) continue;
    const float *cosines = row_of(table, min((uint32_t)integers(positions)[i], table->rows - 1)), *sines = cosines + half;
    for (long head = 0; head < x->width; head += table->width) {
      const float *from = row_of(x, i) + head;
      float *to = row_of(y, i) + head;
      for (long c = 0, left = half; left > 0; c += LANES, left -= LANES) {
        Floats a = load_up_to(from + c, left), b = load_up_to(from + half + c, left);
        Floats cosine = load_up_to(cosines + c, left), sine = load_up_to(sines + c, left) * direction;
        store_up_to(to + c, a * cosine - b * sine, left);
        store_up_to(to + half + c, b * cosine + a * sine, left);
      }
    }
  }
}

// positions, a table with each position's cosines and then its sines, x -> y. With a direction of -1
// it turns the other way, which is its gradient.
KERNEL(rotate) { parallel_for_rows(call, call->arrays + 2, rotate_rows); }
