// Sorts signed integers by a vectorised quicksort.
//
// Each level partitions out of place, between `keys` and `scratch`, round a sampled median. After
// 48 levels the pivot is the midpoint of the keys' range. A leaf of up to kLeaf keys goes through a
// bitonic sorting network.
#pragma once
#include "fold.h"

namespace opsmith {

template <class K> struct Quicksort {
  static constexpr int N = kVectorBytes / sizeof(K), kLeaf = 16 * N;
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
  OPS_INLINE V reversed(V v) { return take<N - 1, -1>(v, v, Count<N>{}); }
  OPS_INLINE void compare_exchange(V& low, V& high, V a, V b) {
    if constexpr (kSelects) low = a > b ? b : a, high = a > b ? a : b;
    else low = minimum(a, b), high = maximum(a, b);
  }

  // The first step of a bitonic merge of runs that fill `Lanes` lanes between them.
  template <int Lanes, int... I> OPS_INLINE void compare_mirrored(V& a, V& b, Indices<I...>) {
    V low, high;
    compare_exchange(low, high, a, shuffle<(I ^ (Lanes - 1))...>(b, b));
    a = shuffle<(I & Lanes / 2 ? I + N : I)...>(low, high);
    b = shuffle<((I ^ (Lanes - 1)) + (I & Lanes / 2 ? N : 0))...>(low, high);
  }

  // Batcher's odd-even merge sort, of each lane across the vectors.
  template <int Vectors> OPS_INLINE void sort_columns(V* v) {
    OPS_EACH (p, __builtin_ctz(Vectors))
      OPS_EACH (q, p + 1)
        OPS_EACH (i, Vectors) {
          const int run = 1 << p, gap = run >> q, j = i + gap;
          if (j < Vectors && i / (2 * run) == j / (2 * run) && bool(i & gap) == (q > 0))
            compare_exchange(v[i], v[j], v[i], v[j]);
        }
  }

  template <int Vectors, int Lanes = 2> OPS_INLINE void merge_columns(V* v) {
    if constexpr (Vectors == 1) v[0] = compare_lanes<Lanes - 1>(v[0], Count<N>{});
    OPS_EACH (i, Vectors / 2) compare_mirrored<Lanes>(v[i], v[Vectors - 1 - i], Count<N>{});
    OPS_EACH (i, Vectors) v[i] = merge_lanes<Lanes / 4>(v[i]);
    OPS_EACH (step, __builtin_ctz(Vectors))
      OPS_EACH (i, Vectors)
        if (const int gap = Vectors / 2 >> step; !(i & gap))
          compare_exchange(v[i], v[i + gap], v[i], v[i + gap]);
    if constexpr (Lanes < N) merge_columns<Vectors, 2 * Lanes>(v);
  }

  // It sorts in column-major order, where most exchanges need no shuffle, and then transposes.
  template <int Vectors> static __attribute__((noinline)) void network(V* keys) {
    V v[Vectors], zipped[Vectors];
    OPS_EACH (i, Vectors) v[i] = keys[i];
    sort_columns<Vectors>(v);
    merge_columns<Vectors>(v);
    OPS_EACH (round, __builtin_ctz(Vectors)) {
      OPS_EACH (i, Vectors / 2) {
        zipped[2 * i] = zip<0>(v[i], v[i + Vectors / 2], Count<N>{});
        zipped[2 * i + 1] = zip<N / 2>(v[i], v[i + Vectors / 2], Count<N>{});
      }
      OPS_EACH (i, Vectors) v[i] = zipped[i];
    }
    OPS_EACH (i, Vectors) keys[i] = v[i];
  }

  template <int Vectors = kLeaf / N> OPS_INLINE void leaf(const K* from, K* to, int count) {
    if constexpr (Vectors > 1)
      if (count <= Vectors / 2 * N) return leaf<Vectors / 2>(from, to, count);
    V v[Vectors];
    OPS_EACH (i, Vectors) {
      const int live = live_count(count - i * N, N);
      v[i] = i < Vectors / 2
                 ? load_bits<V>((const char*)(from + i * N), Full{})
                 : padded(load_bits<V>((const char*)(from + i * N), live), splat<V>(kMaxKey), live);
    }
    network<Vectors>(v);
    OPS_EACH (i, Vectors / 2) store_bits((char*)(to + i * N), v[i], Full{});
    for (int i = Vectors / 2; i < Vectors; i++)
      store_bits((char*)(to + i * N), v[i], live_count(count - i * N, N));
  }

#if defined(__AVX512F__)
  // Moves the lanes below `pivot` to the front. Returns how many.
  OPS_INLINE int partition_lanes(V& v, K pivot) {
    u16 is_below;
    V others;
    OPS_ASM(V, "vpcmpgtd %1, %2, %0", "vpcmpgtq %1, %2, %0", "=Yk"(is_below) : "v"(v),
            "v"(splat<V>(pivot)));
    OPS_ASM(V, "vpcompressd %1, %0%{%2%}", "vpcompressq %1, %0%{%2%}", "=v"(others) : "v"(v),
            "Yk"(u16(~is_below)), "0"(v));
    OPS_ASM(V, "vpcompressd %1, %0%{%2%}", "vpcompressq %1, %0%{%2%}", "=v"(v) : "v"(v),
            "Yk"(is_below), "0"(reversed(others)));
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

  template <int Vectors> OPS_INLINE K median_of_samples(const K* keys, i64 count) {
    V samples[Vectors];
    const i64 step = count / (Vectors * N);
    OPS_EACH (i, Vectors)
      OPS_EACH (lane, N) samples[i][lane] = keys[step / 2 + (i * N + lane) * step];
    network<Vectors>(samples);
    return samples[Vectors / 2][Vectors > 1 ? 0 : N / 2];
  }

  static K median(const K* keys, i64 count) {
    return count < 2048 ? median_of_samples<(N < 8 ? 2 : 1)>(keys, count)
                        : median_of_samples<4>(keys, count);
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
