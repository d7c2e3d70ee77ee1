// The primitives that take a few instructions each. Integers wrap.
#pragma once
#include "memory.h"

namespace opsmith {

// Signed overflow is undefined, so integers do their arithmetic unsigned.
template <class V> OPS_INLINE auto wrapping(V x) {
  if constexpr (kIsFloat<V>) return x;
  else return (UInt<V>)x;
}

template <class V> OPS_INLINE V identity(V x) { return x; }
template <class V> OPS_INLINE V add(V a, V b) { return (V)(wrapping(a) + wrapping(b)); }
template <class V> OPS_INLINE V subtract(V a, V b) { return (V)(wrapping(a) - wrapping(b)); }
template <class V> OPS_INLINE V multiply(V a, V b) { return (V)(wrapping(a) * wrapping(b)); }
template <class V> OPS_INLINE V divide(V a, V b) { return a / b; }
template <class V> OPS_INLINE V negative(V x) { return (V)-wrapping(x); }

// Multiplies the low halves of 64-bit lanes, which x86 does in a third of the time.
template <class V> OPS_INLINE V multiply_words(V a, V b) {
#if defined(__AVX2__)
  if constexpr (sizeof(V) >= 16) {
    asm("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return multiply(a & 0xffffffff, b & 0xffffffff);
}

template <class V> OPS_INLINE V abs(V x) {
  if constexpr (kIsFloat<V>) return magnitude(x);
  else return x < 0 ? negative(x) : x;
}

// NaN wins, and -0.0 is less than 0.0. The hardware's min(a, b) and min(b, a) differ only in those
// cases, and then the OR of their bits is the answer.
template <class V> OPS_INLINE V minimum(V a, V b) {
  if constexpr (kIsFloat<V>) return (V)((UInt<V>)at_most(a, b) | (UInt<V>)at_most(b, a));
  else return at_most(a, b);
}

template <class V> OPS_INLINE V maximum(V a, V b) {
  if constexpr (kIsFloat<V>) {
    UInt<V> x = (UInt<V>)at_least(a, b), y = (UInt<V>)at_least(b, a);
    return (V)((x | y) ^ sign_of((V)(x ^ y)));
  } else {
    return at_least(a, b);
  }
}

// maximum(x, 0.0)
template <class V> OPS_INLINE V positive_part(V x) { return (V)((Int<V>)x & ~(x <= 0)); }

template <class V> OPS_INLINE V floor(V x) { return rounded<kDown>(x); }
template <class V> OPS_INLINE V ceil(V x) { return rounded<kUp>(x); }
template <class V> OPS_INLINE V trunc(V x) { return rounded<kTowardZero>(x); }
template <class V> OPS_INLINE V rint(V x) { return rounded<kNearest>(x); }

template <class V> OPS_INLINE Int<V> signbit(V x) { return (Int<V>)x < 0; }
template <class V> OPS_INLINE Int<V> equal(V a, V b) { return a == b; }
template <class V> OPS_INLINE Int<V> not_equal(V a, V b) { return a != b; }
template <class V> OPS_INLINE Int<V> less(V a, V b) { return a < b; }
template <class V> OPS_INLINE Int<V> less_equal(V a, V b) { return a <= b; }

template <class V> OPS_INLINE V bitwise_and(V a, V b) { return a & b; }
template <class V> OPS_INLINE V bitwise_or(V a, V b) { return a | b; }
template <class V> OPS_INLINE V bitwise_xor(V a, V b) { return a ^ b; }
template <class V> OPS_INLINE V bitwise_invert(V x) { return ~x; }

// A count that is negative or at least the width shifts every bit out.
template <class V> OPS_INLINE V bitwise_left_shift(V x, V count) {
  constexpr int last = 8 * kSize<V> - 1;
  return (UInt<V>)count > last ? V{} : (V)((UInt<V>)x << (UInt<V>)(count & last));
}

template <class V> OPS_INLINE V bitwise_right_shift(V x, V count) {
  constexpr int last = 8 * kSize<V> - 1;
  V shifted = x >> (V)at_most((UInt<V>)count, splat<UInt<V>>(last));
  if constexpr (kIsSigned<V>) return shifted;
  else return count > last ? V{} : shifted;
}

template <class V> OPS_INLINE Complex<V> complex(V real, V imag) { return {real, imag}; }
template <class V> OPS_INLINE V real(Complex<V> z) { return z.real; }
template <class V> OPS_INLINE V imag(Complex<V> z) { return z.imag; }

// The first lane of a value that was computed once for the whole call, in every lane.
template <class To, class V> OPS_INLINE To broadcast_first(V x) { return splat<To>(x[0]); }
template <class To, class V> OPS_INLINE To broadcast_first(Complex<V> z) {
  return {broadcast_first<decltype(To::real)>(z.real), broadcast_first<decltype(To::real)>(z.imag)};
}

// Truncates to a signed integer of 32 or 64 bits. Out of range saturates, and NaN is 0.
template <class To, class V> OPS_INLINE To saturate(V x) {
  V limit = splat<V>(kSize<To> == 4 ? 0x1p31 : 0x1p63);
  To largest = (To)(~UInt<To>{} >> 1);
  To result = lanes_as<To>(x < limit ? at_least(x, -limit) : V{});
  return where(x >= limit, largest, result);
}

template <class To, class V> OPS_INLINE To convert(V x) {
  constexpr int n = kLanes<V>;
  if constexpr (!kIsFloat<V> || kIsFloat<To>) {
    return lanes_as<To>(x);
  } else if constexpr (kSize<To> == 8 && !kIsSigned<To>) {
    auto high = x >= splat<V>(0x1p63);
    To low = (To)saturate<Int<To>>(high ? x - splat<V>(0x1p63) : x);
    return where(high, low | u64(1) << 63, low);
  } else if constexpr (kSize<To> == 8 || (kSize<To> == 4 && !kIsSigned<To>)) {
    return lanes_as<To>(saturate<Vec<i64, n>>(x));
  } else {
    return lanes_as<To>(saturate<Vec<i32, n>>(x));
  }
}

// Rounds to a half type, and leaves the result in float32.
template <class T, class V> OPS_INLINE auto round_to(T type, V x) {
  constexpr int n = kLanes<V>;
  using Single = Vec<f32, n>;
  Single single = lanes_as<Single>(x);
  if constexpr (kIsFloat<V> && kSize<V> == 8 && __is_same(T, Half)) {
    // Rounding to odd first makes the two roundings equal to one.
    V back = lanes_as<V>(single);
    auto bits = (UInt<Single>)single;
    bits = where(magnitude(back) > magnitude(x), bits - 1, bits);
    single = (Single)where(back != x, bits | 1, bits);
  }
  if constexpr (__is_same(T, BFloat)) return Single(rounded_upper_half(single) & 0xffff0000);
  else return widen<n>(type, narrow<n>(type, single));
}

// The nearest bfloat16, with ties away from zero. Adding half a unit as a float keeps a NaN one.
template <class V> OPS_INLINE V shorten(V x) {
  const V power = V((UInt<V>)x & 0xff800000);
  return V((UInt<V>)fma(power, splat<V>(0x1p-8f), x) & 0xffff0000);
}

// The nearest byte, with ties to even. NaN gives 0.
template <class V> OPS_INLINE Vec<u8, kLanes<V>> quantise(V x) {
  using Bytes = Vec<u8, kLanes<V>>;
  x = at_least(V{}, x);
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) {  // both instructions saturate
    Bytes bytes;
    asm("vcvtps2udq %{rn-sae%}, %1, %1\nvpmovusdb %1, %0" : "=v"(bytes), "+v"(x));
    return bytes;
  }
#endif
  // Adding 2^23 leaves the integer in the low bits.
  return lanes_as<Bytes>(UInt<V>(at_most(x, splat<V>(255)) + 0x1p23f));
}

}  // namespace opsmith
