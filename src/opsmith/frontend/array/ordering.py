"""Sorting, searching and counting."""

from dataclasses import replace
from typing import Any

import numpy as np

from opsmith.errors import InvalidValueError
from opsmith.frontend.array import creation, indexing, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype, convert
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.primitive_calls import (
    promoted,
    unchecked_quotient,
    unchecked_remainder,
    where,
)
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, lift, unsupported
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, FLOAT64, INT64, UINT8
from opsmith.ir.graph import Node
from opsmith.ir.indexed import Search, Sort
from opsmith.ir.primitives import ADD, Rule


def _comparable(x: Value) -> Node:
    if x.type.kind == "c":
        raise unsupported("complex numbers have no order here")
    return convert(astype(x, x.type), UINT8 if x.type is BOOL else x.type.compute)


def sorted_by(op: Sort, x: Value) -> Value:
    node = _comparable(x)
    if op.gives_order:
        return Value(current().emit(op, (node,), INT64))
    if current().differentiating:
        return indexing.take_along_axis(x, sorted_by(replace(op, gives_order=True), x), op.axis)
    return astype(Value(current().emit(op, (node,), node.dtype)), x.type)


@traced()
def argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    x = views.ravel(a) if axis is None else lift(a)
    return sorted_by(Sort(views.one_axis(axis or 0, x.ndim), gives_order=True), x)


@traced()
def sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    x = views.ravel(a) if axis is None else lift(a)
    return sorted_by(Sort(views.one_axis(axis or 0, x.ndim), gives_order=False), x)


def _partitioned(a: Any, kth: Any, axis: int | None, gives_order: bool) -> Value:
    x = views.ravel(a) if axis is None else lift(a)
    size = x.node.shape[axis := views.one_axis(axis or 0, x.ndim)]
    if isinstance(kth, list | tuple) or np.ndim(kth) or lift(kth).type is BOOL:
        raise unsupported("a partition takes one integer position here")
    at, positive = as_dim(kth), sizes.positive_part
    outside = positive(at + 1 - size) + positive(-at - size)
    current().require(outside, "kth({}) out of bounds ({})", at, size)
    first = at + size * sizes.minimum(positive(-at), 1)
    return sorted_by(Sort(axis, gives_order, first=first, count=1, partitions=True), x)


@traced()
def partition(a: Any, kth: Any, axis: int | None = -1) -> Value:
    return _partitioned(a, kth, axis, gives_order=False)


@traced()
def argpartition(a: Any, kth: Any, axis: int | None = -1) -> Value:
    return _partitioned(a, kth, axis, gives_order=True)


@traced()
def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    x = lift(a)
    axes = views.all_axes(axis, x.ndim)
    kept = tuple(n for d, n in enumerate(x.node.shape) if d not in axes)
    size = sizes.product(x.node.shape[d] for d in axes)
    lines = views.reshape(views.moveaxis(x, axes, range(-len(axes), 0)), (*kept, size))
    # The middle one or two, and of an empty line none, whose mean is NaN.
    first = sizes.floordiv(sizes.positive_part(size - 1), 2)
    result = fn.mean(
        sorted_by(Sort(len(kept), False, first=first, count=size - 2 * first), lines), -1
    )
    if x.type.kind == "f":
        result = where(fn.any(lines != lines, -1), np.nan, result)
    return lift(views.expand_dims(result, axes) if keepdims else result)


