// The driver of a batched matmul in which an index picks each B, as in a mixture of experts.
//
// A run of equal indices is one matmul, which reads its B where it lies. passes/group.py has sorted
// them, so each B is read once.
#pragma once
#include "strips.h"

namespace opsmith {

// The Space is a matmul's with one batch dimension, and one more along which only B moves. The
// indices follow B among its operands.
class Grouped {
 public:
  explicit Grouped(const Space& space) : space_(space) {}

  // `multiply` takes a matmul's Space.
  template <class Multiply> int run(Multiply multiply) const {
    for (i64 first = 0, end; first < space_.shape[Strips::kBatch]; first = end) {
      const i64 index = index_at(first);
      for (end = first + 1; end < space_.shape[Strips::kBatch] && index_at(end) == index;) end++;
      if (u64(index) >= u64(space_.shape[kGroups])) continue;  // another step reports it
      Space part;
      if (int status = multiply(cut(part, first, end - first, index))) return status;
    }
    return 0;
  }

  // A dry run has no indices, and any length of a run may need the most scratch memory.
  template <class Multiply> int try_each_length(Multiply multiply) const {
    Space part;
    for (i64 count = 1; count <= space_.shape[Strips::kBatch]; count++)
      multiply(cut(part, 0, count, 0));
    return 0;
  }

 private:
  static constexpr int kGroups = Strips::kBatch + 1, kIndices = Strips::kB + 1;

  i64 index_at(i64 position) const {
    i64 index;
    const i64 offset = position * space_.strides[Strips::kBatch][kIndices];
    __builtin_memcpy(&index, space_.data[kIndices] + offset, sizeof index);
    return index;
  }

  Space& cut(Space& part, i64 first, i64 count, i64 index) const {
    part.rank = kGroups;
    part.operands = space_.operands - 1;
    for (int d = 0; d < kGroups; d++) part.shape[d] = space_.shape[d];
    for (int k = 0; k < part.operands; k++) {
      const int own = k + (k >= kIndices);
      part.data[k] = space_.data[own] + index * space_.strides[kGroups][own];
      for (int d = 0; d < kGroups; d++) part.strides[d][k] = space_.strides[d][own];
    }
    part.slice(Strips::kBatch, first, 1, count);
    return part;
  }

  const Space& space_;
};

}  // namespace opsmith
