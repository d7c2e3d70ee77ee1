"""Traces branches, loops and sizes that depend on the data, as operations of a graph.

A region is traced into the same trace as the code round it, and may use any of its nodes. Closing
it makes a graph of its own, whose inputs are its parameters and those outer nodes.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from opsmith.errors import NeedsProcedure, ShapeError
from opsmith.frontend.array import views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.indexing import integers
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.trace import Path, current, located
from opsmith.frontend.tracing.value import Value, constant, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.ceilings import ceiling
from opsmith.ir.dtypes import BOOL, INT64
from opsmith.ir.graph import Check, Graph, Marker, Node, Requirement, ordered
from opsmith.ir.leaves import Captured, Const, Input, Parameter, SizeValue
from opsmith.ir.primitives import CONVERT
from opsmith.ir.regions import Bind, Cond, Loop, Region, Result
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.ir.structural import Slice, View

Nodes = Sequence[Node]


def new_symbol(name: str, low: float = -math.inf, limit: Dim | None = None) -> Symbol:
    """For a size that gets its value as the graph runs."""
    trace = current()
    symbol = Symbol(name, low, math.inf if limit is None else max(sizes.bounds(limit)[1], low))
    trace.scopes.running[symbol] = limit
    trace.shapes.apart = False  # nothing declared that it differs from the others
    return symbol


def bind(symbol: Symbol, number: Node) -> None:
    scopes = (trace := current()).scopes
    scopes.bindings[-1].append(trace.emit(Bind(symbol, scopes.running[symbol]), (number,), INT64))


def size_of(number: Value, name: str, low: float = -math.inf, limit: Dim | None = None) -> Dim:
    """An integer as a size. The caller vouches for `low` and `limit`."""
    node = integers(number).node
    if isinstance(node.op, SizeValue) or node.number is not None:
        return node.op.dim if isinstance(node.op, SizeValue) else int(node.number)
    plain = current().unmarked  # a body may run again, for another way through its branches
    for own in (x for scope in current().scopes.bindings for x in scope):
        if isinstance(own.op, Bind) and plain(own.args[0]) is plain(node):
            return own.op.symbol.size
    bind(symbol := new_symbol(name, low, limit), node)
    return symbol.size


def count_of(number: Value, limit: Dim | None) -> Dim:
    """For `Trace.counter`. A count that is negative fails a check, and counts as zero till then."""
    return size_of(number if limit is not None else fn.maximum(number, 0), "count", 0, limit)


def is_running(dim: Dim) -> bool:
    return not sizes.symbols(dim).isdisjoint(current().scopes.running)


def _guard_ahead(guard: Dim) -> None:
    """It is zero at this call's sizes, whatever its running symbols are. Guards on those sizes take
    its place: that some are equal, if that is enough, or else that they are as they are now."""
    shapes = current().shapes
    own = sorted(sizes.symbols(guard) & shapes.examples.keys(), key=lambda x: x.key)
    first: dict[Dim, Symbol] = {}
    equals = {x: first.setdefault(shapes.examples[x], x).size for x in own}
    is_enough = sizes.substitute(guard, equals) == 0
    for symbol in own:
        if is_enough:
            shapes.assume_equal(equals[symbol], symbol.size)
        else:
            shapes.pinned(symbol.size)
    del shapes.guards[guard]


def finished(graph: Graph) -> Graph:
    """The whole trace's, with the sizes that it binds and what it requires of them."""
    trace = current()
    if not trace.scopes.running:
        return graph
    for node in (x for x in graph.outputs if any(map(is_running, x.shape))):
        raise NeedsProcedure(f"{node.location}: a result's size is only known at run time")
    for guard in list(filter(is_running, trace.shapes.guards)):
        _guard_ahead(guard)
    required = trace.shapes.requirements
    late = tuple(required.pop(violation) for violation in list(filter(is_running, required)))
    return replace(graph, bindings=tuple(trace.scopes.bindings[0]), requirements=late)


def parameter(like: Node) -> Node:
    return current().emit(Parameter(like.shape), (), like.dtype)


def known(truth: bool) -> Node:
    return constant(truth, BOOL).node


@dataclass(frozen=True)
class Body:
    """A region that has been traced, and is still made of the trace's nodes."""

    outputs: tuple[Node, ...]
    checks: tuple[Check, ...]
    requirements: tuple[Requirement, ...]
    bindings: tuple[Node, ...]
    made: frozenset[Node]  # in it, but not in a region inside it

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.bindings, *(check.failed for check in self.checks), *self.outputs)


