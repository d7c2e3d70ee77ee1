"""PyTorch's ways to write, as functions that return the new tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from opsmith.errors import TraceError
from opsmith.frontend import indexing, views, writes
from opsmith.frontend.conversion import astype
from opsmith.frontend.trace import located
from opsmith.frontend.value import Value, handed_over, lift


def _put(x: Value, key: Any, values: Any, how: str | None) -> Value:
    result: Value = handed_over(x)
    values = astype(values, x.type)
    writes.combine_at(how, result, key, values) if how else writes.setitem(result, key, values)
    return result


def index_put(x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False) -> Value:
    return _put(x, tuple(indices), values, "add" if accumulate else None)


def _slices(x: Value, dim: int, index: Value) -> tuple[Any, ...]:
    return (*[slice(None)] * views.one_axis(dim, x.ndim), views.ravel(index))


def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: Any = 1) -> Value:
    source = source if lift(alpha).node.number == 1 else source * alpha
    return _put(x, _slices(x, dim, indexing.not_negative(index)), source, "add")


def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _put(x, _slices(x, dim, indexing.not_negative(index)), source, None)


def index_fill(x: Value, dim: int, index: Value, value: Any) -> Value:
    return _put(x, _slices(x, dim, index), value, None)


def scatter(
    x: Value, dim: int, index: Value, src: Any = None, *, value: Any = None, reduce: Any = None
) -> Value:
    if not x.ndim or not index.ndim:
        raise TraceError(located("scatter needs tensors with dimensions here"))
    src = lift(value if src is None else src)
    src = src[tuple(map(slice, index.shape))] if src.ndim else src
    key = indexing.along_axis(index, indexing.not_negative(index), views.one_axis(dim, x.ndim))
    return _put(x, key, src, reduce)


def _filled(x: Value, value: Any = 0) -> Value:
    return views.filled(x.node.shape, value, x.type)


METHODS: dict[str, Callable[..., Value]] = {
    **{x.__name__: x for x in (index_put, index_add, index_copy, index_fill, scatter)},
    "scatter_add": lambda x, dim, index, src: scatter(x, dim, index, src, reduce="add"),
    "fill": _filled,
    "zero": _filled,
}
