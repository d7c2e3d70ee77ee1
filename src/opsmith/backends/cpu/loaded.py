"""A procedure's code, loaded in this process."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opsmith import _core
from opsmith.backends.cpu.backend import code_of, load_units
from opsmith.backends.cpu.procedure import ProcedureWriter
from opsmith.backends.protocol import fault
from opsmith.backends.tables import STATUSES
from opsmith.ir.constants import Constant
from opsmith.ir.procedure import Procedure

# A nest of scalar loops is the one kind of code that the compiler vectorises for us.
_FLAGS = ("-O3", "-ftree-vectorize", "-fstrict-aliasing")
_OTHER_CALLS = STATUSES["OtherShapes"]


class Loaded:
    """`key` is what the native core says of its operands. `remade` copies an error."""

    def __init__(
        self, name: str, procedure: Procedure, key: bytes, remade: Callable[[Any], Exception]
    ) -> None:
        self._remade = remade
        writer = ProcedureWriter(procedure, code_of)
        source, self._items = writer.source(), writer.own.table
        self._name, self._errors = name, writer.own.errors
        self._table = np.zeros(len(self._items), np.uintp)
        early = {}
        for index, item in enumerate(self._items):
            if isinstance(item, Constant):
                self._table[index] = item.array.ctypes.data
            elif index not in writer.plans.rare:
                early[index] = item
        entry, *addresses = load_units(list(early.values()), (source, _FLAGS))
        self._table[list(early)] = addresses
        self._head = writer.calls, key, entry, self._table.ctypes.data

    def run(self, operands: list[Any], context: Any, for_torch: bool) -> tuple[Any] | None:
        """None, with nothing written, if it is for other operands."""
        found = _core.run_procedure(self, *self._head, operands, context, for_torch)
        if not isinstance(found, int):
            return found
        if found == _OTHER_CALLS:
            return None
        raise self._remade(self._errors[found - 1]) if found > 0 else fault(self._name, found)

    def load_unit(self, index: int) -> None:
        """The native core calls this."""
        (self._table[index],) = load_units([self._items[index]])
