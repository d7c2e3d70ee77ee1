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

// If the inputs that have dimensions are in C order and of one shape, one of them.
static const Argument* common_layout(const Call& call) {
  const Argument* first = nullptr;
  for (const Argument *x = call.arguments, *end = x + call.inputs; x < end; x++) {
    if (x->code == kStatic || !x->rank) continue;
    if (!first) first = x;
    if (x->rank != first->rank || !x->is_contiguous()) return nullptr;
    for (int d = 0; d < x->rank; d++)
      if (x->shape[d] != first->shape[d]) return nullptr;
  }
  return first;
}

// A call that is too short for threads is then one row, and needs no plan.
static PyObject* run_row(const Target& target, Call& call, const Argument& like, i64 count) {
  static constexpr i64 kNoStrides[kMaxOperands] = {};
  char *data[kMaxOperands], **next = data;
  for (int k = 0; k < call.inputs; k++)
    if (call.arguments[k].code != kStatic) *next++ = call.arguments[k].data;
  npy_intp shape[kMaxRank];  // allocating may run Python, which may free the input's
  for (int d = 0; d < like.rank; d++) shape[d] = like.shape[d];
  Results results(call, target.outputs);
  for (int i = 0; i < target.outputs; i++) {
    Argument output;
    if (!results.set(i, target.output_dtypes[i], like.rank, shape, nullptr, output)) return nullptr;
    *next++ = output.data;
  }
  Tile tile{1, count, data, kNoStrides, false};
  const int status = ((const Kernel*)target.entry)->loop(&tile);
  return status ? target.fail(status) : results.finish();
}

PyObject* run_elementwise(const Target& target, Call& call) {
  const Kernel& kernel = *(const Kernel*)target.entry;
  if (const Argument* like = call.outputs ? nullptr : common_layout(call)) {
    i64 count = 1;
    for (int d = 0; d < like->rank; d++) count *= like->shape[d];
    if (count && count <= 1024 && count * kernel.cost < 4000 * kernel.lanes)
      return run_row(target, call, *like, count);
  }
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
