"""The steps that algorithms.py is written in. Each runs as it is, on traced values."""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, eager
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.capture import outside, trials
from opsmith.frontend.capture.encoded import Times, encode
from opsmith.frontend.capture.standins import Container, TableView
from opsmith.frontend.capture.state import current
from opsmith.frontend.staging import heap
from opsmith.frontend.staging.heap import add_entry as add_entry
from opsmith.frontend.staging.heap import admit as admit
from opsmith.frontend.staging.heap import load as load
from opsmith.frontend.staging.heap import position as position
from opsmith.frontend.staging.heap import size as size
from opsmith.frontend.staging.heap import splice as splice
from opsmith.frontend.staging.heap import store as store
from opsmith.frontend.staging.sequences import Items
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, apply, as_dim, from_dim, lift
from opsmith.ir.dtypes import FLOAT64, INT64

_ODD = 0x2545F4914F6CDD1D  # spreads one part of a key's hash before the next is added


def like(container: Container) -> Any:
    """An empty one, for the same items."""
    return heap.new(container.base, container.site)


def is_list_in_memory(thing: Any) -> bool:
    return isinstance(thing, Container) and thing.base is list


def as_list(thing: Any) -> Any:
    if not (is_list_in_memory(thing) or isinstance(thing, list)):
        raise eager(TypeError, located("only a list can be added to a list"))
    return thing


def has_plain_numbers(items: Container) -> bool:
    item = items.site.item
    return isinstance(item, heap.Numbers) and heap.is_flat(item) and item.kinds[0][0].kind != "c"


def sort_numbers(items: Container) -> None:
    store(items, None, apply("sort", load(items, None)))


def as_key(table: Container, key: Any) -> Any:
    """A table whose type is declared casts its keys."""

    def cast(x: Any, wanted: Any) -> Any:
        if isinstance(wanted, heap.Tuples) and isinstance(x, tuple):
            return tuple(map(cast, x, wanted.parts))
        is_number = isinstance(wanted, heap.Numbers) and not isinstance(x, tuple)
        return Value(convert(Value(lift(x).node), wanted.kinds[0][0])) if is_number else x

    return cast(key, table.site.item.parts[0]) if table.site.is_declared else key


def hash_of(key: Any) -> Any:
    """Equal numbers have equal hashes, whatever their dtypes."""
    if isinstance(key, tuple):
        return reduce(lambda so_far, x: so_far * _ODD + hash_of(x), key, Value(lift(0).node))
    if isinstance(key, Times | np.datetime64 | np.timedelta64):
        return hash_of(key.held if isinstance(key, Times) else encode(key))
    if key is None or type(key) is str:
        return Value(lift(0).node)
    if not isinstance(heap.type_of(key), heap.Numbers):
        raise eager(TypeError, located("a key must be a number, or a tuple of them"))
    x = Value(lift(key).node)
    if x.type.kind == "c":
        return hash_of(fn.real(x)) + hash_of(fn.imag(x)) * _ODD
    if x.type.kind != "f":
        return Value(convert(x, INT64))
    x = Value(convert(x, FLOAT64))
    whole = Value(convert(x, INT64))
    return whole + Value(convert((x - Value(convert(whole, FLOAT64))) * 2.0**62, INT64))


def probe(table: Container, hashed: Value, skipped: Any) -> tuple[Any, ...]:
    return tuple(heap.call("table_probe", table.header, hashed, skipped, results=[INT64] * 2))


def _change(name: str, table: Container, *operands: Any) -> None:
    current().staged().written_sites.add(table.site)
    heap.call(name, table.header, *operands, writes=True)


def remove_entry(table: Container, at: Any) -> None:
    _change("table_remove", table, at)


def clear_table(table: Container) -> None:
    _change("table_clear", table)


def live_size(table: Container) -> Any:
    (removed,) = heap.call("table_removed", table.header, results=[INT64])
    return from_dim(current().staged().size_of(size(table) - removed, is_count=True))


def compact_size(container: Container) -> Any:
    """Its items are then all at the positions below this."""
    if container.base is not list:
        heap.call("table_compact", container.header, writes=True)
    return size(container)


def view(table: Container, part: int | None) -> TableView:
    return TableView(table, part)


def _entries(table: Container, part: int | None) -> Items:
    count = compact_size(table)

    def at(k: Any) -> Any:
        changed = lift(size(table) != count) | (live_size(table) != count)
        message = located(f"a {table.base.__name__} changed size in a loop over it")
        current().check(changed.node, RuntimeError, message)
        entry = load(table, from_dim(k))
        return entry if part is None else entry[part]

    return Items(as_dim(count), at)


def items_in(container: Container | TableView) -> Items:
    if isinstance(container, TableView):
        return _entries(container.table, container.part)
    if container.base is set:
        problem = "a set that is filled as the function runs has no order"
        raise NeedsProcedure(located(f"{problem}; go over `sorted(...)` of it"))
    if container.base is dict:
        return _entries(container, 0)
    whole = Items(
        as_dim(size(container)), lambda k: load(container, position(container, from_dim(k)))
    )
    return replace(whole, length=lambda: size(container))


def in_any_order(things: Any) -> Any:
    return view(things, 0) if isinstance(things, Container) and things.base is set else things


class Box:
    """A list that Python keeps for a call, of whose length the trace knows nothing."""

    def __init__(self) -> None:
        self.items: list[Any] = []


def _append(box: Box, item: Any) -> None:
    box.items.append(item)


def python_list() -> Any:
    return outside.later(Box, (), {}, trials.Trial(Box(), False, False))


def hand_to(box: Any, item: Any) -> None:
    outside.later(_append, (box, item), {}, None, copies=True)
