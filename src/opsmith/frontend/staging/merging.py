"""Branches and loops in a graph. Each is traced for every outcome, and merged where it ends.

Tracing each outcome of a whole function would double the work with every `if`.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

from opsmith.errors import separate_refusals
from opsmith.frontend.capture import iteration, special_methods
from opsmith.frontend.capture.state import current
from opsmith.frontend.staging import element_loops, regions, sequences
from opsmith.frontend.staging.branches import UNSET, merged
from opsmith.frontend.staging.element_loops import BREAKS, DONE, GOES_ON, RETURNS
from opsmith.frontend.staging.graph_loops import GraphLoop, count_if_reached
from opsmith.frontend.staging.joins import Jumped, Variables
from opsmith.frontend.staging.phis import Mismatch
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir.sizes import Dim

TRIP_COST = 10  # of the budget
_MOST_PEELED = 2
_ENDINGS = {"continue": GOES_ON, "break": BREAKS, "return": RETURNS}


def joined(variables: Variables, live: Sequence[str], body: Callable[[], Any]) -> Any:
    """`live` names the variables that later code may read."""
    before = variables.get()

    def run() -> tuple[Any, ...]:
        variables.set(before)
        result, values = body(), variables.get()
        return result, *(values[name] for name in live)

    result, *values = merged(run)
    variables.set(variables.get() | dict(zip(live, values, strict=True)))
    return result


def until(kind: str, body: Callable[[], Any], default: Any = None) -> Any:
    """Runs code that may jump to here. `default` stands for a jump that brings no value."""
    try:
        return body()
    except Jumped as jump:
        if jump.kind != kind:
            raise
        return default if jump.value is None else jump.value


def _as_test(thing: Any) -> Value | bool:
    if isinstance(thing, Value) and thing.is_size:
        thing = thing != 0
    if not isinstance(thing, Value) or thing.node.number is not None:
        return special_methods.truth(thing)
    return Value(regions.as_test(thing))


@dataclass
class Loop:
    variables: Variables
    carried: Sequence[str]  # live at the top of a trip
    live: Sequence[str]
    body: Callable[[Any], Any]
    otherwise: Callable[[], Any] | None
    test: Callable[[], Any] = lambda: True

    def over(self, iterable: Any, has_jumps: bool) -> None:
        self._run(iterable, has_jumps, lambda: iteration.iterated(sequences.unrolled(iterable)))

    def while_(self, test: Callable[[], Any]) -> None:
        self.test = test
        self._run(None, True, lambda: repeat(None))

    def _run(self, over: Any, has_jumps: bool, each: Callable[[], Iterable[Any]]) -> None:
        def run() -> None:
            trace, is_done = current(), None
            if trace.elementwise:
                is_done = self._iterated(over, has_jumps)
            elif trace.scopes.staging and not trace.handlers():
                is_done = until("break", lambda: self._staged(over), False)
            if is_done is None:
                is_done = until("break", lambda: self._unrolled(each()))
            if self.otherwise and is_done:
                self.otherwise()

        joined(self.variables, self.live, run)

    def _trip(self, item: Any) -> None:
        current().budget.spend(TRIP_COST)
        joined(self.variables, self.carried, partial(until, "continue", partial(self.body, item)))

    def _unrolled(self, each: Iterable[Any]) -> bool:
        for item in each:
            if not special_methods.truth(self.test()):
                break
            self._trip(item)
        return True

    def _staged(self, over: Any) -> Any:
        """As a loop of the graph. Gives whether it ran to its end, or None to leave it to Python.
        A variable's type may settle only after a trip or two, which are then peeled off."""
        each = None if over is None else sequences.items_of(over)
        if over is not None and not (each and sequences.is_staged(each)):
            return None
        holds, done = self.test() if each is None else True, 0
        while True:
            before = self.variables.get()
            try:
                with separate_refusals():
                    found = self._as_graph(each, done, holds)
            except Exception as error:
                self.variables.set(before)
                found = None
                if not isinstance(error, Mismatch) or done == _MOST_PEELED:
                    if regions.is_running(each.count) if each else isinstance(holds, Value):
                        raise
                elif not special_methods.truth(from_dim(each.count) > done if each else holds):
                    return True
                else:
                    self._trip(each and each.at(done))
                    holds, done = self.test(), done + 1
                    continue
            if found is not None:
                return found
            # It may need its counter as a plain int, or constants alone decide its length.
            if each:
                count = operator.index(from_dim(each.count))
                return self._unrolled(map(each.at, range(done, count)))
            if special_methods.truth(holds):
                self._trip(None)
                self._unrolled(repeat(None))
            return True

    def _as_graph(self, each: sequences.Items | None, done: int, holds: Any) -> Any:
        """The trips after the first `done`. `holds` is the test before them."""
        variables, names = self.variables, sorted({*self.carried, *self.live})
        before, trace = variables.get(), current()

        def trip(number: Dim, values: Sequence[Any]) -> tuple[int, Any, Any, Sequence[Any]]:
            variables.set(before | dict(zip(names, values, strict=True)))
            trace.budget.spend(TRIP_COST)
            ending, result = self._ending(each and each.at(number + done))
            goes_on = ending == GOES_ON and _as_test(self.test())
            return ending, goes_on, result, tuple(map(variables.get().get, names))

        if each:
            begins, count = regions.known(True), count_if_reached(each.count - done)
        elif (first := _as_test(holds)) is False:
            return True
        else:
            begins, count = trace.is_reached(), None
            begins = begins if first is True else (Value(begins) & first).node
        loop = GraphLoop(trip, names, [before[x] for x in names], count)
        trips = loop.traced(begins)
        if not each and loop.is_fixed(trips):
            variables.set(before)
            return None
        return self._ended(before, names, loop.results(trips))

    def _ending(self, item: Any) -> tuple[int, Any]:
        """Runs the body. Gives how it ended, and what it returned."""
        try:
            self.body(item)
        except Jumped as jump:
            return _ENDINGS[jump.kind], jump.value if jump.kind == "return" else UNSET
        return GOES_ON, UNSET

    def _ended(self, before: dict[str, Any], names: Sequence[str], found: Sequence[Any]) -> Any:
        ending, result, values = found
        self.variables.set(before | dict(zip(names, values, strict=True)))
        if result is not UNSET and ending == RETURNS:
            raise Jumped("return", result)
        return ending == DONE

    def _iterated(self, over: Any, has_jumps: bool) -> Any:
        """As one operation. Gives whether it ran to its end, or None to leave it to Python."""
        variables, names = self.variables, sorted({*self.carried, *self.live})
        before = variables.get()

        def trip(item: Any, *values: Any) -> tuple[Any, Any, tuple[Any, ...]]:
            variables.set(before | dict(zip(names, values, strict=True)))
            ending, result = (
                self._ending(item) if special_methods.truth(self.test()) else (DONE, UNSET)
            )
            return ending, result, tuple(map(variables.get().get, names))

        found = element_loops.iterate(trip, over, names, [before[x] for x in names], has_jumps)
        variables.set(before)
        return found and self._ended(before, names, found)
