// Sorts signed integers by a vectorised quicksort.
//
// Each level partitions out of place, between `keys` and `scratch`, round a sampled median. After
// 48 levels the pivot is the midpoint of the keys' range. A leaf of up to kLeaf keys goes through a
// bitonic sorting network.
#pragma once
#include "fold.h"

namespace opsmith {

template <class K> struct Quicksort {
  static constexpr int N = kVectorBytes / sizeof(K), kLeaf = N > 8 ? 256 : 128;
  static constexpr K kMaxKey = ~u64(0) >> (65 - 8 * sizeof(K));
  using V = Vec<K, N>;

  // `scratch` is as long as `keys`.
  static void sort(K* keys, K* scratch, i64 count) { select(keys, scratch, count, 0, count); }

  // Quickselect: only positions [begin, end) get their own keys, and the others one of their side.
  static void select(K* keys, K* scratch, i64 count, i64 begin, i64 end) {
    sort_range(keys, scratch, keys, count, 48, {keys + begin, keys + end});
  }

 private:
  static constexpr bool kSelects = sizeof(K) == 8 && kVectorBytes < 64;  // no 64-bit minimum

  // Compares and exchanges each lane `i` with lane `i ^ Bits`.
  template <int Bits, int... I> OPS_INLINE V compare_lanes(V v, Indices<I...>) {
    constexpr int kTop = 1 << (31 - __builtin_clz(Bits));
    const V other = shuffle<(I ^ Bits)...>(v, v);
    if constexpr (kSelects) return ((v > other) ^ V{-K(!!(I & kTop))...}) < 0 ? other : v;
    else return shuffle<(I & kTop ? I + N : I)...>(minimum(v, other), maximum(v, other));
  }
  template <int Gap> OPS_INLINE V merge_lanes(V v) {
    if constexpr (Gap == 0) return v;
    else return merge_lanes<Gap / 2>(compare_lanes<Gap>(v, Count<N>{}));
  }
  template <int Run = N> OPS_INLINE V sort_lanes(V v) {
    if constexpr (Run == 1) return v;
    else return merge_lanes<Run / 4>(compare_lanes<Run - 1>(sort_lanes<Run / 2>(v), Count<N>{}));
  }
  OPS_INLINE V reversed(V v) { return take<N - 1, -1>(v, v, Count<N>{}); }
  OPS_INLINE void compare_exchange(V& low, V& high, V a, V b) {
    if constexpr (kSelects) low = a > b ? b : a, high = a > b ? a : b;
    else low = minimum(a, b), high = maximum(a, b);
  }

  template <int Vectors> OPS_INLINE void network(V* v) {
    if constexpr (Vectors == 1) {
      v[0] = sort_lanes(v[0]);
    } else {
      network<Vectors / 2>(v);
      network<Vectors / 2>(v + Vectors / 2);
      OPS_EACH (i, Vectors / 2) compare_mirrored(v[i], v[Vectors - 1 - i]);
      merge<Vectors / 2>(v);
      merge<Vectors / 2>(v + Vectors / 2);
    }
  }
  OPS_INLINE void compare_mirrored(V& low, V& high) {
    compare_exchange(low, high, low, reversed(high));
  }
  template <int Vectors> OPS_INLINE void merge(V* v) {
    if constexpr (Vectors == 1) {
      v[0] = merge_lanes<N / 2>(v[0]);
    } else {
      OPS_EACH (i, Vectors / 2)
        compare_exchange(v[i], v[i + Vectors / 2], v[i], v[i + Vectors / 2]);
      merge<Vectors / 2>(v);
      merge<Vectors / 2>(v + Vectors / 2);
    }
  }

  // Four vectors at a time stay in registers. Every exchange moves the greater key up, so the
  // network's inputs past the last vector need not exist.
  static void leaf(const K* from, K* to, int count) {
    V v[kLeaf / N];
    const int whole = count / N, rest = count % N, vectors = (count + 4 * N - 1) / (4 * N) * 4;
    for (int i = 0; i < vectors; i++)
      v[i] = i < whole ? load_bits<V>((const char*)(from + i * N), Full{}) : splat<V>(kMaxKey);
    if (rest)
      v[whole] = padded(load_bits<V>((const char*)(from + whole * N), rest), v[whole], rest);
    if (count <= N) network<1>(v);
    else if (count <= 2 * N) network<2>(v);
    else
      for (int i = 0; i < vectors; i += 4) network<4>(v + i);
    for (int run = 4; run < vectors; run *= 2) {
      for (int i = run; i < vectors; i++)
        if (i & run) compare_mirrored(v[i ^ (2 * run - 1)], v[i]);
      for (int gap = run / 2; gap >= 4; gap /= 2)
        for (int i = gap; i < vectors; i++)
          if (i & gap) compare_exchange(v[i - gap], v[i], v[i - gap], v[i]);
      for (int i = 0; i < vectors; i += 4) merge<4>(v + i);
    }
    for (int i = 0; i < whole; i++) store_bits((char*)(to + i * N), v[i], Full{});
    if (rest) store_bits((char*)(to + whole * N), v[whole], rest);
  }

#if defined(__AVX512F__)
  // Moves the lanes below `pivot` to the front. Returns how many.
  OPS_INLINE int partition_lanes(V& v, K pivot) {
    u16 is_below;
    V others;
    OPS_ASM(V, "vpcmpgtd %1, %2, %0", "vpcmpgtq %1, %2, %0", "=Yk"(is_below) : "v"(v), "v"(splat<V>(pivot)));
    OPS_ASM(V, "vpcompressd %1, %0%{%2%}", "vpcompressq %1, %0%{%2%}", "=v"(others) : "v"(v), "Yk"(u16(~is_below)), "0"(v));
    OPS_ASM(V, "vpcompressd %1, %0%{%2%}", "vpcompressq %1, %0%{%2%}", "=v"(v) : "v"(v), "Yk"(is_below), "0"(reversed(others)));
    return __builtin_popcount(is_below);
  }
#elif defined(__AVX2__)
  // For each mask of eight lanes, the permutation that puts its set lanes first, in 4-bit indices.
  struct Permutations {
    u32 of[256] = {};
    constexpr Permutations() {
      for (int mask = 0; mask < 256; mask++)
        for (int turn = 15; turn >= 0; turn--)
          if ((mask >> turn % 8 & 1) == (turn < 8)) of[mask] = of[mask] << 4 | turn % 8;
    }
  };

  OPS_INLINE int partition_lanes(V& v, K pivot) {
    static constexpr Permutations kPermutations;
    using Words = Vec<u32, 8>;
    const u32 mask = __builtin_ia32_movmskps256((Vec<f32, 8>)(v < pivot));
    const Words permutation =
        splat<Words>(kPermutations.of[mask]) >> Words{0, 4, 8, 12, 16, 20, 24, 28};
    v = (V)__builtin_ia32_permvarsi256((Vec<i32, 8>)v, (Vec<i32, 8>)permutation);
    return __builtin_popcount(mask) / (8 / N);
  }
#endif

  // Moves the keys below `pivot` to the start of `to`, and the others after. Returns how many.
  static i64 partition(const K* from, K* to, i64 count, K pivot) {
    K *low = to, *high = to + count;
    auto move_one = [&](K key) {
      *low = high[-1] = key;
      const i64 is_below = key < pivot;
      low += is_below;
      high += is_below - 1;
    };
#if defined(__AVX2__)
    // The tail goes first, so that the last vector's two stores coincide and clobber nothing.
    for (; count % N; count--) move_one(from[count - 1]);
    for (i64 i = 0; i < count; i += N) {
      V v = load_bits<V>((const char*)(from + i), Full{});
      const int below = partition_lanes(v, pivot);
      store_bits((char*)low, v, Full{});
      store_bits((char*)(high - N), v, Full{});
      low += below;
      high -= N - below;
    }
#else
    for (i64 i = 0; i < count; i++) move_one(from[i]);
#endif
    return low - to;
  }

  static K median(const K* keys, i64 count) {
    if (count < 1024) {
      const K a = keys[count / 4], b = keys[count / 2], c = keys[count - count / 4];
      const K low = a < b ? a : b, high = a < b ? b : a, above = c < low ? low : c;
      return above < high ? above : high;
    }
    K samples[4 * N];
    for (int i = 0; i < 4 * N; i++) samples[i] = keys[count / (8 * N) * (2 * i + 1)];
    leaf(samples, samples, 4 * N);
    return samples[2 * N];
  }

  // A pivot that halves the range of the keys, which bounds the recursion for any input.
  static K midpoint(const K* keys, i64 count) {
    K low = keys[0], high = keys[0];
    for (i64 i = 1; i < count; i++) {
      low = keys[i] < low ? keys[i] : low;
      high = keys[i] > high ? keys[i] : high;
    }
    return (low | high) - ((low ^ high) >> 1);
  }

  struct Wanted {
    const K *begin, *end;  // in the result
  };

  // `result` is `keys` or `scratch`, which swap at each level.
  static void sort_range(K* keys, K* scratch, K* result, i64 count, int depth_left, Wanted wanted) {
    if (result + count <= wanted.begin || result >= wanted.end) {
      for (i64 i = 0; i < count && keys != result; i += N)
        store_bits((char*)(result + i), load_bits<V>((char*)(keys + i), live_count(count - i, N)),
                   live_count(count - i, N));
      return;
    }
    // A few positions of a leaf cost less to find by halving it further.
    if (count <= (wanted.end - wanted.begin < 2 * N ? 4 * N : kLeaf))
      return leaf(keys, result, count);
    const K pivot = depth_left > 0 ? median(keys, count) : midpoint(keys, count);
    i64 below = partition(keys, scratch, count, pivot);
    if (below) {
      sort_range(scratch, keys, result, below, depth_left - 1, wanted);
    } else {
      below = pivot == kMaxKey ? count : partition(keys, scratch, count, pivot + 1);
      for (i64 i = 0; i < below; i++) result[i] = pivot;
    }
    sort_range(scratch + below, keys + below, result + below, count - below, depth_left - 1,
               wanted);
  }
};

}  // namespace opsmith
