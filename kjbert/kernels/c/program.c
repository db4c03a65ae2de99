// Runs a program, which is a list of kernel calls. kernels/program.py builds these structures.
//
// Prediction calls `kjbert_run` from Python. Training calls `kjbert_xla_call` from XLA, once on
// each device.

#include <stdatomic.h>
#include <stddef.h>

#include "kernel.h"
#include "xla/ffi/api/c_api.h"

// Which rows of a micro-batch belong to this device, and which to its team. A run has one for each
// kind of row: tokens, examples and selected positions.
typedef struct {
  int32_t start, stop, team_start, team_stop;
} Extent;

typedef struct {
  uintptr_t offset;  // in bytes from the start of its slot; without a slot, its address
  long slot, present_slot;  // in the run's table of addresses, or -1
  long extent;  // the index of the Extent that gives its rows, or -1 if `rows` does
  long rows, width;
  long is_shared;  // whether it has the rows of the whole micro-batch, and not only this device's
} Operand;

typedef struct {
  Kernel *kernel;
  const Operand *operands;
  const Attribute *attributes;
  long operand_count, attribute_count;
  atomic_long nanoseconds;  // that all devices have spent in it, for a profile
} Instruction;

typedef struct {
  Instruction *instructions;
  long count;
  // For `kjbert_xla_call` alone: the team, and the start of the table of addresses.
  Team *team;
  void *const *slots;
  long slot_count;
} Program;

typedef struct {
  const Program *program;
  void *const *addresses;
  const Extent *extents;
  Device *device;
} Run;

double attribute(const Call *call, const char *name) {
  for (long i = 0; i < call->attribute_count; i++) {
    if (!strcmp(call->attributes[i].name, name)) return call->attributes[i].value;
  }
  abort();  // The program and the kernel disagree.
}

static Array array_of(const Operand *operand, const Run *run) {
  float *data = (float *)((operand->slot < 0 ? 0 : (uintptr_t)run->addresses[operand->slot]) + operand->offset);
  if (operand->extent < 0) return (Array){data, operand->rows, operand->width, NULL, 0, operand->rows};
  Extent extent = run->extents[operand->extent];
  long start = operand->is_shared ? extent.start : 0;
  float *present = operand->present_slot < 0 ? NULL : (float *)run->addresses[operand->present_slot] + start;
  return (Array){data + start * operand->width, extent.stop - extent.start, operand->width, present,
                 extent.start - extent.team_start, extent.team_stop - extent.team_start};
}

static void run_instructions(void *argument) {
  const Run *run = argument;
  for (long n = 0, before = nanoseconds(); n < run->program->count && !has_failed(run->device); n++) {
    Instruction *instruction = run->program->instructions + n;
    Array arrays[instruction->operand_count + 1];
    for (long i = 0; i < instruction->operand_count; i++) arrays[i] = array_of(instruction->operands + i, run);
    instruction->kernel(&(Call){arrays, instruction->attributes, instruction->operand_count,
                                instruction->attribute_count, run->device});
    long now = nanoseconds();
    instruction->nanoseconds += now - before;
    before = now;
  }
}

EXPORTED void kjbert_run(const Program *program, void *const *addresses, const Extent *extents, Team *team,
                         long device) {
  Run run = {program, addresses, extents, device_of(team, device)};
  run_as_device(run.device, run_instructions, &run);
}

static void *data_of(void *buffer) { return ((XLA_FFI_Buffer *)buffer)->data; }

// The one attribute is the program's address. The arguments are the device's number, its tile (which
// starts with its extents) and the program's inputs. The results are the device's number again, which
// orders the calls, and the program's outputs. It returns no error: the host asks the team for that.
EXPORTED XLA_FFI_Error *kjbert_xla_call(XLA_FFI_CallFrame *frame) {
  XLA_FFI_Extension_Base *extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)extension)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){
        XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  const Program *program = *(const Program **)((XLA_FFI_Scalar *)frame->attrs.attrs[0])->value;
  void **arguments = frame->args.args, *addresses[program->slot_count + frame->args.size + frame->rets.size];
  long count = 0;
  for (long i = 0; i < program->slot_count; i++) addresses[count++] = program->slots[i];
  for (long i = 2; i < frame->args.size; i++) addresses[count++] = data_of(arguments[i]);
  for (long i = 1; i < frame->rets.size; i++) addresses[count++] = data_of(frame->rets.rets[i]);
  int32_t device = *(int32_t *)data_of(frame->rets.rets[0]) = *(int32_t *)data_of(arguments[0]);
  kjbert_run(program, addresses, data_of(arguments[1]), program->team, device);
  return NULL;
}

KERNEL(barrier) { barrier(call->device); }
