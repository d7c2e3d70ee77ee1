// Calls of SciPy's C functions, whose addresses a procedure gets as it starts, and arithmetic that
// needs 128 bits. Each of these is a `RuntimeCall`.
#pragma once
#include "procedure.h"

namespace opsmith {

// One of scipy.special.cython_special, whose last parameter is Cython's own.
template <class... Parameters>
OPS_INLINE int call_special(Frame*, f64& found, i64 address, Parameters... given) {
  found = ((f64 (*)(Parameters..., int))address)(given..., 0);
  return 0;
}

template <class T> OPS_INLINE void* by_reference(T& number) { return &number; }
template <int Rank> OPS_INLINE void* by_reference(Part<Rank>& array) {
  return (void*)array.address;
}

// One of scipy.linalg.cython_lapack, whose last parameter is its status.
template <class... Parameters>
OPS_INLINE int call_lapack(Frame*, i32& info, i64 address, Parameters... given) {
  ((void (*)(decltype(by_reference(given))..., i32*))address)(by_reference(given)..., &info);
  return 0;
}

OPS_INLINE u64 wide_remainder(unsigned __int128 x, u64 modulus) {
  u64 high = x >> 64, low = x;
  if (!high) return low % modulus;
  high %= modulus;
#ifdef __x86_64__
  asm("divq %2" : "+a"(low), "+d"(high) : "r"(modulus) : "cc");
#else
  for (int bit = 63; bit >= 0; bit--) {  // a modulus has 63 bits at most, so nothing is shifted out
    high = high << 1 | (low >> bit & 1);
    if (high >= modulus) high -= modulus;
  }
#endif
  return high;
}

// Python's `(a * b + c) % modulus`, for a modulus that is not 0.
OPS_INLINE int product_modulo(Frame*, i64& found, i64 a, i64 b, i64 c, i64 modulus) {
  const __int128 x = __int128(a) * b + c;
  const i64 rest = wide_remainder(x < 0 ? -x : x, modulus < 0 ? -u64(modulus) : modulus);
  found = x < 0 ? -rest : rest;
  if (found && (found < 0) != (modulus < 0)) found += modulus;
  return 0;
}

}  // namespace opsmith
