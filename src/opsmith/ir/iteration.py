"""What one element can do beyond straight-line arithmetic: loop, and read a table."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from opsmith.ir.constants import Constant
from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import Elementwise


@dataclass(frozen=True, eq=False)
class Trip:
    """A loop's body. Its first inputs are the state, and the rest do not change. It gives whether
    to go on, and then the new state. Two that are written alike are equal."""

    graph: Graph

    @property
    def state(self) -> tuple[Node, ...]:
        return self.graph.inputs[: len(self.graph.outputs) - 1]

    @cached_property
    def _text(self) -> tuple[Any, ...]:
        places = {node: k for k, node in enumerate(self.graph.nodes())}
        nodes = tuple((x.op, x.dtype, *map(places.get, x.args)) for x in places)
        return nodes, *map(places.get, self.graph.outputs)

    @cached_property
    def _hash(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Trip) and self._text == other._text)

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Iterate(Elementwise):
    """One part of a loop's last state. The operands are whether it starts, and a trip's inputs."""

    trip: Trip = field(repr=False)
    part: int

    name = "iterate"
    arity = None
    cost = 100


@dataclass(frozen=True)
class Lookup(Elementwise):
    """The operand is an index that is in range."""

    table: Constant = field(repr=False)

    name = "lookup"
    arity = 1
    cost = 8


def with_trips(nodes: Iterable[Node]) -> list[Node]:
    """These nodes, and those of their loops."""
    found = list(nodes)
    trips: set[Trip] = set()
    for node in found:
        if isinstance(node.op, Iterate) and node.op.trip not in trips:
            trips.add(node.op.trip)
            found += node.op.trip.graph.nodes()
    return found
