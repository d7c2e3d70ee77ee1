"""Bodies of the matrix products."""

from typing import Any

import numpy as np

import opsmith as ops
from opsmith.errors import ArgumentError
from opsmith.ir import dtypes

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
