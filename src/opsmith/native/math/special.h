// Less common functions.
#pragma once
#include "arithmetic.h"

#if defined(_WIN32)
static inline double lgamma_r(double x, int*) { return __builtin_lgamma(x); }
#elif defined(__APPLE__)
extern "C" double lgamma_r(double, int*);
#else
extern "C" double lgamma_r(double, int*) noexcept;  // plain lgamma writes to a global
#endif

namespace opsmith {

template <class V> OPS_INLINE V hypot(V a, V b) {
  V x = magnitude(a), y = magnitude(b), larger = at_least(x, y);
  // Scaling by a power of two keeps the squares in range, and is exact.
  V up = pick<V>(0x1p90, 0x1p700), down = pick<V>(0x1p-90, 0x1p-700), one = splat<V>(1);
  auto huge = larger > pick<V>(0x1p50, 0x1p500), tiny = larger < pick<V>(0x1p-50, 0x1p-500);
  V factor = huge ? down : tiny ? up : one, p = x * factor, q = y * factor;
  V result = sqrt(p * p + q * q) * (huge ? up : tiny ? down : one);
  return (x == splat<V>(kInf)) | (y == splat<V>(kInf)) ? splat<V>(kInf) : result;
}

template <class V> OPS_INLINE V nextafter(V from, V to) {
  UInt<V> bits = (UInt<V>)from;
  V next = (V)((from < to) == (from > 0) ? bits + 1 : bits - 1);
  next = from == 0 ? (V)(sign_of(to) | 1) : next;
  return (from != from) | (to != to) ? from + to : from == to ? to : next;
}

template <class V> OPS_INLINE V lgamma(V x) {
  return every_lane(
      [](f64 v) {
        int sign;
        return lgamma_r(v, &sign);
      },
      x);
}

}  // namespace opsmith
