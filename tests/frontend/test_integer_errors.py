"""A zero divisor or a negative power among integers does what the caller's framework does."""

import operator
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import as_engine, interpreted, refused
from torch.testing import assert_close

import opsmith as ops
from opsmith.cli.build import build

U, C, T = ops.ufunc, ops.compile, ops.compile(framework="torch")
X, Y = torch.tensor([5, -5, 0, 1, -1, 2]), torch.tensor([2, 3, -1, 0, 7, -2])
DIVISIONS = [
    lambda x, y: x // y,
    lambda x, y: x % y,
    lambda x, y: torch.fmod(x, y),
    lambda x, y: x.remainder(y),
    lambda x, y: torch.floor_divide(x, y),
    lambda x, y: torch.div(x, y, rounding_mode="floor"),
    lambda x, y: x.div(y, rounding_mode="trunc"),
    lambda x, y: operator.ifloordiv(x + 0, y),
    lambda x, y: operator.imod(x + 0, y),
    lambda x, y: (x + 0).fmod_(y),
]


def divides_by_zero(call):
    refused(RuntimeError, "ZeroDivisionError", call)


@pytest.mark.parametrize("decorate", [U, C, T], ids="UCT")
def test_every_spelling(decorate):
    for body in DIVISIONS[: 9 if decorate is U else None]:
        own = decorate(body)
        for zero in (Y, 0):
            divides_by_zero(partial(interpreted, own, X, zero))
        assert_close(torch.tensor(interpreted(own, X, Y | 1)), body(X, Y | 1))


@pytest.mark.parametrize("decorate", [U, C, ops.jit], ids="UCJ")
def test_compiled(decorate):
    @decorate
    def both(x, y):
        return divmod(x, y)

    @decorate
    def by_literal(x):
        return x // 0

    for call in (lambda: both(X, Y), lambda: both(X, 0), lambda: by_literal(X)):
        divides_by_zero(call)
    assert both(X[:0, None], Y)[0].shape == (0, 6)
    assert by_literal(X[:0]).shape == (0,)
    np.testing.assert_array_equal(both(X.numpy(), Y.numpy())[0], [2, -2, 0, 0, -1, -1])


def test_functions_and_the_backend():
    divides_by_zero(lambda: ops.remainder(X, Y))
    divides_by_zero(lambda: interpreted(ops.floor_divide, X, torch.tensor(0)))
    divides_by_zero(lambda: ops.aten.div_(X.clone(), Y, rounding_mode="trunc"))
    divides_by_zero(lambda: interpreted(ops.fmod, X.byte(), 256))  # which wraps to 0
    compiled = torch.compile(lambda x, y: x // y + 1, backend="opsmith")
    divides_by_zero(lambda: compiled(X, Y))
    assert_close(compiled(X, Y | 1), X // (Y | 1) + 1)


@pytest.mark.slow
def test_a_built_model(tmp_path):
    class Wrapped(torch.nn.Module):
        def forward(self, x, y):
            return x % y

    torch.export.save(torch.export.export(Wrapped(), (X, Y)), tmp_path / "wrapped.pt2")
    build(tmp_path / "out", [tmp_path / "wrapped.pt2"], target="native")
    model = ops.load(tmp_path / "out").forward
    refused(ops.OpsmithError, "ZeroDivisionError", lambda: model(X, Y))
    np.testing.assert_array_equal(model(X, Y | 1), X % (Y | 1))


def test_a_branch_that_is_not_taken():
    def caught(x, y):
        try:
            return x // y
        except RuntimeError:
            return x

    for body in (lambda x, y: x // y if y != 0 else x, caught):
        assert interpreted(U(body), X, Y).tolist() == [2, -2, 0, 1, -1, -1]


def checks(operator, *tensors, on_gpu=False):
    own = as_engine(operator).for_caller(tensors)
    return (own.on_gpu if on_gpu else own).graph_for(list(tensors), {}).checks


def test_what_needs_no_check():
    assert checks(C(DIVISIONS[0]), X, Y)
    assert not checks(C(DIVISIONS[0]), X, Y, on_gpu=True)
    assert not checks(C(lambda x, y: (x // 3, x % -2, np.lcm(x, y), x * 1.0 // y)), X, Y)
    pool = lambda x, y: (F.adaptive_avg_pool1d(x * 1.0, y.shape[0]), F.avg_pool2d(x[None], 2))
    assert not checks(C(pool), X.expand(3, 6), Y[:4])


@pytest.mark.parametrize("decorate", [U, C, T], ids="UCT")
def test_negative_powers(decorate):
    power, exponents = decorate(lambda x, y: x**y), torch.tensor([-1, -2, -1, -3, -3, 2])
    for x, y in ((X, exponents), (X, exponents - 1), (2, exponents), (X, torch.tensor(-1))):
        assert_close(torch.tensor(interpreted(power, x, y)), x**y)
    for x in (X, X.byte()):
        refused(
            RuntimeError, "negative integer powers", partial(interpreted, C(lambda x: x**-1), x)
        )
    if decorate is not T:
        refused(RuntimeError, "negative integer powers", lambda: interpreted(power, X, -1))
        refused(ValueError, "negative", lambda: interpreted(power, X.numpy(), exponents.numpy()))


@pytest.mark.parametrize(
    "body",
    [
        lambda x, at: x.gather(0, at),
        lambda x, at: x.scatter(0, at, 1),
        lambda x, at: x.index_select(0, at),
        lambda x, at: x[at],
        lambda x, at: F.nll_loss(x[None] * 1.0, at),
        lambda x, at: F.embedding_bag(x.abs(), x[:, None] * 1.0, at),
    ],
)
def test_an_index_out_of_range_raises_pytorchs_class(body):
    at = torch.tensor([6])
    with pytest.raises((RuntimeError, IndexError)) as eager:
        body(X, at)
    refused(eager.type, "out of bounds|offsets", lambda: interpreted(T(body), X, at))


def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    body = lambda x, y: (x // y, x % y, x ** (y - 1))
    for dtype, count in (("int32", 3), ("uint8", 2)):
        x, y = jnp.array([5, -5, 0, 7, -1]).astype(dtype), jnp.array([0, 0, 0, 2, 0], dtype)
        np.testing.assert_array_equal(U(body)(x, y)[:count], body(x, y)[:count])
    refused(TypeError, "negative", lambda: U(lambda x: x**-1)(x))


def test_paddle():
    paddle = pytest.importorskip("paddle")
    x, y = paddle.to_tensor([5, 1]), paddle.to_tensor([1, 0])
    with pytest.raises(Exception, match="division by zero"):
        x // y
    for decorate in (U, ops.compile(framework="paddle")):
        refused(Exception, "division by zero", partial(decorate(DIVISIONS[0]), x, y))
