"""Schedules a procedure for a GPU, whose host runs the loops and the branches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from opsmith.errors import TraceError
from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.procedure import Allocate, If, Loop, Procedure, PythonCall, walk
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.computes import Computation, Compute, Let, Scheduled, Target
from opsmith.passes.fuse import Policy
from opsmith.passes.gpu_loops import spread_loops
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


def _host_blocks(item: Scheduled) -> Sequence[list[Scheduled]]:
    if isinstance(item, If):
        return item.yes, item.no
    return [item.body] if isinstance(item, Loop) and not item.is_parallel else []


def _widths(item: Scheduled) -> list[Dim]:
    """How many elements each of its launches, or its reads of the device, cover."""
    if isinstance(item, Compute):
        return [sizes.product(step.shape) for step in item.plan.steps]
    if isinstance(item, Loop) and item.is_parallel:
        return [item.count]
    inner = [n for block in _host_blocks(item) for x in block for n in _widths(x)]
    return [1] if isinstance(item, Let) and isinstance(item.source, Layout) else inner


def _check_loops(block: Sequence[Scheduled], around: str = "") -> None:
    """`around` says why the loop outside the block has no threads either."""
    for item in block:
        own = around
        if isinstance(item, Loop) and item.counter:
            own = f". The loop round it has no threads, since {item.reason}"
        for inner in _host_blocks(item):
            _check_loops(inner, own)
        if not isinstance(item, Loop) or (item.counter and sizes.bounds(item.count)[1] <= _SHORT):
            continue
        if not item.is_parallel and set(_widths(item)) == {1}:
            raise TraceError(
                f"{item.location}: on a GPU this loop would run as one thread, since it works on "
                f"one element at a time, and {item.reason}{around}"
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
    procedure = checked(promote(checked(procedure)))

    def placed(own: Procedure[Node]) -> Procedure[Computation]:
        placement = Placement(checked(_without_idle_loops(own, examples)))
        target = Target(placement.is_on_host, policy, False)
        return scheduled_for(target, checked(placement.procedure))

    scheduled = placed(spread_loops(procedure, examples))
    # Only scheduling shows that a trip must copy an array, which a thread cannot do.
    threaded = (x for x in walk(scheduled.body) if isinstance(x, Loop) and x.is_parallel)
    if any(isinstance(x, Compute | Allocate) for loop in threaded for x in walk(loop.body)):
        scheduled = placed(vectorise(procedure))
    _check_loops(scheduled.body)
    return scheduled
