"""A body that writes to memory and loops: statements, whose operands are pure nodes.

A node stands in its block where it was made, and means what it meant there. passes/schedule.py
decides where it is computed. A Graph is the case of one block that writes nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias, TypeVar

from opsmith.errors import eager
from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph, Location, Node, ordered
from opsmith.ir.indexed import Update
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Leaf, SizeValue
from opsmith.ir.operation import Op
from opsmith.ir.orders import EagerOrders, Order, Ranks, common_order, dense_ranks, is_c_order
from opsmith.ir.regions import bound_symbols
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.ir.structural import Slice

Work = TypeVar("Work")  # what computes values in a block: nodes, or what scheduling makes of them
Other = TypeVar("Other")


@dataclass(eq=False, repr=False)
class Buffer:
    """A variable that points at an array."""

    layout: Layout
    operand: int | None = None  # if it is one of the call's
    sources: list["Buffer"] | None = None  # where paths meet, those that it may be set to
    ranks: Ranks = ()  # of its strides, as far as they are known
    owner: "Buffer | None" = None  # that keeps its memory, if it holds no block of its own

    @classmethod
    def dense(cls, shape: Shape, dtype: DType, order: Order = ()) -> "Buffer":
        layout = Layout.dense(Symbol("buffer").size, shape, dtype, order)
        return cls(layout, ranks=() if is_c_order(order) else dense_ranks(shape, order))

    @classmethod
    def holding(cls, node: Node, eager: EagerOrders | None) -> "Buffer":
        """In the order that eager code gives it, or without one in C order."""
        return cls.dense(node.shape, node.dtype, eager.of([node], ranks_loaded)[0] if eager else ())

    @property
    def order(self) -> Order:
        return common_order([self.ranks], len(self.ranks))

    @property
    def address(self) -> Symbol:
        (symbol,) = sizes.symbols(self.layout.address)
        return symbol

    def __repr__(self) -> str:
        return f"{self.address}#{self.address.serial}"


@dataclass(frozen=True)
class Load(Leaf):
    """What a buffer holds, between two statements."""

    buffer: Buffer
    moment: int

    name = "load"
    is_rounded = True

    def result_shape(self, *operands: Shape) -> Shape:
        return self.buffer.layout.shape


def ranks_loaded(leaf: Node) -> Ranks:
    return leaf.op.buffer.ranks if isinstance(leaf.op, Load) else ()


@dataclass(frozen=True, eq=False)
class Variable(Leaf):
    """A scalar that a statement sets, or else that is an operand of the call."""

    operand: int | None = None

    name = "variable"


Part = tuple[Buffer, Layout]  # an array, and what keeps its memory


@dataclass(eq=False)
class Allocate:
    """Where an array comes to be. It gets a buffer only if it turns out to need one."""

    value: Node | None  # None leaves the elements as they are
    buffer: Buffer | None = None
    is_cleared: bool = False  # once it is scheduled


@dataclass(eq=False)
class Store:
    buffer: Buffer
    layout: Layout
    value: Node
    location: Location | None
    steps: tuple[Op, ...]  # that lead from the buffer to that layout


@dataclass(eq=False)
class Bind:
    """Lets sizes depend on an int64."""

    symbol: Symbol
    value: Node


@dataclass(eq=False)
class Index:
    """Binds an index from 0 up, or fails if it is out of range."""

    symbol: Symbol
    value: Node
    size: Dim
    error: Exception


@dataclass(eq=False)
class Fail:
    condition: Node | Dim  # a bool that is true anywhere, or a number that is not zero
    error: Exception


@dataclass(eq=False)
class Move:
    """Sets all of these at once."""

    scalars: list[tuple[Node, Node]] = field(default_factory=list)
    symbols: list[tuple[Symbol, Dim]] = field(default_factory=list)
    buffers: list[tuple[Buffer, Buffer]] = field(default_factory=list)
    steps: dict[Buffer, tuple[Op, ...]] = field(default_factory=dict)  # from its source to a phi


@dataclass(eq=False)
class Label:
    pass


@dataclass(eq=False)
class Finally(Label):
    """The rest of the outermost block runs however the call ends, and may end it with an error of
    its own. Only that code can tell which variables have been set."""


@dataclass(eq=False)
class Jump:
    """Forward, to a label in this block or in one round it."""

    label: Label


@dataclass(eq=False)
class If(Generic[Work]):
    condition: Node
    yes: "list[Item[Work]]"
    no: "list[Item[Work]]"


@dataclass(eq=False)
class Subroutine:
    """A block that a `SubroutineCall` runs. Each run has its own copy of the variables that the
    block sets, but for those that it shares: its arguments and its results."""

    error: Exception | None  # for calls that go too deep. None if it never calls itself.
    shared: list[Node | Symbol | Buffer] = field(default_factory=list)


@dataclass(eq=False)
class Loop(Generic[Work]):
    """Its counter goes from 0 up to its count. Without one, only a jump ends it."""

    body: "list[Item[Work]]"
    location: Location | None
    counter: Symbol | None = None
    count: Dim = 0
    is_asked: bool = False  # to run on threads, as a `prange` is
    is_parallel: bool = False
    reorders_sums: bool = False  # as `fastmath` allows
    is_shared: bool = False  # by the threads of a GPU's block, which runs one outer trip
    # Variables that threads add up apart, each with the error of a total that must not wrap.
    sums: dict[Node, Exception | None] = field(default_factory=dict)
    reason: str = ""  # why it runs on one thread, if it was asked
    subroutine: "Subroutine | None" = (
        None  # that its body is. With a count of 0, only calls run it.
    )

    def around(self, body: "list[Item[Other]]") -> "Loop[Other]":
        """The same loop, with another body."""
        return Loop(**{**vars(self), "body": body})


@dataclass(eq=False)
class PythonCall:
    """Runs Python. `function` gets a list of arrays and NumPy's scalars, and the call's context. It
    gives an array for each result."""

    function: Callable[[list[Any], Any], Sequence[Any]]
    name: str
    location: Location | None
    operands: list[Node | Part]
    results: list[Node | Buffer]  # a buffer's sizes are symbols that this binds
    writes: bool = False  # to its operands
    raises: bool = False  # which is all that it does

    @property
    def written(self) -> list[Buffer]:
        return [x[0] for x in self.operands if isinstance(x, tuple) and self.writes]


@dataclass(eq=False)
class RuntimeCall(PythonCall):
    """Runs the C++ function `name` of a header of ours instead, with no Python. It gets the frame,
    its results and its operands, and gives a status. It writes only if it says so."""

    header: str = ""


@dataclass(eq=False)
class SubroutineCall(RuntimeCall):
    """It may write whatever its subroutine does."""

    subroutine: Subroutine | None = None


@dataclass(eq=False)
class Return:
    """`function` makes the call's result of a list of them, and the context."""

    function: Callable[[list[Any], Any], Any] | None  # None if that is the result
    results: list[Node | Part]
    # If it just gives one or a tuple of them, or lists of them: a code for each, and for the whole.
    format: bytes = b""


