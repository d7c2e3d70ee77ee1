"""Runs a Graph with NumPy. This is the oracle for passes and kernels, and never a fallback."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opsmith.errors import error_like, own_errors
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import PRIMITIVES

Array = NDArray[Any]


def interpret(graph: Graph, arguments: Sequence[Any]) -> list[Array]:
    values: dict[Node, Array] = {}
    declared = [dim for node in graph.inputs for dim in node.shape]
    shapes = (np.shape(arguments[node.attr]) if node.shape else () for node in graph.inputs)
    known = sizes.bind(declared, [size for shape in shapes for size in shape])
    with np.errstate(all="ignore"):
        for node in graph.nodes():
            if node.op == "input":
                result = np.asarray(arguments[node.attr], node.dtype.numpy)
            else:
                operands = [values[arg] for arg in node.args]
                result = np.asarray(
                    _evaluate(node, operands, partial(sizes.substitute, values=known))
                )
            values[node] = result.astype(node.dtype.compute.numpy)
        for check in graph.checks:
            if values[check.failed].any():
                raise error_like(check.kind, check.message)
        return [values[node].astype(node.dtype.numpy) for node in graph.outputs]


def _fold(node: Node, x: Array) -> Any:
    name, axes = node.attr
    if name == "first":
        last = np.moveaxis(x, axes, range(-len(axes), 0))
        flat = last.reshape(*last.shape[: -len(axes)], math.prod(x.shape[d] for d in axes))
        return np.expand_dims(flat.argmax(-1), axes)
    function = getattr(np, name)
    x = x.astype(np.float64) if x.dtype.kind == "f" else x
    if node.op == "scan":
        return function.accumulate(x, axes[0], x.dtype)
    ends = {"minimum": np.inf, "maximum": -np.inf}
    start = {"initial": ends[name]} if name in ends and x.dtype.kind == "f" else {}
    return function.reduce(x, axes, x.dtype, keepdims=True, **start)


def _attention(node: Node, q: Array, k: Array, v: Array, mask: Any) -> Any:
    scale, causal, at = node.attr
    scores = q.astype(np.float64) @ k.mT * scale
    scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf) if causal else scores
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    grown = np.where(peak == -np.inf, 0, np.exp(scores - peak))
    return np.moveaxis(grown / np.maximum(grown.sum(-1, keepdims=True), 1) @ v, -2, at)


def _evaluate(node: Node, operands: list[Array], number: Callable[[sizes.Dim], Any]) -> Any:
    shape = tuple(map(number, node.shape))
    operation: list[Any] = [node.op, *operands]
    match operation:
        case ["const"]:
            return np.asarray(node.attr, node.dtype.compute.numpy)
        case ["array"]:
            return node.attr.array
        case ["size"]:
            return number(node.attr)
        case ["view", x]:
            order = [d for d in node.attr if d is not None]
            moved = x.transpose(*order, *(d for d in range(x.ndim) if d not in order))
            return np.broadcast_to(
                moved.reshape([1 if d is None else x.shape[d] for d in node.attr]), shape
            )
        case ["slice", x]:
            picks = (
                number(start) + step * np.arange(n)
                for start, step, n in zip(*node.attr, shape, strict=True)
            )
            return x[np.ix_(*picks)]
        case ["reshape", x]:
            return x.reshape(shape)
        case ["concat", *pieces]:
            return np.concatenate(pieces, node.attr)
        case ["take", x, indices]:
            with own_errors("take"):
                return np.take(x, indices, node.attr)
        case ["reduce" | "scan", x]:
            return _fold(node, x)
        case ["matmul", a, b]:
            return a.astype(np.float64) @ b
        case ["attention", q, k, v, *mask]:
            return _attention(node, q, k, v, mask[0] if mask else np.True_)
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
