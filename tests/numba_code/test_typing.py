"""opsmith.numba gives the dtypes and the values that Numba gives."""

import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import seeds

import opsmith as ops
import opsmith.numba as ours

theirs = pytest.importorskip("numba")
DTYPES = "bool int8 uint8 int32 uint32 int64 uint64 float32 float64".split()


def assert_same(found, wanted, note=""):
    assert type(found) is type(wanted), note
    if isinstance(wanted, tuple):
        for k, pair in enumerate(zip(found, wanted, strict=True)):
            assert_same(*pair, f"{note} result {k}")
    elif np.asarray(wanted).dtype.kind in "fc":
        np.testing.assert_allclose(found, wanted, rtol=2e-6, err_msg=note, strict=True)
    else:
        np.testing.assert_array_equal(found, wanted, note, strict=True)


def agree(function, calls, *signature, **options):
    both = [x.njit(*signature, **options)(function) for x in (ours, theirs)]
    for args in calls:
        assert_same(*(f(*args) for f in both), str(args))


def scalars(a, b):
    picked = a if a > b else b
    results = a + b, a - b, a * b + 1, a / b, a // b, a % b, -a, a**2, a * 0.5, b**-1
    more = (
        max(a, b),
        picked,
        np.maximum(a, b),
        np.sqrt(b),
        math.sqrt(b),
        math.floor(a),
    )
    return (
        np.full(1, results[0]),
        np.full(1, more[0]),
        np.full(1, picked),
        np.full(1, more[2]),
        np.full(1, more[3]),
        np.full(1, more[4]),
        np.full(1, int(a) - int(b)),
        results,
        more,
    )


def arrays(a, b):
    named = a + b
    return (
        named * 2,
        (a + b) * 2,
        (a * b) / 3,
        a * 0.5,
        a * b[0],
        np.where(a > b, a, 1),
        np.exp(-1.0 * b),
        np.minimum(a, b),
        a.sum(),
    )


def pairs(count):
    every = list(itertools.product(DTYPES, repeat=2))
    np.random.default_rng(0).shuffle(every)
    return every[: len(seeds(count))]


@pytest.mark.parametrize(("first", "second"), [("uint8", "uint8"), ("float32", "int32"), *pairs(2)])
def test_scalars(first, second):
    values = (100, 7), (3, 120), (1, 1)
    agree(scalars, [(np.dtype(first).type(a), np.dtype(second).type(b)) for a, b in values])


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("uint8", "uint8"), ("float32", "int32"), *pairs(1)])
def test_arrays(first, second):
    agree(arrays, [(np.array([100, 120, 0], first), np.array([127, 100, 1], second))])


def test_a_sum_that_starts_from_pythons_zero_has_64_bits():
    def variance(x, is_sample):
        total, squares, count = 0.0, 0, 0
        for v in x:
            total, squares, count = total + v, squares + v * v, count + 1
        if len(x) < 2:
            return 0
        return (squares - total * total / count) / (count - is_sample)

    x = np.random.default_rng(0).random(10_000, np.float32) + 100
    agree(variance, [(x, False), (x[:1], True), (x[:100], True)])


def test_integers_wrap_and_casts_never_fail():
    def function(n, out):
        h = 1469598103934665603
        for i in range(n):
            h = (h ^ i) * 1099511628211
        out[0], out[1] = h, 300.7
        flags = ~(n > 2), 2**-1, math.log(0.0), math.sqrt(-1.0 - n), np.uint32(-1), n << 62
        return h, out.copy(), flags, len(range(n / 2, n))

    agree(function, [(n, np.zeros(2, np.int16)) for n in (0, 3, 1000)])


def test_a_zero_divisor_follows_the_error_model():
    def function(a, b):
        return a / b, a // b

    for a in 1, 1.0:
        with pytest.raises(ZeroDivisionError):
            ours.njit(function)(a, 0)
    agree(function, [(1, 0)], error_model="numpy")


def test_signatures_and_locals():
    def function(x, k):
        small = k
        for i in range(len(x)):
            small += x[i]
        return small / 3

    signatures = ["f4(i8[:], i4)", "i8(f8[:], f8)"]
    calls = (np.arange(100), 2**33 + 1), (np.ones(300), 2), (np.arange(3), 1.5)
    both = [x.njit(signatures, locals={"small": x.uint8})(function) for x in (ours, theirs)]
    for args in calls[:1] + calls[2:]:
        assert_same(*(f(*args) for f in (*both, ours.njit(both[1]))[1:]))
        assert_same(*(f(*args) for f in both))
    assert both[0](np.ones(30), 2) == 10
    with pytest.raises(TypeError, match="no signature takes"):
        both[0](np.ones(3, np.float32), 1)


