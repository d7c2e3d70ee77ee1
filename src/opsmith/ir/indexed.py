"""More rows for structural.py's table: the operations that write, sort and search."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opsmith.errors import BoundsError, PlaceError, own_errors
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64
from opsmith.ir.graph import Node
from opsmith.ir.primitives import ADD, MAXIMUM, MINIMUM, Primitive
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import (
    Anchor,
    Array,
    Loops,
    Matmul,
    Number,
    Pairs,
    Slice,
    Sources,
    Take,
    resized,
)


@dataclass(frozen=True)
class Update(Anchor):
    """Its first operand, with the second in place of one slice."""

    part: Slice

    name = "update"
    arity = 2
    overwrites = is_rounded = only_moves_and_adds = True

    def result_shape(self, *operands: Shape) -> Shape:
        return operands[0]

    def agreements(self, *operands: Shape) -> Pairs:
        return zip(self.part.shape, operands[1], strict=True)

    def reference(self, number: Number, *operands: Array) -> Any:
        result = operands[0].copy()
        places = np.arange(result.size).reshape(result.shape)
        result.flat[self.part.reference(number, places)] = operands[1]
        return result

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        part = m.apply(self.part, g)
        return part if k else m.updated(g, self.part, m.zeros_like(part))


@dataclass(frozen=True)
class GroupedMatmul(Anchor):
    """A batch of matrices, each times the one of a stack that its index picks. It is fastest where
    equal indices are adjacent. Something else must check them."""

    name = "grouped"
    arity = 3
    takes_epilogue = True

    def result_shape(self, *operands: Shape) -> Shape:
        return (*operands[0][:-1], operands[1][-1])

    def agreements(self, *operands: Shape) -> Pairs:
        a, b, indices = operands
        return (a[0], indices[0]), (a[2], b[1])

    def loops(self, *operands: Shape) -> Loops:
        """A matmul's, and then the stack."""
        (batch, rows, depth), (stack, _, cols) = operands[:2]
        own = (2, None, 1, 0, None), (1, 2, None, None, 0), (None, None, None, 0, None)
        return Loops((depth, cols, rows, batch, stack), own, (None, 2, 1, 0, None))

    def reference(self, number: Number, *operands: Array) -> Any:
        a, b, indices = operands
        return Matmul().reference(number, a, b.take(indices, 0, mode="clip"))

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        raise AssertionError("only a pass makes it")


class Routine(Anchor):
    """Its kernel is the template of its name in routines.h. None computes in a half type."""

    is_rounded = True

    def options(self) -> list[str]:
        """The template's arguments, after the type of its elements."""
        return []

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        raise AssertionError("a trace for gradients has only integer results of it")


def _scattered(base: Array, key: Any, values: Array, combine: Primitive | None) -> Array:
    result = base.copy()
    with own_errors("scatter"):
        if combine:
            getattr(np, combine.name).at(result, key, values)
        else:
            result[key] = values
    return result


@dataclass(frozen=True)
class Scatter(Routine):
    """Take's inverse. Its operands are a base, int64 indices, and values, taken in C order."""

    axis: int
    combine: Primitive | None = None  # of what is there and a value; without one, the last stays

    name = "scatter"
    arity = 3
    overwrites = True
    failure = Take.failure

    def result_shape(self, *operands: Shape) -> Shape:
        return operands[0]

    def agreements(self, *operands: Shape) -> Pairs:
        return zip(Take(self.axis).result_shape(*operands[:2]), operands[2], strict=True)

    def loops(self, *operands: Shape) -> Loops:
        taking = Take(self.axis).loops(*operands[:2])
        base, indices = taking.operands
        return replace(
            taking, operands=(indices, taking.result), result=base, indexed=(-1, self.axis)
        )

    def options(self) -> list[str]:
        return [f"routines::k{self.combine.name.title() if self.combine else 'Replace'}"]

    def reference(self, number: Number, *operands: Array) -> Any:
        base, indices, values = operands
        return _scattered(base, (*[slice(None)] * self.axis, indices), values, self.combine)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        indices, values = map(m.value, node.args[1:])
        if self.combine in (MINIMUM, MAXIMUM):  # ties share it
            result = m.value(node)
            kept, won = (
                m.value(node.args[0]) == result,
                values == m.take(result, indices, self.axis),
            )
            ties = m.scattered(m.astype(kept, g.type), indices, won, self.axis, ADD)
            return m.where(
                won if k else kept, m.take(g / ties, indices, self.axis) if k else g / ties, 0
            )
        if self.combine not in (None, ADD):
            raise m.no_gradient(node, f"a scatter by {self.combine}")
        if k == 0:
            return g if self.combine else m.scattered(g, indices, m.zeros_like(values), self.axis)
        own = m.take(g, indices, self.axis)
        if self.combine:
            return own
        turns = m.reshape(m.counted(indices.size), indices.shape)
        last = m.scattered(m.full(g.shape[self.axis], -1, INT64), indices, turns, 0)
        stays = m.take(last, indices, 0) == turns
        return m.where(m.expand_dims(stays, range(self.axis + 1 - g.ndim, 0)), own, 0)


