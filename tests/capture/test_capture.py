"""What a body reads besides its arrays is read at each call. These need only NumPy."""

import enum
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
from worlds import EACH, X, agrees, programs

import opsmith as ops
from opsmith.ir.printing import printed
from opsmith.operators.operator import engine_of


@EACH
@programs("""
# a global, a cell and a default
K = 2.0
def make(c):
    def f(x): return x * K + c + g(x)
    def set_c(new):
        nonlocal c
        c = new
    return f, set_c
def g(x, d=1.0): return x * d
f, set_c = make(1.0)
def change():
    global K
    K += 1; set_c(K * 3); g.__defaults__ = (K * 5,)

# a helper is replaced, or its code is
def g(x): return x + 1
def h(x): return x * 2
def f(x): return g(x) - h(x)
def change():
    global g
    g = lambda x: x * 7
    h.__code__ = (lambda x: x * 3).__code__

# a template's field reads a class
class Config:
    mode = "a"
def f(x): return x * len("{0.mode!r:>2}".format(Config) + "{c.mode}".format_map({"c": Config}))
def change(): Config.mode += "b"

# a builtin is shadowed later
def f(x): return abs(x)
def change():
    global abs
    abs = lambda x: x * 2

# an absent attribute, a property and a class's member
class Layer:
    gain = 2.0
    @property
    def twice(self): return 2 * self.gain
LAYER = Layer()
def f(x): return x * LAYER.twice + (LAYER.bias if hasattr(LAYER, "bias") else 0)
def change():
    Layer.gain += 1; LAYER.bias = Layer.gain * 10

# a method of a NamedTuple reads a global
SCALE = 2.0
class P(typing.NamedTuple):
    x: float
    def scaled(self): return self.x * SCALE
p = P(3.0)
def f(x): return x + p.scaled() + P(x).scaled()
def change():
    global SCALE
    SCALE += 1

# containers
COUNTS, ITEMS, SEEN = collections.Counter(a=1), [1.0, 2.0], {"a"}
def f(x): return x * (COUNTS["absent"] + COUNTS["a"]) + sum(ITEMS) + ITEMS[-1] + ("b" in SEEN)
def change():
    COUNTS.update("a absent".split()); ITEMS.append(len(ITEMS)); SEEN.add("b")

# an element of an array, and what a library makes of it
W = np.array([3.0, 1.0, 2.0])
def f(x): return x * W[0] + np.median(W) + float(W.sum())
def change(): W[:] += W[::-1]

# a bool, a string, a type and a sign of zero
FLAG, MODE, K = True, "a", 0.0
def f(x): return (x if FLAG else -x) * len(MODE) + isinstance(K, float) + math.copysign(1, K)
def change():
    global FLAG, MODE, K
    FLAG, MODE, K = not FLAG, MODE + "b", -0.0 if FLAG else 0

# a number that bounds a loop
N = 2
def f(x):
    for _ in range(N): x = x * 2
    return x + [10, 20, 30, 40, 50][N]
def change():
    global N
    N += 1

# decorators run, and identity is Python's
def plus_one(g):
    @functools.wraps(g)
    def wrapper(x): return g(x) + 1
    return wrapper
@plus_one
@jit
def inner(x): return x * 2
ACT = np.tanh
def f(x): return inner(x) + (ACT is np.tanh) + 2 * (inner is inner) + 4 * callable(ACT)
def change():
    global ACT
    ACT = np.exp

# a cached function, a partial and a callable object
@functools.cache
def table(n): return float(n) * 2
class Gain:
    def __init__(self, k): self.k = k
    def __call__(self, x, b=0): return x * self.k + b
G = Gain(2.0)
p = functools.partial(G, b=1.0)
def f(x): return p(x) + table(3) + Gain(3.0)(x)
def change():
    G.k += 1; p.keywords["b"] += 1

# a comprehension's variable hides a global
k = 5.0
def f(x):
    parts = [x * k for k in (1.0, 2.0)]
    return parts[0] + k

# a timer, a cached property and the version
import sys, time
class Model:
    @functools.cached_property
    def gain(self): return 3.0
model = Model()
def f(x):
    start = time.perf_counter()
    y = x * model.gain + (sys.version_info >= (3, 9)) + (np.array(["a", "b"]) == "a").sum()
    print(f"{time.perf_counter() - start:.0f} s")
    return y
def change(): model.gain += 1

# an operator gives a NamedTuple
class Pair(typing.NamedTuple):
    low: float
    high: float
inner = ops.ufunc(lambda x: Pair(x - 1, x + 1))
def f(x): return Pair(inner(x).high, x + inner(np.ones(2)).high.sum())

# a context variable
import contextvars
gain = contextvars.ContextVar("gain")
def f(x):
    y = x * gain.get(2.0)
    token = gain.set(5.0)
    y = y + gain.get()
    gain.reset(token)
    return y + gain.get(1.0)
def change(): gain.set(gain.get(0.0) + 3)

# an operator is called on constants
K = 2.0
inner = ops.ufunc(lambda x: x * K)
def f(x): return x + inner(np.ones(2)).sum() + inner(x)
def change():
    global K
    K += 1
""")
def test_each_call_sees_what_is_there(text, decorate):
    agrees(text, decorate)


