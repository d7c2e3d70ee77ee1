"""A function that calls itself as often as the data says. Its body is traced once, as a subroutine.

The arguments and the result pass through phis that all of its runs share. Each run first copies
the arguments, and its caller at once copies the result.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FunctionType
from typing import Any, NoReturn

from opsmith.errors import NeedsProcedure, NeedsRuntime, eager
from opsmith.frontend.capture.state import current
from opsmith.frontend.frames import user_location
from opsmith.frontend.staging.joins import MOST_ROUNDS, Unreachable, assign, checkpoint, region
from opsmith.frontend.staging.phis import Mismatch, Phi, phi_for
from opsmith.frontend.staging.recorder import in_cpp
from opsmith.frontend.tracing.memory import serials
from opsmith.frontend.tracing.trace import located
from opsmith.ir.procedure import Draft, Loop, Subroutine, SubroutineCall, targets_of

_MOST_INLINED = 8  # calls of a function in itself, which constants and sizes alone decide
_MOST_INLINED_BY_DATA = 1  # those under a loop or a branch on the data
_RESULT = "the result"
Values = dict[str, Any]


def _phis(seen: dict[str, list[Any]]) -> dict[str, Phi]:
    return {name: phi_for(values, name, True) for name, values in seen.items() if values}


def _copied(phis: dict[str, Phi], seen: dict[str, list[Any]]) -> Values:
    own = _phis({name: seen[name] for name in phis})
    assign(current().staged().add([]), own, {name: phi.value for name, phi in phis.items()})
    return {name: phi.value for name, phi in own.items()}


class _Round:
    """One trace of the body. `seen` has what each argument and the result have been so far."""

    def __init__(self, name: str, seen: dict[str, list[Any]]) -> None:
        self._seen, self._known = seen, {key: list(values) for key, values in seen.items()}
        self._arguments = _phis(seen)
        self._result = {key: self._arguments.pop(key) for key in self._arguments.keys() & {_RESULT}}
        self._too_deep = eager(RecursionError, located(f"{name} calls itself too deeply"))
        self._subroutine = Subroutine(self._too_deep)
        self._own: Values = {}  # the body's copies of the arguments
        self._moves: list[tuple[Draft, dict[str, Phi], Values]] = []

    def _pass(self, phis: dict[str, Phi], values: Values) -> None:
        """The move is made once the phis are known to hold these."""
        self._moves.append((current().staged().add([]), phis, values))
        for name, x in values.items():
            self._seen[name] += [x] * (name not in self._own or x is not self._own[name])

    def result(self) -> Any:
        if not self._result:  # no run has been seen to end
            current().staged().fail(1, self._too_deep)
            raise Unreachable
        return _copied(self._result, self._known)[_RESULT]

    def again(self, arguments: Values) -> Any:
        recorder = current().staged()
        self._pass(self._arguments, arguments)
        recorder.refuse_in_try()
        recorder.add(
            SubroutineCall(in_cpp, "recurse", user_location(), [], [], subroutine=self._subroutine)
        )
        recorder.written()
        return self.result()

    def record(self, arguments: Values, body: Callable[[Values], Any]) -> bool:
        """Returns whether the body was traced for all that it meets."""
        recorder, oldest = current().staged(), next(serials)
        demoted = len(recorder.demoted)
        assign(recorder.add([]), self._arguments, arguments)
        loop: Any = Loop(
            [], user_location(), recorder.shapes.up_to("i", 0), 1, subroutine=self._subroutine
        )
        recorder.add(loop)

        def run() -> None:
            self._own = _copied(self._arguments, self._known)
            self._pass(self._result, {_RESULT: body(self._own)})

        with recorder.looping():
            region(loop.body, run)
        with recorder.inside([]):
            kinds = (
                {k: x.kind for k, x in own.items()}
                for own in (_phis(self._seen), self._arguments | self._result)
            )
            if next(kinds) != next(kinds):
                return False
        for block, phis, values in self._moves:
            assign(block, phis, values)
            self._subroutine.shared += targets_of(block[-1])
        return all(memory.serial > oldest for memory in recorder.demoted[demoted:])


def is_recursive(function: FunctionType) -> bool:
    """A trace that finds out is made again."""
    trace = current()
    if not (trace.records_statements and (lessons := trace.staged().lessons)):
        return False
    if function.__code__ in lessons.recursive:
        return lessons.recursive[function.__code__]
    if outer := trace.staged().entered.get(function):
        decided_by_data = sum(a != b for a, b in pairwise([*outer, trace.effects.position()]))
        if len(outer) > _MOST_INLINED or decided_by_data > _MOST_INLINED_BY_DATA:
            _learn(function, True)
    return False


def _learn(function: FunctionType, is_subroutine: bool) -> NoReturn:
    lessons = current().staged().lessons
    assert lessons
    lessons.recursive[function.__code__], lessons.is_stale = is_subroutine, True
    raise NeedsRuntime(located(f"{function.__name__} calls itself"))


@contextmanager
def entered(function: FunctionType, what: Any) -> Iterator[None]:
    """`what` is where an inlined call began, or a subroutine's round."""
    (outer := current().staged().entered.setdefault(function, [])).append(what)
    try:
        yield
    finally:
        outer.pop()


def call(function: FunctionType, traceable: FunctionType, args: Any, kwargs: dict[str, Any]) -> Any:
    bound = inspect.signature(traceable).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = {f"`{name}`": x for name, x in bound.arguments.items()}
    if outer := current().staged().entered.get(function):
        return outer[-1].again(arguments)

    def body(own: Values) -> Any:
        bound.arguments.update((name.strip("`"), x) for name, x in own.items())
        return traceable(*bound.args, **bound.kwargs)

    seen, rewind = {_RESULT: [], **{name: [x] for name, x in arguments.items()}}, checkpoint()
    for _ in range(MOST_ROUNDS):
        try:
            with entered(function, own := _Round(function.__name__, seen)):
                is_settled = own.record(arguments, body)
        except Mismatch:  # as in a walk over Python's objects, which ends if it is inlined
            _learn(function, False)
        if is_settled:
            return own.result()
        rewind()
    raise NeedsProcedure(
        located(f"the types that {function.__name__} takes and gives never settle")
    )
