"""Turns each loop whose trips are apart into array statements, which a GPU runs as kernels.

Inner loops go first. Branches become masks (if-conversion), and sums become reductions. An inner
loop that has to stay goes outside instead, and each of its trips serves all of the outer one's.
"""

from dataclasses import replace
from typing import assert_never

from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, FLOAT64, INT64, DType
from opsmith.ir.graph import Node
from opsmith.ir.leaves import SizeValue
from opsmith.ir.operation import Op
from opsmith.ir.primitives import ADD, CAST, CONVERT, Elementwise, Primitive
from opsmith.ir.procedure import (
    Allocate,
    Bind,
    Block,
    Buffer,
    Fail,
    If,
    Index,
    Jump,
    Label,
    Load,
    Loop,
    Move,
    Procedure,
    PythonCall,
    Return,
    Statement,
    Store,
    Variable,
    dims_of,
    targets_of,
    walk,
)
from opsmith.ir.sizes import Symbol
from opsmith.ir.structural import Reduce, View
from opsmith.passes.batching import Batcher, Unbatchable, constant
from opsmith.passes.parallel import Serial, Trips, can_fail

Sums = dict[Node, Exception | None]  # each with the error of a total that must not wrap
_ALL, _NONE = constant(True, BOOL), constant(False, BOOL)