@pytest.mark.parametrize("decorate", [ops.jit, ops.compile])
@programs("""
# weights change in place, and are replaced
W = np.arange(3.0)
def f(x): return x * W + W.sum()
def change():
    global W
    W[0] += 1; W = (W * 2).astype("f4") if W[0] > 1 else W

# a function without a rule takes captured arrays
M = np.eye(3) * 2
def f(x): return np.linalg.inv(M) @ x
def change(): M[0, 1] += 1

# copies are copies
def f(x):
    y, z = copy.copy(x), copy.deepcopy([x])[0]
    y[0] = 9; z[1] = 8
    return x + y + z

# a deep copy keeps tied weights tied
W = np.ones(3)
P = {"a": W, "b": W}
def f(x):
    own = copy.deepcopy(P); own["a"] += x
    return own["b"] * 1

# a manager swallows an error
class Ignore:
    def __enter__(self): pass
    def __exit__(self, kind, *rest): return kind is ValueError
def f(x):
    with Ignore():
        if len(x) > 2: raise ValueError
        x = x * 2
    return x + 1

# a dataclass of arrays
@dataclasses.dataclass
class Model:
    layers: list
    def __call__(self, x):
        for w in self.layers: x = np.tanh(x * w)
        return x
MODEL = Model([np.ones(3)])
def f(x): return MODEL(x)
def change(): MODEL.layers[0] *= 2; MODEL.layers.append(np.full(3, 0.5))

# the same array comes twice
W = np.ones(3)
V = W
def f(x): return x + (W is V)
def change():
    global V
    V = W.copy() if V is W else W
""")
def test_arrays_are_read_at_each_call(text, decorate):
    agrees(text, decorate)


def test_new_values_compile_nothing(monkeypatch):
    def scaling(k):
        return lambda x: x * k

    apply, weights, gain = ops.jit(lambda g, x: g(x)), np.ones(3), 1.0
    weighted = ops.compile(lambda x: x * weights * gain)
    for gain in (1.0, 2.0):
        apply(scaling(gain), X), weighted(X)
    monkeypatch.setattr("opsmith.frontend.tracing.trace.Trace.active", None)
    weights, gain = np.full(3, 5.0), 3.0
    assert apply(scaling(4.0), X).tolist() == (X * 4).tolist()
    assert weighted(X).tolist() == (X * 15).tolist()


