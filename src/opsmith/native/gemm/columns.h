// Gathers columns of prepacked weights, so that a tied embedding table is stored only once.
#pragma once
#include "memory.h"

namespace opsmith {

// Its operands are the micro-panels, an index, and that column as a line of Out. Stored is the type
// of the weights, or of their scales if they are quantised to Bits. Group is as in abi.h's `Gemm`.
template <class Out, class Stored, int Bits, int Group> struct Columns {
  using V = Vec<f32, 4>;
  static constexpr int kNR = Quantised::kNR, kGroup = Quantised::kGroup;

  // Elements `k` to `k + 3` of a column, of which `count` exist. `k` is a multiple of 4.
  OPS_INLINE V quad(const char* panel, u64 col, u64 k, int count) {
    if constexpr (Bits == 0) {
      Stored stored[4] = {};
      OPS_EACH (i, 4)
        if (i < count)
          stored[i] = ((const Stored*)panel)[((k + i) / Group * kNR + col) * Group + i % Group];
      return Memory<Stored, V>::load((const char*)stored, Full{});
    } else {
      const char* group = panel + k / kGroup * Quantised::packed_group_bytes(Bits);
      const u64 index = k % kGroup / 4, nibbles = 8 / Bits;
      const auto bytes =
          load_bits<Vec<u8, 4>>(group + 2 * kNR + 64 * (index / nibbles) + 4 * col, Full{});
      const Int<V> levels =
          lanes_as<Int<V>>(bytes) >> int(index % nibbles * Bits) & ((1 << Bits) - 1);
      return Memory<Stored, V>::load(group + 2 * col, One{}) *
             lanes_as<V>(levels - (1 << (Bits - 1)));
    }
  }

  static int run(const Line& line) {
    u64 index;
    __builtin_memcpy(&index, line.data[1], 8);
    if (index >= u64(line.length) && (index += line.length) >= u64(line.length)) return 1;
    const char* panel = line.data[0] + index / kNR * line.stride;
    char* to = line.data[2];
    for (i64 k = 0, end = line.count, step = line.strides[2]; k < end; k += 4, to += 4 * step) {
      const int count = end - k < 4 ? end - k : 4;
      char four[4 * sizeof(Out)];
      Memory<Out, V>::store(four, quad(panel, index % kNR, k, count), Full{});
      if (count == 4 && step == sizeof(Out)) __builtin_memcpy(to, four, sizeof four);
      else
        for (int i = 0; i < count; i++)
          __builtin_memcpy(to + i * step, four + i * sizeof(Out), sizeof(Out));
    }
    return 0;
  }

  static constexpr Routine kRoutine{.run = run, .order = Routine::kWholeLines, .cost = 2};
};

}  // namespace opsmith