@traced()
def sort_in_place(x: Value, /, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    writes.write(x, sort(x, views.one_axis(axis, x.ndim)))


@traced()
def searchsorted(a: Any, v: Any, side: str = "left") -> Value:
    if side not in ("left", "right") or lift(a).ndim != 1:
        raise InvalidValueError(located("this searches one dimension, on the 'left' or 'right'"))
    a, v = lift(a), Value(astype(v, lift(v).type).node)
    if a.type.is_integer and v.type is INT64 and a.type.size < 8:  # spares the table a copy
        low, high = a.type.bounds
        found = searchsorted(a, astype(fn.clip(v, low, high), a.type), side)
        return fn.where(v < low, 0, fn.where(v > high, a.shape[0], found))
    operands = promoted(Rule.COMMON, a, v)
    return Value(current().emit(Search(side == "right"), tuple(map(_comparable, operands)), INT64))


@traced()
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    if period is not None or lift(fp).type.kind == "c" or (lift(xp).ndim, lift(fp).ndim) != (1, 1):
        raise unsupported("interp takes two vectors of real numbers here, and no period")
    trace, (x, xp, fp) = current(), (Value(astype(own, FLOAT64).node) for own in (x, xp, fp))
    trace.match(xp.node.shape[0], fp.node.shape[0], "fp and xp are not of the same length")
    insist(lift(xp.shape[0]) > 0, located("interp has no sample points"))
    last = xp.shape[0] - 1
    before = fn.clip(searchsorted(xp, x, "right") - 1, 0, last)
    after = fn.minimum(before + 1, last)
    x0, x1, y0, y1 = xp[before], xp[after], fp[before], fp[after]
    with trace.setting(strict=True):
        slope = (y1 - y0) / (x1 - x0)
        first, second = slope * (x - x0) + y0, slope * (x - x1) + y1
    # As in NumPy, an infinite sample spoils as little as it can.
    found = fn.where(fn.isnan(first), fn.where(fn.isnan(second) & (y0 == y1), y0, second), first)
    found = fn.where((x == x0) | (before == last), y0, found)
    found = fn.where(x > xp[last], fp[last] if right is None else right, found)
    found = fn.where(x < xp[0], fp[0] if left is None else left, found)
    return fn.where(fn.isnan(x) & (lift(last) > 0), x, found)


@traced()
def flatnonzero(a: Any) -> Value:
    return indexing.positions(astype(a, BOOL))


@traced()
def nonzero(a: Any) -> tuple[Value, ...]:
    rest, found = flatnonzero(a), []
    if not lift(a).ndim:
        raise InvalidValueError(located("nonzero needs at least one dimension"))
    for size in lift(a).shape[:0:-1]:
        found.append(unchecked_remainder(rest, size))
        rest = unchecked_quotient(rest, size)
    return rest, *found[::-1]


@traced()
def argwhere(a: Any) -> Value:
    return views.stack(nonzero(a), 1)


def _totals(bins: Value, weights: Any, count: Any) -> Value:
    values = (
        astype(1, INT64)
        if weights is None
        else promoted(Rule.COMMON, weights, astype(0, FLOAT64))[0]
    )
    return writes.scattered(views.filled(count, 0, values.type), bins, values, 0, ADD)


@traced()
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Value:
    x, trace = lift(x), current()
    if x.ndim != 1 or x.type.kind not in "biu":
        raise InvalidValueError(located("bincount takes one dimension of integers"))
    if weights is not None:
        lengths = x.node.shape[0], views.ravel(weights).node.shape[0]
        trace.match(*lengths, "there must be a weight for each of {}", x.node.shape)
    x = astype(x, INT64)
    # As an unsigned integer, a negative one is the greatest.
    most = FUNCTIONS["reduced_where"]("max", True, 0, astype(x, np.uint64))
    trace.check((most >= 2**63).node, ValueError, located("bincount takes no negative number"))
    needed = where(lift(x.shape[0]) > 0, astype(most, INT64) + 1, 0)
    return _totals(x, weights, from_dim(as_dim(fn.maximum(needed, minlength))))


def _range_of(x: Value, given: Any) -> tuple[Any, Any]:
    trace = current()
    if given is not None:
        first, last = map(lift, given)
    elif not trace.shapes.is_declared(x.node.shape[0]) and trace.shapes.is_zero(x.node.shape[0]):
        first, last = lift(0), lift(1)
    else:
        first, last = fn.min(x), fn.max(x)
    fits = fn.isfinite(first) & fn.isfinite(last) & (first <= last)
    trace.check((~fits).node, ValueError, located("a histogram's range must be finite, and rise"))
    return where(first == last, first - 0.5, first), where(first == last, last + 0.5, last)


def _even_bins(x: Value, count: Any, first: Any, last: Any) -> tuple[Value, Value]:
    """The edges, and each element's bin. One outside them all gets `count`."""
    inside = (x >= first) & (x <= last)
    x, *_ = promoted(Rule.QUOTIENT, x, first, last)

    def edge(index: Value) -> Value:
        return astype(creation.spaced(first, last, count, index), x.type)

    guess = fn.minimum(fn.trunc((x - first) / (last - first) * count), count - 1)
    guess = astype(guess, FLOAT64)
    guess = where(x < edge(guess), guess - 1, guess)  # rounding may have put it in a neighbour
    guess = where((x >= edge(guess + 1)) & (guess != count - 1), guess + 1, guess)
    return edge(fn.counted(count + 1)), astype(where(inside, guess, count), INT64)


@traced()
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Value, Value]:
    if isinstance(bins, str) or lift(a).type.kind in "bc":
        raise unsupported("histogram takes real numbers, and a count of bins or their edges, here")
    x = views.ravel(a)
    if weights is not None:
        weights = views.ravel(weights)
        current().match(x.node.shape[0], weights.node.shape[0], "there must be a weight for each")
    if lift(bins).ndim:
        edges, count = lift(bins), lift(bins).shape[0] - 1
        falls = edges[:-1] > edges[1:]
        current().check(falls.node, ValueError, located("a histogram's edges must rise"))
        found = where(x == edges[-1], count, searchsorted(edges, x, "right")) - 1
        found = where(found < 0, count, found)
    else:
        count = from_dim(as_dim(bins))
        insist(lift(count) >= 1, located("a histogram needs a bin"), InvalidValueError)
        edges, found = _even_bins(x, count, *_range_of(x, range))
    totals = _totals(found, weights, count + 1)[:-1]
    totals = totals if weights is None else astype(totals, weights.type)
    if density:
        totals = totals / astype(edges[1:] - edges[:-1], FLOAT64) / fn.sum(totals)
    return totals, edges
