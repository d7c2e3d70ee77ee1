"""Measures how many float32 multiply-adds one core can do when nothing touches memory."""

import ctypes
import time

from opsmith.codegen import headers
from opsmith.runtime.loader import load

_SOURCE = """
using namespace opsmith;
extern "C" i64 opsmith_entry(i64 steps) {
  using V = Vec<f32, kVectorBytes / 4>;
  V sums[12], a = splat<V>(1.0f / steps), b = a + a;
  OPS_EACH(i, 12) sums[i] = a * f32(i);
  for (i64 step = 0; step < steps; step++) OPS_EACH(i, 12) sums[i] = fma(sums[i], a, b);
  OPS_EACH(i, 12) a += sums[i];
  return steps * 12 * kLanes<V> * 2 + (a[0] < 0);
}
"""


def multiply_add_peak() -> float:
    """In floating-point operations a second: the best of twenty runs."""
    address = load(headers.joined(["vector.h"]) + _SOURCE)
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)

    def rate() -> float:
        start = time.perf_counter()
        return run(5_000_000) / (time.perf_counter() - start)

    return max(rate() for _ in range(20))