class Vectoriser(Batcher):
    def __init__(self, loop: Loop[Node], sums: Sums) -> None:
        assert loop.counter
        super().__init__(loop.counter, sizes.positive_part(loop.count))
        self.loop, self.sums = loop, sums
        self.mask = _ALL  # the trips that reach the statement at hand
        self.jumped: dict[Label, Node] = {}  # the trips that are on their way to each
        self.buffers: dict[Buffer, Buffer] = {}  # a trip's own, each with a row for every trip
        self.needs_a_trip = False  # something may fail that does not depend on the trip
        # What stands for each node, and what each variable holds. A sum starts anew in each trip.
        self.values = {x: start_of(x.dtype) for x in sums}
        self.variables = {x for item in walk(loop.body) for x in targets_of(item)}

    def run(self) -> Block:
        self._block(self.loop.body)
        self.location = self.loop.location
        if totals := [(x, self.total(x, self.values[x], error)) for x, error in self.sums.items()]:
            self.out.append(Move(totals))
        if not self.needs_a_trip:
            return self.out
        once = 1 - sizes.largest(1 - self.count, 0)
        return [Loop(self.out, self.loop.location, Symbol("once", 0, 1), once)]

    def _summed(self, x: Node, dtype: DType) -> Node:
        if x.dtype is BOOL:
            x = self.call("where", x, constant(1), constant(0))
        terms = self.spread(x if x.dtype is dtype else self.elementwise(CONVERT, [x], dtype))
        return self.add(View((), ()), self.add(Reduce(ADD, (0,)), terms))

    def total(self, variable: Node, part: Node, error: Exception | None) -> Node:
        dtype = variable.dtype
        if dtype is BOOL:
            cleared = self._summed(self.call("bitwise_invert", part), INT64)
            return self.call("bitwise_and", variable, self.call("equal", cleared, constant(0)))
        wide = INT64 if dtype.is_integer else dtype.compute
        summed = self._summed(part, wide)
        total = self.call(
            "add", variable, summed if wide is dtype else self.add(CAST, summed, dtype=dtype)
        )
        if error:  # a total that has wrapped is 2**64 from the sum in floats
            before, after = (self.add(CONVERT, x, dtype=FLOAT64) for x in (variable, total))
            gap = self.call(
                "subtract", self.call("add", before, self._summed(part, FLOAT64)), after
            )
            far = self.call("less", constant(2.0**63, FLOAT64), self.call("abs", gap))
            self.out.append(Fail(far, error))
        return total

    def _value(self, node: Node) -> Node:
        if isinstance(node.op, SizeValue):
            return self.number(node.op.dim) if self.varies(node.op.dim) else node
        if node in self.variables and node not in self.values:
            return start_of(node.dtype)  # a `Move` may pass on one that is not set
        return self.values.get(node, node)

    def _within(self, mask: Node, condition: Node) -> Node:
        return condition if mask is _ALL else self.call("bitwise_and", mask, condition)

    def _either(self, a: Node, b: Node) -> Node:
        return b if a is _NONE else a if b is _NONE else self.call("bitwise_or", a, b)

    def _masked(self, new: Node, old: Node | None) -> Node:
        return new if self.mask is _ALL or old is None else self.call("where", self.mask, new, old)

    def _block(self, block: Block) -> None:
        start, pending = self.mask, dict(self.jumped)
        for item in block:
            if isinstance(item, Label):
                self.mask = self._either(self.mask, self.jumped.pop(item, _NONE))
                if self.jumped == pending:
                    self.mask = start  # all that began the block are here again
            elif self.mask is not _NONE:
                self._statement(item)

    def _statement(self, item: Statement) -> None:
        match item:
            case Node():
                self._node(item)
            case Allocate():
                self._allocate(item)
            case Store():
                self._store(item)
            case Move():
                self._move(item)
            case Bind() | Index():
                self._bind(item)
            case Fail(Node() as condition, error):
                self._fail(self._value(condition), error)
            case Fail(condition, error):
                if condition != 1 and self.mask is not _ALL:
                    raise Unbatchable("some of its trips need sizes to agree")
                assert not isinstance(condition, Node)
                self._fail(self.call("not_equal", self.number(condition), constant(0)), error)
            case If():
                self._if(item)
            case Jump(label):
                self.jumped[label] = self._either(self.jumped.get(label, _NONE), self.mask)
                self.mask = _NONE
            case Loop():
                self._loop(item)
            case PythonCall() | Return() | Label():
                raise Unbatchable("it raises an error whose message has values in it")
            case _:
                assert_never(item)

    def _node(self, node: Node) -> None:
        op, self.location = node.op, node.location
        if isinstance(op, Variable | SizeValue):
            return
        if self.varies(*node.shape):
            raise Unbatchable("its trips work on arrays of different sizes")
        is_safe = not can_fail(node) and (
            isinstance(op, Primitive) or not isinstance(op, Elementwise)
        )
        if not is_safe and self.mask is not _ALL:
            raise Unbatchable(f"only some of its trips may run its {op.name}")
        self.values[node] = self._applied(op, tuple(map(self._value, node.args)), node)
        self.needs_a_trip |= not is_safe and self.values[node] not in self.batched

    def _applied(self, op: Op, args: tuple[Node, ...], like: Node) -> Node:
        if isinstance(op, Load) and op.buffer in self.buffers:
            return self.each(Load(self.buffers[op.buffer], op.moment), dtype=like.dtype)
        if isinstance(op, Load) and self.varies(*op.buffer.layout.strides):
            raise Unbatchable("its trips step through an array differently")
        if self.batched.isdisjoint(args) and not self.varies(
            *dims_of(like), *getattr(op, "steps", ())
        ):
            self.out.append(same := replace(like, args=args))
            return same
        return self.node(op, args, like.dtype)

    def _rows_of(self, value: Node) -> Buffer:
        rows = Buffer.dense((self.count, *self.shape_of(value)), value.dtype)
        self.out.append(Allocate(self.spread(value), rows))
        return rows

    def _allocate(self, item: Allocate) -> None:
        if not item.buffer:
            return
        if self.varies(*(layout := item.buffer.layout).shape):
            raise Unbatchable("its trips work on arrays of different sizes")
        self.buffers[item.buffer] = rows = Buffer.dense((self.count, *layout.shape), layout.dtype)
        self.out.append(Allocate(item.value and self.spread(self._value(item.value)), rows))

    def _store(self, store: Store) -> None:
        """The same steps that read its place for all trips say where that is."""
        self.location, layout = store.location, store.buffer.layout
        like = Node.of(Load(store.buffer, 0), (), layout.dtype)
        old = self._applied(like.op, (), like)
        for step in store.steps:
            layout = layout.through(step)[0]
            if self.varies(*layout.shape):
                raise Unbatchable("its trips work on arrays of different sizes")
            like = Node.of(step, (like,), layout.dtype)
            old = self._applied(step, (old,), like)
        steps, source = list[Op](), old
        while source.op.aliases:
            steps, source = [source.op, *steps], source.args[0]
        if not isinstance(source.op, Load) or old not in self.batched:
            raise Unbatchable("it writes at an index that the data give")
        layout = source.op.buffer.layout
        for step in steps:
            layout, gaps = layout.through(step)
            if gaps != 0:
                raise Unbatchable("it writes through a reshape")
        value = self.spread(self._masked(self._value(store.value), old))
        self.out.append(Store(source.op.buffer, layout, value, store.location, tuple(steps)))

    def _move(self, move: Move) -> None:
        if move.buffers:
            raise Unbatchable("a trip chooses among arrays")
        values = {to: self._masked(self._value(x), self.values.get(to)) for to, x in move.scalars}
        for _, dim in move.symbols:  # likewise one that is not set
            for x in sizes.symbols(dim) & self._moved_symbols():
                self.numbers.setdefault(x, constant(0))
        numbers = {to: self._masked(self.number(x), self.numbers.get(to)) for to, x in move.symbols}
        self.values |= values
        self.numbers |= {to: self.spread(x) for to, x in numbers.items()}

    def _moved_symbols(self) -> set[Symbol]:
        return {to for x in walk(self.loop.body) if isinstance(x, Move) for to, _ in x.symbols}

    def _bind(self, item: Bind | Index) -> None:
        value = self._value(item.value)
        if value not in self.batched and self.mask is _ALL and not self.varies(*dims_of(item)):
            self.needs_a_trip = True
            return self.out.append(replace(item, value=value))
        if isinstance(item, Index):
            value, is_inside = self.wrapped(value, item.size)
            self._fail(self.call("bitwise_invert", is_inside), item.error)
            value = self._masked(value, constant(0))
        self.numbers[item.symbol] = self.spread(value)

    def _fail(self, condition: Node, error: Exception) -> None:
        if (failed := self._within(self.mask, condition)) in self.batched:
            failed = self.call("not_equal", self._summed(failed, INT64), constant(0))
        else:
            self.needs_a_trip = True
        self.out.append(Fail(failed, error))

    def _if(self, item: If[Node]) -> None:
        start, pending, condition = self.mask, dict(self.jumped), self._value(item.condition)
        end = _NONE
        for side, test in (
            (item.yes, condition),
            (item.no, self.call("bitwise_invert", condition)),
        ):
            self.mask = self._within(start, test)
            self._block(side)
            end = self._either(end, self.mask)
        self.mask = start if self.jumped == pending else end

    def _loop(self, loop: Loop[Node]) -> None:
        """What it carries lives in buffers."""
        items = list(walk(loop.body))
        if any(isinstance(x, Jump) and x.label not in items for x in items) or not loop.counter:
            raise Unbatchable("a loop in it may end early")
        if self.varies(loop.count):
            raise Unbatchable("a loop in it has another count in each trip")
        changed = dict.fromkeys(x for item in items for x in targets_of(item))
        scalars = {x: self._rows_of(v) for x, v in self.values.items() if x in changed}
        symbols = {x: self._rows_of(v) for x, v in self.numbers.items() if x in changed}

        def load() -> None:
            self.values |= {x: self._load(rows) for x, rows in scalars.items()}
            self.numbers |= {x: self._load(rows) for x, rows in symbols.items()}

        outer, mask, self.out = self.out, self.mask, []
        load()
        self._block(loop.body)
        ends = [(rows, self.values[x]) for x, rows in scalars.items()]
        for rows, value in ends + [(rows, self.numbers[x]) for x, rows in symbols.items()]:
            self.out.append(Store(rows, rows.layout, self.spread(value), loop.location, ()))
        outer.append(loop.around(self.out))
        self.out, self.mask = outer, mask
        # Its own variables mean nothing after it.
        self.values = {x: v for x, v in self.values.items() if x not in changed}
        self.numbers = {x: v for x, v in self.numbers.items() if x not in changed}
        load()

    def _load(self, rows: Buffer) -> Node:
        return self.each(Load(rows, 0), dtype=rows.layout.dtype)


