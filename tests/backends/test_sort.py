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


@pytest.mark.parametrize("dtype", ["u1", "i4", "f4", "f8"])
def test_a_run_of_positions_is_selected(dtype):
    def body(x, *, k):
        order = np.argsort(x, kind="stable")
        return order[:k], np.argsort(x[::-1], kind="stable")[::-1][:k], np.sort(x)[k // 2 : k]

    def middle(x):
        return np.median(x), np.partition(x, len(x) // 3), np.argpartition(x, -1 - len(x) // 5)

    compiled, parted, rng = (
        ops.compile(body, static="k"),
        ops.compile(middle),
        np.random.default_rng(0),
    )
    for count in [2, 5, 64, 97, 300, 5001]:
        for line in lines(rng, dtype, count):
            k, ranked = int(rng.choice([0, 5, 40])), np.sort(line)
            for got, wanted in zip(compiled(line, k=k), body(line, k=k), strict=True):
                np.testing.assert_array_equal(got, wanted)
            median, values, order = parted(line)
            np.testing.assert_array_equal(median, np.median(line))
            for got, at in ((values, count // 3), (line[order], count - 1 - count // 5)):
                np.testing.assert_array_equal(got[at], ranked[at])
                np.testing.assert_array_equal(np.sort(got[:at]), ranked[:at])
                np.testing.assert_array_equal(np.sort(got[at:]), ranked[at:])


@pytest.mark.parametrize("dtype", ["i1", "f4", "i8"])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_a_stable_sorts_start(dtype, largest):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    for count in [3, 100, 3000]:
        x = torch.from_numpy(np.stack(list(lines(rng, dtype, count))))
        for k, (rows, dim) in zip([1, 3, count // 4, count], [(x, 1), (x.T, 0)] * 2, strict=True):
            wanted = (
                own.narrow(dim, 0, k) for own in rows.sort(dim=dim, descending=largest, stable=True)
            )
            for got, own in zip(ops.aten.topk(rows, k, dim, largest), wanted, strict=True):
                torch.testing.assert_close(got, own, rtol=0, atol=0, equal_nan=True)


def test_medians_along_axes():
    x = np.random.default_rng(0).normal(size=(4, 7, 10))
    x[1, 2, 3] = np.nan
    median = ops.compile(lambda x, *, axis, keepdims: np.median(x, axis, keepdims=keepdims))
    for axis, keepdims in [((0,), False), ((0, 2), True), ((1,), False), (None, False)]:
        wanted = np.median(x, axis, keepdims=keepdims)
        np.testing.assert_array_equal(median(x, axis=axis, keepdims=keepdims), wanted, strict=True)
