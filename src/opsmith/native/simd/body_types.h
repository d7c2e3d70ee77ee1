// What a user's C++ body computes with: `Lanes` is its vector T. docs/schemas.md lists all of it.
// Include it after the primitives of a CPU, or those of CUDA, where a vector has one lane.
#pragma once

namespace opsmith::user {

OPS_INLINE void as_number(f64) {}
#define OPS_IF_NUMBER(S) class = decltype(as_number(S{}))

// The result of comparing two vectors.
template <class M> struct Mask {
  M bits;
  OPS_MEMBER friend Mask operator&(Mask a, Mask b) { return {bitwise_and(a.bits, b.bits)}; }
  OPS_MEMBER friend Mask operator|(Mask a, Mask b) { return {bitwise_or(a.bits, b.bits)}; }
  OPS_MEMBER friend Mask operator^(Mask a, Mask b) { return {bitwise_xor(a.bits, b.bits)}; }
  OPS_MEMBER friend Mask operator&&(Mask a, Mask b) { return a & b; }
  OPS_MEMBER friend Mask operator||(Mask a, Mask b) { return a | b; }
  OPS_MEMBER Mask operator!() const { return {bitwise_invert(bits)}; }
  OPS_MEMBER Mask operator~() const { return !*this; }
#if defined(OPS_ONE_LANE)
  OPS_MEMBER explicit operator bool() const { return bits; }
#endif
};

// clang-format off
#define OPS_UNARY(X) \
  X(sqrt) X(cbrt) X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) X(log1p) X(sin) X(cos) X(tan) \
  X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh) X(acosh) X(atanh) X(sigmoid) X(erf) \
  X(erfc) X(lgamma) X(floor) X(ceil) X(trunc) X(rint) X(abs)
// clang-format on
#define OPS_BINARY(X) X(pow) X(atan2) X(hypot) X(copysign) X(fmod) X(minimum) X(maximum)

#define OPS_ASSIGNING(T, op) \
  OPS_MEMBER T& operator op## = (T other) { return *this = *this op other; }

template <class V> struct Lanes {
  using value_type = Elem<V>;
  V v;

  Lanes() = default;
  OPS_MEMBER Lanes(V vector) : v(vector) {}
  OPS_MEMBER Lanes(Mask<Int<V>> mask) : v(mask.bits ? splat<V>(1) : V{}) {}
  template <class S, OPS_IF_NUMBER(S)> OPS_MEMBER Lanes(S number) : v(splat<V>(Elem<V>(number))) {}
  OPS_MEMBER static constexpr int size() { return kLanes<V>; }
#if defined(OPS_ONE_LANE)
  template <class S, OPS_IF_NUMBER(S)> OPS_MEMBER explicit operator S() const { return S(v); }
#endif

  OPS_MEMBER Lanes operator+() const { return v; }
  OPS_MEMBER Lanes operator-() const { return negative(v); }
  OPS_MEMBER Lanes operator~() const { return ~v; }
  OPS_MEMBER friend Lanes operator/(Lanes a, Lanes b) {
    if constexpr (kIsFloat<V>) return a.v / b.v;
    else return truncated_quotient(a.v, b.v);  // which never traps
  }
#define OPS_OPERATOR(op, name) \
  OPS_MEMBER friend Lanes operator op(Lanes a, Lanes b) { return opsmith::name(a.v, b.v); }
  OPS_OPERATOR(+, add)
  OPS_OPERATOR(-, subtract)
  OPS_OPERATOR(*, multiply)
  OPS_OPERATOR(%, fmod)
  OPS_OPERATOR(&, bitwise_and)
  OPS_OPERATOR(|, bitwise_or)
  OPS_OPERATOR(^, bitwise_xor)
  OPS_OPERATOR(<<, bitwise_left_shift)
  OPS_OPERATOR(>>, bitwise_right_shift)
#undef OPS_OPERATOR
  OPS_ASSIGNING(Lanes, +)
  OPS_ASSIGNING(Lanes, -)
  OPS_ASSIGNING(Lanes, *)
  OPS_ASSIGNING(Lanes, /)
  OPS_ASSIGNING(Lanes, %)
  OPS_ASSIGNING(Lanes, &)
  OPS_ASSIGNING(Lanes, |)
  OPS_ASSIGNING(Lanes, ^)
  OPS_ASSIGNING(Lanes, <<)
  OPS_ASSIGNING(Lanes, >>)
#define OPS_COMPARE(op) \
  OPS_MEMBER friend Mask<Int<V>> operator op(Lanes a, Lanes b) { return {a.v op b.v}; }
  OPS_COMPARE(==)
  OPS_COMPARE(!=)
  OPS_COMPARE(<)
  OPS_COMPARE(<=)
  OPS_COMPARE(>)
  OPS_COMPARE(>=)
#undef OPS_COMPARE

#define OPS_ONE(name)                                        \
  OPS_MEMBER Lanes name() const { return opsmith::name(v); } \
  OPS_MEMBER friend Lanes name(Lanes x) { return x.name(); }
#define OPS_TWO(name) \
  OPS_MEMBER friend Lanes name(Lanes a, Lanes b) { return opsmith::name(a.v, b.v); }
  OPS_UNARY(OPS_ONE)
  OPS_BINARY(OPS_TWO)
#undef OPS_ONE
#undef OPS_TWO
  OPS_MEMBER friend Lanes where(Mask<Int<V>> mask, Lanes a, Lanes b) {
    return mask.bits ? a.v : b.v;
  }
  OPS_MEMBER friend Lanes fma(Lanes a, Lanes b, Lanes c) {
    if constexpr (kIsFloat<V>) return opsmith::fma(a.v, b.v, c.v);
    else return a * b + c;
  }
};

