"""Estimates a procedure's work, so that only a loop that is worth it gets threads, or vectors."""

from collections.abc import Collection

from opsmith.backends.cpu import expressions
from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.leaves import SizeValue
from opsmith.ir.procedure import If, Jump, Loop, Move, Variable, blocks_of, targets_of, walk
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.computes import Computation, Compute, Let, Scheduled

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


def is_seldom_taken(branch: If[Computation]) -> bool:
    """For one that only notes the position of a best element so far. As a conditional move, each
    trip would wait for the last one's load."""
    match branch.yes, branch.no:
        case [Move(noted), Jump()], [Move(kept), Jump()]:
            has_position = any(isinstance(x.op, SizeValue) for _, x in noted)
            return has_position and all(isinstance(x.op, Variable) for _, x in kept)
    return False


def carries_floats(loop: Loop[Computation]) -> bool:
    moves = (x for x in loop.body if isinstance(x, Move))
    assigned = {to for x in moves for to, _ in x.scalars if to.dtype.kind == "f"}
    return any(isinstance(x, Let) and not assigned.isdisjoint(x.node.args) for x in walk(loop.body))


def is_slower_in_vectors(loop: Loop[Computation], looked_up: Collection[Node]) -> bool:
    """The compiler keeps a sum of floats in order by taking each vector apart, which only pays if
    its terms take a division or a root."""
    items = list(walk(loop.body))
    names = {x.node.op.name for x in items if isinstance(x, Let)}
    is_innermost = not any(isinstance(x, Loop | Compute) for x in items)
    return (
        carries_floats(loop)
        and is_innermost
        and (bool(looked_up) or names.isdisjoint(("divide", "sqrt")))
    )
