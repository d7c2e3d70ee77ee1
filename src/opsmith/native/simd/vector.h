// Vector types, and the few operations that differ between instruction sets.
//
// Every function gives the same bits at every width, so a result never depends on which
// vector a value travelled in. Inline assembly stands in for intrinsics: their headers take
// longer to compile than a whole kernel, and the built-ins behind them differ by compiler.
#pragma once
#include "abi.h"

#if defined(__clang__)
#pragma clang fp contract(off)
#elif !defined(OPSMITH_RUNTIME)
// Early scheduling interleaves the copies of an unrolled body, which hides their latency.
#pragma GCC optimize("fp-contract=off", "schedule-insns", "sched-pressure")
#if defined(__SSE2__) && !defined(__SSE4_2__)
// SSE2 can select 64-bit lanes only right after a compare. GCC 12 crashes if a jump parts the two.
#pragma GCC optimize("no-thread-jumps")
#endif
#endif
#pragma GCC diagnostic ignored "-Wpsabi"

#define OPS_MEMBER inline __attribute__((always_inline))
#define OPS_INLINE static OPS_MEMBER
#define OPS_COLD static __attribute__((noinline, cold))
#define OPS_EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; i++)
#define OPS_UNLIKELY(x) __builtin_expect(!!(x), 0)

namespace opsmith {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

template <class T, int N> struct VecOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N> using Vec = typename VecOf<T, N>::type;

template <int Size> struct Ints;
template <> struct Ints<1> {
  using Signed = i8;
  using Unsigned = u8;
};
template <> struct Ints<2> {
  using Signed = i16;
  using Unsigned = u16;
};
template <> struct Ints<4> {
  using Signed = i32;
  using Unsigned = u32;
};
template <> struct Ints<8> {
  using Signed = i64;
  using Unsigned = u64;
};

template <class V> auto first_lane(V v) { return v[0]; }
template <class V> using Elem = decltype(first_lane(V{}));
template <class T> using Narrowest = Vec<T, 16 / sizeof(T)>;
template <class V> constexpr int kSize = sizeof(Elem<V>);
template <class V> constexpr int kLanes = sizeof(V) / kSize<V>;
template <class V> constexpr bool kIsFloat = Elem<V>(0.5) != 0;
template <class V> constexpr bool kIsSigned = Elem<V>(-1) < Elem<V>(1);
template <class V> constexpr int kMantissa = kSize<V> == 4 ? 23 : 52;
template <class V> constexpr int kBias = kSize<V> == 4 ? 127 : 1023;
template <class V> using Int = Vec<typename Ints<kSize<V>>::Signed, kLanes<V>>;
template <class V> using UInt = Vec<typename Ints<kSize<V>>::Unsigned, kLanes<V>>;

constexpr f64 kInf = __builtin_inf();
constexpr f64 kNan = __builtin_nan("");

template <class V> OPS_INLINE V splat(Elem<V> x) { return x - V{}; }  // unlike +, keeps -0.0

// Splats `single` for float32, and `wide` for float64.
template <class V> OPS_INLINE V pick(f64 single, f64 wide) {
  return splat<V>(kSize<V> == 4 ? single : wide);
}

template <int... I> struct Indices {};
template <int N, int... I> struct Count : Count<N - 1, N - 1, I...> {};
template <int... I> struct Count<0, I...> : Indices<I...> {};

template <class V, int... I> OPS_INLINE V iota(Indices<I...>) { return V{I...}; }

// Lanes I... of `a` followed by `b`.
template <int... I, class V> OPS_INLINE Vec<Elem<V>, sizeof...(I)> shuffle(V a, V b) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, I...);
#else  // GCC 11
  if constexpr (sizeof...(I) == kLanes<V>) return __builtin_shuffle(a, b, Int<V>{I...});
  else return Vec<Elem<V>, sizeof...(I)>{(I < kLanes<V> ? a : b)[I % kLanes<V>]...};
#endif
}

