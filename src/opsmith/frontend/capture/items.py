"""The hooks for subscripts, keys and membership."""

import operator
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure
from opsmith.frontend import frames
from opsmith.frontend.array import tables
from opsmith.frontend.capture import (
    calls,
    lookups,
    natives,
    protocols,
    special_methods,
    structures,
)
from opsmith.frontend.capture.encoded import Encoded
from opsmith.frontend.capture.guards import ABSENT, ARGUMENTS
from opsmith.frontend.capture.iteration import iterated
from opsmith.frontend.capture.standins import Container, Flat, Held, Range, StandIn, TableView
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import SIMPLE, Kind, kind_of
from opsmith.frontend.staging import control, sequences
from opsmith.frontend.staging.rewriting import PREFIX
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value, apply, from_dim


def as_index(key: Any) -> Any:
    """For an array or a sequence."""
    return (
        calls.call(operator.index, key)
        if lookups.overrides(key, "__index__")
        else natives.plain(key)
    )


def item(thing: Any, key: Any) -> Any:
    if isinstance(thing, Value | Flat | Encoded | tables.Row):
        return frames.on_behalf(operator.getitem, thing, as_index(key))
    if isinstance(thing, Container):
        return calls.call(thing.method("__getitem__"), key)
    if isinstance(thing, Held):
        return natives.pure(operator.getitem, (thing, key), {})
    if isinstance(thing, StandIn):
        return item(thing.concrete(), key)
    if type(thing) in (list, tuple) and type(key) is int and not current().reads.path_of(thing):
        return frames.on_behalf(operator.getitem, thing, key)
    if kind_of(type(thing)) is Kind.ARRAY:
        array, key = natives.plain(thing), as_index(key)
        if type(array) is np.ndarray and (found := tables.element(array, key)) is not None:
            return found
        if isinstance(array, np.ndarray) and natives.is_known_later(key):
            key = natives.fixed(key)
        return natives.run(operator.getitem, (array, key), {}, may_write=False)
    if (found := special_methods.special(thing, "__getitem__", key)) is not ABSENT:
        return found
    if isinstance(thing, type):  # such as `list[int]`
        return frames.on_behalf(operator.getitem, thing, natives.plain(key))
    raise special_methods.unsupported(thing, "is not subscriptable")


def delete(thing: Any, key: Any) -> None:
    if isinstance(thing, Container):
        calls.call(thing.method("__delitem__"), key)
    elif (
        isinstance(thing, Value | StandIn)
        or special_methods.special(thing, "__delitem__", key) is ABSENT
    ):
        raise special_methods.unsupported(thing, "does not support item deletion")


def length(thing: Any) -> Any:
    """That of a traced array is a size, so that one trace serves every length."""
    trace = current()
    if isinstance(thing, Value):
        if not thing.ndim or trace.strategy.fixes_lengths or lookups.class_of(thing) is tuple:
            return frames.on_behalf(len, thing)
        trace.strategy.gave_length = True
        return thing.shape[0]
    if isinstance(thing, Container):
        return calls.call(thing.method("__len__"))
    if isinstance(thing, Range | TableView) and trace.procedure:
        items = sequences.items_of(thing)
        assert items
        return from_dim(trace.shapes.positive_part(items.count))
    if isinstance(thing, Encoded) and thing.dims:
        return from_dim(thing.dims[0])
    if isinstance(thing, Held | Encoded):
        return natives.pure(len, (thing,), {})
    if isinstance(thing, StandIn):
        return thing.array.size if isinstance(thing, Flat) else length(thing.concrete())
    if kind_of(type(thing)) is Kind.ARRAY and (path := trace.reads.path_of(thing)):
        if (found := trace.reads.fixed(path.apply(len))) is not ABSENT:
            return found
    elif (found := special_methods.special(thing, "__len__")) is not ABSENT:
        return found
    raise special_methods.unsupported(thing, "has no length")


def hashes_by_identity(cls: Any) -> bool:
    return cls.__hash__ is object.__hash__


