"""`jit` functions that write and loop, on a GPU's arrays."""

import copy
import ctypes
import mmap
import os
import random
import re
import signal
import threading
from functools import partial

import emulator
import numpy as np
import pytest
import torch
from jit_programs import PROGRAMS
from on_gpu import REAL, download, emulated, launched, upload
from programs import assert_alike, defined, eagerly, function_of
from programs import check as check_on_cpu
from support import as_engine, assert_same, refused, seeds
from test_jit import operands, program
from test_jit_random import CALLS, Writer, outcome

import opsmith as ops
from opsmith.errors import is_refusal
from opsmith.frontend.capture.passing import Context
from opsmith.ir.interpret import interpret_procedure
from opsmith.ir.procedure import Loop, walk
from opsmith.passes.gpu_loops import spread_loops
from opsmith.passes.promote import promote
from opsmith.passes.vectorise import vectorise

pytestmark = pytest.mark.usefixtures("gpu")


def fetched(x):
    if isinstance(x, tuple | list):
        return tuple(map(fetched, x))
    return download(x) if isinstance(x, torch.Tensor | emulator.ndarray) else x


def check(jitted, function, *args):
    """The results, and the arguments afterwards."""
    ours, theirs = list(map(upload, copy.deepcopy(args))), copy.deepcopy(args)
    if REAL:  # PyTorch's promotion holds there
        theirs = as_tensors(theirs)
    wanted = eagerly(function, *theirs)
    assert_alike(fetched(jitted(*ours)), wanted, "result")
    assert_alike(fetched(ours), theirs, "argument")


def as_arrays(procedure, examples):
    return vectorise(procedure)


def vectorised(jitted, spread=as_arrays):
    """Runs each call in the interpreter, after the pass that makes kernels of loops."""

    def call(*args):
        traced, _ = as_engine(jitted).traced(args, {})
        things, count = traced.captures.guards.check(args), len(traced.paths)
        procedure = spread(promote(traced.procedure), traced.examples)
        arrays = [x.numpy() if isinstance(x, torch.Tensor) else x for x in things[:count]]
        call.loops = [x for x in walk(procedure.body) if isinstance(x, Loop) and x.reason]
        return interpret_procedure(procedure, arrays, Context(things[count:], {}))

    return call


# Loops whose trips are apart. Each takes a vector, a square matrix and an int.
NESTS = {
    "elements": """
        for i in ops.prange(len(a)):
            for j in range(len(a)):
                a[i, j] = a[i, j] * 2 + x[i] - x[j]
    """,
    "a stencil": """
        b = a * 1
        for i in range(1, len(a) - 1):
            for j in range(1, len(a) - 1):
                a[i, j] = b[i - 1, j] + b[i + 1, j] + b[i, j - 1] + b[i, j + 1]
    """,
    "a product": """
        c = a * 0
        for i in ops.prange(len(a)):
            for j in range(len(a)):
                total = 0.0
                for k in range(len(a)):
                    total += a[i, k] * a[k, j]
                c[i, j] = total
        return c
    """,
    "branches": """
        for i in ops.prange(len(x)):
            if x[i] > 1:
                continue
            if x[i] > 0:
                y = x[i] * n
            else:
                y = -x[i]
                a[i, 0] = 7
            x[i] = y
    """,
    "sums": """
        total, count = 0.0, 0
        for i in ops.prange(len(x)):
            total -= x[i] * a[i, i]
            if x[i] > 0:
                count += 1
        return total + x[:0].sum(), count
    """,
    "counters as values": """
        for i in range(len(a)):
            for j in range(len(a)):
                if j < i:
                    a[i, j] = i * n - j // 2
    """,
    "rows": """
        for i in range(len(a)):
            own = a[i] - a[i].mean()
            own[:1] += x[i]
            a[i] = own / (1 + (own * own).sum())
    """,
    "paces": """
        y = x * 1
        for i in range(len(x) // 2 - 1):
            x[2 * i + 1] = y[len(x) - 1 - i] + a[i, 2 * i] + a[i][i + 1]
        for i in range(len(x) - 2):
            x[i] += y[i : i + 3].sum() + a[i, len(x) - 1 - i]
    """,
    "gathers": """
        p = (x > 0) * 2 - 1
        for i in ops.prange(len(x)):
            x[i] = a[p[i], i] + a[i, p[i - 1]] + a[i // 2][p[i]]
    """,
    "a recurrence in each row": """
        for i in range(len(a)):
            last = x[i]
            for j in range(1, len(a)):
                last = last / 2 + a[i, j - 1]
                a[i, j] = last
            x[i] = last
    """,
    "a search in each row": """
        for i in ops.prange(len(a)):
            best, where = a[i, 0], 0
            for j in range(len(a)):
                if j != i and a[i, j] < best:
                    best, where = a[i, j], j
            x[i] = where + best
    """,
    "inside time steps": """
        for t in range(n):
            y = x * 1
            for i in ops.prange(1, len(x)):
                x[i] = (y[i] + y[i - 1]) / (t + 2)
    """,
    "a triangle": """
        for i in range(len(a)):
            for j in range(i):
                a[i, j] -= x[j] * x[i]
    """,
    "an index that all trips share": """
        k = int((x > 0).sum()) - 1
        for i in ops.prange(n):
            x[i] = a[k, i]
    """,
}

