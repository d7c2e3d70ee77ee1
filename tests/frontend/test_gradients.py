import numpy as np
import pytest
import torch
from support import refused
from torch.autograd import gradcheck, gradgradcheck

import opsmith as ops
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.ir.primitives import PRIMITIVES, Rule


def leaves(*shapes, low=-1.0, high=1.0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    made = (torch.rand(shape, dtype=dtype, generator=generator) for shape in shapes)
    return [(x * (high - low) + low).requires_grad_() for x in made]


def check(operator, *inputs, twice=True):
    assert gradcheck(operator, inputs, fast_mode=True)
    assert not twice or gradgradcheck(operator, inputs, fast_mode=True)


@pytest.mark.parametrize("arity", [1, 2])
def test_every_primitive(arity):
    rows = [p for p in PRIMITIVES.values() if p.derivative and p.rule is not Rule.INTERNAL]
    names = [p.name for p in rows if p.arity == arity and p.name != "nextafter"]

    def each(*xs):
        return tuple(FUNCTIONS[name](*(x + (name == "acosh") for x in xs)) for name in names)

    operator = ops.ufunc((lambda x: each(x)) if arity == 1 else (lambda x, y: each(x, y)))
    inputs = leaves(*[(3, 4), (4,)][:arity], low=0.1, high=0.9)
    check(lambda *xs: torch.stack(operator(*xs)), *inputs)


BODIES = {
    "reductions": lambda x, y: x.sum(0) * y.mean() + x.max(0) * x.var(0) + x.prod(0) + y.min(),
    "scans": lambda x, y: x.cumsum(1) * y.cumprod(0),
    "normalisations": lambda x, y: ops.softmax(x) * ops.layer_norm(x, y, y) + ops.logsumexp(x),
    "views": lambda x, y: ops.concat([x.T[::-2].ravel(), y[1:], x[1, 1:4:2], y[5:]]) ** 2,
    "take": lambda x, y: ops.take(x * y, np.array([[0, -1], [0, 2]]), axis=1) ** 2,
    "matmul": lambda x, y: ops.tanh(ops.stack([x, x * y]) @ x.T) @ x @ y,
    "activations": lambda x, y: ops.gelu(x) * ops.silu(y) + ops.softplus(x) * ops.clip(x, y, 0.5),
}


@pytest.mark.slow(every=6)
@pytest.mark.parametrize("name", BODIES)
def test_whole_functions(name):
    check(ops.compile(BODIES[name]), *leaves((3, 4), (4,)))


def test_broadcasts_numbers_and_integers():
    operator = ops.ufunc(lambda x, y, k, n, *, scale: (x * y * k * n * scale, n + 1))
    x, y, n = *leaves((2, 1), (3,)), torch.tensor([1, 2, 3])
    check(lambda x, y: operator(x, y, 2.5, n, scale=3)[0], x, y)
    check(lambda x, y: operator(x, y, 2.5, n, scale=3)[0], *leaves((), (1, 1)), twice=False)
    assert not operator(x, y, 1, n, scale=1)[1].requires_grad
    refused(TypeError, "make it positional", lambda: operator(x, y, 1, n, scale=x.sum()))


def test_complex():
    check(
        ops.ufunc(lambda z, w: ops.exp(z) * w / z + abs(w)),
        *leaves((3,), (3,), dtype=torch.cdouble),
        twice=False,
    )


def test_zeros_in_products():
    x = torch.tensor([[2.0, 0, 3], [0, 5, 0]], requires_grad=True)
    for ours, theirs in ((lambda x: x.prod(1),) * 2, (lambda x: x.cumprod(1),) * 2):
        wanted = torch.autograd.grad(theirs(x).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(ops.compile(ours)(x).sum(), x), wanted)


def test_a_branch_that_is_not_taken_leaks_nothing():
    guarded = ops.ufunc(lambda x: ops.log(x) * ops.sqrt(x) if x > 0 else 2 * x)
    moved = ops.compile(lambda x, w: ops.where(x > 0, ops.sqrt(x.T).T * ops.log(w), x).sum())
    x, w = (
        torch.tensor([[0.0, -1], [-3, 1]], requires_grad=True),
        torch.tensor([0.0, 1], requires_grad=True),
    )
    (first,) = torch.autograd.grad(guarded(x).sum(), x, create_graph=True)
    assert first.tolist() == [[2, 2], [2, 1]]
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [[0, 0], [0, 0]]
    assert [g.tolist() for g in torch.autograd.grad(moved(x, w), (x, w))] == [
        [[1, 1], [1, 0]],
        [0, 1],
    ]


def test_corners_follow_pytorch():
    x = torch.tensor([-1.0, 0, 1], requires_grad=True)
    ours = ops.ufunc(lambda x: (ops.relu(x), abs(x), ops.clip(x, -1, 1), ops.maximum(x, 0), x**0.5))
    theirs = (x.relu(), x.abs(), x.clamp(-1, 1), x.maximum(torch.zeros(1)), x**0.5)
    for pair in zip(ours(x), theirs, strict=True):
        found = (torch.autograd.grad(y.sum(), x, retain_graph=True) for y in pair)
        torch.testing.assert_close(*found, equal_nan=True)


def test_overrides():
    rounded = ops.ufunc(lambda x, step, *, gain=1.0: ops.round(x / step) * step)
    outer = ops.compile(lambda x: (rounded(x, 0.5, gain=3.0) * ops.stop_gradient(x)).sum())
    (x,) = leaves((4,))
    assert not torch.autograd.grad(outer(x), x)[0].any()
    rounded.defvjp(lambda g, x, step, *, gain: (g * gain, None))
    torch.testing.assert_close(torch.autograd.grad(outer(x), x)[0], 3 * x.detach())
    refused(TypeError, "lgamma has no gradient", lambda: ops.lgamma(x).sum().backward())


def test_half_types_keep_their_dtype():
    x, w = leaves((5, 8), (8, 3), dtype=torch.bfloat16)
    found = torch.autograd.grad(ops.compile(lambda x, w: ops.relu(x @ w).sum())(x, w), (x, w))
    torch.testing.assert_close(found, torch.autograd.grad((x @ w).relu().sum(), (x, w)))


def test_later_calls_that_need_a_gradient_see_new_captures_and_keywords():
    """They take a shorter way than the first."""
    weights, scale = [torch.ones(3, requires_grad=True)], [2.0]

    def body(x, *, shift=1.0, squares=False):
        y = (x + shift) * weights[0] * scale[0]
        return (y * y if squares else y,)

    function, x = ops.compile(body), torch.arange(3.0, requires_grad=True)
    for step, keywords in enumerate([{}, {}, {"shift": 3}, {"squares": True}] * 2):
        if step % 3 == 2:
            weights[0], scale[0] = torch.full((3,), step / 2, requires_grad=True), step + 0.5
        found = [f(x, **keywords)[0] for f in (function, body)]
        torch.testing.assert_close(*found)
        grads = (torch.autograd.grad(y.sum(), (x, weights[0])) for y in found)
        torch.testing.assert_close(*grads)


SLICED = {
    "thirds": lambda x: x[:, :2] * x[:, 2:4] + x[:, 4:6].exp(),
    "rotated": lambda x: torch.cat([-x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1) * x,
    "overlapping": lambda x: x[:, :3] * x[:, 3:6] * x[:, :3] + x[:, 2:5] + x[:1, 1:4] * x[1, 3:6],
    "empty": lambda x: x[:, :0].sum() + (x[:, :4] ** 2).sum() + x[:, 4:9].sum() + x[:, 9:].sum(),
}


@pytest.mark.parametrize("name", SLICED)
def test_slices_that_follow_on(name):
    compiled = ops.compile(SLICED[name])
    for shape in [(3, 6), (2, 7), (4, 11)]:
        (x,) = leaves(shape)
        got, wanted = (torch.autograd.grad(f(x).sin().sum(), x) for f in (compiled, SLICED[name]))
        torch.testing.assert_close(got, wanted)
