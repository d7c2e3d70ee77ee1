"""The table of operations that are not elementwise. Each class is a row.

A row has the operation's attributes, its shape rule, its NumPy reference and its derivative. Its
base class says how it becomes a kernel. A derivative is ordinary traced code: `m` has the traced
functions, and the few tools that frontend/autodiff/gradients.py adds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opsmith.errors import BoundsError, own_errors
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64, DType
from opsmith.ir.graph import Node
from opsmith.ir.operation import Op
from opsmith.ir.precision import Precision
from opsmith.ir.primitives import ADD, AND, MAXIMUM, MINIMUM, MULTIPLY, OR, Primitive
from opsmith.ir.sizes import Dim, Shape

Array = NDArray[Any]
Number = Callable[[Dim], Any]  # gives a size's value
Sources = tuple[int | None, ...]  # a dimension for each position, or None to broadcast
Pairs = Iterable[tuple[Dim, Dim]]
_WIDEST_BORDER = 16  # elements, on both sides together


class Structural(Op, ABC):
    arity: int | None = 1

    @abstractmethod
    def result_shape(self, *operands: Shape) -> Shape: ...

    @abstractmethod
    def reference(self, number: Number, *operands: Array) -> Any: ...

    @abstractmethod
    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        """What the result's cotangent `g` gives to `receiver(node, k)`."""

    def receiver(self, node: Node, k: int) -> Node:
        return node.args[k]

    @property
    def only_moves_and_adds(self) -> bool:
        """If so, the mask of a cotangent can go through the derivative too."""
        return False


class Rearrangement(Structural):
    """It needs no kernel. ir/layouts.py works out its strides."""

    aliases = True
    moved = slice(1)
    only_moves_and_adds = True
    shape: Shape

    def result_shape(self, *operands: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True)
class Loops:
    """A kernel's loops, innermost first, and the dimension of each array that they run over."""

    shape: Shape
    operands: tuple[Sources, ...]
    result: Sources = ()
    # An operand, or -1 for the result, and its axis that the kernel indexes itself.
    indexed: tuple[int, int] | None = None


class Anchor(Structural):
    """It starts a kernel, which reads its operands from memory in any order."""

    takes_epilogue = False  # elementwise work on its result may join that kernel
    multiplies = False  # its operands are a matrix product's factors
    overwrites = False  # its result starts as its first operand, which its kernel does not read
    reads_dense = False  # its operands must be in C order, with no gaps
    scratch = 0  # bytes of workspace that its kernel takes as a last operand
    failure: tuple[type[Exception], str] | None = None  # that its kernel may report
    precision: Precision | None = None  # if it is a product that may round its factors

    def loops(self, *operands: Shape) -> Loops:
        raise AssertionError(f"{self.name} is only copies")

    def parameters(self, *operands: Shape) -> tuple[Dim, ...]:
        """What its driver needs, besides its loops."""
        return ()


def resized(shape: Shape, axis: int, *middle: Dim) -> Shape:
    return (*shape[:axis], *middle, *shape[axis + 1 :])


@dataclass(frozen=True)
class View(Rearrangement):
    """Transposes, broadcasts, and adds or drops dimensions of size 1."""

    sources: Sources
    shape: Shape = field(repr=False)

    name = "view"

    @classmethod
    def broadcasting(cls, old: Shape, new: Shape) -> "View":
        kept = (None if n == 1 else d for d, n in enumerate(old))
        return cls((*[None] * (len(new) - len(old)), *kept), new)

    def agreements(self, *operands: Shape) -> Pairs:
        lengths = dict(zip(self.sources, self.shape, strict=True))
        return ((n, lengths.get(d, 1)) for d, n in enumerate(operands[0]))

    def reference(self, number: Number, *operands: Array) -> Any:
        (x,), order = operands, [d for d in self.sources if d is not None]
        moved = x.transpose(*order, *(d for d in range(x.ndim) if d not in order))
        narrow = moved.reshape([1 if d is None else x.shape[d] for d in self.sources])
        return np.broadcast_to(narrow, list(map(number, self.shape)))

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        g = m.summed(g, [d for d, source in enumerate(self.sources) if source is None])
        places = {source: d for d, source in enumerate(self.sources)}
        return m.view(g, [places.get(d) for d in range(len(node.args[0].shape))])


