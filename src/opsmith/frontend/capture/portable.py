"""A trace's guards and objects as plain data, for another process.

No object of the user's is looked up by name, or rebuilt. Each gets a number and a description when
a guard first reaches it. The other process follows the same paths, and must find objects with the
same descriptions, which then take the same numbers. A description has whatever a trace may assume
of an object with no further guard, such as a function's code or a class's bases.

Only a library's own objects go by name, with its version. Anything else is `NotPortable`.
"""

import builtins
import dataclasses
import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, partial, reduce
from types import CodeType, FunctionType, GenericAlias, MethodType, ModuleType, UnionType
from typing import Any

import numpy as np

from opsmith.frontend import frames
from opsmith.frontend.capture import rules, structures, table
from opsmith.frontend.capture.constants import is_constant
from opsmith.frontend.capture.guards import ABSENT, Guard, Path, Test
from opsmith.frontend.capture.lookups import namespace_of
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.tracing.trace import Frozen
from opsmith.ir.constants import frozen

_LITERALS = frozenset((type(None), type(...), bool, int, str, bytes))
_NUMBERS = float, complex
# Their version stands for the code of theirs that runs untraced.
_LIBRARIES = sys.stdlib_module_names | {"opsmith", "numpy", "scipy", "ml_dtypes", "torch", "numba"}
# Of the objects that do not know their names.
_OTHER_HOMES = "types", "numpy", "opsmith", "scipy.special", "torch", "torch.nn.functional"
_CODE_FIELDS = """co_code co_consts co_names co_varnames co_freevars co_cellvars co_flags
    co_argcount co_posonlyargcount co_kwonlyargcount co_exceptiontable co_filename co_qualname
    co_name co_firstlineno co_linetable""".split()
_CACHED_MEMBERS = frozenset(("__slotnames__", "__annotations__", "__annotations_cache__"))

# For classes of ours that a body may hold, what gives all that an instance's calls depend on.
# None stands for one that opsmith defines.
DEFINITIONS: dict[type, Callable[[Any], Any]] = {}


class NotPortable(Exception):
    """It cannot be stored faithfully, or this process has something else in its place."""


def digest(description: Any) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()


@cache
def _release(module: str) -> tuple[Any, ...]:
    """The module's file counts too, since a user's own may have a library's name."""
    file, version = _named(module, "__file__"), _named(module.partition(".")[0], "__version__")
    status = os.stat(file) if isinstance(file, str) and os.path.exists(file) else None
    return version is ABSENT or str(version), status and (status.st_size, status.st_mtime_ns)


def _named(module: str, name: str) -> Any:
    """It imports nothing."""
    if module.partition(".")[0] not in _LIBRARIES:
        raise NotPortable(module)
    found = reduce(
        lambda at, part: getattr(at, "__dict__", {}).get(part, ABSENT),
        name.split("."),
        sys.modules.get(module),
    )
    return found.__func__ if isinstance(found, classmethod | staticmethod) else found


def _name_of(thing: Any) -> tuple[str, str]:
    """Its module and its name there, if it is a library's."""
    owner, home, *names = (
        getattr(thing, x, None) for x in ("__objclass__", "__module__", "__qualname__", "__name__")
    )
    if isinstance(owner, type):
        home, outer = _name_of(owner)
        names = [f"{outer}.{names[1]}"]
    for own in names if isinstance(home, str) else ():
        if isinstance(own, str) and _named(str(home), own) is thing:
            return str(home), own
    for module in filter(sys.modules.get, _OTHER_HOMES):
        for name, member in list(vars(sys.modules[module]).items()):
            if member is thing:
                return module, name
    raise NotPortable(type(thing).__name__)


def _is_our_record(thing: Any) -> bool:
    """Whether it is an instance of ours that is no more than its attributes."""
    cls = type(thing)
    return cls.__module__.startswith("opsmith.") and structures.native_base(cls) is object


def _bits(number: Any) -> tuple[str, bytes]:
    array = np.asarray(number)
    if array.dtype.hasobject:
        raise NotPortable("an object")
    return str(array.dtype), array.tobytes()


