"""Functions that make a tensor, at sizes that may be symbolic."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsmith.errors import InvalidValueError
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.lineage import How
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.primitive_calls import promoted, where
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, lift, unsupported
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT64, INT64, as_dtype
from opsmith.ir.primitives import Rule

# NumPy does not hand these to their arguments, and each may make a traced array.
CREATORS = (
    *(np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.ndarray, np.empty, np.zeros),
    *(np.ones, np.full, np.eye, np.identity, np.tri, np.arange, np.linspace, np.indices),
)


def _array(value: Value, order: str = "C") -> Value:
    """A new array, even if it has no dimensions. `order` is NumPy's."""
    result = Value(value.node)
    result.is_boxed = True
    result = handed_over(result)
    if result.place:
        result.place.memory.in_c_order = order == "C"
    if order in ("C", "F") and result.ndim > 1:
        current().eager.orders[value.node] = tuple(range(result.ndim))[::-1] * (order == "F")
    result.is_new = True
    return result  # type: ignore[no-any-return]


def _typed(x: Any, dtype: Any) -> Value:
    """Python's numbers take NumPy's dtypes here."""
    if isinstance(x, list | tuple) and any(isinstance(i, Value | list | tuple) for i in x):
        return views.stack([_typed(item, dtype) for item in x])
    x = lift(
        np.array(x, dtype and as_dtype(dtype).numpy) if isinstance(x, list | tuple | range) else x
    )
    return Value(astype(x, x.type if dtype is None else dtype).node)


@traced()
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Value:
    return _array(views.broadcast_to(_typed(fill_value, dtype), shape), order)


@traced()
def zeros(shape: Any, dtype: Any = None, order: str = "C") -> Value:
    return full(shape, 0, FLOAT64 if dtype is None else dtype, order)


@traced()
def ones(shape: Any, dtype: Any = None, order: str = "C") -> Value:
    return full(shape, 1, FLOAT64 if dtype is None else dtype, order)


def _blank(x: Value) -> Value:
    """It reads as zeros, unless it gets a buffer."""
    if x.place and x.place.memory.birth:
        x.place.memory.birth.value = None
    return x


@traced("ndarray")
def empty(shape: Any, dtype: Any = None, *, order: str = "C") -> Value:
    return _blank(zeros(shape, dtype, order))


def _order_of(x: Value, order: str) -> str:
    if order in ("K", "A"):
        return "C" if x.ndim < 2 or (x.place and x.place.gaps(True) == 0) else "K"
    return order


