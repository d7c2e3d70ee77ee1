"""The variables that a graph's loop carries from trip to trip, and the memory that they may share.

A carried array stands in memory of its own, though eagerly it is its first value's, or whatever the
trip before left in the variable. A write that could tell the difference is refused.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from itertools import combinations
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure
from opsmith.frontend.staging import regions
from opsmith.frontend.staging.branches import NUMERIC
from opsmith.frontend.staging.phis import Mismatch, Number, is_same
from opsmith.frontend.tracing.lineage import is_cut_off
from opsmith.frontend.tracing.memory import Memory, Place
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.special_values import Extreme, Member
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.graph import Node
from opsmith.ir.procedure import Move


def _as_value(thing: Any) -> Value | None:
    if isinstance(thing, np.ndarray):
        return handed_over(lift(thing))  # type: ignore[no-any-return]
    is_plain = isinstance(thing, NUMERIC) and not isinstance(thing, Extreme | Member | Enum)
    return lift(thing) if is_plain else None


def _kind(x: Value) -> tuple[Any, ...]:
    place = x.place and (x.place.is_writable, x.place.memory.is_numpys)
    return x.type, x.ndim, x.weak, place


def kin(memory: Memory) -> set[Memory]:
    """It, and all that may be the same memory."""
    found = [memory]
    for own in found:
        found += {other for other, _ in own.doubts}.difference(found)
    return set(found)


class Leaf:
    """A variable, or an item of a tuple in one. It is carried once some trip changes it."""

    def __init__(self, name: str, first: Any) -> None:
        self.name, self.first, self.value = name, first, first
        self.seen: list[Value] = []  # its first value and later ones, if it is carried
        self.number: Number | None = None
        self.ends: set[Memory] = set()  # that it may be in after a trip

    @property
    def is_array(self) -> bool:
        return bool(self.seen and self.seen[0].place)

    def enter(self) -> tuple[Node, Node]:
        """Makes the value that a trip sees. Gives its parameter, and what that starts as."""
        first, self.ends = self.seen[0], set()
        if first.weak:
            self.number = Number(self.seen)
            self.value = self.number.value
        else:
            self.value = self._held(regions.parameter(first.node))
        return self.value.node, self.node_for(first)

    def _held(self, node: Node) -> Value:
        if not (place := self.seen[0].place):
            return Value(node)
        memory = Memory(node, is_numpys=place.memory.is_numpys, is_choice=True)
        memory.is_writable = place.is_writable
        return Value(node).at(Place(memory), node)

    def accepts(self, thing: Any) -> bool:
        """Whether the trip was traced for this new value. If not, the next attempt will be."""
        if not self.seen and is_same(self.first, thing):
            pair = () if thing is self.first else (self.first, thing)
            if not any(isinstance(x, Value) and is_cut_off(x) for x in pair):
                return True
        first, new = self.seen[0] if self.seen else _as_value(self.first), _as_value(thing)
        shapes = current().shapes
        if (
            first is None
            or new is None
            or _kind(first) != _kind(new)
            or not all(
                shapes.holds(a - b)
                for a, b in zip(first.last_node.shape, new.last_node.shape, strict=True)
            )
        ):
            raise Mismatch(
                located(
                    f"{self.name} is {self.first!r:.60} before a trip, and {thing!r:.60} after it. "
                    "It must be a number, an array or a tuple of them, of one dtype and shape"
                )
            )
        was_carried, self.seen = bool(self.seen), [*(self.seen or [first]), new]
        self.ends |= kin(new.place.memory) if new.place else set()
        return was_carried and (not self.number or Number(self.seen).kind == self.number.kind)

    def node_for(self, thing: Any) -> Node:
        if not self.number:
            return lift(thing).node
        self.number.assign(move := Move(), thing)
        return move.scalars[0][1]

    def leave(self, node: Node) -> None:
        self.value = (
            self.number.renamed({self.value.node: node}) if self.number else self._held(node)
        )


class Sharing:
    """Which memory the carried arrays may be in, at the start of any trip."""

    def __init__(self, leaves: Sequence[Leaf], oldest: int) -> None:
        """Memory from `oldest` on was made by a trip."""
        self.leaves = arrays = [x for x in leaves if x.is_array]
        self.own = {x: x.value.place.memory for x in arrays}
        # The memory from before the loop that each may be in, and those that may be in the same.
        self.outer = {x: kin(x.seen[0].placed().memory) for x in arrays}
        self.pairs = {(a, b) for a, b in combinations(arrays, 2) if self.outer[a] & self.outer[b]}
        while True:
            # Each array's memory after a trip, and the arrays whose memory before it that is.
            takes = {x: [y for y in arrays if self.own[y] in x.ends] for x in arrays}
            self.later = {
                x: {m for m in x.ends if m.serial < oldest}.difference(self.own.values()).union(
                    *(self.outer[y] for y in takes[x])
                )
                for x in arrays
            }
            pairs = {(a, b) for a, b in combinations(arrays, 2) if self._meet(a, b, takes)}
            if pairs <= self.pairs and all(self.later[x] <= self.outer[x] for x in arrays):
                break
            self.pairs |= pairs
            self.outer = {x: self.outer[x] | self.later[x] for x in arrays}
        self.later_pairs = pairs

    def _meet(self, a: Leaf, b: Leaf, takes: dict[Leaf, list[Leaf]]) -> bool:
        """Whether a trip may leave them in one memory."""
        given = (x.ends & self.outer[y] for x, z in ((a, b), (b, a)) for y in takes[z])
        handed = ({(x, y), (y, x)} & self.pairs for x in takes[a] for y in takes[b])
        return bool(a.ends & b.ends) or any(given) or any(handed)

    def outdated_by(self, written: Collection[Memory]) -> Iterator[Memory]:
        """The outer memory that these writes may reach through a carried array."""
        for leaf in self.leaves:
            is_written = self.own[leaf] in written
            is_shared = is_written and any(leaf in pair for pair in self.pairs)
            if is_shared or not self.outer[leaf].isdisjoint(written):
                raise NeedsProcedure(
                    located(
                        f"this loop writes to memory that {leaf.name} may share with another "
                        "array. Give it a copy"
                    )
                )
            for memory in self.outer[leaf] if is_written else ():
                memory.refuse_if_constant()
                yield memory

    def note_doubts(self, has_run: bool) -> None:
        """Once the leaves have their last values, for any write after the loop."""
        for leaf in self.leaves:
            memory = leaf.value.place.memory
            for other in (self.later if has_run else self.outer)[leaf]:
                if isinstance(current().path.contents.get(other, other.first), Node):
                    memory.may_be(other)
                    memory.argument = memory.argument or other.argument
        for a, b in self.later_pairs if has_run else self.pairs:
            a.value.place.memory.may_be(b.value.place.memory)
