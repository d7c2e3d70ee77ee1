/* Stands in for libcuda.so.1. Device memory is host memory, and Python runs the kernels.
 * With -DWITH_CUDA_H, the compiler holds each definition to the toolkit's own declaration. */
#include <stdlib.h>
#include <string.h>

#ifdef WITH_CUDA_H
#include <cuda.h>
_Static_assert(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES == 8, "");
_Static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR == 75 &&
                   CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR == 76,
               "");
_Static_assert(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN == 97 &&
                   CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT == 16,
               "");
_Static_assert((CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP) == 3, "");
_Static_assert(CU_TENSOR_MAP_DATA_TYPE_UINT16 == 1 && CU_TENSOR_MAP_SWIZZLE_128B == 3 &&
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B == 3,
               "");
_Static_assert(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION == 6 &&
                   sizeof(CUlaunchAttribute) == 72 && CU_TENSOR_MAP_DATA_TYPE_UINT32 == 2,
               "");
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUjit_option,
    CUlibraryOption, CUstreamCaptureStatus, CUtensorMap, CUtensorMapDataType, CUtensorMapInterleave,
    CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill;
typedef unsigned cuuint32_t;
typedef unsigned long cuuint64_t;
typedef void *CUcontext, *CUlibrary, *CUkernel, *CUfunction, *CUstream;
typedef unsigned long long CUdeviceptr;
typedef struct {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  CUstream hStream;
  struct {
    int id;
  }* attrs;
  unsigned numAttrs;
} CUlaunchConfig;
#endif

typedef struct {
  const void* image;
  const char* name;
  unsigned shared;
} Kernel;
int (*on_launch)(const void* image, const char* name, unsigned blocks, unsigned threads,
                 unsigned shared, void* stream, void** arguments);
int capturing, waits, depth, allocations, version = 13000, minor;

#define IN_CONTEXT \
  if (!depth) return 201

CUresult cuInit(unsigned flags) { return flags != 0; }
CUresult cuDriverGetVersion(int* found) {
  *found = version;
  return 0;
}
CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == 719 ? "unspecified launch failure" : "invalid value";
  return 0;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 100;
  return ordinal ? 101 : 0;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  *value = which == 75 ? 9 : which == 76 ? minor : which == 16 ? 132 : 232448;
  return device != 100;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)&depth;
  return device != 100;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = depth ? (CUcontext)&depth : 0;
  return 0;
}
CUresult cuCtxPushCurrent_v2(CUcontext context) {
  depth++;
  return context != (CUcontext)&depth;
}
CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  IN_CONTEXT;
  *context = (CUcontext)&depth;
  depth--;
  return 0;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* a, void** b,
                           unsigned c, CUlibraryOption* d, void** e, unsigned f) {
  *library = (CUlibrary)code;
  return memcmp(code, "\177ELF", 4) || a || b || c || d || e || f;
}

CUresult cuLibraryGetKernel(CUkernel* handle, CUlibrary library, const char* name) {
  Kernel* kernel = malloc(sizeof *kernel);
  *kernel = (Kernel){library, name, 48 << 10};
  *handle = (CUkernel)kernel;
  return 0;
}

CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel kernel,
                              CUdevice device) {
  ((Kernel*)kernel)->shared = value;
  return which != 8 || device != 100 || value > 232448;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments,
                          void** extra) {
  Kernel* kernel = (Kernel*)function;
  const unsigned blocks = c->gridDimX, threads = c->blockDimX, shared = c->sharedMemBytes;
  IN_CONTEXT;
  if (!blocks || blocks >> 31 || c->gridDimY * c->gridDimZ * c->blockDimY * c->blockDimZ != 1 ||
      threads > 1024 || shared > kernel->shared || extra || (c->numAttrs && c->attrs->id != 6))
    return 1;
  if (!on_launch) return 0;
  return on_launch(kernel->image, kernel->name, blocks, threads, shared, c->hStream, arguments);
}

/* hopper.h reads these words. */
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  cuuint64_t words[16] = {(size_t)address, box[1], [7] = 2 * type}, offsets = words[0];
  int has_elements = 1;
  for (int d = 0; d < rank; d++) {
    has_elements &= (words[2 + d] = shape[d]) > 0 && steps[d] == 1 && (d < 2 || box[d] == 1);
    if (d) offsets |= words[7 + d] = strides[d - 1];
  }
  memcpy(map, words, sizeof words);
  return (size_t)map % 64 || offsets % 16 || !has_elements || type > 2 || box[0] * type != 64 ||
         interleave || swizzle != 3 || fill;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = capturing;
  return 0;
}
CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
  IN_CONTEXT;
  *address = malloc(bytes);
  return flags != 3;
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  memset((void*)to, byte, bytes);
  return 0;
}
CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t bytes) {
  memcpy(to, (void*)from, bytes);
  return 0;
}
CUresult cuMemFree_v2(CUdeviceptr address) {
  free((void*)address);
  return 0;
}
CUresult cuStreamSynchronize(CUstream stream) {
  waits++;
  return capturing;
}
CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  IN_CONTEXT;
  return !bytes || posix_memalign((void**)address, 256, bytes);
}
CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t bytes) {
  memcpy((void*)to, from, bytes);
  return 0;
}
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  allocations++;
  return cuMemAlloc_v2(address, bytes);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  allocations--;
  free((void*)address);
  return 0;
}

/* DLPack's exchange API, which passes another's tensors off as a GPU's while `posing` is set. */
int posing, (*describe_really)(void* object, int* tensor);
static int describe(void* object, int* tensor) {
  int status = describe_really(object, tensor);
  if (posing) {
    tensor[2] = 2;
    tensor[3] = 0;
  }
  return status;
}
static int current_stream(int type, int device, void** stream) {
  *stream = (void*)0x5EED;
  return type != 2 || device;
}
struct {
  unsigned major, minor;
  void* entries[6];
} exchange = {1, 3, {0, 0, 0, 0, describe, current_stream}};
