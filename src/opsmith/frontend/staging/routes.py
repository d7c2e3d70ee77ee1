"""The view of a caller's tensor that a graph's loop has picked, as one integer that it can carry.

From its lowest bits up, that has the operand, the route's number, and the integers that only the
trip knew, such as its counter.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opsmith.frontend.capture.state import current
from opsmith.frontend.registry import METHODS
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.lineage import How, Lineage
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.value import Value, constant, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64

_OPERANDS, _ROUTES, _SPARE_BITS = 1 << 9, 1 << 9, 44
LOST = _OPERANDS  # a view that no integer can describe. Whole tensors have smaller codes.


class Slot(NamedTuple):
    position: int


class Route(NamedTuple):
    steps: tuple[tuple[How, Any, bool], ...]  # how, by what, and whether with a gradient
    slots: int


def _width(slots: int) -> int:
    return 1 << _SPARE_BITS // max(slots, 1)


def encoded(operand: Value, chain: Sequence[Lineage]) -> Value:
    """`operand` is the positive code of what the first of the `chain` starts from."""
    trace, lost, varying = current(), constant(LOST, INT64), dict[Any, Slot]()

    def slotted(thing: Any) -> Any:
        if isinstance(thing, tuple):
            return tuple(map(slotted, thing))
        if isinstance(thing, sizes.Size) and trace.shapes.is_declared(thing):
            thing = from_dim(thing)
        is_traced = isinstance(thing, Value)
        return varying.setdefault(thing.node, Slot(len(varying))) if is_traced else thing

    steps = []
    for x in chain:
        by = METHODS["torch"].replay.described(x.by) if x.how is How.STEP else x.by
        if x.how is How.RULE or (x.how is How.STEP and by is None):
            return lost
        steps.append((x.how, slotted(by), x.has_gradient))
    route, known = Route(tuple(steps), len(varying)), trace.eager.routes
    known += [route] * (route not in known)
    if (number := known.index(route) + 2) >= _ROUTES:
        return lost
    width, packed, fits = _width(route.slots), constant(0, INT64), operand < LOST
    for node in reversed(varying):
        own = astype(Value(node), INT64) + width // 2
        packed, fits = packed * width + own, fits & (own >= 0) & (own < width)
    return where(fits, (packed * _ROUTES + number) * _OPERANDS + operand, lost)


def decoded(code: int, routes: Sequence[Route]) -> tuple[int, Route, list[int]]:
    """The operand's index, its route, and what fills the slots."""
    rest, operand = divmod(code, _OPERANDS)
    packed, number = divmod(rest, _ROUTES)
    width = _width((route := routes[number - 2]).slots)
    return operand - 1, route, [packed // width**k % width - width // 2 for k in range(route.slots)]