def _content(array: Any) -> Any:
    if type(array) is not np.ndarray or array.dtype.hasobject:
        raise NotPortable(type(array).__name__)
    memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return repr(array.dtype), array.shape, hashlib.sha256(memory.data).digest()


def _code_digest(code: CodeType) -> str:
    def described(x: Any) -> Any:
        if isinstance(x, frozenset):
            return sorted(map(ascii, map(described, x)))
        if isinstance(x, CodeType):
            return [described(getattr(x, name)) for name in _CODE_FIELDS]
        return tuple(map(described, x)) if isinstance(x, tuple) else x

    return digest(described(code))


class Objects:
    """The objects that have numbers so far. Both processes must make the same calls in order."""

    def __init__(self, things: Sequence[Any] = (ABSENT, vars(builtins))) -> None:
        self._things = list(things)
        self._numbers = {id(thing): k for k, thing in enumerate(self._things)}
        self._shared: list[Any] = []  # paths and records of ours, each of which is stored once
        self._places: dict[Any, int] = {}

    def copy(self) -> "Objects":
        return Objects(self._things)

    def _number(self, thing: Any) -> int:
        """For an object whose contents only guards reach."""
        if (found := self._numbers.setdefault(id(thing), len(self._things))) == len(self._things):
            self._things.append(thing)
        return found

    # Descriptions, which are only compared.

    def described(self, thing: Any) -> Any:
        """By value, as far as it has one."""
        cls = type(thing)
        if cls in _LITERALS:
            return ("bool", thing) if cls is bool else thing
        if cls is CodeType:
            return "code", _code_digest(thing)
        if cls in (list, dict):
            number, parts = self._number(thing), thing.items() if cls is dict else thing
            return cls.__name__, number, *map(self.described, parts)
        if isinstance(thing, tuple):
            return "tuple", cls is tuple or self.identified(cls), *map(self.described, thing)
        if cls is inspect.Signature:
            own = [(x.name, int(x.kind), x.default) for x in thing.parameters.values()]
            return self.described(tuple(own))
        if kind_of(cls) is Kind.CONSTANT:
            return self._constant(thing)
        if _is_our_record(thing) and not isinstance(thing, Frozen):
            return "record", cls.__qualname__, self.described(tuple(sorted(vars(thing).items())))
        return self.identified(thing)

    def _constant(self, thing: Any) -> Any:
        if isinstance(thing, (*_NUMBERS, np.generic)):
            return self.identified(type(thing)), _bits(thing)
        if isinstance(thing, GenericAlias | UnionType) or " at 0x" in (text := repr(thing)):
            raise NotPortable(type(thing).__name__)
        return self.identified(type(thing)), text

    def identified(self, thing: Any) -> Any:
        """For an object that is guarded by its identity."""
        if type(thing) in _LITERALS or type(thing) is CodeType:
            return self.described(thing)
        if id(thing) in self._numbers:
            return "same", self._numbers[id(thing)]
        self._number(thing)
        cls, kind = type(thing), kind_of(type(thing))
        if (seen := table.translated(thing)) is not thing:  # as a function that Numba decorated is
            return "translated", self.identified(seen)
        if isinstance(thing, ModuleType):
            return "module", thing.__name__, self.identified(cls), self._number(vars(thing))
        if isinstance(thing, type):
            return self._class(thing)
        if table.is_listed(thing) or frames.is_ours(thing) or hasattr(cls, "__objclass__"):
            return self._by_name(thing)
        if cls is FunctionType:
            return self._function(thing)
        defined = (DEFINITIONS[x](thing) for x in cls.__mro__ if x in DEFINITIONS)
        if (definition := next(defined, None)) is not None:
            if any(
                name[0] != "_" and name not in ("py_func", "functional") for name in vars(thing)
            ):
                raise NotPortable("an attribute that no guard reaches")
            return self.identified(cls), self.described(definition)
        if kind is Kind.ARRAY and is_constant(thing):
            return "constant", _content(thing)
        is_read_by_guards = kind in (None, Kind.CONTAINER, Kind.SINK) or cls is ContextVar
        if not is_read_by_guards or table.handler_of(thing) not in (None, rules.recalled):
            return self._by_name(thing)
        base: Any = structures.native_base(cls)
        own = base.__getnewargs__(thing) if base in (int, str, bytes, *_NUMBERS) else ()
        return "object", self.identified(cls), self.described(own)

    def _by_name(self, thing: Any) -> Any:
        module, name = _name_of(thing)
        return "named", module, name, _release(module), self.identified(type(thing))

    def _class(self, cls: type) -> Any:
        name = cls.__module__, cls.__qualname__, cls.__name__
        is_untraced = kind_of(cls) or table.is_listed(cls)
        release = _release(cls.__module__) if is_untraced else None
        if not structures.is_mutable_class(cls):
            return "class", *name, release
        # The hooks ask some things of a class directly, such as whether it has `__set__`.
        own = vars(cls).items()
        members = sorted((str(k), type(x).__name__) for k, x in own if k not in _CACHED_MEMBERS)
        return (
            *("class", *name, release, self._number(namespace_of(cls).key), digest(members)),
            *map(self.identified, (type(cls), *cls.__mro__[1:])),
        )

    def _function(self, function: Any) -> Any:
        scope, cells = function.__globals__, function.__closure__ or ()
        names = function.__name__, scope.get("__name__"), scope.get("__package__")
        return (
            *("function", _code_digest(function.__code__), self.described(names)),
            *map(self._number, (scope, function.__builtins__, *cells)),
            self.described(tuple((function.__kwdefaults__ or {}).items())),
        )

    # Objects that the other process needs.

    def encoded(self, thing: Any) -> Any:
        """Plain data, from which `decoded` makes its like."""
        cls = type(thing)
        if cls in _LITERALS or cls in _NUMBERS:
            return thing
        if id(thing) in self._numbers and not isinstance(thing, tuple):
            return "same", self._numbers[id(thing)]
        if _is_our_record(thing) and "__reduce__" in vars(cls) and not isinstance(thing, Frozen):
            function, args = thing.__reduce__()
            return self._call(function, *args)
        if cls is Path or (_is_our_record(thing) and dataclasses.is_dataclass(thing)):
            return self._once(thing)
        if cls is partial and not thing.keywords:
            return self._call(partial, thing.func, *thing.args)
        if cls is range:
            return self._call(range, thing.start, thing.stop, thing.step)
        if cls.__base__ is int and cls.__module__.startswith("opsmith."):
            return self._call(cls, int(thing))
        if isinstance(thing, np.dtype) and thing.isbuiltin:
            return self._call(np.dtype, thing.name)
        if isinstance(thing, np.dtype) and not thing.hasobject:
            return self._call(_dtype, pickle.dumps(thing))
        if isinstance(thing, np.number | np.bool_):
            return self._call(_scalar, *_bits(thing))
        if cls in _COLLECTIONS.values():
            return cls.__name__, *map(self.encoded, thing)
        if isinstance(thing, tuple) and cls.__module__.startswith("opsmith."):  # a NamedTuple
            return self._call(cls, *thing)
        if isinstance(thing, BaseException | slice | dict | tuple):
            like = structures.outline(thing)
            assert like
            return self._call(_built, tuple(like), structures.parts(thing))
        if isinstance(thing, type) and "_made_by" in vars(thing):  # a class of errors that we made
            return self._call(*vars(thing)["_made_by"])
        if cls is MethodType and thing.__name__ == "_make":  # of a NamedTuple
            return self._call(getattr, thing.__self__, "_make")
        return self._reference(thing)

    def _call(self, *call: Any) -> Any:
        return "call", *map(self.encoded, call)

    def _reference(self, thing: Any) -> Any:
        """For one whose identity counts."""
        if type(thing) in _LITERALS or isinstance(thing, tuple):  # whose identity does not
            return self.encoded(thing)
        if id(thing) in self._numbers:
            return "same", self._numbers[id(thing)]
        # An `import` in a body gives a module that no guard has reached.
        name = thing.get("__name__") if type(thing) is dict else getattr(thing, "__name__", None)
        module = sys.modules.get(name) if isinstance(name, str) else None
        if module and (module is thing or vars(module) is thing):
            return "module", name, module is thing, self.identified(module)
        home, name = _name_of(thing)
        if home.startswith("opsmith."):  # an entry is for one installation, which describes it
            return "ours", home, name
        return "named", home, name, _release(home), self.identified(thing)

    def _once(self, thing: Any) -> Any:
        key = thing if type(thing) is Path else id(thing)
        if key in self._places:
            return "shared", self._places[key]
        data: tuple[Any, ...]
        if type(thing) is not Path:
            fields = (getattr(thing, x.name) for x in dataclasses.fields(thing))
            data = "record", self._call(type(thing), *fields)
        elif thing.parent is None:
            data = "root", self._reference(thing.key), thing.name
        else:
            data = "path", self.encoded(thing.parent), self.encoded(thing.last_step())
        self._places[key] = len(self._shared)
        self._shared.append(thing)
        return data

    def decoded(self, data: Any) -> Any:
        if type(data) is not tuple:
            return data
        found: Any
        match data:
            case "same", number:
                return self._things[number]
            case "shared", place:
                return self._shared[place]
            case "tuple" | "list" | "set" | "frozenset" as kind, *items:
                return _COLLECTIONS[kind](map(self.decoded, items))
            case "call", *call:
                function, *args = map(self.decoded, call)
                return function(*args)
            case "ours", module, name:
                self._expect((found := _named(module, name)) is ABSENT, False)
                return found
            case "module", name, is_module, description:
                self._expect(self.identified(found := sys.modules.get(name)), description)
                return found if is_module else vars(found)
            case "named", module, name, release, description:
                found = _named(module, name)
                self._expect((_release(module), self.identified(found)), (release, description))
                return found
            case "record", call:
                found = self.decoded(call)
            case "root", thing, name:
                found = Path.root(self.decoded(thing), name)
            case _, parent, step:
                found = self.decoded(parent).then(*self.decoded(step))
        self._shared.append(found)
        return found

    @staticmethod
    def _expect(found: Any, stored: Any) -> None:
        if found != stored:
            raise NotPortable("it has changed")

    # Guards.

    def _tested(self, test: Test, value: Any) -> Any:
        if test is Test.CONTENT:
            return _content(value)
        return self.described(value) if test is Test.EQUALS else self.identified(value)

    def stored(self, guards: Iterable[Guard]) -> list[Any]:
        found = []
        for path, test, value in guards:
            own, is_pair = self.encoded(path), test in (Test.ALIAS, Test.NO_ALIAS)
            found.append(
                (own, int(test), self.encoded(value) if is_pair else self._tested(test, value))
            )
        return found

    def guards(self, stored: list[Any], arguments: Sequence[Any]) -> Iterator[Guard]:
        """The same guards on this process's objects, if they hold for this call."""
        for own, number, wanted in stored:
            path, test = self.decoded(own), Test(number)
            found = path.fetch(arguments)
            if test in (Test.ALIAS, Test.NO_ALIAS):
                value = self.decoded(wanted)
                self._expect(found is value.fetch(arguments), test is Test.ALIAS)
            else:
                value = type(found) if test in (Test.TYPE, Test.OPERAND) else found
                value = None if test is Test.OPERAND and wanted is None else value
                self._expect(self._tested(test, value), wanted)
            yield Guard(path, test, frozen(value) if test is Test.CONTENT else value)


_COLLECTIONS: dict[str, Any] = {x.__name__: x for x in (tuple, list, set, frozenset)}


def _dtype(pickled: bytes) -> Any:
    return pickle.loads(pickled)


def _scalar(dtype: str, bits: bytes) -> Any:
    return np.frombuffer(bits, dtype)[0]


def _built(like: tuple[Any, ...], parts: Sequence[Any]) -> Any:
    return structures.build(structures.Outline(*like), parts)
