"""The element types."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opsmith.errors import ArgumentError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: str  # b, i, u, f or c, as in NumPy
    size: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def is_half(self) -> bool:
        return self.kind == "f" and self.size == 2

    @property
    def compute(self) -> "DType":
        """The type that holds a value between its load and its store."""
        return FLOAT32 if self.is_half else self

    @property
    def real(self) -> "DType":
        return find("f", self.size // 2) if self.kind == "c" else self

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        bits = 8 * self.size
        return (0, 2**bits - 1) if self.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _standard(name: str) -> DType:
    dtype = np.dtype(name)
    return DType(name, dtype.kind, dtype.itemsize, dtype)


BOOL = _standard("bool")
INT8, INT16, INT32, INT64 = (_standard(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (_standard(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (_standard(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16 = DType("bfloat16", "f", 2, np.dtype(ml_dtypes.bfloat16))
COMPLEX64, COMPLEX128 = _standard("complex64"), _standard("complex128")

ALL = (
    *(BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64),
    *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128),
)
_BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL if dtype is not BFLOAT16}
_BY_LAYOUT = {(dtype.kind, dtype.size): dtype for dtype in ALL if dtype is not BFLOAT16}


def find(kind: str, size: int) -> DType:
    return _BY_LAYOUT[kind, size]


def as_dtype(spec: Any) -> DType:
    """The dtype for a name, a scalar type, or a dtype of NumPy, PyTorch or Paddle."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, np.dtype) and spec in _BY_NUMPY:  # NumPy is slow to give a name
        return _BY_NUMPY[spec]
    if type(spec).__module__.partition(".")[0] in ("torch", "paddle"):
        spec = str(spec).rpartition(".")[2].lower()
    if isinstance(spec, str) and spec in _BY_NAME:
        return _BY_NAME[spec]
    try:
        name = repr(spec) if spec is None else np.dtype(spec).name
    except (TypeError, ValueError):
        name = repr(spec)
    if name not in _BY_NAME:
        raise ArgumentError(f"dtype {name} is not supported; use one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name]
