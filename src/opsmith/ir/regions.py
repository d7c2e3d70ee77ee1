"""Branches, loops, and sizes that depend on the data.

A region is a graph inside an operation. It reads no node from outside: the operation's operands
are its inputs. Its sizes may use any symbol that is bound round it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any

from opsmith.ir import sizes
from opsmith.ir.graph import Graph, Node
from opsmith.ir.leaves import Input, SizeValue
from opsmith.ir.sizes import Atom, Call, Dim, Shape, Size, Symbol
from opsmith.ir.structural import Anchor, Array, Number, Pairs, Structural


@dataclass(frozen=True, eq=False)
class Region:
    """Two that are written alike are equal, whatever symbols they bind.

    A loop's body takes the `carried` values, and then the invariant ones. It gives whether to go
    on, and then the carried values for the next trip.
    """

    graph: Graph
    carried: int = 0
    counter: Symbol | None = None  # in a loop's body, the number of earlier trips

    @property
    def state(self) -> tuple[Node, ...]:
        return self.graph.inputs[: self.carried]

    @property
    def own_symbols(self) -> list[Symbol]:
        return [*filter(None, [self.counter]), *bound_symbols(self.graph)]

    @cached_property
    def free_symbols(self) -> frozenset[Symbol]:
        return used_symbols(self.graph).difference(self.own_symbols)

    def text(self, outer: Mapping[Atom, Any]) -> tuple[Any, ...]:
        """With a number for each symbol that it binds, or that `outer` has."""
        names: dict[Atom, Any] = {x: name for x, name in outer.items() if isinstance(x, Symbol)}
        names |= {x: k for k, x in enumerate(self.own_symbols, len(names))}
        graph = self.graph
        places = {node: k for k, node in enumerate(graph.nodes())}
        return (
            self.carried,
            tuple(_text((x.op, x.shape), names) for x in places),
            tuple((x.dtype, *map(places.get, x.args)) for x in places),
            tuple((check.kind, check.message) for check in graph.checks),
            tuple((_text(x.violation, names), x.kind, x.message) for x in graph.requirements),
            *map(places.get, graph.roots),
        )

    @cached_property
    def _text(self) -> tuple[Any, ...]:
        return self.text({})

    @cached_property
    def _hash(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Region) and self._text == other._text)

    def __hash__(self) -> int:
        return self._hash


class Control(Anchor):
    """It runs no kernel of its own. Its node has no value: each `Result` of it gives one."""

    arity: int | None = None

    def result_shape(self, *operands: Shape) -> Shape:
        return ()

    def results(self) -> list[Node]:
        """For each, a node with its dtype and shape."""
        return []

    def reference(self, number: Number, *operands: Array) -> Any:
        raise AssertionError("the interpreter runs it itself")

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        raise AssertionError("it has no value")


@dataclass(frozen=True)
class Bind(Control):
    """Gives a symbol the value of its operand, an int64. It is one of its graph's `bindings`."""

    symbol: Symbol
    limit: Dim | None = None  # that the value never exceeds

    name = "bind"
    arity = 1


@dataclass(frozen=True)
class Cond(Control):
    """Runs one region. Its operands are the predicate, and then the inputs of both."""

    yes: Region = field(repr=False)
    no: Region = field(repr=False)

    name = "cond"

    @property
    def regions(self) -> Sequence[Region]:
        return self.yes, self.no

    def results(self) -> list[Node]:
        return list(self.yes.graph.outputs)

    def agreements(self, *operands: Shape) -> Pairs:
        yes, no = self.yes.graph, self.no.graph
        yield from _paired([(), *_shapes(yes.inputs)], operands)
        yield from _paired([(), *_shapes(no.inputs)], operands)
        yield from _paired(_shapes(yes.outputs), _shapes(no.outputs))