// Lanes Start, Start + Step, ... of `a` followed by `b`.
template <int Start, int Step, class V, int... I> OPS_INLINE auto take(V a, V b, Indices<I...>) {
  return shuffle<(Start + I * Step) % (2 * kLanes<V>)...>(a, b);
}

// The first N lanes; any beyond V's own are repeats.
template <int N, class V> OPS_INLINE Vec<Elem<V>, N> resize(V v) {
  if constexpr (N == kLanes<V>) return v;
  else return take<0, 1>(v, v, Count<N>{});
}

// Interleaves `a` and `b`, from lane Start of each.
template <int Start, class V, int... I> OPS_INLINE V zip(V a, V b, Indices<I...>) {
  return shuffle<(Start + I / 2 + I % 2 * kLanes<V>)...>(a, b);
}

// Every second lane of `a` and `b`, from lane Start. Compilers find no short way across AVX's
// two halves, so it takes a step within them and then a swap of the middle quarters.
template <int Start, class V, int... I> OPS_INLINE V unzip(V a, V b, Indices<I...> all) {
  constexpr int n = kLanes<V>, quarter = n / 4;
  if constexpr (sizeof(V) != 32) {
    return take<Start, 2>(a, b, all);
  } else {
    auto quarters = (Vec<f64, 4>)
        shuffle<(Start + I % quarter * 2 + I / quarter % 2 * n + I / (n / 2) * (n / 2))...>(a, b);
    return (V)shuffle<0, 2, 1, 3>(quarters, quarters);
  }
}

// Widens a short vector to 16 bytes, the narrowest register.
template <class V> OPS_INLINE auto in_register(V v) {
  return resize<(sizeof(V) < 16 ? 16 / kSize<V> : kLanes<V>)>(v);
}

// GCC converts between lane widths half a register at a time, or worse.
#if defined(__AVX2__) && !defined(__clang__)
template <class To, class From> constexpr bool has_conversion() {
  constexpr int from = kSize<From>, to = kSize<To>, bytes = from > to ? sizeof(From) : sizeof(To);
  if (from == to || bytes < (from > to ? 32 : 16) || bytes > kVectorBytes || sizeof(From) < 4)
    return false;
  return kIsFloat<To> ? from == 4 && to == 8 && kIsSigned<From> : !kIsFloat<From>;
}

// Where each byte of a narrowed vector comes from, within its own half of the register.
template <int From, int To, int... I> OPS_INLINE Vec<char, 32> narrowing(Indices<I...>) {
  return Vec<char, 32>{
      char(I % 16 / (16 * To / From) == I / 16 ? (I % 16 / To * From + I % To) % 16 : -1)...};
}

template <class To, class From> OPS_INLINE To converted(From v) {
  constexpr int from = kSize<From>, to = kSize<To>;
  decltype(in_register(To{})) result;
  // Cast to a scalar, a short vector can be the instruction's memory operand.
  const auto source = [&]() __attribute__((always_inline)) {
    if constexpr (sizeof v == 4) return __builtin_bit_cast(f32, v);
    else if constexpr (sizeof v == 8) return __builtin_bit_cast(f64, v);
    else return v;
  }();
#define OPS_WIDEN(when, name) \
  if constexpr (when) asm(name " %1, %0" : "=v"(result) : "vm"(source));
#define OPS_SIZES(narrow, wide, up, down)                                                    \
  OPS_WIDEN(from == narrow && to == wide && !kIsFloat<To> && kIsSigned<From>, "vpmovsx" up)  \
  OPS_WIDEN(from == narrow && to == wide && !kIsFloat<To> && !kIsSigned<From>, "vpmovzx" up) \
  if constexpr (from == wide && to == narrow && kVectorBytes == 64)                          \
    asm("vpmov" down " %1, %0" : "=v"(result) : "v"(v));
  OPS_SIZES(1, 2, "bw", "wb")
  OPS_SIZES(1, 4, "bd", "db")
  OPS_SIZES(1, 8, "bq", "qb")
  OPS_SIZES(2, 4, "wd", "dw")
  OPS_SIZES(2, 8, "wq", "qw")
  OPS_SIZES(4, 8, "dq", "qd")
  OPS_WIDEN(kIsFloat<To> && kIsFloat<From>, "vcvtps2pd")
  OPS_WIDEN(kIsFloat<To> && !kIsFloat<From>, "vcvtdq2pd")
#undef OPS_SIZES
#undef OPS_WIDEN
  if constexpr (from > to && kVectorBytes == 32) {
    auto halves = __builtin_ia32_pshufb256((Vec<char, 32>)v, narrowing<from, to>(Count<32>{}));
    result = (decltype(result))(resize<16>(halves) | take<16, 1>(halves, halves, Count<16>{}));
  }
  return resize<kLanes<To>>(result);
}
#else
template <class To, class From> constexpr bool has_conversion() { return false; }
template <class To, class From> To converted(From v);
#endif

