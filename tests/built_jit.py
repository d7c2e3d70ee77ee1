"""The functions that test_build_jit.py builds, and built_jit.c calls."""

import numpy as np

import opsmith as ops

N = ops.DimVar("N")
Vector, Matrix = ops.Tensor([N], "float64"), ops.Tensor([N, ops.DimVar("M")], "float64")
TAPS = np.array([0.25, 0.5, 0.25])


class Diverged(ValueError):
    pass


@ops.jit
def helper(x):  # nothing describes it, so it is left out
    return x


@ops.jit
def smooth(u: Vector, steps: int = 1):
    for _ in range(steps):
        u[1:-1] = TAPS[0] * u[:-2] + TAPS[1] * u[1:-1] + TAPS[2] * u[2:]
    return u


@ops.jit
def drain(x: Vector, floor: float):
    """Its first result's size depends on the data, which it also changes."""
    high = x[x > floor]
    x[x > floor] = floor
    return high, len(high)


@ops.jit
def gather(a: Matrix, rows: ops.Tensor([N], "int64"), out: Vector):
    """Each trip holds memory of its own when it fails."""
    total = 0.0
    for i in ops.prange(len(a)):
        row = np.sort(a[i] * 2)
        out[i] = row @ a[rows[i]]
        if out[i] < 0:
            raise Diverged(f"row {i} gave {out[i]}")
        total += out[i]
    return total


@ops.jit
def ramp(n: int, reverse: bool = False):
    steps = np.arange(n) * 1.0
    return steps[::-1] if reverse else steps


@ops.ufunc(dtypes="float64")
def double(x):
    return x * 2