def key_of(thing: Any) -> Any:
    """What a dict or a set may hash and compare without our hooks."""
    if type(thing) in SIMPLE and type(thing) is not Value:
        return thing
    if isinstance(thing, StandIn):
        return thing.concrete()
    reads = current().reads
    path = reads.is_operand(thing) and reads.origin(thing)
    if path and path.parent is not ARGUMENTS and issubclass(lookups.class_of(thing), Hashable):
        return reads.as_key(thing)
    if isinstance(thing, Value):
        try:
            return natives.fixed(thing)
        except NeedsProcedure as error:
            problem = "a key of a dict or a set cannot depend on the data here"
            error.args = (located(f"{problem}. Index an array instead, or use np.unique"),)
            raise
    trace, cls = current(), type(thing)
    is_record = lookups.class_member(cls, "__dataclass_fields__") is not ABSENT
    if not (is_record or isinstance(thing, Enum)) and any(
        lookups.overrides(thing, x) for x in ("__eq__", "__hash__")
    ):
        raise refusal(f"a {cls.__name__} cannot be a key here, since its own code would compare it")
    if isinstance(thing, tuple) or (
        is_record and issubclass(cls, Hashable) and not hashes_by_identity(cls)
    ):
        own = natives.opened(thing)
        like = structures.outline(own)
        assert like
        return structures.build(like, list(map(key_of, structures.parts(own))))
    trace.reads.pin(thing)
    return thing


def keys_in(things: Any) -> Iterable[Any]:
    return map(key_of, iterated(things))


def literal(is_dict: bool, *parts: Any) -> Any:
    if is_dict:
        return calls.born(
            frames.on_behalf(dict, zip(map(key_of, parts[::2]), parts[1::2], strict=True))
        )
    return calls.born(frames.on_behalf(set, map(key_of, parts)))


def as_dict(thing: Any) -> dict[Any, Any]:
    """Of a mapping, or of pairs."""
    if isinstance(thing, dict) and not lookups.overrides(thing, "__iter__"):
        return natives.opened(thing)  # type: ignore[no-any-return]
    if (
        not isinstance(thing, Value | StandIn)
        and lookups.class_member(type(thing), "keys") is not ABSENT
    ):
        return {
            key_of(key): item(thing, key)
            for key in iterated(special_methods.special(thing, "keys"))
        }
    return {key_of(key): value for key, value in map(iterated, iterated(thing))}


def is_among(thing: Any, others: Iterator[Any]) -> Any:
    for other in others:
        if (is_same := protocols.same_item(other, thing)) is not False:
            rest = tuple(others) if is_same is not True else ()
            return control.either(is_same, lambda rest=rest: is_among(thing, iter(rest)))  # type: ignore[misc]
    return False


def is_in(thing: Any, container: Any) -> Any:
    if isinstance(container, TableView):
        is_keys = container.part == 0
        container = container.table if is_keys else calls.call(list, container)
    if isinstance(container, Container):
        return control.truth(calls.call(container.method("__contains__"), thing))
    if isinstance(container, Encoded):
        return control.truth(apply("any", protocols.compare("eq", container, thing)))
    if isinstance(container, Value) and lookups.class_of(container) is not tuple:
        return control.truth(apply("any", protocols.compare("eq", container, thing)))
    if not isinstance(container, Value | StandIn) and not (
        type(container) is range and isinstance(thing, Value)
    ):
        if (found := special_methods.special(container, "__contains__", thing)) is not ABSENT:
            return control.truth(found)
    if type(container) is range and isinstance(thing, Value) and thing.type.is_integer:
        own = container if container.step > 0 else container[::-1]
        return control.truth(
            (thing >= own.start) & (thing < own.stop) & ((thing - own.start) % own.step == 0)
        )
    return is_among(thing, iterated(container))


def display(base: Any, *parts: Any) -> Any:
    """What brackets or braces make. A dict's parts are pairs."""

    def make() -> Any:
        if base is list:
            return calls.born(list(parts))
        return literal(base is dict, *(sum(parts, ()) if base is dict else parts))

    return FUNCTIONS["made"](base, make, parts)


control.NAMES[f"{PREFIX}display"] = display
