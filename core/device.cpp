// Runs a program on a GPU: for the dispatcher, and for arrays that cuda/calls.py describes.
#include "device.h"

#include <deque>
#include <vector>

#include "core.h"

namespace opsmith {
namespace {

PyObject* failure(const Session& session) {
  return PyUnicode_FromFormat("%s: %s", session.failed_call, session.problem);
}

// Takes the GIL back for a moment.
struct Locked {
  PyGILState_STATE state = PyGILState_Ensure();
  ~Locked() { PyGILState_Release(state); }
};

// `allocate(bytes)` gives memory that outlives this, or null if it raised.
template <class Allocate> class PythonLauncher : public Launcher {
 public:
  PythonLauncher(PyObject* owner, int device, void* stream, Allocate allocate)
      : Launcher(device, stream), owner_(owner), allocate_(allocate) {
    compiles_ = true;
  }

  // Returns false if it raised. If it `overwrites`, all that can refuse comes before any launch.
  bool run(Run& run, bool overwrites) {
    char* workspace = run.workspace_bytes ? allocate_(run.workspace_bytes) : nullptr;
    if (run.workspace_bytes && !workspace) return false;
    run.push((i64)workspace);
    int status;
    {
      Unlocked unlocked(1e9);  // a launch waits if the device's queue is full
      status = open() ? 0 : kDeviceError;
      if (!status && overwrites) status = execute(run, kPreparing);
      if (!status) status = execute(run, kLaunching);
      status = finish(status);
      if (!close()) status = kDeviceError;
    }
    if (status == 0 || PyErr_Occurred()) return status == 0;
    PyObject* reason = status == kDeviceError ? failure(*this) : PyLong_FromLong(status);
    Ref(PyObject_CallMethod(owner_, "fail", "N", reason));
    return false;
  }

 private:
  char* scratch(i64 bytes) override {
    if (bytes <= held_bytes_) return held_;
    Locked locked;
    return held_ = allocate_(held_bytes_ = bytes);
  }

  bool compile(const DeviceKernel& kernel, const u8* variant, int bytes) override {
    Locked locked;
    return Ref(PyObject_CallMethod(owner_, "add_code", "Ky#i", (unsigned long long)&kernel, variant,
                                   (Py_ssize_t)bytes, gpu.architecture));
  }

  PyObject* owner_;
  Allocate allocate_;
  char* held_ = nullptr;
  i64 held_bytes_ = 0;
};

// Arrays that Python describes as (address, element size, shape, strides in bytes).
class Arrays {
 public:
  std::vector<Array> all;

  bool add(PyObject* described) {
    unsigned long long address;
    int size;
    PyObject *shape, *strides;
    if (!described || !PyArg_ParseTuple(described, "KiOO", &address, &size, &shape, &strides)) return false;
    auto& held = sizes_.emplace_back(2 * kMaxRank);
    int rank = PyArray_IntpFromSequence(shape, held.data(), kMaxRank);
    if (rank < 0 || PyArray_IntpFromSequence(strides, held.data() + kMaxRank, kMaxRank) < 0) return false;
    all.push_back({(char*)address, rank, size, (const i64*)held.data(), (const i64*)held.data() + kMaxRank});
    return true;
  }

 private:
  std::deque<std::vector<npy_intp>> sizes_;
};

}  // namespace

bool run_on_gpu(const Target& target, Run& run, Call& call) {
  void* stream;
  if (!current_stream(call.device, stream)) return false;
  std::vector<Ref> held;
  auto allocate = [&](i64 bytes) -> char* {
    const npy_intp length = bytes;
    PyObject* tensor = held.emplace_back(new_foreign(call, kUInt8, 1, &length, nullptr));
    Argument memory;
    if (!tensor || !describe_foreign(tensor, memory, call)) return nullptr;
    call.give_back(2);
    return memory.data;
  };
  return PythonLauncher(target.owner, call.device, stream, allocate).run(run, call.outputs > 0);
}

// gpu_architecture(device): such as 90, or a string that says what is wrong.
PyObject* gpu_architecture(PyObject*, PyObject* device) {
  Session session(PyLong_AsLong(device), nullptr);
  if (PyErr_Occurred()) return nullptr;
  return session.open() && session.close() ? PyLong_FromLong(session.gpu.architecture) : failure(session);
}

// run_on_device(compiled, inputs, outputs, allocate, device, stream). An output that is None comes
// from allocate(its index, its shape, its strides or None), and other memory from index -1.
// Returns False, having launched nothing, if the kernels cannot write to an output as it is.
PyObject* run_on_device(PyObject*, PyObject* args) {
  unsigned long long stream;
  PyObject *compiled, *inputs, *outputs, *allocate;
  int device;
  Target target;
  if (!PyArg_ParseTuple(args, "OO!O!OiK", &compiled, &PyList_Type, &inputs, &PyList_Type, &outputs,
                        &allocate, &device, &stream) || !target.read(compiled))
    return nullptr;
  const Program& program = *(const Program*)target.entry;
  std::vector<i64> registers(Run::register_count(program));
  Run run(program, registers.data());
  Arrays arrays;
  const int input_count = PyList_Size(inputs);
  for (int k = 0; k < input_count; k++) {
    if (!arrays.add(PyList_GetItem(inputs, k))) return nullptr;
    run.push_input(arrays.all.back());
  }
  if (int status = run.infer()) return target.fail(status);

  auto add_new = [&](int index, int rank, const npy_intp* shape, const npy_intp* strides) {
    PyObject* steps = strides ? PyArray_IntTupleFromIntp(rank, strides) : Py_NewRef(Py_None);
    PyObject* sizes = PyArray_IntTupleFromIntp(rank, shape);
    return arrays.add(Ref(PyObject_CallFunction(allocate, "iNN", index, sizes, steps)));
  };
  bool overwrites = false;
  for (int i = 0; i < target.outputs; i++) {
    Run::Output wanted = run.next_output();
    npy_intp shape[kMaxRank];
    for (int d = 0; d < wanted.rank; d++) shape[d] = run[wanted.sizes[d]];
    MemoryOrder order(arrays.all.data(), wanted.follows, wanted.rank, shape);
    PyObject* given = PyList_GetItem(outputs, i);
    overwrites |= given != Py_None;
    if (!(given != Py_None ? arrays.add(given)
                           : add_new(i, wanted.rank, shape, order.strides(shape, target.output_dtypes[i]))))
      return nullptr;
    if (!run.can_write(arrays.all.data(), input_count, input_count + i, wanted)) Py_RETURN_FALSE;
    run.push_output(arrays.all.back());
  }
  auto memory = [&](npy_intp bytes) {
    return add_new(-1, 1, &bytes, nullptr) ? arrays.all.back().data : nullptr;
  };
  if (!PythonLauncher(compiled, device, (void*)stream, memory).run(run, overwrites)) return nullptr;
  Py_RETURN_TRUE;
}

}  // namespace opsmith
