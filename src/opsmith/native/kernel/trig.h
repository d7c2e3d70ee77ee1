// sin, cos and tan. Very large arguments go to the C library.
#pragma once
#include "series.h"

namespace opsmith {

// x = quarter * pi / 2 + rest, with |rest| <= pi / 4.
template <class V> struct Angle {
  UInt<V> quarter;
  V rest;
};

template <class V> OPS_INLINE Angle<V> reduce_by_half_pi(V x) {
  Whole<V> n = nearest(x, splat<V>(0.6366197723675814));
  if constexpr (kHasFma) {
    V rest = fma(-n.value, part<HalfPi, 0, V>(), x);
    rest = fma(-n.value, part<HalfPi, 1, V>(), rest);
    return {n.bits, fma(-n.value, part<HalfPi, 2, V>(), rest)};
  } else {
    // The first three parts are short, so their products are exact.
    Pair<V> rest =
        exact_sum(x - n.value * part<ShortHalfPi, 0, V>(), -n.value * part<ShortHalfPi, 1, V>());
    Pair<V> next = exact_sum(rest.high, -n.value * part<ShortHalfPi, 2, V>());
    return {n.bits, next.high + ((rest.low + next.low) - n.value * part<ShortHalfPi, 3, V>())};
  }
}

template <class F, class V> OPS_INLINE V with_far_lanes(F function, V x, V result) {
  auto far = magnitude(x) > (kHasFma ? pick<V>(0x1p17, 0x1p30) : pick<V>(0x1p9, 0x1p20));
  return OPS_UNLIKELY(any(far)) ? by_lane(function, far, result, x) : result;
}

template <class V> OPS_INLINE V small_sin(V r, V square) {
  return fma(polynomial<SinFit>(square), square * r, r);
}
template <class V> OPS_INLINE V small_cos(V square) {
  return fma(polynomial<CosFit>(square), square, splat<V>(1));
}

// The sine of an angle.
template <class V> OPS_INLINE V sine(UInt<V> quarter, V rest) {
  V square = rest * rest;
  V result = (quarter & 1) != 0 ? small_cos(square) : small_sin(rest, square);
  return flip_sign(result, sign_of((V)(quarter << (8 * kSize<V> - 2))));
}

template <class V> OPS_INLINE V sin(V x) {
  Angle<V> angle = reduce_by_half_pi(magnitude(x));
  V result = flip_sign(sine(angle.quarter, angle.rest), sign_of(x));
  return with_far_lanes([](f64 v) { return __builtin_sin(v); }, x, result);
}

template <class V> OPS_INLINE V cos(V x) {
  Angle<V> angle = reduce_by_half_pi(magnitude(x));
  return with_far_lanes([](f64 v) { return __builtin_cos(v); }, x,
                        sine(angle.quarter + 1, angle.rest));
}

template <class V> OPS_INLINE V tan(V x) {
  Angle<V> angle = reduce_by_half_pi(magnitude(x));
  V square = angle.rest * angle.rest, s = small_sin(angle.rest, square), c = small_cos(square);
  auto odd = (angle.quarter & 1) != 0;
  V result = flip_sign((odd ? -c : s) / (odd ? s : c), sign_of(x));
  return with_far_lanes([](f64 v) { return __builtin_tan(v); }, x, result);
}

}  // namespace opsmith
