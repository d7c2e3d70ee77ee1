"""Reductions that skip elements, norms and covariances, and the methods of NumPy's ufuncs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opsmith.frontend.array import arranging, reductions, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.reductions import flat_where, root
from opsmith.frontend.tracing.conversion import astype, parts
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.primitive_calls import promoted, where
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, lift, unsupported
from opsmith.ir.dtypes import BOOL, FLOAT64
from opsmith.ir.primitives import AND, MAXIMUM, MINIMUM, OR, Rule
from opsmith.ir.structural import Scan

_NEUTRAL = {"sum": 0, "prod": 1, "any": False, "all": True}
_COMBINED = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
_REDUCTIONS = {ufunc: name for name, ufunc in _COMBINED.items()}
_REDUCTIONS |= {"logical_or": "any", "logical_and": "all"}


def _floating(x: Any) -> Value:
    return lift(x) if lift(x).type.kind in "fc" else astype(x, FLOAT64)


def _squared(x: Value) -> Value:
    real, imag = parts(x)
    return real * real + imag * imag if x.type.kind == "c" else real * real


def _mean(mask: Any, x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Value:
    x = _floating(x) if dtype is None else astype(x, dtype)
    count = fn.sum(views.broadcast_to(mask, x.node.shape), axis, keepdims=keepdims)
    total = fn.sum(where(mask, x, 0), axis, x.type.compute, keepdims=keepdims)
    return astype(total / astype(count, total.type.real), x.type)


def _variance(
    mask: Any, x: Any, axis: Any = None, dtype: Any = None, ddof: Any = 0, keepdims: bool = False
) -> Value:
    x = _floating(x) if dtype is None else astype(x, dtype)
    squares = where(mask, _squared(x - _mean(mask, x, axis, keepdims=True)), 0)
    count = fn.sum(views.broadcast_to(mask, x.node.shape), axis, keepdims=keepdims) - ddof
    return fn.sum(squares, axis, keepdims=keepdims) / astype(fn.maximum(count, 0), squares.type)


def _extreme(name: str, x: Value, initial: Any, axis: Any = None, keepdims: bool = False) -> Value:
    first = astype(initial, x.type)
    found = reductions.folded(MINIMUM if name == "min" else MAXIMUM, x, axis, keepdims)
    result: Value = FUNCTIONS[_COMBINED[name]](first, found)
    return result


@traced()
def reduced_where(name: str, mask: Any, initial: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A reduction with NumPy's `where=` or `initial=`."""
    x, name = lift(x), {"amin": "min", "amax": "max"}.get(name, name)
    if name == "ufunc_reduce":
        raise unsupported("a ufunc's reduce takes no `where` or `initial` here")
    if name in _NEUTRAL:
        kept = x if mask is True else where(mask, x, astype(_NEUTRAL[name], x.type))
        found = FUNCTIONS[name](kept, *args, **kwargs)
        return (
            found
            if initial is None
            else FUNCTIONS[_COMBINED[name]](found, astype(initial, found.type))
        )
    if name in ("min", "max") and initial is not None:
        return _extreme(name, where(mask, x, astype(initial, x.type)), initial, *args, **kwargs)
    if name in ("mean", "var", "std") and initial is None:
        found = (_mean if name == "mean" else _variance)(mask, x, *args, **kwargs)
        return root(found) if name == "std" else found
    raise unsupported(f"{name} cannot take these `where` and `initial` here")


