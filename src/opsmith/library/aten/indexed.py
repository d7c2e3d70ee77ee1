"""Bodies that gather, scatter and sort."""

from collections.abc import Sequence
from typing import Any

from opsmith.errors import ArgumentError, PlaceError
from opsmith.frontend.array import indexing, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.ordering import sorted_by
from opsmith.frontend.array.windows import padded, part
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.primitive_calls import unchecked_quotient, unchecked_remainder
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, lift
from opsmith.ir.dtypes import BOOL, INT32, INT64, UINT8
from opsmith.ir.indexed import Sort
from opsmith.ir.primitives import ADD, MAXIMUM, MINIMUM, MULTIPLY, Primitive
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import resized
from opsmith.library.aten.common import (
    DataError,
    at_least,
    at_most,
    axis_of,
    counted,
    has_kind,
    has_rank,
    pulled_back,
    refuse,
    same_dtype,
    same_shape,
    with_dimension,
)

_REDUCTIONS = {"sum": ADD, "mean": ADD, "prod": MULTIPLY, "amax": MAXIMUM, "amin": MINIMUM}


def _integers(index: Value, name: str = "index") -> Value:
    if index.type not in (INT32, INT64):
        raise ArgumentError(located(f"{name} must be int32 or int64, not {index.type}"))
    return index


def positions(index: Value, name: str = "index") -> Value:
    """Checks an index tensor. A negative index is out of bounds, and does not wrap."""
    return indexing.not_negative(_integers(index, name))


