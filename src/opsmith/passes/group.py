"""A product with gathered matrices reads them where they lie, grouped by their index."""

from opsmith.ir.dtypes import INT64
from opsmith.ir.graph import Graph, Node
from opsmith.ir.indexed import GroupedMatmul, Sort
from opsmith.ir.structural import Matmul, Take


def group_products(graph: Graph) -> Graph:
    """The batch is sorted by index, multiplied, and put back in order."""
    orders: dict[Node, Node] = {}  # the products of one layer share their indices

    def order_of(indices: Node) -> Node:
        if indices not in orders:
            orders[indices] = Node.of(Sort(0, True), (indices,), INT64, indices.location)
        return orders[indices]

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if not (isinstance(node.op, Matmul) and node.op.gathers and args[1].op == Take(0)):
            return node.with_args(args)

        def taken(x: Node, order: Node) -> Node:
            return Node.of(Take(0), (x, order), x.dtype, node.location)

        def product(a: Node, indices: Node) -> Node:
            return Node.of(GroupedMatmul(), (a, matrices, indices), node.dtype, node.location)

        a, (matrices, indices) = args[0], args[1].args
        if indices.shape == (1,):
            return product(a, indices)
        order = order_of(indices)
        return taken(product(taken(a, order), taken(indices, order)), order_of(order))

    return graph.rewrite(rule)
