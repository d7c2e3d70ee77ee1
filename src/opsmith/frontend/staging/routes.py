"""The view that a graph's loop has picked, as one integer that it can carry.

From its lowest bits up, that has the whole tensor, the route's number, and the integers that only
the trip knew, such as its counter. The whole is an operand or, where results may share the body's
own memory, that memory's number and the trip that made it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.lineage import How, Lineage
from opsmith.frontend.tracing.memory import Memory
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.replay import replay_for
from opsmith.frontend.tracing.value import Value, constant, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, INT64

_FIRST_BIRTH, _NUMBER_BITS, _TRIP_BITS = 1 << 8, 9, 26
_NUMBERS = 1 << _NUMBER_BITS  # of operands with memories, and of routes


class Slot(NamedTuple):
    position: int


class Route(NamedTuple):
    steps: tuple[tuple[How, Any, bool], ...]  # how, by what, and whether with a gradient
    slots: int


class Codes(NamedTuple):
    """What one trace's integers mean."""

    routes: Sequence[Route]
    has_births: bool

    @property
    def lost(self) -> int:
        """For what no integer can describe. Whole tensors have smaller codes, and views larger."""
        return _NUMBERS << _TRIP_BITS * self.has_births

    def width(self, slots: int) -> int:
        return 1 << (62 - 2 * _NUMBER_BITS - _TRIP_BITS * self.has_births) // max(slots, 1)

    def decoded(self, code: int) -> tuple[int, Route, list[int]]:
        """The whole tensor's code, the route from it, and what fills the slots."""
        rest, whole = divmod(code, self.lost)
        packed, number = divmod(rest, _NUMBERS)
        route = self.routes[number - 2] if number else Route((), 0)
        width = self.width(route.slots)
        return whole, route, [packed // width**k % width - width // 2 for k in range(route.slots)]


def codes() -> Codes:
    return Codes(current().eager.routes, current().eager.births is not None)


def is_operand(whole: int) -> bool:
    return whole < _FIRST_BIRTH


def _packed(numbers: Sequence[Value], width: int) -> tuple[Value, Value]:
    """As digits, and whether they all fit."""
    packed, fits = constant(0, INT64), constant(True, BOOL)
    for own in reversed(numbers):
        packed, fits = packed * width + own, fits & (own >= 0) & (own < width)
    return packed, fits


def born(memory: Memory) -> Value | None:
    """The code of all of a memory that the body has made, if the trace tells those apart."""
    if (births := (eager := current().eager).births) is None:
        return None
    lost = constant(codes().lost, INT64)
    counters = [astype(from_dim(n), INT64) for first, n in eager.trips if first < memory.serial]
    # Code that runs again, for another path, must give the same nodes, and so the same numbers.
    key = memory.ordinal, None if counters else memory.first
    number = births[key][0] if key in births else _FIRST_BIRTH + len(births)
    births[key] = number, None if counters else memory
    if number >= _NUMBERS:
        return lost
    trip, fits = _packed(counters, 1 << _TRIP_BITS // max(len(counters), 1))
    return where(fits, trip * _NUMBERS + number, lost)


def encoded(whole: Value, chain: Sequence[Lineage]) -> Value:
    """`whole` is the positive code of what the first of the `chain` starts from."""
    trace, varying = current(), dict[Any, Slot]()
    lost = constant(limit := codes().lost, INT64)

    def slotted(thing: Any) -> Any:
        if isinstance(thing, tuple):
            return tuple(map(slotted, thing))
        if isinstance(thing, sizes.Size) and trace.shapes.is_declared(thing):
            thing = from_dim(thing)
        is_traced = isinstance(thing, Value)
        return varying.setdefault(thing.node, Slot(len(varying))) if is_traced else thing

    steps, replay = [], replay_for(trace.ambient.framework)
    for x in chain:
        by = replay.described(x.by) if x.how is How.STEP else x.by
        if x.how is How.RULE or (x.how is How.STEP and by is None):
            return lost
        steps.append((x.how, slotted(by), x.has_gradient))
    route, known = Route(tuple(steps), len(varying)), trace.eager.routes
    known += [route] * (route not in known)
    if (number := known.index(route) + 2) >= _NUMBERS:
        return lost
    width = codes().width(route.slots)
    packed, fits = _packed([astype(Value(x), INT64) + width // 2 for x in varying], width)
    return where(fits & (whole < limit), (packed * _NUMBERS + number) * limit + whole, lost)
