// Runs a procedure: a compiled function that writes to its arguments and loops.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>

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
  PyObject* calls;     // a list of its functions in Python
  PyObject* context;   // which each call of Python gets
  Ref result{Py_NewRef(Py_None)};
  PyObject* error[3] = {};  // the first that Python raised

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
  Host& host = *((Thread*)frame)->whole;
  poll_signals(host);
  return __atomic_load_n(&host.stopped, __ATOMIC_RELAXED) ? kStopped : 0;
}

int step(Frame* frame, const i64* at) {
  Thread& thread = *(Thread*)frame;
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
PyObject* wrapped(const i64*& at) {
  Block* const block = (Block*)at[0];
  PyArray_Descr* const dtype = descriptors[at[2]];
  const Array array{(char*)at[1], (int)at[3], (int)PyDataType_ELSIZE(dtype), at + 4,
                    at + 4 + at[3]};
  at += 4 + 2 * array.rank;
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

int call(Frame* frame, int index, const i64* at, i64* results) {
  Shared& shared = *((Thread*)frame)->shared;
  Locked locked;
  const i64 count = *at++;
  Ref operands(PyList_New(count));
  for (i64 k = 0; k < count && operands; k++)
    if (PyObject* operand = wrapped(at)) PyList_SetItem(operands, k, operand);
    else operands = Ref();
  if (!operands) return shared.keep_error();
  Ref found(PyObject_CallFunctionObjArgs(PyList_GetItem(shared.calls, index), (PyObject*)operands,
                                         shared.context, nullptr));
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

// A call's operands, and all that the code may assume of them.
struct Operands {
  std::vector<Argument> arguments;
  std::string key;

  // operators/procedures.py reads the key.
  bool read(PyObject* list) {
    const Py_ssize_t count = PyList_Size(list);
    arguments.resize(count);
    std::vector<u16> groups(count);
    key.reserve(6 * count);
    Call call;
    for (Py_ssize_t k = 0; k < count; k++) {
      Argument& x = arguments[k];
      PyObject* object = PyList_GetItem(list, k);
      const bool is_array = PyArray_CheckExact(object);
      if (is_torch(object) || !read_operand(object, x, call)) return ignore_error();
      const bool writes = is_array && PyArray_ISWRITEABLE((PyArrayObject*)object) && !x.repeats();
      const bool is_dense = x.is_contiguous();
      const bool has_rows = is_dense || x.strides[x.rank - 1] == x.size;
      int same = groups[k] = k;
      for (int other = k - 1; other >= 0 && is_array; other--) {
        if (arguments[other].object == object) same = other;
        if (x.may_overlap(arguments[other]))
          std::replace(groups.begin(), groups.begin() + k + 1, u16(groups[k]), u16(groups[other]));
      }
      key += {char(x.code), char(x.rank), char(writes | is_dense << 1 | has_rows << 2)};
      key += char(k - same);
    }
    key.append((const char*)groups.data(), count * sizeof(u16));
    return true;
  }
};

}  // namespace

// describe_operands(list) gives None for one that no procedure takes.
PyObject* describe_operands(PyObject*, PyObject* list) {
  Operands operands;
  if (!operands.read(list)) Py_RETURN_NONE;
  return PyBytes_FromStringAndSize(operands.key.data(), operands.key.size());
}

// run_procedure(compiled, calls, key, address, table, operands, context) gives a status, or the
// result in a tuple.
PyObject* run_procedure(PyObject*, PyObject* args) {
  Shared shared;
  PyObject* list;
  const char* key;
  Py_ssize_t key_size;
  unsigned long long entry, table;
  int for_torch;  // the operands view its tensors
  if (!PyArg_ParseTuple(args, "OO!y#KKO!Op", &shared.compiled, &PyList_Type, &shared.calls, &key,
                        &key_size, &entry, &table, &PyList_Type, &list, &shared.context,
                        &for_torch))
    return nullptr;
  Operands operands;
  if (!operands.read(list) || operands.key != std::string_view(key, key_size))
    return PyLong_FromLong(kOtherShapes);
  std::vector<i64> words;
  std::vector<Block> blocks;
  words.reserve(8 * operands.arguments.size());
  blocks.reserve(operands.arguments.size());
  for (const Argument& x : operands.arguments) {
    words.push_back((i64)x.data);
    words.insert(words.end(), x.shape, x.shape + x.rank);
    words.insert(words.end(), x.strides, x.strides + x.rank);
    blocks.push_back({1, 0, x.data, x.object});
  }
  const Frame frame{words.data(),     blocks.data(), (const void* const*)table,
                    own_host.threads, allocate,      allocate_zeros,
                    release,          step,          call,
                    spread,           poll};
  Thread thread{frame, &shared, own_host, &thread.host};
  if (for_torch) thread.threads = thread.host.threads = torch_threads();
  PyThreadState* state = PyEval_SaveThread();
  const int status = (*(const Procedure*)entry)(&thread);
  trim_scratch();
  PyEval_RestoreThread(state);
  if (shared.error[0]) PyErr_Restore(shared.error[0], shared.error[1], shared.error[2]);
  if (PyErr_Occurred()) return nullptr;
  return status ? PyLong_FromLong(status) : PyTuple_Pack(1, (PyObject*)shared.result);
}

}  // namespace opsmith
