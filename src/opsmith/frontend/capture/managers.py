"""The hook for `with`. A manager's `__exit__` must run on each way out of its block."""

import dis
import itertools
import sys
import warnings
from types import FunctionType
from typing import Any

from opsmith.frontend import frames
from opsmith.frontend.capture import (
    lookups,
    natives,
    special_methods,
)
from opsmith.frontend.capture.guards import ABSENT
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.tracing.ambient import any_records_gradients
from opsmith.frontend.tracing.trace import refusal


def _may_swallow(function: Any) -> bool:
    """Whether an `__exit__` can return anything but None or False."""
    if type(function) is not FunctionType:
        return True
    steps = [x for x in dis.get_instructions(function) if x.opname != "NOP"]
    given = (
        x if x.opname == "RETURN_CONST" else before
        for before, x in itertools.pairwise(steps)
        if x.opname in ("RETURN_CONST", "RETURN_VALUE")
    )
    return any("CONST" not in x.opname or x.argval for x in given)


class Managed:
    """Stands round the object of a `with`."""

    def __init__(self, manager: Any) -> None:
        self.manager, self._is_mode = manager, kind_of(type(manager)) is Kind.MODE

    def __enter__(self) -> Any:
        trace, cls = current(), lookups.class_of(self.manager)
        if (found := special_methods.special(self.manager, "__enter__")) is ABSENT:
            raise refusal(f"a {cls.__name__} cannot be used in a `with`")
        if self._is_mode and not trace.ambient.grad_enabled and any_records_gradients():
            if not trace.differentiating:
                raise refusal("a body cannot turn gradients on; call it where they are on")
        self.frame = next(filter(frames.is_traced, frames.outwards(sys._getframe())))
        self.depth = len(trace.recorder.joins) if trace.recorder else 0
        # It then counts as a `try`. A procedure that fails runs no more of itself.
        self.sees_errors = kind_of(cls) not in (Kind.MODE, Kind.LOCK) and (
            bool(trace.procedure) or _may_swallow(lookups.class_member(cls, "__exit__"))
        )
        trace.python.managers.append(self)
        return found

    def __exit__(self, *error: Any) -> bool:
        """Our own signals, such as a `return` in the block, are no errors to the manager."""
        current().python.managers.remove(self)
        if self._is_mode:
            return bool(frames.on_behalf(self.manager.__exit__, None, None, None))
        is_error = isinstance(error[1], Exception)
        found = special_methods.special(
            self.manager, "__exit__", *(error if is_error else [None] * 3)
        )
        return is_error and special_methods.truth(found)

    def leave(self) -> None:
        if not self._is_mode:
            special_methods.special(self.manager, "__exit__", None, None, None)


def leave_for(depth: int) -> None:
    """One path of a procedure jumps to the join at this depth, while Python stays in the blocks."""
    trace = current()
    every = list(trace.python.managers)
    try:
        while trace.python.managers and trace.python.managers[-1].depth > depth:
            trace.python.managers.pop().leave()
    finally:
        trace.python.managers[:] = every


def filters_warnings(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It holds only while the body is traced, so it must not turn a warning into an error."""
    is_scoped = any(
        isinstance(x.manager, warnings.catch_warnings) for x in current().python.managers
    )
    if not is_scoped or "error" in (*args[:1], kwargs.get("action")):
        return natives.refused(function)
    return natives.pure(function, args, kwargs)
