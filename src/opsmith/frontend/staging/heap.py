"""The items of a container that a procedure keeps in memory: their types, and how they are stored.

An item has the blocks that it refers to first, and then its fields. native/runtime/lists.h has the
functions that this calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, eager
from opsmith.frontend.array import indexing
from opsmith.frontend.capture import encoded
from opsmith.frontend.capture.reads import is_number
from opsmith.frontend.capture.standins import Container
from opsmith.frontend.capture.state import current
from opsmith.frontend.staging import unions
from opsmith.frontend.staging.lessons import Site, Unstorable, wanting
from opsmith.frontend.staging.ranges import LARGEST
from opsmith.frontend.tracing.conversion import convert, refuse_wide
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.promotion import NUMPY
from opsmith.frontend.tracing.special_values import subclass_of_number
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, apply, as_dim, from_dim, in_dialect, lift
from opsmith.ir.dtypes import BOOL, INT64, DType
from opsmith.ir.layouts import Layout
from opsmith.ir.procedure import Buffer
from opsmith.ir.sizes import Symbol

_WORD = 8


@dataclass
class Cursor:
    """Goes over the fields of one item, or of every item if `at` is None."""

    container: Container
    at: Any
    offset: int
    reference: int = 0

    def column(self, dtype: DType) -> Value:
        self.offset += -self.offset % min(dtype.size, _WORD)
        found = _column(self.container, self.offset, dtype)
        self.offset += dtype.size
        return found

    def load(self, dtype: DType) -> Value:
        column = self.column(dtype)
        return column if self.at is None else apply("getitem", column, self.at)

    def store(self, dtype: DType, x: Value) -> None:
        apply("setitem", self.column(dtype), ... if self.at is None else self.at, x)

    def array_fields(self, rank: int) -> list[Any]:
        """The operands that say where an array is kept."""
        self.offset += -self.offset % _WORD
        found = [self.container.header, self.at, self.reference, self.offset]
        self.reference, self.offset = self.reference + 1, self.offset + _WORD * (1 + 2 * rank)
        return found


class ItemType(ABC):
    @abstractmethod
    def fields(self) -> Iterator[DType | int]:
        """A number's dtype, or an array's rank."""

    @abstractmethod
    def load(self, cursor: Cursor) -> Any: ...

    @abstractmethod
    def store(self, cursor: Cursor, x: Any) -> None: ...

    def joined(self, other: Any) -> "ItemType | None":
        """The type that holds the items of both, which are of one class."""
        return self if self == other else None


@dataclass(frozen=True)
class Fixed(ItemType):
    """None or a string, which is the same in every item."""

    value: Any

    def fields(self) -> Iterator[DType | int]:
        return iter(())

    def load(self, cursor: Cursor) -> Any:
        return self.value

    def store(self, cursor: Cursor, x: Any) -> None:
        pass


@dataclass(frozen=True)
class Numbers(ItemType):
    """Of one kind, or of two, as unions.py has them."""

    kinds: tuple[unions.Kind, ...]
    is_declared: bool = False  # so that any other number is cast to it

    def fields(self) -> Iterator[DType | int]:
        yield from (dtype for dtype, _ in self.kinds)
        yield from [BOOL] * (len(self.kinds) > 1)

    def load(self, cursor: Cursor) -> Any:
        found = [cursor.load(dtype) for dtype, _ in self.kinds]
        if cursor.at is None:
            return FUNCTIONS["where"](cursor.load(BOOL), *found) if found[1:] else found[0]
        found = [Value(x.node, weak) for x, (_, weak) in zip(found, self.kinds, strict=True)]
        if found[1:]:
            return unions.Either(cursor.load(BOOL).node, found)
        is_boxed = cursor.container.site.is_boxed and not current().dialect
        return FUNCTIONS["python_number"](found[0]) if is_boxed else found[0]

    def store(self, cursor: Cursor, x: Any) -> None:
        is_first, parts = unions.split(x, self.kinds) if self.kinds[1:] else (None, [[lift(x)]])
        for (dtype, _), own in zip(self.kinds, parts, strict=True):
            if not own:
                cursor.column(dtype)
                continue
            if own[0].weak and own[0].type.is_integer:
                refuse_wide(own[0])
            cursor.store(dtype, Value(convert(Value(own[0].node), dtype, rounded=True)))
        if is_first:
            cursor.store(BOOL, Value(is_first))

    def joined(self, other: "Numbers") -> ItemType | None:
        if self.is_declared or other.is_declared:
            return self if self.is_declared else other
        kinds = sorted({*self.kinds, *other.kinds}, key=lambda kind: (kind[0].name, kind[1]))
        if current().dialect:
            return Numbers(((reduce(NUMPY.pair, (dtype for dtype, _ in kinds)), False),))
        return Numbers(tuple(kinds)) if len(kinds) < 3 else None


@dataclass(frozen=True)
class Tuples(ItemType):
    cls: Any
    parts: tuple[ItemType, ...]

    def fields(self) -> Iterator[DType | int]:
        return (x for part in self.parts for x in part.fields())

    def load(self, cursor: Cursor) -> Any:
        return getattr(self.cls, "_make", tuple)([part.load(cursor) for part in self.parts])

    def store(self, cursor: Cursor, x: Any) -> None:
        for part, own in zip(self.parts, x, strict=True):
            part.store(cursor, own)

    def joined(self, other: "Tuples") -> ItemType | None:
        if (self.cls, len(self.parts)) != (other.cls, len(other.parts)):
            return None
        return Tuples(self.cls, tuple(map(joined, self.parts, other.parts)))


@dataclass(frozen=True)
class Arrays(ItemType):
    dtype: DType
    rank: int
    is_dense: bool = False
    is_writable: bool = True

    def fields(self) -> Iterator[DType | int]:
        yield self.rank

    def load(self, cursor: Cursor) -> Any:
        recorder = current().staged()
        shape = tuple(Symbol("n", 0, LARGEST).size for _ in range(self.rank))
        layout = Layout.dense(Symbol("buffer").size, shape, self.dtype)
        if not self.is_dense:
            layout = replace(layout, strides=tuple(Symbol("s").size for _ in shape))
        buffer = Buffer(layout, sources=recorder.kept)
        call("list_fetch", *cursor.array_fields(self.rank), results=[buffer])
        return recorder.over(buffer, self.is_dense, self.is_writable)

    def store(self, cursor: Cursor, x: Any) -> None:
        recorder, memory = current().staged(), x.placed().memory
        if any(other.serial < memory.serial for other, _ in memory.doubts):
            memory.outdate_others()  # nothing would see a write to it from here on
        call("list_hold", *cursor.array_fields(self.rank), x, writes=True)
        recorder.kept.append(recorder.part(x.placed())[0])

    def joined(self, other: "Arrays") -> ItemType | None:
        if (self.dtype, self.rank) != (other.dtype, other.rank):
            return None
        flags = self.is_dense and other.is_dense, self.is_writable and other.is_writable
        return Arrays(self.dtype, self.rank, *flags)


_HEADER = Arrays(INT64, 1, True)


@dataclass(frozen=True)
class Containers(ItemType):
    base: type
    site: Site

    def fields(self) -> Iterator[DType | int]:
        return _HEADER.fields()

    def load(self, cursor: Cursor) -> Any:
        return Container(self.base, self.site, _HEADER.load(cursor))

    def store(self, cursor: Cursor, x: Any) -> None:
        _HEADER.store(cursor, x.header)

    def joined(self, other: "Containers") -> ItemType | None:
        if self.base is not other.base:
            return None
        join_sites(self.site, other.site)
        return self


@dataclass(frozen=True)
class Encodings(ItemType):
    """A date or a duration, or a view of records."""

    held: ItemType
    dtype: Any
    cls: type

    def fields(self) -> Iterator[DType | int]:
        return self.held.fields()

    def load(self, cursor: Cursor) -> Any:
        held = self.held.load(cursor)
        held = Value(held.node) if held.weak else held
        return encoded.of_known_size(
            held, self.dtype, np.ndarray if cursor.at is None else self.cls
        )

    def store(self, cursor: Cursor, x: Any) -> None:
        self.held.store(cursor, x.held if isinstance(x, encoded.Encoded) else encoded.encode(x))

    def joined(self, other: "Encodings") -> ItemType | None:
        is_alike = (self.dtype, self.cls) == (other.dtype, other.cls)
        return replace(self, held=joined(self.held, other.held)) if is_alike else None


def type_of(x: Any) -> ItemType:
    trace = current()
    if isinstance(x, Container) and not x.header.may_be_none:
        return Containers(x.base, x.site)
    if isinstance(x, encoded.Encoded):
        return Encodings(type_of(x.held), x.dtype, x.stands_for)
    if isinstance(x, np.datetime64 | np.timedelta64):
        return Encodings(type_of(encoded.encode(x)), x.dtype, type(x))
    if x is None or type(x) is str:
        return Fixed(x)
    if isinstance(x, tuple):
        return Tuples(type(x), tuple(map(type_of, x)))
    if isinstance(x, Value) and (x.ndim or x.place) and not x.may_be_none:
        place = x.placed()
        layout = place.within(trace.staged().buffer_for(place.memory).layout)[0]
        is_dense = layout.gaps == 0 and bool(place.memory.layout())
        return Arrays(x.type, x.ndim, is_dense, place.is_writable)
    is_plain = is_number(x) or type(x) is bool or (isinstance(x, Value) and not x.may_be_none)
    if is_plain and not subclass_of_number(x):
        options = map(in_dialect, unions.options_of(x))
        return reduce(joined, (Numbers(((own.type, own.weak),)) for own in options))
    problem = f"a container that changes as the function runs cannot hold {x!r:.40}"
    raise wanting(trace.effects.site_of(x), Unstorable(located(f"{problem}. {_REMEDY}")))


_REMEDY = "Its items must be alike: numbers, arrays, or tuples or containers of those"


def joined(a: ItemType | None, b: ItemType | None) -> Any:
    if a is None or b is None:
        return a or b
    if type(a) is not type(b) or (found := a.joined(b)) is None:
        raise Unstorable(located(f"a container here holds items of different types. {_REMEDY}"))
    return found


def widen(site: Site, item: ItemType | None) -> None:
    recorder = current().staged()
    wider = joined(site.item, item)
    if wider != site.item:
        assert recorder.lessons
        recorder.lessons.is_stale |= site in recorder.used_sites
        site.item = wider


def join_sites(a: Site, b: Site) -> None:
    if (a := a.root) is not (b := b.root):
        a, b = (b, a) if b.is_declared else (a, b)
        recorder, b.joined = current().staged(), a
        widen(a, b.item)
        widen(b, a.item)
        assert recorder.lessons
        recorder.lessons.is_stale |= b.item != a.item and b in recorder.used_sites
        for sites in recorder.used_sites, recorder.written_sites:
            sites.update([a] * (b in sites))


def _references(item: ItemType) -> int:
    return sum(isinstance(x, int) for x in item.fields())


def _bytes_of(container: Container) -> int:
    """Of an item. A dict's and a set's end in a word for the hash."""
    if (item := container.site.item) is None:
        return _WORD
    size, widest = _WORD * _references(item), 1 if container.base is list else _WORD
    for x in item.fields():
        own = _WORD * (1 + 2 * x) if isinstance(x, int) else x.size
        size += -size % min(own, _WORD) + own
        widest = max(widest, min(own, _WORD))
    return max(size + -size % widest + _WORD * (container.base is not list), 1)


def call(name: str, *operands: Any, results: Sequence[Any] = (), writes: bool = False) -> list[Any]:
    given = [
        x if isinstance(x, Value) and x.place else indexing.integers(lift(x)) for x in operands
    ]
    return current().staged().call("lists.h", name, given, results, writes)


def new(base: type, site: Site) -> Container:
    (header,) = call("list_new", results=[Buffer.dense((1,), INT64)])
    site.is_wanted = True
    return Container(base, site, header)


def _column(container: Container, offset: int, dtype: DType) -> Value:
    owner, _ = current().staged().part(container.header.placed())
    count = Symbol("n", 0, LARGEST).size
    layout = Layout(Symbol("buffer").size, (count,), (_bytes_of(container),), dtype)
    buffer = Buffer(layout, sources=[owner], owner=owner)
    return call("list_column", container.header, offset, results=[buffer])[0]  # type: ignore[no-any-return]


def size(container: Container) -> Any:
    """A dict's and a set's counts the entries that were removed."""
    return _column(container, 0, BOOL).shape[0]


def position(container: Container, index: Any) -> Any:
    """From 0 up. An index out of range fails."""
    if not lift(index).is_scalar_index:
        raise NeedsProcedure(located("a list's index must be an integer or a slice"))
    count = as_dim(size(container))
    own = index if isinstance(index, Value) else lift(index)
    return from_dim(current().staged().checked_index(own, count, "a list's index is out of range"))


def _cursor(container: Container, at: Any) -> Cursor:
    current().staged().used_sites.add(container.site)
    return Cursor(container, at, _WORD * _references(container.site.item))


def load(container: Container, at: Any) -> Any:
    """The item at a position that is in range. With None, an array for each of its numbers."""
    if (item := container.site.item) is None:
        current().staged().used_sites.add(container.site)
        raise eager(IndexError, located("nothing has been put in this container"))
    return item.load(_cursor(container, at))


def admit(container: Container, x: Any) -> None:
    """Before it is added or stored."""
    try:
        widen(container.site, type_of(x))
    except Unstorable as error:
        error.site = error.site or container.site
        raise


def store(container: Container, at: Any, x: Any) -> None:
    current().staged().written_sites.add(container.site)
    container.site.item.store(_cursor(container, at), x)


def _layout_operands(container: Container) -> tuple[Value, int, int]:
    recorder, item = current().staged(), container.site.item
    recorder.used_sites.add(container.site)
    recorder.written_sites.add(container.site)
    return container.header, _bytes_of(container), _references(item) if item else 0


def splice(container: Container, at: Any, removed: Any, added: Any) -> None:
    """Puts new items, which must then be stored, in the place of others."""
    call("list_splice", *_layout_operands(container), at, removed, added, writes=True)


def add_entry(container: Container, hashed: Value) -> Value:
    operands = _layout_operands(container)
    return call("table_add", *operands, hashed, results=[INT64], writes=True)[0]  # type: ignore[no-any-return]


def is_flat(item: ItemType | None) -> bool:
    """Whether it is made of numbers alone, each of one kind."""
    if isinstance(item, Tuples):
        return all(map(is_flat, item.parts)) and any(True for _ in item.fields())
    return isinstance(item, Fixed) or (isinstance(item, Numbers) and len(item.kinds) == 1)
