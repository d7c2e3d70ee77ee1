"""Rules for products, sums and statistics."""

import math
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from opsmith.frameworks.torch.rules.table import as_rows, aten, checked, require, rule, spells


@rule(aten.addbmm.default)
def _addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, **factors: Any) -> Any:
    require(batch1.dim() == batch2.dim() == 3, "addbmm's batches must have 3 dimensions")
    require(batch1.shape[0] == batch2.shape[0], "addbmm's batches must have one length")
    return torch.addmm(x, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), **factors)


@rule(aten._trilinear.default)
def _trilinear(*args: Any, **_: Any) -> Any:
    """Three tensors, the dimensions that each lacks, and those that are summed."""
    letters = ascii_lowercase[: args[0].dim() + len(args[3])]
    a, b, c, result = (
        "".join(x for d, x in enumerate(letters) if d not in own) for own in args[3:7]
    )
    return aten.einsum(f"{a},{b},{c}->{result}", args[:3]).contiguous()


@rule(aten.logcumsumexp.default, in_backend=False)
def _logcumsumexp(x: Tensor, dim: int) -> Any:
    """Each round doubles how far back a sum reaches."""
    rows, reach = as_rows(x, dim).to(torch.promote_types(x.dtype, torch.float32)), 1
    while reach < rows.shape[-1]:
        rows = torch.logaddexp(rows, torch.constant_pad_nd(rows, (reach, -reach), -math.inf))
        reach *= 2
    return rows.movedim(-1, dim).reshape(x.shape).to(x.dtype).contiguous()


@rule(aten.polar.default)
def _polar(length: Tensor, angle: Tensor) -> Any:
    return torch.complex(length * angle.cos(), length * angle.sin())


@rule(aten.new_empty_strided.default, in_backend=False)
def _new_empty_strided(x: Tensor, size: Any, stride: Any, **options: Any) -> Any:
    return x.new_empty(size, **options)


@spells(torch.allclose, Tensor.allclose)
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@spells(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


@spells(torch.cov, Tensor.cov, aten.cov.default)
def _cov(input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    require(input.dim() <= 2 and input.dtype is not torch.bool, "cov takes a matrix of numbers")
    x = torch.atleast_2d(input)  # type: ignore[no-untyped-call]
    require(fweights is None or not fweights.is_floating_point(), "fweights must be integers")
    weights = torch.ones_like(x[0].real)
    for own in (own for own in (fweights, aweights) if own is not None):
        require(own.shape == weights.shape, "cov needs a weight for each observation")
        weights = weights * checked(own, own >= 0, "cov's weights cannot be negative")
    total = weights.sum()
    if fweights is not None or aweights is not None:
        total = checked(total, total != 0, "cov's weights cannot add up to 0")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    x = x - (x * weights).sum(1, keepdim=True) / total
    return (x @ (x * weights).T.conj() / (total - lost).clamp(min=0)).squeeze()


@spells(torch.corrcoef, Tensor.corrcoef, aten.corrcoef.default)
def _corrcoef(input: Tensor) -> Any:
    if not (c := _cov(input)).dim():
        return c / c
    deviations = c.diagonal().real.sqrt()
    c = c / deviations[:, None] / deviations
    if c.is_complex():
        return torch.complex(c.real.clamp(-1, 1), c.imag.clamp(-1, 1))
    return c.clamp(-1, 1)
