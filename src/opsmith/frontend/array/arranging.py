"""NumPy's ways to join, shift, pad and repeat tensors, all written with views and `concat`."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from opsmith.errors import InvalidValueError
from opsmith.frontend.array import creation, indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.resampling import pads_in_one_pass, picked, zero_padded
from opsmith.frontend.array.views import all_axes, concat, expand_dims, one_axis
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.primitive_calls import unchecked_remainder, where
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, lift, unsupported
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Slice, Window, resized


def _listed(thing: Any) -> Sequence[Any]:
    return thing if isinstance(thing, Sequence) else (thing,)


def _strong(x: Any) -> Value:
    return x if isinstance(x, Value) and not x.weak else Value(astype(x, lift(x).type).node)


@traced(views=True)
def atleast_1d(x: Any, /) -> Value:
    return expand_dims(_strong(x), range(1 - lift(x).ndim))


@traced(views=True)
def atleast_2d(x: Any, /) -> Value:
    return expand_dims(_strong(x), range(2 - lift(x).ndim))


@traced(views=True)
def atleast_3d(x: Any, /) -> Value:
    return _strong(x) if lift(x).ndim > 2 else expand_dims(atleast_2d(x), 2)


@traced()
def hstack(tup: Any) -> Value:
    pieces = list(map(atleast_1d, tup))
    return concat(pieces, int(pieces[0].ndim > 1))


@traced()
def vstack(tup: Any) -> Value:
    return concat(list(map(atleast_2d, tup)), 0)


@traced()
def dstack(tup: Any) -> Value:
    return concat(list(map(atleast_3d, tup)), 2)


@traced()
def column_stack(tup: Any) -> Value:
    return concat([x if lift(x).ndim > 1 else atleast_2d(x).T for x in tup], 1)


@traced()
def append(arr: Any, values: Any, axis: int | None = None) -> Value:
    return concat([_strong(arr), _strong(values)], axis)


@traced(views=True)
def flipud(m: Any) -> Value:
    return indexing.flip(m, 0)


@traced(views=True)
def fliplr(m: Any) -> Value:
    return indexing.flip(m, 1)


@traced(views=True)
def rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Value:
    x = lift(m)
    for _ in range(operator.index(k) % 4):
        x = views.swapaxes(indexing.flip(x, axes[1]), *axes)
    return x


@traced()
def roll(a: Any, shift: Any, axis: Any = None) -> Value:
    x = lift(a)
    if axis is None:
        return views.reshape(roll(views.ravel(x), shift, 0), x.node.shape)
    shifts, axes = list(_listed(shift)), list(_listed(axis))
    count = max(len(shifts), len(axes))
    pairs = zip(*(own * count if len(own) == 1 else own for own in (shifts, axes)), strict=True)
    for places, d in ((as_dim(places), one_axis(d, x.ndim)) for places, d in pairs):
        whole, size = x.node.shape, x.node.shape[d]
        moved = places - size * sizes.floordiv(places, size)
        moved = sizes.largest(size - sizes.largest(size - moved, 0), 0)  # the axis may be empty
        pieces = (size - moved, moved), (0, size - moved)
        x = concat([views.apply(Slice.along(whole, d, *piece), x) for piece in pieces], d)
    return x


@traced()
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x = lift(a)
    axis = one_axis(axis, x.ndim)
    if operator.index(n) == 0 and x.place:
        x.is_new = True
        return x
    if operator.index(n) and (prepend is not None or append is not None):
        given = (_strong(piece) for piece in (prepend, x, append) if piece is not None)
        edge = resized(x.node.shape, axis, 1)
        x = concat(
            [piece if piece.ndim else views.broadcast_to(piece, edge) for piece in given], axis
        )
    for _ in range(n):
        later, earlier = indexing.cut(x, axis, 1, None), indexing.cut(x, axis, -1)
        x = later != earlier if x.type is BOOL else later - earlier
    return x


def _pairs(given: Any, rank: int) -> Any:
    """A value for each end of each axis."""

    def boxed(thing: Any) -> Any:
        thing = thing.tolist() if isinstance(thing, np.ndarray) else thing
        return list(map(boxed, thing)) if isinstance(thing, Sequence) else {"": thing}

    table = np.broadcast_to(np.array(boxed(given), object), (rank, 2))
    return [[box[""] for box in row] for row in table]


def _mirrored(at: Any, size: Any, mode: str) -> Any:
    """The index that each place of a padded axis reads."""
    if mode == "edge":
        return fn.clip(at, 0, size - 1)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": 2 * size - 2}[mode]
    at = unchecked_remainder(at, period)
    return where(at < size, at, period - at - (mode == "symmetric"))


@traced(gives_arrays=True)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Value:
    x = lift(array)
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise unsupported(f"pad has no mode {mode!r} here")
    widths = [(as_dim(before), as_dim(after)) for before, after in _pairs(pad_width, x.ndim)]
    for width in chain(*widths):
        current().require(sizes.positive_part(-width), "a width cannot be negative")
    fills = _pairs(constant_values, x.ndim)
    axes = [axis for axis, own in enumerate(widths) if own != (0, 0)]
    return views.ordered_like(_padded(x, axes, widths, mode, fills), x) if axes else x


def _padded(
    x: Value, axes: list[int], widths: list[tuple[Dim, Dim]], mode: str, fills: Any
) -> Value:
    if mode != "constant":
        for axis in axes:
            is_stuck = sizes.positive_part(1 - x.node.shape[axis]) * sum(widths[axis])
            current().require(is_stuck, "an empty axis can only be padded with a constant")
        places = [
            _mirrored(fn.counted(size + before + after) - from_dim(before), from_dim(size), mode)
            for size, (before, after) in zip(x.node.shape, widths, strict=True)
        ]
        return picked(x, axes[0], places[axes[0] : axes[-1] + 1])
    if all(pads_in_one_pass(x, fill) for fill in chain(*fills)):
        return zero_padded(x, axes[0], widths[axes[0] : axes[-1] + 1])
    for axis in axes:
        pieces = [x]
        for end, width, fill in zip((0, 2), widths[axis], fills[axis], strict=True):
            if width != 0:
                pieces.insert(end, views.filled(resized(x.node.shape, axis, width), fill, x.type))
        x = concat(pieces, axis)
    return x


def _lower(m: Value, k: Any) -> Value:
    return creation.tri(m.shape[-min(m.ndim, 2)], m.shape[-1], k, BOOL)


@traced()
def tril(m: Any, k: Any = 0) -> Value:
    return where(_lower(lift(m), k), m, astype(0, lift(m).type))


@traced()
def triu(m: Any, k: Any = 0) -> Value:
    return where(_lower(lift(m), k - 1), astype(0, lift(m).type), m)


@traced(views=True)
def diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Value:
    x, shift, positive = lift(a), as_dim(offset), current().shapes.positive_part
    axes = all_axes((axis1, axis2), x.ndim)
    for axis, start in zip(axes, (positive(-shift), positive(shift)), strict=True):
        x = indexing.cut(x, axis, from_dim(start), None)
    others = [d for d in range(x.ndim) if d not in axes]
    shape = (*(x.node.shape[d] for d in others), sizes.minimum(*(x.node.shape[d] for d in axes)))
    return views.apply(Window((*((d,) for d in others), axes), (1,) * len(shape), shape), x)


@traced(views=True)
def diag(v: Any, k: Any = 0) -> Value:
    x = lift(v)
    if x.ndim != 1:
        return diagonal(x, k)
    shift = as_dim(k)
    padded = pad(x, [from_dim(sizes.positive_part(side)) for side in (shift, -shift)])
    result = where(creation.eye(padded.shape[0], k=k, dtype=BOOL), padded, astype(0, x.type))
    result.is_copy = True
    return result


@traced()
def trace(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return fn.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@traced(views=True)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Value:
    x, windows = lift(x), views.as_shape(window_shape)
    axes = [one_axis(d, x.ndim) for d in (range(x.ndim) if axis is None else _listed(axis))]
    if len(axes) != len(windows):
        raise InvalidValueError(located("there must be a window's size for each axis"))
    shape = list(x.node.shape)
    for d, window in zip(axes, windows, strict=True):
        unfit = sizes.positive_part(window - shape[d]) + sizes.positive_part(-window)
        current().require(unfit, "windows of {} do not fit in {}", windows, x.node.shape)
        shape[d] -= window - 1
    spans = tuple((d,) for d in (*range(x.ndim), *axes))
    return views.apply(Window(spans, (1,) * len(spans), (*shape, *windows)), x)


@traced()
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Value:
    x = views.ravel(a) if axis is None else lift(a)
    axis, shape = one_axis(axis or 0, x.ndim), x.node.shape
    if lift(repeats).ndim:
        counts = views.broadcast_to(repeats, shape[axis])
        current().check((counts < 0).node, ValueError, located("a count cannot be negative"))
        total = fn.sum(counts) if isinstance(repeats, Value) else int(np.sum(repeats))
        if not isinstance(repeats, Value) and np.size(repeats) == 1:
            return repeat(x, total, axis)
        owners = fn.searchsorted(fn.cumsum(counts), fn.counted(total), "right")
        return indexing.take(x, owners, axis)
    count = as_dim(repeats)
    spread = views.broadcast_to(expand_dims(x, axis + 1), resized(shape, axis, shape[axis], count))
    return views.reshape(spread, resized(shape, axis, shape[axis] * count))


@traced()
def tile(A: Any, reps: Any) -> Value:
    x, counts = lift(A), views.as_shape(reps)
    x, counts = expand_dims(x, range(len(counts) - x.ndim)), (1,) * (x.ndim - len(counts)) + counts
    pairs = list(zip(counts, x.node.shape, strict=True))
    spread = views.broadcast_to(expand_dims(x, range(0, 2 * x.ndim, 2)), sum(pairs, ()))
    return views.reshape(spread, [count * size for count, size in pairs])
