"""Runs an operator's body on traced values."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np

from opsmith.errors import OpsmithError, TraceError, builtin_kind, error_like

# Importing these fills the table of traced functions.
from opsmith.frontend import (  # noqa: F401
    arranging,
    complex_math,
    contractions,
    creation,
    integers,
    ordering,
    statistics,
    writes,
)
from opsmith.frontend.branches import NUMERIC, Unmergeable, explore, merge
from opsmith.frontend.conversion import convert
from opsmith.frontend.frames import is_raised_by_user, place_of_error
from opsmith.frontend.python_calls import stand_in, traceable
from opsmith.frontend.registry import BODY_HOOKS, is_loaded
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, as_tuple, handed_over, lift
from opsmith.ir.graph import Location, Node

T = TypeVar("T")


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
    # Each run makes its own overrides, so a backward pass leaves this test to the forward one.
    return None if current().differentiating else [x.node for x in as_tuple(result)]


def as_outermost(run: Callable[[], T], place: str, outcome: Callable[[T], Any] = _nodes) -> T:
    """Watches the body's effects, and gives its line to what Python or a library refused."""
    trace = current()
    trace.root = sys._getframe()
    try:
        with BODY_HOOKS["torch"]() if is_loaded("torch") else nullcontext():
            result: T = trace.effects.checked(run, outcome, place)
        return result
    except (TypeError, AttributeError, ValueError, IndexError, KeyError, RuntimeError) as error:
        if isinstance(error, OpsmithError) or is_raised_by_user(error):
            raise
        raise error_like(builtin_kind(error), f"{place_of_error(error) or place}{error}") from error
    finally:
        trace.root = None


def run_body(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strict: bool,
    elementwise: bool = False,
    names: Sequence[str | None] = (),
) -> Value | tuple[Value, ...]:
    """Traces one call of `function` into the current trace. It cannot update its caller's tensors,
    and the trace notes where it tries to, for those that have `names`."""
    body = traceable(function)
    keywords = {k: stand_in(x, k) if callable(x) else x for k, x in kwargs.items()}

    paths: list[tuple[Node, Any]] = []  # where each is reached, and its result

    def run() -> Any:
        copies = handed_over(tuple(args))
        for name, copy in zip(names, copies, strict=False):
            if isinstance(copy, Value) and copy.place:
                copy.place.memory.argument = name
        result = body(*copies, **keywords)
        result = tuple(result) if isinstance(result, list) else result
        # What is merged need not stay in its memory, and a path's own content is at hand now.
        if isinstance(result, tuple | Value):
            own = [Value(x.node, x.weak) if isinstance(x, Value) else x for x in as_tuple(result)]
            result = tuple(own) if isinstance(result, tuple) else own[0]
        if current().path.taken and not current().elementwise:
            paths.append((current().is_reached(), result))
        return result

    def explored() -> Value | tuple[Value, ...]:
        paths.clear()
        try:
            result = explore(run, partial(merge, promotes=True), _modes(strict, elementwise))
        except Unmergeable as error:
            raise TraceError(str(error)) from None
        results = as_tuple(result)
        if not results or not all(isinstance(item, (*NUMERIC, np.ndarray)) for item in results):
            problem = f"the body must return a value or a tuple of values, not {result!r:.60}"
            raise TraceError(place_of(function) + problem)
        values: tuple[Value, ...] = handed_over(tuple(map(lift, results)))
        for reached, own in paths:
            _refuse_promoted(reached, as_tuple(own), values)
        return values if isinstance(result, tuple) else values[0]

    return explored() if current().root else as_outermost(explored, place_of(function))


def _refuse_promoted(reached: Node, own: Sequence[Any], merged: Sequence[Value]) -> None:
    """A result has one dtype, so a call fails if its path would have given another."""
    for value, result in zip(map(lift, own), merged, strict=True):
        if not value.weak and value.type is not result.type:
            current().check(
                reached,
                TraceError,
                f"{reached.location}: this side of the branch gives {value.type}, and another "
                f"{result.type}. Cast them to one dtype",
            )


def as_output(value: Value) -> Node:
    """The node to store. A Python number takes its framework's default dtype."""
    return convert(value, current().promotion.default(value.type)) if value.weak else value.node
