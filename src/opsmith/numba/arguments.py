"""The arguments of a call from Python. A list, a dict or a set is copied into the procedure's
memory as the call starts, and back as it ends, if it may have changed."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, is_refusal
from opsmith.frontend.capture import calls, entries, outside, structures, table
from opsmith.frontend.capture.guards import Path, Test
from opsmith.frontend.capture.standins import Container
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.trials import Trial
from opsmith.frontend.staging import control, heap
from opsmith.frontend.staging.joins import Unreachable
from opsmith.frontend.staging.lessons import Site
from opsmith.frontend.staging.recorder import Mark
from opsmith.frontend.tracing.trace import Frozen
from opsmith.frontend.tracing.value import Value, apply, lift, tuple_like
from opsmith.ir.dtypes import BOOL
from opsmith.ir.procedure import Finally, Move
from opsmith.numba import typed, types
from opsmith.numba.types import Type


def seen(path: Path) -> Any:
    """A bool is a value like any other, so both sides of a branch on it are typed."""
    reads = current().reads
    return reads.see_as_operand(path) if type(reads.fetch(path)) is bool else reads.see(path)


# These run in Python, as the function does.


def _type_name(thing: Any) -> str:
    return repr(typed.typeof(thing))


def _entries(thing: Any) -> list[Any]:
    if isinstance(thing, set):
        return [(key, None) for key in thing]
    return list(thing.items() if hasattr(thing, "items") else thing)


def _box(thing: Any) -> tuple[entries.Box, int]:
    (box := entries.Box()).items = _entries(thing)
    return box, len(box.items)


def _columns(items: list[Any], like: Any) -> Any:
    """An array for each number of an item. `like` has their dtypes."""
    if isinstance(like, tuple):
        return tuple(_columns([x[k] for x in items], own) for k, own in enumerate(like))
    return like and np.array(items, like)


def _all_columns(box: entries.Box, like: Any) -> Any:
    return _columns(box.items, like)


def _as_declared(x: Any, like: Any) -> Any:
    if isinstance(like, tuple):
        return tuple(map(_as_declared, x, like))
    if like == "container":
        return _box(x)
    if like == "array" and not x.flags.writeable:
        raise ArgumentError("a container's arrays must be writable; pass copies")
    return x if like in ("array", None) else np.dtype(like).type(x)


def _item(box: entries.Box, k: int, like: Any) -> Any:
    return _as_declared(box.items[k], like)


def _refill(thing: Any, items: Any) -> None:
    thing.clear()
    (thing.extend if hasattr(thing, "extend") else thing.update)(items)


# These are traced.


def _fill_list(items: Any, count: Any, item_at: Any) -> None:
    for k in range(count):
        items.append(item_at(k))


def _fill_dict(table: Any, count: Any, item_at: Any) -> None:
    for k in range(count):
        key, value = item_at(k)
        table[key] = value


def _fill_set(table: Any, count: Any, item_at: Any) -> None:
    for k in range(count):
        table.add(item_at(k)[0])


_FILLS: dict[type, Callable[..., None]] = {list: _fill_list, dict: _fill_dict, set: _fill_set}
table.traced_as_written(*_FILLS.values())


class _Step(Frozen):
    """A function of ours, for traced code to call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def _outline(item: heap.ItemType) -> Any:
    if isinstance(item, heap.Tuples):
        return tuple(map(_outline, item.parts))
    if isinstance(item, heap.Numbers):
        return item.kinds[0][0].name
    return {heap.Arrays: "array", heap.Containers: "container"}.get(type(item))


def _example(item: heap.ItemType) -> Any:
    if isinstance(item, heap.Tuples):
        return tuple(map(_example, item.parts))
    if isinstance(item, heap.Numbers):
        return item.kinds[0][0].numpy.type(0)
    if isinstance(item, heap.Arrays):
        return np.zeros((1,) * item.rank, item.dtype.numpy)
    return _box(()) if isinstance(item, heap.Containers) else None


