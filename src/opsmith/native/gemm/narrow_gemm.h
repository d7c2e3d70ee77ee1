// The GEMM microkernels whose factors are bfloat16 or bytes: gemm.h's, with another lane_dots.h.
#pragma once
#include "gemm.h"

namespace opsmith {

struct BFloatPacking {
  using Plain = GemmMicrokernels<f32, f32>;
  using V = Plain::V;
  static constexpr int kLanes = Plain::kLanes, kNR = Plain::kNR;

  // Interleaves each two rows of `p.k`. Lanes past N, and a row past K, are zero.
  static void pack_b(const GemmArgs& p) {
    constexpr i64 kRowsAtOnce = 8;
    const i64 steps = (p.k + 1) / 2, stride = p.b_stride;
    auto row = [](const char* from, auto count) __attribute__((always_inline)) {
      return lanes_as<UInt<V>>(load_bits<Vec<u16, kLanes>>(from, count));
    };
    for (i64 top = 0; top < p.k; top += kRowsAtOnce)
      for (i64 col = 0; col < p.n; col += kNR) {
        const char* from = p.b + top * stride + 2 * col;
        auto* to = (UInt<V>*)p.c + (col * steps + top / 2 * kNR) / kLanes;
        for (i64 rest = live_count(p.k - top, kRowsAtOnce); rest > 0;
             rest -= 2, from += 2 * stride, to += Plain::kPanelVectors) {
          OPS_EACH (line, 2 * ((2 * kNR + 63) / 64))
            __builtin_prefetch(from + (kRowsAtOnce + line % 2) * stride + line / 2 * 64);
          OPS_EACH (j, Plain::kPanelVectors) {
            const char* at = from + 2 * j * kLanes;
            const int count = live_count(p.n - col - j * kLanes, kLanes);
            to[j] = count == kLanes && rest > 1
                        ? row(at, Full{}) | row(at + stride, Full{}) << 16
                        : row(at, count) | row(at + stride, rest > 1 ? count : 0) << 16;
          }
        }
      }
  }

  // `to` may be `from`. It fills the last lane with zeros, and may write a whole vector there.
  static void narrow_row(char* to, const char* from, i64 count) {
    auto step = [&](i64 at, auto live) __attribute__((always_inline)) {
      store_bits(to + 2 * at, dot_factors(load_bits<V>(from + 4 * at, live)), Full{});
    };
    i64 at = 0;
    for (; at + kLanes <= count; at += kLanes) step(at, Full{});
    if (at < count) step(at, int(count - at));
  }
};

// For a B that is in micro-panels of kPackedBytes.
template <class Element, bool Native> constexpr Gemm make_panel_gemm() {
  using Dot = LaneDot<Element, Native>;
  using Kernels = GemmMicrokernels<typename Dot::Acc, typename Dot::Acc, Dot>;
  return {.acc_size = 4,
          .b_size = 4,
          .lanes = Kernels::kLanes,
          .nr = Kernels::kNR,
          .multiply = Kernels::multiply,
          .multiply_prepacked = Kernels::multiply,
          .group = Dot::kGroup};
}

template <class Element> static constexpr Gemm kEmulatedGemm = make_panel_gemm<Element, false>();
template <class Stored> static constexpr Gemm kWideningGemm = make_gemm<f32, Stored>();

template <class Element> constexpr Gemm make_prepacked_gemm() {
  constexpr Feature needs = LaneDot<Element>::kNeeds;
  Gemm gemm = make_panel_gemm<Element, needs != kNoFeature>();
  if constexpr (needs != kNoFeature) gemm.needs = needs, gemm.fallback = &kEmulatedGemm<Element>;
  return gemm;
}

// For a B that the driver packs. Without the instruction, it is best widened then.
template <class Element> constexpr Gemm make_packing_gemm() {
  using Dot = LaneDot<Element>;
  if constexpr (Dot::kNeeds == kNoFeature) {
    return make_gemm<f32, Element>();
  } else {
    using Kernels = GemmMicrokernels<f32, f32, Dot>;
    Gemm gemm = make_panel_gemm<Element, true>();
    gemm.dots = gemm.dots_in_place = Kernels::dots;
    gemm.pack_b = BFloatPacking::pack_b;
    gemm.add = Kernels::add_row;
    gemm.narrow = BFloatPacking::narrow_row;
    gemm.needs = Dot::kNeeds;
    gemm.fallback = &kWideningGemm<Element>;
    return gemm;
  }
}

}  // namespace opsmith
