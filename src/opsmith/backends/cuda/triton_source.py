"""What the Triton kernels share. `native/cuda/products.h` picks and calls them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opsmith import native_tables
from opsmith.backends.cuda.schedules import GENERAL_BYTES, LAUNCH
from opsmith.ir.dtypes import BOOL, DType

ALIGNED = native_tables.constant("kAligned", LAUNCH)
TENSOR_CORES = 80  # the first architecture on which Triton uses them
_HEAD = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def sigmoid(x):
    small = libdevice.exp(-tl.abs(x))
    return libdevice.div_rn(tl.where(x < 0, small, tl.full([], 1, x.dtype)), small + 1)
"""


class Tile(NamedTuple):
    rows: int  # BLOCK_M
    cols: int  # BLOCK_N
    depth: int  # BLOCK_K
    warps: int
    stages: int  # at most; a GPU with less shared memory gets fewer
    speed: int = 1  # of a multiprocessor that is full of these, against the other tiles


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    signature: tuple[tuple[str, str, int], ...]  # each parameter's name, type and known factor
    tile: Tile


class Array(NamedTuple):
    name: str
    dtype: DType
    unit_axes: tuple[int, ...] = ()  # the dimensions along which it may be contiguous


def triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{dtype.name}"


def _signature_type(dtype: DType) -> str:
    names = {"bool": "u8", "bfloat16": "bf16"}
    return names.get(dtype.name, f"{'fp' if dtype.kind == 'f' else dtype.kind}{8 * dtype.size}")


def constant(number: float, dtype: DType) -> str:
    if isinstance(number, float) and not math.isfinite(number):
        return f'tl.full([], float("{number}"), {triton_type(dtype)})'
    if repr(number) == "-0.0":
        return f"{constant(0.0, dtype)} * -1.0"
    return f"tl.full([], {number!r}, {triton_type(dtype)})"


def indented(head: str, lines: Iterable[str]) -> list[str]:
    return [head, *(f"    {line}" for line in lines)]


class Parameters:
    """A kernel's: the sizes, each array's address and strides, the host's values, and a split's.

    A general variant knows nothing of the arrays.
    """

    def __init__(
        self, variant: bytes, architecture: int, sizes: Sequence[str], arrays: Sequence[Array]
    ) -> None:
        self._starts_early = architecture >= 90  # as `await_earlier_kernels` of gpu_math.h says
        _, self.stage, self.tile, wide = variant[:GENERAL_BYTES]
        self._multiples, *modes = variant[GENERAL_BYTES:] or bytes(1 + len(arrays))
        self._modes = dict(zip(arrays, modes, strict=True))
        self._whole, self._sizes = "i64" if wide else "i32", sizes

    def _unit(self, array: Array) -> int:
        return self._modes[array] % ALIGNED - 1

    def offset(self, array: Array, indices: Mapping[int, str]) -> str:
        """`indices` has an expression for each dimension that counts."""
        return " + ".join(
            index if d == self._unit(array) else f"{index} * {array.name}_{d}"
            for d, index in indices.items()
        )

    def _declared(self, tiled: int) -> Iterator[tuple[str, str, int]]:
        def whole(d: int) -> str:
            return self._whole if d < tiled else "i64"

        for d, size in enumerate(self._sizes):
            yield size, whole(d), 8 if self._multiples >> d & 1 else 1
        for array, mode in self._modes.items():
            known = 16 if mode & ALIGNED else 1
            yield array.name, f"*{_signature_type(array.dtype)}", known
            factor = max(1, known // array.dtype.size)
            for d in range(len(self._sizes)):
                yield f"{array.name}_{d}", whole(d), 1 if d == self._unit(array) else factor

    def source(
        self,
        name: str,
        body: Iterable[str],
        tile: Tile,
        tiled: int,
        accumulator: DType,
        values: Sequence[DType] = (),
    ) -> Source:
        """The first `tiled` dimensions are those that are not a batch's."""
        signature = (
            *self._declared(tiled),
            *((f"value{k}", _signature_type(dtype), 1) for k, dtype in enumerate(values)),
            ("partials", f"*{_signature_type(accumulator)}", 16),
            ("parts", "i32", 1),
            ("part_k", self._whole, 16),
        )
        head = f"def {name}({', '.join(parameter for parameter, _, _ in signature)}):"
        lines = [*["tl.extra.cuda.gdc_wait()"] * self._starts_early, *body]
        text = "\n".join([_HEAD, "", "@triton.jit", *indented(head, lines), ""])
        return Source(name, text, signature, tile)
