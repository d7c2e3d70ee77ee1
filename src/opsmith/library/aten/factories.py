"""Bodies that make a tensor, or that copy one."""

import math
from functools import partial
from typing import Any

from opsmith.errors import RangeError
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.indexing import count_of
from opsmith.frontend.tracing.body import as_output
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, as_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT64, INT64, as_dtype
from opsmith.library.aten.common import at_least, check_device, has_rank, in_format, refuse


def floating(dtype: Any) -> Any:
    return current().promotion.default_float if dtype is None else dtype


def full(size: Any, fill_value: Any, dtype: Any, **options: Any) -> Value:
    check_device(**options)
    in_format(value := lift(fill_value), **options)
    at_least(shape := views.as_shape(size), 0, "sizes")
    return views.broadcast_to(
        Value(as_output(value)) if dtype is None else astype(value, dtype), shape
    )


def full_like(self: Value, fill_value: Any, dtype: Any = None, **options: Any) -> Value:
    return full(self.node.shape, fill_value, self.type if dtype is None else dtype, **options)


def new_full(self: Value, size: Any, fill_value: Any, dtype: Any, **options: Any) -> Value:
    return full(size, fill_value, self.type if dtype is None else dtype, **options)


def zeros(size: Any, dtype: Any, **options: Any) -> Value:
    return full(size, 0, floating(dtype), **options)


def ones(size: Any, dtype: Any, **options: Any) -> Value:
    return full(size, 1, floating(dtype), **options)


def scalar_tensor(s: Any, dtype: Any, **options: Any) -> Value:
    return full((), s, floating(dtype), **options)


def empty_strided(size: Any, stride: Any, dtype: Any, **options: Any) -> Value:
    if len(size) != len(stride):
        raise refuse("size and stride must have one length")
    return zeros(size, dtype, **options)


empty, fill_Scalar = zeros, lambda self, value: full_like(self, value)
empty_like = zeros_like = zero = partial(full_like, fill_value=0)
new_empty = new_zeros = partial(new_full, fill_value=0)
ones_like, new_ones = partial(full_like, fill_value=1), partial(new_full, fill_value=1)


def fill_Tensor(self: Value, value: Value) -> Value:
    has_rank(value, "the value", 0)
    return full_like(self, value)


def _number(x: Any) -> Any:
    """A Python number, a size, or None for what is known only when the program runs."""
    value = lift(x)
    return as_dim(value) if value.is_size else value.node.number


def counted_from(start: Any, step: Any, count: Any, dtype: Any) -> Value:
    steps = fn.counted(count)
    if as_dtype(dtype).is_integer:
        start, step = (astype(x, INT64) for x in (start, step))
    whole = all(lift(x).type.kind in "biu" for x in (start, step))
    return astype((steps if whole else astype(steps, FLOAT64)) * step + start, dtype)


def _cut(x: Any) -> Any:
    if isinstance(number := _number(x), float):
        return int(number) if math.isfinite(number) else x
    return fn.trunc(x) if lift(x).type.kind == "f" else x


def arange(end: Any, start: Any = 0, step: Any = 1, dtype: Any = None, **options: Any) -> Value:
    check_device(**options)
    if dtype == "int64":  # PyTorch cuts the bounds before it counts
        start, end, step = map(_cut, (start, end, step))
    first, last, stride = bounds = [_number(x) for x in (start, end, step)]
    whole = all(lift(x).type.kind in "biu" for x in (start, end, step))
    is_known = None not in bounds and (
        whole or all(isinstance(x, int | float) and math.isfinite(x) for x in bounds)
    )
    if not whole:
        is_finite = fn.isfinite(lift(end) - start)
        insist(is_finite, located("arange needs finite bounds"), RangeError)
    insist(lift(step) != 0, located("arange's step cannot be 0"))
    insist((lift(end) - start) * step >= 0, located("arange's step must go towards its end"))
    if not is_known:
        span = lift(end) - start
        steps = -(-span // step) if whole else fn.ceil(astype(span, FLOAT64) / step)
        count = count_of(astype(steps, INT64), "the length of arange")
    elif whole:
        stride = sizes.magnitude(stride)
        count = sizes.floordiv(sizes.magnitude(last - first) + stride - 1, stride)
    else:
        count = math.ceil((last - first) / stride)
    return counted_from(start, step, count, INT64 if whole and dtype is None else floating(dtype))


def _to_copy(self: Value, dtype: Any, **options: Any) -> Value:
    check_device(**options)
    return in_format(self if dtype is None else astype(self, dtype), **options)


def copy(self: Value, src: Value, non_blocking: bool) -> Value:
    return views.broadcast_to(astype(src, self.type), self.node.shape)


def _local_scalar_dense(self: Value) -> Value:
    current().match(sizes.product(self.node.shape), 1, "{} is not one element", self.node.shape)
    return views.reshape(self, ())


def clone(self: Value, memory_format: Any) -> Value:
    return in_format(self, memory_format)
