"""Reverse-mode differentiation of the current trace. Its results are ordinary traced values.

A cotangent carries a mask of the elements that it is meant for. A branch that is not taken may
hold NaN, so its elements are selected away at the end, rather than multiplied by zero.

A walk may also find each node's use: whether eager autograd would reach it at all in this call.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from opsmith.errors import TraceError
from opsmith.frontend.array import convolution, indexing, resampling, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import convert, from_parts, parts
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, constant, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, FLOAT32, DType
from opsmith.ir.graph import Marker, Node, Override
from opsmith.ir.primitives import ADD, COMPLEX, IMAG, REAL, WHERE, Primitive
from opsmith.ir.regions import Control
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Slice, Structural, Take, resized


def gathered_back(g: Value, indices: Value, axis: int, shape: Shape) -> Value:
    """Adds each slice of `g` to zeros, where its index points."""
    # Sorting the indices costs as much as scattering a slice of about twelve elements.
    excess = sizes.positive_part(sizes.product(resized(shape, axis)) - 11)
    if not (resampling.has_sparse_product(g) and indices.ndim) or current().shapes.holds(excess):
        return writes.scattered(views.filled(shape, 0, g.type), indices, g, axis, ADD)
    # Each slice of the result gathers its own, so threads share the work and nothing is cleared.
    count = sizes.product(indices.node.shape)
    targets = indexing.checked_index(views.ravel(indices), from_dim(shape[axis]))
    g = views.reshape(g, resized(shape, axis, count))
    return resampling.sparse_product(g, axis, (shape[axis],), [(targets, fn.counted(count), 1)])


class _Tools:
    """The `m` of ir/structural.py: these, and every traced function."""

    value, size = Value, staticmethod(from_dim)
    apply, view = staticmethod(views.apply), staticmethod(views.view)
    updated, scattered = staticmethod(writes.updated), staticmethod(writes.scattered)
    convolved, correlated = (
        staticmethod(convolution.convolved),
        staticmethod(convolution.correlated),
    )
    transposed_weights = staticmethod(convolution.transposed_weights)
    sparse_product = staticmethod(resampling.sparse_product)
    taken_along = staticmethod(indexing.taken_along)
    scattered_along = staticmethod(writes.scattered_along)
    gathered_back = staticmethod(gathered_back)
    order = property(lambda _: current().differentiating)
    on_gpu = property(lambda _: current().on_gpu)

    def __getattr__(self, name: str) -> Any:
        return getattr(fn, name)

    def converted(self, x: Any, dtype: DType) -> Value:
        return Value(convert(lift(x), dtype))

    def no_gradient(self, node: Node, what: str) -> TraceError:
        return TraceError(
            f"{node.location}: {what} has no gradient; use ops.stop_gradient or defvjp"
        )

    def summed(self, x: Value, axes: Sequence[int]) -> Value:
        return fn.sum(x, tuple(axes), keepdims=True) if axes else x


_TOOLS = _Tools()


def _summed_to(g: Value, shape: Shape) -> Value:
    added = g.ndim - len(shape)
    g = _TOOLS.summed(g, [d for d in range(g.ndim) if d < added or shape[d - added] == 1])
    return views.view(g, range(added, g.ndim))


class Cotangent(NamedTuple):
    value: Value
    mask: Value | None = None
    use: Value | None = None  # from a rule that knows better than that its results are used

    def selected(self) -> Value:
        return self.value if self.mask is None else where(self.mask, self.value, 0)

    def through(self, linear: Callable[[Value], Value]) -> "Cotangent":
        """After a map that only moves and adds elements."""
        if self.mask is None:
            return Cotangent(linear(self.value))
        value = self.selected()
        counts = Value(current().expand(convert(self.mask, FLOAT32), value.node))
        return Cotangent(linear(value), linear(counts) != 0)


def _total(terms: Sequence[Cotangent]) -> Cotangent:
    if len(terms) == 1:
        return terms[0]
    masks = [term.mask for term in terms if term.mask is not None]
    if len(masks) == len(terms) and len({mask.node for mask in masks}) == 1:
        return Cotangent(reduce(fn.add, (term.value for term in terms)), masks[0])
    mask = reduce(fn.logical_or, masks) if len(masks) == len(terms) else None
    return Cotangent(reduce(fn.add, (term.selected() for term in terms)), mask)


class _Run(NamedTuple):
    """The cotangent of consecutive positions along one axis, in pieces."""

    axis: int
    start: Dim
    end: Dim
    pieces: tuple[Value, ...]

    @classmethod
    def of(cls, node: Node, g: Value) -> "_Run | None":
        whole, op = node.args[0].shape, node.op
        for axis in range(len(whole)) if isinstance(op, Slice) else ():
            assert isinstance(op, Slice)
            start, count = op.starts[axis], op.shape[axis]
            if count != whole[axis] and op == Slice.along(whole, axis, start, count):
                return cls(axis, start, start + count, (g,))
        return None

    def padded(self, whole: Node) -> Value:
        op = Slice.along(whole.shape, self.axis, self.start, self.end - self.start)
        g = views.concat(self.pieces, self.axis) if len(self.pieces) > 1 else self.pieces[0]
        if op.shape == whole.shape:
            return g
        return lift(op.derivative(_TOOLS, Node.of(op, (whole,), whole.dtype), 0, g))


def _joined(runs: list[_Run]) -> list[_Run]:
    """The parts of a split take one concat, where each would else be padded and added."""
    starts: dict[tuple[int, Dim], _Run] = {}
    joined = []
    for run in runs:
        if starts.setdefault((run.axis, run.start), run) is not run:
            joined.append(run)
    ends = {(run.axis, run.end) for run in starts.values()}
    for key in sorted(starts, key=ends.__contains__):  # those that nothing leads to come first
        if key in starts:
            run = starts.pop(key)
            while after := starts.pop((run.axis, run.end), None):
                run = run._replace(end=after.end, pieces=run.pieces + after.pieces)
            joined.append(run)
    return joined


def differentiable_inputs(node: Node) -> Sequence[Node]:
    return node.op.override.inputs if isinstance(node.op, Marker) else node.args


def active_nodes(sources: Iterable[Node], stops: Iterable[Node] = ()) -> set[Node]:
    """These, and the nodes whose gradient would reach one of them without passing `stops`."""
    active, stops = set(sources), set(stops)
    for node in current().nodes():
        is_real = node.dtype.kind in "fc" or isinstance(node.op, Control)
        if is_real and node not in stops and not active.isdisjoint(differentiable_inputs(node)):
            active.add(node)
    return active


_walk: ContextVar["_Walk"] = ContextVar("walk")


def needs_gradient(x: Value) -> bool:
    """For a rule of `overridden` to ask of its inputs, as it runs."""
    return x.node in _walk.get().active


def uses_of_results() -> list[Value] | None:
    """For such a rule too. None if nobody asks for uses."""
    return _walk.get().given_uses


def _either(a: Value, b: Value) -> Value:
    if a.node.number or b.node.number == 0 or a.node is b.node:
        return a
    return b if b.node.number is not None or a.node.number == 0 else a | b


class _Walk:
    def __init__(self, wanted: Iterable[Node], stops: Iterable[Node] = ()) -> None:
        self.nodes = current().nodes()
        self.wanted = frozenset(wanted)
        self.active = active_nodes(self.wanted, stops)
        self.terms: dict[Node, list[Cotangent]] = defaultdict(list)
        self.runs: dict[Node, list[_Run]] = defaultdict(list)  # by what they are slices of
        self.uses: dict[Node, Value] = {}
        self.given_uses: list[Value] | None = None

    def use_of(self, node: Node) -> Value:
        return self.uses[node] if node in self.uses else constant(False, BOOL)

    def note_use(self, node: Node, use: Value | None) -> None:
        if use is not None and node in self.active:
            self.uses[node] = _either(self.use_of(node), use)

    def pass_use(self, node: Node) -> None:
        """Even through a step whose derivative is zero."""
        use = self.uses[node]
        if node not in current().eager.branches:
            for arg in differentiable_inputs(node):
                self.note_use(arg, use)
            return
        test = Value(node.args[0])
        for arg, taken in zip(node.args[1:], (test, ~test), strict=True):
            self.note_use(arg, taken if use.node.number else taken & use)

    def give(self, node: Node, value: Value | None, mask: Value | None = None) -> None:
        """Adds to a node's cotangent, undoing a broadcast and a promotion."""
        if value is None or node not in self.active:
            return
        trace, value = current(), lift(value)
        widest = trace.expand(value.node, node, *([] if mask is None else [mask.node]))
        term = Cotangent(Value(widest), mask)
        if widest.shape != node.shape:
            term = term.through(lambda x: _summed_to(x, node.shape))
        self.terms[node].append(Cotangent(Value(convert(term.value, node.dtype)), term.mask))

    def take(self, node: Node) -> Cotangent:
        for run in _joined(self.runs.pop(node, [])):
            self.give(node, run.padded(node))
        terms = self.terms.pop(node, None)
        return _total(terms) if terms else Cotangent(fn.zeros_like(Value(node)))

    def run(self) -> None:
        # Nodes are in the order of their making, so each comes after all that it uses.
        token = _walk.set(self)
        try:
            for node in reversed(self.nodes):
                has_rule = isinstance(node.op, Marker) and node in self.terms
                if node in self.uses and node not in self.wanted and not has_rule:
                    self.pass_use(node)
                if node in self.terms and node not in self.wanted:
                    with current().at(node.location):
                        self.step(node)
        finally:
            _walk.reset(token)

    def step(self, node: Node) -> None:
        if isinstance(node.op, Marker):
            self.override(node.op.override)
        elif isinstance(node.op, Structural):
            self.structural(node.op, node, self.take(node))
        else:
            self.elementwise(node, *self.take(node)[:2])

    def override(self, override: Override) -> None:
        cotangents = [self.take(node) for node in override.results]
        uses = self.given_uses = list(map(self.use_of, override.results)) if self.uses else None
        use = reduce(_either, uses) if uses else None
        for node in override.results:
            self.uses.pop(node, None)
        found = override.rule(*(cotangent.selected() for cotangent in cotangents))
        mask = cotangents[0].mask if override.elementwise and len(cotangents) == 1 else None
        for node, value in zip(override.inputs, found, strict=True):
            if value is not None:
                own = value if isinstance(value, Cotangent) else Cotangent(value, mask)
                self.give(node, own.value, own.mask)
                self.note_use(node, use if own.use is None else own.use)

    def elementwise(self, node: Node, g: Value, mask: Value | None) -> None:
        args = list(map(Value, node.args))
        if node.op is WHERE:
            for arg, taken in zip(node.args[1:], (args[0], ~args[0]), strict=True):
                self.give(arg, g, taken if mask is None else taken & mask)
            return
        if node.op in (REAL, IMAG):
            zero = fn.zeros_like(g)
            found = (from_parts(g, zero) if node.op is REAL else from_parts(zero, g),)
        elif node.op is COMPLEX:
            found = parts(g)  # type: ignore[assignment]
        elif isinstance(node.op, Primitive) and node.op.derivative:
            found = node.op.derivative(fn, g, Value(node), *args)
        else:
            others = {"iterate": "a loop with a run-time bound", "native": "a C++ body"}
            what = others.get(node.op.name, node.op.name)
            raise _TOOLS.no_gradient(node, what)
        for arg, value in zip(
            node.args, found if isinstance(found, tuple) else (found,), strict=False
        ):
            self.give(arg, value, mask)

    def structural(self, op: Structural, node: Node, g: Cotangent) -> None:
        if g.mask is None and (run := _Run.of(node, g.value)):
            self.runs[node.args[0]].append(run)
            self.terms.setdefault(node.args[0], [])
            return
        for k in (k for k, arg in enumerate(node.args) if arg in self.active):
            back = partial(op.derivative, _TOOLS, node, k)
            found = g.through(back) if op.only_moves_and_adds else Cotangent(back(g.selected()))
            self.give(op.receiver(node, k), found.value, found.mask)


