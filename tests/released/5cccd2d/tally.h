/* tally: a library of tensor operators, built by opsmith. Link libtally.so, or libtally.a with
 * -lm -lpthread.
 *
 * The caller owns all memory. No call allocates an output or keeps a pointer. Any number of
 * threads may call at once, each with its own workspace. A call returns 0, or a status whose
 * message is in tally_last_error(). One that is refused for its arguments writes nothing.
 * A call needs 200 kB of stack, on the caller's thread and on each of a pool that you give it.
 *
 * Tensors are DLPack's, in host memory, with any strides; null strides mean C order. An output may
 * overlap an input. To use DLPack's own header, include it before this one.
 *
 * In a library that was built for CUDA, the tensors and the workspace are on one GPU, and a call
 * returns once its kernels are queued on the context's stream. */
#ifndef TALLY_H_
#define TALLY_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if !defined(DLPACK_DLPACK_H_) && !defined(OPSMITH_DLPACK_)
#define OPSMITH_DLPACK_
typedef enum {
  kDLCPU = 1,
  kDLCUDA = 2,
  kDLCUDAHost = 3,
  kDLCUDAManaged = 13,
  kDLLastDevice = 0x7fffffff
} DLDeviceType;
typedef enum {
  kDLInt = 0,
  kDLUInt = 1,
  kDLFloat = 2,
  kDLBfloat = 4,
  kDLComplex = 5,
  kDLBool = 6
} DLDataTypeCode;
typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} DLDataType;
typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides; /* in elements */
  uint64_t byte_offset;
} DLTensor;
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define TALLY_API __attribute__((visibility("default")))
#define TALLY_ABI_VERSION 1
#define TALLY_MAX_RANK 32

typedef enum {
  TALLY_OK = 0,
  TALLY_BAD_ARGUMENT = 1, /* a null pointer, a malformed tensor, or the wrong number of arguments */
  TALLY_NOT_BUILT = 2,    /* these dtypes, ranks or keyword values were left out of the build */
  TALLY_BAD_SHAPE = 3,
  TALLY_BAD_DATA = 4,    /* such as an index out of range; the outputs are then unspecified */
  TALLY_NO_MEMORY = 5,   /* or the workspace is too small */
  TALLY_UNSUPPORTED = 6, /* this processor runs none of the library's instruction sets */
  TALLY_BAD_WEIGHTS = 7,
  TALLY_DEVICE_ERROR = 8 /* CUDA's driver is missing, or one of its calls failed */
} tally_status;

/* What a call may use. Zero every member that you do not set. A null context means the defaults. */
typedef struct {
  /* Memory for intermediate results, of the size that the operator's `_infer` gives. If it is
   * null, a call uses malloc, and the library keeps up to 128 MB for the next one. */
  void* workspace;
  size_t workspace_bytes;
  /* The most threads to use. 0 means OPSMITH_NUM_THREADS, or else every processor. */
  int threads;
  /* Your own thread pool. It must call task(argument, i) once for each i below count, on any
   * threads, and return when all have. Null means the library's pool. */
  void (*parallel_for)(void* pool, void (*task)(void* argument, int index), void* argument,
                       int count);
  void* pool;
  void* stream; /* for CUDA */
} tally_context;

/* A result's dtype and shape. */
typedef struct {
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[TALLY_MAX_RANK];
} tally_shape;

typedef enum {
  TALLY_NONE,
  TALLY_TENSOR, /* `pointer` is a DLTensor */
  TALLY_INT,    /* `integer`; so is a bool */
  TALLY_FLOAT,  /* `real` */
  TALLY_NUMBER, /* `real`, which counts as an integer if it is whole and the tensors are integers */
  TALLY_STRING, /* `pointer` is UTF-8 */
  TALLY_DTYPE,  /* `pointer` is a DLDataType */
  TALLY_TENSORS, /* `pointer` is an array of DLTensor pointers, and `integer` its length */
  TALLY_INTS,    /* likewise, of int64_t */
  TALLY_FLOATS   /* likewise, of double */
} tally_kind;

