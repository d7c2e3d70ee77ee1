// Attention's masked softmax, in place, in three passes over each row: the maximum, the
// exponentials with their sum, and the division. The GEMMs around it are in attend.h.
#pragma once
#include "exp.h"
#include "fold.h"

namespace opsmith {

// Mask is void, Bool or T.
template <class T, class Mask> struct Softmax {
  using V = Vec<T, kVectorBytes / sizeof(T)>;
  static constexpr int kStep = kLanes<V>;

  template <class C> OPS_INLINE V masked(V x, const char*, i64, C, void*) { return x; }
  template <class C> OPS_INLINE V masked(V x, const char* mask, i64 at, C count, T*) {
    return x + load_bits<V>(mask + at * sizeof(T), count);
  }
  template <class C> OPS_INLINE V masked(V x, const char* mask, i64 at, C count, Bool*) {
    return where(load_bits<Vec<u8, kStep>>(mask + at, count) != 0, x, splat<V>(-__builtin_inf()));
  }

  static void rows(const Scores& s) {
    const V scale = splat<V>(s.scale), lowest = splat<V>(-__builtin_inf());
    for (i64 row = 0; row < s.rows; row++) {
      T* x = (T*)(s.data + row * s.stride);
      const char* mask = s.mask + row * s.mask_stride;
      const i64 count = s.visible + row < s.cols ? s.visible + row : s.cols;
      auto load = [&](i64 at) __attribute__((always_inline)) {
        return load_bits<V>((char*)(x + at), Full{});
      };
      auto store = [&](i64 at, V v) __attribute__((always_inline)) {
        store_bits((char*)(x + at), v, Full{});
        return v;
      };
      V row_max = lowest, sum{};
      i64 end = 0;
      // The maximum may drop a NaN, since the sum still gets it.
      for (; end + kStep <= count; end += kStep)
        row_max =
            at_least(row_max, store(end, masked(load(end) * scale, mask, end, Full{}, (Mask*)0)));
      if (int rest = count - end) {
        row_max = at_least(
            row_max,
            store(end, padded(masked(load(end) * scale, mask, end, rest, (Mask*)0), lowest, rest)));
        end += kStep;
      }
      row_max = horizontal_reduce(row_max, OPS_FUNCTION(at_least));
      row_max = row_max == lowest ? V{} : row_max;
      for (i64 block = 0; block < end; block += 64 * kStep) {
        V partial{};
        for (i64 at = block; at < end && at < block + 64 * kStep; at += kStep)
          partial += store(at, guarded_exp(load(at) - row_max));
        sum += partial;
      }
      sum = horizontal_reduce(sum, OPS_FUNCTION(add));
      const V inverse = sum == 0 ? sum : 1 / sum;  // a fully masked row gives zeros
      for (i64 at = 0; at < end; at += kStep) store(at, load(at) * inverse);
      for (; end < s.cols; end += kStep) store(end, V{});
    }
  }

  // Masked scores are common, and an exp that underflows is slow on many processors.
  OPS_INLINE V guarded_exp(V x) {
    auto underflows = x < pick<V>(-104, -746);
    return underflows ? V{} : falling_exp(underflows ? V{} : x);
  }
};

}  // namespace opsmith