@dataclass(frozen=True)
class Slice(Rearrangement):
    starts: tuple[Dim, ...]
    steps: tuple[int, ...]
    shape: Shape = field(repr=False)

    name = "slice"

    @classmethod
    def along(cls, whole: Shape, axis: int, start: Dim, length: Dim, step: int = 1) -> "Slice":
        starts = resized((0,) * len(whole), axis, start)
        steps = tuple(step if d == axis else 1 for d in range(len(whole)))
        return cls(starts, steps, resized(whole, axis, length))

    def is_interior(self, whole: Shape) -> bool:
        """Whether it leaves out no more than a border, as a stencil's slices do."""
        borders = (sizes.at_most(n - own) for n, own in zip(whole, self.shape, strict=True))
        return (
            set(self.steps) == {1}
            and all(isinstance(start, int) and start >= 0 for start in self.starts)
            and max(borders) <= _WIDEST_BORDER
            and not any(own == 1 != n for n, own in zip(whole, self.shape, strict=True))
        )

    def agreements(self, *operands: Shape) -> Pairs:
        return ((len(operands[0]), len(own)) for own in (self.starts, self.steps, self.shape))

    def reference(self, number: Number, *operands: Array) -> Any:
        parts = zip(self.starts, self.steps, self.shape, strict=True)
        picks = (number(start) + step * np.arange(number(n)) for start, step, n in parts)
        return operands[0][np.ix_(*picks)]

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        parts = zip(self.starts, self.steps, self.shape, node.args[0].shape, strict=True)
        for axis, (start, step, count, size) in enumerate(parts):
            if step < 0:
                g, start, step = _flipped(m, g, axis), start + (count - 1) * step, -step
            start = sizes.minimum(sizes.positive_part(start), size)  # if empty, it is anywhere
            if step > 1:
                spread = _padded(m, m.expand_dims(g, axis + 1), axis + 1, 0, step - 1)
                joined = m.apply(Reshape(resized(g.node.shape, axis, count * step)), spread)
                count = sizes.minimum(count * step, size - start)
                g = m.apply(Slice.along(joined.node.shape, axis, 0, count), joined)
            g = _padded(m, g, axis, start, size - start - count)
        return g


@dataclass(frozen=True)
class Reshape(Rearrangement):
    shape: Shape = field(repr=False)

    name = "reshape"

    def agreements(self, *operands: Shape) -> Pairs:
        return [(sizes.product(operands[0]), sizes.product(self.shape))]

    def reference(self, number: Number, *operands: Array) -> Any:
        return operands[0].reshape(list(map(number, self.shape)))

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        return m.apply(Reshape(node.args[0].shape), g)


@dataclass(frozen=True)
class Window(Rearrangement):
    """Each dimension steps along all that it spans. Two that span one make a sliding window, and
    one that spans two makes a diagonal."""

    spans: tuple[tuple[int, ...], ...]
    steps: tuple[Dim, ...]
    shape: Shape = field(repr=False)

    name = "window"

    def reference(self, number: Number, *operands: Array) -> Any:
        (x,), grid = operands, np.indices(list(map(number, self.shape)))
        parts = list(zip(grid, self.spans, map(number, self.steps), strict=True))
        origin = np.zeros(grid.shape[1:], np.intp)
        return x[
            tuple(
                sum((at * step for at, span, step in parts if d in span), origin)
                for d in range(x.ndim)
            )
        ]

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        whole = node.args[0].shape
        if {*map(len, self.spans)} != {1}:
            count = sizes.product(whole)
            places = m.apply(self, m.apply(Reshape(whole), m.counted(count)))
            return m.apply(Reshape(whole), m.gathered_back(g, places, 0, (count,)))
        order = sorted(range(g.ndim), key=self.spans.__getitem__)
        g = m.view(g, order)
        for axis, size in enumerate(whole):  # one at a time, so that runs of the others stay whole
            own = [d for d in order if self.spans[d] == (axis,)]
            steps, shape = (tuple(both[d] for d in own) for both in (self.steps, self.shape))
            before, after = g.node.shape[:axis], g.node.shape[axis + len(own) :]
            if steps == tuple(sizes.product(shape[d + 1 :]) for d in range(len(own))):  # they tile
                count = sizes.product(shape)
                g = _padded(m, m.reshape(g, (*before, count, *after)), axis, 0, size - count)
            else:
                places = m.apply(Window(((0,),) * len(own), steps, shape), m.counted(size))
                g = m.gathered_back(g, places, axis, (*before, size, *after))
        return g


