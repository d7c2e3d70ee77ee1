"""Shares the workspace among temporaries, and finds which outputs may overwrite which inputs."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce
from typing import Any

from opsmith.ir import sizes
from opsmith.ir.layouts import Layout
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.kernels import Product
from opsmith.passes.plan import Plan, Step

ALIGNMENT = 64


def buffers(layout: Layout) -> set[Symbol]:
    return set(sizes.symbols(layout.address))


def _overwritten(step: Step, symbol: Symbol, dying: list[Symbol]) -> Symbol | None:
    """A temporary that an epilogue reads for the last time, just where it writes `symbol`.
    Those lines are in the cache already."""
    written = [layout for layout in step.writes if symbol in buffers(layout)]
    if (
        not isinstance(step.kernel, Product)
        or len(written) > 1
        or written[0].address != symbol.size
    ):
        return None
    for old in dying:
        read = [k for k, layout in enumerate(step.reads) if old in buffers(layout)]
        same = replace(written[0], address=old.size)
        if read and all(k >= step.whole and step.reads[k] == same for k in read):
            return old
    return None


def _closest(size: Dim, free: dict[int, dict[Dim, None]]) -> int:
    """The slot that has to grow least, and then the smallest, for some sizes of no importance."""

    def typical(dim: Dim) -> Any:
        return sizes.evaluate(dim, lambda s: min(max(s.low, 61), s.high), max, sizes.floordiv)

    def waste(slot: int) -> tuple[Any, ...]:
        spare = max(map(typical, free[slot]), default=0) - typical(size)
        return size not in free[slot], max(-spare, 0), spare

    return min(reversed(free), key=waste)


def aligned(size: Dim) -> Dim:
    return sizes.floordiv(size + (ALIGNMENT - 1), ALIGNMENT) * ALIGNMENT


def plan_workspace(plan: Plan, allocated: bool = False) -> tuple[list[Dim], dict[Symbol, int]]:
    """Each slot's size, and each temporary's slot. A slot is reused once its tenant is dead.

    A temporary whose size is only known as the plan runs is not in the workspace. With `allocated`,
    this gives the slots of those instead.
    """
    own = {
        symbol
        for symbol, size in plan.temporaries.items()
        if allocated == bool(plan.running and sizes.symbols(size) & plan.running.keys())
    }
    last: dict[Symbol, int] = {}
    for index, step in enumerate(plan.steps):
        for layout in (*step.reads, *step.writes):
            last.update(dict.fromkeys(buffers(layout) & own, index))
    dying = defaultdict(list)
    for symbol, index in last.items():
        dying[index].append(symbol)

    slots: list[dict[Dim, None]] = []  # the sizes of each one's tenants
    slot_of: dict[Symbol, int] = {}
    free: list[int] = []
    for index, step in enumerate(plan.steps):
        written = set().union(*map(buffers, step.writes)) & own
        for symbol in sorted(written - slot_of.keys(), key=lambda symbol: symbol.serial):
            size = plan.temporaries[symbol]
            if not allocated and (spent := _overwritten(step, symbol, dying[index])):
                dying[index].remove(spent)
                free.append(slot := slot_of[spent])
            else:
                if not free:
                    free.append(len(slots))
                    slots.append({})
                slot = _closest(size, {s: slots[s] for s in free[-16:]})
            free.remove(slot)
            slot_of[symbol], slots[slot][size] = slot, None
        free += sorted(slot_of[symbol] for symbol in dying[index])
    return [aligned(reduce(sizes.largest, tenants)) for tenants in slots], slot_of


def safe_overwrites(plan: Plan) -> list[set[int]]:
    """For each output, the inputs that it may be the very same array as.

    Such an input is last read no later than the output is first written, and in that kernel
    only at the element that is being written.
    """
    reads = defaultdict(list)
    writes = defaultdict(list)
    for index, step in enumerate(plan.steps):
        for position, layout in enumerate(step.reads):
            for symbol in buffers(layout):
                reads[symbol].append((index, layout, position < step.whole))
        for layout in step.writes:
            for symbol in buffers(layout):
                writes[symbol].append((index, layout))

    def is_safe(output: Layout, source: Layout) -> bool:
        if len(output.shape) != len(source.shape):
            return False
        (out_symbol,), (in_symbol,) = buffers(output), buffers(source)
        first, written = writes[out_symbol][0]
        same = sizes.bind((source.address, *source.strides), (output.address, *output.strides))
        return all(
            index < first
            or (
                index == first
                and not anywhere
                and len(writes[out_symbol]) == 1
                and [sizes.substitute(d, same) for d in (read.address, *read.strides)]
                == [written.address, *written.strides]
            )
            for index, read, anywhere in reads[in_symbol]
        )

    return [
        {k for k, source in enumerate(plan.inputs) if is_safe(out, source)} for out in plan.outputs
    ]
