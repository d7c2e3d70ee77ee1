// The call of a compiled function: check its sizes, allocate, and run all of its kernels.
#include "program.h"

#include <chrono>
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

  void swap(Arena& other) { std::swap(data_, other.data_), std::swap(size_, other.size_); }

  void trim() {
    if (size_ > kKeptBytes) std::free(std::exchange(data_, nullptr)), size_ = 0;
  }

 private:
  static constexpr i64 kKeptBytes = 64 << 20;
  char* data_ = nullptr;
  i64 size_ = 0;
};

thread_local Arena workspace, scratch;

}  // namespace

char* thread_scratch(Host&, i64 bytes) { return scratch.reserve(bytes); }

unsigned long main_thread;

// Lets Python handle Ctrl-C, or any other signal. If a handler raises, the kernels stop.
void poll_signals(Host& host) {
  using Clock = std::chrono::steady_clock;
  static Clock::time_point last;
  if (PyThread_get_thread_ident() != main_thread || host.stopped) return;
  if (Clock::now() - last < std::chrono::milliseconds(100)) return;
  Arena held[2];  // a handler may call an operator too
  held[0].swap(workspace), held[1].swap(scratch);
  PyGILState_STATE lock = PyGILState_Ensure();
  if (PyErr_CheckSignals()) __atomic_store_n(&host.stopped, true, __ATOMIC_RELAXED);
  PyGILState_Release(lock);
  held[0].swap(workspace), held[1].swap(scratch);
  last = Clock::now();
}

PyObject* run_program(const Target& target, Call& call) {
  const Program& program = *(const Program*)target.entry;
  i64 few[512];
  std::unique_ptr<i64[]> many(Run::register_count(program) > 512 ? new i64[Run::register_count(program)] : nullptr);
  Run run(program, many ? many.get() : few);
  f64 elements = 0;
  for (int k = 0; k < call.inputs; k++) {
    const Argument& input = call.arguments[k];
    if (input.code == kStatic) continue;
    run.push_input(input);
    elements += input.count();
  }
  int status = run.infer();
  if (status == kOtherShapes) return Py_NewRef(Py_Ellipsis);
  if (status) return target.fail(status);

  Results results(call, target.outputs);
  for (int i = 0; i < target.outputs; i++) {
    Run::Output wanted = run.next_output();
    bool given = i < call.outputs;
    if (given && !run.can_write(call.arguments, call.inputs, call.inputs + i, wanted)) Py_RETURN_NOTIMPLEMENTED;
    npy_intp shape[kMaxRank];
    for (int d = 0; d < wanted.rank; d++) shape[d] = run[wanted.sizes[d]];
    Argument output;
    MemoryOrder order(call.arguments, given ? 0 : wanted.follows, wanted.rank, shape);
    const int dtype = target.output_dtypes[i];
    if (!results.set(i, dtype, wanted.rank, shape, order.strides(shape, dtype), output)) return nullptr;
    run.push_output(output);
    elements += output.count();
  }
  if (call.device >= 0) return run_on_gpu(target, run, call) ? results.finish() : nullptr;

  Host host = call.host();
  {
    Unlocked unlocked(Run::register_count(program) > 512 ? 1e9 : 4 * elements);
    char* memory = workspace.reserve(run.workspace_bytes);
    run.push((i64)memory);
    status = memory ? run.execute(host) : kNoMemory;
    workspace.trim();
    scratch.trim();
  }
  return status || host.stopped ? target.fail(status) : results.finish();
}

}  // namespace opsmith