Simple = Allocate | Store | Bind | Index | Fail | Move | Label | Jump | PythonCall | Return
Item: TypeAlias = Simple | If[Work] | Loop[Work] | Work
Statement = Item[Node]  # as traced. passes/computes.py has the scheduled kind
Block = list[Statement]
# The tracer leaves an inner list wherever it must add statements later.
Draft: TypeAlias = "list[Item[Node | Draft]]"


def blocks_of(item: Item[Work]) -> tuple[list[Item[Work]], ...]:
    if isinstance(item, If):
        return item.yes, item.no
    return (item.body,) if isinstance(item, Loop) else ()


def flattened(draft: Draft) -> Block:
    block: Block = []
    for item in draft:
        match item:
            case list():
                block += flattened(item)
            case If(condition, yes, no):
                block.append(If(condition, flattened(yes), flattened(no)))
            case Loop():
                block.append(item.around(flattened(item.body)))
            case _:
                block.append(item)
    return block


def walk(block: Sequence[Item[Work]]) -> Iterator[Item[Work]]:
    """All that it holds, in the order of the source."""
    for item in block:
        yield item
        for inner in blocks_of(item):
            yield from walk(inner)


def targets_of(item: object) -> list[Node | Symbol | Buffer]:
    """The variables that a statement sets."""
    match item:
        case Move(scalars, symbols, buffers):
            return [*dict(scalars), *dict(symbols), *dict(buffers)]
        case (
            Bind(Symbol() as symbol) | Index(Symbol() as symbol) | Loop(counter=Symbol() as symbol)
        ):
            return [symbol]
        case Allocate(_, Buffer() as buffer):
            return [buffer]
        case RuntimeCall(results=results):
            layouts = [x.layout for x in results if isinstance(x, Buffer)]
            dims = (n for x in layouts for n in (x.address, *x.shape, *x.strides))
            return [*results, *dict.fromkeys(x for n in dims for x in sizes.symbols(n))]
    return []


