// Calls a procedure from Python, and lets it call Python. runtime/run_procedure.h runs it.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "core.h"
#include "run_procedure.h"

namespace opsmith {
namespace {

// Holds the GIL, on any thread. Asking for it takes time even where it is held.
class Locked {
 public:
  explicit Locked(bool is_held = false) : was_held_(is_held) {
    if (!was_held_) state_ = PyGILState_Ensure();
  }
  ~Locked() {
    if (!was_held_) PyGILState_Release(state_);
  }

 private:
  const bool was_held_;
  PyGILState_STATE state_ = PyGILState_LOCKED;
};

// What `Loaded.code` of backends/cpu/loaded.py gives. That tuple owns the objects.
struct Compiled {
  PyObject* loaded;
  PyObject* calls;       // a list of its functions in Python, or for a plain result its format
  std::string_view key;  // of the operands that it is for
  Procedure entry;
  const void* const* table;

  static Compiled read(PyObject* code) {
    const auto part = [&](int k) { return PyTuple_GetItem(code, k); };
    return {part(0),
            part(1),
            {PyBytes_AsString(part(2)), (size_t)Py_SIZE(part(2))},
            *(const Procedure*)PyLong_AsVoidPtr(part(3)),
            (const void* const*)PyLong_AsVoidPtr(part(4))};
  }
};

// What each call of Python gets: a `Context` of frontend/capture/passing.py.
struct Context {
  PyObject* object;
  PyObject* convert;  // makes the caller's tensor of NumPy's array; null for NumPy's own

  static Context read(PyObject* object) {
    const Ref convert(PyObject_GetAttrString(object, "convert"));
    return {object, convert == Py_None ? nullptr : (PyObject*)convert};
  }
};

// The memory of an array that Python returned.
Block* adopt(PyObject* array) {
  void* memory = allocate_at(16, sizeof(Block));
  char* data = PyArray_BYTES((PyArrayObject*)array);
  return memory ? new (memory) Block{1, kNotReused, data, Py_NewRef(array)} : nullptr;
}

// What all the threads of a call share. `ProcedureThread` says what its functions do.
struct Caller {
  const Compiled& compiled;
  const Context& context;
  Call& reading;  // of the operands
  Host host;
  Ref result{Py_NewRef(Py_None)};
  PyObject* error[3] = {};  // the first that Python raised
  PyThreadState* unlocked = nullptr;

  struct Worker : Host {
    Worker() : Host{1, nullptr, thread_scratch} {}
  };

  static constexpr i64 kSmallBlock = 32 << 10;

  static void* allocate(i64 bytes) {
    return bytes <= kSmallBlock ? allocate_at(64, bytes) : allocate_large(bytes);
  }

  static void advise(void* memory, i64 bytes) { ask_for_huge_pages(memory, bytes); }

  static void free(Block* block) {
    if (block->operand) {
      Locked locked;
      Py_DECREF((PyObject*)block->operand);
    }
    if (whole_bytes(block->bytes) <= kSmallBlock) deallocate(block);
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
    return Ref(PyObject_CallMethod(compiled.loaded, "load_unit", "i", index)) ? 0 : keep_error();
  }

  int call(int index, const i64* at, i64* results);
  PyObject* plain_item(const Handed& array, bool is_pythons, bool is_alone);
  PyObject* plain_result(PyObject* format, const i64* at);

