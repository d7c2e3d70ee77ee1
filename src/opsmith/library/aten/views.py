"""Bodies of the views. Each serves its `_copy` form too."""

from itertools import accumulate
from typing import Any

from opsmith.errors import BoundsError
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.windows import part, windows
from opsmith.frontend.tracing.conversion import parts
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_dim
from opsmith.ir import sizes
from opsmith.ir.convolution import Axis
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Window, resized
from opsmith.library.aten.common import (
    at_least,
    at_most,
    axis_of,
    flag,
    from_start,
    has_kind,
    has_rank,
    in_format,
    refuse,
    with_dimension,
)


def alias(self: Value) -> Value:
    return self


def detach(self: Value) -> Any:
    return fn.stop_gradient(self)


def contiguous(self: Value, memory_format: Any) -> Value:
    return in_format(self, memory_format)


def view(self: Value, size: Any) -> Value:
    """A symbolic size may also turn out to be -1."""
    shape = views.as_shape(size)
    if open_ends := [n for n in shape if not isinstance(n, int) and sizes.bounds(n)[0] == -1]:
        at_most(sum(flag(-n) for n in open_ends), 1, "only one size can be -1")
        known = sizes.product(map(sizes.magnitude, shape))
        at_most(sum(flag(-n) for n in open_ends), known, "-1 could be any size beside a 0")
        rest = sizes.floordiv(sizes.product(self.node.shape), known)
        shape = tuple(sizes.maximum(n, flag(-n) * rest) if n in open_ends else n for n in shape)
    return views.reshape(self, shape)


def view_as_real(self: Value) -> Value:
    has_kind(self, "the input of view_as_real", "c")
    return views.stack(parts(self), -1)


def flatten(self: Value, start_dim: int, end_dim: int) -> Value:
    shape, first, last = self.node.shape, axis_of(self, start_dim), axis_of(self, end_dim) + 1
    if first >= last:
        raise refuse("start_dim cannot come after end_dim")
    return views.reshape(self, (*shape[:first], sizes.product(shape[first:last]), *shape[last:]))


def unflatten(self: Value, dim: int, sizes: Any) -> Value:
    dim = views.one_axis(dim, self.ndim)
    pieces = view(views.filled(self.node.shape[dim], 0, self.type), sizes).node.shape
    return views.reshape(self, resized(self.node.shape, dim, *pieces))


def permute(self: Value, dims: Any) -> Value:
    return views.permute_dims(self, dims)


def transpose(self: Value, dim0: int, dim1: int) -> Value:
    a, b = axis_of(self, dim0), axis_of(self, dim1)
    return views.swapaxes(self, a, b) if self.ndim else self


def t(self: Value) -> Value:
    has_rank(self, "the input of t", 0, 1, 2)
    return views.permute_dims(self)


def expand(self: Value, size: Any, implicit: bool = False) -> Value:
    shape = views.as_shape(size)
    if len(shape) < self.ndim or -1 in shape[: len(shape) - self.ndim]:
        raise current().mismatch("cannot expand {} to {}", self.node.shape, shape)
    x = views.expand_dims(self, range(len(shape) - self.ndim))
    pairs = list(zip(x.node.shape, shape, strict=True))
    if all(isinstance(n, int) or sizes.bounds(n)[0] != -1 for n in shape):
        return views.broadcast_to(x, [old if new == -1 else new for old, new in pairs])
    # Whether a dimension broadcasts shows only at run time, so its step is symbolic: 0 or 1.
    shape = tuple(sizes.maximum(new, flag(-new) * old) for old, new in pairs)
    steps = tuple(flag(sizes.magnitude(old - 1)) for old in x.node.shape)
    for old, new, step in zip(x.node.shape, shape, steps, strict=True):
        current().require(step * (new - old), "only a dimension of size 1 can be expanded")
    return views.apply(Window(tuple((d,) for d in range(x.ndim)), steps, shape), x)


def squeeze(self: Value, dim: Any = None) -> Value:
    dims = views.all_axes(dim, max(self.ndim, 1))[: self.ndim]
    return views.squeeze(
        self, [d for d in dims if current().shapes.is_zero(self.node.shape[d] - 1)]
    )


def unsqueeze(self: Value, dim: int) -> Value:
    return views.expand_dims(self, dim)


def sliced(size: Dim, start: Any, end: Any, step: Any) -> tuple[Dim, Dim, Dim]:
    """The first index, the length and the step."""

    def clamped(index: Any, default: Dim) -> Dim:
        if index is None or (isinstance(index, int) and abs(index) >= 2**62):
            return default if index is None else size * (index > 0)
        return sizes.minimum(sizes.positive_part(from_start(as_dim(index), size)), size)

    at_least([step := as_dim(step)], 1, "a slice's step")
    first = clamped(start, 0)
    return (
        first,
        sizes.floordiv(sizes.positive_part(clamped(end, size) - first) + step - 1, step),
        step,
    )


