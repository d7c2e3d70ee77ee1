"""Resizing, and sampling at places that the data give."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from opsmith.frameworks.onnx.operands import (
    choice,
    constant,
    dim,
    dims,
    number_or_none,
)
from opsmith.frameworks.onnx.rows.layers import Windows
from opsmith.frameworks.onnx.table import row
from opsmith.frontend.array import indexing, reductions, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.resampling import Taps, picked, resampled
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT32, INT64
from opsmith.ir.primitives import MAXIMUM
from opsmith.ir.sizes import Dim
from opsmith.library.aten import (
    resampling,
)
from opsmith.library.aten.common import (
    counted,
    has_kind,
    same_shape,
    wide,
)


class _Axis(NamedTuple):
    """Its numbers are float32, as ONNX Runtime's are, since ties between pixels follow that."""

    size: Dim
    new: Dim
    scale: Value
    length: Value  # the new size, before it was rounded
    roi: tuple[Any, Any]

    def sources(self, mode: str) -> Any:
        """Where each new pixel lies among the old ones."""
        x, size = astype(counted(self.new), FLOAT32), astype(from_dim(self.size), FLOAT32)
        new, (start, end) = astype(from_dim(self.new), FLOAT32), self.roi
        centred = (x + 0.5) / self.scale - 0.5
        cropped = start * (size - 1) + x * (end - start) * (size - 1) / (new - 1)
        modes = {
            "half_pixel": centred,
            "half_pixel_symmetric": size / 2 * (1 - new / self.length) + centred,
            "pytorch_half_pixel": fn.where(new > 1, centred, 0),
            "align_corners": fn.where(new > 1, x * (size - 1) / (new - 1), 0),
            "asymmetric": x / self.scale,
            "tf_half_pixel_for_nn": (x + 0.5) / self.scale,
            "tf_crop_and_resize": fn.where(new > 1, cropped, (start + end) * (size - 1) / 2),
        }
        return choice("coordinate_transformation_mode", mode, modes)


def _float(x: Any) -> Value:
    return astype(from_dim(x) if isinstance(x, sizes.Size) else x, FLOAT32)


def _by_scale(size: Dim, scale: float, span: Any) -> tuple[Dim, Value, Value]:
    if not 0 < scale < math.inf:
        raise refusal(f"its scales must be positive, not {scale}")
    length = _float(size) * _float(scale)
    length = length if span is None else length * span
    return dim(fn.floor(length), 0), _float(scale), length


def _by_sizes(old: list[Dim], new: list[Dim], policy: str) -> list[tuple[Dim, Value, Value]]:
    scales = [_float(b) / _float(a) for a, b in zip(old, new, strict=True)]
    picks = {"stretch": None, "not_larger": fn.minimum, "not_smaller": fn.maximum}
    if pick := choice("keep_aspect_ratio_policy", policy, picks):
        scales = [scale := reduce(pick, scales)] * len(old)
        new = [dim(fn.floor(scale * _float(n) + 0.5), 0) for n in old]
        return [(b, scale, scale * _float(a)) for a, b in zip(old, new, strict=True)]
    return [(n, scale, _float(n)) for n, scale in zip(new, scales, strict=True)]


def _cubic(t: Value, a: float) -> Value:
    near, far = ((a + 2) * t - (a + 3)) * t * t + 1, ((a * t - 5 * a) * t + 8 * a) * t - 4 * a
    return fn.where(t <= 1, near, fn.where(t < 2, far, 0))


def _taps(axis: _Axis, at: Value, cubic: float | None, antialias: int, excludes: int) -> Taps:
    reach, last = 1 if cubic is None else 2, from_dim(axis.size - 1)
    # A filter against aliasing is wider by the inverse of the scale, which is less than this.
    radius = reach * (
        sizes.floordiv(axis.size, sizes.maximum(axis.new - 1, 1)) + 1 if antialias else 1
    )
    places = astype(fn.floor(at), INT64)[:, None] + counted(2 * radius) - from_dim(radius - 1)
    distance = abs(places - at[:, None]) * (fn.minimum(axis.scale, 1) if antialias else 1)
    weights = fn.maximum(1 - distance, 0) if cubic is None else _cubic(distance, cubic)
    inside = fn.clip(places, 0, last)
    weights = fn.where(inside == places, weights, 0) if excludes else weights
    weights = weights / fn.sum(weights, 1, keepdims=True) if excludes or antialias else weights
    return Taps(inside, weights)


