"""Quantised operators. Their integers are the file's own, and are never rounded again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from opsmith.frameworks.onnx import integer_products, narrow_types, patterns
from opsmith.frameworks.onnx.integer_products import Levels, is_zero, levels_of, spread
from opsmith.frameworks.onnx.narrow_types import Type, decoded, type_named, type_of, typed
from opsmith.frameworks.onnx.operands import (
    choice,
    constant,
    constant_or_none,
    knowledge,
    scalar,
)
from opsmith.frameworks.onnx.rows import layers, recurrent
from opsmith.frameworks.onnx.table import MICROSOFT, row, with_options_of
from opsmith.frontend.array import indexing, reductions, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current, refusal
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.dtypes import FLOAT32, FLOAT64, UINT8, as_dtype
from opsmith.ir.leaves import Captured
from opsmith.ir.primitives import MAXIMUM, MINIMUM
from opsmith.library.aten import pooling
from opsmith.library.aten.common import wide
from opsmith.passes.pack import QUANTISED
from opsmith.passes.panels import Panels, affine_panels
from opsmith.passes.rounding import GROUP


def _levels(x: Value, point: Any, own: Type, saturate: bool = True) -> Value:
    """`x` has been divided by its scale."""
    if not narrow_types.is_integer(own):
        return narrow_types.cast(x + point if point is not None else x, own, saturate)
    levels, info = fn.rint(wide(x)), ml_dtypes.iinfo(own)
    levels = levels if point is None else levels + astype(point, levels.type)
    return typed(astype(fn.clip(levels, info.min, info.max), narrow_types.storage(own)), own)


@row("QuantizeLinear", MICROSOFT + "QuantizeLinear", takes_codes=True)
def quantise(
    x: Value,
    scale: Value,
    point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    own = type_named(output_dtype or 2) if point is None else type_of(point)
    scale = spread(scale, x, axis, block_size)
    dtype = (
        type_named(precision) if precision else scale.type if scale.type.kind == "f" else FLOAT64
    )
    zero = None if point is None or is_zero(point) else spread(point, x, axis, block_size)
    return _levels(
        astype(astype(x, dtype) / astype(scale, dtype), dtype), zero, own, bool(saturate)
    )


@row("DequantizeLinear", MICROSOFT + "DequantizeLinear", takes_codes=True)
def dequantise(
    x: Value,
    scale: Value,
    point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    own = levels_of(x, scale, point, axis=axis, block_size=block_size)
    dtype = as_dtype(type_named(output_dtype)) if output_dtype else own.scale.type
    return astype(astype(own.centred(), dtype.compute) * astype(own.scale, dtype.compute), dtype)


@row("DynamicQuantizeLinear")
def quantise_dynamically(x: Value) -> tuple[Value, Value, Value]:
    low = fn.minimum(reductions.folded(MINIMUM, x, None, False), 0)
    high = fn.maximum(reductions.folded(MAXIMUM, x, None, False), 0)
    scale = fn.where(high == low, 1, (high - low) / 255)
    point = _levels(-low / scale, None, np.dtype(np.uint8))
    return _levels(x / scale, point, np.dtype(np.uint8)), scale, point


def _for_rows(own: Value) -> Value:
    """A vector that belongs to the first factor has an element for each row."""
    return own[:, None] if own.ndim == 1 and own.node.squeezed_rank else own


@row("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_point: Value | None = None, b_point: Value | None = None
) -> Any:
    rows = None if a_point is None else _for_rows(a_point)
    return integer_products.product(Levels(a, rows), Levels(b, b_point))


@row("QLinearMatMul", takes_codes=True)
def _quantised_matmul(
    a: Value,
    a_scale: Value,
    a_point: Value,
    b: Value,
    b_scale: Value,
    b_point: Value,
    scale: Value,
    point: Value,
) -> Value:
    if all(narrow_types.is_integer(type_of(x)) for x in (a, b)):
        sums = astype(matmul_integer(a, b, a_point, b_point), FLOAT32)
    else:
        left = Levels(decoded(a), _for_rows(decoded(a_point))).centred()
        sums = left @ Levels(decoded(b), decoded(b_point)).centred()
    factor = _for_rows(wide(a_scale)) * wide(b_scale) / _for_rows(wide(scale))
    return _levels(sums * factor, _for_rows(decoded(point)), type_of(point))


@row("ConvInteger")
@with_options_of(layers.conv)
def _conv_integer(
    x: Value, w: Value, x_point: Value | None = None, w_point: Value | None = None, **options: Any
) -> Value:
    left = Levels(x, None if x_point is None else scalar(x_point))
    right = Levels(w, None if w_point is None else spread(w_point, w, 0))
    return integer_products.convolution(layers.convolution_of(x, w, **options), left, right)


@row("QLinearConv")
@with_options_of(layers.conv)
def _quantised_conv(
    x: Value,
    x_scale: Value,
    x_point: Value,
    w: Value,
    w_scale: Value,
    w_point: Value,
    scale: Value,
    point: Value,
    bias: Value | None = None,
    **options: Any,
) -> Value:
    sums = _conv_integer(x, w, x_point, w_point, **options)
    factor = scalar(x_scale) * spread(w_scale, sums, 1) / scalar(scale)
    sums = sums if bias is None else sums + spread(bias, sums, 1)
    return _levels(astype(sums, FLOAT32) * factor, scalar(point), type_of(point))


@row(MICROSOFT + "MatMulIntegerToFloat")
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_point: Value | None = None,
    b_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = astype(matmul_integer(a, b, a_point, b_point), FLOAT32) * (wide(a_scale) * wide(b_scale))
    return astype(sums if bias is None else sums + bias, a_scale.type)


@row(MICROSOFT + "DynamicQuantizeMatMul")
def _dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_point: Value | None = None, bias: Value | None = None
) -> Value:
    levels, scale, point = quantise_dynamically(a)
    return matmul_to_float(levels, b, scale, b_scale, point, b_point, bias)


def _unpacked(x: Value, bits: int) -> Value:
    """Each byte's fields along the last axis, from the lowest up."""
    fields = (x[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return views.reshape(fields, (*x.node.shape[:-1], x.node.shape[-1] * (8 // bits)))


def _panels(depth: int, bits: int, *parts: Value) -> Panels:
    """Of constant levels, scales and zero points, which are by column, by block and within it."""
    arrays = np.broadcast_arrays(*(constant(x, "weights") for x in parts))
    count, size = arrays[0].shape[1:]
    levels, scales, points = (x.reshape(len(x), count, -1, GROUP) for x in arrays)
    groups = np.divmod(np.arange(-(-depth // GROUP)), size // GROUP)
    return affine_panels(levels[:, *groups], scales[:, *groups, 0], points[:, *groups, 0], bits)


@row(MICROSOFT + "MatMulNBits")
def _matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    choice("bits", bits, dict.fromkeys((2, 4, 8)))
    count = -(-K // block_size)
    if groups is not None:
        raise refusal("its groups must be in order, with no g_idx")
    levels = views.reshape(_unpacked(views.reshape(b, (N, -1)), bits), (N, count, block_size))
    point: Any = 2 ** (bits - 1)
    if points is not None:
        point = views.reshape(points, (N, -1))
        point = (_unpacked(point, bits)[:, :count] if point.type is UINT8 else point)[..., None]
    weights = (astype(levels, FLOAT32) - point) * wide(views.reshape(scales, (N, count, 1)))
    weights = views.reshape(weights, (N, -1))[:, :K]
    # The file's weights are far smaller, so the folder would leave these to each call.
    if (known := constant_or_none(weights)) is not None:
        weights = knowledge().constant(known)
        if block_size % GROUP == 0 and isinstance(own := weights.node.op, Captured):
            each = views.reshape(scales, (N, count, 1))
            panels = _panels(K, max(bits, 4), levels, wide(each), lift(point))
            is_rounded = accuracy_level == 4 and not current().strict
            if (earlier := own.constant.cache.get(QUANTISED)) is None or earlier.rounds_left:
                own.constant.cache[QUANTISED] = replace(panels, rounds_left=is_rounded)
    result = wide(a) @ weights.T
    return astype(result if bias is None else result + bias, a.type)


def _between_levels(operation: Callable[..., Any], count: int) -> Callable[..., Value]:
    """An operator whose `count` operands and result each come with a scale and a zero point."""

    def body(*inputs: Any, **options: Any) -> Value:
        given: list[Any] = [*inputs, *[None] * (3 * count + 2 - len(inputs))]
        xs = [dequantise(*given[3 * k : 3 * k + 3]) for k in range(count)]
        scale, point = given[-2:]
        zero = None if point is None else scalar(point)
        return _levels(operation(*xs, **options) / scalar(scale), zero, type_of(inputs[0]))

    return with_options_of(operation)(body)


@with_options_of(layers.average_pool)
def _average_pool(x: Value, *, channels_last: int = 0, **options: Any) -> Value:
    """Unlike ONNX's own, it counts the taps past the padding as padding too."""
    channels = -1 if channels_last else 1
    images = views.moveaxis(x, channels, 1)
    if options.pop("count_include_pad", 0):
        ceil_mode = options.pop("ceil_mode", 0)
        pool, _ = layers.Windows(**options).over(images.node.shape[2:], ceil_mode)
        pooled = pooling.averaged(pool, images, options["kernel_shape"])
    else:
        pooled = layers.average_pool(images, **options)
    return views.moveaxis(pooled, 1, channels)


def _softmax(x: Value, *, opset: int, axis: int | None = None) -> Any:
    return fn.softmax(x, patterns.softmax_axes(x, axis, opset))


for _name, _operation, _count in (
    ("AveragePool", _average_pool, 1),
    ("Add", lambda a, b: a + b, 2),
    ("Mul", lambda a, b: a * b, 2),
    ("Sigmoid", lambda x: fn.sigmoid(x), 1),
    ("LeakyRelu", lambda x, *, alpha=0.01: fn.leaky_relu(x, negative_slope=alpha), 1),
    (
        "GlobalAveragePool",
        lambda x, *, channels_last=0: fn.mean(
            x, tuple(range(2 - channels_last, x.ndim - channels_last)), keepdims=True
        ),
        1,
    ),
):
    row(f"{MICROSOFT}QLinear{_name}")(_between_levels(_operation, _count))


@row(MICROSOFT + "QLinearSoftmax")
@with_options_of(_softmax)
def _quantised_softmax(
    x: Value, x_scale: Value, x_point: Value | None, scale: Value, point: Value, **options: Any
) -> Value:
    """ONNX Runtime takes a whole number of levels for a probability of 1."""
    chances = _softmax(dequantise(x, x_scale, x_point), **options)
    return _levels(chances * fn.floor(1 / scalar(scale)), scalar(point), type_of(x))


@row(MICROSOFT + "QLinearConcat")
def _quantised_concat(scale: Value, point: Value, *triples: Value, axis: int) -> Value:
    pieces = (dequantise(*triples[k : k + 3]) for k in range(0, len(triples), 3))
    return views.concat([quantise(x, scale, point) for x in pieces], axis)


@row(MICROSOFT + "QLinearWhere")
def _quantised_where(condition: Value, *inputs: Value) -> Value:
    return _between_levels(lambda a, b: fn.where(condition, a, b), 2)(*inputs)


@row(MICROSOFT + "GatherBlockQuantized", takes_codes=True)
def _gather_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are taken are dequantised."""
    along, axis = (views.one_axis(d, table.ndim) for d in (gather_axis, quantize_axis))
    if not narrow_types.is_integer(type_of(table)):
        raise refusal("its table must be of integers")
    if along == axis:
        raise refusal("its gather_axis and its quantize_axis must differ")
    is_packed, axis = type_of(table) == np.uint8, axis + (indices.ndim - 1) * (along < axis)

    def rows(x: Value) -> Value:
        taken = indexing.take(decoded(x), indices, along)
        return _unpacked(taken, bits) if is_packed else taken

    levels, scales = astype(rows(table), FLOAT32), indexing.take(scales, indices, along)
    point: Any = is_packed * 2 ** (bits - 1)
    if points is not None:
        point = spread(rows(points)[..., : scales.shape[-1]], levels, axis, block_size)
    return astype((levels - point) * wide(spread(scales, levels, axis, block_size)), scales.type)


@row(MICROSOFT + "DynamicQuantizeLSTM")
@with_options_of(recurrent.lstm)
def _dynamic_lstm(x: Value, w: Value, r: Value, *rest: Any, **options: Any) -> list[Value]:
    """Its weights are transposed. The input is quantised as a whole, and the state at each step."""
    *others, w_scale, w_point, r_scale, r_point = rest

    def weights(own: Value, scale: Value, point: Value) -> recurrent.Weights:
        return recurrent.Weights(
            views.swapaxes(own, 1, 2).node.shape,
            lambda a, k, _: _dynamic_matmul(a, own[k], scale[k], point[k]),
        )

    both = weights(w, w_scale, w_point), weights(r, r_scale, r_point)
    return recurrent.lstm(x, *both, *others, **options)


@row(MICROSOFT + "QGemm")
def _quantised_gemm(
    a: Value,
    a_scale: Value,
    a_point: Value,
    b: Value,
    b_scale: Value,
    b_point: Value,
    c: Value | None = None,
    scale: Value | None = None,
    point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_point, b_point)
    result = astype(sums if c is None else sums + c, FLOAT32) * (alpha * a_scale * b_scale)
    return result if scale is None else quantise(result, scale, point)
