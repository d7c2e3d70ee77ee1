import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import opsmith as ops
from opsmith.ir.interpret import interpret
from opsmith.operators.operator import engine_of

# Queries, keys and values.
SHAPES = [
    [(2, 3, 50, 8), (2, 3, 67, 8), (2, 3, 67, 19)],
    [(1, 1, 1, 5), (1, 1, 1, 5), (1, 1, 1, 1)],
    [(1, 1, 300, 32), (1, 1, 290, 32), (1, 1, 290, 70)],
    [(2, 2, 7, 4), (1, 2, 3, 4), (1, 2, 3, 4)],
    [(30, 8), (16, 8), (16, 8)],
]


def tensors(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float"])
def test_against_pytorch(mask, target):
    def body(q, k, v, m):
        return attend(q, k, v, m, is_causal=mask == "causal", scale=0.3)

    function = ops.compile(body)
    for shapes in SHAPES:
        q, k, v, m = tensors([*shapes, (shapes[1][-2], shapes[0][-2])])
        m[:, 0] = -torch.inf  # a query that sees nothing
        m = {"bool": (m > 0).T.contiguous(), "float": m.T}.get(mask)
        args = q.mT.contiguous().mT, k, v, m
        torch.testing.assert_close(function(*args), body(*args))
    kinds = [kernel.kind for kernel in function.explain(*args).kernels]
    assert kinds[0] == "attention" and "matmul" not in kinds


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_grouped_heads_and_gradients(dtype):
    def body(q, k, v):
        return attend(q, k, v, is_causal=True, enable_gqa=True)

    args = tensors([(2, 6, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8)], dtype)
    function = ops.compile(body)
    torch.testing.assert_close(function(*args), body(*(x.double() for x in args)).to(dtype))
    if dtype is torch.float64:
        arrays = [x.numpy() for x in args]
        (reference,) = interpret(engine_of(function).graph_for(arrays, {}), arrays)
        np.testing.assert_allclose(reference, body(*args), atol=1e-12)
        args = [x.requires_grad_() for x in args]
        found = (torch.autograd.grad(f(*args).square().sum(), args) for f in (function, body))
        torch.testing.assert_close(*found)


def test_nan_spreads_to_its_row_alone():
    q, k, v = tensors([(4, 8), (20, 8), (20, 8)])
    q[1, 0] = torch.nan
    found = ops.compile(lambda q, k, v: attend(q, k, v))(q, k, v)
    assert found.isnan().all(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_is_read_in_place_and_only_where_it_is_seen(dtype, target):
    def body(q, k, v, m):
        k, v = (
            x[:, :, None].expand(1, 2, 3, *x.shape[2:]).reshape(1, 6, *x.shape[2:]) for x in (k, v)
        )
        return attend(q, k, v, m)

    function, places = ops.compile(body), torch.arange(700)
    for queries, first, window in (
        (1, 0, 9),
        (1, 650, 700),
        (3, 400, 300),
        (8, 90, 5),
        (60, 333, 40),
    ):
        q, k, v = tensors([(1, 6, queries, 24), (1, 2, 700, 24), (1, 2, 700, 19)], dtype)
        own = torch.arange(first, first + queries)[:, None]
        mask = (places <= own) & (places > own - window)
        wanted = body(q.double(), k.double(), v.double(), mask).to(dtype)
        unseen = (places >= first + queries) | (places < first - window - 64)
        k[:, :, unseen] = v[:, :, unseen] = torch.nan
        for keys, seen in ((k, mask), (k.mT.contiguous().mT, mask.T.contiguous().T)):
            torch.testing.assert_close(function(q, keys, v, seen), wanted)
    assert function.explain(q, k, v, mask).workspace_bytes < k.nbytes
