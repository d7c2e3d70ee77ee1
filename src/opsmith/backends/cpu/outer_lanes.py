"""Outer-loop vectorisation: a loop's inner loops run for many of its trips at once, a lane each.

for each strip of 64 trips
    for each few vectors of them: the inner loops, whose sums go to arrays on the stack
    for each of them: the rest of the body, which looks those sums up

A filter's window, a distance and a product's row each add their terms in order, so their own loops
cannot use vectors. Here each lane keeps that order, and so has the bits of the scalar code.
Branches become masks. If a check fails in some lane, the scalar code takes over from that strip.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from opsmith.backends.cpp import braced
from opsmith.backends.cpu import expressions, scalars
from opsmith.backends.cpu.bounds import SteadyIndices
from opsmith.backends.cpu.expressions import Scope
from opsmith.backends.cpu.fission import Ahead, fits_a_lane, has_fast_vectors, is_costly
from opsmith.backends.cpu.polling import counted_trips
from opsmith.backends.cpu.variables import Variables
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Const, SizeValue
from opsmith.ir.primitives import INVERT, PRIMITIVES, WHERE, Primitive
from opsmith.ir.procedure import (
    Buffer,
    Fail,
    If,
    Index,
    Jump,
    Label,
    Loop,
    Move,
    Store,
    Variable,
    targets_of,
    walk,
)
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.computes import Aliases, Computation, Let, Scheduled

_VECTORS = 4  # whose sums overlap their latencies
_ALL, _NONE = Node(Const(True), (), BOOL), Node(Const(False), (), BOOL)
_AND, _OR = PRIMITIVES["bitwise_and"], PRIMITIVES["bitwise_or"]


class _Cell(NamedTuple):
    """An element that only one trip of the outer loop writes. It is held as a variable is."""

    store: Store
    value: Node
    is_written: Node


def _moved(block: list[Scheduled]) -> list[Node]:
    pairs = (pair for x in walk(block) if isinstance(x, Move) for pair in x.scalars)
    return list(dict(pairs))


class OuterLanes(Ahead):
    """`body` is what is left for each trip, or None if an inner loop would be. It holds where
    `steady` has settled its indices and no fact is negative."""

    def __init__(self, loop: Loop[Computation], steady: SteadyIndices, aliases: Aliases) -> None:
        assert loop.counter
        self.counter, self._settled, self._aliases = loop.counter, steady.settled, aliases
        items = list(walk(loop.body))
        self._stores = [x for x in items if isinstance(x, Store)]
        self._own = {x.node for x in items if isinstance(x, Let)}
        self._changed = {to for x in items for to in targets_of(x)}
        self._indices: dict[Symbol, Dim] = {}
        for index in (x for x in items if isinstance(x, Index) and x in self._settled):
            if isinstance(op := index.value.op, SizeValue):
                self._indices[index.symbol] = sizes.substitute(op.dim, self._indices)
        self._counters = {x.counter for x in items if isinstance(x, Loop)}
        self._known: set[Node] = set()  # that have a value in each lane
        self._cells: dict[Dim, _Cell] = {}
        self._masked: set[_Cell] = set()  # that a trip may not write
        self._lost: set[Dim] = set()  # the addresses of cells whose values are not known
        self._ahead: list[Scheduled] = []
        self._block_at_hand = self._ahead
        self._mask = _ALL  # the lanes that reach the statement at hand
        self._jumped: dict[Label, Node] = {}  # the lanes that are on their way to each
        self._failed = Node(Variable(), (), BOOL)
        self._ahead.append(Move([(self._failed, _NONE)]))
        self.may_fail = False
        self._is_strided = False  # an inner loop loads its lanes from apart
        self.facts: list[Dim] = []
        self.terms = {}
        self.body = self._split(loop.body)
        self._verdict = Node(Variable(), (), BOOL)
        if self.may_fail:
            self._term(self._verdict, self._failed)

    def _split(self, body: list[Scheduled]) -> list[Scheduled] | None:
        rest: list[Scheduled] = []
        for at, item in enumerate(body):
            is_guard = isinstance(item, Fail) and not isinstance(item.condition, Node)
            if is_guard or not isinstance(item, Let | Move | Store | Index | Fail | Loop):
                rest += body[at:]
                break
            if isinstance(item, Fail) or not self._runs_ahead(item):
                if isinstance(item, Loop):
                    return None
                self._forget(item)
            elif isinstance(item, Loop):
                rest += self._results(self._ahead[-1:])
                continue
            elif isinstance(item, Let) and self.terms and is_costly(item):
                self._term(item.node, item.node)
            rest.append(item)
        kinds = {to.dtype.kind for to in _moved([x for x in self._ahead if isinstance(x, Loop)])}
        # Integers add in any order, so the compiler vectorises their loop along its own rows.
        is_worse = self._is_strided and "f" not in kinds
        return None if is_worse or any(isinstance(x, Loop) for x in walk(rest)) else rest

    def _forget(self, item: Scheduled) -> None:
        self._known.difference_update(targets_of(item))
        if isinstance(item, Store):
            self._lost.add(self._placed(item.layout.address))

    def _term(self, node: Node, value: Node) -> None:
        self.terms[node] = f"ahead{len(self.terms)}"
        self._ahead.append(Let(node, value))

    def _results(self, ahead: list[Scheduled]) -> list[Scheduled]:
        """What stands for an inner loop in a trip."""
        found: list[Scheduled] = []

        def last(variable: Node) -> Node:
            self._term(own := Node(Variable(), (), variable.dtype), variable)
            found.append(Let(own))
            return own

        moved = dict.fromkeys(x for x in _moved(ahead) if x is not self._failed)
        for cell in (x for x in self._cells.values() if x.value in moved):
            del moved[cell.value], moved[cell.is_written]
            store = replace(cell.store, value=last(cell.value))
            found.append(If(last(cell.is_written), [store], []) if cell in self._masked else store)
        pairs = [(x, last(x)) for x in moved]
        return [*found, Move(pairs)]

    def _placed(self, dim: Dim) -> Dim:
        return sizes.substitute(dim, self._indices)

    def _pace(self, dim: Dim) -> Dim | None:
        """By how much it grows from one trip to the next, if that is always the same."""
        symbols = sizes.symbols(dim)
        is_curved = any(self.counter in x.symbols for x in sizes.calls(dim))
        if is_curved or not self._changed.isdisjoint(symbols - self._counters):
            return None
        pace = sizes.substitute(dim, {self.counter: self.counter.size + 1}) - dim
        return None if self.counter in sizes.symbols(pace) else pace

    def _has_lanes(self, node: Node) -> bool:
        if isinstance(node.op, SizeValue):
            return self._pace(self._placed(node.op.dim)) is not None
        is_outer = node not in self._own and node not in self._changed
        return node in self._known or (is_outer and fits_a_lane(node.dtype))

    def _cell(self, buffer: Buffer, layout: Layout) -> _Cell | bool:
        """For an element that the loop may write. Otherwise whether nothing writes it."""
        memories, address = self._aliases.of(buffer), self._placed(layout.address)
        stores = [x for x in self._stores if not memories.isdisjoint(self._aliases.of(x.buffer))]
        if not stores:
            return True
        pace, dtype = self._pace(address), layout.dtype
        gaps = [self._placed(x.layout.address) - address for x in stores]
        near = [gap for gap in gaps if isinstance(gap, int) and gap % dtype.size == 0]
        is_still = self._counters.isdisjoint(sizes.symbols(address)) and address not in self._lost
        is_whole = len(near) == len(gaps) and all(x.layout.dtype is dtype for x in stores)
        if not (is_whole and is_still and pace):
            return False
        if address not in self._cells:
            own = replace(layout, address=address)
            value, is_written = (Node(Variable(), (), x) for x in (dtype, BOOL))
            self._cells[address] = _Cell(replace(stores[0], layout=own), value, is_written)
            self.facts.append(sizes.magnitude(pace) - max(map(abs, near)) - dtype.size)
            self._ahead += Let(value, own, buffer), Move([(is_written, _NONE)])
            self._known |= {value, is_written}
        return self._cells[address]

    def _add(self, item: Let | Move) -> Node:
        self._block_at_hand.append(item)
        nodes = [item.node] if isinstance(item, Let) else _moved([item])
        self._known.update(nodes)
        return nodes[0] if nodes else _NONE

    def _made(self, op: Primitive, *args: Node) -> Node:
        neutral, absorbing = (_ALL, _NONE) if op is _AND else (_NONE, _ALL)
        if op in (_AND, _OR) and (neutral in args or absorbing in args):
            return absorbing if absorbing in args else args[args[0] is neutral]
        if op is WHERE and args[0] is _ALL:
            return args[1]
        return self._add(Let(Node(op, args, args[-1].dtype)))

    def _runs_ahead(self, item: Scheduled) -> bool:
        """If so, it is added as lets, moves and loops."""
        match item:
            case Let(node) if not fits_a_lane(node.dtype):
                return False
            case Let(node, Layout() as part, Buffer(sources=None) as buffer):
                address = self._placed(part.address)
                if (pace := self._pace(address)) is None or not (cell := self._cell(buffer, part)):
                    return False
                self._add(Let(node, replace(part, address=address) if cell is True else cell.value))
                is_inner = not self._counters.isdisjoint(sizes.symbols(address))
                self._is_strided |= is_inner and pace not in (0, part.dtype.size)
            case Let(node, Node() as source) if self._has_lanes(source):
                self._add(item)
            case Let(node, None) if has_fast_vectors(node) and all(map(self._has_lanes, node.args)):
                self._add(item)
            case Store(buffer, layout, value) if self._has_lanes(value):
                cell = fits_a_lane(layout.dtype) and self._cell(buffer, layout)
                if isinstance(cell, bool):
                    return False
                self._masked.update([cell] * (self._mask is not _ALL))
                return self._runs_ahead(Move([(cell.value, value), (cell.is_written, _ALL)]))
            case Move(pairs, [], []) if all(self._has_lanes(x) for _, x in pairs):
                self._add(Move([(to, self._made(WHERE, self._mask, x, to)) for to, x in pairs]))
            case Index() | Fail() if item in self._settled:
                pass
            case Fail(Node() as condition) if self._has_lanes(condition):
                failed = self._made(_OR, self._failed, self._made(_AND, self._mask, condition))
                self._add(Move([(self._failed, failed)]))
                self.may_fail = True
            case If(condition, yes, no) if self._has_lanes(condition):
                tests = condition, self._made(INVERT, condition)
                masks, after = [self._made(_AND, self._mask, x) for x in tests], _NONE
                for self._mask, side in zip(masks, (yes, no), strict=True):
                    if not all(map(self._runs_ahead, side)):
                        return False
                    after = self._made(_OR, after, self._mask)
                self._mask = after
            case Jump(label):
                self._jumped[label] = self._made(_OR, self._jumped.get(label, _NONE), self._mask)
                self._mask = _NONE
            case Label():
                self._mask = self._made(_OR, self._mask, self._jumped.pop(item, _NONE))
            case Loop() if self._mask is _ALL:
                return self._loop_runs_ahead(item)
            case _:
                return False
        return True

    def _loop_runs_ahead(self, loop: Loop[Computation]) -> bool:
        outer, self._block_at_hand = self._block_at_hand, []
        for item in loop.body:
            if not self._runs_ahead(item):
                return False
            self._mask = self._mask if self._jumped else _ALL
        outer.append(loop.around(self._block_at_hand))
        self._block_at_hand = outer
        return not self._jumped

    @property
    def fewest_trips(self) -> int:
        return 16 if self._is_strided else 6

    def around(self, own: Variables, start: str, stop: str, trip: list[str]) -> list[str]:
        """The loop over these trips. If a check fails, it sets `stop` to where it has got."""
        lets = [x for x in walk(self._ahead) if isinstance(x, Let)]
        own.needs(x.node for x in lets if not x.source)
        nodes = dict.fromkeys([*(x.node for x in lets), *_moved(self._ahead)])
        width = expressions.widest([*nodes, *(x for node in nodes for x in node.args)])
        scope = Scope("lanes", "N", width)
        scope.names = {x: f"lanes{k}[w]" for k, x in enumerate(nodes)}
        body = [
            f"{scope.type(x.dtype)} lanes{k}[sizeof(vectors)]{{}};" for k, x in enumerate(nodes)
        ]
        body += self._block(self._ahead, own, scope, set(nodes), 0)
        head = "const auto nest = [&](i64 col, auto& vectors, auto count)"
        head += " __attribute__((always_inline)) -> int"
        # Loads from apart take as long for unused lanes, and each lane is a stream of its own.
        most, several = (32, 2) if self._is_strided else (64, _VECTORS)
        run = "if (const int status = nest(col, {}, {})) return status;"
        lines = [
            f"constexpr int N = (kVectorBytes < {most} ? kVectorBytes : {most}) / {width};",
            f"char one[1], several[{several} * N > 64 ? 1 : {several}];",
            *braced(head, [*body, "return 0;"]),
            ";",
            "i64 col = from;",
            "for (; col + N * i64(sizeof(several)) <= to; col += N * sizeof(several))",
            run.format("several", "Full{}"),
            "for (; col < to; col += N)",
            run.format("one", "int(smaller(to - col, N))"),
        ]
        if self.may_fail:
            verdicts = self.terms[self._verdict]
            lines += [
                "bool failed = false;",
                f"for (i64 k = 0; k < to - from; k++) failed |= {verdicts}[k];",
            ]
            lines += braced("if (OPS_UNLIKELY(failed))", [f"{stop} = from;", "break;"])
        return self.in_strips(own, start, stop, lines, trip)

    def _block(
        self, block: list[Scheduled], own: Variables, scope: Scope, held: set[Node], depth: int
    ) -> list[str]:
        lines, straight = list[str](), list[str]()

        def flush() -> None:
            first = f"{own.name(self.counter)} = col + w * N;"
            lines.extend(
                braced("OPS_EACH (w, sizeof(vectors))", [first, *straight]) * bool(straight)
            )
            straight.clear()

        for item in block:
            if isinstance(item, Loop):
                flush()
                trip = self._block(item.body, own, scope, held, depth + 1)
                lines += own.statement(partial(counted_trips, own, item, trip, f"_{depth}"))
            else:
                straight += own.statement(partial(self._statement, item, own, scope, held))
        flush()
        return lines

    def _statement(
        self, item: Scheduled, own: Variables, scope: Scope, held: set[Node]
    ) -> list[str]:
        def value(node: Node) -> str:
            if isinstance(node.op, SizeValue):
                pace = own.size(self._pace(dim := self._placed(node.op.dim)) or 0)
                lanes = f"positions<{scope.type(node.dtype)}>(0)"
                scope.names[node] = f"({lanes} * {pace} + {own.size(dim)})"
            elif node not in held and node.number is None:
                scope.names[node] = scalars.spread(scope, node.dtype, own.value(node))
            return scope[node]

        if isinstance(item, Move):
            news = [f"const auto new{k} = {value(x)};" for k, (_, x) in enumerate(item.scalars)]
            return [*news, *(f"{scope[to]} = new{k};" for k, (to, _) in enumerate(item.scalars))]
        assert isinstance(item, Let)
        node, source = item.node, item.source
        if isinstance(source, Layout):
            pace = self._pace(source.address) or 0
            apart = f"Strided<decltype(count)>{{{own.size(pace)}, count}}"
            count = "count" if pace == source.dtype.size else apart if pace else "One{}"
            address = f"(const char*){own.size(source.address)}"
            return [f"{scope[node]} = {scope.memory(node.dtype)}::load({address}, {count});"]
        for arg in () if source else node.args:
            value(arg)
        lines = [f"{scope[node]} = {value(source) if source else scope.expression(node)};"]
        if source and node in self.terms:
            to = f"(char*)({self.terms[node]} + col - from + w * N)"
            lines.append(scope.store(node, to, "Full{}"))
        return lines
