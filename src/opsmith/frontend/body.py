"""Runs an operator's body on traced values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opsmith.errors import TraceError

# Importing these fills the table of traced functions.
from opsmith.frontend import complex_math, reductions  # noqa: F401
from opsmith.frontend.branches import NUMERIC, Unmergeable, explore
from opsmith.frontend.conversion import convert
from opsmith.frontend.python_calls import stand_in, traceable
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, handed_over, lift
from opsmith.ir.graph import Location, Node


def place_of(function: Callable[..., Any]) -> str:
    """Where a function is defined, to start a message with."""
    code = getattr(function, "__code__", None)
    return f"{Location(code.co_filename, code.co_firstlineno)}: " if code else ""


def run_body(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strict: bool,
    elementwise: bool = False,
) -> Value | tuple[Value, ...]:
    """Traces one call of `function` into the current trace."""
    trace, body = current(), traceable(function)
    keywords = {
        name: stand_in(value) if callable(value) else value for name, value in kwargs.items()
    }

    def run() -> Any:
        result = body(*handed_over(tuple(args)), **keywords)  # it cannot update its caller's
        return tuple(result) if isinstance(result, list) else result

    before = trace.strict, trace.elementwise
    trace.strict, trace.elementwise = trace.strict or strict, trace.elementwise or elementwise
    try:
        result = explore(run)
    except Unmergeable as error:
        raise TraceError(str(error)) from None
    finally:
        trace.strict, trace.elementwise = before
    results = result if isinstance(result, tuple) else (result,)
    if not results or not all(isinstance(item, (*NUMERIC, np.ndarray)) for item in results):
        problem = f"the body must return a value or a tuple of values, not {result!r:.60}"
        raise TraceError(place_of(function) + problem)
    values: tuple[Value, ...] = handed_over(tuple(map(lift, results)))
    return values if isinstance(result, tuple) else values[0]


def as_output(value: Value) -> Node:
    """The node to store. A Python number takes its framework's default dtype."""
    return convert(value, current().promotion.default(value.type)) if value.weak else value.node
