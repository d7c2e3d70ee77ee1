/* t: a library of tensor operators, built by opsmith. Link libt.so, or libt.a with
 * -lm -lpthread.
 *
 * The caller owns all memory. No call allocates an output or keeps a pointer. Any number of
 * threads may call at once, each with its own workspace. A call returns 0, or a status whose
 * message is in t_last_error(). One that is refused for its arguments writes nothing.
 *
 * Tensors are DLPack's, in host memory, with any strides; null strides mean C order. An output may
 * overlap an input. To use DLPack's own header, include it before this one.
 *
 * In a library that was built for CUDA, the tensors and the workspace are on one GPU, and a call
 * returns once its kernels are queued on the context's stream. */
#ifndef T_H_
#define T_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if !defined(DLPACK_DLPACK_H_) && !defined(OPSMITH_DLPACK_)
#define OPSMITH_DLPACK_
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLLastDevice = 0x7fffffff } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6 } DLDataTypeCode;
typedef struct { DLDeviceType device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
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

#define T_API __attribute__((visibility("default")))
#define T_ABI_VERSION 1
#define T_MAX_RANK 32

typedef enum {
  T_OK = 0,
  T_BAD_ARGUMENT = 1, /* a null pointer, a malformed tensor, or the wrong number of arguments */
  T_NOT_BUILT = 2,    /* these dtypes, ranks or keyword values were left out of the build */
  T_BAD_SHAPE = 3,
  T_BAD_DATA = 4,     /* such as an index out of range; the outputs are then unspecified */
  T_NO_MEMORY = 5,    /* or the workspace is too small */
  T_UNSUPPORTED = 6,  /* this processor runs none of the library's instruction sets */
  T_BAD_WEIGHTS = 7,
  T_DEVICE_ERROR = 8  /* CUDA's driver is missing, or one of its calls failed */
} t_status;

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
  void (*parallel_for)(void* pool, void (*task)(void* argument, int index), void* argument, int count);
  void* pool;
  void* stream; /* for CUDA */
} t_context;

/* A result's dtype and shape. */
typedef struct {
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[T_MAX_RANK];
} t_shape;

typedef enum {
  T_NONE,
  T_TENSOR,  /* `pointer` is a DLTensor */
  T_INT,     /* `integer`; so is a bool */
  T_FLOAT,   /* `real` */
  T_NUMBER,  /* `real`, which counts as an integer if it is whole and the tensors are integers */
  T_STRING,  /* `pointer` is UTF-8 */
  T_DTYPE,   /* `pointer` is a DLDataType */
  T_TENSORS, /* `pointer` is an array of DLTensor pointers, and `integer` its length */
  T_INTS,    /* likewise, of int64_t */
  T_FLOATS   /* likewise, of double */
} t_kind;

typedef struct {
  t_kind kind;
  const void* pointer;
  int64_t integer;
  double real;
} t_argument;

/* An operator, for callers that find it by name. `call` takes the schema's arguments, and then an
 * output for each result that is not one of them. `infer` takes those that are not `out` ones. */
typedef struct {
  const char* name;
  const char* schema;
  t_status (*call)(t_context*, const t_argument* arguments, size_t count);
  t_status (*infer)(t_context*, const t_argument* arguments, size_t count,
                         t_shape* results, size_t* workspace_bytes);
  int results; /* the most shapes that `infer` writes */
} t_operator;

T_API int t_abi_version(void);

/* The message of this thread's last failed call. It lasts until the next one fails. */
T_API const char* t_last_error(void);

/* Takes a name such as "aten::add.out" or "add.out". Returns null if the library lacks it. */
T_API const t_operator* t_find(const char* name);

/* Lists the operators. Returns null past the last. */
T_API const t_operator* t_operator_at(size_t index);

/* Each `_infer` gives the dtype and shape of every result, and the size of the workspace. It reads
 * no tensor's data, and either pointer that it writes to may be null. */

/* opsmith::dense(Tensor x, Tensor w) -> Tensor
 * opsmith::dense.out(Tensor x, Tensor w, *, Tensor(a!) out) -> Tensor(a!)
 * Built for:
 *   (x=float32[N, K], w=float32[K, M]) -> float32 */
T_API t_status t_dense_out(t_context* context, const DLTensor* x, const DLTensor* w, DLTensor* out);
T_API t_status t_dense_infer(t_context* context, const DLTensor* x, const DLTensor* w, t_shape* results, size_t* workspace_bytes);

/* opsmith::swiglu(Tensor x, Tensor gate, *, float beta=1.0) -> Tensor
 * opsmith::swiglu.out(Tensor x, Tensor gate, *, float beta=1.0, Tensor(a!) out) -> Tensor(a!)
 * Built for:
 *   (x=float32, gate=float32, beta=float) -> float32 */
T_API t_status t_swiglu_out(t_context* context, const DLTensor* x, const DLTensor* gate, double beta, DLTensor* out);
T_API t_status t_swiglu_infer(t_context* context, const DLTensor* x, const DLTensor* gate, double beta, t_shape* results, size_t* workspace_bytes);

/* opsmith::swiglu_(Tensor(a!) x, Tensor gate, *, float beta=1.0) -> Tensor(a!)
 * Built for:
 *   (x=float32, gate=float32, beta=float) -> float32 */
T_API t_status t_swiglu_inplace(t_context* context, DLTensor* x, const DLTensor* gate, double beta);
T_API t_status t_swiglu_inplace_infer(t_context* context, DLTensor* x, const DLTensor* gate, double beta, t_shape* results, size_t* workspace_bytes);

#ifdef __cplusplus
}
#endif

#endif
