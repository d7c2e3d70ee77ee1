// sin, cos and tan. Very large arguments go to the C library.
#pragma once
#include "series.h"

namespace opsmith {

// Cody-Waite reduction: x = quadrant * pi / 2 + rest, with |rest| <= pi / 4.
template <class V> struct Angle {
  UInt<V> quadrant;
  V rest;
};

template <class V> OPS_INLINE Angle<V> reduce_by_half_pi(V x) {
  Rounded<V> n = nearest(x, splat<V>(0.6366197723675814));
  if constexpr (kHasFma) {
    V rest = fma(-n.value, part<HalfPi, 0, V>(), x);
    rest = fma(-n.value, part<HalfPi, 1, V>(), rest);
    return {n.bits, fma(-n.value, part<HalfPi, 2, V>(), rest)};
  } else {
    // The first three parts have few bits, so their products are exact.
    DoubleWord<V> rest =
        fast_two_sum(x - n.value * part<ShortHalfPi, 0, V>(), -n.value * part<ShortHalfPi, 1, V>());
    DoubleWord<V> next = fast_two_sum(rest.high, -n.value * part<ShortHalfPi, 2, V>());
    return {n.bits, next.high + ((rest.low + next.low) - n.value * part<ShortHalfPi, 3, V>())};
  }
}

template <class F, class V> OPS_INLINE V with_libm_for_huge(F function, V x, V result) {
  auto huge = magnitude(x) > (kHasFma ? pick<V>(0x1p17, 0x1p30) : pick<V>(0x1p9, 0x1p20));
  return OPS_UNLIKELY(any(huge)) ? by_lane(function, huge, result, x) : result;
}

template <class V> OPS_INLINE V small_sin(V r, V square) {
  return fma(polynomial<SinFit>(square), square * r, r);
}
template <class V> OPS_INLINE V small_cos(V square) {
  return fma(polynomial<CosFit>(square), square, splat<V>(1));
}

// sin(quadrant * pi / 2 + rest)
template <class V> OPS_INLINE V sine(UInt<V> quadrant, V rest) {
  V square = rest * rest;
  V result = (quadrant & 1) != 0 ? small_cos(square) : small_sin(rest, square);
  return flip_sign(result, sign_of((V)(quadrant << (8 * kSize<V> - 2))));
}

template <class V> OPS_INLINE V sin(V x) {
  Angle<V> angle = reduce_by_half_pi(magnitude(x));
  V result = flip_sign(sine(angle.quadrant, angle.rest), sign_of(x));
  return with_libm_for_huge([](f64 v) { return __builtin_sin(v); }, x, result);
}

template <class V> OPS_INLINE V cos(V x) {
  Angle<V> angle = reduce_by_half_pi(magnitude(x));
  return with_libm_for_huge([](f64 v) { return __builtin_cos(v); }, x,
                            sine(angle.quadrant + 1, angle.rest));
}

template <class V> OPS_INLINE V tan(V x) {
  Angle<V> angle = reduce_by_half_pi(magnitude(x));
  V square = angle.rest * angle.rest, s = small_sin(angle.rest, square), c = small_cos(square);
  auto odd = (angle.quadrant & 1) != 0;
  V result = flip_sign((odd ? -c : s) / (odd ? s : c), sign_of(x));
  return with_libm_for_huge([](f64 v) { return __builtin_tan(v); }, x, result);
}

}  // namespace opsmith
