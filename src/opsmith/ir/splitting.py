"""Whether a graph can run on each piece of a dimension apart, and how its results then join."""

from enum import Enum

from opsmith.ir import sizes
from opsmith.ir.convolution import Convolution
from opsmith.ir.graph import Graph, Node
from opsmith.ir.indexed import Scatter, Search, Sort, Update
from opsmith.ir.leaves import Captured, Const, Input, SizeValue
from opsmith.ir.primitives import ADD, Elementwise
from opsmith.ir.sizes import Symbol
from opsmith.ir.structural import (
    Attention,
    Concat,
    Fold,
    Matmul,
    Rearrangement,
    Reduce,
    Reshape,
    Slice,
    Take,
    View,
    Window,
)

_KNOWN = (
    *(Input, Const, Captured, SizeValue, Elementwise, Rearrangement, Update, Concat, Fold, Sort),
    *(Take, Scatter, Search, Matmul, Attention, Convolution),
)


class Join(Enum):
    """Of a value that is not split along an axis."""

    SAME = "each piece has all of it"
    SUM = "it is the sum of the pieces' values"


Joining = int | Join  # an integer is the axis along which the pieces are concatenated


def _is_zero(node: Node) -> bool:
    while isinstance(node.op, Rearrangement) or node.op.name == "identity":
        node = node.args[0]
    return bool(node.number == 0)


def _stays_a_sum(node: Node, given: list[Joining]) -> bool:
    """Whether it is linear in the operands that are sums."""
    op, name = node.op, node.op.name
    terms = [how is Join.SUM or _is_zero(x) for x, how in zip(node.args, given, strict=True)]
    if name in ("multiply", "divide", "matmul") and given.count(Join.SUM) == 1:
        return set(given) == {Join.SUM, Join.SAME} and (name != "divide" or given[0] is Join.SUM)
    if name == "where":
        return given[0] is Join.SAME and all(terms[1:])
    if name in ("cast", "convert"):
        return node.dtype.kind == node.args[0].dtype.kind == "f"
    is_linear = isinstance(op, Rearrangement | Concat | Update) or _adds(node)
    return (is_linear or name in ("add", "subtract", "negative", "identity")) and all(terms)


def _adds(node: Node) -> bool:
    return isinstance(node.op, Reduce) and node.op.combine is ADD


def _sums_pieces(node: Node, given: list[Joining]) -> bool:
    """For a node that has lost the axis that its operands are split along."""
    if isinstance(node.op, Scatter):
        return node.op.combine is ADD and _is_zero(node.args[0])
    return _adds(node) or isinstance(node.op, Matmul)


def _takes_all(part: Slice, whole: Node, axis: int) -> bool:
    return (part.starts[axis], part.steps[axis], part.shape[axis]) == (0, 1, whole.shape[axis])


def _keeps_pieces_apart(node: Node, axis: int, given: list[Joining]) -> bool:
    """For a node that is split along `axis`."""
    first = node.args[0]
    match node.op:
        case Elementwise() | View():
            return True
        case Slice():
            return _takes_all(node.op, first, axis)
        case Update(part):
            return _takes_all(part, first, axis)
        case Reshape() if isinstance(old := given[0], int):
            return sizes.product(node.shape[:axis]) == sizes.product(first.shape[:old])
        case Window(spans, steps, shape) if isinstance(old := given[0], int):
            is_alone = spans[axis] == (old,) and sum(old in own for own in spans) == 1
            return is_alone and (steps[axis], shape[axis]) == (1, first.shape[old])
        case Concat(along) | Sort(along):
            return axis != along
        case Fold(_, axes):
            return axis not in axes
        case Take(along):
            return given[0] != along
        case Scatter(along):
            return given[0] != along and given[1] is Join.SAME
        case Search():
            return given[0] is Join.SAME
        case Matmul():
            return given[0] != len(first.shape) - 1
        case Attention():
            return len(set(given)) == 1 and given[0] in range(len(first.shape) - 2)
        case Convolution():
            return axis == 0 and given == [0, Join.SAME]
    return False


def _attributes(node: Node) -> list[sizes.Dim]:
    """The sizes that it computes with, besides its shape."""
    match node.op:
        case SizeValue(dim):
            return [dim]
        case Slice(starts) | Update(Slice(starts)):
            return list(starts)
        case Window(_, steps):
            return list(steps)
        case Convolution(axes, groups):
            return [*(n for axis in axes for n in axis), groups]
    return []


def _joining(node: Node, symbol: Symbol, given: list[Joining]) -> Joining | None:
    axes = [d for d, size in enumerate(node.shape) if symbol in sizes.symbols(size)]
    if len(axes) > 1 or any(symbol in sizes.symbols(size) for size in _attributes(node)):
        return None
    if Join.SUM in given:
        return Join.SUM if not axes and _stays_a_sum(node, given) else None
    if not axes and set(given) <= {Join.SAME}:
        return Join.SAME
    if not axes:
        return Join.SUM if _sums_pieces(node, given) else None
    # A reshape may have merged it with inner axes.
    size = node.shape[axes[0]]
    if size != symbol.size * sizes.substitute(size, {symbol: 1}):
        return None
    is_apart = _keeps_pieces_apart(node, axes[0], given) if given else isinstance(node.op, Input)
    return axes[0] if is_apart else None


def joinings(graph: Graph, symbol: Symbol) -> dict[Node, Joining] | None:
    """For each input and output, if the axes of this size are split. None if they cannot be."""
    found: dict[Node, Joining] = {}
    for node in (*graph.inputs, *graph.nodes()):
        if not isinstance(node.op, _KNOWN):  # such as a loop, which may use the size inside
            return None
        if (own := _joining(node, symbol, [found[x] for x in node.args])) is None:
            return None
        found[node] = own
    return found
