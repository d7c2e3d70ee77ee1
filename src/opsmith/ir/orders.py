"""The order in which a tensor's dimensions lie in memory, and which one eager code gives a result.

An order only chooses loops and new arrays' strides. Every kernel is right for any strides.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from opsmith.ir import sizes
from opsmith.ir.graph import Node, ordered
from opsmith.ir.indexed import Scatter, ScatterAlong, Sort, TakeAlong, Update
from opsmith.ir.primitives import Elementwise
from opsmith.ir.sizes import Shape
from opsmith.ir.sparse import SparseProduct
from opsmith.ir.structural import Concat, Fold, Reshape, Slice, View, Window

Order = tuple[int, ...]  # dimensions, outermost first
# Strides, reduced to their ranks from 1 up. 0 is for a dimension that could lie anywhere, as it is
# broadcast or has one element. None at all stands for C order.
Ranks = tuple[int, ...]


def picked(items: Sequence[Any], order: Iterable[int]) -> tuple[Any, ...]:
    return tuple(items[d] for d in order)


def is_c_order(order: Order) -> bool:
    return order == tuple(range(len(order)))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def ranks_of(shape: Sequence[Any], strides: Sequence[int]) -> Ranks:
    """As `write_order` of native/extension/core.h gives them."""
    if 0 in shape:
        return ()
    keys = [(abs(s) * (n > 1), -d) for d, (n, s) in enumerate(zip(shape, strides, strict=True))]
    live = sorted(key for key in keys if key[0])
    return tuple(live.index(key) + 1 if key[0] else 0 for key in keys)


def dense_ranks(shape: Shape, order: Order = ()) -> Ranks:
    place = order.index if order else int
    return tuple(0 if n == 1 else len(shape) - place(d) for d, n in enumerate(shape))


def common_order(operands: Iterable[Ranks], rank: int) -> Order:
    """Theirs where they agree, and else C's. It is NumPy's rule, as is `MemoryOrder` in C++."""
    padded = [(*[0] * (rank - len(own)), *own) for own in operands]
    order: list[int] = []  # innermost first
    for d in reversed(range(rank)):
        place = len(order)
        for index, other in reversed(list(enumerate(order))):
            inward = [own[d] < own[other] for own in padded if own[d] and own[other]]
            if not all(inward):
                break
            place = index if inward else place
        order.insert(place, d)
    return tuple(order[::-1])


def order_after_reshape(old: Shape, new: Shape, order: Order) -> Order | None:
    """None if the reshape merges dimensions that are not adjacent in memory."""
    olds, news = ([d for d, n in enumerate(shape) if n != 1] for shape in (old, new))
    ranks = {d: k for k, d in enumerate(d for d in order if d in olds)}
    places: dict[int, int] = {}
    while olds and news:
        counts = ((i, j) for i in range(1, len(olds) + 1) for j in range(1, len(news) + 1))
        # Sizes may be equal without showing it, as after a split into groups.
        tails = zip(picked(old, olds[:0:-1]), picked(new, news[:0:-1]), strict=False)
        shared = len([*takewhile(lambda pair: pair[0] == pair[1], tails)])
        i, j = next(
            (
                (i, j)
                for i, j in counts
                if sizes.product(picked(old, olds[:i])) == sizes.product(picked(new, news[:j]))
            ),
            (len(olds) - shared, len(news) - shared),
        )
        if [ranks[d] for d in olds[:i]] != list(range(ranks[olds[0]], ranks[olds[0]] + i)):
            return None
        places |= dict.fromkeys(news[:j], ranks[olds[0]])
        del olds[:i], news[:j]
    return tuple(sorted(range(len(new)), key=lambda d: places.get(d, -1)))


@dataclass(frozen=True)
class EagerOrders:
    """How a trace's results take their operands' order."""

    as_torch: bool = False  # most of PyTorch's operators give C order, and NumPy's keep theirs
    fixed: Mapping[Node, Order] = field(default_factory=dict)  # whatever their operands'
    like: Mapping[Node, Node] = field(default_factory=dict)  # it takes that other one's
    of_all: tuple[Node, ...] = ()  # each result follows all of these, as a ufunc's does

    def of(self, roots: Sequence[Node], leaf: Callable[[Node], Ranks]) -> list[Order]:
        if self.of_all:
            operands = [leaf(x) or dense_ranks(x.shape) for x in self.of_all]
            return [common_order(operands, len(root.shape)) for root in roots]
        known: dict[Node, Ranks] = {}

        def visit(nodes: Sequence[Node]) -> None:
            for node in ordered(nodes, lambda x: x not in known and len(x.shape) > 0):
                if node not in known:
                    known[node] = ()  # what it is like may depend on it
                    visit([self.like[node]] if node in self.like else ())
                    known[node] = self._ranks(node, known, leaf) if node.shape else ()

        visit(roots)
        return [common_order([known[root]], len(root.shape)) for root in roots]

    def _ranks(self, node: Node, known: dict[Node, Ranks], leaf: Callable[[Node], Ranks]) -> Ranks:
        """Where PyTorch's result is in C order, so are its views, which operators' bodies take."""
        op, shape, rank = node.op, node.shape, len(node.shape)

        def ranks(x: Node) -> Ranks:
            return known.get(x) or dense_ranks(x.shape)

        def following(*operands: Node) -> Ranks:
            if not any(map(known.get, operands)):
                return ()
            if not any(any(ranks(x)) for x in operands):
                return (0,) * rank
            return dense_ranks(shape, common_order(map(ranks, operands), rank))

        def as_image(*operands: Node) -> Ranks:
            if rank < 4 or not (found := following(*operands)):
                return ()
            order = channels_last(rank)
            long = [d for d in order if shape[d] != 1]
            fits = long == sorted(long, key=lambda d: -found[d])
            return dense_ranks(shape, order) if fits else ()

        if node in self.fixed:
            return dense_ranks(shape, self.fixed[node])
        alike = as_image if self.as_torch else following
        if node in self.like:
            return alike(self.like[node])
        if not node.args:
            return leaf(node) or dense_ranks(shape)
        first = node.args[0]
        if self.as_torch and op.aliases and first.shape and not known.get(first):
            return ()
        match op:
            case Elementwise() | Slice():
                return ranks(first) if isinstance(op, Slice) else following(*node.args)
            case View(sources):
                return tuple(0 if d is None else ranks(first)[d] for d in sources)
            case Window(spans):
                return tuple(max(picked(ranks(first), span), default=0) for span in spans)
            case Reshape():
                old = common_order([ranks(first)], len(first.shape))
                order = None if is_c_order(old) else order_after_reshape(first.shape, shape, old)
                return dense_ranks(shape, order) if order else ()
            case Concat():
                return alike(*node.args)
            case SparseProduct():
                return alike(first)
            case Update():
                return following(first if any(ranks(first)) else node.args[1])
            case Scatter() | ScatterAlong() | Sort():
                return following(first)
            case TakeAlong() if not self.as_torch:
                return following(node.args[1])
            case Fold(finds_first=False) if not self.as_torch:
                return following(first)
        return ()