def _with_containers(x: Any, item: heap.ItemType) -> Any:
    if isinstance(item, heap.Tuples):
        return tuple(map(_with_containers, x, item.parts))
    return _received(item.base, item.site, *x) if isinstance(item, heap.Containers) else x


def _row(columns: Any, k: Any) -> Any:
    return structures.with_leaves(columns, lambda x: x if x is None else apply("getitem", x, k))


def _fetched(box: Any, item: heap.ItemType, k: Any) -> Any:
    trial = Trial(_example(item), False, True)
    return _with_containers(outside.later(_item, (box, k, _outline(item)), {}, trial), item)


def _received(base: type, site: Site, box: Any, count: Value) -> Container:
    trace, container, item = current(), heap.new(base, site), site.root.item
    if heap.is_flat(item):
        trial = Trial(_columns([], like := _outline(item)), False, False)
        item_at = partial(_row, outside.later(_all_columns, (box, like), {}, trial))
    else:
        item_at = partial(_fetched, box, item)
    fill = trace.reads.adopt(_FILLS[base], "fill")
    calls.call(fill, container, count, _Step(item_at))
    return container


def _sites(item: Any) -> list[Site]:
    if isinstance(item, heap.Tuples):
        return [site for part in item.parts for site in _sites(part)]
    return (
        [item.site.root, *_sites(item.site.root.item)] if isinstance(item, heap.Containers) else []
    )


def _storable_type(thing: Any) -> Type | None:
    """If it is one of the caller's containers."""
    reads = current().reads
    is_sized = hasattr(type(thing), "__len__") and not isinstance(thing, type | np.ndarray)
    if not (is_sized and (path := reads.path_of(thing)) and path.is_argument):
        return None
    own = types.parsed(reads.fixed(path.apply(_type_name)))
    return own if typed.base_of(own) and typed.can_be_stored(own) else None


def with_containers_in_memory(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result of the call."""
    trace, received = current(), dict[Any, tuple[Any, Container]]()
    if not (trace.procedure and trace.procedure.lessons):
        return function(*args, **kwargs)
    recorder = trace.procedure

    def taken(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple_like(x)(map(taken, x))
        if not (own := _storable_type(x)):
            return x
        if (path := trace.reads.path_of(x)) not in received:
            site = typed.site_for(own, (path.name,), type(x) not in (list, set))  # type: ignore[union-attr]
            box = outside.later(_box, (x,), {}, Trial(_box(()), False, False), copies=True)
            received[path] = x, _received(typed.base_of(own), site, *box)
        return received[path][1]

    args, kwargs = taken(tuple(args)), {name: taken(x) for name, x in kwargs.items()}
    for a, b in itertools.combinations(received, 2):
        trace.reads.guard(a, Test.NO_ALIAS, b)
    if recorder.kept:  # an array in a container may be another argument too
        arrays = (
            x for x in structures.leaves((args, tuple(kwargs.values()))) if isinstance(x, Value)
        )
        recorder.kept += (recorder.part(x.place)[0] for x in arrays if x.place)
    recorder.written_sites.clear()
    if not received:
        return function(*args, **kwargs)
    are_filled = recorder.any_number(BOOL)
    recorder.add(Move([(are_filled.node, lift(True).node)]))
    mark = recorder.mark()
    try:
        result = function(*args, **kwargs)
    except (Unreachable, Exception) as ending:
        if isinstance(ending, Unreachable) or not is_refusal(ending):
            _copy_back(received.values(), are_filled, mark)
        raise
    _copy_back(received.values(), are_filled, mark)
    return result


def _copy_back(received: Iterable[tuple[Any, Container]], are_filled: Value, mark: Mark) -> None:
    """Even if the call fails. So this may use nothing that was computed since the mark."""
    recorder = current().staged()
    changed = [
        (thing, container)
        for thing, container in received
        if not recorder.written_sites.isdisjoint(_sites(heap.type_of(container)))
    ]

    def refill() -> None:
        for pair in changed:
            outside.later(_refill, pair, {}, None, copies=True)

    if changed:
        recorder.forget(mark)
        with recorder.inside(recorder.end):
            recorder.add(Finally())
            control.branch(are_filled, refill, lambda: None)
