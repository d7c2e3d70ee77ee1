"""Turns an innermost loop's small branches on the data into selects, which cannot be mispredicted.

`if c: total += x` becomes `total += where(c, x, 0)`, so the select does not wait for the total, and
the loop can use vectors. A branch on counters alone is easy to predict, and stays. So does one that
depends on an earlier trip, as a guess at it is faster than the wait.
"""

from collections.abc import Callable
from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Node
from opsmith.ir.leaves import Const
from opsmith.ir.primitives import (
    ADD,
    INVERT,
    NEGATIVE,
    PRIMITIVES,
    STRICT,
    SUBTRACT,
    WHERE,
    Primitive,
)
from opsmith.ir.procedure import (
    Block,
    Buffer,
    Fail,
    If,
    Jump,
    Label,
    Load,
    Loop,
    Move,
    Procedure,
    PythonCall,
    Statement,
    Store,
    Variable,
    dims_of,
    operands_of,
    targets_of,
    walk,
    with_operands,
)
from opsmith.ir.sizes import Symbol
from opsmith.ir.structural import View
from opsmith.passes.computes import is_single
from opsmith.passes.counts import with_counts_checked_after

_COSTLIEST = 64  # of the work on both sides
_SUMS = ADD, STRICT[ADD]
_DIFFERENCES = SUBTRACT, STRICT[SUBTRACT]


def _is_harmless(item: Statement) -> bool:
    """Whether a trip that skips it may run it. An element's position has been proved in range."""
    if isinstance(item, Move):
        return not (item.symbols or item.buffers)
    if not isinstance(item, Node):
        return isinstance(item, Fail) and isinstance(item.condition, Node)  # which gets a mask
    if isinstance(item.op, Load):  # a variable that may point at any array may also point at none
        return item.op.buffer.sources is None
    is_number = isinstance(item.op, Primitive) and is_single(item)
    return is_number or item.op.aliases or not item.args


def _uncopied(node: Node) -> Node:
    while node.op == View((), ()) and not node.args[0].shape:
        node = node.args[0]
    return node


