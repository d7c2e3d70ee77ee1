"""Sees through a matmul operand's dequantisation or broadcast, so that a kernel reads less."""

from collections.abc import Callable

from opsmith.frontend.array import views
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value
from opsmith.ir.dtypes import BFLOAT16, INT8, INT32, INT64, UINT8, DType
from opsmith.ir.graph import Node
from opsmith.ir.precision import Precision
from opsmith.ir.primitives import CAST, CONVERT, MULTIPLY
from opsmith.ir.structural import Reshape, View, is_rounded


def sums_type(dtype: DType) -> DType:
    """Integers wrap, so the low bits of wider signed sums are right for any of them."""
    return (INT64 if dtype.size == 8 else INT32) if dtype.is_integer else dtype.compute


def precision_of(*factors: Value) -> Precision | None:
    """A CPU multiplies bfloat16 tensors with its dot products, which flush subnormals."""
    trace = current()
    is_narrow = all(x.type is BFLOAT16 for x in factors) and not (trace.strict or trace.on_gpu)
    return Precision(BFLOAT16) if is_narrow else None


def _viewed(node: Node, find: Callable[[Node], list[Value]]) -> list[Value]:
    """What `find` gives for the node beneath any views, seen through them."""
    if isinstance(op := node.op, View):
        return [views.view(x, op.sources, op.shape) for x in _viewed(node.args[0], find)]
    return [views.broadcast_to(x, node.shape) for x in find(node)]


def _narrow(node: Node) -> list[Value]:
    if node.op in (CAST, CONVERT) and node.dtype is INT32 and node.args[0].dtype in (INT8, UINT8):
        return [Value(node.args[0])]
    # A half type holds any byte, so conversions may follow each other.
    while node.op in (CAST, CONVERT) and node.dtype.kind == "f":
        wide, node = node.dtype, node.args[0]
        if node.dtype in (INT8, UINT8):
            return [Value(node)]
        if not node.dtype.is_half or wide.is_half:
            break
        if is_rounded(node):
            return _narrow(node) or [Value(node)]
    return []


def _scaled(node: Node) -> list[Value]:
    if node.op is CONVERT and node.args[0].dtype.is_half:
        node = node.args[0]
    for weights, scale in (node.args, node.args[::-1]) if node.op is MULTIPLY else ():
        if found := _viewed(weights, _narrow):
            return [*found, Value(scale)]
    return []


def _along_one_axis(scale: Value, axis: int) -> Value | None:
    """`scale` with one element on an axis, if it does not change along that."""
    op, shape = scale.node.op, scale.node.shape
    if shape[axis] == 1:
        return scale
    if not isinstance(op, View) or op.sources[axis] is not None:
        return None
    return views.view(Value(scale.node.args[0]), op.sources, (*shape[:axis], 1, *shape[axis:][1:]))


def narrow_factors(a: Value, b: Value) -> tuple[Value, Value, Value | None] | None:
    """Operands whose product, times any scale, is `a @ b`, if `b` is made from narrow weights."""
    trace = current()
    if trace.on_gpu or trace.differentiating:
        return None
    if found := _viewed(b.node, _narrow):
        return a, found[0], None
    if trace.strict or b.type.is_integer or not (found := _viewed(b.node, _scaled)):
        return None
    weights, scale = found
    if (for_columns := _along_one_axis(scale, -2)) is not None:
        return a, weights, for_columns
    if (for_rows := _along_one_axis(scale, -1)) is not None:
        wide = Value(convert(a, a.type.compute))
        return wide * views.matrix_transpose(for_rows), weights, None
    return None


def unrepeated(x: Value) -> Value:
    """Keys or values with each head once, if `x` repeats them by a broadcast and a reshape."""
    node = x.node
    if not isinstance(node.op, Reshape) or not isinstance(view := node.args[0].op, View):
        return x
    shape = view.shape
    if len(shape) != x.ndim + 1 or x.ndim < 3 or view.sources[-3] is not None:
        return x
    if (shape[:-4], shape[-2:]) != (node.shape[:-3], node.shape[-2:]):
        return x
    sources = (*view.sources[:-3], *view.sources[-2:])
    return views.view(Value(node.args[0].args[0]), sources, (*shape[:-3], *shape[-2:]))
