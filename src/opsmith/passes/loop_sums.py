"""Turns an innermost loop whose sums may add in any order into reductions, which use vectors."""

from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.indexed import TakeAlong
from opsmith.ir.procedure import (
    Block,
    Fail,
    If,
    Index,
    Loop,
    Procedure,
    PythonCall,
    Store,
    walk,
)
from opsmith.ir.structural import Take
from opsmith.passes.batching import Unbatchable
from opsmith.passes.computes import is_single
from opsmith.passes.parallel import Serial, Trips
from opsmith.passes.vectorise import Vectoriser

_FEWEST_TRIPS = 8


def _is_simple(loop: Loop[Node]) -> bool:
    """It works on one element at a time, and an error cannot come between two of its writes."""
    items = list(walk(loop.body))
    kinds = set(map(type, items))
    is_scalar = all(
        is_single(x) or x.op.aliases or not x.args for x in items if isinstance(x, Node)
    )
    is_nested = any(isinstance(x, Loop | PythonCall) for x in items)
    return is_scalar and not is_nested and (Store not in kinds or kinds.isdisjoint((Index, Fail)))


def _as_reductions(loop: Loop[Node], procedure: Procedure[Node]) -> Block | None:
    if loop.is_asked or sizes.bounds(loop.count)[1] < _FEWEST_TRIPS or not _is_simple(loop):
        return None
    try:
        sums = Trips(loop, procedure).check()
        if not any(x.dtype.kind == "f" for x in sums):  # the compiler reorders the others itself
            return None
        block = Vectoriser(loop, sums).run()
    except (Serial, Unbatchable):
        return None
    gathers = any(isinstance(x, Node) and isinstance(x.op, Take | TakeAlong) for x in walk(block))
    return None if gathers else block  # which would cost more than the order saves


def _changed(block: Block, procedure: Procedure[Node]) -> Block:
    done: Block = []
    for item in block:
        if isinstance(item, If):
            done.append(If(item.condition, *(_changed(x, procedure) for x in (item.yes, item.no))))
        elif not isinstance(item, Loop):
            done.append(item)
        elif item.reorders_sums and item.counter and (own := _as_reductions(item, procedure)):
            # A loop of one trip, since short kernels in a loop are spared a driver.
            done.append(Loop(own, item.location, sizes.Symbol("i", 0, 1), 1))
        else:
            done.append(item.around(_changed(item.body, procedure)))
    return done


def reorder_sums(procedure: Procedure[Node]) -> Procedure[Node]:
    if not any(isinstance(x, Loop) and x.reorders_sums for x in walk(procedure.body)):
        return procedure
    return replace(procedure, body=_changed(procedure.body, procedure))
