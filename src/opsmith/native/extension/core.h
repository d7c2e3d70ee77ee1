// What the files of the extension module share.
#pragma once
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL opsmith_array_api
#define PY_UFUNC_UNIQUE_SYMBOL opsmith_ufunc_api
#ifndef OPSMITH_MODULE
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include <memory>
#include <utility>
#include <vector>

#include "allocation.h"
#include "arrays.h"
#include "dtypes.h"

namespace opsmith {

constexpr int kMaxArguments = 256;  // of a call, with its results

// Owns one reference.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* owned) : object_(owned) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

// For a failure that only means "not this way".
inline bool ignore_error() {
  PyErr_Clear();
  return false;
}

// Lets other Python threads run, if the work is long enough to be worth the switch.
class Unlocked {
 public:
  explicit Unlocked(f64 cost) : state_(cost > 4000 ? PyEval_SaveThread() : nullptr) {}
  ~Unlocked() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_;
};

extern PyArray_Descr* descriptors[kDTypeCount];

// An array, or a number that is held here.
struct Argument : Array {
  u8 code;
  PyObject* object;
  alignas(16) char number[16];
};

// Whose arrays a call has, and so makes.
enum Family : u8 { kNumPy, kTorch, kDescribed };

// One call's arguments: tensors, then keywords, then any outputs that the caller gave.
struct Call {
  int inputs, outputs;
  Argument arguments[kMaxArguments];
  Family family = kNumPy;
  int device = -1;           // the GPU that they are on
  bool may_decline = false;  // if it outgrows its version, it can start again in another

  // For PyTorch's tensors.
  bool grad_enabled;
  int tracked_count = 0;
  u8 tracked[kMaxArguments];  // the places of the tensors that need a gradient

  // For arrays that Python describes.
  PyObject* describer = nullptr;  // a `Device` of backends/cuda/devices.py
  void* stream = nullptr;

  Host host() const;

  // Room for shapes and strides, which lasts as long as the call.
  i64* take(int count) {
    if (used_ + count > kSizes) return more_.emplace_back(new i64[count]).get();
    return sizes_ + std::exchange(used_, used_ + count);
  }

 private:
  static constexpr int kSizes = 1024;
  i64 sizes_[kSizes];
  int used_ = 0;
  std::vector<std::unique_ptr<i64[]>> more_;
};

// arguments.cpp. These return false for what only Python code can take.
PyObject* set_dtypes(PyObject*, PyObject* dtypes);
DLDataType dlpack_dtype(PyArray_Descr* descr);
bool read_array(PyObject* object, Argument& argument);
bool read_operand(PyObject* object, Argument& argument, Call& call);
// Those borrow a NumPy array's shape and strides. Copy them before any Python code can run.
void copy_sizes(Call& call);
bool has_moved(const Call& call);

// torch_tensors.cpp
PyObject* set_torch(PyObject*, PyObject* args);
bool is_torch(PyObject* object);
PyObject* dispatch_keys(PyObject*, PyObject* tensor);
const char* torch_data(PyObject* tensor);
bool read_torch(PyObject* object, Argument& argument, Call& call);
PyObject* new_torch(Call& call, int dtype, int rank, const npy_intp* shape, const npy_intp* strides,
                    Argument& argument);
constexpr int kAmbientBytes = 2 * sizeof(void*) + 1;  // for a call that tracks no tensor
int write_ambient(const Call& call, u8* key);
bool write_current_ambient(u8* key);
PyObject* torch_circumstances(const Call& call);
bool find_torch_stream(Call& call);
bool note_written(PyObject* tensor);
bool note_written(const Call& call);
int torch_threads();

// described.cpp
PyObject* set_memory_type(PyObject*, PyObject* type);
bool is_described(PyObject* object);
bool read_described(PyObject* object, Argument& argument, Call& call);
PyObject* new_described(Call& call, int dtype, int rank, const npy_intp* shape,
                        const npy_intp* strides, Argument& argument);

// built.cpp
PyObject* call_built(PyObject*, PyObject* args);

// module.cpp
extern Host own_host;

// allocate.cpp
bool prepare_allocator();
// A new array of the call's family, which `argument` then describes.
PyObject* new_array(Call& call, int dtype, int rank, const npy_intp* shape, const npy_intp* strides,
                    Argument& argument);
PyObject* empty(PyObject*, PyObject* args);
inline char* allocate_block(size_t bytes) { return allocate_aligned(bytes, 0, 4096); }
void* allocate_large(size_t bytes);
void release_large(void* data);

// For an array that is broadcast or not in C order: its place, its rank, and its strides' ranks, as
// ir/orders.py describes them. Returns how many bytes that takes.
inline size_t write_order(const Array& x, int place, u8* to) {
  auto distance = [&](int d) { return x.shape[d] > 1 ? max(x.strides[d], -x.strides[d]) : 0; };
  bool is_plain = true;
  for (i64 d = x.rank - 1, inner = 1; d >= 0; d--)
    if (x.shape[d] > 1) is_plain &= distance(d) >= inner, inner = distance(d);
  if (is_plain || x.is_empty()) return 0;
  to[0] = place, to[1] = x.rank;
  for (int d = 0; d < x.rank; d++) {
    to[2 + d] = 0;
    for (int e = 0; e < x.rank; e++)
      to[2 + d] +=
          distance(e) && (distance(e) < distance(d) || (distance(e) == distance(d) && e >= d));
  }
  return 2 + x.rank;
}

// The order of a new result's dimensions in memory: that of the space's first `inputs` operands
// where they agree, and else C's.
class MemoryOrder {
 public:
  MemoryOrder(const Space& space, int inputs) { choose(space, inputs); }
  // `order` is outermost first.
  MemoryOrder(const i32* order, int rank) : rank_(rank) {
    for (int i = 0; i < rank; i++) order_[i] = rank - 1 - order[rank - 1 - i];
  }

