"""Reductions and matmul on random sizes, layouts and thread counts, against guard pages.

Sizes cluster round the points where a driver or a loop changes its way of working. Values are
small whole numbers, so NumPy in float64 gives the one right answer.
"""

import numpy as np
import pytest
from support import assert_same, guarded, inf, nan, scrambled, seeds

import opsmith as ops
from opsmith import _core

EDGES = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 96, 128, 256, 512, 1024, 2048, 4096, 16384]


@pytest.fixture
def rng(set_threads):  # which restores the count
    return np.random.default_rng(0)


def random_sizes(rng, count, most):
    while True:
        sizes = [max(1, int(rng.choice(EDGES) + rng.choice([-1, 0, 0, 1]))) for _ in range(count)]
        if np.prod(sizes, dtype=float) <= most:
            return sizes


def laid_out(rng, array):
    choice = rng.integers(5)
    if choice == 0:
        return scrambled(rng, array)
    if choice == 1 and array.ndim > 1:
        array = array.mT.copy().mT
    return guarded(array, rng.integers(2))


def call(rng, function, *arrays, **options):
    _core.set_threads(int(rng.choice([1, 1, 2, 3, 7, 64])))
    return function(*(laid_out(rng, array) for array in arrays), **options)


def folds(x, gain, *, axis):
    peak = x.max(axis, keepdims=True)
    above = (x > 0).sum(axis, keepdims=True)
    return (x - peak) * gain + (above // 3 % 2).astype(x.dtype), x.argmin(axis), (x * x).min(axis)


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_random_reductions(dtype, target, rng):
    function = ops.compile(static=["axis"])(folds)
    search = ops.compile(static=["axis"])(lambda x, *, axis: x.argmax(axis))
    for _ in seeds(40):
        shape, axis = random_sizes(rng, 3, 200_000), 1 if rng.random() < 0.3 else 2
        x = rng.integers(-3, 4, shape).astype(dtype)
        x[tuple(map(rng.integers, shape))] = 9
        gain = rng.integers(-2, 3, shape[-1]).astype(dtype)
        note = f"{shape} {axis}"
        wanted = folds(x, gain, axis=axis)
        results = [call(rng, function, x, gain, axis=axis)]
        outs = (laid_out(rng, x), *(laid_out(rng, np.zeros_like(w)) for w in wanted[1:]))
        results.append(function(outs[0], gain, out=outs, axis=axis))
        for result in results:
            for got, expected in zip(result, wanted, strict=True):
                assert_same(got, expected, signs=False, note=note)
        assert_same(call(rng, search, x, axis=axis), x.argmax(axis=axis), note=note)


def test_a_row_has_the_same_bits_in_any_batch(target, rng):
    function = ops.compile(lambda x: ops.softmax(ops.layer_norm(x)))
    for _ in seeds(30):
        rows, length = random_sizes(rng, 2, 100_000)
        x = rng.standard_normal((rows + 1, length + 15), np.float32)
        whole = function(x)
        np.testing.assert_allclose(call(rng, function, x), whole, rtol=1e-5)
        assert_same(function(x[-1:]), whole[-1:])


@pytest.mark.parametrize("length", [3, 16, 19, 67, 1030])
def test_extremes_keep_nan_and_the_sign_of_zero(length, target):
    function = ops.compile(lambda x: (x.max(-1), x.min(-1), x.argmax(-1)))
    for rest, odd, most, least in [
        (-0.0, 0.0, 0.0, -0.0),
        (0.0, -0.0, 0.0, -0.0),
        (-1.0, -0.0, -0.0, -1.0),
        (inf, nan, nan, nan),
        (-inf, -nan, nan, nan),
    ]:
        x = np.where(np.eye(length, dtype=bool), odd, rest).astype(np.float32)
        highs, lows, places = function(x)
        assert_same(highs, np.full(length, most, np.float32))
        assert_same(lows, np.full(length, least, np.float32))
        assert_same(places, x.argmax(-1))


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
def test_random_products(dtype, target, rng):
    plain, dense = ops.compile(lambda a, b: a @ b), ops.compile(lambda a, b, c: a @ b + c)
    for _ in seeds(80):
        batch, m, k, n = random_sizes(rng, 4, 3_000_000 if dtype == "int32" else 30_000_000)
        if batch * max(m * k, k * n, m * n) > 1_500_000:
            continue
        shapes = (batch, m, k), (batch, k, n), (batch, m, n)
        a, b, c = (rng.integers(-1, 2, shape, np.int8).astype(dtype) for shape in shapes)
        product, note = a.astype(float) @ b.astype(float), str(shapes)
        assert_same(call(rng, plain, a, b), product.astype(dtype), signs=False, note=note)
        out = laid_out(rng, np.zeros_like(c))
        assert_same(call(rng, plain, a, b, out=out), product.astype(dtype), signs=False, note=note)
        assert_same(call(rng, dense, a, b, c), (product + c).astype(dtype), signs=False, note=note)
        out = laid_out(rng, c)
        assert_same(dense(a, b, out, out=out), (product + c).astype(dtype), signs=False, note=note)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_few_rows_against_a_large_weight(dtype, target, rng):
    function = ops.compile(lambda a, b: a @ b)
    for rows, offset in zip((1, 2, 4, 5, 6, 7, 10, 16, 32, 33), range(10), strict=True):
        a, memory = (rng.integers(-1, 2, n, np.int8).astype(dtype) for n in ((rows, 300), 350_000))
        for b in (memory[offset:][:336_000].reshape(300, -1), memory[:336_000].reshape(-1, 300).T):
            wanted = (a.astype(float) @ b.astype(float)).astype(dtype)
            assert_same(function(a, b), wanted, signs=False, note=str(rows))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many_small_matrices(dtype, target, rng):
    function = ops.compile(lambda a, b, c: (a @ b, ops.relu(b.mT @ a.mT + c)))
    for _ in seeds(40):
        batch, (m, k, n) = rng.choice([1, 2, 300]), rng.integers(1, 20, 3)
        shapes = (batch, m, k), (batch, k, n), (m,)
        a, b, c = (rng.integers(-3, 4, shape).astype(dtype) for shape in shapes)
        for got, wanted in zip(
            call(rng, function, a, b, c), (a @ b, np.maximum((a @ b).mT + c, 0)), strict=True
        ):
            assert_same(got, wanted, signs=False, note=str(shapes))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_empty_arrays_are_never_read(dtype):
    folds = ops.compile(lambda x, y: (x.sum(0), (x * y).prod(1), x.cumsum(0), x @ x.mT, x.mT @ x))
    for shape in [(0, 3), (3, 0), (0, 40), (40, 0), (0, 0)]:
        x, y = np.zeros(shape, dtype), np.ones((shape[0], 1), dtype)
        for strides in [(0, 0), (x.itemsize * shape[1], x.itemsize)]:
            empty = guarded(np.lib.stride_tricks.as_strided(x, strides=strides), at_end=True)
            for got, wanted in zip(folds(empty, y), folds.__wrapped__(x, y), strict=True):
                assert_same(got, wanted)


def test_no_thread_count_changes_a_product(target, rng):
    function = ops.compile(lambda a, b: a @ b)
    for _ in seeds(60):
        m, k, n = random_sizes(rng, 3, 20_000_000)
        a, b = (laid_out(rng, rng.standard_normal(s, np.float32)) for s in ((m, k), (k, n)))
        results = []
        for threads in (1, 2, 5):
            _core.set_threads(threads)
            results.append(function(a, b))
            assert_same(results[-1], results[0], note=f"{m, k, n} {a.strides} {b.strides}")


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_integer_products_wrap(dtype, rng):
    function = ops.compile(lambda a, b: a @ b)
    for shape in [*(random_sizes(rng, 3, 2_000_000) for _ in seeds(12)), (5, 9000, 7)]:
        (m, k, n), limits = shape, np.iinfo(dtype)
        a, b = (rng.integers(limits.min, limits.max, s, dtype) for s in ((m, k), (k, n)))
        assert_same(call(rng, function, a, b), a @ b, note=str(shape))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_with_its_own_transpose(dtype, target, rng):
    """Half of it is mirrored, but the epilogue's other operands have no symmetry."""
    function = ops.compile(lambda x, c: (x.mT @ x) * 2 + c + c[..., :1])
    plain = ops.compile(lambda x, y: x.mT @ y)
    for shape in [(64, 33), (70, 65), (2, 300, 130), (5000, 100), (90, 701), (2100, 290)]:
        x = laid_out(rng, rng.integers(-2, 3, shape).astype(dtype))
        product = x.mT @ x
        c = laid_out(rng, rng.integers(-9, 9, product.shape).astype(dtype))
        assert_same(function(x, c), product * 2 + c + c[..., :1], signs=False)
        assert_same(plain(x, x), product, signs=False)
        assert_same(plain(x, x[..., 1:]), product[..., 1:], signs=False)


def test_no_thread_count_changes_a_product_with_a_vector(rng, set_threads):
    function = ops.compile(lambda a, v: a @ v)
    for _ in seeds(40):
        m, k = random_sizes(rng, 2, 1_000_000)
        a, v = (laid_out(rng, rng.standard_normal(s, np.float32)) for s in ((m, k), k))
        set_threads(1)
        first = function(a, v)
        np.testing.assert_allclose(first, a.astype(float) @ v, atol=1e-6 * k**0.5 + 1e-6)
        set_threads(5)
        assert_same(function(a, v), first, note=f"{m, k} {a.strides}")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tall_matrix_times_a_tiny_one(dtype, target, rng):
    product = ops.compile(lambda a, b: a @ b)
    for rows, depth, cols in np.ndindex(3, 5, 18):
        a = rng.integers(-3, 4, ([2, 9, 131][rows], depth + 1)).astype(dtype)
        b = rng.integers(-3, 4, (depth + 1, cols + 1)).astype(dtype)
        out = guarded(np.empty_like(a @ b), at_end=True)
        assert_same(product(guarded(a, True), guarded(b, True), out=out), a @ b, signs=False)
