"""Reading by index: slices, which are views, and integers and masks that pick elements."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opsmith.errors import BoundsError, TraceError
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.views import all_axes, apply, moveaxis, one_axis, view
from opsmith.frontend.tracing.conversion import astype, convert
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.lineage import How
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, INT64, UINT64
from opsmith.ir.indexed import Compress, TakeAlong
from opsmith.ir.leaves import Const, SizeValue
from opsmith.ir.sizes import Dim, Symbol
from opsmith.ir.structural import Reshape, Slice, Take, resized


def _wrapped(index: Dim, size: Dim) -> Dim:
    return index + size * sizes.minimum(1, current().shapes.positive_part(-index))


def _slice(part: slice, size: Dim) -> tuple[Dim, int, Dim]:
    """The start, step and length."""
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise TraceError(located("a slice's step cannot be zero"))
    start, stop = (
        None if v is None else _wrapped(as_dim(v), size) for v in (part.start, part.stop)
    )
    positive = current().shapes.positive_part
    if step > 0:
        first = 0 if start is None else positive(start)
        span = (size if stop is None else stop - positive(stop - size)) - first
    else:
        first = size - 1 if start is None else start - positive(start - size + 1)
        span = first - (-1 if stop is None else positive(stop + 1) - 1)
    return first, step, sizes.floordiv(positive(span) + (abs(step) - 1), abs(step))


def _varying_step(part: slice) -> Dim | None:
    """In a procedure. One that the call makes negative is compiled in."""
    if not current().procedure or not isinstance(part.step, Value):
        return None
    step, shapes = as_dim(part.step), current().shapes
    is_fixed = isinstance(step, int) or (
        not shapes.is_declared(step) and shapes.is_negative(step - 1)
    )
    return None if is_fixed else step


def _position(item: Any, x: Value, axis: int) -> Dim:
    trace, size = current(), x.node.shape[axis]
    if trace.procedure and (found := trace.procedure.index(item, size, axis)) is not None:
        return found
    index, positive = as_dim(item), trace.shapes.positive_part
    outside = positive(index + 1 - size) + positive(-index - size)
    # A loop's counter has no value yet, and its name is not the user's.
    is_running = not sizes.symbols(index).isdisjoint(trace.scopes.running)
    message = "{} is out of bounds for dimension {} of {}"
    shown = "an index" if is_running else f"index {index}"
    trace.require(outside, message, shown, axis, x.node.shape, kind=BoundsError)
    return _wrapped(index, size)


def _is_tensor(index: Any) -> bool:
    if not isinstance(index, Value):
        return isinstance(index, list | tuple | range | bool | np.bool_) or np.ndim(index) > 0
    is_fixed = isinstance(op := index.node.op, SizeValue | Const)
    if isinstance(op, SizeValue) and current().is_conditional():
        # A graph computes both sides of a branch, and a loop's counter may suit only one.
        is_fixed = sizes.symbols(op.dim).isdisjoint(current().scopes.running)
    is_array = index.place and current().promotion.name == "numpy"
    is_one = is_fixed or bool(current().procedure and index.is_number and not is_array)
    return index.type.kind == "b" or not is_one


def _as_indices(item: Any) -> Value:
    is_empty = isinstance(item, list | tuple | range) and not len(item)
    return lift(
        np.zeros(0, np.int64) if is_empty else np.array(item) if type(item) is range else item
    )


class Picks(NamedTuple):
    """What a key does. Its tensors index the view that the rest of it gives."""

    view: Value
    tensors: list[tuple[int, Value]]  # each with its first axis
    are_apart: bool  # a slice lies between the indices, so their dimensions go first

    @property
    def mask(self) -> Value | None:
        """If the tensors are one mask."""
        (_, first), *others = self.tensors
        return first if first.type is BOOL and not others and not self.are_apart else None


def picks_of(x: Value, key: Any) -> Picks:
    items = list(key) if isinstance(key, tuple) else [key]
    items = [_as_indices(item) if _is_tensor(item) else item for item in items]
    widths = [
        item.ndim if isinstance(item, Value) and item.type is BOOL else int(item is not None)
        for item in items
    ]
    dots = [i for i, item in enumerate(items) if item is ...]
    missing = x.ndim - sum(widths) + len(dots)
    if missing < 0 or len(dots) > 1:
        raise BoundsError(located(f"too many indices for {x.ndim} dimensions"))
    at = dots[0] if dots else len(items)
    picks = [i for i, item in enumerate(items) if not isinstance(item, slice | None) and i != at]
    items[at : at + 1], widths[at : at + 1] = [slice(None)] * missing, [1] * missing

    for k, item in enumerate(items):
        if isinstance(item, slice) and (step := _varying_step(item)) is not None:
            axis = sum(widths[:k])
            x = current().staged().stepped(cut(x, axis, item.start, item.stop), axis, step)
            items[k] = slice(None)
    parts: list[tuple[Dim, int, Dim]] = []
    sources: list[int | None] = []
    tensors = []
    for item, width in zip(items, widths, strict=True):
        is_tensor = item is not None and not isinstance(item, slice) and _is_tensor(item)
        tensors += [(len(sources), item if width else views.reshape(item, 1))] if is_tensor else []
        if not width:
            sources.append(None)
        for axis in range(len(parts), len(parts) + width):
            if isinstance(item, slice) or is_tensor:
                sources.append(axis)
                parts.append(_slice(slice(None) if is_tensor else item, x.node.shape[axis]))
            else:
                parts.append((_position(item, x, axis), 1, 1))
    starts, steps, shape = zip(*parts, strict=True) if parts else ((), (), ())
    if shape != x.node.shape or any(start != 0 for start in starts) or set(steps) - {1}:
        x = apply(Slice(starts, steps, shape), x)
    x = view(x, sources)
    for axis, mask in (pair for pair in tensors if pair[1].type is BOOL):
        for own, size in zip(mask.node.shape, x.node.shape[axis:], strict=False):
            if not current().shapes.match(own, size, BoundsError, located(_MISFIT)):
                raise BoundsError(located(_MISFIT))
    are_apart = bool(picks) and picks != list(range(picks[0], picks[-1] + 1))
    return Picks(x, tensors, are_apart)


_MISFIT = "a mask does not have the shape of the dimensions that it indexes"


class Joined(NamedTuple):
    """A key's tensors as one index, into one axis."""

    moved: Value  # the view, with the indexed dimensions side by side
    flat: Value  # and with those joined
    axis: int
    indices: Value


