"""Branches on values: runs code once for each outcome, and merges the results with selects."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, OpsmithError, builtin_kind, is_refusal, refusals
from opsmith.frontend.frames import is_raised_by_user, is_users, tracebacks
from opsmith.frontend.memory import serials
from opsmith.frontend.primitive_calls import where
from opsmith.frontend.trace import MAX_PATHS, Frozen, Path, current
from opsmith.frontend.value import Value, handed_over, lift
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Shape

NUMERIC = (Value, int, float, complex, np.generic)


class _Unset(Frozen):
    def __repr__(self) -> str:
        return "not set"


UNSET = _Unset()


def is_frozen(thing: Any) -> bool:
    if isinstance(thing, tuple):
        return all(map(is_frozen, thing))
    return thing is None or isinstance(thing, (*NUMERIC, str, range, np.dtype, ModuleType, Frozen))


class Unmergeable(Exception):
    """Two outcomes that no select can join, such as two different strings."""

    def __init__(self, condition: Node, yes: Any, no: Any) -> None:
        super().__init__(
            f"{condition.location}: one branch gives {yes!r:.60} and the other {no!r:.60}; "
            "both must give the same number of values, of the same shapes"
        )


@dataclass
class _Raised:
    error: Exception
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
        return yes._make(items) if hasattr(yes, "_make") else tuple(items)
    if not (isinstance(yes, NUMERIC) and isinstance(no, NUMERIC)):
        raise Unmergeable(condition, yes, no)
    if not isinstance(yes, Value) and type(yes) is type(no) and repr(yes) == repr(no):
        return yes
    if not current().elementwise:
        a, b = lift(yes), lift(no)
        fits = promotes or a.type is b.type or a.weak or b.weak
        if not fits or not _same_shape(a.node.shape, b.node.shape):
            raise Unmergeable(condition, yes, no)
        if a.place and a.place == b.place:
            return yes
        if places := [x.place for x in (a, b) if x.place]:
            chosen: Value = handed_over(where(Value(condition), a, b))
            for place in places if chosen.place else ():
                chosen.placed().memory.may_be(place.memory)
            return chosen
    return where(Value(condition), yes, no)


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
            merged[memory] = where(Value(condition), Value(a), Value(b)).node
    return merged


def explore(
    run: Callable[[], Any],
    join: Callable[[Node, Any, Any], Any] = merge,
    setting: AbstractContextManager[Any] | None = None,
) -> Any:
    """The result of `run`, whichever way its conditions fall. The paths run inside `setting`."""
    failures: list[_Raised] = []
    with setting or nullcontext():
        result = _explore(run, join, failures)
    # Only now, for a `try` round this call makes each a branch of the caller's.
    for failure in failures:
        error = failure.error
        kind = type(error) if isinstance(error, OpsmithError) else builtin_kind(error)
        current().check(failure.reached, kind, str(error), error)
    return result


def _explore(
    run: Callable[[], Any], join: Callable[[Node, Any, Any], Any], failures: list[_Raised]
) -> Any:
    trace = current()
    outer = trace.path
    forks: list[_Fork] = []
    oldest = next(serials)
    for _ in range(MAX_PATHS):
        known = {**outer.known, **{fork.condition: fork.choice for fork in forks}}
        path = trace.path = Path(known, dict(outer.taken), contents=dict(outer.contents))
        try:
            result = _run_path(run, path, outer)
        finally:
            trace.path = outer
            # A fork of the caller's may be met here, and the caller goes on under it.
            if met := {x: way for x, way in path.taken.items() if x in outer.known}:
                if outer.before_fork is None and len(met) > len(outer.taken):
                    outer.before_fork = path.before_fork
                outer.taken |= met
        failures += [result] * isinstance(result, _Raised)
        contents = path.contents
        forks += [_Fork(condition, known[condition], []) for condition in path.fresh]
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
            if isinstance(result, _Raised):
                raise result.error
            outer.contents = contents
            return result
        forks[-1].first.append((result, contents))
        forks[-1].choice = not forks[-1].choice
    raise NeedsProcedure(
        f"{forks[-1].condition.location}: the branches here combine into more than {MAX_PATHS} "
        "paths. Move each `if` into a helper function, or use ops.where"
    )


def _read(result: Any) -> Any:
    """Refuses an outdated tensor while its path is at hand: a merge would hide it."""
    if isinstance(result, tuple):
        return list(map(_read, result))
    return result.node if isinstance(result, Value) else None


def _run_path(run: Callable[[], Any], path: Path, outer: Path) -> Any:
    swallowed: list[OpsmithError] = []
    trace, token = current(), refusals.set(swallowed)
    try:
        result = run()
        _read(result)
    except Exception as error:
        if is_refusal(error) and error.__context__ not in swallowed:
            raise
        if not swallowed and (len(path.taken) == len(outer.taken) or not is_eager(error)):
            raise
        result = _Raised(error, trace.is_reached())
    finally:
        refusals.reset(token)
    if swallowed:
        raise swallowed[0] from None
    if path.before_fork is not None:
        branch = list(path.taken)[len(outer.taken)].location
        trace.effects.refuse_under_branch(path.before_fork, lambda: _ignoring(run), branch)
    return result


def _ignoring(run: Callable[[], Any]) -> None:
    with suppress(Exception):
        run()


def is_eager(error: Exception) -> bool:
    """Whether plain Python would raise it here too, and so only where this path is taken."""
    if isinstance(error, OpsmithError) or is_raised_by_user(error):
        return True
    *_, last = tracebacks(error)
    return isinstance(error, ArithmeticError | LookupError | ValueError) and is_users(last.tb_frame)
