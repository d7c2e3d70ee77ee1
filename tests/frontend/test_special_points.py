"""Gradients at zeros, ties, knees and the edges of domains are eager PyTorch's."""

import os
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from special_points import INFINITE, KNEES, OPERATORS, calls, differentiated
from support import as_array, interpreted, interpreted_gradients

import opsmith as ops
from opsmith.frameworks.torch import regions
from opsmith.frontend.registry import ADAPTERS
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.operators.engine.function_engine import FunctionEngine

pytestmark = pytest.mark.filterwarnings("ignore")
IS_SWEEP, inf = "SWEEP" in os.environ, torch.inf
U, C, T = ops.ufunc, ops.compile, ops.compile(framework="torch")
# PyTorch leaves open which of equal elements these take.
UNSTABLE = ("topk", "msort", "sort")
DIFFERENTIABLE = [x for x in OPERATORS if x.supports_autograd and x.name not in UNSTABLE]
DELICATE = """norm clamp scatter_reduce.amax logit xlogy fmax std_mean nn.functional.normalize
    nn.functional.binary_cross_entropy nn.functional.multi_margin_loss prod cumprod cdist""".split()


def dense(x):
    return as_array(x.to_dense().resolve_conj().resolve_neg().clone())


def assert_agrees(got, wanted, note, has_infinities=False):
    """Where PyTorch's is infinite, ours may be NaN only if the order of a sum could make it so."""
    for own, theirs in zip(got, wanted, strict=True):
        own, theirs = (x if isinstance(x, np.ndarray) else dense(x) for x in (own, theirs))
        finite = np.isfinite(theirs)
        error = 1e-6 * np.abs(theirs[finite]).max(initial=1)
        np.testing.assert_allclose(own[finite], theirs[finite], 1e-6, error, err_msg=note)
        assert has_infinities or not np.isfinite(own[np.isinf(theirs)]).any(), note


def in_a_body(decorate, call):
    operator = decorate(call.body)
    return lambda tensors, seeds: interpreted_gradients(operator, tensors, seeds)


def in_the_backend(call):
    torch.compiler.reset()
    compiled = torch.compile(call.body, backend="opsmith", dynamic=False)
    return lambda tensors, _: differentiated(compiled, tensors)[2]


@pytest.fixture
def interpreted_regions(monkeypatch):
    def run(engine, *args, **keywords):
        found = interpreted(engine, *args, **keywords)
        return tuple(
            ADAPTERS["torch"].from_array(x.copy())
            for x in (found if type(found) is tuple else [found])
        )

    monkeypatch.setattr(regions, "FunctionEngine", lambda x: partial(run, FunctionEngine(x)))


def compared(info, way, most):
    """The number of points that were not refused."""
    count = 0
    for call in calls(info, most):
        gradients = way(call)
        # PyTorch makes a backend's backward graph. Its own for `prod` multiplies 0 by an infinity.
        is_spoiled = way is in_the_backend and info.name == "prod"
        for point in call.points():
            tensors, has_infinities = call.at(point), point in INFINITE
            eager = differentiated(call.body, tensors)
            if eager is None or (has_infinities and is_spoiled):
                continue
            try:
                got = gradients(tensors, eager[1])
            except ops.OpsmithError:
                break
            assert_agrees(got, eager[2], f"{call.name} at {point}", has_infinities)
            count += 1
    return count


WAYS = {"torch": partial(in_a_body, T), "plain": partial(in_a_body, C)}


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("way", WAYS)
def test_a_slice(way):
    chosen = [x for x in DIFFERENTIABLE if x.full_name in DELICATE]
    chosen += random.Random(0).sample(DIFFERENTIABLE, 6)
    assert sum(compared(info, WAYS[way], 1) for info in chosen) > 30


@pytest.mark.skipif(not IS_SWEEP, reason="test_a_slice takes some of them")
@pytest.mark.parametrize("share", range(16))
@pytest.mark.parametrize("way", [*WAYS, "backend"])
def test_every_operator(way, share, interpreted_regions):
    way, most = (WAYS[way], 8) if way in WAYS else (in_the_backend, 2)
    assert sum(compared(info, way, most) for info in DIFFERENTIABLE[share::16]) > 50


def agrees(operator, theirs, *tensors):
    tensors = [x.clone().requires_grad_() for x in tensors]
    _, seeds, wanted = differentiated(lambda *x: (theirs(*x),), tensors)
    got = interpreted_gradients(operator, tensors, seeds)
    assert_agrees(got, wanted, repr(theirs), any(x.isinf().any() for x in tensors))


