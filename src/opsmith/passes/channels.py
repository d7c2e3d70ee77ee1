"""Keeps the channels of images last, from one convolution to the next.

PyTorch's operators see a convolution's result through a transpose. This pass sinks it past each
operation that works in any layout, until the next convolution's transpose cancels it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from opsmith.ir import sizes
from opsmith.ir.convolution import Convolution, Windowed
from opsmith.ir.graph import Graph, Node
from opsmith.ir.indexed import Scatter
from opsmith.ir.operation import Op
from opsmith.ir.primitives import Elementwise
from opsmith.ir.sizes import Shape
from opsmith.ir.structural import Concat, Fold, Reshape, Slice, Take, View, Window

Order = tuple[int, ...]  # a tensor's dimensions, as they lie in memory


def _picked(items: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[d] for d in order)


def _viewed(node: Node, sources: Sequence[int | None], shape: Shape) -> Node:
    if isinstance(node.op, View):
        sources = [None if d is None else node.op.sources[d] for d in sources]
        node = node.args[0]
    view = View(tuple(None if d is None or node.shape[d] == 1 else d for d in sources), shape)
    if view == View.broadcasting(node.shape, node.shape):
        return node
    return Node.of(view, (node,), node.dtype, node.location)


def _in_order(node: Node, order: Order) -> Node:
    """`node`, transposed into `order`. It may have fewer dimensions, as in a broadcast."""
    added = len(order) - len(node.shape)
    sources = [d - added if d >= added else None for d in order]
    return (
        _viewed(node, sources, _picked((*[1] * added, *node.shape), order)) if node.shape else node
    )


def _order_after_reshape(old: Shape, new: Shape, order: Order) -> Order | None:
    """None if the reshape merges dimensions that are not adjacent in memory."""
    olds, news = ([d for d, n in enumerate(shape) if n != 1] for shape in (old, new))
    ranks = {d: k for k, d in enumerate(d for d in order if d in olds)}
    places: dict[int, int] = {}
    while olds and news:
        counts = ((i, j) for i in range(1, len(olds) + 1) for j in range(1, len(news) + 1))
        i, j = next(
            (
                (i, j)
                for i, j in counts
                if sizes.product(_picked(old, olds[:i])) == sizes.product(_picked(new, news[:j]))
            ),
            (len(olds), len(news)),
        )
        if [ranks[d] for d in olds[:i]] != list(range(ranks[olds[0]], ranks[olds[0]] + i)):
            return None
        places |= dict.fromkeys(news[:j], ranks[olds[0]])
        del olds[:i], news[:j]
    return tuple(sorted(range(len(new)), key=lambda d: places.get(d, -1)))


def _with_axis_split(order: Order, axis: int, count: int) -> Order:
    """`order`, with `count` dimensions in place of `axis`."""
    parts = (range(d, d + count) if d == axis else [d + (count - 1) * (d > axis)] for d in order)
    return tuple(d for part in parts for d in part)


def _moved(node: Node, args: Sequence[Node], order: Order) -> tuple[Op, list[Node], Order] | None:
    """The same operation on operands in this order, and the order of its result."""
    op, place = node.op, order.index
    match op:
        case Elementwise():
            return op, [_in_order(arg, order) for arg in args], order
        case Concat(axis):
            return Concat(place(axis)), [_in_order(arg, order) for arg in args], order
        case Fold() if not op.finds_first:
            return (
                replace(op, axes=tuple(sorted(map(place, op.axes)))),
                [_in_order(args[0], order)],
                order,
            )
        case Slice(starts, steps, shape):
            return (
                Slice(*(_picked(x, order) for x in (starts, steps, shape))),
                [_in_order(args[0], order)],
                order,
            )
        case Window(spans, steps, shape) if {*map(len, spans)} == {1}:
            new = tuple(sorted(range(len(shape)), key=lambda d: place(spans[d][0])))
            spans = tuple((place(spans[d][0]),) for d in new)
            return (
                Window(spans, _picked(steps, new), _picked(shape, new)),
                [_in_order(args[0], order)],
                new,
            )
        case Reshape(shape):
            # If it must copy, the channels can still stay last.
            for own in (order, (*sorted(order[:-1]), order[-1])):
                if found := _order_after_reshape(args[0].shape, shape, own):
                    return Reshape(_picked(shape, found)), [_in_order(args[0], own)], found
        case Take(axis):
            new = _with_axis_split(order, axis, len(args[1].shape))
            return Take(place(axis)), [_in_order(args[0], order), args[1]], new
        case Scatter(axis):
            values = _in_order(args[2], _with_axis_split(order, axis, len(args[1].shape)))
            return (
                replace(op, axis=place(axis)),
                [_in_order(args[0], order), args[1], values],
                order,
            )
    return None


def _order_through(view: View, order: Order) -> Order:
    """A view's order. A new dimension goes after the one before it, or else first."""
    places = [-1]
    for source in view.sources:
        places.append(places[-1] if source is None else order.index(source))
    return tuple(sorted(range(len(view.sources)), key=lambda d: places[d + 1]))


def _is_image(view: View, source: Node) -> bool:
    """Whether it moves the last dimension to the second place, and that means channels. It may
    add dimensions after the others."""
    rank = len(source.shape)
    expected = (0, rank - 1, *range(1, rank - 1))
    if rank < 3 or view.shape[:rank] != _picked(source.shape, expected):
        return False
    while rank == 3 and isinstance(source.op, Elementwise):  # or any `.mT` would look like one
        source = source.args[0]
    pairs = zip_longest(view.sources, expected)
    return all(d in (None, e) for d, e in pairs) and (
        rank > 3 or isinstance(source.op, Convolution)
    )


def keep_channels_last(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Windowed) for node in graph.nodes()):
        return graph
    orders: dict[Node, Order] = {}  # of the new nodes that are transposes

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(view := node.op, View):
            result = _viewed(args[0], view.sources, view.shape)
            if args[0] in orders:
                order = _order_through(view, orders[args[0]])
            else:
                order = (0, *range(2, len(view.shape)), 1) if _is_image(view, args[0]) else ()
        else:
            rank = len(node.shape)
            given = [
                orders[x]
                for x in args
                if x in orders and (len(x.shape) == rank or not isinstance(view, Elementwise))
            ]
            if isinstance(view, Scatter) and args[0] not in orders and args[2] in orders:
                count = len(args[1].shape)
                narrowed = (
                    d - (count - 1) * (d > view.axis)
                    for d in orders[args[2]]
                    if not view.axis < d < view.axis + count
                )
                given = [tuple(narrowed)] if count else []
            elif isinstance(view, Take | Scatter):
                given = given[: args[0] in orders]
            if not given or not (found := _moved(node, args, given[0])):
                return node.with_args(args)
            op, operands, order = found
            moved = Node(op, tuple(operands), node.dtype, _picked(node.shape, order), node.location)
            result = _viewed(moved, list(map(order.index, range(rank))), node.shape)
        if isinstance(result.op, View) and order != tuple(sorted(order)):
            orders[result] = order
        return result

    return graph.rewrite(rule)
