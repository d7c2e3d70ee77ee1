"""Loop fission: an innermost loop's costly terms run in vectors, a strip ahead of its trips.

for each strip of 64 trips
    for each vector of them: the terms that no trip can change, into arrays on the stack
    for each of them: the loop's own body, which looks those terms up

The body keeps its order, its branches and its errors. A term has no effect, so it may be computed
for a trip that skips it. Its bits are those of the scalar code, which is one lane of the same.
"""

from opsmith.backends.cpp import braced
from opsmith.backends.cpu import expressions, scalars
from opsmith.backends.cpu.bounds import SteadyIndices
from opsmith.backends.cpu.costs import carries_floats
from opsmith.backends.cpu.expressions import Scope
from opsmith.backends.cpu.variables import Variables
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import SizeValue
from opsmith.ir.primitives import WHERE, Primitive
from opsmith.ir.procedure import (
    Buffer,
    Fail,
    If,
    Index,
    Loop,
    Move,
    PythonCall,
    RuntimeCall,
    Store,
    targets_of,
    walk,
)
from opsmith.passes.computes import Aliases, Computation, Compute, Let

_STRIP = 64
_MOST_TERMS = 16
_SLOW = frozenset(("divide", "sqrt", WHERE.name))  # a select, for the branch that it would become


class Ahead:
    """Work that runs in vectors before a strip of a loop's trips, which look its results up."""

    counter: sizes.Symbol
    terms: dict[Node, str]  # each with the name of its array

    def looked_up(self, node: Node, own: Variables) -> str:
        return f"{self.terms[node]}[{own.name(self.counter)} - from]"

    def in_strips(
        self, own: Variables, start: str, stop: str, ahead: list[str], trip: list[str]
    ) -> list[str]:
        """`ahead` fills the terms' arrays for the trips between `from` and `to`."""
        i, terms = own.name(self.counter), self.terms.items()
        strip = [
            f"const i64 to = smaller({stop}, from + {_STRIP});",
            *(f"alignas(64) {scalars.type_of(x.dtype)} {name}[{_STRIP}];" for x, name in terms),
            *braced("", ahead),
            *braced(f"for ({i} = from; {i} < to; {i}++)", trip),
        ]
        return braced(f"for (i64 from = {start}; from < {stop}; from += {_STRIP})", strip)