def operands_of(item: Statement) -> list[Node]:
    """The nodes that a statement reads."""
    found: Sequence[Node | Part | Dim | None] = ()
    match item:
        case Allocate(value, Buffer()) | Store(value=value) | Bind(_, value) | Index(_, value):
            found = [value]
        case Fail(condition) | If(condition):
            found = [condition]
        case Move(scalars):
            found = [value for _, value in scalars]
        case PythonCall(operands=found) | Return(results=found):
            pass
    return [x for x in found if isinstance(x, Node)]


def with_operands(item: Statement, nodes: Sequence[Node]) -> Statement:
    """The same statement, with these in place of its `operands_of`."""
    new = iter(nodes)
    match item:
        case Allocate(Node(), Buffer()) | Store() | Bind() | Index():
            return replace(item, value=next(new))
        case Fail(Node()) | If():
            return replace(item, condition=next(new))
        case Move(scalars):
            return replace(item, scalars=[(to, next(new)) for to, _ in scalars])
        case PythonCall(operands=parts):
            return replace(item, operands=[next(new) if isinstance(x, Node) else x for x in parts])
        case Return(results=parts):
            return replace(item, results=[next(new) if isinstance(x, Node) else x for x in parts])
    return item


def dims_of(item: Statement) -> Iterator[Dim]:
    """The sizes that a node or a statement uses."""
    layouts: list[Layout] = []
    match item:
        case Node(SizeValue(dim)) | Index(size=dim) | Loop(count=dim):
            yield dim
        case Node(Slice(starts) | Update(Slice(starts)), shape=shape):
            yield from (*starts, *shape)
        case Node(shape=shape):
            yield from shape
        case Fail(condition) if not isinstance(condition, Node):
            yield condition
        case Move(symbols=symbols):
            yield from (dim for _, dim in symbols)
        case Store(layout=layout) | Allocate(buffer=Buffer(layout)):
            layouts = [layout]
        case PythonCall(operands=operands) | Return(results=operands):
            layouts = [x[1] for x in operands if isinstance(x, tuple)]
    for layout in layouts:
        yield from (layout.address, *layout.shape, *layout.strides)


@dataclass(frozen=True)
class Operand:
    """The symbols that one of a call's arrays or integers gives values to."""

    dtype: DType
    address: Symbol
    shape: tuple[Symbol, ...] = ()
    strides: tuple[Symbol, ...] = ()
    number: Symbol | None = None


@dataclass(frozen=True)
class Procedure(Generic[Work]):
    operands: tuple[Operand, ...]
    body: list[Item[Work]]
    guards: tuple[Dim, ...]  # it serves the calls where all are zero
    overlaps: tuple[int, ...]  # equal for operands that may share memory
    constants: Mapping[Symbol, Constant] = field(default_factory=dict)  # by their addresses


def as_procedure(graph: Graph) -> Procedure[Node]:
    """Its inputs are nodes of the block. A requirement stands where its last size is bound."""
    binds = dict(zip(graph.bindings, bound_symbols(graph), strict=True))
    waiting, unbound = list(graph.requirements), set(binds.values())

    def required() -> Iterator[Fail]:
        for x in [x for x in waiting if unbound.isdisjoint(sizes.symbols(x.violation))]:
            waiting.remove(x)
            yield Fail(x.violation, eager(x.kind, x.message))

    body: Block = [*required()]
    for node in ordered((*graph.inputs, *graph.roots)):
        if node in binds:
            unbound.remove(binds[node])
            body += Bind(binds[node], node.args[0]), *required()
        else:
            body.append(node)
    body += (Fail(x.failed, eager(x.kind, x.message)) for x in graph.checks)
    return Procedure((), [*body, Return(None, list(graph.outputs))], (), ())