@pytest.mark.parametrize("numba", [ours, theirs])
def test_a_helper_keeps_its_meaning_in_any_body(numba):
    @numba.njit("i4(u1, u1)")
    def helper(a, b):
        return (a + b) * 2**24 if a else -1

    @numba.vectorize
    def halved(a):
        return (a + a) / 4

    x = np.uint8([200, 100])
    assert ops.jit(lambda x: (helper(x[0], x[1]), x[0] + x[1]))(x) == (helper(*x), 44)
    assert ops.ufunc(lambda a: helper(a, a))(x).tolist() == [helper(a, a) for a in x]
    assert ops.compile(lambda x: halved(x))(x).tolist() == [100, 50]


def test_vectorize():
    def function(a, b):
        return a * b + 0.1 if a > 1 else 1 / b

    for given in (["f4(f4, f4)", "f8(f8, f8)"],), ():
        both = [x.vectorize(*given, nopython=True)(function) for x in (ours, theirs)]
        for args in (
            (np.float32([1, 2]), np.float32(3)),
            (np.arange(3)[:, None], np.int8([1, 4])),
            (2.0, 3.0),
        ):
            assert_same(*(f(*args) for f in both))


def test_guvectorize():
    def function(x, k, out, total):
        total[0] = 0
        for i in range(len(x)):
            total[0] += x[i]
            out[i] = total[0] * k

    signatures = ["(i4[:], i4, i4[:], i8[:])", "(f8[:], f8, f8[:], f8[:])"]
    both = [x.guvectorize(signatures, "(n),()->(n),()")(function) for x in (ours, theirs)]
    x = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    for args in (x, np.int32(2)), (x[0, 0], np.ones((2, 1))), (x[0, 0], 0.5):
        assert_same(*(f(*args) for f in both))
    assert_same(*(f(x, np.int32(1), axis=1) for f in both))


def test_what_numba_overloads_is_refused():
    def helper(x):
        pass

    theirs.extending.overload(helper)(lambda x: lambda x: x + 1)
    plain = theirs.extending.register_jitable(lambda x: x + 2)
    assert ours.njit(lambda x: plain(x))(1) == 3
    with pytest.raises(
        ops.OpsmithError, match=r"test_typing.py:\d+: helper is compiled by `@overload`"
    ):
        ours.njit(lambda x: helper(x))(1)


def test_a_function_can_be_pickled():
    assert (
        pickle.loads(pickle.dumps(ours.njit(fastmath=True)(arrays)))(np.ones(1), np.ones(1))[0] == 4
    )


INSTALLED = """
import opsmith.numba
opsmith.numba.install()
import numba, numpy as np, pytest
from numba import float64, njit, types
from numba.core.errors import TypingError
from numba.experimental import jitclass
from numba.extending import intrinsic, overload
from numba.np.linalg import _LAPACK
from numba.typed import List

@intrinsic
def popcount(context, x): ...
@jitclass([("x", float64)])
class Point: ...
def helper(x): ...
overload(helper)(lambda x: None)

assert njit(types.intp(types.intp))(lambda x: x + 1)(2.5) == 3 and List([1]) == [1]
for name, function in dict(intrinsic=popcount, jitclass=Point, overload=helper).items():
    with pytest.raises(TypingError, match=name):
        njit(lambda: function(1))()
assert "llvmlite" not in __import__("sys").modules
"""


def test_install():
    subprocess.run([sys.executable, "-c", INSTALLED], check=True)
    with pytest.raises(ImportError, match="already imported"):
        ours.install()


def overlapping(a, b, m):
    a[1:] += a[:-1]
    b *= a[: len(b)]
    m -= m[0]
    np.maximum(m[:, :-1], 1, m[:, 1:])


def test_an_update_reads_what_it_has_written():
    results = []
    for function in ours.njit(overlapping), theirs.njit(overlapping):
        a, m = np.arange(1, 40, dtype=np.int32), np.arange(12.0).reshape(3, 4)
        function(a, a[2:9], m)
        results.append((a, m))
    assert_same(*results)


def test_the_median_of_some_nans_is_refused():
    median = ours.njit(lambda x: np.median(x))
    assert median(np.array([3.0, 1, 2])) == 2 and math.isnan(median(np.full(2, np.nan)))
    with pytest.raises(ValueError, match="nanmedian"):
        median(np.array([np.nan, 1, 2]))
