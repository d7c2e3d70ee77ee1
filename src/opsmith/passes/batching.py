"""Batching rules, as in `vmap`: what computes a node for all of a loop's trips at once.

A batched node has the trips as its first dimension. Any other is the same in every trip.
"""

from collections.abc import Sequence
from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, INT64, DType
from opsmith.ir.graph import Location, Node
from opsmith.ir.indexed import Update
from opsmith.ir.leaves import Const, SizeValue
from opsmith.ir.operation import Op
from opsmith.ir.primitives import ADD, PRIMITIVES, Elementwise
from opsmith.ir.procedure import Block
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.ir.structural import (
    Concat,
    Fold,
    Matmul,
    Reshape,
    Scan,
    Slice,
    Sources,
    Take,
    View,
    Window,
    resized,
)


class Unbatchable(Exception):
    """Says why."""


def constant(value: float, dtype: DType = INT64) -> Node:
    return Node(Const(value), (), dtype)


def size_value(dim: Dim) -> Node:
    return constant(dim) if isinstance(dim, int) else Node(SizeValue(dim), (), INT64)


class Batcher:
    """It appends the nodes that it makes to `out`."""

    def __init__(self, counter: Symbol, count: Dim) -> None:
        self.counter, self.count = counter, count
        self.out: Block = []
        self.batched: set[Node] = set()
        self.location: Location | None = None
        trips = self.each(Scan(ADD, (0,)), self.spread(constant(1)))
        # The symbols that differ from trip to trip.
        self.numbers = {counter: self.call("subtract", trips, constant(1))}

    def add(self, op: Op, *args: Node, dtype: DType | None = None) -> Node:
        self.out.append(node := Node.of(op, args, dtype or args[0].dtype, self.location))
        return node

    def each(self, op: Op, *args: Node, dtype: DType | None = None) -> Node:
        self.batched.add(node := self.add(op, *args, dtype=dtype))
        return node

    def view(self, x: Node, sources: Sources, shape: Shape) -> Node:
        own = tuple(None if d is None or x.shape[d] == 1 else d for d in sources)
        return self.each(View(own, shape), x)

    def shape_of(self, x: Node) -> Shape:
        """In one trip."""
        return x.shape[x in self.batched :]

    def spread(self, x: Node) -> Node:
        if x in self.batched:
            return x
        return self.view(x, (None, *range(len(x.shape))), (self.count, *x.shape))

    def _moved(self, x: Node, axis: int, to: int) -> Node:
        order = [d for d in range(len(x.shape)) if d != axis]
        order.insert(to, axis)
        return self.view(x, tuple(order), tuple(x.shape[d] for d in order))

    def _widened(self, x: Node, rank: int) -> Node:
        """With dimensions of size 1 after the trips, for broadcasting."""
        if x not in self.batched or not (more := rank + 1 - len(x.shape)):
            return x
        sources = (0, *[None] * more, *range(1, len(x.shape)))
        return self.view(x, sources, resized(x.shape, 0, self.count, *[1] * more))

    def elementwise(self, op: Op, args: Sequence[Node], dtype: DType) -> Node:
        if self.batched.isdisjoint(args):
            return self.add(op, *args, dtype=dtype)
        rank = max(len(self.shape_of(x)) for x in args)
        return self.each(op, *(self._widened(x, rank) for x in args), dtype=dtype)

    def call(self, name: str, *args: Node) -> Node:
        dtype = BOOL if name in ("less", "equal", "not_equal") else args[-1].dtype
        return self.elementwise(PRIMITIVES[name], args, dtype)

    def varies(self, *dims: Dim) -> bool:
        return any(x in self.numbers for d in dims for x in sizes.symbols(d))

    def number(self, dim: Dim) -> Node:
        """A size as an int64."""
        if not self.varies(dim):
            return size_value(dim)
        total: Node | None = None
        for atoms, factor in sizes.terms(dim).items():
            term = size_value(
                factor * sizes.product(x.size for x in atoms if not self.varies(x.size))
            )
            for atom in (x for x in atoms if self.varies(x.size)):
                term = self.call("multiply", term, self._atom(atom))
            total = self.call("add", total, term) if total else term
        assert total
        return total

    def _atom(self, atom: sizes.Atom) -> Node:
        if isinstance(atom, Symbol):
            return self.numbers[atom]
        name = "maximum" if atom.op == "max" else "floor_divide"
        return self.call(name, self.number(atom.a), self.number(atom.b))

    def wrapped(self, index: Node, size: Dim) -> tuple[Node, Node]:
        """An index from 0 up, and whether that is in range."""
        zero, length = constant(0), self.number(size)
        at = self.call(
            "where", self.call("less", index, zero), self.call("add", index, length), index
        )
        return at, self.call(
            "bitwise_and", self.call("less", constant(-1), at), self.call("less", at, length)
        )

    def node(self, op: Op, args: Sequence[Node], dtype: DType) -> Node:
        """For an operation with an operand or a position that differs from trip to trip."""
        count = self.count
        match op:
            case SizeValue(dim):
                return self.number(dim)
            case Elementwise():
                return self.elementwise(op, args, dtype)
            case Slice():
                return self._slice(op, args[0])
            case Take(axis):
                return self._take(args[0], args[1], axis)
            case View(sources, shape):
                later = (None if d is None else d + 1 for d in sources)
                op = View((0, *later), (count, *shape))
            case Reshape(shape):
                op = Reshape((count, *shape))
            case Window(spans, steps, shape) if not self.varies(*steps):
                shifted = (tuple(d + 1 for d in span) for span in spans)
                op = Window(((0,), *shifted), (1, *steps), (count, *shape))
            case Update(part) if not self.varies(*part.starts, *part.shape):
                op = Update(self._in_each(part))
            case Fold(axes=axes):
                op = replace(op, axes=tuple(d + 1 for d in axes))
            case Concat(axis):
                op = Concat(axis + 1)
            case Matmul():
                pass
            case _:
                raise Unbatchable(f"its {op.name} cannot serve all trips at once")
        return self.each(op, *map(self.spread, args), dtype=dtype)

    def _in_each(self, part: Slice) -> Slice:
        return Slice((0, *part.starts), (1, *part.steps), (self.count, *part.shape))

    def _pace(self, start: Dim) -> int | None:
        """How far it moves with each trip, if that is fixed."""
        pace = sizes.terms(start).get((self.counter,), 0)
        return None if self.varies(start - pace * self.counter.size) else pace

    def _slice(self, op: Slice, x: Node) -> Node:
        """A start that moves at a fixed pace makes a view. Any other makes a gather."""
        whole, paces = self.shape_of(x), list(map(self._pace, op.starts))
        if len({abs(pace) for pace in paces if pace} | ({1} if x in self.batched else set())) > 1:
            paces = [None if pace else pace for pace in paces]  # a window has one step for all
        gathered = [d for d, pace in enumerate(paces) if pace is None]
        starts = [sizes.substitute(start, {self.counter: 0}) for start in op.starts]
        steps, shape = list(op.steps), list(op.shape)
        for d in gathered:
            if shape[d] != 1:
                raise Unbatchable("a slice's start does not move at a fixed pace")
            starts[d], steps[d], shape[d] = 0, 1, whole[d]
        first = Slice(tuple(starts), tuple(steps), tuple(shape))
        if moving := {d: pace for d, pace in enumerate(paces) if pace}:
            x = self._sliding(first, moving, x)
        else:
            x = self.each(self._in_each(first), x) if x in self.batched else self.add(first, x)
        for d in gathered:
            index = self._widened(self.spread(self.number(op.starts[d])), 1)
            x = self._take(x, index, d)
        return x

    def _sliding(self, first: Slice, paces: dict[int, int], x: Node) -> Node:
        """`first` is the first trip's slice."""
        count, rank, (axis, pace) = self.count, len(first.shape), next(iter(paces.items()))
        if x not in self.batched and len(paces) == 1 and first.shape[axis] == 1:
            steps = (*first.steps[:axis], pace, *first.steps[axis + 1 :])
            rows = self.add(Slice(first.starts, steps, resized(first.shape, axis, count)), x)
            sources = (axis, *(None if d == axis else d for d in range(rank)))
            return self.view(rows, sources, (count, *first.shape))
        # A window goes forward from the origin, so an axis that the trips go down is flipped.
        whole, signs = self.shape_of(x), [-1 if paces.get(d, 0) < 0 else 1 for d in range(rank)]
        axes = zip(first.starts, whole, signs, strict=True)
        rest = (sizes.largest(n - start if sign > 0 else start + 1, 0) for start, n, sign in axes)
        origin = Slice(first.starts, tuple(signs), tuple(rest))
        parts = zip(first.steps, signs, first.shape, strict=True)
        own = tuple(1 if n == 1 else step * sign for step, sign, n in parts)
        if min(own) < 0:
            raise Unbatchable("a slice runs against the order of the trips")
        shift = int(x in self.batched)
        x = self.add(self._in_each(origin) if shift else origin, x)
        moving = (0,) * shift + tuple(d + shift for d in paces)
        spans = (moving, *((d + shift,) for d in range(rank)))
        return self.each(Window(spans, (abs(pace), *own), (count, *first.shape)), x)

    def _take(self, x: Node, index: Node, axis: int) -> Node:
        if x not in self.batched:
            return self._moved(self.add(Take(axis), x, index), axis, 0)
        if index not in self.batched:
            return self.each(Take(axis + 1), x, index)
        # Each trip takes from its own part of the trips and the axis, joined.
        length, x = x.shape[axis + 1], self._moved(x, 0, axis)
        joined = (*x.shape[:axis], self.count * length, *x.shape[axis + 2 :])
        at, is_inside = self.wrapped(index, length)
        at = self.call("add", at, self.number(self.counter.size * length))
        at = self.call("where", is_inside, at, size_value(self.count * length))
        return self._take(self.add(Reshape(joined), x), at, axis)
