// Runs a procedure: a compiled function that writes to its arguments and loops.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "core.h"
#include "cpu_steps.h"
#include "frame.h"

namespace opsmith {
namespace {

// Holds the GIL, on any thread.
class Locked {
 public:
  ~Locked() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

constexpr i64 kSmallBlock = 32 << 10;

Block* allocate(i64 bytes) {
  const i64 header = aligned(sizeof(Block)), whole = header + aligned(bytes);
  void* memory = bytes < kSmallBlock ? std::aligned_alloc(64, whole) : allocate_large(whole);
  return memory ? new (memory) Block{1, bytes, (char*)memory + header, nullptr} : nullptr;
}

// The system gives large blocks as pages of zeros, which take no memory until they are written.
Block* allocate_zeros(i64 bytes) {
  void* memory = std::calloc(1, sizeof(Block) + 64 + bytes);
  if (!memory) return nullptr;
  ask_for_huge_pages(memory, bytes);
  return new (memory) Block{1, kNotReused, (char*)aligned((i64)memory + sizeof(Block)), nullptr};
}

// The memory of an array that Python returned.
Block* adopt(PyObject* array) {
  void* memory = std::malloc(sizeof(Block));
  char* data = PyArray_BYTES((PyArrayObject*)array);
  return memory ? new (memory) Block{1, kNotReused, data, Py_NewRef(array)} : nullptr;
}

void release(Block* block) {
  if (__atomic_sub_fetch(&block->references, 1, __ATOMIC_ACQ_REL)) return;
  if (block->operand) {
    Locked locked;
    Py_DECREF((PyObject*)block->operand);
  }
  if (block->bytes < kSmallBlock) std::free(block);
  else release_large(block);
}

// What all the threads of a call share.
struct Shared {
  PyObject* compiled;  // a `Loaded` of backends/cpu/loaded.py
  PyObject* calls;     // a list of its functions in Python, or for a plain result its format
  PyObject* context;   // which each call of Python gets
  Ref result{Py_NewRef(Py_None)};
  PyObject* error[3] = {};  // the first that Python raised

  PyThreadState* unlocked = nullptr;

  // A short call is over before it has let go of the GIL. Only the caller's thread can hold it.
  void unlock() {
    if (!unlocked) unlocked = PyEval_SaveThread();
  }

