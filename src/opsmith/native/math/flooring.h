// Floor division and its remainder, as NumPy defines them, for vectors and for a GPU's scalars.
// Include it after truncating.h or gpu_lanes.h.
#pragma once

namespace opsmith {

// Whether a truncating division that left `rest` rounded up.
template <class V> OPS_INLINE Int<V> rounded_up(V rest, V b) {
  if constexpr (kIsSigned<V>) return (rest != 0) & ((rest < 0) ^ (b < 0));
  else return Int<V>{};
}

template <class V> OPS_INLINE V remainder(V a, V b) {
  V rest = fmod(a, b);
  rest = rounded_up(rest, b) ? add(rest, b) : rest;
  if constexpr (kIsFloat<V>) return copysign(rest, b);
  else return rest;
}

template <class V> OPS_INLINE V floor_divide(V a, V b) {
  const V rest = fmod(a, b);
  if constexpr (kIsFloat<V>) {
    V near = (a - rest) / b;
    near = rounded_up(rest, b) ? near - 1 : near;
    V whole = floor(near);
    whole = near - whole > splat<V>(0.5) ? whole + 1 : whole;
    return b == 0 ? a / b : copysign(whole, a / b);
  } else {
    return add(truncated_quotient(a, b), rounded_up(rest, b) ? splat<V>(-1) : V{});
  }
}

}  // namespace opsmith
