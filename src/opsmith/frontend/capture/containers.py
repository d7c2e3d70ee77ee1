"""The methods of lists, dicts, sets and their kin, and the functions that only move their items."""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any, TypeGuard

from opsmith.errors import eager
from opsmith.frontend import frames
from opsmith.frontend.array import tables
from opsmith.frontend.capture import (
    calls,
    items,
    iteration,
    lookups,
    members,
    natives,
    protocols,
    special_methods,
    structures,
)
from opsmith.frontend.capture.encoded import Encoded
from opsmith.frontend.capture.guards import ABSENT, Path
from opsmith.frontend.capture.standins import Container, Flat, StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.stores import WHOLE
from opsmith.frontend.capture.table import Handler, Kind, kind_of
from opsmith.frontend.staging import control
from opsmith.frontend.staging.lessons import or_in_memory
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value, as_dim, from_dim
from opsmith.ir import sizes


class Ordered:
    """A key for sorting, whose comparisons are traced."""

    def __init__(self, key: Any, thing: Any) -> None:
        self.thing = thing if key is None else calls.call(key, thing)

    def __lt__(self, other: "Ordered") -> bool:
        return special_methods.truth(protocols.compare("lt", self.thing, other.thing))


def _function(result: Callable[[Any], Any], thing: Any) -> Any:
    return result if thing is None else natives.Callback(thing, result)


def _same(thing: Any) -> Any:
    return thing


# What a function does with an argument, and so what it must be given.
_USES: dict[str, Callable[[Any], Any]] = {
    ".": _same,  # holds it, or passes it on
    "P": lambda x: natives.fixed(natives.plain(x)),  # looks at it
    "K": lambda x: items.key_of(x),  # hashes it
    "I": lambda x: iteration.iterated(x),  # goes over it
    "V": lambda x: map(natives.plain, iteration.iterated(x)),  # looks at its items
    "B": lambda x: map(special_methods.truth, iteration.iterated(x)),  # tests its items
    "H": lambda x: items.keys_in(x),  # hashes its items
    "N": lambda x: map(iteration.iterated, iteration.iterated(x)),  # goes over its items
    "M": lambda x: items.as_dict(x),
    "F": lambda x: x if x is None else _function(_same, x),  # calls it
    "T": lambda x: _function(special_methods.truth, x),  # tests its result
    "G": lambda x: _function(natives.plain, x),  # looks at its result
}


