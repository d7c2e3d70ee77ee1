// Powers.
#pragma once
#include "exp.h"
#include "log.h"

namespace opsmith {

// log(x) to about ten extra bits, since exp multiplies its error by up to 745.
template <class V> OPS_INLINE DoubleWord<V> extended_log(Split<V> p) {
  DoubleWord<V> denominator = fast_two_sum(splat<V>(2), p.fraction);
  V inverse = 1 / denominator.high, s = p.fraction * inverse;
  DoubleWord<V> back = two_product(s, denominator.high);
  V s_low = fma(-s, denominator.low, (p.fraction - back.high) - back.low) * inverse;
  // 2 atanh(s) = 2s + 2/3 s^3 + s^5 P(s^2)
  DoubleWord<V> square = two_product(s, s), cube = two_product(square.high, s);
  DoubleWord<V> third = two_product(cube.high, part<TwoThirds, 0, V>());
  V small = fma(fma(square.low, s, cube.low), part<TwoThirds, 0, V>(), third.low);
  small = fma(cube.high,
              fma(square.high, polynomial<PowLogFit>(square.high), part<TwoThirds, 1, V>()), small);
  small = fma(s_low + s_low, fma(square.high, square.high + 1, splat<V>(1)), small);
  DoubleWord<V> series = fast_two_sum(s + s, third.high);
  DoubleWord<V> total = fast_two_sum(p.exponent * part<Ln2, 0, V>(), series.high);
  return fast_two_sum(total.high,
                      fma(p.exponent, part<Ln2, 1, V>(), total.low + (series.low + small)));
}

template <class V> OPS_INLINE V float_pow(V x, V y) {
  Split<V> p = split(magnitude(x));
  // An infinite y is clamped to a huge one, which overflows or underflows just the same.
  V huge = pick<V>(0x1p40, 0x1p70), bounded = at_least(at_most(y, huge), -huge);
  DoubleWord<V> logarithm = extended_log(p), product = two_product(logarithm.high, bounded);
  auto finite = magnitude(p.exponent) < splat<V>(kInf);
  V wanted = finite ? product.high : p.exponent * y, clamped = clamp_low(clamp_high(wanted));
  Reduced<V> r = reduce_by_ln2(clamped);
  V low = clamped == wanted ? fma(logarithm.low, bounded, product.low) : V{};
  V result = scalef(small_exp(r.rest + low), r.n);

  V half = y * splat<V>(0.5);
  auto is_integer = trunc(y) == y;
  result = is_integer & (trunc(half) != half) ? copysign(result, x) : result;
  result = (x < 0) & finite & ~is_integer ? splat<V>(kNan) : result;
  return (y == 0) | (x == 1) ? splat<V>(1) : result;
}

// A negative integer exponent is refused by a check in the graph; here it counts as zero.
template <class V> OPS_INLINE V pow(V x, V y) {
  if constexpr (kIsFloat<V>) {
    return float_pow(x, y);
  } else {
    V result = splat<V>(1);
    for (y = at_least(y, V{}); any(y != 0); y >>= 1, x = multiply(x, x))
      result = (y & 1) != 0 ? multiply(result, x) : result;
    return result;
  }
}

}  // namespace opsmith
