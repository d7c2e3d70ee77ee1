"""Index-set splitting: the trips of a loop that are away from its borders.

A stencil tests its position on every trip: `0 <= j + v < m`, `(j - 1) % m`, `min(j + 1, m - 1)`.
Such a test has one answer for all but the first and last few trips. The interior's copy of the body
takes those answers for granted, which leaves it plain enough for vectors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, INT64
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Const, SizeValue
from opsmith.ir.procedure import (
    Fail,
    If,
    Index,
    Jump,
    Label,
    Loop,
    Move,
    Store,
    targets_of,
    walk,
)
from opsmith.ir.sizes import Call, Dim, Symbol
from opsmith.passes.computes import Computation, Let, Scheduled

_WIDEST = 16  # trips of a border
_STEEPEST, _MOST_TRIPS = 2**20, 2**31  # of an inner loop, so that no index wraps on its way
_Known = dict[Node, Dim]  # a bool is 0 or 1


def slope(dim: Dim, counter: Symbol) -> int | None:
    """None unless it is a constant."""
    factor = sizes.terms(dim).get((counter,), 0)
    return None if counter in sizes.symbols(dim - factor * counter.size) else factor


def extremes(dim: Dim, loops: Sequence[Loop[Computation]]) -> tuple[Dim, Dim] | None:
    """Its least and greatest value over the trips of loops, each of which has some."""
    low = high = dim
    for loop in loops:
        assert loop.counter
        if (step := slope(dim, loop.counter)) is None or abs(step) > _STEEPEST:
            return None
        moved, last = step * loop.counter.size, _unclamped(loop.count) - 1
        low, high = low - moved + min(step, 0) * last, high - moved + max(step, 0) * last
    return low, high


def count_facts(loops: Sequence[Loop[Computation]]) -> list[Dim]:
    """`extremes` holds if none of these is negative."""
    facts = (x for loop in loops for x in (loop.count - 1, _MOST_TRIPS - loop.count))
    return [x for x in facts if sizes.bounds(x)[0] < 0]


def _unclamped(count: Dim) -> Dim:
    atom = sizes.lone_atom(count)
    return atom.a if isinstance(atom, Call) and atom.op == "max" and atom.b == 0 else count


class Interior(NamedTuple):
    loop: Loop[Computation]
    firsts: list[Dim]  # its first trip is the greatest of these
    stops: list[Dim]
    facts: list[Dim]  # if one is negative, it has no trips


def interior_of(loop: Loop[Computation], outer: Sequence[Loop[Computation]]) -> Interior:
    """The whole loop, if it has no borders."""
    assert loop.counter
    own = _Specialiser(loop, outer)
    found = Interior(loop.around(own.body), [], [], [])
    for fact in own.facts:
        step = slope(fact, loop.counter) or 0
        rest = fact - step * loop.counter.size
        if step > 0:
            found.firsts.append(-sizes.floordiv(rest, step))
        elif step:
            found.stops.append(rest + 1)
        else:
            found.facts.append(fact)
    return found if found.firsts or found.stops else Interior(loop, [], [], [])


class _Specialiser:
    """`body` is the loop's own for the trips in which no fact is negative. Each fact follows one
    counter: the loop's, or that of a loop round it. The loops inside have fixed counts."""

    def __init__(self, loop: Loop[Computation], outer: Sequence[Loop[Computation]]) -> None:
        assert loop.counter
        items = list(walk(loop.body))
        self._counter = loop.counter
        self._counts = {x.counter: _unclamped(x.count) for x in (*outer, loop) if x.counter}
        self._inner = [x for x in items if isinstance(x, Loop)]
        changed = {to for x in items for to in targets_of(x)}
        self._changed = changed - {x.counter for x in self._inner}
        # The sizes of windows, which are taken to be small.
        self._windows = {x for inner in self._inner for x in sizes.symbols(inner.count)}
        self._windows -= sizes.symbols(loop.count)
        self.facts: dict[Dim, None] = {}
        self._jumps: list[Label] = []
        self.body = self._block(loop.body, {})

    def _is_border(self, fact: Dim) -> bool:
        """Whether it is likely to be negative for few trips. A wrong guess only costs time."""
        counters = sizes.symbols(fact) & self._counts.keys()
        if len(counters) != 1 or not self._changed.isdisjoint(sizes.symbols(fact)):
            return False
        (counter,) = counters
        step = slope(fact, counter) or 0
        rest = fact - step * counter.size
        windows = self._windows
        if step == -1:
            # An array's length may equal the count and have another name.
            lengths = (x.size for x in sizes.symbols(rest) - windows if x.low >= 0)
            margins = (rest - x for x in (self._counts[counter], *lengths))
            rest = next((x for x in margins if sizes.symbols(x) <= windows), counter.size)
        is_narrow = sizes.symbols(rest) <= windows and abs(sizes.terms(rest).get((), 0)) <= _WIDEST
        return is_narrow and (step > 0 or step == -1)

    def _assume(self, *dims: Dim) -> bool:
        """That none of them is negative, if that holds of the interior."""
        ends = [extremes(dim, self._inner) for dim in dims]
        facts = [x[0] for x in ends if x and sizes.bounds(x[0])[0] < 0]
        if not all(ends) or not all(map(self._is_border, facts)):
            return False
        self.facts |= dict.fromkeys(facts)
        return True

    def _is_at_least(self, a: Dim, b: Dim) -> int | None:
        return 1 if self._assume(a - b) else 0 if self._assume(b - a - 1) else None

    def _larger(self, a: Dim, b: Dim) -> Dim:
        return a if self._assume(a - b) else b if self._assume(b - a) else sizes.largest(a, b)

    def _resolved(self, dim: Dim) -> Dim:
        if not sizes.calls(dim):
            return dim
        own: Dim = sizes.evaluate(dim, lambda x: x.size, self._larger, sizes.floordiv)
        return own

    def _dim(self, node: Node, known: _Known) -> Dim | None:
        if isinstance(node.op, SizeValue):
            is_fixed = self._changed.isdisjoint(sizes.symbols(node.op.dim))
            return self._resolved(node.op.dim) if is_fixed else None
        is_small = (
            node.dtype in (INT64, BOOL) and node.number is not None and abs(node.number) < 2**31
        )
        return int(node.number) if is_small else known.get(node)

    def _folded(self, node: Node, known: _Known) -> Dim | None:
        args = [self._dim(x, known) for x in node.args]
        if node.op.name == "where" and isinstance(args[0], int):
            return args[2 - args[0]]
        dims = [x for x in args if x is not None]
        if len(dims) < len(args) or node.dtype not in (INT64, BOOL):
            return None
        is_bool = node.dtype is BOOL
        match node.op.name, dims:
            case "less_equal", [a, b]:
                return self._is_at_least(b, a)
            case "less", [a, b]:
                return self._is_at_least(b, a + 1)
            case "equal" | "not_equal" as name, [a, b]:
                is_near = (ends := extremes(a - b, self._inner)) and isinstance(
                    ends[1] - ends[0], int
                )
                is_apart = is_near and (self._assume(a - b - 1) or self._assume(b - a - 1))
                return int(name != "equal") if is_apart else None
            case "bitwise_and", [int(a), int(b)] if is_bool:
                return a & b
            case "bitwise_or", [int(a), int(b)] if is_bool:
                return a | b
            case "bitwise_invert", [int(a)] if is_bool:
                return 1 - a
            case "add" | "subtract" as name, [a, int(b)] if not is_bool:
                cannot_wrap = sizes.symbols(a) <= self._counts.keys()
                return (a + b if name == "add" else a - b) if cannot_wrap else None
            case "maximum" | "minimum" as name, [a, b] if not is_bool:
                is_first = self._is_at_least(*((a, b) if name == "maximum" else (b, a)))
                return None if is_first is None else a if is_first else b
            case "remainder", [a, b]:
                return next((x for x in (a, a - b) if self._assume(x, b - 1 - x)), None)
        return None

    def _moved(self, layout: Layout) -> Layout:
        return replace(layout, address=self._resolved(layout.address))

    def _statement(self, item: Scheduled, known: _Known) -> list[Scheduled]:
        match item:
            case Let(node, Layout() as part):
                return [Let(node, self._moved(part), item.buffer)]
            case Let(node, Node() | None as source):
                dim = self._dim(source, known) if source else self._folded(node, known)
                if dim is not None:
                    known[node] = dim
                    return [Let(node, _as_node(dim, node))]
            case Store(layout=layout):
                return [replace(item, layout=self._moved(layout))]
            case Index(value=value) if (dim := self._dim(value, known)) is not None:
                if slope(dim, self._counter):  # the first trips may count from the end
                    self._assume(dim)
                return [replace(item, value=_as_node(dim, value))]
            case Fail(Node() as condition) if self._dim(condition, known) == 0:
                return []
            case Jump(label):
                self._jumps.append(label)
            case If(condition, yes, no):
                if (dim := self._dim(condition, known)) is not None:
                    return self._block(yes if dim else no, known)
                return [If(condition, self._block(yes, dict(known)), self._block(no, dict(known)))]
            case Loop():
                _forget(known, item.body)
                return [item.around(self._block(item.body, dict(known)))]
        return [item]

    def _block(self, block: list[Scheduled], known: _Known) -> list[Scheduled]:
        done: list[Scheduled] = []
        for item in block:
            if isinstance(item, Label):
                last = done[-1] if done else None
                if isinstance(last, Jump) and last.label is item and self._jumps.count(item) == 1:
                    done.pop()
                    continue
                _forget(known, block)  # other paths meet here
            new = dict[Node, Dim | None]()
            if isinstance(item, Move):
                new = {to: self._dim(value, known) for to, value in item.scalars}
            done += (own := self._statement(item, known))
            if isinstance(item, Move) or any(isinstance(x, If | Loop) for x in own):
                _forget(known, [x for x in own if x is item or isinstance(x, If | Loop)])
            known |= {to: dim for to, dim in new.items() if dim is not None}
        return done


def _as_node(dim: Dim, like: Node) -> Node:
    return Node(Const(bool(dim)) if like.dtype is BOOL else SizeValue(dim), (), like.dtype)


def _forget(known: _Known, block: list[Scheduled]) -> None:
    for item in walk(block):
        for target in (x for x in targets_of(item) if isinstance(x, Node)):
            known.pop(target, None)