@dataclass(frozen=True)
class Loop(Control):
    """Its operands are whether it starts, and then its body's inputs. It ends after `count` trips,
    or when its body says so. Its results are the last carried values.

    With a count and no other way to end it is a scan, and its body may give further values. Each
    is stacked along a new first axis, and those are results too.
    """

    body: Region = field(repr=False)
    count: Dim | None = None

    name = "loop"

    @property
    def regions(self) -> Sequence[Region]:
        return (self.body,)

    @property
    def counter(self) -> Symbol:
        assert self.body.counter
        return self.body.counter

    @property
    def stacked(self) -> tuple[Node, ...]:
        return self.body.graph.outputs[1 + self.body.carried :]

    def results(self) -> list[Node]:
        stacks = (Node(x.op, (), x.dtype, (self.count or 0, *x.shape)) for x in self.stacked)
        return [*self.body.state, *stacks]

    def agreements(self, *operands: Shape) -> Pairs:
        graph, state = self.body.graph, self.body.state
        yield from _paired([(), *_shapes(graph.inputs)], operands)
        yield from _paired([(), *_shapes(state)], _shapes(graph.outputs[: 1 + len(state)]))


@dataclass(frozen=True)
class Result(Structural):
    """One of the results of its operand, which is a `Cond` or a `Loop`."""

    index: int
    shape: Shape = field(repr=False)

    name = "result"
    is_rounded = True

    def result_shape(self, *operands: Shape) -> Shape:
        return self.shape

    def reference(self, number: Number, *operands: Any) -> Any:
        return operands[0][self.index]

    def derivative(self, m: Any, node: Node, k: int, g: Any) -> Any:
        # An override gives a loop's own gradient, so only a second one comes here.
        raise m.no_gradient(node, "the backward pass of a loop with a run-time bound")


def _shapes(nodes: Iterable[Node]) -> list[Shape]:
    return [node.shape for node in nodes]


def _paired(ours: Sequence[Shape], theirs: Sequence[Shape]) -> Iterator[tuple[Dim, Dim]]:
    for a, b in zip(ours, theirs, strict=True):
        yield from zip(a, b, strict=True)


def _parts(attribute: Any) -> tuple[Any, ...]:
    """Of an operation or an attribute that may hold sizes."""
    if isinstance(attribute, Structural | SizeValue | Input) and is_dataclass(attribute):
        return type(attribute), *(getattr(attribute, x.name) for x in fields(attribute))
    return attribute if isinstance(attribute, tuple) else ()


def _text(attribute: Any, names: dict[Atom, Any]) -> Any:
    match attribute:
        case Region():
            return attribute.text(names)
        case Symbol():
            return names.get(attribute, attribute)
        case Call(op, a, b):
            if attribute not in names:
                names[attribute] = op, _text(a, names), _text(b, names)
            return names[attribute]
        case Size():
            return frozenset(
                (frozenset(Counter(_text(x, names) for x in atoms).items()), factor)
                for atoms, factor in attribute.terms.items()
            )
    return tuple(_text(x, names) for x in parts) if (parts := _parts(attribute)) else attribute


def _symbols_in(attribute: Any) -> frozenset[Symbol]:
    if isinstance(attribute, Size):
        return sizes.symbols(attribute)
    if isinstance(attribute, Region):
        return attribute.free_symbols
    return frozenset().union(*map(_symbols_in, _parts(attribute)))


def symbols_of(node: Node) -> frozenset[Symbol]:
    """Those that must have values before it runs."""
    return _symbols_in((node.op, node.shape))


def used_symbols(graph: Graph) -> frozenset[Symbol]:
    required = (sizes.symbols(x.violation) for x in graph.requirements)
    return frozenset().union(*map(symbols_of, graph.nodes()), *required)


def bound_symbols(graph: Graph) -> dict[Symbol, Dim | None]:
    """Each with its limit."""
    return {x.op.symbol: x.op.limit for x in graph.bindings if isinstance(x.op, Bind)}


def with_regions(nodes: Iterable[Node]) -> list[Node]:
    """These nodes, and those of their regions."""
    found = list(nodes)
    seen: set[Region] = set()
    for node in found:
        for region in node.op.regions:
            found += () if region in seen else region.graph.nodes()
            seen.add(region)
    return found
