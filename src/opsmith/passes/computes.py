"""Turns a procedure's array nodes into plans, each of which runs as one statement."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Captured, Const, Input, SizeValue
from opsmith.ir.orders import EagerOrders, Order
from opsmith.ir.procedure import Allocate, Buffer, Item, Load, Store, ranks_loaded
from opsmith.ir.sizes import Dim, Symbol
from opsmith.ir.structural import beneath
from opsmith.passes.fuse import Policy
from opsmith.passes.kernels import Standalone
from opsmith.passes.lower import lower
from opsmith.passes.plan import Plan


def is_single(node: Node) -> bool:
    return all(size == 1 for size in node.shape)


Memory = Buffer | int  # a buffer, or a group of operands


class Target(NamedTuple):
    """What scheduling asks of a back end."""

    is_scalar: Callable[[Node], bool] = is_single  # the host holds it, and no array does
    policy: Callable[[tuple[bool, ...]], Policy] = lambda _: Policy()  # by which inputs are scalars
    reaches_arrays: bool = True  # the host itself can store an element, and clear memory


class Aliases:
    """The memories that each buffer may point into."""

    def __init__(self, overlaps: Sequence[int]) -> None:
        self.overlaps = overlaps
        self._known: dict[Buffer, frozenset[Memory]] = {}

    def of(self, buffer: Buffer) -> frozenset[Memory]:
        if buffer not in self._known:
            found = [buffer]
            for own in found:
                found += (x for x in own.sources or () if x not in found)
            roots = (x if x.operand is None else self.overlaps[x.operand] for x in found)
            self._known[buffer] = frozenset(roots)
        return self._known[buffer]


@dataclass(eq=False)
class Detour:
    """A plan's one output is `target`, unless that overlaps one of `hazards`. It is then a
    temporary, which `copy` moves there."""

    target: Layout
    hazards: list[Layout] | None  # None if it always is
    copy: Plan | None


@dataclass(eq=False)
class Compute:
    plan: Plan
    reads: dict[Symbol, Node] = field(default_factory=dict)  # scalars, by the address of a copy
    writes: dict[Symbol, Node] = field(default_factory=dict)
    detour: Detour | None = None


@dataclass(eq=False)
class Let:
    """A scalar, from others or from an array's element."""

    node: Node
    source: Node | Layout | None = None  # if it is not its own operation
    buffer: Buffer | None = None  # that the layout is in


Computation = Let | Compute
Scheduled = Item[Computation]


def _is_zeros(node: Node) -> bool:
    number = beneath(node).number
    return number == 0 and not repr(number).startswith("-") and not is_single(node)


def _cell(node: Node) -> tuple[Symbol, Layout]:
    symbol = Symbol("cell")
    return symbol, Layout(symbol.size, node.shape, (0,) * len(node.shape), node.dtype)