# No array statements stand for these, so each trip is a thread.
THREADED = {
    "a while in each element": """
        for i in ops.prange(len(a)):
            start = x[i] / 4
            for j in range(len(a)):
                z, steps = 0.0, 0.0
                while steps < 20:
                    z = z * z + start + a[i, j] / 8
                    if abs(z) > 2:
                        break
                    steps += 1
                a[i, j] = steps
    """,
    "rows of lengths from the data": """
        ends, scale = (x > 0).cumsum(0), a[:1, :1].sum()
        for i in ops.prange(len(x)):
            total = 0.0
            for k in range(ends[i - 1], ends[i] + 1):
                total += a[i, ends[k % len(x)] - 1] * scale
            x[i] = total
    """,
    "sums over searches": """
        total, count = x[:2].sum(), n
        for i in ops.prange(len(a)):
            if x[i] > 1:
                continue
            for j in range(i):
                if a[i, j] > 1:
                    break
                total += a[i, j]
                count += 1
        return total, count
    """,
    "a row by its first element": """
        for i in ops.prange(len(a)):
            first = a[i, 0] + 9
            for j in range(len(a)):
                while a[i, j] < first:
                    a[i, j] += 4
    """,
    "threads inside time steps": """
        for t in range(n):
            for i in range(len(a)):
                for j in range(1, i):
                    a[i, j] += a[i, j - 1] / (t + 2)
    """,
}

# Their trips work on slices, so each is a block of threads.
BLOCKED = {
    "slices of a triangle": """
        for i in range(len(a)):
            a[i, i:] -= a[i, i] * x[i:] + a[i, :i] @ x[:i]
            a[i, 1 : i + 1] = a[i, :i] * 2
    """,
    "chunks": """
        n += 1
        for i in ops.prange((len(x) + n - 1) // n):
            x[n * i : n * i + n] = x[n * i : n * i + n].cumsum(0)
        for i in range(len(x) // 2):
            x[2 * i], x[2 * i + 1] = x[2 * i + 1], -x[2 * i]
        for i in range(len(x) // n):
            for j in range(n):
                x[i * n + j] += j
    """,
    "sparse rows": """
        ends, y = (x > 0).cumsum(0), x * 1
        for i in ops.prange(1, len(x)):
            first, last = ends[i - 1] // 2, ends[i]
            x[i] = (a[i, first:last] * y[ends[first:last] - 1]).sum()
    """,
    "several stores": """
        b = a * 1
        for i in range(len(a)):
            old = a[i] + 1
            a[i] = b @ old
            a[i, :1] += old.max()
            x[i] = old.argmin() + old.cumsum(0)[-1] + a[i].sum()
    """,
    "a while round slices": """
        total = x[:1].sum()
        for i in ops.prange(len(a)):
            while (a[i] * a[i]).sum() > 0.1:
                a[i] *= 0.5
                if (a[i, : i + 1] > 0).all():
                    break
            total += a[i, i:].min()
        return total
    """,
}
EVERY_NEST = NESTS | THREADED | BLOCKED
QUICK = ("elements", "a product", "branches", "a recurrence in each row", *list(THREADED)[:4])
QUICK += tuple(BLOCKED)[:4]


def some(names, quick):
    """The emulator compiles each kernel again, which a real GPU does not."""
    return [x if REAL or x in quick else pytest.param(x, marks=pytest.mark.slow) for x in names]


@pytest.mark.slow(every=6)
@pytest.mark.parametrize("name", some(EVERY_NEST, QUICK))
def test_nests(name):
    jitted = ops.jit(function := program(EVERY_NEST[name]))
    for size, n in ((9, 3), (12, 1), (0, 0)):
        check(jitted, function, *operands(size, n))


