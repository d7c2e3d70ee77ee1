"""Spells a compiled loop's looks for Ctrl-C. Trips use up a budget, and a look renews it."""

from opsmith.backends.cpp import braced
from opsmith.backends.cpu.plans import tried
from opsmith.backends.cpu.variables import Variables
from opsmith.ir import sizes
from opsmith.ir.procedure import Loop
from opsmith.passes.computes import Computation

LOOK = ["budget = kStrip;", tried("frame->poll(frame)")]


def polled(trips: str) -> list[str]:
    return braced(f"if (OPS_UNLIKELY((budget -= {trips}) < 0))", LOOK)


def in_polled_strips(ends: tuple[str, str], name: str, weight: int, trips: list[str]) -> list[str]:
    """`trips` go from `start` to `stop`, each of which has `name` after it."""
    start, stop, end = (x + name for x in ("start", "stop", "end"))
    strip = [
        f"{stop} = smaller({end}, {start} + kStrip / {weight} + 1);",
        *polled(f"({stop} - {start}) * {weight}"),
    ]
    first = f"i64 {start} = {ends[0]}, {stop}, {end} = {ends[1]}"
    return braced(f"for ({first}; {start} < {end}; {start} = {stop})", [*strip, *trips])


def counted_trips(own: Variables, loop: Loop[Computation], trip: list[str], name: str) -> list[str]:
    assert loop.counter
    i, count = own.name(loop.counter), own.size(loop.count)
    if sizes.bounds(loop.count)[1] <= 64:
        return braced(f"for ({i} = 0; {i} < {count}; {i}++)", trip)
    trips = braced(f"for ({i} = start{name}; {i} < stop{name}; {i}++)", trip)
    return in_polled_strips(("0", count), name, 1, trips)
