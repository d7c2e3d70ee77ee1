"""More rows for structural.py's table: convolution, and its weights' gradient.

Images are laid out as (batch, *spatial, channels), and weights as (*taps, inputs, outputs), where
the inputs are one group's.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.precision import Precision
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Anchor, Array, Loops, Number, Pairs
from opsmith.native_tables import constant

MAX_AXES = constant("kConvolutionAxes")


class Axis(NamedTuple):
    """Window i starts at `i * stride - padding`, and has a tap at every `dilation`."""

    taps: Dim
    stride: Dim
    dilation: Dim
    padding: Dim


@dataclass(frozen=True)
class Windowed(Anchor):
    axes: tuple[Axis, ...]
    groups: Dim

    arity = 2
    reads_dense = True

    def geometry(self, image: Shape, transposed: bool = False) -> tuple[Dim, ...]:
        """The fields of `Geometry` in im2col.h."""
        unused = (1, *Axis(1, 1, 1, 0)) * (MAX_AXES - len(self.axes))
        used = (dim for n, axis in zip(image[1:], self.axes, strict=False) for dim in (n, *axis))
        return image[-1], self.groups, int(transposed), *unused, *used

    def _taps(self, number: Number, image: Shape, windows: Shape) -> Iterator[tuple[Any, ...]]:
        """Each tap, the windows in which it is not padding, and the pixels that it reads there."""
        axes: list[Any] = [Axis(*map(number, axis)) for axis in self.axes]
        for tap in itertools.product(*(range(number(axis.taps)) for axis in self.axes)):
            places = [
                np.arange(number(count)) * axis.stride + at * axis.dilation - axis.padding
                for at, axis, count in zip(tap, axes, windows, strict=True)
            ]
            inside = [
                np.flatnonzero((x >= 0) & (x < n))
                for x, n in zip(places, map(number, image), strict=True)
            ]
            read = (x[kept] for x, kept in zip(places, inside, strict=True))
            yield tap, (slice(None), *np.ix_(*inside)), (slice(None), *np.ix_(*read))


def _grouped(x: Array, groups: int) -> Array:
    x = x.astype(np.float64 if x.dtype.kind == "f" else np.int64)
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


@dataclass(frozen=True)
class Convolution(Windowed):
    """Of an image and weights. If it is transposed, each pixel scatters to a window instead."""

    places: Shape = field(repr=False)  # the spatial sizes of the result
    transposed: bool = False
    is_fixed: bool = False  # the weights are the whole of a constant
    precision: Precision | None = field(default=None, repr=False)
    fill: int = field(default=0, repr=False)  # what padding holds, in an image of bytes

    name = "convolution"
    takes_epilogue = True

    def result_shape(self, *operands: Shape) -> Shape:
        return (operands[0][0], *self.places, operands[1][-1])

    def agreements(self, *operands: Shape) -> Pairs:
        return zip(operands[1][:-2], (axis.taps for axis in self.axes), strict=True)

    def loops(self, *operands: Shape) -> Loops:
        """K, N and then M's axes, as a matmul's. The driver indexes the operands itself."""
        shape = (sizes.product(operands[1][:-1]), *self.result_shape(*operands)[::-1])
        unlooped, result = (None,) * len(shape), (None, *reversed(range(len(shape) - 1)))
        return Loops(shape, (unlooped, unlooped), result)

    def parameters(self, *operands: Shape) -> tuple[Dim, ...]:
        return *self.geometry(operands[0], self.transposed), self.fill

    def reference(self, number: Number, *operands: Array) -> Any:
        x, w = (_grouped(operand, number(self.groups)) for operand in operands)
        shape = tuple(map(number, self.result_shape(*(operand.shape for operand in operands))))
        result = np.zeros((*shape[:-1], *w.shape[-2:]), x.dtype)
        if self.fill:
            x, result = x - self.fill, result + self.fill * w.sum(tuple(range(w.ndim - 2)))
        image, windows = (shape, x.shape[:-1]) if self.transposed else (x.shape[:-1], shape)
        for tap, *both in self._taps(number, image[1:-1], windows[1:-1]):
            to, read = both[::-1] if self.transposed else both
            result[to] += np.einsum("...gi,igo->...go", x[read], w[tap])
        return result.reshape(shape)

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        x, w = map(m.value, node.args)
        if k == 0:
            back = replace(self, places=x.node.shape[1:-1], transposed=not self.transposed)
            return m.convolved(back, g, m.transposed_weights(w, self.groups))
        if self.transposed:
            return m.transposed_weights(m.correlated(self, g, x), self.groups)
        return m.correlated(self, x, g)


@dataclass(frozen=True)
class Correlation(Windowed):
    """Of an image and a convolution's cotangent: (parts, outputs, *taps, inputs). Each part is a
    split-K range of the windows, so that threads can share a small result."""

    parts: Dim

    name = "correlation"
    is_rounded = True

    def result_shape(self, *operands: Shape) -> Shape:
        inputs = sizes.floordiv(operands[0][-1], self.groups)
        return (self.parts, operands[1][-1], *(axis.taps for axis in self.axes), inputs)

    def loops(self, *operands: Shape) -> Loops:
        """The parts, and then the cotangent's."""
        shape = (self.parts, *operands[1][::-1])
        unlooped = (None,) * len(shape)
        return Loops(shape, (unlooped, unlooped), unlooped)

    def parameters(self, *operands: Shape) -> tuple[Dim, ...]:
        return self.geometry(operands[0])

    def reference(self, number: Number, *operands: Array) -> Any:
        x, g = (_grouped(operand, number(self.groups)) for operand in operands)
        result = np.zeros([*map(number, self.result_shape(*(own.shape for own in operands)))])
        for tap, windows, read in self._taps(number, x.shape[1:-2], g.shape[1:-2]):
            summed = list(range(3, x.ndim + 1))
            sums = np.einsum(g[windows], [*summed, 0, 1], x[read], [*summed, 0, 2], [0, 1, 2])
            result[0][:, *map(int, tap)] = sums.reshape(result.shape[1], result.shape[-1])
        return result

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        """The parts are only ever summed, so each has the same cotangent."""
        (x, other), w = map(m.value, node.args), m.moveaxis(g[0], 0, -1)
        if k == 0:
            back = Convolution(self.axes, self.groups, x.node.shape[1:-1], transposed=True)
            return m.convolved(back, other, m.transposed_weights(w, self.groups))
        return m.convolved(Convolution(self.axes, self.groups, other.node.shape[1:-1]), x, w)
