"""Runs an operator's body on traced values."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np

from opsmith.errors import Signal, TraceError
from opsmith.frontend import frames

# Importing these fills the table of traced functions.
from opsmith.frontend.array import (
    arranging,  # noqa: F401
    complex_math,  # noqa: F401
    contractions,  # noqa: F401
    creation,  # noqa: F401
    norms,  # noqa: F401
    ordering,  # noqa: F401
    statistics,  # noqa: F401
    writes,  # noqa: F401
)
from opsmith.frontend.capture import callables, calls, known, known_libraries, raising  # noqa: F401
from opsmith.frontend.capture.effects import Effects
from opsmith.frontend.capture.guards import ARGUMENTS
from opsmith.frontend.capture.reads import Reads
from opsmith.frontend.capture.state import BodyTrace, current
from opsmith.frontend.capture.stores import Stores
from opsmith.frontend.registry import framework_of
from opsmith.frontend.staging.branches import NUMERIC, Unmergeable, explore, merge
from opsmith.frontend.tracing import integers, spelling  # noqa: F401
from opsmith.frontend.tracing.ambient import records_gradients
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.special_values import Extreme, subclass_of_number
from opsmith.frontend.tracing.value import Value, as_tuple, lift, tuple_like, values_in
from opsmith.ir.graph import Location, Node

T = TypeVar("T")


def place_of(function: Callable[..., Any]) -> str:
    """Where a function is defined, to start a message with."""
    code = getattr(function, "__code__", None)
    return f"{Location(code.co_filename, code.co_firstlineno)}: " if code else ""


def prepare(trace: BodyTrace, reads: Callable[[BodyTrace], Reads] = Reads) -> BodyTrace:
    """Readies a trace for the user's code."""
    if not hasattr(trace, "reads"):
        trace.effects, trace.stores, trace.budget = Effects(trace), Stores(trace), calls.Budget()
        trace.reads = reads(trace)
    return trace


def as_outermost(run: Callable[[], T], place: str) -> T:
    """Once the body has run, its guards join those of the trace's version."""
    trace = prepare(current())
    trace.python.root, had_gradients = sys._getframe(), records_gradients()
    try:
        result = run()
        if records_gradients() != had_gradients:
            raise TraceError(f"{place}a body can switch gradients only for a `with` block")
    except Exception as error:
        if (own := raising.escaped(error, place)) is error:
            raise
        raise own from own.__cause__
    except BaseException as error:
        if isinstance(error, Signal) or not frames.is_raised_by_user(error):
            raise
        what = type(error).__name__
        raise TraceError(f"{frames.place_of_error(error)}a body cannot raise {what}") from None
    finally:
        trace.python.root = None
    if not trace.reads.is_outgrown:
        trace.effects.refuse_changed_copies()
        trace.reads.commit(trace.stores.finish())
    return result


def adopted(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A static one may be a function or an object, whose own state then needs guards."""
    return {name: current().reads.adopt(x, name) for name, x in keywords.items()}


def _copies(args: Sequence[Any], names: Sequence[str | None], is_outermost: bool) -> list[Any]:
    """The body's own views of its arguments. Writes to those that have names are refused."""
    copies: dict[Any, Any] = {}
    for k, (arg, name) in enumerate(itertools.zip_longest(args, names[: len(args)])):
        own = copies.setdefault(id(arg) if name else (k,), handed_over(arg))
        path = ARGUMENTS.item(k, name or f"argument {k + 1}")
        if isinstance(own, Value) and current().elementwise and is_outermost and not own.weak:
            current().reads.elements[id(own)] = own, path
        if isinstance(own, Value) and own.place and not current().elementwise:
            if name:
                own.place.memory.argument = f"the argument `{name}`"
            if is_outermost:
                current().reads.name(own, path)
        if isinstance(own, Value) and not current().elementwise:
            current().reads.name_like(own, arg)
        copies[k, k] = own
    return [copies[k, k] for k in range(len(args))]


@traced()
def run_body(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strict: bool,
    elementwise: bool = False,
    names: Sequence[str | None] = (),
) -> Value | tuple[Value, ...]:
    """Traces one call of `function` into the current trace. It cannot update its arguments."""
    trace = prepare(current())
    is_outermost = trace.python.root is None
    paths: list[tuple[Node, Any]] = []  # where each is reached, and its result

    def run() -> Any:
        keywords = kwargs if frames.is_ours(function) else adopted(kwargs)
        with trace.stores.path() if is_outermost else nullcontext():
            result = callables.outermost(function, *_copies(args, names, is_outermost), **keywords)
        result = result.pair() if isinstance(result, Extreme) else result
        result = tuple(result) if isinstance(result, list) else result
        if not (trace.elementwise and any(x.has_dims for x in values_in(args))):
            _refuse_subclasses(as_tuple(result), place_of(function))
        # What is merged need not stay in its memory, and a path's own content is at hand now.
        if isinstance(result, tuple | Value):
            own = [Value(x.node, x.weak) if isinstance(x, Value) else x for x in as_tuple(result)]
            result = tuple_like(result)(own) if isinstance(result, tuple) else own[0]
        if current().path.taken and not current().elementwise:
            paths.append((current().is_reached(), result))
        return result

    def explored() -> Value | tuple[Value, ...]:
        paths.clear()
        modes = trace.setting(
            strict=trace.strict or strict,
            elementwise=trace.elementwise or elementwise,
            dialect=None,
        )
        try:
            result = explore(run, partial(merge, promotes=True), modes)
        except Unmergeable as error:
            raise TraceError(str(error)) from None
        results = as_tuple(result)
        kinds = (*NUMERIC, np.ndarray)
        if not results or not all(isinstance(x, kinds) or framework_of(x) for x in results):
            problem = f"the body must return a value or a tuple of values, not {result!r:.60}"
            raise TraceError(place_of(function) + problem)
        values: tuple[Value, ...] = handed_over(tuple(map(lift, results)))
        for reached, own in paths:
            _refuse_promoted(reached, as_tuple(own), values)
        return tuple_like(result)(values) if isinstance(result, tuple) else values[0]

    return as_outermost(explored, place_of(function)) if is_outermost else explored()


def _refuse_subclasses(results: Sequence[Any], place: str) -> None:
    """A kernel gives plain numbers. That is right only for the elements of an array."""
    for cls in filter(None, map(subclass_of_number, results)):
        base = next(x for x in (int, float, complex) if issubclass(cls, x))
        raise TraceError(
            f"{place}the result would be a plain number, and no {cls.__name__}. "
            f"Return {base.__name__}(...) of it, or use @ops.jit"
        )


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
