"""What a body learns by `is`, `type` and `getattr` is what eager code learns, or it is refused."""

from contextlib import suppress

import numpy as np
import pytest

import opsmith as ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
both = pytest.mark.parametrize("decorator", [ops.compile, ops.jit])

NUMPY_SURE = [
    *(np.asarray, np.atleast_1d, np.atleast_2d, np.real, np.squeeze, np.copy, np.array),
    *(lambda x: x.real, lambda x: x.squeeze(), lambda x: x.view(), lambda x: x[...]),
    *(lambda x: x.T, lambda x: x.reshape(-1), lambda x: x.ravel(), lambda x: x * 1),
    *(lambda x: x.copy(), lambda x: x.flatten(), lambda x: x.astype(x.dtype), lambda x: +x),
    lambda x: np.broadcast_to(x, x.shape),
]
NUMPY_OTHERS = [
    *(np.ascontiguousarray, np.require, np.asfortranarray, np.real_if_close, np.conj, np.flip),
    *(lambda x: np.diff(x, 0), lambda x: np.broadcast_arrays(x, x)[0], np.asarray_chkfinite),
    *(lambda x: np.moveaxis(x, 0, 0), lambda x: np.ascontiguousarray(x[:]), np.round),
]
TORCH_SURE = [
    *(torch.as_tensor, torch.flatten, torch.real, torch.clone, torch.squeeze, torch.t),
    *(lambda x: x.real, lambda x: x.flatten(), lambda x: F.dropout(x, 0.5, False)),
    *(lambda x: x.detach(), lambda x: x.view(-1), lambda x: x[...], lambda x: x.reshape(-1)),
    *(lambda x: x.expand(3), lambda x: x.ravel(), lambda x: x.T if x.ndim > 1 else x + 0),
]
TORCH_OTHERS = [
    *(lambda x: x.contiguous(), lambda x: x.cpu(), lambda x: x.resolve_conj(), torch.conj),
    *(torch.positive, torch.atleast_1d, lambda x: torch.broadcast_tensors(x, x)[0]),
    *(lambda x: x.data, lambda x: F.alpha_dropout(x), lambda x: x.type(x.dtype)),
    lambda x: torch.dropout(x, 0.5, False),
]


def _comparing(call):
    return lambda x: x + (1 if call(x) is x else 2)


@both
@pytest.mark.parametrize(
    ("make", "sure", "others"),
    [(np.ones, NUMPY_SURE, NUMPY_OTHERS), (torch.ones, TORCH_SURE, TORCH_OTHERS)],
    ids=["numpy", "torch"],
)
def test_a_call_that_may_give_its_argument(decorator, make, sure, others):
    for k, call in enumerate(sure + others):
        compiled = decorator(body := _comparing(call))
        for x in (make(3), make(6)[::2]):
            with suppress(*[ops.OpsmithError] * (call in others)):
                assert compiled(x).tolist() == body(x).tolist(), k


def test_jit_knows_that_a_dense_array_is_its_own_contiguous_form():
    @ops.jit
    def bump(x):
        y = np.ascontiguousarray(x)
        y += 1
        if y is not x:
            x += 1

    @ops.jit
    def bumped(x):
        y = x.contiguous()
        y = y.clone() if y is x else y
        y += 1
        return y

    bump(x := np.ones(3))
    assert x.tolist() == [2, 2, 2]
    assert bumped(x := torch.ones(3)).tolist() == [2, 2, 2]
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("framework", [None, "torch"])
def test_is_refused_where_the_strides_decide(framework):
    @ops.compile(framework=framework)
    def body(x, y):
        return x * (2 if x.contiguous() is y else 3)

    x = torch.ones(3)
    with pytest.raises(ops.OpsmithError, match=r"test_questions.py:\d+: .*`is` has no answer"):
        body(x, x)


def _answers(t):
    return (
        getattr(t, "scale", 1.0)
        + 2 * hasattr(t, "tag")
        + 4 * isinstance(t, torch.nn.Parameter)
        + 8 * (type(t) is torch.Tensor)
        + 16 * t.is_leaf
        + 32 * t.requires_grad
    )


def _tensors():
    tagged, scaled = torch.nn.Parameter(torch.ones(2)), torch.ones(2)
    tagged.tag, scaled.scale = True, 0.5
    return [torch.ones(2), tagged, tagged * 1, scaled, torch.nn.Parameter(torch.ones(2))]


@pytest.mark.parametrize("decorator", [ops.compile, ops.jit, ops.compile(framework="torch")])
def test_an_argument_answers_for_itself(decorator):
    def body(x):
        return x * _answers(x)

    compiled = decorator(body)
    for x in _tensors() * 2:
        found, wanted = compiled(x), body(x)
        assert torch.equal(found, wanted)
        if x.requires_grad:
            assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, wanted)))


@both
def test_a_captured_tensor_answers_for_itself(decorator):
    def body(x):
        return x * w * (_answers(w) + 64 * (w.grad_fn is None))

    compiled, x = decorator(body), torch.ones(2, requires_grad=True)
    for w in _tensors() * 2:
        found, wanted = compiled(x), body(x)
        assert torch.equal(found, wanted)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, wanted)))
        w.scale = 0.25
        assert torch.equal(compiled(x), body(x))


def test_a_ufuncs_argument_answers_for_itself():
    def body(x):
        return x * (getattr(x, "scale", 1.0) + 2 * isinstance(x, torch.nn.Parameter))

    compiled = ops.ufunc(body)
    for x in _tensors() * 2:
        assert torch.equal(compiled(x), body(x))


def test_a_captured_tensors_strides_are_its_own():
    body = ops.compile(lambda x: x * (2 if w.is_contiguous() else 3))
    for w in (torch.ones(2), torch.ones(4)[::2]):
        assert body(torch.ones(1)).item() == (2 if w.is_contiguous() else 3)


def test_a_question_that_only_some_sizes_ask():
    @ops.compile
    def body(x):
        return x * (getattr(x, "scale", 1.0) if x.shape[0] > 2 else 1.0)

    x = torch.ones(3)
    x.scale = 3.0
    assert body(torch.ones(2)).tolist() == [1, 1]
    assert body(x).tolist() == [3, 3, 3]
    x.scale = [3.0]
    with pytest.raises(ops.OpsmithError, match=r"`x.scale` is a list"):
        body(x)


@both
def test_as_tensor(decorator):
    def body(x, n):
        made = torch.as_tensor(n), torch.tensor([n, n]), torch.as_tensor(x, dtype=torch.float64)
        return torch.as_tensor(x) * 2, torch.as_tensor(x.sum()), *made

    x = torch.ones(3)
    for n in (2.5, 3):
        torch.testing.assert_close(decorator(body)(x, n), body(x, n))


@both
def test_jaxs_stop_gradient(decorator):
    jax = pytest.importorskip("jax")
    body = decorator(lambda x: jax.lax.stop_gradient(x) * x)
    assert jax.grad(lambda x: body(x).sum())(jax.numpy.full(2, 3.0)).tolist() == [3, 3]
    with pytest.raises(ops.OpsmithError, match="cbrt"):
        decorator(lambda x: jax.lax.cbrt(x))(jax.numpy.ones(2))
