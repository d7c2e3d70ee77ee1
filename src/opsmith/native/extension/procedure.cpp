// Calls a procedure from Python, and lets it call Python. runtime/run_procedure.h runs it.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "core.h"
#include "run_procedure.h"

namespace opsmith {
namespace {

// Holds the GIL, on any thread.
class Locked {
 public:
  ~Locked() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

// The memory of an array that Python returned.
Block* adopt(PyObject* array) {
  void* memory = std::malloc(sizeof(Block));
  char* data = PyArray_BYTES((PyArrayObject*)array);
  return memory ? new (memory) Block{1, kNotReused, data, Py_NewRef(array)} : nullptr;
}

// What all the threads of a call share. `ProcedureThread` says what its functions do.
struct Caller {
  PyObject* compiled;  // a `Loaded` of backends/cpu/loaded.py
  PyObject* calls;     // a list of its functions in Python, or for a plain result its format
  PyObject* context;   // which each call of Python gets
  Host host;
  Ref result{Py_NewRef(Py_None)};
  PyObject* error[3] = {};  // the first that Python raised
  PyThreadState* unlocked = nullptr;

  struct Worker : Host {
    Worker() : Host{1, nullptr, thread_scratch} {}
  };

  static constexpr i64 kSmallBlock = 32 << 10;

  static void* allocate(i64 bytes) {
    return bytes <= kSmallBlock ? std::aligned_alloc(64, bytes) : allocate_large(bytes);
  }

  static void advise(void* memory, i64 bytes) { ask_for_huge_pages(memory, bytes); }

  static void free(Block* block) {
    if (block->operand) {
      Locked locked;
      Py_DECREF((PyObject*)block->operand);
    }
    if (whole_bytes(block->bytes) <= kSmallBlock) std::free(block);
    else release_large(block);
  }

  // A short call is over before it has let go of the GIL. Only the caller's thread can hold it.
  void before_long_work() {
    if (!unlocked) unlocked = PyEval_SaveThread();
  }

  int poll() {
    before_long_work();
    poll_signals(host);
    return __atomic_load_n(&host.stopped, __ATOMIC_RELAXED) ? kStopped : 0;
  }

  int load(int index) {
    Locked locked;
    return Ref(PyObject_CallMethod(compiled, "load_unit", "i", index)) ? 0 : keep_error();
  }

  int call(int index, const i64* at, i64* results);

  int keep_error() {
    if (error[0]) PyErr_Clear();
    else PyErr_Fetch(error, error + 1, error + 2);
    return kStopped;
  }
};

using Thread = ProcedureThread<Caller>;

// Reads one array's words.
PyObject* wrapped(const i64*& at, bool is_pythons = false) {
  const Handed array = Handed::read(at);
  Block* const block = array.block;
  PyArray_Descr* const dtype = descriptors[array.dtype];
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
    base = PyCapsule_New(block, nullptr, [](PyObject* own) {
      Thread::release_block((Block*)PyCapsule_GetPointer(own, nullptr));
    });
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

int Caller::call(int index, const i64* at, i64* results) {
  Locked locked;
  const i64 count = *at++;
  PyObject* const function = PyList_GetItem(calls, index);
  if (PyBytes_CheckExact(function)) {
    result = Ref(plain_result(PyBytes_AsString(function), count, at));
    return result ? 0 : keep_error();
  }
  Ref operands(PyList_New(count));
  for (i64 k = 0; k < count && operands; k++)
    if (PyObject* operand = wrapped(at)) PyList_SetItem(operands, k, operand);
    else operands = Ref();
  if (!operands) return keep_error();
  Ref found(PyObject_CallFunctionObjArgs(function, (PyObject*)operands, context, nullptr));
  if (!found) return keep_error();
  if (!results) {
    result = std::move(found);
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
      int same = groups[k] = k;
      for (int other = k - 1; other >= 0 && is_array; other--) {
        if (arguments[other].object == object) same = other;
        if (x.may_overlap(arguments[other]))
          std::replace(groups, groups + k + 1, u16(groups[k]), u16(groups[other]));
      }
      *flags++ = x.code, *flags++ = x.rank;
      *flags++ = writes * kWritable | layout_flags(x), *flags++ = k - same;
    }
    return true;
  }
};

constexpr i64 kFewElements = 4096;

// `code` has a `Loaded`, its calls, the key of its operands, its address and its table's. Gives
// NotImplemented, having written nothing, if it is for other operands.
PyObject* run(PyObject* code, const Objects& objects, PyObject* context, int threads) {
  const auto part = [&](int k) { return PyTuple_GetItem(code, k); };
  Caller caller{part(0), part(1), context, own_host};
  caller.host.threads = threads;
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
    for (int d = 0; d < x.rank; d++) own *= x.shape[d];
    elements |= own;
    at = write_operand(x, at);
    blocks[k] = {1, 0, x.data, x.object};
  }
  Thread thread(caller, caller.host, words, blocks, (const void* const*)PyLong_AsVoidPtr(part(4)));
  const Procedure procedure = *(const Procedure*)PyLong_AsVoidPtr(part(3));
  if (elements >= kFewElements) caller.before_long_work();
  const int status = thread.run(procedure);
  if (caller.unlocked) trim_scratch(), PyEval_RestoreThread(caller.unlocked);
  if (caller.error[0]) PyErr_Restore(caller.error[0], caller.error[1], caller.error[2]);
  if (!status) return caller.result.release();
  if (PyErr_Occurred()) return nullptr;
  if (status == kOtherShapes) return Py_NewRef(Py_NotImplemented);
  return PyObject_CallMethod(caller.compiled, "fail", "i", status);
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
