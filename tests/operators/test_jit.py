"""`ops.jit` against the same function without it: results, arguments afterwards, and errors."""

import collections
import dataclasses
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import torch
from jit_programs import PROGRAMS
from programs import assert_alike, check, defined, eagerly, function_of, interpreted_jit
from support import as_engine, assert_same, refused

import opsmith as ops


def program(text):
    if "\n" not in text:
        return function_of("x, a, n", text)
    return defined(f"def f(x, a, n):{text}")


def operands(size, n):
    rng = np.random.default_rng(size)
    return rng.normal(size=size), rng.normal(size=(size, size)), n


def variants(function):
    return sum(map(len, as_engine(function).variants.values()))


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_does_what_python_does(name):
    function = program(PROGRAMS[name])
    jitted = ops.jit(function)
    for size, n in ((9, 3), (37, 2), (4, 0), (1, 1), (0, 2)):
        check(jitted, function, *operands(size, n))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_interpreter_does_too(name):
    function = program(PROGRAMS[name])
    for size, n in ((6, 3), (0, 2)):
        check(interpreted_jit(ops.jit(function)), function, *operands(size, n))


@pytest.mark.parametrize(
    "name",
    ["time steps", "triangular", "scalar nest", "rebinding", "a stack", "min, max, any and all"],
)
def test_new_sizes_and_trip_counts_compile_nothing(name):
    jitted = ops.jit(program(PROGRAMS[name]))
    for size, n in ((9, 3), (20, 7), (5, 0), (12, 1)):
        jitted(*operands(size, n))
    assert variants(jitted) == 1


def test_rows_of_every_length_and_stride(target):
    function = function_of(
        "x, y, z",
        "for i in range(1, len(x)):;  z[i] = x[:i] @ y[i - 1 :: -1] + (x[:i] > 0).sum()"
        " + y[:i].max();  y[:i] = np.where(x[:i] > z[i], x[i:0:-1], y[:i] / 2)",
    )
    x = np.random.default_rng(0).normal(size=(3, 140)).astype(np.float32)
    jitted, wanted = ops.jit(function), x.copy()
    for part in (np.s_[:, :70], np.s_[:, ::2]):
        jitted(*x[part])
        function(*wanted[part])
        assert_alike(x, wanted)


def test_long_rows_in_a_loop_go_to_the_drivers():
    function = function_of(
        "a, i", "for k in range(1, len(a)):;  a[k] += a[k - 1][i] / (a[k] @ a[k])"
    )
    rng, jitted = np.random.default_rng(0), ops.jit(function)
    for size in (10, 20_000):
        check(jitted, function, rng.normal(size=(4, size)), rng.integers(-size, size, size))


@pytest.mark.parametrize(
    "text", ["x[:] = y * 2; return x + y", "for i in range(len(x)):;  x[i] = y[i] + y[i - 1]"]
)
def test_arguments_that_overlap(text):
    function = function_of("x, y", text)
    jitted = ops.jit(function)
    parts = np.s_[:20], np.s_[20:], np.s_[1:21], np.s_[19::-1], np.s_[::2], np.s_[1::2]
    for first, second in ((0, 1), (0, 0), (0, 2), (2, 0), (0, 3), (4, 5), (4, 0), (0, 1)):
        ours, theirs = np.arange(40.0), np.arange(40.0)
        got = jitted(ours[parts[first]], ours[parts[second]])
        assert_alike((got, ours), (function(theirs[parts[first]], theirs[parts[second]]), theirs))


def test_results_are_the_arrays_that_python_would_return():
    @ops.jit
    def f(x, y):
        z = x + 1
        return x, x[1:], z, z[::2], x is y, {"n": len(x), "sum": z.sum(), "mean": float(z.mean())}

    x = np.zeros(4)
    same, view, own, part, is_same, numbers = f(x, x)
    view += 5
    part += 1
    assert same is x and is_same is True and f(x, x.copy())[4] is False
    assert (x.tolist(), own.tolist()) == ([0, 5, 5, 5], [2, 1, 2, 1])
    assert list(map(type, numbers.values())) == [int, np.float64, float]


