"""The elementwise functions that are compositions of primitives."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import ml_dtypes
import numpy as np

from opsmith.errors import InvalidValueError
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.conversion import astype, convert, from_parts, parts
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.primitive_calls import (
    ON_COMPLEX,
    call,
    finish,
    promoted,
    refuse,
    unchecked_quotient,
    where,
)
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.dtypes import BOOL, FLOAT64
from opsmith.ir.primitives import IMAG, PRIMITIVES, REAL, Rule


class _Namespace:
    def __getattr__(self, name: str) -> Callable[..., Value]:
        return FUNCTIONS[name]


fn = _Namespace()  # fn.exp is the traced exp


def one_step(function: Callable[..., Value]) -> Callable[..., Value]:
    """Gives a real function floating operands, and rounds a half type once, as eager code does."""

    @wraps(function)
    def widened(*args: Any, **options: Any) -> Value:
        count = function.__code__.co_posonlyargcount
        values = promoted(Rule.FLOATING, *args[:count])
        dtype, weak = values[0].type, values[0].weak
        if dtype.kind == "c":
            raise refuse(function.__name__, dtype)
        result = function(
            *(Value(convert(v, dtype.compute), weak) for v in values), *args[count:], **options
        )
        return finish(convert(result, dtype), weak)

    return widened


def _truth(x: Any) -> Value:
    x = lift(x)
    return Value(convert(x, BOOL), x.weak)


@traced()
def greater(x1: Any, x2: Any, /) -> Value:
    return fn.less(x2, x1)


@traced()
def greater_equal(x1: Any, x2: Any, /) -> Value:
    return fn.less_equal(x2, x1)


@traced()
def logical_and(x1: Any, x2: Any, /) -> Value:
    return _truth(x1) & _truth(x2)


@traced()
def logical_or(x1: Any, x2: Any, /) -> Value:
    return _truth(x1) | _truth(x2)


@traced()
def logical_xor(x1: Any, x2: Any, /) -> Value:
    return _truth(x1) ^ _truth(x2)


@traced()
def logical_not(x: Any, /) -> Value:
    return ~_truth(x)


@traced(gives_self=lambda x, framework: framework == "torch")
def positive(x: Any, /) -> Value:
    if lift(x).type is BOOL and "?->?" not in np.positive.types:  # as from NumPy 2.6
        raise refuse("positive", BOOL)
    return lift(x)


@traced()
def square(x: Any, /) -> Value:
    return fn.multiply(*promoted(Rule.NUMBER, x, x))


@traced()
def reciprocal(x: Any, /) -> Value:
    (value,) = promoted(Rule.NUMBER, x)
    return where(abs(value) == 1, value, 0) if value.type.is_integer else 1 / value


@traced()
def sign(x: Any, /) -> Value:
    value = lift(x)
    if value.type.kind == "c":
        return ON_COMPLEX["sign"](value)
    if value.type is BOOL:
        raise refuse("sign", BOOL)
    rest = where(value < 0, -1, abs(value)) if value.type.kind != "u" else value
    return where(value > 0, 1, rest)


def _rounding(name: str) -> None:
    def function(x: Any, /) -> Value:
        return lift(x) if lift(x).type.kind in "biu" else call(PRIMITIVES[name], x)

    FUNCTIONS[name] = function


for _name in ("floor", "ceil", "trunc"):
    _rounding(_name)
FUNCTIONS["fix"] = FUNCTIONS["trunc"]


@traced("around")
def round_(x: Any, /, decimals: int = 0) -> Value:
    value, factor = lift(x), 10.0 ** abs(decimals)
    if value.type.kind == "c":
        return from_parts(*(round_(part, decimals) for part in parts(value)))
    if value.type.kind != "f":
        return value if decimals >= 0 else astype(round_(value * 1.0, decimals), value.type)
    if decimals == 0:
        return fn.rint(value)
    return fn.rint(value * factor) / factor if decimals > 0 else fn.rint(value / factor) * factor


@traced()
def clip(x: Any, /, min: Any = None, max: Any = None, **numpy_names: Any) -> Value:
    result = given = lift(x)
    limits: dict[Callable[..., Value], Value] = {}
    low, high = numpy_names.pop("a_min", min), numpy_names.pop("a_max", max)
    if numpy_names:
        raise InvalidValueError(located(f"clip takes no `{next(iter(numpy_names))}` here"))
    # A Python integer beyond the dtype's range limits nothing.
    widest = result.type.bounds if result.type.is_integer and not result.weak else (None, None)
    for limit, bound, step in zip((low, high), widest, (fn.maximum, fn.minimum), strict=True):
        if limit is None:
            continue
        limit = lift(limit)
        if bound is not None and limit.weak and limit.type.is_integer:
            if (number := limit.node.number) is not None:
                limit = (bound, number)[(number > bound) == (step is fn.maximum)]
            elif limit.type.bounds[0] <= bound <= limit.type.bounds[1]:
                limit = step(limit, bound)
        limits[step] = lift(limit)
        result = step(result, limit)

    def rule(g: Value) -> list[Value]:
        """At a limit itself, all of the gradient is x's."""
        low, high = limits.get(fn.maximum, -math.inf), limits.get(fn.minimum, math.inf)
        is_ordered = low < high if len(limits) == 2 else True
        takes = {
            fn.maximum: (given < low) & is_ordered,
            fn.minimum: (given > high) | (high < low),
        }
        masks = (given >= low) & (given <= high), *(takes[step] for step in limits)
        return [where(mask, g, 0) for mask in masks]

    return overridden([result], [given, *limits.values()], rule)[0]


