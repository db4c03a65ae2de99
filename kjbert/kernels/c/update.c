// Adam and its variants for all weights, together with the sum over devices that it needs.
//
// The devices share the process's memory, so they meet here and use each other's arrays in place.
// Each takes its slice of every weight: it sums the devices' gradients for that slice, and writes
// the new values to all replicas. XLA's own collectives copy, in one thread.

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "call.h"

// These arguments come first, and then four for each weight. The results are the gradient's norm,
// and the first three of the four again, in place.
enum { DEVICE, LOSS, FACTORS, DECAYS, FIXED };
enum { WEIGHT, FIRST_MOMENT, SECOND_MOMENT, GRADIENT, EACH };
enum { CHUNK = 4096, PART = 16 * CHUNK };

typedef struct {
  Call *call;
  long number, devices, weights;
  long *firsts;  // the device's slices are cut into parts: each weight's first, and their number
  double *squares, total;  // of each part, and their sum
  float scale;
} Device;

// One step runs at a time: see training/step.py.
static Device *team[MOST_DEVICES];

static void meet(long devices) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static pthread_cond_t all_here = PTHREAD_COND_INITIALIZER;
  static long present, meetings;
  if (devices == 1) return;
  pthread_mutex_lock(&lock);
  long meeting = meetings;
  if (++present == devices) {
    present = 0, meetings++;
    pthread_cond_broadcast(&all_here);
  }
  while (meetings == meeting) pthread_cond_wait(&all_here, &lock);
  pthread_mutex_unlock(&lock);
}

INLINE Device *member(Device *own, long d) { return own->devices == 1 ? own : team[d]; }

INLINE float *array_of(Device *own, long d, long weight, int part) {
  Call *call = member(own, d)->call;
  return part == GRADIENT ? in(call, FIXED + EACH * weight + part) : out(call, 1 + 3 * weight + part);
}

typedef struct {
  long start, stop;
  long held_from;  // where the device's moments begin, if it holds only its slice of them; or -1
} Slice;

static Slice slice_of(Device *own, long weight) {
  long size = size_of(argument(own->call, FIXED + EACH * weight + WEIGHT));
  long held = size_of(argument(own->call, FIXED + EACH * weight + FIRST_MOMENT));
  long start = size * own->number / own->devices;
  return (Slice){start, size * (own->number + 1) / own->devices, held < size ? start : -1};
}

// Moves `weight` on to the one that has the part.
INLINE Slice part_of(Device *own, long part, long *weight) {
  while (own->firsts[*weight + 1] <= part) ++*weight;
  Slice slice = slice_of(own, *weight);
  long start = slice.start + (part - own->firsts[*weight]) * PART;
  return (Slice){start, least(start + PART, slice.stop), slice.held_from};
}

// Points `gradients` at element `at` of each device's.
INLINE void find_gradients(Device *own, long weight, long at, const float **gradients) {
  for (long d = 0; d < own->devices; d++) gradients[d] = array_of(own, d, weight, GRADIENT) + at;
}

// One core draws more from main memory when it asks well ahead.
INLINE Floats streamed(const float *from, long left) {
  __builtin_prefetch((const void *)((uintptr_t)from + 1024));
  return load(from, left);
}

INLINE Floats summed(const float **gradients, long devices, long i, long left) {
  Floats sum = streamed(gradients[0] + i, left);
  for (long d = 1; d < devices; d++) sum += streamed(gradients[d] + i, left);
  return sum;
}

static void square_slices(Call *call, long first, long last) {
  Device *own = call->shared;
  const float *gradients[MOST_DEVICES];
  for (long part = first, weight = 0; part < last; part++) {
    Slice slice = part_of(own, part, &weight);
    find_gradients(own, weight, 0, gradients);
    double total = 0;
    for (long at = slice.start; at < slice.stop; at += CHUNK) {
      Floats squares = {0};
      for (long i = at, stop = least(at + CHUNK, slice.stop); i < stop; i += LANES) {
        Floats gradient = summed(gradients, own->devices, i, stop - i);
        squares += gradient * gradient;
      }
      total += sum_of(squares);
    }
    own->squares[part] = total;
  }
}