// Converts by value, in steps that each have an instruction.
template <class To, class From> OPS_INLINE To lanes_as(From v) {
  constexpr int from = kSize<From>, to = kSize<To>, n = kLanes<From>;
  if constexpr (has_conversion<To, From>()) {
    return converted<To>(v);
  } else if constexpr (kIsFloat<To> && from < 4) {
    return lanes_as<To>(lanes_as<Vec<i32, n>>(v));
  } else if constexpr (to > 2 * from) {
    return lanes_as<To>(lanes_as<Vec<typename Ints<2 * from>::Signed, n>>(v));
  } else if constexpr (from > 2 * to && !kIsFloat<From>) {
    return lanes_as<To>(lanes_as<Vec<typename Ints<from / 2>::Signed, n>>(v));
  } else {
    return __builtin_convertvector(v, To);
  }
}

// A mask has all bits set in its true lanes, and may have any lane width.
template <class M, class V> OPS_INLINE V where(M mask, V a, V b) {
  return lanes_as<Int<V>>(mask) ? a : b;
}

template <class M> OPS_INLINE bool any(M mask) {
  auto bytes = (Vec<char, sizeof(in_register(mask))>)in_register(mask);
#if defined(__SSE2__)
  if constexpr (sizeof(bytes) == 64) return __builtin_ia32_cvtb2mask512(bytes);
  else if constexpr (sizeof(bytes) == 32) return __builtin_ia32_pmovmskb256(bytes);
  else return __builtin_ia32_pmovmskb128(bytes);
#else
  auto words = (Vec<u64, 2>)bytes;
  return words[0] | words[1];
#endif
}

// Runs an instruction that has one spelling for floats and one for doubles.
#define OPS_ASM(V, single, wide, ...)                     \
  if constexpr (kSize<V> == 4) asm(single : __VA_ARGS__); \
  else asm(wide : __VA_ARGS__)

// a * b + c, rounded once where the hardware can.
template <class V> OPS_INLINE V fma(V a, V b, V c) {
  if constexpr (!kHasFma || !kIsFloat<V>) return a * b + c;
  else if constexpr (sizeof(V) < 16)
    return resize<kLanes<V>>(fma(in_register(a), in_register(b), in_register(c)));
#if __has_builtin(__builtin_elementwise_fma)
  else return __builtin_elementwise_fma(a, b, c);
#elif defined(__FMA__)
  else if constexpr (sizeof(V) == 64 && kSize<V> == 4)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  else if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
  else if constexpr (sizeof(V) == 32 && kSize<V> == 4) return __builtin_ia32_vfmaddps256(a, b, c);
  else if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddpd256(a, b, c);
  else if constexpr (kSize<V> == 4) return __builtin_ia32_vfmaddps(a, b, c);
  else return __builtin_ia32_vfmaddpd(a, b, c);
#elif defined(__aarch64__)
  else {
    OPS_ASM(V, "fmla %0.4s, %1.4s, %2.4s", "fmla %0.2d, %1.2d, %2.2d", "+w"(c) : "w"(a), "w"(b));
    return c;
  }
#endif
}

