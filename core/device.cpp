// The call of a program on CUDA arrays. cuda/calls.py reads them and allocates.
#include "device.h"

#include <deque>
#include <vector>

#include "core.h"

namespace opsmith {
namespace {

constexpr int kOverlaps = -6;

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

PyObject* failure(const Session& session) { return PyUnicode_FromFormat("%s: %s", session.failed_call, session.problem); }

}  // namespace

// gpu_architecture(device): such as 90, or a string that says what is wrong.
PyObject* gpu_architecture(PyObject*, PyObject* device) {
  Session session(PyLong_AsLong(device), nullptr);
  if (PyErr_Occurred()) return nullptr;
  return session.open() && session.close() ? PyLong_FromLong(session.gpu.architecture) : failure(session);
}

// run_on_device(program, inputs, outputs, allocate, compile, device, stream). An output that is
// None comes from allocate(its index, its shape), and the workspace from allocate(-1, (bytes,)).
// compile(address) fills in a DeviceCode. Returns a status, or a string for the driver's error.
PyObject* run_on_device(PyObject*, PyObject* args) {
  unsigned long long address, stream;
  PyObject *inputs, *outputs, *allocate, *compile;
  int device;
  if (!PyArg_ParseTuple(args, "KO!O!OOiK", &address, &PyList_Type, &inputs, &PyList_Type, &outputs, &allocate, &compile, &device, &stream)) return nullptr;
  const Program& program = *(const Program*)address;
  std::vector<i64> registers(Run::register_count(program));
  Run run(program, registers.data());
  Arrays arrays;
  const int input_count = PyList_Size(inputs);
  for (int k = 0; k < input_count; k++) {
    if (!arrays.add(PyList_GetItem(inputs, k))) return nullptr;
    run.push_input(arrays.all.back());
  }
  if (int status = run.infer()) return PyLong_FromLong(status);
  for (int i = 0; i < PyList_Size(outputs); i++) {
    Run::Output wanted = run.next_output();
    npy_intp shape[kMaxRank];
    for (int d = 0; d < wanted.rank; d++) shape[d] = run[wanted.sizes[d]];
    PyObject* given = PyList_GetItem(outputs, i);
    if (!arrays.add(Ref(given != Py_None ? Py_NewRef(given) : PyObject_CallFunction(allocate, "iN", i, PyArray_IntTupleFromIntp(wanted.rank, shape))))) return nullptr;
    if (!run.can_write(arrays.all.data(), input_count, input_count + i, wanted)) return PyLong_FromLong(kOverlaps);
    run.push_output(arrays.all.back());
  }

  Launcher launcher(device, (void*)stream);
  if (!launcher.open()) return failure(launcher);
  auto pass = [&](char* workspace) {
    Run again = run;
    again.push((i64)workspace);
    return again.each_step([&](i64 kind, const i64* p, Space& space) { return launcher.step(kind, p, space); });
  };
  auto compiling = [&](char* workspace) {
    int status;
    while ((status = pass(workspace)) == kNeedsCode && launcher.dry)
      if (!Ref(PyObject_CallFunction(compile, "K", (unsigned long long)launcher.wanted))) break;
    return status;
  };
  launcher.dry = launcher.compiles = true;
  int status = compiling(nullptr);
  if (!status) {
    char* workspace = nullptr;
    if (i64 bytes = run.workspace_bytes + launcher.scratch_bytes) {
      if (!arrays.add(Ref(PyObject_CallFunction(allocate, "i(L)", -1, (long long)bytes)))) return nullptr;
      launcher.scratch = (workspace = arrays.all.back().data) + run.workspace_bytes;
    }
    launcher.dry = false;
    Unlocked unlocked(1e9);
    status = pass(workspace);
  }
  if (PyErr_Occurred()) return nullptr;
  return !launcher.close() || status == kDeviceError ? failure(launcher) : PyLong_FromLong(status);
}

}  // namespace opsmith
