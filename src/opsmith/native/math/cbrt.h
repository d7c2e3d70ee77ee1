// The cube root.
#pragma once
#include "exp.h"
#include "log.h"

namespace opsmith {

// One Newton step on an exact residual, so that a perfect cube gives its root. Scaling by a cube
// keeps that residual in range.
template <class V> OPS_INLINE V cbrt(V x) {
  const V size = magnitude(x), up = pick<V>(0x1p16, 0x1p100), down = pick<V>(0x1p-16, 0x1p-100);
  const V factor = size > 1 ? down : up, a = size * (factor * factor * factor);
  const V y = exp2(log2(a) * splat<V>(1.0 / 3));
  const DoubleWord<V> square = two_product(y, y), cube = two_product(square.high, y);
  const V residual = (cube.high - a) + fma(square.low, y, cube.low);
  const V root = (y - residual / (3 * square.high)) * (size > 1 ? up : down);
  return (size > 0) & (size < splat<V>(kInf)) ? copysign(root, x) : x;
}

}  // namespace opsmith
