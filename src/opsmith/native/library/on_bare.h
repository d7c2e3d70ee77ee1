// Runs one call of a microcontroller's library, in no memory but the caller's.
#pragma once
#include "bare_steps.h"
#include "flow.h"
#include "report.h"

namespace opsmith {

// on_cpu.h has the same public members.
class Backend {
 public:
  static constexpr bool kCopiesOutputs = false;

  Backend(const char*, const API(context) * context) : context_(context) {}

  const char* admit(const DLTensor& tensor, bool) {
    const size_t unit = min(tensor.dtype.bits / 8, 8), address = (size_t)tensor.data;
    return (address + tensor.byte_offset) & (unit - 1) ? "is not aligned to its dtype" : nullptr;
  }

  const void* const* table(const void* const* entries, int) { return entries; }

  int map(const void* kernel, Space& space) {
    return BareSteps::run(*(const OneLane*)kernel, space, 1);
  }

  int execute(const Run& run) {
    char* memory = context_ ? (char*)context_->workspace : nullptr;
    const size_t padding = -(size_t)memory % 64;
    if (run.workspace_bytes &&
        (!memory || run.workspace_bytes + padding > context_->workspace_bytes))
      return kNoMemory;
    BareSteps steps;
    return run.execute(steps, memory + padding, HostFlow{});
  }

  i64 measure(const Run& run) { return run.workspace_bytes; }

 private:
  const API(context) * const context_;
};

}  // namespace opsmith
