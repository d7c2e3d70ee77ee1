"""The hook for calls. It only asks the table for a handler, so any layer may make a call."""

from collections import Counter
from types import CodeType, MethodType
from typing import Any

from opsmith.errors import eager
from opsmith.frontend.capture import (
    lookups,
    table,
)
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value

_MOST_STEPS = 3_000_000  # operators, in one trace


class Budget:
    """Ends a trace that Python's own loops or recursion would keep going for minutes."""

    def __init__(self) -> None:
        self.left = _MOST_STEPS
        self.running: Counter[CodeType] = Counter()

    def spend(self, steps: int = 1) -> None:
        self.left -= steps
        if self.left < 0:
            raise refusal(
                "tracing this takes too long, as each call and each trip of Python's own loops is "
                "followed. Write recursion as a loop, and compute constants outside"
            )


def born(thing: Any) -> Any:
    return current().effects.born(thing)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = function.concrete() if isinstance(function, StandIn) else function
    if handler := table.handler_of(function):
        return handler(function, args, kwargs)
    if isinstance(function, Value) or not callable(function):
        name = lookups.class_of(function).__name__
        raise eager(TypeError, located(f"{name!r} object is not callable"))
    own = lookups.class_member(type(function), "__call__")
    return call(MethodType(own, function), *args, **kwargs)