def test_captures_and_globals_are_read_at_each_call():
    @dataclasses.dataclass
    class Grid:
        step: float
        cells: np.ndarray

        @ops.jit
        def advance(self, out):
            self.cells[:] += self.step
            out[:] = helper(self.cells) * scale + weights

    helper = function_of("v", "return v")

    grid, out, weights, scale = Grid(1.0, np.zeros(2)), np.zeros(2), np.ones(2), 2
    grid.advance(out)
    assert (grid.cells.tolist(), out.tolist()) == ([1, 1], [3, 3])
    weights[0], grid.step = 5, 0.5
    grid.advance(out)
    assert out.tolist() == [8, 4]
    for scale in range(3, 9):
        grid.cells, weights = np.zeros(2), np.full(2, 1.0 * scale)
        grid.advance(out)
        assert out.tolist() == [1.5 * scale] * 2
    assert variants(Grid.advance) == 2
    helper = np.negative
    grid.advance(out)
    assert out.tolist() == [0, 0]


def test_keywords_defaults_and_structures():
    def f(x, pair, scale=2, *rest, mode="add", **others):
        x[:] = x * scale + pair[0] if mode == "add" else pair[1]["y"] + others.get("k", len(rest))

    jitted, x = ops.jit(f), np.arange(3.0)
    check(jitted, f, x, (1, None))
    check(jitted, f, x, (x, None), scale=0.5)
    for args, kwargs in (((), {}), ((1, 2, 3), {}), ((), {"k": 4})):
        ours, theirs = x.copy(), x.copy()
        jitted(ours, [0, {"y": x}], *args, mode="set", **kwargs)
        f(theirs, [0, {"y": x}], *args, mode="set", **kwargs)
        assert_same(ours, theirs)
    refused(TypeError, "missing", lambda: jitted(x))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("for i in range(n):;  x[i] = 1", IndexError),
        ("x[0] = 1; x[n] = 2", IndexError),
        ("for i in range(len(x)):;  x[i] = 2;  a[0, int(x[i]) * i] = 1", IndexError),
        ("x[:] = 1; y = x[np.arange(n)]; x[:] = 2", IndexError),
        ("np.add.at(x, np.arange(n), 1)", IndexError),
        ("x[0] = 1; x[:] = a", ValueError),
        ("for i in range(len(x)):;  x[:2] += x[i : i + 2];  x[1:] = x[:i]", ValueError),
        ("x[0] = 1; if x[1] < 9:;  raise KeyError('mine'); x[1] = 2", KeyError),
        ("for i in range(n):;  assert i < 2, 'mine';  x[i] = 0", AssertionError),
        ("for i in range(n):;  x[0] = 1 // (i - 2)", ZeroDivisionError),
        ("for i in range(4):;  x[i] = math.sqrt(2 - i)", ValueError),
        ("x[0] = 1; x[1] = math.exp(x[0] * 900)", OverflowError),
        ("x[2] = np.nan; for v in x:;  a[int(v) % 4] = 0", ValueError),
        ("x[0] = complex(x[1], 1)", TypeError),
        ("for i in range(n):;  last = x[:0].argmin(); return last", ValueError),
        ("if x[0] < 9:;  raise KeyError(f'{x[0]} at {n}')", KeyError),
        ("x[0] = 3; np.linalg.inv(a * 0)", np.linalg.LinAlgError),
        ("for i in range(n - 9):;  last = x[i]; x[0] = 1; return last", UnboundLocalError),
    ],
)
def test_an_error_comes_after_the_same_writes(text, kind):
    function, ours, theirs = program(text), operands(4, 6), operands(4, 6)
    with pytest.raises(kind):
        eagerly(function, *theirs)
    with pytest.raises(kind):
        ops.jit(function)(*ours)
    assert_alike(ours, theirs)


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        ("p = []; while x[0] < 9:;  x[0] += 1;  p.append(abs)", 5, "cannot hold"),
        ("y = x; while y.sum() < 9:;  y = y[None] + 1", 3, "one dtype and rank"),
        ("x[0] = 1; open('file')", 3, "would run once"),
        ("x[0] = 1; return len(f'{x[0]}')", 3, "cannot become text"),
        ("try:;  x[int(x[0])] = 1; except IndexError:;  pass", 3, "no `except` or `with` sees"),
        ("with np.errstate(all='raise'):;  x /= 0", 2, "floating-point errors"),
        ("for i in iter(range(2000)):;  x[0] += i", 2, "up to 1,024 trips"),
        ("np.apply_along_axis(lambda v: v, 0, a)", 2, "no rule here"),
        ("return lambda: x", 2, "not a function"),
        ("return f(x, (a,), n) if x[0] > 1 else x", 2, "calls itself"),
    ],
)
def test_a_refusal_has_the_line_and_the_reason(text, line, reason):
    ours = operands(4, 6)
    refused(TypeError, rf">:{line}: .*{reason}", lambda: ops.jit(program(text))(*ours))
    assert_alike(ours, operands(4, 6))


