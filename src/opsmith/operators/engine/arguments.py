"""What a call's arguments look like to a kernel: the part of them that picks the code."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, RangeError
from opsmith.frontend.registry import TENSOR_FRAMEWORKS, framework_of
from opsmith.ir import dtypes
from opsmith.ir.dtypes import DType
from opsmith.ir.orders import Ranks
from opsmith.native_tables import enumeration

_ZERO_DIM, NUMBER, _COLUMN, _ON_GPU, _DTYPE_BITS, _STATIC = map(
    enumeration("Code").__getitem__, ("ZeroDim", "Number", "Column", "OnGpu", "DTypeBits", "Static")
)
_NUMBERS = {int: dtypes.INT64, float: dtypes.FLOAT64, complex: dtypes.COMPLEX128}


@dataclass(frozen=True)
class Operand:
    dtype: DType
    scalar: bool = False  # has one value for the whole call
    weak: bool = False  # is a Python number
    column: bool = False  # has one value for each row
    seen_as: Any = None  # True or False for Python's own, or np.ndarray for a 0-d one


class Static:
    """A keyword value that specialises a kernel. 1, 1.0 and True differ, as do 0.0 and -0.0."""

    def __init__(self, value: Any) -> None:
        self.value = bool(value) if isinstance(value, np.bool_) else value
        self._key = _exactly(self.value)
        try:
            self._hash = hash(self._key)
        except TypeError:
            raise ArgumentError(
                f"a static keyword must be hashable, unlike {value!r:.60}"
            ) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Static, (self.value,)  # another process hashes strings otherwise


Argument = Operand | Static


def in_any_layout(arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
    """All of them that a trace depends on."""
    return tuple(
        replace(x, column=False) if isinstance(x, Operand) and x.column else x for x in arguments
    )


def _exactly(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value), tuple(map(_exactly, value))
    return type(value), repr(value) if isinstance(value, float | complex | np.inexact) else value


def specialises(value: Any) -> bool:
    """Whether a keyword's value is compiled in, rather than passed at run time."""
    kinds = (bool, np.bool_, str, tuple, type, np.dtype)
    return value is None or isinstance(value, kinds) or is_foreign_dtype(value)


def is_foreign_dtype(value: Any) -> bool:
    return f"{type(value).__module__}.{type(value).__name__}" in ("torch.dtype", "paddle.dtype")


def is_number(value: Any) -> bool:
    return type(value) in _NUMBERS


def describe_scalar(value: Any) -> Operand:
    if is_number(value):
        large = isinstance(value, int) and value >= 2**63
        return Operand(dtypes.UINT64 if large else _NUMBERS[type(value)], scalar=True, weak=True)
    if isinstance(value, bool):
        return Operand(dtypes.BOOL, scalar=True, seen_as=value)
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    # A framework's tensor stands for its number.
    weak = framework_of(value) in TENSOR_FRAMEWORKS and dtypes.as_dtype(dtype).kind != "b"
    return Operand(dtypes.as_dtype(dtype), scalar=True, weak=weak)


def describe_tensor(tensor: Any) -> Argument:
    if tensor is None:
        return Static(None)
    if is_number(tensor) or isinstance(tensor, bool):
        return describe_scalar(tensor)
    tensor = tensor if hasattr(tensor, "dtype") else np.asarray(tensor)
    boxed = np.ndarray if isinstance(tensor, np.ndarray) and not tensor.ndim else None
    return Operand(dtypes.as_dtype(tensor.dtype), scalar=not tensor.ndim, seen_as=boxed)


def plain_number(value: Any, floats: bool) -> Any:
    """A Python number in a form that a kernel takes. `floats` says if it will meet one."""
    if isinstance(value, np.generic | bool) or not isinstance(value, int | float | complex):
        return value
    value = next(kind(value) for kind in _NUMBERS if isinstance(value, kind))
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        if not floats or abs(value) >= 2**1023:
            raise RangeError(f"a Python integer of {value.bit_length()} bits is out of bounds")
        return float(value)
    return value


def _operand(code: int) -> Operand:
    dtype, marked = dtypes.ALL[code & _DTYPE_BITS], bool(code & _COLUMN)
    if code & NUMBER and dtype is dtypes.BOOL:
        return Operand(dtype, scalar=True, seen_as=marked)
    if code & (_ZERO_DIM | NUMBER):
        return Operand(dtype, True, bool(code & NUMBER), seen_as=np.ndarray if marked else None)
    return Operand(dtype, column=marked)


def on_host(codes: bytes) -> tuple[bool, ...]:
    """For each of these arguments that is not static."""
    return tuple(not code & _ON_GPU for code in codes if code != _STATIC)


def decode(
    codes: bytes, statics: list[Any], count: int
) -> tuple[tuple[Argument, ...], tuple[DType, ...]]:
    """The `count` arguments that the native dispatcher describes, and the given outputs' dtypes."""
    values = iter(statics)
    arguments = tuple(
        Static(next(values)) if code == _STATIC else _operand(code) for code in codes[:count]
    )
    return arguments, tuple(dtypes.ALL[code] for code in codes[count:])


def decode_orders(codes: bytes, orders: bytes) -> tuple[Ranks, ...]:
    """For each operand and then each given output. None at all, if they are all in C order."""
    found = {}
    while orders:
        place, rank = orders[:2]
        found[place], orders = tuple(orders[2 : 2 + rank]), orders[2 + rank :]
    return tuple(found.get(k, ()) for k, code in enumerate(codes) if found and code != _STATIC)
