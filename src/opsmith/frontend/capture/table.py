"""Looks callables and classes up in the table that `known.py` fills. Both go by identity."""

import sys
import threading
from collections.abc import Callable, Iterable
from enum import Enum, auto
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opsmith.frontend import frames
from opsmith.frontend.registry import is_loaded
from opsmith.frontend.tracing.trace import Frozen
from opsmith.frontend.tracing.value import Value

# Gives the result of a call in a body. A method comes unbound, with its object first.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Kind(Enum):
    """What the instances of a class are. One that has no kind is an object, whose attributes are
    read one by one and whose methods are traced."""

    CONSTANT = auto()  # immutable, and guarded by its value
    FIXED = auto()  # immutable, and guarded by its identity
    CONTAINER = auto()
    ARRAY = auto()
    LIBRARY = auto()  # a numerical library's object, such as a sparse matrix, with pure methods
    RANDOM = auto()  # a source of random numbers
    MODE = auto()  # a context manager, whose setting holds while the body is traced
    SINK = auto()  # a logger or a stream
    LOCK = auto()
    OURS = auto()


SIMPLE = frozenset((int, float, complex, bool, str, bytes, range, type(None), type(...), Value))
_callables: dict[int, tuple[Any, Handler]] = {}
_instances: dict[type, Handler] = {}
_kinds: dict[type, Kind] = {}
_translations: dict[type, Callable[[Any], Any]] = {}
_substitutes: dict[int, tuple[Any, Any]] = {}
_families: dict[type, Kind] = {}
# These have many entries, all for their own objects, which wait until a body meets one of those.
_LARGE = "scipy", "pandas"
_loaders: dict[str, dict[str, list[Callable[[ModuleType], None]]]] = {x: {} for x in ("", *_LARGE)}
_shortcuts: set[tuple[str, str]] = set()
_loading = threading.RLock()
METHODS: dict[Any, Handler] = {}  # by a Kind, a built-in class, or such a class and a name


def functions(handler: Handler, *things: Any) -> None:
    """A later entry takes the place of an earlier one."""
    _callables.update((id(thing), (thing, handler)) for thing in things)


def unless_listed(handler: Handler, *things: Any) -> None:
    """For a whole module's functions, of which some may be another's that it passes on."""
    functions(handler, *(thing for thing in things if id(thing) not in _callables))


def members(owner: Any, names: str | Iterable[str]) -> list[Any]:
    """Those that this version of it has."""
    listed = names.split() if isinstance(names, str) else names
    return [getattr(owner, name) for name in listed if hasattr(owner, name)]


def instances(handler: Handler, *classes: type) -> None:
    """For calls of their instances, and of their subclasses'."""
    _instances.update(dict.fromkeys(classes, handler))


def classes(kind: Kind, *listed: type, subclasses: bool = False) -> None:
    (_families if subclasses else _kinds).update(dict.fromkeys(listed, kind))


def translations(translate: Callable[[Any], Any], *listed: type) -> None:
    """A body gets an object of ours in place of each instance of these, or of their subclasses."""
    _translations.update(dict.fromkeys(listed, translate))


def substitute(theirs: Any, ours: Any) -> None:
    """Likewise for one object."""
    _substitutes[id(theirs)] = theirs, ours


def translated(thing: Any) -> Any:
    _load(())
    if id(thing) in _substitutes:
        return _substitutes[id(thing)][1]
    found = (_translations[x] for x in type(thing).__mro__ if x in _translations)
    return next(found, lambda same: same)(thing)


def traced_as_written(*listed: Callable[..., Any]) -> None:
    """Functions of ours that are traced as a user's are, so that their loops become statements."""
    frames.TRACED.update(x.__code__ for x in listed)


def all_traced_as_written(module: ModuleType) -> None:
    """Likewise for the functions that it defines, and the methods of its classes."""
    own = [x for x in vars(module).values() if getattr(x, "__module__", None) == module.__name__]
    own += (x for cls in own if isinstance(cls, type) for x in vars(cls).values())
    traced_as_written(*(x for x in own if isinstance(x, FunctionType)))


def shortcuts(*listed: Callable[..., Any]) -> None:
    """Python functions in which `is` only picks a quicker way to the same numbers."""
    _shortcuts.update((x.__module__, x.__qualname__) for x in listed)


def is_shortcut(frame: FrameType) -> bool:
    """Rewriting has moved each branch of a function into a local one."""
    function = frame.f_code.co_qualname.partition(".<locals>")[0]
    return (frame.f_globals.get("__name__"), function) in _shortcuts


def when_imported(*names: str) -> Callable[[Callable[[ModuleType], None]], None]:
    """A library's entries wait until somebody else has imported it."""

    def add(loader: Callable[[ModuleType], None]) -> None:
        for name in names:
            package = name.partition(".")[0]
            _loaders[package * (package in _LARGE)].setdefault(name, []).append(loader)

    return add


def _load(modules: Iterable[Any]) -> None:
    """The entries that may have an object of one of these modules."""
    for package in {"", *(str(module).partition(".")[0] for module in modules)} & _loaders.keys():
        if sys.modules.keys() & (waiting := _loaders[package]).keys():
            with _loading:
                for name in [name for name in waiting if is_loaded(name)]:
                    for loader in waiting.get(name, ()):
                        loader(sys.modules[name])
                    waiting.pop(name, None)


def handler_of(function: Any) -> Handler | None:
    if id(function) not in _callables:
        if isinstance(function, FunctionType | type):
            _load([function.__module__])
        else:  # a wrapper or a native function may not say whose it is
            _load(_LARGE * (callable(function) and not isinstance(function, np.ufunc | Frozen)))
    if found := _callables.get(id(function)):
        return found[1]
    return next((_instances[x] for x in type(function).__mro__ if x in _instances), None)


def is_listed(function: Any) -> bool:
    """Itself, and not by its class."""
    return handler_of(function) is not None and id(function) in _callables


def kind_of(cls: type) -> Kind | None:
    if cls not in _kinds:
        _load(x.__module__ for x in cls.__mro__)
    return _kinds.get(cls) or next((_families[x] for x in cls.__mro__ if x in _families), None)
