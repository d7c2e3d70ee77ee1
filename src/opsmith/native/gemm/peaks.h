// Loops that do nothing but multiply, for the floors of `opsmith profile`.
#pragma once
#include "lane_dots.h"

namespace opsmith {

// Runs `count` steps of a microkernel that loads nothing, and returns the multiply-adds in them.
template <class Acc, class Dot> static i64 peak_loop(i64 count) {
  constexpr int kAccumulators =
      kByteDots == kVnni512 || kByteDots == kDotProd ? 16 : 12;  // as registers allow
  using V = Vec<Acc, kVectorBytes / 4>;
  V acc[kAccumulators] = {}, factor{};
  asm volatile("" : "+m"(factor));
  for (i64 step = 0; step < count * Dot::kParts; step++)
    OPS_EACH (i, kAccumulators) Dot::add(acc[i], factor, factor);
  OPS_EACH (i, kAccumulators) {
    V result = acc[i];
    asm volatile("" : : "m"(result));
  }
  return count * kAccumulators * kLanes<V> * Dot::kGroup;
}

template <class Element> static i64 narrow_peak_loop(i64 count, int features) {
  using Dot = LaneDot<Element>;
  if constexpr (Dot::kNeeds != kNoFeature)
    if (features & Dot::kNeeds) return peak_loop<typename Dot::Acc, Dot>(count);
  return peak_loop<typename Dot::Acc, LaneDot<Element, false>>(count);
}

// `size` is a factor's bytes, and `features` is from `cpu_features`.
static i64 multiply_at_peak(int size, i64 count, int features) {
  return size == 1   ? narrow_peak_loop<DotByte>(count, features)
         : size == 2 ? narrow_peak_loop<BFloat>(count, features)
                     : peak_loop<f32, LaneDot<>>(count);
}

}  // namespace opsmith
