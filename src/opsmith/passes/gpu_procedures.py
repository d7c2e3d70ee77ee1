"""Schedules a procedure for a GPU, whose host runs the loops and the branches."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from opsmith.errors import TraceError
from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.procedure import Loop, Procedure, PythonCall, walk
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.computes import Computation, Compute, Let, Scheduled, Target
from opsmith.passes.fuse import Policy
from opsmith.passes.placement import Placement
from opsmith.passes.promote import promote
from opsmith.passes.schedule import checked, scheduled_for
from opsmith.passes.vectorise import vectorise

_SHORT = 128  # a loop of a fixed count up to this is as good as its statements written out


def _check_call(call: PythonCall) -> None:
    has_arrays = not all(isinstance(x, Node) for x in call.operands)
    if call.results or (has_arrays and not call.raises):
        raise TraceError(
            f"{call.location}: {call.name} runs in Python, where a function on a GPU can pass only "
            "numbers, and gets nothing back"
        )


def _widths(item: Scheduled) -> list[Dim]:
    """How many elements each of its launches, or its read of the device, covers."""
    if isinstance(item, Compute):
        return [sizes.product(step.shape) for step in item.plan.steps]
    return [1] if isinstance(item, Let) and isinstance(item.source, Layout) else []


def _check_loop(loop: Loop[Computation]) -> None:
    is_short = loop.counter and sizes.bounds(loop.count)[1] <= _SHORT
    items: list[Scheduled] = list(walk(loop.body))
    if not is_short and {n for item in items for n in _widths(item)} == {1}:
        raise TraceError(
            f"{loop.location}: on a GPU this loop would run as one thread, since it works on one "
            f"element at a time, and {loop.reason}"
        )


def _without_idle_loops(
    procedure: Procedure[Node], examples: Mapping[Symbol, Dim]
) -> Procedure[Node]:
    """Empties each loop that makes no trip in this call, under a guard. Its indices may not have
    been proved in range, which would keep it from being a kernel."""
    guards = list(procedure.guards)
    for loop in walk(procedure.body):
        if isinstance(loop, Loop) and loop.counter and loop.reason:
            count = sizes.substitute(loop.count, examples)
            if isinstance(count, int) and count <= 0:
                loop.body = []
                guards.append(sizes.largest(loop.count, 0))
    return replace(procedure, guards=tuple(guards))


def schedule_for_gpu(
    procedure: Procedure[Node],
    examples: Mapping[Symbol, Dim],
    policy: Callable[[tuple[bool, ...]], Policy],
) -> Procedure[Computation]:
    """`examples` has the sizes of a call. `policy` takes a flag for each input of a graph,
    that says whether it is on the host."""
    for item in walk(procedure.body):
        if isinstance(item, PythonCall):
            _check_call(item)
    procedure = vectorise(checked(promote(checked(procedure))))
    placement = Placement(checked(_without_idle_loops(procedure, examples)))
    target = Target(placement.is_on_host, policy, False)
    scheduled = scheduled_for(target, checked(placement.procedure))
    for own in reversed(list(walk(scheduled.body))):  # an inner loop has the better reason
        if isinstance(own, Loop):
            _check_loop(own)
    return scheduled
