"""Runs a Graph with NumPy. This is the oracle for passes and kernels, and never a fallback."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opsmith.errors import error_like
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import PRIMITIVES

Array = NDArray[Any]


def interpret(graph: Graph, arguments: Sequence[Any]) -> list[Array]:
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes():
            if node.op == "input":
                result = np.asarray(arguments[node.attr], node.dtype.numpy)
            else:
                result = np.asarray(_evaluate(node, [values[arg] for arg in node.args]))
            values[node] = result.astype(node.dtype.compute.numpy)
        for check in graph.checks:
            if values[check.failed].any():
                raise error_like(check.kind, check.message)
        return [values[node].astype(node.dtype.numpy) for node in graph.outputs]


def _evaluate(node: Node, operands: list[Array]) -> Any:
    if node.op == "const":
        return np.asarray(node.attr, node.dtype.compute.numpy)
    if node.op == "cast":
        return cast(operands[0], node.dtype)
    if node.op == "convert":
        return cast(operands[0], node.dtype.compute)
    return PRIMITIVES[node.op].reference(*operands)


def cast(values: Array, dtype: DType) -> Array:
    """`astype`, with the cases that C leaves undefined filled in as the kernels do."""
    if values.dtype.kind != "f" or not dtype.is_integer:
        return values.astype(dtype.numpy)
    bits = 64 if dtype.size == 8 or dtype.name == "uint32" else 32
    top = 2**64 - 1 if dtype.name == "uint64" else 2 ** (bits - 1) - 1

    def saturate(x: float) -> int:
        return 0 if x != x else int(max(min(x, top), -(2 ** (bits - 1)))) % 2**64

    wrapped = np.array([saturate(x) for x in values.ravel().tolist()], np.uint64)
    return wrapped.reshape(values.shape).astype(dtype.numpy)
