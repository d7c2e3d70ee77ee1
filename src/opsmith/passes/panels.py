"""The layouts and storage types of prepacked weights, as the microkernels read them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opsmith import native_tables
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from opsmith.ir.structural import Array
from opsmith.passes.rounding import GROUP, Compensation, nearest_levels, scales_of

PACKED_BYTES, NR = (native_tables.constant(name, "abi.h") for name in ("kPackedBytes", "kNR"))
_CHUNK = 1 << 17  # elements quantised at a time, so that the temporaries stay in cache


class Kind(NamedTuple):
    dtype: DType  # of the weights, or of their scales if they have `bits`
    bits: int = 0
    group: int = 1  # elements of a column that are adjacent, as `Gemm` in abi.h has it

    def __str__(self) -> str:
        return f"int{self.bits}" if self.bits else self.dtype.name


PAIRS, QUADS = Kind(BFLOAT16, group=2), Kind(INT8, group=4)
KINDS = {
    str(kind): kind
    for kind in (*map(Kind, (FLOAT32, FLOAT16, BFLOAT16)), Kind(BFLOAT16, 8), Kind(BFLOAT16, 4))
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Panels(Constant):
    kind: Kind
    error: float = 0  # the sum of the squared rounding errors
    energy: float = 0  # the sum of the squared weights, if they were rounded
    rounds_left: bool = True  # whether a product with integers may round its other factor to bytes


def _zeros(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def squares(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())


def _plain(matrices: Array, kind: Kind, acc: DType) -> Panels:
    (groups, depth, cols), width = matrices.shape, PACKED_BYTES // acc.size
    count = -(-cols // width)
    steps = -(-depth // kind.group)
    panels = _zeros((groups * count, steps, width * kind.group), kind.dtype.numpy)
    is_exact = kind.dtype is acc or matrices.dtype == panels.dtype
    error = energy = 0.0
    for index, panel in enumerate(panels):
        part = matrices[index // count, :, index % count * width :][:, :width]
        stored = part.astype(panels.dtype, copy=False)
        for first in range(kind.group):
            rows = stored[first :: kind.group]
            panel[: len(rows), first :: kind.group][:, : part.shape[1]] = rows
        if not is_exact:
            wide = part.astype(np.float32)
            error += squares(stored.astype(np.float32) - wide)
            energy += squares(wide)
    return Panels(panels, kind=kind, error=error, energy=energy)


def _lines(levels: Array, groups: int, bits: int) -> Array:
    """The words of each group and micro-panel. A row of `levels` is one step within all groups."""
    quads = levels.astype(np.uint8).reshape(GROUP // 4, 4, -1)
    lines = quads if bits == 8 else quads[::2] | quads[1::2] << 4
    words = np.stack(list(lines.swapaxes(0, 1)), -1).view(np.uint32)
    return np.concatenate(words.reshape(bits, groups, -1, NR), -1)


def affine_panels(levels: Array, scales: Array, points: Array, bits: int) -> Panels:
    """Of a matrix that is quantised already. Each array is by column and then by group."""
    count, groups = -(-len(levels) // NR), levels.shape[1]
    panels = _zeros((count, groups, NR * (8 + GROUP * bits // 8)), np.dtype(np.uint8))
    levels, scales, points = (
        np.pad(x, [(0, -len(x) % NR), *[(0, 0)] * (x.ndim - 1)]).T for x in (levels, scales, points)
    )
    floats, words = (panels.view(x).swapaxes(0, 1) for x in (np.float32, np.uint32))
    floats[..., :NR], floats[..., NR : 2 * NR] = (
        x.reshape(groups, -1, NR) for x in (scales, points)
    )
    words[..., 2 * NR :] = _lines(levels.reshape(GROUP, -1), groups, bits)
    return Panels(panels, kind=Kind(FLOAT32, bits))


def _quantised(matrices: Array, kind: Kind, compensation: Compensation | None) -> Panels:
    """As `Quantised` in abi.h describes."""
    matrix = matrices[0]
    if len(matrices) > 1:  # side by side, each from the start of a panel
        matrix = np.hstack(list(np.pad(matrices, ((0, 0), (0, 0), (0, -matrix.shape[1] % NR)))))
    (depth, cols), bits = matrix.shape, kind.bits
    groups, count = -(-depth // GROUP), -(-cols // NR)
    panels = _zeros((count, groups, NR * (2 + GROUP * bits // 8)), np.dtype(np.uint8))
    # A compensation takes a step of Python for each row, however short that is.
    at_once = max(1, 4096 // NR if compensation else _CHUNK // (depth * NR))

    def by_group(rows: Array) -> Array:
        return rows.reshape(groups, GROUP, -1).swapaxes(0, 1).reshape(GROUP, -1)

    @np.errstate(all="ignore")
    def fill(first: int) -> tuple[float, float]:
        own = panels[first : first + at_once]
        part = matrix[:, first * NR :][:, : len(own) * NR]
        padded = np.zeros((groups * GROUP, len(own) * NR), np.float32)
        padded[:depth, : part.shape[1]] = part
        x = by_group(padded)
        scales = scales_of(x, bits).astype(kind.dtype.numpy)
        if compensation:
            each = scales.astype(np.float32).reshape(groups, -1)
            levels = by_group(compensation.levels(padded, each, bits))
        else:
            levels = nearest_levels(x, scales.astype(np.float32), bits)
        packed = own.view(np.uint32).swapaxes(0, 1)
        packed[..., : NR // 2] = scales.view(np.uint32).reshape(groups, len(own), -1)
        packed[..., NR // 2 :] = _lines(levels + 2 ** (bits - 1), groups, bits)
        return squares(levels * scales.astype(np.float32) - x), squares(x)

    with ThreadPoolExecutor(4) as pool:
        error, energy = map(sum, zip(*pool.map(fill, range(0, count, at_once)), strict=True))
    return Panels(panels, kind=kind, error=error, energy=energy)


def make_panels(
    matrices: Array, kind: Kind, acc: DType, compensation: Compensation | None = None
) -> Panels:
    """Packs each matrix in turn. Weights that `kind` cannot hold keep the accumulators' dtype,
    unless the microkernels multiply in that kind."""
    with np.errstate(all="ignore"):
        panels = (
            _quantised(matrices, kind, compensation) if kind.bits else _plain(matrices, kind, acc)
        )
    return (
        panels if kind.group > 1 or np.isfinite(panels.error) else _plain(matrices, Kind(acc), acc)
    )
