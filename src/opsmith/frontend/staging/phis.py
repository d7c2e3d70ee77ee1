"""Where paths meet, a variable may have come from any of them. A phi holds it for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, WidthError
from opsmith.frontend.capture import encoded, times
from opsmith.frontend.capture.standins import Container, Range
from opsmith.frontend.capture.state import current
from opsmith.frontend.staging import heap, unions
from opsmith.frontend.staging.branches import UNSET
from opsmith.frontend.staging.lessons import wanting
from opsmith.frontend.staging.ranges import LARGEST
from opsmith.frontend.tracing.conversion import convert, refuse_wide
from opsmith.frontend.tracing.integers import bits_of
from opsmith.frontend.tracing.lineage import How, is_detached
from opsmith.frontend.tracing.memory import Place
from opsmith.frontend.tracing.special_values import Member, enum_of, subclass_of_number
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, constant, in_dialect, lift, tuple_like
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, INT64
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.primitives import INVERT
from opsmith.ir.procedure import Buffer, Move, Variable
from opsmith.ir.sizes import Dim, Symbol

_SMALL = 62  # bits. Python's integers of no more can be added without a check.


class Mismatch(NeedsProcedure):
    """Values that no phi can hold."""


class Perhaps(Value):
    """A variable that only some paths have set."""

    __slots__ = ("is_set", "name", "plain")
    error: type[Exception] = UnboundLocalError
    problem = "has not been set"

    def __init__(self, plain: Value, is_set: Node, name: str) -> None:
        super().__init__(plain.last_node, plain.weak)
        self.at(plain.place, plain.seen)
        self.plain, self.is_set, self.name = plain, is_set, name

    @property
    def node(self) -> Node:
        self._check()
        self.last_node, self.seen = self.plain.node, self.plain.seen
        return self.last_node

    def placed(self) -> Place:
        self._check()
        return self.plain.placed()

    def _check(self) -> None:
        unset = current().emit(INVERT, (self.is_set,), BOOL)
        current().check(unset, self.error, located(f"{self.name} {self.problem}"))

    may_be_none = property(lambda self: self.plain.may_be_none)

    def is_none(self) -> Any:
        self._check()
        return self.plain.is_none()

    def given(self) -> Any:
        return self.plain.given()


class OrNone(Perhaps):
    """A value on some paths, and None on the others."""

    __slots__ = ()
    error, problem, may_be_none = TypeError, "is None", True

    def is_none(self) -> Any:
        return Value(current().emit(INVERT, (self.is_set,), BOOL), weak=True)

    def given(self) -> Any:
        """What it is where it is not None."""
        return self.plain

    def changed(self, change: Callable[[Any], Any]) -> "OrNone":
        return OrNone(change(self.plain), self.is_set, self.name)


class Phi(ABC):
    value: Any  # that the code after the meeting sees
    kind: Any  # equal for phis that hold the same values

    @abstractmethod
    def assign(self, move: Move, value: Any) -> None: ...

    def variables(self) -> list[Node]:
        """The scalars that hold it."""
        return []

    def targets(self) -> list[Node | Symbol | Buffer]:
        """For a parameter, all that `assign` sets."""
        return [*self.variables()]

    def renamed(self, nodes: dict[Node, Node]) -> Any:
        """Its value, with other nodes for those."""
        return self.value


class _Same(Phi):
    def __init__(self, value: Any) -> None:
        self.value, self.kind = value, "same"

    def assign(self, move: Move, value: Any) -> None:
        pass


class Number(Phi):
    def __init__(self, values: Sequence[Value]) -> None:
        trace, values = current(), list(map(in_dialect, values))
        dtype, weak = trace.promotion.common(values), all(x.weak for x in values)
        self.is_small = weak and dtype is INT64 and max(map(bits_of, values)) <= _SMALL + 1
        self.value = Value(trace.emit(Variable(), (), dtype), weak)
        if self.is_small:
            most = max(map(bits_of, values))
            trace.numbers.bits[self.value.node] = 32 if most <= 32 else _SMALL
        has_dims = any(x.has_dims for x in values)
        trace.eager.arrays.update([self.value.node] * has_dims)
        self.kind = dtype, weak, has_dims, trace.numbers.bits.get(self.value.node)

    def variables(self) -> list[Node]:
        return [self.value.node]

    def renamed(self, nodes: dict[Node, Node]) -> Any:
        bits, node = current().numbers.bits, nodes[self.value.node]
        if self.is_small:
            bits[node] = bits[self.value.node]
        return Value(node, self.value.weak)

    def assign(self, move: Move, value: Any) -> None:
        value = in_dialect(lift(value))
        if value.weak and value.type.is_integer and self.value.type.is_integer:
            refuse_wide(value)
        if self.is_small and bits_of(value) > _SMALL:
            outside = abs(Value(value.node)) >= 2**_SMALL
            current().check(outside.node, WidthError, located("a Python integer is too large"))
        move.scalars.append((self.value.node, convert(value, self.value.type)))


class _Member(Number):
    def __init__(self, values: Sequence[Any], cls: type) -> None:
        super().__init__(list(map(lift, values)))
        self.value, self.kind = Member(self.value.node, cls), (*self.kind, cls)
        self.cls = cls

    def renamed(self, nodes: dict[Node, Node]) -> Any:
        return Member(super().renamed(nodes).node, self.cls)


class _Union(Phi):
    def __init__(self, values: Sequence[Any], kinds: Sequence[unions.Kind]) -> None:
        parts = zip(*(unions.split(x, kinds)[1] for x in values), strict=True)
        self.phis = [Number([x for own in part for x in own]) for part in parts]
        self.kinds, self.is_first = kinds, current().emit(Variable(), (), BOOL)
        self.value = unions.Either(self.is_first, [phi.value for phi in self.phis])
        self.kind = [phi.kind for phi in self.phis]

    def assign(self, move: Move, value: Any) -> None:
        is_first, parts = unions.split(value, self.kinds)
        move.scalars.append((self.is_first, is_first))
        for phi, part in zip(self.phis, parts, strict=True):
            for option in part:
                phi.assign(move, option)


class _Absorbed(Phi):
    def __init__(self, values: Sequence[Any]) -> None:
        self.numpys, self.is_pythons = (
            Number(list(map(lift, values))),
            current().emit(Variable(), (), BOOL),
        )
        own = [x for _, x in map(unions.pythons_part, values) if x is not None]
        numbers = {(x.type, repr(x.node.number)) for x in own}
        is_fixed = len(numbers) == 1 and own[0].node.number is not None
        self.pythons = _Same(own[0]) if is_fixed else Number(own)
        self.value = unions.Absorbed(self.is_pythons, self.pythons.value, self.numpys.value)
        self.kind = self.numpys.kind, numbers if is_fixed else self.pythons.kind

    def assign(self, move: Move, value: Any) -> None:
        is_pythons, own = unions.pythons_part(value)
        move.scalars.append((self.is_pythons, is_pythons))
        self.numpys.assign(move, value)
        if own is not None and self.value.options[0] is self.pythons.value:
            self.pythons.assign(move, own)


def _common(dims: Sequence[Dim]) -> Dim | None:
    shapes, first = current().shapes, dims[0]
    if any(shapes.example(dim - first) != 0 for dim in dims):
        return None
    for dim in dims:
        shapes.assume_equal(first, dim)
    return first


class _Array(Phi):
    def __init__(
        self, values: Sequence[Value], keeps: Callable[[Dim], bool] = lambda _: True
    ) -> None:
        """It `keeps` a size that they all have, and has a variable for any other."""
        places, dtype = [x.placed() for x in values], values[0].type
        known = list(map(_common, zip(*(x.last_node.shape for x in values), strict=True)))
        self.known = known = [n if n is not None and keeps(n) else None for n in known]
        shape = tuple(Symbol("n", 0, LARGEST).size if n is None else n for n in known)
        is_dense = all(_layout(x).gaps == 0 for x in values)
        layout = Layout.dense(Symbol("buffer").size, shape, dtype)
        if not is_dense:
            layout = Layout(layout.address, shape, tuple(Symbol("s").size for _ in shape), dtype)
        self.free = [*(n is None for n in known), *[not is_dense] * len(shape)]
        self.buffer = Buffer(layout, sources=[])
        flags = (
            is_dense and all(x.memory.layout() for x in places),
            all(x.is_writable for x in places),
        )
        self.value, self.is_detached = current().staged().over(self.buffer, *flags), None
        self.value.placed().memory.is_numpys = all(x.memory.is_numpys for x in places)
        if any(is_detached(x) is not False for x in values):
            self.is_detached = current().emit(Variable(), (), BOOL)
            self.value = self.value.made(How.DETACH, self.value, by=Value(self.is_detached, True))
        self.kind = dtype, self.free, flags, bool(self.is_detached)

    def targets(self) -> list[Node | Symbol | Buffer]:
        own = self.buffer.layout
        free = compress((*own.shape, *own.strides), self.free)
        symbols = (x for dim in (own.address, *free) for x in sizes.symbols(dim))
        return [self.buffer, *symbols, *filter(None, [self.is_detached])]

    def assign(self, move: Move, value: Any) -> None:
        place, own = value.placed(), self.buffer.layout
        if any(memory.serial < place.memory.serial for memory, _ in place.memory.doubts):
            place.memory.outdate_others()  # nothing would see a write to it from here on
        buffer, layout = current().staged().part(place)
        pairs = zip((*own.shape, *own.strides), (*layout.shape, *layout.strides), strict=True)
        move.symbols.append((self.buffer.address, layout.address))
        for (target, dim), is_free in zip(pairs, self.free, strict=True):
            move.symbols += [(*sizes.symbols(target), dim)] if is_free else []  # type: ignore[list-item]
        if self.is_detached:
            move.scalars.append((self.is_detached, lift(is_detached(value)).node))
        move.buffers.append((self.buffer, buffer))
        move.steps[self.buffer] = place.steps
        assert self.buffer.sources is not None
        self.buffer.sources.append(buffer)


def _layout(x: Value) -> Layout:
    return x.placed().within(current().staged().buffer_for(x.placed().memory).layout)[0]


class _Several(Phi):
    def __init__(self, values: Sequence[Any], name: str, varies: bool) -> None:
        self.phis = [phi_for(items, name, varies) for items in zip(*values, strict=True)]
        self.make = tuple_like(values[0])
        self.value = self.make(phi.value for phi in self.phis)
        self.kind = [phi.kind for phi in self.phis]

    def variables(self) -> list[Node]:
        return [node for phi in self.phis for node in phi.variables()]

    def renamed(self, nodes: dict[Node, Node]) -> Any:
        return self.make(phi.renamed(nodes) for phi in self.phis)

    def assign(self, move: Move, value: Any) -> None:
        for phi, item in zip(self.phis, value, strict=True):
            phi.assign(move, item)


class _Optional(Phi):
    def __init__(self, phi: Phi, name: str) -> None:
        self.phi, self.is_set = phi, current().emit(Variable(), (), BOOL)
        self.value, self.kind = phi.value, ("perhaps", phi.kind)
        if type(either := phi.value) is unions.Either:
            options = [Perhaps(x, self.is_set, name) for x in either.options]
            self.value = unions.Either(either.is_first, options)
        elif isinstance(phi.value, Value):
            self.value = Perhaps(phi.value, self.is_set, name)

    def variables(self) -> list[Node]:
        return [self.is_set, *self.phi.variables()]

    def renamed(self, nodes: dict[Node, Node]) -> Any:
        value = self.phi.renamed(nodes)
        return (
            Perhaps(value, nodes[self.is_set], self.value.name)
            if isinstance(value, Value)
            else value
        )

    def assign(self, move: Move, value: Any) -> None:
        is_perhaps = type(value) is Perhaps
        is_set = value.is_set if is_perhaps else constant(value is not UNSET, BOOL).node
        move.scalars.append((self.is_set, is_set))
        if value is not UNSET:
            self.phi.assign(move, value.plain if is_perhaps else value)


class _OrNone(Phi):
    def __init__(self, phi: Phi, name: str) -> None:
        self.phi, self.is_set = phi, current().emit(Variable(), (), BOOL)
        self.value, self.kind = OrNone(phi.value, self.is_set, name), ("or None", phi.kind)

    def assign(self, move: Move, value: Any) -> None:
        is_either = type(value) is OrNone
        is_set = value.is_set if is_either else constant(value is not None, BOOL).node
        move.scalars.append((self.is_set, is_set))
        if value is not None:
            self.phi.assign(move, value.plain if is_either else value)


class _Wrapped(Phi):
    """For a stand-in that is no more than its parts."""

    def __init__(
        self, phi: Phi, parts_of: Callable[[Any], Any], make: Callable[[Any], Any]
    ) -> None:
        self.phi, self.parts_of = phi, parts_of
        self.value, self.kind = make(phi.value), ("wrapped", phi.kind)

    def assign(self, move: Move, value: Any) -> None:
        self.phi.assign(move, self.parts_of(value))

    def targets(self) -> list[Node | Symbol | Buffer]:
        return self.phi.targets()


def _header(x: Any) -> Any:
    return x.header if isinstance(x, Container) else x


def _of_containers(values: Sequence[Any], name: str, varies: bool) -> Phi:
    first, *others = own = [x for x in values if x is not UNSET and x is not None]
    if not all(isinstance(x, Container) and x.base is first.base for x in own):
        raise _mismatch(own, name)
    for other in others:
        heap.join_sites(first.site, other.site)
    headers = phi_for(list(map(_header, values)), name, varies)
    return _Wrapped(headers, _header, partial(Container, first.base, first.site))


def _is_encoded(x: Any) -> bool:
    return isinstance(x, encoded.Encoded) or times.is_time(x)


def _of_encoded(values: Sequence[Any], name: str, varies: bool) -> Phi:
    """Dates or durations of several units take the finest."""
    first, *_ = given = [x for x in values if x is not None and x is not UNSET]
    cls = getattr(first, "stands_for", type(first))
    if any(getattr(x, "stands_for", type(x)) is not cls or not _is_encoded(x) for x in given):
        raise _mismatch(values, name)
    dtype, is_time = first.dtype, cls in (np.datetime64, np.timedelta64)
    with suppress(TypeError):
        dtype = np.result_type(*(x.dtype for x in given)) if is_time else dtype

    def held(x: Any) -> Any:
        if x is None or x is UNSET or (isinstance(x, encoded.Encoded) and x.dtype == dtype):
            return getattr(x, "held", x)
        if not is_time or (ticks := encoded.ticks_of(x, dtype)) is None:
            raise _mismatch(values, name)
        return ticks

    phi = phi_for(list(map(held, values)), name, varies)
    found = _Wrapped(phi, held, lambda own: encoded.wrapped(lift(own), dtype, cls))
    found.kind = found.kind, dtype
    return found


def _bounds(x: Any) -> tuple[Any, ...]:
    return x.start, x.stop, x.step


def _is_number(x: Any) -> bool:
    if isinstance(x, Value):
        return current().elementwise or not (x.ndim or x.place)
    return isinstance(x, int | float | complex | np.number | np.bool_)


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Container) and isinstance(b, Container):
        return is_same(a.header, b.header)
    if isinstance(a, encoded.Encoded) and isinstance(b, encoded.Encoded):
        return (a.dtype, a.stands_for) == (b.dtype, b.stands_for) and is_same(a.held, b.held)
    if isinstance(a, Value) and isinstance(b, Value) and type(a) is type(b) is Value:
        if a.place and current().procedure and is_detached(a) is not is_detached(b):
            return False
        return a.place == b.place and a.weak == b.weak and bool(a.place or a.node is b.node)
    is_plain = type(a) is type(b) and isinstance(a, int | float | complex | str | np.generic)
    return a is b or (is_plain and repr(a) == repr(b))


def phi_for(values: Sequence[Any], name: str, varies: bool = False) -> Phi:
    """If it `varies`, a number gets a variable even where all these are the same."""
    first = values[0]
    may_vary = varies and (_is_number(first) or isinstance(first, tuple) or times.is_time(first))
    if not may_vary and all(is_same(first, x) for x in values):
        return _Same(first)
    if any(isinstance(x, Container) for x in values):
        return _of_containers(values, name, varies)
    if current().records_statements and any(map(_is_encoded, values)):
        return _of_encoded(values, name, varies)
    if any(x is UNSET or type(x) is Perhaps for x in values):
        given = [x.plain if type(x) is Perhaps else x for x in values if x is not UNSET]
        return _Optional(_held(given, name, True), name)
    return _held(values, name, varies)


def parameter_for(x: Any, fixes_sizes: bool) -> tuple[Phi, Hashable]:
    """A phi for a number, an array or a container in memory, and a key for what it can hold."""
    shapes = current().staged().shapes

    def keeps(size: Dim) -> bool:
        """A variable would not broadcast."""
        return not shapes.is_running(size) and (fixes_sizes or shapes.is_zero(size - 1))

    if isinstance(x, Container):
        header, key = parameter_for(x.header, fixes_sizes)
        return _Wrapped(header, _header, partial(Container, x.base, x.site)), (x.site, key)
    if not (isinstance(x, Value) and x.place):
        return (number := Number([lift(x)])), number.kind
    array = _Array([x], keeps)
    dtype, free, *others = array.kind
    return array, (dtype, tuple(free), *others, *array.known, x.placed().memory.is_numpys)


def _held(values: Sequence[Any], name: str, varies: bool) -> Phi:
    first, trace = values[0], current()
    # A loop that starts from None first tries whether one trip is the end of that.
    may_join = trace.records_statements and (trace.dialect or not varies)
    if any(type(x) is OrNone or (x is None and may_join) for x in values):
        given = [x.plain if type(x) is OrNone else x for x in values if x is not None]
        if given and all(isinstance(x, Value) or _is_number(x) for x in given):
            phi = _held(given, name, True)
            if isinstance(phi.value, Value) and not phi.value.has_two_types:
                return _OrNone(phi, name)
        if given:
            raise _mismatch(values, name)
    if trace.records_statements and all(isinstance(x, range | Range) for x in values):
        bounds = phi_for(list(map(_bounds, values)), name, varies)
        return _Wrapped(bounds, _bounds, lambda own: Range(*own))
    if all(
        isinstance(x, tuple) and type(x) is type(first) and len(x) == len(first) for x in values
    ):
        return _Several(values, name, varies)
    if any(map(subclass_of_number, values)):
        if cls := enum_of(values):
            return _Member(values, cls)
    elif all(map(_is_number, values)):
        kinds = [] if current().elementwise else unions.kinds_of(values)
        if unions.are_absorbed(values, kinds):
            return _Absorbed(values)
        return _Union(values, kinds) if len(kinds) > 1 else Number(list(map(lift, values)))
    if all(isinstance(x, Value) and x.place for x in values):
        if len({(x.type, x.ndim) for x in values}) == 1:
            return _Array(values)
    elif all(is_same(first, x) for x in values):
        return _Same(first)
    raise _mismatch(values, name)


def _mismatch(values: Sequence[Any], name: str) -> NeedsProcedure:
    first = values[0]
    other = next((x for x in values if repr(x) != repr(first)), values[-1])
    error = Mismatch(
        located(
            f"{name} is {first!r:.60} on one path to here, and {other!r:.60} on another. It must "
            "be a number, an array, or a tuple or a container of them, of one dtype and rank"
        )
    )
    sites = map(current().effects.site_of, values)
    return wanting(next((x for x in sites if x and not x.is_barred), None), error)
