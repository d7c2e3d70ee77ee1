"""One more row for structural.py's table: a sparse matrix, applied along one or two axes.

Resizing, pooling and padding an image are all this, and so are their gradients and a gather's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Anchor, Array, Loops, Number, Pairs


class Combine(Enum):
    """How the elements that an element of the result reads become that element."""

    SUM = "Sum"  # each times its weight
    MEAN = "Mean"  # their sum, over the weight that all of its entries have
    COPY = "Copy"  # it reads one at most, or else is zero
    MAX = "Max"
    ARGMAX = "ArgMax"  # the place among both axes of the first maximum, or of the last NaN

    @property
    def table_count(self) -> int:
        return 3 if self in (Combine.SUM, Combine.MEAN) else 2


@dataclass(frozen=True)
class SparseProduct(Anchor):
    """Its operands are a tensor, and for each axis a matrix in coordinate form: int64 targets and
    sources, and weights if it takes any. An entry with either out of range is left out."""

    axis: int  # the first of them
    counts: Shape = field(repr=False)  # their sizes in the result
    combine: Combine

    name = "sparse"
    arity = None
    reads_dense = True

    @property
    def moved(self) -> slice:  # type: ignore[override]
        return slice(self.combine is Combine.COPY)

    @property
    def is_rounded(self) -> bool:  # type: ignore[override]
        return self.combine is not Combine.COPY

    @property
    def end(self) -> int:
        return self.axis + len(self.counts)

    def matrices(self, operands: Sequence[Any]) -> Iterator[Sequence[Any]]:
        step = self.combine.table_count
        return (operands[k : k + step] for k in range(1, len(operands), step))

    def result_shape(self, *operands: Shape) -> Shape:
        return (*operands[0][: self.axis], *self.counts, *operands[0][self.end :])

    def agreements(self, *operands: Shape) -> Pairs:
        tables = ((own[0], other) for own in self.matrices(operands) for other in own)
        return (pair for both in tables for pair in zip(*both, strict=True))

    def loops(self, *operands: Shape) -> Loops:
        """The dimensions after the axes, and those before. The driver indexes the operands."""
        shape = operands[0][self.end :], operands[0][: self.axis]
        return Loops(
            tuple(map(sizes.product, shape)), ((None, None),) * len(operands), (None, None)
        )

    def parameters(self, *operands: Shape) -> tuple[Dim, ...]:
        """How many axes, and for each its size, its new size, and its count of entries."""
        entries = (sizes.product(own[0]) for own in self.matrices(operands))
        axes = zip(operands[0][self.axis :], self.counts, entries, strict=False)
        return len(self.counts), *(dim for own in axes for dim in own)

    def reference(self, number: Number, *operands: Array) -> Any:
        x, old = operands[0], operands[0].shape[self.axis : self.end]
        counts = tuple(map(number, self.counts))
        targets, sources, weights = np.zeros(1, int), np.zeros(1, int), np.ones(1)
        for size, count, tables in zip(old, counts, self.matrices(operands), strict=True):
            to, at, weight = (x.ravel() for x in (*tables, np.ones(tables[0].shape))[:3])
            kept = (to >= 0) & (to < count) & (at >= 0) & (at < size)
            targets = np.add.outer(targets * count, to[kept]).ravel()
            sources = np.add.outer(sources * size, at[kept]).ravel()
            weights = np.multiply.outer(weights, weight[kept]).ravel()
        before, after = x.shape[: self.axis], x.shape[self.end :]
        rows = np.moveaxis(x.reshape(*before, int(np.prod(old)), *after), self.axis, -1)
        result = self._combined(rows[..., sources], targets, sources, weights, int(np.prod(counts)))
        return np.moveaxis(result, -1, self.axis).reshape(*before, *counts, *after)

    def _combined(self, terms: Array, to: Array, at: Array, weights: Array, count: int) -> Array:
        def folded(ufunc: Any, values: Array, start: Any) -> Array:
            result = np.full((*terms.shape[:-1], count), start, values.dtype)
            ufunc.at(result, (..., to), values)
            return result

        if self.combine is Combine.COPY:
            return folded(np.add, terms, 0)
        if self.combine in (Combine.SUM, Combine.MEAN):
            return folded(np.add, terms * weights ** (1 if self.combine is Combine.SUM else -1), 0)
        peaks = folded(np.maximum, terms, -np.inf)
        if self.combine is Combine.MAX:
            return peaks
        keys = np.where(terms != terms, -1 - at, np.where(terms == peaks[..., to], at, 2**62))
        keys = folded(np.minimum, keys, 2**62)
        return np.where(keys < 0, -1 - keys, keys)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        """The transposed matrices gather, so nothing scatters. Weights have no gradient."""
        assert k == 0 and self.combine not in (Combine.MAX, Combine.ARGMAX)
        matrices = []
        for targets, sources, *weights in self.matrices(list(map(m.value, node.args))):
            weight = weights[0] if weights else 1
            matrices.append(
                (sources, targets, 1 / weight if self.combine is Combine.MEAN else weight)
            )
        return m.sparse_product(g, self.axis, node.args[0].shape[self.axis : self.end], matrices)
