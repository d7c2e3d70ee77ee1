"""A body on NumPy's arrays means what it means without opsmith, or is refused with its line."""

import contextlib
import functools
import inspect
import itertools
import math
import numbers
import random
import types
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.special
import xarray as xr
from support import assert_same, interpreted, refused

import opsmith as ops
from opsmith.backends.cpu import backend
from opsmith.errors import ArgumentError, TraceError
from opsmith.operators.operator import engine_of

X = np.array([-2.0, 0.5, 3.0])
BOTH = pytest.mark.parametrize("decorate", [ops.ufunc, ops.compile])
COUNT = 0


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"as_python.py:{first + next(k for k, line in enumerate(lines) if text in line)}:"


def agrees(body, *calls, decorate=ops.compile, run=None):
    """Each call is a tuple of arguments, and perhaps a dict of keywords last."""
    operator = decorate(body)
    for call in calls:
        *args, keywords = call if isinstance(call[-1], dict) else (*call, {})
        got = (run or interpreted)(operator, *args, **keywords)
        assert_same(got, body(*args, **keywords), ulps=4, signs=False, note=str(call))


def compiled(operator, *args, **keywords):
    return operator(*args, **keywords)


class Noisy:
    rng = np.random.default_rng(0)

    def draw(self):
        return self.rng.normal()


RNG, OWN, STEPS, NOISY = np.random.default_rng(1), random.Random(1), itertools.count(), Noisy()


@BOTH
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x + np.random.normal(),
        lambda x: x + RNG.normal(),
        lambda x: x + random.random(),
        lambda x: x + OWN.gauss(0, 1),
        lambda x: x * 2 if random.random() < 1e-9 else x,
        lambda x: x + np.random.default_rng().normal(),
        lambda x: x + next(STEPS),
    ],
)
def test_a_draw_is_refused(decorate, body):
    refused(TraceError, line_of(body, "lambda") + ".*runs once", lambda: decorate(body)(X))


def test_draws_through_methods_and_with_a_seed():
    refused(TraceError, line_of(Noisy, "normal"), lambda: ops.ufunc(lambda x: x + NOISY.draw())(X))
    sized = ops.compile(lambda x: x + RNG.normal(size=len(x)))
    refused(TraceError, "draws from RNG", lambda: sized(X))
    agrees(lambda x: x + np.random.default_rng(5).normal(size=len(x)), (X,), (X[:2],))

    def reseeded(x):
        np.random.seed(3)
        return x + np.random.normal()

    agrees(reseeded, (X,))


def test_effects_under_a_branch():
    log, state, hits = [], types.SimpleNamespace(count=0), np.zeros(1)

    def appends(x):
        if x > 0:
            log.append("positive")
        return x

    def counts(x):
        if x > 0:
            return x
        state.count += 1
        return -x

    def tallies(x):
        if x > 0:
            hits[0] += 1
        return x

    def counts_globally(x):
        global COUNT
        if x > 0:
            COUNT += 1
        return x

    def prints(x):
        if x > 0:
            print("positive")
        return x

    def warns(x):
        return x if x > 0 else warnings.warn("negative", stacklevel=1) or 0.0

    lines = {appends: "log.", counts: "+=", tallies: "+=", counts_globally: "+=", prints: 'print("'}
    for body, text in {**lines, warns: "warn("}.items():
        why = ".*(branch|captured array)"
        refused(TraceError, line_of(body, text) + why, lambda f=body: ops.ufunc(f)(X))


def test_state_that_the_results_depend_on():
    traces, state = [], {"step": 0}

    def counted(x):
        traces.append(1)
        terms = [x]
        if x > 0:
            terms.append(x)
        return sum(terms)

    def steps(x):
        state["step"] += 1
        return x * state["step"]

    assert ops.ufunc(counted)(X).tolist() == [-2, 1, 6] and len(traces) == 1
    refused(TraceError, line_of(steps, "+=") + ".*depend", lambda: ops.ufunc(steps)(X))


def test_an_except_does_not_swallow_a_refusal():
    def sorts(x):
        try:
            return np.unique(x)
        except Exception:
            return x

    def suppresses(x):
        with contextlib.suppress(TypeError):
            x = x * float(x)
        return x

    def probes(x):
        try:
            return x * len(x.tolist())
        except AttributeError:
            raise RuntimeError("mine") from None

    for body, text in ((sorts, "np.unique"), (suppresses, "float("), (probes, "tolist")):
        refused(ops.OpsmithError, line_of(body, text), lambda f=body: ops.compile(f)(X))


