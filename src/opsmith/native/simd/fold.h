// Horizontal reductions and scans, within one vector. `op` combines two vectors.
#pragma once
#include "arithmetic.h"

namespace opsmith {

#define OPS_FUNCTION(name) [](auto a, auto b) __attribute__((always_inline)) { return name(a, b); }

// Combines lanes that are Step apart. The results for `a` and `b` alternate, Step lanes each.
template <int Step, class V, class Op, int... I>
OPS_INLINE V butterfly(V a, V b, Op op, Indices<I...>) {
  V crossed = shuffle<(I & Step ? I : I + kLanes<V>)...>(a, b);
  return op(shuffle<(I & Step ? I + kLanes<V> : I)...>(a, b),
            shuffle<(I ^ Step)...>(crossed, crossed));
}

// The combination of all lanes, in every lane.
template <int Step = 1, class V, class Op> OPS_INLINE V horizontal_reduce(V v, Op op) {
  if constexpr (Step == kLanes<V>) return v;
  else return horizontal_reduce<2 * Step>(butterfly<Step>(v, v, op, Count<kLanes<V>>{}), op);
}

// Stores each vector's horizontal reduction, in a row. Together they take far fewer shuffles.
template <class T, class V, class Op> OPS_INLINE void store_reduced(char* to, Op op, V a) {
  Memory<T, V>::store(to, horizontal_reduce(a, op), One{});
}

template <class T, class V, class Op> OPS_INLINE void store_reduced(char* to, Op op, V a, V b) {
  Memory<T, V>::store(to, horizontal_reduce<2>(butterfly<1>(a, b, op, Count<kLanes<V>>{}), op), 2);
}

template <class T, class V, class Op>
OPS_INLINE void store_reduced(char* to, Op op, V a, V b, V c, V d) {
  constexpr Count<kLanes<V>> all;
  if constexpr (kLanes<V> < 4) {
    store_reduced<T>(to, op, a, b);
    store_reduced<T>(to + 2 * sizeof(T), op, c, d);
  } else
    Memory<T, V>::store(
        to,
        horizontal_reduce<4>(
            butterfly<2>(butterfly<1>(a, b, op, all), butterfly<1>(c, d, op, all), op, all), op),
        4);
}

// An inclusive scan (Hillis and Steele's): each lane, combined with all the lanes before it.
template <int Step = 1, class V, class Op> OPS_INLINE V scan_lanes(V v, V identity, Op op) {
  if constexpr (Step == kLanes<V>) return v;
  else
    return scan_lanes<2 * Step>(op(take<kLanes<V> - Step, 1>(identity, v, Count<kLanes<V>>{}), v),
                                identity, op);
}

template <class V> OPS_INLINE V last_lane(V v) {
  return take<kLanes<V> - 1, 0>(v, v, Count<kLanes<V>>{});
}

// `v`, with `identity` in the lanes that hold no element.
template <class V> OPS_INLINE V padded(V v, V identity, int count) {
  return live(~Int<V>{}, count) ? v : identity;
}

OPS_INLINE int live_count(i64 rest, int lanes) {
  return rest < 0 ? 0 : rest < lanes ? rest : lanes;
}

// The first true lane of a mask that has one.
template <class M> OPS_INLINE int first_true(M mask) {
  return horizontal_reduce(mask ? iota<M>(Count<kLanes<M>>{}) : splat<M>(kLanes<M>),
                           OPS_FUNCTION(minimum))[0];
}

template <class V> OPS_INLINE V positions(i64 first) { return iota<V>(Count<kLanes<V>>{}) + first; }

}  // namespace opsmith
