"""Rules that sort: order statistics, and distinct elements."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsmith.frameworks.torch.rules.table import as_rows, aten, counted, require, rule


def _picked(x: Tensor, dim: int, keepdim: bool, indices: Tensor) -> tuple[Any, ...]:
    """`indices` has one for each of `as_rows(x, dim)`."""
    both = as_rows(x, dim).gather(-1, indices), indices
    return tuple(own.movedim(-1, dim) if keepdim and x.dim() else own[..., 0] for own in both)


def _filled_rows(x: Tensor, dim: int) -> Tensor:
    rows = as_rows(x, dim)
    require(rows.shape[-1] > 0, "the dimension that is reduced is empty", IndexError)
    return rows


@rule(aten.kthvalue.default, in_backend=False)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    require(k >= 1, "kthvalue's k must be at least 1")
    return _picked(x, dim, keepdim, _filled_rows(x, dim).topk(k, largest=False)[1][..., -1:])


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two. NaN sorts last."""
    if dim is None and x.numel() == 0:
        return x.new_full((), torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).min)
    if dim is None:
        return _median(skips_nan, x.flatten(), 0)[0]
    rows = _filled_rows(x, dim)
    count = (rows == rows).sum(-1, keepdim=True)
    middle = (count - 1).clamp(min=0) // 2
    middle = middle if skips_nan else torch.where(count < rows.shape[-1], count, middle)
    return _picked(x, dim, keepdim, rows.argsort(stable=True).gather(-1, middle))


rule(aten.median.default, aten.median.dim, in_backend=False)(partial(_median, False))
rule(aten.nanmedian.default, aten.nanmedian.dim, in_backend=False)(partial(_median, True))


def _after_first(differs: Tensor, like: Tensor) -> Tensor:
    """Where runs start, given where each element but the first differs from the one before."""
    return torch.cat([torch.ones_like(like[..., :1], dtype=torch.bool), differs], -1)


def _run_starts(rows: Tensor) -> Tensor:
    return _after_first(rows[..., 1:] != rows[..., :-1], rows)


@rule(aten.mode.default, in_backend=False)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """The least of the commonest, at its last place."""
    rows, order = _filled_rows(x, dim).sort(stable=True)
    places = counted(rows.shape[-1], x)
    lengths = places - torch.where(_run_starts(rows), places, 0).cummax(-1)[0]
    return _picked(x, dim, keepdim, order.gather(-1, lengths.argmax(-1, keepdim=True)))


def _dense_ranks(rows: Tensor) -> Tensor:
    ordered, order = rows.sort(stable=True)
    return torch.empty_like(order).scatter(-1, order, _run_starts(ordered).cumsum(-1) - 1)


def _lexical_order(items: Tensor) -> Tensor:
    """Of a matrix's rows. Each round ranks pairs of neighbouring columns as one."""
    keys = items.T
    while keys.shape[0] > 1:
        ranks = _dense_ranks(keys)
        ranks = torch.constant_pad_nd(ranks, (0, 0, 0, len(ranks) % 2))
        keys = ranks[::2] * items.shape[0] + ranks[1::2]
    return keys[0].argsort(stable=True)


def _distinct(x: Tensor, dim: int | None, sorts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct slices, or one of each run, with the inverse indices and the counts."""
    whole = x.flatten() if dim is None else x.movedim(dim, 0)
    if (count := whole.shape[0]) == 0:
        none = counted(0, x)
        return (whole, none.view(x.shape), none) if dim is None else (x, none, none)
    require(x.numel() > 0, "unique needs each other dimension to have elements")
    items = whole.reshape(count, -1)
    order = _lexical_order(items) if sorts else counted(count, x)
    items = items[order]
    is_first = _after_first((items[1:] != items[:-1]).any(1), order)
    starts, runs = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    inverse = torch.empty_like(order).scatter(0, order, runs)
    counts = torch.zeros_like(starts).scatter_add(0, runs, torch.ones_like(runs))
    found = whole.index_select(0, order.index_select(0, starts))
    if dim is None:
        return found, inverse.view(x.shape), counts
    return found.movedim(0, dim), inverse, counts


def _unless_unwanted(x: Tensor, is_wanted: bool) -> Tensor:
    return x if is_wanted else x.new_empty(0)


@rule(aten._unique2.default, in_backend=False)
def _unique(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    found, inverse, counts = _distinct(x, None, True)
    inverse = _unless_unwanted(inverse, return_inverse)
    return found, inverse, _unless_unwanted(counts, return_counts)


@rule(aten.unique_dim.default, in_backend=False)
def _unique_dim(x: Tensor, dim: int, *_: Any, **__: Any) -> Any:
    return _distinct(x, dim, True)


@rule(aten.unique_consecutive.default, in_backend=False)
def _unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    if dim is not None and (dim, x.dim()) != (0, 1):
        return _distinct(x, dim, False)
    found, inverse, counts = _distinct(x, None, False)
    return found, _unless_unwanted(inverse, return_inverse), _unless_unwanted(counts, return_counts)
