// Calls a user's C++ body on a CPU.
#pragma once
#include "division.h"
#include "cbrt.h"
#include "erf.h"
#include "exp.h"
#include "inverse_trig.h"
#include "log.h"
#include "pow.h"
#include "special.h"
#include "trig.h"
// This must come last.
#include "body_types.h"

// A header's CUDA functors are plain structs here.
#define __device__
#define __host__

namespace opsmith {

template <class V> OPS_INLINE auto lane(V v, int i) { return v[i]; }
template <class V> OPS_INLINE user::Pair<Elem<V>> lane(Complex<V> z, int i) {
  return {z.real[i], z.imag[i]};
}
template <class V, class S> OPS_INLINE void set_lane(V& v, int i, S x) { v[i] = x; }
template <class V, class S> OPS_INLINE void set_lane(Complex<V>& z, int i, S x) {
  user::Pair<Elem<V>> pair = x;
  z.real[i] = pair.re;
  z.imag[i] = pair.im;
}

// Only the first `count` lanes hold elements. The body must not see the others: it may divide.
template <class F, class V, class... Rest>
OPS_INLINE V on_scalars(F body, int count, V first, Rest... rest) {
  V result = first;
  for (int i = 0; i < count; i++) set_lane(result, i, body(lane(first, i), lane(rest, i)...));
  return result;
}

}  // namespace opsmith

#define OPS_BODY(name) [](auto... x) __attribute__((always_inline)) { return name(x...); }
#define OPS_BOOL_SCALARS(name) \
  [](auto... x) __attribute__((always_inline)) { return -int(bool(name(bool(x)...))); }
#define OPS_BOOL_VECTORS(name) \
  [](auto... x) __attribute__((always_inline)) { return (name((x & 1)...) != 0).bits; }