@traced()
def full_like(
    x: Any, /, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Value:
    x = lift(x)
    shape, dtype = x.node.shape if shape is None else shape, x.type if dtype is None else dtype
    result = full(shape, fill_value, dtype, order := _order_of(x, order))
    return views.ordered_like(result, x) if order == "K" and result.ndim == x.ndim else result


@traced()
def zeros_like(x: Any, /, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Value:
    return full_like(x, 0, dtype, order, shape=shape)


@traced()
def ones_like(x: Any, /, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Value:
    return full_like(x, 1, dtype, order, shape=shape)


@traced()
def empty_like(x: Any, /, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Value:
    return _blank(zeros_like(x, dtype, order, shape=shape))


@traced()
def copy(x: Any, /, order: str = "K") -> Value:
    return _array(lift(x), _order_of(lift(x), order))


@traced()
def copy_in_order(x: Value, /, order: str = "C") -> Value:
    """The method, whose default differs from the function's."""
    return copy(x, order) if x.ndim or x.place else x


@traced()
def flatten(x: Any, /) -> Value:
    return _array(views.ravel(x))


@traced()
def array(x: Any, /, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Value:
    result = _as_array(x, dtype, copy, ndmin)
    if isinstance(x, Value) and x.place and result.placed().memory is x.place.memory:
        if not (is_plain := FUNCTIONS["is_plain_array"](x)):  # such as a memmap
            result.is_new = False
            result = result.through(None, result.node).made(How.DETACH, result)
            result.is_new, result.is_distinct = True, is_plain is not None
    return result


def _as_array(x: Any, dtype: Any, copy: bool | None, ndmin: int) -> Value:
    is_array = isinstance(x, Value) and x.place
    if is_array and not copy and (dtype is None or as_dtype(dtype) is x.type):
        result = views.expand_dims(x, range(ndmin - x.ndim))
        result.is_new = True
        return result
    value = _typed(x, dtype)
    order = _order_of(x, "K") if is_array else "C"
    return _array(views.expand_dims(value, range(ndmin - value.ndim)), order)


@traced()
def asanyarray(x: Any, /, dtype: Any = None) -> Value:
    return _as_array(x, dtype, None, 0)


@traced()
def asarray(x: Any, /, dtype: Any = None) -> Value:
    return array(x, dtype, copy=None)


@traced()
def ascontiguousarray(x: Any, /, dtype: Any = None) -> Value:
    same = array(x, dtype, copy=None, ndmin=1)
    result: Value = handed_over(same, same, when_dense=True)
    result.is_new = True
    return views.in_c_order(result)


def _offsets(rows: Any, cols: Any) -> Any:
    """Each element's diagonal."""
    return fn.counted(rows if cols is None else cols) - views.expand_dims(fn.counted(rows), 1)


@traced()
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = FLOAT64) -> Value:
    return _array(astype(_offsets(N, M) == k, dtype))


@traced()
def identity(n: Any, dtype: Any = FLOAT64) -> Value:
    return eye(n, dtype=dtype)


@traced()
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = FLOAT64) -> Value:
    return _array(astype(_offsets(N, M) <= k, dtype))


def _count(start: Value, stop: Value, step: Value) -> Any:
    if step.node.number is None:
        insist(step != 0, located("a step cannot be zero"), ZeroDivisionError)
    if all(x.type.is_integer for x in (start, stop, step)) and step.node.number:
        span = as_dim(stop) - as_dim(start)
        stride = operator.index(step)
        count = sizes.floordiv(span * (1 if stride > 0 else -1) + abs(stride) - 1, abs(stride))
    elif None in (numbers := [x.node.number for x in (start, stop, step)]):
        count = as_dim(astype(fn.ceil((stop - start) / step), INT64))
    else:
        count = int(np.ceil((numbers[1] - numbers[0]) / numbers[2]))
    return from_dim(current().shapes.positive_part(count))


@traced()
def arange(start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None) -> Value:
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = map(lift, (start, stop, step))
    steps = fn.counted(_count(start, stop, step))
    is_whole = all(x.type.kind in "biu" for x in (start, stop, step))
    dtype = as_dtype(dtype) if dtype is not None else INT64 if is_whole else FLOAT64
    if is_whole and start.node.number == 0 and step.node.number == 1:
        return astype(steps, dtype)
    with current().setting(strict=True):  # NumPy steps by the difference of its first two elements
        first, second = astype(start, dtype), astype(start + step, dtype)
        return first + astype(steps, dtype) * (second - first)


def spaced(start: Any, stop: Any, parts: Any, index: Value, endpoint: bool = True) -> Value:
    """Points that cut a range into equal parts, with the bits of NumPy's `linspace`."""
    start, stop, _ = (Value(x.node) for x in promoted(Rule.QUOTIENT, start, stop, 1.0))
    with current().setting(strict=True):
        step = (stop - start) / astype(fn.maximum(parts, 1), start.type.real)
        points = astype(index, start.type.real) * step + start
    return where((index == parts) & (lift(parts) > 0), stop, points) if endpoint else points


@traced()
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None
) -> Value:
    if lift(start).ndim or lift(stop).ndim:
        raise unsupported("linspace takes only numbers here")
    insist(lift(num) >= 0, located("a count cannot be negative"), InvalidValueError)
    num = from_dim(as_dim(num))
    points = spaced(start, stop, num - endpoint, fn.counted(num), endpoint)
    if dtype is None:
        return points
    return astype(fn.floor(points) if as_dtype(dtype).is_integer else points, dtype)


def _grid(vectors: Sequence[Value], axes: Sequence[int], sparse: bool) -> tuple[Value, ...]:
    others = ([d for d in range(len(axes)) if d != axis] for axis in axes)
    spread = tuple(map(views.expand_dims, map(views.ravel, vectors), others))
    return spread if sparse else views.broadcast_arrays(*spread)


@traced()
def meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidValueError(located(f"indexing is 'xy' or 'ij', not {indexing!r}"))
    axes = list(range(len(xi)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    return _grid(xi, axes, sparse)


@traced()
def indices(dimensions: Sequence[Any], dtype: Any = INT64, sparse: bool = False) -> Any:
    grid = _grid([arange(n, dtype=dtype) for n in dimensions], range(len(dimensions)), sparse)
    return grid if sparse else views.stack(grid)


@traced()
def mgrid(key: Any, sparse: bool) -> Any:
    def points(part: slice) -> Value:
        start = 0 if part.start is None else part.start
        if isinstance(part.step, complex):
            return linspace(start, part.stop, int(abs(part.step)))
        return arange(start, part.stop, 1 if part.step is None else part.step)

    if isinstance(key, slice):
        return points(key)
    grid = _grid(promoted(Rule.COMMON, *map(points, key)), range(len(key)), sparse)
    return grid if sparse else views.stack(grid)
