"""What a body sees of its arguments, globals and captured variables, when each call reads them.

Whatever it meets is reached by a getter. An array or a number becomes an operand, which each call
gets anew. Anything else is compiled in, and each call checks that it is still the same.
"""

import builtins
import dataclasses
import enum
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, TraceError
from opsmith.frontend import frames, outlining, python_calls
from opsmith.frontend.effects import Effects
from opsmith.frontend.registry import framework_of
from opsmith.frontend.staging import control, outside
from opsmith.frontend.staging.rewriting import CONTROL, staged
from opsmith.frontend.trace import Frozen, current, located
from opsmith.frontend.value import Value

Getter = Callable[[tuple[Any, ...]], Any]  # takes the call's arguments
Key = tuple[Any, ...]  # the way to a thing

_NUMBERS = (int, float, complex, np.number, np.bool_)
_FIXED = (str, bytes, type(None), type(...), np.dtype, slice, range, frozenset, enum.Enum, Frozen)
_DEEPEST = 40  # calls and loops, one in another
_MOST_ITEMS = 64  # of a container whose items are each read


@dataclasses.dataclass(frozen=True)
class Expected:
    get: Getter
    holds: Callable[[Any], bool]
    key: Key | None = None  # of a number, which becomes an operand once it has changed


def _is_equal(expected: Any, now: Any) -> bool:
    if now is expected or type(now) is not type(expected):
        return now is expected
    if isinstance(now, float | complex | np.inexact):
        return repr(now) == repr(expected)
    return isinstance(now, (*_NUMBERS, *_FIXED, list, tuple, MethodType, type(len))) and bool(
        now == expected
    )


def _outer_assignments(code: CodeType) -> Iterator[str]:
    for x in frames.instructions(code):
        is_outer = x.opname in ("STORE_DEREF", "DELETE_DEREF") and x.argval in code.co_freevars
        if is_outer or x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            yield f"{code.co_filename}:{x.positions and x.positions.lineno}: `{x.argval}`"
    for inner in code.co_consts:
        yield from _outer_assignments(inner) if isinstance(inner, CodeType) else ()


class Reads:
    """`fetch` gets a thing for the call at hand. `operand` gives the traced value for an array,
    or for a number that `varies`."""

    def __init__(
        self,
        fetch: Callable[[Key, Getter], Any],
        varies: Callable[[Key, Any], bool],
        operand: Callable[[Key, Getter, Any], Any],
    ) -> None:
        self.fetch, self.varies, self.operand = fetch, varies, operand
        self.expected: list[Expected] = []
        self._seen: dict[Key, Any] = {}
        self._containers = Effects({})

    def see(self, key: Key, get: Getter) -> Any:
        if key not in self._seen:
            self._seen[key] = self._stand_in(key, get, self.fetch(key, get))
        return self._seen[key]

    def refuse_changes(self) -> None:
        if name := self._containers.undo():
            raise TraceError(f"the function changes `{name}`, which its caller would not see")

    def _stand_in(self, key: Key, get: Getter, thing: Any) -> Any:
        is_number = isinstance(thing, _NUMBERS) and not isinstance(thing, bool | enum.Enum)
        if isinstance(thing, np.ndarray | Value) or framework_of(thing):
            return self.operand(key, get, thing)
        if is_number and self.varies(key, thing):
            return self.operand(key, get, thing)
        if is_number:
            self.expected.append(Expected(get, partial(_is_equal, thing), key))
            return thing
        if isinstance(thing, tuple | list | dict):
            return self._container(key, get, thing)
        if isinstance(thing, partial):
            self._expect_type(get, thing)
            names = "func", "args", "keywords"
            function, args, keywords = (self.member(key, get, name) for name in names)
            return partial(function, *args, **keywords)
        if isinstance(thing, MethodType) and not outside.is_library(thing):
            self._expect_type(get, thing)
            return partial(self.member(key, get, "__func__"), self.member(key, get, "__self__"))
        is_own = not outside.is_library(thing) and not isinstance(thing, (bool, *_FIXED))
        is_code = isinstance(thing, type | ModuleType) or inspect.isroutine(thing)
        if is_own and not is_code and not hasattr(thing, "py_func"):
            self._expect_type(get, thing)
            return _Object(self, key, get, thing)
        self.expected.append(Expected(get, partial(_is_equal, thing)))
        return self.constant(thing)

    def _expect_type(self, get: Getter, thing: Any) -> None:
        kind = type(thing)
        self.expected.append(Expected(get, lambda now: type(now) is kind))

    def member(self, key: Key, get: Getter, name: str) -> Any:
        return self.see((*key, name), lambda arguments: getattr(get(arguments), name))

    def _container(self, key: Key, get: Getter, thing: Any) -> Any:
        kind, places = type(thing), list(thing if isinstance(thing, dict) else range(len(thing)))
        if (
            kind in (list, tuple)
            and len(thing) > _MOST_ITEMS
            and all(isinstance(x, _NUMBERS) for x in thing)
        ):
            self.expected.append(Expected(get, partial(_is_equal, kind(thing))))
            copy = kind(thing)
        else:
            if isinstance(thing, dict):
                self.expected.append(Expected(get, lambda x: type(x) is kind and list(x) == places))
            else:
                self.expected.append(
                    Expected(get, lambda x: type(x) is kind and len(x) == len(places))
                )
            items = [
                self.see((*key, at), lambda arguments, at=at: get(arguments)[at])  # type: ignore[misc]
                for at in places
            ]
            make = getattr(kind, "_make", tuple if isinstance(thing, tuple) else list)
            copy = dict(zip(places, items, strict=True)) if isinstance(thing, dict) else make(items)
        self._containers.watch(copy, str(key[-1]), 0)
        return copy

    def constant(self, thing: Any) -> Any:
        """For a thing that is compiled in."""
        function = getattr(thing, "py_func", thing)  # of Numba's
        if isinstance(thing, ModuleType) and outside.is_library(thing):
            return _Library(self, thing)
        if outside.is_library(thing) or isinstance(function, (*_NUMBERS, *_FIXED)):
            return outside.stand_in(thing)
        if isinstance(function, FunctionType):
            return _Helper(self, thing, function)
        if isinstance(thing, type) and issubclass(thing, BaseException | enum.Enum):
            return thing
        return _Object(self, (id(thing),), lambda _: thing, thing)

    def traceable(self, function: Any) -> Any:
        """A copy of a function, which reads through this."""
        if not isinstance(function, FunctionType) or outside.is_library(function):
            return self.see((id(function), "itself"), lambda _: function)
        code = function.__code__
        for place in _outer_assignments(code):
            raise TraceError(f"{place} is not this function's own, so it cannot be assigned to")
        new = (staged if current().procedure else outlining.outlined)(
            code, code.co_filename
        ) or code
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        key, get = (id(function), function.__name__), lambda _: function
        copy = FunctionType(
            new,
            _Globals(self, function.__globals__),
            function.__name__,
            function.__defaults__ and self.member(key, get, "__defaults__"),
            tuple(self._cell(*pair) for pair in cells),
        )
        copy.__kwdefaults__ = function.__kwdefaults__ and self.member(key, get, "__kwdefaults__")
        return copy

    def _cell(self, name: str, cell: CellType) -> CellType:
        try:
            return CellType(self.see((id(cell), name), lambda _: cell.cell_contents))
        except ValueError:  # not assigned yet
            return CellType()