_NEAR_TIE = 1e-6  # a rounded scale moves a half a little. ONNX Runtime allows this much.
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: fn.floor(x) + (x - fn.floor(x) > 0.5 + _NEAR_TIE),
    "round_prefer_ceil": lambda x: fn.floor(x) + (x - fn.floor(x) >= 0.5 - _NEAR_TIE),
    "floor": lambda x: fn.floor(x),
    "ceil": lambda x: fn.ceil(x),
}


@row("Resize")
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    shape: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    listed, how = views.all_axes(axes, x.ndim), coordinate_transformation_mode
    old, crops = [x.node.shape[d] for d in listed], how == "tf_crop_and_resize"
    ends: Any = astype(roi, FLOAT32) if crops else [0.0] * len(old) + [1.0] * len(old)
    boxes = [(ends[k], ends[k + len(old)]) for k in range(len(old))]
    if shape is not None and 0 not in shape.node.shape:
        found = _by_sizes(old, dims(shape, 0), keep_aspect_ratio_policy)
    else:
        rows = zip(old, constant(scales, "scales").tolist(), boxes, strict=True)
        found = [_by_scale(n, scale, b - a if crops else None) for n, scale, (a, b) in rows]
    changed = {
        d: _Axis(size, *own, box)
        for d, size, own, box in zip(listed, old, found, boxes, strict=True)
        if crops
        or how.startswith("tf_")
        or own[0] != size
        or number_or_none(own[1]) not in (1, None)
    }
    cubic = choice("mode", mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
    if mode != "nearest":
        has_kind(x, "what is interpolated", "f")
    # Neighbouring axes go two at a time.
    rank = x.ndim
    for _, run in itertools.groupby(sorted(changed), lambda d: (rank - 1 - d) // 2):
        places = {d: changed[d].sources(how) for d in run}
        if mode == "nearest":
            rounded = choice("nearest_mode", nearest_mode, _ROUNDINGS)
            pixels = [
                fn.clip(astype(rounded(at), INT64), 0, x.shape[d] - 1) for d, at in places.items()
            ]
            x = picked(x, min(places), pixels)
        else:
            taps = [
                _taps(changed[d], at, cubic, antialias, exclude_outside) for d, at in places.items()
            ]
            x = resampled(x, min(places), taps)
    for d, axis in changed.items() if crops else ():
        at = views.expand_dims(axis.sources(how), range(1, x.ndim - d))
        x = fn.where(
            (at < 0) | (at > from_dim(axis.size - 1)), astype(extrapolation_value, x.type), x
        )
    return x


def _terms(x: Value, images: Any, taps: Sequence[resampling.Weighted]) -> Iterator[Value]:
    """The weighted pixels round some points, with zeros outside. `images` says which of the batch
    each point is in. Channels come last."""
    image = x.shape[2:]
    pixels = views.reshape(views.moveaxis(wide(x), 1, -1), (-1, x.node.shape[1]))
    for corner in itertools.product(*taps):
        pairs = list(zip((at for at, _ in corner), image, strict=True))
        there = reduce(operator.and_, ((at >= 0) & (at < n) for at, n in pairs))
        flat = reduce(
            lambda k, own: k * own[1] + astype(fn.where(there, own[0], 0), INT64), pairs, images
        )
        weight = reduce(operator.mul, (weight for _, weight in corner))
        yield fn.where(there[..., None], indexing.take(pixels, flat, 0), 0) * weight[..., None]


def _linear(at: Value) -> resampling.Weighted:
    low = fn.floor(at)
    return [(low, 1 - (at - low)), (low + 1, at - low)]


@row("GridSample")
def _grid_sample(
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    how = choice("mode", mode.removeprefix("bi"), {"linear": 0, "nearest": 1, "cubic": 2})
    edges = choice("padding_mode", padding_mode, {"zeros": 0, "border": 1, "reflection": 2})
    same_shape(grid, (x.node.shape[0], *grid.node.shape[1 : x.ndim - 1], x.ndim - 2), "the grid")
    taps = [
        resampling.grid_taps(wide(grid[..., -k]), n, how, edges, bool(align_corners))
        for k, n in enumerate(x.shape[2:], 1)
    ]
    total = reduce(fn.add, _terms(x, counted(x.node.shape[0], x.ndim - 2), taps))
    return views.moveaxis(astype(total, x.type), -1, 1)


@row("RoiAlign")
def _roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
    version: int = 16,
) -> Value:
    """Its points have the axes: region, row, column, and the two within a bin."""
    is_centred = version >= 16 and coordinate_transformation_mode == "half_pixel"
    boxes = views.expand_dims(wide(rois) * spatial_scale - 0.5 * is_centred, (2, 3, 4, 5))
    taps, counts, used = [], [], []
    for k, bins in enumerate((output_height, output_width)):
        start, size = boxes[:, 1 - k], x.shape[2 + k]
        step = (
            boxes[:, 3 - k] - start if is_centred else fn.maximum(boxes[:, 3 - k] - start, 1)
        ) / bins
        count = fn.ceil(step) if sampling_ratio <= 0 else astype(sampling_ratio, step.type)
        most = fn.maximum(reductions.folded(MAXIMUM, count, None, False), 1)
        points = counted(dim(most, 0), 1 - k)
        at = start + counted(bins, 3 - k) * step + (points + 0.5) * step / count
        is_near = (at >= -1) & (at <= size)
        taps.append(
            [(own, fn.where(is_near, w, 0)) for own, w in _linear(fn.clip(at, 0, size - 1))]
        )
        counts.append(count)
        used.append(points < count)
    first = views.expand_dims(indexing.checked_index(images, x.shape[0]), (1, 2, 3, 4))
    terms, is_used = _terms(x, first, taps), (used[0] & used[1])[..., None]
    if choice("mode", mode, {"avg": False, "max": True}):
        peaks = fn.where(is_used, reduce(fn.maximum, terms), -math.inf)
        result = reductions.folded(MAXIMUM, peaks, (3, 4), True)
        result = fn.where(((counts[0] > 0) & (counts[1] > 0))[..., None], result, 0)
    else:
        total = fn.sum(fn.where(is_used, reduce(fn.add, terms), 0), (3, 4), keepdims=True)
        result = total / fn.maximum(counts[0] * counts[1], 1)[..., None]
    return views.moveaxis(astype(views.squeeze(result, (3, 4)), x.type), -1, 1)


@row("DeformConv")
def _deformed_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Any = None,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
) -> Value:
    """Its points have the axes: image and offset group, the windows', and the taps'."""
    (batch, channels, *image), (outputs, inputs, *kernel) = x.node.shape, w.node.shape
    pool, _ = Windows(kernel, strides, dilations, pads).over(tuple(image))
    rank, count, area = len(image), batch * offset_group, sizes.product(kernel)

    def at_points(own: Value, width: int) -> Value:
        own = views.reshape(wide(own), (count, *kernel, width, *pool.counts))
        return views.moveaxis(own, range(1, rank + 2), range(-rank - 1, 0))

    taps = []
    for d, own in enumerate(pool.taps([1] * rank)):
        places = views.view(own.sources, [{d: 0, rank + d: 1}.get(k) for k in range(2 * rank)])
        taps.append(_linear(at_points(offset, rank)[..., d] + places))
    planes = views.reshape(x, (count, sizes.floordiv(channels, offset_group), *image))
    columns = reduce(fn.add, _terms(planes, counted(count, 2 * rank), taps))
    columns = columns if mask is None else columns * at_points(mask, 1)
    columns = views.reshape(columns, (count, sizes.product(pool.counts), area, -1))
    columns = views.reshape(views.swapaxes(columns, 1, 3), (batch, group, inputs * area, -1))
    result = views.reshape(
        views.reshape(wide(w), (group, -1, inputs * area)) @ columns, (batch, outputs, *pool.counts)
    )
    return astype(
        result if bias is None else result + views.expand_dims(bias, range(1, rank + 1)), x.type
    )
