"""Says which of a procedure's scalars a GPU's host holds, and makes each transfer explicit.

A scalar stays on the host unless it depends on an array's elements. Then it is an array of one
element on the device, and the host reads it only for a condition, a size or an index. Inside a
parallel loop, a thread holds each scalar as the host would.
"""

from collections.abc import Iterator
from dataclasses import replace

from opsmith.ir.graph import Node
from opsmith.ir.leaves import Const, SizeValue
from opsmith.ir.primitives import Primitive
from opsmith.ir.procedure import (
    Allocate,
    Bind,
    Block,
    Buffer,
    Fail,
    If,
    Index,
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
    blocks_of,
    operands_of,
    targets_of,
    walk,
    with_operands,
)
from opsmith.ir.structural import Anchor, View, beneath
from opsmith.passes.computes import is_single


def _outside_threads(block: Block) -> Iterator[Statement]:
    for item in block:
        yield item
        for inner in () if isinstance(item, Loop) and item.is_parallel else blocks_of(item):
            yield from _outside_threads(inner)


def _on_device(body: Block) -> set[Node]:
    """A variable is there if any path sets it to something that is."""
    found: set[Node] = set()

    def is_there(node: Node) -> bool:
        if isinstance(node.op, Const | SizeValue | Variable):
            return node in found
        is_plain = is_single(node) and (node.op.aliases or isinstance(node.op, Primitive))
        return not is_plain or any(x in found if x.args else is_there(x) for x in node.args)

    count = -1
    while count < (count := len(found)):
        for item in _outside_threads(body):
            if isinstance(item, Node) and is_there(item):
                found.add(item)
            elif isinstance(item, Move):
                found.update(to for to, value in item.scalars if is_there(value))
    return found


class Placement:
    def __init__(self, procedure: Procedure[Node]) -> None:
        self._device = _on_device(procedure.body)
        self._host: set[Node] = set()
        self._new: dict[Node, Node] = {}
        self._variables: dict[Node, Buffer] = {}  # those on the device
        self._out: Block = []
        self._is_in_thread = False
        body = self._block(procedure.body)
        first: Block = [Allocate(None, buffer) for buffer in self._variables.values()]
        self.procedure = replace(procedure, body=first + body)

    def is_on_host(self, node: Node) -> bool:
        """For a node of the new procedure."""
        return node in self._host or isinstance(node.op, Const | SizeValue | Variable)

    def _block(self, block: Block) -> Block:
        outer, self._out = self._out, []
        for item in block:
            self._statement(item)
        done, self._out = self._out, outer
        return done

    def _added(self, node: Node) -> Node:
        self._out.append(node)
        return node

    def _load(self, buffer: Buffer) -> Node:
        return self._added(Node.of(Load(buffer, 0), (), buffer.layout.dtype))

    def _buffer(self, variable: Node) -> Buffer:
        return self._variables.setdefault(variable, Buffer.dense(variable.shape, variable.dtype))

    def _value(self, node: Node) -> Node:
        if isinstance(node.op, Variable) and node in self._device:
            return self._load(self._buffer(node))
        return self._new.get(node, node)

    def _fetched(self, node: Node) -> Node:
        """On the host. The scheduler reads such a view of an array from memory."""
        if not self.is_on_host(node := self._value(node)):
            shape = node.shape if self._is_in_thread else ()
            view = View((None,) * len(shape), shape)
            self._host.add(node := self._added(Node.of(view, (node,), node.dtype)))
        return node

    def _operand(self, node: Node) -> Node:
        return self._fetched(node) if self._is_in_thread else self._value(node)

    def _threaded(self, loop: Loop[Node]) -> Loop[Node]:
        """A thread has its own copy of each variable that it sets."""
        device, self._is_in_thread = self._device, True
        self._device = device.difference(*map(targets_of, walk(loop.body)))
        own = loop.around(self._block(loop.body))
        self._device, self._is_in_thread = device, False
        return own

    def _stored(self, node: Node) -> Buffer:
        self._out.append(Allocate(node, buffer := Buffer.dense(node.shape, node.dtype)))
        return buffer

    def _node(self, node: Node) -> None:
        args = list(map(self._value, node.args))
        if self._is_in_thread and isinstance(node.op, Primitive):
            args = list(map(self._fetched, node.args))
        for k, arg in enumerate(args if isinstance(node.op, Anchor) else ()):
            if self.is_on_host(source := beneath(arg)) and source.number is None:
                args[k] = self._load(self._stored(arg))  # an anchor reads the device's memory
        self._new[node] = self._added(node.with_args(tuple(args)))
        if is_single(node) if self._is_in_thread else node not in self._device:
            self._host.add(self._new[node])

    def _move(self, move: Move) -> None:
        values = [(to, self._operand(value)) for to, value in move.scalars]
        for to, value in values:
            if to in self._device:
                buffer, view = self._buffer(to), View((None,) * len(to.shape), to.shape)
                value = self._added(Node.of(view, (value,), value.dtype))
                self._out.append(Store(buffer, buffer.layout, value, None, ()))
        self._out.append(replace(move, scalars=[x for x in values if x[0] not in self._device]))

    def _result(self, result: Node | Part) -> Node | Part:
        """One on the device stays there, so that a return need not wait."""
        if not isinstance(result, Node) or self.is_on_host(result := self._value(result)):
            return result
        buffer = self._stored(result)
        return buffer, buffer.layout

    def _statement(self, item: Statement) -> None:
        match item:
            case Node():
                return None if isinstance(item.op, Variable) else self._node(item)
            case Move():
                return self._move(item)
            case Allocate() | Store():
                item = with_operands(item, list(map(self._operand, operands_of(item))))
            case Bind() | Index() | Fail() | PythonCall():
                item = with_operands(item, list(map(self._fetched, operands_of(item))))
            case If(condition, yes, no):
                item = If(self._fetched(condition), self._block(yes), self._block(no))
            case Loop(is_parallel=True) if not self._is_in_thread:
                item = self._threaded(item)
            case Loop():
                item = item.around(self._block(item.body))
            case Return(_, results):
                item = replace(item, results=list(map(self._result, results)))
        self._out.append(item)