def slice(self: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    dim = views.one_axis(dim, self.ndim)
    return part(self, dim, *sliced(self.node.shape[dim], start, end, step))


def position(x: Value, dim: int, index: Any) -> Dim:
    at, size = as_dim(index), x.node.shape[dim]
    outside = sizes.positive_part(-size - at) + sizes.positive_part(at + 1 - size)
    current().require(outside, f"index {at} is out of bounds for dimension {dim}", kind=BoundsError)
    return from_start(at, size)


def select(self: Value, dim: int, index: Any) -> Value:
    dim = views.one_axis(dim, self.ndim)
    return views.squeeze(part(self, dim, position(self, dim, index), 1), dim)


def narrow(self: Value, dim: int, start: Any, length: Any) -> Value:
    size = self.node.shape[dim := views.one_axis(dim, self.ndim)]
    first, length = from_start(as_dim(start), size), as_dim(length)
    at_least([first, length], 0, "narrow's start and length")
    at_most(first + length, size, f"narrow reaches past the end of dimension {dim}")
    return part(self, dim, first, length)


def split_with_sizes(self: Value, split_sizes: Any, dim: int) -> list[Value]:
    dim, lengths = views.one_axis(dim, self.ndim), views.as_shape(split_sizes)
    at_least(lengths, 0, "split_sizes")
    current().require(
        sum(lengths) - self.node.shape[dim],
        "{} do not add up to a size of {}",
        lengths,
        self.node.shape,
    )
    return [
        part(self, dim, *pair)
        for pair in zip(accumulate(lengths, initial=0), lengths, strict=False)
    ]


def split(self: Value, split_size: Any, dim: int) -> list[Value]:
    size, each = self.node.shape[dim := views.one_axis(dim, self.ndim)], as_dim(split_size)
    at_most(flag(size), each, "split_size must be positive")
    count = current().shapes.pinned(sizes.maximum(sizes.floordiv(size + each - 1, each), 1))
    return split_with_sizes(self, [*[each] * (count - 1), size - each * (count - 1)], dim)


def chunk(self: Value, chunks: Any, dim: int) -> list[Value]:
    at_least([chunks := as_dim(chunks)], 1, "chunks")
    size = self.node.shape[views.one_axis(dim, self.ndim)]
    if current().shapes.is_zero(size):
        return [self] * current().shapes.pinned(chunks)
    return split(self, sizes.floordiv(size + chunks - 1, chunks), dim)


def unbind(self: Value, dim: int) -> list[Value]:
    count = current().shapes.pinned(self.node.shape[dim := views.one_axis(dim, self.ndim)])
    return [views.squeeze(part(self, dim, k, 1), dim) for k in range(count)]


def diagonal(self: Value, offset: Any, dim1: int, dim2: int) -> Value:
    rows, cols = both = views.all_axes((dim1, dim2), self.ndim)
    x, offset = self, as_dim(offset)
    for axis, skipped in ((rows, -offset), (cols, offset)):
        start = sizes.minimum(sizes.positive_part(skipped), size := x.node.shape[axis])
        x = part(x, axis, start, size - start)
    others = [d for d in range(x.ndim) if d not in both]
    shape = *(x.node.shape[d] for d in others), sizes.minimum(*(x.node.shape[d] for d in both))
    return views.apply(Window((*((d,) for d in others), both), (1,) * len(shape), shape), x)


def unfold(self: Value, dimension: int, size: Any, step: Any) -> Value:
    x, dim, axis = (
        with_dimension(self),
        axis_of(self, dimension),
        Axis(as_dim(size), as_dim(step), 1, 0),
    )
    at_least([axis.stride], 1, "unfold's step")
    at_least([axis.taps], 0, "unfold's size")
    at_most(axis.taps, x.node.shape[dim], "the windows do not fit in {}", x.node.shape)
    if not self.ndim:
        return part(x, 0, 0, axis.taps)
    return windows(x, dim, [axis], [sizes.floordiv(x.node.shape[dim] - axis.taps, axis.stride) + 1])


def as_strided(self: Value, size: Any, stride: Any, storage_offset: Any) -> Value:
    """The storage is the elements in C order."""
    shape, steps, start = (
        views.as_shape(size),
        views.as_shape(stride),
        as_dim(0 if storage_offset is None else storage_offset),
    )
    if len(shape) != len(steps):
        raise refuse("size and stride must have one length")
    at_least([*shape, *steps, start], 0, "sizes, strides and storage_offset")
    reach = start + 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    count, is_empty = sizes.product(self.node.shape), 1 - flag(sizes.least((1, *shape)))
    at_most(reach * (1 - is_empty), count, "as_strided reaches past the end of {}", self.node.shape)
    flat = part(views.ravel(self), 0, start := sizes.minimum(start, count), count - start)
    return views.apply(Window(((0,),) * len(shape), steps, shape), flat)


_unsafe_view, broadcast_to, lift_fresh, split_sizes = view, expand, alias, split_with_sizes


def reshape(self: Value, shape: Any) -> Value:
    return view(self, shape)
