"""Exact products of bytes that have zero points, on the kernels that multiply bytes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opsmith.frameworks.onnx.narrow_types import decoded
from opsmith.frameworks.onnx.operands import (
    constant_or_none,
    knowledge,
    made_by,
    number_or_none,
    scalar,
)
from opsmith.frameworks.onnx.table import MICROSOFT
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.windows import padded, part
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir import sizes
from opsmith.ir.convolution import Convolution
from opsmith.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from opsmith.ir.graph import Node
from opsmith.ir.precision import Precision
from opsmith.ir.structural import Matmul, resized
from opsmith.library.aten import (
    convolutions,
)
from opsmith.library.aten.common import (
    same_shape,
)
from opsmith.passes.precision import has_byte_kernel

_EXACT_IN_FLOAT32 = 2**24 // 255**2  # terms of a sum


class Levels(NamedTuple):
    """A quantised tensor. The zero point and the scale broadcast against it."""

    codes: Value
    point: Value | None = None
    scale: Any = 1

    def centred(self) -> Value:
        """`codes - point`. Constant bytes stay bytes where they can, as kernels read those."""
        x, point = self.codes, self.point
        if point is None or is_zero(point):
            return x
        if x.type.kind == "f":
            return lift(x - point)
        known = constant_or_none(gap := astype(x, INT32) - astype(point, INT32))
        if known is not None and known.min(initial=0) >= -128 and known.max(initial=0) < 128:
            return knowledge().constant(known.astype(np.int8))
        return lift(gap)

    def stored_as(self, byte: DType) -> "Levels":
        """The same numbers, with an int32 zero point."""
        point = astype(0 if self.point is None else self.point, INT32)
        if self.codes.type is byte:
            return self._replace(point=point)
        codes = astype(astype(self.codes, UINT8) ^ 128, byte)
        return Levels(codes, point + (128 if byte is UINT8 else -128), self.scale)

    def as_weights(self) -> "Levels | None":
        """As constant signed bytes."""
        if self.codes.type.size > 1 or not knowledge().folder.is_constant(self.codes.node):
            return None
        own = self if (codes := self.centred()).type.size > 1 else Levels(codes, None, self.scale)
        own = own.stored_as(INT8)
        return own._replace(codes=knowledge().folder.folded(own.codes, True))

    def transposed(self) -> "Levels":
        own: list[Any] = [x if x is None or not x.ndim else fn.atleast_2d(x).mT for x in self]
        return Levels(*own)


def is_zero(point: Value | None) -> bool:
    return point is None or ((known := constant_or_none(point)) is not None and not known.any())


def spread(own: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, so that it broadcasts against `x`."""
    own = decoded(own)
    if not own.node.squeezed_rank:
        return scalar(own)
    axis = views.one_axis(axis, x.ndim)
    if not block_size:
        same_shape(own, x.node.shape[axis : axis + 1], "a scale or a zero point")
        return views.expand_dims(own, range(1, x.ndim - axis))
    size = x.node.shape[axis]
    blocks = resized(x.node.shape, axis, sizes.floordiv(size + block_size - 1, block_size))
    same_shape(own, blocks, "a scale or a zero point")
    return part(fn.repeat(own, block_size, axis), axis, 0, size)


def levels_of(
    x: Value,
    scale: Value,
    point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    **_: Any,
) -> Levels:
    zero = None if point is None else spread(point, x, axis, block_size)
    return Levels(decoded(x), zero, spread(scale, x, axis, block_size))


def dequantised(x: Value, w: Value, axis: int) -> tuple[Levels, Levels] | None:
    """In the QDQ form: the bytes that both factors come from, if the first has one scale, and the
    second is constant and has one for each position on `axis` at most."""
    calls = [made_by(own, "DequantizeLinear", MICROSOFT + "DequantizeLinear") for own in (x, w)]
    if not (calls[0] and calls[1]) or x.type is not FLOAT32 or current().strict:
        return None
    a, b = (levels_of(*own.inputs, **own.attributes) for own in calls if own)
    others = (n for d, n in enumerate(b.scale.node.shape, w.ndim - b.scale.ndim) if d != axis)
    is_plain = not a.scale.ndim and all(n == 1 for n in others)
    is_constant = knowledge().folder.is_constant(w.node)
    return (
        (a, b) if is_plain and is_constant and a.codes.type.size == b.codes.type.size == 1 else None
    )


def _on_bytes(op: Matmul | Convolution, a: Value, b: Value) -> Value | None:
    op = replace(op, precision=Precision(a.type, core=knowledge().core))
    like = Node.of(op, (a.node, b.node), INT32)
    if not has_byte_kernel(like):
        return None
    return Value(current().emit(op, like.args, INT32))


def product(a: Levels, b: Levels) -> Any:
    """The int32 matrix product of the two, less their zero points."""
    x, w = a.codes, b.as_weights()
    if w and x.type.size == 1 and x.ndim >= w.codes.ndim == 2:
        current().match(
            x.node.shape[-1],
            w.codes.node.shape[0],
            "cannot multiply {} by {}",
            x.node.shape,
            w.codes.node.shape,
        )
        (left, zero, _), right = a.stored_as(knowledge().byte), w.codes
        stacked = views.broadcast_to(right, (*x.node.shape[:-2], *right.node.shape))
        if (sums := _on_bytes(Matmul(), left, stacked)) is not None:
            if not is_zero(zero):
                sums = sums - zero * fn.sum(right, 0, INT32)
            if not is_zero(w.point):
                rows = fn.sum(left, -1, INT32, keepdims=True)
                sums = sums - w.point * (rows - zero * x.shape[-1])
            return sums
    return astype(a.centred(), INT32) @ astype(b.centred(), INT32)


def convolution(op: Convolution, a: Levels, b: Levels) -> Value:
    """Likewise. The padding stands for zeros, and so holds the zero point."""
    x, w = a.codes, b.as_weights()
    if w and x.type.size == 1 and is_zero(w.point):
        left, zero, _ = a.stored_as(knowledge().byte)
        assert zero is not None
        image, own = views.moveaxis(left, 1, -1), op
        if (fill := number_or_none(zero)) is None:
            for d, (axis, count) in enumerate(zip(op.axes, op.places, strict=True), 1):
                end = (count - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1
                image = padded(
                    image, d, axis.padding, end - axis.padding - x.node.shape[d + 1], zero
                )
            own = replace(op, axes=tuple(axis._replace(padding=0) for axis in op.axes))
        weights = views.moveaxis(w.codes, (0, 1), (-1, -2))
        if (sums := _on_bytes(replace(own, fill=fill or 0), image, weights)) is not None:
            totals = fn.sum(w.codes, tuple(range(1, x.ndim)), INT32)
            return views.moveaxis(sums if fill == 0 else sums - zero * totals, -1, 1)
    terms = sizes.bounds(sizes.product(b.codes.node.shape[1:]))[1]
    dtype = FLOAT32 if terms <= _EXACT_IN_FLOAT32 and x.type.size == 1 else INT32
    left, right = (astype(own.centred(), dtype) for own in (a, b))
    return astype(convolutions.applied(op, left, right, None), INT32)