def as_tensors(args):
    return [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args]


@pytest.mark.parametrize("name", NESTS)
@pytest.mark.parametrize("made", [tuple, as_tensors])
def test_nests_in_the_interpreter(name, made):
    call = vectorised(ops.jit(function := program(NESTS[name])))
    for size, n in ((2, 1), (4, 0), (9, 3)):
        check_on_cpu(call, function, *made(operands(size, n)))
    stays = ("in each row", "time steps", "triangle")
    assert len(call.loops) == name.endswith(stays)


@pytest.mark.parametrize("name", EVERY_NEST)
def test_only_time_steps_stay_on_the_host(name):
    call = vectorised(ops.jit(function := program(EVERY_NEST[name])), spread_loops)
    check_on_cpu(call, function, *operands(9, 3))
    assert len(call.loops) == name.endswith("time steps")


@pytest.mark.parametrize(
    "text",
    [
        "s = x[0]; for i in range(n):;  x[0] += 1;  a[i, 0] = s;  s = x[i] if i else s",
        "s = x[0] * 1; t = s; for i in range(n):;  s += 1;  a[i, 0] = t;  t = s if i else t * 2",
        "s = x[0] * 1; for i in range(n):;  s += 1;  s = x[i]",
        "s = x[0] * 1; for i in range(n):;  a[i, 0] = s;  s = x[i];  x[i] = 9",
        "s = t = x[0] * 1; for i in range(n):;  s, t = t + 1, s;  t *= 2; return s, t",
    ],
)
def test_a_0d_tensor_that_is_a_view_sees_later_writes(text):
    function = program(text)
    check_on_cpu(vectorised(ops.jit(function)), function, *as_tensors(operands(9, 4)))


HOSTED = {
    "time steps": PROGRAMS["time steps"],
    "swapped buffers": "y = x * 1; for t in range(n):;  y[1:] = x[:-1] + t;  x, y = y, x; return x",
    "convergence": "while (x * x).sum() > 0.01:;  x *= 0.5;  n += 1; return n",
    "numbers": """
        h, scale = 7, 0.25
        for i in range(n * 3):
            h, scale = (h * 31 + (i << 2) ^ h >> 3) % 1009 - 500, scale * 1.5
            if h % 3 == 0:
                continue
            if h > 400:
                break
            x += scale * h
        return h, scale
    """,
    "scatters": "i = (x > 0) * 2 - 1; x[i] = 5.0; a[i[:1]] += x; x[i[:2] * 0] = n * 1.0",
    "rebinding": PROGRAMS["rebinding"],
    "triangular": "for i in range(len(x)):;  x[i] -= a[i, :i] @ x[:i];  a[i:, i] *= x[i] / 4",
    "a scalar on the device": """
        s, t = x[0] * 1, x[-1] * 1
        for i in range(n):
            s, t = t, s + (x * t).sum() / 9
        return s, t, float(s)
    """,
    "sizes from data": "k = int((x > 0).sum()); a[:k] += 1; return a[:k, 1:] * 2, x[k - 1]",
}


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("name", some(HOSTED, ("time steps", "numbers", "a scalar on the device")))
def test_the_host_runs_loops_and_branches(name):
    jitted = ops.jit(function := program(HOSTED[name]))
    for size, n in ((9, 3), (12, 4), (9, 0)):
        check(jitted, function, *operands(size, n))
    assert sum(map(len, as_engine(jitted).variants.values())) <= 2


@emulated
@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_program_agrees_or_is_refused(name):
    jitted = ops.jit(function := program(PROGRAMS[name]))
    try:
        check(jitted, function, *operands(9, 3))
    except ops.OpsmithError as error:
        reasons = "as one thread, since|has no CUDA kernel|runs in Python, where"
        assert is_refusal(error) and re.match(rf"<program \d+>:\d+: .*({reasons})", str(error))


def on_device(jitted):
    """For NumPy's arrays, which may overlap."""

    def call(*args):
        ours = [emulator.ndarray(x) if isinstance(x, np.ndarray) else x for x in args]
        return fetched(jitted(*ours))

    return call


@emulated
@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4))
def test_drawn_programs(seed):
    function = defined(text := Writer(seed).text(), apart=np.copy)
    jitted = ops.jit(defined(text, apart=np.asarray))
    for how in (CALLS[0], CALLS[3 + seed % 2]):
        assert outcome(on_device(jitted), seed, *how) in (None, outcome(function, seed, *how)), text


