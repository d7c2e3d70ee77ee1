"""A function that was written for Numba, and the dispatcher that compiles it."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opsmith.errors import ArgumentError, InvalidValueError, own_errors
from opsmith.frontend.capture import calls, portable, structures, table
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.trace import Frozen
from opsmith.frontend.tracing.value import Value
from opsmith.numba import arguments, types
from opsmith.numba import signatures as declared
from opsmith.numba.arithmetic import Arithmetic
from opsmith.numba.types import Signature
from opsmith.operators.definition import define_procedure
from opsmith.operators.jit.function import Jit, definition_of

# These change nothing here: the cache is on, indices are checked, inlining goes by size, and a
# long call lets go of the GIL.
_IGNORED = frozenset(
    """cache nogil boundscheck inline forceinline nopython debug looplift target no_rewrites
    no_cpython_wrapper no_cfunc_wrapper _nrt identity writable_args""".split()
)


def _checked(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that count, each in one form."""
    if options.get("forceobj") or options.get("target") == "cuda":
        raise ArgumentError(f"{name}: opsmith.numba has no object mode, and no CUDA target")
    known = _IGNORED | {"fastmath", "parallel", "error_model", "locals", "forceobj"}
    for option in options.keys() - known:
        raise ArgumentError(f"{name}: there is no option {option}=")
    if (model := options.get("error_model", "python")) not in ("python", "numpy"):
        raise InvalidValueError(f"{name}: error_model= is 'python' or 'numpy', not {model!r}")
    flags = options.get("fastmath") or ()
    flags = filter(flags.get, flags) if isinstance(flags, dict) else flags
    return {
        "fastmath": ("fast",) if flags is True else tuple(sorted(flags)),
        "parallel": bool(options.get("parallel")),
        "error_model": model,
        "locals": dict(options.get("locals") or {}),
    }


def _boxed(x: Any) -> Any:
    """Numba hands Python its own kind of number."""
    if not isinstance(x, Value) or x.ndim or x.place or x.weak:
        return x
    return x.changed(_boxed) if x.may_be_none else FUNCTIONS["python_number"](x)


class NumbaFunction(Frozen):
    """In a body, a call of it follows Numba's rules."""

    def __init__(
        self,
        function: Callable[..., Any],
        signatures: Sequence[Signature],
        options: Mapping[str, Any],
        is_ufunc: bool = False,
    ) -> None:
        if not inspect.isfunction(function):
            raise ArgumentError(f"expected a function or a signature, not {function!r:.60}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._signatures = function, tuple(signatures)
        self._options, self._is_ufunc = _checked(function.__name__, options), is_ufunc

    def definition(self) -> tuple[Any, ...]:
        return self._function, self._signatures, self._options, self._is_ufunc

    def __reduce__(self) -> tuple[Any, ...]:
        return NumbaFunction, self.definition()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Only in a body."""
        trace, name = current(), self._function.__name__
        outer, function = trace.dialect, trace.reads.adopt(self._function, name)
        casts = {
            variable: functools.partial(declared.cast, f"`{variable}`", own)
            for variable, own in self._options["locals"].items()
        }
        rules = Arithmetic(function.__code__.co_name, self._options, casts)
        if isinstance(outer, Arithmetic):
            outer.named((*args, *kwargs.values()))
        with trace.setting(dialect=rules, strict=not rules.contracts):
            if self._signatures or casts:
                result = self._call_as_declared(function, rules, args, kwargs)
            else:
                result = calls.call(function, *args, **kwargs)
        return result if outer or self._is_ufunc else structures.with_leaves(result, _boxed)

    def _call_as_declared(self, function: Any, rules: Arithmetic, args: Any, kwargs: Any) -> Any:
        name, returns = function.__name__, None
        with own_errors(name):
            bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if self._signatures:
            pick = declared.first_loop if self._is_ufunc else declared.best
            returns, wanted = pick(name, self._signatures, list(given.values()))
            for parameter, own in zip(given, wanted, strict=True):
                given[parameter] = declared.cast(f"`{parameter}`", own, given[parameter])
        for parameter, x in given.items():
            given[parameter] = rules.assigned(function.__code__.co_name, parameter, x)
        result = calls.call(function, *bound.args, **bound.kwargs)
        if returns is None or returns == types.void:
            return result
        return declared.cast(f"the result of {name}", returns, result)


class _Entry(Frozen):
    """The same function, as Python calls it."""

    def __init__(self, function: NumbaFunction) -> None:
        functools.update_wrapper(self, function, updated=())

    def __reduce__(self) -> tuple[Any, ...]:
        return _Entry, (_inner(self),)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return arguments.with_containers_in_memory(_inner(self), args, kwargs)


def _inner(entry: Any) -> NumbaFunction:
    return entry.__wrapped__  # type: ignore[no-any-return]


class Dispatcher(Jit):
    """What `njit` gives."""

    def __init__(self, function: NumbaFunction) -> None:
        original = function.definition()[0]
        definition = define_procedure(original)
        super().__init__(replace(definition, function=_Entry(function), sees=arguments.seen))
        self.py_func = self.__wrapped__ = original

    def __reduce__(self) -> str | tuple[Any, ...]:
        found = super().__reduce__()
        return found if isinstance(found, str) else (Dispatcher, (function_of(self),))

    @property
    def signatures(self) -> list[tuple[types.Type, ...]]:
        """Those that were declared."""
        return [x.args for x in function_of(self).definition()[1]]


def function_of(dispatcher: Dispatcher) -> NumbaFunction:
    return _inner(definition_of(dispatcher).function)


table.instances(lambda own, args, kwargs: own(*args, **kwargs), NumbaFunction, _Entry)
table.instances(lambda own, args, kwargs: function_of(own)(*args, **kwargs), Dispatcher)
portable.DEFINITIONS[NumbaFunction] = NumbaFunction.definition
portable.DEFINITIONS[_Entry] = _inner
portable.DEFINITIONS[Dispatcher] = function_of
