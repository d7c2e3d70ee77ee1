"""Reductions, scans and matmul, and the functions that are composed of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opsmith.errors import TraceError
from opsmith.frontend.array import gathered, views
from opsmith.frontend.array.elementwise import fn, one_step
from opsmith.frontend.array.factors import narrow_factors, precision_of, sums_type
from opsmith.frontend.tracing.conversion import astype, convert, from_parts, parts
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.primitive_calls import finish, operand_type, promoted, refuse, where
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, constant, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, COMPLEX128, FLOAT32, FLOAT64, INT64, UINT64, DType
from opsmith.ir.primitives import ADD, AND, MAXIMUM, MINIMUM, MULTIPLY, OR, Primitive, Rule
from opsmith.ir.structural import Fold, Matmul, Reduce, Scan, Slice, View

_ON_BOOLS = {ADD: OR, MAXIMUM: OR, MULTIPLY: AND, MINIMUM: AND}


def _as(x: Value, dtype: DType) -> Value:
    return Value(convert(x, dtype))


def along(fold: Fold, x: Value) -> Value:
    """A reduction that keeps its dimensions, or a scan. A half type runs in float32."""
    trace, dtype, combine = current(), x.type, fold.combine
    if trace.elementwise:
        raise TraceError(located("an elementwise body cannot reduce; use @ops.compile"))
    if dtype.kind == "c":
        if combine is not ADD:
            raise refuse(f"a reduction by {combine}", dtype)
        return from_parts(*(along(fold, part) for part in parts(x)))
    fold = replace(fold, axes=tuple(sorted(d for d in fold.axes if x.node.shape[d] != 1)))
    if not fold.axes:
        return views.filled(x.node.shape, 0, INT64) if fold.finds_first else Value(x.node)
    if fold.finds_first:
        return Value(trace.emit(fold, (x.node,), INT64))
    # A running float32 sum has no blocks to bound its error, so it runs in float64. A GPU's has.
    is_running_sum = isinstance(fold, Scan) and dtype.kind == "f" and combine is ADD
    running = FLOAT64 if is_running_sum and not trace.on_gpu else dtype.compute
    fold = replace(fold, combine=_ON_BOOLS[combine]) if dtype is BOOL else fold
    return _as(Value(trace.emit(fold, (convert(x, running),), running)), dtype)


def _total(x: Value, axes: tuple[int, ...]) -> Value:
    return along(Reduce(ADD, axes), x)


def _reduced(x: Any, axis: Any, keepdims: bool, body: Callable[[Value, Any], Value]) -> Value:
    x = Value(lift(x).node)
    is_lenient = not x.ndim and type(axis) is int and axis in (0, -1)  # as NumPy and PyTorch are
    axes = views.all_axes(None if is_lenient else axis, x.ndim)
    result = body(x, axes)
    result = finish(result.node, False)
    return result if keepdims else views.view(result, [d for d in range(x.ndim) if d not in axes])


def _accumulated(x: Any, dtype: Any) -> Value:
    """Small integers add up in 64 bits."""
    x = lift(x)
    if dtype is not None:
        return astype(x, dtype)
    unsigned = x.type.kind == "u" and current().promotion.name != "torch"
    return x if x.type.kind in "fc" else _as(x, UINT64 if unsigned else INT64)


def _count(x: Value, axes: tuple[int, ...]) -> Any:
    return from_dim(sizes.product(x.node.shape[d] for d in axes))


@traced()
def sum_(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return _reduced(_accumulated(x, dtype), axis, keepdims, _total)


@traced()
def prod(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return _reduced(
        _accumulated(x, dtype),
        axis,
        keepdims,
        lambda x, axes: along(Reduce(MULTIPLY, axes), x),
    )


def _extreme(primitive: Primitive, x: Value, axes: tuple[int, ...]) -> Value:
    for d in axes:
        empty = sizes.positive_part(1 - x.node.shape[d])
        current().require(empty, "an empty axis has no {}", primitive)
    return along(Reduce(primitive, axes), x)


def folded(primitive: Primitive, x: Value, axis: Any, keepdims: bool) -> Value:
    """An empty axis gives the primitive's neutral element."""
    return _reduced(x, axis, keepdims, lambda x, axes: along(Reduce(primitive, axes), x))


