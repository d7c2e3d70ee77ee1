"""Estimates a procedure's work, so that only a loop that is worth it goes to the threads."""

from opsmith.backends.cpu import expressions
from opsmith.ir import sizes
from opsmith.ir.procedure import Loop, blocks_of, targets_of, walk
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.computes import Compute, Let, Scheduled

_GUESS = 16  # for a size, or a count of trips, that the data will decide
_STEP = 40  # cycles to start a kernel


def _own_cost(item: Scheduled) -> Dim:
    if isinstance(item, Compute):
        return sum(_STEP + sizes.floordiv(sizes.product(x.shape), 2) for x in item.plan.steps)
    return expressions.cost([item.node]) if isinstance(item, Let) else 0


def cost_of(block: list[Scheduled]) -> Dim:
    """In cycles, roughly. Sizes that the block itself computes are replaced by a guess."""
    total: Dim = 0
    for item in block:
        inner: tuple[list[Scheduled], ...] = blocks_of(item)
        cost = _own_cost(item) + sum(map(cost_of, inner))
        if isinstance(item, Loop):
            halfway = {item.counter: sizes.floordiv(item.count, 2)} if item.counter else {}
            cost = sizes.substitute(cost + 1, halfway) * (item.count if halfway else _GUESS)
        total += cost
    own = (x for item in walk(block) for x in targets_of(item) if isinstance(x, Symbol))
    return sizes.substitute(total, dict.fromkeys(own, _GUESS))
