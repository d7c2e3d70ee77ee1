"""Indexing a constant array, list, tuple or dict with traced numbers."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from opsmith.errors import BoundsError
from opsmith.frontend.array.indexing import check_bounds, integers
from opsmith.frontend.capture import raising
from opsmith.frontend.tracing.conversion import from_parts
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.special_values import Member, enum_of, subclass_of_number
from opsmith.frontend.tracing.trace import Frozen, current, located, refusal
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.iteration import Lookup
from opsmith.ir.leaves import SizeValue

MOST_ELEMENTS = 1 << 16  # of a table, which becomes a part of its kernel's source
_MOST_ENTRIES = 256  # of a dict, which becomes a chain of selects
_NO_DEFAULT = object()


def is_run_time(index: Any) -> bool:
    """Whether it cannot be made a plain int."""
    if not isinstance(index, Value):
        return False
    if isinstance(op := index.last_node.op, SizeValue):
        return bool(current().procedure) and current().shapes.is_declared(op.dim)
    return index.last_node.number is None and index.last_node not in current().numbers.choices


@traced()
def look_up(table: Any, key: tuple[Any, ...], is_pythons: bool = False) -> Any:
    """In an elementwise body. A key with too few indices gives a row, which takes the rest."""
    array, trace = np.asarray(table), current()
    if len(key) < array.ndim:
        return Row(table, key)
    if array.size > MOST_ELEMENTS:
        problem = f"a table has at most {MOST_ELEMENTS:,} elements"
        raise refusal(f"{problem}; use ops.take under @ops.compile")
    if len(key) > array.ndim or not array.size:
        raise BoundsError(located(f"these indices do not suit a table of shape {array.shape}"))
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


class Row(Frozen):
    """A part of a table, which waits for the rest of its indices."""

    def __init__(self, table: Any, before: tuple[Any, ...]) -> None:
        self._table, self._before = table, before

    def __getitem__(self, key: Any) -> Any:
        return element(self._table, key, self._before)


def element(table: Any, key: Any, before: tuple[Any, ...] = ()) -> Any:
    """None if the key is fixed, or the table is not one of numbers."""
    is_array = isinstance(table, np.ndarray)
    parts = (*before, *(key if isinstance(key, tuple) and is_array else [key]))
    if not any(map(is_run_time, parts)) or not (is_array or _is_numbers(table)):
        return None
    if current().elementwise:
        return look_up(table, parts, not is_array)
    found = lift(table)[parts]
    return Value(found.node, weak=True) if not is_array and not found.ndim else found


def entry(table: Any, key: Value, default: Any = _NO_DEFAULT) -> Value | None:
    """None unless the dict is a small one, from numbers to numbers of one type."""
    has_default = default is not _NO_DEFAULT
    values = [*table.values(), *[default] * has_default]
    kinds = {(x.type, x.weak) if isinstance(x, Value) and not x.ndim else type(x) for x in values}
    are_numbers = all(isinstance(x, Value | int | float | np.number) for x in (*table, *values))
    if (
        not are_numbers
        or (any(map(subclass_of_number, values)) and not enum_of(values))
        or not 0 < len(table) <= _MOST_ENTRIES
        or (len(kinds) > 1 and len({(x.type, x.weak) for x in map(lift, values)}) > 1)
    ):
        return None
    hits = [key == own for own in table]
    if not has_default:
        missing = ~reduce(operator.or_, hits)
        raising.fail_where((Value(current().is_reached()) & missing).node, KeyError(key))
    found = lift(values[-1])
    for hit, value in zip(hits, values, strict=False):
        found = where(hit, value, found)
    return Member(found.node, cls) if (cls := enum_of(values)) else found
