"""A group is the nodes of one kernel, and so one loop nest.

Each of its nodes has labels, which name the loop that runs over each of the node's dimensions.
A transpose or a broadcast only changes labels, so it costs nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from opsmith.ir.graph import Check, Node
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Anchor, Fold, Reduce, View

Labels = tuple[int | None, ...]
Use = tuple[Node, Labels]


@dataclass(frozen=True)
class Store:
    use: Use
    target: int | tuple[Node, int]  # an output's index, or a concat and which piece of it


@dataclass(eq=False)
class Group:
    index: int
    sizes: list[Dim]  # of each loop
    reason: str  # why it is not part of an earlier group
    anchor: Node | None = None
    folded: frozenset[int] = frozenset()  # the loops that are reduced or scanned
    folds: dict[Node, Labels] = field(default_factory=dict)  # and the labels of their operands
    # Sums over all the kept loops, as of a norm's gradient for its weight, and the labels of their
    # operands. They are whole only once the kernel has ended.
    column_sums: dict[Node, Labels] = field(default_factory=dict)
    inline: set[Use] = field(default_factory=set)  # computed here
    reads: set[Use] = field(default_factory=set)  # read from memory
    needed: dict[Node, int] = field(default_factory=dict)  # its own nodes' uses elsewhere
    stores: list[Store] = field(default_factory=list)
    checks: list[tuple[Check, Labels]] = field(default_factory=list)

    @property
    def is_map(self) -> bool:
        return not self.anchor and not self.folds

    @property
    def reduces(self) -> bool:
        return any(isinstance(fold.op, Reduce) for fold in self.folds)

    def spans(self, labels: Labels) -> bool:
        return len(set(labels) - {None}) == len(self.sizes)

    def can_store(self, labels: Labels) -> bool:
        """Whether the loops visit each element of such a node exactly once."""
        kept = set(range(len(self.sizes))) - self.folded
        return self.spans(labels) or (self.reduces and set(labels) - {None} == kept)

    def operands(self, use: Use) -> Iterator[Use]:
        node, labels = use
        if isinstance(node.op, Fold):
            yield node.args[0], self.folds[node]
        elif not isinstance(node.op, Anchor):
            for arg in node.args:
                yield arg, tuple(None if d is None else labels[d] for d in dimensions(node, arg))


@dataclass(frozen=True)
class Fusion:
    groups: list[Group]
    owners: dict[Node, tuple[Group, Labels]]  # who stores a node, if anyone reads it
    direct: dict[Node, int]  # concats, and nodes that stand alone, that are built in an output
    inner: dict[Node, tuple[Node, int]]  # concats that are built as a piece of another
    results: list[Node]  # of branches and loops
    unravels: bool  # a take can find a flat index's element at any strides


def natural_labels(shape: Shape) -> Labels:
    loops = iter(range(len(shape)))
    return tuple(None if dim == 1 else next(loops) for dim in shape)


def dimensions(node: Node, arg: Node) -> list[int | None]:
    """For each dimension of an argument, the node's dimension that runs over it."""
    if isinstance(node.op, View):
        sources = node.op.sources
        return [sources.index(d) if d in sources else None for d in range(len(arg.shape))]
    added = len(node.shape) - len(arg.shape)
    return [None if dim == 1 else added + d for d, dim in enumerate(arg.shape)]


def stands_alone(node: Node | None) -> bool:
    """Whether it has a kernel that nothing joins."""
    return node is not None and isinstance(node.op, Anchor) and not node.op.takes_epilogue
