"""Lets `A @ x` and `y @ A` share one pass over A, as they wait for memory and not for arithmetic.

Both become sums of products. The fuser then adds the sum over rows to the kernel that reduces each
row, as it does in a norm's backward pass.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT32, FLOAT64
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.leaves import Captured
from opsmith.ir.primitives import ADD, MULTIPLY, STRICT
from opsmith.ir.procedure import Allocate, Load, Procedure, Store
from opsmith.ir.structural import Anchor, Matmul, Reduce, View

_SMALLEST = 1 << 17  # elements. A smaller matrix stays in cache between two passes.


class _Gemv(NamedTuple):
    matrix: Node  # beneath any transpose
    axis: int  # of that, which the product sums over
    vector: Node


def _long_axis(node: Node) -> int:
    return next(d for d, n in enumerate(node.shape) if n != 1)


def _factors(node: Node) -> list[tuple[Node, int]]:
    """Of a product, as a matmul or as a sum, each with the axis that it is summed over."""
    if node.op == Matmul():
        return [(x, len(x.shape) - 1 - k) for k, x in enumerate(node.args)]
    if isinstance(op := node.op, Reduce) and op == Reduce(ADD, op.axes[:1]):
        terms = node.args[0]
        return [
            (x, op.axes[0])
            for x in terms.args
            if terms.op in (MULTIPLY, STRICT[MULTIPLY]) and op.axes
        ]
    return []


def _gemv(node: Node) -> _Gemv | None:
    factors = sorted(_factors(node), key=lambda x: x[0].squeezed_rank)
    if [x.squeezed_rank for x, _ in factors] != [1, 2] or node.squeezed_rank != 1:
        return None
    (vector, along), (matrix, axis) = factors
    if node.dtype not in (FLOAT32, FLOAT64) or {vector.dtype, matrix.dtype} != {node.dtype}:
        return None
    while isinstance(view := matrix.op, View) and matrix.args[0].squeezed_rank == 2:
        if (source := view.sources[axis]) is None:
            return None
        matrix, axis = matrix.args[0], source
    is_large = sizes.bounds(sizes.product(matrix.shape))[1] >= _SMALLEST
    is_plain = len(matrix.shape) == 2 and not isinstance(matrix.op, Captured)  # which is prepacked
    is_product = _long_axis(vector) == along and vector.shape[along] == matrix.shape[axis]
    return _Gemv(matrix, axis, vector) if is_large and is_plain and is_product else None


def _groups(nodes: Iterable[Node], key: Callable[[Node], Hashable]) -> list[dict[Node, _Gemv]]:
    """The products of each matrix that is summed along both of its axes."""
    found: dict[Hashable, dict[Node, _Gemv]] = defaultdict(dict)
    for node in nodes:
        if own := _gemv(node):
            found[key(own.matrix)][node] = own
    return [x for x in found.values() if len({own.axis for own in x.values()}) == 2]


def pair_products(graph: Graph) -> Graph:
    paired = {node for group in _groups(graph.nodes(), lambda x: x) for node in group}

    def rule(old: Node, args: tuple[Node, ...]) -> Node:
        node = old.with_args(args)
        if old not in paired or not (own := _gemv(node)):
            return node
        matrix, axis, vector = own
        along = tuple(_long_axis(vector) if d == axis else None for d in range(2))
        spread = Node.of(View(along, matrix.shape), (vector,), node.dtype)
        terms = Node(MULTIPLY, (matrix, spread), node.dtype, matrix.shape, node.location)
        total = Node.of(Reduce(ADD, (axis,)), (terms,), node.dtype, node.location)
        kept = tuple(None if n == 1 else 1 - axis for n in node.shape)
        return Node.of(View(kept, node.shape), (total,), node.dtype)

    return graph.rewrite(rule) if paired else graph


def rows_first(graph: Graph) -> list[Node]:
    """Its nodes, with each reduction of rows before a sum over the same rows, which may join it."""
    nodes, columns, early = graph.nodes(), set[Node](), []
    for node in (x for x in nodes if isinstance(x.op, Reduce) and not graph.bindings):
        (terms,), last = node.args, len(node.shape) - 1
        read = {x for x in (terms, *terms.args) if x.shape == terms.shape}
        if node.op == Reduce(ADD, tuple(range(last))):
            columns |= read
        elif node.op == Reduce(ADD, (last,)) and read & columns:
            early.append(node)
    return ordered((*early, *nodes)) if early else nodes


def hoist_pairs(procedure: Procedure[Node], may_alias: Callable[[Load, Store], bool]) -> set[Node]:
    """Moves a product up past the stores that part it from its pair, in the outermost block. Gives
    the products that must then be computed where they stand."""
    block, paired = procedure.body, set[Node]()
    nodes = (x for x in block if isinstance(x, Node))
    for group in _groups(nodes, lambda x: x.op.buffer if isinstance(x.op, Load) else x):
        first, second, *_ = group
        start, end = block.index(first) + 1, block.index(second)
        between = block[start : end + 1]
        stores = [x for x in between if isinstance(x, Store)]
        cone = set(ordered([second], set(between).__contains__)).intersection(between)
        is_straight = all(isinstance(x, Node | Store | Allocate) for x in between)
        is_light = all(
            x.op.aliases or isinstance(x.op, Load) for x in cone - {second, *second.args}
        )
        is_light &= not any(isinstance(x.op, Anchor) for x in cone - {second})
        loads = (x.op for x in cone if isinstance(x.op, Load))
        if not (stores and is_straight and is_light):
            continue
        if all(x.buffer.operand is not None and not may_alias(x, y) for x in loads for y in stores):
            block[start : end + 1] = sorted(between, key=lambda x: x not in cone)
            paired |= {first, second}
    return paired
