"""What one element can do beyond straight-line arithmetic: loop, and read a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opsmith.ir.constants import Constant
from opsmith.ir.primitives import Elementwise
from opsmith.ir.regions import Region


@dataclass(frozen=True)
class Iterate(Elementwise):
    """One result of a `Loop` that each element runs for itself, inside a kernel."""

    trip: Region = field(repr=False)
    part: int

    name = "iterate"
    arity = None
    cost = 100

    @property
    def regions(self) -> Sequence[Region]:
        return (self.trip,)


@dataclass(frozen=True)
class Lookup(Elementwise):
    """The operand is an index that is in range."""

    table: Constant = field(repr=False)

    name = "lookup"
    arity = 1
    cost = 8
