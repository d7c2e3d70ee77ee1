"""Picks cheaper primitives where an operand's range is known."""

from dataclasses import replace

from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import ABS, EXP, FALLING_EXP, MAXIMUM, NEGATIVE, STRICT, SUBTRACT
from opsmith.ir.structural import Reduce


def _is_maximum_of(peak: Node, x: Node) -> bool:
    return isinstance(peak.op, Reduce) and peak.op.combine is MAXIMUM and peak.args[0] is x


def _is_not_positive(node: Node) -> bool:
    """NaN counts."""
    if node.op is NEGATIVE:
        return node.args[0].op is ABS
    return node.op in (SUBTRACT, STRICT[SUBTRACT]) and _is_maximum_of(node.args[1], node.args[0])


def use_ranges(graph: Graph) -> Graph:
    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op is EXP and _is_not_positive(node.args[0]):
            return replace(node, op=FALLING_EXP, args=args)
        return node.with_args(args)

    return graph.rewrite(rule)
