"""Functions that rearrange a tensor: views, which cost no copy, and `concat` and `take`."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsmith.errors import AxisError, BoundsError, TraceError
from opsmith.frontend.conversion import astype, convert
from opsmith.frontend.primitive_calls import promoted, where
from opsmith.frontend.trace import current, located
from opsmith.frontend.value import FUNCTIONS, Value, as_dim, from_dim, lift, traced
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64, UINT64
from opsmith.ir.leaves import Const, SizeValue
from opsmith.ir.primitives import Rule
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Concat, Reshape, Slice, Structural, Take, View


def one_axis(axis: Any, rank: int) -> int:
    axis = operator.index(axis)
    if not -rank <= axis < rank:
        raise AxisError(located(f"axis {axis} is out of bounds for {rank} dimensions"))
    return int(axis) % rank


def all_axes(axis: Any, rank: int) -> tuple[int, ...]:
    listed = range(rank) if axis is None else axis if isinstance(axis, Sequence) else (axis,)
    axes = tuple(one_axis(item, rank) for item in listed)
    if len(set(axes)) != len(axes):
        raise AxisError(located(f"an axis is repeated in {axis}"))
    return axes


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_dim, shape if isinstance(shape, Sequence) else (shape,)))


def apply(op: Structural, x: Value) -> Value:
    return Value(current().emit(op, (x.node,), x.type))


def view(x: Value, sources: Sequence[int | None], shape: Shape | None = None) -> Value:
    """Dimension i of the result is dimension `sources[i]` of x, or is new or broadcast if None."""
    old = x.node.shape
    shape = tuple(1 if s is None else old[s] for s in sources) if shape is None else shape
    sources = tuple(None if s is None or old[s] == 1 else s for s in sources)
    if isinstance(x.node.op, View):
        sources = tuple(None if s is None else x.node.op.sources[s] for s in sources)
        x = Value(x.node.args[0])
    same = tuple(None if dim == 1 else d for d, dim in enumerate(x.node.shape))
    return x if (shape, sources) == (x.node.shape, same) else apply(View(sources, shape), x)


def in_c_order(x: Value) -> Value:
    """Says that a result which comes from `x` does not take its operands' order in memory."""
    current().in_c_order.add(x.node)
    return x


@traced("transpose", views=True)
def permute_dims(x: Any, /, axes: Any = None) -> Value:
    x = lift(x)
    order = all_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise AxisError(located(f"axes {axes} are not a permutation of {x.ndim} dimensions"))
    return view(x, order[::-1] if axes is None else order)


@traced(views=True)
def swapaxes(x: Any, /, axis1: int, axis2: int) -> Value:
    order = list(range(lift(x).ndim))
    a, b = one_axis(axis1, len(order)), one_axis(axis2, len(order))
    order[a], order[b] = b, a
    return view(lift(x), order)


@traced(views=True)
def matrix_transpose(x: Any, /) -> Value:
    return swapaxes(x, -1, -2)


@traced(views=True)
def moveaxis(x: Any, /, source: Any, destination: Any) -> Value:
    rank = lift(x).ndim
    moved = dict(zip(all_axes(destination, rank), all_axes(source, rank), strict=True))
    others = (d for d in range(rank) if d not in moved.values())
    return view(lift(x), [moved[d] if d in moved else next(others) for d in range(rank)])


@traced(views=True)
def expand_dims(x: Any, /, axis: Any = 0) -> Value:
    rank = lift(x).ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = all_axes(axis, rank), iter(range(rank))
    return view(lift(x), [None if d in new else next(old) for d in range(rank)])


@traced(views=True)
def squeeze(x: Any, /, axis: Any = None) -> Value:
    x, trace = lift(x), current()
    axes = all_axes(axis, x.ndim)
    if axis is None:
        axes = tuple(d for d in axes if trace.shapes.is_zero(x.node.shape[d] - 1))
    for d in () if axis is None else axes:
        trace.match(x.node.shape[d], 1, "cannot squeeze dimension {} of {}", d, x.node.shape)
    return view(x, [d for d in range(x.ndim) if d not in axes])


@traced(views=True)
def broadcast_to(x: Any, /, shape: Any) -> Value:
    x, shape, trace = lift(x), as_shape(shape), current()
    problem = ("cannot broadcast {} to {}", x.node.shape, shape)
    added = len(shape) - x.ndim
    if added < 0:
        raise trace.mismatch(*problem)
    sources: list[int | None] = [None] * added
    for d, (dim, wanted) in enumerate(zip(x.node.shape, shape[added:], strict=True)):
        stretches = trace.stretches(dim, wanted, *problem)
        sources.append(None if stretches else d)
        if not stretches:
            trace.match(dim, wanted, *problem)
    for dim in shape:
        trace.require(sizes.positive_part(-dim), "{} has a negative size", shape)
    return view(x, sources, shape)


