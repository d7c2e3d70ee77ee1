// A call's arrays: how they broadcast and overlap. Each list has the inputs, then the outputs.
#pragma once
#include "space.h"

// A built library's programs have words of 16 bits, if all of them fit.
#ifndef OPSMITH_CODE_WORD
#define OPSMITH_CODE_WORD i32
#endif

namespace opsmith {

using CodeWord = OPSMITH_CODE_WORD;

// Dimensions are in the caller's order, and strides in bytes.
struct Array {
  char* data;
  int rank;
  int size;  // of an element, or 0 for an argument that is no operand
  const i64 *shape, *strides;

  f64 count() const {
    f64 product = 1;
    for (int d = 0; d < rank; d++) product *= shape[d];
    return product;
  }

  bool is_empty() const {
    for (int d = 0; d < rank; d++)
      if (shape[d] == 0) return true;
    return false;
  }

  bool repeats() const {
    for (int d = 0; d < rank; d++)
      if (shape[d] > 1 && strides[d] == 0) return !is_empty();
    return false;
  }

  // `order` has the dimensions, outermost first, if that is not C order.
  bool is_contiguous(const CodeWord* order = nullptr) const {
    i64 stride = size;
    for (int i = rank - 1; i >= 0; i--) {
      const int d = order ? order[i] : i;
      if (shape[d] > 1 && strides[d] != stride) return is_empty();
      stride *= shape[d];
    }
    return true;
  }

  // The lowest address, or the one past the highest.
  u64 end(bool high) const {
    u64 address = (u64)data + (high ? size : 0);
    for (int d = 0; d < rank; d++) {
      if (shape[d] == 0) return 0;
      if ((strides[d] > 0) == high) address += (shape[d] - 1) * strides[d];
    }
    return address;
  }

  bool may_overlap(const Array& other) const {
    return end(false) < other.end(true) && other.end(false) < end(true);
  }

  bool is_same_view(const Array& other) const {
    if (data != other.data || rank != other.rank || size != other.size) return false;
    for (int d = 0; d < rank; d++)
      if (shape[d] != other.shape[d] || (shape[d] > 1 && strides[d] != other.strides[d]))
        return false;
    return true;
  }

  bool fills(const Space& space) const {
    for (int d = 0; d < rank && rank == space.rank; d++)
      if (shape[d] != space.shape[rank - 1 - d]) return false;
    return rank == space.rank;
  }

  void add_to(Space& space) const {
    const int operand = space.operands++;
    space.data[operand] = data;
    for (int d = 0; d < space.rank; d++) {
      int axis = rank - 1 - d;
      space.strides[d][operand] = axis < 0 || shape[axis] == 1 ? 0 : strides[axis];
    }
  }
};

// Gives `space` the arrays' common shape, and no operands yet.
template <class A> bool broadcast(const A* arrays, int count, Space& space) {
  space.rank = space.operands = 0;
  for (const A* array = arrays; array < arrays + count; array++) {
    for (; space.rank < array->rank; space.rank++) space.shape[space.rank] = 1;
    for (int d = 0; d < array->rank; d++) {
      i64 size = array->shape[array->rank - 1 - d];
      if (space.shape[d] == 1) space.shape[d] = size;
      else if (size != 1 && size != space.shape[d]) return false;
    }
  }
  return true;
}

// Whether a kernel can write to `arrays[index]` as it reads the others. `may_be` has a bit for each
// input operand that it may alias exactly.
template <class A> bool is_clear(const A* arrays, int inputs, int index, u64 may_be) {
  const A& output = arrays[index];
  for (int k = 0, operand = 0; k < index; k++) {
    if (arrays[k].size == 0) continue;
    bool allowed =
        k < inputs && operand < 64 && may_be >> operand++ & 1 && output.is_same_view(arrays[k]);
    if (!allowed && output.may_overlap(arrays[k])) return false;
  }
  return !output.repeats();
}

}  // namespace opsmith
