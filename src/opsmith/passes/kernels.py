"""What code generation is given: graphs of scalars, and how their operands vary."""

from dataclasses import dataclass, field
from enum import IntEnum, IntFlag

from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.indexed import Routine
from opsmith.ir.primitives import CONVERT
from opsmith.ir.printing import printed
from opsmith.ir.structural import Anchor, Matmul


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
    by_rows: tuple[Access, ...] = ()  # for a second loop, which takes broadcast inputs by the row

    step_kind = "map"

    @property
    def graphs(self) -> list[Graph]:
        return [self.graph]

    def __str__(self) -> str:
        accesses = ", ".join(access.name.lower() for access in self.access)
        return f"kernel({accesses})\n{printed(self.graph)}"


class Varies(IntFlag):
    """Along which of a reduction's loops a value changes."""

    NEVER = 0
    KEPT = 1
    FOLDED = 2
    BOTH = 3


@dataclass(frozen=True)
class Sweep:
    """One pass over the folded loops. The graph's last `folds` outputs are its accumulators."""

    graph: Graph
    operands: tuple[int, ...]  # as in `Sweep` of abi.h
    varies: tuple[Varies, ...]
    folds: int
    prepare: "Sweep | None" = None  # runs first, over the kept positions alone
    column_sums: int = 0  # its last outputs that add to what they hold

    @property
    def fold_nodes(self) -> tuple[Node, ...]:
        return self.graph.outputs[len(self.graph.outputs) - self.folds :]


@dataclass(frozen=True)
class Reduction:
    sweeps: tuple[Sweep, ...]
    finish: Sweep | None
    dtypes: tuple[DType, ...]  # of the arrays, then the accumulators, then the stashes
    results: int
    stashes: int
    length: int | None  # of the folded loops, if it is fixed
    along: bool  # whether lanes may run along the folded loops
    across: bool  # or across them
    graph: Graph  # before it was split into sweeps
    varies: tuple[Varies, ...]  # its operands
    whole_array: bool = False  # it folds several loops, keeps none, and may be long
    # The graph's last outputs that are terms, for the driver to add up over the kept loops.
    column_sums: int = 0

    step_kind = "reduce"

    @property
    def graphs(self) -> list[Graph]:
        """In the order that they run."""
        swept = (part for sweep in self.sweeps for part in (sweep.prepare, sweep))
        return [part.graph for part in (*swept, self.finish) if part]

    def __str__(self) -> str:
        return f"{len(self.sweeps)} sweep{'s' * (len(self.sweeps) > 1)} of\n{printed(self.graph)}"


@dataclass(frozen=True)
class Product:
    epilogue: Kernel  # its first input is the product
    a: DType
    b: DType | None  # None for packed panels
    op: Anchor = field(compare=False)
    winograd: bool = False  # the panels are of a convolution's transformed weights
    bits: int = 0  # of each weight in the panels, if they are quantised
    dots: bool = False  # both factors are bfloat16 or bytes, and are multiplied as they are
    rounds_left: bool = True  # to bytes, where the weights have `bits`

    @property
    def step_kind(self) -> str:
        return "quantised" if self.bits and isinstance(self.op, Matmul) else self.op.name

    @property
    def acc(self) -> DType:
        return self.epilogue.graph.inputs[0].dtype

    @property
    def graphs(self) -> list[Graph]:
        return [self.epilogue.graph]

    def __str__(self) -> str:
        return f"{self.a} @ {self.b or 'packed weights'}, then\n{self.epilogue}"


@dataclass(frozen=True)
class Standalone:
    """An operation whose kernel each back end has ready."""

    op: Anchor
    dtypes: tuple[DType, ...]  # of its operands in memory, and then of its result

    graphs = ()

    @property
    def step_kind(self) -> str:
        return "routine" if isinstance(self.op, Routine) else self.op.name

    def __str__(self) -> str:
        return f"{self.op.name}({', '.join(self.op.attributes())})"


def retyped(node: Node, dtype: DType) -> Node:
    """A value between memory and a kernel, where a half type may be held in float32."""
    return node if node.dtype is dtype else Node(CONVERT, (node,), dtype)
