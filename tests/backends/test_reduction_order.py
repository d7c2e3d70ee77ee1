"""A reduction walks memory in its own order, and gives the same bits for any number of threads."""

import numpy as np
import pytest

import opsmith as ops


def layouts(x):
    rolled = np.roll(range(x.ndim), 1)
    wide = np.zeros((*x.shape[:-1], 2 * x.shape[-1] + 1), x.dtype)
    padded, stepped = wide.copy()[..., : x.shape[-1]], wide[..., 1::2]
    padded[...] = stepped[...] = x
    return [
        x,
        np.asfortranarray(x),
        x.transpose(rolled).copy().transpose(np.argsort(rolled)),
        np.flip(np.flip(x).copy()),
        padded,
        stepped,
    ]


def spread(x, *, axis):
    """Three sweeps, a product that fuses into a sum, and a result of the whole shape."""
    centred = x - x.mean(axis, keepdims=True)
    deviation = np.sqrt((centred * centred).mean(axis, keepdims=True))
    return centred / deviation, deviation


def totals(x, *, axis):
    return x.sum(axis), (np.tanh(x) + 2).mean(axis), x.max(axis)


SIZES = [2, 3, 7, 9, 16, 20, 33, 129, 257, 300, 1025, 1100, 4099, 17000]


@pytest.mark.parametrize(
    ("body", "dtype", "rank", "axis"),
    [
        (totals, "f4", 2, 0),
        (totals, "f4", 2, 1),
        (totals, "f4", 3, None),
        (spread, "f8", 3, 1),
        (spread, "f4", 3, (0, 2)),
        (spread, "f8", 2, None),
    ],
)
def test_bits_never_follow_the_threads(body, dtype, rank, axis, set_threads):
    compiled, rng = ops.compile(body, static="axis"), np.random.default_rng(rank)
    shapes = [shape for shape in rng.choice(SIZES, (600, rank)) if shape.prod() < 400_000]
    for shape in shapes[:40]:
        x = (rng.normal(size=shape) + 1).astype(dtype)
        exact = body(x.astype("f8"), axis=axis)
        for laid_out in layouts(x):
            set_threads(1)
            first = compiled(laid_out, axis=axis)
            set_threads(int(rng.choice([2, 5, 64])))
            for got, alone, wanted in zip(compiled(laid_out, axis=axis), first, exact, strict=True):
                error = 50 * np.finfo(dtype).eps * (1 + abs(wanted).max())
                np.testing.assert_allclose(got, wanted, 0, error * np.sqrt(x.size / wanted.size))
                np.testing.assert_array_equal(got, alone, f"{shape} {laid_out.strides}")


@pytest.mark.parametrize(("dtype", "axis"), [("u1", 0), ("i4", 1), ("i8", None)])
def test_exact_folds_in_any_order(dtype, axis):
    def body(x):
        return x.sum(axis), x.min(axis), x.argmax(axis), np.maximum.accumulate(x, axis or 0)

    compiled, rng = ops.compile(body), np.random.default_rng(0)
    for shape in [shape for shape in rng.choice(SIZES, (300, 3)) if shape.prod() < 200_000][:25]:
        x = rng.integers(250, size=shape).astype(dtype)
        for laid_out in layouts(x):
            for got, wanted in zip(compiled(laid_out), body(x), strict=True):
                np.testing.assert_array_equal(got, wanted, f"{shape} {laid_out.strides}")


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_a_long_search_skips_only_blocks_without_the_extreme(dtype):
    rng = np.random.default_rng(0)
    marks = [(5, 5), (0, 0)] + [(-0.0, 0.0), (np.nan, -np.nan), (np.inf, 7)] * (dtype == "f4")
    for size in (5000, 40_000, 700_001):
        for pair in marks:
            x = -rng.integers(1, 1000, (2, size)).astype(dtype)
            x[0, rng.choice(size, 2)] = x[1, rng.choice(size, 2)] = pair
            np.testing.assert_array_equal(ops.argmax(x, 1), x.argmax(1))
            assert ops.argmax(x[0]) == x[0].argmax()


def test_a_search_of_a_transpose_counts_in_its_own_order():
    def body(x):
        return (y := x * 2).sum(), y.T.argmax(), y.transpose(1, 0, 2).argmin()

    x = np.random.default_rng(0).integers(10**6, size=(3, 5, 7))
    assert ops.compile(body)(x) == body(x)


def norm_backward(g, x, weight):
    """It reduces each row twice, and sums two terms over the rows."""
    normal = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1)
    slope, rows = (g * weight * normal).mean(-1, keepdims=True), tuple(range(x.ndim - 1))
    return g * weight - normal * slope, (g * normal).sum(rows), g.sum(rows)


@pytest.mark.parametrize(("dtype", "rank"), [("f4", 2), ("f8", 3)])
def test_column_sums_share_the_kernel_of_their_rows(dtype, rank, set_threads):
    if np.finfo(np.longdouble).eps == np.finfo(dtype).eps:
        pytest.skip("the reference needs a wider type, as NumPy adds columns in order")
    compiled, rng = ops.compile(norm_backward), np.random.default_rng(rank)
    shapes = [shape for shape in rng.choice(SIZES, (600, rank)) if shape.prod() < 400_000]
    for shape in [*shapes[:30], (0, 2, 40)[-rank:], (3, 0, 40)[-rank:]]:
        g, x = rng.normal(size=(2, *shape)).astype(dtype)
        weight = rng.normal(size=2 * shape[-1]).astype(dtype)[::2]
        exact = norm_backward(g.astype(np.longdouble), x.astype(np.longdouble), weight)
        for laid_out in (x, x[..., ::-1].copy()[..., ::-1], np.asfortranarray(x)):
            set_threads(1)
            first = compiled(g, laid_out, weight)
            set_threads(int(rng.choice([2, 5, 64])))
            for got, alone, wanted in zip(compiled(g, laid_out, weight), first, exact, strict=True):
                error = 20 * np.finfo(dtype).eps * (1 + abs(wanted).max(initial=0))
                np.testing.assert_allclose(got, wanted, 0, error)
                np.testing.assert_array_equal(got, alone, f"{shape} {laid_out.strides}")
    assert str(compiled.explain(*np.ones((2, *[40] * rank), dtype), weight)).count(": reduce") == 1


@pytest.mark.parametrize("length", [768, 770, 6272])
def test_rows_too_many_to_cache(length):
    x = np.random.default_rng(0).random((6_400_000 // length, length), "f4")
    got = ops.compile(lambda x: x - x.max(-1, keepdims=True))(x)
    np.testing.assert_array_equal(got, x - x.max(-1, keepdims=True))