// A scalar T has the same functions, which give the same bits.
template <class S> using Single = Lanes<Narrowest<S>>;
#define OPS_ONE(name)                                           \
  template <class S, OPS_IF_NUMBER(S)> OPS_INLINE S name(S x) { \
    return first_lane(Single<S>(x).name().v);                   \
  }
#define OPS_TWO(name)                                                                              \
  template <class S, class U, OPS_IF_NUMBER(S), OPS_IF_NUMBER(U)> OPS_INLINE auto name(S a, U b) { \
    using Both = Single<decltype(a + b)>;                                                          \
    return first_lane(opsmith::name(Both(a).v, Both(b).v));                                        \
  }
OPS_UNARY(OPS_ONE)
OPS_BINARY(OPS_TWO)
#undef OPS_ONE
#undef OPS_TWO
template <class A, class B> OPS_INLINE auto where(bool condition, A a, B b) {
  return condition ? a : b;
}
template <class S, OPS_IF_NUMBER(S)> OPS_INLINE S fma(S a, S b, S c) {
  return first_lane(fma(Single<S>(a), Single<S>(b), Single<S>(c)).v);
}
template <class T> OPS_INLINE T rsqrt(T x) { return T(1) / sqrt(x); }
template <class T> OPS_INLINE auto isnan(T x) { return x != x; }

// The complex T. R is a scalar or a vector.
template <class R> struct Pair {
  R re, im;

  Pair() = default;
  OPS_MEMBER Pair(R real, R imag = R(0)) : re(real), im(imag) {}
  template <class S, OPS_IF_NUMBER(S)> OPS_MEMBER Pair(S number) : re(number), im(0) {}
  OPS_MEMBER R real() const { return re; }
  OPS_MEMBER R imag() const { return im; }
  OPS_MEMBER Pair operator-() const { return {-re, -im}; }
  OPS_MEMBER friend Pair operator+(Pair a, Pair b) { return {a.re + b.re, a.im + b.im}; }
  OPS_MEMBER friend Pair operator-(Pair a, Pair b) { return {a.re - b.re, a.im - b.im}; }
  OPS_MEMBER friend Pair operator*(Pair a, Pair b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  OPS_MEMBER friend Pair operator/(Pair a, Pair b) {
    R size = abs(b);
    Pair scaled = a * Pair(b.re / size, -b.im / size);
    return {scaled.re / size, scaled.im / size};
  }
  OPS_ASSIGNING(Pair, +)
  OPS_ASSIGNING(Pair, -)
  OPS_ASSIGNING(Pair, *)
  OPS_ASSIGNING(Pair, /)
  OPS_MEMBER friend auto operator==(Pair a, Pair b) { return a.re == b.re && a.im == b.im; }
  OPS_MEMBER friend auto operator!=(Pair a, Pair b) { return !(a == b); }
  OPS_MEMBER friend Pair conj(Pair z) { return {z.re, -z.im}; }
  OPS_MEMBER friend R abs(Pair z) { return hypot(z.re, z.im); }
  OPS_MEMBER friend Pair exp(Pair z) { return Pair(exp(z.re)) * Pair(cos(z.im), sin(z.im)); }
  OPS_MEMBER friend Pair log(Pair z) { return {log(abs(z)), atan2(z.im, z.re)}; }
  OPS_MEMBER friend Pair where(decltype(R() == R()) mask, Pair a, Pair b) {
    return {where(mask, a.re, b.re), where(mask, a.im, b.im)};
  }
};

}  // namespace opsmith::user

namespace opsmith {

template <class V> OPS_INLINE user::Lanes<V> for_user(V v) { return v; }
template <class V> OPS_INLINE user::Pair<user::Lanes<V>> for_user(Complex<V> z) {
  return {z.real, z.imag};
}
template <class V> OPS_INLINE V from_user(user::Lanes<V> x) { return x.v; }
template <class V> OPS_INLINE Complex<V> from_user(user::Pair<user::Lanes<V>> z) {
  return {z.re.v, z.im.v};
}

template <class F, class V, class... Rest> OPS_INLINE V on_vectors(F body, V first, Rest... rest) {
  decltype(for_user(first)) result = body(for_user(first), for_user(rest)...);
  return from_user(result);
}

}  // namespace opsmith
