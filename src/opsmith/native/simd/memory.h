// Loads and stores. Each takes the count of live (active) lanes, and touches no byte beyond them. A
// tag in place of that count picks another kind of access.
#pragma once
#include "vector.h"

namespace opsmith {

// A whole vector. The count of a partial one is an int.
struct Full {};
// A broadcast load of one element, or a store of the first lane.
struct One {};
// A whole, aligned store that bypasses the cache if it is `on`.
struct NonTemporal {
  bool on;
};

template <class V> OPS_INLINE V load_bits(const char* from, Full) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V> OPS_INLINE V load_bits(const char* from, One) {
  Elem<V> x;
  __builtin_memcpy(&x, from, sizeof x);
  return splat<V>(x);
}

// A gather from a table.
template <class I> struct AtIndices {
  I indices;
};
template <class I> OPS_INLINE AtIndices<I> at_indices(I indices) { return {indices}; }

template <class V, class I> OPS_INLINE V load_bits(const char* table, AtIndices<I> at) {
  V v;
  OPS_EACH (i, kLanes<V>) v[i] = ((const Elem<V>*)table)[at.indices[i]];
  return v;
}

template <class V> OPS_INLINE void store_bits(char* to, V v, Full) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class V> OPS_INLINE void store_bits(char* to, V v, One) {
  Elem<V> x = v[0];
  __builtin_memcpy(to, &x, sizeof x);
}

template <class V> OPS_INLINE void store_bits(char* to, V v, NonTemporal nontemporal) {
#if defined(__AVX2__)
  if constexpr (sizeof(V) >= 16)
    if (OPS_UNLIKELY(nontemporal.on)) {
      asm("vmovntps %1, %0" : "=m"(*(V*)to) : "v"(v));
      return;
    }
#endif
  store_bits(to, v, Full{});
}

// Prefetches 2 kB ahead: the hardware is slow to cross a page, and to feed loads that straddle
// cache lines. `at` is vector Index of an unrolled body, and only one in each line prefetches.
template <int Index, int Bytes> OPS_INLINE void prefetch_ahead(const char* at, Full) {
  if constexpr (Index * Bytes % 64 == 0)
    OPS_EACH (line, (Bytes + 63) / 64) __builtin_prefetch(at + 2048 + 64 * line);
}

template <int Index, int Bytes>
OPS_INLINE void prefetch_ahead(const char* at, NonTemporal nontemporal) {
  if (!OPS_UNLIKELY(nontemporal.on)) prefetch_ahead<Index, Bytes>(at, Full{});
}

template <int Bytes> OPS_INLINE void prefetch_lines(const char* at) {
  OPS_EACH (line, (Bytes + 63) / 64) __builtin_prefetch(at + 64 * line, 0, 2);
}

template <int Bytes> OPS_INLINE void prefetch_on(const char*& at) {
  prefetch_lines<Bytes>(at);
  at += Bytes;
}

// Orders non-temporal stores before whatever tells another thread that they are done.
OPS_INLINE void store_fence(NonTemporal nontemporal) {
#if defined(__AVX2__)
  if (nontemporal.on) asm volatile("sfence" ::: "memory");
#endif
}

#if defined(__AVX512F__)
OPS_INLINE u64 low_bits(int count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

template <class V> OPS_INLINE V load_bits(const char* from, int count) {
  decltype(in_register(V{})) v;
  u64 live = low_bits(count * kSize<V>);
  asm volatile("vmovdqu8 (%1), %0%{%2%}%{z%}" : "=v"(v) : "r"(from), "Yk"(live) : "memory");
  return resize<kLanes<V>>(v);
}

template <class V> OPS_INLINE void store_bits(char* to, V v, int count) {
  u64 live = low_bits(count * kSize<V>);
  asm volatile("vmovdqu8 %1, (%0)%{%2%}" : : "r"(to), "v"(in_register(v)), "Yk"(live) : "memory");
}
#else
// A partial vector moves in pieces, one for each bit of its size. The branches repeat from row to
// row, so they predict well, and AMD's masked store takes longer than all of them.
template <int Size, int Piece = 4> OPS_INLINE u64 load_word(const char* from, int bytes) {
  if constexpr (Piece < Size) {
    return 0;
  } else {
    typename Ints<Piece>::Unsigned piece;
    u64 rest = load_word<Size, Piece / 2>(from + (bytes & Piece), bytes);
    if (!(bytes & Piece)) return rest;
    __builtin_memcpy(&piece, from, Piece);
    return rest << 8 * Piece | piece;
  }
}

template <int Size, int Piece = 4> OPS_INLINE void store_word(char* to, u64 word, int bytes) {
  if constexpr (Piece >= Size) {
    if (bytes & Piece) {
      __builtin_memcpy(to, &word, Piece);
      to += Piece;
      word >>= 8 * Piece;
    }
    store_word<Size, Piece / 2>(to, word, bytes);
  }
}

using Words = Vec<u64, 2>;

template <int Size> OPS_INLINE Words load_words(const char* from, int bytes) {
  u64 rest = load_word<Size>(from + (bytes & 8), bytes);
  return bytes & 8 ? Words{load_bits<Words>(from, One{})[0], rest} : Words{rest, 0};
}

template <int Size> OPS_INLINE void store_words(char* to, Words words, int bytes) {
  if (bytes & 8) store_bits(to, words, One{});
  store_word<Size>(to + (bytes & 8), bytes & 8 ? words[1] : words[0], bytes);
}

template <class V> OPS_INLINE V load_bits(const char* from, int count) {
#if defined(__AVX2__)
  if constexpr (kSize<V> >= 4 && sizeof(V) >= 16) {
    V v;
    Int<V> live = iota<Int<V>>(Count<kLanes<V>>{}) < count;
    asm volatile("vmaskmovps (%1), %2, %0" : "=x"(v) : "r"(from), "x"(live) : "memory");
    return v;
  }
#endif
  if (count == kLanes<V>) return load_bits<V>(from, Full{});
  const int bytes = count * kSize<V>, half = sizeof(V) > 16 ? bytes & 16 : 0;
  const Words rest = load_words<kSize<V>>(from + half, bytes);
  if constexpr (sizeof(V) <= 16) return resize<kLanes<V>>((decltype(in_register(V{})))rest);
  else
    return (V)(half ? shuffle<0, 1, 2, 3>(load_bits<Words>(from, Full{}), rest)
                    : shuffle<0, 1, 2, 3>(rest, Words{}));
}

template <class V> OPS_INLINE void store_bits(char* to, V v, int count) {
  if (count == kLanes<V>) return store_bits(to, v, Full{});
  const int bytes = count * kSize<V>;
  const auto words = (Vec<u64, sizeof(in_register(v)) / 8>)in_register(v);
  Words rest = resize<2>(words);
  if constexpr (sizeof(V) > 16)
    if (bytes & 16) {
      store_bits(to, rest, Full{});
      to += 16;
      rest = shuffle<2, 3>(words, words);
    }
  store_words<kSize<V>>(to, rest, bytes);
}
#endif

// `mask` without the lanes that hold no element.
template <class M, class C> OPS_INLINE M live(M mask, C) { return mask; }
template <class M> OPS_INLINE M live(M mask, int count) {
  return mask & (iota<M>(Count<kLanes<M>>{}) < Elem<M>(count));
}

template <int N> OPS_INLINE Vec<f32, N> widen(BFloat, Vec<u16, N> bits) {
  return (Vec<f32, N>)(lanes_as<Vec<u32, N>>(bits) << 16);
}

// The upper half of each lane is the nearest bfloat16.
template <class V> OPS_INLINE UInt<V> rounded_upper_half(V x) {
  const auto bits = (UInt<V>)x;
  return x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
}

template <int N> OPS_INLINE Vec<u16, N> narrow(BFloat, Vec<f32, N> x) {
  return lanes_as<Vec<u16, N>>(rounded_upper_half(x) >> 16);
}

// For lanes that are known to hold bfloat16 values.
template <class V, class C> OPS_INLINE void store_exact(char* to, V x, C count) {
  constexpr int n = kLanes<V>;
  if constexpr (sizeof(V) == 64) {  // one permutation of words
    const auto halves = (Vec<u16, 2 * n>)x;
    store_bits(to, resize<n>(take<1, 2>(halves, halves, Count<2 * n>{})), count);
  } else {
    store_bits(to, lanes_as<Vec<u16, n>>((UInt<V>)x >> 16), count);
  }
}

template <int N> OPS_INLINE Vec<f32, N> widen(Half, Vec<u16, N> half) {
  using V = Vec<f32, N>;
#if defined(__F16C__)
  decltype(in_register(V{})) x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(in_register(half)));
  return resize<N>(x);
#else
  auto bits = lanes_as<UInt<V>>(half);
  auto rest = (bits & 0x7fff) << 13;
  V x = (V)(rest + (112 << 23));
  x = (Int<V>)rest < 1 << 23 ? (V)(rest + (113 << 23)) - 0x1p-14f : x;
  x = (Int<V>)rest >= 31 << 23 ? (V)(rest | 255 << 23) : x;
  return flip_sign(x, (bits & 0x8000) << 16);
#endif
}

template <int N> OPS_INLINE Vec<u16, N> narrow(Half, Vec<f32, N> x) {
#if defined(__F16C__)
  decltype(in_register(Vec<u16, N>{})) half;
  asm("vcvtps2ph $8, %1, %0" : "=v"(half) : "v"(in_register(x)));
  return resize<N>(half);
#else
  using U = Vec<u32, N>;
  auto size = magnitude(x);
  U bits = ((U)size - (112 << 23) + 0xfff + ((U)size >> 13 & 1)) >> 13;
  bits =
      size < 0x1p-14f ? (U)(size + 0.5f) - (126 << 23) : bits;  // the addition rounds a subnormal
  bits = size >= 65520.0f ? splat<U>(0x7c00) : bits;
  bits = x != x ? splat<U>(0x7e00) : bits;
  return lanes_as<Vec<u16, N>>(bits | sign_of(x) >> 16);
#endif
}

// How elements stored as T become a value of type V, and back.
template <class T, class V> struct Memory {
  template <class C> OPS_INLINE V load(const char* from, C count) {
    return load_bits<V>(from, count);
  }
  template <class C> OPS_INLINE void store(char* to, V v, C count) { store_bits(to, v, count); }
};

template <class M> struct Memory<Bool, M> {
  using Bytes = Vec<i8, kLanes<M>>;
  template <class C> OPS_INLINE M load(const char* from, C count) {
    return lanes_as<M>(load_bits<Bytes>(from, count)) != 0;
  }
  template <class C> OPS_INLINE void store(char* to, M mask, C count) {
    store_bits(to, lanes_as<Bytes>(mask & 1), count);
  }
};

template <class T, class V> struct HalfMemory {
  static constexpr int N = kLanes<V>;
  template <class C> OPS_INLINE V load(const char* from, C count) {
    return widen<N>(T{}, load_bits<Vec<u16, N>>(from, count));
  }
  template <class C> OPS_INLINE void store(char* to, V v, C count) {
    store_bits(to, narrow<N>(T{}, v), count);
  }
};
template <class V> struct Memory<Half, V> : HalfMemory<Half, V> {};
template <class V> struct Memory<BFloat, V> : HalfMemory<BFloat, V> {};

template <class T, class V> struct Memory<Complex<T>, Complex<V>> {
  static constexpr int N = kLanes<V>;
  template <class C> OPS_INLINE C low(C count) { return count; }
  template <class C> OPS_INLINE C high(C count) { return count; }
  OPS_INLINE int low(int count) { return 2 * count < N ? 2 * count : N; }
  OPS_INLINE int high(int count) { return 2 * count - low(count); }

  template <class C> OPS_INLINE Complex<V> load(const char* from, C count) {
    V a = load_bits<V>(from, low(count)), b = load_bits<V>(from + sizeof(V), high(count));
    return {unzip<0>(a, b, Count<N>{}), unzip<1>(a, b, Count<N>{})};
  }
  template <class C> OPS_INLINE void store(char* to, Complex<V> z, C count) {
    store_bits(to, zip<0>(z.real, z.imag, Count<N>{}), low(count));
    store_bits(to + sizeof(V), zip<N / 2>(z.real, z.imag, Count<N>{}), high(count));
  }
  OPS_INLINE Complex<V> load(const char* from, One one) {
    return {load_bits<V>(from, one), load_bits<V>(from + sizeof(T), one)};
  }
  OPS_INLINE void store(char* to, Complex<V> z, One one) {
    store_bits(to, z.real, one);
    store_bits(to + sizeof(T), z.imag, one);
  }
};

}  // namespace opsmith