  int keep_error() {
    if (error[0]) PyErr_Clear();
    else PyErr_Fetch(error, error + 1, error + 2);
    return kStopped;
  }
};

struct Thread : Frame {
  Shared* shared;
  Host host;
  Host* whole;  // the caller's, which says if the call was stopped
};

int poll(Frame* frame) {
  ((Thread*)frame)->shared->unlock();
  Host& host = *((Thread*)frame)->whole;
  poll_signals(host);
  return __atomic_load_n(&host.stopped, __ATOMIC_RELAXED) ? kStopped : 0;
}

int step(Frame* frame, const i64* at) {
  Thread& thread = *(Thread*)frame;
  thread.shared->unlock();
  Space space;
  Step step{space, *at++};
  for (i64 units = *at++, count = *at++, k = 0; k < count; k++) {
    const i64 word = step.parameters[k] = *at++;
    if (!(units >> k & 1)) continue;
    if (!frame->table[word]) {  // most calls do not need it, so it was left for later
      Locked locked;
      if (!Ref(PyObject_CallMethod(thread.shared->compiled, "load_unit", "L", (long long)word)))
        return thread.shared->keep_error();
    }
    step.parameters[k] = (i64)frame->table[word];
  }
  space.rank = *at++;
  space.operands = *at++;
  for (int d = 0; d < space.rank; d++) space.shape[d] = *at++;
  for (int k = 0; k < space.operands; k++) {
    space.data[k] = (char*)*at++;
    for (int d = 0; d < space.rank; d++) space.strides[d][k] = *at++;
  }
  CpuSteps steps{thread.host};
  const int status = run_step(steps, step);
  return thread.host.stopped ? kStopped : status;
}

// Reads one array's words.
PyObject* wrapped(const i64*& at, bool is_pythons = false) {
  Block* const block = (Block*)at[0];
  PyArray_Descr* const dtype = descriptors[at[2]];
  const Array array{(char*)at[1], (int)at[3], (int)PyDataType_ELSIZE(dtype), at + 4,
                    at + 4 + at[3]};
  at += 4 + 2 * array.rank;
  if (is_pythons) return PyDataType_GetArrFuncs(dtype)->getitem(array.data, nullptr);
  if (!block) return PyArray_Scalar(array.data, dtype, nullptr);
  PyObject* base = (PyObject*)block->operand;
  int flags = NPY_ARRAY_WRITEABLE;
  if (Argument whole; base && read_array(base, whole)) {
    const bool is_whole = whole.data == array.data && whole.rank == array.rank &&
                          descriptors[whole.code & kDTypeBits] == dtype &&
                          std::equal(array.shape, array.shape + array.rank, whole.shape);
    bool has_strides = is_whole;
    for (int d = 0; d < array.rank && is_whole; d++)
      has_strides &= array.shape[d] < 2 || array.strides[d] == whole.strides[d];
    if (has_strides) return Py_NewRef(base);
    flags &= PyArray_FLAGS((PyArrayObject*)Py_NewRef(base));
  } else {
    base = PyCapsule_New(
        block, nullptr, [](PyObject* own) { release((Block*)PyCapsule_GetPointer(own, nullptr)); });
    if (!base) return nullptr;
    __atomic_add_fetch(&block->references, 1, __ATOMIC_RELAXED);
  }
  Ref owner(base);
  Ref view(PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr*)Py_NewRef((PyObject*)dtype),
                                array.rank, (npy_intp*)array.shape, (npy_intp*)array.strides,
                                array.data, array.repeats() ? 0 : flags, nullptr));
  if (!view || PyArray_SetBaseObject((PyArrayObject*)(PyObject*)view, owner.release()))
    return nullptr;
  return view.release();
}

// The format says whether it is a tuple, and then for each item whether it is Python's number.
PyObject* plain_result(const char* format, i64 count, const i64* at) {
  if (!format[0]) return wrapped(at, format[1]);
  Ref items(PyTuple_New(count));
  for (i64 k = 0; k < count && items; k++)
    if (PyObject* item = wrapped(at, format[k + 1])) PyTuple_SetItem(items, k, item);
    else return nullptr;
  return items.release();
}

int call(Frame* frame, int index, const i64* at, i64* results) {
  Shared& shared = *((Thread*)frame)->shared;
  Locked locked;
  const i64 count = *at++;
  PyObject* const function = PyList_GetItem(shared.calls, index);
  if (PyBytes_CheckExact(function)) {
    shared.result = Ref(plain_result(PyBytes_AsString(function), count, at));
    return shared.result ? 0 : shared.keep_error();
  }
  Ref operands(PyList_New(count));
  for (i64 k = 0; k < count && operands; k++)
    if (PyObject* operand = wrapped(at)) PyList_SetItem(operands, k, operand);
    else operands = Ref();
  if (!operands) return shared.keep_error();
  Ref found(PyObject_CallFunctionObjArgs(function, (PyObject*)operands, shared.context, nullptr));
  if (!found) return shared.keep_error();
  if (!results) {
    shared.result = std::move(found);
    return 0;
  }
  for (Py_ssize_t k = 0; k < PyList_Size(found); k++) {
    auto* array = (PyArrayObject*)PyList_GetItem(found, k);
    Block* block = adopt((PyObject*)array);
    if (!block) return kNoMemory;
    *results++ = (i64)block;
    results = std::copy_n(PyArray_DIMS(array), PyArray_NDIM(array), results);
    results = std::copy_n(PyArray_STRIDES(array), PyArray_NDIM(array), results);
  }
  return 0;
}

int spread(Frame* frame, Frame::Chunk chunk, const void* context, i64 chunks, f64 cost) {
  struct Job {
    const Thread& caller;
    Frame::Chunk chunk;
    const void* context;
  } job{*(Thread*)frame, chunk, context};
  ((Thread*)frame)->shared->unlock();
  Host& host = ((Thread*)frame)->host;
  auto work = [](const void* given, i64 begin, i64 end, int) {
    const Job& job = *(const Job*)given;
    Thread own = job.caller;
    own.host = {own.threads = 1, nullptr, thread_scratch};
    for (int status; begin < end; begin++)
      if ((status = job.chunk(job.context, &own, begin))) return status;
    return 0;
  };
  return host.run(work, &job, chunks, cost, host.threads_for(cost));
}

// An array on the stack, unless it is long.
template <class T, size_t kMost> class SmallArray {
 public:
  explicit SmallArray(size_t count) : many_(count > kMost ? new T[count] : nullptr) {}
  operator T*() { return many_ ? many_.get() : few_; }

 private:
  T few_[kMost];
  std::unique_ptr<T[]> many_;
};

// A call's operands, and all that the code may assume of them.
struct Operands {
  const Objects& objects;
  const size_t count = objects.size();
  SmallArray<Argument, 16> arguments{count};
  SmallArray<u16, 48> words{3 * count};  // of the key, which operators/procedures.py reads

  std::string_view key() { return {(const char*)+words, 6 * count}; }

