"""Functional, out=, in-place and mutating calls, keywords, and the options of `@ops.ufunc`."""

import copy
import inspect
import pickle
import tracemalloc

import cloudpickle
import numpy as np
import pytest
from support import assert_same, refused, run_python

import opsmith as ops
from opsmith.operators.operator import engine_of


@ops.ufunc
def axpy(x, y, *, alpha=2.0):
    """Scales and adds."""
    return alpha * x + y


def adam_step(param, grad, m, v, *, lr, step, beta1=0.9, beta2=0.999):
    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad * grad
    return param - lr * (m / (1 - beta1**step)) / ((v / (1 - beta2**step)) ** 0.5 + 1e-8), m, v


adam = ops.ufunc(mutates=("param", "m", "v"))(adam_step)


def test_three_variants():
    x, y, out = np.arange(19.0), np.ones(19), np.empty(19)
    wanted = 3 * x + y
    assert_same(axpy(x, y, alpha=3), wanted)
    assert_same(axpy(y=y, x=x, alpha=3), wanted)
    assert axpy(x, y, alpha=3, out=out) is out
    assert axpy(x, y, out, alpha=3) is out
    assert axpy.inplace(x, y, alpha=3) is x
    assert_same(out, wanted)
    assert_same(x, wanted)


def test_no_variant_makes_a_temporary():
    x, y = np.ones((2, 1 << 20))
    narrow = np.empty(1 << 20, np.float32)
    calls = [
        lambda: axpy.inplace(x, y),
        lambda: axpy(x, y, out=y),
        lambda: axpy(x, y, out=narrow),
        lambda: axpy(x[::2], y[::2], out=x[1::2]),
    ]
    for call in calls:
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 200_000


@pytest.mark.parametrize("size", [5, 300_001])
def test_an_overlapping_output_gives_the_result_of_reading_first(size):
    tenfold = ops.ufunc(lambda x: x * 10)
    views = [(np.s_[:-1], np.s_[1:]), (np.s_[1:], np.s_[:-1]), (np.s_[::-1], np.s_[:])]
    for source, target in [*views, (np.s_[2:3], np.s_[:])]:
        x = np.arange(1, size + 1)
        wanted = x.copy()
        wanted[target] = x[source] * 10
        tenfold(x[source], out=x[target])
        assert_same(x, wanted)
    square = np.arange(49.0).reshape(7, 7)
    wanted = 2 * square + square.T
    assert_same(axpy.inplace(square, square.T), wanted)


def test_several_outputs():
    both = ops.ufunc(lambda x, y: (x + y, x > y, x))
    x, y = np.arange(19.0), np.full((2, 1), 5.0)
    total, above, same = both(x, y)
    assert_same(above, x > y)
    assert_same(same, np.broadcast_to(x, (2, 19)))
    out = np.empty((2, 19))
    assert both(x, y, out=(out, None, None))[0] is out
    assert_same(out, total)
    swap, a, b = ops.ufunc(lambda a, b: (b, a)), np.zeros(67), np.ones(67)
    swap(a, b, out=(a, b))
    assert a.all() and not b.any()
    refused(ValueError, "3 result", lambda: both(x, y, out=out))
    refused(ValueError, "share memory", lambda: swap(a, b, out=(a, a)))


@pytest.mark.parametrize("options", [{}, {"where": True}])
def test_mutates(options):
    arrays = list(np.random.default_rng(0).uniform(0.1, 1, (4, 67)).astype(np.float32))
    before = [array.copy() for array in arrays]
    wanted = adam_step(*arrays, lr=0.01, step=3)
    fresh = adam.functional(*arrays, lr=0.01, step=3)
    np.testing.assert_array_equal(arrays, before)
    assert adam(*arrays, lr=0.01, step=3, **options) is None
    for index, new, twin in zip((0, 2, 3), wanted, fresh, strict=True):
        assert_same(arrays[index], twin)
        assert_same(twin, new, ulps=8)
    assert_same(arrays[1], before[1])
    p, g, m, v = arrays
    refused(ValueError, "share memory", lambda: adam(p, g, m, m, lr=1, step=1))
    refused(TypeError, "m is updated", lambda: adam(p, g, [0.0] * 67, v, lr=1, step=1))
    refused(TypeError, "already writes", lambda: adam(p, g, m, v, lr=1, step=1, out=p))
    refused(TypeError, "lr", lambda: adam(p, g, m, v, step=1))


@pytest.mark.parametrize("options", [{}, {"where": True}])
def test_a_mutating_operator_returns_its_further_results(options):
    take = ops.ufunc(mutates="stock")(lambda wanted, stock: (stock - wanted, stock >= wanted))
    stock = np.array([5, 1])
    assert take(np.array([2, 2]), stock, **options).tolist() == [True, False]
    assert stock.tolist() == [3, -1]


def test_new_values_compile_nothing():
    operator = ops.ufunc(lambda x, y, *, alpha=1.0: alpha * x + y)
    x = np.ones(19, np.float32)
    for value in (0.5, 0.25, -3.0):
        assert_same(operator(x, value, alpha=value), x * value + value)
    assert len(engine_of(operator).versions[0].specialiser._compiled) == 1


