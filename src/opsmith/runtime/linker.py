"""Compiles and loads the units of a kernel or a program, for the native core to call."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from opsmith import settings
from opsmith.codegen import units
from opsmith.codegen.program import Program
from opsmith.errors import InvalidValueError, error_like
from opsmith.ir import dtypes
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType
from opsmith.runtime.compiler import in_parallel
from opsmith.runtime.loader import load

_NO_MEMORY, _TOO_LARGE = -1, -3  # as in native/host.h and native/program.h


@dataclass(frozen=True)
class Compiled:
    """Loaded code, as the native core reads it."""

    name: str
    address: int
    outputs: Sequence[DType]
    errors: Sequence[tuple[type[Exception], str]]
    keep_alive: object = None
    in_c_order: bool = False  # an elementwise kernel's new results

    @classmethod
    def of_program(
        cls,
        name: str,
        program: Program,
        outputs: Sequence[DType],
        addresses: Sequence[int],
        owners: object,
    ) -> "Compiled":
        code, table = np.array(program.code, np.int64), np.array(addresses, np.uintp)
        head = np.array([code.ctypes.data, table.ctypes.data], np.uintp)
        return cls(name, head.ctypes.data, outputs, program.errors, (head, code, table, owners))

    @property
    def output_codes(self) -> bytes:
        return bytes(map(dtypes.ALL.index, self.outputs))

    def fail(self, status: int) -> NoReturn:
        special = {
            _NO_MEMORY: (MemoryError, "there is not enough memory for its buffers"),
            _TOO_LARGE: (InvalidValueError, "a size does not fit in 64 bits"),
        }
        kind, message = special.get(status) or self.errors[status - 1]
        raise error_like(kind, f"{self.name}: {message}")


def load_units(items: Sequence[units.Unit]) -> list[int]:
    """The address of each. Equal units share their code, and several compile at once."""
    sources = [units.source({"entry": unit}) for unit in items]
    distinct = list(dict.fromkeys(sources))
    if settings.debug():
        print(*map(units.generated_part, distinct), sep="\n", file=sys.stderr)
    if len(distinct) < 2:
        return [*map(load, distinct)] * len(sources)
    with in_parallel(load, distinct) as loaded:
        addresses = dict(zip(distinct, loaded, strict=True))
    return [addresses[source] for source in sources]


def link(name: str, program: Program, outputs: Sequence[DType]) -> Compiled:
    loaded = iter(load_units([item for item in program.table if not isinstance(item, Constant)]))
    addresses = [
        x.array.ctypes.data if isinstance(x, Constant) else next(loaded) for x in program.table
    ]
    constants = [item for item in program.table if isinstance(item, Constant)]
    return Compiled.of_program(name, program, outputs, addresses, constants)