@dataclass(frozen=True)
class AlongAxis(Anchor):
    """Each of its int64 indices picks a position on one axis, and has its own on the others.
    There, the indices may be shorter than what they index."""

    axis: int
    wraps: bool  # a negative index counts from the end

    @property
    def failure(self) -> tuple[type[Exception], str]:  # type: ignore[override]
        return BoundsError if self.wraps else PlaceError, "an index is out of bounds"

    def _dimensions(self, rank: int) -> tuple[Sources, Sources]:
        """Of the indices, and of what they index, for each loop."""
        own = tuple(reversed(range(rank)))
        return own, tuple(None if d == self.axis else d for d in own)

    def _key(self, x: Array, indices: Array) -> tuple[Array, ...]:
        size = x.shape[self.axis]
        if ((indices >= size) | (indices < -size * self.wraps)).any():
            raise self.failure[0](self.failure[1])
        key: list[Array] = list(np.indices(indices.shape, sparse=True))
        key[self.axis] = indices
        return tuple(key)


@dataclass(frozen=True)
class TakeAlong(AlongAxis):
    name = "take"
    arity = 2
    moved = slice(1)

    def result_shape(self, *operands: Shape) -> Shape:
        return operands[1]

    def loops(self, *operands: Shape) -> Loops:
        own, source = self._dimensions(len(operands[1]))
        return Loops(operands[1][::-1], (source, own), own, indexed=(0, self.axis))

    def parameters(self, *operands: Shape) -> tuple[Dim, ...]:
        return (int(self.wraps),)

    def reference(self, number: Number, *operands: Array) -> Any:
        return operands[0][self._key(*operands)]

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        zeros = m.view(m.converted(0, g.type), [None] * g.ndim, node.args[0].shape)
        return m.scattered_along(zeros, m.value(node.args[1]), g, self.axis, ADD, self.wraps)


@dataclass(frozen=True)
class ScatterAlong(AlongAxis, Routine):
    """Its operands are a base, the indices, and values of their shape."""

    combine: Primitive | None

    name = "scatter"
    arity = 3
    overwrites = True

    def result_shape(self, *operands: Shape) -> Shape:
        return operands[0]

    def loops(self, *operands: Shape) -> Loops:
        own, result = self._dimensions(len(operands[1]))
        return Loops(operands[1][::-1], (own, own), result, indexed=(-1, self.axis))

    def options(self) -> list[str]:
        return [*Scatter(self.axis, self.combine).options(), str(self.wraps).lower()]

    def reference(self, number: Number, *operands: Array) -> Any:
        return _scattered(operands[0], self._key(*operands[:2]), operands[2], self.combine)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        assert self.combine is ADD, "a trace for gradients flattens the others"
        return m.taken_along(g, m.value(node.args[1]), self.axis, self.wraps) if k else g


@dataclass(frozen=True)
class Sort(Routine):
    """Stable, with NaN as the greatest. It may give only `count` positions, from `first` on."""

    axis: int
    gives_order: bool
    descends: bool = False
    first: Dim = field(default=0, repr=False)
    count: Dim | None = field(default=None, repr=False)
    partitions: bool = False  # it gives the others too, each on its own side, in any order

    name = "sort"

    def result_shape(self, *operands: Shape) -> Shape:
        is_whole = self.count is None or self.partitions
        return operands[0] if is_whole else resized(operands[0], self.axis, self.count)  # type: ignore[arg-type]

    def parameters(self, *operands: Shape) -> tuple[Dim, ...]:
        return operands[0][self.axis] if self.count is None else self.count, self.first

    def loops(self, *operands: Shape) -> Loops:
        (shape,) = operands
        order = (self.axis, *(d for d in reversed(range(len(shape))) if d != self.axis))
        return Loops(tuple(shape[d] for d in order), (order,), order)

    def options(self) -> list[str]:
        return [str(x).lower() for x in (self.gives_order, self.descends, self.partitions)]

    def reference(self, number: Number, *operands: Array) -> Any:
        x = np.moveaxis(operands[0], self.axis, -1)
        order = np.argsort(x[..., ::-1] if self.descends else x, stable=True)
        order = x.shape[-1] - 1 - order[..., ::-1] if self.descends else order
        if self.count is not None and not self.partitions:
            order = order[..., number(self.first) :][..., : number(self.count)]
        return np.moveaxis(
            order if self.gives_order else np.take_along_axis(x, order, -1), -1, self.axis
        )


@dataclass(frozen=True)
class Search(Routine):
    """Where each of its second operand would go among its first, which is sorted."""

    after_equals: bool

    name = "search"
    arity = 2

    def result_shape(self, *operands: Shape) -> Shape:
        return operands[1]

    def loops(self, *operands: Shape) -> Loops:
        order = tuple(reversed(range(len(operands[1]))))
        return Loops(operands[1][::-1], ((None,) * len(order), order), order, indexed=(0, 0))

    def options(self) -> list[str]:
        return [str(self.after_equals).lower()]

    def reference(self, number: Number, *operands: Array) -> Any:
        return np.searchsorted(*operands[:2], side="right" if self.after_equals else "left")  # type: ignore[call-overload]


@dataclass(frozen=True)
class Compress(Routine):
    """The positions, in C order, where a flat mask is true. Whoever makes it has counted them."""

    count: Dim = field(repr=False)

    name = "compress"

    def result_shape(self, *operands: Shape) -> Shape:
        return (self.count,)

    def loops(self, *operands: Shape) -> Loops:
        return Loops((sizes.product(operands[0]),), ((0,),), (None,), indexed=(-1, 0))

    def reference(self, number: Number, *operands: Array) -> Any:
        return np.flatnonzero(operands[0])


@dataclass(frozen=True)
class Columns(Take, Routine):
    """In a plan, a take of whole rows from a table that is packed as a matmul's right operand."""

    bits: int
    group: int  # elements of a column that are adjacent

    name = "columns"
