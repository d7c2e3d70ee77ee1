"""Chooses how a calibrated tensor, and the weights that multiply it, become bytes.

The tensor has a step for each channel, which the weights absorb before they get a scale for each
output. So a channel of outliers costs the other channels no precision, and its weights some. This
is the trade that SmoothQuant makes, and the expected squared error of the products settles it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opsmith.ir.dtypes import INT8
from opsmith.ir.precision import Observed
from opsmith.ir.structural import Array
from opsmith.passes.panels import Kind, Panels, squares

_LEVELS = 255
# The powers of a channel's range, and of its weights' range, that its step may follow. With a power
# of 1 each channel would get just the range that the calibration saw, and other inputs would clip.
_POWERS = (0, 0), (0.25, 0), (0.5, 0), (0.5, 0.25), (0.5, 0.5), (0.75, 0), (0.75, 0.25)


class Weights(NamedTuple):
    array: Array  # (*taps, a group's inputs, outputs)
    groups: int = 1

    @property
    def grouped(self) -> Array:
        """(taps, groups, inputs, a group's outputs)"""
        inputs, outputs = self.array.shape[-2:]
        return self.array.reshape(-1, inputs, self.groups, outputs // self.groups).swapaxes(1, 2)

    def by_row(self, channels: Array) -> Array:
        """A value for each of the tensor's channels, so that it broadcasts against `grouped`."""
        return channels.reshape(self.groups, -1, 1)


class Grid(NamedTuple):
    """Byte q of channel c stands for `(q - zeros[c]) * steps[c]`."""

    steps: Array
    zeros: Array


def _grid(seen: Observed, widths: Array, centres: Array) -> Grid:
    """The finest that holds all that was seen, with steps in proportion to `widths`. Every centre
    falls on the same byte."""
    low, high = (seen.low - centres) / widths, (seen.high - centres) / widths
    low, high = min(low.min(), 0), max(high.max(), 0)
    step = max((high - low) / (_LEVELS - (low < 0)), 1e-30)
    steps = step * widths
    return Grid(steps, np.ceil(-low / step) - centres / steps)


def _floored(ranges: Array) -> Array:
    """A channel that hardly moved in the calibration may move for other inputs."""
    ranges = ranges / (ranges.max() or 1)
    return np.asarray(np.maximum(ranges, np.median(ranges[ranges > 0]) / 2 if ranges.any() else 1))


def _candidates(seen: Observed, weights: Array, may_shift: bool) -> Iterator[Grid]:
    for centres in (np.zeros_like(seen.mean), seen.mean)[: 1 + may_shift]:
        ranges = _floored(np.maximum(seen.high - centres, centres - seen.low))
        for power, weights_power in _POWERS:
            yield _grid(seen, ranges**power / _floored(weights) ** weights_power, centres)


def grid_for(seen: Observed, readers: Sequence[Weights], may_shift: bool) -> Grid:
    """Unless it `may_shift`, zero is one whole byte in all channels, which padding can hold."""
    peaks = [np.abs(own.grouped).max(0) for own in readers]
    energy = sum(np.square(own.grouped).sum((0, 3), np.float64).ravel() for own in readers)

    def noise(grid: Grid) -> float:
        total = (energy * grid.steps**2).sum()
        for own, peak in zip(readers, peaks, strict=True):
            scales = (peak * own.by_row(grid.steps).astype(np.float32)).max(1).astype(float) / 127
            spread = own.by_row(seen.variance / grid.steps**2).sum(1) * len(own.grouped)
            total += (scales**2 * spread).sum()
        return float(total)

    largest = np.max([peak.max(-1).ravel() for peak in peaks], 0).astype(float)
    return min(_candidates(seen, largest, may_shift), key=noise)


def depthwise_grid(seen: Observed) -> Grid:
    """For a tensor with no negative element, whose weights stay floats."""
    return _grid(seen, _floored(seen.high) ** 0.5, np.zeros_like(seen.mean))


def quantised(weights: Weights, grid: Grid, seen: Observed) -> tuple[Panels, Array, Array]:
    """Their bytes, and each output's scale and offset: the product is `sums * scale + offset`."""
    exact = weights.grouped * weights.by_row(grid.steps)
    scales = np.abs(exact).max((0, 2), keepdims=True) / 127
    levels = np.rint(exact / np.where(scales, scales, 1))
    errors = exact - levels * scales
    # The rounding errors times the tensor's mean are the same for all inputs, so they are undone.
    terms = errors * weights.by_row(seen.mean / grid.steps)
    offsets = (terms - levels * scales * weights.by_row(grid.zeros)).sum((0, 2))
    array = np.ascontiguousarray(levels.swapaxes(1, 2), np.int8).reshape(weights.array.shape)
    stored = Panels(array, kind=Kind(INT8), error=squares(errors), energy=squares(exact))
    return stored, scales.ravel(), offsets.ravel()
