// The primitives for CUDA, on one element. They mean what their namesakes for the CPU mean.
#pragma once
#include "abi.h"

#define OPS_MEMBER __device__ __forceinline__
#define OPS_DEVICE [[maybe_unused]] static OPS_MEMBER

namespace opsmith {

template <class T> constexpr bool kIsFloat = T(0.5) != T(0);
template <class T> constexpr bool kIsSigned = T(-1) < T(1);
template <int Size> struct Words {
  using type = u32;
};
template <> struct Words<8> {
  using type = u64;
};
template <class T> using Word = typename Words<sizeof(T)>::type;  // where integers wrap

template <class To, class From> OPS_DEVICE To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

#define kInf bits_as<f64>(0x7ffull << 52)
#define kNan bits_as<f64>(0xfffull << 51)

// Inline instructions stand in for CUDA's half headers, which take long to compile.
#if defined(__CUDACC__)
OPS_DEVICE f32 half_to_float(u16 bits) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
OPS_DEVICE u16 float_to_half(f32 x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
OPS_DEVICE f32 rough_reciprocal(f32 x) {  // within one unit, for x and a result that are normal
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
OPS_DEVICE f32 rough_exp2(f32 x) {  // within two units; a subnormal result is 0
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
OPS_DEVICE u16 double_to_half(f64 x) {
  u16 bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
  return bits;
}
#endif

// From sm_90 on, a kernel may start before the one before it on the stream has finished
// (programmatic dependent launch). It must call this before it touches global memory.
OPS_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Two elements in a word, which newer GPUs convert in one instruction.
#if __CUDA_ARCH__ >= 800
OPS_DEVICE u32 narrow_pair(Half, f32 low, f32 high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
OPS_DEVICE u32 narrow_pair(BFloat, f32 low, f32 high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
#else
OPS_DEVICE u32 narrow_pair(Half, f32 low, f32 high) {
  return float_to_half(low) | u32(float_to_half(high)) << 16;
}
OPS_DEVICE u32 narrow_pair(BFloat, f32 low, f32 high) {
  auto rounded = [](f32 x) {
    const u32 word = bits_as<u32>(x);
    return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}
#endif

// From the type that is stored to the one that is computed in, and back.
template <class T> OPS_DEVICE T widen(T x) { return x; }
OPS_DEVICE bool widen(Bool x) { return x.bits != 0; }
OPS_DEVICE f32 widen(Half x) { return half_to_float(x.bits); }
OPS_DEVICE f32 widen(BFloat x) { return bits_as<f32>(u32(x.bits) << 16); }
template <class T> OPS_DEVICE T narrow(T, T x) { return x; }
OPS_DEVICE Bool narrow(Bool, bool x) { return {x}; }
OPS_DEVICE Half narrow(Half, f64 x) { return {double_to_half(x)}; }
template <class T> OPS_DEVICE Half narrow(Half, T x) { return {float_to_half(f32(x))}; }
template <class T> OPS_DEVICE BFloat narrow(BFloat, T x) {
  return {u16(narrow_pair(BFloat{}, f32(x), 0))};
}
template <class S, class T> OPS_DEVICE f32 round_to(S type, T x) { return widen(narrow(type, x)); }
OPS_DEVICE f32 round_to(BFloat type, f32 x) { return bits_as<f32>(narrow_pair(type, 0, x)); }

// Out of range saturates at 32 or 64 bits, and NaN is 0.
template <class To, class T> OPS_DEVICE To convert(T x) {
  if constexpr (!kIsFloat<T> || kIsFloat<To>) return To(x);
  else if constexpr (sizeof(To) == 8 && !kIsSigned<To>)
    return x >= T(0x1p64) ? ~u64(0) : x >= T(0x1p63) ? u64(x) : u64(convert<i64>(x));
  else if constexpr (sizeof(To) == 8 || (sizeof(To) == 4 && !kIsSigned<To>))
    return To(x >= T(0x1p63)   ? i64(~u64(0) >> 1)
              : x > T(-0x1p63) ? i64(x)
              : x == x         ? i64(u64(1) << 63)
                               : 0);
  else
    return To(x >= T(0x1p31) ? 0x7fffffff : x > T(-0x1p31) ? i32(x) : x == x ? -0x7fffffff - 1 : 0);
}

// Kernels call CUDA's math library directly. These serve the primitives below, and users' bodies.
#define OPS_BOTH(name, own, parameters, ...)                            \
  OPS_DEVICE f32 name parameters(f32) { return ::own##f(__VA_ARGS__); } \
  OPS_DEVICE f64 name parameters(f64) { return ::own(__VA_ARGS__); }
#define OPS_TAKES_ONE(T) (T x)
#define OPS_TAKES_TWO(T) (T a, T b)
#define OPS_TAKES_THREE(T) (T a, T b, T c)
#define OPS_ONE(name) OPS_BOTH(name, name, OPS_TAKES_ONE, x)
#define OPS_TWO(name) OPS_BOTH(name, name, OPS_TAKES_TWO, a, b)
// clang-format off
#define OPS_LIBM_OF_ONE(X) \
  X(sqrt) X(cbrt) X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) X(log1p) X(sin) X(cos) X(tan) \
  X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh) X(acosh) X(atanh) X(erf) X(erfc) \
  X(lgamma) X(floor) X(ceil) X(trunc) X(rint)
// clang-format on
#define OPS_LIBM_OF_TWO(X) X(pow) X(atan2) X(hypot) X(copysign) X(fmod)
OPS_LIBM_OF_ONE(OPS_ONE)
OPS_LIBM_OF_TWO(OPS_TWO)
OPS_BOTH(abs, fabs, OPS_TAKES_ONE, x)
OPS_BOTH(fma, fma, OPS_TAKES_THREE, a, b, c)
#undef OPS_ONE
#undef OPS_TWO

// These two never fuse into a multiply-add. The graph says where that may happen.
OPS_DEVICE f32 multiply(f32 a, f32 b) { return __fmul_rn(a, b); }
OPS_DEVICE f64 multiply(f64 a, f64 b) { return __dmul_rn(a, b); }
template <class T> OPS_DEVICE T multiply(T a, T b) { return T(Word<T>(a) * Word<T>(b)); }
template <class T> OPS_DEVICE T add(T a, T b) {
  if constexpr (kIsFloat<T>) return a + b;
  else return T(Word<T>(a) + Word<T>(b));
}
template <class T> OPS_DEVICE T negative(T x) {
  if constexpr (kIsFloat<T>) return -x;
  else return T(0 - Word<T>(x));
}
template <class T> OPS_DEVICE T subtract(T a, T b) { return add(a, negative(b)); }
template <class T> OPS_DEVICE T divide(T a, T b) { return a / b; }
template <class T> OPS_DEVICE T abs(T x) { return kIsSigned<T> && x < T(1) ? negative(x) : x; }
template <class T> OPS_DEVICE T identity(T x) { return x; }
template <class T> OPS_DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }
template <class T> OPS_DEVICE bool signbit(T x) {
  return bits_as<Word<T>>(x) >> (8 * sizeof(T) - 1);
}
template <class T> OPS_DEVICE T sigmoid(T x) {
  const T small = exp(-abs(x)), above = x < 0 ? small : T(1);
  if constexpr (sizeof(T) == 4) return multiply(above, rough_reciprocal(small + 1));
  else return above / (small + 1);
}

// 1 - 2^(x P(x)), where P is a minimax fit to log2(erfc(x)) / x on [0, 4.2], weighted by x erfc(x).
// Beyond that it keeps falling.
OPS_DEVICE f32 absolute_erf(f32 x) {
  constexpr f32 terms[] = {-0x1.7cbc4ap-15, 0x1.d37558p-12, -0x1.86bd5p-10, -0x1.951642p-11,
                           0x1.cee0fp-6,    -0x1.3016b2p-3, -0x1.d63ab2p-1, -0x1.a0be9ep+0};
  f32 p = terms[0];
  _Pragma("unroll") for (int i = 1; i < 8; i++) p = fma(p, abs(x), terms[i]);
  return copysign(1 - rough_exp2(multiply(p, abs(x))), x);
}

template <class T> OPS_DEVICE T minimum(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kIsFloat<T> && sizeof(T) == 4) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else
#endif
      if constexpr (kIsFloat<T>)
    return a != a || a < b || (a == b && signbit(a)) ? a : b;
  else return a < b ? a : b;
}
template <class T> OPS_DEVICE T maximum(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kIsFloat<T> && sizeof(T) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else
#endif
      if constexpr (kIsFloat<T>)
    return a != a || a > b || (a == b && signbit(b)) ? a : b;
  else return a > b ? a : b;
}

template <class T> OPS_DEVICE bool equal(T a, T b) { return a == b; }
template <class T> OPS_DEVICE bool not_equal(T a, T b) { return a != b; }
template <class T> OPS_DEVICE bool less(T a, T b) { return a < b; }
template <class T> OPS_DEVICE bool less_equal(T a, T b) { return a <= b; }
template <class T> OPS_DEVICE T bitwise_and(T a, T b) { return a & b; }
template <class T> OPS_DEVICE T bitwise_or(T a, T b) { return a | b; }
template <class T> OPS_DEVICE T bitwise_xor(T a, T b) { return a ^ b; }
template <class T> OPS_DEVICE T bitwise_invert(T x) { return ~x; }
OPS_DEVICE bool bitwise_invert(bool x) { return !x; }
template <class T> OPS_DEVICE T bitwise_left_shift(T x, T count) {
  return u64(count) < 8 * sizeof(T) ? T(Word<T>(x) << count) : T(0);
}
template <class T> OPS_DEVICE T bitwise_right_shift(T x, T count) {
  return u64(count) < 8 * sizeof(T) ? T(x >> count)
         : kIsSigned<T>             ? T(x >> (8 * sizeof(T) - 1))
                                    : T(0);
}

template <class T> OPS_DEVICE bool is_minus_one(T x) { return kIsSigned<T> && x == T(-1); }
template <class T> OPS_DEVICE T fmod(T a, T b) {
  return b == 0 || is_minus_one(b) ? T(0) : T(a % b);
}
template <class T> OPS_DEVICE T truncated_quotient(T a, T b) {
  return b == 0 ? T(0) : is_minus_one(b) ? negative(a) : T(a / b);
}

template <class T> OPS_DEVICE T gcd(T a, T b) {
  constexpr Word<T> mask = Word<T>(-1) >> 8 * (sizeof(Word<T>) - sizeof(T));
  Word<T> x = Word<T>(abs(a)) & mask, y = Word<T>(abs(b)) & mask;
  for (Word<T> rest; y; x = y, y = rest) rest = x % y;
  return T(x);
}

template <class T> OPS_DEVICE T pow(T x, T y) {
  T result = 1;
  for (; y > 0; y >>= 1, x = multiply(x, x)) result = y & 1 ? multiply(result, x) : result;
  return result;
}

template <class T> OPS_DEVICE Complex<T> complex(T real, T imag) { return {real, imag}; }
template <class T> OPS_DEVICE T real(Complex<T> z) { return z.real; }
template <class T> OPS_DEVICE T imag(Complex<T> z) { return z.imag; }

}  // namespace opsmith
