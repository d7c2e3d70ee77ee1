"""Operators that make tensors, say their shapes, or rearrange them."""

import math
from typing import Any

import numpy as np

from opsmith.frameworks.onnx.narrow_types import type_named, type_of, typed
from opsmith.frameworks.onnx.operands import (
    choice,
    dim,
    dims,
    ints,
    knowledge,
    scalar,
    sizes_or_none,
)
from opsmith.frameworks.onnx.table import row
from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.windows import padded, part
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current, refusal
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from opsmith.ir.sizes import Dim
from opsmith.library.aten import views as aten_views
from opsmith.library.aten.common import (
    at_least,
    counted,
    from_start,
    same_shape,
    wide,
)
from opsmith.models.symbolic import ENDLESS, is_size, is_small


@row("Constant", takes_codes=True)
def _constant(
    *,
    value: Value | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    given = (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")
    arrays = (np.array(x, dtype) for x, dtype in given if x is not None)
    (found,) = *map(knowledge().constant, arrays), *([] if value is None else [value])
    return found


@row("ConstantOfShape")
def _filled(shape: Value, *, value: Value | None = None) -> Value:
    value = astype(0, FLOAT32) if value is None else value
    return typed(views.broadcast_to(scalar(value), dims(shape, 0)), type_of(value))


@row("Identity", moves=True)
def _identity(x: Value) -> Value:
    return x


@row("Shape", takes_codes=True)
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    found = [astype(n, INT64) for n in x.shape[start:end]]
    return views.stack(found) if found else lift(np.zeros(0, np.int64))


@row("Size", takes_codes=True)
def _size(x: Value) -> Value:
    return astype(x.size, INT64)


@row("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype, ends = start.type, [sizes_or_none(x) for x in (start, limit, delta)]
    start, limit, delta = (wide(scalar(x)) for x in (start, limit, delta))
    if all(ends) and isinstance(step := (own := [x[0] for x in ends if x])[2], int) and step:
        span = (own[1] - own[0]) * (1 if step > 0 else -1)
        count = sizes.floordiv(sizes.positive_part(span) + abs(step) - 1, abs(step))
    elif dtype.is_integer:
        count = sizes.positive_part(dim(-((start - limit) // delta), 0))
    else:
        count = sizes.positive_part(dim(fn.ceil(astype(limit - start, FLOAT64) / delta), 0))
    return astype(start + astype(counted(count), start.type) * delta, dtype)


@row("EyeLike")
def _eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    return fn.eye(*x.shape, k, type_named(dtype) if dtype else x.type)


@row("Trilu")
def _triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    offsets = counted(x.node.shape[-1]) - counted(x.node.shape[-2], 1)
    line = 0 if k is None else scalar(k)
    return fn.where(offsets >= line if upper else offsets <= line, x, astype(0, x.type))


def _without_zero(x: Value, d: int, size: Dim) -> Dim:
    """A 0 copies the operand's size. A symbolic size that turns out as 0 must mean the same."""
    old = x.node.shape[d] if d < x.ndim else 1
    if not isinstance(size, int) and size != old and sizes.bounds(size)[0] < 1:
        is_zero = 1 - sizes.minimum(sizes.magnitude(size), 1)
        current().require(is_zero * old, "a size of 0 that is not a constant is not supported")
    return x.node.shape[d] if size == 0 else size


def _new_sizes(x: Value, shape: Value, allowzero: int) -> list[Dim]:
    """Where the data give a 0 or a -1, it is resolved as the model runs."""

    def resolved(d: int, size: Dim) -> Dim:
        return size if allowzero else _without_zero(x, d, size)

    shape = astype(shape, INT64)
    if not is_small(shape.node) or sizes_or_none(shape) or knowledge().pin(shape.node) is not None:
        return [resolved(*pair) for pair in enumerate(dims(shape))]
    known: list[Any] = list(knowledge().sizes.elements(shape.node).flat)
    given = [from_dim(n) if is_size(n) else shape[d] for d, n in enumerate(known)]
    for d, old in enumerate(() if allowzero else x.node.shape[: len(given)]):
        given[d] = fn.where(given[d] == 0, from_dim(old), given[d])
    if -1 not in known:
        others = fn.maximum(math.prod(fn.where(n == -1, 1, n) for n in given), 1)
        rest = from_dim(sizes.product(x.node.shape)) // others
        given = [fn.where(n == -1, rest, n) for n in given]
    return [resolved(d, n) if is_size(n) else dim(given[d]) for d, n in enumerate(known)]


@row("Reshape", moves=True)
def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return views.reshape(x, _new_sizes(x, shape, allowzero))


@row("Flatten", moves=True)
def _flatten(x: Value, *, axis: int = 1) -> Value:
    axis = x.ndim if axis == x.ndim else views.one_axis(axis, x.ndim)
    return views.reshape(
        x, (sizes.product(x.node.shape[:axis]), sizes.product(x.node.shape[axis:]))
    )


@row("Squeeze", moves=True)
def _squeeze(x: Value, axes: Any = None) -> Value:
    """With no axes, a dynamic size must not turn out to be 1."""
    if axes is not None and (listed := ints(axes, "axes")):
        return views.squeeze(x, listed)
    for size in (n for n in x.node.shape if n != 1):
        is_one = 1 - sizes.minimum(sizes.magnitude(size - 1), 1)
        current().require(is_one, "a dynamic size of 1 would change its result's rank")
    return views.squeeze(x, [d for d, n in enumerate(x.node.shape) if n == 1])


@row("Unsqueeze", moves=True)
def _unsqueeze(x: Value, axes: Any) -> Value:
    return views.expand_dims(x, ints(axes, "axes"))


@row("Transpose", moves=True)
def _transpose(x: Value, *, perm: Any = None) -> Value:
    return views.permute_dims(x, perm)


@row("Expand", moves=True)
def _expand(x: Value, shape: Value) -> Value:
    own = dims(shape, 0)
    return Value(current().expand(x.node, views.filled(own, False, BOOL).node))


@row("Tile", moves=True)
def _tile(x: Value, repeats: Value) -> Value:
    same_shape(repeats, (x.ndim,), "repeats")
    return fn.tile(x, dims(repeats, 0))


@row("Concat", moves=True)
def _concat(*xs: Value, axis: int) -> Value:
    return views.concat([x for x in xs if 0 not in x.node.shape[axis:][:1]] or xs[:1], axis)


@row("Split", moves=True)
def _split(
    x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int = 0
) -> list[Value]:
    size = x.node.shape[axis := views.one_axis(axis, x.ndim)]
    if split is None and not num_outputs:
        return indexing.split(x, outputs, axis)
    if split is None:
        each = sizes.floordiv(size + num_outputs - 1, num_outputs)
        lengths = [*[each] * (num_outputs - 1), size - each * (num_outputs - 1)]
    else:
        lengths = dims(split, 0)
    return list(aten_views.split_with_sizes(x, lengths, axis))


def _clamped(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= (ENDLESS if index != 2**31 - 1 else 0):
        return high if index > 0 else low
    return sizes.minimum(sizes.maximum(from_start(index, size), low), high)


@row("Slice", moves=True)
def _slice(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    firsts = dims(starts)
    listed = range(len(firsts)) if axes is None else ints(axes, "axes")
    strides = [1] * len(firsts) if steps is None else ints(steps, "steps")
    rows = zip(views.all_axes(listed, x.ndim), firsts, dims(ends), strides, strict=True)
    for axis, start, end, step in rows:
        size = x.node.shape[axis]
        if step == 0:
            raise refusal("a slice's step cannot be 0")
        if step > 0:
            span = _clamped(end, size, 0, size) - (first := _clamped(start, size, 0, size))
        else:
            span = (first := _clamped(start, size, 0, size - 1)) - _clamped(end, size, -1, size - 1)
        step = max(-(2**40), min(step, 2**40))  # so that no stride wraps
        length = sizes.floordiv(sizes.positive_part(span) + abs(step) - 1, abs(step))
        x = part(x, axis, first, length, step)
    return x


@row("Pad")
def _pad(
    x: Value, pads: Value, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    listed = views.all_axes(None if axes is None else ints(axes, "axes"), x.ndim)
    same_shape(pads, (2 * len(listed),), "pads")
    given = dims(pads)
    widths = dict(zip(listed, zip(given, given[len(listed) :], strict=False), strict=True))
    pairs = [widths.get(d, (0, 0)) for d in range(x.ndim)]
    for axis, pair in enumerate(pairs):  # a negative width crops first
        at_least([size := x.node.shape[axis] + sum(pair)], 0, "the padded size")
        x = padded(x, axis, -sizes.positive_part(-pair[0]), -sizes.positive_part(-pair[1]), 0)
        rest = size - x.node.shape[axis]
        before = sizes.minimum(sizes.positive_part(pair[0]), rest)
        pairs[axis] = before, rest - before
    grown = [tuple(map(from_dim, pair)) for pair in pairs]
    if mode != "constant":
        return fn.pad(x, grown, choice("mode", mode, {x: x for x in ("reflect", "edge", "wrap")}))
    fill = astype(0, x.type) if value is None or 0 in value.node.shape else scalar(value)
    return fn.pad(x, grown, constant_values=fill)


@row("Einsum")
def _einsum(*xs: Value, equation: str) -> Value:
    return astype(fn.einsum(equation.replace(" ", ""), *xs), xs[0].type)
