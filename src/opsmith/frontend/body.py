"""Runs an operator's body on traced values."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from opsmith.errors import OpsmithError, TraceError, builtin_kind, error_like

# Importing these fills the table of traced functions.
from opsmith.frontend import complex_math, integers, reductions  # noqa: F401
from opsmith.frontend.branches import NUMERIC, Unmergeable, explore
from opsmith.frontend.conversion import convert
from opsmith.frontend.frames import is_raised_by_user, is_users, tracebacks
from opsmith.frontend.frameworks import is_loaded, part
from opsmith.frontend.python_calls import stand_in, traceable
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, handed_over, lift
from opsmith.ir.graph import Location, Node


def place_of(function: Callable[..., Any]) -> str:
    """Where a function is defined, to start a message with."""
    code = getattr(function, "__code__", None)
    return f"{Location(code.co_filename, code.co_firstlineno)}: " if code else ""


@contextmanager
def _modes(strict: bool, elementwise: bool) -> Iterator[None]:
    trace = current()
    before = trace.strict, trace.elementwise
    trace.strict, trace.elementwise = trace.strict or strict, trace.elementwise or elementwise
    try:
        yield
    finally:
        trace.strict, trace.elementwise = before


def _nodes(result: Any) -> Any:
    items = result if isinstance(result, tuple) else (result,)
    # Each run makes its own overrides, so a backward pass leaves this test to the forward one.
    return None if current().differentiating else [x.node for x in items]


def _as_outermost(run: Callable[[], Any], place: str) -> Any:
    """Watches the body's effects, and gives its line to what Python or a library refused."""
    trace = current()
    trace.root = sys._getframe()
    try:
        with part("torch.functions").intercepted() if is_loaded("torch") else nullcontext():
            return trace.effects.checked(run, _nodes, place)
    except (TypeError, AttributeError, ValueError, IndexError, KeyError, RuntimeError) as error:
        if isinstance(error, OpsmithError) or is_raised_by_user(error):
            raise
        lines = [x for x in tracebacks(error) if is_users(x.tb_frame)]
        place = (
            f"{lines[-1].tb_frame.f_code.co_filename}:{lines[-1].tb_lineno}: " if lines else place
        )
        raise error_like(builtin_kind(error), f"{place}{error}") from error
    finally:
        trace.root = None


def run_body(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strict: bool,
    elementwise: bool = False,
) -> Value | tuple[Value, ...]:
    """Traces one call of `function` into the current trace."""
    body = traceable(function)
    keywords = {k: stand_in(x, k) if callable(x) else x for k, x in kwargs.items()}

    def run() -> Any:
        result = body(*handed_over(tuple(args)), **keywords)  # it cannot update its caller's
        return tuple(result) if isinstance(result, list) else result

    def explored() -> Any:
        try:
            result = explore(run, setting=_modes(strict, elementwise))
        except Unmergeable as error:
            raise TraceError(str(error)) from None
        results = result if isinstance(result, tuple) else (result,)
        if not results or not all(isinstance(item, (*NUMERIC, np.ndarray)) for item in results):
            problem = f"the body must return a value or a tuple of values, not {result!r:.60}"
            raise TraceError(place_of(function) + problem)
        values: tuple[Value, ...] = handed_over(tuple(map(lift, results)))
        return values if isinstance(result, tuple) else values[0]

    result: Value | tuple[Value, ...] = (
        explored() if current().root else _as_outermost(explored, place_of(function))
    )
    return result


def as_output(value: Value) -> Node:
    """The node to store. A Python number takes its framework's default dtype."""
    return convert(value, current().promotion.default(value.type)) if value.weak else value.node
