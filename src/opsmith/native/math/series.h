// The tools of the vector math functions. Each of those reduces its argument to a short interval,
// evaluates a polynomial from coefficients.h there, and reconstructs the result.
#pragma once
#include "arithmetic.h"
#include "coefficients.h"

namespace opsmith {

constexpr f64 kLn2 = 0.6931471805599453;

template <class V, class Fit> OPS_INLINE constexpr auto& terms() {
  if constexpr (kSize<V> == 4) return Fit::single;
  else return Fit::wide;
}

// Terms First, First + Step, ... of a fit, by Horner's rule.
template <class Fit, int First, int Step, class V> OPS_INLINE V horner(V x) {
  constexpr int count = sizeof(terms<V, Fit>()) / kSize<V>;
  constexpr int last = First + (count - 1 - First) / Step * Step;
  V sum = splat<V>(terms<V, Fit>()[last]);
#pragma GCC unroll 32
  for (int i = last - Step; i >= First; i -= Step) sum = fma(sum, x, splat<V>(terms<V, Fit>()[i]));
  return sum;
}

// A long polynomial runs as two Horner chains in x^2, which halves its latency.
template <class Fit, class V> OPS_INLINE V polynomial(V x) {
  if constexpr (sizeof(terms<V, Fit>()) / kSize<V> < 9) {
    return horner<Fit, 0, 1>(x);
  } else {
    V square = x * x;
    V rest = fma(horner<Fit, 2, 2>(square), x, horner<Fit, 1, 2>(square));
    return fma(rest, x, splat<V>(terms<V, Fit>()[0]));
  }
}

// Part I of a constant that is split into a sum, for extra precision.
template <class Parts, int I, class V> OPS_INLINE V part() {
  return splat<V>(terms<V, Parts>()[I]);
}

// The unevaluated sum high + low.
template <class V> struct DoubleWord {
  V high, low;
};

// Dekker's Fast2Sum, which is exact if |a| >= |b|.
template <class V> OPS_INLINE DoubleWord<V> fast_two_sum(V a, V b) {
  V sum = a + b;
  return {sum, (a - sum) + b};
}

template <class V> OPS_INLINE DoubleWord<V> two_product(V a, V b) {
  V product = a * b;
  if constexpr (kHasFma) {
    return {product, fma(a, b, -product)};
  } else {
    V splitter = pick<V>(0x1p12 + 1, 0x1p27 + 1), p = a * splitter, q = b * splitter;  // Veltkamp
    V a1 = p - (p - a), a2 = a - a1, b1 = q - (q - b), b2 = b - b1;
    return {product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2};
  }
}

// An integer, as a float and in the low bits of a word.
template <class V> struct Rounded {
  V value;
  UInt<V> bits;
};

// x * factor to the nearest integer: adding the magic number rounds the fraction away.
template <class V> OPS_INLINE Rounded<V> nearest(V x, V factor) {
  V magic = pick<V>(0x1.8p23, 0x1.8p52), shifted = fma(x, factor, magic);
  return {shifted - magic, (UInt<V>)shifted};
}

// 2^n, for n in the normal range.
template <class V> OPS_INLINE V power_of_two(UInt<V> n) {
  return (V)((n << kMantissa<V>)+(UInt<V>)splat<V>(1));
}

// x * 2^n with one rounding, for x near 1 and n up to twice the normal range.
template <class V> OPS_INLINE V scalef(V x, Rounded<V> n) {
#if defined(__AVX512F__)
  auto result = in_register(x);
  OPS_ASM(V, "vscalefps %2, %1, %0", "vscalefpd %2, %1, %0", "=v"(result) : "v"(result),
          "v"(in_register(n.value)));
  return resize<kLanes<V>>(result);
#else
  UInt<V> half = n.bits >> 1;
  return x * power_of_two<V>(half) * power_of_two<V>(n.bits - half);
#endif
}

}  // namespace opsmith
