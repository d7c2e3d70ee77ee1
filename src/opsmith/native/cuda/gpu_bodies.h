// Calls a user's C++ body on CUDA, and gives it the parts of `std` that NVRTC lacks.
#pragma once
#include "gpu_lanes.h"
// This must come last.
#include "body_types.h"

namespace std {}

namespace opsmith::standard {

using namespace ::std;

using int8_t = i8;
using int16_t = i16;
using int32_t = i32;
using int64_t = i64;
using uint8_t = u8;
using uint16_t = u16;
using uint32_t = u32;
using uint64_t = u64;
using size_t = decltype(sizeof 0);

template <bool B> struct bool_constant {
  static constexpr bool value = B;
};
template <class A, class B> struct is_same : bool_constant<false> {};
template <class A> struct is_same<A, A> : bool_constant<true> {};
template <class T, class... Of> struct IsAny : bool_constant<(is_same<T, Of>::value || ...)> {};
template <class T> struct is_floating_point : IsAny<T, f32, f64> {};
template <class T>
struct is_unsigned : IsAny<T, bool, u8, u16, u32, unsigned long, unsigned long long> {};
template <class T> struct is_signed : IsAny<T, i8, i16, i32, long, long long, f32, f64> {};
template <class T>
struct is_integral
    : bool_constant<(is_signed<T>::value || is_unsigned<T>::value) && !IsAny<T, f32, f64>::value> {
};
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;
template <class T> constexpr bool is_floating_point_v = is_floating_point<T>::value;
template <class T> constexpr bool is_integral_v = is_integral<T>::value;
template <class T> constexpr bool is_signed_v = is_signed<T>::value;
template <class T> constexpr bool is_unsigned_v = is_unsigned<T>::value;

template <bool B, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> {
  using type = T;
};
template <bool B, class T = void> using enable_if_t = typename enable_if<B, T>::type;
template <bool B, class Yes, class No> struct conditional {
  using type = Yes;
};
template <class Yes, class No> struct conditional<false, Yes, No> {
  using type = No;
};
template <bool B, class Yes, class No> using conditional_t = typename conditional<B, Yes, No>::type;

template <class T> struct numeric_limits {
  static constexpr bool is_integer = is_integral_v<T>, is_signed = is_signed_v<T>;
  static constexpr bool has_infinity = !is_integer, has_quiet_NaN = !is_integer;
  static constexpr int digits = is_same_v<T, bool> ? 1
                                : is_integer       ? 8 * sizeof(T) - is_signed
                                : sizeof(T) == 4   ? 24
                                                   : 53;

  OPS_DEVICE constexpr T of_floats(f64 single, f64 wide) {
    return is_integer ? T(0) : T(sizeof(T) == 4 ? single : wide);
  }
  OPS_DEVICE constexpr T max() {
    if constexpr (is_integer) return T(~0ull >> (64 - digits));
    else return of_floats(0x1.fffffep127, 0x1.fffffffffffffp1023);
  }
  OPS_DEVICE constexpr T lowest() { return is_signed ? T(-max() - is_integer) : T(0); }
  OPS_DEVICE constexpr T min() { return is_integer ? lowest() : of_floats(0x1p-126, 0x1p-1022); }
  OPS_DEVICE constexpr T denorm_min() { return of_floats(0x1p-149, 0x1p-1074); }
  OPS_DEVICE constexpr T epsilon() { return of_floats(0x1p-23, 0x1p-52); }
  OPS_DEVICE constexpr T infinity() { return of_floats(1 / 0.0, 1 / 0.0); }
  OPS_DEVICE T quiet_NaN() { return of_floats(kNan, kNan); }
};
template <class V> struct numeric_limits<user::Lanes<V>> : numeric_limits<V> {};

// Unlike CUDA's own, these return their first operand if either is NaN.
template <class T> OPS_DEVICE constexpr T max(T a, T b) { return a < b ? b : a; }
template <class T> OPS_DEVICE constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> OPS_DEVICE constexpr T clamp(T x, T low, T high) {
  return x < low ? low : high < x ? high : x;
}
template <class T> OPS_DEVICE void swap(T& a, T& b) {
  const T held = a;
  a = b;
  b = held;
}

// <cmath> computes in float if every operand is one, and else in double.
template <class... T>
using Real = conditional_t<(IsAny<T, f32, user::Lanes<f32>>::value && ...), f32, f64>;
#define OPS_STANDARD(name)                                              \
  template <class... T> OPS_DEVICE Real<T...> name(T... x) {            \
    if constexpr (sizeof(Real<T...>) == 4) return ::name##f(f32(x)...); \
    else return ::name(f64(x)...);                                      \
  }
OPS_LIBM_OF_ONE(OPS_STANDARD)
OPS_LIBM_OF_TWO(OPS_STANDARD)
OPS_STANDARD(fabs)
OPS_STANDARD(round)
OPS_STANDARD(nearbyint)
OPS_STANDARD(tgamma)
OPS_STANDARD(fma)
OPS_STANDARD(fmax)
OPS_STANDARD(fmin)
OPS_STANDARD(fdim)
OPS_STANDARD(remainder)
OPS_STANDARD(nextafter)
OPS_STANDARD(logb)
#undef OPS_STANDARD
template <class T> OPS_DEVICE Real<T> ldexp(T x, int power) { return ::ldexp(Real<T>(x), power); }
template <class T> OPS_DEVICE Real<T> frexp(T x, int* power) { return ::frexp(Real<T>(x), power); }
template <class T> OPS_DEVICE auto abs(T x) { return user::abs(+x); }
template <class V> OPS_DEVICE user::Lanes<V> abs(user::Lanes<V> x) { return x.abs(); }
template <class T> OPS_DEVICE bool isnan(T x) { return bool(x != x); }
template <class T> OPS_DEVICE bool isinf(T x) { return fabs(x) == Real<T>(kInf); }
template <class T> OPS_DEVICE bool isfinite(T x) { return fabs(x) < Real<T>(kInf); }
template <class T> OPS_DEVICE bool signbit(T x) { return opsmith::signbit(Real<T>(x)); }

}  // namespace opsmith::standard

