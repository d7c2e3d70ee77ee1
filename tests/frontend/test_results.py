"""The rules for results, on inputs that other compilers got wrong."""

from collections import namedtuple

import numpy as np
import pytest
from support import assert_same, bfloat16, inf, nan, refused

import opsmith as ops

f4, f8, i4, i8 = np.float32, np.float64, np.int32, np.int64
CASES = {
    "large asinh": (lambda x: ops.asinh(x), f4, [[-5e30]], [-71.38013]),
    "adding zero": (lambda x: 1 / (x + 0.0), f4, [[-0.0]], [inf]),
    "pow": (lambda x, y: x**y, f4, [[-0.0, -inf], [0.5, 0.5]], [0.0, inf]),
    "constant pow": (lambda x: x**0.5, f4, [[-0.0, -inf]], [0.0, inf]),
    "two products": (lambda x, y: ops.sqrt(x * x - y * y), f4, [[0.1], [0.1]], [0]),
    "two squares": (lambda x, y: -(x**2) + ops.square(y), f4, [[0.1], [0.1]], [0]),
    "maximum": (lambda x, y: ops.maximum(x, y), f4, [[nan, 2], [5, nan]], [nan, nan]),
    "minimum": (lambda x, y: ops.minimum(x, y), f8, [[-0.0, 0.0], [0.0, -0.0]], [-0.0, -0.0]),
    "round": (lambda x: ops.round(x), f4, [[2.5, -6.5, -0.5]], [2, -6, -0.0]),
    "guard": (lambda x: np.log(x) if x > 0 else -1, f8, [[0, 1]], [-1, 0]),
    "branch": (lambda x: x if x > 0 else x / 4, f8, [[4, -4]], [4, -1]),
    "remainder": (lambda x, y: x % y, i4, [[9, -4], [0, 3]], [0, 2]),
    "quotient": (lambda x, y: x // y, i4, [[9, -4], [0, 3]], [0, -2]),
    "least quotient": (lambda x, y: x // y, i8, [[-(2**63)], [-1]], [-(2**63)]),
    "least remainder": (lambda x, y: x % y, i8, [[-(2**63)], [-1]], [0]),
    "left shift": (lambda n: 5 << n, i4, [[32, 33, -1]], [0, 0, 0]),
    "right shift": (lambda x, n: x >> n, i4, [[-5, 5], [40, 32]], [-1, 0]),
    "wrapping": (lambda x: (x + x) // 2, np.int8, [[100]], [-28]),
    "numbers are weak": (lambda x: x**2 * 0.5, f4, [[3]], [4.5]),
    "subnormals": (lambda x: x * 2, f8, [[2.0**-1060]], [2.0**-1059]),
    "one rounding": (lambda x: (x + 1) - x, bfloat16, [[256]], [1]),
    "a cast rounds": (lambda x: (x + 1).astype(bfloat16) - x, bfloat16, [[256]], [0]),
}


@pytest.mark.parametrize("case", CASES)
def test_case(case, target):
    function, dtype, inputs, wanted = CASES[case]
    operator = ops.ufunc(function)
    for size in (1, 19, 67):
        arrays = [np.resize(np.array(values, dtype), size) for values in inputs]
        with np.errstate(all="raise"):
            results = operator(*arrays), operator(*arrays, casting="same_kind")
        for got in results:
            assert_same(got, np.resize(np.array(wanted, dtype), size), ulps=int("asinh" in case))


def test_nan_stays_nan_in_bfloat16(target):
    x = np.resize(np.array([0x7F800001, 0xFFFFFFFF], np.uint32), 67).view(f4)
    assert np.isnan(ops.ufunc(lambda x: x.astype(bfloat16))(x).astype(f4)).all()


def test_negative_integer_powers_are_refused():
    x = np.arange(1, 68)
    for call in (lambda: ops.ufunc(lambda x: x**-3)(x), lambda: ops.pow(x, 66 - x)):
        with pytest.raises(ValueError, match="negative integer powers") as caught:
            call()
        assert isinstance(caught.value, ops.OpsmithError)
    assert_same(ops.ufunc(lambda x: 2 ** (x - 1))(x[:5]), 2 ** (x[:5] - 1))  # idle lanes hold 0
    assert ops.ufunc(lambda x: 2**x if x >= 0 else 0)(np.array([-1, 3])).tolist() == [0, 8]


def test_an_earlier_call_never_changes_a_later_one():
    add = ops.ufunc(lambda x, y: x + y)
    for options in ({}, {"casting": "safe"}):
        add(np.ones(3), np.ones(3), **options)
        assert add(np.array([2**53 + 1]), np.array([2]), **options).tolist() == [9007199254740995]
    square = ops.ufunc(lambda x, y: x * x + y)
    x, y = np.array([100], np.int8), np.zeros(1)
    assert square(x, y, casting="safe").tolist() == [16]
    assert square(x, y, dtype=f8).tolist() == [10000]
    assert square(x, y, casting="safe").tolist() == [16]


def test_strict_rounds_after_every_step():
    same = lambda x: (x + 1) == x
    x = np.full(19, 256, bfloat16)
    assert ops.ufunc(strict=True)(same)(x).all()
    assert not ops.ufunc(same)(x).any()
    formula = lambda a, b, c: (a * b + c) * 0.1 - a / 3
    for dtype in ("float16", "float32", "float64"):
        arrays = np.random.default_rng(0).uniform(-3, 3, (3, 999)).astype(dtype)
        strict = ops.ufunc(strict=True)(formula)
        assert_same(strict(*arrays), formula(*arrays))
        assert_same(
            ops.ufunc(lambda a, b, c, *, f=(strict,): f[0](a, b, c))(*arrays), formula(*arrays)
        )


def test_a_half_equals_the_number_it_was_made_from():
    x = np.array([0.1, 0.2], np.float16)
    assert ops.ufunc(lambda x: x == 0.1)(x).tolist() == ops.equal(x, 0.1).tolist() == [True, False]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_result_is_the_same_in_any_lane_stride_and_thread(dtype, target):
    operator = ops.ufunc(lambda x, y: ops.sin(x * y + 1) * ops.erf(y) + ops.log(abs(x)) ** y)
    x, y = np.random.default_rng(0).uniform(3, 9, (2, 40)).astype(dtype)
    x[7] = 1e30  # sends its vector down the rare path
    wanted = operator(x, y)
    assert_same(np.array([operator(x[i : i + 1], y[i : i + 1])[0] for i in range(40)]), wanted)
    assert_same(np.array([operator(x[i], y[i]) for i in range(40)]), wanted)
    assert_same(operator(x[::-3], y[::-3]), wanted[::-3])
    assert_same(operator(np.tile(x, 5001), np.tile(y, 5001)), np.tile(wanted, 5001))


def test_the_floating_point_mode_is_left_alone():
    ops.exp(np.full(200_000, -200, f4))
    tiny = 2.0**-1060
    assert tiny * 2 != 0


@pytest.mark.parametrize("decorator", [ops.ufunc, ops.compile, ops.jit])
def test_results_come_in_the_bodys_own_tuple(decorator):
    one, two = namedtuple("One", "y"), namedtuple("Two", "y z")

    def plain(x, *, kind):
        return {"one": (x * 2,), "two": two(x, x * 2), "three": (x, x, x * 2)}[kind]

    def named(x, *, kind):
        return one(x * 2) if kind == "one" else (x, x * 2)

    for body in (plain, named):
        function = decorator(body)
        for kind in ("three", "one", "two", "one", "three"):
            got, wanted = function(np.ones(3), kind=kind), body(np.ones(3), kind=kind)
            assert type(got) is type(wanted) and np.array_equal(got, wanted)


def test_a_lone_result_in_a_tuple_and_the_variants():
    double, x = ops.compile(lambda x: (x * 2,)), np.ones(3)
    step = ops.ufunc(lambda p: (p + 1,), mutates="p")
    for _ in range(2):
        assert double(x, out=x)[0] is x and double.inplace(x) is x
        assert step(x) is None and type(step.functional(x)) is tuple
    assert x[0] == 21
    either = ops.compile(lambda x, *, bare: x * 2 if bare else (x * 2,), static="bare")
    assert type(either(x, bare=True)) is np.ndarray
    refused(ops.OpsmithError, "another kind of tuple", lambda: either(x, bare=False))
