"""Lays a CUDA program out in memory, for the native core to launch."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opsmith import settings
from opsmith.codegen.program import Program
from opsmith.cuda.units import CHOICES, DeviceUnit
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType
from opsmith.runtime import cache
from opsmith.runtime.linker import Compiled, load_units

_CODE_BYTES = 9 * 8
# Each by what it is made of. They stay for good, as the driver keeps their code.
_kernels: dict[tuple[Any, ...], int] = {}
_pending: dict[int, tuple[DeviceUnit, int, int]] = {}
_held: list[Any] = []


def _words(items: Sequence[Any]) -> NDArray[np.int64]:
    def word(item: Any) -> int:
        if isinstance(item, bytes):
            _held.append(buffer := ctypes.create_string_buffer(item))
            return ctypes.addressof(buffer)
        return int(item.ctypes.data if isinstance(item, np.ndarray) else item)

    _held.append(words := np.array(list(map(word, items)), np.int64))
    return words


def _choices(name: str) -> NDArray[np.int32]:
    """A file that the launcher writes its timings' winners to. Any content is safe."""
    _held.append(choices := np.zeros(CHOICES, np.int32))
    with suppress(OSError, ValueError):
        settings.cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        with (settings.cache_dir() / f"{name}.tiles").open("ab+") as file:
            file.truncate(choices.nbytes)
            _held.append(choices := np.memmap(file, np.int32, "r+", shape=CHOICES))
    return choices


def compile_code(address: int) -> None:
    """Fills in a `DeviceCode` that the launcher asks for. Its image comes last."""
    unit, index, architecture = _pending[address]
    words = _words(unit.code(index, architecture))
    ctypes.memmove(address + 8, words.ctypes.data + 8, 6 * 8)
    ctypes.c_int64.from_address(address).value = int(words[0])


def _kernel(unit: DeviceUnit, architecture: int) -> int:
    (prelude,) = load_units([unit.prelude]) if unit.prelude else (0,)
    key = (unit.source(), unit.sizes, unit.accesses, prelude, architecture)
    if key not in _kernels:
        indices = range(unit.code_count)
        codes = _words(
            [word for k in indices for word in unit.code(k, architecture, not unit.matmul)]
        )
        _pending.update(
            {
                codes.ctypes.data + k * _CODE_BYTES: (unit, k, architecture)
                for k in indices
                if unit.matmul
            }
        )
        choices = (
            _choices(cache.key(key[0], repr(unit.sizes), str(architecture))) if unit.matmul else 0
        )
        words = unit.words(codes, 1, _words(unit.sizes), _words(unit.accesses), prelude, choices)
        _kernels[key] = _words(words).ctypes.data
    return _kernels[key]


def link(
    name: str,
    program: Program,
    outputs: Sequence[DType],
    architecture: int,
    upload: Callable[[Constant], tuple[int, Any]],
) -> Compiled:
    """`upload` gives a constant's address on the device, and what owns that memory."""
    table: list[Any] = program.table
    entries = [
        upload(x) if isinstance(x, Constant) else (_kernel(x, architecture), None) for x in table
    ]
    return Compiled.of_program(name, program, outputs, [address for address, _ in entries], entries)