typedef struct {
  tally_kind kind;
  const void* pointer;
  int64_t integer;
  double real;
} tally_argument;

/* An operator, for callers that find it by name. `call` takes the schema's arguments, and then an
 * output for each result that is not one of them. `infer` takes those that are not `out` ones. */
typedef struct {
  const char* name;
  const char* schema;
  tally_status (*call)(tally_context*, const tally_argument* arguments, size_t count);
  tally_status (*infer)(tally_context*, const tally_argument* arguments, size_t count,
                         tally_shape* results, size_t* workspace_bytes);
  int results; /* the most shapes that `infer` writes */
} tally_operator;

TALLY_API int tally_abi_version(void);

/* The message of this thread's last failed call. It lasts until the next one fails. */
TALLY_API const char* tally_last_error(void);

/* Takes a name such as "aten::add.out" or "add.out". Returns null if the library lacks it. */
TALLY_API const tally_operator* tally_find(const char* name);

/* Lists the operators. Returns null past the last. */
TALLY_API const tally_operator* tally_operator_at(size_t index);

/* Each `_infer` gives the dtype and shape of every result, and the size of the workspace. It reads
 * no tensor's data, and either pointer that it writes to may be null. */

/* Before the first call, give the library tally.weights: by its path, which is mapped, or as bytes at a
 * multiple of 64, which you keep. WebAssembly has only the second. The first weights to be accepted
 * serve every thread until they are unloaded, between calls; later ones are only checked. */
TALLY_API tally_status tally_load_weights(const char* path);
TALLY_API tally_status tally_use_weights(const void* data, size_t bytes);
TALLY_API void tally_unload_weights(void);

/* To hold several fine-tunes, open the weights file that each one's build wrote. Those that a
 * thread selects serve its calls, until it selects others, or null for the loaded ones. Close them
 * when no other thread has them selected. WebAssembly lacks these. */
typedef struct tally_weights tally_weights;
TALLY_API tally_status tally_open_weights(const char* path, const tally_weights** weights);
TALLY_API tally_status tally_select_weights(const tally_weights* weights);
TALLY_API void tally_close_weights(const tally_weights* weights);

/* The buffers that the model writes are a block of your memory, best at a multiple of 64 bytes.
 * Give it their exported values after the weights are loaded, and again to start afresh. memcpy
 * copies it. It serves one call at a time. In a call by name it is a tensor of that many uint8s. */
TALLY_API size_t tally_state_bytes(void);
TALLY_API tally_status tally_state_init(void* state);

/* opsmith::add(Tensor(w0!) state, Tensor x) -> Tensor
 * opsmith::add.out(Tensor(w0!) state, Tensor x, *, Tensor(a!) out) -> Tensor(a!)
 * Built for:
 *   (state=uint8[64], x=float32[x_dim0, 32]) -> float32, where 1 <= x_dim0 <= 64 */
TALLY_API tally_status tally_add_out(tally_context* context, void* state, const DLTensor* x, DLTensor* out);
TALLY_API tally_status tally_add_infer(tally_context* context, void* state, const DLTensor* x, tally_shape* results, size_t* workspace_bytes);

/* opsmith::peek(Tensor(w0!) state, Tensor x) -> Tensor
 * opsmith::peek.out(Tensor(w0!) state, Tensor x, *, Tensor(a!) out) -> Tensor(a!)
 * Built for:
 *   (state=uint8[64], x=float32[x_dim0, 32]) -> float32, where 1 <= x_dim0 <= 64 */
TALLY_API tally_status tally_peek_out(tally_context* context, void* state, const DLTensor* x, DLTensor* out);
TALLY_API tally_status tally_peek_infer(tally_context* context, void* state, const DLTensor* x, tally_shape* results, size_t* workspace_bytes);

#ifdef __cplusplus
}
#endif

#endif
