"""Bodies of the reductions, and of softmax."""

from collections.abc import Callable
from typing import Any

import opsmith as ops
from opsmith.errors import ArgumentError
from opsmith.frontend.autodiff.markers import overridden
from opsmith.library.aten.common import counted


def _over(function: Callable[..., Any], x: Any, dim: Any, keepdim: bool, **options: Any) -> Any:
    """No dimensions mean all of them, and a scalar counts as having one."""
    axis = None if dim is None or dim == () else dim
    if x.ndim == 0:
        return function(x[None], axis=axis, **options)
    return function(x, axis=axis, keepdims=keepdim, **options)


def _along(function: Callable[..., Any], x: Any, dim: int, **options: Any) -> Any:
    return function(x, axis=dim, **options) if x.ndim else function(x[None], axis=dim, **options)[0]


def _sum_type(x: Any, dtype: Any) -> Any:
    return "int64" if dtype is None and x.dtype.kind in "biu" else dtype


def _floating(name: str, x: Any, dtype: Any = None) -> Any:
    x = x if dtype is None else x.astype(dtype)
    if x.dtype.kind in "biu":
        raise ArgumentError(f"{name} is not defined for {x.dtype}")
    return x


def sum(self: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _over(ops.sum, self, dim, keepdim, dtype=_sum_type(self, dtype))


def prod(self: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _over(ops.prod, self, dim, keepdim, dtype=_sum_type(self, dtype))


def mean(self: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _over(ops.mean, _floating("mean", self, dtype), dim, keepdim)


def amax(self: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _over(ops.max, self, dim, keepdim)


def amin(self: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _over(ops.min, self, dim, keepdim)


def argmax(self: Any, dim: int | None, keepdim: bool) -> Any:
    return _over(ops.argmax, self, dim, keepdim)


def argmin(self: Any, dim: int | None, keepdim: bool) -> Any:
    return _over(ops.argmin, self, dim, keepdim)


def _with_index(extreme: Any, find: Any, x: Any, dim: int, keepdim: bool) -> Any:
    """Among equal elements, the gradient goes to the one at the index alone."""
    value = extreme(x, dim, keepdim)

    def rule(g: Any) -> tuple[Any]:
        places = counted(x.node.shape[dim], after=x.ndim - 1 - dim % x.ndim)
        g = g if keepdim else ops.expand_dims(g, axis=dim)
        return (ops.where(places == find(x, dim, True), g, 0),)

    if x.ndim:
        (value,) = overridden([value], [x], rule, elementwise=False)
    return value, find(x, dim, keepdim)


def max_dim(self: Any, dim: int, keepdim: bool) -> Any:
    return _with_index(amax, argmax, self, dim, keepdim)


def min_dim(self: Any, dim: int, keepdim: bool) -> Any:
    return _with_index(amin, argmin, self, dim, keepdim)


max, min, max_other, min_other = amax, amin, ops.maximum, ops.minimum


def _truth(function: Callable[..., Any], x: Any, dim: Any, keepdim: bool) -> Any:
    result = x != 0 if dim == () else _over(function, x, dim, keepdim)
    return result.astype("uint8") if x.dtype == "uint8" else result


def any(self: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _truth(ops.any, self, dim, keepdim)


def all(self: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _truth(ops.all, self, dim, keepdim)


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    def body(
        self: Any,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> Any:
        correction = int(unbiased) if correction is None else correction
        return _over(
            function, _floating(function.__name__, self), dim, keepdim, correction=correction
        )

    return body


var, std = _spread(ops.var), _spread(ops.std)


def var_mean(
    self: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Any:
    return var(self, dim, unbiased, keepdim, correction), mean(self, dim, keepdim)


def logsumexp(self: Any, dim: Any, keepdim: bool) -> Any:
    return _over(ops.logsumexp, self, dim, keepdim)


def cumsum(self: Any, dim: int, dtype: Any) -> Any:
    return _along(ops.cumulative_sum, self, dim, dtype=_sum_type(self, dtype))


def cumprod(self: Any, dim: int, dtype: Any) -> Any:
    return _along(ops.cumulative_prod, self, dim, dtype=_sum_type(self, dtype))


def softmax(self: Any, dim: int, dtype: Any = None, half_to_float: bool = False) -> Any:
    return _along(
        ops.softmax, _floating("softmax", self, "float32" if half_to_float else dtype), dim
    )


def log_softmax(self: Any, dim: int, dtype: Any = None, half_to_float: bool = False) -> Any:
    x = _floating("log_softmax", self, "float32" if half_to_float else dtype)
    return _along(ops.log_softmax, x, dim)


_softmax, _log_softmax = softmax, log_softmax
