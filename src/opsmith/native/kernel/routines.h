// The kernels that are written by hand. ir/indexed.py says what each does.
#pragma once
#include "arithmetic.h"

namespace opsmith::routines {

template <class T> OPS_INLINE T read(const char* from) {
  T x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}
template <class T> OPS_INLINE void write(char* to, T x) { __builtin_memcpy(to, &x, sizeof x); }

enum Combination { kReplace, kAdd, kMultiply, kMinimum, kMaximum };

template <Combination How, class T> OPS_INLINE T combined(T old, T x) {
  using V = Narrowest<T>;
  using Wrapping = Elem<decltype(wrapping(V{}))>;
  if constexpr (How == kReplace) return x;
  else if constexpr (How == kAdd) return Wrapping(old) + Wrapping(x);
  else if constexpr (How == kMultiply) return 1u * Wrapping(old) * Wrapping(x);
  else if constexpr (How == kMinimum) return minimum(splat<V>(old), splat<V>(x))[0];
  else return maximum(splat<V>(old), splat<V>(x))[0];
}
template <Combination How> OPS_INLINE Bool combined(Bool old, Bool x) {
  if constexpr (How == kReplace) return x;
  else return {How == kAdd || How == kMaximum ? old.bits || x.bits : old.bits && x.bits};
}
template <Combination How, class T> OPS_INLINE Complex<T> combined(Complex<T> old, Complex<T> x) {
  return {combined<How>(old.real, x.real), combined<How>(old.imag, x.imag)};
}

// Its operands are the indices, the values and the result.
template <class T, Combination How> struct Scatter {
  OPS_INLINE int each(const Line& line, i64 index_step, i64 value_step, i64 step, i64 stride) {
    const char *indices = line.data[0], *values = line.data[1];
    char* result = line.data[2];
    const i64 length = line.length, count = line.count;
#pragma GCC unroll 4
    for (i64 i = 0; i < count; i++) {
      i64 index = read<i64>(indices + i * index_step);
      if (OPS_UNLIKELY(u64(index) >= u64(length)) && u64(index += u64(length)) >= u64(length))
        return 1;
      char* to = result + i * step + index * stride;
      write(to, combined<How>(read<T>(to), read<T>(values + i * value_step)));
    }
    return 0;
  }

  static int run(const Line& line) {
    const auto [index_step, value_step, step] = line.strides;
    constexpr i64 size = sizeof(T);
    if (index_step == 8 && step == 0 && line.stride == size)
      return value_step == size ? each(line, 8, size, 0, size) : each(line, 8, value_step, 0, size);
    if (index_step == 0 && value_step == size && step == size)
      return each(line, 0, size, size, line.stride);
    return each(line, index_step, value_step, step, line.stride);
  }

  static constexpr Routine kRoutine{run, Routine::kInOrder, 2, 0};
};

// An unsigned integer that is in the same order as the elements, with NaN last.
template <class T> struct Key {
  using U = typename Ints<sizeof(T)>::Unsigned;
  static constexpr U kTop = U(1) << (8 * sizeof(T) - 1);
  static constexpr bool kFloat = kIsFloat<Narrowest<T>>, kSigned = kIsSigned<Narrowest<T>>;

  OPS_INLINE U of(T x) {
    const U bits = __builtin_bit_cast(U, x);
    if constexpr (kFloat) return x != x ? ~U(0) : bits ^ (-(bits >> (8 * sizeof(T) - 1)) | kTop);
    else return bits ^ (kSigned ? kTop : 0);
  }
  OPS_INLINE T back(U key) {
    const U flipped = kFloat && !(key & kTop) ? ~U(0) : kSigned ? kTop : 0;
    return __builtin_bit_cast(T, U(key ^ flipped));
  }
};

template <class U, bool Placed> struct Item {
  U key;
};
template <class U> struct Item<U, true> {
  U key;
  i64 place;
};

template <class I> OPS_INLINE void sort_few(I* items, i64 count) {
  for (i64 i = 1; i < count; i++) {
    const I item = items[i];
    i64 at = i;
    for (; at > 0 && item.key < items[at - 1].key; at--) items[at] = items[at - 1];
    items[at] = item;
  }
}

// A radix sort by just enough of the leading bits that differ, and then of each run of ties.
template <class I> static void sort_items(I* items, I* spare, i64 count) {
  constexpr int kFew = 24;
  if (count <= kFew) return sort_few(items, count);
  u64 differing = 0;
  for (i64 i = 0; i < count; i++) differing |= items[i].key ^ items[0].key;
  if (!differing) return;
  const int width = count < 2048 ? 8 : 11, passes = count < 64 ? 2 : 3;
  const int top = 64 - __builtin_clzll(differing);
  const int low = top > width * passes ? top - width * passes : 0;
  I *from = items, *to = spare;
  for (int shift = low; shift < top; shift += width) {
    i64 starts[1 << 11];
    const int mask = (1 << width) - 1;
    __builtin_memset(starts, 0, sizeof(i64) << width);
    for (i64 i = 0; i < count; i++) starts[from[i].key >> shift & mask]++;
    for (i64 digit = 0, total = 0; digit <= mask; digit++) {
      total += starts[digit];
      starts[digit] = total - starts[digit];
    }
    for (i64 i = 0; i < count; i++) to[starts[from[i].key >> shift & mask]++] = from[i];
    I* done = to;
    to = from;
    from = done;
  }
  if (from != items) __builtin_memcpy(items, from, count * sizeof(I));
  for (i64 first = 0, end; low && first < count; first = end) {
    for (end = first + 1; end < count && !((items[end].key ^ items[first].key) >> low);) end++;
    if (end - first > kFew) sort_items(items + first, spare, end - first);
    else sort_few(items + first, end - first);
  }
}

template <class T, bool GivesOrder> struct Sort {
  using I = Item<typename Key<T>::U, GivesOrder>;

  static int run(const Line& line) {
    I* items = (I*)line.scratch;
    for (i64 i = 0; i < line.count; i++) {
      const T x = read<T>(line.data[0] + i * line.strides[0]);
      if constexpr (GivesOrder) items[i] = {Key<T>::of(x + T(0)), i};  // the zeros are equal
      else items[i] = {Key<T>::of(x)};
    }
    sort_items(items, items + line.count, line.count);
    for (i64 i = 0; i < line.count; i++) {
      char* to = line.data[1] + i * line.strides[1];
      if constexpr (GivesOrder) write(to, items[i].place);
      else write(to, Key<T>::back(items[i].key));
    }
    return 0;
  }

  static constexpr Routine kRoutine{run, Routine::kWholeLines, 30, 2 * sizeof(I)};
};

// Several searches advance together, so that each waits for memory while the others do.
template <class T, bool AfterEquals> struct Search {
  OPS_INLINE bool is_less(T a, T b) { return (a < b) | ((b != b) & (a == a)); }

  template <int N> OPS_INLINE void find(const Line& line, i64 first) {
    T x[N];
    i64 at[N] = {};
    auto is_past = [&](int k, i64 place) {
      const T item = read<T>(line.data[0] + place * line.stride);
      return AfterEquals ? !is_less(x[k], item) : is_less(item, x[k]);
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

  static constexpr Routine kRoutine{run, Routine::kAnyOrder, 30, 0};
};

template <class T> struct Compress {
  static int run(const Line& given) {
    const Line line = given;
    for (i64 i = 0, found = 0; i < line.count && found < line.length; i++) {
      write(line.data[1] + found * line.stride, i);
      found += line.data[0][i * line.strides[0]] != 0;
    }
    return 0;
  }

  static constexpr Routine kRoutine{run, Routine::kWholeLines, 1, 0};
};

}  // namespace opsmith::routines
