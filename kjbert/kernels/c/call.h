// A call of a kernel, from XLA or from a program: its arrays and attributes, and its threads.
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "crew.h"
#include "vector.h"
#include "xla/ffi/api/c_api.h"

#define EXPORTED __attribute__((visibility("default")))

typedef struct {
  void *data;
  long size, width;  // in elements: of it all, and of the last axis
} Array;

typedef struct {
  const char *name;
  long length;
  double value;
} Attribute;

struct Call {
  const Array *arguments, *results;
  const Attribute *attributes;
  long argument_count, attribute_count, threads;
  Crew *crew;
  atomic_bool out_of_memory;
  void *shared;  // what the kernel hands to its tasks
};

XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame, Kernel *kernel);

// Defines a kernel. It is exported as kjbert_NAME for XLA, to which kernels/native.py gives its
// arguments, and as NAME_kernel for a program (program.c).
#define KERNEL(name)                                                                              \
  EXPORTED Kernel name##_kernel;                                                                  \
  EXPORTED XLA_FFI_Error *kjbert_##name(XLA_FFI_CallFrame *f) { return handle(f, name##_kernel); } \
  void name##_kernel(Call *call)

INLINE const Array *argument(const Call *call, long i) { return call->arguments + i; }
INLINE const Array *result(const Call *call, long i) { return call->results + i; }
INLINE void *in(const Call *call, long i) { return argument(call, i)->data; }
INLINE void *out(const Call *call, long i) { return result(call, i)->data; }

// Every kernel's first argument, except the update's: how many rows are real.
INLINE long real_rows(const Call *call) { return *(int32_t *)in(call, 0); }
INLINE long width_of(const Array *array) { return array->width; }
INLINE long size_of(const Array *array) { return array->size; }

double attribute(const Call *call, const char *name);

// Aligned memory for `free`. NULL makes the call fail once the kernel has returned.
float *scratch(Call *call, long floats);

// Runs `task` on ranges that cover 0 to `size` and start at multiples of `grain`, on the call's
// threads. No result may depend on the ranges.
typedef void Task(Call *call, long start, long stop);
void share_out(Call *call, long size, long grain, Task *task);
