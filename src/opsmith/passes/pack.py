"""Lays constant weights out ahead of time, in the columns that the inner loops read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.convolution import Axis, Convolution
from opsmith.ir.dtypes import FLOAT32, DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Captured
from opsmith.ir.primitives import CONVERT
from opsmith.ir.sizes import Symbol
from opsmith.ir.structural import Array, Rearrangement
from opsmith.passes.kernels import Product
from opsmith.passes.plan import Plan, Step

PACKED_BYTES = 64  # as in abi.h
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])  # as in taps.h
# Winograd's weights are four times the size. With fewer windows, reading them takes the time saved.
_WINOGRAD_WINDOWS, _WINOGRAD_CHANNELS = 100, 32


def _panels(matrices: Array, dtype: DType) -> Constant:
    """Those of each matrix in turn."""
    (groups, depth, cols), width = matrices.shape, PACKED_BYTES // dtype.size
    count = -(-cols // width)
    memory = np.zeros(groups * count * depth * PACKED_BYTES + 64, np.uint8)
    start = -memory.ctypes.data % 64
    panels = memory[start : start + memory.size - 64].view(dtype.numpy)
    panels = panels.reshape(groups * count, depth, width)
    for index, panel in enumerate(panels):
        part = matrices[index // count, :, index % count * width :][:, :width]
        panel[:, : part.shape[1]] = part
    return Constant(panels)


def _form(constant: Constant, key: Any, make: Callable[[], Constant]) -> Constant:
    """A constant keeps its forms, so every overload shares them."""
    if key not in constant.forms:
        constant.forms[key] = make()
    return constant.forms[key]  # type: ignore[no-any-return]


def _is_fixed(node: Node) -> bool:
    while isinstance(node.op, Rearrangement) or node.op is CONVERT:
        if not all(isinstance(dim, int) for dim in (*node.shape, *getattr(node.op, "starts", ()))):
            return False
        node = node.args[0]
    return isinstance(node.op, Captured)


def _held(node: Node) -> tuple[Constant, Any, Array]:
    """The constant that a fixed node comes from, the steps from there, and the node's elements."""
    if isinstance(node.op, Captured):
        return node.op.constant, (), node.op.constant.array
    constant, steps, array = _held(node.args[0])
    if isinstance(node.op, Rearrangement):
        return constant, (*steps, node.op), node.op.reference(lambda dim: dim, array)
    return constant, (*steps, node.dtype), array.astype(node.dtype.numpy)


def fix_weights(graph: Graph) -> Graph:
    """A convolution's constant weights become one array, in the order that it reads them."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Convolution) and _is_fixed(w := args[1]):
            source, steps, array = _held(w)
            constant = _form(source, steps, lambda: Constant(np.ascontiguousarray(array)))
            args = args[0], Node.of(Captured(constant), (), w.dtype, w.location)
            return Node.of(replace(node.op, is_fixed=True), args, node.dtype, node.location)
        return node.with_args(args)

    return graph.rewrite(rule)


def _suits_winograd(op: Convolution, weights: Array) -> bool:
    inputs, outputs = weights.shape[-2:]
    return (
        not (op.strict or op.transposed)
        and (op.groups, weights.dtype) == (1, FLOAT32.numpy)
        and [axis._replace(padding=0) for axis in op.axes] == [Axis(3, 1, 1, 0)] * 2
        and inputs % 16 == 0
        and min(inputs, outputs) >= _WINOGRAD_CHANNELS
        and sizes.bounds(sizes.product(op.places))[1] >= _WINOGRAD_WINDOWS
        and bool(np.isfinite(weights).all())
    )


def _for_winograd(weights: Array) -> Array:
    apart = (_POINTS[:, None] - _POINTS + np.eye(5)).prod(1, keepdims=True)
    turn = np.vstack([np.vander(_POINTS, 3, increasing=True) / apart, [0, 0, 1]])
    return (np.kron(turn, turn) @ weights.reshape(9, -1)).reshape(-1, weights.shape[-1])


def _of_convolution(kernel: Product, op: Convolution, constant: Constant, dtype: DType) -> Any:
    if not isinstance(groups := op.groups, int) or not (weights := constant.array).size:
        return None
    inputs, outputs = weights.shape[-2:]
    winograd = _suits_winograd(op, weights)
    groups = 1 if (inputs, outputs) == (1, groups) else groups  # a depthwise one's are one matrix

    def make() -> Constant:
        matrix = _for_winograd(weights) if winograd else weights
        return _panels(matrix.reshape(-1, groups, outputs // groups).swapaxes(0, 1), dtype)

    return replace(kernel, winograd=winograd), _form(constant, (groups, winograd), make)


def _of_matmul(kernel: Product, right: Layout, constant: Constant, offset: int) -> Any:
    shape, strides, dtype = right.shape[:2], right.strides[:2], right.dtype.compute
    if not all(isinstance(dim, int) for dim in (*shape, *strides)) or set(right.strides[2:]) != {0}:
        return None
    if (
        shape[0] == 0 or sizes.bounds(shape[1])[1] * dtype.size < PACKED_BYTES // 2
    ):  # mostly padding
        return None
    matrix = np.ndarray(shape, right.dtype.numpy, constant.array, offset, strides)  # type: ignore[arg-type]
    return kernel, _form(constant, (offset, shape, strides), lambda: _panels(matrix[None], dtype))


def pack_constants(plan: Plan) -> Plan:
    constants = dict(plan.constants)

    def packed(step: Step) -> Step:
        if not isinstance(kernel := step.kernel, Product):
            return step
        left, right, *others = step.reads
        offset = sizes.terms(right.address).get((), 0)
        if (symbol := sizes.lone_atom(right.address - offset)) not in plan.constants:
            return step
        constant, dtype = plan.constants[symbol], right.dtype.compute
        if isinstance(kernel.op, Convolution):
            found = (
                _of_convolution(kernel, kernel.op, constant, dtype) if kernel.op.is_fixed else None
            )
        else:
            found = _of_matmul(kernel, right, constant, offset)
        if not found:
            return step
        kernel, constants[panels := Symbol("panels")] = found
        right = replace(right, address=panels.size, dtype=dtype)
        label = step.label + " by Winograd's method" * kernel.winograd
        kernel = replace(kernel, b=None)
        return replace(step, label=label, kernel=kernel, reads=(left, right, *others))

    return replace(plan, steps=list(map(packed, plan.steps)), constants=constants)
