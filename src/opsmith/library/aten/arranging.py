"""Bodies that join, repeat, pad and reorder."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opsmith.frontend.array import indexing, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.resampling import pads_in_one_pass, picked, zero_padded
from opsmith.frontend.array.windows import padded, part, split_axis
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_dim, from_dim
from opsmith.ir import sizes
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Slice, resized
from opsmith.library.aten.common import (
    at_least,
    at_most,
    counted,
    has_kind,
    has_rank,
    refuse,
    same_shape,
)
from opsmith.library.aten.views import position, sliced


def cat(tensors: list[Value], dim: int) -> Value:
    """As in PyTorch, an empty vector is skipped, whatever the others' shapes."""
    rank, known = max((x.ndim for x in tensors), default=0), current().shapes
    kept = [x for x in tensors if x.ndim != 1 or rank == 1 or not known.is_zero(x.node.shape[0])]
    dtype = views.concat([views.filled(0, 0, x.type) for x in tensors]).type
    return views.concat([astype(x, dtype) for x in kept], dim)


def stack(tensors: list[Value], dim: int) -> Value:
    return views.stack(tensors, dim)


def flip(self: Value, dims: Any) -> Value:
    axes = views.all_axes(dims, max(self.ndim, 1))
    return indexing.flip(self, axes) if self.ndim else self


def roll(self: Value, shifts: Any, dims: Any) -> Value:
    if len(shifts) != max(len(dims), 1):
        raise refuse("roll needs one shift for each dimension")
    x = self if dims else views.ravel(self)
    for shift, dim in zip(views.as_shape(shifts), dims or (0,), strict=True):
        size = x.node.shape[dim := views.one_axis(dim, x.ndim)]
        moved = sizes.minimum(sizes.positive_part(shift - size * sizes.floordiv(shift, size)), size)
        x = views.concat([part(x, dim, size - moved, moved), part(x, dim, 0, size - moved)], dim)
    return views.reshape(x, self.node.shape)


def repeat(self: Value, repeats: Any) -> Value:
    at_least(counts := views.as_shape(repeats), 0, "repeats")
    if len(counts) < self.ndim:
        raise refuse("repeat needs a count for each dimension")
    x = views.expand_dims(self, range(len(counts) - self.ndim))
    pairs = list(zip(counts, x.node.shape, strict=True))
    sources = [source for d in range(x.ndim) for source in (None, d)]
    spread = views.view(x, sources, tuple(n for pair in pairs for n in pair))
    return views.reshape(spread, [count * n for count, n in pairs])


def _triangle(self: Value, diagonal: Any, *, keep: Callable[..., Value] = fn.less_equal) -> Any:
    if self.ndim < 2:
        raise refuse("a triangle needs at least 2 dimensions")
    rows, cols = self.node.shape[-2:]
    is_kept = keep(counted(cols) - counted(rows, 1), diagonal)
    return views.in_c_order(fn.where(is_kept, self, astype(0, self.type)))


tril, triu = _triangle, partial(_triangle, keep=fn.greater_equal)


