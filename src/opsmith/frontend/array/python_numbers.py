"""What `math`, `min`, `int` and their like do to traced values."""

import cmath
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

from opsmith.errors import TraceError
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype, convert, from_parts
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.integers import raises_as_python
from opsmith.frontend.tracing.primitive_calls import promoted, where
from opsmith.frontend.tracing.size_calls import on_sizes
from opsmith.frontend.tracing.spelling import operated
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.trace_state import Wide
from opsmith.frontend.tracing.value import Value, apply, has_values, in_dialect, lift
from opsmith.ir import dtypes
from opsmith.ir.dtypes import DType
from opsmith.ir.primitives import Rule


def _number(x: Any, dtype: DType) -> Value:
    """`x` as a Python number. That of a tensor's element has no gradient."""
    x, trace = lift(x), current()
    if x.ndim and not trace.elementwise:
        raise TraceError(located("only a scalar can become a Python number; use .astype"))
    if trace.dialect and x.type.kind.replace("u", "i") == dtype.kind:
        return Value(x.node, x.weak)
    if dtype.is_integer and x.type.kind == "f":
        return _whole(fn.trunc, x)
    node = convert(x, x.type if x.type is dtypes.UINT64 and dtype.is_integer else dtype)
    return Value(node if x.weak or trace.elementwise else trace.detached(node), True)


@traced()
def python_number(x: Value) -> Value:
    kinds = {"b": dtypes.BOOL, "f": dtypes.FLOAT64, "c": dtypes.COMPLEX128}
    return _number(x, kinds.get(x.type.kind, dtypes.INT64))


def _whole(rounding: Callable[[Value], Value], x: Value) -> Value:
    trace = current()
    if x.type.kind != "f":
        return _number(x, dtypes.INT64)
    if raises_as_python():
        trace.check(fn.isnan(x).node, ValueError, located("cannot convert float NaN to integer"))
        trace.check(
            fn.isinf(x).node, OverflowError, located("cannot convert float infinity to integer")
        )
    rounded = rounding(x).node
    node = convert(Value(rounded), dtypes.INT64)
    if trace.dialect:
        return Value(node)
    trace.numbers.wide[node] = Wide(trace.detached(rounded), math.inf, is_exact=True)
    return Value(node, weak=True)


def _round(x: Value, ndigits: int | None = None) -> Value:
    if ndigits is not None and lift(x).weak and current().procedure and not current().dialect:
        # Python's is exact.
        return FUNCTIONS["call_outside"](round, (x, ndigits), {})  # type: ignore[no-any-return]
    return _whole(fn.rint, x) if ndigits is None else fn.round(x, ndigits)


def _complex(real: Any, imag: Any = None) -> Value:
    if current().records_statements and not current().dialect:
        real, imag = (x if x is None else python_number(lift(x)) for x in (real, imag))
    real, imag = (x if x is None else in_dialect(x) for x in (real, imag))
    if imag is None:
        return promoted(Rule.COMMON, real, 0j)[0]
    a, b, _ = promoted(Rule.COMMON, real, imag, 0j)
    if "c" in (lift(real).type.kind, lift(imag).type.kind):
        return from_parts(a.real - b.imag, a.imag + b.real)
    return from_parts(a.real, b.real)


def extreme(original: Callable[..., Any], items: Sequence[Any]) -> Any:
    """Python's min and max keep the first of two values unless the second is strictly better."""

    def better(best: Any, item: Any) -> Any:
        if not has_values((best, item)):
            return original(best, item)
        values = lift(best), lift(item)
        if (size := on_sizes(f"{original.__name__}imum", values)) is not None:
            return size
        if (
            current().procedure
            and not current().elementwise
            and not any(x.ndim or x.place for x in values)
        ):
            is_better = operated("less", *((item, best) if original is min else (best, item)))
            if is_better.node.number is not None:
                return item if is_better.node.number else best
            return FUNCTIONS["chosen"](is_better.node, item, best)
        best, item = in_dialect(best), in_dialect(item)
        is_better = item < best if original is min else item > best
        is_branch = not (current().elementwise or is_better.ndim or is_better.weak)
        return (FUNCTIONS["picked"] if is_branch else where)(is_better, item, best)

    return reduce(better, items)


