"""Rules that put elements into bins, or find their places."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith.frameworks.torch.rules.table import as_rows, aten, checked, counted, require, rule

_REDUCTIONS = {"sum": "sum", "mean": "sum", "prod": "prod", "max": "amax", "min": "amin"}
_STARTS = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Any, boundaries: Tensor, **options: Any) -> Any:
    require(boundaries.dim() == 1, "the boundaries must have one dimension")
    return torch.searchsorted(boundaries, x, **options)


@rule(aten.nonzero_static.default, in_backend=False)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Any:
    places = torch.searchsorted((x != 0).flatten().cumsum(0), counted(size, x) + 1)
    is_found, columns = places < x.numel(), [places.new_empty(size, 0)]
    for length in (torch.sym_max(n, 1) for n in x.shape[::-1]):  # type: ignore[no-untyped-call]
        places, columns = places // length, [places[:, None] % length, *columns]
    return torch.where(is_found[:, None], torch.cat(columns, 1), fill_value)


@rule(aten.bincount.default, in_backend=False)
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    require(x.dim() == 1 and not x.is_floating_point(), "bincount takes one dimension of integers")
    require(minlength >= 0, "minlength cannot be negative")
    x = checked(x.long(), x >= 0, "bincount takes no negative number")
    if weights is None or x.numel() == 0:
        weights = torch.ones_like(x)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    count = torch.constant_pad_nd(x + 1, (0, 1), minlength).amax().item()
    require(count >= minlength, "there are at least minlength bins")
    return torch.zeros_like(counted(count, x), dtype=weights.dtype).index_add(0, x, weights)


def _edges(x: Tensor, count: int, ends: Sequence[float] | None) -> Tensor:
    require(count > 0, "a histogram needs a bin")
    if ends is None and x.numel() > 0:
        low, high = x.amin().double(), x.amax().double()
    else:
        low, high = (x.new_full((), end, dtype=torch.float64) for end in ends or (0, 1))
    is_fit = low.isfinite() & high.isfinite() & (low <= high)
    margin = checked((low == high) * 0.5, is_fit, "a histogram's range must be finite, and rise")
    low, high = (low - margin).to(x.dtype), (high + margin).to(x.dtype)
    return torch.linspace(low, high, count + 1, dtype=x.dtype, device=x.device)


@rule(aten._histogramdd_bin_edges.default, in_backend=False)
def _all_edges(x: Tensor, bins: Sequence[int], *, range: Any = None, **_: Any) -> Any:
    require(len(bins) == x.shape[-1], "there must be a count of bins for each coordinate")
    return [_edges(x[..., d], n, range and range[2 * d : 2 * d + 2]) for d, n in enumerate(bins)]


@rule(aten._histogramdd_from_bin_tensors.default, in_backend=False)
def _histogram(
    x: Tensor, bins: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Any:
    require(len(bins) == x.shape[-1], "there must be edges for each coordinate")
    require(all(own.dtype is x.dtype for own in bins), "the edges must have the input's dtype")
    shape, places = [edges.shape[0] - 1 for edges in bins], x.new_zeros((), dtype=torch.int64)
    weight = torch.ones_like(x[..., 0]) if weight is None else weight.reshape(x.shape[:-1])
    for own, edges, count in zip(x.unbind(-1), bins, shape, strict=True):
        weight = torch.where((own >= edges[0]) & (own <= edges[-1]), weight, 0)
        found = torch.searchsorted(edges, own.contiguous(), right=True) - 1
        places = places * count + found.clamp(0, count - 1)
    totals = x.new_zeros(math.prod(shape)).index_add(0, places.flatten(), weight.flatten())
    totals = (totals / totals.sum() if density else totals).view(shape)
    for d, edges in enumerate(bins if density else ()):
        totals = totals / edges.diff().view(-1, *[1] * (len(shape) - 1 - d))
    return totals


@rule(aten._histogramdd_from_bin_cts.default, in_backend=False)
def _even_histogram(x: Tensor, bins: Sequence[int], *, range: Any = None, **options: Any) -> Any:
    return _histogram(x, _all_edges(x, bins, range=range), **options)


@rule(aten.histogram.bins_tensor, aten.histogram.bin_ct, in_backend=False)
def _flat_histogram(x: Tensor, bins: Any = 100, *, range: Any = None, **options: Any) -> Any:
    edges = bins.clone() if isinstance(bins, Tensor) else _edges(x, bins, range)
    return _histogram(x.flatten()[:, None], [edges], **options), edges


@rule(aten.segment_reduce.default, in_backend=False)
def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    indices: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Any:
    require(reduce in _REDUCTIONS, f"reduce is one of {', '.join(_REDUCTIONS)}")
    require(indices is None, "segment_reduce takes lengths or offsets")
    if offsets is None:
        offsets = torch.constant_pad_nd(lengths.cumsum(-1), (1, 0))
        is_fit = (lengths >= 0) & (offsets[..., -1:] == data.shape[axis]) | unsafe
        offsets = checked(offsets, is_fit, "the lengths must add up to the size of that axis")
    axis, count = axis % data.dim(), offsets.shape[-1] - 1
    require(axis == offsets.dim() - 1, "the axis must be the last of the lengths or the offsets")
    places = counted(data.shape[axis], data).expand(data.shape[: axis + 1]).contiguous()
    # The first and the last segment take what lies outside the offsets, and are then dropped.
    segments, after = torch.searchsorted(offsets, places, right=True), data.shape[axis + 1 :]
    spread = (..., *[None] * len(after))
    start = _STARTS[reduce] if initial is None else initial
    totals = data.new_full((*data.shape[:axis], count + 2, *after), start)
    totals = totals.scatter_reduce(
        axis, segments[spread].expand_as(data), data, _REDUCTIONS[reduce]
    )
    totals, sizes = totals.narrow(axis, 1, count), offsets.diff()[spread]
    if reduce != "mean":
        return totals.contiguous()
    return totals / (sizes if initial is None else sizes.clamp(min=1))


@rule(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    require(index.numel() == source.numel(), "put needs an element for each index")
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


@rule(aten.index_reduce.default, in_backend=False)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Any:
    require(reduce != "sum", "reduce is prod, mean, amax or amin")
    source = as_rows(source, dim)
    places = index.long().flatten().expand_as(source)
    found = as_rows(x, dim).scatter_reduce(-1, places, source, reduce, **options)
    return found.movedim(-1, dim).reshape(x.shape).contiguous()


@rule(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Any:
    places = counted(x.numel(), x).view(x.shape).diagonal(*args, **kwargs)
    require(places.shape == src.shape, "src must have the diagonal's shape")
    return _put(x, places, src.to(x.dtype))
