"""Rewrites that only a GPU gains from."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate

from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import PRIMITIVES
from opsmith.ir.sizes import Dim
from opsmith.passes.groups import LAYOUTS, is_rounded
from opsmith.passes.sink import sink_views

_MOST_PIECES = 4


def _rounded(node: Node) -> Node:
    if not node.dtype.is_half or is_rounded(node):
        return node
    if node.op in (*LAYOUTS, "concat", "take"):
        return node.with_args(tuple(map(_rounded, node.args)))
    return Node("cast", (node,), node.dtype, node.shape, None, node.location)


def round_factors(graph: Graph) -> Graph:
    """Tensor cores multiply half types, so a factor of one is rounded to it, as in eager code."""
    rounded: dict[Node, Node] = {}

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op in ("matmul", "attention"):
            args = tuple(rounded.setdefault(arg, _rounded(arg)) for arg in args)
        return node.with_args(args)

    return graph.rewrite(rule)


def _piece(x: Node, joined: Node, index: int) -> Node:
    """The part of `x`, which broadcasts against a concat, that meets one of its pieces."""
    axis, piece = joined.attr - len(joined.shape) + len(x.shape), joined.args[index]
    if axis < 0 or x.shape[axis] == 1:
        return x
    if x.op == "concat" and x.attr == axis and _lengths(x) == _lengths(joined):
        return x.args[index]
    start = [0, *accumulate(_lengths(joined))][index]
    starts = tuple(start if d == axis else 0 for d in range(len(x.shape)))
    shape = (*x.shape[:axis], piece.shape[joined.attr], *x.shape[axis + 1 :])
    return Node("slice", (x,), x.dtype, shape, (starts, (1,) * len(shape)), joined.location)


def _lengths(joined: Node) -> list[Dim]:
    return [piece.shape[joined.attr] for piece in joined.args]


def delay_concats(graph: Graph) -> Graph:
    """Elementwise work on a concat moves into its pieces, which then go to memory only once."""
    uses = Counter(arg for node in graph.nodes() for arg in node.args)
    uses.update(graph.roots)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        for old, joined in zip(node.args, args, strict=True):
            movable = joined.op == "concat" and uses[old] == 1 and len(joined.args) <= _MOST_PIECES
            if movable and node.op in PRIMITIVES and joined.shape == node.shape:
                pieces = (
                    replace(node, args=tuple(_piece(x, joined, k) for x in args), shape=own.shape)
                    for k, own in enumerate(joined.args)
                )
                return replace(joined, args=tuple(pieces), dtype=node.dtype)
        return node.with_args(args)

    return graph.rewrite(rule)


def for_gpu(graph: Graph) -> Graph:
    return round_factors(sink_views(delay_concats(graph)))
