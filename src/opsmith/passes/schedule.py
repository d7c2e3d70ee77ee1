"""Decides where each of a procedure's nodes is computed, and plans the kernels.

A scalar is computed where it was made. An array waits, and fuses into whatever uses it, unless a
write would change what it reads, or it would be computed more than once.
"""

import sys
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from opsmith import settings
from opsmith.ir import sizes
from opsmith.ir.graph import Node, ordered
from opsmith.ir.leaves import Captured
from opsmith.ir.orders import EagerOrders
from opsmith.ir.primitives import Primitive
from opsmith.ir.printing import printed
from opsmith.ir.procedure import (
    Allocate,
    Bind,
    Block,
    Buffer,
    If,
    Load,
    Loop,
    Procedure,
    PythonCall,
    RuntimeCall,
    Simple,
    Statement,
    Store,
    Subroutine,
    SubroutineCall,
    blocks_of,
    dims_of,
    operands_of,
    walk,
)
from opsmith.ir.sizes import Symbol
from opsmith.ir.structural import beneath
from opsmith.ir.verify import verify
from opsmith.passes.computes import (
    Aliases,
    Computation,
    Computes,
    Let,
    Memory,
    Scheduled,
    Target,
)
from opsmith.passes.if_conversion import convert_branches
from opsmith.passes.loop_sums import reorder_sums
from opsmith.passes.lower import verifies
from opsmith.passes.pairs import hoist_pairs
from opsmith.passes.parallel import can_fail, check_parallel


class _Spot(NamedTuple):
    position: int
    loops: tuple[Loop[Node], ...]  # round it


def _may_fail(node: Node) -> bool:
    """It must then run in its turn. A scatter's turn is the store that follows it."""
    return can_fail(node) and not node.op.overwrites  # type: ignore[attr-defined]