REALS = torch.tensor([-inf, *KNEES, inf], dtype=torch.float64)
FEW = torch.tensor([-2, -1, 0, 0.5, 1], dtype=torch.float64)
COMPLEXES = torch.complex(*torch.cartesian_prod(FEW, FEW).T)
ROWS = torch.cartesian_prod(FEW, FEW, FEW)
POOL = [3, 3], [1, 1], [1, 1], False, True, None
UNARY = """abs acos acosh asin asinh atan atanh elu erf exp expm1 gelu leaky_relu log log1p
    reciprocal relu rsqrt sigmoid sign silu sinc softplus sqrt square tan tanh""".split()
BINARY = """atan2 copysign divide float_power fmax fmin fmod hypot logaddexp logaddexp2 maximum
    minimum nextafter pow remainder""".split()


def test_elementwise_functions():
    pairs = [x.flatten() for x in torch.meshgrid(REALS, REALS)]
    complex_pairs = [x.flatten() for x in torch.meshgrid(COMPLEXES, COMPLEXES)]
    for names, tensors in (
        (UNARY, [REALS]),
        (BINARY, pairs),
        (["abs", "angle", "exp", "log", "sqrt"], [COMPLEXES]),
        (["divide", "pow"], complex_pairs),
    ):
        for name in names:
            own = FUNCTIONS[name]
            body = (lambda x: own(x)) if len(tensors) == 1 else (lambda x, y: own(x, y))  # noqa: B023
            agrees(U(body), getattr(F, name, None) or getattr(torch, name), *tensors)
    agrees(U(lambda x, low, high: ops.clip(x, low, high)), torch.clamp, *ROWS.T)


@pytest.mark.parametrize("order", [None, 1, 2, 3, 0.5, -1, inf, -inf])
def test_numpys_norms(order):
    operator = C(lambda x: np.linalg.norm(x, order, 1))
    for x in (ROWS, torch.complex(ROWS, ROWS.flip(1))):
        agrees(operator, lambda x: torch.linalg.norm(x, order, 1), x)


def test_a_tie_goes_to_the_first_as_in_a_stable_sort():
    x = ROWS.T.contiguous()
    agrees(T(lambda x: x.msort()), lambda x: x.sort(dim=0, stable=True).values, ROWS)
    ranked = lambda x: x.sort(dim=1, descending=True, stable=True).values[:, :40]
    agrees(T(lambda x: x.topk(40).values), ranked, x)


def test_deviations_of_constant_rows():
    for own in (np.std, np.nanstd, lambda x, axis: np.std(x, axis, where=x == x)):
        agrees(C(lambda x: own(x, 1)), lambda x: x.std(1, correction=0), ROWS)  # noqa: B023


@pytest.mark.slow
def test_second_derivatives_of_what_is_decomposed():
    def body(x):
        return x.norm(dim=-1, keepdim=True) * F.mish(x) + torch.xlogy(x, x * x + 1)

    def slopes(function, x):
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return first, *torch.autograd.grad((first * first).sum(), x)

    assert_agrees(slopes(T(body), ROWS), slopes(body, ROWS), "", has_infinities=True)


def test_pools_of_one_row():
    """There, the padding has the shape of the image."""
    x = torch.rand(2, 1, 4, dtype=torch.float64)
    agrees(C(lambda x: F.max_pool2d(x, 3, 1, 1)), lambda x: F.max_pool2d(x, 3, 1, 1), x)
    for name, *options in (("_adaptive_avg_pool2d_backward",), ("avg_pool2d_backward", *POOL)):
        got = interpreted(C(lambda x: getattr(ops.aten, name)(x, x, *options)), x)  # noqa: B023
        np.testing.assert_allclose(got, getattr(torch.ops.aten, name)(x, x, *options))


@pytest.mark.slow
def test_the_backend():
    def body(x):
        hinge = F.multi_margin_loss(x, torch.zeros(len(x), dtype=torch.int64))
        return (x.norm(dim=-1) + hinge + F.softshrink(x).sum(1) + F.hardshrink(x).sum(1),)

    x = ROWS.clone().requires_grad_()
    got, wanted = (
        differentiated(f, [x])[2] for f in (torch.compile(body, backend="opsmith"), body)
    )
    assert_agrees(got, wanted, "")
