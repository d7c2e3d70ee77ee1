// Reads and allocates PyTorch's tensors, through DLPack's exchange API. Whatever is not a plain
// tensor in host memory or on the current GPU goes to Python, which also knows about gradients.
#include <cstdint>
#include <cstring>

#include "core.h"
#include "pool.h"

namespace opsmith {
namespace {

struct Exchange {
  uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* object, DLTensor* tensor);
  int (*stream)(int device_type, int device, void** stream);
};

const Exchange* exchange;
// These are kept for good. frameworks/torch/tensors.py says what each is.
PyObject *tensor_type, *parameter_type, *dtypes, *allocate, *allocate_on_gpu, *current_gpu, *guards,
    *written;
PyObject *grad_enabled, *default_dtype, *any_autocast, *autocast_code, *circumstances;
void (*start_team)(void (*)(void*), void*, unsigned threads, unsigned flags);
int (*team_index)(), (*team_size)(), (*thread_limit)(uint32_t*);
Py_ssize_t impl_offset, keys_offset;
unsigned long long plain_keys;

u64 keys_of(PyObject* tensor) {
  const char* impl = *(const char* const*)((const char*)tensor + impl_offset);
  return *(const u64*)(impl + keys_offset);
}

// Takes over `answer`. A failure counts as true, which sends the call to Python.
bool is_true(PyObject* answer) {
  Ref owned(answer);
  if (answer) return PyObject_IsTrue(answer);
  PyErr_Clear();
  return true;
}

// PyTorch's quick allocator knows only the current device.
bool joins_gpu(const DLTensor& tensor, Call& call) {
  if (call.device < 0) {
    Ref current(PyObject_CallNoArgs(current_gpu));
    if (!current) return ignore_error();
    call.device = PyLong_AsLong(current);
  }
  const u64 address = (u64)tensor.data + tensor.byte_offset;
  return tensor.device.device_id == call.device && address % max(1, tensor.dtype.bits / 8) == 0;
}

bool describe(PyObject* object, Argument& argument, Call& call) {
  DLTensor tensor;
  if (exchange->describe(object, &tensor)) return ignore_error();
  const int dtype = dtype_index(tensor.dtype), rank = tensor.ndim, size = tensor.dtype.bits / 8;
  const bool on_gpu = device_type(tensor) == kDLCUDA;
  if (on_gpu ? !joins_gpu(tensor, call) : device_type(tensor) != kDLCPU) return false;
  if (dtype == kDTypeCount || !tensor.strides || rank > kMaxRank) return false;
  // The tensor's own sizes may move once another thread runs.
  i64 *shape = call.take(rank), *strides = call.take(rank);
  for (int d = 0; d < rank; d++) {
    shape[d] = tensor.shape[d];
    strides[d] = tensor.strides[d] * size;
  }
  (Array&)argument = {(char*)tensor.data + tensor.byte_offset, rank, size, shape, strides};
  argument.code = dtype | (rank ? kArray : kZeroDim) | on_gpu * kOnGpu;
  argument.object = object;
  return tensor.data || argument.count() == 0;
}

// Runs on the threads of PyTorch's OpenMP. Ours would have to share cores with them, as they spin.
int share_in_team(Host& host, Work work, const void* context, i64 items, f64 cost, int threads) {
  struct Job {
    Host* polled;
    Work work;
    const void* context;
    i64 items;
    int error, done;
    FloatState mode;
  };
  Job job{cost > 10 * Host::kLongCost ? &host : nullptr, work, context, items, 0, 0, {}};
  auto task = [](void* argument) {
    Job& job = *(Job*)argument;
    FloatState own;
    job.mode.restore();
    int index = team_index(), count = team_size();
    if (int error = job.work(job.context, job.items * index / count,
                             job.items * (index + 1) / count, index))
      __atomic_store_n(&job.error, error, __ATOMIC_RELAXED);
    own.restore();
    if (!job.polled) return;
    // The first thread is the caller's, which alone hears of Ctrl-C.
    __atomic_add_fetch(&job.done, 1, __ATOMIC_RELAXED);
    while (index == 0 && __atomic_load_n(&job.done, __ATOMIC_RELAXED) < count &&
           !job.polled->is_stopped())
      yield_core();
  };
  start_team(task, &job, threads, 0);
  return job.error;
}

}  // namespace

PyObject* set_torch(PyObject*, PyObject* args) {
  PyObject* capsule;
  unsigned long long team[4];
  if (!PyArg_ParseTuple(args, "O(nn)KOOO!OOOO!(OOO)OOO(KKK)K", &capsule, &impl_offset, &keys_offset,
                        &plain_keys, &tensor_type, &parameter_type, &PyTuple_Type, &dtypes,
                        &allocate, &allocate_on_gpu, &current_gpu, &PyTuple_Type, &guards,
                        &grad_enabled, &default_dtype, &any_autocast, &autocast_code, &written,
                        &circumstances, team, team + 1, team + 2, team + 3))
    return nullptr;
  Py_INCREF(args);
  start_team = (decltype(start_team))team[0];
  team_index = (int (*)())team[1];
  team_size = (int (*)())team[2];
  thread_limit = (decltype(thread_limit))team[3];
  auto* found = (const Exchange*)PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!found) return nullptr;
  if (found->major == 1 && found->describe) exchange = found;
  Py_RETURN_NONE;
}

