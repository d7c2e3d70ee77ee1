"""Finds the loops where no trip can see what another does, which may run on several threads.

A `prange` may also have sums, and statements that fail. Another loop is spread only if nothing
could show that it was.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsmith.errors import WidthError
from opsmith.ir import sizes
from opsmith.ir.ceilings import ceiling
from opsmith.ir.graph import Node, ordered
from opsmith.ir.indexed import Compress
from opsmith.ir.operation import Op
from opsmith.ir.primitives import ADD, STRICT, SUBTRACT, Primitive
from opsmith.ir.procedure import (
    Block,
    Buffer,
    Fail,
    Index,
    Jump,
    Load,
    Loop,
    Move,
    Procedure,
    PythonCall,
    Return,
    RuntimeCall,
    Statement,
    Store,
    SubroutineCall,
    blocks_of,
    operands_of,
    targets_of,
    walk,
)
from opsmith.ir.sizes import Dim, Symbol
from opsmith.ir.structural import Anchor, Slice, View, beneath
from opsmith.passes.computes import Aliases, Memory, is_single


def can_fail(node: Node) -> bool:
    if not isinstance(node.op, Anchor) or not node.op.failure:
        return False
    return not isinstance(beneath(node.args[1]).op, Compress)  # a mask's positions are in range


def _may_raise(item: Statement) -> bool:
    """Whether Python might stop there, so that later trips must not have run."""
    if isinstance(item, Fail):
        return not isinstance(item.error, WidthError)
    return can_fail(item) if isinstance(item, Node) else isinstance(item, Index)


class Serial(Exception):
    """Says why."""


def _adds_to(node: Node, total: Node) -> bool:
    is_first = node.op in (SUBTRACT, STRICT[SUBTRACT]) and node.args[0] is total
    return is_first or node.op in (ADD, STRICT[ADD], View((), ()))  # the view is a plain copy


class _Way(NamedTuple):
    """How the trips move through a buffer: along an axis of a view, `pace` elements each."""

    buffer: Buffer
    view: tuple[Op, ...]
    axis: int
    pace: Dim


class _Reach(NamedTuple):
    """The least and the greatest position that an access uses, less its trip's paces."""

    first: Dim
    last: Dim


