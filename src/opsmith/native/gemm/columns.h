// Gathers columns of prepacked weights, so that a tied embedding table is stored only once.
#pragma once
#include "memory.h"

namespace opsmith {

// Its operands are the micro-panels, an index, and that column as a line of Out. Stored is the type
// of the weights, or of their scales if they are quantised to Bits. Group is as in abi.h's `Gemm`.
template <class Out, class Stored, int Bits, int Group> struct Columns {
  using V = Vec<f32, 4>;
  static constexpr int kNR = Quantised::kNR, kGroup = Quantised::kGroup;

  OPS_INLINE V element(const char* panel, u64 col, u64 k) {
    if constexpr (Bits == 0) {
      const u64 at = (k / Group * kNR + col) * Group + k % Group;
      return Memory<Stored, V>::load(panel + at * sizeof(Stored), One{});
    } else {
      const char* group = panel + k / kGroup * Quantised::packed_group_bytes(Bits);
      const u64 quad = k % kGroup / 4, nibbles = 8 / Bits;
      const int byte = (u8)group[2 * kNR + 64 * (quad / nibbles) + 4 * col + k % 4];
      const int weight = (byte >> quad % nibbles * Bits & ((1 << Bits) - 1)) - (1 << (Bits - 1));
      return Memory<Stored, V>::load(group + 2 * col, One{}) * f32(weight);
    }
  }

  static int run(const Line& line) {
    u64 index;
    __builtin_memcpy(&index, line.data[1], 8);
    if (index >= u64(line.length) && (index += line.length) >= u64(line.length)) return 1;
    const char* panel = line.data[0] + index / kNR * line.stride;
    char* to = line.data[2];
    for (i64 k = 0, count = line.count, step = line.strides[2]; k < count; k++, to += step) {
      char first[4 * sizeof(Out)];
      Memory<Out, V>::store(first, element(panel, index % kNR, k), Full{});
      __builtin_memcpy(to, first, sizeof(Out));
    }
    return 0;
  }

  static constexpr Routine kRoutine{.run = run, .order = Routine::kWholeLines, .cost = 6};
};

}  // namespace opsmith
