"""Rewrites that only a GPU gains from."""

from dataclasses import replace

from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import Elementwise
from opsmith.ir.structural import Anchor, Concat, Slice
from opsmith.passes.results import rounded

_MOST_PIECES = 4


def round_factors(graph: Graph) -> Graph:
    """Tensor cores multiply half types, so a factor of one is rounded to it, as in eager code."""
    known: dict[Node, Node] = {}

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Anchor) and node.op.multiplies:
            args = tuple(known.setdefault(arg, rounded(arg)) for arg in args)
        return node.with_args(args)

    return graph.rewrite(rule)


def _piece(x: Node, concat: Concat, joined: Node, index: int) -> Node:
    """The part of `x`, which broadcasts against a concat, that meets one of its pieces."""
    axis, extents = concat.axis - len(joined.shape) + len(x.shape), concat.extents(joined)
    if axis < 0 or x.shape[axis] == 1:
        return x
    if x.op == Concat(axis) and Concat(axis).extents(x) == extents:
        return x.args[index]
    return Node.of(Slice.along(x.shape, axis, *extents[index]), (x,), x.dtype, joined.location)


def delay_concats(graph: Graph) -> Graph:
    """Elementwise work on a concat moves into its pieces, which then go to memory only once."""
    uses = graph.uses()

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        for old, joined in zip(node.args, args, strict=True):
            if not (isinstance(op := joined.op, Concat) and isinstance(node.op, Elementwise)):
                continue
            if uses[old] == 1 and len(joined.args) <= _MOST_PIECES and joined.shape == node.shape:
                pieces = (
                    replace(
                        node, args=tuple(_piece(x, op, joined, k) for x in args), shape=own.shape
                    )
                    for k, own in enumerate(joined.args)
                )
                return replace(joined, args=tuple(pieces), dtype=node.dtype)
        return node.with_args(args)

    return graph.rewrite(rule)
