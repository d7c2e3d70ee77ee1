// Runs a program on a GPU, with its framework's memory and stream.
#include "program_call.h"

#include <cstring>

#include "cuda_steps.h"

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

// The framework's allocator follows the stream, so memory may go back to it while kernels are still
// queued.
class OnCuda : public CudaSteps {
 public:
  OnCuda(PyObject* owner, Call& call, bool has_control)
      : CudaSteps(call.device, call.stream), owner_(owner), call_(call), has_control_(has_control) {
    compiles_ = true;
  }

  int execute(const Run& run) {
    char* workspace = run.workspace_bytes ? allocate(run.workspace_bytes) : nullptr;
    if (run.workspace_bytes && !workspace) return kNoMemory;
    return launch_all(run, workspace, Flow{*this});
  }

  struct Memory {
    PyObject* object;  // a `Memory` of backends/cuda/devices.py
    char* data = nullptr;
    i64 bytes = -1;

    ~Memory() {
      Locked locked;
      Py_DECREF(object);
    }
  };

  std::shared_ptr<Memory>& slot(size_t index) {
    if (index >= slots_.size()) slots_.resize(index + 1);
    return slots_[index];
  }

 protected:
  // The host runs the branches and loops.
  struct Flow {
    static constexpr bool kRunsControl = true, kRunsProcedures = false, dry = false;
    OnCuda& own;

    int read(const char* address, int bytes, i64& value) const {
      return own.read(address, bytes, value);
    }
    char* allocate(i64 slot, i64 bytes) const { return own.reserve(slot, bytes); }
    bool is_stopped() const { return own.is_stopped(); }
  };

  // Where the caller's arrays are written over, all that can refuse comes before any launch, unless
  // the data decide what runs.
  template <class F> int launch_all(const Run& run, char* workspace, F flow) {
    int status;
    {
      Unlocked unlocked(1e9);  // a launch waits if the device's queue is full
      status = open() ? 0 : kDeviceError;
      if (!status && call_.outputs && !has_control_) status = run_pass(run, workspace, kPreparing);
      if (!status) status = run_pass(run, workspace, kLaunching, flow);
      status = finish(status);
      if (!close()) status = kDeviceError;
    }
    if (status == kDeviceError && !PyErr_Occurred())
      Ref(PyObject_CallMethod(owner_, "fail", "N", failure(*this)));
    return status;
  }

 private:
  // A number of the caller's is on the host. Waiting for any other also hears of the checks so far,
  // since a value that follows a failed one might keep a loop from ending.
  int read(const char* address, int bytes, i64& value) {
    value = 0;
    for (const Argument* x = call_.arguments; x < call_.arguments + call_.inputs; x++)
      if (x->data == address && !(x->code & kOnGpu)) return std::memcpy(&value, address, bytes), 0;
    const bool fine = OPS_CUDA(cuStreamSynchronize, stream) &&
                      OPS_CUDA(cuMemcpyDtoH_v2, &value, (u64)address, bytes);
    return fine ? failed_check() : kDeviceError;
  }

  char* reserve(i64 index, npy_intp bytes) {
    auto& own = slot(index);
    if (own.use_count() == 1 && bytes <= own->bytes) return own->data;
    own.reset();
    Locked locked;
    Argument made;
    const npy_intp size = max<i64>(bytes, 1);
    PyObject* object = new_array(call_, kUInt8, 1, &size, nullptr, made);
    if (object) own.reset(new Memory{object, made.data, size});
    return object ? made.data : nullptr;
  }

  bool is_stopped() {
    if (++trips_ % 256) return false;
    Locked locked;
    return PyErr_CheckSignals();
  }

  // Null if it raised.
  char* allocate(npy_intp bytes) {
    Argument memory;
    return held_.emplace_back(new_array(call_, kUInt8, 1, &bytes, nullptr, memory)) ? memory.data
                                                                                    : nullptr;
  }

  char* scratch(i64 bytes) override {
    if (bytes <= scratch_size_) return scratch_;
    Locked locked;
    scratch_size_ = bytes;
    return scratch_ = allocate(bytes);
  }

