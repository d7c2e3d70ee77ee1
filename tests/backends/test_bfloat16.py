"""Products of two bfloat16 tensors, which use dot products where the processor has them.

Small whole numbers make every sum exact, so the results must equal float64's after one rounding.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, bfloat16, scrambled, seeds
from test_convolution import drawn

import opsmith as ops


def whole(rng, *shape):
    return rng.integers(-4, 5, shape).astype(bfloat16)


def tensor(array):
    return torch.from_numpy(array.astype(np.float32)).bfloat16()


def exact(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(bfloat16)


def product(a, b):
    return (a @ b).astype(bfloat16)


@pytest.mark.parametrize("seed", seeds(1))
def test_matmul_of_any_shape_and_layout(seed, target):
    rng, compiled = np.random.default_rng(seed), ops.compile(product)
    depths = 2, 3, 31, 64, 257, 515, 1030, 2051, 4099
    for k in depths * 6:
        m, n = (int(rng.choice([2, 3, 5, 7, 17, 33, 70, 200])) for _ in "mn")
        a, b = whole(rng, 2, m, k), whole(rng, int(rng.choice([1, 2])), k, n)
        b = np.broadcast_to(b, (2, k, n))
        for layout in (np.asarray, lambda x: x.mT.copy().mT, lambda x: scrambled(rng, x)):
            left = scrambled(rng, a) if rng.random() < 0.3 else a
            assert_same(compiled(left, layout(b)), exact(a, b), signs=False, note=str((m, k, n)))


def test_constant_weights_and_values_that_are_not_finite(target):
    rng, k = np.random.default_rng(0), 2101
    weights = ops.constant(whole(rng, k, 83))
    compiled = ops.compile(lambda x: product(x, weights))
    for rows in (2, 4, 7, 45, 400):
        x = whole(rng, rows, k)
        x[1, 0] = np.nan  # where an odd K's last lane would end, if it were read in place
        assert_same(compiled(x), exact(x, np.asarray(weights)), signs=False)


def test_a_computed_factor_is_rounded_and_strict_keeps_subnormals():
    a, b = np.full((8, 64), 1 + 2**-7, bfloat16), np.ones((64, 16), bfloat16)
    body = lambda a, b: product(a * a - 1, b)
    rounded = (a.astype(np.float32) ** 2 - 1).astype(bfloat16)
    assert_same(ops.compile(body)(a, b), exact(rounded, b))
    tiny = np.full((8, 64), 2**-130, bfloat16)
    assert_same(ops.compile(product, strict=True)(tiny, b), exact(tiny, b))


@pytest.mark.parametrize("seed", seeds(1))
def test_drawn_convolutions(seed):
    rng = np.random.default_rng(seed)
    for turn in range(16):
        shapes, options = drawn(rng)
        x, w, b = (tensor(whole(rng, *shape)) for shape in shapes)
        wanted = torch.convolution(x.double(), w.double(), b.double(), *options).bfloat16()
        assert torch.equal(ops.aten.convolution(x, w, b, *options), wanted), (shapes, options)
        if turn % 4 == 0:
            fixed = ops.constant(w)
            block = ops.compile(lambda x, b: ops.aten.convolution(x, fixed, b, *options))  # noqa: B023
            assert torch.equal(block(x, b), wanted), (shapes, options)


@pytest.mark.parametrize(
    ("inputs", "taps", "groups"), [(3, 3, 1), (33, 1, 1), (64, 3, 1), (40, 3, 40)]
)
def test_a_nan_stays_in_its_windows(inputs, taps, groups):
    rng = np.random.default_rng(0)
    x, w = (
        tensor(whole(rng, 2, inputs, 9, 20)),
        tensor(whole(rng, 40, inputs // groups, taps, taps)),
    )
    x[0, 0, 4, 5] = torch.nan
    body = lambda x, w: F.conv2d(x, w, padding=taps // 2, groups=groups)
    wanted, fixed = body(x.double(), w.double()).bfloat16(), ops.constant(w)
    for found in (ops.compile(body)(x, w), ops.compile(lambda x: body(x, fixed))(x)):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_attention_is_as_near_as_pytorchs():
    body = lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m)
    compiled = ops.compile(body)
    torch.manual_seed(0)
    for queries, keys, depth, width in ((50, 67, 8, 19), (3, 40, 64, 64), (30, 601, 33, 70)):
        sizes = (queries, depth), (keys, depth), (keys, width)
        q, k, v = (torch.randn(2, 3, *size).bfloat16() for size in sizes)
        mask = torch.arange(keys) > torch.arange(queries)[:, None] + keys // 4
        wanted = body(q.double(), k.double(), v.double(), mask)
        for args in ((q, k, v), [x.mT.contiguous().mT for x in (q, k, v)]):
            error = (compiled(*args, mask) - wanted).norm()
            assert error <= 1.1 * (body(*args, mask) - wanted).norm()