class NestWriter:
    """Draws a `prange` that writes `x[i]` and `a[i]`, and reads `y` and `b` anywhere."""

    def __init__(self, seed):
        self.rng, self.counters = random.Random(seed), ["i"]

    def pick(self, *options):
        text = self.rng.choice(options)
        return re.sub(r"\$(\w+)", lambda found: getattr(self, found[1])(), text)

    def counter(self):
        return self.rng.choice(self.counters)

    def index(self):
        return self.pick(
            *["$counter"] * 4, "0", "$counter - 1", "m - 1 - $counter", "$counter // 2", "y[i] % m"
        )

    def number(self):
        return self.pick(
            *("s", "t", "x[i]", "$counter", "n", "y[$index]", "a[i, $index]", "u[$index]"),
            *("b[$index, $index]", "b[$index][$index]", "$vector.sum()", "$vector @ $vector % 7"),
        )

    def vector(self):
        return self.pick(
            *("u", "y", "a[i]", "a[i, ::-1]", "b[$index]", "b[:, $index]", "(b @ u % 5)"),
            *("($vector + $number)", "np.cumsum($vector)", "$vector[$vector % m]"),
            "np.concatenate([u[1:], y[:1]])",
        )

    def statement(self, depth):
        if depth and (chance := self.rng.random()) < 0.2:
            self.counters.append(name := f"j{depth}")
            body = self.block(depth - 1)
            self.counters.pop()
            return [f"for {name} in range({self.pick('m', '1, m', 'n', 'm - 1, 0, -2')}):", *body]
        if depth and chance < 0.45:
            other = ["else:", *self.block(depth - 1)] * (self.rng.random() < 0.4)
            return [
                self.pick("if $number % 3 > 0:", "if $number > 2 and $number < 4:"),
                *self.block(depth - 1),
                *other,
            ]
        if depth and chance < 0.5:
            return [self.pick("if $number % 2:"), "    continue"]
        return [
            self.pick(
                *("x[i] = $number % 9", "a[i, $counter] += $number % 3", "a[i] = $vector % 7"),
                *("s += $number % 5", "s, t = t, s", "t = ($number + x[i]) % 11"),
                *("u[$counter] = $number % 6", "u[:] = $vector % 4", "total += $number % 4"),
            )
        ]

    def block(self, depth):
        return ["    " + x for _ in range(self.rng.randint(1, 3)) for x in self.statement(depth)]

    def text(self):
        start = ["m, b, total = len(x), a + 1, y[0]", "for i in ops.prange(m):"]
        body = ["    s, t, u = x[i], y[i], y + i", *self.block(3), "    x[i] += s + t + u[0]"]
        return "\n    ".join(["def f(x, y, a, n):", *start, *body, "return (total,)"])


class SliceWriter(NestWriter):
    """Its slices differ in length from trip to trip, and overlap what they are assigned to."""

    def number(self):
        own = "$vector[:i].sum()", "$vector[i:].max()", "$vector.argmax()", "u[i:] @ y[i:]"
        return self.pick(*own) if self.rng.random() < 0.3 else super().number()

    def statement(self, depth):
        if self.rng.random() < 0.7:
            return super().statement(depth)
        return [
            self.pick(
                *("a[i, :i] = $vector[m - i :] % 5", "u[i:] += $vector[: m - i] % 3"),
                "w = $vector + 1; a[i, ::2] = $number % 4; u[:] = w % 9",
                "u[:] = (b[:i] * $vector).sum(0) % 8",
            )
        ]


class ElementWriter(NestWriter):
    """Its trips work on single elements, and have inner loops of any length."""

    def number(self):
        return self.pick(
            *("s", "t", "x[i]", "$counter", "n", "y[$index]", "a[i, $index]", "b[$index][$index]")
        )

    def statement(self, depth):
        if depth and self.rng.random() < 0.2:
            self.counters.append(name := f"j{depth}")
            head = f"for {name} in range({self.pick('i', 'i, m', 'y[i] % m')}):"
            lines = [head, *self.block(depth - 1), self.pick("    if $number > 4: break")]
            self.counters.pop()
            return lines
        while re.search(r"\bu\b|a\[i\] =", "".join(lines := super().statement(depth))):
            pass
        return lines

    def vector(self):
        return "u"  # which has its statement drawn again

    def text(self):
        return (
            super().text().replace(", u = x[i], y[i], y + i", " = x[i], y[i]").replace("u[0]", "1")
        )


