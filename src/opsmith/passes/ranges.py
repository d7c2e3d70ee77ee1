"""Picks cheaper primitives where an operand's range is known."""

from dataclasses import replace

from opsmith.ir.graph import Graph, Node


def _is_maximum_of(peak: Node, x: Node) -> bool:
    peak = peak.args[0] if peak.op == "identity" else peak
    return peak.op == "reduce" and peak.attr[0] == "maximum" and peak.args[0] is x


def _is_not_positive(node: Node) -> bool:
    """NaN counts."""
    if node.op == "negative":
        return node.args[0].op == "abs"
    return node.op == "subtract" and _is_maximum_of(node.args[1], node.args[0])


def use_ranges(graph: Graph) -> Graph:
    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "exp" and _is_not_positive(node.args[0]):
            return replace(node, op="falling_exp", args=args)
        return node.with_args(args)

    return graph.rewrite(rule)