class _Globals(dict[str, Any]):
    def __init__(self, reads: Reads, original: dict[str, Any]) -> None:
        imported = {"__import__": lambda *args: reads.constant(builtins.__import__(*args))}
        super().__init__(outlining.GLOBALS, __builtins__=vars(builtins) | imported)
        self.update({name: original.get(name) for name in ("__name__", "__package__")})
        self[CONTROL], self._reads, self._original = control, reads, original

    def __missing__(self, name: str) -> Any:
        original = self._original
        if name in original:
            found = self._reads.see((id(original), name), lambda _: original[name])
        else:
            found = self._reads.constant(vars(builtins)[name])
        return python_calls.as_loaded(found, sys._getframe(1))


class _Library(Frozen):
    """A module whose members do not change."""

    def __init__(self, reads: Reads, module: ModuleType) -> None:
        vars(self).update(_reads=reads, _module=module)

    def __getattr__(self, name: str) -> Any:
        found = self._reads.constant(getattr(self._module, name))
        return python_calls.as_loaded(found, sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        raise TraceError(located(f"a compiled function cannot set {self._module.__name__}.{name}"))


class _TooDeep(TraceError):
    pass


class _Helper(Frozen):
    def __init__(self, reads: Reads, original: Any, function: FunctionType) -> None:
        self.stands_for, self._reads, self._function = original, reads, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        copy, procedure = self._reads.traceable(self._function), current().procedure
        run, inputs = partial(copy, *args, **kwargs), (*args, *kwargs.values())
        if procedure and copy.__code__ is not self._function.__code__:
            if len(procedure.joins) > _DEEPEST:
                raise _TooDeep(located(f"{copy.__name__} calls itself; write a loop"))
            try:
                return run()
            except _TooDeep as error:
                raise error.with_traceback(None) from None  # which would be of hundreds of frames
        if procedure:  # without its source, its branches can only become selects
            size, mark = len(procedure.block), procedure.mark()
            try:
                with procedure.attempt():
                    return run()
            except NeedsProcedure:
                del procedure.block[size:]
                procedure.forget(mark)
        return outlining.run_merged(run, inputs)


class _Object(Frozen):
    """Each attribute is read at each call."""

    def __init__(self, reads: Reads, key: Key, get: Getter, thing: Any) -> None:
        vars(self).update(_reads=reads, _key=key, _get=get, stands_for=thing)

    def __getattr__(self, name: str) -> Any:
        member = inspect.getattr_static(type(self.stands_for), name, None)
        if isinstance(member, property) and member.fget:
            return self._reads.constant(member.fget)(self)
        return self._reads.member(self._key, self._get, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (hasattr(self.stands_for, name) and getattr(self, name) is value):  # as `+=` ends
            raise TraceError(located(f"a compiled function cannot set the attribute `{name}`"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        thing = self.stands_for
        is_record = isinstance(thing, type) and (
            issubclass(thing, tuple) or dataclasses.is_dataclass(thing)
        )
        if is_record:
            return thing(*args, **kwargs)
        method = inspect.getattr_static(type(thing), "__call__", None)
        if not isinstance(method, FunctionType) or outside.is_library(method):
            outside.refuse_call(thing)
        return self._reads.constant(method)(self, *args, **kwargs)

    def _refuse(self, *_: Any) -> Any:
        kind = type(self.stands_for).__name__
        raise TraceError(located(f"only the attributes of this {kind} can be used; pass arrays"))

    __bool__ = __eq__ = __len__ = __iter__ = __getitem__ = __array__ = __format__ = _refuse
    __hash__ = Frozen.__hash__
