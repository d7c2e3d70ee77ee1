"""Complex functions, written with real primitives so that every target gets them."""

import math
from collections.abc import Callable

from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.conversion import from_parts, parts
from opsmith.frontend.tracing.primitive_calls import ON_COMPLEX, where
from opsmith.frontend.tracing.value import Value

Pair = tuple[Value, Value]


def _power_slopes(y: Value, a: Value, b: Value) -> Pair:
    is_flat = (a == 0) & (b.imag == 0) & (b.real >= 0)
    return where(b == 0, 0, b * a ** (b - 1)), where(is_flat, 0, y * fn.log(a))


# Derivatives, from the result and the operands. These functions treat the axes and the origin
# apart, and differentiating that gives wrong gradients there.
_SLOPES: dict[str, Callable[..., tuple[Value, ...]]] = {
    "abs": lambda y, z: (fn.conj(fn.sign(z)),),
    "exp": lambda y, z: (y,),
    "log": lambda y, z: (1 / z,),
    "sqrt": lambda y, z: (0.5 / y,),
    "pow": _power_slopes,
}


def _rule(function: Callable[..., Pair | Value]) -> Callable[..., Value]:
    """Registers a function that takes the real and imaginary part of each operand."""

    def apply(*operands: Value) -> Value:
        result = function(*(part for operand in operands for part in parts(operand)))
        result = from_parts(*result) if isinstance(result, tuple) else result
        if name not in _SLOPES:
            return result

        def rule(g: Value) -> list[Value]:
            return [g * fn.conj(slope) for slope in _SLOPES[name](marked, *operands)]

        (marked,) = overridden([result], operands, rule)
        return marked

    ON_COMPLEX[name := function.__name__.strip("_")] = apply
    return apply


def _limits(x: Value) -> tuple[float, float]:
    """Magnitudes beyond which squares and sums may leave the range of x's dtype."""
    return (2.0**-100, 2.0**100) if x.type.size == 4 else (2.0**-900, 2.0**900)


@_rule
def _add(a: Value, b: Value, c: Value, d: Value) -> Pair:
    return a + c, b + d


@_rule
def _subtract(a: Value, b: Value, c: Value, d: Value) -> Pair:
    return a - c, b - d


@_rule
def _negative(a: Value, b: Value) -> Pair:
    return -a, -b


@_rule
def _multiply(a: Value, b: Value, c: Value, d: Value) -> Pair:
    return a * c - b * d, a * d + b * c


@_rule
def _divide(a: Value, b: Value, c: Value, d: Value) -> Pair:
    # Dividing through by the divisor's larger part keeps every step in range.
    wide = abs(c) >= abs(d)
    large, small = where(wide, c, d), where(wide, d, c)
    ratio = where(large == 0, 0, small / large)
    size = where(large == 0, 0, large + small * ratio)
    real = where(wide, a, b) + where(wide, b, a) * ratio
    imag = where(wide, b, -a) - where(wide, a, -b) * ratio
    return where(large == 0, a, real) / size, where(large == 0, b, imag) / size


@_rule
def _equal(a: Value, b: Value, c: Value, d: Value) -> Value:
    return (a == c) & (b == d)


@_rule
def _not_equal(a: Value, b: Value, c: Value, d: Value) -> Value:
    return (a != c) | (b != d)


@_rule
def _abs(a: Value, b: Value) -> Value:
    return fn.hypot(a, b)


@_rule
def _sign(a: Value, b: Value) -> Pair:
    size = fn.hypot(a, b)
    return where(size == 0, 0, a / size), where(size == 0, 0, b / size)


@_rule
def _rint(a: Value, b: Value) -> Pair:
    return fn.rint(a), fn.rint(b)


@_rule
def _exp(a: Value, b: Value) -> Pair:
    # exp(a) may overflow where exp(a) cos(b) does not, so a large one is applied in halves.
    large = a > 80
    first = fn.exp(where(large, 0.5 * a, a))
    second = where(large, first, 1)
    lost = fn.isinf(a) & ~fn.isfinite(b)
    real = where(lost, first, first * fn.cos(b) * second)
    imag = where(lost & (a < 0), fn.copysign(0, b), first * fn.sin(b) * second)
    return real, where(b == 0, b, imag)


@_rule
def _log(a: Value, b: Value) -> Pair:
    large, small = fn.maximum(abs(a), abs(b)), fn.minimum(abs(a), abs(b))
    tiny, huge = _limits(a)
    undo = where(large > huge, 30 * math.log(2), where(large < tiny, -60 * math.log(2), 0.0))
    factor = where(large > huge, 2.0**-30, where(large < tiny, 2.0**60, 1.0))
    size = fn.hypot(a * factor, b * factor)
    far = fn.log(size) + undo
    near = 0.5 * fn.log1p((large - 1) * (large + 1) + small * small)
    return where((size > 0.71) & (size < 1.73), near, far), fn.atan2(b, a)


@_rule
def _sqrt(a: Value, b: Value) -> Pair:
    large = fn.maximum(abs(a), abs(b))
    tiny, huge = _limits(a)
    factor = where(large > huge, 0.25, where(large < tiny, 2.0**60, 1.0))
    undo = where(large > huge, 2.0, where(large < tiny, 2.0**-30, 1.0))
    major = fn.sqrt(0.5 * (abs(a * factor) + fn.hypot(a * factor, b * factor))) * undo
    minor = where(major == 0, 0, abs(b) / (2 * major))
    real, imag = where(a < 0, minor, major), where(a < 0, major, minor)
    return where(fn.isinf(b), math.inf, real), fn.copysign(where(fn.isinf(b), b, imag), b)


@_rule
def _pow(a: Value, b: Value, c: Value, d: Value) -> Value:
    base, exponent = from_parts(a, b), from_parts(c, d)
    result = fn.exp(exponent * fn.log(base))
    return where(exponent == 0, 1, where((base == 0) & (c > 0), 0, result))