def _key(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    if all(at is None for at in indices):
        raise refuse("at least one index must be a tensor")
    for at in indices:
        if at is not None and at.type not in (BOOL, UINT8, INT32, INT64):
            raise ArgumentError(located(f"an index cannot be {at.type}"))
    return tuple(
        slice(None) if at is None else at != 0 if at.type is UINT8 else at for at in indices
    )


def index(self: Value, indices: Sequence[Value | None]) -> Value:
    return indexing.getitem(self, _key(indices))


def index_put(self: Value, indices: Sequence[Any], values: Value, accumulate: bool) -> Value:
    same_dtype(self, values=values if values.ndim else None)
    result, key, values = handed_over(self), _key(indices), astype(values, self.type)
    writes.combine_at("add", result, key, values) if accumulate else writes.setitem(
        result, key, values
    )
    return lift(result)


def index_select(self: Value, dim: int, index: Value) -> Value:
    has_rank(index, "index", 0, 1)
    taken = indexing.take(with_dimension(self), positions(views.ravel(index)), axis_of(self, dim))
    return taken if self.ndim else views.reshape(taken, ())


def _put_slices(x: Value, dim: int, index: Value, source: Value, how: Primitive | None) -> Value:
    has_rank(index, "index", 0, 1)
    same_dtype(x, source=source)
    whole, index, dim = with_dimension(x), views.ravel(index), axis_of(x, dim)
    same_shape(with_dimension(source), resized(whole.node.shape, dim, *index.node.shape), "source")
    return views.reshape(writes.scattered(whole, positions(index), source, dim, how), x.node.shape)


def index_add(self: Value, dim: int, index: Value, source: Value, alpha: Any) -> Value:
    source = source if lift(alpha).node.number == 1 else astype(source * alpha, source.type)
    return _put_slices(self, dim, index, source, ADD)


def index_copy(self: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_slices(self, dim, index, source, None)


def index_fill(self: Value, dim: int, index: Value, value: Any) -> Value:
    has_rank(index, "index", 0, 1)
    has_rank(value := lift(value), "value", 0)
    at, value = views.ravel(index), astype(value, self.type)
    return views.reshape(
        writes.scattered(with_dimension(self), at, value, axis_of(self, dim)), self.node.shape
    )


def _check_reach(x: Value, dim: int, index: Value) -> None:
    if index.ndim != x.ndim:
        raise refuse(f"index must have {x.ndim} dimension(s), not {index.ndim}")
    shapes = index.node.shape, x.node.shape
    for count, size in zip(*(resized(own, dim) for own in shapes), strict=True):
        at_most(count, size, "an index of {} is too large for {}", *shapes)


def flat_indices(x: Value, dim: int, index: Value) -> Value:
    """For each element of `index`, the index into `x.ravel()` that it stands for."""
    x, index = with_dimension(x), with_dimension(index)
    _check_reach(x, dim, index)
    places: Any = 0
    for d, (size, count) in enumerate(zip(x.node.shape, index.node.shape, strict=True)):
        if d == dim:
            is_outside = (at := positions(index)) >= from_dim(size)
            current().check(is_outside.node, PlaceError, "an index is out of bounds")
            at = fn.where(is_outside, 0, at)
        else:
            at = counted(count, x.ndim - 1 - d)
        places = places * from_dim(size) + at
    return lift(places)


def _is_empty(index: Value) -> bool:
    return any(map(current().shapes.holds, index.node.shape))


def gather(self: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    dim = axis_of(self, dim)
    if _is_empty(index):
        return views.filled(index.node.shape, 0, self.type)
    if indexing.can_go_along() and self.ndim and index.ndim:
        _check_reach(self, dim, index)
        return indexing.taken_along(self, _integers(index), dim, wraps=False)
    return views.reshape(indexing.take(self, flat_indices(self, dim, index)), index.node.shape)


def _cropped(src: Value, index: Value) -> Value:
    has_rank(src := with_dimension(src), "src", index.ndim)
    for d, count in enumerate(index.node.shape):
        at_most(count, src.node.shape[d], "src of {} is smaller than index", src.node.shape)
        src = part(src, d, 0, count)
    return src


def scattered(x: Value, dim: int, index: Value, src: Any, how: Primitive | None) -> Value:
    dim, src = axis_of(x, dim), lift(src)
    same_dtype(x, src=src)
    if _is_empty(index):
        return x
    if (
        indexing.can_go_along()
        and x.ndim
        and index.ndim
        and (how is ADD or not current().differentiating)
    ):
        _check_reach(x, dim, index)
        src = astype(src if src.weak else _cropped(src, index), x.type)
        return writes.scattered_along(x, _integers(index), src, dim, how, wraps=False)
    places = flat_indices(x, dim, index)
    src = src if src.weak else _cropped(src, places)
    flat = writes.scattered(views.ravel(x), places, astype(src, x.type), 0, how)
    return views.reshape(flat, x.node.shape)


def scatter(
    self: Value, dim: int, index: Value, src: Any = None, value: Any = None, reduce: Any = None
) -> Value:
    if reduce not in (hows := {None: None, "add": ADD, "multiply": MULTIPLY}):
        raise refuse(f"reduce is 'add' or 'multiply', not {reduce!r}")
    return scattered(self, dim, index, value if src is None else src, hows[reduce])


def scatter_add(self: Value, dim: int, index: Value, src: Value) -> Value:
    return scattered(self, dim, index, src, ADD)


def scatter_reduce_two(
    self: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool
) -> Value:
    if (how := _REDUCTIONS.get(reduce)) is None:
        raise refuse(f"reduce is one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    base = self
    if not include_self:
        start = {ADD: 0, MULTIPLY: 1}.get(how, extreme(self, largest=how is MINIMUM))
        base = scattered(self, dim, index, start, None)
    result = scattered(base, dim, index, src, how)

    def shared_with_self(g: Value) -> list[Value]:
        """PyTorch counts `self` among the ties, even where it was left out."""
        at = with_dimension(index)
        wins = astype(_cropped(src, at) == gather(result, dim, at), g.type)
        ties = scattered(fn.zeros_like(g), dim, at, wins, ADD)
        return [g * (ties + (base == result)) / (ties + (self == result))]

    def by_other_factors(g: Value) -> list[Value]:
        at = with_dimension(index)
        factors = _cropped(src, at)
        nonzero = (fn.where(x == 0, 1, x) for x in (base, factors))
        rest = g * scattered(next(nonzero), dim, at, next(nonzero), MULTIPLY)
        zeros = scattered(astype(base == 0, INT64), dim, at, astype(factors == 0, INT64), ADD)

        def share(x: Value, rest: Value, zeros: Value) -> Any:
            return fn.where(zeros == (x == 0), rest / fn.where(x == 0, 1, x), 0)

        to_factors = share(factors, gather(rest, dim, at), gather(zeros, dim, at))
        to_src = pulled_back(lambda x: _cropped(x, at), src.node.shape, to_factors)
        return [share(base, rest, zeros), to_src]

    if how is MULTIPLY and self.type.kind == "f" and not _is_empty(index):
        return overridden([result], [base, src], by_other_factors, elementwise=False)[0]
    if how in (MINIMUM, MAXIMUM) and base is not self:
        return overridden([result], [result], shared_with_self, elementwise=False)[0]
    if reduce != "mean":
        return result
    counts = scattered(views.filled(self.node.shape, int(include_self), INT64), dim, index, 1, ADD)
    counts = fn.maximum(counts, 1)
    return astype(
        result / counts if self.type.kind in "fc" else unchecked_quotient(result, counts), self.type
    )


def extreme(x: Value, largest: bool) -> Any:
    """The largest or the smallest value of `x`'s dtype."""
    if x.type.kind in "fbc":
        return largest if x.type is BOOL else float("inf" if largest else "-inf")
    bits = 8 * x.type.size - (x.type.kind == "i")
    return 2**bits - 1 if largest else -(2**bits) * (x.type.kind == "i")


def _mask(mask: Value) -> Value:
    if mask.type is not BOOL:
        raise ArgumentError(located(f"the mask must be bool, not {mask.type}"))
    return mask


def masked_scatter(self: Value, mask: Value, source: Value) -> Any:
    same_dtype(self, source=source)
    x, mask = views.broadcast_arrays(self, _mask(mask))
    ranks = views.reshape(fn.cumulative_sum(astype(views.ravel(mask), INT64)), x.node.shape)
    return fn.where(mask, indexing.take(padded(views.ravel(source), 0, 1, 0, 0), ranks), x)


def masked_select(self: Value, mask: Value) -> Value:
    x, mask = views.broadcast_arrays(self, _mask(mask))
    return indexing.take(x, indexing.positions(mask))


def nonzero(self: Value) -> Value:
    places, columns = indexing.positions(self != 0), list[Value]()
    for size in map(from_dim, self.node.shape[::-1]):
        places, columns = (
            unchecked_quotient(places, size),
            [unchecked_remainder(places, size), *columns],
        )
    return views.stack(columns, 1) if columns else views.filled((*places.node.shape, 0), 0, INT64)


def repeat_interleave(repeats: Value, output_size: Any) -> Value:
    has_rank(repeats, "repeats", 1)
    has_kind(repeats, "repeats", "i")
    total, trace = fn.sum(repeats), current()
    trace.check((repeats < 0).node, DataError, "repeats cannot be negative")
    count = (
        indexing.count_of(total, "the sum of repeats")
        if output_size is None
        else as_dim(output_size)
    )
    trace.check((total != from_dim(count)).node, DataError, "output_size is not the sum of repeats")
    ends = fn.clip(fn.cumulative_sum(repeats), 0, from_dim(count))
    return astype(runs_ended(ends, count), repeats.type)


def runs_ended(ends: Value, count: Dim) -> Value:
    """For each of `count` positions, how many `ends` are not after it. None is past `count`."""
    marks = writes.scattered(views.filled(count + 1, 0, INT64), ends, 1, 0, ADD)
    return lift(fn.cumulative_sum(part(marks, 0, 0, count)))


def sort(self: Value, dim: int, descending: bool, stable: Any = None) -> tuple[Value, Value]:
    length = with_dimension(self).node.shape[axis_of(self, dim)]
    values, indices = topk(self, length, dim, descending, True)
    return views.ordered_like(values, self), views.ordered_like(indices, self)


def topk(self: Value, k: Any, dim: int, largest: bool, sorted: bool) -> tuple[Value, Value]:
    x, dim = with_dimension(self), axis_of(self, dim)
    at_least([k := as_dim(k)], 0, "k")
    at_most(k, x.node.shape[dim], "k is more than the dimension of {} has", x.node.shape)
    has_kind(x, "what is sorted", "biuf")
    count = None if k == x.node.shape[dim] or not self.ndim else k
    order = sorted_by(Sort(dim, True, bool(largest), count=count), x)
    values = gather(x, dim, order)
    return (values, order) if self.ndim else (self, views.reshape(order, ()))
