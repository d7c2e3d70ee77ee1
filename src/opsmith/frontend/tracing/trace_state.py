"""The parts of a trace's state, one for each concern."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, Protocol

from opsmith.ir.graph import Node
from opsmith.ir.orders import EagerOrders, Order
from opsmith.ir.procedure import Buffer
from opsmith.ir.sizes import Dim


@dataclass(slots=True)
class PythonState:
    """Where the body's own Python has got to."""

    root: FrameType | None = None  # that runs the outermost body
    managers: list[Any] = field(default_factory=list)  # of the `with` blocks round the code at hand
    raised: dict[Any, Any] = field(default_factory=dict)  # the kinds of check for its errors
    callbacks: list[Callable[..., Any]] = field(default_factory=list)  # that an FX graph calls


@dataclass(slots=True)
class Strategy:
    """What a graph's tracer may concede if a trace fails, each with the sign that it could help."""

    fixes_lengths: bool = False  # `len` gives an int, and not a size
    gave_length: bool = False
    creates_values: bool = False  # `np.zeros(3)` is traced, so that a body can write to it
    wants_values: bool = False


@dataclass(slots=True)
class DataSizes:
    """The sizes that depend on the data, in a graph."""

    counts: dict[Node, Dim] = field(default_factory=dict)
    counter: Callable[[Any, Dim | None], Dim] | None = None  # gives them instead, from a limit
    masked: dict[Node, tuple[Node, Node]] = field(default_factory=dict)  # `x[mask]`: x and the mask


class Statements(Protocol):
    """What operations on arrays ask of a procedure's `Recorder`, which says what each does."""

    path: Any
    lessons: Any
    in_c_order: set[Buffer]
    doubted: dict[Any, None]

    def add(self, item: Any) -> Any: ...
    def attempt(self) -> AbstractContextManager[None]: ...
    def fail(self, condition: Node, error: Exception) -> None: ...
    def call(self, header: str, name: str, operands: Any, results: Any) -> list[Any]: ...
    def load(self, buffer: Buffer) -> Node: ...
    def store(self, place: Any, value: Node) -> None: ...
    def is_new(self, memory: Any) -> bool: ...
    def sharing(self, memory: Any) -> list[Any]: ...
    def may_overlap(self, a: Any, b: Any) -> bool: ...
    def outdate(self, memory: Any) -> None: ...
    def exactly(self, node: Node) -> Dim | None: ...
    def size_of(self, value: Any, is_count: bool = False) -> Dim: ...
    def index(self, item: Any, size: Dim, axis: int) -> Dim | None: ...
    def stepped(self, x: Any, axis: int, step: Dim) -> Any: ...


class Wide(NamedTuple):
    """What is known of a Python integer whose node may have wrapped. integers.py explains."""

    estimate: Node
    bits: float
    fraction: Node | None = None  # whether a negative power made it a float
    is_exact: bool = False  # as is the float that `floor` cut it from


@dataclass(slots=True)
class PythonNumbers:
    """What is known of the nodes that stand for Python's numbers."""

    choices: set[Node] = field(default_factory=set)  # selects between them
    wide: dict[Node, Wide] = field(default_factory=dict)
    bits: dict[Node, float] = field(default_factory=dict)  # that other integers need at most


@dataclass(slots=True)
class EagerFacts:
    """What eager code would know of a node's array, and the graph does not say."""

    arrays: set[Node] = field(default_factory=set)  # in an elementwise trace, elements of one
    orders: dict[Node, Order] = field(default_factory=dict)  # in memory, whatever their operands'
    like: dict[Node, Node] = field(default_factory=dict)  # it takes that other one's order
    tracked: dict[Node, bool] = field(default_factory=dict)  # which arguments need a gradient
    branches: set[Node] = field(default_factory=set)  # selects of which it computes only one side
    origins: dict[Node, Node] = field(default_factory=dict)  # for staging/origins.py
    # For staging/routes.py.
    routes: list[Any] = field(default_factory=list)
    # If the body's own memories are told apart: a number for each, and those made outside loops.
    births: dict[Any, tuple[int, Any]] | None = None
    viewed: set[Any] = field(default_factory=set)  # the memories that routes start from
    memories: int = 0  # how many the path at hand has made
    trips: list[tuple[int, Dim]] = field(default_factory=list)  # first serials, and counters

    def of_orders(self, framework: str) -> EagerOrders | None:
        """None for a framework whose arrays are all in C order."""
        if framework not in ("numpy", "torch"):
            return None
        return EagerOrders(framework == "torch", self.orders, self.like)


@dataclass(slots=True)
class Labelling:
    """For labels.py, which refuses a call whose result pandas' or xarray's labels would change."""

    spellings: list[tuple[str, tuple[Node, ...]]] = field(default_factory=list)  # the body's calls
    labels: dict[Node, Any] = field(default_factory=dict)  # of captured arrays
