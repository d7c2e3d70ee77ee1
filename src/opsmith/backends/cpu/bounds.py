"""Finds the indices of a loop that change by one step on each trip, and the checks that do not
change at all. Tests before a strip of trips then stand for all of theirs."""

from collections.abc import Callable

from opsmith.backends.cpp import braced
from opsmith.backends.cpu import scalars
from opsmith.backends.cpu.borders import count_facts, extremes
from opsmith.backends.cpu.variables import Variables
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import SizeValue
from opsmith.ir.procedure import Fail, Index, Loop, PythonCall, Store, targets_of, walk
from opsmith.passes.computes import Computation, Compute, Let

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*"}
_MOST_STATEMENTS = 120  # of a loop, which is written twice
_DEEPEST = 4  # of a check's expression, which is written out before the loop


def is_simple(loop: Loop[Computation]) -> bool:
    """Whether it has only scalar work, and its inner loops have the same counts on every trip."""
    items = list(walk(loop.body))
    loops = [x for x in items if isinstance(x, Loop)]
    changed = {to for x in (loop, *items) for to in targets_of(x)}
    return (
        len(items) <= _MOST_STATEMENTS
        and not any(isinstance(x, Compute | PythonCall) for x in items)
        and not any(x.subroutine or x.is_parallel for x in loops)
        and all(x.counter and changed.isdisjoint(sizes.symbols(x.count)) for x in loops)
    )


class SteadyIndices:
    def __init__(self, loop: Loop[Computation]) -> None:
        self._counter, items = loop.counter, list(walk(loop.body))
        self._body, self._items = loop.body, items
        self._lets = {x.node: x for x in items if isinstance(x, Let)}
        self._changed = {to for x in items for to in targets_of(x)}
        self._degrees: dict[Node, int | None] = {}
        simple = items if is_simple(loop) else []
        indices = [x for x in simple if isinstance(x, Index) and self._is_fixed(x.size)]
        self.found = [x for x in indices if self._degree(x.value) in (0, 1)]
        # Those that also follow an inner loop, each with its least and its greatest value.
        self.windows: dict[Index, list[Node]] = {}
        inner = [x for x in simple if isinstance(x, Loop)]
        self._facts = count_facts(inner)
        for index in (x for x in indices if x not in self.found):
            if isinstance(op := index.value.op, SizeValue) and (dims := extremes(op.dim, inner)):
                ends = [Node(SizeValue(dim), (), INT64) for dim in dims]
                if all(self._degree(x) in (0, 1) for x in ends):
                    self.windows[index] = ends
        checks = (x for x in simple if isinstance(x, Fail))
        self.checks = [
            x for x in checks if isinstance(x.condition, Node) and self._is_invariant(x.condition)
        ]

    @property
    def settled(self) -> set[Index | Fail]:
        return {*self.found, *self.windows, *self.checks}

    def _is_invariant(self, node: Node, depth: int = _DEEPEST) -> bool:
        if isinstance(node.op, SizeValue):
            return self._is_fixed(node.op.dim)
        if node not in self._lets:
            return node not in self._changed
        is_plain = bool(depth and node.args and not self._lets[node].source)
        return is_plain and all(self._is_invariant(x, depth - 1) for x in node.args)

    def _invariant(self, node: Node, own: Variables) -> str:
        if node not in self._lets:
            return own.value(node)
        return f"({scalars.expression(node, [self._invariant(x, own) for x in node.args])})"

    def is_bounded_by_memory(self) -> bool:
        """Whether its trips are short, and each reaches an element of its own."""
        if any(isinstance(x, Compute) or type(x) is PythonCall for x in self._items):
            return False
        moving = {self._counter, *(x.symbol for x in self.found if self._degree(x.value))}
        places = [x.layout for x in self._body if isinstance(x, Store)]
        sources = (x.source for x in self._body if isinstance(x, Let) and x.buffer)
        places += (x for x in sources if isinstance(x, Layout))
        return any(not moving.isdisjoint(sizes.symbols(x.address)) for x in places)

    def _is_fixed(self, dim: sizes.Dim) -> bool:
        symbols = sizes.symbols(dim)
        return self._counter not in symbols and self._changed.isdisjoint(symbols)

    def _degree(self, node: Node) -> int | None:
        """In the counter. None for what is no polynomial of that."""
        if node not in self._degrees:
            self._degrees[node] = self._own_degree(node)
        return self._degrees[node]

    def _own_degree(self, node: Node) -> int | None:
        if node.dtype is not INT64 or node in self._changed:
            return None
        if isinstance(node.op, SizeValue):
            terms = sizes.terms(node.op.dim)
            others = (x.size for atoms in terms for x in atoms if x is not self._counter)
            counts = (atoms.count(self._counter) for atoms in terms)
            return max(counts, default=0) if all(map(self._is_fixed, others)) else None
        if node not in self._lets:
            return 0
        if self._lets[node].source or node.op.name not in _OPERATORS:
            return None
        a, b = map(self._degree, node.args)
        if a is None or b is None:
            return None
        return a + b if node.op.name == "multiply" else max(a, b)

    def _spelled(self, node: Node, value: Callable[[Node], str]) -> str:
        if node not in self._lets:
            return f"u64({value(node)})"
        a, b = (self._spelled(x, value) for x in node.args)
        return f"({a} {_OPERATORS[node.op.name]} {b})"

    def at_trip(self, own: Variables, trip: str) -> list[str]:
        """They set the counter, and the indices that follow it."""
        assert self._counter
        indices = (
            f"{own.name(x.symbol)} = {self._spelled(x.value, own.value)};" for x in self.found
        )
        return [f"{own.name(self._counter)} = {trip};", *indices]

    def tests(
        self, own: Variables, start: str, stop: str, facts: list[sizes.Dim], fewest: int
    ) -> list[str]:
        """They set `is_inside`, if there are enough trips and no fact is negative."""
        assert self._counter
        counter = own.name(self._counter)

        def lines() -> list[str]:
            found = [f"is_inside &= {own.size(fact)} >= 0;" for fact in (*self._facts, *facts)]
            ends = [(x, end) for x, both in self.windows.items() for end in both]
            for index, value in [*((x, x.value) for x in self.found), *ends]:
                at = f"[&](i64 {counter}) {{ return {self._spelled(value, own.value)}; }}"
                found.append(
                    f"is_inside &= stays_inside({at}, {start}, {stop}, {own.size(index.size)});"
                )
            for check in self.checks:
                assert isinstance(check.condition, Node)
                found.append(f"is_inside &= !{self._invariant(check.condition, own)};")
            return found

        is_long = f"bool is_inside = {stop} - {start} >= {fewest};"
        return [is_long, *braced("if (is_inside)", own.statement(lines))]