def _skipping_nan(
    x1: Any, x2: Any, step: Callable[..., Value], wins: Callable[..., Value]
) -> Value:
    """At a tie, all of the gradient is the first operand's."""
    a, b = lift(x1), lift(x2)

    def rule(g: Value) -> list[Value]:
        is_first = wins(a, b) | isnan(b)
        return [where(is_first, g, 0), where(is_first, 0, g)]

    return overridden([where(isnan(a), b, where(isnan(b), a, step(a, b)))], [a, b], rule)[0]


@traced()
def fmax(x1: Any, x2: Any, /) -> Value:
    return _skipping_nan(x1, x2, fn.maximum, greater_equal)


@traced()
def fmin(x1: Any, x2: Any, /) -> Value:
    return _skipping_nan(x1, x2, fn.minimum, fn.less_equal)


@traced()
def isnan(x: Any, /) -> Value:
    return fn.not_equal(x, x)


@traced()
def isinf(x: Any, /) -> Value:
    real, imag = parts(lift(x))
    return isinf(real) | isinf(imag) if lift(x).type.kind == "c" else abs(real) == math.inf


@traced()
def isfinite(x: Any, /) -> Value:
    real, imag = parts(lift(x))
    return isfinite(real) & isfinite(imag) if lift(x).type.kind == "c" else abs(real) < math.inf


@traced(views=True)
def real(x: Any, /) -> Value:
    z = lift(x)
    return z.through(REAL if z.type.kind == "c" else None, parts(z)[0].node)


@traced(views=True)
def imag(x: Any, /) -> Value:
    z = lift(x)
    part = parts(z)[1]
    part.is_copy = z.type.kind != "c"
    return part if part.is_copy else z.through(IMAG, part.node)


@traced("conjugate", gives_self=lambda x, framework: x.type.kind != "c")
def conj(x: Any, /) -> Value:
    (value,) = promoted(Rule.NUMBER, x)
    return from_parts(value.real, -value.imag) if value.type.kind == "c" else value


@traced()
def angle(z: Any, /) -> Value:
    if (z := lift(z)).type.kind == "f":  # it is 0 or pi, which needs no arctangent
        return where(z != z, z, astype(fn.signbit(z), z.type) * math.pi)
    return fn.atan2(imag(z), real(z))


@traced()
def divmod_(x1: Any, x2: Any, /) -> tuple[Value, Value]:
    return fn.floor_divide(x1, x2), fn.remainder(x1, x2)


@traced()
def modf(x: Any, /) -> tuple[Value, Value]:
    (value,) = promoted(Rule.FLOATING, x)
    whole = fn.trunc(value)
    return fn.copysign(where(isinf(value), 0, value - whole), value), whole


