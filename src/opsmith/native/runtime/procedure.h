// What a generated procedure uses: scalars, strided rows, and the blocks that it holds.
#pragma once
#include "fold.h"
#include "frame.h"
#include "stack.h"

namespace opsmith {

OPS_INLINE i64 larger(i64 a, i64 b) { return a < b ? b : a; }
OPS_INLINE i64 smaller(i64 a, i64 b) { return b < a ? b : a; }
OPS_INLINE f64 larger(f64 a, f64 b) { return a < b ? b : a; }
OPS_INLINE i64 divided(i64 a, i64 b) { return b <= 0 ? 0 : a / b - (a % b < 0); }
OPS_INLINE f64 divided(f64 a, f64 b) { return b <= 0 ? 0 : a / b; }

template <class T> OPS_INLINE T get(i64 address) {
  T x;
  __builtin_memcpy(&x, (const char*)address, sizeof x);
  return x;
}

template <class T> OPS_INLINE void put(i64 address, T x) {
  __builtin_memcpy((char*)address, &x, sizeof x);
}

// An element of one memory. Its type tells the compiler that no other memory's can be the same.
template <int Memory, class T> struct __attribute__((packed)) Element {
  T value;
};

template <class T> OPS_INLINE f32 get_half(i64 address) {
  return Memory<T, Vec<f32, 4>>::load((const char*)address, One{})[0];
}

template <class T> OPS_INLINE void put_half(i64 address, f32 x) {
  Memory<T, Vec<f32, 4>>::store((char*)address, splat<Vec<f32, 4>>(x), One{});
}

// Integer primitives for one element. They give what their vector forms give.
namespace scalar {

template <class T> OPS_INLINE bool is_known_power_of_two(T b) {
  return __builtin_constant_p(b) && b > 0 && !(b & (b - 1));
}

template <class T> OPS_INLINE T floor_divide(T a, T b) {
  if (is_known_power_of_two(b)) return a >> __builtin_ctzll(b);
  if (b == 0 || (T(-1) < 0 && b == T(-1))) return b ? T(-u64(a)) : 0;
  return a / b - (a % b != 0 && (a % b < 0) != (b < 0));
}

template <class T> OPS_INLINE T remainder(T a, T b) {
  if (is_known_power_of_two(b)) return a & (b - 1);
  // An index that wraps round needs no division.
  if (!__builtin_constant_p(b) && T(-1) < 0 && u64(b) < u64(1) << 61 && u64(a) + b < 3 * u64(b))
    return a < 0 ? a + b : a < b ? a : a - b;
  if (b == 0 || (T(-1) < 0 && b == T(-1))) return 0;
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> OPS_INLINE T bitwise_left_shift(T x, T count) {
  return u64(count) < 8 * sizeof x ? T(u64(x) << count) : 0;
}

template <class T> OPS_INLINE T bitwise_right_shift(T x, T count) {
  return u64(count) < 8 * sizeof x ? x >> count : -T(x < 0);
}

}  // namespace scalar

// `searchsorted` for one number, with no branch on the data. NaN is the greatest.
template <bool RightSide, class T>
OPS_INLINE i64 sorted_position(i64 address, i64 length, i64 stride, T x) {
  // Each halving waits for the one before. A few vectors' comparisons do not.
  if constexpr (sizeof(T) >= 4) {
    constexpr int N = kVectorBytes / sizeof(T);
    using V = Vec<T, N>;
    if (stride == sizeof(T) && length <= 8 * N && x == x) {
      const auto are_past = [&](V items) { return RightSide ? items <= x : items < x; };
      Int<V> counts{};
      i64 at = 0;
      for (; at + N <= length; at += N)
        counts -= are_past(load_bits<V>((char*)address + at * stride, Full{}));
      if (const int rest = length - at)
        counts -= live(are_past(load_bits<V>((char*)address + at * stride, rest)), rest);
      return horizontal_reduce(counts, OPS_FUNCTION(add))[0];
    }
  }
  const auto is_past = [&](i64 index) {
    const T item = get<T>(address + index * stride);
    return x != x ? RightSide || item == item : RightSide ? item <= x : item < x;
  };
  i64 at = 0;
  for (i64 rest = length; rest > 1; rest -= rest / 2) at += -i64(is_past(at + rest / 2)) & rest / 2;
  return at + (length && is_past(at));
}

// Whether an index that is affine in a loop's counter is in range for all of a strip of trips. The
// bound on its step shows that it cannot have wrapped between the two ends.
template <class F> OPS_INLINE bool stays_inside(F index_at, i64 start, i64 stop, i64 length) {
  const u64 first = index_at(start), step = index_at(start + 1) - first, most = u64(1) << 40;
  return first < u64(length) && index_at(stop - 1) < u64(length) && step + most < 2 * most;
}

// The count of a load or a store whose elements are not adjacent.
template <class C> struct Strided {
  i64 stride;
  C count;
};

template <class V, int... I>
OPS_INLINE V gathered(const char* from, i64 stride, int last, Indices<I...>) {
  return V{get<Elem<V>>((i64)from + smaller(I, last) * stride)...};
}

template <class V> OPS_INLINE V load_bits(const char* from, Strided<Full> at) {
  constexpr int n = kLanes<V>;
  if (!__builtin_constant_p(at.stride) || at.stride != -kSize<V>)
    return gathered<V>(from, at.stride, n - 1, Count<n>{});
  const V backwards = load_bits<V>(from + (n - 1) * at.stride, Full{});
  return take<n - 1, -1>(backwards, backwards, Count<n>{});
}

template <class V> OPS_INLINE V load_bits(const char* from, Strided<int> at) {
  return gathered<V>(from, at.stride, at.count - 1, Count<kLanes<V>>{});
}

template <class V> OPS_INLINE void store_bits(char* to, V v, Strided<Full> at) {
  OPS_EACH (i, kLanes<V>) put((i64)to + i * at.stride, v[i]);
}

template <class V> OPS_INLINE void store_bits(char* to, V v, Strided<int> at) {
  for (int i = 0; i < at.count; i++) put((i64)to + i * at.stride, v[i]);
}

// `count` elements of `Size` bytes, which lie `step` apart, by a `Memory`.
template <class M, int Size> OPS_INLINE auto load_lanes(i64 address, i64 step, int count) {
  if (step == Size) return M::load((const char*)address, count);
  if (step == 0) return M::load((const char*)address, One{});
  return M::load((const char*)address, Strided<int>{step, count});
}

// Where an array's elements may lie.
struct Extent {
  i64 first, low, high;
  bool is_empty = false;

