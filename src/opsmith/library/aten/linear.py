"""Bodies of the matrix products, and of attention and distances."""

import math
from typing import Any

import numpy as np

import opsmith as ops
from opsmith.errors import ArgumentError
from opsmith.frontend.array.attention import attention
from opsmith.frontend.array.windows import padded
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import from_dim, lift
from opsmith.ir import dtypes, sizes
from opsmith.library.aten.common import counted, has_kind, has_rank, refuse, same_dtype, wide
from opsmith.library.aten.indexed import runs_ended
from opsmith.library.aten.random import dropout

T = ops.DTypeVar("T", *(dtype for dtype in dtypes.ALL if dtype.kind != "b"))
B, M, K, N = map(ops.DimVar, "BMKN")
# Annotations let a build make these without a recorded call.
Left, Right, Batched = ops.Tensor([M, K], T), ops.Tensor([K, N], T), ops.Tensor([...], T)
Lefts, Rights = ops.Tensor([B, M, K], T), ops.Tensor([B, K, N], T)


def matmul(self: Any, other: Any) -> Any:
    if self.dtype != other.dtype:
        raise ArgumentError(f"the factors must have one dtype, not {self.dtype} and {other.dtype}")
    return self @ other


@ops.compile
def mm(self: Left, mat2: Right) -> Any:  # type: ignore[valid-type]
    return self @ mat2  # type: ignore[operator]


@ops.compile
def bmm(self: Lefts, mat2: Rights) -> Any:  # type: ignore[valid-type]
    return self @ mat2  # type: ignore[operator]


@ops.compile
def addmm(self: Batched, mat1: Left, mat2: Right, *, beta: Any, alpha: Any) -> Any:  # type: ignore[valid-type]
    product = matmul(mat1, mat2)
    if product.dtype.kind in "iu":
        beta, alpha = beta.astype(product.dtype), alpha.astype(product.dtype)
    # A term whose factor is 0 is ignored, even where it is NaN.
    kept = ops.where(beta == 0, 0, beta * np.broadcast_to(self, product.shape))
    return kept + ops.where(alpha == 0, 0, alpha * product)


def linear(input: Any, weight: Any, bias: Any) -> Any:
    product = matmul(input, weight.T)
    return product if bias is None else product + bias


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    result = attention(query, key, value, attn_mask, scale, is_causal, enable_gqa)
    return dropout(result, dropout_p, True)


def _norms(differences: Any, p: Any, skips_nan: bool = False) -> Any:
    """p-norms over the last axis. Where a norm is 0, so is its gradient."""
    lengths = ops.abs(wide(differences))
    insist(lift(p) >= 0, located("p cannot be negative"))
    compared = ops.where(ops.isnan(lengths), 0, lengths) if skips_nan else lengths
    peak = ops.max(padded(compared, lengths.ndim - 1, 1, 0, 0), -1)

    def to_each_tie(g: Any) -> list[Any]:
        return [ops.where(lengths == peak[..., None], g[..., None], 0)]

    (most,) = overridden([peak], [lengths], to_each_tie, elementwise=False)
    if (known := lift(p).node.number) in (0, 1, math.inf):
        return most if known > 1 else ops.sum(lengths if known else ops.sign(lengths), -1)
    if known == 2 and not current().differentiating:
        return ops.sqrt(ops.sum(lengths * lengths, -1))
    total = ops.sum(ops.where(lengths == 0, 0, lengths**p), -1)
    root = ops.where(total == 0, 0, total ** (1 / p))
    return root if known else ops.where(p == 0, total, ops.where(p == math.inf, most, root))


def _cdist_forward(x1: Any, x2: Any, p: Any, compute_mode: Any) -> Any:
    has_kind(x1, "x1", "f")
    same_dtype(x1, x2=x2)
    if min(x1.ndim, x2.ndim) < 2:
        raise refuse("cdist needs matrices")
    current().match(x1.node.shape[-1], x2.node.shape[-1], "the rows must have one length")
    # For an infinite p, PyTorch's kernel passes over a NaN, such as that of inf - inf.
    return _norms(x1[..., None, :] - x2[..., None, :, :], p, skips_nan=True).astype(x1.dtype)


def _pdist_forward(self: Any, p: Any) -> Any:
    has_kind(self, "the input", "f")
    has_rank(self, "the input", 2)
    count = self.node.shape[0]
    pairs, rows = (
        counted(sizes.positive_part(sizes.floordiv(count * (count - 1), 2))),
        counted(count),
    )
    starts = rows * (2 * from_dim(count) - rows - 1) // 2  # of each row's pairs
    first = runs_ended(starts, pairs.node.shape[0]) - 1
    second = pairs - starts[first] + first + 1
    if current().differentiating:
        return _norms(self[first] - self[second], p).astype(self.dtype)
    # All distances take twice the arithmetic, but no copy of a row for each pair.
    return _norms(self[:, None] - self, p).astype(self.dtype)[first, second]
