"""Traces a body until it succeeds, conceding more each time. A body is the user's own Python, and
can only show what it needs by failing. What the failed trace noted picks the next strategy."""

from collections.abc import Callable

from opsmith.errors import NeedsProcedure, Unfoldable
from opsmith.frontend.body import prepare
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.capture.versions import Captures, Folding
from opsmith.frontend.promotion import Promotion
from opsmith.frontend.shapes import Shapes
from opsmith.frontend.trace_state import Strategy
from opsmith.ir.graph import Graph
from opsmith.ir.sizes import Dim
from opsmith.operators.definition import Definition


def unknown_size(count: Dim) -> NeedsProcedure:
    return NeedsProcedure(f"{count} depends on the data, so it cannot be a size here; use @ops.jit")


def _next_strategy(failed: BodyTrace) -> Strategy | None:
    """`len` gives a size, unless the body needs an int: it is then traced for each length.
    NumPy makes the arrays of fixed sizes, unless the body writes traced values to them."""
    last = failed.strategy
    if last.gave_length and failed.shapes.undeclared and not last.fixes_lengths:
        return Strategy(fixes_lengths=True, creates_values=last.creates_values)
    return Strategy(creates_values=True) if last.wants_values and not last.creates_values else None


def traced_graph(
    definition: Definition,
    promotion: Promotion,
    captures: Captures,
    run: Callable[[BodyTrace], Graph],
    shapes: Callable[[], Shapes] = Shapes,
) -> tuple[BodyTrace, Graph]:
    """If no strategy helps, the body may need the values of what it captures, as a loop's bound or
    for a library to compute with. Those are then compiled in."""
    strategy, folding, used_operands, first = Strategy(), Folding.NONE, False, None
    while True:
        trace = prepare(BodyTrace(promotion, definition.elementwise, shapes(), captures))
        trace.strategy, trace.reads.folding, trace.on_gpu = strategy, folding, definition.on_gpu
        try:
            with trace.active():
                return trace, run(trace)
        except Exception as caught:
            error = caught
        used_operands |= trace.reads.used_operands
        if definition.elementwise:
            pass  # it sees no sizes, and makes no arrays
        elif trace.data_sizes.counts and not isinstance(error, NeedsProcedure):
            cause, error = error, unknown_size(next(iter(trace.data_sizes.counts.values())))
            error.__cause__ = cause
        elif other := _next_strategy(trace):
            strategy = other
            continue
        if first and isinstance(error, Unfoldable):
            raise first from None
        if folding >= definition.most_folding or not used_operands:
            raise error
        strategy, folding, first = Strategy(), Folding(folding + 1), first or error
