// GELU is x times a cumulative distribution: the normal one, or its approximation by tanh.

#include "call.h"

enum { GRAIN = 1 << 13 };

typedef struct {
  Floats share, density;  // the distribution, and its derivative
} Gate;

// (1 + tanh u) / 2 is 1 / (1 + e^-2u). Taken from the smaller tail, no exponential overflows.
INLINE Gate tanh_gate(Floats x) {
  const float linear = 1.59576912f, cubic = linear * 0.044715f;  // 2 sqrt(2 / pi)
  Floats twice = x * (linear + cubic * x * x);
  Floats small = exponential(-__builtin_elementwise_abs(twice)), large = 1 / (1 + small);
  small *= large;
  return (Gate){choose(x < 0, small, large), small * large * (linear + 3 * cubic * x * x)};
}

// Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
INLINE Gate erf_gate(Floats x) {
  Floats density = 0.39894228f * exponential(-0.5f * x * x);
  Floats t = 1 / (1 + 0.2316419f * __builtin_elementwise_abs(x));
  Floats series = (((1.33027443f * t - 1.82125598f) * t + 1.78147794f) * t - 0.35656378f) * t;
  Floats tail = density * t * (series + 0.31938153f);
  return (Gate){choose(x < 0, tail, 1 - tail), density};
}

static void gelu_range(Call *call, long start, long stop) {
  const float *x = in(call, 1);
  float *y = out(call, 0);
  bool erf = attribute(call, "erf");
  for (long i = start; i < stop; i += LANES) {
    Floats value = load(x + i, stop - i);
    store(y + i, value * (erf ? erf_gate(value) : tanh_gate(value)).share, stop - i);
  }
}

static void gelu_range_back(Call *call, long start, long stop) {
  const float *x = in(call, 1), *dy = in(call, 2);
  float *dx = out(call, 0);
  bool erf = attribute(call, "erf");
  for (long i = start; i < stop; i += LANES) {
    Floats value = load(x + i, stop - i);
    Gate gate = erf ? erf_gate(value) : tanh_gate(value);
    store(dx + i, load(dy + i, stop - i) * (gate.share + value * gate.density), stop - i);
  }
}

// rows, x -> y
KERNEL(gelu) { share_out(call, real_rows(call) * width_of(result(call, 0)), GRAIN, gelu_range); }

// rows, x, dy -> dx
KERNEL(gelu_gradient) {
  share_out(call, real_rows(call) * width_of(result(call, 0)), GRAIN, gelu_range_back);
}