class Trips:
    def __init__(self, loop: Loop[Node], procedure: Procedure[Node]) -> None:
        self.loop, self.aliases = loop, Aliases(procedure.overlaps)
        items = list(walk(loop.body))
        self.statements = [item for item in items if not isinstance(item, Node)]
        self.made = set(items)
        self.own = {to for item in self.statements for to in targets_of(item)}
        outside = (item for item in walk(procedure.body) if item not in self.made)
        self.carried = self.own & {to for item in outside for to in targets_of(item)}
        roots = [node for item in self.statements for node in operands_of(item)]
        self.users: dict[Node, list[Statement]] = defaultdict(list)
        for node in ordered(roots, self.made.__contains__):
            for arg in node.args if node in self.made else ():
                self.users[arg].append(node)
        for item in self.statements:
            for node in operands_of(item):
                self.users[node].append(item)

    def check(self) -> dict[Node, Exception | None]:
        for item in self.statements:
            if isinstance(item, SubroutineCall):
                raise Serial("it has a call that is not inlined")
            if isinstance(item, RuntimeCall):
                if not all(self.aliases.of(x) <= self.own for x in item.written):
                    raise Serial("its trips change one container, or draw from one generator")
            elif isinstance(item, PythonCall) and not item.raises:
                raise Serial(f"it calls {item.name} in Python")
            if isinstance(item, Return) or (isinstance(item, Jump) and item.label not in self.made):
                raise Serial("it may end early")
        sums = [x for x in self.carried if isinstance(x, Node) and x.dtype.kind in "biuf"]
        if len(sums) < len(self.carried):
            raise Serial("one trip leaves a variable for the next")
        self._check_memory()
        return {x: self._check_sum(x) for x in sorted(sums, key=self._order)}

    def is_unseen(self) -> bool:
        """Whether threads would change nothing but the time."""
        return not (self.carried or any(map(_may_raise, self.made)))

    def _order(self, variable: Node) -> int:
        return [to for item in self.statements for to in targets_of(item)].index(variable)

    def _check_sum(self, variable: Node) -> Exception | None:
        """Its running total is only added to, and passed on. A bool is only ever cleared."""
        totals, error, is_flag = [variable], None, variable.dtype.kind == "b"
        moves = [pair for x in self.statements if isinstance(x, Move) for pair in x.scalars]
        for total in totals:
            found = [to for to, value in moves if value is total]
            for user in (x for x in self.users[total] if not isinstance(x, Move)):
                if isinstance(user, Node) and _adds_to(user, total) and not is_flag:
                    found.append(user)
                elif not (error := self._overflow(user)):
                    raise Serial("a trip reads a variable that the others change")
            totals += [x for x in dict.fromkeys(found) if x not in totals]
        others = [value for to, value in moves if to in totals and value not in totals]
        is_replaced = any(not is_flag or value.number != 0 for value in others)
        is_doubled = any(sum(arg in totals for arg in x.args) > 1 for x in totals)
        if is_replaced or is_doubled or self.carried.intersection(totals[1:]):
            raise Serial("one trip leaves a variable for the next")
        return error

    def _overflow(self, item: Statement) -> Exception | None:
        """The error, if all that it does is to test that a Python integer fits."""
        if isinstance(item, Fail):
            return item.error if isinstance(item.error, OverflowError) else None
        if not isinstance(item, Node) or not isinstance(item.op, Primitive):
            return None
        found = list(map(self._overflow, self.users[item]))
        return found[0] if all(found) else None

    def _accesses(self) -> Iterator[tuple[Buffer, Sequence[Op]]]:
        yield from ((x.buffer, x.steps) for x in self.statements if isinstance(x, Store))
        for node, users in self.users.items():
            if node in self.made and not all(isinstance(x, Node) and x.op.aliases for x in users):
                steps: list[Op] = []
                while node.op.aliases:
                    steps, node = [node.op, *steps], node.args[0]
                if isinstance(node.op, Load):
                    yield node.op.buffer, steps

    def _check_memory(self) -> None:
        stores = (item for item in self.statements if isinstance(item, Store))
        written = {x for store in stores for x in self.aliases.of(store.buffer)} - self.own
        accesses: dict[Memory, list[dict[_Way, _Reach]]] = defaultdict(list)
        for buffer, steps in list(self._accesses()):
            for memory in self.aliases.of(buffer) & written:
                accesses[memory].append({} if buffer in self.own else self._ways(buffer, steps))
        for own in accesses.values():
            shared = (way for way in own[0] if all(way in ways for ways in own))
            if not any(self._are_apart(way.pace, {ways[way] for ways in own}) for way in shared):
                raise Serial("a trip may use an element that another writes")

    def _ways(self, buffer: Buffer, steps: Sequence[Op]) -> dict[_Way, _Reach]:
        """Up to the first step that depends on the trip."""
        counter, found = self.loop.counter, {}
        assert counter
        for k, step in enumerate(steps):
            for axis, start in enumerate(step.starts if isinstance(step, Slice) else ()):
                assert isinstance(step, Slice)
                pace = sizes.substitute(start, {counter: 1}) - sizes.substitute(start, {counter: 0})
                if pace != 0 and not self._varies(pace):
                    rest = start - pace * counter.size
                    ends = rest, rest + (step.shape[axis] - 1) * step.steps[axis]
                    way = _Way(buffer, tuple(steps[:k]), axis, pace)
                    found[way] = _Reach(*(ends if step.steps[axis] > 0 else ends[::-1]))
            if any(map(self._varies, (*getattr(step, "starts", ()), *getattr(step, "shape", ())))):
                break
        return found

    def _are_apart(self, pace: Dim, reaches: set[_Reach]) -> bool:
        """Whether all that a trip uses lies within one pace."""
        limits: dict[Symbol, Dim | None] = {
            x: item.count - 1 if isinstance(item, Loop) else None
            for item in (self.loop, *self.statements)
            for x in targets_of(item)
            if isinstance(x, Symbol)
        }

        def is_negative(dim: Dim) -> bool:
            return any(
                x is not None and sizes.bounds(x)[1] < 0 for x in (dim, ceiling(dim, limits))
            )

        # Two accesses are from two trips, so they share no symbol that varies.
        depths = {ceiling(-x.first, limits) for x in reaches}
        width = -pace if sizes.bounds(pace)[1] <= 0 else pace
        return all(
            depth is not None and is_negative(x.last + depth - width)
            for x in reaches
            for depth in depths
        )

    def _varies(self, dim: Dim) -> bool:
        symbols: frozenset[Symbol] = sizes.symbols(dim)
        return self.loop.counter in symbols or not self.own.isdisjoint(symbols)


def _has_work(loop: Loop[Node]) -> bool:
    def is_array(item: Statement) -> bool:
        return (
            isinstance(item, Node)
            and not item.op.aliases
            and bool(item.args)
            and not is_single(item)
        )

    return any(isinstance(item, Loop) or is_array(item) for item in walk(loop.body))


def check_parallel(
    procedure: Procedure[Node], block: Block, around: tuple[Loop[Node], ...] = ()
) -> None:
    for item in block:
        if isinstance(item, Loop) and item.counter and not item.subroutine:
            try:
                _spread(item, procedure, around)
            except Serial as reason:
                item.reason = str(reason) * item.is_asked
        for inner in blocks_of(item):
            check_parallel(procedure, inner, (*around, item) if isinstance(item, Loop) else around)


def _spread(loop: Loop[Node], procedure: Procedure[Node], around: tuple[Loop[Node], ...]) -> None:
    if any(outer.is_parallel for outer in around):
        raise Serial("the loop round it has the threads")
    has_asked = any(isinstance(x, Loop) and x.is_asked for x in walk(loop.body))
    if loop.is_asked or (not has_asked and (not around or _has_work(loop))):
        trips = Trips(loop, procedure)
        if loop.is_asked or trips.is_unseen():
            loop.sums, loop.is_parallel = trips.check(), True
