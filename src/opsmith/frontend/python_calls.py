"""Lets a body use `math`, `min`, `len` and their like, which insist on actual numbers and arrays.

The body runs as a copy that sees traceable stand-ins for them, and that sees each global and
captured variable as it was when the operator first read it.
"""

import builtins
import random
import sys
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from opsmith.errors import TraceError
from opsmith.frontend import callers, creation, frames, outlining, python_numbers
from opsmith.frontend.library_calls import call_library
from opsmith.frontend.trace import Frozen, current, is_tracing, located
from opsmith.frontend.value import Value, apply, has_values, values_in


class _StandIn(Frozen):
    """Acts as `original` until it is called with a traced value."""

    def __init__(self, original: Any, on_values: Callable[..., Any]) -> None:
        self.stands_for, self._on_values = original, on_values

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.stands_for in (min, max) and len(args) == 1:
            args = (list(args[0]),)  # a generator hides its values
        if has_values(args) or has_values(kwargs.values()):
            return self._on_values(*args, **kwargs)
        result = self.stands_for(*args, **kwargs)
        wraps = callable(result) and is_tracing() and self.stands_for is not type
        return stand_in(result) if wraps else result

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and isinstance(self.stands_for, type):  # NumPy asks this of a dtype
            return np.dtype(self.stands_for)
        return getattr(self.stands_for, name)

    def __instancecheck__(self, thing: Any) -> bool:
        return issubclass(_type(thing), self.stands_for)

    def __or__(self, other: Any) -> tuple[Any, Any]:  # as in isinstance(x, int | float)
        return self, other

    __ror__ = __or__

    def __eq__(self, other: Any) -> bool:
        return bool(other == self.stands_for)

    def __hash__(self) -> int:
        return hash(self.stands_for)


def plain(thing: Any) -> Any:
    if isinstance(thing, tuple):
        return tuple(map(plain, thing))
    return (
        vars(thing).get("stands_for", thing)
        if Frozen in type(thing).__bases__ or isinstance(thing, _StandIn)
        else thing
    )


def _type(thing: Any, *others: Any) -> Any:
    if isinstance(thing, Value):
        return callers.real_type(thing.last_node, thing.weak, thing.place)
    return type(thing, *others)


def _isinstance(thing: Any, kinds: Any) -> bool:
    kinds = plain(kinds)
    return (
        issubclass(_type(thing), kinds)
        if isinstance(thing, Value)
        else isinstance(plain(thing), kinds)
    )


def _hasattr(thing: Any, name: str) -> bool:
    return hasattr(_type(thing) if isinstance(thing, Value) else thing, name)


def _getattr(thing: Any, name: str, *default: Any) -> Any:
    if not isinstance(thing, Value):
        return getattr(thing, name, *default)
    if name == "dtype" and _hasattr(thing, name):
        return callers.dtype_for(thing.type, sys._getframe(1))
    return default[0] if default and not _hasattr(thing, name) else getattr(thing, name)


def _len(thing: Any) -> Any:
    """A size, so that one trace serves every length."""
    if not isinstance(thing, Value) or not thing.ndim or current().fixes_lengths:
        return len(thing)
    current().gave_length = True
    return thing.shape[0]


def _only_outside_branches(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_tracing() and current().path.taken:
        raise TraceError(
            located(
                f"{original.__name__} is under a branch on the data, but both sides of such a "
                "branch run, and only once. Raise an error, or return a flag"
            )
        )
    return original(*args, **kwargs)


class _Seeded(_StandIn):
    """Makes generators, which without a seed differ in every call."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() and all(seed is None for seed in (*args, *kwargs.values())):
            raise TraceError(
                located(
                    "a body runs once, so every call would get this generator's first draws. "
                    "Draw outside, and pass it in"
                )
            )
        return self.stands_for(*args, **kwargs)


def _makes_values(things: Any) -> bool:
    """Whether a new array is traced. If not, NumPy makes it, and fixes any size that it needs."""
    trace = current() if is_tracing() else None
    if trace is None or trace.elementwise or trace.foreign:
        return False
    if trace.procedure or trace.creates_values:
        return True
    values = list(values_in(things))
    trace.gave_length |= any(x.is_size for x in values)
    return any(not (x.is_size and trace.fixes_lengths) for x in values)


def _fixed(x: Any) -> Any:
    return x.__index__() if isinstance(x, Value) and x.is_size else x


class _Creator(_StandIn):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _makes_values((*args, *kwargs.values())):
            return call_library(self.stands_for, args, kwargs)
        return self.stands_for(*map(_fixed, args), **kwargs)

    def __getitem__(self, key: Any) -> Any:
        """Of `np.mgrid` and `np.ogrid`."""
        parts = key if isinstance(key, tuple) else [key]
        if _makes_values([(x.start, x.stop, x.step) for x in parts]):
            return apply("mgrid", key, self.stands_for.sparse)
        fixed = tuple(slice(*map(_fixed, (x.start, x.stop, x.step))) for x in parts)
        return self.stands_for[fixed if isinstance(key, tuple) else fixed[0]]


_STAND_INS: dict[int, Any] = {
    **{id(x): _Creator(x, x) for x in (*creation.CREATORS, np.mgrid, np.ogrid)},  # type: ignore[arg-type]
    **{id(x): _StandIn(x, rule) for x, rule in {**python_numbers.rules(), type: _type}.items()},
    **{id(x): partial(_only_outside_branches, x) for x in (print, warnings.warn)},
    **{id(x): _Seeded(x, x) for x in (np.random.default_rng, np.random.RandomState, random.Random)},
    **{id(isinstance): _isinstance, id(hasattr): _hasattr, id(getattr): _getattr, id(len): _len},
    id(np.take): _StandIn(np.take, lambda *args, **kwargs: call_library(np.take, args, kwargs)),
    id(issubclass): lambda *kinds: issubclass(*plain(kinds)),
}


def _first_seen(owner: Any, name: Any, value: Any) -> Any:
    if not is_tracing():
        return value
    return current().captures.variables.setdefault((id(owner), name), (owner, value))[1]


def rule_for(thing: Any) -> Any:
    """The stand-in for one of Python's or NumPy's own, or None."""
    return _STAND_INS.get(id(thing))


def as_loaded(found: Any, frame: FrameType) -> Any:
    """What the instruction at hand gets. `x.dtype.type is np.float32` needs the class itself."""
    if isinstance(found, tuple) or not isinstance(thing := plain(found), type):
        return found
    is_called = frames.is_called(frame)
    is_class = (current().foreign or thing is np.ndarray) and not is_called  # as in dtype=float
    return thing if is_class or frames.is_compared_by_identity(frame) else found


def _loaded(thing: Any, name: str, frame: FrameType) -> Any:
    return as_loaded(stand_in(thing, name), frame) if is_tracing() else thing


class _Module(Frozen):
    def __init__(self, module: ModuleType) -> None:
        vars(self)["_module"] = module

    def __getattr__(self, name: str) -> Any:
        member = _first_seen(vars(self._module), name, getattr(self._module, name))
        return _loaded(member, name, sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        raise TraceError(
            located(f"a body runs once, so it cannot set {self._module.__name__}.{name}")
        )


class _Globals(dict[str, Any]):
    """Those that the body assigns to stay here."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(
            outlining.GLOBALS, __builtins__=_BUILTINS, __name__=original.get("__name__")
        )
        self["__package__"] = original.get("__package__")
        self._original = original

    def __missing__(self, name: str) -> Any:
        thing = self._original[name] if name in self._original else vars(builtins)[name]
        return _loaded(_first_seen(self._original, name, thing), name, sys._getframe(1))


