"""Computes each tensor in the order that it lies in memory.

An operand in another order than C's is a transpose of one in C order, and PyTorch's operators see a
convolution's channels-last result through one. This pass sinks each transpose past the operations
that work in any order, until a result's own, or the next convolution's, cancels it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from opsmith.ir.convolution import Convolution, Windowed
from opsmith.ir.graph import Graph, Node
from opsmith.ir.indexed import AlongAxis, Scatter, Sort, TakeAlong, Update
from opsmith.ir.operation import Op
from opsmith.ir.orders import Order, channels_last, is_c_order, order_after_reshape, picked
from opsmith.ir.primitives import Elementwise
from opsmith.ir.sizes import Shape
from opsmith.ir.sparse import Combine, SparseProduct
from opsmith.ir.structural import Concat, Fold, Reduce, Reshape, Slice, Take, View, Window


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
        _viewed(node, sources, picked((*[1] * added, *node.shape), order)) if node.shape else node
    )


def _as_output(node: Node, order: Order) -> Node:
    """`node`, transposed into `order`. A reshape that has to copy then copies in that order."""
    if isinstance(node.op, Reshape) and (
        own := order_after_reshape(node.shape, node.args[0].shape, order)
    ):
        source = _in_order(node.args[0], own)
        return Node.of(Reshape(picked(node.shape, order)), (source,), node.dtype, node.location)
    return _in_order(node, order)


def _with_axis_split(order: Order, axis: int, count: int) -> Order:
    """`order`, with `count` dimensions in place of `axis`."""
    parts = (range(d, d + count) if d == axis else [d + (count - 1) * (d > axis)] for d in order)
    return tuple(d for part in parts for d in part)


def _sliced_in(op: Slice, order: Order) -> Slice:
    return Slice(*(picked(x, order) for x in (op.starts, op.steps, op.shape)))


def _outer_axes(op: Reduce, order: Order) -> tuple[int, ...]:
    """In `order`, those of its axes that kept ones now part from the innermost. That happens to a
    group norm of channels-last images."""
    *outer, inner = sorted(map(order.index, op.axes)) or [0]
    were_adjacent = max(op.axes, default=0) - min(op.axes, default=0) == len(outer)
    return tuple(outer) * (were_adjacent and inner == len(order) - 1 and inner - 1 not in outer)


def _with_units_joined(op: SparseProduct, shape: Shape, order: Order) -> Order:
    """If one of its two axes has a single element, that may as well lie beside the other."""
    axes = [*range(op.axis, op.end)]
    long = [d for d in axes if shape[d] != 1]
    if len(long) != 1:
        return order
    return tuple(e for d in order for e in (axes if d in long else [d] * (d not in axes)))


def _moved(node: Node, args: Sequence[Node], order: Order) -> tuple[Op, list[Node], Order] | None:
    """The same operation on operands in this order, and the order of its result."""
    op, place = node.op, order.index
    match op:
        case Elementwise():
            return op, [_in_order(arg, order) for arg in args], order
        case Concat(axis):
            return Concat(place(axis)), [_in_order(arg, order) for arg in args], order
        case Reduce(finds_first=False) if outer := _outer_axes(op, order):
            # In one step, it would read short runs that lie far apart.
            source = _in_order(args[0], order)
            partial = Node.of(replace(op, axes=outer), (source,), node.dtype, node.location)
            return replace(op, axes=(len(order) - 1,)), [partial], order
        case Fold() if not op.finds_first or len(op.axes) == 1:
            return (
                replace(op, axes=tuple(sorted(map(place, op.axes)))),
                [_in_order(args[0], order)],
                order,
            )
        case Slice():
            return _sliced_in(op, order), [_in_order(args[0], order)], order
        case Update(part):
            return Update(_sliced_in(part, order)), [_in_order(arg, order) for arg in args], order
        case SparseProduct(axis) if place(op.end - 1) == place(axis) + len(op.counts) - 1:
            return replace(op, axis=place(axis)), [_in_order(args[0], order), *args[1:]], order
        case SparseProduct(axis, (rows, cols), combine) if (
            place(axis) == place(axis + 1) + 1 and combine is not Combine.ARGMAX
        ):
            first, second = op.matrices(args)
            swapped = SparseProduct(place(axis + 1), (cols, rows), combine)
            return swapped, [_in_order(args[0], order), *second, *first], order
        case Sort(axis) | AlongAxis(axis):
            return replace(op, axis=place(axis)), [_in_order(arg, order) for arg in args], order
        case Window(spans, steps, shape) if {*map(len, spans)} == {1}:
            new = tuple(sorted(range(len(shape)), key=lambda d: place(spans[d][0])))
            spans = tuple((place(spans[d][0]),) for d in new)
            return (
                Window(spans, picked(steps, new), picked(shape, new)),
                [_in_order(args[0], order)],
                new,
            )
        case Reshape(shape):
            # If it must copy, the channels can still stay last.
            for own in (order, (*sorted(order[:-1]), order[-1])):
                if found := order_after_reshape(args[0].shape, shape, own):
                    return Reshape(picked(shape, found)), [_in_order(args[0], own)], found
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
    if rank < 3 or view.shape[:rank] != picked(source.shape, expected):
        return False
    while rank == 3 and isinstance(source.op, Elementwise):  # or any `.mT` would look like one
        source = source.args[0]
    pairs = zip_longest(view.sources, expected)
    return all(d in (None, e) for d, e in pairs) and (
        rank > 3 or isinstance(source.op, Convolution)
    )


def _order_of_scatter(op: Scatter, args: Sequence[Node], orders: Mapping[Node, Order]) -> Order:
    """Its base's, or else its values'."""
    if args[0] in orders or args[2] not in orders or not (count := len(args[1].shape)):
        return orders.get(args[0], ())
    kept = (d for d in orders[args[2]] if not op.axis < d < op.axis + count)
    return tuple(d - (count - 1) * (d > op.axis) for d in kept)


def sink_transposes(
    graph: Graph, inputs: Sequence[Order] = (), outputs: Sequence[Order] = ()
) -> Graph:
    """Each of the first outputs comes back transposed into its order."""
    # Of the new nodes that are not in C order.
    orders = {x: own for x, own in zip(graph.inputs, inputs, strict=False) if not is_c_order(own)}
    # Between C-ordered arrays, only images are worth following.
    follows_views = bool(orders) or not all(map(is_c_order, outputs))
    has_images = any(isinstance(node.op, Windowed) for node in graph.nodes())
    if not follows_views and not has_images:
        return graph

    def order_of_view(view: View, source: Node) -> Order:
        if source not in orders and _is_image(view, source):
            return channels_last(len(view.shape))
        if source not in orders and not follows_views:
            return ()
        return _order_through(view, orders.get(source, tuple(range(len(source.shape)))))

    def order_for(node: Node, args: tuple[Node, ...]) -> Order:
        match node.op:
            case Scatter():
                return _order_of_scatter(node.op, args, orders)
            case Take():  # its result is in C order, unless the next convolution reads it
                return orders.get(args[0], ()) if has_images else ()
            case SparseProduct():
                return _with_units_joined(node.op, args[0].shape, orders.get(args[0], ()))
            case TakeAlong():  # its source is read out of order in any case
                args = args[1:]
            case Elementwise():
                args = tuple(x for x in args if len(x.shape) == len(node.shape))
        return next((orders[x] for x in args if x in orders), ())

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(view := node.op, View):
            result, order = _viewed(args[0], view.sources, view.shape), order_of_view(view, args[0])
        elif (order := order_for(node, args)) and (found := _moved(node, args, order)):
            op, operands, order = found
            moved = Node(op, tuple(operands), node.dtype, picked(node.shape, order), node.location)
            result = _viewed(moved, list(map(order.index, range(len(order)))), node.shape)
        else:
            return node.with_args(args)
        if isinstance(result.op, View) and not is_c_order(order):
            orders[result] = order
        return result

    graph = graph.rewrite(rule)
    pairs = zip(graph.outputs, outputs, strict=False)
    moved = [x if is_c_order(order) else _as_output(x, order) for x, order in pairs]
    return replace(graph, outputs=(*moved, *graph.outputs[len(moved) :]))
