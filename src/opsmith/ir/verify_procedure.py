"""Checks that a Procedure is well formed, before it is scheduled.

Each node, size and address must be defined on every path to its use, which is SSA's rule of
dominance. A variable or a symbol that a `Move` sets is a phi, and may be unset on some paths.
"""

from collections.abc import Iterator
from typing import Any

from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, INT64
from opsmith.ir.graph import Node, ordered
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
    Variable,
    dims_of,
    operands_of,
    walk,
)
from opsmith.ir.verify import Malformed, may_be_equal, node_problems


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
        case Store(buffer, layout, value):
            if value.dtype is not layout.dtype or len(value.shape) != len(layout.shape):
                yield "its value has another dtype or rank than its place"
            elif not all(map(may_be_equal, value.shape, layout.shape)):
                yield "its value has another shape than its place"
            if sizes.terms(layout.address).get((buffer.address,)) != 1:
                yield "its address is not in its buffer"
        case If(Node() as test) | Fail(Node() as test) if test.dtype is not BOOL or test.shape:
            yield "its condition is not one bool"
        case Bind(_, value) | Index(_, value) if value.dtype is not INT64:
            yield "it does not bind an int64"
        case Move(scalars):
            for target, value in scalars:
                if not isinstance(target.op, Variable) or target.dtype is not value.dtype:
                    yield "it sets something other than a variable of that dtype"


class _Verifier:
    def __init__(self, procedure: Procedure[Node]) -> None:
        self.always: set[Any] = set()  # operands and phis
        for x in procedure.operands:
            self.always |= {x.address, x.number, *x.shape, *x.strides}
        for move in (item for item in walk(procedure.body) if isinstance(item, Move)):
            self.always |= {target for target, _ in (*move.scalars, *move.symbols)}
        self.arrivals: dict[Label, set[Any]] = {}  # what every jump so far has defined
        self.checked: set[Node] = set()

    def _use_problems(self, item: Statement, defined: set[Any]) -> Iterator[str]:
        cone = ordered(operands_of(item))
        for node in cone:
            is_given = isinstance(node.op, Variable) and node.op.operand is not None
            is_free = not node.args and not isinstance(node.op, Variable | Load)
            if not (is_given or is_free or node in defined or node in self.always):
                yield f"{node} is not defined on every path to here"
            if node not in self.checked:
                self.checked.add(node)
                yield from (f"in {node}, {problem}" for problem in node_problems(node))
        dims = [dim for x in (item, *cone) for dim in dims_of(x)]
        dims += (x.op.buffer.layout.address for x in cone if isinstance(x.op, Load))
        for symbol in set().union(*map(sizes.symbols, dims)) - defined - self.always:
            yield f"{symbol} is not bound on every path to here"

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
        defined.update(_defined_by(item) if isinstance(item, Node | Allocate) else ())
        if not isinstance(item, Node):
            for problem in (*self._use_problems(item, defined), *_type_problems(item)):
                place = getattr(item, "location", None)
                raise Malformed(f"{type(item).__name__} at {place}: {problem}")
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


def verify_procedure(procedure: Procedure[Node]) -> None:
    if _Verifier(procedure).block(procedure.body, set(), set()) is not None:
        raise Malformed("a path ends without a return")
