"""Runs a Graph, or a Procedure before it is scheduled, with NumPy. It is an oracle, and never a
fallback: where it agrees with eager code and a compiled call does not, a later stage is at fault.

Each node is computed where it stands, and every access is checked against its buffer's memory.
"""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opsmith.ir import regions, sizes
from opsmith.ir.casting import cast
from opsmith.ir.graph import Graph, Marker, Node, ordered
from opsmith.ir.iteration import Iterate, Lookup
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Captured, Const, Input, SizeValue
from opsmith.ir.primitives import CAST, CONVERT, Primitive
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
    Part,
    Procedure,
    PythonCall,
    Return,
    Statement,
    Store,
    Variable,
    as_procedure,
    operands_of,
    walk,
)
from opsmith.ir.sizes import Dim, Symbol
from opsmith.ir.structural import Array, Structural
from opsmith.ir.verify import Malformed

Exit = Label | Return | None  # where control goes at the end of a block, if not to what follows


def _bytes_under(array: Array) -> Array:
    """From its lowest element to its highest."""
    low, high = byte_bounds(array)
    memory: Any = (ctypes.c_char * ((high - low) * bool(array.size))).from_address(low)
    memory.owner = array
    return np.frombuffer(memory, np.uint8)


class _Interpreter:
    def __init__(self, procedure: Procedure[Node], operands: Sequence[Any], context: Any) -> None:
        self.body, self.context = procedure.body, context
        self.operands = list(map(np.asarray, operands))
        self.sizes: dict[Symbol, Dim] = {}
        self.values: dict[Node, Any] = {}
        self.memories: dict[Buffer, Array] = {}
        for own, x in zip(procedure.operands, self.operands, strict=False):
            symbols = (own.address, *own.shape, *own.strides)
            self.sizes |= zip(symbols, (x.ctypes.data, *x.shape, *x.strides), strict=True)
            if own.number:
                self.sizes[own.number] = int(x)
        items = list(walk(self.body))
        failing = (x for x in items if isinstance(x, Node) and getattr(x.op, "failure", None))
        self.used = set(ordered([*failing, *(x for item in items for x in operands_of(item))]))

    def number(self, dim: Dim) -> int:
        if not isinstance(found := sizes.substitute(dim, self.sizes), int):
            raise Malformed(f"{found} is used before it is bound")
        return found

    def memory(self, buffer: Buffer) -> Array:
        is_own = buffer.operand is None
        return self.memories[buffer] if is_own else _bytes_under(self.operands[buffer.operand or 0])

    def view(self, buffer: Buffer, layout: Layout) -> Array:
        shape, strides = ([*map(self.number, dims)] for dims in (layout.shape, layout.strides))
        if 0 in shape:  # its address may be anywhere
            return np.empty(shape, layout.dtype.numpy)
        memory = self.memory(buffer)
        offset = self.number(layout.address) - memory.ctypes.data
        try:
            return np.ndarray(shape, layout.dtype.numpy, memory, offset, strides)
        except ValueError:
            raise Malformed(
                f"{shape} at {offset} bytes, by {strides}, is not in {buffer}"
            ) from None

    def hold(self, buffer: Buffer, array: Array) -> None:
        self.memories[buffer], self.sizes[buffer.address] = _bytes_under(array), array.ctypes.data

    def set(self, node: Node, value: Any) -> None:
        self.values[node] = np.asarray(value).astype(node.dtype.compute.numpy)

    def compute(self, node: Node) -> None:
        operands = list(map(self.value, node.args))
        match op := node.op:
            case Variable(None):  # a `Move` may pass on one that no statement has set
                self.values.setdefault(node, np.zeros((), node.dtype.compute.numpy))
            case regions.Cond(yes, no):
                self.values[node] = _run(
                    (yes if operands[0] else no).graph, operands[1:], self.sizes
                )
            case regions.Loop():
                self.values[node] = self.carried(op, *operands)
            case _:
                self.set(node, self.evaluate(node, operands))

    def evaluate(self, node: Node, operands: list[Array]) -> Any:
        match op := node.op:
            case Load(buffer):
                return self.view(buffer, buffer.layout)
            case Variable(int(index)) | Input(index):
                return np.asarray(self.operands[index], node.dtype.numpy)
            case Const(value):
                return np.asarray(value, node.dtype.compute.numpy)
            case Captured(constant):
                return constant.array
            case SizeValue(dim):
                return self.number(dim)
            case Structural():
                return op.reference(self.number, *operands)
            case Lookup(table):
                return table.array[operands[0]]
            case Iterate(trip, part):
                return _last_state(trip, operands)[part]
            case Marker():
                return operands[0]
            case Primitive() if op in (CAST, CONVERT):
                return cast(operands[0], node.dtype if op is CAST else node.dtype.compute)
            case Primitive():
                return op.reference(*operands)
        raise NotImplementedError(f"only a compiler can run {node}")

    def carried(self, loop: regions.Loop, goes_on: Array, *given: Array) -> list[Array]:
        """The results of a loop that is a node."""
        values, carried = list(given), loop.body.carried
        stacks = [
            np.empty([*map(self.number, x.shape)], x.dtype.numpy) for x in loop.results()[carried:]
        ]
        for trip in itertools.count() if loop.count is None else range(self.number(loop.count)):
            if not goes_on:
                break
            goes_on, *found = _run(loop.body.graph, values, self.sizes | {loop.counter: trip})
            values[:carried] = found[:carried]
            for stack, row in zip(stacks, found[carried:], strict=True):
                stack[trip] = row
        return [*values[:carried], *stacks]

    def value(self, node: Node) -> Any:
        """A leaf that reads no memory need not stand in a block."""
        if not node.args and (node not in self.values or isinstance(node.op, SizeValue)):
            self.compute(node)
        return self.values[node]

    def handed(self, operands: Sequence[Node | Part]) -> list[Any]:
        """As Python gets them. An operand that is passed on whole is the same object."""

        def one(x: Node | Part) -> Any:
            if isinstance(x, Node):
                return self.value(x).astype(x.dtype.numpy)[()]
            view = self.view(*x)
            same = (y for y in self.operands if y.__array_interface__ == view.__array_interface__)
            return next(same, view)

        return list(map(one, operands))

    def block(self, block: Block) -> Exit:
        going: Exit = None
        for item in block:
            if going is None:
                going = self.statement(item)
            elif going is item and isinstance(item, Label):
                going = None
        return going

    def statement(self, item: Statement) -> Exit:
        match item:
            case Node() if item in self.used:
                self.compute(item)
            case Allocate(value, Buffer(layout) as buffer):
                order = buffer.order or range(len(layout.shape))
                array = np.zeros([self.number(layout.shape[d]) for d in order], layout.dtype.numpy)
                array = array.transpose(np.argsort(order))
                array[...] = 0 if value is None else self.value(value)
                self.hold(buffer, array)
            case Store(buffer, layout, value):
                self.view(buffer, layout)[...] = self.value(value)
            case Bind(symbol, value):
                self.sizes[symbol] = int(self.value(value))
            case Index(symbol, value, size, error):
                if not -self.number(size) <= (index := int(self.value(value))) < self.number(size):
                    raise error
                self.sizes[symbol] = index % self.number(size)
            case Fail(test, error):
                if self.value(test).any() if isinstance(test, Node) else self.number(test):
                    raise error
            case Move():
                self.move(item)
            case PythonCall():
                self.call(item)
            case If(condition, yes, no):
                return self.block(yes if self.value(condition) else no)
            case Loop():
                return self.loop(item)
            case Jump(label):
                return label
            case Return():
                return item
        return None

    def move(self, move: Move) -> None:
        values = {to: self.value(value) for to, value in move.scalars}
        # A variable that is unset on this path is passed on too, and never read.
        numbers = {to: sizes.substitute(dim, self.sizes) for to, dim in move.symbols}
        known = (x for x in move.buffers if x[1].operand is not None or x[1] in self.memories)
        self.memories |= {to: self.memory(buffer) for to, buffer in known}
        self.values |= values
        self.sizes |= numbers

    def loop(self, loop: Loop[Node]) -> Exit:
        for trip in range(self.number(loop.count)) if loop.counter else itertools.count():
            if loop.counter:
                self.sizes[loop.counter] = trip
            if going := self.block(loop.body):
                return going
        return None

    def call(self, call: PythonCall) -> None:
        found = call.function(self.handed(call.operands), self.context)
        for result, array in zip(call.results, found, strict=True):
            if isinstance(result, Node):
                self.set(result, array)
                continue
            layout, is_view = result.layout, result.sources is not None
            self.hold(result, array)
            self.sizes |= sizes.bind(layout.shape, array.shape)
            self.sizes |= sizes.bind(layout.strides, array.strides) if is_view else {}


