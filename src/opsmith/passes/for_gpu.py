"""Rewrites that only a GPU gains from."""

from dataclasses import replace

from opsmith.ir.dtypes import FLOAT32
from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import ABSOLUTE_ERF, ADD, ERF, FMA, SUBTRACT, Elementwise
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


def relax_erfs(graph: Graph) -> Graph:
    """In `c + c * erf(x)`, as in GELU, rounding the sum loses what a small erf has beyond an
    absolute error of 1e-7. That takes half of the instructions."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        numbers = [abs(x.number) for x in args if x.number is not None]
        is_scaled = node.op is FMA and len(numbers) == 2 and args[2].number is not None
        is_offset = numbers == [1] and node.op in (ADD, SUBTRACT)
        if is_offset or (is_scaled and numbers[0] == numbers[1]):
            args = tuple(
                replace(x, op=ABSOLUTE_ERF) if x.op is ERF and x.dtype.compute is FLOAT32 else x
                for x in args
            )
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