#if defined(__CUDACC_RTC__)
namespace std {
using namespace opsmith::standard;
}
using std::int8_t, std::int16_t, std::int32_t, std::int64_t;
using std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t;
#define INFINITY std::numeric_limits<float>::infinity()
#define NAN std::numeric_limits<float>::quiet_NaN()
#define FLT_MAX std::numeric_limits<float>::max()
#define FLT_MIN std::numeric_limits<float>::min()
#define FLT_EPSILON std::numeric_limits<float>::epsilon()
#define DBL_MAX std::numeric_limits<double>::max()
#define DBL_MIN std::numeric_limits<double>::min()
#define DBL_EPSILON std::numeric_limits<double>::epsilon()
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 (M_PI / 2)
#define M_PI_4 (M_PI / 4)
#define M_1_PI 0.3183098861837907
#define M_2_PI (2 * M_1_PI)
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 (M_SQRT2 / 2)
#endif

namespace opsmith {

// What a body that takes scalars gets, and what a kernel makes of its result.
template <class T> OPS_DEVICE T as_scalar(T x) { return x; }
template <class T> OPS_DEVICE user::Pair<T> as_scalar(Complex<T> z) { return {z.real, z.imag}; }
template <class T, class R> OPS_DEVICE T from_scalar(T, R result) { return T(result); }
template <class T, class R> OPS_DEVICE Complex<T> from_scalar(Complex<T>, R result) {
  const user::Pair<T> z = result;
  return {z.re, z.im};
}

}  // namespace opsmith

#define OPS_BODY(name) [](auto... x) { return name(x...); }
