"""Elementwise operators, and casts."""

import operator
from functools import partial, reduce
from typing import Any

from opsmith.frameworks.onnx import narrow_types, patterns
from opsmith.frameworks.onnx.narrow_types import decoded, type_named, type_of
from opsmith.frameworks.onnx.operands import (
    choice,
    constant,
    constant_or_none,
    number_or_none,
    scalar,
    sizes_or_none,
)
from opsmith.frameworks.onnx.table import MICROSOFT, row
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.primitive_calls import call
from opsmith.frontend.tracing.trace import current, refusal
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, FLOAT64
from opsmith.ir.primitives import PRIMITIVES

_UNARY = {
    **{x: x.lower() for x in "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp".split()},
    **{x: x.lower() for x in "Expm1 Floor Log Log1p Reciprocal Relu Sigmoid Sign Sin Sinh".split()},
    **{x: x.lower() for x in "Softplus Sqrt Tan Tanh IsNaN".split()},
    **{"Neg": "negative", "Round": "rint", "Not": "logical_not", "BitwiseNot": "bitwise_invert"},
}
_BINARY = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Equal": "equal", "Less": "less"},
    **{"Greater": "greater", "LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"},
    **{x: f"bitwise_{x.lower()}" for x in ("And", "Or", "Xor")},
    **{f"Bitwise{x}": f"bitwise_{x.lower()}" for x in ("And", "Or", "Xor")},
}


def _unary(name: str, x: Value) -> Value:
    result = getattr(fn, name)(decoded(x))
    return lift(result if result.type is BOOL else astype(result, x.type))


def _combined(name: str, first: Value, *others: Value) -> Value:
    for x in (x for x in others if x.type is not first.type):
        raise refusal(f"its operands are {first.type} and {x.type}")
    return reduce(getattr(fn, name), others, first)


for _operator, _name in _UNARY.items():
    row(_operator, takes_codes=_operator == "IsNaN")(partial(_unary, _name))
for _operator, _name in (_BINARY | {"Max": "maximum", "Min": "minimum", "Sum": "add"}).items():
    row(_operator)(partial(_combined, _name))


@row("Mean")
def _mean(*xs: Value) -> Any:
    return _combined("add", *xs) / len(xs)


def _dividing(name: str, a: Value, b: Value) -> Value:
    """A constant divisor needs no test for zero as the model runs."""
    known = constant_or_none(b)
    is_safe = (known is not None and known.all()) or all(
        sizes.bounds(x)[0] > 0 for x in sizes_or_none(b) or [0]
    )
    return call(PRIMITIVES[name], a, b) if is_safe else lift(getattr(fn, name)(a, b))


@row("Div")
def divide(a: Value, b: Value) -> Any:
    if not a.type.is_integer:
        return patterns.quotient(a, b)
    is_plain = a.type.kind == "u" or all(
        sizes.bounds(x)[0] >= 0 for own in (a, b) for x in sizes_or_none(own) or [-1]
    )
    return _dividing("floor_divide", a if is_plain else a - _dividing("fmod", a, b), b)


@row("Mod")
def _mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return _dividing("fmod" if fmod else "remainder", a, b)


@row("Pow")
def _pow(x: Value, y: Value) -> Value:
    dtype = FLOAT64 if x.type.is_integer and not y.type.is_integer else x.type.compute
    number = number_or_none(y)
    power = fn.pow(astype(x, dtype), astype(y if number is None else number, dtype))
    return astype(Value(current().expand(power.node, y.node)), x.type)


@row("BitShift")
def _shift(x: Value, y: Value, *, direction: str) -> Any:
    return choice("direction", direction, {"LEFT": operator.lshift, "RIGHT": operator.rshift})(x, y)


@row("Where")
def _where(condition: Value, x: Value, y: Value) -> Value:
    return fn.where(condition, x, y)


@row("Clip")
def _clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else fn.maximum(x, scalar(min))
    return x if max is None else fn.minimum(x, scalar(max))


@row("IsInf", takes_codes=True)
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = decoded(x)
    return fn.isinf(x) & fn.where(x < 0, bool(detect_negative), bool(detect_positive))


@row("Erf")
def _erf(x: Value) -> Value:
    return astype(fn.erf(patterns.without_division(x)), x.type)


@row("Gelu", MICROSOFT + "Gelu")
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return fn.gelu(x, approximate=approximate)


@row("LeakyRelu")
def _leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return fn.leaky_relu(x, negative_slope=alpha)


@row("Elu")
def _elu(x: Value, *, alpha: float = 1.0) -> Value:
    return fn.elu(x, alpha=alpha)


@row("Cast", takes_codes=True)
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return narrow_types.cast(x, type_named(to), bool(saturate), round_mode)


@row("CastLike", takes_codes=True)
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return narrow_types.cast(x, type_of(like), bool(saturate), round_mode)


@row("BitCast")
def _bit_cast(x: Value, *, to: int) -> Value:
    dtype = narrow_types.storage(own := type_named(to))
    if dtype.numpy != own or dtype.size != x.type.size or not {dtype.kind, x.type.kind} <= {*"biu"}:
        raise refusal(f"it is supported between integers of one size, not from {x.type} to {own}")
    return astype(x, dtype)


@row("Dropout")
def _dropout(
    x: Value, ratio: Any = None, training_mode: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    if training_mode is not None and constant(training_mode, "training_mode").any():
        if ratio is None or constant(ratio, "ratio").any():
            raise refusal("it is in training; export the model for inference")
    return x, views.filled(x.node.shape, True, BOOL)
