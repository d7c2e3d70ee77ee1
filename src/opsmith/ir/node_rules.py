"""The rules that one node must follow, for the verifier."""

from collections.abc import Iterable, Iterator

from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Node
from opsmith.ir.primitives import WHERE, Primitive, Rule
from opsmith.ir.regions import Bind, Cond, Control, Loop, Result
from opsmith.ir.sizes import Dim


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


def _dtypes(nodes: Iterable[Node]) -> list[DType]:
    return [node.dtype for node in nodes]


def _control_problems(node: Node) -> Iterator[str]:
    op, given = node.op, _dtypes(node.args)
    if not isinstance(op, Result) and any(isinstance(arg.op, Control) for arg in node.args):
        yield "it takes a branch or a loop as a value"
    if isinstance(op, Cond | Loop):
        if any(given != [BOOL, *_dtypes(x.graph.inputs)] for x in op.regions):
            yield "its operands are not a bool and its regions' inputs"
    match op:
        case Bind():
            yield "it is not among its graph's bindings"
        case Cond(yes, no) if _dtypes(yes.graph.outputs) != _dtypes(no.graph.outputs):
            yield "its regions give different dtypes"
        case Loop(body, count):
            goes_on = body.graph.outputs[0]
            if _dtypes(body.graph.outputs[: 1 + body.carried]) != [BOOL, *_dtypes(body.state)]:
                yield "its body does not give a bool and its carried values"
            if op.stacked and (count is None or not (goes_on.number and node.args[0].number)):
                yield "it stacks values, but may end early"
            if any(op.counter in sizes.symbols(n) for x in op.results() for n in x.shape):
                yield "the shape of a result changes from trip to trip"
        case Result(index):
            source = node.args[0].op
            own = source.results()[index : index + 1] if isinstance(source, Control) else []
            if [(x.dtype, len(x.shape)) for x in own] != [(node.dtype, len(node.shape))]:
                yield "its operand has no such result"
            elif not all(map(may_be_equal, own[0].shape, node.shape)):
                yield "its shape is not that of the result"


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
    yield from _control_problems(node)
