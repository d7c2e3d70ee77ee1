"""What a rewritten body calls in place of `if`, `for`, `while` and their kin.

In a procedure they become statements. merging.py has what they do in a graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from opsmith.errors import NeedsProcedure, NeedsRuntime, Signal, TraceError, eager
from opsmith.frontend.array import views
from opsmith.frontend.capture import calls, iteration, special_methods
from opsmith.frontend.capture.encoded import Times
from opsmith.frontend.capture.standins import Container
from opsmith.frontend.capture.state import current
from opsmith.frontend.frames import user_location
from opsmith.frontend.staging import merging, sequences
from opsmith.frontend.staging.joins import (
    MOST_ROUNDS,
    Exit,
    Join,
    Jumped,
    Unreachable,
    Variables,
    assign,
    checkpoint,
    region,
)
from opsmith.frontend.staging.lessons import Unstorable
from opsmith.frontend.staging.phis import Mismatch, phi_for
from opsmith.frontend.staging.ranges import LARGEST
from opsmith.frontend.staging.rewriting import PREFIX
from opsmith.frontend.staging.unions import Absorbed, pythons_part
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.memory import serials
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import MOST_UNROLLED, Value, from_dim, in_dialect, lift
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Node
from opsmith.ir.procedure import Draft, If, Loop
from opsmith.ir.sizes import Dim

Code = Callable[[], Any]
_MOST_TRIPS = 1024
FEW_TRIPS = 32  # which are unrolled, rather than have a container in memory


def _condition(thing: Any) -> Node | bool:
    if isinstance(thing, Container) and not thing.header.may_be_none:
        thing = calls.call(thing.method("__len__"))
    thing = thing.held if isinstance(thing, Times) else thing
    if not isinstance(thing, Value):
        return special_methods.truth(thing)
    if thing.may_be_none:
        own: Any = thing
        thing = branch(own.is_none(), lambda: False, lambda: truth(own.given()))
    if thing.is_size:
        thing = in_dialect(thing) != 0
    if thing.ndim and not (current().procedure or current().elementwise):
        return special_methods.truth(thing)  # which refuses
    if thing.ndim and not current().elementwise:
        if not all(current().shapes.is_zero(size - 1) for size in thing.node.shape):
            raise eager(ValueError, located("a whole array has no one truth value"))
        thing = views.view(thing, ())
    node = convert(thing, BOOL)
    return node if node.number is None else bool(node.number)


def truth(thing: Any) -> Any:
    found = _condition(thing)
    return Value(found, weak=True) if isinstance(found, Node) else found


def negated(thing: Any) -> Any:
    found = _condition(thing)
    return Value((~Value(found)).node, weak=True) if isinstance(found, Node) else not found


def branch(
    test: Any, yes: Code, no: Code, reader: Code = lambda: None, live: Sequence[str] = ()
) -> Any:
    condition = _condition(test)
    if not isinstance(condition, Node):
        return yes() if condition else no()
    if not (trace := current()).procedure:
        return merging.joined(
            Variables(reader), live, lambda: (yes if trace.decide(condition) else no)()
        )
    join = Join("if", variables := Variables(reader), live)
    before = variables.get()
    statement: If[Node | Draft] = join.recorder.add(If(condition, [], []))
    for block, side in ((statement.yes, yes), (statement.no, no)):
        variables.set(before)
        region(block, lambda side=side: join.arrive(side()))  # type: ignore[misc]
    return join.finish()


def statement(run: Code, reader: Code, live: Sequence[str]) -> None:
    """One that may index by what it picks, which is a branch too."""
    run() if current().procedure else merging.joined(Variables(reader), live, run)


@traced()
def fail_if(condition: Node, error: Exception) -> None:
    def fail() -> NoReturn:
        raise error

    branch(Value(condition), fail, lambda: None)


def both(first: Any, second: Code) -> Any:
    return branch(first, second, lambda: first)


def either(first: Any, second: Code) -> Any:
    return branch(first, lambda: first, second)


def chain(left: Any, *links: tuple[Callable[[Any, Any], Any], Code]) -> Any:
    """`a < b < c`."""
    (compare, operand), *rest = links
    found = compare(left, right := operand())
    return both(found, lambda: chain(right, *rest)) if rest else found


def jump(kind: str, value: Any = None) -> NoReturn:
    if procedure := current().procedure:
        target = next(join for join in reversed(procedure.joins) if join.kind == kind)
        if (
            isinstance(target, Exit) and not current().python.managers
        ):  # now, while a refusal can name the line
            target.arrive(value)
            raise Unreachable
    raise Jumped(kind, value)


def before_finally() -> None:
    if current().procedure:
        raise refusal("`finally` cannot be compiled")


def function(body: Code) -> Any:
    if not (procedure := current().procedure):
        return merging.until("return", body)
    if isinstance(innermost := procedure.joins[-1], Exit) and innermost.is_next:
        innermost.is_next = False
        return body()
    return Join("return", Variables()).run(body)


@dataclass
class _Loop:
    variables: Variables
    carried: Sequence[str]  # live at the top of a trip
    body: Callable[[Any], Any]

    def trip(self, item: Any) -> None:
        current().budget.spend(merging.TRIP_COST)
        Join("continue", self.variables, self.carried).run(partial(self.body, item))

    def run(self, items: sequences.Items | None, goes_on: Callable[[int], bool]) -> None:
        """A variable's type may settle only after a trip, so the first can be taken apart. A loop
        that needs its counter as a plain int is unrolled, if it is short."""
        refusal: NeedsProcedure | None = None
        for done in itertools.count():
            is_short = items and isinstance(items.count, int) and items.count - done < 2
            if not is_short and (not refusal or (done == 1 and isinstance(refusal, Mismatch))):
                if not (error := self._attempt(items, done)):
                    return
                is_few = items and isinstance(items.count, int) and items.count <= FEW_TRIPS
                if isinstance(error, NeedsRuntime | Unstorable) and not is_few:
                    raise error
                refusal = error
            try:
                if refusal and done >= MOST_UNROLLED:
                    raise refusal
                if not goes_on(done):
                    return
            except NeedsProcedure as error:
                raise refusal or error from None
            self.trip(items and items.at(done))

    def _attempt(self, items: sequences.Items | None, done: int) -> NeedsProcedure | None:
        recorder, start, rewind = current().staged(), self.variables.get(), checkpoint()
        seen, refusal = {name: [start[name]] for name in self.carried}, None
        for _ in range(MOST_ROUNDS):
            try:
                with recorder.attempt():
                    if self._record(items, done, seen):
                        return None
            except NeedsProcedure as error:
                refusal = error
            rewind()
            self.variables.set(start)
            if refusal:
                return refusal
        return NeedsProcedure(located("the types of this loop's variables never settle"))

    def _record(self, items: sequences.Items | None, done: int, seen: dict[str, list[Any]]) -> bool:
        """Returns whether the body was traced for all that it meets. It adds that to `seen`."""
        recorder, oldest = current().staged(), next(serials)
        phis = {name: phi_for(values, f"`{name}`", True) for name, values in seen.items()}
        assign(recorder.add([]), phis, {name: values[0] for name, values in seen.items()})
        loop: Loop[Node | Draft] = recorder.add(Loop([], user_location()))
        demoted, dialect = len(recorder.demoted), current().dialect
        loop.reorders_sums = bool(dialect and dialect.reorders_sums)
        if items:
            loop.count, loop.is_asked = items.count - done, items.is_parallel
            loop.counter = recorder.shapes.up_to("i", loop.count - 1)
        ends: list[tuple[Draft, dict[str, Any]]] = []

        def trip() -> None:
            self.trip(items.at(loop.counter.size + done) if items and loop.counter else None)
            ends.append((recorder.add([]), self.variables.get()))

        self.variables.set(carried := {name: phi.value for name, phi in phis.items()})
        with recorder.looping(loop.is_asked):
            region(loop.body, trip)
        for block, values in ends:
            with recorder.inside([]):
                for name in phis:
                    seen[name] += [values[name]] * (values[name] is not carried[name])
                if any(phi_for(seen[x], f"`{x}`", True).kind != phis[x].kind for x in phis):
                    return False
            assign(block, phis, values)
        for name, x in carried.items():
            if type(x) is Absorbed and not any(
                pythons_part(end[name])[1] is not None for _, end in ends
            ):
                is_fixed = items and not recorder.shapes.is_running(loop.count)
                if is_fixed and recorder.shapes.is_negative(-loop.count):
                    carried[name] = x.options[1]  # a trip has replaced it
        self.variables.set(carried)
        # An array from before the loop that now has a buffer may have been read without it.
        return all(memory.serial > oldest for memory in recorder.demoted[demoted:])


def _over(loop: _Loop, items: sequences.Items) -> None:
    loop.run(items, lambda done: current().shapes.is_negative(done - items.count))


def _over_grid(loop: _Loop, grid: sequences.Grid, outer: tuple[Dim, ...]) -> None:
    """A loop for each of its dimensions, after those that `outer` has the counters of."""
    count = grid.counts[len(outer)]
    if len(outer) + 1 == len(grid.counts):
        return _over(loop, sequences.Items(count, lambda k: grid.at((*outer, k))))
    own = _Loop(loop.variables, loop.carried, partial(_over_grid, loop, grid))
    _over(own, sequences.Items(count, lambda k: (*outer, k)))


def _over_changing(loop: _Loop, items: sequences.Items) -> None:
    """Each trip asks again how many items there are."""

    def at(k: Dim) -> Any:
        assert items.length
        branch(lift(from_dim(k)) < items.length(), lambda: None, partial(jump, "done"))
        return items.at(k)

    def goes_on(done: int) -> bool:
        if done > 1:
            raise NeedsProcedure(located("this loop cannot be unrolled"))
        return True

    loop.run(sequences.Items(LARGEST, at), goes_on)


def _with_else(end: Join, trips: Code, otherwise: Code | None) -> None:
    def run() -> None:
        trips()
        end.kind = "else"  # where a `break` leaves the loop round this one
        if otherwise:
            otherwise()

    end.run(run)


def for_loop(
    iterable: Any,
    has_jumps: bool,
    body: Callable[[Any], Any],
    otherwise: Code | None,
    reader: Code,
    carried: Sequence[str],
    live: Sequence[str],
) -> None:
    if not current().procedure:
        own = merging.Loop(Variables(reader), carried, live, body, otherwise)
        return own.over(iterable, has_jumps)
    loop = _Loop(Variables(reader), carried, body)

    def run() -> None:
        if (items := sequences.items_of(iterable)) and items.length:
            Join("done", loop.variables, carried).run(partial(_over_changing, loop, items))
        elif items and items.grid:
            _over_grid(loop, items.grid, ())
        elif items:
            _over(loop, items)
        else:
            recorder, unrolled = current().staged(), 0
            for item in iteration.iterated(iterable):
                size = len(recorder.block)
                loop.trip(item)
                if (unrolled := unrolled + (len(recorder.block) > size)) > _MOST_TRIPS:
                    problem = f"Python's own loop is unrolled, up to {_MOST_TRIPS:,} trips"
                    raise TraceError(located(f"{problem}; go over a `range` or an array"))

    _with_else(Join("break", loop.variables, live), run, otherwise)


def while_loop(
    test: Code,
    body: Code,
    otherwise: Code | None,
    reader: Code,
    carried: Sequence[str],
    live: Sequence[str],
    after_test: Sequence[str],
) -> None:
    variables = Variables(reader)
    if not current().procedure:
        return merging.Loop(variables, carried, live, lambda _: body(), otherwise).while_(test)
    tests: list[bool] = []  # whether each had a fixed answer

    def trip(_: None) -> None:
        tests.append(not isinstance(found := truth(test()), Value))
        branch(found, lambda: None, partial(jump, "done"))
        body()

    def goes_on(done: int) -> bool:
        if done > 1 and not tests[-1]:
            raise NeedsProcedure(located("this loop cannot be unrolled"))
        return True

    def repeat() -> None:
        loop = _Loop(variables, carried, trip)
        loop.run(None, goes_on)
        raise Unreachable

    def run() -> None:
        Join("done", variables, after_test).run(repeat)

    _with_else(Join("break", variables, live), run, otherwise)


_CALLED: list[Any] = [
    *(truth, negated, branch, statement, both, either, chain, jump, before_finally, function),
    *(
        for_loop,
        while_loop,
        sequences.called,
        sequences.is_builtin,
        sequences.may_grow,
        sequences.unordered,
        sequences.better,
        sequences.best,
    ),
]
NAMES = {PREFIX + x.__name__.lower(): x for x in (*_CALLED, Signal, list, dict, set)}