@dataclass(frozen=True)
class Concat(Structural):
    """It has no kernel of its own: whichever computes a piece stores it in its place."""

    axis: int

    name = "concat"
    arity = None
    moved = slice(None)
    only_moves_and_adds = True

    def result_shape(self, *operands: Shape) -> Shape:
        return resized(operands[0], self.axis, sum(shape[self.axis] for shape in operands))

    def agreements(self, *operands: Shape) -> Pairs:
        first, *others = (resized(shape, self.axis) for shape in operands)
        return (pair for other in others for pair in zip(first, other, strict=True))

    def extents(self, node: Node) -> list[tuple[Dim, Dim]]:
        """The start and the length of each piece."""
        lengths = [piece.shape[self.axis] for piece in node.args]
        return list(zip(accumulate(lengths, initial=0), lengths, strict=False))

    def reference(self, number: Number, *operands: Array) -> Any:
        return np.concatenate(operands, self.axis)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        return m.apply(Slice.along(g.node.shape, self.axis, *self.extents(node)[k]), g)


@dataclass(frozen=True)
class Fold(Structural):
    """Elementwise work before and after it shares its kernel. There, it has no axes."""

    combine: Primitive
    axes: tuple[int, ...] = ()
    finds_first: bool = False  # it takes the least of the positions where its operand is true

    def identity(self, dtype: DType) -> float:
        low, high = dtype.bounds if dtype.is_integer else (-math.inf, math.inf)
        zero = -0.0 if isinstance(self, Scan) and dtype.kind == "f" else 0
        return {ADD: zero, MULTIPLY: 1, MINIMUM: high, MAXIMUM: low, OR: 0, AND: 1}[self.combine]

    def _widened(self, x: Array) -> tuple[np.ufunc, Array]:
        return getattr(np, self.combine.name), x.astype(np.float64) if x.dtype.kind == "f" else x

    def _of_product(self, m: Any, node: Node, spread: Callable[[Any], Any]) -> Any:
        """A product cannot be divided by a zero or an infinite factor. The nth derivative sees the
        first n zeros, or with none the first n infinities. As in PyTorch, a zero factor outweighs
        an infinite one."""
        x = m.value(node.args[0])
        zeros = m.astype(x == 0, INT64)
        met = m.apply(replace(self, combine=ADD), zeros)  # by each product
        stuck, ranks = m.where(m.summed(zeros, self.axes) > 0, x == 0, m.isinf(x)), 1
        counts = m.astype(stuck, INT64)
        for axis in self.axes:
            ranks, counts = ranks + m.cumsum(counts, axis) - counts, m.summed(counts, [axis])

        def terms(product: Any, has_zero: Any) -> Any:
            return spread(m.where(has_zero & m.isnan(product), 0, product))

        result = terms(m.value(node), met > 0) / m.where(x == 0, 1, x)
        for rank in range(1, m.order + 1):
            others = m.where(own := stuck & (ranks == rank), 1, x)
            result = m.where(own, terms(m.apply(self, others), met > 1), result)
        return result


