"""A GPU's arrays, as a framework holds them and as the native core reads them."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opsmith import _core
from opsmith.errors import InvalidValueError, error_like
from opsmith.ir import dtypes
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType, as_dtype


class Gpu(ABC):
    """What a framework does for a call on its CUDA arrays."""

    @abstractmethod
    def device_of(self, thing: Any) -> int | None:
        """None for anything that is not on a GPU."""

    @abstractmethod
    def placement(self, array: Any) -> tuple[int, tuple[int, ...]]:
        """Its address, and its strides in bytes."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> Any: ...

    def view(self, owner: Any, offset: int, part: "Memory") -> Any:
        """An array over another's memory, `offset` bytes on. Only a procedure's results need it."""
        raise NotImplementedError

    def permuted(self, array: Any, order: list[int]) -> Any:
        return array.transpose(order)

    @abstractmethod
    def upload(self, array: NDArray[np.uint8], device: int) -> Any: ...

    @abstractmethod
    def stream(self, device: int) -> int: ...


class Memory(NamedTuple):
    """native/extension/described.cpp reads the first four."""

    address: int
    code: int  # as in operators/engine/arguments.py
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    array: Any

    def check_alignment(self, name: str) -> None:
        unit, size = self.dtype.real.size, self.dtype.size
        if self.address % unit or any(stride % size for stride in self.strides):
            raise InvalidValueError(f"{name}: a CUDA array's elements must be aligned")


class Device:
    def __init__(self, gpu: Gpu, index: int) -> None:
        self.gpu, self.index = gpu, index

    def describe(self, array: Any) -> Memory:
        (address, strides), dtype = self.gpu.placement(array), as_dtype(array.dtype)
        return Memory(address, dtypes.ALL.index(dtype), tuple(array.shape), strides, dtype, array)

    def empty(self, code: int, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Memory:
        """The native core calls this."""
        order = sorted(range(len(shape)), key=lambda d: -strides[d] if strides else d)
        array = self.gpu.empty(tuple(shape[d] for d in order), dtypes.ALL[code], self.index)
        return self.describe(
            self.gpu.permuted(array, np.argsort(order).tolist()) if strides else array
        )

    def view(self, owner: Memory, part: Memory) -> Any:
        if 0 in part.shape:  # its address may be anywhere
            return self.gpu.empty(part.shape, part.dtype, self.index)
        return self.gpu.view(owner.array, part.address - owner.address, part)

    def address_of(self, constant: Constant) -> int:
        """Of a copy here, which lasts as long as the constant."""
        if self not in constant.cache:
            content = constant.array.ravel().view(np.uint8)
            constant.cache.setdefault(self, self.gpu.upload(content, self.index))
        return self.gpu.placement(constant.cache[self])[0]


device_for = cache(Device)
_core.set_memory_type(Memory)


def architecture(device: int) -> int:
    """Such as 90."""
    if isinstance(answer := _core.gpu_architecture(device), str):
        raise error_like(RuntimeError, answer)
    return answer