  OPS_MEMBER Extent(i64 address, i64 size) : first(address), low(address), high(address + size) {}
  OPS_MEMBER Extent& along(i64 length, i64 stride) {
    (stride < 0 ? low : high) += (length - 1) * stride;
    is_empty |= length == 0;
    return *this;
  }
  OPS_MEMBER bool misses(const Extent& other) const {
    return high <= other.low || other.high <= low || is_empty || other.is_empty;
  }
};

// Whether elements of this size, which start `gap` bytes apart and go on by these strides, never
// meet, as two columns of a matrix do not.
template <int N>
static __attribute__((noinline)) bool interleave(i64 gap, i64 size, const i64 (&strides)[N]) {
  i64 unit = 0;
  for (i64 other : strides)
    for (other = larger(other, -other); other;) {
      const i64 rest = unit % other;
      unit = other;
      other = rest;
    }
  const i64 offset = scalar::remainder(gap, unit);
  return offset >= size && unit - offset >= size;
}

OPS_INLINE Block* shared(Block* block) {
  if (block) __atomic_add_fetch(&block->references, 1, __ATOMIC_RELAXED);
  return block;
}

OPS_INLINE void replace(Frame* frame, Block*& held, Block* block) {
  if (held) frame->release(held);
  held = block;
}

// Not cold: the compiler would take all that follows a first allocation to be cold too.
static __attribute__((noinline)) bool regrow(Frame* frame, Block*& held, i64 bytes) {
  // What grows a little on each trip of a loop must not be allocated on each.
  if (held && held->bytes < bytes) bytes = larger(bytes, held->bytes + held->bytes / 2);
  replace(frame, held, nullptr);
  return (held = frame->allocate(bytes));
}

// A loop's next trip takes the same block, unless something still refers to it.
OPS_INLINE bool renew(Frame* frame, Block*& held, i64 bytes) {
  return (held && held->references == 1 && held->bytes >= bytes) || regrow(frame, held, bytes);
}

// A block this large is never kept for reuse. Its fresh pages take no memory until they are
// written.
OPS_INLINE bool renew_as_zeros(Frame* frame, Block*& held, i64 bytes) {
  if (bytes > 128 << 20) {
    replace(frame, held, nullptr);
    return (held = frame->allocate_zeros(bytes));
  }
  return renew(frame, held, bytes) && __builtin_memset(held->data, 0, bytes);
}

// An array that a `RuntimeCall` takes or gives.
template <int Rank> struct Part {
  Block* block;
  i64 address, shape[Rank + !Rank], strides[Rank + !Rank];
};

template <int N> struct Held {
  Frame* frame;
  Block* blocks[N] = {};

  __attribute__((noinline)) ~Held() {
    for (Block*& block : blocks) replace(frame, block, nullptr);
  }
};

template <> struct Held<0> {
  Frame* frame;
  Block** blocks = nullptr;
};

// A long loop looks for Ctrl-C after this many trips.
constexpr i64 kStrip = 1 << 20;
constexpr i64 kChunks = 256;

// Ends a recursion before the stack does, and looks for Ctrl-C in it.
struct CallWatch {
  i64 lowest = lowest_frame(), budget = kStrip;

  OPS_MEMBER int enter(Frame* frame, int too_deep) {
    if (OPS_UNLIKELY((i64)__builtin_frame_address(0) < lowest)) return too_deep;
    return OPS_UNLIKELY(!(--budget & (kStrip - 1))) ? frame->poll(frame) : 0;
  }
};

// A parallel loop's chunks. With sums they follow from its length alone, and so do the sums' bits.
struct Cut {
  i64 trips, chunks;
  f64 cost;
  bool spreads;

  // A few long trips do better to give the threads to their kernels.
  OPS_MEMBER Cut(const Frame* frame, i64 trips, f64 cost, bool is_asked, bool has_sums)
      : trips(trips), cost(cost) {
    spreads = frame->threads > 1 && cost > 15000 && trips >= (is_asked ? 2 : 4 * frame->threads);
    const i64 most = has_sums ? trips / 64 + 64 : spreads ? 16 * frame->threads : 1;
    chunks = smaller(trips, smaller(most, kChunks));
  }

  OPS_MEMBER i64 start(i64 chunk) const {
    return chunk == chunks ? trips : chunk ? trips * chunk / chunks : 0;
  }

  // In a copy, what the work captured can stay in registers.
  template <class F>
  __attribute__((noinline)) static int one(const void* work, Frame* frame, i64 chunk) {
    return F(*(const F*)work)(frame, chunk);
  }

  template <class F> OPS_MEMBER int run(Frame* frame, const F& work) const {
    if (spreads) return frame->spread(frame, one<F>, &work, chunks, cost);
    for (i64 chunk = 0; chunk < chunks; chunk++)
      if (const int status = one<F>(&work, frame, chunk)) return status;
    return 0;
  }
};

}  // namespace opsmith
