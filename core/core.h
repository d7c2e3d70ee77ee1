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

#include <utility>

#include "arrays.h"

namespace opsmith {

constexpr int kMaxArguments = 256;  // of a call, with its results

// Owns one reference.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* owned) : object_(owned) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept { return std::swap(object_, other.object_), *this; }
  ~Ref() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

// Lets other Python threads run, if the work is long enough to be worth the switch.
class Unlocked {
 public:
  explicit Unlocked(f64 cost) : state_(cost > 4000 ? PyEval_SaveThread() : nullptr) {}
  ~Unlocked() { if (state_) PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

// An argument's code is its dtype's index in `dtypes.ALL` plus its form.
// operators/arguments.py reads these. With no dimensions, kColumn marks an ndarray, or True.
enum Code : u8 {
  kBool = 0, kInt64 = 4, kUInt8 = 5, kUInt64 = 8, kFloat64 = 12, kComplex128 = 14, kDTypes = 15,
  kArray = 0x00, kZeroDim = 0x10, kNumber = 0x20, kColumn = 0x40, kOnGpu = 0x80,
  kDTypeBits = 0x0f, kAbsent = 0xfe, kStatic = 0xff,
};

extern PyArray_Descr* descriptors[kDTypes];

// As DLPack 1 lays them out.
struct DLDataType { u8 code, bits; u16 lanes; };
struct DLTensor {
  char* data;
  i32 device_type, device_id, rank;
  DLDataType dtype;
  const i64 *shape, *strides;
  u64 byte_offset;
};

// An array, or a number that is held here.
struct Argument : Array {
  u8 code;
  PyObject* object;
  alignas(16) char number[16];
};

// One call's arguments: tensors, then keywords, then any outputs that the caller gave.
struct Call {
  int inputs, outputs;
  Argument arguments[kMaxArguments];
  bool foreign = false;  // its arrays are PyTorch's, whose shapes and strides are held here
  int device = -1;       // the GPU that they are on
  bool grad_enabled;
  int tracked_count = 0;
  u8 tracked[kMaxArguments];  // the places of the tensors that need a gradient

  Host host() const;
  bool has_room(int count) const { return used_ + count <= kSizes; }
  i64* take(int count) { return sizes_ + std::exchange(used_, used_ + count); }
  void give_back(int count) { used_ -= count; }

 private:
  static constexpr int kSizes = 1024;
  i64 sizes_[kSizes];
  int used_ = 0;
};

// arguments.cpp. These return false for what only Python code can take.
PyObject* set_dtypes(PyObject*, PyObject* dtypes);
int dtype_code(DLDataType dtype);
DLDataType dlpack_dtype(PyArray_Descr* descr);
bool read_array(PyObject* object, Argument& argument);
bool read_operand(PyObject* object, Argument& argument);

// foreign.cpp
PyObject* set_foreign(PyObject*, PyObject* args);
bool is_foreign(PyObject* object);
bool describe_foreign(PyObject* object, Argument& argument, Call& call);
bool read_foreign(PyObject* object, Argument& argument, Call& call);
PyObject* new_foreign(const Call& call, int dtype, int rank, const npy_intp* shape, const npy_intp* strides);
int write_ambient(const Call& call, u8* key);
bool current_stream(int device, void*& stream);
bool note_written(const Call& call);

// built.cpp
PyObject* call_built(PyObject*, PyObject* args);

// module.cpp
extern Host own_host;

// allocate.cpp
bool prepare_allocator();
PyObject* new_array(int dtype, int rank, const npy_intp* shape, const npy_intp* strides);
PyObject* empty(PyObject*, PyObject* args);
char* allocate_block(size_t bytes);  // page-aligned; release it with free

// The order of a new result's dimensions in memory: that of the space's first `inputs` operands
// where they agree, and else C's.
class MemoryOrder {
 public:
  MemoryOrder(const Space& space, int inputs) { choose(space, inputs); }
  // `follows` has a bit for each of the arrays that is an operand.
  template <class A> MemoryOrder(const A* arrays, u64 follows, int rank, const npy_intp* shape) {
    Space space;
    space.rank = rank;
    space.operands = 0;
    for (int d = 0; d < rank; d++) space.shape[d] = shape[rank - 1 - d];
    for (; follows; follows >>= arrays++->size != 0)
      if (follows & 1 && arrays->size) arrays->add_to(space);
    choose(space, space.operands);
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
  Results(Call& call, int count) : call_(call), count_(count), held_(count > 1 ? PyTuple_New(count) : nullptr) {}
  // Takes the caller's output, or else makes one. `argument` describes it until the next is set.
  bool set(int index, int dtype, int rank, const npy_intp* shape, const npy_intp* strides, Argument& argument);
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
  u8 output_dtypes[kMaxArguments];
  PyObject* owner;  // has `fail(status)`, which raises

  bool read(PyObject* compiled);
  PyObject* fail(int status) const {
    return PyErr_Occurred() ? nullptr : PyObject_CallMethod(owner, "fail", "i", status);
  }
};

// elementwise.cpp. Returns NotImplemented, having written nothing, for a call that it cannot take.
void mark_columns(Call& call);
PyObject* run_elementwise(const Target& target, Call& call);

// program.cpp. The same, and returns Ellipsis if the program is for other shapes.
PyObject* run_program(const Target& target, Call& call);
char* thread_scratch(Host&, i64 bytes);
void poll_signals(Host& host);
extern unsigned long main_thread;

// device.cpp. `run_on_gpu` takes a program whose outputs are pushed, and returns false if it raised.
class Run;
bool run_on_gpu(const Target& target, Run& run, Call& call);
PyObject* gpu_architecture(PyObject*, PyObject* device);
PyObject* run_on_device(PyObject*, PyObject* args);

// dispatcher.cpp
extern PyType_Spec dispatcher_spec;
PyObject* set_recorder(PyObject*, PyObject* function);

// numpy_ufunc.cpp
PyObject* make_ufunc(PyObject*, PyObject* args);
PyObject* add_loop(PyObject*, PyObject* args);

}  // namespace opsmith
