// Scatter, sort, searchsorted and compress, each on one line at a time. The runtime's lines.h loops
// over the lines, and ir/indexed.py says what each does.
#pragma once
#include "sort.h"

namespace opsmith::routines {

template <class T> OPS_INLINE T read(const char* from) {
  T x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}
template <class T> OPS_INLINE void write(char* to, T x) { __builtin_memcpy(to, &x, sizeof x); }

enum Combination { kReplace, kAdd, kMultiply, kMinimum, kMaximum };

template <Combination How, class V> OPS_INLINE V combined_lanes(V old, V x) {
  if constexpr (How == kReplace) return x;
  else if constexpr (How == kAdd) return add(old, x);
  else if constexpr (How == kMultiply) return multiply(old, x);
  else if constexpr (How == kMinimum) return minimum(old, x);
  else return maximum(old, x);
}

// The type of lane in which elements of a storage type move and combine.
template <class T> T lane_of(T);
template <class T> T lane_of(Complex<T>);
u8 lane_of(Bool);

template <Combination How, class T> OPS_INLINE T combined(T old, T x) {
  if constexpr (How == kReplace) {
    return x;
  } else {
    using V = Narrowest<T>;
    using Wrapping = Elem<decltype(wrapping(V{}))>;
    if constexpr (How == kAdd) return Wrapping(old) + Wrapping(x);
    else if constexpr (How == kMultiply) return 1u * Wrapping(old) * Wrapping(x);
    else return combined_lanes<How>(splat<V>(old), splat<V>(x))[0];
  }
}
template <Combination How> OPS_INLINE Bool combined(Bool old, Bool x) {
  if constexpr (How == kReplace) return x;
  else return {How == kAdd || How == kMaximum ? old.bits || x.bits : old.bits && x.bits};
}
template <Combination How, class T> OPS_INLINE Complex<T> combined(Complex<T> old, Complex<T> x) {
  return {combined<How>(old.real, x.real), combined<How>(old.imag, x.imag)};
}

// Its operands are the indices, the values and the result.
template <class T, Combination How, bool Wraps = true> struct Scatter {
  OPS_INLINE bool is_in_range(i64& index, u64 length) {
    return !OPS_UNLIKELY(u64(index) >= length) || u64(index += Wraps * length) < length;
  }

  OPS_INLINE int each(const Line& line, i64 index_step, i64 value_step, i64 step, i64 stride) {
    const char *indices = line.data[0], *values = line.data[1];
    char* result = line.data[2];
    const i64 length = line.length, count = line.count;
#pragma GCC unroll 4
    for (i64 i = 0; i < count; i++) {
      i64 index = read<i64>(indices + i * index_step);
      if (!is_in_range(index, length)) return 1;
      char* to = result + i * step + index * stride;
      write(to, combined<How>(read<T>(to), read<T>(values + i * value_step)));
    }
    return 0;
  }

  // A contiguous slice, which has one index.
  static int slice(const Line& line) {
    i64 index = read<i64>(line.data[0]);
    if (!is_in_range(index, line.length)) return 1;
    char* const to = line.data[2] + index * line.stride;
    const char* const from = line.data[1];
    using Lane = decltype(lane_of(T{}));
    using V = Vec<Lane, kVectorBytes / sizeof(Lane)>;
    auto step = [&](i64 at, auto count) __attribute__((always_inline)) {
      const V old = How == kReplace ? V{} : load_bits<V>(to + at, count);
      store_bits(to + at, combined_lanes<How>(old, load_bits<V>(from + at, count)), count);
    };
    const i64 bytes = line.count * sizeof(T);
    i64 at = 0;
    for (; at + kVectorBytes <= bytes; at += kVectorBytes) step(at, Full{});
    if (at < bytes) step(at, int((bytes - at) / sizeof(Lane)));
    return 0;
  }

  static int run(const Line& line) {
    const auto [index_step, value_step, step] = line.strides;
    constexpr i64 size = sizeof(T);
    if (index_step == 8 && step == 0 && line.stride == size)
      return value_step == size ? each(line, 8, size, 0, size) : each(line, 8, value_step, 0, size);
    if constexpr (How == kReplace || !__is_same(T, Bool))
      if (index_step == 0 && value_step == size && step == size) return slice(line);
    return each(line, index_step, value_step, step, line.stride);
  }

  static constexpr Routine kRoutine{.run = run, .order = Routine::kInOrder, .cost = 2};
};

// A sort key: a signed integer that compares as the element does, with NaN last.
template <class T> struct Key {
  using K = typename Ints<sizeof(T) == 8 ? 8 : 4>::Signed;
  static constexpr K kMaxKey = Quicksort<K>::kMaxKey;
  static constexpr bool kFloat = kIsFloat<Narrowest<T>>,
                        kUnsigned = sizeof(T) == sizeof(K) && !kIsSigned<Narrowest<T>>;

  // From an element's bits to its key, or back. It takes a vector too.
  template <class B> OPS_INLINE B flipped(B bits) {
    if constexpr (kFloat) return bits < 0 ? bits ^ kMaxKey : bits;
    else return kUnsigned ? bits ^ ~kMaxKey : bits;
  }
};

// A line's `length` is how many positions of the sorted line it wants, and its `stride` the first.
// With Partitions, the result has all the others too.
template <class T, bool IsArgsort, bool Descends, bool Partitions> struct Sort {
  using K = typename Key<T>::K;
  using Raw = decltype(T() + 0);  // a narrow integer is its own key
  static constexpr int N = kVectorBytes / sizeof(K);
  using V = Vec<K, N>;
  static constexpr K kMaxKey = Key<T>::kMaxKey;

  // Turns elements into keys, or back, a vector at a time. An argsort's -0.0 becomes 0.0.
  template <bool Inverse> static void convert(char* to, const char* from, i64 count) {
    auto step = [&](i64 i, auto lanes) __attribute__((always_inline)) {
      V key = load_bits<V>(from + i * sizeof(K), lanes);
      if (Inverse && Descends) key = ~key;
      if constexpr (sizeof(T) == sizeof(K)) {
        const auto x = IsArgsort ? (Vec<T, N>)key + T(0) : (Vec<T, N>)key;
        key = Key<T>::flipped((V)x);
        if (!Inverse) key = x != x ? splat<V>(kMaxKey) : key;
      }
      store_bits(to + i * sizeof(K), !Inverse && Descends ? ~key : key, lanes);
    };
    i64 i = 0;
    for (; i + N <= count; i += N) step(i, Full{});
    if (i < count) step(i, int(count - i));
  }

  static void read_keys(const Line& given, K* keys) {
    const Line line = given;
    const bool is_dense = sizeof(T) == sizeof(K) && line.strides[0] == sizeof(T);
    const i64 gathered = is_dense ? 0 : line.count;
#pragma GCC unroll 4
    for (i64 i = 0; i < gathered; i++)
      write<Raw>((char*)(keys + i), read<T>(line.data[0] + i * line.strides[0]));
    convert<false>((char*)keys, is_dense ? line.data[0] : (char*)keys, line.count);
  }

  static int sort(const Line& given) {
    const Line line = given;
    K* keys = (K*)line.scratch;
    read_keys(given, keys);
    Quicksort<K>::select(keys, keys + line.count, line.count, line.stride,
                         line.stride + line.length);
    const i64 count = Partitions ? line.count : line.length;
    keys += Partitions ? 0 : line.stride;
    const bool is_dense = sizeof(T) == sizeof(K) && line.strides[1] == sizeof(T);
    convert<true>(is_dense ? line.data[1] : (char*)keys, (char*)keys, count);
    if (is_dense) return 0;
#pragma GCC unroll 4
    for (i64 i = 0; i < count; i++)
      write<T>(line.data[1] + i * line.strides[1], read<Raw>((char*)(keys + i)));
    return 0;
  }

  // A stable argsort by a plain sort. Each item's low `bits` hold an index, and as much of its key
  // as fits goes above them. Each run of ties is then sorted by the rest of the key. Only positions
  // [begin, end) need to come out right.
  static void sort_indices(const K* keys, i64* items, i64* scratch, i64 count, int bits, i64 begin,
                           i64 end) {
    const i64 mask = (i64(1) << bits) - 1;
    i64 low = Quicksort<i64>::kMaxKey, high = ~low;
    for (i64 i = 0; i < count; i++) {
      const i64 key = scratch[i] = keys[items[i] & mask];
      low = key < low ? key : low;
      high = key > high ? key : high;
    }
    if (low >= high) return;
    const int excess = bits + 1 - __builtin_clzll(u64(high) - u64(low)),
              shift = excess > 0 ? excess : 0;
    for (i64 i = 0; i < count; i++)
      items[i] = (u64(scratch[i]) - u64(low)) >> shift << bits | (items[i] & mask);
    Quicksort<i64>::select(items, scratch, count, shift ? 0 : begin, shift ? count : end);
    for (i64 first = 0, last; shift && first < count; first = last) {
      for (last = first + 1; last < count && (items[last] ^ items[first]) <= mask;) last++;
      if (last - first > 1)
        sort_indices(keys, items + first, scratch, last - first, bits, 0, last - first);
    }
  }

  // For top-k: lists the indices of a few more than the `wanted` least keys, or with `flip` of all
  // ones the greatest, and returns how many. The keys are dealt into groups. At least `wanted` keys
  // are no greater than the `wanted`-th of the groups' minima.
  static i64 shortlist(const K* keys, i64 count, i64 wanted, i64 groups, K flip, i64* items) {
    K* const minima = (K*)items;
    for (i64 first = 0; first < groups; first += N) {
      V least = splat<V>(kMaxKey);
      for (i64 i = first; i + N <= count; i += groups)
        least = minimum(least, load_bits<V>((const char*)(keys + i), Full{}) ^ flip);
      store_bits((char*)(minima + first), least, Full{});
    }
    Quicksort<K>::select(minima, minima + groups, groups, wanted - 1, wanted);
    const K bound = read<K>((const char*)(minima + wanted - 1));
    asm("" ::: "memory");  // `items` now takes the place of the minima
    i64 found = 0;
    for (i64 i = 0; i < count; i += N) {
      const int lanes = live_count(count - i, N);
      if (lanes == N && !any((load_bits<V>((const char*)(keys + i), Full{}) ^ flip) <= bound))
        continue;
      for (i64 own = i; own < i + lanes; own++)
        items[found] = own, found += (keys[own] ^ flip) <= bound;
    }
    return found;
  }

  static int argsort(const Line& given) {
    const Line line = given;
    i64 *items = (i64*)line.scratch, *scratch = items + line.count;
    K* const keys = (K*)(scratch + line.count);
    read_keys(given, keys);
    const int bits = 64 - __builtin_clzll(line.count);
    const i64 groups = (3 * line.length + N - 1) / N * N;
    i64 count = line.count, first = line.stride;
    if (!Partitions && 2 * groups <= count && (first == 0 || first + line.length == count)) {
      count = shortlist(keys, count, line.length, groups, first ? ~K{} : 0, items);
      first = first ? count - line.length : 0;
    } else {
      for (i64 i = 0; i < count; i++) items[i] = i;
    }
    sort_indices(keys, items, scratch, count, bits, first, first + line.length);
    items += Partitions ? 0 : first;
    for (i64 i = 0; i < (Partitions ? line.count : line.length); i++)
      write(line.data[1] + i * line.strides[1], items[i] & ((i64(1) << bits) - 1));
    return 0;
  }

  // For a whole line of keys of one byte.
  static int counting_sort(const Line& given) {
    const Line line = given;
    constexpr u8 kFlipped = (T(-1) < 0) * 128 ^ Descends * 255;
    auto key = [&](i64 i) { return read<u8>(line.data[0] + i * line.strides[0]) ^ kFlipped; };
    i64 starts[257] = {};
    for (i64 i = 0; i < line.count; i++) starts[key(i) + 1]++;
    for (int byte = 0; byte < 256; byte++) starts[byte + 1] += starts[byte];
    for (i64 i = 0; IsArgsort && i < line.count; i++)
      write(line.data[1] + starts[key(i)]++ * line.strides[1], i);
    for (int byte = 0; !IsArgsort && byte < 256; byte++)
      for (i64 i = starts[byte]; i < starts[byte + 1]; i++)
        write<u8>(line.data[1] + i * line.strides[1], byte ^ kFlipped);
    return 0;
  }

  static int run(const Line& line) {
    if (!Partitions && line.length == 0) return 0;
    if constexpr (sizeof(T) == 1)
      if (line.count >= (IsArgsort ? 64 : 2048) && (Partitions || line.length == line.count))
        return counting_sort(line);
    if constexpr (IsArgsort) return argsort(line);
    else return sort(line);
  }

  static constexpr Routine kRoutine{.run = run,
                                    .order = Routine::kWholeLines,
                                    .cost = 15,
                                    .scratch = IsArgsort ? 16 + sizeof(K) : 2 * sizeof(K)};
};

// Branchless binary searches. Eight advance together, so that their cache misses overlap.
template <class T, bool RightSide> struct Search {
  OPS_INLINE bool is_less(T a, T b) { return (a < b) | ((b != b) & (a == a)); }

  template <int N> OPS_INLINE void find(const Line& line, i64 first) {
    T x[N];
    i64 at[N] = {};
    auto is_past = [&](int k, i64 index) {
      const T item = read<T>(line.data[0] + index * line.stride);
      return RightSide ? !is_less(x[k], item) : is_less(item, x[k]);
    };
    OPS_EACH (k, N) x[k] = read<T>(line.data[1] + (first + k) * line.strides[1]);
    for (i64 rest = line.length; rest > 1; rest -= rest / 2)
      OPS_EACH (k, N) at[k] += -i64(is_past(k, at[k] + rest / 2)) & rest / 2;
    OPS_EACH (k, N)
      write<i64>(line.data[2] + (first + k) * line.strides[2],
                 at[k] + (line.length && is_past(k, at[k])));
  }

  static int run(const Line& given) {
    const Line line = given;
    i64 i = 0;
    for (; i + 8 <= line.count; i += 8) find<8>(line, i);
    for (; i < line.count; i++) find<1>(line, i);
    return 0;
  }

  static constexpr Routine kRoutine{.run = run, .order = Routine::kAnyOrder, .cost = 30};
};

template <class T> struct Compress {
  // For each mask of eight bits, the positions of those that are set.
  struct Positions {
    char of[256][8] = {};
    constexpr Positions() {
      for (int mask = 0; mask < 256; mask++)
        for (int bit = 0, found = 0; bit < 8; bit++)
          if (mask >> bit & 1) of[mask][found++] = bit;
    }
  };

  static int run(const Line& given) {
    const Line line = given;
    i64 i = 0, found = 0;
    // Eight bytes of the mask pick a row of positions. The next store overwrites those to spare.
    static constexpr Positions kPositions;
    const bool is_dense = line.strides[0] == 1 && line.stride == sizeof(i64);
    for (; is_dense && i + 8 <= line.count && found + 8 <= line.length; i += 8) {
      constexpr u64 kOnes = 0x0101010101010101, kLow = 0x7f * kOnes;
      const u64 bytes = read<u64>(line.data[0] + i),
                ones = (((bytes & kLow) + kLow) | bytes) >> 7 & kOnes;
      const char* row = kPositions.of[ones * 0x0102040810204080 >> 56];
      constexpr int N = kVectorBytes / sizeof(i64);
      OPS_EACH (part, 8 / N)
        store_bits(line.data[1] + (found + part * N) * sizeof(i64),
                   lanes_as<Vec<i64, N>>(load_bits<Vec<u8, N>>(row + part * N, Full{})) + i,
                   Full{});
      found += ones * kOnes >> 56;
    }
    for (; i < line.count && found < line.length; i++) {
      write(line.data[1] + found * line.stride, i);
      found += line.data[0][i * line.strides[0]] != 0;
    }
    return 0;
  }

  static constexpr Routine kRoutine{.run = run, .order = Routine::kWholeLines, .cost = 1};
};

}  // namespace opsmith::routines