class Layer:
    def kind(self, b):
        return 1 if isinstance(b, np.ndarray) else 2 if isinstance(b, numbers.Integral) else 3


@functools.singledispatch
def kind_of(thing):
    return 1


kind_of.register(np.ndarray, lambda thing: 2)


def matched(b):
    match b:
        case np.ndarray():
            return 1
    return 2


@pytest.mark.parametrize(
    "question",
    [
        lambda b: isinstance(b, np.ndarray),
        lambda b: isinstance(b, float | int),
        lambda b: isinstance(b, (np.floating, bool)),
        lambda b: isinstance(b, numbers.Real),
        lambda b: np.isscalar(b),
        lambda b: np.iterable(b),
        lambda b: type(b) is float,
        lambda b: int is type(b),
        lambda b: type(b) in (int, np.float32),
        lambda b: b.__class__.__name__ == "ndarray",
        lambda b: b is True,
        lambda b: hasattr(b, "shape") + 2 * hasattr(b, "tolist"),
        lambda b: getattr(b, "ndim", 7),
        lambda b: type(2.0) is float and np.dtype("f4").type is np.float32,  # noqa: UP003
        Layer().kind,
        lambda b: Layer().kind(b),
        kind_of,
        matched,
    ],
)
def test_type_tests(question):
    things = (X, np.array(2.0), np.float32(2), np.float64(2), 2.0, 2, True, False)
    agrees(lambda x, b: x + question(b), *((X, b) for b in things))


def test_type_tests_are_part_of_the_native_key():
    body = lambda x, b: x + isinstance(b, np.ndarray) + 2 * (b is True) + 4 * (b is False)
    things = (np.array(True), np.True_, True, False)
    agrees(body, *((X, b) for b in things * 2), run=compiled)


@pytest.mark.parametrize(
    "number",
    [
        lambda k: 2**k,
        lambda k: 2**-k,
        lambda k: 1 - 10**-k,
        lambda k: 1 / (1 << k),
        lambda k: (2**k - 1) / 2**k,
        lambda k: k**12 - k,
        lambda k: k * k * k * 2**62,
        lambda k: -(3**k) + (k + 1) ** -2,
        lambda k: (k * 6364136223846793005 + 1) & 0xFFFF,
        lambda k: ((k * 6364136223846793005) ^ k) % 2**16,
        lambda k: 2**k % 7 if k < 60 else 1,
        lambda k: 7 // k if k else 0,
        lambda k: (k > 3) + (k > 1),
        lambda k: math.floor(k * 1e30) + 1,
        lambda k: 1 / (2 - 0.999 ** (k + 1)),
    ],
)
def test_arithmetic_on_numbers_is_pythons(number):
    agrees(lambda x, *, k: x * number(k), *((X, {"k": k}) for k in (0, 3, 63, 64, 70)))


def test_numbers_that_python_or_a_kernel_cannot_hold():
    whole, scaled = np.arange(3), lambda x, *, k: x / 2**k
    agrees(scaled, (X, {"k": 64}), (X, {"k": -3}), decorate=ops.ufunc, run=compiled)
    agrees(lambda x, *, k: x + (2**k - 1 - 2 ** (k - 1)), (whole, {"k": 63}))
    agrees(lambda x, *, k: x + (k if k < 100 else 0), (whole.astype("i1"), {"k": 1000}))
    for kind, body, k in (
        (OverflowError, lambda x, *, k: x + 2**k, 64),
        (OverflowError, lambda x, *, k: x * 1.0 + 3**k % 7, 64),
        (OverflowError, scaled, 2000),
        (ValueError, lambda x, *, k: x * 2**k, -1),
        (ValueError, lambda x, *, k: x * k**0.5, -1),
        (ZeroDivisionError, lambda x, *, k: x + 7 // k, 0),
        (ZeroDivisionError, lambda x, *, k: x + 1 / k, 0.0),
    ):
        refused(
            kind, line_of(body, "k"), lambda f=body, k=k: interpreted(ops.compile(f), whole, k=k)
        )


def test_sizes_and_scalars_are_pythons_numbers():
    many = np.broadcast_to(1.0, 3_000_000)
    agrees(lambda x: x.sum() / x.shape[0] ** 3, (many,), (X,), run=compiled)
    agrees(lambda x: x * x.shape[0] ** -1, (X,))
    agrees(lambda x, y: x * math.sqrt(y[1]) * y[0].item(), (X.astype("f4"), X))
    agrees(lambda x: scipy.special.erf(x), *((np.arange(3, dtype=t),) for t in ("u1", "i2", "f2")))
    scaled = ops.compile(lambda x, *, k: x * (1 / k) * (1 / math.sqrt(x.shape[0])))
    assert len(scaled.explain(X, k=2.0).kernels) == 1


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * np.arange(len(x)),
        lambda x: x + np.linspace(0, 1, len(x)),
        lambda x: x * {3: 2.0, 2: 5.0}[len(x)],
        lambda x: x * len(f"{len(x):03}" * len(x)) + int(str(len(x))),
        lambda x: sum(x[k] for k in range(len(x))) + math.factorial(len(x)),
        lambda x: x[: int(len(x) * 0.7)],
    ],
)
def test_a_length_serves_as_an_int(body):
    agrees(body, (X,), (X[:2],))


