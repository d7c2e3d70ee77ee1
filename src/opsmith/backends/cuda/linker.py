"""Lays a CUDA program out in memory, for the native core to launch."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsmith.backends.cpu.backend import load_units
from opsmith.backends.cuda.units import DeviceUnit
from opsmith.backends.protocol import Compiled

# Kernels stay for good, as the driver keeps their code.
_addresses: dict[tuple[Any, ...], int] = {}  # by what each is made of
_units: dict[int, DeviceUnit] = {}
_held: list[Any] = []
_adding = threading.Lock()


def _placed(items: Sequence[int | bytes]) -> int:
    """The address of these words. Bytes stand for theirs."""

    def word(item: int | bytes) -> int:
        if not isinstance(item, bytes):
            return item
        _held.append(buffer := ctypes.create_string_buffer(item))
        return ctypes.addressof(buffer)

    _held.append(words := np.array(list(map(word, items)), np.int64))
    return int(words.ctypes.data)


class DeviceProgram(Compiled):
    def add_code(self, kernel: int, variant: bytes, architecture: int) -> None:
        """The launcher asks for each variant when it first needs it."""
        (words,) = _units[kernel].codes([variant], architecture)
        first = ctypes.c_int64.from_address(kernel)
        with _adding:
            first.value = _placed([first.value, *words])


def address_of(unit: DeviceUnit) -> int:
    (prelude,) = load_units([unit.prelude]) if unit.prelude else (0,)
    arrays = tuple(unit.triton.arrays) if unit.triton else ()  # its source omits their dtypes
    if (key := (unit.source(), unit.sizes, arrays, prelude)) not in _addresses:
        address = _placed(unit.words(0, prelude, _placed))
        _units[address] = unit
        _addresses[key] = address
    return _addresses[key]