INLINE bool any_gradient(Device *own, long weight, long start, long size) {
  const float *gradients[MOST_DEVICES];
  find_gradients(own, weight, start, gradients);
  Floats sizes = {0};
  for (long i = 0; i < size; i += LANES) {
    sizes += __builtin_elementwise_abs(summed(gradients, own->devices, i, size - i));
  }
  return sum_of(sizes) > 0;
}

// The step is (a m + b g) / (sqrt(c v) + epsilon). For Adamax, v is a maximum and takes no root.
// The rows of the `lazy` weight that have no gradient stay as they are.
static void update_slices(Call *call, long first, long last) {
  Device *own = call->shared;
  const float *factors = in(call, FACTORS), *gradients[MOST_DEVICES];
  float a = factors[0], b = factors[1], c = factors[2], scale = own->scale;
  float rest_1 = 1 - attribute(call, "beta_1"), rest_2 = 1 - attribute(call, "beta_2");
  float beta_2 = attribute(call, "beta_2"), epsilon = attribute(call, "epsilon");
  bool maximum = attribute(call, "maximum");
  long devices = own->devices, lazy = attribute(call, "lazy");
  for (long part = first, weight = 0; part < last; part++) {
    Slice slice = part_of(own, part, &weight);
    bool sharded = slice.held_from >= 0;
    float decay = ((float *)in(call, DECAYS))[weight];
    long chunk = weight == lazy ? width_of(argument(call, FIXED + EACH * weight)) : CHUNK;
    for (long at = slice.start, size; at < slice.stop; at += size) {
      size = least(chunk - at % chunk, slice.stop - at);
      if (weight == lazy && !any_gradient(own, weight, at - at % chunk, chunk)) continue;
      long held_at = sharded ? at - slice.held_from : at;
      float *w = array_of(own, own->number, weight, WEIGHT) + at;
      float *m = array_of(own, own->number, weight, FIRST_MOMENT) + held_at;
      float *v = array_of(own, own->number, weight, SECOND_MOMENT) + held_at;
      find_gradients(own, weight, at, gradients);
      for (long i = 0, left = size; left > 0; i += LANES, left -= LANES) {
        Floats g = summed(gradients, devices, i, left) * scale, value = streamed(w + i, left);
        Floats mean = streamed(m + i, left), spread = streamed(v + i, left), divisor;
        mean += (g - mean) * rest_1;
        if (maximum) {
          Floats now = __builtin_elementwise_abs(g);
          divisor = spread = choose(spread * beta_2 > now, spread * beta_2, now);
        } else {
          spread += (g * g - spread) * rest_2;
          divisor = __builtin_elementwise_sqrt(spread * c);
        }
        value -= value * decay;
        value -= (mean * a + g * b) / (divisor + epsilon);
        store(m + i, mean, left), store(v + i, spread, left), store(w + i, value, left);
      }
      float *changed[] = {w, m, v};
      for (long d = 0; d < devices; d++) {
        for (int i = 0; d != own->number && i < (sharded ? 1 : 3); i++) {
          memcpy(array_of(own, d, weight, i) + at, changed[i], 4 * size);
        }
      }
    }
  }
}

KERNEL(update) {
  Device own = {call, .devices = attribute(call, "devices"), (call->argument_count - FIXED) / EACH};
  if (own.devices > 1) team[own.number = *(int32_t *)in(call, DEVICE)] = &own;
  long firsts[own.weights + 1], parts = firsts[0] = 0;
  for (long weight = 0; weight < own.weights; weight++) {
    Slice slice = slice_of(&own, weight);
    firsts[weight + 1] = parts += parts_of(slice.stop - slice.start, PART);
  }
  double squares[parts + 1];
  own.firsts = firsts, own.squares = squares;
  call->shared = &own;
  meet(own.devices);
  share_out(call, parts, 1, square_slices);
  for (long part = 0; part < parts; part++) own.total += squares[part];
  meet(own.devices);
  double total = 0, loss = 0, limit = attribute(call, "max_norm");
  for (long d = 0; d < own.devices; d++) {
    total += member(&own, d)->total;
    loss += *(float *)in(member(&own, d)->call, LOSS);
  }
  double factor = attribute(call, "factor");
  float norm = *(float *)out(call, 0) = factor * sqrt(total);
  own.scale = factor * (0 < limit && limit < norm ? limit / norm : 1);
  if (isfinite(norm) && isfinite(loss)) share_out(call, parts, 1, update_slices);
  meet(own.devices);  // until now, the others read this device's arrays
}
