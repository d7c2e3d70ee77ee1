// Lets flooring.h and body_types.h take a scalar for a vector of one lane.
#pragma once
#include "gpu_math.h"

#define OPS_ONE_LANE
#define OPS_INLINE OPS_DEVICE

namespace opsmith {

template <class V> using Elem = V;
template <class V> using Narrowest = V;
template <class V> using Int = bool;
template <class V> constexpr int kLanes = 1;
template <class V> OPS_DEVICE V splat(V x) { return x; }
template <class V> OPS_DEVICE V first_lane(V x) { return x; }

}  // namespace opsmith
