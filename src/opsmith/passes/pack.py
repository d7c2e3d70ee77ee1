"""Lays a matmul's constant right operand out in panels ahead of time."""

from dataclasses import replace

import numpy as np

from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType
from opsmith.ir.sizes import Symbol
from opsmith.passes.kernels import Product
from opsmith.passes.plan import Plan, Step

PACKED_BYTES = 64  # as in abi.h


def _panels(matrix: np.typing.NDArray[np.generic], width: int, dtype: DType) -> Constant:
    depth, cols = matrix.shape
    count = -(-cols // width)
    memory = np.zeros(count * depth * width * dtype.size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    panels = memory[start : start + memory.size - 64].view(dtype.numpy).reshape(count, depth, width)
    for index, panel in enumerate(panels):
        part = matrix[:, index * width : (index + 1) * width]
        panel[:, : part.shape[1]] = part
    return Constant(panels)


def pack_constants(plan: Plan) -> Plan:
    """A constant keeps its panels, so every overload shares them."""
    constants = dict(plan.constants)

    def packed(step: Step) -> Step:
        if not isinstance(step.kernel, Product):
            return step
        left, right, *others = step.reads
        offset = sizes.terms(right.address).get((), 0)
        symbol = sizes.lone_atom(right.address - offset)
        shape, strides = right.shape[:2], right.strides[:2]
        fixed = all(isinstance(dim, int) for dim in (*shape, *strides))
        if symbol not in plan.constants or not fixed or set(right.strides[2:]) != {0}:
            return step
        constant, dtype = plan.constants[symbol], right.dtype.compute
        key = (offset, shape, strides, width := PACKED_BYTES // dtype.size)
        if shape[0] == 0 or sizes.bounds(shape[1])[1] < width // 2:  # mostly padding
            return step
        if key not in constant.forms:
            matrix = np.ndarray(shape, right.dtype.numpy, constant.array, offset, strides)  # type: ignore[arg-type]
            constant.forms[key] = _panels(matrix, width, dtype)
        constants[panels := Symbol("panels")] = constant.forms[key]
        right = replace(right, address=panels.size, dtype=dtype)
        return replace(step, kernel=replace(step.kernel, b=None), reads=(left, right, *others))

    return replace(plan, steps=list(map(packed, plan.steps)), constants=constants)
