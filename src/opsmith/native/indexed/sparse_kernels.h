// The loops of a sparse product, which sparse.h drives.
//
// A vector's lanes run along the dimensions after the axis. Where those are too short, they run
// along the axis itself, and each tap is a permutation of two vectors of the old row.
#pragma once
#include "arithmetic.h"

namespace opsmith {

// Lanes `indices` of `a` followed by `b`.
template <class V> OPS_INLINE V permuted(V a, V b, Int<V> indices) {
#if defined(__clang__)
  const Int<V> low = indices & (kLanes<V> - 1);
  return indices & kLanes<V> ? __builtin_shufflevector(b, low) : __builtin_shufflevector(a, low);
#else
  return __builtin_shuffle(a, b, indices);
#endif
}

// `From` and `To` are the storage types, and `T` is that of a lane.
template <class From, class To, class T, Sparse::Combine How> struct SparseKernels {
  static constexpr int N = kVectorBytes / sizeof(T);
  static constexpr bool kHasKeys = How == Sparse::kArgMax;
  static constexpr bool kIsMax = How == Sparse::kMax || kHasKeys;
  static constexpr bool kPools = How == Sparse::kMean || kIsMax;
  using V = Vec<T, N>;
  using I = Int<V>;
  using Entry = Sparse::Entry;

  // An argmax holds a NaN as infinity, and its place p as -1 - p. Of equals, the least key wins.
  struct Acc {
    V value;
    I key;
  };

  OPS_INLINE Acc empty() {
    if constexpr (kIsMax) return {splat<V>(-kInf), (I)(~UInt<V>{} >> 1)};
    else return {V{}, I{}};
  }

  // `factor` has the weights, or for an argmax what the places gain.
  OPS_INLINE Acc combined(Acc acc, Acc x, V factor) {
    if constexpr (How == Sparse::kSum) return {fma(x.value, factor, acc.value), I{}};
    else if constexpr (How == Sparse::kMean) return {acc.value + x.value, I{}};
    else if constexpr (How == Sparse::kMax) return {maximum(acc.value, x.value), I{}};
    else if constexpr (How == Sparse::kCopy) return x;
    else {
      const I key = x.key < 0 ? x.key - (I)factor : x.key + (I)factor;
      const I wins = (x.value > acc.value) | ((x.value == acc.value) & (key < acc.key));
      return {wins ? x.value : acc.value, wins ? key : acc.key};
    }
  }

  OPS_INLINE V factor_of(const Entry& entry, i64 pitch) {
    if constexpr (kHasKeys) return (V)splat<I>(entry.source * pitch);
    else return load_bits<V>((const char*)&entry.weight, One{});
  }

  // A row of the operand, or of the result.
  template <class S> struct Row {
    char* data;

    template <class C> OPS_MEMBER Acc load(i64 at, C count) const {
      if constexpr (How == Sparse::kCopy) {
        return {lanes_as<V>(load_bits<Vec<S, N>>(data + at * sizeof(S), count)), I{}};
      } else {
        const V x = Memory<S, V>::load(data + at * sizeof(S), count);
        if constexpr (kHasKeys) return {x != x ? splat<V>(kInf) : x, x != x};
        else return {x, I{}};
      }
    }
    template <class C> OPS_MEMBER void store(i64 at, Acc x, V divisor, C count) const {
      char* const to = data + at * sizeof(S);
      if constexpr (kHasKeys) store_places(to, x.key < 0 ? ~x.key : x.key, count);
      else if constexpr (How == Sparse::kCopy) store_bits(to, lanes_as<Vec<S, N>>(x.value), count);
      else Memory<S, V>::store(to, How == Sparse::kMean ? x.value / divisor : x.value, count);
    }
  };

  template <class C> OPS_INLINE void store_places(char* to, I places, C count) {
    if constexpr (sizeof(T) == 8) {
      store_bits(to, places, count);
    } else {
      // A place is not negative, so its high half is zeros.
      Memory<Complex<T>, Complex<V>>::store(to, {(V)places, V{}}, count);
    }
  }

  // A row between the two axes' passes.
  struct Buffer {
    char *values, *keys;

    template <class C> OPS_MEMBER Acc load(i64 at, C) const {
      return {load_bits<V>(values + at * sizeof(T), Full{}),
              kHasKeys ? load_bits<I>(keys + at * sizeof(T), Full{}) : I{}};
    }
    template <class C> OPS_MEMBER void store(i64 at, Acc x, V, C) const {
      store_bits(values + at * sizeof(T), x.value, Full{});
      if constexpr (kHasKeys) store_bits(keys + at * sizeof(T), x.key, Full{});
    }
  };

  // Combines the runs of `length` elements that some entries name, into the run at `at`.
  template <class Source, class Target>
  OPS_INLINE void runs(Source from, Target to, i64 at, i64 length, const Entry* first,
                       const Entry* last, i64 pitch, V divisor) {
    auto step = [&](i64 i, auto vectors, auto count) __attribute__((always_inline)) {
      constexpr int kVectors = sizeof vectors;
      Acc accs[kVectors];
      OPS_EACH (k, kVectors) accs[k] = empty();
      for (const Entry* entry = first; entry < last; entry++) {
        const V factor = factor_of(*entry, pitch);
        const i64 source = entry->source * length + i;
        OPS_EACH (k, kVectors)
          accs[k] = combined(accs[k], from.load(source + k * N, count), factor);
      }
      OPS_EACH (k, kVectors) to.store(at + i + k * N, accs[k], divisor, count);
    };
    i64 i = 0;
    for (; i + 4 * N <= length; i += 4 * N) step(i, u32{}, Full{});
    for (; i + N <= length; i += N) step(i, u8{}, Full{});
    if (i < length) step(i, u8{}, int(length - i));
  }

  OPS_INLINE V divisor_of(const Entry* first, const Entry* last) {
    return How == Sparse::kMean && first < last ? factor_of(*first, 0) : splat<V>(1);
  }

  // One tap of a vector of the result. A lane whose index is negative has no part in it.
  struct Tap {
    I indices;
    V factor;
  };
  struct Schedule {
    Tap* taps;
    i64 *offsets, *ends;  // of each tap's two vectors in the old row; of each vector's taps
  };

  static Schedule schedule_at(char* memory, i64 capacity) {
    i64* const offsets = (i64*)(memory + capacity * sizeof(Tap));
    return {(Tap*)memory, offsets, offsets + capacity};
  }

  // Each lane takes its entries in their order. A tap serves the lanes whose next entry lies within
  // two vectors of the least. Returns false if that takes more than `capacity` taps.
  static bool plan(const Sparse::Matrix& m, i64 inner, char* memory, i64 capacity) {
    const Schedule schedule = schedule_at(memory, capacity);
    const i64 length = m.count * inner, last = m.size * inner - 2 * N;
    i64 made = 0, target = 0, offset = 0;
    for (i64 start = 0; start < length; start += N) {
      const Entry *next[N], *end[N];
      i64 offsets[N];
      V divisors;
      for (int lane = 0; lane < N; lane++) {
        const bool is_live = start + lane < length;
        next[lane] = m.entries + m.starts[target];
        end[lane] = m.entries + m.starts[target + is_live];
        offsets[lane] = offset;
        divisors[lane] = divisor_of(next[lane], end[lane])[0];
        if (is_live && ++offset == inner) offset = 0, target++;
      }
      for (;; made++) {
        i64 least = -1;
        for (int lane = 0; lane < N; lane++)
          if (next[lane] < end[lane]) {
            const i64 at = next[lane]->source * inner + offsets[lane];
            least = u64(at) < u64(least) ? at : least;
          }
        if (least < 0) break;
        if (made == capacity) return false;
        Tap& tap = schedule.taps[made];
        schedule.offsets[made] = least = least <= last ? least : last > 0 ? last : 0;
        tap = {splat<I>(-1), divisors};
        for (int lane = 0; lane < N; lane++) {
          if (next[lane] == end[lane]) continue;
          const i64 index = next[lane]->source * inner + offsets[lane] - least;
          if (index >= 2 * N) continue;
          tap.indices[lane] = index;
          tap.factor[lane] = factor_of(*next[lane]++, 1)[0];
        }
      }
      schedule.ends[start / N] = made;
    }
    return true;
  }

  // Copies a row whose positions mostly follow on, as in padding.
  OPS_INLINE void copy_segments(const Sparse::Args& a, const char* from, char* to) {
    constexpr i64 size = sizeof(To), lanes = kVectorBytes / size;
    using Bits = Vec<To, lanes>;
    for (const Sparse::Segment* own = a.segments; own->length; to += own++->length * size) {
      const char* const source = from && own->source >= 0 ? from + own->source * size : nullptr;
      auto move = [&](i64 i, auto count) __attribute__((always_inline)) {
        store_bits(to + i * size, source ? load_bits<Bits>(source + i * size, count) : Bits{},
                   count);
      };
      const i64 length = own->length;
      if (length == 1) move(0, One{});
      else if (length < lanes) move(0, int(length));
      else {
        for (i64 i = 0; i + lanes < length; i += lanes) move(i, Full{});
        move(length - lanes, Full{});
      }
    }
  }

  // One position of the result, from `length` adjacent ones. Lanes run along those.
  template <class Source> OPS_INLINE Acc over_window(Source from, i64 first, i64 length) {
    const I lanes = iota<I>(Count<N>{});
    Acc acc = empty();
    auto with = [&](i64 at, auto count) __attribute__((always_inline)) {
      return combined(acc, from.load(at, count), (V)(lanes + Elem<I>(at)));
    };
    for (; length >= N; first += N, length -= N) acc = with(first, Full{});
    if (const int rest = length) {
      const Acc both = with(first, rest);
      acc = {lanes < rest ? both.value : acc.value, lanes < rest ? both.key : acc.key};
    }
    OPS_EACH (round, __builtin_ctz(N)) {
      const I other = lanes ^ Elem<I>(1 << round);
      acc = combined(
          acc, {permuted(acc.value, acc.value, other), permuted(acc.key, acc.key, other)}, V{});
    }
    return acc;
  }

  // The second axis, or the only one. `from` has a whole old row.
  template <class Source>
  OPS_INLINE void along_row(const Sparse::Args& a, Source from, Row<To> to, V divisor) {
    const Sparse::Matrix& m = a.cols;
    if (!a.schedule) {
      for (i64 j = 0; j < m.count; j++) {
        const Entry *first = m.entries + m.starts[j], *last = m.entries + m.starts[j + 1];
        const V own = divisor * divisor_of(first, last);
        if constexpr (kPools)
          if (a.has_windows && first < last) {
            to.store(j, over_window(from, first->source, last - first), own, 1);
            continue;
          }
        runs(from, to, j * a.inner, a.inner, first, last, 1, own);
      }
      return;
    }
    const Schedule schedule = schedule_at(a.schedule, a.capacity);
    const i64 length = m.count * a.inner;
    for (i64 at = 0, t = 0; at < length; at += N) {
      Acc acc = empty();
      V own = splat<V>(1);
      for (const i64 end = schedule.ends[at / N]; t < end; t++) {
        const Tap tap = schedule.taps[t];
        const Acc low = from.load(schedule.offsets[t], Full{}),
                  high = from.load(schedule.offsets[t] + N, Full{});
        const Acc x{permuted(low.value, high.value, tap.indices),
                    permuted(low.key, high.key, tap.indices)};
        const Acc both = combined(acc, x, own = tap.factor);
        acc = {tap.indices < 0 ? acc.value : both.value, tap.indices < 0 ? acc.key : both.key};
      }
      if (at + N <= length) to.store(at, acc, divisor * own, Full{});
      else to.store(at, acc, divisor * own, int(length - at));
    }
  }

  // Items are the rows of the result, over all planes.
  static void run(const Sparse::Args& given, i64 begin, i64 end, char* scratch) {
    const Sparse::Args a = given;
    const i64 old_row = a.cols.size * a.inner, new_row = a.cols.count * a.inner;
    const Buffer buffer{scratch, scratch + a.buffer_bytes};
    // A schedule reads two whole vectors, which may run past a short row, and must not past the
    // last.
    const char* const last_start =
        a.source_end - (a.schedule && old_row < 2 * N) * 2 * N * sizeof(From);
    char* plane = a.source + begin / a.rows.count * a.rows.size * old_row * sizeof(From);
    for (i64 item = begin, i = begin % a.rows.count; item < end; item++) {
      const Entry *first = a.rows.entries + a.rows.starts[i],
                  *last = a.rows.entries + a.rows.starts[i + 1];
      const Row<To> to{a.result + item * new_row * sizeof(To)};
      const V divisor = divisor_of(first, last);
      char* const row = first < last ? plane + first->source * old_row * sizeof(From) : nullptr;
      if (How == Sparse::kCopy && a.segments) {
        if constexpr (How == Sparse::kCopy) copy_segments(a, row, to.data);
      } else if (!a.cols.entries) {
        runs(Row<From>{plane}, to, 0, new_row, first, last, 1, divisor);
      } else if ((a.has_one_axis || How == Sparse::kCopy) && row && row <= last_start) {
        along_row(a, Row<From>{row}, to, divisor);
      } else {
        runs(Row<From>{plane}, buffer, 0, old_row, first, last, a.cols.size, divisor);
        along_row(a, buffer, to, divisor);
      }
      if (++i == a.rows.count) i = 0, plane += a.rows.size * old_row * sizeof(From);
    }
  }

  static constexpr Sparse kSparse{.plan = plan,
                                  .run = run,
                                  .lanes = N,
                                  .lane_size = sizeof(T),
                                  .source_size = sizeof(From),
                                  .copies = How == Sparse::kCopy,
                                  .pools = kPools};
};

}  // namespace opsmith