def _last_state(trip: regions.Region, operands: list[Array]) -> list[Array]:
    running, *values = np.broadcast_arrays(*operands)
    while running.any():
        goes_on, *state = interpret(trip.graph, values)
        values[: len(state)] = [np.where(running, *x) for x in zip(state, values, strict=False)]
        running = running & goes_on
    return values


def _run(graph: Graph, arguments: Sequence[Any], outer: Mapping[Symbol, Dim]) -> list[Array]:
    own = _Interpreter(as_procedure(graph), arguments, None)
    own.sizes |= outer
    own.block(own.body)
    return [own.value(node).astype(node.dtype.numpy) for node in graph.outputs]


def interpret(graph: Graph, arguments: Sequence[Any]) -> list[Array]:
    declared = [dim for node in graph.inputs for dim in node.shape]
    shapes = (np.shape(x) for x, node in zip(arguments, graph.inputs, strict=False) if node.shape)
    with np.errstate(all="ignore"):
        return _run(graph, arguments, sizes.bind(declared, [n for shape in shapes for n in shape]))


def interpret_procedure(
    procedure: Procedure[Node], operands: Sequence[Any], context: Any = None
) -> Any:
    """Writes to the operands as the compiled code would. `context` is for its calls of Python.
    Gives NotImplemented, having written nothing, if a guard does not hold."""
    own = _Interpreter(procedure, operands, context)
    if any(map(own.number, procedure.guards)):
        return NotImplemented
    with np.errstate(all="ignore"):
        end = own.block(own.body)
    if not isinstance(end, Return):
        raise Malformed("a path ends without a return")
    return end.function and end.function(own.handed(end.results), context)
