/* PREFIX: a library of tensor operators, built by opsmith. Link the shared library, or
 * libPREFIX.a, which on Linux needs -lm -lpthread.
 *
 * The caller owns all memory. No call allocates an output or keeps a pointer. Any number of
 * threads may call at once, each with its own workspace. A call returns 0, or a status whose
 * message is in PREFIX_last_error(). One that is refused for its arguments writes nothing.
 * A call needs 200 kB of stack, on the caller's thread and on each of a pool that you give it.
 *
 * Tensors are DLPack's, in host memory, with any strides; null strides mean C order. An output may
 * overlap an input. To use DLPack's own header, include it before this one.
 *
 * In a library that was built for CUDA, the tensors and the workspace are on one GPU, and a call
 * returns once its kernels are queued on the context's stream. */
#ifndef UPPER_H_
#define UPPER_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "dlpack_types.h"

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(_WIN32)
#define UPPER_API __attribute__((visibility("default")))
#elif defined(OPSMITH_RUNTIME)
#define UPPER_API __declspec(dllexport)
#else
#define UPPER_API
#endif
#define UPPER_ABI_VERSION 1
#define UPPER_MAX_RANK 32

typedef enum {
  UPPER_OK = 0,
  UPPER_BAD_ARGUMENT = 1, /* a null pointer, a malformed tensor, or the wrong number of arguments */
  UPPER_NOT_BUILT = 2,    /* these dtypes, ranks or keyword values were left out of the build */
  UPPER_BAD_SHAPE = 3,
  UPPER_BAD_DATA = 4,    /* such as an index out of range; the outputs are then unspecified */
  UPPER_NO_MEMORY = 5,   /* or the workspace is too small */
  UPPER_UNSUPPORTED = 6, /* this processor runs none of the library's instruction sets */
  UPPER_BAD_WEIGHTS = 7,
  UPPER_DEVICE_ERROR = 8, /* CUDA's driver is missing, or one of its calls failed */
  UPPER_BUSY = 9,         /* another call is using the state; this one changed nothing */
  UPPER_INTERRUPTED = 10  /* a loop was told to stop; the outputs are then unspecified */
} PREFIX_status;

/* What a call may use. Zero every member that you do not set. A null context means the defaults. */
typedef struct {
  /* Memory for intermediate results, of the size that the operator's `_infer` gives. If it is
   * null, a call uses malloc, and the library keeps up to 128 MB for the next one. */
  void* workspace;
  size_t workspace_bytes;
  /* The most threads to use. 0 means OPSMITH_NUM_THREADS, or else the physical cores that the
   * process may use, within its cgroup's quota and OMP_NUM_THREADS. */
  int threads;
  /* Your own thread pool. It must call task(argument, i) once for each i below count, on any
   * threads, and return when all have. Null means the library's pool. */
  void (*parallel_for)(void* pool, void (*task)(void* argument, int index), void* argument,
                       int count);
  void* pool;
  void* stream; /* for CUDA */
} PREFIX_context;

/* A result's dtype and shape. */
typedef struct {
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[UPPER_MAX_RANK];
} PREFIX_shape;

typedef enum {
  UPPER_NONE,
  UPPER_TENSOR, /* `pointer` is a DLTensor */
  UPPER_INT,    /* `integer`; so is a bool */
  UPPER_FLOAT,  /* `real` */
  UPPER_NUMBER, /* `real`, which counts as an integer if it is whole and the tensors are integers */
  UPPER_STRING, /* `pointer` is UTF-8 */
  UPPER_DTYPE,  /* `pointer` is a DLDataType */
  UPPER_TENSORS, /* `pointer` is an array of DLTensor pointers, and `integer` its length */
  UPPER_INTS,    /* likewise, of int64_t */
  UPPER_FLOATS   /* likewise, of double */
} PREFIX_kind;

typedef struct {
  PREFIX_kind kind;
  const void* pointer;
  int64_t integer;
  double real;
} PREFIX_argument;

/* An operator, for callers that find it by name. `call` takes the schema's arguments, and then an
 * output for each result that is not one of them. `infer` takes those that are not `out` ones. */
typedef struct {
  const char* name;
  const char* schema;
  PREFIX_status (*call)(PREFIX_context*, const PREFIX_argument* arguments, size_t count);
  PREFIX_status (*infer)(PREFIX_context*, const PREFIX_argument* arguments, size_t count,
                         PREFIX_shape* results, size_t* workspace_bytes);
  int results; /* the most shapes that `infer` writes */
} PREFIX_operator;

UPPER_API int PREFIX_abi_version(void);

/* The message of this thread's last failed call. It lasts until the next one fails. */
UPPER_API const char* PREFIX_last_error(void);

/* Takes a name such as "aten::add.out" or "add.out". Returns null if the library lacks it. */
UPPER_API const PREFIX_operator* PREFIX_find(const char* name);

/* Lists the operators. Returns null past the last. */
UPPER_API const PREFIX_operator* PREFIX_operator_at(size_t index);

/* Each `_infer` gives the dtype and shape of every result, and the size of the workspace. It reads
 * no tensor's data, and either pointer that it writes to may be null. */
/* DECLARATIONS */
#ifdef __cplusplus
}
#endif

#endif
