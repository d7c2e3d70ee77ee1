"""Gathers, scatters and sorts."""

from collections.abc import Callable

from opsmith.frameworks.onnx.operands import (
    choice,
    dim,
    sizes_or_none,
)
from opsmith.frameworks.onnx.table import row
from opsmith.frontend.array import indexing, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.windows import padded, part
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.primitive_calls import unchecked_quotient, unchecked_remainder
from opsmith.frontend.tracing.trace import current, refusal
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT64, INT64
from opsmith.ir.primitives import ADD, MAXIMUM, MINIMUM, MULTIPLY
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import resized
from opsmith.library.aten import (
    indexed,
)
from opsmith.library.aten import views as aten_views
from opsmith.library.aten.common import (
    at_least,
    counted,
    same_shape,
)

_REDUCTIONS = {"none": None, "add": ADD, "mul": MULTIPLY, "max": MAXIMUM, "min": MINIMUM}


@row("Gather", moves=True)
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    """A few known indices make slices, so that the arithmetic on shapes sees through them."""
    axis, known = views.one_axis(axis, x.ndim), sizes_or_none(indices)
    if not known or (len(known) > 1 and sizes_or_none(x) is None):
        return indexing.take(x, indices, axis)
    rows = [part(x, axis, aten_views.position(x, axis, from_dim(k)), 1) for k in known]
    joined = views.concat(rows, axis) if len(rows) > 1 else rows[0]
    return views.reshape(joined, resized(x.node.shape, axis, *indices.node.shape))


def _reduced(scatter: Callable[..., Value], x: Value, updates: Value, reduction: str) -> Value:
    """`scatter` takes a base, updates and a primitive. A mean counts the old element too."""
    if reduction != "mean":
        return scatter(x, updates, choice("reduction", reduction, _REDUCTIONS))
    dtype = FLOAT64 if x.type.kind == "f" else INT64
    total = scatter(astype(x, dtype), astype(updates, dtype), ADD)
    counts = scatter(*(views.filled(own.node.shape, 1, dtype) for own in (x, updates)), ADD)
    return astype(total / counts if dtype is FLOAT64 else unchecked_quotient(total, counts), x.type)


def _from_start(indices: Value, size: Dim) -> Value:
    """Those that are out of range stay so."""
    indices = astype(indices, INT64)
    return fn.where(indices < 0, indices + from_dim(size), indices)


@row("GatherElements", moves=True)
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexed.gather(x, axis, _from_start(indices, x.node.shape[axis]))


@row("ScatterElements", "Scatter")
def _scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    places = _from_start(indices, x.node.shape[axis])
    return _reduced(
        lambda base, *rest: indexed.scattered(base, axis, places, *rest), x, updates, reduction
    )


def _joined(x: Value, indices: Value, batch: int) -> tuple[Value, Value]:
    """`x` with the indexed axes as one, and each tuple of indices as an index into that."""
    if not isinstance(count := indices.node.shape[-1], int) or batch + count > x.ndim:
        raise refusal(f"indices of {indices.node.shape} do not suit {x.node.shape}")
    for a, b in zip(x.node.shape[:batch], indices.node.shape, strict=False):
        current().match(a, b, "the batches of {} and {} differ", x.node.shape, indices.node.shape)
    rank, places = indices.ndim - 1, views.filled(indices.node.shape[:-1], 0, INT64)
    for d, size in enumerate(x.shape[: batch + count]):
        own = counted(x.node.shape[d], rank - 1 - d) if d < batch else indices[..., d - batch]
        places = places * size + (own if d < batch else indexing.checked_index(own, size))
    shape = x.node.shape
    return views.reshape(
        x, (sizes.product(shape[: batch + count]), *shape[batch + count :])
    ), places


@row("GatherND", moves=True)
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.take(*_joined(x, indices, batch_dims), 0)


@row("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    flat, places = _joined(x, indices, 0)
    same_shape(updates, (*places.node.shape, *flat.node.shape[1:]), "updates")
    found = _reduced(
        lambda base, new, how: writes.scattered(base, places, new, 0, how), flat, updates, reduction
    )
    return views.reshape(found, x.node.shape)


@row("TensorScatter")
def _write_cache(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = views.one_axis(axis, cache.ndim)
    places = counted(update.node.shape[axis], cache.ndim - 1 - axis)
    if starts is not None:
        places = places + views.expand_dims(starts, range(1, cache.ndim))
    if choice("mode", mode, {"linear": False, "circular": True}):
        places = unchecked_remainder(places, cache.shape[axis])
    return indexed.scattered(cache, axis, views.broadcast_to(places, update.shape), update, None)


@row("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    at_least([count := dim(depth, 0)], 0, "depth")
    is_hot = _from_start(indices, count)[..., None] == counted(count)
    return views.moveaxis(fn.where(is_hot, values[1], values[0]), -1, axis)


@row("ReverseSequence")
def _reverse(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    steps = counted(x.node.shape[time_axis], x.ndim - 1 - time_axis)
    ends = views.expand_dims(lengths, range(1, x.ndim - batch_axis))
    places = fn.where(steps < ends, ends - 1 - steps, steps)
    return indexed.gather(x, time_axis, views.broadcast_to(places, x.shape))


@row("NonZero")
def _nonzero(x: Value) -> Value:
    return views.matrix_transpose(indexed.nonzero(x))


@row("Compress")
def _compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return indexing.take(x, indexing.positions(condition), axis)


@row("TopK")
def _top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    return indexed.topk(x, from_dim(dim(k, 0)), axis, bool(largest), True)


@row("Unique")
def _unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    first = views.ravel(x) if axis is None else views.moveaxis(x, axis, 0)
    count, *rest = first.node.shape
    if not isinstance(width := sizes.product(rest), int):
        raise refusal("the slices that it compares must have a fixed size")
    rows, order = views.reshape(first, (count, width)), counted(count)
    for column in reversed(range(width)):  # stable sorts, from the last key to the first
        order = order[fn.argsort(rows[:, column][order])]
    ranked, steps = rows[order], counted(count)
    is_new = (steps == 0) | fn.any(ranked != ranked[fn.maximum(steps - 1, 0)], 1)
    starts = indexing.positions(is_new)
    ends = padded(starts, 0, 0, 1, from_dim(count))[1:]
    indices, counts = order[starts], part(ends, 0, 0, starts.node.shape[0]) - starts
    inverse = writes.scattered(order, order, fn.cumsum(astype(is_new, INT64)) - 1, 0)
    if not sorted:
        by_first = fn.argsort(indices)
        indices, counts, inverse = (
            indices[by_first],
            counts[by_first],
            fn.argsort(by_first)[inverse],
        )
    return indexing.take(x, indices, axis), indices, inverse, counts
