"""Functions that rearrange a tensor: views, which cost no copy, and `concat`."""

import operator
from collections.abc import Sequence
from typing import Any

from opsmith.errors import AxisError, TraceError
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.primitive_calls import promoted
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, as_dim, lift
from opsmith.ir import sizes
from opsmith.ir.primitives import Rule
from opsmith.ir.sizes import Shape
from opsmith.ir.structural import Concat, Reshape, Slice, Structural, View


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
    node = current().emit(op, (x.node,), x.type)
    return x.through(op, node) if op.aliases else Value(node)


def view(x: Value, sources: Sequence[int | None], shape: Shape | None = None) -> Value:
    """Dimension i of the result is dimension `sources[i]` of x, or is new or broadcast if None."""
    old = x.node.shape
    shape = tuple(1 if s is None else old[s] for s in sources) if shape is None else shape
    sources = tuple(None if s is None or old[s] == 1 else s for s in sources)
    if (step := View(sources, shape)) == View.broadcasting(old, old):
        return x
    node = x.node
    if isinstance(node.op, View):
        sources = tuple(None if s is None else node.op.sources[s] for s in sources)
        node = node.args[0]
    if View(sources, shape) != View.broadcasting(node.shape, node.shape):
        node = current().emit(View(sources, shape), (node,), x.type)
    if isinstance(x.node.op, View) and x.node in (orders := current().eager.orders):
        orders.setdefault(node, ())  # which no longer comes from `x.node`
    return x.through(step, node)


def in_c_order(x: Value) -> Value:
    """Says that a result which comes from `x` does not take its operands' order in memory."""
    current().eager.orders[x.node] = ()
    return x


def ordered_like(result: Value, x: Value) -> Value:
    """Says that it takes the order of `x` in memory. In PyTorch, only if that is channels-last."""
    if result.node is not x.node:
        current().eager.like[result.node] = x.node
    return result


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


@traced(views=True, keeps_arrays=True)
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


@traced(views=slice(None), gives_arrays=True)
def broadcast_arrays(*arrays: Any) -> tuple[Value, ...]:
    _, shape = current().broadcast(tuple(lift(array).node for array in arrays))
    return tuple(broadcast_to(array, shape) if shape else lift(array) for array in arrays)


@traced(views=True, keeps_arrays=True)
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
    source = Value(x.node.args[0]) if isinstance(x.node.op, Reshape) else x
    kept = [d for d, dim in enumerate(source.node.shape) if dim != 1]
    if [source.node.shape[d] for d in kept] == [dim for dim in new if dim != 1]:
        result = view(source, [None if dim == 1 else kept.pop(0) for dim in new])
    else:
        result = apply(Reshape(new), source)
    return result if source is x else x.through(Reshape(new), result.node)


@traced(views=True, needs_dense=True)
def ravel(x: Any, /) -> Value:
    return reshape(x, -1)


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


def filled(shape: Any, fill_value: Any, dtype: Any) -> Value:
    return broadcast_to(astype(fill_value, dtype), shape)


@traced()
def shape(x: Any, /) -> tuple[Any, ...]:
    return lift(x).shape


@traced()
def ndim(x: Any, /) -> int:
    return lift(x).ndim


@traced()
def size(x: Any, /, axis: int | None = None) -> Any:
    return lift(x).size if axis is None else lift(x).shape[axis]