@dataclass(frozen=True)
class Reduce(Fold):
    """It keeps its axes, with size 1."""

    name = "reduce"

    @property
    def only_moves_and_adds(self) -> bool:
        return self.combine is ADD

    def result_shape(self, *operands: Shape) -> Shape:
        return tuple(1 if d in self.axes else n for d, n in enumerate(operands[0]))

    def reference(self, number: Number, *operands: Array) -> Any:
        (function, x), count = self._widened(*operands), len(self.axes)
        if self.finds_first:
            last = np.moveaxis(x, self.axes, range(-count, 0))
            flat = last.reshape(*last.shape[:-count], math.prod(last.shape[-count:]))
            return np.expand_dims(flat.argmax(-1), self.axes)
        ends: dict[Primitive, Any] = {MINIMUM: np.inf, MAXIMUM: -np.inf}
        start = {"initial": ends[self.combine]} if self.combine in ends else {}
        start = start if x.dtype.kind == "f" else {}
        return function.reduce(x, self.axes, x.dtype, keepdims=True, **start)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        x = m.value(node.args[0])
        if self.combine is ADD:
            return m.view(g, range(x.ndim), x.node.shape)
        if self.combine in (MINIMUM, MAXIMUM):  # ties share it
            hits = (x == m.value(node)) | (x != x)
            return m.where(hits, g / m.summed(m.astype(hits, x.type), self.axes), 0)
        return self._of_product(m, node, lambda product: g * product)


@dataclass(frozen=True)
class Scan(Fold):
    name = "scan"

    def result_shape(self, *operands: Shape) -> Shape:
        return operands[0]

    def reference(self, number: Number, *operands: Array) -> Any:
        function, x = self._widened(*operands)
        return function.accumulate(x, self.axes[0], x.dtype)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        def from_the_end(terms: Any) -> Any:
            (axis,) = self.axes
            return _flipped(m, m.cumsum(_flipped(m, terms, axis), axis), axis)

        if self.combine is ADD:
            return from_the_end(g)
        if self.combine in (MINIMUM, MAXIMUM):
            raise m.no_gradient(node, f"a running {self.combine}")
        return self._of_product(m, node, lambda product: from_the_end(g * product))


@dataclass(frozen=True)
class Take(Anchor):
    """Its operands are a source and int64 indices."""

    axis: int

    name = "take"
    arity = 2
    moved = slice(1)
    failure = BoundsError, "an index is out of bounds"

    def result_shape(self, *operands: Shape) -> Shape:
        return resized(operands[0], self.axis, *operands[1])

    def loops(self, *operands: Shape) -> Loops:
        shape, axis, count = self.result_shape(*operands), self.axis, len(operands[1])
        after = range(axis + 1, len(operands[0]))
        source = (*range(axis), *[None] * count, *after)
        indices = (*[None] * axis, *range(count), *[None] * len(after))
        result = tuple(reversed(range(len(shape))))
        return Loops(shape[::-1], (source[::-1], indices[::-1]), result, indexed=(0, axis))

    def parameters(self, *operands: Shape) -> tuple[Dim, ...]:
        return (1,)  # a negative index counts from the end

    def reference(self, number: Number, *operands: Array) -> Any:
        with own_errors("take"):
            return np.take(operands[0], operands[1], self.axis)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        return m.gathered_back(g, m.value(node.args[1]), self.axis, node.args[0].shape)


@dataclass(frozen=True)
class Matmul(Anchor):
    """Both operands have the result's batch dimensions."""

    gathers: bool = field(default=False, repr=False)  # the second is a gather that is best not made
    precision: Precision | None = field(default=None, repr=False)

    name = "matmul"
    arity = 2
    takes_epilogue = multiplies = True

    def result_shape(self, *operands: Shape) -> Shape:
        return (*operands[0][:-1], operands[1][-1])

    def agreements(self, *operands: Shape) -> Pairs:
        a, b = operands
        return zip((*a[:-2], a[-1]), b[:-1], strict=True)

    def loops(self, *operands: Shape) -> Loops:
        """The depth, the columns, the rows and the batch."""
        (a, b), cols = operands, len(operands[0]) - 1
        rows, batch = cols - 1, tuple(reversed(range(cols - 1)))
        left, right = (cols, None, rows, *batch), (rows, cols, None, *batch)
        return Loops((a[-1], b[-1], *a[-2::-1]), (left, right), (None, cols, rows, *batch))

    def reference(self, number: Number, *operands: Array) -> Any:
        a, b = operands
        return a.astype(np.float64 if a.dtype.kind == "f" else np.int64) @ b

    def shared(self, node: Node) -> View | None:
        """The view of a weight that the whole batch shares, without the batch."""
        view = node.args[1].op
        if isinstance(view, View) and set(view.sources[:-2]) == {None}:
            return View(view.sources[-2:], view.shape[-2:])
        return None

    def receiver(self, node: Node, k: int) -> Node:
        return node.args[1].args[0] if k and self.shared(node) else node.args[k]

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        a, b = map(m.value, node.args)
        if (m.on_gpu or self.precision) and a.type is b.type:  # so that these are half products too
            g = m.converted(g, a.type)
        if k == 0:
            return g @ b.mT
        if view := self.shared(node):  # one tall product sums over the batch too
            return view.derivative(m, b.node, 0, _matrix(m, a, -1).mT @ _matrix(m, g, -1))
        return a.mT @ g


