"""Bodies that resample an image: interpolation and grid sampling."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.resampling import Taps, has_sparse_product, picked, resampled
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.primitive_calls import flat_in
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType
from opsmith.ir.sizes import Dim
from opsmith.library.aten.common import (
    at_least,
    counted,
    has_kind,
    has_rank,
    pulled_back,
    refuse,
    same_dtype,
    same_shape,
    wide,
)

_WIDE = 16  # channels, which fill a vector
Weighted = list[tuple[Any, Any]]  # positions along an axis, and their weights
Target = tuple[int, Dim, Dim, Any]  # an axis, its old and its new size, and any factor between them


def as_fraction(factor: float) -> Fraction | None:
    """A short fraction that scales every size as the factor does. PyTorch rounds the product to
    float64 and then down, so a factor may fall short only by what rounding hides."""
    fraction = Fraction(factor).limit_denominator(1024)
    is_near = float(fraction) == factor and fraction - Fraction(factor) <= fraction / 2**54
    return fraction if is_near else None


def scaled(size: Dim, factor: Any) -> Dim:
    if isinstance(factor, Value):
        product = fn.floor(astype(from_dim(size), FLOAT64) * factor)
        return indexing.count_of(astype(product, INT64), "a scaled size")
    if fraction := as_fraction(factor):
        return sizes.floordiv(size * fraction.numerator, fraction.denominator)
    return math.floor(current().shapes.pinned(size) * float(factor))


def _targets(x: Value, output_size: Any, factors: Any) -> Iterator[Target]:
    has_kind(x, "the input", "fu")
    at_least(x.node.shape[1:], 1, "the sizes after the batch")
    if len(factors if output_size is None else output_size) != x.ndim - 2:
        raise refuse(f"the result needs {x.ndim - 2} sizes or factors")
    for k, size in enumerate(x.node.shape[2:]):
        factor = None if factors is None else factors[k]
        new = scaled(size, factor) if output_size is None else views.as_shape(output_size)[k]
        at_least([new], 1, "the result's size")
        yield 2 + k, size, new, factor


def _ratio(size: Dim, new: Dim, factor: Any, align_corners: bool, dtype: DType) -> Value:
    if align_corners:
        span = (size - 1) * sizes.minimum(new - 1, 1)  # one pixel is the first
        return lift(astype(from_dim(span), dtype) / fn.maximum(from_dim(new - 1), 1))
    ratio = astype(from_dim(size), dtype) / from_dim(new)
    if factor is None:
        return lift(ratio)
    return lift(fn.where(lift(factor) > 0, astype(1 / astype(factor, FLOAT64), dtype), ratio))


def _unless_same(size: Dim, new: Dim, steps: Value, at: Value) -> Any:
    """An axis that keeps its size is copied, whatever its factor."""
    return fn.where(astype(from_dim(new - size), INT64) == 0, steps, at)


def _one_of(x: Value, output_size: Any, scale_factors: Any) -> None:
    has_rank(x, "the input", 4)
    if (output_size is None) == (scale_factors is None):
        raise refuse("give either output_size or scale_factors")


def _real_type(x: Value) -> DType:
    return FLOAT64 if x.type is FLOAT64 else FLOAT32


def _nearest(x: Value, targets: Sequence[Target], is_exact: bool, is_backward: bool) -> Value:
    """PyTorch has two kernels. That for small 2-d images works in float32, and goes by the sizes
    alone where an axis stays or doubles. Its backward pass does so for all."""
    total = astype(from_dim(sum(new for _, _, new, _ in targets)), INT64)
    is_small = is_backward or (len(targets) == 2 and total <= 128)
    sources = []
    for _, size, new, factor in targets:
        steps = counted(new)
        places = (
            (astype(steps, dtype) + 0.5 * is_exact) * _ratio(size, new, factor, False, dtype)
            for dtype in (FLOAT32, _real_type(x))
        )
        at, in_large = (astype(astype(place, FLOAT32), INT64) for place in places)
        if factor is not None and not is_exact:
            at = _unless_same(size, new, steps, _unless_same(2 * size, new, steps >> 1, at))
        at = fn.where(is_small, at, in_large)
        sources.append(fn.minimum(at, from_dim(size - 1)))
    return picked(x, 2, sources)


def _as_pixels(x: Value, like: Value) -> Value:
    return astype(fn.clip(fn.floor(x + 0.5), 0, 255) if like.type is UINT8 else x, like.type)


def _weighted(x: Value, axis: int, at: Value, weight: Value) -> Value:
    return lift(indexing.take(x, at, axis) * views.expand_dims(weight, range(axis + 1 - x.ndim, 0)))


def _in_fixed_point(x: Value, axis: int, taps: Weighted) -> Value:
    """As PyTorch resizes uint8: weights in int16 fixed point, and rounding after each axis."""
    places, weights = (views.stack(column) for column in zip(*taps, strict=True))
    # Weighted that an edge clamps to the same pixel are merged before rounding.
    coincide, numbers = places[:, None] == places, counted(len(taps), 1)
    is_first = fn.argmax(coincide, 1) == numbers
    weights = fn.where(is_first, fn.sum(fn.where(coincide, weights, 0), 1), 0)
    unit = fn.exp2(astype(fn.ceil(fn.log2((2**15 - 0.5) / fn.max(weights))) - 1, FLOAT64))
    weights = fn.trunc(weights * unit + fn.copysign(0.5, weights)) / unit
    total = fn.sum(_weighted(x, axis, places, astype(weights, x.type)), axis)
    return fn.clip(fn.floor(total + 0.5), 0, 255)


def _interpolated(
    input: Value, targets: Sequence[Target], is_cubic: bool, aligned: bool, is_backward: bool
) -> Value:
    dtype = FLOAT64 if input.type is UINT8 else _real_type(input)
    x, each = astype(input, dtype), list[Taps]()
    change = sum(sizes.magnitude(new - size) for _, size, new, _ in targets)
    for axis, size, new, factor in targets[::-1]:
        steps, last = astype(counted(new), dtype), from_dim(size - 1)
        ratio = _ratio(size, new, factor, aligned, dtype)
        at = ratio * steps if aligned else ratio * (steps + 0.5) - 0.5
        if not is_cubic or input.type is UINT8:
            at = _unless_same(size, new, steps, at if is_cubic else fn.maximum(at, 0))
        elif is_backward:  # it copies only if every axis keeps its size
            at = _unless_same(0, change, steps, at)
        low = fn.minimum(astype(fn.floor(at), INT64), last)
        frac = fn.clip(at - low, 0, 1)
        weights = enumerate(_cubic(frac), -1) if is_cubic else enumerate((1 - frac, frac))
        # An axis that keeps its size reads no neighbour, whose NaN would spread.
        step = 1 if is_cubic else from_dim(sizes.minimum(sizes.magnitude(new - size), 1))
        taps = [(fn.clip(low + k * step, 0, last), weight) for k, weight in weights]
        if input.type is UINT8:
            x = _in_fixed_point(x, axis, taps)
        else:
            sources, factors = (views.stack(column, 1) for column in zip(*taps, strict=True))
            each.insert(0, Taps(sources, factors))
    return resampled(input, 2, each) if each else astype(x, input.type)


def _antialiased(x: Value, targets: Sequence[Target], aligned: bool, is_backward: bool) -> Value:
    """By a triangle filter as wide as two pixels of the coarser image."""
    dtype, each = _real_type(x), []
    for _, size, new, factor in targets:
        ratio = _ratio(size, new, factor, aligned, dtype)
        if not is_backward:  # PyTorch's gradient filters an axis that its result only copies
            ratio = _unless_same(size, new, astype(1, dtype), ratio)
        support, centre = fn.maximum(ratio, 1), ratio * (astype(counted(new, 1), dtype) + 0.5)
        # An upper bound on `ratio`, given that its factor gave the new size.
        most = sizes.floordiv(size, sizes.maximum(new - 1, 1)) + 1
        at = fn.maximum(astype(centre - support + 0.5, INT64), 0) + counted(2 * most + 1)
        end = fn.minimum(astype(centre + support + 0.5, INT64), from_dim(size))
        if not is_backward:
            end = _unless_same(size, new, counted(new, 1) + 1, end)
        weight = fn.maximum(1 - abs((at - centre + 0.5) / support), 0) * (at < end)
        weight = weight / fn.sum(weight, 1, keepdims=True)
        each.append(Taps(fn.where(at < end, at, -1), weight, has_gaps=True))
    return _as_pixels(resampled(x if x.type.kind == "f" else astype(x, dtype), 2, each), x)


def _resized(
    x: Value, size: Any, is_backward: bool, mode: str, aligned: bool, factors: Any
) -> Value:
    targets = list(_targets(x, size, factors))
    if mode == "antialiased":
        return _antialiased(x, targets, aligned, is_backward)
    if mode in ("linear", "cubic"):
        return _interpolated(x, targets, mode == "cubic", aligned, is_backward)
    return _nearest(x, targets, mode == "nearest-exact", is_backward)


def resized(x: Value, size: Any, *options: Any) -> Value:
    """The options are a mode (nearest, nearest-exact, linear, cubic or antialiased), whether the
    corners are aligned, and the factors."""
    result = _resized(x, size, False, *options)
    return overridden([result], [x], lambda g: [resized_backward(g, x.shape[2:], *options)], False)[
        0
    ]


def resized_backward(g: Value, size: Any, *options: Any) -> Value:
    shape = (*g.node.shape[:2], *views.as_shape(size))
    return pulled_back(lambda x: _resized(x, g.shape[2:], True, *options), shape, g)


def upsample_nearest2d(input: Value, output_size: Any, scale_factors: Any) -> Value:
    _one_of(input, output_size, scale_factors)
    return resized(input, output_size, "nearest", False, scale_factors)


def upsample_bilinear2d(
    input: Value, output_size: Any, align_corners: bool, scale_factors: Any
) -> Value:
    _one_of(input, output_size, scale_factors)
    return resized(input, output_size, "linear", align_corners, scale_factors)


def _upsample_bilinear2d_aa(
    self: Value, output_size: Any, align_corners: bool, scales_h: Any, scales_w: Any
) -> Value:
    has_rank(self, "the input", 4)
    return resized(self, output_size, "antialiased", align_corners, (scales_h, scales_w))


def _reflected(at: Value, low: Any, span: Any) -> Any:
    distance, span = abs(at - low), astype(span, at.type)
    flips = fn.floor(distance / span)
    rest = distance - flips * span
    return fn.where(span > 0, fn.where(flips % 2 == 0, rest, span - rest) + low, 0)


def _cubic(frac: Value) -> list[Any]:
    def near(t: Any) -> Any:
        return (1.25 * t - 2.25) * t * t + 1

    def far(t: Any) -> Any:
        return ((3.75 - 0.75 * t) * t - 6) * t + 3

    return [far(frac + 1), near(frac), near(1 - frac), far(2 - frac)]


def grid_taps(at: Value, size: Any, mode: int, padding_mode: int, align_corners: bool) -> Weighted:
    def inside(at: Value) -> Any:
        if padding_mode == 2:
            at = _reflected(at, *((0, size - 1) if align_corners else (-0.5, size)))
        if padding_mode == 0:
            return at
        return fn.where(at > 0, fn.where(at < size - 1, at, size - 1), 0)  # no gradient at the ends

    at = (at + 1) / 2 * (size - 1) if align_corners else ((at + 1) * size - 1) / 2
    if mode == 2:
        low = fn.floor(at)
        return [(inside(low + k), weight) for k, weight in enumerate(_cubic(at - low), -1)]
    at = inside(at)
    if mode == 1:
        return [(fn.round(at), flat_in(at, fn.ones_like(at)))]
    low = fn.floor(at)
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def _gathered_sum(pixels: Value, taps: Sequence[tuple[Value, Value, Any]]) -> Any:
    """Each tap has its pixel, whether that is in the image, and its weight."""
    terms = (
        fn.where(there[..., None], indexing.take(pixels, at, 0), 0) * views.expand_dims(weight, -1)
        for at, there, weight in taps
    )
    return reduce(fn.add, terms)


def _sparse_sum(pixels: Value, taps: Sequence[tuple[Value, Value, Any]]) -> Value:
    """It stores no tap's pixels, but needs many channels, and gives the weights no gradient."""
    at, there, weights = (views.stack(own, -1) for own in zip(*taps, strict=True))
    weights = fn.where(there, weights, weights * 0)  # a NaN outside the image still spreads
    shape, count = at.node.shape[:-1], sizes.product(at.node.shape[:-1])
    parts = fn.where(there | (weights != weights), at, -1), weights
    sources, factors = (views.reshape(x, (count, len(taps))) for x in parts)
    own = Taps(sources, factors, has_gaps=True)
    return views.reshape(resampled(pixels, 0, [own]), (*shape, pixels.node.shape[1]))


