"""Views and padding for sizes that may be symbols. They ask no question that would need a guard."""

from collections.abc import Sequence
from typing import Any

from opsmith.frontend.array import views
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.value import Value
from opsmith.ir import sizes
from opsmith.ir.convolution import Axis
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Slice, Window, resized


def part(x: Value, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Value:
    shape = x.node.shape
    if (start, length, step) == (0, shape[axis], 1):
        return x
    if isinstance(step, int):
        return views.apply(Slice.along(shape, axis, start, length, step), x)
    return _stepped(part(x, axis, start, shape[axis] - start), axis, (length,), (step,))


def _stepped(x: Value, axis: int, shape: tuple[Dim, ...], steps: tuple[Dim, ...]) -> Value:
    """A strided view, with several dimensions that each step along `axis` in its place."""
    spans = (*range(axis), *[axis] * len(shape), *range(axis + 1, x.ndim))
    whole = resized(x.node.shape, axis, *shape)
    op = Window(tuple((d,) for d in spans), resized((1,) * x.ndim, axis, *steps), whole)
    return views.apply(op, x)


def split_axis(x: Value, axis: int, outer: Dim, inner: Dim | None = None) -> Value:
    """For an axis whose length is known to be their product."""
    inner = sizes.floordiv(x.node.shape[axis], outer) if inner is None else inner
    if outer * inner == x.node.shape[axis]:
        return views.reshape(x, resized(x.node.shape, axis, outer, inner))
    parts = _stepped(x, axis, (outer, inner), (inner, 1))
    # They cover the axis, so the gradient needs no padding.
    return overridden([parts], [x], lambda g: [views.reshape(g, x.node.shape)], False)[0]


def padded(x: Value, axis: int, before: Dim, after: Dim, fill: Any) -> Value:
    """A negative width crops."""
    size = x.node.shape[axis]
    start, end = (sizes.minimum(sizes.positive_part(at), size) for at in (-before, size + after))
    x = part(x, axis, start, length := sizes.positive_part(end - start))
    total = sizes.positive_part(size + before + after)  # one term, so products stay small
    first = sizes.minimum(sizes.positive_part(before), total - length)

    def filler(width: Dim) -> list[Value]:
        return (
            [] if width == 0 else [views.filled(resized(x.node.shape, axis, width), fill, x.type)]
        )

    pieces = [*filler(first), x, *filler(total - length - first)]
    return views.concat(pieces, axis) if len(pieces) > 1 else x


def windows(x: Value, first: int, axes: Sequence[Axis], counts: Sequence[Dim]) -> Value:
    """A sliding-window view of the padded `x`. The dimensions from `first` on count windows, and
    new last ones count their taps."""
    last, shape, units = first + len(axes), x.node.shape, (1,) * x.ndim
    spans = tuple((d,) for d in (*range(x.ndim), *range(first, last)))
    steps = (*units[:first], *(a.stride for a in axes), *units[last:], *(a.dilation for a in axes))
    whole = (*shape[:first], *counts, *shape[last:], *(axis.taps for axis in axes))
    return views.apply(Window(spans, steps, whole), x)