def _shifted(g: Value, parts: Sequence[Slice], whole: Shape) -> list[Value]:
    """The cotangent that each of a stencil's slices gives to the whole array, if all have `g`.
    They are views of one copy of `g` in a halo of zeros, so that one kernel can add them all."""
    starts = list(zip(*(x.starts for x in parts), strict=True))
    last = tuple(reduce(sizes.maximum, own) for own in starts)
    shape = tuple(n + a - sizes.least(own) for n, a, own in zip(whole, last, starts, strict=True))
    halo = writes.updated(views.filled(shape, 0, g.type), replace(parts[0], starts=last), g)
    shifts = (tuple(a - b for a, b in zip(last, x.starts, strict=True)) for x in parts)
    return [views.apply(Slice(own, parts[0].steps, whole), halo) for own in shifts]


class _TripWalk(_Walk):
    """Through one trip of a loop. The cotangent of a part of an array is added to that part in
    place, so a trip that reads one row does not cost the whole array."""

    def __init__(self, wanted: Iterable[Node], stops: Iterable[Node]) -> None:
        super().__init__(wanted, stops)
        self.parts: dict[Node, list[tuple[Node, Value]]] = defaultdict(list)  # by their source

    def structural(self, op: Structural, node: Node, g: Cotangent) -> None:
        source = node.args[0]
        # Only a node that passes its cotangent on has a use for the mask.
        if isinstance(op, Slice | Take) and (g.mask is None or source in self.wanted):
            self.parts[source].append((node, g.selected()))
            self.terms.setdefault(source, [])
        else:
            super().structural(op, node, g)

    def take(self, node: Node) -> Cotangent:
        if not (parts := self.parts.pop(node, None)):
            return super().take(node)
        sharing: dict[Node, list[Slice]] = defaultdict(list)
        for part, g in parts:
            if isinstance(part.op, Slice) and part.op.is_interior(node.shape):
                sharing[g.node].append(part.op)
        sharing = {g: own for g, own in sharing.items() if len(own) > 1}
        total = super().take(node).selected()
        for part, g in parts:
            if part.op in sharing.get(g.node, ()):
                continue
            if isinstance(op := part.op, Take):
                total = writes.scattered(total, Value(part.args[1]), g, op.axis, ADD)
            elif isinstance(op, Slice):
                total = writes.updated(total, op, views.apply(op, total) + g)
        # These come last, so that the updates above fuse with the kernel that fills the halo.
        for shared, own in sharing.items():
            total = reduce(fn.add, _shifted(Value(shared), own, node.shape), total)
        return Cotangent(total)


