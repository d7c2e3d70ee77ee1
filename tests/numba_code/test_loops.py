"""What a compiled loop does for itself, with no call of Python."""

import copy
import itertools
import warnings

import numpy as np
import pytest

import opsmith as ops
import opsmith.numba as numba
from opsmith.errors import TraceError

special = pytest.importorskip("scipy.special")


def agree(compiled, function, *calls, rtol=1e-12):
    with warnings.catch_warnings(action="error", category=numba.PerformanceWarning):
        for args in calls:
            found, wanted = (f(*copy.deepcopy(args)) for f in (compiled, function))
            for a, b in zip(found, wanted, strict=True):
                np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol, strict=True)


def test_searches():
    def function(rows, table, small):
        found = np.zeros((len(rows), 6), np.int64)
        for i, row in enumerate(rows):
            found[i, :3] = np.argmax(row), np.argmin(row * 2), np.argmax(rows[: len(row), i % 2])
            found[i, 3:5] = np.searchsorted(table, row[0]), np.searchsorted(table, row[1], "right")
            found[i, 5] = np.searchsorted(small[i % 3 :], (i - 9) * 20)
        return (found,)

    rng, calls = np.random.default_rng(0), []
    for size in 2, 7, 33, 300:
        rows = rng.choice([np.nan, *range(-5, 25)], (40, size))
        calls.append((rows, np.sort(rows[0]), np.arange(-100, 100, 10, dtype=np.int8)))
    agree(ops.jit(function), function, *calls)


def test_an_index_that_leaves_its_range_in_a_loop():
    def function(x, starts, out):
        for start in starts:
            for k in range(5):
                if x[start - k] > 1:
                    out[2 * k + start] += x[start - k]
        return (out,)

    compiled, x = ops.jit(function), np.arange(20.0)
    agree(compiled, function, (x, np.array([4, 11, 2, -3, 0]), np.zeros(20)))
    outs = np.zeros((2, 20))
    for f, out in zip((compiled, function), outs, strict=True):
        with pytest.raises(IndexError):
            f(x, np.array([5, 14]), out)
    assert (outs[0] == outs[1]).all()


def test_fastmath_makes_reductions_of_sums():
    def function(x, rows, picks):
        total, count = 0.0, 0
        for i in range(len(x)):
            if x[i] > 0:
                total += x[i] ** 2
                count += 1
        sums = np.zeros(len(picks))
        for k in range(len(picks)):
            dot = 0.0
            for i in range(len(x)):
                dot += x[i] * rows[picks[k], i]
            sums[k] = dot
        return total, count, sums

    compiled, rng = numba.njit(fastmath=True)(function), np.random.default_rng(0)
    calls = [(rng.normal(size=n), rng.normal(size=(3, n)), np.array([2, -3])) for n in (0, 5, 100)]
    agree(compiled, function, *calls)
    assert str(compiled.explain(*calls[-1])).count("reduc") >= 2


def test_scipys_own_functions():
    def function(matrices, x):
        found = np.zeros((len(matrices), *matrices.shape[1:]))
        for i, a in enumerate(matrices):
            found[i] = np.linalg.inv(a) + np.linalg.cholesky(
                a @ a.T + np.eye(len(a))
            ) * np.linalg.det(a)
            found[i, 0] += (
                np.linalg.solve(a, x) + special.digamma(i + 0.5) + special.gammainc(2.0, x[0])
            )
            found[i, 1] += np.interp(a[0], x, a[1]) + np.interp(a[0, 0], x, x * x) + np.median(a[0])
        return (found,)

    compiled, rng = ops.jit(function), np.random.default_rng(0)
    agree(
        compiled,
        function,
        *((rng.normal(size=(9, n, n)), np.sort(rng.random(n))) for n in (2, 5)),
        rtol=1e-9,
    )
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        compiled(np.zeros((2, 2, 2)), np.arange(2.0))


