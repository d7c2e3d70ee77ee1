// The cube root.
#pragma once
#include "series.h"

namespace opsmith {

// a^(-1/3) to half of the precision or better, for a normal `a`. A third of its bits gives it
// within 4%, and each step of the binomial series takes the error to its fifth power.
template <class V> OPS_INLINE V inverse_cbrt(V a) {
  UInt<V> third = (UInt<V>)a >> 2;
  OPS_EACH (i, 4) third += third >> (2 << i);
  V r = (V)(Elem<UInt<V>>(kSize<V> == 4 ? 0x54a23000 : 0x553ef10000000000) - third);
  OPS_EACH (step, kSize<V> / 4) {
    const V e = fma(-(a * r), r * r, splat<V>(1));
    V series = fma(e, splat<V>(35.0 / 243), splat<V>(14.0 / 81));
    series = fma(fma(series, e, splat<V>(2.0 / 9)), e, splat<V>(1.0 / 3));
    r = fma(r * e, series, r);
  }
  return r;
}

// One Newton step on an exact residual, so that a perfect cube gives its root. Scaling by a cube
// keeps that residual in range.
template <class V> OPS_INLINE V cbrt(V x) {
  const V size = magnitude(x), up = pick<V>(0x1p16, 0x1p100), down = pick<V>(0x1p-16, 0x1p-100);
  const V a = size * (size > 1 ? down * down * down : up * up * up);
  const V r = inverse_cbrt(a), slope = r * r, y = a * slope;
  const DoubleWord<V> square = two_product(y, y), cube = two_product(square.high, y);
  const V residual = (cube.high - a) + fma(square.low, y, cube.low);
  const V root = fma(residual, slope * splat<V>(-1.0 / 3), y) * (size > 1 ? up : down);
  return (size > 0) & (size < splat<V>(kInf)) ? copysign(root, x) : x;
}

}  // namespace opsmith