class _Scheduler:
    def __init__(self, procedure: Procedure[Node], target: Target) -> None:
        self.target, self.is_scalar = target, target.is_scalar
        self.aliases = Aliases(procedure.overlaps)
        self.paired = hoist_pairs(procedure, self._may_alias) if target.reaches_arrays else set()
        self.spots: dict[Statement, _Spot] = {}
        self.ends: dict[Loop[Node], int] = {}
        self.writes: dict[Memory, list[int]] = defaultdict(list)  # for each memory, where
        self.reads: dict[
            Node, frozenset[Memory]
        ] = {}  # the memories that an array is computed from
        self.written_by: dict[Subroutine | None, list[Memory]] = {}
        self._number(procedure.body, ())
        self.users: dict[Node, dict[Statement, int]] = defaultdict(
            dict
        )  # what computes it, and its batch
        self.kept: dict[Node, Buffer] = {}
        self.live: set[Statement] = set()
        self._choose()
        self.computes = Computes(self.kept, self.aliases, target)

    def _may_alias(self, load: Load, store: Store) -> bool:
        return not self.aliases.of(load.buffer).isdisjoint(self.aliases.of(store.buffer))

    def _number(self, block: Block, loops: tuple[Loop[Node], ...]) -> None:
        for item in block:
            self.spots[item] = _Spot(len(self.spots), loops)
            if isinstance(item, SubroutineCall):
                for memory in self.written_by.get(item.subroutine, ()):
                    self.writes[memory].append(self.spots[item].position)
            elif isinstance(item, Store | PythonCall):
                # A trial may miss a write that depends on the data.
                parts = item.operands if isinstance(item, PythonCall) else [(item.buffer,)]
                parts = [] if isinstance(item, RuntimeCall) and not item.writes else parts
                for memory in {
                    m for x in parts if isinstance(x, tuple) for m in self.aliases.of(x[0])
                }:
                    self.writes[memory].append(self.spots[item].position)
            elif isinstance(item, Node):
                own = self.aliases.of(item.op.buffer) if isinstance(item.op, Load) else frozenset()
                arrays = (self.reads.get(x, ()) for x in item.args if not self.is_scalar(x))
                self.reads[item] = own.union(*arrays)
            for inner in blocks_of(item):
                self._number(inner, (*loops, item) if isinstance(item, Loop) else loops)
            if isinstance(item, Loop):
                self.ends[item] = len(self.spots)
                if item.subroutine:
                    self._note_subroutine(item)

    def _note_subroutine(self, loop: Loop[Node]) -> None:
        """Only now is it known what the calls inside it write."""
        start = self.spots[loop].position
        calls = [self.spots[x].position for x in walk(loop.body) if isinstance(x, SubroutineCall)]
        written = [x for x, positions in self.writes.items() if positions and positions[-1] > start]
        self.written_by[loop.subroutine] = written
        for memory in written:
            self.writes[memory] = sorted((*self.writes[memory], *calls))

    def _is_written(self, memories: frozenset[Memory], node: Node, user: Statement) -> bool:
        """Whether one of them may change between a node's making and that use of it."""
        (start, loops), (end, around) = self.spots[node], self.spots[user]
        end = next((self.ends[loop] for loop in around if loop not in loops), end)
        found = (self.writes[memory] for memory in memories)
        return any(bisect_left(own, start) < bisect_left(own, end) for own in found)

    def _must_keep(self, node: Node, is_indexed: bool) -> bool:
        users = self.users[node]
        if _may_fail(node) or any(self._is_written(self.reads[node], node, user) for user in users):
            return True
        if node in self.paired:
            return True
        if node.op.aliases or not node.args:
            return any(self._is_repeated_into(node, user) for user in users)
        repeats = any(set(self.spots[x].loops) - set(self.spots[node].loops) for x in users)
        return is_indexed or repeats or len(set(users.values())) > 1

    def _is_repeated_into(self, view: Node, user: Statement) -> bool:
        """A row that is broadcast over its own matrix costs less to copy than the matrix does."""
        if not isinstance(user, Store) or self.reads[view].isdisjoint(self.aliases.of(user.buffer)):
            return False
        own, whole = (sum(n != 1 for n in x.shape) for x in (view, user.layout))
        return own < whole

    def _choose(self) -> None:
        """Goes from the end, so that each node's users are known. Kernels of one batch can fuse."""
        symbols: set[Symbol] = set()
        batch = 0
        for item in reversed(self.spots):
            if isinstance(item, Node) and not self.users[item] and not _may_fail(item):
                continue
            if (isinstance(item, Bind) and item.symbol not in symbols) or (
                isinstance(item, Allocate) and not item.buffer
            ):
                continue
            self.live.add(item)
            symbols.update(*map(sizes.symbols, dims_of(item)))
            if not isinstance(item, Node):
                batch += not isinstance(item, Allocate)
                for node in operands_of(item):
                    self.users[node][item] = batch
                batch += not isinstance(item, Allocate)
                continue
            users = self.users[item]
            if self.is_scalar(item):
                is_after_kernel = self._is_let(item) and not all(map(self._is_ready, item.args))
                batch += is_after_kernel
                users = {item: batch}
            elif self._must_keep(item, any(map(self._is_element, users))):
                self.kept[item] = self._home(item)
                users = {item: batch}
            for arg in item.args:
                self.users[arg].update(users)

    def _is_let(self, node: Node) -> bool:
        return node.op.aliases or isinstance(node.op, Primitive) or not node.args

    def _is_ready(self, node: Node) -> bool:
        return self._is_let(node) if self.is_scalar(node) else not beneath(node).args

    def _is_element(self, user: Statement) -> bool:
        return isinstance(user, Node) and user.op.aliases and self.is_scalar(user)

    def _home(self, node: Node) -> Buffer:
        """The buffer that it is to go to anyway, if nothing writes to that too soon."""
        users, loops = self.users[node], self.spots[node].loops
        for user in users:
            if isinstance(user, Allocate) and user.buffer and user.value is node:
                memories = self.aliases.of(user.buffer)
                is_fresh = self.spots[user].loops == loops
                if is_fresh and not any(self._is_written(memories, node, x) for x in users):
                    self.live.remove(user)
                    return user.buffer
        return Buffer.holding(node, EagerOrders() if self.target.reaches_arrays else None)

    def _let(self, node: Node) -> Let | None:
        """None if it takes a kernel."""
        if not self._is_let(node):
            return None
        if isinstance(node.op, Primitive):
            return Let(node)
        *steps, source = ordered([node], lambda x: x.op.aliases and x not in self.kept)[::-1]
        if scalar := next((x for x in (*steps, source)[1:] if self.is_scalar(x)), None):
            return Let(node, scalar)
        if (layout := self.computes.layout_of(source)) is None:
            return None
        for step in reversed(steps):
            layout, gaps = layout.through(step.op)
            if gaps != 0:
                return None
        return Let(node, layout, self.computes.buffer_of(source))

    def emit(self, block: Block) -> list[Scheduled]:
        done: list[Scheduled] = []
        computes = self.computes
        for item in filter(self.live.__contains__, block):
            if isinstance(item, Allocate):
                assert item.buffer
                done += computes.allocate(item.buffer, item.value)
            elif not isinstance(item, Node):
                done += computes.flush()
                done += self._statement(item)
            elif item in self.kept:
                done += computes.allocate(self.kept[item], item)
            elif self.is_scalar(item) and (item.args or isinstance(item.op, Load | Captured)):
                let = self._let(item)
                done += [*computes.finish_for(item), let] if let else computes.scalar(item)
        return done + computes.flush()

    def _statement(self, item: Simple | If[Node] | Loop[Node]) -> list[Scheduled]:
        if isinstance(item, If):
            return [If(item.condition, self.emit(item.yes), self.emit(item.no))]
        if isinstance(item, Loop):
            outer, self.computes.repeats = self.computes.repeats, True
            body, self.computes.repeats = self.emit(item.body), outer
            return [item.around(body)]
        reaches = self.target.reaches_arrays or any(x.is_parallel for x in self.spots[item].loops)
        if isinstance(item, Store) and not (reaches and self.is_scalar(item.value)):
            return [self.computes.store(item)]
        return [item]


def checked(procedure: Procedure[Node]) -> Procedure[Node]:
    if settings.debug():
        print(printed(procedure), file=sys.stderr)
    if verifies():
        verify(procedure)
    return procedure


def scheduled_for(target: Target, procedure: Procedure[Node]) -> Procedure[Computation]:
    scheduler = _Scheduler(procedure, target)
    body, constants = scheduler.emit(procedure.body), scheduler.computes.constants
    return Procedure(procedure.operands, body, procedure.guards, procedure.overlaps, constants)


def schedule(procedure: Procedure[Node]) -> Procedure[Computation]:
    """For a CPU."""
    procedure = checked(convert_branches(reorder_sums(procedure)))
    check_parallel(procedure, procedure.body)
    return scheduled_for(Target(), procedure)


def written_operands(procedure: Procedure[Node]) -> set[int]:
    aliases = Aliases(procedure.overlaps)
    items = list(walk(procedure.body))
    buffers = [item.buffer for item in items if isinstance(item, Store)]
    buffers += (x for item in items if isinstance(item, PythonCall) for x in item.written)
    groups = {memory for buffer in buffers for memory in aliases.of(buffer)}
    return {k for k, group in enumerate(procedure.overlaps) if group in groups}