def accumulated(
    seeds: Iterable[tuple[Node, Cotangent]], wanted: Sequence[Node], stops: Iterable[Node]
) -> tuple[list[Node], list[Node]]:
    """For one trip of a loop, the cotangent of each wanted node, and its use. It does not go past
    `stops`."""
    walk = _TripWalk(wanted, stops)
    for node, (value, mask, use) in seeds:
        walk.give(node, value, mask)
        walk.note_use(node, use)
    walk.run()
    found = [convert(walk.take(x).selected(), x.dtype) for x in wanted]
    return found, [walk.use_of(x).node for x in wanted]


def gradients_and_uses(
    results: Sequence[Value],
    cotangents: Sequence[Value | None],
    inputs: Sequence[Value],
    finds_uses: bool = True,
) -> tuple[tuple[Value, ...], list[Value]]:
    """Of each input, which must be a node of its own."""
    walk = _Walk(value.node for value in inputs if value.type.kind in "fc")
    for result, cotangent in zip(results, cotangents, strict=True):
        if cotangent is not None:
            walk.give(result.node, fn.broadcast_to(cotangent, result.node.shape))
            walk.note_use(result.node, constant(True, BOOL) if finds_uses else None)
    walk.run()
    found = tuple(Value(convert(walk.take(x.node).selected(), x.type)) for x in inputs)
    return found, [walk.use_of(x.node) for x in inputs]


def gradients(
    results: Sequence[Value], cotangents: Sequence[Value | None], inputs: Sequence[Value]
) -> tuple[Value, ...]:
    return gradients_and_uses(results, cotangents, inputs, False)[0]