template <class V> OPS_INLINE V sqrt(V v) {
  auto x = in_register(v);
#if defined(__AVX2__)
  OPS_ASM(V, "vsqrtps %1, %0", "vsqrtpd %1, %0", "=v"(x) : "v"(x));
#elif defined(__SSE2__)
  OPS_ASM(V, "sqrtps %1, %0", "sqrtpd %1, %0", "=x"(x) : "x"(x));
#elif defined(__aarch64__)
  OPS_ASM(V, "fsqrt %0.4s, %1.4s", "fsqrt %0.2d, %1.2d", "=w"(x) : "w"(x));
#else
  for (int i = 0; i < kLanes<V>; i++)
    x[i] = kSize<V> == 4 ? __builtin_sqrtf(x[i]) : __builtin_sqrt(x[i]);
#endif
  return resize<kLanes<V>>(x);
}

// Clamps `x` from above or below. A NaN in `x` passes through.
template <class V> OPS_INLINE V at_most(V x, V limit) {
#if defined(__AVX2__)
  if constexpr (kIsFloat<V> && sizeof(V) >= 16) {
    OPS_ASM(V, "vminps %1, %2, %0", "vminpd %1, %2, %0", "=v"(x) : "v"(x), "v"(limit));
    return x;
  }
#endif
  return limit < x ? limit : x;
}

template <class V> OPS_INLINE V at_least(V x, V limit) {
#if defined(__AVX2__)
  if constexpr (kIsFloat<V> && sizeof(V) >= 16) {
    OPS_ASM(V, "vmaxps %1, %2, %0", "vmaxpd %1, %2, %0", "=v"(x) : "v"(x), "v"(limit));
    return x;
  }
#endif
  return limit > x ? limit : x;
}

template <class V> OPS_INLINE UInt<V> sign_of(V x) { return (UInt<V>)x & (UInt<V>)splat<V>(-0.0); }
template <class V> OPS_INLINE V flip_sign(V x, UInt<V> sign) { return (V)((UInt<V>)x ^ sign); }
template <class V> OPS_INLINE V magnitude(V x) {
  return (V)((UInt<V>)x & ~(UInt<V>)splat<V>(-0.0));
}
template <class V> OPS_INLINE V copysign(V x, V sign) {
  return (V)((UInt<V>)magnitude(x) | sign_of(sign));
}

enum Rounding { kNearest, kDown, kUp, kTowardZero };

template <Rounding Mode, class V> OPS_INLINE V rounded(V v) {
  auto x = in_register(v);
#if defined(__AVX512F__)
  OPS_ASM(V, "vrndscaleps %2, %1, %0", "vrndscalepd %2, %1, %0", "=v"(x) : "v"(x), "n"(Mode | 8));
#elif defined(__AVX2__)
  OPS_ASM(V, "vroundps %2, %1, %0", "vroundpd %2, %1, %0", "=x"(x) : "x"(x), "n"(Mode | 8));
#else
  using R = decltype(x);
  R size = magnitude(x), whole = pick<R>(0x1p23, 0x1p52);
  R near = size < whole ? (size + whole) - whole : size;
  if constexpr (Mode == kTowardZero) near = near > size ? near - 1 : near;
  near = copysign(near, x);
  if constexpr (Mode == kDown) near = near > x ? near - 1 : near;
  if constexpr (Mode == kUp) near = near < x ? near + 1 : near;
  x = copysign(near, x);
#endif
  return resize<kLanes<V>>(x);
}

// Replaces the lanes in `mask` by a C library function's result, for rare functions and ranges.
template <class F, class V, class... Rest>
OPS_COLD V by_lane(F function, Int<V> mask, V result, Rest... args) {
  for (int i = 0; i < kLanes<V>; i++)
    if (mask[i]) result[i] = function(args[i]...);
  return result;
}

template <class F, class V, class... Rest>
OPS_INLINE V every_lane(F function, V first, Rest... rest) {
  return by_lane(function, ~Int<V>{}, first, first, rest...);
}
#define OPS_LIBM(name, ...) \
  every_lane([](auto... x) { return __builtin_##name(f64(x)...); }, __VA_ARGS__)

}  // namespace opsmith
