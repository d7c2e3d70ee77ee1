"""Bodies that read an image between its pixels."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import reduce
from typing import Any

from opsmith.frontend import indexing, views
from opsmith.frontend.conversion import astype
from opsmith.frontend.elementwise import fn
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType
from opsmith.ir.sizes import Dim
from opsmith.library.aten.common import (
    at_least,
    counted,
    has_kind,
    has_rank,
    refuse,
    same_dtype,
    same_shape,
    wide,
)

Taps = list[tuple[Any, Any]]  # positions along an axis, and their weights


def _scaled(size: Dim, factor: Any) -> Dim:
    """PyTorch rounds the product to float64 first. With a short fraction, that is exact. So it
    is for a factor such as 0.8, unless it lies so far below its fraction that a whole product may
    round down, as 90 * 0.7 does."""
    if isinstance(factor, Value):
        scaled = fn.floor(astype(from_dim(size), FLOAT64) * factor)
        return indexing.count_of(astype(scaled, INT64), "a scaled size")
    near = Fraction(factor).limit_denominator(1024)
    if float(near) == factor and Fraction(factor) >= near - near / 2**54:
        return sizes.floordiv(size * near.numerator, near.denominator)
    return math.floor(current().shapes.pinned(size) * float(factor))


def _targets(x: Value, output_size: Any, factors: Any) -> Iterator[tuple[int, Dim, Dim, Any]]:
    """Each axis, its old and its new size, and the old pixels to a new one if a factor says so."""
    has_rank(x, "the input", 4)
    has_kind(x, "the input", "fu")
    at_least(x.node.shape[1:], 1, "the sizes after the batch")
    if len(factors if output_size is None else output_size) != 2:
        raise refuse("the result needs two sizes or two factors")
    for k, size in enumerate(x.node.shape[2:]):
        factor = None if factors is None else factors[k]
        new = _scaled(size, factor) if output_size is None else views.as_shape(output_size)[k]
        at_least([new], 1, "the result's size")
        yield 2 + k, size, new, factor


def _ratio(size: Dim, new: Dim, factor: Any, align_corners: bool, dtype: DType) -> Value:
    if align_corners:
        return lift(astype(from_dim(size - 1), dtype) / fn.maximum(from_dim(new - 1), 1))
    ratio = astype(from_dim(size), dtype) / from_dim(new)
    if factor is None:
        return lift(ratio)
    return lift(fn.where(lift(factor) > 0, astype(1 / astype(factor, FLOAT64), dtype), ratio))


def _unless_same(size: Dim, new: Dim, steps: Value, at: Value) -> Any:
    """An axis that keeps its size is copied, whatever its factor."""
    return fn.where(astype(from_dim(new - size), INT64) == 0, steps, at)


def _one_of(output_size: Any, scale_factors: Any) -> None:
    if (output_size is None) == (scale_factors is None):
        raise refuse("give either output_size or scale_factors")


def _real_type(x: Value) -> DType:
    return FLOAT64 if x.type is FLOAT64 else FLOAT32


def upsample_nearest2d(input: Value, output_size: Any, scale_factors: Any) -> Value:
    _one_of(output_size, scale_factors)
    targets = list(_targets(input, output_size, scale_factors))
    is_small = astype(from_dim(sum(new for _, _, new, _ in targets)), INT64) <= 128
    for axis, size, new, factor in targets:
        steps = counted(new)
        at = astype(astype(steps, FLOAT32) * _ratio(size, new, factor, False, FLOAT32), INT64)
        if factor is not None:  # PyTorch's kernel for small images then goes by the sizes alone
            doubled = _unless_same(2 * size, new, steps >> 1, at)
            at = fn.where(is_small, _unless_same(size, new, steps, doubled), at)
        input = indexing.take(input, fn.minimum(at, from_dim(size - 1)), axis)
    return input


def _as_pixels(x: Value, like: Value) -> Value:
    return astype(fn.clip(fn.floor(x + 0.5), 0, 255) if like.type is UINT8 else x, like.type)


def _weighted(x: Value, axis: int, at: Value, weight: Value) -> Value:
    return lift(indexing.take(x, at, axis) * views.expand_dims(weight, range(axis + 1 - x.ndim, 0)))


def upsample_bilinear2d(
    input: Value, output_size: Any, align_corners: bool, scale_factors: Any
) -> Value:
    _one_of(output_size, scale_factors)
    x = astype(input, dtype := _real_type(input))
    for axis, size, new, factor in list(_targets(input, output_size, scale_factors))[::-1]:
        steps, last = astype(counted(new), dtype), from_dim(size - 1)
        ratio = _ratio(size, new, factor, align_corners, dtype)
        at = ratio * steps if align_corners else fn.maximum(ratio * (steps + 0.5) - 0.5, 0)
        at = _unless_same(size, new, steps, at)
        low = fn.minimum(astype(at, INT64), last)
        share = fn.clip(at - low, 0, 1)
        x = _weighted(x, axis, low, 1 - share) + _weighted(
            x, axis, fn.minimum(low + 1, last), share
        )
    return _as_pixels(x, input)


def _upsample_bilinear2d_aa(
    self: Value, output_size: Any, align_corners: bool, scales_h: Any, scales_w: Any
) -> Value:
    """A triangle that is as wide as two pixels of the coarser image."""
    x = astype(self, dtype := _real_type(self))
    for axis, size, new, factor in list(_targets(self, output_size, (scales_h, scales_w)))[::-1]:
        ratio = _ratio(size, new, factor, align_corners, dtype)
        reach, centre = fn.maximum(ratio, 1), ratio * (astype(counted(new, 1), dtype) + 0.5)
        # A ratio is at most this, if its factor gave the new size.
        most = sizes.floordiv(size, sizes.maximum(new - 1, 1)) + 1
        at = fn.maximum(astype(centre - reach + 0.5, INT64), 0) + counted(2 * most + 1)
        weight = fn.maximum(1 - abs((at - centre + 0.5) / reach), 0) * (at < from_dim(size))
        weight = weight / fn.sum(weight, 1, keepdims=True)
        terms = _weighted(x, axis, fn.minimum(at, from_dim(size - 1)), weight)
        counts = views.expand_dims(weight != 0, range(axis + 1 - x.ndim, 0))
        x = fn.sum(fn.where(counts, terms, 0), axis + 1)
    return _as_pixels(x, self)


def _reflected(at: Value, low: Any, span: Any) -> Any:
    distance, span = abs(at - low), astype(span, at.type)
    turns = fn.floor(distance / span)
    rest = distance - turns * span
    return fn.where(span > 0, fn.where(turns % 2 == 0, rest, span - rest) + low, 0)


def _cubic(share: Value) -> list[Any]:
    def near(t: Any) -> Any:
        return (1.25 * t - 2.25) * t * t + 1

    def far(t: Any) -> Any:
        return ((3.75 - 0.75 * t) * t - 6) * t + 3

    return [far(share + 1), near(share), near(1 - share), far(2 - share)]


def _taps(at: Value, size: Any, mode: int, padding_mode: int, align_corners: bool) -> Taps:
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
        return [(fn.round(at), 1)]
    low = fn.floor(at)
    return [(low, 1 - (at - low)), (low + 1, at - low)]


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
    rows, cols = (_taps(wide(grid[..., k]), n, *options) for k, n in ((1, height), (0, width)))
    pixels = views.reshape(
        views.moveaxis(wide(input), 1, -1), (batch * sizes.product(image), channels)
    )

    def term(row: Value, col: Value, weight: Any) -> Any:
        there = (row >= 0) & (row < height) & (col >= 0) & (col < width)
        y, x = (astype(fn.where(there, at, 0), INT64) for at in (row, col))
        found = indexing.take(pixels, (counted(batch, 2) * height + y) * width + x, 0)
        return fn.where(there[..., None], found, 0) * views.expand_dims(weight, -1)

    terms = (term(row, col, a * b) for row, a in rows for col, b in cols)
    return views.in_c_order(views.moveaxis(astype(reduce(fn.add, terms), input.type), -1, 1))
