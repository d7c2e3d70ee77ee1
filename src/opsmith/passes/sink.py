"""Moves slices and reshapes from small expressions to the arrays that they read.

There they are only strides, so `(x + y)[1:] * 2` needs no buffer between its steps.
"""

from opsmith.ir.graph import Graph, Node, broadcast_sources, ordered
from opsmith.ir.primitives import PRIMITIVES

MAX_SUNK_NODES = 32
_SOURCES = ("input", "array", "const", "size")


def _sunk(view: Node, operand: Node) -> Node:
    """`view` applied to something that broadcasts to its operand."""
    if not operand.shape:
        return operand
    if operand.op in PRIMITIVES:
        args = tuple(_sunk(view, arg) for arg in operand.args)
        return Node(operand.op, args, operand.dtype, view.shape, operand.attr, operand.location)
    whole = view.args[0].shape
    if operand.shape != whole:
        sources = broadcast_sources(operand.shape, len(whole))
        operand = Node("view", (operand,), operand.dtype, whole, sources, view.location)
    return Node(view.op, (operand,), operand.dtype, view.shape, view.attr, view.location)


def sink_views(graph: Graph) -> Graph:
    count: dict[Node, int] = {}  # of a small expression's nodes, as a tree
    dense: set[Node] = set()  # expressions that broadcast nothing but scalars

    def measure(node: Node) -> None:
        if node.op in _SOURCES or (
            node.op in ("slice", "reshape", "view") and count.get(node.args[0]) == 1
        ):
            count[node] = 1
            if node.op in _SOURCES or (node.op == "reshape" and node.args[0] in dense):
                dense.add(node)
        elif node.op in PRIMITIVES and all(arg in count for arg in node.args):
            if (total := 1 + sum(count[arg] for arg in node.args)) <= MAX_SUNK_NODES:
                count[node] = total
                if all(not a.shape or (a in dense and a.shape == node.shape) for a in node.args):
                    dense.add(node)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        node = node.with_args(args)
        if node.op in ("slice", "reshape") and count.get(args[0], 0) > 1:
            # Joining dimensions of a broadcast operand would take a copy of its own.
            splits = len(node.shape) > len(args[0].shape)
            if node.op == "slice" or splits or args[0] in dense:
                sunk = _sunk(node, args[0])
                for new in ordered([sunk], lambda n: n not in count):
                    measure(new)
                return sunk
        measure(node)
        return node

    return graph.rewrite(rule)
