"""What code generation is given: graphs of scalars, and how their operands vary."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag

from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Check, Graph


class Access(IntEnum):
    """How often an operand's value changes, and so in which loop a node is computed."""

    SCALAR = 0
    ROW = 1
    ELEMENT = 2


@dataclass(frozen=True)
class Kernel:
    """An elementwise graph, and how each of its inputs and then each of its outputs is accessed."""

    graph: Graph
    access: tuple[Access, ...]

    @property
    def checks(self) -> tuple[Check, ...]:
        return self.graph.checks

    def __str__(self) -> str:
        return f"kernel({', '.join(access.name.lower() for access in self.access)})\n{self.graph}"


class Varies(IntFlag):
    """Along which of a reduction's loops a value changes."""

    NEVER = 0
    KEPT = 1
    FOLDED = 2
    BOTH = 3


@dataclass(frozen=True)
class Sweep:
    """One pass over the folded loops. The graph's last `folds` outputs are its running results."""

    graph: Graph
    operands: tuple[int, ...]  # as in `Sweep` of abi.h
    varies: tuple[Varies, ...]
    folds: int
    prepare: "Sweep | None" = None  # runs first, over the kept positions alone


@dataclass(frozen=True)
class Reduction:
    sweeps: tuple[Sweep, ...]
    finish: Sweep | None
    dtypes: tuple[DType, ...]  # of the arrays, then the running results, then the stashes
    results: int
    stashes: int
    length: int | None  # of the folded loops, if it is fixed
    along: bool  # whether lanes may run along the folded loops
    across: bool  # or across them
    graph: Graph  # before it was split into sweeps
    varies: tuple[Varies, ...]  # its operands

    @property
    def parts(self) -> list[Sweep]:
        """In the order that they run."""
        swept = (part for sweep in self.sweeps for part in (sweep.prepare, sweep))
        return [part for part in (*swept, self.finish) if part]

    def __str__(self) -> str:
        return f"{len(self.sweeps)} sweep{'s' * (len(self.sweeps) > 1)} of\n{self.graph}"


@dataclass(frozen=True)
class Matmul:
    epilogue: Kernel  # its first input is the product
    a: DType
    b: DType | None  # None for packed panels

    def __str__(self) -> str:
        return f"{self.a} @ {self.b or 'packed weights'}, then\n{self.epilogue}"


@dataclass(frozen=True)
class Attention:
    dtype: DType
    mask: DType | None
    scale: float
    causal: bool
