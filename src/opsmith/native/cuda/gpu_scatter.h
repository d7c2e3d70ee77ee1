// A scatter whose updates of one element apply in the order of the indices, as on a CPU.
//
// A row is one index, and a row's elements are its slice of the values. Each stage is a launch:
//
//   0        one key for each row: its index, and then its position
//   1...     a merge sort, in which each key finds its own rank among a few sorted runs
//   last     for each element, the first key of each index applies all of that index's updates
#pragma once
#include "gpu_threads.h"

namespace opsmith {

OPS_DEVICE i64 count_below(const u64* sorted, i64 count, u64 key) {
  i64 first = 0;
  for (i64 half; count > 1; count -= half)
    first += sorted[first + (half = count / 2) - 1] < key ? half : 0;
  return first + (count > 0 && sorted[first] < key);
}

// Its operands are the indices, the values and the result. The values from the host are the
// indexed axis's length and stride.
template <class T, class S, class Combine>
OPS_DEVICE void scatter(const Launch<3, 2>& p, Combine combine) {
  using Index = typename Indices<S::template known<kWide>()>::type;
  const LaunchGeometry& g = p.g;
  const i64 length = *(const i64*)p.values[0].bytes, stride = *(const i64*)p.values[1].bytes;
  const Index thread = blockIdx.x * Index(kBlockThreads) + threadIdx.x, rows = g.rows;
  const int bits = kMergeBits * g.rounds;  // that hold a position
  const u64* from = (const u64*)g.partials + (g.stage + 1) % 2 * g.rows;
  u64* to = (u64*)g.partials + g.stage % 2 * g.rows;
  auto offset = [&](int operand, int side, Index at) {
    const int rank = g.variant[side ? kOuterRank : kInnerRank];
    return offset_of<S>(g.dims + side, p.operands[operand].strides + side, rank, at);
  };

  if (g.stage == 0 && thread < rows) {
    const i64 given = *(const i64*)(p.operands[0].data + offset(0, kSideRank, thread));
    const i64 index = given < 0 ? given + length : given;
    const bool inside = index >= 0 && index < length;
    to[thread] = u64(inside ? index : length) << bits | thread;
    if (!inside) fail(g, 1, "an index is out of bounds");
  } else if (g.stage <= g.rounds && thread < rows) {
    const i64 run = i64(1) << kMergeBits * (g.stage - 1), group = thread & -(run << kMergeBits);
    const u64 key = from[thread];
    i64 rank = group;
    OPS_UNROLLED (way, 1 << kMergeBits) {
      const i64 first = group + way * run;
      const bool is_own = first == (thread & -run);
      rank += is_own ? thread - first : count_below(from + first, minimum(run, rows - first), key);
    }
    to[rank] = key;
  } else if (g.stage > g.rounds && thread < rows * Index(g.length)) {
    const Index first = quotient(thread, g.blocks[0]), element = thread - first * Index(g.length);
    const i64 index = from[first] >> bits;
    // An index out of range sorts last. As in NumPy, nothing is written then.
    if (from[rows - 1] >> bits == length || (first && from[first - 1] >> bits == index)) return;
    Index end = first + 1;
    if (end < rows && from[end] >> bits == index)
      end += count_below(from + end, rows - end, (index + 1) << bits);
    const char* values = p.operands[1].data + offset(1, 0, element);
    T* const result = (T*)(p.operands[2].data + offset(2, 0, element) + index * stride);
    T x = *result;
    _Pragma("unroll 8") for (Index k = first; k < end; k++) {
      const Index row = from[k] - (index << bits);
      x = combine(x, *(const T*)(values + offset(1, kSideRank, row)));
    }
    *result = x;
  }
}

}  // namespace opsmith