class _Converter:
    def __init__(self, loop: Loop[Node]) -> None:
        items = list(walk(loop.body))
        self.jumps = [x.label for x in items if isinstance(x, Jump)]
        self.new: dict[Node, Node] = {}  # with selects in place of the variables that they set
        # What may depend on an earlier trip: variables, symbols, and arrays that the loop writes.
        moves = (x for x in items if isinstance(x, Move | PythonCall))
        self.carried: set[Node | Symbol | Buffer] = {x for item in moves for x in targets_of(item)}
        self.carried |= {x.buffer for x in items if isinstance(x, Store)}
        self.loaded: set[Node] = set()  # what depends on an array's element
        self.is_changed = False

    def _note(self, item: Statement) -> None:
        sources: list[Node | Symbol | Buffer] = [*operands_of(item)]
        sources += (x for dim in dims_of(item) for x in sizes.symbols(dim))
        if isinstance(item, Node):
            sources += (item.op.buffer,) if isinstance(item.op, Load) else item.args
            if isinstance(item.op, Load) or not self.loaded.isdisjoint(item.args):
                self.loaded.add(item)
        if not self.carried.isdisjoint(sources):
            self.carried.update([item] if isinstance(item, Node) else targets_of(item))

    def _renamed(self, item: Statement) -> Statement:
        if isinstance(item, Node):
            own = item.with_args(tuple(self.new.get(x, x) for x in item.args))
            if own is not item:
                self.new[item] = own
            item = own
        elif not self.new.keys().isdisjoint(operands := operands_of(item)):
            item = with_operands(item, [self.new.get(x, x) for x in operands])
        self._note(item)
        return item

    def block(self, block: Block) -> Block:
        done: Block = []
        for item in map(self._renamed, block):
            if isinstance(item, If):
                item = If(item.condition, self.block(item.yes), self.block(item.no))
            elif isinstance(item, Label):
                at = len(done) - 1
                while at > 0 and isinstance(leaf := done[at], Node) and not leaf.args:
                    at -= 1
                if done and isinstance(branch := done[at], If):
                    if (own := self._converted(branch, item)) is not None:
                        done[at : at + 1], self.is_changed = own, True
                        continue
            done.append(item)
        return done

    def _converted(self, branch: If[Node], label: Label) -> Block | None:
        is_unforeseen = branch.condition in self.loaded and branch.condition not in self.carried
        if not is_unforeseen or self.jumps.count(label) != 2:
            return None
        work, ends = Block(), []
        work.append(otherwise := Node.of(INVERT, (branch.condition,), BOOL))
        for side, is_taken in (branch.yes, branch.condition), (branch.no, otherwise):
            match side:
                case [*own, Move(pairs) as move, Jump(to)] if to is label and _is_harmless(move):
                    work += (x for item in own for x in self._only_if(is_taken, item))
                    ends.append(dict(pairs))
                case _:
                    return None
        cost = sum(x.op.cost for x in work if isinstance(x, Node) and isinstance(x.op, Primitive))
        yes, no = ends
        if not yes or yes.keys() != no.keys() or cost > _COSTLIEST:
            return None
        if not all(map(_is_harmless, work)):
            return None
        chosen = {to: self._select(work, branch.condition, yes[to], no[to]) for to in yes}
        found = {to: x for to, x in chosen.items() if x}
        if len(found) < len(chosen):
            return None
        self.new |= found
        return [*work, Move(list(found.items()))]

    @staticmethod
    def _only_if(is_taken: Node, item: Statement) -> Block:
        if not (isinstance(item, Fail) and isinstance(item.condition, Node)):
            return [item]
        failed = Node.of(PRIMITIVES["bitwise_and"], (is_taken, item.condition), BOOL)
        return [failed, Fail(failed, item.error)]

    def _select(self, work: Block, condition: Node, yes: Node, no: Node) -> Node | None:
        """It adds its nodes to `work`. None if it would wait for an earlier trip."""

        def made(op: Primitive, *args: Node) -> Node:
            work.append(node := Node.of(op, args, yes.dtype, condition.location))
            self._note(node)
            return node

        yes, no = _uncopied(yes), _uncopied(no)
        if yes is no and not isinstance(yes.op, Variable):
            return yes
        if all(x not in self.carried or isinstance(x.op, Variable) for x in (yes, no)):
            return made(WHERE, condition, yes, no)
        if yes.dtype.kind not in "iuf":
            return None
        for total in (x for x in (yes, no, *map(_uncopied, yes.args)) if x in self.carried):
            first, second = (self._term(x, total, made) for x in (yes, no))
            if first and second:
                return made(STRICT[ADD], total, made(WHERE, condition, first, second))
        return None

    def _term(self, node: Node, total: Node, made: Callable[..., Node]) -> Node | None:
        """What it adds to a total, if no earlier trip affects that."""
        if node is total:
            return Node(Const(-0.0 if node.dtype.kind == "f" else 0), (), node.dtype)
        if node.op not in (*_SUMS, *_DIFFERENCES):
            return None
        first, term = map(_uncopied, node.args)
        first, term = (term, first) if node.op in _SUMS and term is total else (first, term)
        if first is not total or term in self.carried:
            return None
        return term if node.op in _SUMS else made(NEGATIVE, term)


def _changed(block: Block) -> Block:
    done: Block = []
    for item in block:
        if isinstance(item, If):
            item = If(item.condition, _changed(item.yes), _changed(item.no))
        elif isinstance(item, Loop) and any(isinstance(x, Loop) for x in walk(item.body)):
            item = item.around(_changed(item.body))
        elif isinstance(item, Loop) and item.counter and not item.subroutine:
            item, *checks = with_counts_checked_after(item)
            assert isinstance(item, Loop)
            body = (converter := _Converter(item)).block(item.body)
            done += item.around(body) if converter.is_changed else item, *checks
            continue
        done.append(item)
    return done


def convert_branches(procedure: Procedure[Node]) -> Procedure[Node]:
    return replace(procedure, body=_changed(procedure.body))
