"""Branches on values: runs code once for each outcome, and merges the results with selects."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, OpsmithError, Signal, is_refusal, refusals
from opsmith.frontend.capture import raising
from opsmith.frontend.capture.state import current
from opsmith.frontend.staging import origins
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.lineage import How
from opsmith.frontend.tracing.memory import Outdated, serials
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.primitive_calls import branch
from opsmith.frontend.tracing.special_values import subclass_of_number
from opsmith.frontend.tracing.trace import MAX_PATHS, Frozen, Path
from opsmith.frontend.tracing.value import Value, in_dialect, lift, tuple_like
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Shape

Joiner = Callable[[Node, Any, Any], Any]
NUMERIC = (Value, int, float, complex, np.generic)


class _Unset(Frozen):
    def __repr__(self) -> str:
        return "not set"


UNSET = _Unset()
UNSETTLED: Any = object()  # a loop's trip has met a value that it was not traced for


class Unmergeable(Exception):
    """Two outcomes that no select can join, such as two different strings."""

    def __init__(self, condition: Node, yes: Any, no: Any) -> None:
        super().__init__(
            f"{condition.location}: one branch gives {yes!r:.60} and the other {no!r:.60}; "
            "both must give the same number of values, of the same shapes"
        )


@dataclass
class _Raised:
    error: Any  # or a signal
    reached: Node  # whether an element takes its path


@dataclass
class _Fork:
    condition: Node
    choice: bool
    first: list[Any]  # the result and the contents of the other choice, once it has run


def _same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(
        current().shapes.is_zero(x - y) for x, y in zip(a, b, strict=True)
    )


def merge(condition: Node, yes: Any, no: Any, promotes: bool = False) -> Any:
    """Tensors of two dtypes stay apart unless it `promotes`: what follows may differ for them."""
    if yes is no:
        return yes
    if isinstance(yes, tuple) and type(yes) is type(no) and len(yes) == len(no):
        items = [merge(condition, a, b, promotes) for a, b in zip(yes, no, strict=True)]
        return tuple_like(yes)(items)
    is_lost = not promotes and any(map(subclass_of_number, (yes, no)))
    if is_lost or not (isinstance(yes, NUMERIC) and isinstance(no, NUMERIC)):
        raise Unmergeable(condition, yes, no)
    if not isinstance(yes, Value) and type(yes) is type(no) and repr(yes) == repr(no):
        return yes
    if current().dialect and not any(isinstance(x, Value) and x.place for x in (yes, no)):
        yes, no, promotes = in_dialect(yes), in_dialect(no), True
    if not current().elementwise:
        a, b = lift(yes), lift(no)
        fits = promotes or a.type is b.type or a.weak or b.weak
        if not fits or not _same_shape(a.node.shape, b.node.shape):
            raise Unmergeable(condition, yes, no)
        if a.place and b.place and a.place == b.place:
            is_one = a.place.lineage is b.place.lineage or not origins.are_kept()
            return yes if is_one else a.made(How.CHOICE, a, b, by=Value(condition))
        if places := [x.place for x in (a, b) if x.place]:
            chosen: Value = handed_over(branch(Value(condition), a, b))
            for place in places if chosen.place else ():
                chosen.placed().memory.may_be(place.memory)
                chosen.placed().memory.is_choice = True
            origins.give(chosen, origins.chosen(Value(condition), *map(origins.of, (a, b))))
            is_kept = chosen.place and origins.are_kept()
            return chosen.made(How.CHOICE, a, b, by=Value(condition)) if is_kept else chosen
    return branch(Value(condition), yes, no)


@traced()
def picked(condition: Value, yes: Any, no: Any) -> Any:
    """For `min` and `max`, which give one of their arguments."""
    if origins.are_kept() and condition.node.number is None:
        return merge(condition.node, yes, no, promotes=True)
    return branch(condition, yes, no)


def _merged_contents(
    condition: Node, yes: dict[Any, Any], no: dict[Any, Any], oldest: int
) -> dict[Any, Any]:
    """A memory from `oldest` on was made on one path alone."""
    merged = yes | no
    for memory in (x for x in merged if x.serial < oldest):
        a, b = (side.get(memory, memory.first) for side in (yes, no))
        if not (isinstance(a, Node) and isinstance(b, Node)):
            merged[memory] = b if isinstance(a, Node) else a
        elif a is not b:
            merged[memory] = branch(Value(condition), Value(a), Value(b)).node
            sides = (origins.of_content(memory, x) for x in (a, b))
            origins.note(memory, merged[memory], origins.chosen(Value(condition), *sides))
    return merged


def explore(
    run: Callable[[], Any],
    join: Joiner = merge,
    setting: AbstractContextManager[Any] | None = None,
    must_part: Callable[[], bool] | None = None,
) -> Any:
    """The result of `run`, whichever way its conditions fall. The paths run inside `setting`.

    With `must_part`, paths that cannot be joined here are left to the caller: one of them goes on,
    and the caller's own exploration comes back for the others. A path that gives UNSETTLED is the
    last to run.
    """
    failures: list[_Raised] = []
    with setting or nullcontext():
        result = _explore(run, join, failures, must_part)
    # Only now, for a `try` round this call makes each a branch of the caller's.
    for failure in failures:
        raising.fail_where(failure.reached, failure.error)
    return result


def merged(run: Callable[[], Any]) -> Any:
    """Runs part of a body. Its paths are joined where it ends, so that the rest runs once."""
    with current().effects.barrier(False) as barrier:
        try:
            return explore(run, must_part=lambda: barrier.is_broken)
        except OpsmithError as error:
            # Each path keeps its own refusals, but a handler round this part could hide one too.
            if is_refusal(error) and (made := refusals.get()) is not None:
                made.append(error)
            raise


def _explore(
    run: Callable[[], Any],
    join: Joiner,
    failures: list[_Raised],
    must_part: Callable[[], bool] | None,
) -> Any:
    trace = current()
    outer = trace.path
    forks: list[_Fork] = []
    oldest, first = next(serials), None
    fewest = most = trace.eager.memories
    for _ in range(MAX_PATHS):
        trace.eager.memories = fewest
        known = {**outer.known, **{fork.condition: fork.choice for fork in forks}}
        path = trace.path = Path(
            known, dict(outer.taken), [], dict(outer.habit), dict(outer.contents)
        )
        try:
            last, is_stuck = _run_path(run, path, outer, must_part is not None)
        finally:
            trace.path = outer
            most = trace.eager.memories = max(most, trace.eager.memories)
            # A fork of the caller's may be met here, and the caller goes on under it.
            outer.taken |= {x: way for x, way in path.taken.items() if x in outer.known}
        if last is UNSETTLED:
            failures.clear()
            return last
        failures += [last] * isinstance(last, _Raised)
        forks += [_Fork(condition, known[condition], []) for condition in path.fresh]
        own = path, [fork.condition for fork in forks], last
        first = first or own
        try:
            is_stuck |= bool(must_part and (not forks or must_part()))
            found = None if is_stuck else _joined(forks, last, path.contents, join, oldest)
        except Unmergeable:
            if not must_part:
                raise
            is_stuck = True
        if is_stuck:
            # The first has followed the habit, by which the caller finds an endless loop.
            is_jump = isinstance(last, _Raised) and isinstance(last.error, Signal)
            is_kept = is_jump and not (isinstance(first[2], _Raised) or (must_part and must_part()))
            path, conditions, last = first if is_kept else own
            outer.fresh += conditions
            outer.known |= path.known
            outer.taken, outer.habit = path.taken, outer.habit | path.habit
            found, failures[:] = (last, path.contents), []
        if found:
            result, outer.contents = found
            if isinstance(result, _Raised):
                raise result.error
            return result
    raise NeedsProcedure(
        f"{forks[-1].condition.location}: the branches here combine into more than {MAX_PATHS} "
        "paths. Move each `if` into a helper function, or use ops.where"
    )


def _joined(
    forks: list[_Fork], result: Any, contents: dict[Any, Any], join: Joiner, oldest: int
) -> tuple[Any, dict[Any, Any]] | None:
    """Joins each fork that has now gone both ways. If one is left, this turns it and gives None."""
    outer = current().path
    while forks and forks[-1].first:
        fork = forks.pop()
        sides = (result, contents), fork.first[0]
        yes, no = sides if fork.choice else sides[::-1]
        if isinstance(yes[0], _Raised) or isinstance(no[0], _Raised):
            result, contents = no if isinstance(yes[0], _Raised) else yes
            continue
        contents = _merged_contents(fork.condition, yes[1], no[1], oldest)
        before, outer.contents = outer.contents, contents
        try:
            result = join(fork.condition, yes[0], no[0])
        finally:
            outer.contents = before
    if not forks:
        return result, contents
    forks[-1].first.append((result, contents))
    forks[-1].choice = not forks[-1].choice
    return None


def _read(result: Any) -> Any:
    """Refuses an outdated tensor while its path is at hand: a merge would hide it."""
    if isinstance(result, tuple):
        return list(map(_read, result))
    return result.node if isinstance(result, Value) and result.place else None


def _run_path(run: Callable[[], Any], path: Path, outer: Path, may_part: bool) -> tuple[Any, bool]:
    """Its result, and whether that cannot be joined."""
    swallowed: list[OpsmithError] = []
    trace, token, is_stuck = current(), refusals.set(swallowed), False
    try:
        result = run()
        refusals.set(None)
        try:
            _read(result)
        except Outdated:
            if not (is_stuck := may_part):
                raise
    except Signal as signal:
        if not (is_stuck := may_part):
            raise
        result = _Raised(signal, trace.is_reached())
    except Exception as caught:
        if is_refusal(caught) and caught.__context__ not in swallowed:
            raise
        error = raising.as_in_python(caught)
        is_certain = len(path.taken) == len(outer.taken) or not raising.is_eager(error)
        if is_certain and not (swallowed or may_part):
            raise error from error.__cause__
        # A handler must see this path's own variables.
        is_stuck = may_part and (is_certain or bool(trace.handlers()))
        result = _Raised(error, trace.is_reached())
    finally:
        refusals.reset(token)
    if swallowed:
        raise swallowed[0] from None
    return result, is_stuck
