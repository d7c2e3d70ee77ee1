"""Moves slices and reshapes from small expressions to the arrays that they read.

There they are only strides, so `(x + y)[1:] * 2` needs no buffer between its steps.
"""

from dataclasses import replace

from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.indexed import Sort
from opsmith.ir.primitives import CAST, CONVERT, Elementwise
from opsmith.ir.structural import Matmul, Reshape, Slice, View, Window, resized

MAX_SUNK_NODES = 32


def sunk(view: Node, operand: Node) -> Node:
    """`view` applied to something that broadcasts to its operand."""
    if not operand.shape:
        return operand
    if isinstance(operand.op, Elementwise):
        args = tuple(sunk(view, arg) for arg in operand.args)
        return Node(operand.op, args, operand.dtype, view.shape, operand.location)
    whole = view.args[0].shape
    if operand.shape != whole:
        stretched = View.broadcasting(operand.shape, whole)
        operand = Node.of(stretched, (operand,), operand.dtype, view.location)
    return Node.of(view.op, (operand,), operand.dtype, view.location)


def slice_products(graph: Graph) -> Graph:
    """A product computes only the rows that are used, such as those of the last token's logits."""
    uses = graph.uses()
    depth: dict[Node, int] = {}  # of a product beneath elementwise work, which nothing else reads

    def cut(node: Node, part: Slice) -> Node:
        if node.shape[-2:-1] in ((), (1,)):
            return node
        if node not in depth:
            own = Slice.along(
                node.shape, len(node.shape) - 2, part.starts[-2], part.shape[-2], part.steps[-2]
            )
            return Node.of(own, (node,), node.dtype, node.location)
        count = 1 if isinstance(node.op, Matmul) else len(node.args)
        args = *(cut(arg, part) for arg in node.args[:count]), *node.args[count:]
        shape = *node.shape[:-2], part.shape[-2], node.shape[-1]
        return Node(node.op, args, node.dtype, shape, node.location)

    def rule(old: Node, args: tuple[Node, ...]) -> Node:
        node = old.with_args(args)
        if isinstance(op := node.op, Slice) and args[0] in depth and args[0].shape[-2] != 1:
            rows = args[0].shape, len(op.shape) - 2, op.starts[-2], op.shape[-2], op.steps[-2]
            return cut(args[0], op) if op == Slice.along(*rows) else node
        beneath = [depth[arg] for arg in args if arg in depth and isinstance(op, Elementwise)]
        if uses[old] == 1 and (isinstance(op, Matmul) or 0 < max(beneath, default=0) < 8):
            depth[node] = 1 + max(beneath, default=0)
        return node

    return graph.rewrite(rule)


def slice_sorts(graph: Graph) -> Graph:
    """A sort of which only a run of positions is read, as in `argsort(x)[-k:]`, selects those."""
    uses = graph.uses()
    slices: dict[Node, tuple[Node, Slice]] = {}  # that lead to a sort which nothing else reads

    def rule(old: Node, args: tuple[Node, ...]) -> Node:
        node = old.with_args(args)
        if not isinstance(part := node.op, Slice) or uses[old.args[0]] != 1:
            return node
        source = args[0]
        if source in slices:
            source, inner = slices[source]
            rows = zip(inner.starts, inner.steps, part.starts, part.steps, strict=True)
            starts, steps = zip(*((a + n * b, n * m) for a, n, b, m in rows), strict=True)
            part = Slice(starts, steps, part.shape)
        if not isinstance(op := source.op, Sort) or op.count is not None:
            return node
        start, step, count = part.starts[op.axis], part.steps[op.axis], part.shape[op.axis]
        if abs(step) == 1 and count != source.shape[op.axis]:
            op = replace(op, first=start if step > 0 else start + 1 - count, count=count)
            node = Node.of(op, source.args, source.dtype, source.location)
            rest = replace(part, starts=resized(part.starts, op.axis, 0 if step > 0 else count - 1))
            if rest != Slice.along(node.shape, 0, 0, node.shape[0]):
                node = Node.of(rest, (node,), node.dtype, old.location)
        slices[node] = source, part
        return node

    return graph.rewrite(rule) if any(isinstance(x.op, Sort) for x in uses) else graph


def sink_views(graph: Graph) -> Graph:
    count: dict[Node, int] = {}  # of a small expression's nodes, as a tree
    dense: set[Node] = set()  # expressions that broadcast nothing but scalars

    def measure(node: Node) -> None:
        if not node.args or (node.op.aliases and count.get(node.args[0]) == 1):
            count[node] = 1
            if not node.args or (isinstance(node.op, Reshape) and node.args[0] in dense):
                dense.add(node)
        elif isinstance(node.op, Elementwise) and all(arg in count for arg in node.args):
            if (total := 1 + sum(count[arg] for arg in node.args)) <= MAX_SUNK_NODES:
                count[node] = total
                if all(not a.shape or (a in dense and a.shape == node.shape) for a in node.args):
                    dense.add(node)

    def should_sink(view: Node, source: Node) -> bool:
        if isinstance(view.op, Reshape):
            # Joining dimensions of a broadcast operand would take a copy of its own.
            return len(view.shape) > len(source.shape) or source in dense
        if isinstance(view.op, Window):  # windows may overlap, and would then repeat the work
            return source.op in (CAST, CONVERT) and count[source] == 2
        return isinstance(view.op, Slice)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        node = node.with_args(args)
        if args and count.get(args[0], 0) > 1 and should_sink(node, args[0]):
            moved = sunk(node, args[0])
            for new in ordered([moved], lambda n: n not in count):
                measure(new)
            return moved
        measure(node)
        return node

    return graph.rewrite(rule)