def test_unfit_arguments():
    @ops.jit(dtypes=["float64"])
    def f(x: ops.Tensor([ops.DimVar("n")], "float64"), k=1):
        x += k

    frozen = np.ones(3)
    frozen.flags.writeable = False
    refused(ValueError, "read-only", lambda: f(frozen))
    refused(TypeError, "allowed dtypes", lambda: f(np.ones(3, np.float32)))
    refused((TypeError, ValueError), "dimension", lambda: f(np.ones((3, 3))))
    refused(TypeError, "MaskedArray", lambda: f(np.ma.ones(3)))
    refused(TypeError, "x has dtype object", lambda: f(np.ones(3, object)))
    refused(TypeError, "no mutates=. Write to", lambda: ops.jit(mutates="x"))
    queue = ops.jit(function_of("q", "q.pop()"))
    refused(TypeError, "reads `q` and changes it", lambda: queue(collections.deque("a")))
    refused(OverflowError, "k is an integer of 71 bits", lambda: f(np.ones(3), 2**70))
    refused(
        MemoryError, "memory", lambda: ops.jit(program("return np.ones((n, n, n))"))(0, 0, 2**30)
    )


def test_python_runs_between_the_compiled_parts(capsys):
    function = program(
        "for i in range(n):;  x += np.random.rand(len(x));  print(i, f'{x[0]:.2f}')"
        "; return np.linalg.qr(a)"
    )
    jitted, found = ops.jit(function), []
    for own in (function, jitted, jitted):
        np.random.seed(1)
        found.append((own(*(args := operands(3, 2))), args, capsys.readouterr().out))
    assert_alike(found[1:], found[:1] * 2)
    assert ">:5: qr runs in Python" in str(jitted.explain(*operands(3, 2)))


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("x[i] = a[i, :n].sum()", "on threads"),
        ("for j in range(i):;   a[j, i] += 1;   s -= a[j, i]", "on threads"),
        ("a[i] = a[-i]", "an element that another writes"),
        ("x[int(abs(a[i, 0]))] += 1", "an element that another writes"),
        ("s += x[i];  x[i] = s", "reads a variable that the others change"),
        ("s = s / 2 + x[i]", "reads a variable that the others change"),
        ("s = x[i]", "leaves a variable for the next"),
        ("if x[i] > 1:;   break;  x[i] = 0", "may end early"),
    ],
)
def test_prange_spreads_only_trips_that_are_apart(body, note):
    function = program(f"s = 0.0; for i in ops.prange(len(x)):;  {body}; return s")
    jitted = ops.jit(function)
    assert note in str(jitted.explain(*operands(9, 2)))
    check(jitted, function, *operands(700, 500))


