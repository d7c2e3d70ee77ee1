"""What NumPy's own ufuncs do, ours do."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import assert_same, bfloat16

import opsmith as ops

add = ops.ufunc(lambda x, y: x + y)
decay = ops.ufunc(lambda total, x, *, rate=0.5: total * rate + x)
X = np.arange(24.0).reshape(2, 3, 4)


def test_where():
    mask = X % 3 == 0
    got = decay(X, 1, rate=2, where=mask, out=np.full_like(X, -1))
    assert_same(got, np.where(mask, 2 * X + 1, -1))
    x = X.copy()
    add.inplace(x, 1, where=mask)
    assert_same(x, X + mask)


def test_dtype_and_casting():
    small = np.array([100, 120], np.int8)
    for dtype in ("int32", "float32", bfloat16, complex):
        assert_same(add(small, small, dtype=dtype), (2 * small.astype(int)).astype(dtype))
    assert_same(add(X, 0.5, dtype=np.float32), np.add(X, 0.5, dtype=np.float32))
    assert_same(ops.less(X, 3, dtype=bool), X < 3)
    assert_same(ops.abs(np.array([3 + 4j]), dtype=float), np.array([5.0]))
    out = np.empty(X.shape, np.int32)
    assert_same(add(X, 0.75, out=out, casting="unsafe"), X.astype(np.int32))
    assert add(X, X, order="F").flags.f_contiguous
    refused = [
        lambda: add(X, X, dtype=np.int32),
        lambda: add(X, X, out=X.astype(np.float32), casting="safe"),
        lambda: ops.divide(small, small, dtype=np.int8),
    ]
    for call in refused:
        with pytest.raises(TypeError) as caught:
            call()
        assert isinstance(caught.value, ops.OpsmithError)


def test_numbers_stay_weak_on_this_path():
    x = np.ones(3, np.float32)
    assert add(x, 0.5, casting="same_kind").dtype == np.float32
    assert add(x, np.float64(0.5), casting="same_kind").dtype == np.float64
    assert add(x.astype(np.uint64), 2**63, casting="same_kind").dtype == np.uint64


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": -1},
        {"axis": None},
        {"axis": (0, 2), "keepdims": True},
        {"axis": 1, "initial": 5.0},
        {"axis": 1, "where": X > 3},
        {"axis": 1, "dtype": np.float32},
    ],
)
def test_reduce(options):
    assert_same(add.reduce(X, **options), np.add.reduce(X, **options))


def test_reduce_details():
    assert add.reduce(np.zeros(0)) == 0 and ops.multiply.reduce(np.zeros(0)) == 1
    assert add.reduce([1, 2, 3]) == 6 and add.reduce(np.array([1j, 2])) == 2 + 1j
    assert ops.divide.reduce(np.array([8, 2, 2])) == 2.0
    assert not ops.logical_and.reduce(np.array([2.0, 0.0]))
    assert ops.ufunc(lambda a, b: max(a, b)).reduce(X, axis=None) == 23
    assert_same(add.reduce(X, out=np.empty((3, 4))), X.sum(axis=0))
    assert decay.reduce(np.zeros(0), initial=3.0) == 3
    for call, kind in [
        (lambda: decay.reduce(np.zeros(0)), ValueError),
        (lambda: ops.subtract.reduce(X, axis=None), ValueError),
        (lambda: ops.exp.reduce(X), ValueError),
        (lambda: ops.less.reduce(X), TypeError),
        (lambda: add.reduce(X, axis=5), ValueError),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, ops.OpsmithError)


def test_folds_go_in_order_and_take_keywords():
    x, wanted = np.arange(1.0, 68), [1.0]
    for item in x[1:]:
        wanted.append(wanted[-1] * 0.25 + item)
    assert_same(decay.accumulate(x, rate=0.25), np.array(wanted))
    assert decay.reduce(x, rate=0.25) == wanted[-1]
    for axis in range(3):
        assert_same(add.accumulate(X, axis=axis), np.add.accumulate(X, axis=axis))
    assert_same(add.reduceat(x, [0, 4, 2]), np.add.reduceat(x, [0, 4, 2]))


def test_outer_and_at():
    assert_same(decay.outer(X[0], [1, 2], rate=2), np.add.outer(2 * X[0], [1, 2]))
    x = np.ones(4, np.float32)
    decay.at(x, [0, 0, 2], 1, rate=3)
    assert x.tolist() == [13, 1, 4, 1]
    ops.negative.at(x, [1])
    assert x[1] == -1
    counts = np.zeros(3, np.uint8)
    add.at(counts, np.array([0, 0, 1]), 1)
    assert counts.tolist() == [2, 1, 0]
    with pytest.raises(IndexError):
        add.at(x, [9], 1)


def test_pandas():
    a, b = pd.Series([1.0, 2.0], ["x", "y"]), pd.Series([10.0, 20.0], ["y", "x"])
    pd.testing.assert_series_equal(decay(a, b, rate=2), 2 * a + b)
    frame = pd.DataFrame({"p": [1, 2], "q": [0.5, 1.5]})
    pd.testing.assert_frame_equal(ops.exp(frame), np.exp(frame))
    assert add.reduce(a) == 3
    misnamed = ops.ufunc(name="add")(lambda x, y: x - y)
    pd.testing.assert_series_equal(misnamed(a, 1), a - 1)


def test_xarray():
    a, b = xr.DataArray([1.0, 2.0], dims="x"), xr.DataArray([1.0, 2.0, 3.0], dims="y")
    xr.testing.assert_identical(decay(a, b, rate=2), 2 * a + b)
    xr.testing.assert_identical(add(xr.Dataset({"a": a}), 1), xr.Dataset({"a": a + 1}))


def test_masked_arrays_and_subclasses():
    got = add(np.ma.array([1.0, 2.0, 3.0], mask=[0, 1, 0]), np.ma.array([1.0] * 3, mask=[1, 0, 0]))
    assert got.tolist() == [None, None, 4.0]

    class Tagged(np.ndarray):
        pass

    assert type(add(X.view(Tagged), 1)) is Tagged


def test_an_override_gets_a_true_ufunc():
    class Spy:
        def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
            return ufunc, method, inputs

    spy = Spy()
    ufunc, method, inputs = decay(spy, 2, rate=4)
    assert type(ufunc) is np.ufunc and (method, inputs) == ("__call__", (spy, 2))
    assert ufunc(np.ones(2), 2).tolist() == [6, 6]
    assert ufunc(np.ones(2), np.array([1, 2])).tolist() == [5, 6]
