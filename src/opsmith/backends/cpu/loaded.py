"""A procedure's code, loaded in this process."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

from opsmith.backends.cpu.backend import code_of, load_units
from opsmith.backends.cpu.procedure import FLAGS, ProcedureWriter
from opsmith.backends.cpu.table import Table
from opsmith.backends.protocol import fault
from opsmith.ir.constants import Constant
from opsmith.ir.procedure import Procedure
from opsmith.passes.computes import Computation


class Interface(NamedTuple):
    """All of a procedure but its table."""

    name: str
    key: bytes  # what the native core says of its operands
    errors: list[Exception]  # for each status, from 1
    calls: list[Any]  # of Python
    remade: Callable[[Any], Exception]  # copies an error


class Loaded:
    """The table's last item is the procedure's own code."""

    def __init__(self, interface: Interface, table: Table) -> None:
        self.interface, self.table = interface, table

    @classmethod
    def compiled(
        cls,
        name: str,
        procedure: Procedure[Computation],
        key: bytes,
        remade: Callable[[Any], Exception],
    ) -> Self:
        writer = ProcedureWriter(procedure, code_of)
        source, items = writer.source(), writer.own.table
        early = {
            k: x
            for k, x in enumerate(items)
            if not (isinstance(x, Constant) or k in writer.plans.rare)
        }
        addresses = load_units(list(early.values()), (source, FLAGS))
        table = Table([*items, None], dict(zip((len(items), *early), addresses, strict=True)))
        calls = [writer.formats.get(k, x) for k, x in enumerate(writer.calls)]
        return cls(Interface(name, key, writer.own.errors, calls, remade), table)

    def code(self) -> tuple[Any, ...]:
        """For native/extension/procedure.cpp, which itself makes plain results."""
        own, addresses = self.interface, self.table.addresses
        return self, own.calls, own.key, int(addresses[-1]), addresses.ctypes.data

    # The native core calls these.

    def fail(self, status: int) -> NoReturn:
        own = self.interface
        raise own.remade(own.errors[status - 1]) if status > 0 else fault(own.name, status)

    def load_unit(self, index: int) -> None:
        self.table.load(index)
