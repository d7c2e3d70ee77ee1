"""A procedure's code, loaded in this process."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from opsmith.backends.cpu.backend import code_of, load_units
from opsmith.backends.cpu.procedure import FLAGS, ProcedureWriter
from opsmith.backends.protocol import fault
from opsmith.ir.constants import Constant
from opsmith.ir.procedure import Procedure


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
        entry, *addresses = load_units(list(early.values()), (source, FLAGS))
        self._table[list(early)] = addresses
        self._calls, self._rest = writer.calls, (key, entry, self._table.ctypes.data)
        self._formats = writer.formats

    def code(self) -> tuple[Any, ...]:
        """For native/extension/procedure.cpp, which itself makes plain results."""
        return self, [self._formats.get(k, x) for k, x in enumerate(self._calls)], *self._rest

    # The native core calls these.

    def fail(self, status: int) -> NoReturn:
        raise self._remade(self._errors[status - 1]) if status > 0 else fault(self._name, status)

    def load_unit(self, index: int) -> None:
        (self._table[index],) = load_units([self._items[index]])
