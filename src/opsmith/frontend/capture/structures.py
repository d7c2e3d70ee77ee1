"""Takes containers, objects and exceptions apart, and builds others like them. None of their own
Python code runs, so this is the same in a trace and in a call."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any, NamedTuple

from opsmith.frontend.tracing.trace import Frozen

_IMMUTABLE_TYPE = 1 << 8
_SEQUENCES = (tuple, list, deque, bytearray)
_MAPPINGS = (dict, OrderedDict, defaultdict)
_SETS = (set, frozenset)
_OBJECTS = (object, SimpleNamespace)
BASES = (*_SEQUENCES, *_MAPPINGS, *_SETS, *_OBJECTS)


class Outline(NamedTuple):
    """All of a structure but its parts, which are its items and then its attributes."""

    cls: type
    base: Any  # the built-in class that holds the items
    keys: tuple[Any, ...] = ()  # of a dict or a set
    names: tuple[str, ...] = ()  # of the attributes
    setting: Any = None  # a deque's limit, or a defaultdict's factory


def is_mutable_class(cls: type) -> bool:
    return not cls.__flags__ & _IMMUTABLE_TYPE


def native_base(cls: type) -> type:
    """The first of its classes that is not written in Python."""
    return next(
        x
        for x in cls.__mro__
        if not is_mutable_class(x) or isinstance(vars(x).get("__new__"), BuiltinFunctionType)
    )


def is_plain_tuple(cls: Any) -> bool:
    """Whether it is no more than its items, as a named tuple is."""
    is_bare = issubclass(cls, tuple) and native_base(cls) is tuple and not cls.__dictoffset__
    return is_bare and cls.__getitem__ is tuple.__getitem__ and cls.__len__ is tuple.__len__


def _attributes(thing: Any) -> dict[str, Any]:
    state = object.__getstate__(thing)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}


def outline(thing: Any) -> Outline | None:
    """None for what has no parts, or has state that we cannot see."""
    if (cls := type(thing)) in (tuple, list, slice):
        return Outline(cls, cls)
    base: Any = native_base(cls)
    if issubclass(base, tuple) and base is not tuple:  # such as a result of `torch.max`
        return Outline(cls, base)
    if (
        cls is object
        or issubclass(cls, Frozen)
        or not (base in BASES or isinstance(thing, BaseException))
    ):
        return None
    keys = tuple(base.__iter__(thing)) if base in (*_MAPPINGS, *_SETS) else ()
    setting = (
        thing.maxlen if base is deque else thing.default_factory if base is defaultdict else None
    )
    return Outline(cls, base, keys, tuple(_attributes(thing)), setting)


def parts(thing: Any) -> tuple[Any, ...]:
    if (cls := type(thing)) in (tuple, list):
        return tuple(thing)
    if cls is slice:
        return thing.start, thing.stop, thing.step
    base: Any = native_base(cls)
    own: Any = thing.args if isinstance(thing, BaseException) else ()
    own = base.values(thing) if base in _MAPPINGS else own
    if issubclass(base, _SEQUENCES):
        own = base.__iter__(thing)
    return *own, *(
        () if issubclass(base, tuple) and base is not tuple else _attributes(thing).values()
    )


def build(like: Outline, given: Sequence[Any]) -> Any:
    cls, base = like[:2]
    if cls is base and issubclass(cls, tuple | list | slice):
        return slice(*given) if cls is slice else cls(given)
    if base is tuple and not like.names:
        return tuple.__new__(cls, given)
    own = given[: len(given) - len(like.names)]
    if base in (tuple, frozenset):
        thing = base.__new__(cls, own or like.keys)
    elif issubclass(base, BaseException):
        base.__init__(thing := base.__new__(cls, *own), *own)
    else:
        thing = base.__new__(cls)
        content: tuple[Any, ...] = (own or like.keys,) * (base not in (*_OBJECTS, *_MAPPINGS))
        base.__init__(thing, *content, *[like.setting] * (base in (deque, defaultdict)))
        for key, value in zip(like.keys, own, strict=False):
            base.__setitem__(thing, key, value)
    for name, value in zip(like.names, given[len(own) :], strict=True):
        if name in getattr(cls, "__slotnames__", ()):
            object.__setattr__(thing, name, value)
        else:
            object.__getattribute__(thing, "__dict__")[name] = value
    return thing


def remade(thing: Any) -> Any:
    like = outline(thing)
    assert like
    return build(like, parts(thing))


def is_collection(thing: Any) -> bool:
    """Whether its parts are mainly items."""
    return isinstance(thing, (*_SEQUENCES, dict, *_SETS, slice))


def with_leaves(thing: Any, change: Callable[[Any], Any]) -> Any:
    """The same collections, of other things. One in which nothing changes is not copied."""
    if not is_collection(thing) or not (like := outline(thing)):
        return change(thing)
    return with_parts(thing, like, lambda part: with_leaves(part, change))


def with_parts(thing: Any, like: Outline, change: Callable[[Any], Any]) -> Any:
    """A structure like it, of other parts. If none of them changes, it is not copied."""
    old = parts(thing)
    new = [change(part) for part in old]
    return thing if all(a is b for a, b in zip(old, new, strict=True)) else build(like, new)


def leaves(thing: Any) -> Iterator[Any]:
    if is_collection(thing) and outline(thing):
        for part in parts(thing):
            yield from leaves(part)
    else:
        yield thing
