// Runs a program on a GPU, with its framework's memory and stream.
#include "program_call.h"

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

class OnCuda : public CudaSteps {
 public:
  OnCuda(PyObject* owner, Call& call)
      : CudaSteps(call.device, call.stream), owner_(owner), call_(call) {
    compiles_ = true;
  }

  int execute(const Run& run) {
    char* workspace = run.workspace_bytes ? allocate(run.workspace_bytes) : nullptr;
    if (run.workspace_bytes && !workspace) return kNoMemory;
    const int status = launch_all(run, workspace);
    if (status == kDeviceError && !PyErr_Occurred())
      Ref(PyObject_CallMethod(owner_, "fail", "N", failure(*this)));
    return status;
  }

 private:
  // Where the caller's arrays are written over, all that can refuse comes before any launch.
  int launch_all(const Run& run, char* workspace) {
    Unlocked unlocked(1e9);  // a launch waits if the device's queue is full
    int status = open() ? 0 : kDeviceError;
    if (!status && call_.outputs) status = run_pass(run, workspace, kPreparing);
    if (!status) status = run_pass(run, workspace, kLaunching);
    status = finish(status);
    return close() ? status : kDeviceError;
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
  std::vector<Ref> held_;
  char* scratch_ = nullptr;
  i64 scratch_size_ = 0;
};

}  // namespace

PyObject* run_on_cuda(const Target& target, Call& call) {
  if (call.family == kTorch && !find_torch_stream(call)) return nullptr;
  OnCuda backend(target.owner, call);
  return ProgramCall(target, call).run(backend);
}

// gpu_architecture(device): such as 90, or a string that says what is wrong.
PyObject* gpu_architecture(PyObject*, PyObject* device) {
  Session session(PyLong_AsLong(device), nullptr);
  if (PyErr_Occurred()) return nullptr;
  return session.open() && session.close() ? PyLong_FromLong(session.gpu.architecture)
                                           : failure(session);
}

}  // namespace opsmith
