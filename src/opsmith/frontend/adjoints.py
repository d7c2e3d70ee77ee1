"""The gradients of the operations that are not elementwise."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from opsmith.frontend import views
from opsmith.frontend.conversion import astype, convert
from opsmith.frontend.elementwise import fn
from opsmith.frontend.primitive_calls import where
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64
from opsmith.ir.graph import Node, Shape
from opsmith.ir.sizes import Dim


def _sum(g: Value, axes: Collection[int]) -> Value:
    return fn.sum(g, tuple(axes), keepdims=True) if axes else g


def summed_to(g: Value, shape: Shape) -> Value:
    added = g.ndim - len(shape)
    g = _sum(g, [d for d in range(g.ndim) if d < added or shape[d - added] == 1])
    return views.view(g, range(added, g.ndim))


def _unviewed(node: Node, g: Value) -> Value:
    g = _sum(g, [d for d, source in enumerate(node.attr) if source is None])
    places = {source: d for d, source in enumerate(node.attr)}
    return views.view(g, [places.get(d) for d in range(len(node.args[0].shape))])


def _resized(shape: Shape, axis: int, *middle: Dim) -> Shape:
    return (*shape[:axis], *middle, *shape[axis + 1 :])


def _part(g: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    starts, steps = _resized((0,) * g.ndim, axis, start), _resized((1,) * g.ndim, axis, step)
    return views.rearranged("slice", g, (starts, steps), _resized(g.node.shape, axis, length))


def _padded(g: Value, axis: int, before: Dim, after: Dim) -> Value:
    def zeros(length: Dim) -> list[Value]:
        zero = Value(convert(lift(0), g.type))
        return [views.view(zero, [None] * g.ndim, _resized(g.node.shape, axis, length))] * (
            length != 0
        )

    return (
        views.concat([*zeros(before), g, *zeros(after)], axis) if (before, after) != (0, 0) else g
    )


def _unsliced(node: Node, g: Value) -> Value:
    for axis, (start, step, size) in enumerate(zip(*node.attr, node.args[0].shape, strict=True)):
        count = node.shape[axis]
        if step < 0:
            g = _part(g, axis, count - 1, count, -1)
            start, step = start + (count - 1) * step, -step
        start = sizes.minimum(sizes.positive_part(start), size)  # an empty slice may start anywhere
        if step > 1:
            spread = _padded(views.expand_dims(g, axis + 1), axis + 1, 0, step - 1)
            joined = views.rearranged(
                "reshape", spread, None, _resized(g.node.shape, axis, count * step)
            )
            g = _part(joined, axis, 0, count := sizes.minimum(count * step, size - start))
        g = _padded(g, axis, start, size - start - count)
    return g


def is_rearrangement(node: Node) -> bool:
    return node.op in ("view", "slice", "reshape", "concat") or (
        node.op == "reduce" and node.attr[0] == "add"
    )


def rearranged_back(node: Node, index: int) -> Callable[[Value], Value]:
    shape = node.args[index].shape
    if node.op == "concat":
        start = sum(arg.shape[node.attr] for arg in node.args[:index])
        return lambda g: _part(g, node.attr, start, shape[node.attr])
    if node.op == "reshape":
        return lambda g: views.rearranged("reshape", g, None, shape)
    if node.op == "reduce":
        return lambda g: views.view(g, range(len(shape)), shape)
    return partial(_unviewed if node.op == "view" else _unsliced, node)


def _sums_from_the_end(g: Value, axis: int) -> Value:
    size = g.node.shape[axis]
    return _part(fn.cumsum(_part(g, axis, size - 1, size, -1), axis), axis, size - 1, size, -1)


def _fold_gradient(node: Node, g: Value) -> Value:
    (primitive, axes), x, y = node.attr, Value(node.args[0]), Value(node)
    if primitive in ("minimum", "maximum"):  # ties share it
        hits = (x == y) | (x != x)
        return where(hits, g / _sum(astype(hits, x.type), axes), 0)
    if primitive == "add":
        return _sums_from_the_end(g, axes[0])
    # A product cannot be divided by a factor that is zero. The nth derivative sees the first n.
    zero, ranks = x == 0, lift(1)
    counts = astype(zero, INT64)
    for axis in axes:
        ranks, counts = ranks + fn.cumsum(counts, axis) - counts, _sum(counts, [axis])

    def spread(product: Value) -> Value:
        return g * product if node.op == "reduce" else _sums_from_the_end(g * product, axes[0])

    result = spread(y) / where(zero, 1, x)
    for rank in range(1, current().differentiating + 1):
        others = where(own := zero & (ranks == rank), 1, x)
        product = (
            fn.prod(others, axes, keepdims=True)
            if node.op == "reduce"
            else fn.cumprod(others, axes[0])
        )
        result = where(own, spread(product), result)
    return result


def _matrix(x: Value, split: int) -> Value:
    shape = sizes.product(x.node.shape[:split]), sizes.product(x.node.shape[split:])
    return x if x.node.shape == shape else views.rearranged("reshape", x, None, shape)


def _matmul_gradients(
    node: Node, g: Value, active: Collection[Node]
) -> Iterator[tuple[Node, Value]]:
    a, b = map(Value, node.args)
    if current().on_gpu and a.type is b.type:  # so that these products too are of a half type
        g = Value(convert(g, a.type))
    if a.node in active:
        yield a.node, g @ b.mT
    if b.node not in active:
        return
    if b.ndim > 2 and b.node.op == "view" and set(b.node.attr[:-2]) == {None}:
        # A weight that the whole batch shares: one tall product sums over the batch too.
        weight = Node("view", b.node.args, b.type, b.node.shape[-2:], b.node.attr[-2:])
        yield b.node.args[0], _unviewed(weight, _matrix(a, -1).mT @ _matrix(g, -1))
    else:
        yield b.node, a.mT @ g


def _take_gradient(node: Node, g: Value) -> Value:
    """A product with a matrix that has a one where each index points."""
    source, indices, axis = node.args[0], Value(node.args[1]), node.attr
    size, count = source.shape[axis], indices.ndim
    indices = _matrix(where(indices < 0, indices + from_dim(size), indices), 0)
    ones = astype(views.expand_dims(fn.arange(size), 1) == indices, g.type.real.compute)
    rows = ones @ _matrix(views.moveaxis(g, range(axis, axis + count), range(count)), count)
    shape = (size, *_resized(source.shape, axis))
    return views.moveaxis(
        Value(current().emit("reshape", (rows.node,), rows.type, None, shape)), 0, axis
    )


def backward(node: Node, g: Value, active: Collection[Node]) -> Iterator[tuple[Node, Value]]:
    if node.op == "matmul":
        yield from _matmul_gradients(node, g, active)
    else:
        yield node.args[0], (_take_gradient if node.op == "take" else _fold_gradient)(node, g)
