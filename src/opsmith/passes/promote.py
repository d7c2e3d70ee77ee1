"""Promotes the 0-d buffers that a loop changes to variables, as `mem2reg` does.

Each of PyTorch's scalars is a tensor with memory of its own, which would hide a loop's sums and
carried values from passes/vectorise.py.
"""

from dataclasses import replace

from opsmith.ir.graph import Node, ordered
from opsmith.ir.procedure import (
    Allocate,
    Block,
    Buffer,
    If,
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
    operands_of,
    targets_of,
    walk,
    with_operands,
)
from opsmith.ir.structural import View
from opsmith.passes.computes import Aliases, Memory

# Each phi with a memory that it may point into, or with None if that has been written since.
_Facts = frozenset[tuple[Buffer, Memory | None]]


class _Safety:
    """Finds those of `buffers` for which a copy of the value would not do."""

    def __init__(self, procedure: Procedure[Node], buffers: set[Buffer]) -> None:
        self.aliases, self.buffers = Aliases(procedure.overlaps), buffers
        self.used = set(ordered(x for item in walk(procedure.body) for x in operands_of(item)))
        self.unsafe: set[Buffer] = set()
        self.arrivals: dict[Label, _Facts] = {}
        self._block(procedure.body, frozenset())

    def _block(self, block: Block, facts: _Facts) -> _Facts:
        for item in block:
            facts = self._after(item, facts)
        return facts

    def _read(self, buffer: Buffer, facts: _Facts) -> None:
        if (buffer, None) in facts:
            self.unsafe.add(buffer)

    def _written(self, buffers: list[Buffer], facts: _Facts) -> _Facts:
        memories = {x for buffer in buffers for x in self.aliases.of(buffer)}
        return facts | {(phi, None) for phi, memory in facts if memory in memories}

    def _after(self, item: Statement, facts: _Facts) -> _Facts:
        match item:
            case Node(Load(buffer)) if item in self.used:
                self._read(buffer, facts)
            case Allocate(None, Buffer() as buffer):
                self.unsafe.add(buffer)
            case Store(buffer, steps=steps):
                self.unsafe.update([buffer] * (bool(steps) or buffer.sources is not None))
                return self._written([buffer], facts)
            case PythonCall(operands=operands, results=results):
                handed = [x[0] for x in operands if isinstance(x, tuple)]
                self.unsafe.update(handed, (x for x in results if isinstance(x, Buffer)))
                return self._written(handed, facts)
            case Return(_, results):
                self._return([x[0] for x in results if isinstance(x, tuple)], facts)
            case Move(buffers=pairs):
                self.unsafe.update(source for phi, source in pairs if phi not in self.buffers)
                new = {(phi, x) for phi, source in pairs for x in self._under(source, facts)}
                return frozenset(x for x in facts if x[0] not in dict(pairs)) | new
            case If(_, yes, no):
                return self._block(yes, facts) | self._block(no, facts)
            case Loop(body):
                while not (more := self._block(body, facts)) <= facts:
                    facts |= more
            case Jump(label):
                self.arrivals[label] = self.arrivals.get(label, frozenset()) | facts
                return frozenset()
            case Label():
                return facts | self.arrivals.pop(item, frozenset())
        return facts

    def _under(self, source: Buffer, facts: _Facts) -> set[Memory | None]:
        if source in self.buffers and source.sources is not None:
            return {memory for phi, memory in facts if phi is source}
        return set(self.aliases.of(source))

    def _return(self, buffers: list[Buffer], facts: _Facts) -> None:
        """The caller could tell a copy from a view of an operand, or of another result."""
        for phi in (x for x in buffers if x.sources is not None):
            self._read(phi, facts)
            others = {x for other in buffers if other is not phi for x in self.aliases.of(other)}
            if any(isinstance(x, int) or x in others for x in self.aliases.of(phi)):
                self.unsafe.add(phi)


class _Promoter:
    def __init__(self, buffers: set[Buffer]) -> None:
        self.variables = {x: Node(Variable(), (), x.layout.dtype) for x in buffers}
        self.new: dict[Node, Node] = {}

    def _content(self, buffer: Buffer) -> Node:
        """As it is now."""
        if variable := self.variables.get(buffer):
            return Node.of(View((), ()), (variable,), variable.dtype)
        return Node.of(Load(buffer, 0), (), buffer.layout.dtype)

    def block(self, block: Block) -> Block:
        return [x for item in block for x in self._statement(item)]

    def _statement(self, item: Statement) -> Block:
        if isinstance(item, Node):
            if isinstance(item.op, Load) and item.op.buffer in self.variables:
                self.new[item] = self._content(item.op.buffer)
            else:
                self.new[item] = item.with_args(tuple(self.new.get(x, x) for x in item.args))
            return [self.new[item]]
        match item := with_operands(item, [self.new.get(x, x) for x in operands_of(item)]):
            case Allocate(Node() as value, Buffer() as buffer) | Store(buffer, _, value) if (
                buffer in self.variables
            ):
                return [Move([(self.variables[buffer], value)])]
            case Move():
                return self._move(item)
            case If(condition, yes, no):
                return [If(condition, self.block(yes), self.block(no))]
            case Loop():
                return [item.around(self.block(item.body))]
            case Return(_, results):
                handed = dict.fromkeys(x[0] for x in results if isinstance(x, tuple))
                made = (Allocate(self.variables[x], x) for x in handed if x in self.variables)
                return [*made, item]
        return [item]

    def _move(self, move: Move) -> Block:
        nodes, scalars = list[Node](), list(move.scalars)
        for phi, source in (x for x in move.buffers if x[0] in self.variables):
            nodes.append(self._content(source))
            layout = source.layout
            for step in move.steps[phi]:
                layout = layout.through(step)[0]
                nodes.append(Node.of(step, (nodes[-1],), layout.dtype))
            scalars.append((self.variables[phi], nodes[-1]))
        gone = {phi.address for phi, _ in move.buffers if phi in self.variables}
        symbols = [x for x in move.symbols if x[0] not in gone]
        return [
            *nodes,
            Move(scalars, symbols, [x for x in move.buffers if x[0] not in self.variables]),
        ]


def promote(procedure: Procedure[Node]) -> Procedure[Node]:
    loops = (x for x in walk(procedure.body) if isinstance(x, Loop))
    items: Block = [item for loop in loops for item in walk(loop.body)]
    changed = (
        x
        for item in items
        for x in ([item.buffer] if isinstance(item, Store) else targets_of(item))
    )
    buffers = {
        x for x in changed if isinstance(x, Buffer) and x.operand is None and not x.layout.shape
    }
    while unsafe := _Safety(procedure, buffers).unsafe & buffers:
        buffers -= unsafe
    return replace(procedure, body=_Promoter(buffers).block(procedure.body))
