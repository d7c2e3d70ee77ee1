"""The names in a generated procedure, and the blocks of memory that it holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from opsmith.backends.cpp import braced
from opsmith.backends.cpu import expressions, scalars
from opsmith.backends.cpu.scalars import Sizes
from opsmith.backends.headers import Need
from opsmith.backends.tables import STATUSES
from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.graph import Node
from opsmith.ir.leaves import Const, SizeValue
from opsmith.ir.procedure import Buffer, Procedure, Variable
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.computes import Computation

_MOST_BYTES = 2**60


@dataclass
class _Function:
    """Its variables are all declared first, so that a jump passes none."""

    name: str  # of its array of blocks
    declarations: list[str] = field(default_factory=list)
    blocks: dict[Any, str] = field(default_factory=dict)


class Variables:
    def __init__(self, procedure: Procedure[Computation]) -> None:
        self.procedure = procedure
        self.table: list[Any] = []  # units and constants
        self.errors: list[Exception] = []  # for each status, from 1
        self.headers: set[Need] = set()
        self.position = 0  # of the outermost statement that is being written
        self.size = Sizes(self.name)
        self._names: dict[Any, str] = {}
        self._functions: list[_Function] = []
        self._last_use: dict[Symbol, int] = {}
        self._owners: dict[Symbol, Symbol] = {}
        self._addresses: list[str] = []  # of the operands
        self._entry: list[str] = []
        at = 0
        for operand in procedure.operands:
            self._addresses.append(address := f"frame->words[{at}]")
            symbols = (operand.address, *operand.shape, *operand.strides)
            values = {x: f"frame->words[{k}]" for k, x in enumerate(symbols, at)}
            if operand.number:
                values[operand.number] = scalars.loaded(operand.dtype, address)
            self._entry += [f"const i64 {self._new(x)} = {value};" for x, value in values.items()]
            at += len(symbols)
        for symbol, constant in procedure.constants.items():
            self.constant(symbol, constant)

    def operands(self) -> list[str]:
        return self._entry

    def _new(self, thing: Any) -> str:
        return self._names.setdefault(thing, f"v{len(self._names)}")

    def constant(self, symbol: Symbol, constant: Constant) -> None:
        self._entry.append(f"const i64 {self._new(symbol)} = (i64)frame->table[{len(self.table)}];")
        self.table.append(constant)

    def needs(self, nodes: Iterable[Node]) -> None:
        self.headers |= expressions.headers(nodes)

    def status(self, error: Exception) -> int:
        self.errors.append(error)
        return len(self.errors)

    @contextmanager
    def function(self, has_budget: bool = False) -> Iterator[list[str]]:
        """What is first named in the block belongs to it. It gives the lines that declare those."""
        self._functions.append(own := _Function(f"held{len(self._functions)}"))
        yield own.declarations
        own.declarations += [
            *["i64 budget = kStrip;"] * (not has_budget),
            f"Held<{len(own.blocks)}> holder{{frame}};",
            f"Block** const {own.name} = holder.blocks;",
        ]
        self._functions.pop()

    def statement(self, write: Callable[[], list[str]]) -> list[str]:
        outer, self.size = self.size, Sizes(self.name)
        lines = write()
        lines, self.size = self.size.lines + lines, outer
        return braced("", lines) if len(lines) > 1 else lines

    def _declared(self, thing: Any, kind: str) -> str:
        if thing not in self._names:
            self._functions[-1].declarations.append(f"{kind} {self._new(thing)}{{}};")
        return self._names[thing]

    def _use(self, address: Symbol) -> None:
        self._last_use[address] = max(self.position, self._last_use.get(address, 0))

    def name(self, symbol: Symbol) -> str:
        self._use(self._owners.get(symbol, symbol))
        return self._declared(symbol, "i64")

    def borrow(self, buffer: Buffer) -> None:
        """Its owner's block is then kept for as long as it is used."""
        assert buffer.owner
        self._owners[buffer.address] = buffer.owner.address

    def value(self, node: Node) -> str:
        kind = scalars.type_of(node.dtype)
        match node.op:
            case Const(value):
                return scalars.number(value, node.dtype)
            case SizeValue(dim):
                return self.size(dim)
            case Variable(int(operand)) if node not in self._names:
                given = scalars.loaded(node.dtype, self._addresses[operand])
                self._entry.append(f"const {kind} {self._new(node)} = {given};")
        return self._declared(node, kind)

    def cell(self, name: str, node: Node, is_filled: bool) -> list[str]:
        """Memory for one scalar."""
        fill = [scalars.stored(node.dtype, f"(i64){name}", self.value(node))] if is_filled else []
        return [f"alignas(8) char {name}[{node.dtype.size}];", *fill]

    def block(self, user: Buffer | str) -> str:
        """A string names one that each function has for itself."""
        if isinstance(user, Buffer):
            user = user.owner or user
            if user.operand is not None:
                return f"(frame->operands + {user.operand})"
            self._use(user.address)
        known = self._functions if isinstance(user, Buffer) else []
        own = next((x for x in known if user in x.blocks), self._functions[-1])
        return own.blocks.setdefault(user, f"{own.name}[{len(own.blocks)}]")

    def allocation(
        self, user: Buffer | str, address: str, size: Dim, is_cleared: bool = False
    ) -> list[str]:
        lines, block, no_memory = [], self.block(user), f"return {STATUSES['NoMemory']};"
        if sizes.bounds(size)[1] > _MOST_BYTES:
            roughly = Sizes(self.name, "f64")
            test = f"if (OPS_UNLIKELY({roughly(size)} > {_MOST_BYTES}.0)) {no_memory}"
            lines = braced("", [*roughly.lines, test])
        name = "renew_as_zeros" if is_cleared else "renew"
        renew = f"if (OPS_UNLIKELY(!{name}(frame, {block}, {self.size(size)}))) {no_memory}"
        return [*lines, renew, f"{address} = (i64){block}->data;"]

    def releases(self, count: int) -> list[list[str]]:
        """For each outermost statement, the blocks that nothing after it uses."""
        found = defaultdict(list)
        for user, block in self._functions[0].blocks.items():
            if isinstance(user, Buffer):
                found[self._last_use[user.address]].append(f"replace(frame, {block}, nullptr);")
        return [found[position] for position in range(count)]