def joined(picks: Picks) -> Joined:
    x, axes, flat = picks.view, list[int](), None
    for axis, item in picks.tensors:
        own = range(axis, axis + (item.ndim if item.type is BOOL else 1))
        size = from_dim(sizes.product(x.node.shape[d] for d in own))
        index = positions(item) if item.type is BOOL else integers(item)
        if len(picks.tensors) > 1 and item.type is not BOOL:
            index = checked_index(index, size)
        axes, flat = [*axes, *own], index if flat is None else flat * size + index
    first = 0 if picks.are_apart else axes[0]
    x = moveaxis(x, axes, range(first, first + len(axes)))
    before, after = x.node.shape[:first], x.node.shape[first + len(axes) :]
    shape = (*before, sizes.product(x.node.shape[first : first + len(axes)]), *after)
    assert flat is not None
    return Joined(x, apply(Reshape(shape), x) if len(axes) > 1 else x, first, flat)


@traced(views=True)
def getitem(x: Value, key: Any, /) -> Value:
    if current().elementwise:
        raise TraceError(located("an element has no dimensions to index; use @ops.compile"))
    picks = picks_of(x, key)
    if not picks.tensors:
        result = picks.view.through(None, picks.view.node)
        # A varying step gives a view through a buffer of its own.
        result.is_new = (
            bool(x.place and result.place and result.ndim)
            and result.placed().memory is not x.placed().memory
        )
        result.is_boxed = any(item is ... for item in (key if isinstance(key, tuple) else [key]))
        return result
    _, flat, axis, indices = joined(picks)
    result = take(flat, indices, axis)
    result.is_copy = indices.ndim > 0  # NumPy's scalars index as Python's integers do
    if picks.mask is not None and (axis == 0 or picks.mask.ndim == 1):
        current().data_sizes.masked[result.node] = picks.view.node, picks.mask.node
    if not (result.is_copy or current().procedure):
        return result.made(How.INDEX, picks.view, by=tuple(picks.tensors))
    return result


def cut(x: Value, axis: int, *ends: Any) -> Value:
    return getitem(x, (*[slice(None)] * axis, slice(*ends)))


def positions(mask: Value) -> Value:
    """Where it is true, in C order."""
    trace, flat = current(), views.ravel(mask)
    count = count_of(fn.count_nonzero(flat), "a mask's count", flat.node.shape[0])
    return Value(trace.emit(Compress(count), (flat.node,), INT64))


def count_of(number: Value, name: str, limit: Dim | None = None) -> Dim:
    """A size that depends on the data. Unless the trace has a `counter`, nothing in a graph gives
    it a value, so the tracer refuses a result that still depends on it."""
    if procedure := (trace := current()).procedure:
        return procedure.size_of(number, is_count=True)
    if trace.data_sizes.counter:
        return trace.data_sizes.counter(number, limit)
    return trace.data_sizes.counts.setdefault(number.node, Symbol(located(name), 0).size)


@traced(views=True)
def flip(x: Any, /, axis: Any = None) -> Value:
    axes = all_axes(axis, lift(x).ndim)
    return getitem(
        lift(x), tuple(slice(None, None, -1 if d in axes else 1) for d in range(lift(x).ndim))
    )


