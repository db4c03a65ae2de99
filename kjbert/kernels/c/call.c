#include "call.h"

#include <sched.h>
#include <stdlib.h>

long size_of(const XLA_FFI_Buffer *array) {
  long size = 1;
  for (long i = 0; i < array->rank; i++) size *= array->dims[i];
  return size;
}

double attribute(const Call *call, const char *name) {
  const XLA_FFI_Attrs *given = &call->frame->attrs;
  for (long i = 0; i < given->size; i++) {
    const XLA_FFI_ByteSpan *own = given->names[i];
    if (own->len == strlen(name) && !memcmp(own->ptr, name, own->len)) {
      return *(double *)((XLA_FFI_Scalar *)given->attrs[i])->value;
    }
  }
  abort();  // native.py and the kernel disagree
}

float *scratch(Call *call, long floats) {
  float *memory = aligned_alloc(64, round_up(4 * floats + 1, 64));
  if (!memory) call->out_of_memory = true;
  return memory;
}

XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame, Kernel *kernel) {
  XLA_FFI_Extension_Base *extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)extension)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){
        XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  Call call = {.frame = frame};
  call.threads = attribute(&call, "threads");
  kernel(&call);
  if (!call.out_of_memory) return NULL;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL,
                                     "A kernel of kjbert is out of memory.",
                                     XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame->api->XLA_FFI_Error_Create(&error);
}

// On the heap, since a helper may start only after the call has ended. It then finds no range.
typedef struct {
  Call *call;
  Task *task;
  long size, grain, threads;
  atomic_long claimed, done, holders;
} Work;

// Ranges shrink as the work runs out, so that the threads end together.
static void claim_ranges(Work *work) {
  long start = work->claimed;
  while (start < work->size) {
    long part = round_up(parts_of(work->size - start, 2 * work->threads), work->grain);
    long stop = least(start + part, work->size);
    if (atomic_compare_exchange_weak(&work->claimed, &start, stop)) {
      work->task(work->call, start, stop);
      work->done += stop - start;
      start = work->claimed;
    }
  }
}

static void let_go(Work *work) {
  if (--work->holders == 0) free(work);
}

static void help(void *work) {
  claim_ranges(work);
  let_go(work);
}

// The caller works too, and waits only for ranges that are under way: a busy pool cannot block it.
void share_out(Call *call, long size, long grain, Task *task) {
  long threads = least(call->threads, parts_of(size, grain));
  Work *work = threads > 1 ? malloc(sizeof *work) : NULL;
  if (!work) {
    if (size) task(call, 0, size);
    return;
  }
  *work = (Work){call, task, size, grain, threads, .holders = threads};
  const XLA_FFI_Api *api = call->frame->api;
  XLA_FFI_ThreadPool_Schedule_Args request = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL,
                                              call->frame->ctx, help, work};
  for (long i = 1; i < threads; i++) {
    XLA_FFI_Error *refused = api->XLA_FFI_ThreadPool_Schedule(&request);
    if (refused) {
      XLA_FFI_Error_Destroy_Args error = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL, refused};
      api->XLA_FFI_Error_Destroy(&error);
      work->holders--;
    }
  }
  claim_ranges(work);
  while (work->done < size) sched_yield();
  let_go(work);
}
