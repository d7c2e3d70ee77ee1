"""What a rewritten body calls in place of `if`, `for`, `while` and their kin."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from opsmith.errors import NeedsProcedure, TraceError, eager
from opsmith.frontend import views
from opsmith.frontend.conversion import convert
from opsmith.frontend.frames import user_location
from opsmith.frontend.memory import serials
from opsmith.frontend.staging.joins import (
    Exit,
    Join,
    Jumped,
    Objects,
    Unreachable,
    Variables,
    assign,
    region,
)
from opsmith.frontend.staging.results import Text
from opsmith.frontend.staging.sequences import (
    NONE,
    Items,
    best,
    better,
    called,
    is_builtin,
    items_of,
)
from opsmith.frontend.staging.slots import Mismatch, slot_for
from opsmith.frontend.trace import current, located
from opsmith.frontend.value import MOST_UNROLLED, Value, has_values
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Node
from opsmith.ir.procedure import Block, If, Loop
from opsmith.ir.sizes import Dim

__all__ = ["NONE", "Text", "best", "better", "called", "is_builtin"]

Code = Callable[[], Any]
_MOST_TRIPS = 1024
_MOST_ROUNDS = 12  # of tracing a loop's body, until its variables keep their types


def _condition(thing: Any) -> Node | bool:
    if not isinstance(thing, Value) or not current().procedure:
        return bool(thing)
    if thing.is_size:
        thing = thing != 0
    if not current().elementwise:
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
    join = Join("if", variables := Variables(reader), live)
    before, join.objects = variables.get(), Objects()
    statement = join.recorder.add(If(condition, [], []))
    for block, side in ((statement.yes, yes), (statement.no, no)):
        variables.set(before)
        region(block, lambda side=side: join.arrive(side()))  # type: ignore[misc]
    join.objects.refuse_changes()
    return join.finish()


def both(first: Any, second: Code) -> Any:
    return branch(first, second, lambda: first)


def either(first: Any, second: Code) -> Any:
    return branch(first, lambda: first, second)


def chain(left: Any, *links: tuple[Callable[[Any, Any], Any], Code]) -> Any:
    """`a < b < c`."""
    (compare, operand), *rest = links
    found = compare(left, right := operand())
    return both(found, lambda: chain(right, *rest)) if rest else found


def is_among(thing: Any, items: Sequence[Any]) -> Any:
    if not items or not has_values((thing, *items)):
        return thing in items
    return either(thing is items[0] or truth(thing == items[0]), lambda: is_among(thing, items[1:]))


def jump(kind: str, value: Any = None) -> NoReturn:
    target = next(join for join in reversed(current().staged().joins) if join.kind == kind)
    if isinstance(target, Exit):  # now, while a refusal can name the line
        target.arrive(value)
        raise Unreachable
    raise Jumped(kind, value)


def refuse(what: str) -> NoReturn:
    raise TraceError(located(f"{what} cannot be compiled"))


def function(body: Code) -> Any:
    innermost = current().staged().joins[-1]
    if isinstance(innermost, Exit) and innermost.code is sys._getframe(1).f_code:
        innermost.code = None
        return body()
    return Join("return", Variables()).run(body)


@dataclass
class _Loop:
    variables: Variables
    carried: Sequence[str]  # live at the top of a trip
    body: Callable[[Any], Any]

    def trip(self, item: Any) -> None:
        Join("continue", self.variables, self.carried).run(partial(self.body, item))

    def run(self, items: Items | None, goes_on: Callable[[int], bool]) -> None:
        """A variable's type may settle only after a trip, so the first can be taken apart. A loop
        that needs its counter as a plain int is unrolled, if it is short."""
        refusal: NeedsProcedure | None = None
        for done in itertools.count():
            is_short = items and isinstance(items.count, int) and items.count - done < 2
            if not is_short and (not refusal or (done == 1 and isinstance(refusal, Mismatch))):
                if not (error := self._attempt(items, done)):
                    return
                refusal = error
            try:
                if refusal and done >= MOST_UNROLLED:
                    raise refusal
                if not goes_on(done):
                    return
            except NeedsProcedure as error:
                raise refusal or error from None
            self.trip(items and items.at(done))

    def _attempt(self, items: Items | None, done: int) -> NeedsProcedure | None:
        recorder, start, objects = current().staged(), self.variables.get(), Objects()
        size, mark = len(recorder.block), recorder.mark()
        arrivals = [(join, len(join.arrivals), join.objects) for join in recorder.joins]
        seen, refusal = {name: [start[name]] for name in self.carried}, None
        for _ in range(_MOST_ROUNDS):
            try:
                with recorder.attempt():
                    if self._record(items, done, seen, objects):
                        return None
            except NeedsProcedure as error:
                refusal = error
            del recorder.block[size:]
            recorder.forget(mark)
            for join, count, watched in arrivals:
                join.arrivals, join.objects = join.arrivals[:count], watched
            objects.undo()
            self.variables.set(start)
            if refusal:
                return refusal
        return NeedsProcedure(located("the types of this loop's variables never settle"))

    def _record(
        self, items: Items | None, done: int, seen: dict[str, list[Any]], objects: Objects
    ) -> bool:
        """Returns whether the body was traced for all that it meets. It adds that to `seen`."""
        recorder, oldest = current().staged(), next(serials)
        slots = {name: slot_for(values, f"`{name}`", True) for name, values in seen.items()}
        assign(recorder.add([]), slots, {name: values[0] for name, values in seen.items()})
        loop, demoted = recorder.add(Loop([], user_location())), len(recorder.demoted)
        if items:
            loop.count, loop.is_asked = items.count - done, items.is_parallel
            loop.counter = recorder.shapes.up_to("i", loop.count - 1)
        ends: list[tuple[Block, dict[str, Any]]] = []

        def trip() -> None:
            self.trip(items.at(loop.counter.size + done) if items and loop.counter else None)
            ends.append((recorder.add([]), self.variables.get()))

        self.variables.set(carried := {name: slot.value for name, slot in slots.items()})
        region(loop.body, trip)
        objects.refuse_changes()
        for block, values in ends:
            with recorder.inside([]):
                for name in slots:
                    seen[name] += [values[name]] * (values[name] is not carried[name])
                if any(slot_for(seen[x], f"`{x}`", True).kind != slots[x].kind for x in slots):
                    return False
            assign(block, slots, values)
        self.variables.set(carried)
        # An array from before the loop that now has a buffer may have been read without it.
        return all(memory.serial > oldest for memory in recorder.demoted[demoted:])


def for_loop(
    iterable: Any,
    body: Callable[[Any], Any],
    otherwise: Code,
    reader: Code,
    carried: Sequence[str],
    live: Sequence[str],
) -> None:
    loop, shapes = _Loop(Variables(reader), carried, body), current().shapes

    def run() -> None:
        if current().procedure and (items := items_of(iterable)):
            count: Dim = items.count
            loop.run(items, lambda done: shapes.is_negative(done - count))
        else:
            recorder, unrolled = current().staged(), 0
            for item in iterable:
                size = len(recorder.block)
                loop.trip(item)
                if (unrolled := unrolled + (len(recorder.block) > size)) > _MOST_TRIPS:
                    problem = f"Python's own loop is unrolled, up to {_MOST_TRIPS:,} trips"
                    raise TraceError(located(f"{problem}; go over a `range` or an array"))
        otherwise()

    Join("break", loop.variables, live).run(run)


def while_loop(
    test: Code,
    body: Code,
    otherwise: Code,
    reader: Code,
    carried: Sequence[str],
    live: Sequence[str],
    after_test: Sequence[str],
) -> None:
    variables = Variables(reader)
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
        while not current().procedure:
            loop.trip(None)
        loop.run(None, goes_on)
        raise Unreachable

    def run() -> None:
        Join("done", variables, after_test).run(repeat)
        otherwise()

    Join("break", variables, live).run(run)