@traced("amax")
def max_(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _reduced(x, axis, keepdims, lambda x, axes: _extreme(MAXIMUM, x, axes))


@traced("amin")
def min_(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _reduced(x, axis, keepdims, lambda x, axes: _extreme(MINIMUM, x, axes))


def _position(primitive: Primitive, x: Value, axes: tuple[int, ...]) -> Value:
    # If there is a NaN, the extreme is NaN and equals nothing.
    hits = (x == _extreme(primitive, x, axes)) | (x != x)
    return along(Reduce(MINIMUM, axes, finds_first=True), hits)


@traced()
def argmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _reduced(x, axis, keepdims, lambda x, axes: _position(MAXIMUM, x, axes))


@traced()
def argmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _reduced(x, axis, keepdims, lambda x, axes: _position(MINIMUM, x, axes))


@traced()
def any_(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    return sum_(x, axis, BOOL, keepdims=keepdims)


@traced()
def all_(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    return prod(x, axis, BOOL, keepdims=keepdims)


@traced()
def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    return sum_(astype(x, BOOL), axis, keepdims=keepdims)


def _statistic(
    x: Any, dtype: Any, axis: Any, keepdims: bool, body: Callable[[Value, Any], Value]
) -> Value:
    """Runs `body` on floats of at least 32 bits, and rounds once."""
    x = lift(x) if dtype is None else astype(x, dtype)
    dtype = operand_type(Rule.QUOTIENT, [x])

    def widened(x: Value, axes: tuple[int, ...]) -> Value:
        result = body(_as(x, dtype.compute), axes)
        return _as(result, dtype if result.type.kind == "c" else dtype.real)

    return _reduced(x, axis, keepdims, widened)


def flat_where(is_flat: Value, x: Value) -> Value:
    """`x`, with no gradient where the mask holds, whatever its derivative is there."""
    return where(is_flat, fn.stop_gradient(x), x)


def root(squares: Value) -> Value:
    """Of a norm or a deviation, whose gradient at 0 is 0."""
    return flat_where(squares == 0, fn.sqrt(squares))


def _mean(x: Value, axes: tuple[int, ...]) -> Value:
    return fn.divide(_total(x, axes), _count(x, axes))


def can_take_one_pass(x: Value) -> bool:
    """For `shifted_moments`. A GPU is slow in float64, and a microcontroller slower."""
    return x.type is FLOAT32 and not (current().on_gpu or current().is_bare)


def shifted_moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the sum of squared deviations, in one pass. Both are taken in float64 about the
    first element, which lies within sqrt(n) deviations of the mean. So for float32, the
    cancellation costs n * 2**-53 of the result at most."""
    corner = tuple(sizes.minimum(n, 1) if d in axes else n for d, n in enumerate(x.node.shape))
    first = fn.stop_gradient(
        views.apply(Slice((0,) * x.ndim, (1,) * x.ndim, corner), Value(x.node))
    )
    shift = _as(_total(where(fn.isfinite(first), first, 0), axes), FLOAT64)  # 0 if x is empty
    total = _total(apart := _as(x, FLOAT64) - shift, axes)
    offset = total / _count(x, axes)
    return shift + offset, _total(apart * apart, axes) - total * offset


def _variance(x: Value, axes: tuple[int, ...], correction: Any) -> Value:
    is_torch = current().promotion.name == "torch"
    if is_torch and can_take_one_pass(x) and not current().differentiating:
        return shifted_moments(x, axes)[1] / fn.maximum(_count(x, axes) - correction, 0)
    if is_torch and not current().on_gpu:
        # As PyTorch's, it cannot overflow.
        x = _as(x, COMPLEX128 if x.type.kind == "c" else FLOAT64)
    real, imag = parts(x - _mean(x, axes))
    squares = real * real + imag * imag if x.type.kind == "c" else real * real
    return _total(squares, axes) / fn.maximum(_count(x, axes) - correction, 0)


@traced()
def mean(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return _statistic(x, dtype, axis, keepdims, _mean)


@traced()
def var(
    x: Any,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    correction: Any = 0,
    ddof: Any = 0,
    keepdims: bool = False,
) -> Value:
    return _statistic(
        x, dtype, axis, keepdims, lambda x, axes: _variance(x, axes, correction + ddof)
    )


@traced()
def std(
    x: Any,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    correction: Any = 0,
    ddof: Any = 0,
    keepdims: bool = False,
) -> Value:
    def deviation(x: Value, axes: Any) -> Any:
        return root(_variance(x, axes, correction + ddof))

    return _statistic(x, dtype, axis, keepdims, deviation)


def _scan(primitive: Primitive, x: Any, axis: Any, dtype: Any, include_initial: bool) -> Value:
    x = _accumulated(views.ravel(x) if axis is None else x, dtype)
    axis = views.one_axis(axis or 0, x.ndim)
    result = finish(along(Scan(primitive, (axis,)), x).node, False)
    if not include_initial:
        return result
    shape = (*x.node.shape[:axis], 1, *x.node.shape[axis + 1 :])
    return views.concat(
        [views.broadcast_to(astype(primitive is MULTIPLY, x.type), shape), result], axis
    )


@traced("cumsum")
def cumulative_sum(
    x: Any, /, axis: Any = None, dtype: Any = None, *, include_initial: bool = False
) -> Value:
    return _scan(ADD, x, axis, dtype, include_initial)


@traced()
def counted(count: Any, /) -> Value:
    """The integers from 0 up to a size."""
    ones = views.broadcast_to(astype(1, INT64), (count,))
    return cumulative_sum(ones) - 1


@traced("cumprod")
def cumulative_prod(
    x: Any, /, axis: Any = None, dtype: Any = None, *, include_initial: bool = False
) -> Value:
    return _scan(MULTIPLY, x, axis, dtype, include_initial)


def _peak(x: Value, axes: tuple[int, ...]) -> Value:
    """A shift that keeps exp in range. It cancels, and so does its gradient."""
    return fn.stop_gradient(along(Reduce(MAXIMUM, axes), x))


@traced()
@one_step
def softmax(x: Value, /, axis: Any = -1) -> Value:
    axes = views.all_axes(axis, x.ndim)
    grown = fn.exp(x - _peak(x, axes))
    return views.in_c_order(grown * (1 / _total(grown, axes)))


@traced()
@one_step
def log_softmax(x: Value, /, axis: Any = -1) -> Value:
    axes = views.all_axes(axis, x.ndim)
    shifted = x - _peak(x, axes)
    return views.in_c_order(shifted - fn.log(_total(fn.exp(shifted), axes)))


@traced()
def logsumexp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    def body(x: Value, axes: tuple[int, ...]) -> Value:
        peak = _peak(x, axes)
        shift = where(fn.isinf(peak), 0, peak)
        return fn.log(_total(fn.exp(x - shift), axes)) + shift

    return _statistic(x, None, axis, keepdims, body)


def _product(a: Value, b: Value, as_fold: bool = False) -> Value:
    """For operands of equal rank, at least two."""
    trace, dtype = current(), operand_type(Rule.COMMON, [a, b])
    # One complex row takes folds, which read `b` once for all four real products.
    if dtype.kind == "c":
        (p, q), (r, s) = map(parts, promoted(Rule.COMMON, a, b))
        real = partial(_product, as_fold=a.node.shape[-2] == 1)
        return from_parts(real(p, r) - real(q, s), real(p, s) + real(q, r))
    has_loops = not as_fold and (dtype.kind == "f" or (dtype.is_integer and not trace.on_gpu))
    if has_loops and not gathered.is_gathered(b) and gathered.is_gathered(a):
        left, right = map(views.matrix_transpose, (b, a))
        if gathered.can_group(left, right):
            return views.matrix_transpose(_product(left, right))
    if not has_loops or b.node.shape[-1] == 1:
        # Lanes run along the rows of `b`, or along its columns if the body transposed it.
        op = b.node.op
        turned = isinstance(op, View) and op.sources[-2] == len(b.node.args[0].shape) - 1
        left, right = (
            _as(x, dtype.compute) for x in (a, views.matrix_transpose(b) if turned else b)
        )
        terms = views.expand_dims(left, -2 if turned else -1) * views.expand_dims(right, -3)
        fold = Reduce(ADD, (terms.ndim - 2 + turned,))
        return _as(views.squeeze(along(fold, terms), fold.axes), dtype)
    summed = sums_type(dtype)

    def readable(x: Value) -> Value:
        """The kernel widens half types as it reads them."""
        return x if x.type.is_half and summed is FLOAT32 else _as(x, summed)

    b = readable(b)
    a, b, scale = narrow_factors(a, b) or (a, b, None)
    a, b = readable(a), b if b.type.is_integer else readable(b)
    corners = (
        views.view(constant(0, dtype), [None] * (x.ndim - 2), x.node.shape[:-2]) for x in (a, b)
    )
    _, batch = trace.broadcast(tuple(corner.node for corner in corners))
    a, b = (views.broadcast_to(x, (*batch, *x.node.shape[-2:])) for x in (a, b))
    if gathered.can_group(a, b):
        sums = gathered.grouped_product(a, b, summed)
    else:
        sums = Value(trace.emit(Matmul(precision=precision_of(a, b)), (a.node, b.node), summed))
    return _as(sums if scale is None else sums * _as(scale, dtype.compute), dtype)


@traced()
def matmul(x1: Any, x2: Any, /) -> Value:
    a, b, trace = lift(x1), lift(x2), current()
    problem = ("cannot multiply {} by {}", a.node.shape, b.node.shape)
    if trace.elementwise:
        raise TraceError(located("an elementwise body cannot use matmul; use @ops.compile"))
    if a.ndim == 0 or b.ndim == 0:
        raise trace.mismatch(*problem)
    trace.match(a.node.shape[-1], b.node.shape[-min(2, b.ndim)], *problem)
    left, right = a, views.expand_dims(b, 1) if b.ndim == 1 else b
    rank = max(left.ndim, right.ndim)
    left, right = (views.expand_dims(x, range(rank - x.ndim)) for x in (left, right))
    result = _product(left, right)
    dropped = [rank - 2] * (a.ndim == 1) + [rank - 1] * (b.ndim == 1)
    return views.view(result, [d for d in range(rank) if d not in dropped])


@traced()
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Value:
    left, right = (views.moveaxis(x, axis, -1) for x in promoted(Rule.COMMON, x1, x2))
    current().match(
        left.node.shape[-1],
        right.node.shape[-1],
        "the vectors of {} and {} differ",
        left.node.shape,
        right.node.shape,
    )
    terms = (left.conj() if left.type.kind == "c" else left) * right
    return sum_(terms, -1, None if terms.type.kind in "fc" else terms.type)


@traced()
def outer(a: Any, b: Any, /) -> Value:
    return views.expand_dims(views.ravel(a), 1) * views.ravel(b)
