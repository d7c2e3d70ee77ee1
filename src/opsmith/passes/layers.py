"""The layers that a microcontroller runs one line at a time.

Each gives images of (batch, lines, pixels, channels). passes/chains.py finds them in a graph, and
passes/lines.py schedules their lines.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Array
from opsmith.passes.panels import Panels

ZERO, ONE, INFINITY = np.array(0.0), np.array(1.0), np.array(np.inf)


class Image(NamedTuple):
    batch: Dim
    height: int
    width: int
    channels: int


class Taps(NamedTuple):
    """One axis of a window, as `Axis` in ir/convolution.py, but fixed."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def at(self, window: int) -> range:
        first = window * self.stride - self.padding
        return range(first, first + self.taps * self.dilation, self.dilation)


Line = tuple["Layer", int]


@dataclass(eq=False)
class Layer:
    image: Image
    dtype: DType
    operands: tuple["Layer", ...]

    def __post_init__(self) -> None:
        self.fill: int | None = None  # the byte in its padding, if some reader has any
        self.follows_product: bool = isinstance(self, Convolve) or any(
            x.follows_product for x in self.operands
        )

    def reads(self, line: int) -> Iterator[Line | None]:
        """What one of its lines is made from. None is a line of padding."""
        return ((x, line) for x in self.operands)


@dataclass(eq=False)
class Given(Layer):
    """What some other kernel, or the caller, left in memory."""

    node: Node


class Copy(Layer):
    pass


class Affine(NamedTuple):
    """`clip(sum(layer * factors) + offsets, low, high)`, with numbers for each channel or for all.
    If it has a `zero` point, that is added to the nearest integer."""

    terms: tuple[tuple[Layer, Array], ...]
    offsets: Array = ZERO
    low: Array = -INFINITY
    high: Array = INFINITY
    zero: int | None = None
    divides: bool = False  # its one term is divided by its factors

    @classmethod
    def of(cls, layer: Layer) -> "Affine":
        return cls(((layer, ONE),))

    @property
    def is_linear(self) -> bool:
        is_clipped = np.isfinite(self.low).any() or np.isfinite(self.high).any()
        return self.zero is None and not (is_clipped or self.divides)

    def mapped(self, factors: Array, offsets: Array) -> "Affine | None":
        """`self * factors + offsets`"""
        if self.zero is not None:
            is_shift = (factors == 1).all() and offsets.size == 1 and offsets.item() % 1 == 0
            return self._replace(zero=self.zero + int(offsets.item())) if is_shift else None
        if self.is_linear:
            terms = tuple((layer, own * factors) for layer, own in self.terms)
            return Affine(terms, self.offsets * factors + offsets)
        if self.divides or (factors <= 0).any():
            return None
        terms = tuple((layer, own * factors) for layer, own in self.terms)
        return Affine(terms, *(x * factors + offsets for x in (self.offsets, self.low, self.high)))

    def clipped(self, low: Array, high: Array) -> "Affine | None":
        if self.zero is not None:
            if (low != np.rint(low)).any() or (high != np.rint(high)).any():
                return None
            low, high = low - self.zero, high - self.zero
        return self._replace(low=np.clip(self.low, low, high), high=np.clip(self.high, low, high))


@dataclass(eq=False)
class Rescale(Layer):
    """Requantises sums, adds a skip connection, or converts between bytes and floats."""

    affine: Affine


@dataclass(eq=False)
class Windowed(Layer):
    down: Taps
    across: Taps

    def reads(self, line: int) -> Iterator[Line | None]:
        (x,) = self.operands
        return ((x, y) if 0 <= y < x.image.height else None for y in self.down.at(line))


@dataclass(eq=False)
class Convolve(Windowed):
    """Gives int32 sums of bytes. A matmul is one with a single tap."""

    weights: Array  # (lines, pixels, inputs, outputs)
    is_depthwise: bool
    rounding: Panels | None  # has the weights' error, if a calibration rounded them


@dataclass(eq=False)
class Pool(Windowed):
    """It has no padding."""

    takes_maximum: bool  # or else the sum


@dataclass(eq=False)
class Total(Layer):
    """The sum over windows as high as the image. Lines before its line 0 hold the sums so far."""

    across: Taps

    def reads(self, line: int) -> Iterator[Line | None]:
        (x,) = self.operands
        own = line + x.image.height - 1
        yield (self, line - 1) if own else None
        yield x, own