@traced(views=True)
def split(x: Any, indices_or_sections: Any, /, axis: int = 0) -> list[Value]:
    x, cuts = lift(x), indices_or_sections
    axis = one_axis(axis, x.ndim)
    if not isinstance(cuts, Sequence):
        size, count = x.node.shape[axis], operator.index(cuts)
        part = sizes.floordiv(size, count)
        current().match(size, part * count, "cannot split {} into {} parts", x.node.shape, count)
        return [apply(Slice.along(x.node.shape, axis, i * part, part), x) for i in range(count)]
    ends = zip((None, *cuts), (*cuts, None), strict=True)
    return [cut(x, axis, *pair) for pair in ends]


@traced(views=True)
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Value, ...]:
    first = moveaxis(x, axis, 0)
    return tuple(getitem(first, i) for i in range(len(first)))


def integers(indices: Value) -> Value:
    if not indices.type.is_integer:
        raise BoundsError(located(f"indices must be integers, not {indices.type}"))
    if indices.type is UINT64:  # a huge index must not wrap round to a valid negative one
        indices = where(indices > 2**62, 2**62, indices)
    return Value(convert(indices, INT64))


def guarded(indices: Value, size: Dim) -> Value:
    """A graph's kernels run whichever way a branch goes, so there they get no bad index."""
    trace, indices = current(), integers(indices)
    if not trace.is_conditional():
        return indices
    return where(check_bounds(indices, size), 0, indices)


def check_bounds(indices: Value, size: Dim) -> Value:
    """Makes the call fail for those that are out of range, and says which they are."""
    outside: Value = (indices < -from_dim(size)) | (indices >= from_dim(size))
    current().check(outside.node, BoundsError, located("an index is out of bounds"))
    return outside


@traced()
def take(x: Any, indices: Any, /, axis: int | None = None) -> Value:
    trace = current()
    if trace.elementwise:
        if isinstance(x, Value) or (axis is not None and np.ndim(x) != 1):
            raise TraceError(located("an elementwise body cannot index; use @ops.compile"))
        return FUNCTIONS["look_up"](np.ravel(x), (indices,))  # type: ignore[no-any-return]
    x = views.ravel(x) if axis is None else lift(x)
    axis, old = one_axis(axis or 0, x.ndim), x.node.shape
    if not lift(indices).type.is_integer:
        raise TraceError(located(f"indices must be integers, not {lift(indices).type}"))
    indices = guarded(lift(indices), old[axis])
    if trace.is_conditional() and trace.shapes.is_zero(old[axis]):
        return views.filled(resized(old, axis, *indices.node.shape), 0, x.type)
    return Value(trace.emit(Take(axis), (x.node, indices.node), x.type))


def can_go_along() -> bool:
    """Whether a gather or a scatter along an axis has a kernel. Elsewhere it takes a flat index,
    which can be made harmless on a path that does not run."""
    return not (current().on_gpu or current().is_conditional())


def taken_along(x: Value, indices: Value, axis: int, wraps: bool) -> Value:
    return Value(current().emit(TakeAlong(axis, wraps), (x.node, integers(indices).node), x.type))


def along_axis(x: Value, indices: Value, axis: int) -> tuple[Value, ...]:
    """The key that picks `indices` along one axis, and goes along with them on the others."""
    if indices.ndim != x.ndim:
        raise current().mismatch("indices {} do not suit {}", indices.node.shape, x.node.shape)
    return tuple(
        indices if d == axis else views.expand_dims(fn.counted(n), range(1, x.ndim - d))
        for d, n in enumerate(x.shape)
    )


@traced()
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Value:
    x = views.ravel(arr) if axis is None else lift(arr)
    axis, indices = one_axis(axis or 0, x.ndim), lift(indices)
    key = along_axis(x, indices, axis)
    if not can_go_along():
        return getitem(x, key)
    # On the other axes they broadcast against each other.
    corners = (
        view(lift(0), [None] * x.ndim, resized(own.node.shape, axis, 1)) for own in (x, indices)
    )
    _, shape = current().broadcast(tuple(own.node for own in corners))
    x, indices = (
        views.broadcast_to(own, resized(shape, axis, own.node.shape[axis])) for own in (x, indices)
    )
    return taken_along(x, indices, axis, wraps=True)


def checked_index(index: Value, size: Any) -> Value:
    """An index from 0 up. One that is out of range makes the call fail."""
    index = astype(index, INT64)
    current().check(
        ((index < -size) | (index >= size)).node, BoundsError, "an index is out of bounds"
    )
    return where(index < 0, index + size, index)


def not_negative(index: Value) -> Value:
    """For operations that do not count from the end: a negative index becomes one out of range."""
    return where(index < 0, 2**62, astype(index, INT64))