def _replacing_nan(name: str, neutral: int) -> None:
    def function(x: Any, /, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        x = lift(x)
        return FUNCTIONS[name](where(x != x, astype(neutral, x.type), x), axis, dtype, **options)

    FUNCTIONS[f"nan{name}"] = function


for _name, _neutral in (("sum", 0), ("prod", 1), ("cumsum", 0), ("cumprod", 1)):
    _replacing_nan(_name, _neutral)


def _skipping_nan(name: str, worst: float) -> None:
    def function(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
        x = lift(x)
        if x.type.kind != "f":
            return FUNCTIONS[name](x, axis, keepdims=keepdims)
        found = FUNCTIONS[name](where(x != x, worst, x), axis, keepdims=keepdims)
        none = fn.all(x != x, axis, keepdims=keepdims)
        if name.startswith("arg"):
            current().check(none.node, ValueError, located("all the elements are NaN"))
        return found if name.startswith("arg") else where(none, math.nan, found)

    FUNCTIONS[f"nan{name}"] = function


for _name in ("min", "max", "argmin", "argmax"):
    _skipping_nan(_name, math.inf if _name.endswith("min") else -math.inf)


@traced()
def nanmean(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return _mean(lift(x) == x, x, axis, dtype, keepdims)


@traced()
def nanvar(
    x: Any, /, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Value:
    found = _variance(lift(x) == x, x, axis, dtype, ddof, keepdims)
    enough = fn.sum(lift(x) == x, axis, keepdims=keepdims) > ddof
    return where(enough, found, math.nan) if lift(x).type.kind in "fc" else found


@traced()
def nanstd(
    x: Any, /, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Value:
    return root(nanvar(x, axis, dtype, ddof=ddof, keepdims=keepdims))


@traced()
def ptp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Value:
    return fn.max(x, axis, keepdims=keepdims) - fn.min(x, axis, keepdims=keepdims)


@traced()
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x = _floating(x)
    axes = views.all_axes(axis, x.ndim)
    total: Callable[[Value], Value] = lambda terms: fn.sum(terms, axes, keepdims=keepdims)  # noqa: E731
    if isinstance(ord, Value):
        raise unsupported("a norm's order must be fixed here")
    if (ord is None and (axis is None or len(axes) < 3)) or (ord, len(axes)) in (
        (2, 1),
        ("fro", 2),
    ):
        return root(total(_squared(x)))
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = fn.sum(abs(x), axes[abs(ord) != 1], keepdims=True)
        return (fn.max if ord > 0 else fn.min)(sums, axes, keepdims=keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise unsupported(f"norm has no order {ord!r} for {len(axes)} axes here")
    if abs(ord) == math.inf:
        least = ord < 0
        return (
            fn.min(abs(x), axes, keepdims=keepdims)
            if least
            else _extreme("max", abs(x), 0, axes, keepdims)
        )
    if ord in (0, 1):
        return total(abs(x) if ord else astype(x != 0, x.type.real))
    result = total(flat_where(x == 0, abs(x) ** ord)) ** (1 / ord)
    return flat_where(result == 0, result)


@traced(gives_arrays=True)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Value:
    given = [lift(x) for x in (m, y) if x is not None]
    if not all(1 <= x.ndim <= 2 for x in given):
        raise current().mismatch("a covariance needs one or two dimensions")
    if y is not None and not rowvar and given[1].ndim == 2:
        raise unsupported("cov takes no second matrix of columns here")
    rows = [arranging.atleast_2d(x if rowvar else x.T) for x in given]
    *rows, _ = promoted(Rule.COMMON, *rows, astype(0, FLOAT64))
    x = views.concat(rows) if len(rows) > 1 else rows[0]
    x = x - fn.mean(x, 1, keepdims=True)
    count = x.shape[1] - (int(not bias) if ddof is None else ddof)
    return views.squeeze(x @ x.T.conj() * (1 / astype(fn.maximum(count, 0), FLOAT64)))


@traced()
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Value:
    c = cov(x, y, rowvar)
    if c.type.kind == "c":
        raise unsupported("corrcoef takes only real numbers here")
    if not c.ndim:
        return c / c
    spread = fn.sqrt(arranging.diagonal(c))
    return fn.clip(c / spread[:, None] / spread, -1, 1)


@traced()
def ufunc_outer(ufunc: np.ufunc, a: Any, b: Any, /) -> Any:
    a, b = (Value(lift(x).node) for x in (a, b))
    return FUNCTIONS[ufunc.__name__](views.expand_dims(a, range(-b.ndim, 0)), b)


@traced()
def ufunc_reduce(
    ufunc: np.ufunc, x: Any, /, axis: Any = 0, dtype: Any = None, keepdims: bool = False
) -> Any:
    name, x = ufunc.__name__, lift(x)
    if name in ("add", "multiply"):
        return FUNCTIONS[_REDUCTIONS[name]](x, axis, dtype, keepdims=keepdims)
    if dtype is None and name in _REDUCTIONS:
        return FUNCTIONS[_REDUCTIONS[name]](x, axis, keepdims=keepdims)
    raise unsupported(f"{name}.reduce cannot be used so in an operator")


@traced()
def ufunc_accumulate(ufunc: np.ufunc, x: Any, /, axis: int = 0, dtype: Any = None) -> Any:
    name, x = ufunc.__name__, lift(x)
    if name in ("add", "multiply"):
        return (fn.cumsum if name == "add" else fn.cumprod)(x, axis, dtype)
    combine = {"minimum": MINIMUM, "maximum": MAXIMUM, "logical_or": OR, "logical_and": AND}.get(
        name
    )
    if combine is None or dtype is not None or x.type.kind == "c":
        raise unsupported(f"{name}.accumulate cannot be used so in an operator")
    if combine in (OR, AND):
        x, combine = astype(x, BOOL), MAXIMUM if combine is OR else MINIMUM
    return reductions.along(Scan(combine, (views.one_axis(axis, x.ndim),)), x)
