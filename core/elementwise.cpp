// The direct call of an elementwise kernel: broadcast, allocate, run.
#include <algorithm>

#include "core.h"
#include "map.h"

namespace opsmith {
namespace {

void lay_out(Space& space, int operand, const Argument& argument) {
  space.data[operand] = argument.data;
  for (int d = 0; d < space.rank; d++) {
    int axis = argument.rank - 1 - d;
    space.strides[d][operand] = axis < 0 || argument.shape[axis] == 1 ? 0 : argument.strides[axis];
  }
}

bool broadcast(const Call& call, Space& space) {
  space.rank = 0;
  for (int k = 0; k < call.inputs + call.outputs; k++) {
    const Argument& argument = call.arguments[k];
    for (; space.rank < argument.rank; space.rank++) space.shape[space.rank] = 1;
    for (int d = 0; d < argument.rank; d++) {
      i64 size = argument.shape[argument.rank - 1 - d];
      if (space.shape[d] == 1) space.shape[d] = size;
      else if (size != 1 && size != space.shape[d]) return false;
    }
  }
  return true;
}

// Whether the kernel can write to a given output as it is.
bool is_direct(const Call& call, const Space& space, int index) {
  const Argument& output = call.arguments[index];
  if (output.rank != space.rank) return false;
  for (int d = 0; d < output.rank; d++)
    if (output.shape[d] != space.shape[space.rank - 1 - d] || (output.shape[d] > 1 && output.strides[d] == 0)) return false;
  for (int k = 0; k < index; k++)
    if (may_overlap(call.arguments[k], output) && (k >= call.inputs || !is_same_view(call.arguments[k], output))) return false;
  return true;
}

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

PyObject* allocate(const Space& space, const int* order, int dtype) {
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
  return new_array(dtype, space.rank, shape, c_order ? nullptr : strides);
}

}  // namespace

// In a large call, an operand that is constant along long rows gets a kernel that knows it.
void mark_columns(Call& call) {
  auto is_column = [](const Argument& input) { return input.rank > 1 && input.shape[input.rank - 1] == 1; };
  if (std::none_of(call.arguments, call.arguments + call.inputs, is_column)) return;
  Space space;
  if (!broadcast(call, space) || space.count(0, space.rank) < 16384 || space.shape[0] < 16) return;
  for (int k = 0; k < call.inputs + call.outputs; k++) {
    const Argument& array = call.arguments[k];  // rows are the last axis only in C order
    if (array.rank > 1 && !PyArray_IS_C_CONTIGUOUS((PyArrayObject*)array.object)) return;
  }
  for (int k = 0; k < call.inputs; k++)
    if (is_column(call.arguments[k])) call.arguments[k].code |= kColumn;
}

PyObject* run_elementwise(const Target& target, Call& call) {
  const Kernel& kernel = *(const Kernel*)target.entry;
  Space space;
  if (!broadcast(call, space)) Py_RETURN_NOTIMPLEMENTED;
  for (int i = 0; i < call.outputs; i++)
    if (!is_direct(call, space, call.inputs + i)) Py_RETURN_NOTIMPLEMENTED;
  space.operands = 0;
  for (int k = 0; k < call.inputs + call.outputs; k++)
    if (call.arguments[k].code != kStatic) lay_out(space, space.operands++, call.arguments[k]);

  Results results(target.outputs);
  int order[kMaxRank];
  if (call.outputs < target.outputs) choose_order(space, kernel.inputs, order);
  for (int i = 0; i < target.outputs; i++) {
    bool given = i < call.outputs;
    Argument output;
    PyObject* array = given ? Py_NewRef(call.arguments[call.inputs + i].object) : allocate(space, order, target.output_dtypes[i]);
    if (!results.set(i, array, output)) return nullptr;
    if (!given) lay_out(space, space.operands++, output);
  }

  int status;
  {
    Unlocked unlocked(element_cost(kernel) * space.count(0, space.rank));
    status = Map::run(kernel, space);
  }
  return status ? target.fail(status) : results.finish(call.outputs);
}

}  // namespace opsmith
