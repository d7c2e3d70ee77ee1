// The few calls of CUDA's driver that launching needs. It is looked up when it is first needed.
#pragma once
#include <dlfcn.h>
#include <pthread.h>

#include "abi.h"

namespace opsmith {

constexpr int kDeviceError = -4;
constexpr int kMaxDevices = 64;

class Driver {
 public:
  using Handle = void*;

  // Each is its exported name, and its parameters. All return a CUresult.
#define OPS_DRIVER_CALLS(X)                                                                                   \
  X(cuInit, unsigned)                                                                                         \
  X(cuGetErrorString, int, const char**)                                                                      \
  X(cuDeviceGet, int*, int)                                                                                   \
  X(cuDeviceGetAttribute, int*, int, int)                                                                     \
  X(cuDevicePrimaryCtxRetain, Handle*, int)                                                                   \
  X(cuCtxPushCurrent_v2, Handle)                                                                              \
  X(cuCtxPopCurrent_v2, Handle*)                                                                              \
  X(cuLibraryLoadData, Handle*, const void*, void*, void**, unsigned, void*, void**, unsigned)                \
  X(cuLibraryGetKernel, Handle*, Handle, const char*)                                                         \
  X(cuKernelSetAttribute, int, int, Handle, int)                                                              \
  X(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**) \
  X(cuStreamIsCapturing, Handle, int*)                                                                        \
  X(cuEventCreate, Handle*, unsigned)                                                                         \
  X(cuEventRecord, Handle, Handle)                                                                            \
  X(cuEventSynchronize, Handle)                                                                               \
  X(cuEventElapsedTime, float*, Handle, Handle)                                                               \
  X(cuEventDestroy_v2, Handle)                                                                                \
  X(cuMemAlloc_v2, u64*, __SIZE_TYPE__)                                                                       \
  X(cuMemcpyHtoD_v2, u64, const void*, __SIZE_TYPE__)                                                         \
  X(cuStreamSynchronize, Handle)                                                                              \
  X(cuMemAllocAsync, u64*, __SIZE_TYPE__, Handle)                                                             \
  X(cuMemFreeAsync, u64, Handle)
#define OPS_DECLARE_CALL(name, ...) int (*name)(__VA_ARGS__);
  OPS_DRIVER_CALLS(OPS_DECLARE_CALL)

  enum Attribute { kMaxDynamicShared = 8, kMajor = 75, kMinor = 76, kSharedPerBlock = 97 };

  struct Gpu {
    Handle context;
    int handle, architecture, shared_bytes;  // an architecture is 90 for sm_90
  };

  // Null if there is no driver, or one from before CUDA 12.
  static Driver* get() {
    static Driver driver;
    static bool found;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, [] {
      void* library = dlopen("libcuda.so.1", RTLD_NOW);
      found = library;
#define OPS_FIND_CALL(name, ...) found = found && (driver.name = (decltype(name))dlsym(library, #name));
      OPS_DRIVER_CALLS(OPS_FIND_CALL)
    });
    return found ? &driver : nullptr;
  }

  // Guards what is loaded on first use.
  struct Lock {
    Lock() { pthread_mutex_lock(&mutex); }
    ~Lock() { pthread_mutex_unlock(&mutex); }
    static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  };

  Gpu gpus[kMaxDevices];
};

// Makes one device's primary context, which the frameworks use too, current for a call.
class Session {
 public:
  Session(int device, void* stream) : driver(Driver::get()), stream(stream), device(device) {}
  ~Session() { close(); }

  // Runs a call of the driver. Returns false, and keeps the reason, if it fails.
#define OPS_CUDA(name, ...) succeeded(#name, driver->name(__VA_ARGS__))

  bool open() {
    if (!driver) return refuse("there is no NVIDIA driver for CUDA 12 or later: libcuda.so.1 did not load");
    if (device < 0 || device >= kMaxDevices) return refuse("the device's number is out of range");
    {
      Driver::Lock lock;
      Driver::Gpu& known = driver->gpus[device];
      int major, minor;
      if (!known.architecture) {
        bool ready = OPS_CUDA(cuInit, 0) && OPS_CUDA(cuDeviceGet, &known.handle, device) &&
                     OPS_CUDA(cuDeviceGetAttribute, &major, Driver::kMajor, known.handle) &&
                     OPS_CUDA(cuDeviceGetAttribute, &minor, Driver::kMinor, known.handle) &&
                     OPS_CUDA(cuDeviceGetAttribute, &known.shared_bytes, Driver::kSharedPerBlock, known.handle) &&
                     OPS_CUDA(cuDevicePrimaryCtxRetain, &known.context, known.handle);
        if (!ready) return false;
        known.architecture = 10 * major + minor;
      }
      gpu = known;
    }
    return open_ = OPS_CUDA(cuCtxPushCurrent_v2, gpu.context);
  }

  bool close() {
    Driver::Handle popped;
    return !open_ || (open_ = false, OPS_CUDA(cuCtxPopCurrent_v2, &popped));
  }

  bool succeeded(const char* name, int status) {
    if (status && !problem && (failed_call = name, driver->cuGetErrorString(status, &problem) || !problem)) problem = "unknown error";
    return !status;
  }

  bool refuse(const char* reason) { return problem = reason, false; }

  Driver* const driver;
  void* const stream;
  const int device;
  Driver::Gpu gpu{};
  const char *failed_call = "CUDA", *problem = nullptr;

 private:
  bool open_ = false;
};

}  // namespace opsmith
