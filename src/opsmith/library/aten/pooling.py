"""Bodies of the pooling operators: sparse products, or where a target has none, folds over a window
view."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import Any

from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.resampling import Taps, has_sparse_product, resampled, sparse_product
from opsmith.frontend.array.windows import padded, split_axis, windows
from opsmith.frontend.array.writes import scattered_along
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.primitive_calls import unchecked_quotient
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.convolution import Axis
from opsmith.ir.dtypes import FLOAT64
from opsmith.ir.primitives import ADD
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.sparse import Combine
from opsmith.library.aten.common import (
    at_least,
    at_most,
    counted,
    each_axis,
    has_kind,
    has_rank,
    pulled_back,
    refuse,
    same_shape,
    wide,
)
from opsmith.library.aten.indexed import extreme, gather

_UNROLLED = 9  # taps, up to which a fold is elementwise work that fuses with its neighbours
_NO_INDEX = 2**62


def _check_images(x: Value, count: int, kinds: str) -> None:
    has_rank(x, "the input", count + 1, count + 2)
    has_kind(x, "the input", kinds)
    at_least(x.node.shape[-count - 1 :], 1, "the sizes after the batch")


@dataclass(frozen=True)
class Pool:
    axes: tuple[Axis, ...]
    counts: Shape

    @classmethod
    def of(cls, image: Shape, ceil_mode: bool, *lists: Any) -> "Pool":
        """The lists are the kernel's size, the stride, the dilation and the padding."""
        given = lists[0], lists[1] or lists[0], *lists[2:]
        names = "kernel_size", "stride", "dilation", "padding"
        columns = [each_axis(own, len(image), name) for own, name in zip(given, names, strict=True)]
        for column, name in zip(columns, names, strict=True):
            at_least(column, int(name != "padding"), name)
        axes, counts = tuple(map(Axis, *columns)), []
        for size, (taps, stride, dilation, padding) in zip(image, axes, strict=True):
            at_most(2 * padding, taps, "the padding must be at most half of the kernel's size")
            room = size + 2 * padding - (taps - 1) * dilation - 1
            count = sizes.floordiv(room + (stride - 1) * ceil_mode, stride) + 1
            if ceil_mode:  # the last window must start before the padding
                count = sizes.minimum(count, sizes.floordiv(size + padding - 1, stride) + 1)
            at_most(1, count, "the windows do not fit in {}", image)
            counts.append(sizes.positive_part(count))
        return cls(axes, tuple(counts))

    @property
    def overlaps(self) -> bool:
        """Whether two windows may share a pixel."""
        return any(sizes.bounds((a.taps - 1) * a.dilation - a.stride)[1] >= 0 for a in self.axes)

    def windows(self, x: Value, fill: Any) -> Value:
        first = x.ndim - len(self.axes)
        for d, (axis, count) in enumerate(zip(self.axes, self.counts, strict=True), first):
            end = (count - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1 - axis.padding
            x = padded(x, d, axis.padding, sizes.positive_part(end - x.node.shape[d]), fill)
        return windows(x, first, self.axes, self.counts)

    def taps(self, divisors: Sequence[Any] = (1, 1, 1)) -> list[Taps]:
        return [
            Taps(
                counted(count, 1) * from_dim(a.stride)
                + (counted(a.taps) * from_dim(a.dilation) - from_dim(a.padding)),
                divisor,
                has_gaps=True,
            )
            for a, count, divisor in zip(self.axes, self.counts, divisors, strict=False)
        ]

    def folded(self, name: str, term: Callable[..., Value], *operands: Value) -> Value:
        """Reduces `term(broadcast, *operands)` over the taps. `broadcast` gives a value for each
        window the operands' tap dimensions."""
        taps = [axis.taps for axis in self.axes]
        own = range(-len(taps), 0)
        if all(isinstance(n, int) for n in taps) and sizes.product(taps) <= _UNROLLED:  # type: ignore[operator]
            places = product(*map(range, taps))  # type: ignore[arg-type]
            terms = (term(lambda x: x, *(x[..., *at] for x in operands)) for at in places)
            return lift(reduce(getattr(fn, name), terms))
        fold = getattr(fn, {"add": "sum", "maximum": "max", "minimum": "min"}[name])
        return lift(fold(term(lambda x: views.expand_dims(x, own), *operands), tuple(own)))

    def backward(self, x: Value, g: Value, taps: Callable[[Value], Value]) -> Value:
        """The backward pass: scatter-adds each tap's gradient to the pixel that it read."""
        same_shape(g, (*x.node.shape[: -len(self.axes)], *self.counts), "grad_output")
        each = taps(views.expand_dims(g, range(-len(self.axes), 0)))
        return pulled_back(partial(self.windows, fill=0), x.node.shape, each)


def _is_sparse(x: Value) -> bool:
    return x.type.kind == "f" and has_sparse_product(x)


def _same(broadcast: Any, x: Value) -> Value:
    return x


def _divided(x: Value, count: Any) -> Value:
    if x.type.kind == "f":
        return lift(x / count)
    return lift(unchecked_quotient(abs(x), abs(count)) * fn.sign(x) * fn.sign(count))


def _avg_pool(
    self: Value,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any = None,
    *,
    count: int = 2,
) -> Value:
    _check_images(self, count, "fi")
    image = self.node.shape[-count:]
    pool = Pool.of(image, ceil_mode, kernel_size, stride, (1,), padding)
    divisors: list[Any] = []  # a column for each axis
    for size, axis, number in zip(image, pool.axes, pool.counts, strict=True):
        if not ceil_mode and (count_include_pad or axis.padding == 0):
            divisors.append(from_dim(axis.taps))
            continue
        margin = from_dim(axis.padding * count_include_pad)
        start = counted(number, 1) * from_dim(axis.stride) - from_dim(axis.padding)
        end = fn.minimum(start + from_dim(axis.taps), from_dim(size) + margin)
        divisors.append(end - fn.maximum(start, -margin))
    if divisor_override is not None:
        at_most(1, sizes.magnitude(as_dim(divisor_override)), "the divisor cannot be 0")
        divisors = [divisor_override, *[1] * (count - 1)]
    return averaged(pool, self, divisors)


def averaged(pool: Pool, self: Value, divisors: Sequence[Any]) -> Value:
    """Each axis's divisor is a number, or a column with one for each window."""
    count = len(pool.axes)
    if _is_sparse(self):
        result = resampled(self, self.ndim - count, pool.taps(divisors), Combine.MEAN)
        return result if count < 3 else views.in_c_order(result)
    spread = (
        views.view(x, [0, *[None] * (count - 1 - d)]) if lift(x).ndim else x
        for d, x in enumerate(divisors)
    )
    sums = pool.folded("add", _same, pool.windows(wide(self), 0))
    return astype(_divided(sums, reduce(operator.mul, spread)), self.type)


avg_pool1d, avg_pool2d, avg_pool3d = (partial(_avg_pool, count=n) for n in (1, 2, 3))


def avg_pool2d_backward(
    grad_output: Value,
    self: Value,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any,
) -> Value:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return pulled_back(lambda x: _avg_pool(x, *options), self.node.shape, grad_output)


def _bins(size: Dim, count: Dim) -> Taps:
    """For adaptive pooling. The weight of each bin is its length."""
    bins, total, parts = counted(count, 1), from_dim(size), from_dim(sizes.maximum(count, 1))
    start = unchecked_quotient(bins * total, parts)
    end = unchecked_quotient((bins + 1) * total + parts - 1, parts)
    at = start + counted(sizes.floordiv(size + count - 1, count) + 1)
    return Taps(fn.where(at < end, at, -1), end - start, has_gaps=True)


def _averaged(x: Value, axis: int, count: Dim) -> Value:
    size = x.node.shape[axis]
    if count == 1 or (
        count != 0 and current().shapes.holds(size - count * sizes.floordiv(size, count))
    ):
        return lift(fn.mean(split_axis(x, axis, count), axis + 1))
    return resampled(x, axis, [_bins(size, count)], Combine.MEAN)


def _adaptive(self: Value, output_size: Any, *, count: int = 2) -> Value:
    has_rank(self, "the input", count + 1, count + 2)
    has_kind(self, "the input", "f")
    at_least(self.node.shape[-count:], 1, "the sizes that are pooled")
    if len(output_size) != count:
        raise refuse(f"output_size must have {count} item(s), not {len(output_size)}")
    at_least(counts := views.as_shape(output_size), 0, "output_size")
    if set(counts) == {1}:
        return lift(fn.mean(self, tuple(range(-count, 0)), keepdims=True))
    if _is_sparse(self):
        bins = list(map(_bins, self.node.shape[-count:], counts))
        return resampled(self, self.ndim - count, bins, Combine.MEAN)
    x = wide(self)
    for axis, own in enumerate(counts, self.ndim - count):
        x = _averaged(x, axis, own)
    return astype(x, self.type)


adaptive_avg_pool1d, _adaptive_avg_pool2d, _adaptive_avg_pool3d = (
    partial(_adaptive, count=n) for n in (1, 2, 3)
)


def _adaptive_avg_pool2d_backward(grad_output: Value, self: Value) -> Value:
    return pulled_back(
        lambda x: _adaptive(x, grad_output.node.shape[-2:]), self.node.shape, grad_output
    )


def _indices(pool: Pool, image: Shape) -> Value:
    """The index of each window's taps in the flattened image."""
    return pool.windows(views.reshape(counted(sizes.product(image)), image), _NO_INDEX)


def _argmax_key(x: Value, peak: Value, index: Value) -> Value:
    """A key that is least for the last NaN, or else for the first maximum."""
    return fn.where(x != x, -1 - index, fn.where(x == peak, index, _NO_INDEX))


def _index_of(key: Value) -> Value:
    return fn.where(key < 0, -1 - key, key)


def _placed(g: Value, indices: Value, pooled: Value, count: int, overlaps: bool) -> Value:
    """The gradient of a maximum over the last `count` axes, which goes where the data say."""
    shape = pooled.node.shape
    flat, places, values = (
        views.reshape(x, (*shape[:-count], sizes.product(x.node.shape[-count:])))
        for x in (views.filled(shape, 0, g.type), indices, g)
    )
    combine = ADD if overlaps or current().differentiating else None
    flat = scattered_along(flat, places, values, len(shape) - count, combine, wraps=False)
    return views.ordered_like(views.reshape(flat, shape), pooled)


def _sparse_max(x: Value, taps: Sequence[Taps], overlaps: bool) -> tuple[Value, Value]:
    count, plain = len(taps), fn.stop_gradient(x)
    if x.type is not FLOAT64:  # the kernel holds places in lanes as wide as its numbers
        at_most(sizes.product(x.node.shape[-count:]), 2**31 - 1, "an image has over 2**31 pixels")
    values, indices = (
        resampled(plain, x.ndim - count, taps, how) for how in (Combine.MAX, Combine.ARGMAX)
    )

    def rule(g: Value) -> list[Value]:
        return [_placed(g, indices, x, count, overlaps)]

    return overridden([values], [x], rule, False)[0], indices


def adaptive_max_pool(self: Value, output_size: Any) -> tuple[Value, Value]:
    _check_images(self, count := len(output_size), "f")
    at_least(counts := views.as_shape(output_size), 0, "output_size")
    batch, image = self.node.shape[:-count], self.node.shape[-count:]
    bins = list(map(_bins, image, counts))
    if _is_sparse(self):
        return _sparse_max(self, bins, overlaps=True)
    places: Any = 0  # with an axis for each dimension's bins, and then one for each's taps
    for d, (size, (at, _, _)) in enumerate(zip(image, bins, strict=True)):
        sources = [{d: 0, count + d: 1}.get(k) for k in range(2 * count)]
        places = places * from_dim(size) + views.view(fn.where(at < 0, at[:, :1], at), sources)
    flat, axes = views.reshape(self, (*batch, sizes.product(image))), tuple(range(-count, 0))
    taps = indexing.take(fn.stop_gradient(flat), places, -1)
    indices = _index_of(fn.min(_argmax_key(taps, fn.max(taps, axes, keepdims=True), places), axes))
    values = gather(flat, -1, views.reshape(indices, (*batch, sizes.product(counts))))
    return views.reshape(values, indices.node.shape), indices


def _max_pool(
    self: Value,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    *,
    count: int = 2,
) -> tuple[Value, Value]:
    _check_images(self, count, "fiu")
    image = self.node.shape[-count:]
    return max_pooled(Pool.of(image, ceil_mode, kernel_size, stride, dilation, padding), self)


def max_pooled(pool: Pool, self: Value) -> tuple[Value, Value]:
    image = self.node.shape[-len(pool.axes) :]
    if _is_sparse(self):
        return _sparse_max(self, pool.taps(), pool.overlaps)
    taps = pool.windows(fn.stop_gradient(self), extreme(self, largest=False))
    values = pool.folded("maximum", _same, taps)

    def key(broadcast: Any, x: Value, index: Value) -> Value:
        return _argmax_key(x, broadcast(values), index)

    indices = _index_of(pool.folded("minimum", key, taps, _indices(pool, image)))
    (values,) = overridden([values], [self], lambda g: [_unpooled(pool, self, g, indices)], False)
    return values, indices


max_pool2d_with_indices, max_pool3d_with_indices = _max_pool, partial(_max_pool, count=3)


def _unpooled(pool: Pool, x: Value, g: Value, indices: Value) -> Value:
    count = len(pool.axes)
    same_shape(indices, g.node.shape, "indices")
    if _is_sparse(x):
        same_shape(g, (*x.node.shape[:-count], *pool.counts), "grad_output")
        return _placed(g, indices, x, count, pool.overlaps)
    chosen = views.expand_dims(indices, range(-count, 0)) == _indices(pool, x.node.shape[-count:])
    return pool.backward(x, g, lambda each: fn.where(chosen, each, 0))


def max_pool2d_with_indices_backward(
    grad_output: Value,
    self: Value,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    indices: Value,
) -> Value:
    _check_images(self, 2, "f")
    pool = Pool.of(self.node.shape[-2:], ceil_mode, kernel_size, stride, dilation, padding)
    return _unpooled(pool, self, grad_output, indices)


def col2im(
    self: Value, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Value:
    has_rank(self, "the input", 2, 3)
    lists = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation, "padding": padding}
    for name, given in {**lists, "output_size": output_size}.items():
        at_least(each_axis(given, 2, name), int(name != "padding"), name)
    axes = tuple(map(Axis, *(each_axis(given, 2, name) for name, given in lists.items())))
    image = each_axis(output_size, 2, "output_size")
    rooms = (
        n + 2 * a.padding - (a.taps - 1) * a.dilation - 1 for n, a in zip(image, axes, strict=True)
    )
    counts = tuple(sizes.floordiv(room, a.stride) + 1 for room, a in zip(rooms, axes, strict=True))
    at_least(counts, 1, "the counts of windows")
    *batch, rows, length = self.node.shape
    channels = sizes.floordiv(rows, area := axes[0].taps * axes[1].taps)
    current().require(rows - channels * area, "the kernel's area must divide the rows")
    current().require(length - sizes.product(counts), "there must be {} windows", counts)
    if _is_sparse(self):
        pixels = _indices(Pool(axes, counts), image)
        targets = views.reshape(views.moveaxis(pixels, (0, 1), (2, 3)), area * length)
        planes = views.reshape(
            split_axis(self, self.ndim - 2, channels, area), (*batch, channels, area * length)
        )
        matrix = targets, counted(area * length), 1
        flat = sparse_product(planes, len(batch) + 1, (sizes.product(image),), [matrix])
        return views.reshape(flat, (*batch, channels, *image))
    x = split_axis(split_axis(self, self.ndim - 1, *counts), self.ndim - 2, channels, area)
    x = views.moveaxis(split_axis(x, self.ndim - 1, axes[0].taps, axes[1].taps), (-4, -3), (-2, -1))
    if self.type.kind in "fc":
        windowed = partial(Pool(axes, counts).windows, fill=0)
        return astype(pulled_back(windowed, (*batch, channels, *image), wide(x)), self.type)
    raise refuse(f"col2im is not defined for {self.type}")
