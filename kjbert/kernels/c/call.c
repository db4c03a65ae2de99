#include "call.h"

#include <stdlib.h>

double attribute(const Call *call, const char *name) {
  for (long i = 0, length = strlen(name); i < call->attribute_count; i++) {
    const Attribute *own = call->attributes + i;
    if (own->length == length && !memcmp(own->name, name, length)) return own->value;
  }
  abort();  // the caller and the kernel disagree
}

float *scratch(Call *call, long floats) {
  float *memory = aligned_alloc(64, round_up(4 * floats + 1, 64));
  if (!memory) call->out_of_memory = true;
  return memory;
}

static Array array_of(const XLA_FFI_Buffer *buffer) {
  Array array = {buffer->data, 1, 1};
  for (long i = 0; i < buffer->rank; i++) array.size *= array.width = buffer->dims[i];
  return array;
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
  long given = frame->args.size, named = frame->attrs.size;
  Array arrays[given + frame->rets.size];
  Attribute attributes[named];
  for (long i = 0; i < given; i++) arrays[i] = array_of(frame->args.args[i]);
  for (long i = 0; i < frame->rets.size; i++) arrays[given + i] = array_of(frame->rets.rets[i]);
  for (long i = 0; i < named; i++) {
    const XLA_FFI_ByteSpan *name = frame->attrs.names[i];
    const XLA_FFI_Scalar *number = frame->attrs.attrs[i];
    attributes[i] = (Attribute){name->ptr, name->len, *(double *)number->value};
  }
  XLA_FFI_DeviceOrdinal_Get_Args device = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, NULL, frame->ctx};
  XLA_FFI_Error *refused = frame->api->XLA_FFI_DeviceOrdinal_Get(&device);
  if (refused) return refused;
  Call call = {arrays, arrays + given, attributes, given, named};
  call.threads = attribute(&call, "threads");
  call.crew = crew_of_device(device.device_ordinal % MOST_DEVICES);
  if (call.crew) at_home(call.crew, kernel, &call);
  if (call.crew && !call.out_of_memory) return NULL;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL,
                                     "A kernel of kjbert is out of memory.",
                                     XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame->api->XLA_FFI_Error_Create(&error);
}
