// The exponential family.
#pragma once
#include "series.h"

namespace opsmith {

// Beyond these, exp is zero or infinite.
template <class V> OPS_INLINE V clamp_low(V x) { return at_least(x, pick<V>(-110, -760)); }
template <class V> OPS_INLINE V clamp_high(V x) { return at_most(x, pick<V>(95, 720)); }

// Cody-Waite reduction: x = n ln 2 + rest. The first part of ln 2 has few bits, so `high` is exact.
template <class V> struct Reduced {
  Rounded<V> n;
  V high, rest;
};

template <class V> OPS_INLINE Reduced<V> reduce_by_ln2(V x) {
  Rounded<V> n = nearest(x, part<Log2E, 0, V>());
  V high = fma(n.value, -part<Ln2, 0, V>(), x);
  return {n, high, fma(n.value, -part<Ln2, 1, V>(), high)};
}

// exp(r) and expm1(r), for |r| <= ln 2 / 2.
template <class V> OPS_INLINE V small_exp(V r) {
  return fma(fma(polynomial<ExpFit>(r), r, splat<V>(1)), r, splat<V>(1));
}
template <class V> OPS_INLINE V small_expm1(V r) { return fma(polynomial<ExpFit>(r), r * r, r); }

template <class V> OPS_INLINE V exp(V x) {
  Reduced<V> r = reduce_by_ln2(clamp_low(clamp_high(x)));
  return scalef(small_exp(r.rest), r.n);
}

// exp(x) for x <= 0 or NaN, which cannot overflow.
template <class V> OPS_INLINE V falling_exp(V x) {
  Reduced<V> r = reduce_by_ln2(clamp_low(x));
  if constexpr (kVectorBytes == 64) return scalef(small_exp(r.rest), r.n);
  else return small_exp(r.rest) * power_of_two<V>(r.n.bits + 100) * splat<V>(0x1p-100);
}

template <class V> OPS_INLINE V exp2(V x) {
  x = at_least(at_most(x, pick<V>(135, 1040)), pick<V>(-160, -1090));
  Rounded<V> n = nearest(x, splat<V>(1));
  V r = x - n.value;
  return scalef(fma(polynomial<Exp2Fit>(r), r, splat<V>(1)), n);
}

template <class V> OPS_INLINE V expm1(V x) {
  Reduced<V> r = reduce_by_ln2(at_least(at_most(x, pick<V>(89, 710)), pick<V>(-20, -40)));
  V tail = fma(polynomial<Expm1Fit>(r.rest), r.rest * r.rest, r.n.value * -part<Ln2, 1, V>());
  V half = power_of_two<V>(r.n.bits - 1);  // 2^n itself may overflow
  V result = fma(half, tail, fma(half, r.high, half - splat<V>(0.5)));
  return magnitude(x) < splat<V>(0x1p-60) ? x : result + result;
}

// A cheaper expm1 for moderate x. Its error reaches 2 ULP where x > 0.
template <class V> OPS_INLINE V moderate_expm1(V x) {
  Reduced<V> r = reduce_by_ln2(x);
  if constexpr (kHasFma) r.rest = fma(r.n.value, splat<V>(-kLn2), x);
  V power = power_of_two<V>(r.n.bits);
  return fma(power, small_expm1(r.rest), power - 1);
}

template <class V> OPS_INLINE V sigmoid(V x) {
  V small = falling_exp(-magnitude(x));
  return (x < 0 ? small : splat<V>(1)) / (small + 1);
}

template <class V> OPS_INLINE V tanh(V x) {
  V size = at_most(magnitude(x), pick<V>(10, 20));
  V em1 = moderate_expm1(size + size);
  return copysign(em1 / (em1 + 2), x);
}

// exp(|x|) / 2, which stays finite for slightly larger x than exp does.
template <class V> OPS_INLINE V half_exp(V x) {
  Reduced<V> r = reduce_by_ln2(clamp_high(magnitude(x)));
  return scalef(small_exp(r.rest) * splat<V>(0.5), r.n);
}

template <class V> OPS_INLINE V cosh(V x) {
  V half = half_exp(x);
  return half + splat<V>(0.25) / half;
}

template <class V> OPS_INLINE V sinh(V x) {
  V half = half_exp(x), square = x * x;
  V near_zero = fma(polynomial<SinhFit>(square), square * x, x);
  return square < 1 ? near_zero : copysign(half - splat<V>(0.25) / half, x);
}

}  // namespace opsmith
