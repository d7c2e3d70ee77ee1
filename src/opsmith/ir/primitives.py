"""The table of elementwise primitives. A new primitive costs one row."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import numpy as np

from opsmith.ir.operation import Op
from opsmith.ir.sizes import Dim, Shape


class Rule(Enum):
    """How a primitive's operand and result dtypes follow from its arguments'."""

    COMMON = auto()  # the promoted type
    NUMBER = auto()  # the promoted type, but bools count as integers
    FLOATING = auto()  # integers become floats
    QUOTIENT = auto()  # integers become the default float
    COMPARISON = auto()  # operands meet without losing a value; the result is bool
    PREDICATE = auto()  # a floating operand; the result is bool
    INTERNAL = auto()  # whoever builds the node gives its dtype


class Elementwise(Op):
    """Its operands broadcast."""

    cost = 1  # vector instructions, roughly
    # Defines `opsmith::<name>` over vectors. Without one, a CPU calls `libm` for each element.
    header: str | None = "arithmetic.h"
    libm: str | None = None  # its name for floats in C's math library, which is what a GPU calls

    def result_shape(self, *operands: Shape) -> Shape:
        return tuple(next(iter(sizes), 1) for sizes in _columns(operands))

    def agreements(self, *operands: Shape) -> Iterable[tuple[Dim, Dim]]:
        return (pair for sizes in _columns(operands) for pair in pairwise(sizes))


def _columns(shapes: Sequence[Shape]) -> Iterator[list[Dim]]:
    """For each dimension, the sizes that are not 1."""
    for d in range(-max(map(len, shapes)), 0):
        yield [shape[d] for shape in shapes if len(shape) >= -d and shape[d] != 1]


@dataclass(frozen=True, eq=False, repr=False)
class Primitive(Elementwise):
    name: str
    arity: int = field()
    rule: Rule
    kinds: str  # the operand kinds it is defined on
    reference: Callable[..., Any]  # the NumPy function that says what it means
    # Takes the traced functions, the result's cotangent, the result and the operands. Returns the
    # cotangent of the first operand, or of several.
    derivative: Callable[..., Any] | None
    cost: int = 1
    header: str | None = "arithmetic.h"
    libm: str | None = None
    is_rounded: bool = False
    is_strict: bool = False  # it may not become part of a multiply-add

    def __repr__(self) -> str:
        return self.name

    def attributes(self) -> list[str]:
        return ["strict"] * self.is_strict


def _shortened(x: Any) -> Any:
    """The nearest bfloat16, with ties away from zero. That is cheaper than a cast."""
    x = np.asarray(x, np.float32)
    x = x + (x.view(np.uint32) & 0xFF800000).view(np.float32) * np.float32(2**-8)
    return (x.view(np.uint32) & 0xFFFF0000).view(np.float32)


def _nearest_byte(x: Any) -> Any:
    return np.rint(np.clip(np.nan_to_num(x), 0, 255))


def _by_element(function: Callable[[float], float]) -> Callable[..., Any]:
    def guarded(x: float) -> float:
        try:
            return function(x)
        except OverflowError:
            return math.inf if function is math.lgamma else math.copysign(math.inf, x)
        except ValueError:  # a pole of the gamma function
            if function is math.lgamma:
                return math.inf
            return math.copysign(math.inf, x) if x == 0 else math.nan

    return np.vectorize(guarded, otypes=[np.float64])


def _minimum(a: Any, b: Any) -> Any:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _maximum(a: Any, b: Any) -> Any:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _power(a: Any, b: Any) -> Any:
    if a.dtype.kind != "f":
        return np.power(a, np.maximum(b, 0))
    # NumPy turns a scalar exponent of 0.5 into sqrt, which differs at -0.0 and -inf.
    return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), np.power(a, b))


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x.astype(np.float64)))
    return np.where(x < 0, small, 1) / (1 + small)


def _fma(a: Any, b: Any, c: Any) -> Any:
    return a.astype(np.longdouble) * b + c


def _unchanged(x: Any) -> Any:
    return x


def _complex(real: Any, imag: Any) -> Any:
    parts = np.stack(np.broadcast_arrays(real, imag), axis=-1)
    return np.ascontiguousarray(parts).view(f"c{2 * parts.itemsize}")[..., 0]


def _flat(*_: Any) -> None:
    return None


def _passed(m: Any, g: Any, *_: Any) -> Any:
    return g


def _shared(m: Any, g: Any, loses: Any, ties: Any) -> Any:
    """The gradients of a minimum or a maximum, given where its first operand is not it."""
    return m.where(ties, g / 2, m.where(loses, 0, g)), m.where(ties, g / 2, m.where(loses, g, 0))


def _abs_gradient(m: Any, g: Any, y: Any, x: Any) -> Any:
    return g * m.where(x > 0, 1, m.where(x < 0, -1, 0))  # as in PyTorch, NaN has none


def _power_gradient(m: Any, g: Any, y: Any, a: Any, b: Any) -> Any:
    by_exponent = m.where((a == 0) & (b >= 0), 0, g * y * m.log(a))
    return m.where(b == 0, 0, g * b * a ** (b - 1)), by_exponent


def _angle_gradient(m: Any, g: Any, y: Any, a: Any, b: Any) -> Any:
    size = m.hypot(a, b)
    return m.where(size == 0, 0, g * (b / size) / size), m.where(
        size == 0, 0, -g * (a / size) / size
    )


_LN2, _LN10, _ERF = math.log(2), math.log(10), 2 / math.sqrt(math.pi)
_P, _R = Primitive, Rule
_erf, _erfc, _gamma, _lgamma = map(_by_element, (math.erf, math.erfc, math.gamma, math.lgamma))


def _real(
    name: str,
    reference: Callable[..., Any],
    derivative: Callable[..., Any] | None,
    cost: int,
    header: str | None = None,
    arity: int = 1,
    libm: str | None = None,
) -> Primitive:
    """A function that C's math library has, and CUDA's."""
    return _P(name, arity, _R.FLOATING, "f", reference, derivative, cost, header, libm or name)


# fmt: off
_ROWS = (
    _P("add", 2, _R.COMMON, "biuf", np.add, lambda m, g, y, a, b: (g, g)),
    _P("subtract", 2, _R.COMMON, "iuf", np.subtract, lambda m, g, y, a, b: (g, -g)),
    _P("multiply", 2, _R.COMMON, "biuf", np.multiply, lambda m, g, y, a, b: (g * b, g * a)),
    _P("divide", 2, _R.QUOTIENT, "f", np.divide, lambda m, g, y, a, b: (g / b, -g * y / b), 8),
    _P("negative", 1, _R.COMMON, "iuf", np.negative, lambda m, g, y, x: -g),
    _P("abs", 1, _R.COMMON, "biuf", np.abs, _abs_gradient),
    _P("minimum", 2, _R.COMMON, "biuf", _minimum,
       lambda m, g, y, a, b: _shared(m, g, a > b, a == b), 3),
    _P("maximum", 2, _R.COMMON, "biuf", _maximum,
       lambda m, g, y, a, b: _shared(m, g, a < b, a == b), 3),
    _P("signbit", 1, _R.PREDICATE, "f", np.signbit, None),
    _P("floor", 1, _R.COMMON, "f", np.floor, _flat, libm="floor"),
    _P("ceil", 1, _R.COMMON, "f", np.ceil, _flat, libm="ceil"),
    _P("trunc", 1, _R.COMMON, "f", np.trunc, _flat, libm="trunc"),
    _P("equal", 2, _R.COMPARISON, "biuf", np.equal, None),
    _P("not_equal", 2, _R.COMPARISON, "biuf", np.not_equal, None),
    _P("less", 2, _R.COMPARISON, "biuf", np.less, None),
    _P("less_equal", 2, _R.COMPARISON, "biuf", np.less_equal, None),
    _P("bitwise_and", 2, _R.COMMON, "biu", np.bitwise_and, None),
    _P("bitwise_or", 2, _R.COMMON, "biu", np.bitwise_or, None),
    _P("bitwise_xor", 2, _R.COMMON, "biu", np.bitwise_xor, None),
    _P("bitwise_invert", 1, _R.COMMON, "biu", np.invert, None),
    _P("bitwise_left_shift", 2, _R.NUMBER, "iu", np.left_shift, None, 3),
    _P("bitwise_right_shift", 2, _R.NUMBER, "iu", np.right_shift, None, 3),
    _P("floor_divide", 2, _R.NUMBER, "iuf", np.floor_divide, _flat, 40, "division.h"),
    _P("remainder", 2, _R.NUMBER, "iuf", np.remainder,
       lambda m, g, y, a, b: (g, -g * (a // b)), 30, "division.h"),
    _P("fmod", 2, _R.NUMBER, "iuf", np.fmod,
       lambda m, g, y, a, b: (g, -g * m.trunc(a / b)), 25, "division.h", "fmod"),
    _P("gcd", 2, _R.COMMON, "iu", np.gcd, None, 400, "division.h"),
    _P("pow", 2, _R.NUMBER, "iuf", _power, _power_gradient, 90, "pow.h", "pow"),
    _P("sigmoid", 1, _R.FLOATING, "f", _sigmoid, lambda m, g, y, x: g * y * (1 - y), 22, "exp.h"),

    _real("copysign", np.copysign,
          lambda m, g, y, a, b: g * m.sign(a) * m.sign(y), 1, "arithmetic.h", arity=2),
    _real("rint", np.rint, _flat, 1, "arithmetic.h"),
    _real("sqrt", np.sqrt, lambda m, g, y, x: g / (2 * y), 12, "arithmetic.h"),
    _real("exp", np.exp, lambda m, g, y, x: g * y, 15, "exp.h"),
    _real("exp2", np.exp2, lambda m, g, y, x: g * y * _LN2, 15, "exp.h"),
    _real("expm1", np.expm1, lambda m, g, y, x: g * (y + 1), 22, "exp.h"),
    _real("sinh", np.sinh, lambda m, g, y, x: g * m.cosh(x), 30, "exp.h"),
    _real("cosh", np.cosh, lambda m, g, y, x: g * m.sinh(x), 22, "exp.h"),
    _real("tanh", np.tanh, lambda m, g, y, x: g * (1 - y * y), 22, "exp.h"),
    _real("log", np.log, lambda m, g, y, x: g / x, 22, "log.h"),
    _real("log2", np.log2, lambda m, g, y, x: g / (x * _LN2), 24, "log.h"),
    _real("log10", np.log10, lambda m, g, y, x: g / (x * _LN10), 24, "log.h"),
    _real("log1p", np.log1p, lambda m, g, y, x: g / (x + 1), 34, "log.h"),
    _real("asinh", np.arcsinh, lambda m, g, y, x: g / m.hypot(x, 1), 60, "log.h"),
    _real("acosh", np.arccosh,
          lambda m, g, y, x: g / (m.sqrt(abs(x) - 1) * m.sqrt(abs(x) + 1)), 55, "log.h"),
    _real("atanh", np.arctanh, lambda m, g, y, x: g / ((1 - x) * (1 + x)), 45, "log.h"),
    _real("sin", np.sin, lambda m, g, y, x: g * m.cos(x), 24, "trig.h"),
    _real("cos", np.cos, lambda m, g, y, x: -g * m.sin(x), 24, "trig.h"),
    _real("tan", np.tan, lambda m, g, y, x: g * (1 + y * y), 32, "trig.h"),
    _real("asin", np.arcsin,
          lambda m, g, y, x: g / m.sqrt((1 - x) * (1 + x)), 30, "inverse_trig.h"),
    _real("acos", np.arccos,
          lambda m, g, y, x: -g / m.sqrt((1 - x) * (1 + x)), 30, "inverse_trig.h"),
    _real("atan", np.arctan, lambda m, g, y, x: g / (1 + x * x), 30, "inverse_trig.h"),
    _real("atan2", np.arctan2, _angle_gradient, 40, "inverse_trig.h", arity=2),
    _real("erf", _erf, lambda m, g, y, x: g * _ERF * m.exp(-x * x), 25, "erf.h"),
    _real("erfc", _erfc, lambda m, g, y, x: g * -_ERF * m.exp(-x * x), 55, "erf.h"),
    _real("hypot", np.hypot,
          lambda m, g, y, a, b: (g * a / y, g * b / y), 28, "special.h", arity=2),
    _real("nextafter", np.nextafter,
          lambda m, g, y, a, b: m.where(a != b, g, 0), 10, "special.h", arity=2),
    _real("cbrt", np.cbrt, lambda m, g, y, x: g / (3 * y * y), 35, "cbrt.h"),
    _real("gamma", _gamma, None, 1500, libm="tgamma"),
    _real("lgamma", _lgamma, None, 1000, "special.h"),

    _P("where", 3, _R.INTERNAL, "biuf", np.where, None),
    # For operands that are not above 0.
    _P("falling_exp", 1, _R.INTERNAL, "f", np.exp, lambda m, g, y, x: g * y, 12, "exp.h", "exp"),
    # On a GPU, where only the absolute error matters.
    _P("absolute_erf", 1, _R.INTERNAL, "f", _erf, None, 11, "erf.h"),
    _P("fma", 3, _R.INTERNAL, "f", _fma, None, libm="fma"),
    # `convert` is promotion, which leaves a half type in float32. `cast` rounds to it.
    _P("convert", 1, _R.INTERNAL, "biuf", _unchanged, _passed),
    _P("cast", 1, _R.INTERNAL, "biuf", _unchanged, _passed, 2, is_rounded=True),
    _P("shorten", 1, _R.INTERNAL, "f", _shortened, None, 3, is_rounded=True),
    _P("quantise", 1, _R.INTERNAL, "f", _nearest_byte, None, 4),
    # Complex arithmetic is written with real primitives, so these three are all it needs.
    _P("complex", 2, _R.INTERNAL, "f", _complex, None),
    _P("real", 1, _R.INTERNAL, "c", np.real, None),
    _P("imag", 1, _R.INTERNAL, "c", np.imag, None),
)
# fmt: on
PRIMITIVES = {row.name: row for row in _ROWS}


def _rows(names: str) -> list[Primitive]:
    return [PRIMITIVES[name] for name in names.split()]


# Those that passes look for, or make.
ADD, SUBTRACT, MULTIPLY, FMA = _rows("add subtract multiply fma")
NEGATIVE, ABS, MINIMUM, MAXIMUM = _rows("negative abs minimum maximum")
AND, OR, XOR, INVERT = _rows("bitwise_and bitwise_or bitwise_xor bitwise_invert")
ERF, ABSOLUTE_ERF = _rows("erf absolute_erf")
EXP, FALLING_EXP, WHERE, NOT_EQUAL = _rows("exp falling_exp where not_equal")
CONVERT, CAST, COMPLEX, REAL, IMAG = _rows("convert cast complex real imag")
SHORTEN, QUANTISE = _rows("shorten quantise")
STRICT = {row: replace(row, is_strict=True) for row in (ADD, SUBTRACT, MULTIPLY)}
COMMUTATIVE = frozenset(
    (ADD, STRICT[ADD], MULTIPLY, STRICT[MULTIPLY], MINIMUM, MAXIMUM, AND, OR, XOR)
)
