"""Bodies of the matrix products."""

from typing import Any

import numpy as np

import opsmith as ops
from opsmith.errors import ArgumentError, InvalidValueError


def _check(name: str, rank: int | None, *factors: Any) -> None:
    if len({x.dtype for x in factors}) > 1:
        found = " and ".join(str(x.dtype) for x in factors)
        raise ArgumentError(f"{name}: the operands must have one dtype, not {found}")
    if rank and {x.ndim for x in factors} != {rank}:
        raise InvalidValueError(f"{name}: both factors must have {rank} dimensions")


def matmul(self: Any, other: Any) -> Any:
    _check("matmul", None, self, other)
    return self @ other


def mm(self: Any, mat2: Any) -> Any:
    _check("mm", 2, self, mat2)
    return self @ mat2


def bmm(self: Any, mat2: Any) -> Any:
    _check("bmm", 3, self, mat2)
    if self.shape[0] != mat2.shape[0]:
        raise InvalidValueError("bmm: the batches differ in size")
    return self @ mat2


def addmm(self: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any) -> Any:
    _check("addmm", None, self, mat1)
    product = mm(mat1, mat2)
    if product.dtype.kind in "iu":
        beta, alpha = beta.astype(product.dtype), alpha.astype(product.dtype)
    # With beta = 0, `self` is ignored, even where it is NaN.
    kept = ops.where(beta == 0, 0, beta * np.broadcast_to(self, product.shape))
    return kept + alpha * product


def linear(input: Any, weight: Any, bias: Any) -> Any:
    product = matmul(input, weight.T)
    return product if bias is None else product + bias