@dataclass(frozen=True)
class Attention(Anchor):
    """Its operands are queries, keys, values and perhaps a mask, with one batch shape."""

    scale: float
    causal: bool
    queries_at: int  # the result's dimension for them
    precision: Precision | None = field(default=None, repr=False)

    name = "attention"
    arity = None
    is_rounded = multiplies = True

    def result_shape(self, *operands: Shape) -> Shape:
        (*batch, rows, _), at = operands[0], self.queries_at
        return (*batch[:at], rows, *batch[at:], operands[2][-1])

    def agreements(self, *operands: Shape) -> Pairs:
        q, k, v, *mask = operands
        wanted = (*q[:-2], k[-2], q[-1]), (*k[:-1], v[-1]), (*q[:-1], k[-2])
        pairs = zip((k, v, *mask), wanted, strict=False)
        return (pair for both in pairs for pair in zip(*both, strict=True))

    def loops(self, *operands: Shape) -> Loops:
        """The depth, the width of a value, the keys, the queries and the batch."""
        (q, k, v, *_), at, cols = operands, self.queries_at, len(operands[0]) - 1
        rows, batch = cols - 1, tuple(reversed(range(cols - 1)))
        roles = (cols, None, None, rows), (cols, None, rows, None), (None, cols, rows, None)
        reads = [(*role, *batch) for role in (*roles, (None, None, cols, rows))]
        result = (None, cols, None, at, *(d + (d >= at) for d in batch))
        return Loops((q[-1], v[-1], k[-2], *q[-2::-1]), tuple(reads[: len(operands)]), result)

    def reference(self, number: Number, *operands: Array) -> Any:
        q, k, v, mask = (*operands, np.array(True))[:4]
        scores = q.astype(np.float64) @ k.mT * self.scale
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf) if self.causal else scores
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        grown = np.where(peak == -np.inf, 0, np.exp(scores - peak))
        weights = grown / np.maximum(grown.sum(-1, keepdims=True), 1)
        return np.moveaxis(weights @ v, -2, self.queries_at)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        raise AssertionError("a trace for gradients has two products and a softmax instead")


def beneath(node: Node, *kinds: type[Rearrangement]) -> Node:
    """The node whose memory a chain of rearrangements, of any kind or of these, looks into."""
    while node.op.aliases and isinstance(node.op, kinds or Rearrangement):
        node = node.args[0]
    return node


def is_rounded(node: Node) -> bool:
    """Whether a half type holds the node's values."""
    node = beneath(node)
    moved = node.args[node.op.moved]
    return all(map(is_rounded, moved)) if moved else node.op.is_rounded


def _flipped(m: Any, x: Any, axis: int) -> Any:
    size = x.node.shape[axis]
    return m.apply(Slice.along(x.node.shape, axis, size - 1, size, -1), x)


def _padded(m: Any, x: Any, axis: int, before: Dim, after: Dim) -> Any:
    def zeros(length: Dim) -> list[Any]:
        shape = resized(x.node.shape, axis, length)
        return [] if length == 0 else [m.view(m.converted(0, x.type), [None] * x.ndim, shape)]

    pieces = [*zeros(before), x, *zeros(after)]
    return m.concat(pieces, axis) if len(pieces) > 1 else x


def _matrix(m: Any, x: Any, split: int) -> Any:
    shape = sizes.product(x.node.shape[:split]), sizes.product(x.node.shape[split:])
    return x if x.node.shape == shape else m.apply(Reshape(shape), x)