def stand_in(thing: Any, name: str = "a captured object") -> Any:
    """What a body sees in place of a global, a captured variable or a module's member."""
    if id(thing) in _STAND_INS:
        return _STAND_INS[id(thing)]
    if isinstance(thing, ModuleType):
        return _Module(thing)
    if type(thing) is np.ndarray and thing.dtype.kind in "biufcV" and not current().elementwise:
        return current().constant(thing).array  # what NumPy derives from it is then fixed too
    current().effects.watch(thing, name)
    if type(thing) in (tuple, list, dict):
        items = list(thing.values() if isinstance(thing, dict) else thing)
        if items and all(map(callable, items)):
            items = [stand_in(item, name) for item in items]
            return (
                dict(zip(thing, items, strict=True))
                if isinstance(thing, dict)
                else type(thing)(items)
            )
    if isinstance(thing, partial):
        return partial(stand_in(thing.func, name), *thing.args, **thing.keywords)
    if isinstance(thing, MethodType):
        return MethodType(stand_in(thing.__func__, name), thing.__self__)
    function = thing
    if type(thing).__module__.startswith("numba."):
        function = getattr(getattr(thing, "_dispatcher", thing), "py_func", None)
    if isinstance(function, FunctionType) and not is_library(function):
        return _StandIn(thing, partial(_call_helper, function))
    return thing


def is_library(function: Any) -> bool:
    function = getattr(function, "func", function)  # of a partial
    home = getattr(function, "__globals__", {}).get("__name__")
    return str(home).partition(".")[0] in frames.LIBRARIES


def _call_helper(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    run = partial(traceable(function), *args, **kwargs)
    return outlining.run_merged(run, (*args, *kwargs.values()))


@lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    """The globals and captured variables that it, or a function inside it, assigns to."""
    own = (x.argval for x in frames.instructions(code) if x.opname in _STORES)
    inner = (_assigned(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(own).union(*inner)


_STORES = ("STORE_DEREF", "STORE_GLOBAL")


def _cell(name: str, cell: CellType, is_assigned: bool) -> CellType:
    try:
        content = cell.cell_contents
    except ValueError:  # not assigned yet
        return cell
    if is_assigned:
        current().effects.watch(cell, name)
        return cell
    content = _first_seen(cell, None, content)
    return CellType(
        content if current().foreign and isinstance(content, type) else stand_in(content, name)
    )


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` that can run on traced values."""
    if not isinstance(function, FunctionType) or is_library(function):
        result: Callable[..., Any] = stand_in(function, "self")
        return result
    code, effects, scope = function.__code__, current().effects, _Globals(function.__globals__)
    effects.reads(code)
    if written := sorted(_assigned(code) & {*code.co_names}):
        scope = _first_seen(function, "globals", scope)
        scope.update(
            {
                name: function.__globals__[name]
                for name in written
                if name not in scope and name in function.__globals__
            }
        )
        effects.watch(scope, written[0], 0)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    copy = FunctionType(
        outlining.outlined(code, code.co_filename),
        scope,
        function.__name__,
        tuple(map(stand_in, function.__defaults__ or ())),
        tuple(_cell(name, cell, name in _assigned(code)) for name, cell in cells),
    )
    copy.__kwdefaults__ = {k: stand_in(v, k) for k, v in (function.__kwdefaults__ or {}).items()}
    return copy


_BUILTINS = {name: _STAND_INS.get(id(thing), thing) for name, thing in vars(builtins).items()}
_BUILTINS["__import__"] = lambda *args, **kwargs: _Module(builtins.__import__(*args, **kwargs))