class Fission(Ahead):
    """`steady` has the indices that are known to be in range for the trips at hand."""

    fewest_trips, may_fail = 4, False

    def __init__(self, loop: Loop[Computation], steady: SteadyIndices, aliases: Aliases) -> None:
        assert loop.counter
        self.counter, self._steady, self._aliases = loop.counter, steady, aliases
        self._items = items = list(walk(loop.body))
        self._changed = {to for x in (loop, *items) for to in targets_of(x)}
        self._moving = {loop.counter, *(x.symbol for x in steady.found)}
        self._own = {x.node for x in items if isinstance(x, Let)}
        self._lets: dict[Node, Let] = {}  # that can be computed ahead
        self.terms = {}
        if any(isinstance(x, Compute | PythonCall) and type(x) is not RuntimeCall for x in items):
            return
        found, is_scalar = self._find(), self._stays_scalar(loop)
        costly = {x for x, has_no_scalar_form in found.items() if has_no_scalar_form or is_scalar}
        inner = {arg for x in costly if x.dtype is not BOOL for arg in self._sources(x)}
        outer = {x for item in items for x in self._used_by(item)}
        terms = [x for x in self._lets if x in costly and x.dtype is not BOOL]
        terms = [x for x in terms if x in outer or x not in inner][:_MOST_TERMS]
        self.terms = {x: f"ahead{k}" for k, x in enumerate(terms)}

    def _sources(self, node: Node) -> tuple[Node, ...]:
        source = self._lets[node].source
        return (source,) if isinstance(source, Node) else () if source else node.args

    def _used_by(self, item: object) -> list[Node]:
        """For a statement that stays in the body."""
        match item:
            case Let(node, source) if node not in self._lets:
                return [source] if isinstance(source, Node) else list(node.args)
            case Store(value=value):
                return [value]
            case Move(pairs):
                return [value for _, value in pairs]
        return []

    def _stays_scalar(self, loop: Loop[Computation]) -> bool:
        """Whether the compiler is unlikely to vectorise the whole loop by itself."""
        settled = self._steady.settled
        return carries_floats(loop) or any(
            isinstance(x, Fail | Index | RuntimeCall) and x not in settled for x in self._items
        )

    def _find(self) -> dict[Node, bool]:
        """Gives those that need costly work, and whether some of that has no scalar form."""
        costly: dict[Node, bool] = {}
        varying: set[Node] = set()
        is_reached = has_sizes = True  # by every trip; and no size has had to be checked
        for item in self._items:
            is_reached &= not isinstance(item, If | Fail | Loop)
            has_sizes &= not isinstance(item, Fail) or isinstance(item.condition, Node)
            if not isinstance(item, Let) or not fits_a_lane(item.node.dtype):
                continue
            node, source = item.node, item.source
            if isinstance(source, Layout):
                # A variable that may point at any array may also point at none.
                is_there = item.buffer and (is_reached or item.buffer.sources is None)
                if has_sizes and is_there and self._is_steady(item, source):
                    self._lets[node] = item
                    varying.update([node] * self._moves(source.address))
                continue
            args = (source,) if source else node.args
            if not all(map(self._is_known, args)) or (not source and not has_fast_vectors(node)):
                continue
            self._lets[node] = item
            numbers = (x.op.dim for x in args if isinstance(x.op, SizeValue))
            if any(map(self._moves, numbers)) or not varying.isdisjoint(args):
                varying.add(node)
                in_a_lane = not source and not scalars.has_scalar_form(node)
                if in_a_lane or node.op.name in _SLOW or any(x in costly for x in args):
                    costly[node] = in_a_lane or any(costly.get(x, False) for x in args)
        return costly

    def _moves(self, dim: sizes.Dim) -> bool:
        return not self._moving.isdisjoint(sizes.symbols(dim))

    def _is_affine(self, dim: sizes.Dim) -> bool:
        """In the counter."""
        for atoms in sizes.terms(dim):
            others = [x for x in atoms if x not in self._moving]
            symbols = (symbol for x in others for symbol in sizes.symbols(x.size))
            if len(atoms) - len(others) > 1 or not self._changed.isdisjoint(symbols):
                return False
        return True

    def _is_known(self, node: Node) -> bool:
        if isinstance(node.op, SizeValue):
            return self._is_affine(node.op.dim)
        is_outer = node not in self._own and node not in self._changed
        return node in self._lets or (is_outer and fits_a_lane(node.dtype))

    def _is_steady(self, load: Let, layout: Layout) -> bool:
        """Whether no earlier trip, and nothing earlier in its own, writes that element."""
        assert load.buffer
        memories, is_after = self._aliases.of(load.buffer), False

        def is_shared(buffer: Buffer) -> bool:
            return not memories.isdisjoint(self._aliases.of(buffer))

        pace = sizes.terms(layout.address).get((self.counter,), 0)
        is_apart = abs(pace) >= layout.dtype.size and not self._moves(
            layout.address - pace * self.counter.size
        )
        for item in self._items:
            is_after |= item is load
            if isinstance(item, RuntimeCall) and any(map(is_shared, item.written)):
                return False
            if isinstance(item, Store) and is_shared(item.buffer):
                is_same = (item.layout.address, item.layout.dtype) == (layout.address, layout.dtype)
                if not (is_after and is_same and is_apart):
                    return False
        return self._is_affine(layout.address) and not self._is_nested(load)

    def _is_nested(self, load: Let) -> bool:
        return any(isinstance(x, Loop) and load in walk(x.body) for x in self._items)

    def around(self, own: Variables, start: str, stop: str, trip: list[str]) -> list[str]:
        """The loop over these trips."""
        ahead = own.statement(lambda: self._vectors(own))
        return self.in_strips(own, start, stop, ahead, trip)

    def _vectors(self, own: Variables) -> list[str]:
        needed = dict.fromkeys(self.terms)
        for node in (x for x in reversed(self._lets) if x in needed):
            needed |= dict.fromkeys(self._sources(node))
        lets = [x for x in self._lets if x in needed]
        own.needs(x for x in lets if not self._lets[x].source)
        width = expressions.widest(needed)
        scope, body, dims = Scope("lanes", "N", width), [], list[sizes.Dim]()

        def at(dim: sizes.Dim) -> tuple[str, str]:
            """Its value for this vector's first trip, and its step."""
            dims.append(dim)
            return f"first{len(dims)} + col * step{len(dims)}", f"step{len(dims)}"

        for node in (x for x in needed if x not in self._lets and x.number is None):
            if isinstance(node.op, SizeValue):
                first, step = at(node.op.dim)
                value = f"positions<{scope.type(node.dtype)}>(0) * {step} + ({first})"
            else:
                value = scalars.spread(scope, node.dtype, own.value(node))
            body.append(scope.define(node, value))
        for node in lets:
            if isinstance(source := self._lets[node].source, Layout):
                address, step = at(source.address)
                load = f"load_lanes<{scope.memory(node.dtype)}, {node.dtype.size}>"
                body.append(scope.define(node, f"{load}({address}, {step}, count)"))
            else:
                body.append(scope.define(node, scope[source] if source else None))
        body += (scope.store(x, f"(char*)({a} + col)", "Full{}") for x, a in self.terms.items())
        numbered = [(k, own.size(dim)) for k, dim in enumerate(dims, 1)]
        return [
            f"constexpr int N = kVectorBytes / {width};",
            *self._steady.at_trip(own, "from"),
            *(f"const i64 first{k} = {dim};" for k, dim in numbered),
            *self._steady.at_trip(own, "from + 1"),
            *(f"const i64 step{k} = {dim} - first{k};" for k, dim in numbered),
            *braced(
                "for (i64 col = 0; col < to - from; col += N)",
                ["const int count = smaller(to - from - col, N);", *body],
            ),
        ]


def fits_a_lane(dtype: DType) -> bool:
    return not dtype.is_half and dtype.kind != "c"


def has_fast_vectors(node: Node) -> bool:
    """No vector instruction divides integers."""
    is_by_lanes = node.dtype.is_integer and node.op.name in ("floor_divide", "remainder", "pow")
    return isinstance(node.op, Primitive) and node.op.header is not None and not is_by_lanes


def is_costly(item: Let) -> bool:
    is_slow = not scalars.has_scalar_form(item.node) if not item.source else False
    return item.node.dtype is not BOOL and (is_slow or item.node.op.name in ("divide", "sqrt"))
