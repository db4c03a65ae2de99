// A call from XLA: its arrays and attributes, and its threads.
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "vector.h"
#include "xla/ffi/api/c_api.h"

typedef struct {
  XLA_FFI_CallFrame *frame;
  long threads;
  atomic_bool out_of_memory;
  void *shared;  // what the kernel hands to its tasks
} Call;

typedef void Kernel(Call *call);
XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame, Kernel *kernel);

// Defines a kernel, and exports it as kjbert_NAME. kernels/native.py gives it its arguments.
#define KERNEL(name)                                                                          \
  static Kernel name##_kernel;                                                                \
  __attribute__((visibility("default"))) XLA_FFI_Error *kjbert_##name(XLA_FFI_CallFrame *f) { \
    return handle(f, name##_kernel);                                                          \
  }                                                                                           \
  static void name##_kernel(Call *call)

INLINE XLA_FFI_Buffer *argument(const Call *call, long i) { return call->frame->args.args[i]; }
INLINE XLA_FFI_Buffer *result(const Call *call, long i) { return call->frame->rets.rets[i]; }
INLINE void *in(const Call *call, long i) { return argument(call, i)->data; }
INLINE void *out(const Call *call, long i) { return result(call, i)->data; }

// Every kernel's first argument, except the update's: how many rows are real.
INLINE long real_rows(const Call *call) { return *(int32_t *)in(call, 0); }
INLINE long width_of(const XLA_FFI_Buffer *array) { return array->dims[array->rank - 1]; }
long size_of(const XLA_FFI_Buffer *array);

double attribute(const Call *call, const char *name);

// Aligned memory for `free`. NULL makes the call fail once the kernel has returned.
float *scratch(Call *call, long floats);

// Runs `task` on ranges that cover 0 to `size` and start at multiples of `grain`, on the call's
// threads. No result may depend on the ranges.
typedef void Task(Call *call, long start, long stop);
void share_out(Call *call, long size, long grain, Task *task);
