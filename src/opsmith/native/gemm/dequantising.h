// GEMM microkernels that widen weights of 8 or 4 bits in registers, and leave A in float32. The
// weights have zero points, as abi.h's `Quantised` describes. The driver is quantised_matmul.h.
//
//   for each NR columns of B, MR rows of A
//     for each group of K
//       partial sums = A * (B's levels - its zero points)
//       accumulators += those * B's scales
#pragma once
#include "fold.h"

namespace opsmith {

template <int Bits> struct DequantisingMicrokernels {
  using V = Vec<f32, kVectorBytes / 4>;
  static constexpr int kGroup = Quantised::kGroup, kNR = Quantised::kNR, kStep = kLanes<V>,
                       kVectors = kNR / kStep, kMR = kVectorBytes / 8;

  template <int MR>
  static __attribute__((noinline)) void microkernel(const GemmArgs& p, const char* a, const char* b,
                                                    char* c) {
    constexpr int kSteps = 32 / Bits;
    const i64 a_stride = p.a_stride, prefetch_distance = p.m > kMR ? p.b_panel_stride : 2048;
    V acc[MR][kVectors] = {};
    for (const char* end = b + p.b_panel_stride; b != end;) {
      V partial[MR][kVectors] = {}, points[kVectors];
      const char* scales = b;
      OPS_EACH (j, kVectors) points[j] = load_bits<V>(b + 4 * kNR + j * sizeof(V), Full{});
      OPS_EACH (line, 2) __builtin_prefetch(b + prefetch_distance + 64 * line);
      b += 8 * kNR;
#pragma GCC unroll 1
      for (int line = 0; line < Bits; line++, b += 64, a += 4 * kSteps) {
        __builtin_prefetch(b + prefetch_distance);
        OPS_EACH (step, kSteps)
          OPS_EACH (j, kVectors) {
            const auto words = load_bits<UInt<V>>(b + j * sizeof(V), Full{});
            const auto levels = Int<V>(words >> (step % 4 * 8 + step / 4 * 4) & ((1 << Bits) - 1));
            const V weights = lanes_as<V>(levels) - points[j];
            OPS_EACH (i, MR) {
              V& sum = partial[i][j];
              sum = fma(weights, splat<V>(((const f32*)(a + i * a_stride))[step]), sum);
            }
          }
      }
      OPS_EACH (j, kVectors)
        OPS_EACH (i, MR) {
          const V scale = load_bits<V>(scales + j * sizeof(V), Full{});
          acc[i][j] = fma(partial[i][j], scale, acc[i][j]);
        }
    }
    OPS_EACH (i, MR)
      OPS_EACH (j, kVectors) store_bits(c + i * p.c_stride + j * sizeof(V), acc[i][j], Full{});
  }

  template <int MR> OPS_INLINE void rows_from(i64 row, const GemmArgs& p, const char* b, char* c) {
    for (; row + MR <= p.m; row += MR)
      microkernel<MR>(p, p.a + row * p.a_stride, b, c + row * p.c_stride);
    if constexpr (MR > 1) rows_from<MR / 2>(row, p, b, c);
  }

  static void multiply(const GemmArgs& p) {
    for (i64 panel = 0; panel * kNR < p.n; panel++)
      rows_from<kMR>(0, p, p.b + panel * p.b_panel_stride, p.c + 4 * kNR * panel);
  }

  template <class Stored> static void widen(char* to, const char* from, i64 groups) {
    for (i64 k = 0; k < groups * kGroup; k += kStep)
      store_bits(to + 4 * k, Memory<Stored, V>::load(from + k * sizeof(Stored), Full{}), Full{});
  }
};

template <int Bits, class AType> constexpr Quantised make_dequantising() {
  using Own = DequantisingMicrokernels<Bits>;
  constexpr Quantised::Microkernels own{.a_group_bytes = 4 * Own::kGroup,
                                        .mr = Own::kMR,
                                        .quantise = Own::template widen<AType>,
                                        .multiply = Own::multiply};
  return {.group_bytes = Quantised::packed_group_bytes(Bits, true),
          .a_size = sizeof(AType),
          .needs = kNoFeature,
          .plain = own,
          .with_dot_product = own};
}

}  // namespace opsmith
