"""Plans a branch or a loop: a plan for each region, and memory for what a loop carries.

A carried array is never copied from one trip to the next. Those that hand their memory on to each
other, as in `old, new = new, f(old, new)`, form a ring buffer, which turns by one place each trip.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, cast

from opsmith.errors import InvalidValueError
from opsmith.ir import sizes
from opsmith.ir.ceilings import ceiling
from opsmith.ir.dtypes import BOOL, UINT8
from opsmith.ir.graph import Graph, Node
from opsmith.ir.layouts import Layout
from opsmith.ir.regions import Cond, Loop
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.coalesce import address_symbol, coalesce, moved
from opsmith.passes.invariant_stores import InvariantStores
from opsmith.passes.kernels import Standalone
from opsmith.passes.memory import aligned, plan_workspace
from opsmith.passes.plan import Nested, Plan, Planner, Step
from opsmith.passes.regions import hoist_invariants, read_before_overwriting

Lower = Callable[[Graph, Sequence[Layout]], Plan]  # takes the layouts of the inputs and outputs


def with_fixed_memory(plan: Plan) -> Plan:
    """For a target that cannot allocate: each temporary gets the most that it may need."""
    temporaries = {}
    for symbol, size in plan.temporaries.items():
        if (most := ceiling(size, plan.running)) is None:
            users = (x for x in plan.steps if any(symbol.size == y.address for y in x.writes))
            place = next((f"{line}: " for step in users for line in step.lines), "")
            raise InvalidValueError(
                f"{place}a size depends on the data and has no bound, but a microcontroller's "
                "library cannot allocate. Give it one, as torch._check(n <= 100) does"
            )
        temporaries[symbol] = sizes.positive_part(most) if most != size else size
    return replace(plan, temporaries=temporaries)


def _fresh(node: Node) -> Layout:
    return Layout.dense(Symbol("carried").size, node.shape, node.dtype)


class _Ring(NamedTuple):
    """Buffers of one size. After a trip, each member has the one that the member before it had.
    None is a spare buffer, in which the trip computes the member after it.

    One that `keeps` its past never wraps round, so its buffers are a stack of each member's values.
    """

    members: list[int | None]
    bytes: Dim
    keeps: bool = False

    def offset(self, position: int, trips: Dim) -> Dim:
        count = len(self.members)
        if self.keeps:
            return (trips + count - 1 - position) * self.bytes
        turn = trips + (count - position) % count
        return (turn - count * sizes.floordiv(turn, count)) * aligned(self.bytes)

    def size(self, trips: Dim) -> Dim:
        return self.offset(0, trips) if self.keeps else len(self.members) * aligned(self.bytes)


def _rings(state: Sequence[Layout], sources: Mapping[int, int], stacked: Set[int]) -> list[_Ring]:
    """`sources` says whose buffer each new value is left in, if it needs none of its own."""
    takers, rings, seen = {old: new for new, old in sources.items()}, [], set[int]()
    for first in sorted(range(len(state)), key=sources.__contains__):
        members: list[int | None] = [] if first in sources else [None]
        k: int | None = first
        while k is not None and k not in seen:
            seen.add(k)
            members.append(k)
            k = takers.get(k)
        keeps = first not in sources and not stacked.isdisjoint(members)
        rings += [_Ring(members, state[first].bytes, keeps)] * bool(members)
    return rings


class _ControlPlanner:
    def __init__(self, planner: Planner, node: Node, lower: Lower, is_bare: bool) -> None:
        self.planner, self.node, self.lower, self.is_bare = planner, node, lower, is_bare
        self.reads: dict[Symbol, Layout] = {}
        self.writes: dict[Symbol, Layout] = {}
        self.results = planner.results[node]

    def _port(self, layout: Layout, is_written: bool = False) -> Layout:
        """An array of the outer plan, as an inner one sees it."""
        (self.writes if is_written else self.reads)[symbol := Symbol("port")] = layout
        return replace(layout, address=symbol.size)

    def _operands(self, nodes: Sequence[Node]) -> list[Layout]:
        return [self._port(self.planner.layout(node)) for node in nodes]

    def _result(self, index: int, like: Node) -> Layout:
        if index in self.results:
            return self.planner.layout(self.results[index])
        return self.planner.temporary(like.shape, like.dtype)

    def _bytes(self, count: Dim) -> Dim:
        """The address of memory that lasts while the step runs."""
        return self._port(self.planner.temporary((count,), UINT8), True).address

    def _finish(self, plans: Sequence[Plan], nested: Nested) -> Step:
        """Its regions run one at a time, so they share a workspace."""
        plans = [with_fixed_memory(plan) if self.is_bare else plan for plan in plans]
        most = reduce(sizes.largest, (sum(plan_workspace(plan)[0]) for plan in plans))
        workspace, node = self._bytes(most), self.node
        assert isinstance(node.op, Cond | Loop)
        ports = (*self.reads, *self.writes)
        return Step(
            node.op.name,
            Standalone(node.op, ()),
            (),
            tuple(self.reads.values()),
            tuple(self.writes.values()),
            lines=(node.location,) if node.location else (),
            whole=len(self.reads),
            nested=nested._replace(plans=tuple(plans), ports=ports, workspace=workspace),
        )

    def _test(self) -> Dim | bool:
        test = self.node.args[0]
        return bool(test.number) if test.number is not None else self._operands([test])[0].address

    def cond(self, op: Cond) -> Step:
        test, inputs = self._test(), self._operands(self.node.args[1:])
        outputs = [self._port(self._result(k, x), True) for k, x in enumerate(op.results())]
        plans = [coalesce(self.lower(x.graph, [*inputs, *outputs]))[0] for x in op.regions]
        return self._finish(plans, Nested(test))

    def loop(self, op: Loop) -> Step:
        count, planner = op.body.carried, self.planner
        test, invariants = self._test(), self._operands(self.node.args[1 + count :])
        prologue, body = hoist_invariants(op)
        hoisted = [self._port(planner.temporary(x.shape, x.dtype), True) for x in prologue.outputs]
        before = coalesce(self.lower(prologue, [*invariants, *hoisted]))[0]

        goes_on, *following = body.outputs[: 1 + count]
        state = {node: k for k, node in enumerate(body.inputs[:count])}
        old, new = (list(map(_fresh, state)) for _ in range(2))
        takers = {state[x]: k for k, x in enumerate(following) if x in state}
        sources = {k: source for source, k in takers.items()}
        fresh = [k for k in range(count) if k not in sources]
        stacks = dict(enumerate(body.outputs[1 + count :], count))
        # A stack of a carried value is the memory that held it. This has the result for each.
        pasts = {
            state[x]: k
            for k, x in stacks.items()
            if x in state and self.results.get(k) not in planner.fusion.direct
        }
        keeping = {k for x in _rings(old, sources, pasts.keys()) if x.keeps for k in x.members}
        pasts = {k: result for k, result in pasts.items() if k in keeping}

        outputs, homes = [(following[k], new[k]) for k in fresh], dict[Symbol, Dim]()
        for k in sorted(stacks.keys() - pasts.values()):
            stack, row = self._port(self._result(k, op.results()[k]), True), _fresh(stacks[k])
            homes[address_symbol(row)] = stack.address + op.counter.size * row.bytes
            outputs.append((stacks[k], row))
        again: Dim | bool = bool(goes_on.number)
        if goes_on.number is None:
            outputs.append((goes_on, flag := self._port(planner.temporary((), BOOL), True)))
            again = flag.address
        body = read_before_overwriting(replace(body, outputs=tuple(x for x, _ in outputs)))
        plan, kept = coalesce(
            self.lower(body, [*old, *invariants, *hoisted, *(x for _, x in outputs)]),
            [x for k, x in enumerate(old) if k not in takers and k not in keeping],
            [new[k] for k in fresh if k not in keeping],
            [new[k] for k in fresh if k in keeping],
        )
        for k in (k for k in fresh if address_symbol(new[k]) in kept):
            sources[k] = list(map(address_symbol, old)).index(kept[address_symbol(new[k])])

        trips, stores = Symbol("trips", 0), InvariantStores(plan, op.counter, old)
        stores.hoist(before, self._bytes)
        for ring in _rings(old, sources, pasts.keys()):
            block = self._memory_for(op, ring, old, trips, pasts)
            # The spare buffer is the new value of the member after it.
            members = [
                address_symbol(old[member] if member is not None else new[cast(int, after)])
                for member, after in pairwise([*ring.members, None])
            ]
            for position, own in enumerate(members):
                homes[own] = block + ring.offset(position, op.counter.size)
            if ring.members[0] is None and not ring.keeps:
                stores.fill_once(members[0], members[1:])
        last = None if op.count is None else op.count - 1
        running = {op.counter: last, **plan.running}
        plan = replace(plan, steps=moved(plan.steps, homes), running=running)
        return self._finish([before, plan], Nested(test, again, trips))

    def _memory_for(
        self,
        op: Loop,
        ring: _Ring,
        state: Sequence[Layout],
        trips: Symbol,
        pasts: Mapping[int, int],
    ) -> Dim:
        """Fills it with the first values, and says where the last ones will be."""
        planner, node = self.planner, self.node
        members = {k: position for position, k in enumerate(ring.members) if k is not None}
        if len(ring.members) == 1:  # it stays in one place, which may be an output
            (k,) = members
            block = self._result(k, node.args[1 + k])
        else:
            block = planner.temporary((ring.size(op.count or 0),), UINT8)
        for k, position in members.items():
            first, last = (
                replace(state[k], address=block.address + ring.offset(position, x))
                for x in (0, trips.size)
            )
            source = planner.layout(node.args[1 + k])
            planner.copy("start", source, first, node, "the loop changes a copy of its operand")
            if len(ring.members) > 1 and k in self.results:
                planner.leave(self.results[k], last)
            if stack := self.results.get(pasts.get(k, -1)):
                planner.leave(stack, Layout.dense(first.address, stack.shape, stack.dtype))
        self._port(block)
        return self._port(block, True).address


def plan_control(lower: Lower, is_bare: bool, planner: Planner, node: Node) -> Step:
    own = _ControlPlanner(planner, node, lower, is_bare)
    if isinstance(node.op, Cond):
        return own.cond(node.op)
    assert isinstance(node.op, Loop)
    return own.loop(node.op)
