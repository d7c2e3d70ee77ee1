// Reductions and scans within one vector. `op` is the primitive that combines two vectors.
#pragma once
#include "arithmetic.h"

namespace opsmith {

#define OPS_FUNCTION(name) [](auto a, auto b) __attribute__((always_inline)) { return name(a, b); }

// The combination of all lanes, in every lane.
template <int Step = 1, class V, class Op> OPS_INLINE V fold_lanes(V v, Op op) {
  if constexpr (Step == kLanes<V>) return v;
  else return fold_lanes<2 * Step>(op(v, take<kLanes<V> / Step / 2, 1>(v, v, Count<kLanes<V>>{})), op);
}

// Each lane combined with all the lanes before it.
template <int Step = 1, class V, class Op> OPS_INLINE V scan_lanes(V v, V identity, Op op) {
  if constexpr (Step == kLanes<V>) return v;
  else return scan_lanes<2 * Step>(op(take<kLanes<V> - Step, 1>(identity, v, Count<kLanes<V>>{}), v), identity, op);
}

template <class V> OPS_INLINE V last_lane(V v) { return take<kLanes<V> - 1, 0>(v, v, Count<kLanes<V>>{}); }

// `v`, with `identity` in the lanes that hold no element.
template <class V> OPS_INLINE V padded(V v, V identity, int count) { return live(~Int<V>{}, count) ? v : identity; }

template <class V> OPS_INLINE V positions(i64 first) { return iota<V>(Count<kLanes<V>>{}) + first; }

}  // namespace opsmith
