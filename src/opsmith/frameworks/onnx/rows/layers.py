"""Matrix products, convolutions and pools."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from opsmith.frameworks.onnx import integer_products, patterns
from opsmith.frameworks.onnx.operands import (
    choice,
    dims,
)
from opsmith.frameworks.onnx.table import row, with_options_of
from opsmith.frontend.array import indexing, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.convolution import Axis, Convolution
from opsmith.ir.dtypes import FLOAT32
from opsmith.ir.sizes import Dim, Shape
from opsmith.library.aten import (
    convolutions,
    pooling,
)
from opsmith.library.aten.common import (
    at_least,
    at_most,
    counted,
    has_rank,
    pulled_back,
    same_shape,
    wide,
)


def _product(a: Value, b: Value, transposes_a: int = 0, transposes_b: int = 0) -> Any:
    if (
        b.ndim == 2
        and a.ndim > 1
        and (found := integer_products.dequantised(a, b, int(not transposes_b)))
    ):
        x, w = (
            own.transposed() if flag else own
            for own, flag in zip(found, (transposes_a, transposes_b), strict=True)
        )
        return astype(integer_products.product(x, w), FLOAT32) * (x.scale * w.scale)
    return (a.mT if transposes_a and a.ndim > 1 else a) @ (b.mT if transposes_b else b)


@row("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return astype(_product(a, b), a.type) if (found := patterns.attended(a, b)) is None else found


@row("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    has_rank(b, "B", 2)
    result = _product(a, b, transA, transB)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta != 0:
        result = result + views.broadcast_to(c if beta == 1 else c * beta, result.node.shape)
    return astype(result, a.type)


class Windows(NamedTuple):
    """The attributes that convolutions and pools share."""

    kernel_shape: Any = None
    strides: Any = None
    dilations: Any = None
    pads: Any = None
    auto_pad: str = "NOTSET"

    def listed(self, rank: int) -> Iterator[tuple[Axis, Dim]]:
        """Each axis, and the padding after it."""
        pads = self.pads if self.pads and self.auto_pad == "NOTSET" else [0] * 2 * rank
        steps = self.kernel_shape, self.strides or [1] * rank, self.dilations or [1] * rank
        at_least([n for own in steps for n in own], 1, "its kernel's sizes, strides and dilations")
        at_least(pads, 0, "its pads")
        for *own, after in zip(*steps, pads[:rank], pads[rank:], strict=True):
            yield Axis(*own), after

    def split(self, total: Dim) -> tuple[Dim, Dim]:
        """The padding before and after."""
        half = sizes.floordiv(total, 2)
        return (half, total - half) if self.auto_pad == "SAME_UPPER" else (total - half, half)

    @property
    def is_same(self) -> bool:
        modes = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
        return bool(choice("auto_pad", self.auto_pad, modes))

    def over(self, image: Shape, ceil_mode: int = 0) -> tuple[pooling.Pool, list[Dim]]:
        """Also gives the padding after each axis."""
        axes, counts, afters = [], [], []
        for size, (axis, after) in zip(image, self.listed(len(image)), strict=True):
            taps, stride, dilation, before = axis
            extent = (taps - 1) * dilation + 1
            if self.is_same:
                count = sizes.floordiv(size + stride - 1, stride)
                before, after = self.split(
                    sizes.positive_part((count - 1) * stride + extent - size)
                )
            elif (
                ceil_mode and self.auto_pad == "NOTSET"
            ):  # the last window starts before the padding
                count = sizes.floordiv(size + before + after - extent + stride - 1, stride) + 1
                count = sizes.minimum(count, sizes.floordiv(size + before - 1, stride) + 1)
            else:
                count = sizes.floordiv(size + before + after - extent, stride) + 1
            at_most(1, count, "its windows do not fit in {}", image)
            axes.append(axis._replace(padding=before))
            counts.append(sizes.positive_part(count))
            afters.append(after)
        return pooling.Pool(tuple(axes), tuple(counts)), afters


def _for_weights(w: Value, kernel_shape: Any, *others: Any) -> Windows:
    if kernel_shape:
        same_shape(w, (*w.node.shape[:2], *kernel_shape), "the weights")
    return Windows(w.node.shape[2:], *others)


def convolution_of(
    x: Value,
    w: Value,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
) -> Convolution:
    groups = convolutions.checked_groups(x, astype(w, x.type), False, group)
    own = _for_weights(w, kernel_shape, strides, dilations, pads, auto_pad)
    pool, _ = own.over(x.node.shape[2:])
    return Convolution(pool.axes, groups, pool.counts)


@row("Conv")
@with_options_of(convolution_of)
def conv(x: Value, w: Value, bias: Value | None = None, **options: Any) -> Any:
    op = convolution_of(x, w, **options)
    if not (found := integer_products.dequantised(x, w, 0)):
        return convolutions.applied(op, x, w, bias)
    sums = views.moveaxis(integer_products.convolution(op, *found), 1, -1)
    result = astype(sums, FLOAT32) * views.ravel(found[0].scale * found[1].scale)
    return views.moveaxis(result if bias is None else result + bias, -1, 1)


@row("ConvTranspose")
def _conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    output_padding: Any = None,
    output_shape: Any = None,
) -> Value:
    own, image = _for_weights(w, kernel_shape, strides, dilations, pads, auto_pad), x.node.shape[2:]
    rows = zip(image, own.listed(len(image)), output_padding or [0] * len(image), strict=True)
    axes, places = [], []
    for d, (size, (axis, after), more) in enumerate(rows, -len(image)):
        whole = (size - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1 + more
        length = whole - axis.padding - after
        if output_shape or own.is_same:
            length = output_shape[d] if output_shape else sizes.minimum(size * axis.stride, whole)
            axis = axis._replace(padding=own.split(sizes.positive_part(whole - length))[0])
        at_least([length], 1, "the result's size")
        axes.append(axis)
        places.append(sizes.positive_part(length))
    groups = convolutions.checked_groups(x, w, True, group)
    return convolutions.applied(Convolution(tuple(axes), groups, tuple(places), True), x, w, bias)


@row("MaxPool")
def _max_pool(
    x: Value,
    *,
    kernel_shape: Any,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: int = 1,
) -> Any:
    batch, channels, *image = x.node.shape
    pool, _ = Windows(kernel_shape, strides, dilations, pads, auto_pad).over(
        tuple(image), ceil_mode
    )
    values, indices = pooling.max_pooled(pool, x)
    if outputs < 2:
        return values
    if storage_order:
        places = views.reshape(counted(sizes.product(image)), image[::-1])
        indices = indexing.take(places.T, indices)
    planes = views.reshape(counted(batch * channels), (batch, channels, *[1] * len(image)))
    return values, indices + planes * from_dim(sizes.product(image))


@row("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Any,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    image = x.node.shape[2:]
    pool, afters = Windows(kernel_shape, strides, dilations, pads, auto_pad).over(image, ceil_mode)
    divisors = []
    for size, axis, after, taps in zip(
        image, pool.axes, afters, pool.taps([1] * len(image)), strict=True
    ):
        low, high = (-axis.padding, size + after) if count_include_pad else (0, size)
        is_inside = (taps.sources >= from_dim(low)) & (taps.sources < from_dim(high))
        divisors.append(fn.sum(is_inside, 1, keepdims=True))
    return pooling.averaged(pool, x, divisors)


@row("LpPool")
def _lp_pool(
    x: Value,
    *,
    kernel_shape: Any,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Value:
    own = Windows(kernel_shape, strides, dilations, pads, auto_pad)
    pool, _ = own.over(x.node.shape[2:], ceil_mode)
    return astype(pooling.averaged(pool, abs(wide(x)) ** p, [1] * (x.ndim - 2)) ** (1 / p), x.type)


@row("MaxUnpool")
def _max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Any,
    strides: Any = None,
    pads: Any = None,
) -> Value:
    own = Windows(kernel_shape, strides, None, pads).listed(x.ndim - 2)
    pairs = zip(x.node.shape[2:], own, strict=True)
    image = ((n - 1) * a.stride + a.taps - a.padding - after for n, (a, after) in pairs)
    shape = [*x.node.shape[:2], *image] if output_shape is None else dims(output_shape, 0)
    zeros = views.filled(sizes.product(shape), 0, x.type)
    return views.reshape(writes.scattered(zeros, indexing.not_negative(indices), x, 0), shape)


@row("Col2Im")
def _col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
) -> Value:
    image, block = tuple(dims(image_shape, 0)), dims(block_shape, 0)
    pool, _ = Windows(block, strides, dilations, pads).over(image)
    batch, channels = x.node.shape[0], sizes.floordiv(x.node.shape[1], sizes.product(block))
    taps = views.reshape(wide(x), (batch, channels, *block, *pool.counts))
    taps = views.moveaxis(taps, range(2, 2 + len(block)), range(-len(block), 0))
    return astype(
        pulled_back(partial(pool.windows, fill=0), (batch, channels, *image), taps), x.type
    )
