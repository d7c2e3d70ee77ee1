import itertools

import numpy as np
import paddle
import paddle.incubate.cc as pcc
import paddle.incubate.cc.typing as pct
import paddle.nn.functional as F
import pytest
import torch
from support import refused

import opsmith as ops


def uniform(*shape, grad=False):
    values = np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype("f4")
    return paddle.to_tensor(values, stop_gradient=not grad)


def assert_close(got, wanted):
    assert isinstance(got, paddle.Tensor) and (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    got, wanted = (x.astype("float64").numpy() for x in (got, wanted))
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_tensors():
    x = uniform(3, 4)
    assert_close(ops.add(x.t()[1:], x[:, 0]), x.t()[1:] + x[:, 0])
    assert_close(ops.multiply(paddle.arange(3), 0.5), paddle.arange(3) * 0.5)
    assert_close(ops.positive(x.astype("bfloat16")), x.astype("bfloat16"))
    assert_close(ops.sum(x), x.sum())
    wanted = x * 2
    assert ops.multiply.inplace(x, 2) is x and x.inplace_version == 1
    assert_close(x, wanted)
    refused(TypeError, "cannot mix paddle and torch", lambda: ops.add(x, torch.ones(4)))


def test_gradients():
    x, w, y = uniform(3, 4, grad=True), uniform(4, 2, grad=True), uniform(2)
    ours = ops.compile(lambda x, w, y, k: ops.tanh(x @ w + y) * k)(x, w, y, 3)
    wanted = paddle.tanh(x @ w + y) * 3
    for pair in zip(
        paddle.grad(ours.sum(), [x, w]), paddle.grad(wanted.sum(), [x, w]), strict=True
    ):
        assert_close(*pair)
    assert_close(paddle.grad(ops.multiply.inplace(x * 1, x).sum(), x)[0], 2 * x)
    refused(RuntimeError, "leaf", lambda: ops.multiply.inplace(x, 2))


def test_paddles_own_annotations():
    N, K, M = pct.DimVar("N", min=1), pct.DimVar("K"), pct.DimVar(8)
    T, U = pct.DTypeVar("T", "float32", "float64"), pct.DTypeVar("U", "float32", "float64")

    @ops.compile(framework="paddle")
    def dense(x: pct.Tensor([N, K], T), w: pct.Tensor([K, M], T), b: pct.Tensor([M], U)):
        return pcc.fuse.matmul(x, w, lambda y: F.relu(y + b.astype(y.dtype)))

    assert len(dense.overloads) == 4
    for rows in (5, 1):
        x, w, b = uniform(rows, 7), uniform(7, 8), uniform(8)
        assert_close(dense(x, w, b.astype("float64")), F.relu(x @ w + b))
    assert len(dense.explain(x, w, b).kernels) == 1
    refused(ValueError, "at least 1", lambda: dense(x[:0], w, b))


OFFSET = uniform(4)
BODIES = {
    "pieces": lambda x, y: (
        paddle.where(x > 0, x, 0.25)[:, ::2]
        + paddle.split(x.detach(), [1, -1, 1], 1)[1] * paddle.to_tensor([1.0, 2.0])
        + paddle.dot(x[0], F.dropout(x, 0.25, training=False, mode="downscale_in_infer")[1])
    ),
    "matmul": lambda x, y: (
        paddle.matmul(x, x + y, transpose_x=True)
        @ paddle.matmul(x, x, transpose_y=True).sum(0).expand([4, 3])
    ),
    "activations": lambda x, y: (
        F.gelu(x)
        + F.silu(y) * F.leaky_relu(x)
        - F.softplus(x) / 3
        + F.hardswish(y)
        + F.elu(x)
        + F.sigmoid(x)
        + F.relu6(y)
    ),
    "elementwise": lambda x, y: (
        paddle.where(x > y, x**2, paddle.clip(x, 0, 0.5)) * 0.1
        + 2**y
        + paddle.add(y, OFFSET)
        + paddle.full_like(x, 2) / paddle.exp(x).sqrt()
    ),
    "reductions": lambda x, y: (
        x.mean(0)
        + x.max()
        + paddle.logsumexp(x, 1, True)
        + x.argmax(1, keepdim=True).astype("float32")
        + F.softmax(x)
        + y.cumsum(0)
    ),
    "views": lambda x, y: (
        paddle.concat(
            [x.reshape([x.shape[0], 2, -1]).transpose([0, 2, 1]).flatten(1)[:, 1:], x[:, :1]], 1
        )
        + y.unsqueeze(0)
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_operations(name):
    x, y = uniform(3, 4), uniform(4)
    assert_close(ops.compile(BODIES[name], framework="paddle")(x, y), BODIES[name](x, y))


def test_unsupported_operations_are_all_named():
    body = ops.compile(lambda x: paddle.sort(x) + paddle.tril(x), framework="paddle")
    refused(TypeError, "pd_op.argsort, pd_op.tril", lambda: body(uniform(3, 3)))


def test_a_saved_input_that_changes_is_refused():
    x = paddle.to_tensor([1.0], stop_gradient=False) * 1
    y = ops.sin(x)
    x.scale_(2)
    with pytest.raises(Exception, match="modified in place"):
        y.sum().backward()


def test_second_derivative():
    x = paddle.to_tensor([1.0], stop_gradient=False)
    (first,) = paddle.grad(ops.sin(x).sum(), x, create_graph=True)
    first.sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), -np.sin(1), rtol=1e-6)


def test_a_tensor_that_a_call_did_not_use_gets_zeros():
    x, unused = (paddle.to_tensor([1.0, 2.0], stop_gradient=False) for _ in range(2))
    ops.compile(lambda x, y: x * 3 if x.sum() > 0 else y)(x, unused * 2).sum().backward()
    assert (x.grad.tolist(), unused.grad.tolist()) == ([3, 3], [0, 0])


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_the_views_that_jit_returns_are_paddles_own(needs_gradient):
    def views(x, k):
        picked = x[0]
        for i in range(k):
            picked = x[i]
        return x[1:], x.T[k], picked, x.reshape([-1])

    def seen(function, k, which):
        leaf = paddle.arange(12.0).reshape([3, 4])[:]
        leaf.stop_gradient = not needs_gradient
        x = leaf * 1
        y = function(x, k)[which]
        grads = paddle.grad((y * y).sum(), leaf)[0].tolist() if needs_gradient else None
        y.scale_(2)
        return x.tolist(), x.inplace_version, grads

    compiled = ops.jit(views)
    for k, which in itertools.product((0, 2), range(4)):
        assert seen(compiled, k, which) == seen(views, k, which)