def _real(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`math` works on Python's floats. An element, or a whole tensor, keeps its own precision."""

    def rule(*args: Any) -> Any:
        values, trace = list(map(lift, args)), current()
        whole = trace.elementwise or any(x.ndim for x in values)
        kept = [x if whole and x.type.kind == "f" else _number(x, dtypes.FLOAT64) for x in values]
        result = function(*map(in_dialect, kept))
        if raises_as_python() and isinstance(result, Value) and result.type.kind == "f":
            _raise_as_python(name, function, [astype(x, dtypes.FLOAT64) for x in kept])
        return result

    return rule


def _raise_as_python(name: str, function: Callable[..., Any], args: list[Value]) -> None:
    if name == "sqrt":
        return current().check((args[0] < 0).node, ValueError, located("math domain error"))
    if name in ("fabs", "copysign", "atan", "atan2", "tanh", "asinh", "erf", "erfc", "cbrt"):
        return None
    result = function(*args)
    undefined = fn.isnan(result) & ~reduce(operator.or_, map(fn.isnan, args))
    infinite = fn.isinf(result) & reduce(operator.and_, map(fn.isfinite, args))
    poles = {"pow": args[0] == 0, "gamma": args[0] <= 0, "lgamma": args[0] <= 0}
    is_pole = poles.get(name, name.startswith("log") or name == "atanh")
    current().check(
        (undefined | (infinite & is_pole)).node, ValueError, located("math domain error")
    )
    current().check(infinite.node, OverflowError, located("math range error"))


def _typed(dtype: DType, x: Any) -> Any:
    """`np.float64(x)`, which is `x` itself for an array of those."""
    return (
        apply("asarray", x, dtype)
        if isinstance(x, Value) and x.place and x.ndim
        else astype(x, dtype)
    )


@cache
def rules() -> dict[Any, Callable[..., Any]]:
    same = (
        "exp exp2 expm1 log2 log10 log1p sqrt cbrt sin cos tan asin acos atan atan2 sinh cosh tanh "
        "asinh acosh atanh erf erfc gamma lgamma pow fabs fmod modf copysign nextafter degrees "
        "radians isnan isinf isfinite"
    )
    rules: dict[Any, Callable[..., Any]] = {
        getattr(math, name): _real(name, FUNCTIONS[name]) for name in same.split()
    }
    rules |= {dtype.numpy.type: partial(_typed, dtype) for dtype in dtypes.ALL}
    rules |= {
        math.floor: partial(_whole, fn.floor),
        math.ceil: partial(_whole, fn.ceil),
        math.trunc: partial(_whole, fn.trunc),
        math.log: _real(
            "log", lambda x, base=None: fn.log(x) if base is None else fn.log(x) / fn.log(base)
        ),
        math.hypot: _real("hypot", lambda first, *rest: reduce(fn.hypot, rest, abs(first))),
        math.gcd: lambda *args: reduce(fn.gcd, args),
        math.lcm: lambda *args: reduce(fn.lcm, args),
        cmath.exp: lambda z: fn.exp(_complex(z)),
        cmath.log: lambda *z: reduce(operator.truediv, (fn.log(_complex(x)) for x in z)),
        cmath.sqrt: lambda z: fn.sqrt(_complex(z)),
        cmath.phase: fn.angle,
        round: _round,
        bool: partial(_number, dtype=dtypes.BOOL),
        int: partial(_number, dtype=dtypes.INT64),
        float: partial(_number, dtype=dtypes.FLOAT64),
        complex: _complex,
    }
    return rules
