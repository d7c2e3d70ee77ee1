"""Indexing a captured array, list or tuple with traced integers."""

from typing import Any

import numpy as np

from opsmith.errors import BoundsError, TraceError
from opsmith.frontend.conversion import from_parts
from opsmith.frontend.functions import traced
from opsmith.frontend.indexing import check_bounds, integers
from opsmith.frontend.primitive_calls import where
from opsmith.frontend.trace import current, located
from opsmith.frontend.value import Value, lift
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.iteration import Lookup
from opsmith.ir.leaves import SizeValue

MOST_ELEMENTS = 1 << 16  # of a table, which becomes a part of its kernel's source


def _is_run_time(index: Any) -> bool:
    if not isinstance(index, Value):
        return False
    if isinstance(op := index.last_node.op, SizeValue):
        return bool(current().procedure) and current().shapes.is_declared(op.dim)
    return index.last_node.number is None and index.last_node not in current().choices


@traced()
def look_up(table: Any, key: tuple[Any, ...], is_pythons: bool = False) -> Any:
    """In an elementwise body. A key with too few indices gives a row, which takes the rest."""
    array, trace = np.asarray(table), current()
    if len(key) < array.ndim:
        return _Table(table, key)
    if array.size > MOST_ELEMENTS:
        problem = f"a table has at most {MOST_ELEMENTS:,} elements"
        raise TraceError(located(f"{problem}; use ops.take under @ops.compile"))
    if len(key) > array.ndim or not array.size:
        raise BoundsError(located(f"these indices do not suit a table of shape {array.shape}"))
    array = trace.constant(array).array  # as it first was
    place: Any = 0
    for given, size in zip(key, array.shape, strict=True):
        index = integers(lift(given))
        outside = check_bounds(index, size)
        place = place * size + where(outside, 0, where(index < 0, index + size, index))

    def read(part: Any) -> Value:
        op = Lookup(trace.constant(np.array(part).ravel()))
        return Value(trace.emit(op, (place.node,), as_dtype(part.dtype)))

    found = (
        from_parts(read(array.real), read(array.imag)) if array.dtype.kind == "c" else read(array)
    )
    return Value(found.node, weak=is_pythons)


def _is_numbers(thing: Any) -> bool:
    """Python's, of one type, in a shape that an array can have."""
    items = np.array(thing, object).ravel() if _is_plain(thing) else ()
    kinds = set(map(type, items))
    return (
        len(kinds) == 1
        and kinds <= {bool, int, float, complex}
        and np.asarray(thing).dtype != object
    )


def _is_plain(thing: Any) -> bool:
    if isinstance(thing, list | tuple):
        return all(map(_is_plain, thing))
    return isinstance(thing, int | float | complex)


class _Table:
    def __init__(self, thing: Any, before: tuple[Any, ...] = ()) -> None:
        self.thing, self.before = thing, before

    def __getitem__(self, key: Any) -> Any:
        thing, is_array = self.thing, isinstance(self.thing, np.ndarray)
        parts = (*self.before, *(key if isinstance(key, tuple) and is_array else [key]))
        if not any(map(_is_run_time, parts)) or not (is_array or _is_numbers(thing)):
            return thing[key]
        if current().elementwise:
            return look_up(thing, parts, not is_array)
        found = lift(thing)[parts]
        return Value(found.node, weak=True) if not is_array and not found.ndim else found


def subscripted(thing: Any) -> Any:
    """Stands round `thing` in `thing[key]`, as an array would make a plain int of the key."""
    return _Table(thing) if type(thing) in (np.ndarray, list, tuple) else thing
