"""Each microcontroller's microkernel for bytes, and the layouts of the constants that it reads."""

from typing import NamedTuple

import numpy as np

from opsmith.ir.dtypes import INT8
from opsmith.ir.structural import Array
from opsmith.passes.layers import Convolve, Layer, Rescale, Total


class Core(NamedTuple):
    """backends/cpu/byte_microkernels.py has its instructions."""

    extension: str
    mr: int
    nr: int
    gemv_nr: int  # for lines of one pixel
    kr: int  # elements of K in one step
    a_size: int  # of a packed element of A
    run: int  # each run of adjacent bytes in a window is padded to a multiple of this
    unroll: int  # steps in the loop over K
    straight: int  # up to this many steps have no loop
    depthwise_lanes: int
    float_lanes: int


# fmt: off
CORES = {
    #                            MR NR gemv KR  A run unroll straight depthwise float
    "cortex-m4":  Core("dsp",    3, 2, 4,    4, 2, 4,  4,     4,       4,        1),
    "cortex-m55": Core("helium", 3, 2, 4,   16, 1, 1,  4,     9,       8,        4),
}
# fmt: on


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _padded(x: Array, *units: int) -> Array:
    return np.pad(x, [(0, -n % unit) for n, unit in zip(x.shape, units, strict=True)])


class Gemm(NamedTuple):
    """A convolution as a product. A line of its window is one run of bytes, unless it has gaps."""

    runs: int  # in each line
    run_bytes: int
    steps: int
    nr: int
    is_in_place: bool  # A is read where it lies

    @classmethod
    def of(cls, layer: Convolve, core: Core) -> "Gemm":
        lines, pixels, inputs, _ = layer.weights.shape
        runs = 1 if layer.across.dilation == 1 else pixels
        run_bytes = rounded_up(pixels // runs * inputs, core.run)
        steps = -(-lines * runs * run_bytes // core.kr)
        nr = core.gemv_nr if layer.image.width == 1 else core.nr
        return cls(runs, run_bytes, steps, nr, lines * runs * core.a_size == 1)

    def row_bytes(self, core: Core) -> int:
        """Of packed A. Packing bytes copies whole steps, and so may write past the last run."""
        return (self.steps + (core.run < core.kr)) * core.kr * core.a_size


def pitch(layer: Layer, core: Core) -> int:
    """The elements from one pixel of a line to the next."""
    if not isinstance(layer, Convolve):
        return layer.image.channels
    unit = core.depthwise_lanes if layer.is_depthwise else Gemm.of(layer, core).nr
    return rounded_up(layer.image.channels, unit)


def packed_weights(layer: Convolve, core: Core) -> Array:
    """Zeros fill every step and panel, so what a microkernel reads past a run does not count."""
    lines, pixels, _, outputs = layer.weights.shape
    if layer.is_depthwise:
        taps = _padded(layer.weights.reshape(lines * pixels, outputs), 1, core.depthwise_lanes)
        return taps.reshape(len(taps), -1, core.depthwise_lanes).swapaxes(0, 1).astype("<i2")
    gemm = Gemm.of(layer, core)
    runs = _padded(layer.weights.reshape(lines * gemm.runs, -1, outputs), 1, core.run, 1)
    matrix = _padded(runs.reshape(-1, outputs), core.kr, gemm.nr)
    return matrix.reshape(gemm.steps, core.kr, -1, gemm.nr).transpose(2, 0, 3, 1).astype(np.int8)


class Scales(NamedTuple):
    """How a `Rescale` runs."""

    pixels: int  # that it takes as one, so that its loop over channels is long enough
    lanes: int
    clips: bool  # or else bytes only saturate
    zero: int  # what is left to add after rounding
    numbers: Array  # for each vector of channels: the factors, the offsets, and any limits

    @classmethod
    def of(cls, layer: Rescale, core: Core) -> "Scales":
        own, (_, _, width, channels) = layer.affine, layer.image
        is_dense = all(pitch(x, core) == channels for x in layer.operands)
        fits = (n for n in (8, 4, 2) if is_dense and width % n == 0 and n * channels <= 32)
        pixels = next(fits, 1)
        lanes = 1 if own.divides or pixels * channels % core.float_lanes else core.float_lanes
        clips, zero, last = not own.is_linear, own.zero or 0, [own.offsets]
        if layer.dtype is INT8 and all(x.dtype.is_integer for x in layer.operands):  # so no NaN
            clips = bool((own.low + zero >= -127.5).any() or (own.high + zero <= 126.5).any())
        if clips:
            last += own.low, own.high
        elif zero % 2 == 0:  # an odd one would change which way halves round
            zero, last = 0, [own.offsets + zero]
        rows = [np.broadcast_to(x, (pixels, channels)) for x in (*(f for _, f in own.terms), *last)]
        with np.errstate(over="ignore"):
            numbers = np.array(rows, "<f4").reshape(len(rows), -1, lanes).swapaxes(0, 1)
        return cls(pixels, lanes, clips, zero, numbers)


def padding_of(layer: Layer) -> int:
    """The byte that fills the lines of padding that it reads."""
    return 0 if isinstance(layer, Total) else layer.operands[0].fill or 0
