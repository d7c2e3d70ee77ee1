"""Lets a body use `math`, `min`, `int` and their like, which insist on actual numbers.

The body runs as a copy that sees traceable stand-ins for them. Nothing global is patched.
"""

import builtins
import cmath
import math
from collections.abc import Callable
from functools import partial, reduce
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from opsmith.errors import TraceError
from opsmith.frontend import regions
from opsmith.frontend.conversion import astype, convert, from_parts
from opsmith.frontend.elementwise import fn
from opsmith.frontend.primitive_calls import promoted, where
from opsmith.frontend.size_calls import on_sizes
from opsmith.frontend.trace import current, is_tracing, located
from opsmith.frontend.value import FUNCTIONS, Value, lift
from opsmith.ir import dtypes
from opsmith.ir.dtypes import DType
from opsmith.ir.primitives import Rule

# Their Python code is called as it is.
_LIBRARIES = {"numpy", "scipy", "opsmith", "torch", "paddle", "copy", "functools", "typing"}


def has_values(things: Any) -> bool:
    return any(
        isinstance(thing, Value) or (isinstance(thing, tuple | list) and has_values(thing))
        for thing in things
    )


class _StandIn(regions.Frozen):
    """Acts as `original` until it is called with a traced value."""

    def __init__(self, original: Any, on_values: Callable[..., Any]) -> None:
        self._original, self._on_values = original, on_values

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._original in (min, max) and len(args) == 1:
            args = (list(args[0]),)  # a generator hides its values
        if has_values(args) or has_values(kwargs.values()):
            return self._on_values(*args, **kwargs)
        result = self._original(*args, **kwargs)
        return stand_in(result) if callable(result) and is_tracing() else result

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and isinstance(self._original, type):  # NumPy asks this of a dtype
            return np.dtype(self._original)
        return getattr(self._original, name)

    def __instancecheck__(self, thing: Any) -> bool:
        if isinstance(thing, Value):
            thing = thing.dtype.type(0).item() if thing.weak else thing.dtype.type(0)
        return isinstance(thing, self._original)

    def __or__(self, other: Any) -> tuple[Any, Any]:  # as in isinstance(x, int | float)
        return self, other

    __ror__ = __or__

    def __eq__(self, other: Any) -> bool:
        return bool(other == self._original)

    def __hash__(self) -> int:
        return hash(self._original)


class _Module(regions.Frozen):
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return stand_in(getattr(self._module, name))


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(regions.GLOBALS, __builtins__=_BUILTINS, __name__=original.get("__name__"))
        self["__package__"] = original.get("__package__")
        self._original = original

    def __missing__(self, name: str) -> Any:
        return stand_in(self._original[name])


def _number(x: Any, dtype: DType) -> Value:
    """`x` as a Python number."""
    x = lift(x)
    if x.ndim and not current().elementwise:
        raise TraceError(located("only a scalar can become a Python number; use .astype"))
    if dtype.is_integer and x.type.kind == "f":
        return _whole(fn.trunc, x)
    return Value(
        convert(x, x.type if x.type is dtypes.UINT64 and dtype.is_integer else dtype), True
    )


def _whole(rounding: Callable[[Value], Value], x: Value) -> Value:
    if x.type.kind != "f":
        return _number(x, dtypes.INT64)
    rounded = rounding(x).node
    node = convert(Value(rounded), dtypes.INT64)
    current().whole[node] = rounded
    return Value(node, weak=True)


def _round(x: Value, ndigits: int | None = None) -> Value:
    return _whole(fn.rint, x) if ndigits is None else fn.round(x, ndigits)


def _complex(real: Any, imag: Any = None) -> Value:
    if imag is None:
        return promoted(Rule.COMMON, real, 0j)[0]
    a, b, _ = promoted(Rule.COMMON, real, imag, 0j)
    if "c" in (lift(real).type.kind, lift(imag).type.kind):
        return from_parts(a.real - b.imag, a.imag + b.real)
    return from_parts(a.real, b.real)