def test_interp_at_special_points():
    xp, x = np.array([0.0, 1, 1, 2, 4]), np.array([-1, 0, 0.5, 1, 1.5, 3, 4, 5, np.nan, np.inf])
    function = ops.compile(lambda x, xp, fp: np.interp(x, xp, fp, right=9.0))
    for fp in np.arange(5.0), np.array([np.inf, np.inf, 1, -np.inf, np.nan]):
        for n in 5, 1:
            np.testing.assert_array_equal(
                function(x, xp[:n], fp[:n]), np.interp(x, xp[:n], fp[:n], right=9.0)
            )


def test_products_under_a_modulus():
    def function(state, modulus, n):
        total = 0
        for k in range(n):
            state = (state * 2862933555777941 - 3037000493) % modulus
            total ^= pow(state, k - 2, modulus) ^ ((k + 2**40) * state % -modulus)
            total ^= (k - state * state) % modulus
        return state, total

    compiled = ops.jit(function)
    for args in (2**55 + 1, 2**61 - 1, 50), (-12345, 1_000_003, 9):
        assert compiled(*args) == function(*args)


def test_a_product_of_numpys_wraps_beside_the_same_one_of_pythons():
    def function(a, b):
        wrapped, exact = int((a * b)[0]), int(a[0]) * int(b[0]) % 1009
        with np.errstate(over="ignore"):
            own = int(a[0] * b[0])
        return (own + exact) % 1009, float(own), wrapped

    args = np.array([2**40 + 1]), np.array([2**41 + 7])
    assert ops.jit(function)(*args) == function(*args)


def test_views_of_bits_and_tuples_of_arrays():
    def function(x, y, picks):
        for k in picks:
            own = (x, y, x[1:])[k]
            own.view(np.int64)[0] += 1 + (x.dtype.type(k).view(np.uint64) > 0)
        return x, y

    agree(
        ops.jit(function), function, (np.ones(3), np.zeros(2), np.array([0, 2, -2, 1, 2])), rtol=0
    )


def over_grids(x, stop):
    total, last, picks = 0, (0, 0, 0), np.zeros(x.size)
    for k, v in enumerate(x.flat):
        picks[k] = v * k
    for index in np.ndindex(x.shape):
        if x[index] < 0.2:
            continue
        total, last = total + x[index], index
        if total > stop:
            break
    else:
        total = -total
    for i, j in itertools.product(range(1, len(x)), range(3, 0, -2)):
        total += i * j
    return total, last, picks


@pytest.mark.parametrize("shape", [(2, 3, 4), (1, 1, 1), (3, 0, 2), (5, 1, 7)])
def test_a_loop_over_a_grid_is_a_nest_that_ends_as_one_loop_does(shape):
    jitted, x = ops.jit(over_grids), np.random.default_rng(0).random(shape[::-1]).T
    for stop in 2.0, 1e9:
        np.testing.assert_equal(jitted(x, stop), over_grids(x, stop))


def whole_powers(x):
    return x[0] ** 6, x[0] ** -5, x[1] ** 13, x[2] ** 4


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_constant_integer_power_has_numbas_bits(dtype):
    ours, theirs = numba.njit(whole_powers), pytest.importorskip("numba").njit(whole_powers)
    for x in np.random.default_rng(0).uniform(-3, 3, (20, 3)).astype(dtype):
        assert ours(x) == theirs(x)


def wrapped(a, b, out):
    for i in range(len(a)):
        out[i] = a[i] % b[i], a[i] % 8, a[i] // 8, a[i] % 1


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "u8"])
def test_remainders_near_their_divisor(dtype):
    info = np.iinfo(dtype)
    ends = [x + d for x in (0, 8, -8, 16, 100, info.max, info.min, 2**61) for d in (-2, -1, 0, 1)]
    a, b = np.array(
        list(itertools.product([x for x in ends if info.min <= x <= info.max], repeat=2)), dtype
    ).T
    found, wanted = np.zeros((2, len(a), 4), dtype)
    ops.jit(wrapped)(a, b, found)
    with np.errstate(all="ignore"):
        wrapped(a, b, wanted)
    np.testing.assert_array_equal(found, wanted)


def next_prime(n):
    found = -1
    for k in range(n, 2 * n):
        for d in range(2, k):
            if k % d == 0:
                break
        else:
            found = k
            break
    k = found
    while True:
        k, d = k + 1, 2
        while d * d <= k:
            if k % d == 0:
                break
            d += 1
        else:
            if k % 4 == 1:
                break
    return found, k


