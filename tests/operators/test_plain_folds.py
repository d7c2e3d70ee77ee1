"""A ufunc's methods give NumPy's answers, whether or not a compiled kernel serves them."""

import numpy as np
import pytest

import opsmith as ops


@ops.ufunc
def add(a, b):
    return a + b


@ops.ufunc
def larger(a, b):
    return np.maximum(a, b)


PAIRS = [(add, np.add, "f4"), (add, np.add, "u1"), (larger, np.maximum, "i8")]


@pytest.mark.parametrize(("ours", "theirs", "dtype"), PAIRS)
def test_reduce_and_accumulate(ours, theirs, dtype):
    whole = np.random.default_rng(0).integers(200, size=(40, 300)).astype(dtype)
    for x in (whole, whole.T, whole[::2, ::-1]):
        for method, options in [
            ("reduce", {}),
            ("reduce", {"axis": -1, "keepdims": True}),
            ("reduce", {"axis": None}),
            ("reduce", {"axis": 1, "initial": 7}),
            ("accumulate", {"axis": 1}),
        ]:
            got = getattr(ours, method)(x, **options)
            wanted = getattr(theirs, method)(x, dtype=dtype, **options)
            assert type(got) is type(wanted)
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(("ours", "theirs", "dtype"), PAIRS)
def test_at(ours, theirs, dtype):
    rng = np.random.default_rng(0)
    got, indices = rng.integers(99, size=(50, 3)).astype(dtype), rng.integers(-50, 50, 4000)
    wanted = got.copy()
    for values in (rng.integers(99, size=(4000, 3)).astype(dtype), 2):
        ours.at(got, indices, values)
        theirs.at(wanted, indices, values)
        np.testing.assert_array_equal(got, wanted)
    indices[-1] = 50
    with pytest.raises(IndexError):
        ours.at(got, indices, 1)
    np.testing.assert_array_equal(got, wanted)