  // In bytes, or null for C order. They last until the next call.
  const npy_intp* strides(const npy_intp* shape, int dtype);

 private:
  void choose(const Space& space, int inputs);

  int rank_, order_[kMaxRank];  // innermost first, and counted from the innermost
  npy_intp strides_[kMaxRank];
};

// A call's result: one array, or a tuple of them.
class Results {
 public:
  Results(Call& call, int count)
      : call_(call), count_(count), held_(count > 1 ? PyTuple_New(count) : nullptr) {}
  // Takes the caller's output, or else makes one. `argument` describes it until the next is set.
  bool set(int index, int dtype, int rank, const npy_intp* shape, const npy_intp* strides,
           Argument& argument);
  // A new 0-d array becomes a NumPy scalar, as with NumPy's own functions.
  PyObject* finish();

 private:
  Call& call_;
  int count_;
  Ref held_;
};

// What Python compiled for one combination of codes and static values.
struct Target {
  const void* entry;
  int outputs;
  bool in_c_order;
  bool keeps_inputs;        // an error's message is made from them, so none may be an output
  const u8* output_dtypes;  // which the owner keeps
  PyObject* owner;          // has `fail(status)`, which raises

  bool read(PyObject* compiled);
  PyObject* fail(int status) const {
    return PyErr_Occurred() ? nullptr : PyObject_CallMethod(owner, "fail", "i", status);
  }
};

// elementwise.cpp. Returns NotImplemented, having written nothing, for a call that it cannot take.
void mark_columns(Call& call);
PyObject* run_elementwise(const Target& target, Call& call);

// on_cpu.cpp and on_cuda.cpp. The same for a program, and Ellipsis if it is for other shapes.
PyObject* run_on_cpu(const Target& target, Call& call);
int run_on_buffers(const i64* call, void* const* buffers);
char* thread_scratch(Host&, i64 bytes);
void trim_scratch();
void poll_signals(Host& host);
extern unsigned long main_thread;

PyObject* run_on_cuda(const Target& target, Call& call);
PyObject* run_host_program(PyObject*, PyObject* args);
PyObject* gpu_architecture(PyObject*, PyObject* device);

// guards.cpp
extern PyType_Spec guards_spec;
extern PyObject *guards_type, *absent;
// Owned references, of which a few need no allocation.
class Objects {
 public:
  ~Objects() { clear(); }
  size_t size() const { return count_; }
  PyObject* operator[](size_t k) const { return k < kFew ? few_[k] : many_[k - kFew]; }
  // At the end or past it.
  void put(size_t index, PyObject* owned) {
    while (count_ < index) push(nullptr);
    push(owned);
  }
  __attribute__((always_inline)) void push(PyObject* owned) {
    if (count_ < kFew) few_[count_] = owned;
    else many_.push_back(owned);
    count_++;
  }
  void clear() {
    while (count_) Py_XDECREF((*this)[--count_]);
    many_.clear();
  }

 private:
  static constexpr size_t kFew = 64;
  PyObject* few_[kFew];
  std::vector<PyObject*> many_;
  size_t count_ = 0;
};

// Gives 1 and the operands if the guards hold, 0 if not, and -1 after an error.
int check_guards(PyObject* guards, PyObject* arguments, Objects& operands);

// procedure.cpp
PyObject* describe_operands(PyObject*, PyObject* list);
PyObject* run_procedure(PyObject*, PyObject* args);
// A version that runs a procedure. It borrows the objects that it is made of.
struct ProcedureVersion;
std::shared_ptr<const ProcedureVersion> read_procedure(PyObject* parts, PyObject*& guards);
// The arguments as its guards take them. Null, with no error, for a call of another form.
Ref arguments_for(const ProcedureVersion& version, PyObject* args, PyObject* kwargs);
// Returns NotImplemented, having written nothing, if the code is for other operands.
PyObject* run_version(const ProcedureVersion& version, const Objects& operands, Call& call);

// dispatcher.cpp
extern PyType_Spec dispatcher_spec;
enum Variant { kDefault, kInPlace };
PyObject* call_variant(PyObject* dispatcher, PyObject* args, PyObject* kwargs, Variant variant);
PyObject* set_recorder(PyObject*, PyObject* function);

// handle.cpp
extern PyType_Spec handle_spec;
extern PyObject *dispatcher_type, *handle_type;
PyObject* dispatcher_of(PyObject*, PyObject* handle);

// numpy_ufunc.cpp
PyObject* make_ufunc(PyObject*, PyObject* args);
PyObject* add_loop(PyObject*, PyObject* args);

}  // namespace opsmith