def slice_scatter(self: Value, src: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    shape, dim = self.node.shape, views.one_axis(dim, self.ndim)
    first, length, step = sliced(shape[dim], start, end, step)
    same_shape(src, resized(shape, dim, length), "src")
    src = part(astype(src, self.type), dim, 0, length)
    if isinstance(step, int):
        return writes.updated(self, Slice.along(shape, dim, first, length, step), src)
    return writes.scattered(self, counted(length) * from_dim(step) + from_dim(first), src, dim)


def select_scatter(self: Value, src: Value, dim: int, index: Any) -> Value:
    shape, dim = self.node.shape, views.one_axis(dim, self.ndim)
    same_shape(src, resized(shape, dim), "src")
    place = Slice.along(shape, dim, position(self, dim, index), 1)
    return writes.updated(self, place, views.expand_dims(astype(src, self.type), dim))


def _widths(x: Value, pad: Any) -> list[tuple[int, Dim, Dim]]:
    """(axis, before, after) for each pair in `pad`, which starts at the last dimension."""
    widths = views.as_shape(pad)
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise refuse(f"{len(widths)} widths cannot pad {x.ndim} dimensions")
    return [(x.ndim - 1 - k // 2, widths[k], widths[k + 1]) for k in range(0, len(widths), 2)]


def constant_pad_nd(self: Value, pad: Any, value: Any) -> Value:
    widths = _widths(self, pad)
    for axis, before, after in widths:
        cut = sizes.positive_part(-before) + sizes.positive_part(-after)
        at_most(cut, self.node.shape[axis], "the padding cuts more than {} has", self.node.shape)
    if pads_in_one_pass(self, value):
        return zero_padded(self, self.ndim - len(widths), [own[1:] for own in widths[::-1]])
    for axis, before, after in widths:
        self = padded(self, axis, before, after, value)
    return self


def _edges(self: Value, padding: Any, *, count: int = 1, reflects: bool = False) -> Value:
    has_rank(self, "the input", count + 1, count + 2)
    if len(padding) != 2 * count:
        raise refuse(f"padding must have {2 * count} items, not {len(padding)}")
    at_least(self.node.shape[-count - 1 :], 1, "the sizes after the batch")
    places = []
    for axis, before, after in _widths(self, padding)[::-1]:
        size = self.node.shape[axis]
        at_least([size + before + after], 1, "the padded size")
        at, last = counted(size + before + after) - from_dim(before), from_dim(size - 1)
        if reflects:
            at_most(sizes.maximum(before, after), size - 1, "the padding is too wide to reflect")
        places.append(last - abs(last - abs(at)) if reflects else fn.clip(at, 0, last))
    return picked(self, self.ndim - count, places)


replication_pad1d, replication_pad2d, replication_pad3d = (
    partial(_edges, count=n) for n in (1, 2, 3)
)
reflection_pad1d, reflection_pad2d, reflection_pad3d = (
    partial(_edges, count=n, reflects=True) for n in (1, 2, 3)
)


def _images(x: Value, factor: Any) -> tuple[Dim, int, Shape]:
    if x.ndim < 3:
        raise refuse("the input must have at least 3 dimensions")
    at_least([factor := as_dim(factor)], 1, "the factor")
    return factor, x.ndim - 3, x.node.shape[-3:]


def _divided(size: Dim, divisor: Dim) -> Dim:
    quotient = sizes.floordiv(size, divisor)
    current().require(size - quotient * divisor, "{} does not divide {}", (divisor,), (size,))
    return quotient


def _rearranged(x: Value, first: int, order: tuple[int, ...], *shape: Dim) -> Value:
    moved = views.view(x, (*range(first), *(first + d for d in order)))
    return views.reshape(moved, (*x.node.shape[:first], *shape))


def pixel_shuffle(self: Value, upscale_factor: Any) -> Value:
    n, first, (channels, height, width) = _images(self, upscale_factor)
    x = split_axis(self, first, channels := _divided(channels, n * n), n * n)
    x = split_axis(x, first + 1, n, n)
    result = _rearranged(x, first, (0, 3, 1, 4, 2), channels, height * n, width * n)
    return views.ordered_like(result, self)


def pixel_unshuffle(self: Value, downscale_factor: Any) -> Value:
    n, first, (channels, height, width) = _images(self, downscale_factor)
    x = split_axis(self, first + 2, width := _divided(width, n), n)
    x = split_axis(x, first + 1, height := _divided(height, n), n)
    result = _rearranged(x, first, (0, 2, 4, 1, 3), channels * n * n, height, width)
    return views.ordered_like(result, self)


def glu(self: Value, dim: int) -> Any:
    has_kind(self, "the input of glu", "f")
    half = _divided(self.node.shape[dim := views.one_axis(dim, self.ndim)], 2)
    return part(self, dim, 0, half) * fn.sigmoid(part(self, dim, half, half))
