"""The instructions that work out a program's sizes and addresses, and their registers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce

from opsmith.backends.tables import INSTRUCTIONS
from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.sizes import Atom, Call, Dim, Symbol

_CONSTANT, _ADD, _MULTIPLY, _FLOORDIV, _MAX, _TABLE, _ADDRESS_OF, _WEIGHT = (
    INSTRUCTIONS[name]
    for name in "Constant Add Multiply FloorDivide Max Table AddressOf Weight".split()
)


@dataclass(eq=False)
class Register:
    block: "Block"
    instruction: tuple["Word", ...] = ()  # none, if the caller or a step sets it
    is_checked: bool = False  # for overflow
    number: int = -1


class TableIndex(int):
    """A word that names an entry of the table. A build renumbers these, to merge equal entries."""


Word = Register | int


@dataclass(eq=False)
class Block:
    """Registers that are set at one point of a program, with consecutive numbers."""

    serial: int
    given: list[Register] = field(default_factory=list)
    computed: list[Register] = field(default_factory=list)

    @property
    def lists(self) -> tuple[list[Register], list[Register]]:
        """Those that must not overflow, and those that may wrap."""
        checked = [x for x in self.computed if x.is_checked or self.serial == 0]
        return checked, [x for x in self.computed if not (x.is_checked or self.serial == 0)]

    def words(self) -> tuple[list[Word], list[Word]]:
        checked, others = (
            [len(own), *(word for x in own for word in x.instruction)] for own in self.lists
        )
        return checked, others


class Registers:
    """Each instruction goes in the block of its latest operand, so no loop repeats one that does
    not depend on it. Only what `infer` needs is in block 0."""

    def __init__(self) -> None:
        self.blocks = [Block(0)]
        self.table: list[object] = []
        self.atoms: dict[Atom, Register] = {}
        # What other symbols stand for.
        self.constants: dict[Symbol, Constant] = {}
        self.held_sizes: dict[Symbol, Dim] = {}
        self._values: dict[Dim, Register] = {}
        self._instructions: dict[tuple[Word, ...], Register] = {}

    def new_block(self) -> Block:
        self.blocks.append(Block(len(self.blocks)))
        return self.blocks[-1]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets the symbols that a region binds, which another may bind again."""
        atoms, values = dict(self.atoms), dict(self._values)
        yield
        self.atoms, self._values = atoms, values

    def given(self, dims: Iterable[Dim]) -> list[Register]:
        """In the newest block. Each gives its symbol a value, if it is the first."""
        block, first = self.blocks[-1], len(self.blocks[-1].given)
        for dim in dims:
            block.given.append(Register(block))
            if isinstance(symbol := sizes.lone_atom(dim), Symbol):
                self.atoms.setdefault(symbol, block.given[-1])
        return block.given[first:]

    def _computed(self, block: Block, *instruction: Word) -> Register:
        block.computed.append(Register(block, instruction))
        return block.computed[-1]

    def zero(self) -> Register:
        """In the newest block, and shared with nothing, so that a step may change it."""
        return self._computed(self.blocks[-1], _CONSTANT, 0, 0)

    def copy(self, source: Register) -> Register:
        """The value that it has when the newest block runs."""
        return self._computed(self.blocks[-1], _ADD, source, self.value(0))

    def instruction(self, op: int, a: Word, b: Word = 0) -> Register:
        if (op, a, b) not in self._instructions:
            serials = (x.block.serial for x in (a, b) if isinstance(x, Register))
            block = self.blocks[max([min(len(self.blocks) - 1, 1), *serials])]
            self._instructions[op, a, b] = self._computed(block, op, a, b)
        return self._instructions[op, a, b]

    def add(self, a: Register, b: Register) -> Register:
        return self.instruction(_ADD, a, b)

    def entry(self, item: object, op: int = _TABLE) -> Register:
        self.table.append(item)
        return self.instruction(op, TableIndex(len(self.table) - 1))

    def _atom(self, atom: Atom) -> Register:
        if atom not in self.atoms:
            if isinstance(atom, Call):
                op = _MAX if atom.op == "max" else _FLOORDIV
                self.atoms[atom] = self.instruction(op, self.value(atom.a), self.value(atom.b))
            elif atom in self.constants:
                self.atoms[atom] = self.entry(self.constants[atom], _WEIGHT)
            else:
                self.atoms[atom] = self.instruction(_ADDRESS_OF, self.value(self.held_sizes[atom]))
        return self.atoms[atom]

    def _folded(self, op: int, operands: list[Register]) -> Register:
        """Those of one block are combined first, which leaves a loop's trip the least to do."""
        blocks = defaultdict(list)
        for x in operands:
            blocks[max(x.block.serial, 1)].append(x)
        combine = partial(self.instruction, op)
        return reduce(combine, (reduce(combine, blocks[k]) for k in sorted(blocks)))

    def value(self, dim: Dim) -> Register:
        if isinstance(dim, int):
            high, low = divmod(max(-(2**63), min(dim, 2**63 - 1)), 2**16)
            if -(2**15) <= high < 2**15:  # two words of 16 bits hold it
                return self.instruction(_CONSTANT, low - (low >> 15 << 16), high)
            shifted = self.instruction(_MULTIPLY, self.value(high), self.value(2**16))
            return self.add(shifted, self.value(low))
        if dim not in self._values:
            if any(atom not in self.atoms for atoms in dim.terms for atom in atoms):
                for call in sizes.calls(dim):  # in order, so that no depth of them recurses
                    self._atom(call)
            terms = []
            for atoms, factor in dim.terms.items():
                factors = [*map(self._atom, atoms)] + [self.value(factor)] * (
                    factor != 1 or not atoms
                )
                terms.append(self._folded(_MULTIPLY, factors))
            self._values[dim] = self._folded(_ADD, terms)
        return self._values[dim]

    def checked(self, dim: Dim) -> Register:
        """For a size or an address. A kernel wants only the low bits of a size that it reads as a
        number, and a stride can overflow only along a dimension that is never stepped over."""
        pending: list[Word] = [result := self.value(dim)]
        while pending:
            if isinstance(own := pending.pop(), Register) and not own.is_checked:
                own.is_checked = True
                pending += own.instruction[1:] if own.instruction[:1] != (_ADDRESS_OF,) else ()
        return result

    def number(self) -> int:
        """Numbers them all, and gives their count."""
        ordered = [x for own in self.blocks for part in (own.given, *own.lists) for x in part]
        for number, register in enumerate(ordered):
            register.number = number
        return len(ordered)