  bool compile(const DeviceKernel& kernel, const u8* variant, int bytes) override {
    Locked locked;
    return Ref(PyObject_CallMethod(owner_, "add_code", "Ky#i", (unsigned long long)&kernel, variant,
                                   (Py_ssize_t)bytes, gpu.architecture));
  }

  PyObject* owner_;
  Call& call_;
  const bool has_control_;
  std::vector<Ref> held_;
  std::vector<std::shared_ptr<Memory>> slots_;
  u64 trips_ = 0;
  char* scratch_ = nullptr;
  i64 scratch_size_ = 0;
};

// Runs a procedure's program, as backends/procedure_program.py encodes it.
class HostProgram : public OnCuda {
 public:
  HostProgram(PyObject* owner, Call& call, PyObject* operands, PyObject* python)
      : OnCuda(owner, call, true), python_(python) {
    for (Py_ssize_t k = 0; k < PyList_Size(operands); k++)
      slot(k).reset(new Memory{Py_NewRef(PyList_GetItem(operands, k))});
  }

  int execute(const Run& run) { return launch_all(run, nullptr, Flow{{*this}}); }

 private:
  struct Flow : OnCuda::Flow {
    static constexpr bool kRunsProcedures = true;

    void share(i64 slot, i64 source) const { own.slot(slot) = std::shared_ptr(own.slot(source)); }
    int call(const i32* words, const i64* registers) const {
      return ((HostProgram&)own).call(words, registers);
    }
    int wait() const { return own.wait(); }
  };

  int call(const i32* words, const i64* registers) {
    Locked locked;
    const i32 *numbers = words + 3, *held = numbers + words[1];
    const Ref values(PyList_New(words[1])), owners(PyList_New(words[2]));
    if (!values || !owners) return kStopped;
    for (int k = 0; k < words[1]; k++)
      PyList_SetItem(values, k, PyLong_FromLongLong(registers[numbers[k]]));
    for (int k = 0; k < words[2]; k++)
      PyList_SetItem(owners, k, Py_NewRef(slot(held[k]) ? slot(held[k])->object : Py_None));
    const Ref done(PyObject_CallFunction(python_, "iOO", words[0], +values, +owners));
    return done ? 0 : kStopped;
  }

  PyObject* python_;
};

}  // namespace

// run_host_program(compiled, its address, first registers, operands, call, (device, index, stream))
// gives a status. `call` gets a call's number, and its registers' values and slots' memories.
PyObject* run_host_program(PyObject*, PyObject* args) {
  PyObject *owner, *words, *operands, *python;
  unsigned long long address, stream;
  Call call;
  if (!PyArg_ParseTuple(args, "OKO!O!O(OiK)", &owner, &address, &PyList_Type, &words, &PyList_Type,
                        &operands, &python, &call.describer, &call.device, &stream))
    return nullptr;
  call.inputs = call.outputs = 0;
  call.family = kDescribed, call.stream = (void*)stream;
  const Program& program = *(const Program*)address;
  std::vector<i64> registers(program.register_count());
  Run run(program, registers.data());
  for (Py_ssize_t k = 0; k < PyList_Size(words); k++)
    run.push(PyLong_AsLongLong(PyList_GetItem(words, k)));
  if (PyErr_Occurred()) return nullptr;
  int status = run.infer();
  if (!status) status = HostProgram(owner, call, operands, python).execute(run);
  return PyErr_Occurred() ? nullptr : PyLong_FromLong(status);
}

PyObject* run_on_cuda(const Target& target, Call& call) {
  if (call.family == kTorch && !find_torch_stream(call)) return nullptr;
  ProgramCall program(target, call);
  OnCuda backend(target.owner, call, program.has_control());
  return program.run(backend);
}

// gpu_architecture(device): such as 90, or a string that says what is wrong.
PyObject* gpu_architecture(PyObject*, PyObject* device) {
  Session session(PyLong_AsLong(device), nullptr);
  if (PyErr_Occurred()) return nullptr;
  return session.open() && session.close() ? PyLong_FromLong(session.gpu.architecture)
                                           : failure(session);
}

}  // namespace opsmith
