// What one call of a CUDA library does on the device: its constants, workspace and launches.
#pragma once
#include "cuda_steps.h"
#include "report.h"

namespace opsmith {

// It is copied to a device by the first call there that needs it, and stays.
struct DeviceConstant {
  const char* bytes;
  i64 size;
  u64 addresses[kMaxDevices];
};

class DeviceCall : public CudaSteps {
 public:
  DeviceCall(const API(context) * context, int device)
      : CudaSteps(device, context ? context->stream : nullptr), context_(context) {}

  // A signature's table has its kernels, and then a DeviceConstant for each place that has none.
  bool place_constants(const void* const* table, int size, const void** placed) {
    for (int k = 0; k < size; k++) {
      if (table[k]) continue;
      Driver::Lock lock;
      DeviceConstant& constant = *(DeviceConstant*)table[size + k];
      u64 address = constant.addresses[device];
      // The copy may return early, and the caller's stream need not wait for the default one.
      if (!address && !(OPS_CUDA(cuMemAlloc_v2, &address, max<i64>(constant.size, 1)) &&
                        OPS_CUDA(cuMemcpyHtoD_v2, address, constant.bytes, constant.size) &&
                        OPS_CUDA(cuStreamSynchronize, nullptr)))
        return false;
      placed[k] = (const void*)(constant.addresses[device] = address);
    }
    return true;
  }

  // The workspace that a program needs, once its outputs are pushed. This needs no driver.
  static i64 measure(const Run& run) {
    CudaSteps steps(0, nullptr);
    steps.run_pass(run, nullptr, kMeasuring);
    return run.workspace_bytes + steps.scratch_bytes;
  }

  int launch_all(const Run& run) {
    const i64 bytes = measure(run);
    u64 given = context_ ? (u64)context_->workspace : 0, own = 0;
    if (bytes && given && context_->workspace_bytes < bytes + -given % 64) return kNoMemory;
    if (bytes && !given && !OPS_CUDA(cuMemAllocAsync, &own, bytes, stream)) return kDeviceError;
    char* workspace = (char*)(given ? given + -given % 64 : own);
    scratch_ = workspace + run.workspace_bytes;
    int status = run_pass(run, workspace, kPreparing);
    if (!status) status = run_pass(run, workspace, kLaunching);
    return own && !OPS_CUDA(cuMemFreeAsync, own, stream) ? kDeviceError : status;
  }

 private:
  char* scratch(i64) override { return scratch_; }

  const API(context) * context_;
  char* scratch_ = nullptr;
};

// on_cpu.h has the same public members.
class Backend {
 public:
  static constexpr bool kCopiesOutputs = false;

  Backend(const char* name, const API(context) * context) : name_(name), context_(context) {}

  const char* admit(const DLTensor& tensor, bool with_data) {
    const int type = device_type(tensor);
    if (type != kDLCUDA && type != kDLCUDAManaged) return "is not on a CUDA device";
    // Any GPU can use managed memory, so it names the device only if nothing else does.
    if (type == kDLCUDA && settled_ && device_ != tensor.device.device_id)
      return "is on another GPU than the rest";
    if (!settled_) device_ = tensor.device.device_id;
    settled_ |= type == kDLCUDA;
    const u64 unit = tensor.dtype.bits / (tensor.dtype.code == kDLComplex ? 16 : 8);
    const bool aligned =
        !tensor.data || !unit || ((u64)tensor.data + tensor.byte_offset) % unit == 0;
    return aligned || !with_data ? nullptr : "is not aligned to its elements";
  }

  // `execute` adds the constants' addresses on the device.
  const void* const* table(const void* const* entries, int size) {
    entries_ = entries;
    size_ = size;
    for (int k = 0; k < size; k++) placed_[k] = entries[k];
    return placed_;
  }

  int map(const void* kernel, Space& space) {
    Step step(space, kMap, kernel);
    return on_device([&](DeviceCall& call) { return call.map(step); });
  }

  int execute(const Run& run) {
    return on_device([&](DeviceCall& call) {
      return call.place_constants(entries_, size_, placed_) ? call.launch_all(run) : kDeviceError;
    });
  }

  i64 measure(const Run& run) { return DeviceCall::measure(run); }

 private:
  // With kDeviceError, it has written the message.
  template <class Work> int on_device(Work work) {
    DeviceCall call(context_, device_);
    int status = call.open() ? call.finish(work(call)) : kDeviceError;
    if (call.close() && status != kDeviceError) return status;
    Message(UPPER(DEVICE_ERROR), name_).add("%s: %s", call.failed_call, call.problem);
    return kDeviceError;
  }

  const char* name_;
  const API(context) * context_;
  const void *const *entries_, *placed_[OPSMITH_TABLE];
  int size_, device_ = -1;
  bool settled_ = false;
};

}  // namespace opsmith