  bool read() {
    u8* flags = (u8*)+words;
    u16* const groups = words + 2 * count;
    Call call;
    for (size_t k = 0; k < count; k++) {
      Argument& x = arguments[k];
      PyObject* object = objects[k];
      const bool is_array = PyArray_CheckExact(object);
      if ((!is_array && is_torch(object)) || !read_operand(object, x, call)) return ignore_error();
      const bool writes = is_array && PyArray_ISWRITEABLE((PyArrayObject*)object) && !x.repeats();
      const bool is_dense = x.is_contiguous();
      const bool has_rows = is_dense || x.strides[x.rank - 1] == x.size;
      int same = groups[k] = k;
      for (int other = k - 1; other >= 0 && is_array; other--) {
        if (arguments[other].object == object) same = other;
        if (x.may_overlap(arguments[other]))
          std::replace(groups, groups + k + 1, u16(groups[k]), u16(groups[other]));
      }
      *flags++ = x.code, *flags++ = x.rank;
      *flags++ = writes | is_dense << 1 | has_rows << 2, *flags++ = k - same;
    }
    return true;
  }
};

constexpr i64 kFewElements = 4096;

// `code` has a `Loaded`, its calls, the key of its operands, its address and its table's. Gives
// NotImplemented, having written nothing, if it is for other operands.
PyObject* run(PyObject* code, const Objects& objects, PyObject* context, int threads) {
  const auto part = [&](int k) { return PyTuple_GetItem(code, k); };
  Shared shared{part(0), part(1), context};
  Operands operands{objects};
  const std::string_view key(PyBytes_AsString(part(2)), Py_SIZE(part(2)));
  if (!operands.read() || operands.key() != key) return Py_NewRef(Py_NotImplemented);
  size_t count = 0;
  for (size_t k = 0; k < operands.count; k++) count += 1 + 2 * operands.arguments[k].rank;
  SmallArray<i64, 128> words(count);
  SmallArray<Block, 16> blocks(operands.count);
  i64 *at = words, elements = 0;
  for (size_t k = 0; k < operands.count; k++) {
    const Argument& x = operands.arguments[k];
    i64 own = 1;
    *at++ = (i64)x.data;
    for (int d = 0; d < x.rank; d++) own *= at[d] = x.shape[d], at[x.rank + d] = x.strides[d];
    at += 2 * x.rank, elements |= own;
    blocks[k] = {1, 0, x.data, x.object};
  }
  const Frame frame{words,   blocks,   (const void* const*)PyLong_AsVoidPtr(part(4)),
                    threads, allocate, allocate_zeros,
                    release, step,     call,
                    spread,  poll};
  Thread thread{frame, &shared, own_host, &thread.host};
  thread.host.threads = threads;
  const Procedure procedure = *(const Procedure*)PyLong_AsVoidPtr(part(3));
  if (elements >= kFewElements) shared.unlock();
  const int status = procedure(&thread);
  if (shared.unlocked) trim_scratch(), PyEval_RestoreThread(shared.unlocked);
  if (shared.error[0]) PyErr_Restore(shared.error[0], shared.error[1], shared.error[2]);
  if (!status) return shared.result.release();
  if (PyErr_Occurred()) return nullptr;
  if (status == kOtherShapes) return Py_NewRef(Py_NotImplemented);
  return PyObject_CallMethod(shared.compiled, "fail", "i", status);
}

void put_items(PyObject* list, Objects& objects) {
  for (Py_ssize_t k = 0; k < PyList_Size(list); k++)
    objects.put(k, Py_NewRef(PyList_GetItem(list, k)));
}

}  // namespace

// describe_operands(list) gives None for one that no procedure takes.
PyObject* describe_operands(PyObject*, PyObject* list) {
  Objects objects;
  put_items(list, objects);
  Operands operands{objects};
  if (!operands.read()) Py_RETURN_NONE;
  return PyBytes_FromStringAndSize(operands.key().data(), operands.key().size());
}

// run_procedure(code, operands, context, for_torch)
PyObject* run_procedure(PyObject*, PyObject* args) {
  PyObject *code, *list, *context;
  int for_torch;  // the operands view its tensors
  if (!PyArg_ParseTuple(args, "O!O!Op", &PyTuple_Type, &code, &PyList_Type, &list, &context,
                        &for_torch))
    return nullptr;
  Objects objects;
  put_items(list, objects);
  return run(code, objects, context, for_torch ? torch_threads() : own_host.threads);
}

// Each variant has a count of arguments, guards, code and a context.
PyObject* call_procedures(PyObject* self, PyObject* variants, PyObject* args, PyObject* kwargs) {
  const bool has_keywords = kwargs && PyDict_Size(kwargs);
  for (Py_ssize_t k = 0; k < Py_SIZE(variants) && !has_keywords; k++) {
    const Ref variant(Py_NewRef(PyList_GetItem(variants, k)));
    const auto part = [&](int index) { return PyTuple_GetItem(variant, index); };
    Objects operands;
    const int holds =
        PyLong_AsSsize_t(part(0)) == Py_SIZE(args) ? check_guards(part(1), args, operands) : 0;
    if (!holds) continue;
    Ref result(holds < 0 ? nullptr : run(part(2), operands, part(3), own_host.threads));
    if (result != Py_NotImplemented) return result.release();
  }
  return PyObject_CallMethod(self, "_call_slowly", "ON", args,
                             kwargs ? Py_NewRef(kwargs) : PyDict_New());
}

}  // namespace opsmith
