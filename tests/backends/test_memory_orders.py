"""A result lies in memory as eager code's does, and is right for operands in any order."""

import itertools

import numpy as np
import pytest

import opsmith as ops


def laid_out(shape, order, seed=0):
    values = np.random.default_rng(seed).standard_normal([shape[d] for d in order], np.float32)
    return values.transpose(np.argsort(order))


def order_of(x):
    strides = x.strides if isinstance(x, np.ndarray) else x.stride()
    return sorted((d for d in range(x.ndim) if x.shape[d] > 1), key=lambda d: -strides[d])


def stencil(a):
    b = np.zeros_like(a)
    b[1:-1] = a[2:] + a[:-2]
    return b


NUMPY_BODIES = {
    "elementwise": lambda a: a * 2 + a[:1],
    "view": lambda a: np.swapaxes(a, 0, 2)[::-1] + 1,
    "sum": lambda a: (a * a).sum(1),
    "argmax and scan": lambda a: (a.cumsum(0), a.argmax(2).astype(np.float32) + a[:, :, 0]),
    "concat": lambda a: np.concatenate([a, a * 2], 1),
    "sort": lambda a: np.sort(a, 1),
    "update": stencil,
    "temporary": lambda a: np.diff(a - a.mean(0), axis=2),
    "C copy": lambda a: a.copy(),
    "C view of a copy": lambda a: np.ascontiguousarray(a.T)[None],
    "Fortran copy": lambda a: a.copy("F"),
    "ravel": lambda a: (a + 1).reshape(a.shape[0], -1).copy(),
}


@pytest.mark.parametrize("decorator", [ops.compile, ops.jit])
@pytest.mark.parametrize("name", NUMPY_BODIES)
def test_results_take_numpys_order(name, decorator):
    body = NUMPY_BODIES[name]
    compiled = decorator(body)
    for shape, order in itertools.product(
        [(5, 6, 7), (19, 3, 33)], [(2, 1, 0), (0, 1, 2), (1, 2, 0)]
    ):
        a = laid_out(shape, order)
        found, wanted = ((x if isinstance(x, tuple) else (x,)) for x in (compiled(a), body(a)))
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
            assert order_of(ours) == order_of(theirs), (shape, order)


def test_an_output_may_lie_in_any_order():
    compiled = ops.compile(lambda a: np.concatenate([np.sort(a, 1), a], 0))
    for inner, outer in itertools.product(
        [(0, 1, 2), (2, 0, 1)], [(0, 1, 2), (2, 1, 0), (2, 0, 1)]
    ):
        a, out = laid_out((3, 4, 5), inner), laid_out((6, 4, 5), outer)
        assert compiled(a, out=out) is out
        np.testing.assert_array_equal(out, np.concatenate([np.sort(a, 1), a], 0))


def test_a_broadcast_operand_has_no_say():
    a, b = np.broadcast_to(np.float32(2), (6, 7)), laid_out((6, 7), (1, 0))
    assert ops.compile(lambda a, b: a * b)(a, b).flags.f_contiguous


TORCH_BODIES = {
    "elementwise": lambda aten, x: x.relu() * x[:, :, :1, :1],
    "transpose": lambda aten, x: x.transpose(2, 3) + 1,
    "contiguous": lambda aten, x: x.transpose(2, 3).contiguous().unsqueeze(0),
    "view's copy": lambda aten, x: aten.permute_copy(x, [0, 3, 2, 1]),
    "sum": lambda aten, x: x.sum(2),
    "softmax": lambda aten, x: x.softmax(1),
    "cat": lambda aten, x: aten.cat([x, x], 1),
    "convolution": lambda aten, x: aten.conv2d(x, x.new_ones(3, 4, 3, 3)),
    "matmul": lambda aten, x: x @ x.mT,
}


@pytest.mark.parametrize("name", TORCH_BODIES)
def test_results_take_pytorchs_order(name):
    torch = pytest.importorskip("torch")
    body = TORCH_BODIES[name]
    compiled = ops.compile(lambda x: body(ops.aten, x))
    for order in [(0, 2, 3, 1), (0, 1, 2, 3)]:
        x = torch.from_numpy(laid_out((2, 4, 6, 8), order))
        ours, theirs = compiled(x), body(torch.ops.aten, x)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
        assert order_of(ours) == order_of(theirs), order