def start_of(dtype: DType) -> Node:
    """What changes no sum. A flag is only ever cleared."""
    return constant({"b": True, "f": -0.0}.get(dtype.kind, 0), dtype)


def sums_of(loop: Loop[Node], procedure: Procedure[Node], is_asked: bool) -> Sums:
    if not loop.counter:
        raise Serial("it is a `while` loop")
    sums = (trips := Trips(loop, procedure)).check()
    if not (is_asked or trips.is_unseen()):
        what = "adds to a variable" if sums else "may raise an error"
        raise Serial(f"it {what}, which only the trips of an `ops.prange` do in any order")
    return sums


def _vectorised(block: Block, procedure: Procedure[Node], is_asked: bool) -> Block:
    """`is_asked` says that the block is in a `prange`."""
    done: Block = []
    for item in block:
        if isinstance(item, If):
            yes, no = (_vectorised(side, procedure, is_asked) for side in (item.yes, item.no))
            done.append(If(item.condition, yes, no))
        elif isinstance(item, Loop):
            done += vectorised_loop(item, procedure, is_asked)
        else:
            done.append(item)
    return done


def vectorised_loop(loop: Loop[Node], procedure: Procedure[Node], is_asked: bool) -> Block:
    is_asked |= loop.is_asked
    own = loop.around(_vectorised(loop.body, procedure, is_asked))
    try:
        return Vectoriser(own, sums_of(loop, procedure, is_asked)).run()
    except (Serial, Unbatchable) as reason:
        return [replace(own, reason=str(reason))]


def vectorise(procedure: Procedure[Node]) -> Procedure[Node]:
    """A loop that stays has the reason."""
    return replace(procedure, body=_vectorised(procedure.body, procedure, False))
