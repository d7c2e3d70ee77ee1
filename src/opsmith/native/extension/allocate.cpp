// Allocates results. Large ones are aligned for vector stores, and a few freed blocks are kept:
// faulting in fresh pages takes longer than most kernels do.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core.h"

namespace opsmith {
namespace {

constexpr size_t kAlignedFrom = 32 << 10, kKeptBytes = 128 << 20;
constexpr int kKeptBlocks = 8;
// Data starts mid-page. NumPy's starts near a page's top, and a store that shares its low
// address bits with the loads after it stalls them.
constexpr size_t kHeader = 2048;

// A thread that finds the blocks in use goes without them, so a forked child cannot hang.
class Turn {
 public:
  ~Turn() {
    if (is_ours) __atomic_store_n(&taken_, false, __ATOMIC_RELEASE);
  }
  const bool is_ours = !__atomic_exchange_n(&taken_, true, __ATOMIC_ACQUIRE);

 private:
  static inline bool taken_;
};

// The newest block is last.
char* kept[kKeptBlocks];
int kept_count;
size_t kept_bytes;

size_t& capacity(char* block) { return *(size_t*)block; }

char* take(int index) {
  char* block = kept[index];
  std::copy(kept + index + 1, kept + kept_count--, kept + index);
  kept_bytes -= capacity(block);
  return block;
}

void* allocate(void*, size_t size) {
  if (Turn turn; turn.is_ours)
    for (int i = kept_count - 1; i >= 0; i--)
      if (capacity(kept[i]) >= size && capacity(kept[i]) - size <= size / 8)
        return take(i) + kHeader;
  char* block = allocate_block(size + kHeader);
  if (!block) return nullptr;
  capacity(block) = size;
  return block + kHeader;
}

void release(void*, void* data, size_t) {
  if (!data) return;
  char* block = (char*)data - kHeader;
  Turn turn;
  if (capacity(block) > kKeptBytes || !turn.is_ours) return deallocate(block);
  while (kept_count == kKeptBlocks || kept_bytes + capacity(block) > kKeptBytes)
    deallocate(take(0));
  kept[kept_count++] = block;
  kept_bytes += capacity(block);
}

void* allocate_zeros(void*, size_t count, size_t size) {
  void* data = allocate(nullptr, count * size);
  return data ? std::memset(data, 0, count * size) : nullptr;
}

void* reallocate(void*, void* old, size_t size) {
  void* data = allocate(nullptr, size);
  if (!data || !old) return data;
  std::memcpy(data, old, std::min(size, capacity((char*)old - kHeader)));
  release(nullptr, old, 0);
  return data;
}

PyDataMem_Handler handler{"opsmith", 1, {nullptr, allocate, allocate_zeros, reallocate, release}};
PyObject* handler_capsule;

}  // namespace

void* allocate_large(size_t bytes) { return allocate(nullptr, bytes); }
void release_large(void* data) { release(nullptr, data, 0); }

bool prepare_allocator() {
  return (handler_capsule = PyCapsule_New(&handler, "mem_handler", nullptr));
}

static PyObject* new_numpy(int dtype, int rank, const npy_intp* shape, const npy_intp* strides) {
  auto create = [&] {
    Py_INCREF((PyObject*)descriptors[dtype]);
    return PyArray_NewFromDescr(&PyArray_Type, descriptors[dtype], rank, shape, strides, nullptr, 0,
                                nullptr);
  };
  f64 bytes = PyDataType_ELSIZE(descriptors[dtype]);
  for (int d = 0; d < rank; d++) bytes *= shape[d];
  // A program that set an allocator of its own keeps it.
  if (bytes < kAlignedFrom || Ref(PyDataMem_GetHandler()) != PyDataMem_DefaultHandler)
    return create();
  Ref previous(PyDataMem_SetHandler(handler_capsule));
  if (!previous) return nullptr;
  Ref array(create());
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  Ref ours(PyDataMem_SetHandler(previous));
  PyErr_Restore(type, error, traceback);
  return array.release();
}

PyObject* new_array(Call& call, int dtype, int rank, const npy_intp* shape, const npy_intp* strides,
                    Argument& argument) {
  if (call.family == kNumPy) {
    PyObject* array = new_numpy(dtype, rank, shape, strides);
    if (array) read_array(array, argument);
    return array;
  }
  const auto make = call.family == kTorch ? new_torch : new_described;
  PyObject* array = make(call, dtype, rank, shape, strides, argument);
  return array || PyErr_Occurred() ? array
                                   : PyErr_Format(PyExc_MemoryError, "cannot allocate a result");
}

// empty(shape, dtype code)
PyObject* empty(PyObject*, PyObject* args) {
  PyObject* sizes;
  int dtype;
  npy_intp shape[kMaxRank];
  if (!PyArg_ParseTuple(args, "Oi", &sizes, &dtype)) return nullptr;
  int rank = PyArray_IntpFromSequence(sizes, shape, kMaxRank);
  return rank < 0 ? nullptr : new_numpy(dtype, rank, shape, nullptr);
}

void MemoryOrder::choose(const Space& space, int inputs) {
  rank_ = space.rank;
  for (int d = 0; d < rank_; d++) {
    int place = d;
    for (int other = d - 1; other >= 0; other--) {
      bool inward = false, outward = false;
      for (int k = 0; k < inputs; k++)
        if (space.strides[d][k] && space.strides[order_[other]][k])
          (space.distance(d, k) < space.distance(order_[other], k) ? inward : outward) = true;
      if (outward) break;
      if (inward) place = other;
    }
    for (int e = d; e > place; e--) order_[e] = order_[e - 1];
    order_[place] = d;
  }
}

const npy_intp* MemoryOrder::strides(const npy_intp* shape, int dtype) {
  if (std::is_sorted(order_, order_ + rank_)) return nullptr;
  npy_uintp stride = PyDataType_ELSIZE(descriptors[dtype]);
  for (int i = 0; i < rank_; i++) {
    const int axis = rank_ - 1 - order_[i];
    strides_[axis] = stride;
    stride *= max<i64>(shape[axis], 1);
  }
  return strides_;
}

bool Results::set(int index, int dtype, int rank, const npy_intp* shape, const npy_intp* strides,
                  Argument& argument) {
  bool given = index < call_.outputs;
  if (given) argument = call_.arguments[call_.inputs + index];
  Ref array(given ? Py_NewRef(argument.object)
                  : new_array(call_, dtype, rank, shape, strides, argument));
  if (!array || (count_ > 1 && !held_)) return false;
  if (count_ > 1) PyTuple_SetItem(held_, index, array.release());
  else held_ = std::move(array);
  return true;
}

PyObject* Results::finish() {
  if (call_.family == kTorch && !note_written(call_)) return nullptr;
  if (call_.family != kNumPy) return held_.release();
  if (count_ == 1)
    return call_.outputs ? held_.release() : PyArray_Return((PyArrayObject*)held_.release());
  for (int i = call_.outputs; i < count_; i++) {
    PyObject* item = PyArray_Return((PyArrayObject*)Py_NewRef(PyTuple_GetItem(held_, i)));
    if (!item) return nullptr;
    PyTuple_SetItem(held_, i, item);
  }
  return held_.release();
}

}  // namespace opsmith
