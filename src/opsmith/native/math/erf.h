// The error function and its complement.
#pragma once
#include "erf_pieces.h"
#include "exp.h"

namespace opsmith {

#if defined(__AVX512F__)
// One short polynomial for each of 16 intervals. A permute picks each lane's coefficient.
template <class V> OPS_INLINE V erf(V x) {
  using Wide = Vec<Elem<V>, 64 / kSize<V>>;
  constexpr auto& table = terms<V, ErfPieces>();
  constexpr int count = sizeof(table) / sizeof(table[0]);
  Wide step = pick<Wide>(0.25, 0.375);
  Wide size = at_most(magnitude(resize<kLanes<Wide>>(x)), pick<Wide>(3.95, 5.95));
  Rounded<Wide> piece = nearest(at_most(size, step * 15), 1 / step);
  Wide offset = fma(piece.value, -step, size), sum{};
#pragma GCC unroll 16
  for (int i = count - 1; i >= 0; i--) {
    Wide term;
    if constexpr (kSize<V> == 4) {
      asm("vpermps %2, %1, %0" : "=v"(term) : "v"(piece.bits), "m"(*(const Wide*)table[i]));
    } else {
      term = *(const Wide*)table[i];
      asm("vpermt2pd %2, %1, %0" : "+v"(term) : "v"(piece.bits), "m"(*(const Wide*)(table[i] + 8)));
    }
    sum = i == count - 1 ? term : fma(sum, offset, term);
  }
  return copysign(resize<kLanes<V>>(at_most(sum, splat<Wide>(1))), x);
}
#else
// erf(x) = -expm1(-x Q(x)), where Q = -log(erfc(x)) / x is nearly a straight line.
template <class V> OPS_INLINE V erf(V x) {
  V size = at_most(magnitude(x), pick<V>(4, 6));
  return copysign(moderate_expm1(fma(-size, polynomial<ErfFit>(size), -size)), x);
}
#endif

// For the numbers that the host works out for a GPU.
template <class V> OPS_INLINE V absolute_erf(V x) { return erf(x); }

// erfc(x) = exp(-x^2) (1 + P(t)) / (1 + 2x), with t = (x - 3) / (x + 3).
template <class V> OPS_INLINE V erfc(V x) {
  V size = at_most(magnitude(x), pick<V>(10.25, 27.5));
  V t = (size + size) / (size + 3) - 1, denominator = (size + size) + 1;
  V p = horner<ErfcFit, 0, 1>(t) +
        ((denominator - 1) - (size + size)) / denominator;  // undoes the rounding of `denominator`
  DoubleWord<V> square = two_product(size, size);
  Reduced<V> r = reduce_by_ln2(-square.high);
  V em1 = small_expm1(r.rest - square.low);
  V tail = scalef(((em1 + fma(em1, p, p)) + 1) / denominator, r.n);
  return x < 0 ? 2 - tail : tail;
}

}  // namespace opsmith