def grid_sampler_2d(
    input: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    """The modes are bilinear, nearest and bicubic, and zeros, border and reflection."""
    has_rank(input, "the input", 4)
    has_rank(grid, "grid", 4)
    has_kind(input, "the input", "f")
    same_dtype(input, grid=grid)
    if not {interpolation_mode, padding_mode} <= {0, 1, 2}:
        raise refuse("interpolation_mode and padding_mode are 0, 1 or 2")
    batch, channels, *image = input.node.shape
    same_shape(grid, (batch, *grid.node.shape[1:3], 2), "grid")
    at_least(image, 1, "the image's sizes")
    height, width = map(from_dim, image)
    options = interpolation_mode, padding_mode, align_corners
    rows, cols = (grid_taps(wide(grid[..., k]), n, *options) for k, n in ((1, height), (0, width)))
    pixels = views.reshape(
        views.moveaxis(wide(input), 1, -1), (batch * sizes.product(image), channels)
    )

    def tap(row: Value, col: Value, weight: Any) -> tuple[Value, Value, Any]:
        there = (row >= 0) & (row < height) & (col >= 0) & (col < width)
        y, x = (astype(fn.where(there, at, 0), INT64) for at in (row, col))
        return (counted(batch, 2) * height + y) * width + x, there, weight

    taps = [tap(row, col, a * b) for row, a in rows for col, b in cols]
    is_sparse = has_sparse_product(input) and len(taps) > 1 and not current().differentiating
    is_sparse = is_sparse and sizes.bounds(channels)[0] >= _WIDE
    total = (_sparse_sum if is_sparse else _gathered_sum)(pixels, taps)
    return views.in_c_order(views.moveaxis(astype(total, input.type), -1, 1))
