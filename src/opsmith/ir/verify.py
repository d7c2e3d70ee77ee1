"""Checks that a Graph, or a Procedure before it is scheduled, is well formed. A failure is a fault
of the pass that made it.

Each node, size and address must be defined on every path to its use, which is SSA's rule of
dominance. A variable or a symbol that a `Move` sets is a phi, and may be unset on some paths.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, INT64
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.leaves import Input
from opsmith.ir.node_rules import may_be_equal, node_problems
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
    Statement,
    Store,
    SubroutineCall,
    Variable,
    as_procedure,
    dims_of,
    operands_of,
    targets_of,
    walk,
)
from opsmith.ir.regions import bound_symbols, symbols_of

Program = TypeVar("Program", Graph, Procedure[Node])


class Malformed(AssertionError):
    pass


def _defined_by(item: Statement) -> Iterator[Any]:
    """The nodes and symbols."""
    match item:
        case Node() if not isinstance(item.op, Variable):
            yield item
        case Bind(symbol) | Index(symbol):
            yield symbol
        case Allocate(_, buffer) if buffer:
            yield buffer.address
        case PythonCall(results=results):
            for result in results:
                if isinstance(result, Node):
                    yield result
                else:
                    layout = result.layout
                    for dim in (layout.address, *layout.shape, *layout.strides):
                        yield from sizes.symbols(dim)


def _type_problems(item: Statement) -> Iterator[str]:
    match item:
        case Node():
            yield from node_problems(item)
        case Store(buffer, layout, value):
            if value.dtype is not layout.dtype or len(value.shape) != len(layout.shape):
                yield "its value has another dtype or rank than its place"
            elif not all(map(may_be_equal, value.shape, layout.shape)):
                yield "its value has another shape than its place"
            if sizes.terms(layout.address).get((buffer.address,)) != 1:
                yield "its address is not in its buffer"
        case If(test) if test.dtype is not BOOL or test.shape:
            yield "its condition is not one bool"
        case Fail(Node() as test) if test.dtype is not BOOL:
            yield "its condition is not a bool"
        case Bind(_, value) | Index(_, value) if value.dtype is not INT64 or value.squeezed_rank:
            yield "it does not bind one int64"
        case Move(scalars):
            for target, value in scalars:
                if not isinstance(target.op, Variable) or target.dtype is not value.dtype:
                    yield "it sets something other than a variable of that dtype"


def _symbols_used(item: Statement) -> frozenset[sizes.Symbol]:
    if not isinstance(item, Node):
        return frozenset().union(*map(sizes.symbols, dims_of(item)))
    return symbols_of(item) | ({item.op.buffer.address} if isinstance(item.op, Load) else set())


def free_in(block: Block) -> set[Any]:
    """The nodes, symbols and subroutines that it uses, and does not define."""
    used, own = set[Any](), set[Any]()
    for item in walk(block):
        own.update(_defined_by(item), targets_of(item))
        nodes = item.args if isinstance(item, Node) else operands_of(item)
        used.update(x for x in nodes if x.args or isinstance(x.op, Variable | Load))
        used.update(*map(_symbols_used, (item, *(x for x in nodes if not x.args))))
        if isinstance(item, Loop | SubroutineCall) and item.subroutine:
            (own if isinstance(item, Loop) else used).add(item.subroutine)
    return used - own


class _Verifier:
    def __init__(self, procedure: Procedure[Node], stage: str, graph: Graph | None) -> None:
        self.stage, self.graph, items = stage, graph, list(walk(procedure.body))
        self.always: set[Any] = set()  # operands and phis
        for x in procedure.operands:
            self.always |= {x.address, x.number, *x.shape, *x.strides}
        for move in (item for item in items if isinstance(item, Move)):
            self.always |= {target for target, _ in (*move.scalars, *move.symbols)}
        self.arrivals: dict[Label, set[Any]] = {}  # what every jump so far has defined
        self.used = None if graph else set(ordered(x for y in items for x in operands_of(y)))

    def _use_problems(self, item: Statement, defined: set[Any]) -> Iterator[str]:
        users = [item]
        for node in item.args if isinstance(item, Node) else operands_of(item):
            is_given = isinstance(node.op, Variable) and node.op.operand is not None
            if is_given or node in defined or node in self.always:
                continue
            if node.args or isinstance(node.op, Variable | Load):
                yield f"{node} is not defined on every path to here"
            users.append(node)  # a leaf that reads no memory need not stand in a block
        if self.graph and not self.graph.bindings:
            return
        for symbol in frozenset().union(*map(_symbols_used, users)) - defined - self.always:
            # A graph's other sizes are its inputs', or are bound round it.
            if not self.graph or symbol in bound_symbols(self.graph):
                yield f"{symbol} is not bound on every path to here"

    def _check(self, item: Statement, defined: set[Any]) -> None:
        problems = [*self._use_problems(item, defined), *islice(_type_problems(item), 1)]
        if isinstance(item, Node) and isinstance(op := item.op, Input):
            if not self.graph or self.graph.inputs[op.index : op.index + 1] != (item,):
                problems.append("it is not that input of the graph")
        for problem in problems:
            what = f"{item} of {item.args}" if isinstance(item, Node) else type(item).__name__
            place = getattr(item, "location", None)
            raise Malformed(f"after {self.stage}, {what} at {place}: {problem}")
        for graph in (x.graph for x in item.op.regions) if isinstance(item, Node) else ():
            verify(graph, self.stage)
            shapes = (sizes.symbols(n) for x in graph.outputs for n in x.shape)
            if not all(map(bound_symbols(graph).keys().isdisjoint, shapes)):
                raise Malformed(f"after {self.stage}, a region's result has a size bound inside it")

    def block(self, block: Block, defined: set[Any] | None, labels: set[Label]) -> set[Any] | None:
        """Gives what is defined at its end, or None if no path gets there."""
        labels = labels | {item for item in block if isinstance(item, Label)}
        for item in block:
            if isinstance(item, Label):
                labels.remove(item)
                defined = _met(defined, self.arrivals.pop(item, None))
            elif defined is not None:
                defined = self._statement(item, defined, labels)
        return defined

    def _statement(self, item: Statement, defined: set[Any], labels: set[Label]) -> set[Any] | None:
        defined.update(_defined_by(item) if isinstance(item, Allocate) else ())
        if self.used is None or not isinstance(item, Node) or item in self.used:
            self._check(item, defined)
        defined.update(_defined_by(item))
        match item:
            case If(_, yes, no):
                return _met(*(self.block(side, set(defined), labels) for side in (yes, no)))
            case Loop(body, counter=counter):
                self.block(body, defined | {counter}, labels)
                return defined if counter else None
            case Jump(label):
                if label not in labels:
                    raise Malformed("a jump does not go forward, to a label in a block round it")
                self.arrivals[label] = self.arrivals.get(label, defined) & defined
        ends = isinstance(item, Jump | Return) or (isinstance(item, Fail) and item.condition == 1)
        return None if ends else defined


def _met(a: set[Any] | None, b: set[Any] | None) -> set[Any] | None:
    return b if a is None else a if b is None else a & b


def verify(program: Program, stage: str = "tracing") -> Program:
    procedure, graph = (
        (as_procedure(program), program) if isinstance(program, Graph) else (program, None)
    )
    if _Verifier(procedure, stage, graph).block(procedure.body, set(), set()) is not None:
        raise Malformed(f"after {stage}, a path ends without a return")
    return program