@pytest.mark.slow(every=2)
@pytest.mark.parametrize(
    ("writer", "spread", "seed"),
    [(NestWriter, as_arrays, seed) for seed in seeds(20)]
    + [(SliceWriter, spread_loops, seed) for seed in seeds(3)],
)
def test_drawn_nests_in_the_interpreter(writer, spread, seed):
    call = vectorised(ops.jit(function := defined(text := writer(seed).text())), spread)
    for how in CALLS[:2]:
        assert outcome(call, seed, *how) == outcome(function, seed, *how), text


@emulated
@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("writer", [NestWriter, ElementWriter, SliceWriter])
def test_drawn_nests(writer, seed):
    call = on_device(ops.jit(function := defined(text := writer(seed).text())))
    assert outcome(call, seed, *CALLS[0]) in (None, outcome(function, seed, *CALLS[0])), text


@emulated
@pytest.mark.parametrize(
    ("text", "launches"),
    [
        (NESTS["elements"], 1),
        (NESTS["a product"], 2),  # one is for `c`
        (NESTS["branches"], 1),
        (NESTS["a triangle"], 1),
        (NESTS["a recurrence in each row"], 1),
        (THREADED["a while in each element"], 1),
        (NESTS["rows"], 1),
        (BLOCKED["slices of a triangle"], 1),
        (HOSTED["swapped buffers"], 4),
        ("for i in range(n):;  if i % 2 == 0:;   x += 0.5**i", 2),
    ],
)
def test_launches_with_no_wait_and_no_touch_of_the_devices_memory(gpu, text, launches):
    memory = np.frombuffer(mmap.mmap(-1, 4096), np.uint8)
    x, a = (memory[k : k + 8 * 9**d].view(float).reshape([9] * d) for k, d in ((0, 1), (256, 2)))
    ours, jitted = (emulator.ndarray(x), emulator.ndarray(a), 3), ops.jit(program(text))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data), 4096, 0) == 0
    waits = gpu.counter("waits").value
    assert len(launched(gpu, lambda: jitted(*ours))) == launches
    assert gpu.counter("waits").value == waits


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.slow)])
def test_slices_that_are_longer_than_a_block(dtype):
    function = function_of(
        "a", "for i in range(len(a)):;  a[i, i + 1 :] = a[i, i:-1] / a[i, i:].sum()"
    )
    check(ops.jit(function), function, np.random.default_rng(0).random((3, 700)).astype(dtype))


def test_few_trips_over_long_slices_keep_their_own_kernels():
    jitted = ops.jit(function_of("a", "for i in range(len(a)):;  a[i, i:] += 1"))
    for length, how in ((100, "on threads"), (100_000, "run from the host")):
        assert how in jitted.explain(upload(np.ones((3, length)))).notes[0]


def test_an_index_that_fails_in_a_block():
    jitted = ops.jit(program("for i in ops.prange(len(a)):;  a[i, i:] = x[(x[i:] > 1) * 99]"))
    with pytest.raises(IndexError, match=":3: an index is out"):
        jitted(*map(upload, operands(9, 3)))


def test_a_loop_with_no_trip_is_not_refused():
    jitted = ops.jit(function := program("for i in range(1, n):;  x[i] = a[i, 0]"))
    for size, n in ((0, 1), (9, 3), (9, 0)):
        check(jitted, function, *operands(size, n))


def test_arguments_that_overlap():
    jitted = ops.jit(function := function_of("x, y", "x += 1; y[:] = x * 2"))
    for first, second in ((0, 1), (1, 0), (0, 0), (0, 10)):
        ours = upload(theirs := np.arange(20.0))
        for own, memory in ((jitted, ours), (function, theirs)):
            own(memory[first : first + 9], memory[second : second + 9])
        assert_same(download(ours), theirs)


def test_results_are_the_callers_arrays_and_views_of_them():
    x, jitted = (
        upload(np.arange(9.0)),
        ops.jit(function_of("x", "return x, x[2::3], x[:0], len(x)")),
    )
    whole, view, empty, count = jitted(x)
    assert whole is x and empty.shape == (0,) and count == 9
    ops.jit(function_of("x", "x += 1"))(view)
    assert download(x).tolist() == [0, 1, 3, 3, 4, 6, 6, 7, 9]


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("x += 1; x[(x > 1) * 99] = 3.0; x += 1", IndexError, ":3: an index is out"),
        ("for i in range(n * 9):;  a[i] += 1; x += 1", IndexError, ":3: an index is out"),
        ("for i in ops.prange(n):;  k = 0;  while x[k] < 99:;   k += 1", IndexError, ":4: "),
        ("x += 1; if n > 2:;  raise KeyError(f'n is {n}'); x += 1", KeyError, "n is 3"),
    ],
)
def test_an_error_comes_after_the_same_writes(text, kind, message):
    function, theirs = program(text), operands(9, 3)
    ours = list(map(upload, theirs))
    with pytest.raises(kind):
        function(*theirs)
    with pytest.raises(kind, match=message):
        ops.jit(function)(*ours)
    assert_alike(fetched(ours), theirs)