bool is_torch(PyObject* object) {
  return exchange && ((PyObject*)Py_TYPE(object) == tensor_type ||
                      (PyObject*)Py_TYPE(object) == parameter_type);
}

// None for a tensor that the core does not read.
PyObject* dispatch_keys(PyObject*, PyObject* tensor) {
  return is_torch(tensor) ? PyLong_FromUnsignedLongLong(keys_of(tensor)) : Py_NewRef(Py_None);
}

const char* torch_data(PyObject* object) {
  DLTensor tensor;
  if (!exchange->describe(object, &tensor)) return (const char*)tensor.data + tensor.byte_offset;
  PyErr_Clear();
  return nullptr;
}

bool read_torch(PyObject* object, Argument& argument, Call& call) {
  static PyObject* requires_grad = PyUnicode_InternFromString("requires_grad");
  if (call.family == kDescribed || keys_of(object) & ~plain_keys) return false;
  if (call.family != kTorch) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(guards); i++)
      if (is_true(PyObject_CallNoArgs(PyTuple_GetItem(guards, i)))) return false;
    call.grad_enabled = is_true(PyObject_CallNoArgs(grad_enabled));
    call.family = kTorch;
  }
  if (is_true(PyObject_GetAttr(object, requires_grad))) {
    if (call.grad_enabled) return false;
    call.tracked[call.tracked_count++] = &argument - call.arguments;
  }
  return describe(object, argument, call);
}

// The bytes that stand for what frontend/tracing/ambient.py holds. Returns their count.
int write_ambient(const Call& call, u8* key) {
  Ref dtype(PyObject_CallNoArgs(default_dtype));
  Ref code(is_true(PyObject_CallNoArgs(any_autocast)) ? PyObject_CallNoArgs(autocast_code)
                                                      : nullptr);
  const void* const words[] = {dtype, code ? PyLong_AsVoidPtr(code) : nullptr};
  std::memcpy(key, words, sizeof words);
  key[sizeof words] = call.grad_enabled;
  std::memcpy(key + sizeof words + 1, call.tracked, call.tracked_count);
  return sizeof words + 1 + call.tracked_count;
}

// False if the core reads no tensors.
bool write_current_ambient(u8* key) {
  if (!exchange) return false;
  Call call;
  call.grad_enabled = is_true(PyObject_CallNoArgs(grad_enabled));
  return write_ambient(call, key);
}

// A tuple of the call's promotion and its device.
PyObject* torch_circumstances(const Call& call) {
  return PyObject_CallFunction(circumstances, "y#i", call.tracked, (Py_ssize_t)call.tracked_count,
                               call.device);
}

PyObject* new_torch(Call& call, int dtype, int rank, const npy_intp* shape, const npy_intp* strides,
                    Argument& argument) {
  Ref sizes(PyTuple_New(rank)), steps(PyTuple_New(rank));
  if (!sizes || !steps) return nullptr;
  npy_uintp dense = 1;
  for (int d = rank - 1; d >= 0; dense *= max<npy_intp>(shape[d--], 1)) {
    PyTuple_SetItem(sizes, d, PyLong_FromSsize_t(shape[d]));
    PyTuple_SetItem(
        steps, d,
        PyLong_FromSsize_t(strides ? strides[d] / PyDataType_ELSIZE(descriptors[dtype]) : dense));
  }
  if (PyErr_Occurred()) return nullptr;
  Ref tensor(PyObject_CallFunctionObjArgs(call.device < 0 ? allocate : allocate_on_gpu,
                                          (PyObject*)sizes, (PyObject*)steps,
                                          PyTuple_GetItem(dtypes, dtype), nullptr));
  return tensor && describe(tensor, argument, call) ? tensor.release() : nullptr;
}

bool find_torch_stream(Call& call) {
  return exchange->stream(kDLCUDA, call.device, &call.stream) == 0;
}

bool note_written(PyObject* tensor) {
  return Ref(PyObject_CallFunctionObjArgs(written, tensor, nullptr));
}

bool note_written(const Call& call) {
  for (int i = 0; i < call.outputs; i++)
    if (!note_written(call.arguments[call.inputs + i].object)) return false;
  return true;
}

// OpenMP keeps a count for each thread, and a new thread gets PyTorch's only once that is asked.
int torch_threads() {
  uint32_t limit;
  return thread_limit && !thread_limit(&limit) ? min<int>(own_host.threads, limit)
                                               : own_host.threads;
}

Host Call::host() const {
  if (family != kTorch) return own_host;
  return {torch_threads(), start_team ? share_in_team : own_host.share, own_host.scratch,
          own_host.poll};
}

}  // namespace opsmith
