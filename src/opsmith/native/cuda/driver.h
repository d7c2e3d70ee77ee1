// The few calls of CUDA's driver that launching needs. It is looked up when it is first needed.
#pragma once
#include "host.h"
#include "symbols.h"
#include "thread.h"

namespace opsmith {

constexpr int kMaxDevices = 64;

class Driver {
 public:
  using Handle = void*;

  struct LaunchAttribute {
    static constexpr int kMayOverlap = 6;  // programmatic stream serialisation
    int id;
    alignas(8) int value[16];
  };

  struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Handle stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  // Each is its exported name, and its parameters. All return a CUresult.
#define OPS_DRIVER_CALLS(X)                                                                    \
  X(cuInit, unsigned)                                                                          \
  X(cuDriverGetVersion, int*)                                                                  \
  X(cuGetErrorString, int, const char**)                                                       \
  X(cuDeviceGet, int*, int)                                                                    \
  X(cuDeviceGetAttribute, int*, int, int)                                                      \
  X(cuDevicePrimaryCtxRetain, Handle*, int)                                                    \
  X(cuCtxGetCurrent, Handle*)                                                                  \
  X(cuCtxPushCurrent_v2, Handle)                                                               \
  X(cuCtxPopCurrent_v2, Handle*)                                                               \
  X(cuLibraryLoadData, Handle*, const void*, void*, void**, unsigned, void*, void**, unsigned) \
  X(cuLibraryGetKernel, Handle*, Handle, const char*)                                          \
  X(cuKernelSetAttribute, int, int, Handle, int)                                               \
  X(cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                             \
  X(cuTensorMapEncodeTiled, void*, int, u32, void*, const u64*, const u64*, const u32*,        \
    const u32*, int, int, int, int)                                                            \
  X(cuStreamIsCapturing, Handle, int*)                                                         \
  X(cuMemHostAlloc, void**, __SIZE_TYPE__, unsigned)                                           \
  X(cuMemsetD8Async, u64, unsigned char, __SIZE_TYPE__, Handle)                                \
  X(cuMemAlloc_v2, u64*, __SIZE_TYPE__)                                                        \
  X(cuMemcpyHtoD_v2, u64, const void*, __SIZE_TYPE__)                                          \
  X(cuMemcpyDtoH_v2, void*, u64, __SIZE_TYPE__)                                                \
  X(cuStreamSynchronize, Handle)                                                               \
  X(cuMemAllocAsync, u64*, __SIZE_TYPE__, Handle)                                              \
  X(cuMemFreeAsync, u64, Handle)
#define OPS_DECLARE_CALL(name, ...) int (*name)(__VA_ARGS__);
  OPS_DRIVER_CALLS(OPS_DECLARE_CALL)

  enum Attribute {
    kMaxDynamicShared = 8,
    kProcessors = 16,
    kMajor = 75,
    kMinor = 76,
    kSharedPerBlock = 97,
  };
  static constexpr unsigned kPortableAndMapped = 3, kStatuses = 1024;

  struct Gpu {
    Handle context;
    int handle, shared_bytes, processors, cuda_version;
    int architecture;  // 90 for sm_90, and 0 until the rest is known
  };

  // Null if there is no driver, or one from before CUDA 12.
  static Driver* get() {
    static Driver driver;
    static bool found;
    static Once once;
    once.run([] {
      void* library = open_library("libcuda.so.1");
      found = library;
#define OPS_FIND_CALL(name, ...) \
  found = found && (driver.name = (decltype(name))symbol_in(library, #name));
      OPS_DRIVER_CALLS(OPS_FIND_CALL)
    });
    return found ? &driver : nullptr;
  }

  // Guards what is loaded on first use.
  struct Lock {
    Lock() { mutex.lock(); }
    ~Lock() { mutex.unlock(); }
    static inline Mutex mutex;
  };

  Gpu gpus[kMaxDevices];
  i32* statuses;  // in the host's memory, where any device can write
  unsigned next_status;
};

// Makes one device's primary context, which the frameworks use too, current for a call.
class Session {
 public:
  Session(int device, void* stream) : driver(Driver::get()), stream(stream), device(device) {}
  ~Session() { close(); }

  // Runs a call of the driver. Returns false, and keeps the reason, if it fails.
#define OPS_CUDA(name, ...) succeeded(#name, driver->name(__VA_ARGS__))

  bool open() {
    if (!driver)
      return refuse("there is no NVIDIA driver for CUDA 12 or later: libcuda.so.1 did not load");
    if (device < 0 || device >= kMaxDevices) return refuse("the device's number is out of range");
    Driver::Gpu& known = driver->gpus[device];
    if (!__atomic_load_n(&known.architecture, __ATOMIC_ACQUIRE) && !learn(known)) return false;
    gpu = known;
    Driver::Handle current;
    if (!OPS_CUDA(cuCtxGetCurrent, &current)) return false;
    return current == gpu.context || (open_ = OPS_CUDA(cuCtxPushCurrent_v2, gpu.context));
  }

  // A zeroed word, which is this call's while it waits for the device.
  i32* claim_status() {
    Driver::Lock lock;
    const auto bytes = Driver::kStatuses * sizeof(i32);
    if (!driver->statuses &&
        !OPS_CUDA(cuMemHostAlloc, (void**)&driver->statuses, bytes, Driver::kPortableAndMapped))
      return nullptr;
    return &(driver->statuses[driver->next_status++ % Driver::kStatuses] = 0);
  }

  bool close() {
    Driver::Handle popped;
    if (!open_) return true;
    open_ = false;
    return OPS_CUDA(cuCtxPopCurrent_v2, &popped);
  }

  bool succeeded(const char* name, int status) {
    if (!status || problem) return !status;
    failed_call = name;
    if (driver->cuGetErrorString(status, &problem) || !problem) problem = "unknown error";
    return false;
  }

  bool refuse(const char* reason) {
    problem = reason;
    return false;
  }

  Driver* const driver;
  void* const stream;
  const int device;
  Driver::Gpu gpu{};
  const char *failed_call = "CUDA", *problem = nullptr;

 private:
  bool learn(Driver::Gpu& known) {
    Driver::Lock lock;
    if (known.architecture) return true;
    int major, minor, version;
    auto read = [&](int* value, int which) {
      return OPS_CUDA(cuDeviceGetAttribute, value, which, known.handle);
    };
    const bool ready = OPS_CUDA(cuInit, 0) && OPS_CUDA(cuDriverGetVersion, &version) &&
                       OPS_CUDA(cuDeviceGet, &known.handle, device) &&
                       read(&major, Driver::kMajor) && read(&minor, Driver::kMinor) &&
                       read(&known.shared_bytes, Driver::kSharedPerBlock) &&
                       read(&known.processors, Driver::kProcessors) &&
                       OPS_CUDA(cuDevicePrimaryCtxRetain, &known.context, known.handle);
    if (!ready) return false;
    known.cuda_version = version;
    __atomic_store_n(&known.architecture, 10 * major + minor, __ATOMIC_RELEASE);
    return true;
  }

  bool open_ = false;
};

}  // namespace opsmith