  int keep_error() {
    if (error[0]) PyErr_Clear();
    else PyErr_Fetch(error, error + 1, error + 2);
    return kStopped;
  }
};

using Thread = ProcedureThread<Caller>;

// It tells apart the 24 orders of four dimensions, and most of those of more. Orders that share a
// number share a procedure, which is right for any strides.
int order_number(const Array& x) {
  u8 ranks[2 + kMaxRank];
  if (x.rank < 2 || !write_order(x, 0, ranks)) return 0;
  u64 number = 0;
  for (int d = 0; d < x.rank; d++) {
    number *= x.rank - d;
    for (int e = d + 1; e < x.rank; e++) number += ranks[2 + e] > ranks[2 + d];
  }
  return 1 + number % 31;
}

bool is_whole(const Handed& array, const Argument& whole) {
  return (whole.code & kDTypeBits) == array.dtype && array.is_same_view(whole);
}

// As NumPy's array or scalar.
PyObject* wrapped(const Handed& array) {
  Block* const block = array.block;
  PyArray_Descr* const dtype = descriptors[array.dtype];
  if (!block) return PyArray_Scalar(array.data, dtype, nullptr);
  PyObject* base = (PyObject*)block->operand;
  int flags = NPY_ARRAY_WRITEABLE;
  if (Argument whole; base && read_array(base, whole)) {
    if (is_whole(array, whole)) return Py_NewRef(base);
    flags &= PyArray_FLAGS((PyArrayObject*)Py_NewRef(base));
  } else if (base && is_torch(base)) {
    Py_INCREF(base);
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

// The caller's own tensor, if a result is the whole of one that the core has read.
PyObject* whole_tensor(const Handed& array, const Call& reading) {
  for (const Argument* x = reading.arguments; x < reading.arguments + reading.inputs; x++)
    if (array.block && array.block->operand == x->object && is_whole(array, *x)) return x->object;
  return nullptr;
}

// A result that `is_alone` shares its memory with no other.
PyObject* Caller::plain_item(const Handed& array, bool is_pythons, bool is_alone) {
  if (is_pythons)
    return PyDataType_GetArrFuncs(descriptors[array.dtype])->getitem(array.data, nullptr);
  if (!context.convert) return wrapped(array);
  if (reading.family == kTorch) {
    if (PyObject* tensor = whole_tensor(array, reading)) return Py_NewRef(tensor);
    // A copy of a few elements takes less time than going through NumPy.
    const bool is_own = !array.block || (is_alone && !array.block->operand);
    if (is_own && array.count() < kFewElements && array.is_contiguous()) {
      Argument made;
      PyObject* tensor =
          new_array(reading, array.dtype, array.rank, (const npy_intp*)array.shape, nullptr, made);
      if (tensor && !array.is_empty())
        std::memcpy(made.data, array.data, (i64)array.count() * array.size);
      return tensor;
    }
  }
  const Ref own(wrapped(array));
  return own ? PyObject_CallFunctionObjArgs(context.convert, (PyObject*)own, nullptr) : nullptr;
}

// Of Python's numbers if `width` is 0, and else of tuples of so many. Each place has its own
// column.
PyObject* plain_list(int width, const i64*& at) {
  Ref rows;
  for (int k = 0; k < std::max(width, 1); k++) {
    const Handed column = Handed::read(at);
    const auto number = PyDataType_GetArrFuncs(descriptors[column.dtype])->getitem;
    if (!k && !(rows = Ref(PyList_New(column.shape[0])))) return nullptr;
    for (i64 i = 0; i < column.shape[0]; i++) {
      if (width && !k) {
        PyObject* row = PyTuple_New(width);
        if (!row) return nullptr;
        PyList_SetItem(rows, i, row);
      }
      PyObject* item = number(column.data + i * column.strides[0], nullptr);
      if (!item) return nullptr;
      width ? PyTuple_SetItem(PyList_GetItem(rows, i), k, item) : PyList_SetItem(rows, i, item);
    }
  }
  return rows.release();
}

// The format says whether it is a tuple. Then each item has a code: 0 for an array or NumPy's
// scalar, 1 for Python's number, and for a list 2 more than its width.
PyObject* Caller::plain_result(PyObject* format, const i64* at) {
  const char* const codes = PyBytes_AsString(format);
  const auto next = [&](int code) {
    return code > 1 ? plain_list(code - 2, at) : plain_item(Handed::read(at), code, !codes[0]);
  };
  if (!codes[0]) return next(codes[1]);
  const i64 count = PyBytes_Size(format) - 1;
  Ref items(PyTuple_New(count));
  for (i64 k = 0; k < count && items; k++)
    if (PyObject* item = next(codes[k + 1])) PyTuple_SetItem(items, k, item);
    else return nullptr;
  return items.release();
}

int Caller::call(int index, const i64* at, i64* results) {
  Locked locked(!unlocked);
  const i64 count = *at++;
  PyObject* const function = PyList_GetItem(compiled.calls, index);
  if (PyBytes_CheckExact(function)) {
    result = Ref(plain_result(function, at));
    return result ? 0 : keep_error();
  }
  if (PyErr_Occurred()) keep_error();  // Ctrl-C's, before the code of a `Finally`
  Ref operands(PyList_New(count));
  for (i64 k = 0; k < count && operands; k++) {
    const Handed array = Handed::read(at);
    PyObject* operand =
        !results && reading.family == kTorch ? whole_tensor(array, reading) : nullptr;
    if ((operand = operand ? Py_NewRef(operand) : wrapped(array)))
      PyList_SetItem(operands, k, operand);
    else operands = Ref();
  }
  if (!operands) return keep_error();
  Ref found(PyObject_CallFunctionObjArgs(function, (PyObject*)operands, context.object, nullptr));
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
class Operands {
 public:
  // The dispatcher's reader takes them. `family` is kTorch if they must be its tensors or numbers.
  Operands(const Objects& objects, Family family, Call& call) : call(call), count_(objects.size()) {
    is_read_ = (family == kNumPy || count_ <= kMaxArguments) && read(objects, family);
    if (!is_read_) ignore_error();
  }

  // Which operators/jit/procedures.py reads. None if one of them is no operand.
  PyObject* key() {
    return is_read_ ? PyBytes_FromStringAndSize((const char*)+key_, 6 * count_)
                    : Py_NewRef(Py_None);
  }

  bool suit(const Compiled& compiled) {
    if (!is_read_ || compiled.key.size() != 6 * count_) return false;
    // A wide load, as in memcmp, would wait for the stores of these bytes.
    for (size_t k = 0; k < 6 * count_; k++)
      if (compiled.key[k] != ((const char*)+key_)[k]) return false;
    return true;
  }

  // Gives NotImplemented, having written nothing, if a guard on the sizes does not hold.
  PyObject* run(const Compiled& compiled, const Context& context, int threads) {
    Caller caller{compiled, context, call, own_host};
    caller.host.threads = threads;
    SmallArray<i64, 128> words(word_count_);
    SmallArray<Block, 16> blocks(count_);
    i64 *at = words, elements = 0;
    for (size_t k = 0; k < count_; k++) {
      const Argument& x = arguments_[k];
      i64 own = 1;
      for (int d = 0; d < x.rank; d++) own *= x.shape[d];
      elements |= own;
      at = write_operand(x, at);
      blocks[k] = {1, 0, x.data, x.object};
    }
    if (elements >= kFewElements) caller.before_long_work();
    const int status =
        Thread(caller, caller.host, words, blocks, compiled.table).run(compiled.entry);
    if (caller.unlocked) trim_scratch(), PyEval_RestoreThread(caller.unlocked);
    if (caller.error[0]) PyErr_Restore(caller.error[0], caller.error[1], caller.error[2]);
    if (!status) return caller.result.release();
    if (PyErr_Occurred()) return nullptr;
    if (status == kOtherShapes) return Py_NewRef(Py_NotImplemented);
    return PyObject_CallMethod(compiled.loaded, "fail", "i", status);
  }

  Call& call;

 private:
  bool read(const Objects& objects, Family family) {
    u8* flags = (u8*)+key_;
    u16* const groups = key_ + 2 * count_;
    call.inputs = min<size_t>(count_, kMaxArguments);
    for (size_t k = 0; k < count_; k++) {
      Argument& x = arguments_[k];
      PyObject* object = objects[k];
      const bool is_numpys = PyArray_CheckExact(object), is_tensor = !is_numpys && is_torch(object);
      if ((is_tensor && family != kTorch) || !read_operand(object, x, call)) return false;
      if (family == kTorch && !is_tensor && !(x.code & kNumber)) return false;
      // A tensor has the key of NumPy's view of it, which is what was traced.
      if (is_tensor && !x.rank) x.code |= kColumn;
      const bool writes = is_tensor || (is_numpys && PyArray_ISWRITEABLE((PyArrayObject*)object));
      int same = groups[k] = k;
      for (int other = k - 1; other >= 0 && (is_numpys || is_tensor); other--) {
        if (arguments_[other].object == object) same = other;
        if (x.may_overlap(arguments_[other]))
          std::replace(groups, groups + k + 1, u16(groups[k]), u16(groups[other]));
      }
      *flags++ = x.code, *flags++ = x.rank;
      *flags++ = (writes && !x.repeats()) * kWritable | layout_flags(x) | order_number(x) * kOrder;
      *flags++ = k - same;
      word_count_ += 1 + 2 * x.rank;
    }
    return call.family == family;
  }

  const size_t count_;
  const std::unique_ptr<Argument[]> many_{count_ > kMaxArguments ? new Argument[count_] : nullptr};
  Argument* const arguments_ = many_ ? many_.get() : call.arguments;
  SmallArray<u16, 48> key_{3 * count_};
  size_t word_count_ = 0;
  bool is_read_;
};

// The positional arguments and then the keywords' values, as the guards take them.
PyObject* joined(PyObject* args, PyObject* kwargs) {
  PyObject *all = PyTuple_New(Py_SIZE(args) + PyDict_Size(kwargs)), *value;
  Py_ssize_t k = 0;
  for (; all && k < Py_SIZE(args); k++)
    PyTuple_SetItem(all, k, Py_NewRef(PyTuple_GetItem(args, k)));
  for (Py_ssize_t at = 0; all && PyDict_Next(kwargs, &at, nullptr, &value);)
    PyTuple_SetItem(all, k++, Py_NewRef(value));
  return all;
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
  Call call;
  return Operands(objects, kNumPy, call).key();
}

// run_procedure(code, operands, context, for_torch). Gives NotImplemented, having written nothing,
// if the code is for other operands.
PyObject* run_procedure(PyObject*, PyObject* args) {
  PyObject *code, *list, *context;
  int for_torch;  // the operands view its tensors
  if (!PyArg_ParseTuple(args, "O!O!Op", &PyTuple_Type, &code, &PyList_Type, &list, &context,
                        &for_torch))
    return nullptr;
  Objects objects;
  put_items(list, objects);
  const Compiled compiled = Compiled::read(code);
  const Context own = Context::read(context);
  if (PyErr_Occurred()) return nullptr;
  Call call;
  Operands operands(objects, kNumPy, call);
  if (!operands.suit(compiled)) return Py_NewRef(Py_NotImplemented);
  return operands.run(compiled, own, for_torch ? torch_threads() : own_host.threads);
}

struct ProcedureVersion {
  Py_ssize_t positional;
  PyObject* keywords;
  PyObject* written;  // the places of the operands that it may write to
  Compiled compiled;
  Context context;
  Family family;
  u8 ambient[kAmbientBytes];  // PyTorch's modes, as they were for the trace
};

// The parts are (positional count, keywords, guards, code, context, written). It is for PyTorch's
// tensors, in the modes of this moment, if the context converts its results.
std::shared_ptr<const ProcedureVersion> read_procedure(PyObject* parts, PyObject*& guards) {
  ProcedureVersion own{};
  PyObject *code, *context;
  if (!PyArg_ParseTuple(parts, "nO!O!O!OO!", &own.positional, &PyTuple_Type, &own.keywords,
                        guards_type, &guards, &PyTuple_Type, &code, &context, &PyTuple_Type,
                        &own.written))
    return nullptr;
  own.compiled = Compiled::read(code);
  own.context = Context::read(context);
  if (PyErr_Occurred()) return nullptr;
  own.family = own.context.convert ? kTorch : kNumPy;
  if (own.family == kTorch && !write_current_ambient(own.ambient)) own.positional = -1;
  return std::make_shared<ProcedureVersion>(own);
}

Ref arguments_for(const ProcedureVersion& version, PyObject* args, PyObject* kwargs) {
  const Py_ssize_t count = Py_SIZE(version.keywords);
  if (version.positional != Py_SIZE(args) || count != (kwargs ? PyDict_Size(kwargs) : 0)) return {};
  PyObject* name;
  for (Py_ssize_t k = 0, at = 0; k < count; k++) {
    PyDict_Next(kwargs, &at, &name, nullptr);
    PyObject* const own = PyTuple_GetItem(version.keywords, k);
    if (name != own && !(PyUnicode_Check(name) && !PyUnicode_Compare(name, own))) return {};
  }
  Ref all(count ? joined(args, kwargs) : Py_NewRef(args));
  if (!all) ignore_error();
  return all;
}

// Not inlined, since its frame would slow the calls of other versions.
__attribute__((noinline)) PyObject* run_version(const ProcedureVersion& version,
                                                const Objects& objects, Call& call) {
  const Compiled& compiled = version.compiled;
  Operands operands(objects, version.family, call);
  if (!operands.suit(compiled)) return Py_NewRef(Py_NotImplemented);
  if (version.family == kNumPy) return operands.run(compiled, version.context, own_host.threads);

  u8 now[kAmbientBytes];
  call.tracked_count = 0;  // under `no_grad`, a tensor that needs one is like any other
  write_ambient(call, now);
  if (std::memcmp(now, version.ambient, sizeof now)) return Py_NewRef(Py_NotImplemented);
  Ref result(operands.run(compiled, version.context, torch_threads()));
  if (result == Py_NotImplemented) return result.release();
  PyObject* error[3];  // it may have written before it failed
  PyErr_Fetch(error, error + 1, error + 2);
  bool are_noted = true;
  for (Py_ssize_t k = 0; k < Py_SIZE(version.written) && are_noted; k++)
    are_noted = note_written(objects[PyLong_AsSsize_t(PyTuple_GetItem(version.written, k))]);
  if (error[0]) PyErr_Restore(error[0], error[1], error[2]);
  return are_noted ? result.release() : nullptr;
}

}  // namespace opsmith
