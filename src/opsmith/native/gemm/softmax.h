// Attention's masked softmax, in place, in two passes over each row: the maximum, and then the
// exponentials with their sum. The division waits until after the second GEMM, whose rows are
// mostly shorter. The GEMMs are in attend.h.
#pragma once
#include "exp.h"
#include "fold.h"
#include "lane_dots.h"

namespace opsmith {

// Mask is void, Bool or T. A Rough one needs no more than bfloat16's precision.
template <class T, class Mask, bool Rough> struct Softmax {
  using V = Vec<T, kVectorBytes / sizeof(T)>;
  static constexpr int kStep = kLanes<V>;

  template <class C> OPS_INLINE V masked(V x, const char*, i64, C, void*) { return x; }
  template <class C> OPS_INLINE V masked(V x, const char* mask, i64 at, C count, T*) {
    return x + load_bits<V>(mask + at * sizeof(T), count);
  }
  template <class C> OPS_INLINE V masked(V x, const char* mask, i64 at, C count, Bool*) {
    return where(load_bits<Vec<u8, kStep>>(mask + at, count) != 0, x, splat<V>(-__builtin_inf()));
  }

  OPS_INLINE i64 seen_by(const Scores& s, i64 row) {
    return s.visible + row < s.cols ? s.visible + row : s.cols;
  }

  // Each pass covers all the rows, so that one's horizontal reduction overlaps the next one's work.
  static void rows(const Scores& given) {
    const Scores s = given;  // a local copy cannot alias the stores
    find_maxima(s);
    if constexpr (Rough)
      if (s.narrows) return exponentiate<true>(s);
    exponentiate<false>(s);
  }

  // Scales and masks the scores, and leaves each row's maximum in `factors`. That may drop a NaN,
  // since the sum still gets it.
  OPS_INLINE void find_maxima(const Scores& s) {
    const V scale = splat<V>(s.scale), lowest = splat<V>(-__builtin_inf());
    for (i64 row = 0; row < s.rows; row++) {
      V* x = (V*)(s.data + row * s.stride);
      const char* mask = s.mask + row * s.mask_stride;
      const i64 count = seen_by(s, row);
      V row_max = lowest;
      i64 at = 0;
      for (; at + kStep <= count; at += kStep, x++)
        row_max = at_least(row_max, *x = masked(*x * scale, mask, at, Full{}, (Mask*)0));
      if (int rest = count - at)
        row_max = at_least(row_max,
                           *x = padded(masked(*x * scale, mask, at, rest, (Mask*)0), lowest, rest));
      row_max = horizontal_reduce(row_max, OPS_FUNCTION(at_least));
      ((T*)s.factors)[row] = (row_max == lowest ? V{} : row_max)[0];
    }
  }

  template <bool Narrows> OPS_INLINE void exponentiate(const Scores& s) {
    for (i64 row = 0; row < s.rows; row++) {
      V *const x = (V*)(s.data + row * s.stride), sum{};
      auto store = [&](i64 at, V v) __attribute__((always_inline)) {
        if constexpr (Narrows) store_bits((char*)x + at * sizeof(V) / 2, dot_factors(v), Full{});
        else x[at] = v;
        return v;
      };
      const V row_max = splat<V>(((T*)s.factors)[row]);
      i64 at = 0;
      for (const i64 end = (seen_by(s, row) + kStep - 1) / kStep; at < end;) {
        V partial{};
#pragma GCC unroll 2
        for (const i64 stop = at + 64 < end ? at + 64 : end; at < stop; at++)
          partial += store(at, guarded_exp(x[at] - row_max));
        sum += partial;
      }
      for (; at * kStep < s.cols; at++) store(at, V{});
      const T total = horizontal_reduce(sum, OPS_FUNCTION(add))[0];
      ((T*)s.factors)[row] = total == 0 ? 0 : 1 / total;  // a fully masked row gives zeros
    }
  }

  // Masked scores are common, and an exp that underflows is slow on many processors.
  OPS_INLINE V guarded_exp(V x) {
    if constexpr (Rough) {
      // A cubic for 2^r on [-0.5, 0.5], which is within 1.1e-4 of it.
      const V power = at_least(x, splat<V>(-86)) * 0x1.715476p0f;
      const Rounded<V> n = nearest(power, splat<V>(1));
      const V r = power - n.value;
      const V near =
          fma(fma(fma(splat<V>(0.0550089f), r, splat<V>(0.2422110f)), r, splat<V>(0.6932829f)), r,
              splat<V>(1));
      return x < -86 ? V{} : scalef(near, n);
    }
    auto underflows = x < pick<V>(-104, -746);
    return underflows ? V{} : falling_exp(underflows ? V{} : x);
  }

  // Multiplies each row by its factor. `to` may be `s.data`.
  static void normalise(const Scores& s, char* to, i64 to_stride) {
    const i64 cols = s.cols;
    for (i64 row = 0; row < s.rows; row++, to += to_stride) {
      const V *x = (const V*)(s.data + row * s.stride), factor = splat<V>(((T*)s.factors)[row]);
      i64 at = 0;
      for (; at + kStep <= cols; at += kStep)
        store_bits(to + at * sizeof(T), *x++ * factor, Full{});
      if (at < cols) store_bits(to + at * sizeof(T), *x * factor, int(cols - at));
    }
  }
};

}  // namespace opsmith
