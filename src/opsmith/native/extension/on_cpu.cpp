// Runs a program on the CPU, with this thread's memory, and lets Ctrl-C stop it.
#include "program_call.h"

#include <cfenv>
#include <chrono>
#include <cstdlib>

#include "cpu_steps.h"
#include "flow.h"

namespace opsmith {
namespace {

// Memory that a thread keeps from call to call, up to a limit.
class Arena {
 public:
  static constexpr i64 kKeptBytes = 64 << 20;

  ~Arena() { deallocate(data_); }

  char* reserve(i64 bytes) {
    if (bytes <= size_ && data_) return data_;
    deallocate(data_);
    data_ = allocate_block(size_ = max<i64>(bytes, 4096));
    return data_;
  }

  void swap(Arena& other) {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  void trim() {
    if (size_ <= kKeptBytes) return;
    deallocate(std::exchange(data_, nullptr));
    size_ = 0;
  }

 private:
  char* data_ = nullptr;
  i64 size_ = 0;
};

// In one variable, since a shared library finds each of a thread's by a call.
struct Kept {
  Arena workspace, scratch;
  Heap heap;
};
thread_local Kept kept;

struct PollingFlow : HeapFlow {
  Host& host;

  // A trip of small steps adds nothing to `spent` by itself. After a poll the count starts again,
  // or every later tile would poll too.
  bool is_stopped() const {
    if ((host.spent += Host::kLongCost / 1000) < Host::kLongCost) return false;
    const bool stopped = host.is_stopped();
    host.spent = 0;
    return stopped;
  }
};

int execute_with_flow(CpuSteps& steps, const Run& run, char* memory) {
  Heap heap;  // not the thread's own, since a signal's handler may call an operator too
  heap.swap(kept.heap);
  const int status = run.execute(steps, memory, PollingFlow{{{}, heap}, steps.host});
  if (heap.bytes() <= Arena::kKeptBytes) heap.swap(kept.heap);
  return status;
}

int execute_on(Host& host, const Run& run, bool has_control) {
  CpuSteps steps{host};
  Kept* volatile own = &kept;
  char* memory = own->workspace.reserve(run.workspace_bytes);
  const int status = !memory       ? kNoMemory
                     : has_control ? execute_with_flow(steps, run, memory)
                                   : run.execute(steps, memory);
  own->workspace.trim();
  own->scratch.trim();
  return host.stopped ? kStopped : status;
}

struct OnCpu {
  const ProgramCall& caller;
  Host host;

  int execute(const Run& run) {
    Unlocked unlocked(caller.cost());
    return execute_on(host, run, caller.has_control());
  }
};

// A call whose shapes were settled ahead of time, on memory that another runtime owns.
struct OnBuffers {
  int input_count, output_count;
  bool has_control;
  Array arrays[kMaxArguments];

  int inputs() const { return input_count; }
  int outputs() const { return output_count; }
  const Array& input(int k) const { return arrays[k]; }
  const Array* place(int index, const Output&) const { return arrays + input_count + index; }

  int execute(const Run& run) const {
    Host host{own_host.threads, own_host.share, own_host.scratch};
    return execute_on(host, run, has_control);
  }
};

}  // namespace

char* thread_scratch(Host&, i64 bytes) { return kept.scratch.reserve(bytes); }

void trim_scratch() { kept.scratch.trim(); }

unsigned long main_thread;

// Lets Python handle Ctrl-C, or any other signal. If a handler raises, the kernels stop.
void poll_signals(Host& host) {
  using Clock = std::chrono::steady_clock;
  static Clock::time_point last;
  if (PyThread_get_thread_ident() != main_thread || host.stopped) return;
  if (Clock::now() - last < std::chrono::milliseconds(100)) return;
  Arena held[2];  // a handler may call an operator too
  auto swap = [&] {
    held[0].swap(kept.workspace);
    held[1].swap(kept.scratch);
  };
  swap();
  PyGILState_STATE lock = PyGILState_Ensure();
  if (PyErr_CheckSignals()) __atomic_store_n(&host.stopped, true, __ATOMIC_RELAXED);
  PyGILState_Release(lock);
  swap();
  last = Clock::now();
}

// `call` has the program, the counts of its inputs and outputs, and for each of those its rank, an
// element's size, its shape and its strides. Any thread may call this, without the GIL.
int run_on_buffers(const i64* call, void* const* buffers) {
  const LoadedProgram& program = *(const LoadedProgram*)call[0];
  OnBuffers own;
  own.has_control = program.has_control;
  own.input_count = call[1];
  own.output_count = call[2];
  const i64* words = call + 3;
  for (int k = 0; k < call[1] + call[2]; k++, words += 2 + 2 * words[0])
    own.arrays[k] = {(char*)buffers[k], int(words[0]), int(words[1]), words + 2,
                     words + 2 + words[0]};
  std::unique_ptr<i64[]> registers(new i64[program.register_count()]);
  Run run(program, registers.get());
  // XLA's threads flush subnormals, and any thread of ours that they start would do so for good.
  std::fenv_t theirs;
  std::fegetenv(&theirs);
  std::fesetenv(FE_DFL_ENV);
  const int status = run_program(run, own, &own);
  std::fesetenv(&theirs);
  return status;
}

PyObject* run_on_cpu(const Target& target, Call& call) {
  // Allocating may run a finalizer, and the arguments' sizes are read again for each result.
  if (target.outputs > 1) copy_sizes(call);
  ProgramCall caller(target, call);
  OnCpu backend{caller, call.host()};
  return caller.run(backend);
}

}  // namespace opsmith