def converted(uses: str, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """`uses` has a letter of `_USES` for each argument, of which the last repeats, and then any
    `name=LETTER`. Other keywords are only held."""
    letters, *named = uses.split()
    by_name = dict(x.split("=") for x in named)
    own = [_USES[letters[min(k, len(letters) - 1)]](x) for k, x in enumerate(args)]
    return own, {name: _USES[by_name.get(name, ".")](x) for name, x in kwargs.items()}


def mover(uses: str) -> Handler:
    return lambda function, args, kwargs: natives.as_it_is(function, *converted(uses, args, kwargs))


_OF_SEQUENCES = {
    **dict.fromkeys(("append", "appendleft"), "."),
    **dict.fromkeys(("extend", "extendleft", "__iadd__"), "I"),
    **{"insert": "P.", "__init__": "IP iterable=I maxlen=P", "__setitem__": "P."},
}
_OF_MAPPINGS = {
    **dict.fromkeys(("pop", "__setitem__", "__delitem__", "move_to_end"), "K."),
    **dict.fromkeys(("update", "__init__", "__ior__", "__or__", "__ror__"), "M"),
    "fromkeys": "H.",
}
_OF_SETS = dict.fromkeys(("add", "discard", "remove"), "K")
_APPENDING = frozenset(
    "append appendleft extend extendleft insert add discard update clear reverse rotate".split()
)
_CHANGING = _APPENDING | frozenset(
    """pop popleft popitem remove sort move_to_end difference_update intersection_update
    symmetric_difference_update __init__ __setitem__ __delitem__ __iadd__ __imul__ __ior__ __iand__
    __isub__ __ixor__""".split()
)
_MOVING = frozenset(
    "copy __copy__ keys values items __iter__ __reversed__ __add__ __mul__ __rmul__".split()
)


def _uses(owner: Any, name: str) -> str:
    cls = owner if isinstance(owner, type) else type(owner)
    if issubclass(cls, defaultdict) and name == "__init__":
        return ".M"
    if issubclass(cls, dict):
        return _OF_MAPPINGS.get(name, "P")
    if issubclass(cls, set | frozenset):
        return _OF_SETS.get(name, "P" if name.startswith("__") and name[2] != "i" else "H")
    return "." if name == "__add__" else _OF_SEQUENCES.get(name, "P")


def method(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    trace, name, (owner, *rest) = current(), function.__name__, args
    path = None if isinstance(owner, type) else trace.reads.path_of(owner)
    if name in ("__iter__", "pop"):
        trace.reads.note_order(owner)
    if name in ("__ior__", "__iand__", "__isub__", "__ixor__") and isinstance(owner, set):
        rest = [set(items.keys_in(*rest))]
    else:
        rest, kwargs = converted(_uses(owner, name), rest, kwargs)
    if name not in _CHANGING:
        own = owner if isinstance(owner, type) else natives.opened(owner)
        if not isinstance(own, type | type(owner)):  # the copy of a view is a list or a dict
            function = getattr(type(own), name, function)
        is_moving = name in _MOVING or name in _OF_MAPPINGS or isinstance(own, set | frozenset)
        run = partial(
            natives.as_it_is, function, (own if is_moving else natives.plain(own), *rest), kwargs
        )
        is_copy = name == "copy" and type(own) in (list, dict, set)
        return FUNCTIONS["made"](type(own), run) if is_copy else run()
    if path is None:
        trace.effects.touch(owner)
        return natives.as_it_is(function, (owner, *rest), kwargs)
    if name == "discard" and not contains(type(owner).__contains__, (owner, *rest), {}):
        return None
    if name in ("sort", "__init__") or (isinstance(owner, set) and name == "pop"):
        raise refusal(f"`{name}` changes the captured `{path}` in a way that cannot be compiled")
    own = [list(x) if hasattr(x, "__next__") else x for x in rest]
    change = partial(function, **kwargs) if kwargs else function
    if isinstance(owner, dict) and name in ("pop", "__delitem__") and own and _is_new(path, own[0]):
        found = trace.stores.read(path, own[0], path.item(own[0]))
        trace.stores.store(path, own[0], path.item(own[0]), ABSENT, False, change, owner, *own)
        return found if name == "pop" else None
    found = owner if name == "__iadd__" else None
    if not (name in ("append", "add") or (trace.procedure and name in _APPENDING | {"__iadd__"})):
        trial = structures.remade(natives.opened(owner))
        found = frames.on_behalf(change, trial, *own)
        found = owner if found is trial else trace.effects.born(found)
    trace.stores.store(path, WHOLE, path, None, False, change, owner, *own)
    return found


def _is_new(path: Path, key: Any) -> bool:
    """Whether the body has added this key to a captured dict. Removing it needs no other item."""
    trace = current()
    return (
        trace.stores.contents.get((path, key), ABSENT) is not ABSENT
        and not trace.stores.has_moved(path)
        and trace.reads.fixed(path.item(key).apply(type)) is ABSENT
    )


def _length(function: Any, path: Path) -> int:
    if current().stores.is_changed(path):
        return function(current().stores.opened(path))  # type: ignore[no-any-return]
    current().stores.note_read(path)
    return current().reads.fixed(path.apply(function))  # type: ignore[no-any-return]


def length(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    path = current().reads.path_of(args[0])
    return _length(function, path) if path else function(*args)


def _look_up(owner: Any, key: Any) -> Any:
    """In a dict, or ABSENT."""
    trace, key = current(), items.key_of(key)
    if (path := trace.reads.path_of(owner)) is None:
        return frames.on_behalf(
            dict.get if isinstance(owner, dict) else type(owner).get, owner, key, ABSENT
        )
    frames.on_behalf(hash, key)
    return trace.stores.read(path, key, path.item(key))


def _is_run_time(key: Any) -> TypeGuard[Value]:
    return isinstance(key, Value) and not (key.ndim or key.place) and tables.is_run_time(key)


def get(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner, key, default = [*args, *kwargs.values(), None][:3]
    if (
        _is_run_time(key)
        and (found := tables.entry(natives.plain(owner), key, default)) is not None
    ):
        return found
    return default if (found := _look_up(owner, key)) is ABSENT else found


def set_default(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner, key, default = (*args, *kwargs.values(), None)[:3]
    if (found := _look_up(owner, key)) is not ABSENT:
        return found
    store_item(False, default, owner, key)
    return default


def of_mapping(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`owner[key]`."""
    owner, key = args
    has_fallback = lookups.class_member(type(owner), "__missing__") is not ABSENT
    if _is_run_time(key) and not has_fallback:
        if (found := tables.entry(natives.plain(owner), key)) is not None:
            return found
    if (found := _look_up(owner, key)) is not ABSENT:
        return found
    if not has_fallback:
        return frames.on_behalf(operator.getitem, {}, items.key_of(key))  # which raises
    return special_methods.special(owner, "__missing__", key)


def missing(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of a defaultdict."""
    owner, key = args
    if (factory := lookups.field(owner, "default_factory")) is None:
        return frames.on_behalf(operator.getitem, {}, items.key_of(key))
    store_item(False, found := calls.call(factory), owner, key)
    return found


def _position(owner: list[Any], path: Path, key: int) -> int:
    """Guards that a captured list is long enough."""
    if key >= 0:
        return key
    has_moved = current().stores.has_moved(path)
    count = (
        len(natives.opened(owner)) if has_moved else current().reads.fixed(path.apply(list.__len__))
    )
    return key if key < -count else key + count


def _must_pick(key: Value) -> bool:
    """A short loop's counter is better served by unrolling."""
    is_few = key.is_size and max(map(abs, sizes.bounds(as_dim(key)))) < control.FEW_TRIPS
    return current().records_statements and key.type.is_integer and not is_few


def _picked(things: tuple[Any, ...], key: Value) -> Any:
    if not things:
        return frames.on_behalf(operator.getitem, things, 0)  # which raises
    at = from_dim(
        current().staged().checked_index(key, len(things), "a tuple's index is out of range")
    )

    def among(low: int, high: int) -> Any:
        middle = (low + high) // 2
        if middle == low:
            return things[low]
        return control.branch(
            at < middle, partial(among, low, middle), partial(among, middle, high)
        )

    return among(0, len(things))


def of_sequence(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`owner[key]`."""
    trace, (owner, key) = current(), args
    key = items.as_index(key)
    if _is_run_time(key) and (found := tables.element(natives.plain(owner, True), key)) is not None:
        return found
    if _is_run_time(key) and isinstance(owner, tuple) and _must_pick(key):
        return _picked(owner, key)
    key, path = natives.fixed(key), trace.reads.path_of(owner)
    if (
        path
        and isinstance(owner, list)
        and type(key) is int
        and (at := _position(owner, path, key)) >= 0
    ):
        if (found := trace.stores.read(path, at, path.item(at))) is not ABSENT:
            return found
    run = partial(natives.as_it_is, function, (natives.opened(owner), key), {})
    return FUNCTIONS["made"](list, run) if type(owner) is list and type(key) is slice else run()


def store(function: Any, args: Any, kwargs: dict[str, Any], is_update: bool = False) -> Any:
    """`owner[key] = value`."""
    trace, (owner, key, value) = current(), args
    if isinstance(key, slice):
        value = list(iteration.iterated(value))
    path = trace.reads.path_of(owner)
    if path is None or not isinstance(owner, list | dict) or trace.stores.has_moved(path):
        return method(function, (owner, key, value), kwargs)
    key = items.key_of(key) if isinstance(owner, dict) else natives.fixed(natives.plain(key))
    if isinstance(owner, list):
        if not isinstance(key, int):
            raise refusal(f"only one item of the captured `{path}` can be set at a time")
        if (
            trace.reads.fixed(path.item(key := _position(owner, path, key)).apply(type)) is ABSENT
            or key < 0
        ):
            raise eager(IndexError, located("list assignment index out of range"))
    trace.stores.store(path, key, path.item(key), value, is_update, function, owner, key, value)
    return None


def store_item(is_update: bool, value: Any, thing: Any, key: Any) -> None:
    """The hook for `thing[key] = value`."""
    if isinstance(thing, Value | Flat) or kind_of(type(thing)) is Kind.ARRAY:
        array = thing if isinstance(thing, Flat) else natives.plain(thing)
        natives.run(operator.setitem, (array, items.as_index(key), natives.plain(value)), {})
    elif (
        natives.is_container(thing)
        and not lookups.overrides(thing, "__setitem__")
        and not isinstance(thing, tuple)
    ):
        own = lookups.class_member(type(thing), "__setitem__")
        with or_in_memory(current().effects.site_of(thing)):
            store(own, (thing, key, value), {}, is_update)
    elif isinstance(thing, Encoded):
        frames.on_behalf(members.assign, thing, items.as_index(key), natives.plain(value))
    elif isinstance(thing, Container):
        calls.call(thing.method("__setitem__"), key, value)
    elif isinstance(thing, StandIn):
        raise refusal(f"this {thing.stands_for.__name__} cannot be changed here")
    elif special_methods.special(thing, "__setitem__", key, value) is ABSENT:
        raise special_methods.unsupported(thing, "does not support item assignment")


def contains(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner, thing = args
    if isinstance(owner, dict | MappingProxyType) and not _is_run_time(thing):
        path, key = current().reads.path_of(owner), items.key_of(thing)
        if path and not {key, WHOLE} & {at for own, at in current().stores.contents if own == path}:
            current().stores.note_read(path, key)
            return current().reads.fixed(path.item(key).apply(type)) is not ABSENT
        return _look_up(owner, key) is not ABSENT
    if isinstance(owner, set | frozenset) and not _is_run_time(thing):
        return frames.on_behalf(function, natives.opened(owner), items.key_of(thing))
    return items.is_among(thing, iter(natives.opened(owner)))


def search(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`index`, `count` and `remove`, which compare items."""
    (owner, thing, *ends), name = args, function.__name__
    every = list(natives.opened(owner))
    places = (
        range(len(every))[slice(*natives.fixed((*ends, None)[:2]))] if ends else range(len(every))
    )
    if name == "count":
        return sum(protocols.same_item(x, thing) for x in every)
    for k in places:
        if special_methods.truth(protocols.same_item(every[k], thing)):
            return k if name == "index" else items.delete(owner, k)
    raise eager(ValueError, located(f"the item is not in the {type(owner).__name__}"))


def sort(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if current().reads.path_of(args[0]):
        return method(function, args, {})  # which refuses
    current().effects.touch(args[0])
    reverse = special_methods.truth(kwargs.get("reverse", False))
    own = {**kwargs, "key": partial(Ordered, kwargs.get("key")), "reverse": reverse}
    return frames.on_behalf(function, *args, **own)


def changes_first(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Such as `heappush`, which also compares the items."""
    if not args or current().reads.path_of(args[0]) or natives.plain(args[0]) is not args[0]:
        raise refusal(f"{function.__name__} can only change a list of the function's own numbers")
    current().effects.touch(args[0])
    return natives.as_it_is(function, *natives.plain_arguments(args, kwargs))


def count_elements(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """What a Counter is filled by."""
    counts, things = args
    for key in items.keys_in(things):
        store_item(False, protocols.binary("add", get(None, (counts, key, 0), {}), 1), counts, key)
