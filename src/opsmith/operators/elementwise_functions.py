"""The elementwise functions of `ops`. Each works inside an operator and directly on arrays."""

import sys
from collections.abc import Callable
from typing import Any

from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.value import has_values
from opsmith.ir.dtypes import as_dtype
from opsmith.operators.definition import define
from opsmith.operators.engine.ufunc_engine import UfuncEngine
from opsmith.operators.ufuncs.ufunc import Ufunc

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "cbrt",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "elu",
    "equal",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floor_divide",
    "fmod",
    "gelu",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "leaky_relu",
    "less",
    "less_equal",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "relu",
    "remainder",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "signbit",
    "silu",
    "sin",
    "sinh",
    "softplus",
    "sqrt",
    "square",
    "stop_gradient",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
]  # fmt: skip


def _public(name: str, function: Callable[..., Any] | None = None) -> Ufunc:
    body: Any = function or FUNCTIONS[name]
    body.__doc__ = body.__doc__ or f"Elementwise `{name}`."
    operator = Ufunc(UfuncEngine(define(body, name, elementwise=True)))
    operator.__name__ = operator.__qualname__ = name
    operator.__module__ = "opsmith"
    return operator


def _unary(name: str) -> Ufunc:
    return _public(name, lambda x, /: FUNCTIONS[name](x))


def _binary(name: str) -> Ufunc:
    return _public(name, lambda x1, x2, /: FUNCTIONS[name](x1, x2))


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
cbrt = _unary("cbrt")
ceil = _unary("ceil")
conj = _unary("conj")
cos = _unary("cos")
cosh = _unary("cosh")
erf = _unary("erf")
erfc = _unary("erfc")
exp = _unary("exp")
exp2 = _unary("exp2")
expm1 = _unary("expm1")
floor = _unary("floor")
imag = _unary("imag")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
lgamma = _unary("lgamma")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
real = _unary("real")
reciprocal = _unary("reciprocal")
relu = _unary("relu")
round = _unary("round")
rsqrt = _unary("rsqrt")
sigmoid = _unary("sigmoid")
sign = _unary("sign")
signbit = _unary("signbit")
silu = _unary("silu")
sin = _unary("sin")
sinh = _unary("sinh")
softplus = _unary("softplus")
sqrt = _unary("sqrt")
square = _unary("square")
stop_gradient = _unary("stop_gradient")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
fmod = _binary("fmod")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
subtract = _binary("subtract")

elu = _public("elu")
gelu = _public("gelu")
leaky_relu = _public("leaky_relu")
where = _public("where")

_clip = _public("clip", lambda x, low, high, /: FUNCTIONS["clip"](x, low, high))
_clip_below = _public("clip_min", lambda x, low, /: FUNCTIONS["clip"](x, low, None))
_clip_above = _public("clip_max", lambda x, high, /: FUNCTIONS["clip"](x, None, high))
_astype = _public("astype", lambda x, /, *, to: FUNCTIONS["astype"](x, to))


def clip(x: Any, /, min: Any = None, max: Any = None, **options: Any) -> Any:
    """Limits `x` to the bounds that are not None. A NaN in any of the three gives NaN."""
    if min is None:
        return positive(x, **options) if max is None else _clip_above(x, max, **options)
    return _clip_below(x, min, **options) if max is None else _clip(x, min, max, **options)


def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    """Casts to `dtype`. This always rounds, even to a half type in the middle of a kernel."""
    name = as_dtype(dtype).name
    if not copy and not has_values([x]) and getattr(x, "dtype", None) == name:
        return x
    return _astype(x, to=sys.intern(name))