def test_a_new_length_compiles_nothing(monkeypatch):
    mean = ops.compile(lambda x: x.sum() / len(x))
    mean(X)
    monkeypatch.setattr(backend, "load", None)
    assert [mean(np.arange(n, dtype=float)) for n in (1, 5, 9)] == [0, 2, 4]


def test_questions_about_declared_sizes_are_guards():
    def squeezed(x: ops.Tensor([ops.DimVar("N"), 3], "float64")):
        return np.squeeze(x).sum(0)

    agrees(squeezed, *((np.ones((n, 3)),) for n in (2, 1, 0, 2)), run=compiled)


def test_views_see_a_write_at_the_sizes_where_they_overlap():
    @ops.compile
    def body(x):
        y = x * 1
        a, b = y[:2], y[-2:]
        a += 100
        return b + 0

    assert body(np.arange(8)).tolist() == [6, 7]
    assert body(np.arange(3)).tolist() == [101, 2]


@pytest.mark.parametrize("declared", [False, True])
def test_sizes_stay_small(declared):
    kind = ops.Tensor([ops.DimVar("N")], "float64") if declared else None

    def halved(x: kind):
        for _ in range(12):
            h = x.shape[0] // 2
            x = x[:h] + x[h:]
        return x

    def relaxed(u: kind):
        for _ in range(100):
            u = np.concatenate([u[:1], u[1:-1] * 2, u[-1:]])
        return u

    def nibbled(x: kind):
        for _ in range(30):
            n = x.shape[0]
            x = np.concatenate([x[n // 3 - 2 : n - n // 5], x[: n // 2 - n // 7 : 2]])
        return x

    agrees(halved, (np.arange(4096.0),))
    agrees(nibbled, (np.arange(40.0),), (np.arange(3.0),))
    agrees(relaxed, *((np.arange(n, dtype=float),) for n in (9, 0, 1, 2)))
    assert len(str(engine_of(ops.compile(relaxed)).graph_for([X], {}).outputs[0].shape)) < 80


def test_the_branch_that_is_not_taken():
    picked = lambda x, i: x[i] if i < x.shape[0] else np.float64(-1)
    agrees(picked, (X, 1), (X, 7), (X[:0], 0), run=compiled)
    refused(IndexError, "out of bounds", lambda: ops.compile(picked)(X, -7))
    agrees(lambda x: x[5] if x.sum() > 10 else x[0], (X,), (np.arange(9.0),))
    agrees(lambda x: x.max() if x.sum() > 0 else x.sum(), (X,), (X[:0],))
    agrees(lambda x, y: x + y if x.sum() > 10 else x, (X, X[:2]), (X + 9, X))
    table = {}
    lookup = lambda x: x * table["gain"] if x.sum() > 10 else x
    agrees(lookup, (X,))
    with pytest.raises(KeyError, match="gain"):
        interpreted(ops.compile(lookup), X + 9)


class Negative(Exception):
    pass


def checked(x):
    if x < 0:
        raise Negative("below zero")
    return x


@pytest.mark.parametrize(
    "risky",
    [math.log, math.sqrt, checked, lambda x: math.exp(1000 * x), lambda x: 1 / math.floor(x)],
)
def test_try_in_an_elementwise_body(risky):
    def body(x):
        try:
            y = risky(x)
        except (ValueError, Negative):
            y = -1.0
        except (OverflowError, ZeroDivisionError):
            return -2.0
        return y + 1.0

    x = np.array([-2.0, 0.0, 0.5, 3.0])
    assert_same(interpreted(ops.ufunc(body), x), np.array([body(float(v)) for v in x]), ulps=4)


def test_try_on_tensors():
    inner = ops.ufunc(checked)

    def body(x, y, i):
        try:
            return (inner(x) + y).sum() * x[i] * x[2]
        except IndexError:
            return np.float64(-1)
        except (Negative, ValueError):
            return np.float64(-2)

    operator, y = ops.compile(body), abs(X)
    calls = (y, y, 1), (y, y, 5), (X, y, 1), (y, y[:2], 1), (y[:2], y[:2], 1)
    assert [operator(*call) for call in calls] == [16.5, -1, -2, -2, -1]

    def divides(x):
        try:
            return 1 / x
        except ZeroDivisionError:
            return 0.0

    refused(TraceError, "raises no ZeroDivisionError", lambda: ops.ufunc(divides)(X))


ABC, CBA = pd.Series([1.0, 2, 3], list("abc")), pd.Series([10.0, 20, 30], list("cba"))
FRAME = pd.DataFrame(np.arange(9.0).reshape(3, 3), list("xyz"), list("abc"))
GRID = xr.DataArray(FRAME.to_numpy(), dims=("p", "q"))
with warnings.catch_warnings(action="ignore"):
    MATRIX = np.matrix(FRAME.to_numpy())


@pytest.mark.parametrize(
    ("body", "args", "same"),
    [
        (lambda a, b: a + b, (ABC, ABC * 2), True),
        (lambda a, b: a + b, (ABC, CBA), False),
        (lambda a, b: a + b, (FRAME, ABC), True),
        (lambda a, b: a + b, (FRAME, FRAME[::-1]), False),
        (lambda a: a + CBA, (X,), True),
        (lambda a: a + CBA, (ABC,), False),
        (lambda a, b: a @ b, (FRAME, ABC), True),
        (lambda a, b: a @ b, (FRAME, CBA), False),
        (lambda a: a - a.mean(axis=0), (FRAME,), True),
        (lambda a: a.sum(), (FRAME,), False),
        (lambda a: a.sum(), (ABC,), True),
        (lambda a: a.sum(), (ABC.where(ABC > 1),), False),
        (lambda a: a.std(), (ABC,), False),
        (lambda a: a.std(ddof=1), (ABC,), True),
        (lambda a: a[1:] - a[:-1], (ABC,), False),
        (lambda a: a[0], (pd.Series([1.0, 2], [1, 0]),), False),
        (lambda a: a[0], (pd.Series([1.0, 2]),), True),
        (lambda a: a * a - a.sum(), (GRID,), True),
        (lambda a: a + a.T, (GRID,), False),
        (lambda a: a - a.mean(axis=1), (GRID,), False),
        (lambda a: a * a, (MATRIX,), False),
        (lambda a: a * MATRIX, (FRAME.to_numpy(),), False),
        (lambda a: a @ a * 2 + a, (MATRIX,), True),
        (lambda a: a + np.ma.array(X, mask=[0, 1, 0]), (X,), False),
    ],
)
def test_labels(body, args, same):
    if same:
        np.testing.assert_allclose(ops.compile(body)(*args), np.asarray(body(*args)))
    else:
        refused(ArgumentError, "np.asarray|mask", lambda: ops.compile(body)(*args))


def test_a_fold_over_several_axes_goes_in_c_order():
    decay, m = ops.ufunc(lambda a, b: a * 0.5 + b), np.arange(6.0).reshape(2, 3)
    for axis in (None, (0, 1)):
        assert decay.reduce(m, axis) == decay.reduce(np.asfortranarray(m), axis=axis) == 8.0625


@pytest.mark.parametrize(
    "body",
    [
        lambda a: a.ravel("F"),
        lambda a: a.flatten("F"),
        lambda a: a.reshape(3, order="F"),
        lambda a: np.where(a > 0),
        lambda a: a.nothing,
    ],
)
def test_a_refusal_has_its_line(body):
    refused(ops.OpsmithError, line_of(body, "lambda"), lambda: ops.compile(body)(X))


def test_remedies_work():
    looped = lambda x, n: sum(x for _ in range(n))
    refused(TraceError, "keyword-only", lambda: ops.compile(looped)(X, 2))
    for kind in (ops.compile, ops.ufunc):
        assert kind(lambda i: ops.take(X, i, axis=0))(np.arange(2)).tolist() == [-2, 0.5]


def test_branches_of_two_dtypes():
    def body(x, *, k):
        y = x
        if k > 0:
            y = x / 2
        return (y * 2**62 * 4 > 0) * 1.0 + x[k]

    whole = np.arange(1, 4)
    agrees(body, (whole, {"k": 1}), (whole, {"k": -1}))
    halved = ops.compile(lambda x, *, k: x / 2 if k else x)
    assert halved(whole, k=1).tolist() == [0.5, 1, 1.5]
    refused(TraceError, "gives int64, and another float64", lambda: halved(whole, k=0))
