"""Fuses products into the additions that use them."""

from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import ADD, CONVERT, FMA, MULTIPLY, NEGATIVE, STRICT, SUBTRACT


def _is_product(node: Node) -> bool:
    while node.op.aliases or node.op in (NEGATIVE, CONVERT):
        node = node.args[0]
    return node.op in (MULTIPLY, STRICT[MULTIPLY])


def _negated(node: Node) -> Node:
    return Node.of(NEGATIVE, (node,), node.dtype, node.location)


def contract(graph: Graph) -> Graph:
    """A product fuses if nothing else uses it and the other addend is not a product too.

    Fusing one side of `x*x - y*y` would leave the other's rounding error where 0 belongs.
    """
    uses = graph.uses()

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op not in (ADD, SUBTRACT) or node.dtype.kind != "f":
            return node.with_args(args)
        for side in (0, 1):
            product, other = node.args[side], node.args[1 - side]
            if product.op is MULTIPLY and uses[product] == 1 and not _is_product(other):
                (a, b), addend = args[side].args, args[1 - side]
                if node.op is SUBTRACT:
                    a, addend = (a, _negated(addend)) if side == 0 else (_negated(a), addend)
                return Node(FMA, (a, b, addend), node.dtype, node.shape, node.location)
        return node.with_args(args)

    return graph.rewrite(rule)
