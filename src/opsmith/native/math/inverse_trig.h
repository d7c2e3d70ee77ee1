// asin, acos, atan and atan2.
#pragma once
#include "series.h"

namespace opsmith {

// count * pi / 2 + x
template <class V> OPS_INLINE V plus_quadrants(V count, V x) {
  return fma(count, part<HalfPi, 0, V>(), fma(count, part<HalfPi, 1, V>(), x));
}

// asin(size) up to 1/2. Over it, acos(size) / 2, which is asin(sqrt((1 - size) / 2)).
template <class V> OPS_INLINE V reduced_asin(V size, Int<V> over_half) {
  V square = over_half ? fma(size, splat<V>(-0.5), splat<V>(0.5)) : size * size;
  V s = over_half ? sqrt(square) : size;
  return fma(polynomial<AsinFit>(square), square * s, s);
}

template <class V> OPS_INLINE V asin(V x) {
  Int<V> over_half = magnitude(x) > splat<V>(0.5);
  V angle = reduced_asin(magnitude(x), over_half);
  return copysign(
      over_half ? fma(angle, splat<V>(-2), part<HalfPi, 0, V>()) + part<HalfPi, 1, V>() : angle, x);
}

template <class V> OPS_INLINE V acos(V x) {
  Int<V> over_half = magnitude(x) > splat<V>(0.5);
  V angle = copysign(reduced_asin(magnitude(x), over_half), x);
  V quadrants = over_half ? (x < 0 ? splat<V>(2) : V{}) : splat<V>(1);
  return plus_quadrants(quadrants, over_half ? angle + angle : -angle);
}

// For t in [0, 1].
template <class V> OPS_INLINE V small_atan(V t) {
  V square = t * t;
  return fma(polynomial<AtanFit>(square), square * t, t);
}

template <class V> OPS_INLINE V atan(V x) {
  V size = magnitude(x);
  V angle = small_atan(size > 1 ? 1 / size : size);
  return copysign(size > 1 ? plus_quadrants(splat<V>(1), -angle) : angle, x);
}

template <class V> OPS_INLINE V atan2(V y, V x) {
  V rise = magnitude(y), run = magnitude(x);
  Int<V> steep = rise > run, back = signbit(x);
  V ratio = (steep ? run : rise) / (steep ? rise : run);
  ratio = rise == run ? (run == 0 ? V{} : splat<V>(1)) : ratio;  // 0/0 and inf/inf
  V angle = small_atan(ratio);
  V quadrants = steep ? splat<V>(1) : back ? splat<V>(2) : V{};
  return copysign(plus_quadrants(quadrants, steep ^ back ? -angle : angle), y);
}

}  // namespace opsmith
