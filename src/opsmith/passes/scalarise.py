"""Scalarises the array work in a parallel loop, so that a GPU runs the loop as one kernel.

A block of threads takes each trip. Each array statement becomes a loop over its elements, which the
threads share, and all of them run the rest alike. An array is computed inside the loops that use
it, unless it is a fold or a write would change it first. It then has a row of a temporary for each
trip.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from opsmith.errors import eager
from opsmith.ir import sizes
from opsmith.ir.ceilings import ceiling
from opsmith.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from opsmith.ir.graph import Location, Node
from opsmith.ir.layouts import Layout
from opsmith.ir.operation import Op
from opsmith.ir.primitives import ADD, CONVERT, MULTIPLY, WHERE, Primitive
from opsmith.ir.procedure import (
    Allocate,
    Block,
    Buffer,
    If,
    Index,
    Load,
    Loop,
    Move,
    PythonCall,
    Return,
    Statement,
    Store,
    Variable,
    operands_of,
    targets_of,
    walk,
    with_operands,
)
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.ir.structural import (
    Concat,
    Fold,
    Matmul,
    Reduce,
    Reshape,
    Scan,
    Slice,
    Take,
    View,
    Window,
    resized,
)
from opsmith.passes.batching import Unbatchable, constant, size_value
from opsmith.passes.computes import Aliases, Memory, is_single
from opsmith.passes.parallel import can_fail

Position = tuple[Dim, ...]  # of an element
_PARTIAL_SUMS = 128  # of a fold to one element, each of which one thread makes
_SCALAR = View((), ())


def _is_stored(node: Node) -> bool:
    """Whether it is computed where it stands, whatever uses it."""
    return is_single(node) or isinstance(node.op, Fold | Matmul | Concat)


def _kept(loop: Loop[Node], aliases: Aliases) -> dict[Node, bool]:
    """For each node that is used, whether it is computed where it stands."""
    items = list(walk(loop.body))
    spans = [
        range(k, k + 1 + len([*walk(x.body)])) for k, x in enumerate(items) if isinstance(x, Loop)
    ]
    places, reads = {x: k for k, x in enumerate(items)}, dict[Node, frozenset[Memory]]()
    for node in (x for x in items if isinstance(x, Node)):
        own = aliases.of(node.op.buffer) if isinstance(node.op, Load) else frozenset()
        reads[node] = own.union(*(reads.get(x, ()) for x in node.args if not _is_stored(x)))
    kept: dict[Node, bool] = {}
    last: dict[Node, int] = defaultdict(int)  # where it is last computed
    for at, item in reversed(list(enumerate(items))):
        if isinstance(item, Node):
            if item not in last and not can_fail(item):
                continue
            stores = (x for x in items[at : last[item]] if isinstance(x, Store))
            kept[item] = _is_stored(item) or any(reads[item] & aliases.of(x.buffer) for x in stores)
            at = at if kept[item] else max(at, last[item])
        for x in item.args if isinstance(item, Node) else operands_of(item):
            ends = (span.stop for span in spans if at in span and places.get(x) not in span)
            last[x] = max(last[x], at, *ends)
    return kept


def _unravelled(flat: Dim, shape: Shape) -> Position:
    position: list[Dim] = []
    for d, n in enumerate(shape):
        pitch = sizes.product(shape[d + 1 :])
        position.append(0 if n == 1 else sizes.floordiv(flat, pitch))
        flat -= position[-1] * pitch
    return tuple(position)


def _source(op: Op, at: Position, shape: Shape) -> Position:
    """Where an element of a rearrangement lies in its operand, which has this shape."""
    match op:
        case View(sources):
            own = dict(zip(sources, at, strict=True))
            return tuple(0 if n == 1 else own[d] for d, n in enumerate(shape))
        case Slice(starts, steps):
            return tuple(x + step * k for x, step, k in zip(starts, steps, at, strict=True))
        case Window(spans, steps):
            moves = list(zip(spans, steps, at, strict=True))
            return tuple(sum(x * k for own, x, k in moves if d in own) for d in range(len(shape)))
    assert isinstance(op, Reshape)
    flat = sum(k * sizes.product(op.shape[d + 1 :]) for d, k in enumerate(at))
    return _unravelled(flat, shape)


def _picking(at: Position) -> tuple[Op, ...]:
    return Slice(at, (1,) * len(at), (1,) * len(at)), _SCALAR


class Scalariser:
    """`loop` is the new loop, and `temporaries` must be allocated before it."""

    def __init__(self, loop: Loop[Node], aliases: Aliases) -> None:
        assert loop.counter
        self._trip, self._count = loop.counter.size, sizes.positive_part(loop.count)
        self._aliases, self._kept = aliases, _kept(loop, aliases)
        items = [loop, *walk(loop.body)]
        self._limits: dict[Symbol, Dim | None] = {
            x: item.count - 1 if isinstance(item, Loop) else None
            for item in items
            for x in targets_of(item)
            if isinstance(x, Symbol)
        }
        self.temporaries: list[Buffer] = []
        self.widths: list[Dim] = []  # of the shared loops, at most
        self._rows: dict[Buffer, tuple[Buffer, tuple[Op, ...]]] = {}  # with the steps to its row
        self._homes: dict[Node, Buffer] = {}
        self._scalars: dict[Node, Node] = {}
        self._elements: dict[tuple[Node, Position], Node] = {}
        self._loaded: list[tuple[Buffer, Dim]] = []  # with each element's address
        self._out: Block = []
        self._location: Location | None = loop.location
        self.loop = replace(loop, body=self._block(loop.body), is_parallel=True)

    def _add(self, op: Op, *args: Node, dtype: DType | None = None) -> Node:
        self._out.append(node := Node.of(op, args, dtype or args[0].dtype, self._location))
        return node

    def _as(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self._add(CONVERT, x, dtype=dtype)

    @contextmanager
    def _into(self, body: Block) -> Iterator[None]:
        outer = self._out, self._elements
        self._out, self._elements = body, {}
        try:
            yield
        finally:
            self._out, self._elements = outer

    @contextmanager
    def _over(self, shape: Shape, is_shared: bool = False) -> Iterator[Position]:
        """The block's statements run for each position."""
        if (count := sizes.product(shape)) == 1:
            self._elements = {}
            yield (0,) * len(shape)
            return
        counter, body = Symbol("element", 0), list[Statement]()
        with self._into(body):
            yield _unravelled(counter.size, shape)
        self._out.append(Loop(body, self._location, counter, count, is_shared=is_shared))
        self.widths += filter(None, [is_shared and ceiling(count, self._limits)])

    # Memory.

    def _allocate(self, buffer: Buffer) -> Buffer:
        shape, dtype = buffer.layout.shape, buffer.layout.dtype
        if (most := ceiling(count := sizes.product(shape), self._limits)) is None:
            raise Unbatchable("a trip makes an array whose size has no bound")
        self.temporaries.append(rows := Buffer.dense((self._count, sizes.largest(most, 0)), dtype))
        self._rows[buffer] = rows, (Slice((self._trip, 0), (1, 1), (1, count)), Reshape(shape))
        return buffer

    def _place(self, buffer: Buffer, steps: Sequence[Op]) -> tuple[Buffer, tuple[Op, ...], Layout]:
        buffer, first = self._rows.get(buffer, (buffer, ()))
        layout = buffer.layout
        for step in (steps := (*first, *steps)):
            layout = layout.through(step)[0]
        return buffer, steps, layout

    def _through(self, x: Node, steps: Sequence[Op]) -> Node:
        for step in steps:
            x = self._add(step, x)
        return x

    def _load(self, buffer: Buffer, at: Position) -> Node:
        buffer, steps, layout = self._place(buffer, _picking(at))
        self._loaded.append((buffer, layout.address))
        return self._through(self._add(Load(buffer, 0), dtype=layout.dtype), steps)

    def _put(self, buffer: Buffer, steps: Sequence[Op], at: Position, value: Node) -> Store:
        buffer, steps, layout = self._place(buffer, (*steps, *_picking(at)))
        self._out.append(store := Store(buffer, layout, value, self._location, steps))
        return store

    def _fill(self, buffer: Buffer, element: Callable[[Position], Node]) -> Buffer:
        with self._over(buffer.layout.shape, True) as at:
            self._put(buffer, (), at, element(at))
        return buffer

    def _temporary(self, shape: Shape, dtype: DType) -> Buffer:
        return self._allocate(Buffer.dense(shape, dtype))

    # Elements.

    def _element(self, node: Node, at: Position) -> Node:
        """An operand is broadcast to the position's rank."""
        own = zip(node.shape, at[len(at) - len(node.shape) :], strict=True)
        at = tuple(0 if n == 1 else k for n, k in own)
        if node in self._scalars:
            return self._scalars[node]
        if (node, at) not in self._elements:
            if node in self._homes:
                found = self._as(self._load(self._homes[node], at), node.dtype)
            else:
                found = self._computed(node, at)
            self._elements[node, at] = found
        return self._elements[node, at]

    def _computed(self, node: Node, at: Position) -> Node:
        match op := node.op:
            case Load(buffer) if node in self._kept:
                return self._load(buffer, at)
            case _ if node not in self._kept or not node.args:
                return self._through(node, _picking(at)) if at else node
            case Primitive():
                return self._add(op, *(self._element(x, at) for x in node.args), dtype=node.dtype)
            case View() | Slice() | Reshape() | Window():
                return self._element(node.args[0], _source(op, at, node.args[0].shape))
            case Take(axis):
                end = axis + len(node.args[1].shape)
                index = self._index(node, at[axis:end])
                return self._element(node.args[0], (*at[:axis], index, *at[end:]))
        raise Unbatchable(f"a block of threads cannot run its {op.name}")

    def _index(self, take: Node, at: Position) -> Dim:
        assert isinstance(take.op, Take) and take.op.failure
        (source, indices), (kind, message) = take.args, take.op.failure
        error, symbol = eager(kind, f"{take.location}: {message}"), Symbol("index", 0)
        self._out.append(
            Index(symbol, self._element(indices, at), source.shape[take.op.axis], error)
        )
        return symbol.size

    # Folds.

    def _started(self, fold: Fold, dtype: DType) -> Node:
        """An accumulator. One thread adds in order, so float32 would lose too much."""
        dtype = FLOAT64 if dtype.compute is FLOAT32 and fold.combine is ADD else dtype
        total = Node(Variable(), (), dtype)
        self._out.append(Move([(total, constant(fold.identity(dtype), dtype))]))
        return total

    def _combine(self, fold: Fold, total: Node, term: Node) -> Node:
        new = self._add(fold.combine, total, self._as(term, total.dtype))
        self._out.append(Move([(total, new)]))
        return new

    def _folded(self, fold: Fold, dtype: DType, count: Dim, term: Callable[[Dim], Node]) -> Node:
        total = self._started(fold, dtype)
        with self._over((count,)) as (k,):
            self._combine(fold, total, term(k))
        return self._add(_SCALAR, total)

    def _reduction(self, node: Node, at: Position) -> Node:
        x, op = node.args[0], node.op
        fold = op if isinstance(op, Reduce) else Reduce(ADD, (len(x.shape) - 1,))
        folded = tuple(n if d in fold.axes else 1 for d, n in enumerate(x.shape))
        count = sizes.product(folded)

        def term(k: Dim) -> Node:
            if isinstance(op, Matmul):
                a, b = (
                    self._element(x, (*at[:-1], k)),
                    self._element(node.args[1], (*at[:-2], k, at[-1])),
                )
                return self._add(MULTIPLY, *(self._as(y, node.dtype.compute) for y in (a, b)))
            own = self._element(x, tuple(map(sum, zip(at, _unravelled(k, folded), strict=True))))
            if not fold.finds_first:
                return own
            return self._add(WHERE, own, size_value(k), size_value(count), dtype=INT64)

        if not is_single(node):
            return self._as(self._folded(fold, node.dtype, count, term), node.dtype)
        # Neighbouring threads take neighbouring elements. Each then folds all of their results.
        used = sizes.minimum(count, _PARTIAL_SUMS)
        with self._over((used,), True) as (first,):
            trips = sizes.floordiv(count - first + _PARTIAL_SUMS - 1, _PARTIAL_SUMS)
            part = self._folded(fold, node.dtype, trips, lambda k: term(first + k * _PARTIAL_SUMS))
            self._put(parts := self._temporary((_PARTIAL_SUMS,), part.dtype), (), (first,), part)
        total = self._folded(fold, part.dtype, used, lambda k: self._load(parts, (k,)))
        return self._as(total, node.dtype)

    def _scan(self, node: Node, op: Scan, home: Buffer) -> None:
        (axis,) = op.axes
        with self._over(resized(node.shape, axis, 1), True) as first:
            total = self._started(op, node.dtype)
            with self._over((node.shape[axis],)) as (k,):
                at = resized(first, axis, k)
                new = self._combine(op, total, self._element(node.args[0], at))
                self._put(home, (), at, self._as(new, home.layout.dtype))

    # Statements.

    def _array(self, node: Node) -> Buffer:
        op, dtype = node.op, node.dtype.compute
        home = self._temporary(node.shape, dtype)
        if isinstance(op, Scan):
            self._scan(node, op, home)
        elif isinstance(op, Concat):
            for piece, extent in zip(node.args, op.extents(node), strict=True):
                with self._over(piece.shape, True) as at:
                    value = self._as(self._element(piece, at), dtype)
                    self._put(home, [Slice.along(node.shape, op.axis, *extent)], at, value)
        else:
            element = self._reduction if isinstance(op, Reduce | Matmul) else self._computed
            self._fill(home, lambda at: self._as(element(node, at), dtype))
        return home

    def _node(self, node: Node) -> None:
        op, self._location, self._elements = node.op, node.location, {}
        if isinstance(op, Matmul) and 1 not in node.shape[-2:]:
            raise Unbatchable("a product of matrices is quicker in a kernel of its own")
        if can_fail(node):  # in its turn, even for an index that nothing uses
            if not isinstance(op, Take):
                raise Unbatchable(f"a block of threads cannot run its {op.name}")
            with self._over(node.args[1].shape, True) as at:
                self._index(node, at)
        if not (node.args or isinstance(op, Load)):
            self._out.append(node)
        elif is_single(node) and not isinstance(op, Scan | Concat):
            element = self._reduction if isinstance(op, Reduce | Matmul) else self._computed
            self._scalars[node] = self._add(_SCALAR, element(node, (0,) * len(node.shape)))
        elif self._kept[node]:
            self._homes[node] = self._array(node)

    def _store(self, store: Store) -> None:
        """It goes through a temporary if one element's value needs another of the same memory."""
        value, self._location, self._loaded = store.value, store.location, []
        with self._into(direct := Block()), self._over(value.shape, True) as at:
            own = self._put(store.buffer, store.steps, at, self._element(value, at))
        memories = self._aliases.of(own.buffer)
        others = (x for x, address in self._loaded if address != own.layout.address)
        if is_single(value) or all(memories.isdisjoint(self._aliases.of(x)) for x in others):
            self._out += direct
            return
        copy = self._fill(self._temporary(value.shape, value.dtype), partial(self._element, value))
        with self._over(value.shape, True) as at:
            self._put(store.buffer, store.steps, at, self._load(copy, at))

    def _statement(self, item: Statement) -> None:
        match item:
            case Node() if item in self._kept:
                self._node(item)
            case Node() | Allocate(buffer=None):
                pass
            case Allocate(value, Buffer() as buffer):
                self._allocate(buffer)
                if value:
                    self._fill(buffer, partial(self._element, value))
            case Store():
                self._store(item)
            case PythonCall() | Return() | Move(buffers=[_, *_]):
                raise Unbatchable("a trip calls Python, or chooses among arrays")
            case Loop():
                self._out.append(item.around(self._block(item.body)))
            case _:
                self._elements = {}
                scalars = [self._element(x, (0,) * len(x.shape)) for x in operands_of(item)]
                if isinstance(item := with_operands(item, scalars), If):
                    item = If(item.condition, self._block(item.yes), self._block(item.no))
                self._out.append(item)

    def _block(self, block: Block) -> Block:
        with self._into(done := Block()):
            for item in block:
                self._statement(item)
        return done
