"""The hooks for iteration."""

import itertools
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from opsmith.frontend import frames
from opsmith.frontend.capture import (
    calls,
    lookups,
    natives,
    special_methods,
)
from opsmith.frontend.capture.encoded import Encoded
from opsmith.frontend.capture.guards import ABSENT
from opsmith.frontend.capture.standins import Flat, StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import SIMPLE, Kind, kind_of
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value


def following(iterator: Any) -> Any:
    """Its next item, or ABSENT."""
    trace = current()
    try:
        if lookups.overrides(iterator, "__next__"):
            return special_methods.special(iterator, "__next__")
        if path := trace.reads.path_of(iterator):
            raise refusal(
                f"this draws from `{path}`, but a body runs once, so every call would get the same "
                "item. Pass the item in"
            )
        trace.effects.advance(iterator)
        return frames.on_behalf(next, iterator)
    except StopIteration:
        return ABSENT


def _advancing(iterator: Any) -> Iterator[Any]:
    while (found := following(iterator)) is not ABSENT:
        yield found


def _indexed(thing: Any) -> Iterator[Any]:
    try:
        yield from (special_methods.special(thing, "__getitem__", k) for k in itertools.count())
    except IndexError:
        return


def iterator_of(thing: Any) -> Any:
    """As `iter`."""
    if isinstance(thing, Encoded):
        return calls.born(iter(thing.items()))
    if isinstance(thing, Flat):
        return iterator_of(thing.items())
    if isinstance(thing, StandIn):
        return iterator_of(thing.concrete())
    if type(thing) in SIMPLE or isinstance(thing, Value) or kind_of(type(thing)) is Kind.ARRAY:
        array = natives.plain(thing)
        return calls.born(frames.on_behalf(iter, array))
    if isinstance(thing, Iterator) and not lookups.overrides(thing, "__iter__"):
        return thing
    if (found := special_methods.special(thing, "__iter__")) is not ABSENT:
        return found
    if lookups.overrides(thing, "__getitem__"):
        return calls.born(_indexed(thing))
    raise special_methods.unsupported(thing, "is not iterable")


def iterated(thing: Any) -> Iterator[Any]:
    """An iterator that Python's own code may take its items from."""
    if type(thing) in (tuple, range):
        return calls.born(iter(thing))  # type: ignore[no-any-return]
    return calls.born(_advancing(iterator_of(thing)))  # type: ignore[no-any-return]


def delegated(thing: Any) -> Any:
    """For `yield from`, which may also send to a generator."""
    if type(thing) is not GeneratorType or current().reads.path_of(thing):
        return iterated(thing)
    current().effects.touch(thing)
    return thing
