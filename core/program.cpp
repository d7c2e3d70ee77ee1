// The call of a compiled function: check its sizes, allocate, and run all of its kernels.
#include "program.h"

#include <cstdlib>
#include <memory>

#include "core.h"

namespace opsmith {
namespace {

// Memory that a thread keeps from call to call, up to a limit.
class Arena {
 public:
  ~Arena() { std::free(data_); }

  char* reserve(i64 bytes) {
    if (bytes <= size_ && data_) return data_;
    std::free(data_);
    data_ = allocate_block(size_ = max<i64>(bytes, 4096));
    return data_;
  }

  void trim() {
    if (size_ > kKeptBytes) std::free(std::exchange(data_, nullptr)), size_ = 0;
  }

 private:
  static constexpr i64 kKeptBytes = 64 << 20;
  char* data_ = nullptr;
  i64 size_ = 0;
};

thread_local Arena workspace, scratch;

// Whether the kernels can write to a given output as it is.
bool is_direct(const Call& call, int index, const Run& run, const Run::Output& wanted) {
  const Argument& output = call.arguments[index];
  if (output.rank != wanted.rank) return false;
  if (wanted.contiguous && !PyArray_IS_C_CONTIGUOUS((PyArrayObject*)output.object)) return false;
  for (int d = 0; d < output.rank; d++)
    if (output.shape[d] != run[wanted.sizes[d]] || (output.shape[d] > 1 && output.strides[d] == 0)) return false;
  for (int k = 0, input = -1; k < index; k++) {
    const Argument& other = call.arguments[k];
    if (other.code == kStatic) continue;
    bool allowed = k < call.inputs && wanted.may_be >> ++input & 1 && is_same_view(other, output);
    if (!allowed && may_overlap(other, output)) return false;
  }
  return true;
}

f64 element_count(const Argument& argument) {
  f64 count = 1;
  for (int d = 0; d < argument.rank; d++) count *= argument.shape[d];
  return count;
}

}  // namespace

PyObject* run_program(const Target& target, Call& call) {
  const Program& program = *(const Program*)target.entry;
  i64 few[512];
  std::unique_ptr<i64[]> many(Run::register_count(program) > 512 ? new i64[Run::register_count(program)] : nullptr);
  Run run(program, many ? many.get() : few);
  f64 elements = 0;
  for (int k = 0; k < call.inputs; k++) {
    const Argument& input = call.arguments[k];
    if (input.code == kStatic) continue;
    run.push((i64)input.data);
    for (int d = 0; d < input.rank; d++) run.push(input.shape[d]);
    for (int d = 0; d < input.rank; d++) run.push(input.strides[d]);
    elements += element_count(input);
  }
  int status = run.infer();
  if (status == kOtherShapes) return Py_NewRef(Py_Ellipsis);
  if (status) return target.fail(status);

  Results results(target.outputs);
  for (int i = 0; i < target.outputs; i++) {
    Run::Output wanted = run.next_output();
    bool given = i < call.outputs;
    if (given && !is_direct(call, call.inputs + i, run, wanted)) Py_RETURN_NOTIMPLEMENTED;
    npy_intp shape[kMaxRank];
    for (int d = 0; d < wanted.rank; d++) shape[d] = run[wanted.sizes[d]];
    Argument output;
    PyObject* array = given ? Py_NewRef(call.arguments[call.inputs + i].object) : new_array(target.output_dtypes[i], wanted.rank, shape, nullptr);
    if (!results.set(i, array, output)) return nullptr;
    run.push((i64)output.data);
    for (int d = 0; d < output.rank; d++) run.push(output.strides[d]);
    elements += element_count(output);
  }

  {
    Unlocked unlocked(Run::register_count(program) > 512 ? 1e9 : 4 * elements);
    char* memory = workspace.reserve(run.workspace_bytes);
    run.push((i64)memory);
    status = memory ? run.execute([](i64 bytes) { return scratch.reserve(bytes); }) : kNoMemory;
    workspace.trim();
    scratch.trim();
  }
  return status ? target.fail(status) : results.finish(call.outputs);
}

}  // namespace opsmith
