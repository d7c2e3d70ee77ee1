// Powers.
#pragma once
#include "exp.h"
#include "log.h"

namespace opsmith {

// log(x) to about ten extra bits, since exp multiplies its error by up to 745.
template <class V> OPS_INLINE Pair<V> extended_log(Split<V> p) {
  Pair<V> below = exact_sum(splat<V>(2), p.fraction);
  V inverse = 1 / below.high, s = p.fraction * inverse;
  Pair<V> back = exact_product(s, below.high);
  V s_low = fma(-s, below.low, (p.fraction - back.high) - back.low) * inverse;
  // 2 atanh(s) = 2s + 2/3 s^3 + s^5 P(s^2)
  Pair<V> square = exact_product(s, s), cube = exact_product(square.high, s);
  Pair<V> third = exact_product(cube.high, part<TwoThirds, 0, V>());
  V small = fma(fma(square.low, s, cube.low), part<TwoThirds, 0, V>(), third.low);
  small = fma(cube.high,
              fma(square.high, polynomial<PowLogFit>(square.high), part<TwoThirds, 1, V>()), small);
  small = fma(s_low + s_low, fma(square.high, square.high + 1, splat<V>(1)), small);
  Pair<V> series = exact_sum(s + s, third.high);
  Pair<V> total = exact_sum(p.exponent * part<Ln2, 0, V>(), series.high);
  return exact_sum(total.high,
                   fma(p.exponent, part<Ln2, 1, V>(), total.low + (series.low + small)));
}

template <class V> OPS_INLINE V float_pow(V x, V y) {
  Split<V> p = split(magnitude(x));
  // Finite stand-ins for the infinities overflow or underflow just the same.
  V huge = pick<V>(0x1p40, 0x1p70), bounded = at_least(at_most(y, huge), -huge);
  Pair<V> logarithm = extended_log(p), product = exact_product(logarithm.high, bounded);
  auto finite = magnitude(p.exponent) < splat<V>(kInf);
  V wanted = finite ? product.high : p.exponent * y, held = above_underflow(below_overflow(wanted));
  Reduced<V> r = reduce_by_ln2(held);
  V low = held == wanted ? fma(logarithm.low, bounded, product.low) : V{};
  V result = scale(small_exp(r.rest + low), r.n);

  V half = y * splat<V>(0.5);
  auto whole = trunc(y) == y;
  result = whole & (trunc(half) != half) ? copysign(result, x) : result;
  result = (x < 0) & finite & ~whole ? splat<V>(kNan) : result;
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
