// The one handler that XLA's FFI calls. It is compiled on first use, against jaxlib's own header.
#include "xla/ffi/api/c_api.h"

// ffi.py fills these.
struct Call {
  int64_t key;
  const int64_t* words;
  const char* const* messages;  // for a lack of memory, and then for each status
};
constexpr int64_t kMostCalls = OPSMITH_MOST_CALLS;
static const Call* calls[kMostCalls];

static XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame);

extern "C" {
struct {
  XLA_FFI_Handler* handler;
  const Call** calls;
  int (*run)(const int64_t* words, void* const* buffers);
} opsmith_entry{handle, calls, nullptr};
}

static XLA_FFI_Error* failure(const XLA_FFI_CallFrame* frame, const char* message) {
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                  XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return frame->api->XLA_FFI_Error_Create(&error);
}

static XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                             XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return nullptr;
  }
  const int64_t key = *(int64_t*)((XLA_FFI_Scalar*)frame->attrs.attrs[0])->value;
  const Call* call = calls[key & (kMostCalls - 1)];
  if (!call || call->key != key)
    return failure(frame, "an opsmith operator runs only in the process that traced it");
  void* buffers[256];
  int count = 0;
  for (int k = 0; k < frame->args.size; k++)
    buffers[count++] = ((XLA_FFI_Buffer*)frame->args.args[k])->data;
  for (int k = 0; k < frame->rets.size; k++)
    buffers[count++] = ((XLA_FFI_Buffer*)frame->rets.rets[k])->data;
  const int status = opsmith_entry.run(call->words, buffers);
  return status ? failure(frame, call->messages[status > 0 ? status : 0]) : nullptr;
}
