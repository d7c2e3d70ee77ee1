// The logarithm family.
#pragma once
#include "series.h"

namespace opsmith {

// x = 2^exponent * (1 + fraction), with the fraction in [-1/4, 1/2).
// The exponent is -inf for zero and inf for inf. One of the two is NaN for a negative x.
template <class V> struct Split {
  V exponent, fraction;
};

template <class V> OPS_INLINE Split<V> split(V x) {
#if defined(__AVX512F__)
  auto whole = in_register(x), mantissa = whole, outer = whole, inner = whole;
  OPS_ASM(V, "vgetmantps $11, %1, %0", "vgetmantpd $11, %1, %0", "=v"(mantissa) : "v"(whole));
  OPS_ASM(V, "vgetexpps %1, %0", "vgetexppd %1, %0", "=v"(outer) : "v"(whole));
  OPS_ASM(V, "vgetexpps %1, %0", "vgetexppd %1, %0", "=v"(inner) : "v"(mantissa));
  return {resize<kLanes<V>>(outer - inner), resize<kLanes<V>>(magnitude(mantissa) - 1)};
#else
  using U = UInt<V>;
  auto subnormal = x < pick<V>(0x1p-126, 0x1p-1022);
  U bits = (U)(subnormal ? x * splat<V>(0x1p60) : x);
  U biased = (bits + ((U)splat<V>(1) - (U)splat<V>(0.75))) >> kMantissa<V>;
  V mantissa = (V)(bits - (biased << kMantissa<V>)+(U)splat<V>(1));
  V magic = pick<V>(0x1p23, 0x1p52);
  V exponent = (V)(biased | (U)magic) - (subnormal ? magic + (kBias<V> + 60) : magic + kBias<V>);
  exponent = x < splat<V>(kInf) ? exponent : x;
  exponent = x <= 0 ? (x == 0 ? splat<V>(-kInf) : splat<V>(kNan)) : exponent;
  return {exponent, mantissa - 1};
#endif
}

// f - log1p(f). With s = f / (2 + f), log1p(f) is 2 atanh(s), and 2s is f - s f.
template <class V> OPS_INLINE V f_minus_log1p(V f) {
  V s = f / (f + 2), square = s * s;
  return s * fma(-square, polynomial<LogFit>(square), f);
}

// log(x) + extra, for a small `extra`.
template <class V> OPS_INLINE V log_plus(V x, V extra) {
  Split<V> p = split(x);
  V small = fma(p.exponent, part<Ln2, 1, V>(), extra - f_minus_log1p(p.fraction));
  return fma(p.exponent, part<Ln2, 0, V>(), p.fraction + small);
}

template <class V> OPS_INLINE V log(V x) { return log_plus(x, splat<V>(-0.0)); }

// log1p(f) times a constant.
template <class Factor, class V> OPS_INLINE V scaled_log1p(V f) {
  // f - log1p(f), with f^2 / 2 taken out for accuracy: the factor may move the result to where a
  // ULP is smaller.
  V s = f / (f + 2), square = s * s, lead = f * f * splat<V>(0.5);
  V difference = fma(-s, fma(square, polynomial<LogFit>(square), lead), lead);
  V small = fma(f, part<Factor, 1, V>(), difference * -part<Factor, 0, V>());
  if constexpr (kHasFma) return fma(f, part<Factor, 0, V>(), small);
  DoubleWord<V> product = two_product(f, part<Factor, 0, V>());
  return product.high + (product.low + small);
}

template <class V> OPS_INLINE V log2(V x) {
  Split<V> p = split(x);
  return p.exponent + scaled_log1p<Log2E>(p.fraction);
}

template <class V> OPS_INLINE V log10(V x) {
  Split<V> p = split(x);
  V small = fma(p.exponent, part<Log10Of2, 1, V>(), scaled_log1p<Log10E>(p.fraction));
  return fma(p.exponent, part<Log10Of2, 0, V>(), small);
}

// log1p(x) + extra. The quotient puts back what rounding 1 + x lost.
template <class V> OPS_INLINE V log1p_plus(V x, V extra) {
  V sum = x + 1, lost = (x - (sum - 1)) / sum;
  return log_plus(sum, (lost == lost ? lost : V{}) + extra);
}

template <class V> OPS_INLINE V log1p(V x) { return x == 0 ? x : log1p_plus(x, splat<V>(-0.0)); }

// Above this, x * x + 1 rounds to x * x, and asinh and acosh are log(x) + ln 2.
template <class V> OPS_INLINE Int<V> is_huge(V x) { return x > splat<V>(0x1p28); }

template <class V> OPS_INLINE V asinh(V x) {
  V size = magnitude(x), square = x * x;
  V near = size + square / (sqrt(square + 1) + 1);
  return copysign(log1p_plus(is_huge(size) ? size - 1 : near, is_huge(size) ? splat<V>(kLn2) : V{}),
                  x);
}

template <class V> OPS_INLINE V acosh(V x) {
  V above = x - 1, near = above + sqrt(fma(above, above, above + above));
  V result = log1p_plus(is_huge(x) ? above : near, is_huge(x) ? splat<V>(kLn2) : V{});
  return x < 1 ? splat<V>(kNan) : result;
}

template <class V> OPS_INLINE V atanh(V x) {
  V size = magnitude(x), result = log1p_plus((size + size) / (1 - size), splat<V>(-0.0));
  return size > 1 ? splat<V>(kNan) : copysign(result * splat<V>(0.5), x);
}

}  // namespace opsmith