class Computes:
    """Nodes wait here until something needs them, so that neighbours share a plan."""

    def __init__(self, kept: dict[Node, Buffer], aliases: Aliases, target: Target) -> None:
        self.kept, self.aliases, self.target = kept, aliases, target
        self.is_scalar = target.is_scalar
        self.constants: dict[Symbol, Constant] = {}
        self.repeats = False  # the statements at hand are in a loop
        self._waiting: list[tuple[Node, Buffer | None]] = []

    def layout_of(self, node: Node) -> Layout | None:
        """If it lies in memory."""
        if buffer := self.buffer_of(node):
            return buffer.layout
        if not isinstance(node.op, Captured):
            return None
        self.constants[symbol := Symbol("constant")] = node.op.constant
        return Layout.dense(symbol.size, node.shape, node.dtype)

    def buffer_of(self, node: Node) -> Buffer | None:
        return self.kept.get(node) or (node.op.buffer if isinstance(node.op, Load) else None)

    def _cone(self, roots: Sequence[Node], own: set[Node]) -> list[Node]:
        return ordered(roots, lambda x: x in own or not (x in self.kept or self.is_scalar(x)))

    def _loads_waiting(self, cone: Sequence[Node]) -> bool:
        buffers = {buffer for _, buffer in self._waiting}
        return any(isinstance(x.op, Load) and x.op.buffer in buffers for x in cone)

    def allocate(self, buffer: Buffer, node: Node | None) -> list[Scheduled]:
        if node is None or (self.target.reaches_arrays and _is_zeros(node)):
            return [Allocate(None, buffer, node is not None)]
        return [*self._wait(node, buffer), Allocate(None, buffer)]

    def scalar(self, node: Node) -> list[Scheduled]:
        return self._wait(node, None)

    def _wait(self, node: Node, buffer: Buffer | None) -> list[Scheduled]:
        done = self.flush() if self._loads_waiting(self._cone([node], {node})) else []
        self._waiting.append((node, buffer))
        return done

    def finish_for(self, node: Node) -> list[Scheduled]:
        """What must run before a scalar is worked out."""
        cone, waiting = self._cone([node], {node}), {x for x, _ in self._waiting}
        return self.flush() if self._loads_waiting(cone) or waiting.intersection(cone) else []

    def flush(self) -> list[Scheduled]:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return []
        own = {node for node, buffer in waiting if buffer in (None, self.kept.get(node))}
        cells = {node: _cell(node) for node, buffer in waiting if buffer is None}
        outputs = [buffer.layout if buffer else cells[node][1] for node, buffer in waiting]
        orders = [buffer.order if buffer else () for _, buffer in waiting]
        compute, _ = self._compute([node for node, _ in waiting], own, outputs, orders)
        compute.writes = {symbol: node for node, (symbol, _) in cells.items()}
        return [compute]

    def _compute(
        self,
        roots: Sequence[Node],
        own: set[Node],
        outputs: Sequence[Layout],
        orders: Sequence[Order],
    ) -> tuple[Compute, list[Buffer]]:
        """It computes `own` and all that waits. Also gives the buffers that it reads."""
        new: dict[Node, Node] = {}
        inputs: dict[Node, Layout] = {}
        reads: dict[Symbol, Node] = {}
        given: dict[Buffer | None, Node] = {}
        buffers, of_inputs = [], list[Order]()
        for node in self._cone(roots, own):
            is_own = node in own and bool(node.args)
            buffer = (
                node.op.buffer
                if node in own and isinstance(node.op, Load)
                else self.buffer_of(node)
            )
            if (
                isinstance(node.op, Const | SizeValue)
                or is_own
                or not (buffer or self.is_scalar(node))
            ):
                new[node] = node.with_args(tuple(new[arg] for arg in node.args))
                continue
            if (
                isinstance(node.op, Load) and buffer in given and not self.is_scalar(node)
            ):  # loaded at another moment
                new[node] = given[buffer]
                continue
            if buffer and not self.is_scalar(node):
                layout = buffer.layout
                buffers.append(buffer)
            else:
                symbol, layout = _cell(node)
                reads[symbol] = node
            new[node] = Node(Input(len(inputs), node.shape), (), node.dtype, node.shape)
            inputs[new[node]] = layout
            if buffer and layout is buffer.layout and isinstance(node.op, Load):
                given[buffer] = new[node]
            of_inputs.append(buffer.order if buffer and layout is buffer.layout else ())
        graph = Graph(tuple(inputs), tuple(new[root] for root in roots))
        cells = {symbol.size for symbol in reads}
        policy = self.target.policy(tuple(x.address in cells for x in inputs.values()))
        policy = policy._replace(repeats=self.repeats)
        plan = lower(graph, (), policy, [*inputs.values(), *outputs], [*of_inputs, *orders])
        return Compute(plan, reads), buffers

    def store(self, store: Store) -> Compute:
        target = store.layout
        order = _order_of(store) if self.target.reaches_arrays else ()
        dense = Layout.dense(Symbol("out").size, target.shape, target.dtype, order)
        rows = zip(target.shape, target.strides, dense.strides, strict=True)
        strides = tuple(b if a == b or n == 1 else Symbol("stride").size for n, a, b in rows)
        out = Layout(dense.address, target.shape, strides, target.dtype)
        compute, buffers = self._compute([store.value], set(), [out], [order])
        shared = [x for x in buffers if self.aliases.of(x) & self.aliases.of(store.buffer)]
        is_unfit = compute.plan.contiguous and out != dense
        hazards = None if is_unfit else _hazards(compute.plan, target, shared)
        value = Node(Input(0, target.shape), (), target.dtype, target.shape)
        graph, policy = Graph((value,), (value,)), self.target.policy((False,))
        copy = None if hazards == [] else lower(graph, (), policy, [dense, target])
        compute.detour = Detour(target, hazards, copy)
        return compute


def _order_of(store: Store) -> Order:
    """That of the part that it writes to."""
    if not store.buffer.ranks:
        return ()
    whole = store.buffer.layout
    node = Node(Load(store.buffer, 0), (), whole.dtype, whole.shape)
    for step in store.steps:
        node = Node.of(step, (node,), whole.dtype)
    fits = len(node.shape) == len(store.layout.shape)
    return EagerOrders().of([node], ranks_loaded)[0] if fits else ()


def _hazards(plan: Plan, target: Layout, shared: Sequence[Buffer]) -> list[Layout]:
    """What the plan reads of these buffers once it has begun to write, other than each element
    just before it writes that."""
    (out,), wholes = plan.outputs, {buffer.address: buffer.layout for buffer in shared}
    (symbol,) = sizes.symbols(out.address)
    dense = Layout.dense(0, out.shape, out.dtype, plan.orders.get(0, ())).strides
    free = (own if own != fixed else 0 for own, fixed in zip(out.strides, dense, strict=True))
    placed = sizes.bind((out.address, *free), (target.address, *target.strides))

    def spelled(layout: Layout) -> list[Dim]:
        strides = (stride for n, stride in zip(layout.shape, layout.strides, strict=True) if n != 1)
        return [sizes.substitute(dim, placed) for dim in (layout.address, *strides)]

    found: dict[Layout, None] = {}
    has_written = False
    for step in plan.steps:
        writes = [spelled(x) for x in step.writes if symbol in sizes.symbols(x.address)]
        for position, read in enumerate(step.reads if has_written or writes else ()):
            symbols = sizes.symbols(read.address)
            if (
                not has_written
                and position >= step.whole
                and all(spelled(read) == x for x in writes)
            ):
                continue
            is_plain = not isinstance(step.kernel, Standalone) and symbols.isdisjoint(
                plan.temporaries
            )
            found.update({read if is_plain else wholes[s]: None for s in symbols if s in wholes})
        has_written |= bool(writes)
    return list(found)
