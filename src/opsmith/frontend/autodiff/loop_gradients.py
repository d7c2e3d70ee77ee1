"""Reverse-mode differentiation of a loop, with checkpoints.

A loop of T trips runs in segments of about sqrt(T), and keeps its carried values from the start of
each. The backward pass takes the segments from the last. It runs one again, stacks the residuals of
its trips, and goes back through them. So it holds about 2 sqrt(T) states, and runs forward twice.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.autodiff.gradients import (
    Cotangent,
    accumulated,
    active_nodes,
    differentiable_inputs,
    needs_gradient,
    uses_of_results,
)
from opsmith.frontend.staging import regions
from opsmith.frontend.staging.regions import Body, Nodes, Trips, parameter, replayed, row, scan
from opsmith.frontend.tracing.conversion import astype, convert
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, constant, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT64, INT64
from opsmith.ir.graph import Marker, Node, Override, ordered
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Slice, beneath


def _trip_count(loop: Trips) -> Dim:
    """One that may end early runs once to be counted."""
    if loop.count is not None and loop.begins.number and loop.body.outputs[0].number:
        return loop.count
    zero = constant(0, INT64).node
    following = regions.traced(lambda: [lift(from_dim(loop.counter.size + 1)).node]).outputs
    counting = replace(
        loop,
        starts=[*loop.starts, zero],
        parameters=[*loop.parameters, parameter(zero)],
        body=replace(loop.body, outputs=loop.body.outputs + following),
    )
    return regions.size_of(Value(counting.results()[-1]), "trips", 0)


def _segment_length(trips: Dim) -> Dim:
    if isinstance(trips, int):
        return math.isqrt(trips) + 1
    root = astype(fn.sqrt(astype(from_dim(trips), FLOAT64)), INT64)
    return regions.size_of(root, "root", 0) + 1


def _outer_nodes(loop: Trips) -> list[Node]:
    """Those that the gradient of a trip may reach, other than its parameters."""
    found, seen, pending = [], set(loop.parameters), list(loop.body.outputs)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if regions.is_inner(node):
                pending += differentiable_inputs(node)
            elif node.dtype.kind in "fc":
                found.append(node)
    return found


def _closure(first: Iterable[int], edges: Sequence[set[int]]) -> set[int]:
    found = list(first)
    for k in found:
        found += edges[k].difference(found)
    return set(found)


def _masked(g: Value, is_used: Value, use: Value | None) -> Cotangent:
    """What a loop never used may have no derivative, so it gets nothing, rather than zeros."""
    return Cotangent(g, None if is_used.node.number else is_used, use)


class _Checkpointed:
    def __init__(self, loop: Trips) -> None:
        self.loop, self.following = loop, loop.body.outputs[1:]
        self.outer, self.reached = _outer_nodes(loop), Value(current().is_reached())
        self.trips = _trip_count(loop)
        self.length = _segment_length(self.trips)
        self.segments = sizes.floordiv(self.trips + self.length - 1, self.length)
        found = scan(self.segments, loop.starts, lambda s, state: [*self._run(s, state), *state])
        self.last, self.checkpoints = found[: len(loop.starts)], found[len(loop.starts) :]

    def _length_of(self, segment: Dim) -> Dim:
        return sizes.largest(-sizes.largest(-self.length, segment * self.length - self.trips), 0)

    def _trip(self, body: Body, number: Dim, given: dict[Node, Node]) -> list[Node]:
        regions.bind(self.loop.counter, lift(from_dim(number)).node)
        return replayed(body, given)

    def _run(self, segment: Dim, state: Nodes, residuals: Nodes = ()) -> list[Node]:
        """The state after a segment, and then the residuals of its trips."""
        body = replace(self.loop.body, outputs=(*self.following, *residuals))

        def trip(k: Dim, state: Nodes) -> Nodes:
            given = dict(zip(self.loop.parameters, state, strict=True))
            return self._trip(body, segment * self.length + k, given)

        return scan(self._length_of(segment), state, trip)

    def _residuals(self, backward: Body, cotangents: Nodes) -> list[Node]:
        """What a backward trip needs of the state: whole values, or only some rows of them."""
        state, nodes = set(self.loop.parameters), ordered(backward.roots)
        forward, linear = set(state), set(cotangents)
        for node in nodes:
            for own in (forward, linear):
                own.update([node] * (not own.isdisjoint(node.args)))

        def is_kept(node: Node) -> bool:
            is_part = isinstance(node.op, Slice) and node.squeezed_rank < node.args[0].squeezed_rank
            is_fixed = is_part and not any(map(regions.is_running, node.shape))
            return node in state or (is_fixed and node in forward and node not in linear)

        return list(filter(is_kept, ordered(backward.roots, lambda x: not is_kept(x))))

    def gradients(self, *given: Value) -> list[Cotangent | None]:
        """Takes the cotangents of the last state. Gives those of the first, and of `outer`."""
        loop, uses = self.loop, uses_of_results()
        wanted = [x for x in self.outer if needs_gradient(Value(x))]

        def reached(nodes: Nodes) -> set[int]:
            active = active_nodes(nodes, stops=self.outer)
            return {k for k, x in enumerate(self.following) if x in active}

        # Which carried values depend on what needs a gradient, and which the results depend on.
        feeds = [reached([x] if x.dtype.kind in "fc" else []) for x in loop.parameters]
        needs = [{j for j, own in enumerate(feeds) if k in own} for k in range(len(feeds))]
        seeded = {k for k, x in enumerate(loop.starts) if needs_gradient(Value(x))}
        active = _closure(seeded | reached(wanted), feeds)
        used = {k for k in active if beneath(given[k].node).number != 0}
        carried = sorted(active & _closure(used, needs))
        # A value that some trip computes for nothing passes no gradient on, even if its derivative
        # is infinite there. So it has a flag, unless every trip's is used.
        steady = set(used)
        while dropped := {k for k in steady if steady.isdisjoint(feeds[k])}:
            steady -= dropped
        flagged = [k for k in carried if k not in steady]
        starts = [
            *(convert(given[k], loop.starts[k].dtype) for k in carried),
            *(fn.zeros_like(Value(x)).node for x in wanted),
        ]
        count = len(starts)
        if uses:
            starts += [*(uses[k].node for k in carried), *[regions.known(False)] * len(wanted)]
        starts += (regions.known(k in used) for k in flagged)
        state = list(map(parameter, starts))

        def backward_trip() -> list[Node]:
            flags = dict(zip(flagged, map(Value, state[len(state) - len(flagged) :]), strict=True))
            targets = [*(self.following[k] for k in carried), *wanted]
            masks = [
                None if self.following[k] in loop.parameters else flags.get(k) for k in carried
            ] + [None] * len(wanted)
            own_uses = map(Value, state[count:]) if uses else [None] * count
            seeds = zip(targets, map(Cotangent, map(Value, state), masks, own_uses), strict=True)
            sources = [*(loop.parameters[k] for k in carried), *wanted]
            found, new_uses = accumulated(seeds, sources, self.outer)
            found += new_uses if uses else ()
            for k in flagged:
                feeding = (flags.get(j, lift(True)) for j in carried if j in feeds[k])
                found.append(reduce(fn.logical_or, feeding, lift(False)).node)
            return found

        with regions.reopened(loop.body):
            own = regions.traced(backward_trip)
        backward = replace(
            own,
            bindings=loop.body.bindings + own.bindings,
            requirements=loop.body.requirements + own.requirements,
            checks=(),
        )
        found = list(map(Value, self._backward(backward, state, starts)))
        flags = dict(zip(flagged, found[len(found) - len(flagged) :], strict=True))
        masks = [self.reached & flags[k] if k in flags else self.reached for k in carried]
        masks += [lift(from_dim(self.trips) > 0)] * len(wanted)
        every = list(map(_masked, found, masks, found[count:] if uses else [None] * count))
        firsts = dict(zip(carried, every, strict=False))
        others = dict(zip(wanted, every[len(carried) :], strict=True))
        return [*map(firsts.get, range(len(loop.starts))), *map(others.get, self.outer)]

    def _backward(self, backward: Body, parameters: Nodes, starts: Nodes) -> list[Node]:
        residuals = self._residuals(backward, parameters)

        def segment(done: Dim, cotangents: Nodes) -> Nodes:
            number = self.segments - 1 - done
            first, length = [row(x, number) for x in self.checkpoints], self._length_of(number)
            stacks = self._run(number, first, residuals)[len(first) :]

            def trip(done: Dim, cotangents: Nodes) -> Nodes:
                k = length - 1 - done
                given = {x: row(stack, k) for x, stack in zip(residuals, stacks, strict=True)}
                given.update(zip(parameters, cotangents, strict=True))
                return self._trip(backward, number * self.length + k, given)

            return scan(length, cotangents, trip)

        return scan(self.segments, starts, segment)


def last_state(loop: Trips) -> list[Node]:
    """The results of a loop that stacks nothing, with their gradient if one is wanted."""
    trace = current()
    if not trace.differentiating:
        return loop.results()
    own = _Checkpointed(loop)
    # Even under `no_grad`, whose markers are among the body's nodes.
    override = Override([*loop.starts, *own.outer], own.gradients, False)
    for k, node in enumerate(own.last):
        override.results.append(trace.emit(Marker(override, k), (node,), node.dtype))
    return [new if new.dtype.kind in "fc" else new.args[0] for new in override.results]
