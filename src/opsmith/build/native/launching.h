// What one call of a CUDA library does on the device: its constants, workspace and launches.
#pragma once
#include "device.h"
#include "program.h"
#include "report.h"

namespace opsmith {

// It is copied to a device by the first call there that needs it, and stays.
struct DeviceConstant {
  const char* bytes;
  i64 size;
  u64 addresses[kMaxDevices];
};

class DeviceCall : public Launcher {
 public:
  DeviceCall(const API(context)* context, int device) : Launcher(device, context ? context->stream : nullptr), context_(context) {}

  // A signature's table has its kernels, and then a DeviceConstant for each place that has none.
  bool place_constants(const void* const* table, int size, const void** placed) {
    for (int k = 0; k < size; k++) {
      if (table[k]) continue;
      Driver::Lock lock;
      DeviceConstant& constant = *(DeviceConstant*)table[size + k];
      u64 address = constant.addresses[device];
      // The copy may return early, and the caller's stream need not wait for the default one.
      if (!address && !(OPS_CUDA(cuMemAlloc_v2, &address, max<i64>(constant.size, 1)) &&
                        OPS_CUDA(cuMemcpyHtoD_v2, address, constant.bytes, constant.size) && OPS_CUDA(cuStreamSynchronize, nullptr)))
        return false;
      placed[k] = (const void*)(constant.addresses[device] = address);
    }
    return true;
  }

  // The workspace that a program needs, once its outputs are pushed. This needs no driver.
  static i64 measure(Run run) {
    Launcher launcher(0, nullptr);
    run.push(0);
    launcher.execute(run, kMeasuring);
    return run.workspace_bytes + launcher.scratch_bytes;
  }

  int run_program(Run& run) {
    const i64 bytes = measure(run);
    u64 given = context_ ? (u64)context_->workspace : 0, own = 0;
    if (bytes && given && context_->workspace_bytes < bytes + -given % 64) return kNoMemory;
    if (bytes && !given && !OPS_CUDA(cuMemAllocAsync, &own, bytes, stream)) return kDeviceError;
    char* workspace = (char*)(given ? given + -given % 64 : own);
    scratch_ = workspace + run.workspace_bytes;
    run.push((i64)workspace);
    int status = execute(run, kPreparing);
    if (!status) status = execute(run, kLaunching);
    return own && !OPS_CUDA(cuMemFreeAsync, own, stream) ? kDeviceError : status;
  }

 private:
  char* scratch(i64) override { return scratch_; }

  const API(context)* context_;
  char* scratch_ = nullptr;
};

// resources.h has its twin for the CPU.
class Backend {
 public:
  static constexpr bool kCopiesOutputs = false;
  static bool has_reported(int status) { return status == kDeviceError; }

  Backend(const char* name, const API(context)* context) : name_(name), context_(context) {}

  // `execute` adds the constants' addresses on the device.
  const void* const* table(const void* const* entries, int size) {
    entries_ = entries, size_ = size;
    for (int k = 0; k < size; k++) placed_[k] = entries[k];
    return placed_;
  }

  int map(const void* kernel, Space& space, int device) {
    const i64 parameter = (i64)kernel;
    return on(device, [&](DeviceCall& call) { return call.step(Run::kMap, &parameter, space); });
  }

  int execute(Run& run, int device) {
    return on(device, [&](DeviceCall& call) { return call.place_constants(entries_, size_, placed_) ? call.run_program(run) : kDeviceError; });
  }

  i64 measure(Run& run) { return DeviceCall::measure(run); }

 private:
  template <class Work> int on(int device, Work work) {
    DeviceCall call(context_, device);
    int status = call.open() ? call.finish(work(call)) : kDeviceError;
    if (call.close() && status != kDeviceError) return status;
    return Message(name_).add("%s: %s", call.failed_call, call.problem), kDeviceError;
  }

  const char* name_;
  const API(context)* context_;
  const void *const *entries_, *placed_[OPSMITH_TABLE];
  int size_;
};

}  // namespace opsmith
