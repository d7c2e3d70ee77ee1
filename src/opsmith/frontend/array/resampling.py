"""Each new position along an axis reads a few old ones, as in resizing, pooling and padding."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.sparse import Combine, SparseProduct
from opsmith.ir.structural import beneath

_UNROLLED = 4  # taps, up to which each is a gather of its own where there is no sparse product


class Taps(NamedTuple):
    """For each new position of an axis, a row of old ones."""

    sources: Value
    weights: Any = 1  # they broadcast to the sources
    has_gaps: bool = False  # some sources may be out of range, and are then left out


def has_sparse_product(x: Value) -> bool:
    """A GPU gathers as fast as it reads, and a microcontroller has no scratch memory."""
    return not (current().on_gpu or current().is_bare) and x.type.kind != "c"


def sparse_product(
    x: Value,
    axis: int,
    counts: Shape,
    matrices: Sequence[tuple[Value, Value, Any]],
    combine: Combine = Combine.SUM,
) -> Value:
    """Each matrix is targets, sources and weights, which broadcast together."""
    operands = [x.node]
    for targets, sources, weights in matrices:
        weights = fn.stop_gradient(astype(weights, x.type.compute))
        tables = astype(targets, INT64), astype(sources, INT64), weights
        operands += (own.node for own in views.broadcast_arrays(*tables[: combine.table_count]))
    op, dtype = SparseProduct(axis, counts, combine), INT64 if combine is Combine.ARGMAX else x.type
    return Value(current().emit(op, tuple(operands), dtype))


def _joined(outer: Taps, inner: Taps, outer_size: Dim, inner_size: Dim) -> Taps:
    """Two axes' taps, for one axis that stands for both."""

    def spread(x: Any, own: Taps, sources: Any) -> Value:
        return views.view(views.broadcast_to(x, own.sources.shape), sources)

    (rows, weights), (cols, factors) = (
        (spread(own.sources, own, sources), spread(own.weights, own, sources))
        for own, sources in ((outer, (0, None, 1, None)), (inner, (None, 0, None, 1)))
    )
    is_inside = (rows >= 0) & (rows < from_dim(outer_size))
    is_inside = is_inside & (cols >= 0) & (cols < from_dim(inner_size))
    places = fn.where(is_inside, rows * from_dim(inner_size) + cols, -1)
    shape = sizes.product(places.node.shape[:2]), sizes.product(places.node.shape[2:])
    return Taps(views.reshape(places, shape), views.reshape(weights * factors, shape), True)


def _gathered(x: Value, axis: int, taps: Taps, combine: Combine) -> Value:
    """Along one axis, by gathers."""
    sources, after = taps.sources, range(axis + 1 - x.ndim, 0)
    if combine is Combine.COPY:
        return indexing.take(x, sources[:, 0], axis)
    size, weights = from_dim(x.node.shape[axis]), views.broadcast_to(taps.weights, sources.shape)

    def terms(at: Value, weight: Value) -> Any:
        inside = fn.clip(at, 0, size - 1) if taps.has_gaps else at
        found = indexing.take(x, inside, axis)
        found = found * views.expand_dims(weight, after) if combine is Combine.SUM else found
        return (
            fn.where(views.expand_dims(inside == at, after), found, 0) if taps.has_gaps else found
        )

    if isinstance(count := sources.node.shape[1], int) and count <= _UNROLLED:
        total = reduce(fn.add, (terms(sources[:, k], weights[:, k]) for k in range(count)))
    else:
        total = fn.sum(terms(sources, weights), axis + 1)
    return lift(
        total if combine is Combine.SUM else total / views.expand_dims(weights[:, 0], after)
    )


def resampled(x: Value, axis: int, taps: Sequence[Taps], combine: Combine = Combine.SUM) -> Value:
    """Along `axis` and those after it. A maximum needs `has_sparse_product`."""
    if not has_sparse_product(x):
        own = x if combine is Combine.COPY else astype(x, x.type.compute)
        for d, each in reversed(list(enumerate(taps, axis))):
            own = _gathered(own, d, each, combine)
        return astype(own, x.type)
    old, counts = x.node.shape, tuple(own.sources.node.shape[0] for own in taps)
    if len(taps) > 2:
        first = _joined(taps[0], taps[1], *old[axis : axis + 2])
        x = views.reshape(x, (*old[:axis], old[axis] * old[axis + 1], *old[axis + 2 :]))
        result = resampled(x, axis, [first, *taps[2:]], combine)
        return views.reshape(result, (*old[:axis], *counts, *old[axis + len(taps) :]))
    targets = (views.expand_dims(fn.counted(count), 1) for count in counts)
    matrices = [(own, *each[:2]) for own, each in zip(targets, taps, strict=True)]
    return sparse_product(x, axis, counts, matrices, combine)


def picked(x: Value, axis: int, places: Sequence[Value]) -> Value:
    """A vector of old positions for each axis from `axis` on."""
    if len(places) > 3:  # the joined axes' tables would be as large as the tensor
        return picked(picked(x, axis + len(places) - 2, places[-2:]), axis, places[:-2])
    taps = [Taps(views.expand_dims(at, 1)) for at in places]
    return resampled(x, axis, taps, Combine.COPY) if taps else x


def pads_in_one_pass(x: Value, fill: Any) -> bool:
    """Whether to pad by `zero_padded`. A kernel that computes `x` can store it inside its padding,
    but filling the ends of each row takes two more passes."""
    is_zero = repr(lift(fill).node.number) in ("0", "0.0", "False")
    return is_zero and has_sparse_product(x) and not beneath(x.node).args


def zero_padded(x: Value, axis: int, widths: Sequence[tuple[Dim, Dim]]) -> Value:
    """A negative width crops."""
    places = [
        fn.counted(sizes.positive_part(size + before + after)) - from_dim(before)
        for size, (before, after) in zip(x.node.shape[axis:], widths, strict=False)
    ]
    return picked(x, axis, places)
