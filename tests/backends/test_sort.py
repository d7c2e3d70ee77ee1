"""The vector sort, at every length near its leaves and on keys that defeat a pivot."""

import numpy as np
import pytest

import opsmith as ops


def lines(rng, dtype, count):
    bits = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    ramp = np.arange(count)
    yield from (bits, np.sort(bits), np.sort(bits)[::-1])
    yield from (x.astype(dtype) for x in (ramp % 3, np.minimum(ramp, ramp[::-1]) % 100, ramp * 0))
    if np.dtype(dtype).kind == "f":
        yield rng.choice(np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1], dtype), count)
        close = (1 + rng.integers(50, size=count) * np.finfo(dtype).eps).astype(dtype)
        yield np.where(ramp % 17, close, bits)
    else:
        yield rng.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype), count)


def check(dtype):
    both, rng = ops.compile(lambda x: (np.sort(x), np.argsort(x))), np.random.default_rng(0)
    for count in [*range(1, 70), 127, 128, 129, 200, 257, 1023, 1024, 5001, 70_003]:
        for line in lines(rng, dtype, count):
            values, order = both(line)
            np.testing.assert_array_equal(order, np.argsort(line, kind="stable"))
            np.testing.assert_array_equal(values, line[order])


@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "i4", "u4", "i8", "u8", "f2"])
def test_each_dtype(dtype):
    check(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_instruction_set(dtype, target):
    check(dtype)