def traced(run: Callable[[], Nodes]) -> Body:
    """What `run` checks and requires holds only where the region runs."""
    trace = current()
    scopes, outer, path, first = trace.scopes, trace.shapes, trace.path, trace.node_count()
    scopes.bindings.append([])
    trace.path = Path(contents=dict(path.contents))
    try:
        with trace.on_trial():
            trace.shapes.apart = outer.apart
            outputs, checks, shapes = tuple(run()), trace.checks(), trace.shapes
    finally:
        trace.path, bindings = path, scopes.bindings.pop()
        made = frozenset(trace.nodes()[first:]) - scopes.hidden
        scopes.hidden |= made
    outer.guards |= shapes.guards
    outer.solved = shapes.solved
    return Body(outputs, checks, tuple(shapes.requirements.values()), tuple(bindings), made)


@contextmanager
def reopened(body: Body) -> Iterator[None]:
    """The block goes on from the body's nodes, so a region inside it may take them as operands."""
    scopes = current().scopes
    scopes.hidden -= body.made
    try:
        yield
    finally:
        scopes.hidden |= body.made


def is_inner(node: Node) -> bool:
    """Whether a region that has just been traced computes it for itself. That includes what costs
    nothing, so that passes see constant weights and broadcasts."""
    if node in current().scopes.hidden or isinstance(node.op, View | Const | SizeValue):
        return True
    while node.op.aliases or node.op is CONVERT:
        node = node.args[0]
    return isinstance(node.op, Captured)


def _closed(bodies: Sequence[Body], parameters: Nodes) -> tuple[list[Graph], list[Node]]:
    """Graphs with the same inputs, and the outer nodes that are those after the parameters."""
    given = set(parameters)

    def enters(node: Node) -> bool:
        return node not in given and is_inner(node)

    nodes = ordered([x for body in bodies for x in body.roots], enters)
    outer = [x for x in nodes if x not in given and not enters(x)]
    new = {
        x: Node(Input(k, x.shape), (), x.dtype, x.shape, x.location)
        for k, x in enumerate((*parameters, *outer))
    }
    inputs = tuple(new.values())
    for node in (x for x in nodes if x not in new):
        args = tuple(new[arg] for arg in node.args)
        is_marker = isinstance(node.op, Marker) and args[0].shape == node.shape
        new[node] = args[0] if is_marker else node.with_args(args)
    graphs = [
        Graph(
            inputs,
            tuple(new[x] for x in body.outputs),
            tuple(replace(check, failed=new[check.failed]) for check in body.checks),
            bindings=tuple(new[x] for x in body.bindings),
            requirements=body.requirements,
        )
        for body in bodies
    ]
    return graphs, outer


def _results(op: Cond | Loop, operands: Nodes, may_fail: bool) -> list[Node]:
    """If it `may_fail`, it runs even where nothing needs its results. The first is then false."""
    trace = current()
    node = trace.emit(op, tuple(operands), BOOL)
    found = [trace.emit(Result(k, x.shape), (node,), x.dtype) for k, x in enumerate(op.results())]
    if may_fail:
        trace.check(found.pop(0), RuntimeError, f"a {op.name} failed")
    return found


def _may_fail(*bodies: Body) -> bool:
    return any(x.checks or x.requirements for x in bodies) and not current().differentiating


def padded_to(x: Node, shape: Shape) -> Node:
    """At the start of zeros of a shape that is no smaller."""
    if x.shape == shape:
        return x
    part = Slice((0,) * len(shape), (1,) * len(shape), x.shape)
    return writes.updated(views.filled(shape, 0, x.dtype), part, Value(x)).node


def cond(test: Node, yes: Callable[[], Nodes], no: Callable[[], Nodes]) -> list[Node]:
    """Only one side runs. They give the same dtypes and ranks. Where their sizes differ, each pads
    its result to a size that holds both, and gives its own size too."""
    if test.number is not None:
        return list((yes if test.number else no)())
    trace = current()
    before, bodies = set(trace.scopes.running), [traced(yes), traced(no)]
    inner = {x: limit for x, limit in trace.scopes.running.items() if x not in before}
    pairs = list(zip(*(body.outputs for body in bodies), strict=True))
    varying: list[tuple[int, int]] = []  # a result and its axis
    shapes = [list(a.shape) for a, _ in pairs]
    for k, (a, b) in enumerate(pairs):
        if (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)):
            raise ShapeError(located(f"one branch gives {Value(a)} and the other {Value(b)}"))
        for d, both in enumerate(zip(a.shape, b.shape, strict=True)):
            if both[0] != both[1] or not sizes.symbols(both[0]).isdisjoint(inner):
                first, second = (ceiling(dim, inner) for dim in both)
                if first is None or second is None:
                    raise ShapeError(located("a branch gives a size that has no upper bound"))
                shapes[k][d] = sizes.maximum(first, second)
                varying.append((k, d))
    may_fail = _may_fail(*bodies)

    def widened(body: Body) -> Body:
        def run() -> list[Node]:
            padded = map(padded_to, body.outputs, map(tuple, shapes))
            own = (lift(from_dim(body.outputs[k].shape[d])).node for k, d in varying)
            return [*[known(False)] * may_fail, *padded, *own]

        return replace(body, outputs=traced(run).outputs)

    graphs, outer = _closed(list(map(widened, bodies)), ())
    found = _results(Cond(*map(Region, graphs)), (test, *outer), may_fail)
    for (k, d), size in zip(varying, found[len(pairs) :], strict=True):
        length = size_of(Value(size), "size", 0, shapes[k][d])
        found[k] = views.apply(Slice.along(found[k].shape, d, 0, length), Value(found[k])).node
    return found[: len(pairs)]


