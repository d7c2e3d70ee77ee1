"""Checks that a Graph is well formed. A failure is a fault of the pass that made it."""

from collections.abc import Iterator

from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Graph, Node
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import WHERE, Primitive, Rule
from opsmith.ir.sizes import Dim


class Malformed(AssertionError):
    pass


def may_be_equal(a: Dim, b: Dim) -> bool:
    """A guard or a requirement may be what makes them so."""
    low, high = sizes.bounds(a - b)
    return low <= 0 <= high


def _dtype_problems(node: Node) -> Iterator[str]:
    op, args = node.op, node.args
    if any(arg.dtype is not node.dtype for arg in args[op.moved]):
        yield "it moves elements, but changes their dtype"
    if op is WHERE and (args[0].dtype is not BOOL or args[1].dtype is not args[2].dtype):
        yield "it needs a bool, and two operands of one dtype"
    if isinstance(op, Primitive) and args[-1].dtype.kind not in op.kinds:
        yield f"it is not defined for {args[-1].dtype}"
    if isinstance(op, Primitive) and op.rule is not Rule.INTERNAL:
        gives = BOOL if op.rule in (Rule.COMPARISON, Rule.PREDICATE) else args[0].dtype
        if node.dtype is not gives or any(arg.dtype is not args[0].dtype for arg in args):
            yield "its dtypes do not follow its rule"


def node_problems(node: Node) -> Iterator[str]:
    op, shapes = node.op, [arg.shape for arg in node.args]
    if len(shapes) != op.arity if op.arity is not None else not shapes:
        yield "it has the wrong number of operands"
    try:
        pairs = [*op.agreements(*shapes), *zip(op.result_shape(*shapes), node.shape, strict=True)]
    except (ValueError, IndexError):
        yield "its ranks disagree"
    yield from (f"size {a} is not {b}" for a, b in pairs if not may_be_equal(a, b))
    yield from _dtype_problems(node)


def verify(graph: Graph, stage: str = "tracing") -> Graph:
    for node in graph.nodes():
        op = node.op
        is_stray = isinstance(op, Input) and graph.inputs[op.index : op.index + 1] != (node,)
        for problem in ["it is not that input of the graph"] if is_stray else node_problems(node):
            raise Malformed(f"after {stage}, {node} of {node.args} at {node.location}: {problem}")
    for check in graph.checks:
        if check.failed.dtype is not BOOL:
            raise Malformed(f"after {stage}, the check {check.message!r} is not of a bool")
    return graph
