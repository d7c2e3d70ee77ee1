// The direct call of an elementwise kernel: broadcast, allocate, run.
#include <algorithm>

#include "core.h"
#include "map.h"

namespace opsmith {

// In a large call, an operand that is constant along long rows gets a kernel that knows it.
void mark_columns(Call& call) {
  auto is_column = [](const Argument& input) {
    return input.rank > 1 && input.shape[input.rank - 1] == 1;
  };
  if (std::none_of(call.arguments, call.arguments + call.inputs, is_column)) return;
  Space space;
  if (!broadcast(call.arguments, call.inputs + call.outputs, space) ||
      space.count(0, space.rank) < 16384 || space.shape[0] < 16)
    return;
  for (int k = 0; k < call.inputs + call.outputs; k++) {
    const Argument& array = call.arguments[k];  // rows are the last axis only in C order
    if (array.rank > 1 && !array.is_contiguous()) return;
  }
  for (int k = 0; k < call.inputs; k++)
    if (is_column(call.arguments[k])) call.arguments[k].code |= kColumn;
}

PyObject* run_elementwise(const Target& target, Call& call) {
  const Kernel& kernel = *(const Kernel*)target.entry;
  Space space;
  const int given_count = call.inputs + call.outputs;
  if (!broadcast(call.arguments, given_count, space)) Py_RETURN_NOTIMPLEMENTED;
  for (int k = call.inputs; k < given_count; k++)
    if (!call.arguments[k].fills(space) || !is_clear(call.arguments, call.inputs, k, ~0ull))
      Py_RETURN_NOTIMPLEMENTED;
  for (int k = 0; k < given_count; k++)
    if (call.arguments[k].code != kStatic) call.arguments[k].add_to(space);

  Results results(call, target.outputs);
  MemoryOrder order(space, target.in_c_order ? 0 : kernel.inputs);
  npy_intp shape[kMaxRank];
  std::reverse_copy(space.shape, space.shape + space.rank, shape);
  for (int i = 0; i < target.outputs; i++) {
    Argument output;
    const int dtype = target.output_dtypes[i];
    if (!results.set(i, dtype, space.rank, shape, order.strides(shape, dtype), output))
      return nullptr;
    if (i >= call.outputs) output.add_to(space);
  }

  Host host = call.host();
  int status;
  {
    Unlocked unlocked(element_cost(kernel) * space.count(0, space.rank));
    status = Map::run(kernel, space, host);
  }
  return status || host.stopped ? target.fail(status) : results.finish();
}

}  // namespace opsmith