@dataclass(frozen=True)
class Trips:
    """A loop that has been traced. Its body gives whether to go on, the new carried values, and
    any to be stacked."""

    begins: Node
    count: Dim | None
    counter: Symbol
    starts: Nodes
    parameters: Nodes
    body: Body

    def results(self) -> list[Node]:
        body, starts, parameters = self.body, list(self.starts), list(self.parameters)
        if may_fail := _may_fail(body):
            starts.insert(0, known(False))
            parameters.insert(0, flag := parameter(starts[0]))
            body = replace(body, outputs=(body.outputs[0], flag, *body.outputs[1:]))
        (graph,), outer = _closed([body], parameters)
        op = Loop(Region(graph, len(starts), self.counter), self.count)
        return _results(op, (self.begins, *starts, *outer), may_fail)


def new_counter(count: Dim | None) -> Symbol:
    return new_symbol("trip", 0, None if count is None else count - 1)


def trips(
    begins: Node, count: Dim | None, starts: Nodes, trip: Callable[[Dim, Nodes], Nodes]
) -> Trips:
    """`trip` takes the number of earlier trips and the carried values, and gives what the body of
    an `ir.regions.Loop` does. A `count` is not negative."""
    trace, counter, parameters = current(), new_counter(count), list(map(parameter, starts))

    def run() -> Nodes:
        outputs = trip(counter.size, parameters)
        for old, new in zip(parameters, outputs[1:], strict=False):
            problem = "a trip changes a carried value from {} to {}", Value(old), Value(new)
            if (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
                raise trace.mismatch(*problem)
            for a, b in zip(old.shape, new.shape, strict=True):
                trace.match(a, b, *problem)
        return outputs

    before, body = set(trace.scopes.running) - {counter}, traced(run)
    inner = trace.scopes.running.keys() - before
    for x in body.outputs[1 + len(starts) :]:
        if any(inner & sizes.symbols(dim) for dim in x.shape):
            raise ShapeError(located("a scan cannot stack values whose shapes differ"))
    return Trips(begins, count, counter, starts, parameters, body)


def loop(
    begins: Node, count: Dim | None, starts: Nodes, trip: Callable[[Dim, Nodes], Nodes]
) -> list[Node]:
    return trips(begins, count, starts, trip).results()


def scan(count: Dim, starts: Nodes, trip: Callable[[Dim, Nodes], Nodes]) -> list[Node]:
    """`trip` gives the new carried values, and then any to be stacked."""
    return loop(known(True), count, starts, lambda *own: [known(True), *trip(*own)])


def row(x: Node, index: Dim) -> Node:
    """For an index that is known to be in range."""
    picked = views.apply(Slice.along(x.shape, 0, index, 1), Value(x))
    return views.view(picked, range(1, len(x.shape))).node


def as_test(x: Value) -> Node:
    """The truth of a tensor of one element."""
    return convert(views.reshape(x, ()), BOOL)


def replayed(body: Body, given: Mapping[Node, Node]) -> list[Node]:
    """Traces it again into the region at hand, with other nodes for these. Gives its outputs."""
    trace, new = current(), dict(given)
    for node in ordered(body.roots, lambda x: x not in given):
        if node not in new:
            args = tuple(new[arg] for arg in node.args)
            new[node] = node
            if args != node.args:
                new[node] = trace.emit(node.op, args, node.dtype, node.shape, node.location)
    trace.scopes.bindings[-1] += (new[x] for x in body.bindings)
    trace.shapes.requirements |= {x.violation: x for x in body.requirements}
    return [new[x] for x in body.outputs]
