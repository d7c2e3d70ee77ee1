"""Branches and loops in a graph. Each is traced for every outcome, and merged where it ends.

Tracing each outcome of a whole function would double the work with every `if`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

from opsmith.frontend import element_loops
from opsmith.frontend.branches import UNSET, merged
from opsmith.frontend.capture import items, protocols
from opsmith.frontend.element_loops import BREAKS, DONE, GOES_ON, RETURNS
from opsmith.frontend.staging.joins import Jumped, Variables
from opsmith.frontend.trace import current

TRIP_COST = 10  # of the budget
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


def until(kind: str, body: Callable[[], Any]) -> Any:
    """Runs code that may jump to here."""
    try:
        return body()
    except Jumped as jump:
        if jump.kind != kind:
            raise
        return jump.value


@dataclass
class Loop:
    variables: Variables
    carried: Sequence[str]  # live at the top of a trip
    live: Sequence[str]
    body: Callable[[Any], Any]
    otherwise: Callable[[], Any] | None
    test: Callable[[], Any] = lambda: True

    def over(self, iterable: Any, has_jumps: bool) -> None:
        self._run(iterable, has_jumps, lambda: items.iterated(iterable))

    def while_(self, test: Callable[[], Any]) -> None:
        self.test = test
        self._run(None, True, lambda: repeat(None))

    def _run(self, over: Any, has_jumps: bool, each: Callable[[], Iterable[Any]]) -> None:
        def run() -> None:
            is_done = self._iterated(over, has_jumps) if current().elementwise else None
            if is_done is None:
                is_done = until("break", lambda: self._unrolled(each()))
            if self.otherwise and is_done:
                self.otherwise()

        joined(self.variables, self.live, run)

    def _unrolled(self, each: Iterable[Any]) -> bool:
        for item in each:
            current().budget.spend(TRIP_COST)
            if not protocols.truth(self.test()):
                break
            joined(
                self.variables, self.carried, partial(until, "continue", partial(self.body, item))
            )
        return True

    def _iterated(self, over: Any, has_jumps: bool) -> Any:
        """As one operation. Gives whether it ran to its end, or None to leave it to Python."""
        variables, names = self.variables, sorted({*self.carried, *self.live})
        before = variables.get()

        def trip(item: Any, *values: Any) -> tuple[Any, Any, tuple[Any, ...]]:
            variables.set(before | dict(zip(names, values, strict=True)))
            ending, result = DONE, UNSET
            try:
                if protocols.truth(self.test()):
                    ending = GOES_ON
                    self.body(item)
            except Jumped as jump:
                ending, result = _ENDINGS[jump.kind], jump.value if jump.kind == "return" else UNSET
            return ending, result, tuple(map(variables.get().get, names))

        found = element_loops.iterate(trip, over, names, [before[x] for x in names], has_jumps)
        variables.set(before | dict(zip(names, found[2], strict=True)) if found else before)
        if found and found[1] is not UNSET and found[0] == RETURNS:
            raise Jumped("return", found[1])
        return found and found[0] == DONE