@pytest.mark.parametrize("is_looped", [False, True])
def test_chunks_get_threads_exactly_if_they_are_disjoint(is_looped):
    rng = np.random.default_rng(0)
    for pace, width, shift in rng.integers((1, 1, 0), (7, 4, 4), (14, 3)).tolist():
        to, source = f"{pace} * i", f"{pace} * i + {shift}"
        body = f"x[{to} : {to} + {width}] = x[{source} : {source} + {width}] + 1"
        if is_looped:
            body = f"for j in range({width}):;   x[{to} + j] = x[{source} + j] + 1"
        jitted = ops.jit(program(f"for i in ops.prange(len(x) // 7 - 1):;  {body}"))
        assert ("on threads" in str(jitted.explain(*operands(70, 2)))) == (shift + width <= pace)


def test_operators_and_other_jit_functions_are_inlined():
    halve = ops.ufunc(lambda x: x / 2 if x > 0 else x)
    centre = ops.compile(lambda x: x - x.mean())
    step = ops.jit(function_of("x", "x[1:] += x[:-1]"))
    text = (
        "for i in range(n):;  step(x);  x[:] = centre(halve(x));  halve(a, out=a)"
        ";  halve.inplace(x[:2]);  x[i] = halve(x[i])"
    )
    function = function_of("x, a, n", text, halve=halve, centre=centre, step=step)
    check(ops.jit(function), function, *operands(9, 3))
    outer = function_of("x", "y = x * 1; step(y); return y", step=step)
    check(ops.compile(outer), outer, np.arange(5.0))


def test_tensors():
    def f(x, index, n):
        for i in range(n):
            x[1:].add_(x[:-1].clone(), alpha=0.5).clamp_(max=9)
            x.index_add_(0, index, torch.ones(2, dtype=x.dtype) * i)
        x.view(1, -1).flatten()[0] = 4
        return x, x[0], x.sum() * 2

    jitted, x = ops.jit(f), torch.arange(5.0)
    check(jitted, f, x, torch.tensor([1, 1]), 3)
    version = x._version
    assert jitted(x, torch.tensor([0, 2]), 1)[0] is x and x._version > version


def test_gradients_need_a_pure_function():
    weight = torch.ones(3, requires_grad=True)

    @ops.jit
    def pure(x, k):
        y = x * weight
        y[:k] = 0
        return {"loss": (y * y).sum(), "n": len(x), "k": None}

    x = torch.arange(3.0, requires_grad=True)
    for k, wanted in ((1, [0, 2, 4]), (2, [0, 0, 4])):
        x.grad = None
        pure(x, k)["loss"].backward()
        assert x.grad.tolist() == wanted and type(pure(x, k)["n"]) is int
    assert weight.grad.tolist() == [0, 2, 16]
    writes = ops.jit(program(PROGRAMS["shifts in place"]))
    refused(TypeError, "writes to `x` has no gradient", lambda: writes(x * 1, torch.eye(3), 2))
    with torch.no_grad():
        writes(x, torch.eye(3), 2)
    assert x.tolist() == [3, 6, 2]


def test_ctrl_c_stops_a_loop():
    jitted = ops.jit(program("while n:;  x[0] += 1"))
    jitted(*operands(1, 0))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        jitted(*operands(1, 1))


@ops.jit
def doubles(x):
    x *= 2


def test_it_pickles_and_serves_threads():
    assert pickle.loads(pickle.dumps(doubles)) is doubles
    arrays = [np.full(50_000, float(k)) for k in range(4)]
    threads = [threading.Thread(target=doubles, args=(x,)) for x in arrays]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert [set(x) for x in arrays] == [{0}, {2}, {4}, {6}]


def test_a_power_of_pythons_floats_overflows_as_in_python():
    power = ops.jit(lambda a, b: a**b)
    assert power(1e100, 2.0) == 1e200 and power(float("inf"), 2.0) == float("inf")
    with pytest.raises(OverflowError):
        power(1e200, 2.0)
