"""Where a tensor's elements lie, in symbols."""

from dataclasses import dataclass, replace

from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.operation import Op
from opsmith.ir.orders import Order, picked
from opsmith.ir.primitives import IMAG, REAL
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Reshape, Slice, Sources, View, Window


def _is_long(length: Dim) -> Dim:
    """1 if a dimension's stride matters, and else 0."""
    return sizes.minimum(1, sizes.positive_part(length - 1))


@dataclass(frozen=True)
class Layout:
    address: Dim
    shape: Shape
    strides: tuple[Dim, ...]  # in bytes
    dtype: DType

    @classmethod
    def dense(cls, address: Dim, shape: Shape, dtype: DType, order: Order = ()) -> "Layout":
        order = order or tuple(range(len(shape)))
        inner = (picked(shape, order[order.index(d) + 1 :]) for d in range(len(shape)))
        return cls(address, shape, tuple(dtype.size * sizes.product(x) for x in inner), dtype)

    @property
    def bytes(self) -> Dim:
        """In its distinct elements."""
        lengths = (n for n, stride in zip(self.shape, self.strides, strict=True) if stride != 0)
        return self.dtype.size * sizes.product(lengths)

    @property
    def gaps(self) -> Dim:
        """Zero where it is in C order, with nothing between its elements."""
        dense = Layout.dense(0, self.shape, self.dtype).strides
        rows = zip(self.shape, self.strides, dense, strict=True)
        return sum(sizes.magnitude(own - wanted) * _is_long(n) for n, own, wanted in rows)

    def picked(self, sources: Sources, shape: Shape) -> "Layout":
        """Dimension i of the result is dimension `sources[i]`, or is broadcast if that is None."""
        strides = tuple(0 if d is None else self.strides[d] for d in sources)
        return replace(self, shape=shape, strides=strides)

    def over_loops(self, labels: Sources, loops: Sources, shape: Shape) -> "Layout":
        return self.picked(
            tuple(labels.index(x) if x is not None and x in labels else None for x in loops), shape
        )

    def sliced(self, op: Slice) -> "Layout":
        offset = sum(start * stride for start, stride in zip(op.starts, self.strides, strict=True))
        strides = tuple(step * stride for step, stride in zip(op.steps, self.strides, strict=True))
        return Layout(self.address + offset, op.shape, strides, self.dtype)

    def reshaped(self, shape: Shape) -> tuple["Layout", Dim]:
        """The same memory in another shape, and a number that is zero where that is right."""
        old = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n != 1]
        new = [d for d, n in enumerate(shape) if n != 1]
        strides: list[Dim] = [0] * len(shape)
        gaps: Dim = 0
        while old and new:
            # The fewest inner dimensions on each side that hold the same elements.
            spans = ((i, j) for i in range(1, len(old) + 1) for j in range(1, len(new) + 1))
            same = (
                (i, j)
                for i, j in spans
                if sizes.product(n for n, _ in old[-i:])
                == sizes.product(shape[d] for d in new[-j:])
            )
            i, j = next(same, (len(old), len(new)))
            run, stride = old[-1]
            for n, outer in reversed(old[-i:-1]):
                gaps, run = gaps + sizes.magnitude(outer - run * stride) * _is_long(n), run * n
            for d in reversed(new[-j:]):
                strides[d], stride = stride, stride * shape[d]
            del old[-i:], new[-j:]
        return replace(self, shape=shape, strides=tuple(strides)), gaps

    def through(self, op: Op) -> tuple["Layout", Dim]:
        """The layout after a rearrangement, and a number that is zero where that is right."""
        match op:
            case View(sources, shape):
                return self.picked(sources, shape), 0
            case Slice():
                return self.sliced(op), 0
            case Reshape(shape):
                return self.reshaped(shape)
            case Window(spans, steps, shape):
                pairs = zip(spans, steps, strict=True)
                strides = tuple(step * sum(self.strides[d] for d in span) for span, step in pairs)
                return replace(self, shape=shape, strides=strides), 0
            case _ if op in (REAL, IMAG):
                part = self.dtype.real
                return replace(self, address=self.address + part.size * (op is IMAG), dtype=part), 0
        raise AssertionError(f"{op.name} has no rule for its strides")
