// The activation functions and their derivatives.

#include "kernel.h"

// Both forms of GELU are x times a cumulative distribution: the normal one, or its approximation
// by tanh, for which (1 + tanh u) / 2 is 1 / (1 + e^-2u).
#define LINEAR 1.59576912f  // 2 sqrt(2 / pi)
#define CUBIC (LINEAR * 0.044715f)

// Every activation but ReLU needs one exponential.
INLINE Floats exponential_for(Activation activation, Floats x) {
  if (activation == GELU_ERF) return power_of_two(x * x * (-0.5f * LOG2_E));
  Floats exponent = activation == TANH ? x * (-2 * LOG2_E) : x * (-LINEAR * LOG2_E - CUBIC * LOG2_E * (x * x));
  return power_of_two(minimum(broadcast(100), exponent));
}

// The normal distribution's upper tail beyond |x|, by Abramowitz and Stegun's formula 26.2.17, which
// is within 7.5e-8.
INLINE Floats normal_tail(Floats x, Floats exponential) {
  Floats t = 1 / (1 + 0.2316419f * absolute(x));
  Floats series = (((0.530702714f * t - 0.726576013f) * t + 0.710706871f) * t - 0.142248368f) * t + 0.127414796f;
  return exponential * t * series;
}

INLINE Floats value_of(Activation activation, Floats x, Floats exponential) {
  switch (activation) {
    case GELU_TANH: return x / (1 + exponential);
    case GELU_ERF: return maximum(broadcast(0), x) - absolute(x) * normal_tail(x, exponential);
    case TANH: return (1 - exponential) / (1 + exponential);
    default: return maximum(broadcast(0), x);
  }
}

INLINE Floats derivative_of(Activation activation, Floats x, Floats exponential) {
  Floats sigmoid = 1 / (1 + exponential), density = exponential * sigmoid * sigmoid;
  Floats tail = normal_tail(x, exponential);
  switch (activation) {
    case GELU_TANH: return sigmoid + x * density * (LINEAR + 3 * CUBIC * (x * x));
    case GELU_ERF: return where(x < 0, tail, 1 - tail) + x * exponential * 0.39894228f;
    case TANH: return 4 * density;
    default: return zero_unless(x > 0, broadcast(1));
  }
}

// Writes the activation of `x` to `y`, or if `backward` multiplies `y` by its derivative. It takes two
// passes, because a processor overlaps the work on several vectors only if that on each is short.
INLINE void apply(Activation activation, bool backward, const float *x, long count, float *y) {
  enum { PIECE = 256 };
  Floats exponentials[PIECE / LANES];
  for (; count > 0; count -= PIECE, x += PIECE, y += PIECE) {
    long size = min(count, PIECE);
    for (long i = 0; i < size; i += LANES) {
      exponentials[i / LANES] = exponential_for(activation, load_up_to(x + i, size - i));
    }
    for (long i = 0; i < size; i += LANES) {
      Floats input = load_up_to(x + i, size - i), exponential = exponentials[i / LANES];
      Floats result = backward ? load_up_to(y + i, size - i) * derivative_of(activation, input, exponential)
                            : value_of(activation, input, exponential);
      store_up_to(y + i, result, size - i);
    }
  }
}

// Each case is compiled without the others' branches.
INLINE void apply_any(Activation activation, bool backward, const float *x, long count, float *y) {
  switch (activation) {
    case GELU_TANH: return apply(GELU_TANH, backward, x, count, y);
    case GELU_ERF: return apply(GELU_ERF, backward, x, count, y);
    case TANH: return apply(TANH, backward, x, count, y);
    case RELU: return apply(RELU, backward, x, count, y);
    case IDENTITY: if (!backward) memcpy(y, x, 4 * count);
  }
}

void activate(Activation activation, const float *x, long count, float *y) {
  apply_any(activation, false, x, count, y);
}

static void activate_rows(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *x = call->arrays, *y = x + 1;
  activate(attribute(call, "activation"), row_of(x, start), (stop - start) * x->width, row_of(y, start));
}

// x -> y
KERNEL(activation) { parallel_for_rows(call, call->arrays, activate_rows); }

static void multiply_by_derivatives(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *x = call->arrays, *gradient = x + 1;
  Activation activation = attribute(call, "activation");
  for (long i = start; i < stop; i++) {
    if (gradient->present[i]) apply_any(activation, true, row_of(x, i), x->width, row_of(gradient, i));
  }
}

// Turns dy into dx in place: x -> the sparse gradient
KERNEL(activation_gradient) { parallel_for_rows(call, call->arrays, multiply_by_derivatives); }

// to[i] = a[i] * b[i], for `count` floats.
INLINE void multiply_elements(float *to, const float *a, const float *b, long count) {
  for (long i = 0, left = count; left > 0; i += LANES, left -= LANES) {
    store_up_to(to + i, load_up_to(a + i, left) * load_up_to(b + i, left), left);
  }
}

static void gate_rows(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *gate = call->arrays, *x = gate + 1, *y = gate + 2;
  Activation activation = attribute(call, "activation");
  for (long i = start; i < stop; i++) {
    activate(activation, row_of(gate, i), x->width, row_of(y, i));
    multiply_elements(row_of(y, i), row_of(y, i), row_of(x, i), x->width);
  }
}

// gate, x -> activation(gate) * x
KERNEL(gated_activation) { parallel_for_rows(call, call->arrays, gate_rows); }

static void gate_rows_backward(const void *context, long start, long stop) {
  const Call *call = context;
  const Array *gate = call->arrays, *x = gate + 1, *dy = gate + 2, *d_gate = gate + 3, *dx = gate + 4;
  Activation activation = attribute(call, "activation");
  for (long i = start, width = x->width; i < stop; i++) {
    if (!(d_gate->present[i] = dx->present[i] = dy->present[i])) continue;
    activate(activation, row_of(gate, i), width, row_of(dx, i));
    multiply_elements(row_of(dx, i), row_of(dx, i), row_of(dy, i), width);
    multiply_elements(row_of(d_gate, i), row_of(x, i), row_of(dy, i), width);
    apply_any(activation, true, row_of(gate, i), width, row_of(d_gate, i));
  }
}

// gate, x, dy -> d_gate, dx
KERNEL(gated_activation_gradients) { parallel_for_rows(call, call->arrays, gate_rows_backward); }
