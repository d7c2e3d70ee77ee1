"""A loop in an elementwise body, whose length differs from element to element.

staging/merging.py makes a function of one trip. This traces that for a state of variables, until
their types settle, and makes one operation of it. Any other loop stays Python's, and is unrolled.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from opsmith.errors import NeedsProcedure, OpsmithError, separate_refusals
from opsmith.frontend.capture.standins import Range
from opsmith.frontend.capture.state import current
from opsmith.frontend.staging.branches import UNSET, UNSETTLED, explore
from opsmith.frontend.staging.phis import Phi, phi_for
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.trace import MAX_PATHS, located
from opsmith.frontend.tracing.value import Value, constant, has_values, lift, values_in
from opsmith.ir.dtypes import BOOL, INT64
from opsmith.ir.graph import Check, Graph, Marker, Node, ordered
from opsmith.ir.iteration import Iterate
from opsmith.ir.leaves import Input
from opsmith.ir.procedure import Move, Variable
from opsmith.ir.regions import Region

GOES_ON, DONE, BREAKS, RETURNS = range(4)  # how a trip ends
_FAILS = 4  # and up, for each check in it
_MOST_UNROLLED = 8
_MOST_ROUNDS = 12

TripCode = Callable[..., tuple[Any, Any, tuple[Any, ...]]]


class _Loop:
    def __init__(
        self, code: TripCode, over: Range | None, names: Sequence[str], given: Sequence[Any]
    ) -> None:
        self.code, self.over = code, over
        self.names = [*(f"`{name}`" for name in names), "the result"]
        self.seen = [[x] for x in (*given, UNSET)]
        self.ending, self.item = (Value(current().emit(Variable(), (), INT64)) for _ in range(2))
        self.phis: list[Phi] = []
        self.starts: dict[Node, Node] = {}  # each variable of the state

    def _phis(self) -> list[Phi]:
        return [phi_for(seen, name, True) for seen, name in zip(self.seen, self.names, strict=True)]

    def _state(self, ending: Any, item: Any, values: Sequence[Any]) -> dict[Node, Node]:
        move = Move([(self.ending.node, convert(lift(ending), INT64))])
        move.scalars += [(self.item.node, convert(lift(item), INT64))] * bool(self.over)
        for phi, value in zip(self.phis, values, strict=True):
            phi.assign(move, value)
        return dict(move.scalars)

    def _path(self) -> Any:
        """The new state, for one way through a trip."""
        *own, _ = (phi.value for phi in self.phis)
        counter = Value(self.item.node, weak=True)
        ending, result, values = self.code(counter, *own)
        values = (*values, result)
        for seen, phi, value in zip(self.seen, self.phis, values, strict=True):
            seen += [value] * (value is not phi.value)
        if any(a.kind != b.kind for a, b in zip(self.phis, self._phis(), strict=True)):
            return UNSETTLED
        following = self.item + self.over.step if self.over else self.item
        if self.over and ending == GOES_ON:
            ending = where(self.over.has(following), GOES_ON, DONE)
        state = self._state(ending, following, values)
        return tuple(Value(state.get(variable, variable)) for variable in self.starts)

    def traced(self) -> tuple[dict[Node, Node], Sequence[Check]]:
        """The state after a trip, and the checks in it."""
        trace = current()
        for _ in range(_MOST_ROUNDS):
            self.phis, first = self._phis(), self.over.start if self.over else 0
            self.starts = self._state(GOES_ON, first, [seen[0] for seen in self.seen])
            for phi in self.phis:
                self.starts |= {x: _zero(x) for x in phi.variables() if x not in self.starts}
            with trace.on_trial(), trace.effects.barrier(True):
                state, checks = explore(self._path), trace.checks()
            if state is not UNSETTLED:
                return {x: y.node for x, y in zip(self.starts, state, strict=True)}, checks
        raise NeedsProcedure(located("the types of this loop's variables never settle"))

    def is_fixed(self, state: dict[Node, Node]) -> bool:
        """Whether constants alone decide how long it runs."""
        return depends_on_constants_alone([self.ending.node], state, self.starts)

    def result(
        self, state: dict[Node, Node], checks: Sequence[Check]
    ) -> tuple[Value, Any, tuple[Any, ...]]:
        trace, ending = current(), Value(state[self.ending.node])
        for code, check in reversed(list(enumerate(checks, _FAILS))):
            ending = where(Value(check.failed), code, ending)
        state[self.ending.node] = ending.node
        begins = Value(trace.is_reached())
        if self.over:
            begins &= self.over.has(Value(self.starts[self.item.node]))
        self.starts[self.ending.node] = constant(DONE, INT64).node
        trip, fixed = _trip((ending == GOES_ON).node, state)
        args = (begins.node, *self.starts.values(), *fixed)
        last = {x: trace.emit(Iterate(trip, k), args, x.dtype) for k, x in enumerate(state)}
        ending = Value(last[self.ending.node])
        for code, check in enumerate(checks, _FAILS):
            trace.check((ending == code).node, check.kind, check.message)
        *values, result = (phi.renamed(last) for phi in self.phis)
        return ending, getattr(result, "plain", result), tuple(values)


def depends_on_constants_alone(
    roots: Sequence[Node], state: Mapping[Node, Node], starts: Mapping[Node, Node]
) -> bool:
    """On every trip. `state` has what each variable becomes, and `starts` what it is at first."""
    needed = list(roots)
    for root in needed:
        for node in ordered([root]):
            if node in state:
                needed += {state[node], starts[node]}.difference(needed)
            elif not node.args and node.number is None:
                return False
    return True


def _zero(like: Node) -> Node:
    return convert(constant(False, BOOL), like.dtype)


def _trip(goes_on: Node, state: dict[Node, Node]) -> tuple[Region, list[Node]]:
    """Also gives what it uses that is the same on every trip."""
    roots = (goes_on, *state.values())
    inputs = {x: Node(Input(k), (), x.dtype) for k, x in enumerate(state)}
    own = dict(inputs)

    def operand(node: Node) -> Node:
        if node not in own and node.number is None:
            return inputs.setdefault(node, Node(Input(len(inputs)), (), node.dtype))
        return own.get(node, node)

    for node in ordered(roots):
        if any(arg in own for arg in node.args):
            args = tuple(map(operand, node.args))
            is_same = isinstance(node.op, Marker) or node.op.aliases  # a trip sees one element
            own[node] = args[0] if is_same else Node(node.op, args, node.dtype)
    outputs = tuple(map(operand, roots))
    return Region(Graph(tuple(inputs.values()), outputs), len(state)), list(inputs)[len(state) :]


def _varies(bound: Value) -> bool:
    return bound.node.number is None and bound.node not in current().numbers.choices


def _can_unroll(code: TripCode, given: Sequence[Any]) -> bool:
    def run() -> int:
        ending, values = GOES_ON, tuple(given)
        while ending == GOES_ON:
            current().budget.spend()
            ending, _, values = code(None, *values)
        return 0

    with current().on_trial(), current().effects.barrier(True), suppress(NeedsProcedure):
        return not explore(run)
    return False


def iterate(
    code: TripCode, over: Any, names: Sequence[str], given: Sequence[Any], may_end_early: bool
) -> tuple[Any, Any, tuple[Any, ...]] | None:
    """How it ended, what it returned, and the variables that `names` has, which start as
    `given`. None leaves the loop to Python. A `while` is `over` None."""
    trace = current()
    if isinstance(over, Range) and not any(map(_varies, values_in(over.bounds))):
        over = over.concrete()
    if isinstance(over, range):
        is_unrolled = len(over) <= (MAX_PATHS - 1 if trace.differentiating else _MOST_UNROLLED)
        if is_unrolled or not may_end_early:
            return None
        over = Range(over.start, over.stop, over.step)
    elif not isinstance(over, Range | None):
        return None
    elif over is None and trace.differentiating and _can_unroll(code, given):
        return None
    loop = _Loop(code, over, names, given)
    try:
        with separate_refusals():
            state, checks = loop.traced()
    except (OpsmithError, TypeError, LookupError):
        if over and has_values(over.bounds):
            raise
        return None  # it may need its counter as a plain int
    return None if loop.is_fixed(state) else loop.result(state, checks)
