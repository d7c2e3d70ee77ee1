"""Which traced tensors would share memory, had the body run eagerly.

`y += b` gives the name `y` a new value. Eagerly, it would also change what other names and views
of `y` hold. A graph cannot follow that, so reading one of them afterwards is refused.
"""

from dataclasses import dataclass, field
from math import gcd

from opsmith.errors import TraceError
from opsmith.frontend.trace import current, user_location
from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim

# The functions of NumPy and PyTorch whose results share their first argument's memory.
VIEWS = frozenset(
    "getitem transpose permute_dims permute matrix_transpose t swapaxes moveaxis movedim reshape "
    "view ravel expand_dims unsqueeze squeeze broadcast_to expand flip split chunk unstack unbind "
    "narrow select real imag detach".split()
)
_ANY_SIZE = 720  # stands for a size that no call has given yet


@dataclass(eq=False)
class Memory:
    updated: bool = False  # on any path, which spares most reads a closer look


@dataclass(frozen=True)
class Place:
    memory: Memory = field(default_factory=Memory)
    cuts: tuple[Node, ...] = ()  # each picks a part of the one before

    def viewed(self, whole: Node, view: Node) -> "Place | None":
        """The place of a view of the tensor that is here."""
        cut = _beneath_views(view)
        if cut is _beneath_views(whole):
            return self
        return None if cut.op == "take" else Place(self.memory, (*self.cuts, cut))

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


def _beneath_views(node: Node) -> Node:
    while node.op in ("view", "reshape"):
        node = node.args[0]
    return node


def _indices(start: Dim, step: int, count: Dim) -> range:
    def example(dim: Dim) -> int:
        given = current().shapes.examples
        value = sizes.substitute(dim, {s: given.get(s, _ANY_SIZE) for s in sizes.symbols(dim)})
        assert isinstance(value, int)
        return value

    indices = range(example(start), example(start + step * count), step)
    return indices if step > 0 else indices[::-1]


def _are_apart(a: Node, b: Node) -> bool:
    if "slice" not in (a.op, b.op):  # the real and the imaginary part
        return True
    if a.op != b.op or a.args != b.args:
        return False
    ours, theirs = (map(_indices, *x.attr, x.shape) for x in (a, b))
    return any(
        not (i and j) or i[-1] < j[0] or j[-1] < i[0] or (i[0] - j[0]) % gcd(i.step, j.step)
        for i, j in zip(ours, theirs, strict=True)
    )
