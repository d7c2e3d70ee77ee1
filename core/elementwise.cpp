// The direct call of an elementwise kernel: broadcast, allocate, run.
#include <algorithm>

#include "core.h"
#include "map.h"

namespace opsmith {
namespace {

// The order of a new result's dimensions, innermost first: the inputs' where they agree, else C's.
void choose_order(const Space& space, int inputs, int* order) {
  for (int d = 0; d < space.rank; d++) {
    int place = d;
    for (int other = d - 1; other >= 0; other--) {
      bool inward = false, outward = false;
      for (int k = 0; k < inputs; k++)
        if (space.strides[d][k] && space.strides[order[other]][k])
          (space.distance(d, k) < space.distance(order[other], k) ? inward : outward) = true;
      if (outward) break;
      if (inward) place = other;
    }
    for (int e = d; e > place; e--) order[e] = order[e - 1];
    order[place] = d;
  }
}

bool set_result(Results& results, int index, const Space& space, const int* order, int dtype, Argument& output) {
  npy_intp shape[kMaxRank], strides[kMaxRank];
  npy_uintp stride = PyDataType_ELSIZE(descriptors[dtype]);
  bool c_order = true;
  for (int i = 0; i < space.rank; i++) {
    int axis = space.rank - 1 - order[i];
    shape[axis] = space.shape[order[i]];
    strides[axis] = stride;
    stride *= max<i64>(shape[axis], 1);
    c_order &= order[i] == i;
  }
  return results.set(index, dtype, space.rank, shape, c_order ? nullptr : strides, output);
}

}  // namespace

// In a large call, an operand that is constant along long rows gets a kernel that knows it.
void mark_columns(Call& call) {
  auto is_column = [](const Argument& input) { return input.rank > 1 && input.shape[input.rank - 1] == 1; };
  if (std::none_of(call.arguments, call.arguments + call.inputs, is_column)) return;
  Space space;
  if (!broadcast(call.arguments, call.inputs + call.outputs, space) || space.count(0, space.rank) < 16384 || space.shape[0] < 16) return;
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
    if (!call.arguments[k].fills(space) || !is_clear(call.arguments, call.inputs, k, ~0ull)) Py_RETURN_NOTIMPLEMENTED;
  for (int k = 0; k < given_count; k++)
    if (call.arguments[k].code != kStatic) call.arguments[k].add_to(space);

  Results results(call, target.outputs);
  int order[kMaxRank];
  choose_order(space, kernel.inputs, order);
  for (int i = 0; i < target.outputs; i++) {
    Argument output;
    if (!set_result(results, i, space, order, target.output_dtypes[i], output)) return nullptr;
    if (i >= call.outputs) output.add_to(space);
  }

  Host host = call.host();
  int status;
  {
    Unlocked unlocked(element_cost(kernel) * space.count(0, space.rank));
    status = Map::run(kernel, space, host);
  }
  return status ? target.fail(status) : results.finish();
}

}  // namespace opsmith
