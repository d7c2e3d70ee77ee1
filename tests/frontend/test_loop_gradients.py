"""Loops with run-time bounds in `jit` functions of tensors that need gradients."""

import random
import runpy
import sys

import numpy as np
import pytest
import torch
from support import refused, run_python, seeds

import opsmith as ops
from opsmith.errors import TraceError
from opsmith.ir.regions import Loop
from opsmith.operators.engine import function_engine

WEIGHT = torch.linspace(-0.5, 0.5, 25, dtype=torch.float64).reshape(5, 5).requires_grad_()


def repeated(x, y, steps):
    for _ in range(steps):
        x = torch.tanh(x * y + 0.3)
    return (x * x).sum()


def wave(x, y, steps):
    old, u = x, x
    for _ in range(steps):
        new = torch.zeros_like(u)
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        new[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + 0.1 * y[1:-1, 1:-1] ** 2 * around
        old, u = u, new
    return u


def swapped(x, y, steps):
    a, b = x.clone(), y.clone()
    for _ in range(steps):
        a[1:-1] = 0.3 * (b[2:] + b[:-2]) + torch.sin(a[1:-1] + 1)
        a, b = b, a
    return a, b


def in_place(x, y, steps):
    u = x.clone()
    for i in range(steps):
        u[1:] += 0.1 * torch.cos(u[:-1] + i)
        u[0] = y[1]
    return u


def recurrence(x, y, steps):
    u = x.clone()
    for i in range(1, len(x)):
        u[i] = torch.tanh(u[i - 1] + y[i] * steps)
    return u


def recorded(x, y, steps):
    out = torch.zeros(steps, x.shape[1], dtype=x.dtype)
    for i in range(steps):
        x = torch.sin(x + y)
        out[i] = x[0]
    return out, x


def captured(x, y, steps):
    scale = torch.exp(-y * y)
    for _ in range(steps):
        x = torch.tanh(x @ WEIGHT + torch.sigmoid(y).sum(0)) * scale
    return x


def converging(x, y, steps):
    trips = 0
    while (x * x).sum() > 0.5**steps:
        x = 0.7 * x * torch.cos(y)
        trips += 1
    return x * trips


def breaking(x, y, steps):
    for i in range(steps):
        x = 0.8 * x * torch.cos(y)
        error = torch.sqrt((x * x).sum())
        if error < 0.1:
            break
        if i % 2:
            continue
        x = x * error.clamp(max=1.1)
    else:
        x = x + y
    return x


def returning(x, y, steps):
    for _ in range(steps):
        x = x * 0.5 * torch.cos(y)
        if x.abs().max() < 0.05:
            return x + y
    return x - y


def nested(x, y, steps):
    for i in range(steps):
        for j in range(i % 3 + 1):
            x = torch.sin(x + j * y)
        x = x * 0.9 + y
    return x


def summed(x, y, steps):
    total, t = 0.0, 0
    for _ in range(steps):
        t += 0.02
        x = torch.cos(x * t + y)
        total = total + (x * x).sum()
    return total + y.sum()


def over_rows(x, y, steps):
    h = torch.zeros(x.shape[1], dtype=x.dtype)
    for k, (a, b) in enumerate(zip(x, y, strict=True)):
        h = torch.tanh(h * a + b * (k + steps))
    return h


def in_a_branch(x, y, steps):
    if x.sum() > 0:
        for _ in range(steps):
            x = torch.sqrt(x * x + y * y)
    return x + y


def sampled(x, y, steps):
    out = torch.zeros(20, x.shape[1], dtype=x.dtype)
    for i in range(steps):
        x = torch.sin(x + y)
        if i % 4 == 3:
            out[i // 4] = x[1]
    return out + x.sum()


def unused_at_the_end(x, y, steps):
    """The last trip's norm is zero, where it has no derivative. Nothing uses that one."""
    norm = y.sum()
    for i in range(steps):
        x = torch.sin(x + norm)
        norm = 0.01 * torch.sqrt((x * x).sum() * (steps - 1 - i))
    return x


def growing(x, y, steps):
    total = x[0] * 1
    for i in range(2, len(x)):
        total = torch.sin(total) + (x[:i] * y[:i]).sum(0) * steps
    return total


def partly_detached(x, y, steps):
    state = x, (y, 1.0)
    for _ in range(steps):
        a, (b, c) = state
        with torch.no_grad():
            size = a.abs().max()
        state = torch.sin(b) / (1 + size), (a * c + a.detach() * b, c * 0.5)
    return state[0] + state[1][0]


SLOW = repeated, in_place, recorded, returning, summed, over_rows, in_a_branch, sampled, growing
LOOPS = [
    *(wave, swapped, recurrence, captured, converging, breaking, nested, unused_at_the_end),
    *(pytest.param(x, marks=pytest.mark.slow) for x in (*SLOW, partly_detached)),
]


@pytest.fixture
def lowered(monkeypatch):
    """The graphs that are compiled."""
    graphs, lower = [], function_engine.lower
    monkeypatch.setattr(function_engine, "lower", lambda *a: graphs.append(a[0]) or lower(*a))
    return graphs


def with_gradients(function, tensors, *rest):
    results = function(*tensors, *rest)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((x * torch.arange(1, x.numel() + 1).reshape(x.shape).sin()).sum() for x in results)
    found = torch.autograd.grad(loss, [*tensors, WEIGHT], allow_unused=True, materialize_grads=True)
    return *results, *found


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("function", LOOPS, ids=lambda x: x.__name__)
def test_a_loop_has_eager_codes_gradient(function, lowered):
    compiled, generator = ops.jit(function), torch.Generator().manual_seed(0)
    for rows, steps in ((6, 39), (4, 0), (7, 1), (6, 2), (3, 16), (9, 11)):
        given = [torch.randn(rows, 5, generator=generator).double().requires_grad_() for _ in "xy"]
        got, wanted = (with_gradients(x, given, steps) for x in (compiled, function))
        torch.testing.assert_close(got, wanted, rtol=1e-8, atol=1e-10)
        if steps == 39:
            assert len(lowered) == 2
            assert all(any(isinstance(x.op, Loop) for x in graph.nodes()) for graph in lowered)
    assert len(lowered) <= 4 or function is recorded  # whose result's size is compiled in


STATEMENTS = """\
{a} = torch.sin({b} + 0.5 * {c})
{a}, {b} = {b}, {a}
{a} = {b}
{a} = {b}.clone()
{a} = {b}[:]
{a} = {b}.flip(0) * 0.5 + s
{a} += 0.1 * torch.cos({b} + 0)
{a}[1:-1] = 0.3 * ({b}[2:] + {b}[:-2]) - 0.2 * {c}[1:-1]
{a}[i % len(x)] = torch.tanh({b}[0] + {c}[-1])
{a}[:, 1:] *= 0.9
s = torch.tanh(({a} + 0).sum() * 0.1)
s = s * 0.5 + 0.1 * ({a} + 0)[{b} > 0.2].sum()
if {a}.sum() > 0.37: {b} = {c} * 0.5
if {a}.sum() < 0.37: {b}[0] = {c}[1] * 0.5
if i == 5 and {a}.sum() > 0.37: break
for j in range(i % 3): {a} = torch.cos({a} + j + {b})
for j in range(len(x)): {a}[j] = 0.5 * {b}[j] + 0.1""".splitlines()


def drawn(seed):
    """A loop whose arrays are rebound, swapped, shared and written to."""
    rng = random.Random(seed)

    def line(choices=STATEMENTS):
        return rng.choice(choices).format(**dict(zip("abc", rng.sample("abc", 3), strict=True)))

    lines = ["a, b, c, s = x * 1, y * 1, x * y, y.sum()", line(STATEMENTS[:8]), "first = a"]
    lines += ["for i in range(steps):", *(f"    {line()}" for _ in range(rng.randint(2, 5)))]
    lines += [line(STATEMENTS[:8]), f"return a + 0, b * s, {rng.choice(['c', 'c', 'first'])} + 0"]
    return "import torch\ndef f(x, y, steps):\n" + "".join(f"    {x}\n" for x in lines)


@pytest.mark.parametrize("seed", seeds(1))
def test_a_random_loop_agrees_with_eager_code_or_is_refused(seed, tmp_path):
    (tmp_path / "drawn.py").write_text(drawn(seed))
    function = runpy.run_path(tmp_path / "drawn.py")["f"]
    compiled, generator = ops.jit(function), torch.Generator().manual_seed(seed)
    for rows, steps in ((5, 7), (2, 0), (3, 1), (4, 2)):
        given = [torch.randn(rows, 3, generator=generator).double().requires_grad_() for _ in "xy"]
        try:
            wanted = with_gradients(function, given, steps)
        except RuntimeError:  # a write has spoiled what its own backward pass needs
            wanted = function(*given, steps)
        try:
            got = with_gradients(compiled, given, steps)
        except TraceError as error:
            assert "share" in str(error)
        else:
            torch.testing.assert_close(got[: len(wanted)], wanted, rtol=1e-7, atol=1e-9)


def test_each_backward_pass_has_its_own_bound(lowered):
    @ops.jit
    def halved(x, steps):
        for _ in range(steps):
            x = x * 0.5
        return x

    x = torch.ones(3, requires_grad=True)
    results = {steps: halved(x, steps) for steps in range(-1, 8)}
    for steps, result in results.items():
        assert torch.autograd.grad(result.sum(), x)[0][0] == 0.5 ** max(steps, 0)
    assert len(lowered) == 2


@ops.jit
def decayed(x, steps):
    for _ in range(steps):
        x = x - 1e-4 * x * x
    return x


def test_memory_grows_as_the_root_of_the_trips():
    """A state is 256 kB. To keep each of 6,400 would take 1.6 GB, and to keep 160 takes 42 MB."""
    script = f"""
        import resource, sys, torch

        sys.path[:0] = {sys.path!r}
        from test_loop_gradients import decayed

        x = torch.ones(1 << 16, requires_grad=True)
        decayed(x, 2).sum().backward()
        before, x.grad = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, None
        decayed(x, 6400).sum().backward()
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        assert grown < 60_000, grown
        assert abs(x.grad[0] - 1 / 1.64**2) < 1e-3
    """
    run_python(script)


def test_an_error_in_a_trip_is_raised():
    @ops.jit
    def walked(x, steps):
        total = x[0] * 1
        for i in range(steps):
            if total > 100:
                raise ValueError("too large")
            total = total + x[i]
        return x * 2

    x = torch.ones(4, requires_grad=True)
    assert walked(x, 4).sum() == 8
    refused(IndexError, "an index is out of bounds for dimension 0", lambda: walked(x, 5))
    with pytest.raises(ValueError, match="too large"):
        walked(x * 60, 3)


def through_an_argument(x, steps):
    a, b = x, x * 2
    for _ in range(steps):
        b[0] = 1
        a, b = b, a
    return a


def through_a_twin(x, steps):
    a, b = x * 1, x * 2
    for _ in range(steps):
        a[0] += 1
        a = b = a + b
    return a + b


def through_the_first(x, steps):
    first = a = x * 1
    for _ in range(steps):
        a[0] += 1
        a = a * 2
    return a + first


def after_the_loop(x, steps):
    first = a = x * 1
    for _ in range(steps):
        a = a * 2
    a[0] = 7
    return a + first


def listed(x, steps):
    found = [x]
    for _ in range(steps):
        found.append(found[-1] * 2)
    return torch.stack(found)


def in_a_try(x, steps):
    try:
        for _ in range(steps):
            x = x * 2
    except ValueError:  # which must not hide a refusal
        pass
    return x


def drawing(x, steps):
    generator = np.random.default_rng(0)
    for _ in range(steps):
        x = x * generator.normal()
    return x


def counted(x, steps):
    count = 0
    for _ in range(40):
        x, count = x * 0.99, count + 1
    return x.repeat(count // 20) * steps


@pytest.mark.parametrize(
    "function",
    [through_a_twin, through_the_first, after_the_loop, listed, in_a_try, drawing, counted],
)
def test_what_cannot_be_one_loop_is_unrolled(function):
    compiled, x = ops.jit(function), torch.arange(3.0, requires_grad=True)
    for steps in (2, 0, 3):
        got, wanted = (with_gradients(own, [x], steps) for own in (compiled, function))
        torch.testing.assert_close(got, wanted)


def test_refusals():
    x = torch.ones(3, requires_grad=True)
    refused(TraceError, "writes to `x`", lambda: ops.jit(through_an_argument)(x * 1, 2))
    (first,) = torch.autograd.grad(ops.jit(repeated)(x, x, 3), x, create_graph=True)
    refused(TraceError, "no second", lambda: first.sum().backward())


def test_a_loop_that_could_be_unrolled_keeps_its_second_derivative():
    def squared(x):
        h = x[0]
        for row in x:
            h = torch.sin(h * row)
        return h

    x = torch.linspace(0.1, 1, 6, dtype=torch.float64).reshape(3, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(ops.jit(squared), [x])


def test_jax_differentiates_a_loop():
    jax = pytest.importorskip("jax")

    def smoothed(x, steps):
        for _ in range(steps):
            x = x + 0.1 * x[::-1] / (1 + x * x)
        return (x * x).sum()

    x = jax.numpy.linspace(0, 1, 7)
    for steps in (9, 0):
        got, wanted = (jax.grad(own)(x, steps) for own in (ops.jit(smoothed), smoothed))
        np.testing.assert_allclose(got, wanted, rtol=1e-5)
