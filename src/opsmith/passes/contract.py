"""Fuses products into the additions that use them."""

from collections import Counter

from opsmith.ir.graph import Graph, Node


def _is_product(node: Node) -> bool:
    while node.op in ("negative", "convert", "view", "slice", "reshape"):
        node = node.args[0]
    return node.op == "multiply"


def _negated(node: Node) -> Node:
    return Node("negative", (node,), node.dtype, node.shape, None, node.location)


def contract(graph: Graph) -> Graph:
    """A product fuses if nothing else uses it and the other addend is not a product too.

    Fusing one side of `x*x - y*y` would leave the other's rounding error where 0 belongs.
    """
    uses = Counter(arg for node in graph.nodes() for arg in node.args)
    uses.update(graph.roots)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op not in ("add", "subtract") or node.dtype.kind != "f" or node.attr == "strict":
            return node.with_args(args)
        for side in (0, 1):
            product, other = node.args[side], node.args[1 - side]
            fusable = product.op == "multiply" and product.attr != "strict" and uses[product] == 1
            if fusable and not _is_product(other):
                (a, b), addend = args[side].args, args[1 - side]
                if node.op == "subtract":
                    a, addend = (a, _negated(addend)) if side == 0 else (_negated(a), addend)
                return Node("fma", (a, b, addend), node.dtype, node.shape, None, node.location)
        return node.with_args(args)

    return graph.rewrite(rule)
