"""What lets a product round its factors to a narrower type. passes/precision.py acts on it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from opsmith.ir.dtypes import INT8, UINT8, DType


@dataclass(frozen=True, eq=False)
class Observed:
    """A calibration's statistics of a product's first factor, for each of its channels."""

    low: NDArray[Any]
    high: NDArray[Any]
    mean: NDArray[Any]
    variance: NDArray[Any]


class Precision(NamedTuple):
    dtype: DType  # of the first factor: bfloat16, or the kind of byte that the target multiplies
    observed: Observed | None = None  # for bytes
    # The user asked for it, so it may also round attention's probabilities, and an image that a
    # skip connection reads. Otherwise its factors are of that type already.
    is_lossy: bool = False
    core: str = ""  # the microcontroller that multiplies its bytes


def dot_byte(machine: str) -> DType:
    """What a processor's dot products take as their first factor, as `DotByte` in lane_dots.h."""
    return INT8 if machine == "aarch64" or machine.startswith("cortex") else UINT8