def test_keywords_that_specialise():
    @ops.ufunc(static=("times", "zero"))
    def body(x, *, times=1, mode="add", flip=False, to=None, terms=(), zero=0.0):
        for _ in range(times):
            x = x + x if mode == "add" else x * x
        for term in terms:
            x = x + term
        x = x if math_sign(zero) > 0 else x + 100
        return (-x if flip else x).astype(to or x.dtype)

    math_sign = lambda zero: np.copysign(1, zero)
    x = np.array([3])
    assert body(x, times=2).tolist() == [12]
    assert body(x, times=2, mode="".join(["m", "ul"]), flip=np.True_).tolist() == [-81]
    assert body(x, to=np.float32).dtype == np.float32
    assert body(x, terms=(1,)).dtype == np.int64
    assert body(x, terms=(1.0,)).dtype == np.float64
    assert body(x, zero=-0.0).tolist() == [106]
    assert [body(x, terms=(k % 2,)).item() for k in range(200)] == [6, 7] * 100
    refused(TypeError, "hashable", lambda: body(x, times=[1]))
    refused(TypeError, "Arrays go by position", lambda: axpy(x, x, alpha=np.ones(3)))


def test_python_integers_must_fit():
    x, out = np.ones(19, np.uint8), np.zeros(19, np.uint8)
    refused(OverflowError, "out of bounds for uint8", lambda: ops.add(x, 300, out=out))
    refused(OverflowError, "300 is out of bounds", lambda: ops.ufunc(lambda x: x + 300)(x))
    refused(OverflowError, "out of bounds", lambda: ops.add(x, 10**30))
    assert not out.any()
    assert ops.add(np.ones(1), 10**30).tolist() == [1e30]
    assert ops.add(np.ones(1, np.uint64), 2**63).tolist() == [2**63 + 1]


def test_dtypes_restricts():
    operator = ops.ufunc(dtypes=["float32", np.float64])(lambda x, y: x * y)
    assert operator(np.ones(1, np.float32), 2).dtype == np.float32
    for options in ({}, {"where": True, "out": None}):
        call = lambda options=options: operator(np.ones(1), np.ones(1, np.int32), **options)
        refused(TypeError, "y is int32; allowed dtypes: float32, float64", call)


def test_refused_calls_write_nothing():
    x, whole = np.ones(4), np.zeros(4, np.int32)
    frozen = np.zeros(4)
    frozen.flags.writeable = False
    refused(TypeError, "same_kind", lambda: axpy(x, x, out=whole))
    refused(TypeError, "same_kind", lambda: axpy.inplace(whole, x))
    refused(ValueError, "broadcast", lambda: axpy(x, np.ones(3)))
    refused(ValueError, "broadcast", lambda: axpy.inplace(x, np.ones((2, 4))))
    refused(ValueError, "read-only", lambda: axpy(x, x, out=frozen))
    refused(TypeError, "beta", lambda: axpy(x, x, beta=1))
    refused(TypeError, "'y'", lambda: axpy(x))
    refused(TypeError, "not supported", lambda: axpy(np.array(["a"]), x))
    refused(TypeError, "not supported", lambda: axpy(None, x))
    refused(TypeError, "must be an array", lambda: axpy.inplace(1.0, x))
    assert not whole.any() and (x == 1).all()


def test_bad_definitions():
    refused(TypeError, "reserved", lambda: ops.ufunc(lambda x, *, out: x))
    refused(TypeError, r"\*xs", lambda: ops.ufunc(lambda *xs: xs[0]))
    refused(ValueError, "mutates= names 'y'", lambda: ops.ufunc(mutates="y")(lambda x: x))
    refused(ValueError, "static= names 'x'", lambda: ops.ufunc(static="x")(lambda x: x))
    refused(ValueError, "name", lambda: ops.ufunc(name="a b; //")(lambda x: x))
    refused(TypeError, "float128|not supported", lambda: ops.ufunc(dtypes="real")(lambda x: x))
    refused(TypeError, "expected a function", lambda: ops.ufunc(["float32(float32)"]))


def test_an_operator_keeps_its_identity():
    assert (axpy.__name__, axpy.__doc__) == ("axpy", "Scales and adds.")
    assert str(inspect.signature(axpy)) == "(x, y, *, alpha=2.0)"
    assert "opsmith::axpy" in repr(axpy)
    assert "mine::f" in repr(ops.ufunc(name="mine::f")(lambda x: x))
    assert ops.ufunc(lambda größe: größe + 1)([1]).tolist() == [2]


def test_pickling():
    for operator in (axpy, ops.exp):
        assert pickle.loads(pickle.dumps(operator)) is operator is copy.deepcopy(operator)
    assert engine_of(pickle.loads(pickle.dumps(adam))).definition.mutates == ("param", "m", "v")
    local = ops.ufunc(lambda x: x + 1)
    assert pickle.loads(cloudpickle.dumps(local))([1]).tolist() == [2]


def test_an_operator_from_main_unpickles_in_another_process():
    script = """
        import math, pickle
        @ops.ufunc
        def twice(x):
            return 2 * ops.abs(x) + math.floor(x)
        print(pickle.dumps(twice).hex())
    """
    assert pickle.loads(bytes.fromhex(run_python(script)))([-1.5]).tolist() == [1.0]
