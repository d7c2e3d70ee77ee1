"""Products with gathered matrices."""

import numpy as np
import pytest
import torch
from support import refused

import opsmith as ops

# Each takes (tokens, 40), (experts, 40, 36) and (tokens, 2) indices.
BODIES = {
    "rows": lambda x, w, i: ops.relu(x[:, None] @ w[i[:, 0]] + 1),
    "columns": lambda x, w, i: w.mT[i] @ x[:, None, :, None],
    "one matrix": lambda x, w, i: x[:3] @ w[i[0, 0]],
    "a stack on another axis": lambda x, w, i: np.einsum(
        "tk,ktn->tn", x, w.swapaxes(0, 1)[:, i[:, 1]]
    ),
    "indices among the columns": lambda x, w, i: np.einsum("tk,tekn->ten", x, w[i]),
    "indices that are summed": lambda x, w, i: np.einsum(
        "tek,tekn->tn", x[:, None] * i[..., None], w[i]
    ),
}


def _operands(tokens, dtype=np.float32):
    rng = np.random.default_rng(tokens)
    x, w = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((tokens, 40), (5, 40, 36)))
    return x, w, rng.integers(-5, 5, (tokens, 2))


def _is_grouped(operator, *args):
    return ": grouped over" in str(operator.explain(*args))


@pytest.mark.parametrize("name", BODIES)
def test_the_matrices_are_read_where_they_lie(name):
    operator = ops.compile(body := BODIES[name])
    for tokens in (7, 3, 90):
        x, w, i = _operands(tokens, np.float64 if "summed" in name else np.float32)
        np.testing.assert_array_equal(operator(x, w, i), body(x, w, i))
    assert _is_grouped(operator, x, w, i)
    refused(IndexError, "out of bounds", lambda: operator(x, w, i + 10))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_constant_matrices_are_prepacked(dtype):
    weights = ops.constant(_operands(1, dtype)[1])
    operator = ops.compile(lambda x, i: x[:, None] @ weights[i])
    for tokens in (1, 50, 0):
        x, _, i = _operands(tokens, dtype)
        np.testing.assert_array_equal(operator(x, i[:, 0]), x[:, None] @ weights[i[:, 0]])


def test_small_matrices_are_gathered():
    operator, (x, w, i) = ops.compile(body := BODIES["rows"]), _operands(9)
    for size in (40, 3, 40):
        given = x[:, :size], w[:, :size, :size], i
        np.testing.assert_array_equal(operator(*given), body(*given))
        assert _is_grouped(operator, *given) == (size > 3)


def test_gradients():
    def body(x, w, i):
        return (x[:, None, None] @ w[i]).square().sum()

    x, w, i = map(torch.from_numpy, _operands(6))
    tracked = x.requires_grad_(), w.requires_grad_()
    got, wanted = (torch.autograd.grad(f(x, w, i), tracked) for f in (ops.compile(body), body))
    torch.testing.assert_close(got, wanted)
