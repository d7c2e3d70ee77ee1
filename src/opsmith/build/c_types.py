"""The types of `native/api.h` for ctypes, and Python values as its arguments."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, RangeError
from opsmith.ir import dtypes
from opsmith.ir.dtypes import DType

ABI_VERSION = 1
_NONE, _TENSOR, _INT, _FLOAT, _NUMBER, _STRING, _DTYPE, _TENSORS, _INTS, _FLOATS = range(10)


def _code(dtype: DType) -> int:
    """A DLDataType as one little-endian word."""
    kind = 4 if dtype is dtypes.BFLOAT16 else {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[dtype.kind]
    return kind | 8 * dtype.size << 8 | 1 << 16


CODES = {dtype.numpy: _code(dtype) for dtype in dtypes.ALL}
INDEX_OF_CODE = {_code(dtype): index for index, dtype in enumerate(dtypes.ALL)}
_Sizes = c_int64 * 32


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device", c_int), ("device_id", c_int32), ("ndim", c_int32)),
        *(("dtype", c_int32), ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64))),
        ("byte_offset", ctypes.c_uint64),
    )


class Shape(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("ndim", c_int32), ("shape", _Sizes))


class Argument(ctypes.Structure):
    _fields_ = (("kind", c_int), ("pointer", c_void_p), ("integer", c_int64), ("real", c_double))


class Context(ctypes.Structure):
    _fields_ = (
        *(("workspace", c_void_p), ("workspace_bytes", c_size_t), ("threads", c_int)),
        *(("parallel_for", c_void_p), ("pool", c_void_p), ("stream", c_void_p)),
    )


_Entry = (c_int, c_void_p, c_void_p, c_size_t)


class Operator(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("schema", c_char_p), ("call", ctypes.CFUNCTYPE(*_Entry))),
        *(("infer", ctypes.CFUNCTYPE(*_Entry, c_void_p, c_void_p)), ("results", c_int)),
    )


def is_describable(array: np.ndarray[Any, Any]) -> bool:
    """Whether DLPack can say how it lies."""
    size = array.itemsize
    return array.dtype in CODES and not any(stride % size for stride in array.strides)


class Arguments:
    """A call's arguments, and everything that they point to."""

    def __init__(self) -> None:
        self._items: list[Argument] = []
        self._held: list[Any] = []

    def _address(self, thing: Any) -> int:
        self._held.append(thing)
        return ctypes.addressof(thing)

    def _tensor(self, array: Any) -> int:
        if array is None:
            return 0
        array = np.asarray(array)
        if not is_describable(array):
            array = np.array(array, dtypes.as_dtype(array.dtype).numpy, order="C")
        if array.ndim > 32:
            raise ArgumentError("a built library takes at most 32 dimensions")
        self._held.append(array)
        strides = _Sizes(*(stride // array.itemsize for stride in array.strides))
        described = (array.ndim, CODES[array.dtype], _Sizes(*array.shape), strides)
        return self._address(Tensor(array.ctypes.data, 1, 0, *described))

    def _made(self, value: Any) -> Argument:
        if value is None:
            return Argument(_NONE)
        if isinstance(value, int):
            if not -(2**63) <= value < 2**63:
                raise RangeError(f"{value} does not fit in 64 bits")
            return Argument(_INT, None, value)
        if isinstance(value, float) and not isinstance(value, np.generic):
            return Argument(_FLOAT, None, 0, value)
        if isinstance(value, str):
            return Argument(_STRING, self._address(ctypes.create_string_buffer(value.encode())))
        if isinstance(value, np.dtype):
            return Argument(_DTYPE, self._address(c_int32(CODES[value])))
        if isinstance(value, list | tuple):
            kind, item = (_TENSORS, c_void_p) if isinstance(value, list) else (_INTS, c_int64)
            if isinstance(value, tuple) and not all(isinstance(x, int) for x in value):
                kind, item = _FLOATS, c_double  # type: ignore[assignment]
            items = map(self._tensor, value) if kind == _TENSORS else value
            return Argument(kind, self._address((item * len(value))(*items)), len(value))
        return Argument(_TENSOR, self._tensor(value))

    def add(self, value: Any) -> None:
        self._items.append(self._made(value))

    def packed(self) -> tuple[Any, int]:
        return (Argument * len(self._items))(*self._items), len(self._items)