@pytest.mark.parametrize("jit", [ops.jit, numba.njit])
def test_a_break_in_a_loops_else_leaves_the_loop_round_it(jit):
    agree(jit(next_prime), next_prime, (20,), (90,), (2,))


def changing_factors(x, rows):
    total, items = 0.0, [x[0]]
    for v in x:
        items.append(v)
    for a, b, c in itertools.product(x, rows.flat, items):
        x[-1] += 1
        rows[-1, -1] += 2
        items[-1] += 3
        total += a * b + c
    for a, row in itertools.product(x, rows):
        rows[-1, 0] += 1
        total += a * row[0]
    return (total,)


def test_a_product_takes_its_items_first():
    calls = ((np.arange(n + 1.0), np.ones((n, 2))) for n in (2, 5))
    agree(ops.jit(changing_factors), changing_factors, *calls)


def resumed(x):
    each, total = x.flat, 0.0
    for v in each:
        if v > 1:
            break
    for v in each:
        total += v
    return total


def in_pairs(x):
    each, total = x.flat, 0.0
    for a, b in zip(each, each, strict=False):
        total += a * b
    return total


def on_each_trip(x):
    each, total = x.flat, 0.0
    for _ in range(int(x[-1, -1])):
        for v in each:
            total += v
    return total


@pytest.mark.parametrize("function", [resumed, in_pairs, on_each_trip])
def test_a_second_loop_over_one_flat_iterator_is_refused(function):
    with pytest.raises(TraceError, match="may have gone over this"):
        ops.jit(function)(np.arange(9.0).reshape(3, 3))


def flats(x):
    each, total = x.flat, sum(x.flat) + max(x.flat) + len(list(x.flat))
    for k, (a, b) in enumerate(zip(each, x.T.flat, strict=True)):
        total += k * a * b + each[0] * 0 if k < 0 else a
    for a, b in zip(x.flat, [1, 2], strict=False):
        total += a * b
    return total, sum(v * v for v in x.flat)


def test_each_flat_iterator_serves_one_loop():
    agree(ops.jit(flats), flats, *((np.arange(2.0 * n).reshape(2, n),) for n in (3, 4)))


def through_ravel(x):
    x.T.ravel()[0] += 1
    return x * 1


def through_reshape(x):
    x.T.reshape(x.shape)[0] += 1
    return x * 1


@pytest.mark.parametrize("function", [through_ravel, through_reshape])
def test_a_write_is_not_lost_where_sizes_happen_to_make_a_view(function):
    jitted = ops.jit(function)
    for shape in (2, 3), (1, 3), (3, 1), (3, 3), (4, 5):
        wanted = function(np.zeros(shape))
        if wanted.any():
            with pytest.raises(TraceError, match="may or may not share"):
                jitted(np.zeros(shape))
        else:
            np.testing.assert_array_equal(jitted(np.zeros(shape)), wanted)


def listed(x):
    rows, numbers, mixed = [], [], []
    for k in range(len(x)):
        rows.append((k, float(x[k]), k > 1, complex(k, 1)))
        numbers.append(k * 0.5)
        mixed.append((k, x[k]))
    return rows, len(x), numbers, x * 2, *[mixed, numbers][: 2 * (x.ndim - x.itemsize // 8)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lists_come_back_with_pythons_own_items(dtype):
    jitted = ops.jit(listed)
    for n in 4, 0, 300:
        assert repr(jitted(x := np.arange(n, dtype=dtype))) == repr(listed(x))


def narrowed(out):
    for i in range(len(out)):
        out[i] = np.uint8(i) + np.int8(i + 1) + out.dtype.type(i * 2**30)
    return out, np.uint32(5 - len(out)), np.uint64(5 - len(out)), np.uint8(300), np.uint16(-1)


def test_a_cast_of_a_counter_or_a_length_wraps_as_in_numba():
    theirs = pytest.importorskip("numba").njit(narrowed)
    agree(numba.njit(narrowed), theirs, (np.zeros(300, np.int32),), (np.zeros(2, np.int32),))