def test_a_constant_is_frozen_and_folded():
    source = np.arange(3.0)
    w = ops.constant(source)
    operator = ops.compile(lambda x: x * np.exp(w))
    source[:] = 0
    np.testing.assert_allclose(operator(X), X * np.exp(np.arange(3.0)))
    (version,) = engine_of(operator).versions
    assert not version.definition.captured and "exp" not in printed(version.graph_for([X], {}))
    with pytest.raises(ValueError, match="read-only"):
        w[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        w.flags.writeable = True
    w = ops.constant(source)
    assert operator(X).tolist() == X.tolist()


@pytest.mark.parametrize("decorate", [ops.jit, ops.compile])
def test_a_replaced_array_is_not_kept(decorate):
    state = {"w": np.ones(3)}
    operator, old = decorate(lambda x: x * state["w"]), weakref.ref(state["w"])
    operator(X)
    state["w"] = np.zeros(3)
    gc.collect()
    assert old() is None and not operator(X).any()


@pytest.mark.parametrize("decorate", [ops.jit, ops.compile])
@pytest.mark.parametrize("make", [np.copy, ops.constant])
@pytest.mark.parametrize("inner", [lambda body: body, ops.compile])
def test_an_argument_may_be_another_or_a_captured_array(decorate, make, inner):
    w, body = make(X), lambda x, y: x * 0 + (x is y) + 2 * (y is w)
    helper = inner(body)
    operator = decorate(lambda x, y: helper(x, y))
    for args in [(X, X), (X, X + 1), (X, w), (w, w), (X.astype("f4"), w), (X, X)] * 2:
        assert operator(*args)[0] == operator(x=args[0], y=args[1])[0] == body(*args)[0]


def test_a_failed_trace_keeps_nothing():
    table, rows = np.ones(3), tuple([1.0] for _ in range(99))
    operator = ops.ufunc(lambda x: (x * table[0].astype(x.dtype) << 1) + rows[0][0])
    with pytest.raises(TypeError):
        operator(X)
    for table[0], rows[0][0] in ((2, 5), (2, 7)):
        assert operator(np.ones(1, int)) == 4 + rows[0][0]


def test_every_variant_takes_a_captured_array():
    w, p = np.arange(3.0), np.zeros(3)
    mirrored = ops.compile(lambda x: x + w[::-1])
    step = ops.compile(lambda p, *, rate=0.5: (p - rate * w, p.sum()), mutates="p")
    assert mirrored(X, out=w) is w and w.tolist() == [3.5, -1, 4]
    assert mirrored.inplace(w).tolist() == [7.5, -2, 7.5]
    assert [step(p, rate=2.0), step(p)] == [0, -26] and p.tolist() == (w * -2.5).tolist()


def test_methods_and_copies_of_a_ufunc_see_the_present_value():
    cloudpickle, k = pytest.importorskip("cloudpickle"), 1.0
    operator = ops.ufunc(lambda a, b: a * k + b)
    for k in (1.0, 2.0, 3.0):
        assert operator.reduce(X) == (1.5 * k - 2) * k + 4
        assert operator(X, 0, where=True, dtype="f4").tolist() == (X * k).tolist()
        assert pickle.loads(cloudpickle.dumps(operator))(X, 0).tolist() == (X * k).tolist()


def test_threads_each_get_a_value_that_was_there():
    state, results = {"w": np.ones(3)}, []
    operator = ops.compile(lambda x: x * state["w"])

    def run(k):
        for _ in range(200):
            state["w"] = np.full(3, k, "f4" if k % 2 else "f8")
            results.append(operator(np.ones(3)))

    threads = [threading.Thread(target=run, args=(k,)) for k in (1, 2, 3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results) == 600 and all(x[0] == x[2] and x[0] in (1, 2, 3) for x in results)


def test_a_member_that_the_data_picks_keeps_its_class():
    kinds = enum.IntEnum("Kind", "AIR STEEL")

    def body(code):
        return (2.0 if kinds(code) is kinds.STEEL else 3.0) + isinstance(kinds(code), kinds)

    assert ops.ufunc(body)(np.array([1, 2])).tolist() == [body(1), body(2)]
    with pytest.raises(ops.OpsmithError, match="no Kind"):
        ops.compile(lambda x: kinds(int(x[0])))(np.ones(1))


@EACH
def test_attributes_are_read_at_each_call_however_their_objects_change(decorate):
    class Settings:
        shift = 1.0

        def __init__(self, gain):
            self.gain = gain

    def body(x):
        return x * box.inner.gain + box.inner.shift + box.offset

    class Other:
        gain, shift = 7.0, 8.0

    box = Settings(0)
    box.inner, box.offset = Settings(2.0), np.float64(1)
    changes = [
        lambda: setattr(box.inner, "shift", 5.0),
        lambda: delattr(box.inner, "shift"),
        lambda: setattr(box, "inner", Settings(2.0)),
        lambda: setattr(box.inner, "__dict__", {"shift": 2.0, "gain": 4.0}),
        lambda: setattr(box, "inner", Settings(2.0)),
        lambda: vars(box.inner).update({f"a{k}": k for k in range(40)}, gain=3.0),
        lambda: setattr(Settings, "shift", 6.0),
        lambda: setattr(box, "offset", np.float64(2)),
        lambda: setattr(box.inner, "__class__", Other),
        lambda: vars(box.inner).clear(),
    ]
    operator = decorate(body)
    for change in changes:
        for _ in range(9):  # enough for the quick form of the guards
            operator(X)
        change()
        np.testing.assert_array_equal(operator(X), body(X))
