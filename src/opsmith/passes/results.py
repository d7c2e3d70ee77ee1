"""Casts results to the dtypes of the caller's arrays."""

from collections.abc import Sequence
from dataclasses import replace

from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.leaves import Const, Input
from opsmith.ir.primitives import CAST, COMPLEX, CONVERT, IMAG, REAL, WHERE
from opsmith.ir.structural import is_rounded


def _number(value: int, dtype: DType) -> Node:
    return Node(Const(dtype.compute.numpy.type(value).item()), (), dtype)


def _cast(x: Node, dtype: DType) -> Node:
    """To a dtype of the same kind or a higher one."""
    if x.dtype is dtype and (not dtype.is_half or x.op is CAST or isinstance(x.op, Input)):
        return x
    if dtype.kind == "c":
        parts = [x, _number(0, dtype.real)]
        if x.dtype.kind == "c":
            parts = [Node.of(part, (x,), x.dtype.real) for part in (REAL, IMAG)]
        return Node.of(COMPLEX, tuple(_cast(part, dtype.real) for part in parts), dtype)
    if x.dtype is BOOL:
        return Node.of(WHERE, (x, _number(1, dtype), _number(0, dtype)), dtype)
    return Node.of(CAST if dtype.is_half else CONVERT, (x,), dtype)


def rounded(node: Node) -> Node:
    """Such that its own dtype holds it in memory, even if that is a half type."""
    if not node.dtype.is_half or is_rounded(node):
        return node
    if node.args[node.op.moved]:
        return node.with_args(tuple(map(rounded, node.args)))
    return Node.of(CAST, (node,), node.dtype, node.location)


def cast_results(graph: Graph, dtypes: Sequence[DType]) -> Graph:
    """A half result is rounded first, as it would be in an array of its own."""
    pairs = zip(graph.outputs, dtypes, strict=False)
    cast = [x if x.dtype is dtype else _cast(_cast(x, x.dtype), dtype) for x, dtype in pairs]
    return replace(graph, outputs=(*cast, *graph.outputs[len(cast) :]))
