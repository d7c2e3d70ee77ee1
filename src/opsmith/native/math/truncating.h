// Division toward zero, and its remainder. Integer division by zero gives 0.
#pragma once
#include "arithmetic.h"

namespace opsmith {

// a / b toward zero, for b > 0.
template <class U> OPS_INLINE U unsigned_quotient(U a, U b) {
  constexpr int n = kLanes<U>;
  if constexpr (kSize<U> == 8) {
    return a / b;
  } else {
    if (__builtin_constant_p(b[0]) && __builtin_constant_p(b[n - 1]))
      return a / b;  // becomes a multiply
    // A float with more than twice the bits cannot round a quotient up to the next integer.
    if constexpr (kSize<U> == 4) {
      return lanes_as<U>(lanes_as<Vec<f64, n>>(a) / lanes_as<Vec<f64, n>>(b));
    } else {
      return lanes_as<U>(
          lanes_as<Vec<i32, n>>(lanes_as<Vec<f32, n>>(a) / lanes_as<Vec<f32, n>>(b)));
    }
  }
}

template <class V> OPS_INLINE V truncated_quotient(V a, V b) {
  V size = (V)unsigned_quotient((UInt<V>)abs(a), (UInt<V>)(b == 0 ? splat<V>(1) : abs(b)));
  return b == 0 ? V{} : (a ^ b) < 0 ? negative(size) : size;
}

template <class V> OPS_INLINE V fmod(V a, V b) {
  if constexpr (kIsFloat<V>) {
    V x = magnitude(a), y = magnitude(b), q = trunc(x / y);
    // While the quotient fits in the mantissa it is at most one too large, and the FMA is exact.
    V rest = fma(-q, y, x);
    rest = copysign(rest < 0 ? rest + y : rest, a);
    Int<V> rare = ~((q < pick<V>(0x1p23, 0x1p52)) & (y < splat<V>(kInf)));
    if constexpr (!kHasFma) rare |= q > 1;
    if (OPS_UNLIKELY(any(rare)))
      rest = by_lane([](f64 p, f64 q) { return __builtin_fmod(p, q); }, rare, rest, a, b);
    return rest;
  } else {
    return b == 0 ? V{} : subtract(a, multiply(truncated_quotient(a, b), b));
  }
}

template <class V> OPS_INLINE V gcd(V a, V b) {
  UInt<V> x = (UInt<V>)abs(a), y = (UInt<V>)abs(b);
  while (any(y != 0)) {
    UInt<V> rest = fmod(x, y);
    x = y != 0 ? y : x;
    y = rest;
  }
  return (V)x;
}

}  // namespace opsmith