@traced()
def broadcast_arrays(*arrays: Any) -> tuple[Value, ...]:
    _, shape = current().broadcast(tuple(lift(array).node for array in arrays))
    return tuple(broadcast_to(array, shape) if shape else lift(array) for array in arrays)


@traced(views=True)
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Value:
    x, new, trace = lift(x), as_shape(shape), current()
    problem = ("cannot reshape {} into {}", x.node.shape, new)
    total, known = sizes.product(x.node.shape), [dim for dim in new if dim != -1]
    if len(new) - len(known) > 1 or (len(known) < len(new) and 0 in known):
        raise trace.mismatch(*problem)
    for dim in known:
        trace.require(sizes.positive_part(-dim), *problem)
    new = tuple(sizes.floordiv(total, sizes.product(known)) if dim == -1 else dim for dim in new)
    trace.match(total, sizes.product(new), *problem)
    if isinstance(x.node.op, Reshape):
        x = Value(x.node.args[0])
    kept = [d for d, dim in enumerate(x.node.shape) if dim != 1]
    if [x.node.shape[d] for d in kept] == [dim for dim in new if dim != 1]:
        return view(x, [None if dim == 1 else kept.pop(0) for dim in new])
    return apply(Reshape(new), x)


@traced(views=True)
def ravel(x: Any, /) -> Value:
    return reshape(x, -1)


FUNCTIONS["flatten"] = ravel  # which copies


def _wrapped(index: Dim, size: Dim) -> Dim:
    return index + size * sizes.minimum(1, sizes.positive_part(-index))


def _slice(part: slice, size: Dim) -> tuple[Dim, int, Dim]:
    """The start, step and length."""
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise TraceError(located("a slice's step cannot be zero"))
    start, stop = (
        None if v is None else _wrapped(as_dim(v), size) for v in (part.start, part.stop)
    )
    if step > 0:
        first = 0 if start is None else sizes.positive_part(start)
        span = (size if stop is None else sizes.minimum(stop, size)) - first
    else:
        first = size - 1 if start is None else sizes.minimum(start, size - 1)
        span = first - (-1 if stop is None else sizes.maximum(stop, -1))
    return first, step, sizes.floordiv(sizes.positive_part(span) + (abs(step) - 1), abs(step))


def _is_tensor(index: Any) -> bool:
    if isinstance(index, Value):
        return not isinstance(index.node.op, SizeValue | Const) or index.type.kind == "b"
    return isinstance(index, list | bool) or np.ndim(index) > 0


@traced(views=True)
def getitem(x: Value, key: Any, /) -> Value:
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, item in enumerate(items) if item is ...]
    missing = x.ndim - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(dots) > 1:
        raise BoundsError(located(f"too many indices for {x.ndim} dimensions"))
    at = dots[0] if dots else len(items)
    picks = [i for i, item in enumerate(items) if not isinstance(item, slice | None) and i != at]
    items[at : at + 1] = [slice(None)] * missing

    parts: list[tuple[Dim, int, Dim]] = []
    sources: list[int | None] = []
    tensors = []
    for item in items:
        size = 1 if item is None else x.node.shape[len(parts)]
        if item is None:
            sources.append(None)
        elif isinstance(item, slice) or _is_tensor(item):
            tensors += [] if isinstance(item, slice) else [(len(sources), item)]
            sources.append(len(parts))
            parts.append(_slice(item if isinstance(item, slice) else slice(None), size))
        else:
            index = as_dim(item)
            outside = sizes.positive_part(index + 1 - size) + sizes.positive_part(-index - size)
            message = "index {} is out of bounds for dimension {} of {}"
            current().require(outside, message, index, len(parts), x.node.shape, kind=BoundsError)
            parts.append((_wrapped(index, size), 1, 1))
    starts, steps, shape = zip(*parts, strict=True) if parts else ((), (), ())
    if shape != x.node.shape or any(start != 0 for start in starts) or set(steps) - {1}:
        x = apply(Slice(starts, steps, shape), x)
    x = view(x, sources)
    if not tensors:
        return x
    if len(tensors) > 1:
        raise TraceError(located("only one index may be a tensor"))
    ((axis, indices),) = tensors
    result, count = take(x, indices, axis=axis), lift(indices).ndim
    # NumPy puts the indexed dimensions first if a slice lies between the indices.
    apart = picks != list(range(picks[0], picks[-1] + 1))
    return moveaxis(result, range(axis, axis + count), range(count)) if apart else result


@traced(views=True)
def flip(x: Any, /, axis: Any = None) -> Value:
    axes = all_axes(axis, lift(x).ndim)
    return getitem(
        lift(x), tuple(slice(None, None, -1 if d in axes else 1) for d in range(lift(x).ndim))
    )