def _extreme(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Python's min and max keep the first of two values unless the second is strictly better."""
    items = args[0] if len(args) == 1 else args
    if options or any(isinstance(item, tuple | list) for item in items):
        return original(*args, **options)

    def better(best: Any, item: Any) -> Any:
        if not has_values((best, item)):
            return original(best, item)
        values = lift(best), lift(item)
        if (size := on_sizes(f"{original.__name__}imum", values)) is not None:
            return size
        return where(item < best if original is min else item > best, item, best)

    return reduce(better, items)


def _real(function: Callable[..., Any]) -> Callable[..., Any]:
    """`math` turns integers into Python floats, where NumPy would pick a narrow float."""
    return lambda *args: function(
        *(x if lift(x).type.kind == "f" else _number(x, dtypes.FLOAT64) for x in args)
    )


def _unsupported(name: str, *_: Any, **__: Any) -> None:
    raise TraceError(located(f"{name} cannot be used on a traced value"))


def _table() -> dict[int, _StandIn]:
    same = (
        "exp exp2 expm1 log2 log10 log1p sqrt cbrt sin cos tan asin acos atan atan2 sinh cosh tanh "
        "asinh acosh atanh erf erfc gamma lgamma pow fabs fmod modf copysign nextafter degrees "
        "radians isnan isinf isfinite"
    )
    rules: dict[Any, Callable[..., Any]] = {
        function: partial(_unsupported, f"{module.__name__}.{name}")
        for module in (math, cmath)
        for name, function in vars(module).items()
        if callable(function) and not name.startswith("_") and name != "prod"
    }
    rules |= {getattr(math, name): _real(FUNCTIONS[name]) for name in same.split()}
    rules |= {dtype.numpy.type: lambda x, d=dtype: astype(x, d) for dtype in dtypes.ALL}
    rules |= {
        math.floor: partial(_whole, fn.floor),
        math.ceil: partial(_whole, fn.ceil),
        math.trunc: partial(_whole, fn.trunc),
        math.log: _real(
            lambda x, base=None: fn.log(x) if base is None else fn.log(x) / fn.log(base)
        ),
        math.hypot: _real(lambda first, *rest: reduce(fn.hypot, rest, abs(first))),
        math.gcd: lambda *args: reduce(fn.gcd, args),
        math.lcm: lambda *args: reduce(fn.lcm, args),
        cmath.exp: lambda z: fn.exp(_complex(z)),
        cmath.log: lambda z: fn.log(_complex(z)),
        cmath.sqrt: lambda z: fn.sqrt(_complex(z)),
        cmath.phase: fn.angle,
        min: partial(_extreme, min),
        max: partial(_extreme, max),
        round: _round,
        bool: partial(_number, dtype=dtypes.BOOL),
        int: partial(_number, dtype=dtypes.INT64),
        float: partial(_number, dtype=dtypes.FLOAT64),
        complex: _complex,
    }
    return {id(original): _StandIn(original, rule) for original, rule in rules.items()}


_STAND_INS = _table()


def stand_in(thing: Any) -> Any:
    """What a body sees in place of a global, a captured variable or a module's member."""
    if id(thing) in _STAND_INS:
        return _STAND_INS[id(thing)]
    if isinstance(thing, ModuleType):
        return _Module(thing)
    if type(thing) in (tuple, list, dict):
        items = list(thing.values() if isinstance(thing, dict) else thing)
        if items and all(map(callable, items)):
            items = [stand_in(item) for item in items]
            return (
                dict(zip(thing, items, strict=True))
                if isinstance(thing, dict)
                else type(thing)(items)
            )
    if type(thing) is np.ndarray and thing.dtype.kind in "biufcV" and not current().elementwise:
        return current().constant(thing).array  # what NumPy derives from it is then fixed too
    if isinstance(thing, partial):
        return partial(stand_in(thing.func), *thing.args, **thing.keywords)
    if isinstance(thing, MethodType):
        return MethodType(stand_in(thing.__func__), thing.__self__)
    function = thing
    if type(thing).__module__.startswith("numba."):
        function = getattr(getattr(thing, "_dispatcher", thing), "py_func", None)
    if isinstance(function, FunctionType) and not _is_library(function):
        return _StandIn(thing, partial(_call_helper, function))
    return thing


def _is_library(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES


def _call_helper(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    run = partial(traceable(function), *args, **kwargs)
    return regions.run_merged(run, (*args, *kwargs.values()))


def _cell(cell: CellType) -> CellType:
    try:
        replacement = stand_in(cell.cell_contents)
    except ValueError:  # not assigned yet
        return cell
    return cell if replacement is cell.cell_contents else CellType(replacement)


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` that can run on traced values."""
    if not isinstance(function, FunctionType) or _is_library(function):
        result: Callable[..., Any] = stand_in(function)
        return result
    copy = FunctionType(
        regions.outlined(function.__code__, function.__code__.co_filename),
        _Globals(function.__globals__),
        function.__name__,
        tuple(map(stand_in, function.__defaults__ or ())),
        tuple(map(_cell, function.__closure__ or ())),
    )
    copy.__kwdefaults__ = {k: stand_in(v) for k, v in (function.__kwdefaults__ or {}).items()}
    return copy


_BUILTINS = {name: _STAND_INS.get(id(thing), thing) for name, thing in vars(builtins).items()}
_BUILTINS["__import__"] = lambda *args, **kwargs: _Module(builtins.__import__(*args, **kwargs))
