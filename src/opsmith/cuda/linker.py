"""Lays a CUDA program out in memory, for the native core to launch."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from opsmith.codegen.program import Program
from opsmith.cuda.units import DeviceUnit
from opsmith.errors import error_like
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType
from opsmith.runtime.linker import Compiled, load_units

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

    def fail(self, status: int | str) -> NoReturn:
        """A string is the driver's error."""
        if isinstance(status, str):
            raise error_like(RuntimeError, f"{self.name}: {status}")
        super().fail(status)


def _kernel(unit: DeviceUnit) -> int:
    (prelude,) = load_units([unit.prelude]) if unit.prelude else (0,)
    if (key := (unit.source(), unit.sizes, prelude)) not in _addresses:
        address = _placed(unit.words(0, prelude, _placed))
        _units[address] = unit
        _addresses[key] = address
    return _addresses[key]


def link(
    name: str,
    program: Program,
    outputs: Sequence[DType],
    upload: Callable[[Constant], tuple[int, Any]],
) -> Compiled:
    """`upload` gives a constant's address on the device, and what owns that memory."""
    table: list[Any] = program.table
    entries = [upload(x) if isinstance(x, Constant) else (_kernel(x), None) for x in table]
    return DeviceProgram.of_program(name, program, outputs, [at for at, _ in entries], entries)