def escape_times(x, out):
    for i in range(len(x)):
        value, steps = x[i], 0
        while value < 4 and steps < 30:
            value, steps = value * value + 0.3, steps + 1
        out[i] = steps


def test_a_counter_does_not_keep_trips_from_their_threads():
    check(ops.jit(escape_times), escape_times, np.linspace(0, 2, 200), np.zeros(200, int))


@emulated
def test_each_call_gets_the_plan_that_suits_its_sizes(gpu):
    @ops.jit
    def tails(a, out):
        for i in ops.prange(len(a)):
            out[i, i:] = np.cumsum(a[i, i:]) / a[i, i:].max()

    for shape, is_one in ((2, 17000), False), ((20, 30), True), ((3, 17000), False):
        ours = [upload(np.ones(shape)) for _ in "ao"]
        assert (len(launched(gpu, partial(tails, *ours))) == 1) == is_one


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("for i in range(1, len(x)):;  x[i] += x[i - 1]", ":3: .*one thread.* another writes"),
        ("s = x[0] * 0; for v in x:;  s = s + v; return s", ":4: .*one thread.*prange"),
        ("while x[n] < 9:;  x[n] += 1", ":3: .*one thread.*`while`"),
        ("print(x)", ":3: print runs in Python"),
        pytest.param("x[:] = np.sort(x)", ":3: sort has no CUDA kernel", marks=emulated),
    ],
)
def test_a_refusal_has_the_line_and_the_reason_and_writes_nothing(text, reason):
    ours = list(map(upload, theirs := operands(9, 3)))
    refused(TypeError, reason, lambda: ops.jit(program(f"a += 1; {text}"))(*ours))
    assert_alike(fetched(ours), theirs)


def test_one_function_serves_the_cpu_and_the_gpu(capsys):
    jitted = ops.jit(function := program("for t in range(n):;  x += 1;  print(t * 2)"))
    for own in (check, check_on_cpu, check):
        own(jitted, function, *operands(9, 2))
    assert capsys.readouterr().out.split() == ["0", "2"] * 6
    notes = jitted.explain(*map(upload, operands(9, 2))).notes
    assert "a loop of 2 trips, run from the host because it calls print" in notes[0]


def test_ctrl_c_stops_a_loop():
    jitted, x = ops.jit(function_of("x, n", "while n:;  n = n % 7 + 1")), upload(np.ones(3))
    jitted(x, 0)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        jitted(x, 1)


@pytest.fixture
def as_tensor(monkeypatch):
    """On the emulator, PyTorch's adapter takes the CPU's tensors for a GPU's."""
    if REAL:
        return lambda x: x.cuda()
    from opsmith.frameworks.torch.tensors import adapter

    monkeypatch.setattr(adapter, "is_on_gpu", lambda x: True)
    for name, own in {
        "device_of": lambda x: 0 if isinstance(x, torch.Tensor) else None,
        "empty": lambda shape, dtype, _: torch.empty(shape, dtype=getattr(torch, dtype.name)),
        "upload": lambda array, _: torch.tensor(array),
        "stream": lambda _: emulator.STREAM,
    }.items():
        monkeypatch.setattr(adapter.gpu, name, own)
    return torch.clone


def test_tensors(gpu, as_tensor):
    results = "x, x[2::3], x.flip(0), x.sum(), torch.ones_like(x[0]) + n, (x * 2).view(3, 3).T"
    function = function_of("x, n", f"for t in range(n):;  x[1:] += t; return {results}")
    ours = as_tensor(theirs := torch.arange(9.0, dtype=torch.float64))
    launches = len(gpu.launches) if gpu else -1
    got, version = ops.jit(function)(ours, 3), 0
    assert got[0] is ours and ours._version > version and {x.device for x in got} == {ours.device}
    assert (len(gpu.launches) if gpu else 0) > launches
    assert_alike([x.cpu() for x in got], function(theirs, 3))
