"""A Graph, or a Procedure before it is scheduled, as text. It leaves out unused nodes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.leaves import Input
from opsmith.ir.procedure import (
    Allocate,
    Bind,
    Block,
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
    RuntimeCall,
    Statement,
    Store,
    as_procedure,
    operands_of,
    walk,
)


class _Printer:
    def __init__(self, procedure: Procedure[Node]) -> None:
        self.used = set(ordered(x for item in walk(procedure.body) for x in operands_of(item)))
        self.numbers: dict[Any, int] = defaultdict(lambda: len(self.numbers))

    def name(self, x: Any) -> str:
        if isinstance(x, tuple):
            buffer, layout = x
            return f"{buffer}[{layout.address - buffer.address.size}; {list(layout.shape)}]"
        if isinstance(x, Node) and x.number is not None:
            return repr(x.number)
        return f"%{self.numbers[x]}" if isinstance(x, Node | Label) else str(x)

    def names(self, things: Any) -> str:
        return ", ".join(map(self.name, things))

    def block(self, block: Block) -> Iterator[str]:
        for item in block:
            yield from (f"  {line}" for line in self._lines(item))

    def _definition(self, node: Node) -> Iterator[str]:
        op, name = node.op, self.name(node)
        operands = self.names(
            [op.buffer] if isinstance(op, Load) else [*node.args, *op.attributes()]
        )
        line = f"{name}: {node.dtype}{list(node.shape) or ''} = {op.name}({operands})"
        yield f"{line:<56} # {node.location}" if node.location else line
        for region in op.regions:
            yield from (f"  {line}" for line in printed(region.graph).splitlines())

    def _lines(self, item: Statement) -> Iterator[str]:
        name, names = self.name, self.names
        match item:
            case Node(op) if item.number is None and (item in self.used or isinstance(op, Input)):
                yield from self._definition(item)
            case Allocate(value, buffer) if buffer:
                yield f"{buffer} = allocate({name(value)})"
            case Store(buffer, layout, value):
                yield f"{name((buffer, layout))} = {name(value)}"
            case Bind(symbol, value):
                yield f"{symbol} = {name(value)}"
            case Index(symbol, value, size):
                yield f"{symbol} = index({name(value)}, {size})"
            case Fail(condition, error):
                yield f"fail if {name(condition)}: {error!r}"
            case Move(scalars, symbols, buffers) if pairs := [*scalars, *symbols, *buffers]:
                yield " = ".join(map(names, zip(*pairs, strict=True)))
            case Label():
                yield f"label {name(item)}"
            case Jump(label):
                yield f"jump {name(label)}"
            case If(condition, yes, no):
                yield from (f"if {name(condition)}:", *self.block(yes), "else:", *self.block(no))
            case Loop(body, _, counter, count):
                yield from (f"for {counter} < {count}:" if counter else "loop:", *self.block(body))
            case PythonCall(_, function, _, operands, results):
                where = "runtime" if isinstance(item, RuntimeCall) else "python"
                yield f"({names(results)}) = {where} {function}({names(operands)})"
            case Return(_, results):
                yield f"return {names(results)}"


def printed(program: Graph | Procedure[Node]) -> str:
    procedure = as_procedure(program) if isinstance(program, Graph) else program
    operands = (f"{x.address}: {x.dtype}{list(x.shape) or ''}" for x in procedure.operands)
    head = "graph:" if isinstance(program, Graph) else f"procedure({', '.join(operands)}):"
    return "\n".join([head, *_Printer(procedure).block(procedure.body)])