@traced(views=True)
def split(x: Any, indices_or_sections: Any, /, axis: int = 0) -> list[Value]:
    x, cuts = lift(x), indices_or_sections
    axis = one_axis(axis, x.ndim)
    if not isinstance(cuts, Sequence):
        size, count = x.node.shape[axis], operator.index(cuts)
        part = sizes.floordiv(size, count)
        current().match(size, part * count, "cannot split {} into {} parts", x.node.shape, count)
        return [apply(Slice.along(x.node.shape, axis, i * part, part), x) for i in range(count)]
    ends = zip((None, *cuts), (*cuts, None), strict=True)
    return [getitem(x, (*[slice(None)] * axis, slice(*pair))) for pair in ends]


@traced(views=True)
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Value, ...]:
    first = moveaxis(x, axis, 0)
    return tuple(getitem(first, i) for i in range(len(first)))


@traced("concatenate")
def concat(arrays: Any, /, axis: int | None = 0) -> Value:
    if not len(arrays):
        raise TraceError(located("there is nothing to concatenate"))
    pieces = promoted(Rule.COMMON, *(map(ravel, arrays) if axis is None else arrays))
    first, trace = pieces[0].node.shape, current()
    axis = one_axis(axis or 0, len(first))
    for piece in pieces:
        problem = ("cannot concatenate {} and {} along axis {}", first, piece.node.shape, axis)
        if piece.ndim != len(first):
            raise trace.mismatch(*problem)
        for d in set(range(len(first))) - {axis}:
            trace.match(first[d], piece.node.shape[d], *problem)
    shape = Concat(axis).result_shape(*(piece.node.shape for piece in pieces))
    if trace.on_gpu:
        pieces = [_alike(piece, first, axis) for piece in pieces]
    return Value(trace.emit(Concat(axis), tuple(p.node for p in pieces), pieces[0].type, shape))


def _alike(piece: Value, shape: Shape, axis: int) -> Value:
    """Halves such as `x[:64]` and `x[64:]` share one kernel if their lengths are one expression."""
    known, own = current().shapes, piece.node.shape[axis]
    related = not set(sizes.symbols(own)).isdisjoint(sizes.symbols(shape[axis]))
    if own == shape[axis] or not related or known.example(own - shape[axis]) != 0:
        return piece
    known.assume_equal(own, shape[axis])
    return apply(Slice.along(shape, axis, 0, shape[axis]), piece)


@traced()
def stack(arrays: Any, /, axis: int = 0) -> Value:
    return concat([expand_dims(array, axis) for array in arrays], axis)


@traced()
def take(x: Any, indices: Any, /, axis: int | None = None) -> Value:
    if current().elementwise:
        raise TraceError(located("an elementwise body cannot index; use @ops.compile"))
    x, indices = ravel(x) if axis is None else lift(x), lift(indices)
    if not indices.type.is_integer:
        raise TraceError(
            located(f"indices must be integers, not {indices.type}; a mask has no fixed size")
        )
    if indices.type is UINT64:  # a huge index must not wrap round to a valid negative one
        indices = where(indices > 2**62, 2**62, indices)
    axis, old = one_axis(axis or 0, x.ndim), x.node.shape
    trace, indices = current(), Value(convert(indices, INT64))
    if trace.is_conditional():  # the kernel runs whichever way the branch goes
        size = from_dim(old[axis])
        outside = (indices < -size) | (indices >= size)
        trace.check(outside.node, BoundsError, located("an index is out of bounds"))
        if trace.shapes.is_zero(old[axis]):
            return broadcast_to(astype(0, x.type), Take(axis).result_shape(old, indices.node.shape))
        indices = where(outside, 0, indices)
    return Value(trace.emit(Take(axis), (x.node, indices.node), x.type))


def checked_index(index: Value, size: Any) -> Value:
    """An index from 0 up. One that is out of range makes the call fail."""
    index = astype(index, INT64)
    current().check(
        ((index < -size) | (index >= size)).node, BoundsError, "an index is out of bounds"
    )
    return where(index < 0, index + size, index)


def not_negative(index: Value) -> Value:
    """For operations that do not count from the end: a negative index becomes one out of range."""
    return where(index < 0, 2**62, astype(index, INT64))


@traced()
def full_like(x: Any, /, fill_value: Any, dtype: Any = None) -> Value:
    return broadcast_to(
        astype(fill_value, lift(x).type if dtype is None else dtype), lift(x).node.shape
    )


@traced()
def zeros_like(x: Any, /, dtype: Any = None) -> Value:
    return full_like(x, 0, dtype)


@traced()
def ones_like(x: Any, /, dtype: Any = None) -> Value:
    return full_like(x, 1, dtype)


@traced()
def copy(x: Any, /) -> Value:
    return lift(x)


@traced()
def shape(x: Any, /) -> tuple[Any, ...]:
    return lift(x).shape


@traced()
def ndim(x: Any, /) -> int:
    return lift(x).ndim
