"""Which traced tensors would share memory, had the body run eagerly.

`y += b` gives the name `y` a new value. Eagerly, it would also change what other names and views
of `y` hold. A graph cannot follow that, so reading one of them afterwards is refused.
"""

from dataclasses import dataclass, field
from math import gcd

from opsmith.errors import TraceError
from opsmith.frontend.frames import user_location
from opsmith.frontend.trace import current
from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Reshape, Slice, Structural, View, beneath


@dataclass(eq=False)
class Memory:
    updated: bool = False  # on any path, which spares most reads a closer look


@dataclass(frozen=True)
class Place:
    memory: Memory = field(default_factory=Memory)
    cuts: tuple[Node, ...] = ()  # each picks a part of the one before

    def viewed(self, whole: Node, view: Node) -> "Place | None":
        """The place of a view of the tensor that is here."""
        cut = beneath(view, View, Reshape)
        if cut is beneath(whole, View, Reshape):
            return self
        is_copy = isinstance(cut.op, Structural) and not cut.op.aliases
        return None if is_copy else Place(self.memory, (*self.cuts, cut))

    def update(self) -> None:
        updates = current().path.updates
        updates[self.memory] = updates.get(self.memory, {}) | {self.cuts: user_location()}
        self.memory.updated = True

    def refuse_if_updated(self) -> None:
        for cuts, line in current().path.updates.get(self.memory, {}).items():
            differing = ((a, b) for a, b in zip(cuts, self.cuts, strict=False) if a is not b)
            if (pair := next(differing, None)) is None or not _are_apart(*pair):
                raise Outdated(
                    f"{line}: this updates a tensor in place, and the body then reads that tensor "
                    "through another name or view. Compute a new tensor, as in `y = y + b`, and "
                    "use that"
                )


class Outdated(TraceError):
    """A read of a tensor that was updated in place."""


def _span(start: Dim, step: int, count: Dim) -> tuple[Dim, int, Dim]:
    """The least index, the step, and the greatest index."""
    last = start + step * (count - 1)
    return (start, step, last) if step > 0 else (last, -step, start)


def _are_apart(a: Node, b: Node) -> bool:
    """The reason that they are becomes a guard."""
    if not a.op.aliases and not b.op.aliases:  # the real and the imaginary part
        return True
    if not (isinstance(a.op, Slice) and isinstance(b.op, Slice) and a.args == b.args):
        return False
    reasons: list[Dim] = []  # each is one if it is negative
    ours, theirs = (map(_span, x.starts, x.steps, x.shape) for x in (a.op, b.op))
    for (low, step, high), (other_low, other_step, other_high) in zip(ours, theirs, strict=True):
        gap, unit = low - other_low, gcd(step, other_step)
        reasons += high - other_low, other_high - low, unit * sizes.floordiv(gap, unit) - gap
    reasons += (count - 1 for count in (*a.shape, *b.shape))
    shapes = current().shapes
    reasons.sort(key=lambda reason: sizes.bounds(reason)[1] >= 0)  # those that always hold first
    return any(shapes.now(reason) < 0 and shapes.is_negative(reason) for reason in reasons)
