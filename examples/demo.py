"""Writes SwiGLU once, checks it against NumPy, and times both."""

import timeit

import numpy as np

import opsmith as ops


@ops.ufunc
def swiglu(x, gate, *, beta=1.0):
    return x * gate * ops.sigmoid(beta * gate)


def numpy_swiglu(x, gate, *, beta=1.0):
    return x * gate / (1 + np.exp(-beta * gate))


def main():
    rng = np.random.default_rng(0)
    print(f"{'elements':>10} {'NumPy':>12} {'opsmith':>12} {'speed-up':>9}")
    for size in (1 << 10, 1 << 16, 1 << 22):
        x, gate = rng.standard_normal((2, size), np.float32)
        np.testing.assert_allclose(swiglu(x, gate), numpy_swiglu(x, gate), rtol=1e-5)
        calls = max(3, (1 << 23) // size)
        theirs, ours = (
            min(timeit.repeat(lambda f=f, x=x, gate=gate: f(x, gate), number=calls, repeat=5))
            / calls
            for f in (numpy_swiglu, swiglu)
        )
        print(f"{size:>10,} {theirs * 1e6:>9.1f} us {ours * 1e6:>9.1f} us {theirs / ours:>8.1f}x")


if __name__ == "__main__":
    main()