@traced()
def lcm(x1: Any, x2: Any, /) -> Value:
    return unchecked_quotient(abs(lift(x1)), fn.gcd(x1, x2)) * abs(lift(x2))


@traced()
def float_power(x1: Any, x2: Any, /) -> Value:
    return fn.pow(promoted(Rule.COMMON, x1, astype(0, FLOAT64))[0], x2)


@traced()
def nextafter(x1: Any, x2: Any, /) -> Value:
    start, goal = promoted(Rule.FLOATING, x1, x2)
    if not start.type.is_half:
        return call(PRIMITIVES["nextafter"], start, goal)
    dtype = start.type
    info = ml_dtypes.finfo(start.dtype)
    start, goal = (astype(astype(value, dtype), dtype.compute) for value in (start, goal))
    # A step of just over half a unit rounds to the neighbour, on either side of a power of two.
    step = fn.maximum(abs(start) * (0.505 * float(info.eps)), float(info.smallest_subnormal))
    near = where(goal > start, start + step, start - step)
    near = where(isinf(start), float(info.max), near)
    near = where(start == 0, near, fn.copysign(near, start))
    return astype(
        where(isnan(start) | isnan(goal), math.nan, where(start == goal, goal, near)), dtype
    )


@traced()
@one_step
def fabs(x: Value, /) -> Value:
    return abs(x)


@traced("deg2rad")
@one_step
def radians(x: Value, /) -> Value:
    return x * (math.pi / 180)


@traced("rad2deg")
@one_step
def degrees(x: Value, /) -> Value:
    return x * (180 / math.pi)


@traced()
@one_step
def heaviside(x1: Value, x2: Value, /) -> Value:
    return where(x1 > 0, 1, where(x1 < 0, 0, where(x1 == 0, x2, x1)))


@traced()
@one_step
def sinc(x: Value, /) -> Value:
    return where(x == 0, 1, fn.sin(math.pi * x) / (math.pi * x))


def _gap(x1: Value, x2: Value) -> Value:
    return where(x1 == x2, 0, -abs(x1 - x2))  # equal infinities have no difference


@traced()
@one_step
def logaddexp(x1: Value, x2: Value, /) -> Value:
    return fn.maximum(x1, x2) + fn.log1p(fn.exp(_gap(x1, x2)))


@traced()
@one_step
def logaddexp2(x1: Value, x2: Value, /) -> Value:
    return fn.maximum(x1, x2) + fn.log1p(fn.exp2(_gap(x1, x2))) * math.log2(math.e)


@traced()
@one_step
def rsqrt(x: Value, /) -> Value:
    return 1 / fn.sqrt(x)


@traced()
def relu(x: Any, /) -> Value:
    x = lift(x)
    result = fn.maximum(x, Value(convert(lift(0), x.type), x.weak))
    return overridden([result], [x], lambda g: [where(x <= 0, 0, g)])[0]


@traced()
def leaky_relu(x: Any, /, *, negative_slope: Any = 0.01) -> Value:
    return where(lift(x) > 0, x, lift(x) * negative_slope)


@traced()
@one_step
def elu(x: Value, /, *, alpha: Any = 1.0) -> Value:
    return where(x > 0, x, alpha * fn.expm1(x))


@traced()
@one_step
def silu(x: Value, /) -> Value:
    return x * fn.sigmoid(x)


@traced()
@one_step
def softplus(x: Value, /) -> Value:
    result = fn.maximum(x, 0) + fn.log1p(fn.exp(-abs(x)))
    return overridden([result], [x], lambda g: [g * fn.sigmoid(x)])[0]


@traced()
@one_step
def ndtr(x: Value, /) -> Value:
    return 0.5 * fn.erfc(x * -math.sqrt(0.5))


@traced()
@one_step
def gelu(x: Value, /, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
        scale = 2 * math.sqrt(2 / math.pi)
        return x * fn.sigmoid(x * (scale + 0.044715 * scale * (x * x)))
    if approximate != "none":
        raise InvalidValueError(located(f"approximate is 'none' or 'tanh', not {approximate!r}"))
    return x * (0.5 + 0.5 * fn.erf(x * math.sqrt(0.5)))
