"""Rewrites of branches and loops: dead code elimination, and loop-invariant code motion."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from opsmith.ir import sizes
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.indexed import Scatter, ScatterAlong, Update
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import Elementwise
from opsmith.ir.regions import Bind, Cond, Control, Loop, Region, Result, symbols_of
from opsmith.ir.structural import Concat, Slice, View, beneath
from opsmith.passes.fuse import CHEAP
from opsmith.passes.pack import is_fixed
from opsmith.passes.results import rounded


def control_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes() if isinstance(node.op, Control)]


def _with_inputs(graph: Graph, sources: Sequence[Node]) -> Graph:
    """The graph that takes these of its nodes as its inputs."""
    new = {
        x: Node(Input(k, x.shape), (), x.dtype, x.shape, x.location) for k, x in enumerate(sources)
    }
    graph = graph.rewrite(lambda node, args: new.get(node) or node.with_args(args))
    return replace(graph, inputs=tuple(new.values()))


def _live_nodes(graph: Graph) -> tuple[set[Node], dict[Node, "_Trimmed"]]:
    """Also gives what is left of each branch and loop. A binding lives if its symbol is used."""
    symbols = set().union(*(sizes.symbols(x.violation) for x in graph.requirements))
    live = {*graph.outputs, *(check.failed for check in graph.checks)}
    wanted: dict[Node, set[int]] = defaultdict(set)
    trimmed: dict[Node, _Trimmed] = {}
    for node in reversed(graph.nodes()):
        if node not in live and not (isinstance(node.op, Bind) and node.op.symbol in symbols):
            continue
        own = node
        if isinstance(node.op, Result):
            wanted[node.args[0]].add(node.op.index)
        elif isinstance(node.op, Cond | Loop):
            trimmed[node] = trim = _Trimmed(node.op, wanted[node])
            own = trim.node(node, node.args)
        live.update((node, *own.args))
        symbols |= symbols_of(own)
    return live, trimmed


class _Trimmed:
    """A branch or a loop with only the results that are wanted, and the operands that they need."""

    def __init__(self, op: Cond | Loop, wanted: Collection[int]) -> None:
        carried, skipped = op.regions[0].carried, int(isinstance(op, Loop))
        self.results = sorted(wanted)
        while True:
            kept = [*range(skipped), *(skipped + k for k in self.results)]
            graphs = [
                eliminate_dead_code(replace(x, outputs=tuple(x.outputs[k] for k in kept)))
                for x in (region.graph for region in op.regions)
            ]
            read = {x.op.index for own in graphs for x in own.nodes() if isinstance(x.op, Input)}
            if not (more := {k for k in read if k < carried}.difference(self.results)):
                break
            self.results = sorted({*self.results, *more})
        state, counter = [k for k in self.results if k < carried], op.regions[0].counter
        self.inputs = sorted({*state, *read})
        graphs = [_with_inputs(x, [x.inputs[k] for k in self.inputs]) for x in graphs]
        regions = [Region(x, len(state), counter) for x in graphs]
        self.op = replace(op, body=regions[0]) if isinstance(op, Loop) else Cond(*regions)

    def node(self, old: Node, args: tuple[Node, ...]) -> Node:
        return replace(old, op=self.op, args=(args[0], *(args[1 + k] for k in self.inputs)))


def eliminate_dead_code(graph: Graph) -> Graph:
    """Drops unused results of branches and loops, and bindings of unused symbols."""
    if not control_nodes(graph):
        return graph
    live, trimmed = _live_nodes(graph)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node in trimmed:
            return trimmed[node].node(node, args)
        if node in live and isinstance(node.op, Result):
            index = trimmed[node.args[0]].results.index(node.op.index)
            return replace(node, op=replace(node.op, index=index), args=args)
        return node.with_args(args)

    return replace(graph, bindings=tuple(x for x in graph.bindings if x in live)).rewrite(rule)


def round_operands(graph: Graph) -> Graph:
    """A region's inputs are in their own dtypes, so a half type is not held in float32 there."""
    if not control_nodes(graph):
        return graph

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        return node.with_args(tuple(map(rounded, args)) if isinstance(node.op, Control) else args)

    return graph.rewrite(rule)


def _is_worth_storing(node: Node) -> bool:
    """Otherwise a kernel computes it more quickly than it would read it."""
    if not node.args or node.op.aliases or isinstance(node.op, Control) or is_fixed(node):
        return False
    if not isinstance(node.op, Elementwise):
        return True
    largest = max(beneath(arg, View).squeezed_rank for arg in node.args)
    return node.squeezed_rank > 0 and (largest == node.squeezed_rank or node.op.cost > CHEAP)


def _with_own_fills(graph: Graph) -> tuple[Graph, list[Node]]:
    """An update of a filled array reads the fill's number from memory. Each such number gets a node
    of its own here, so that it can be hoisted while other kernels keep theirs compiled in."""
    fills: list[Node] = []

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Update) and isinstance(args[0].op, View):
            if (fill := beneath(args[0], View)).number is not None:
                fills.append(replace(fill))
                view = View.broadcasting((), args[0].shape)
                args = (replace(args[0], op=view, args=(fills[-1],)), *args[1:])
        return node.with_args(args)

    return graph.rewrite(rule), fills


def hoist_invariants(loop: Loop) -> tuple[Graph, Graph]:
    """The work that is the same on each trip, and the body, which takes its results as further
    inputs. The first has the loop's invariant inputs, and the requirements that they decide."""
    (graph, fills), state = _with_own_fills(loop.body.graph), loop.body.state
    own = set(loop.body.own_symbols)
    varying = {*state, *graph.bindings}
    for node in graph.nodes():
        if not (varying.isdisjoint(node.args) and own.isdisjoint(symbols_of(node))):
            varying.add(node)

    def is_hoisted(node: Node) -> bool:
        return node in fills or (node not in varying and _is_worth_storing(node))

    hoisted = list(filter(is_hoisted, ordered(graph.roots, lambda x: not is_hoisted(x))))
    early = tuple(x for x in graph.requirements if own.isdisjoint(sizes.symbols(x.violation)))
    late = tuple(x for x in graph.requirements if x not in early)
    prologue = Graph((), tuple(hoisted), requirements=early)
    return (
        _with_inputs(prologue, graph.inputs[len(state) :]),
        _with_inputs(replace(graph, requirements=late), [*graph.inputs, *hoisted]),
    )


def read_before_overwriting(graph: Graph) -> Graph:
    """Copies each row that is read from an array which is also updated. Fusion could otherwise put
    the read after the update, which would then have to copy the whole array."""
    nodes = graph.nodes()
    updates = {x.args[0]: x for x in nodes if isinstance(x.op, Update | Scatter | ScatterAlong)}

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        new = node.with_args(args)
        if not isinstance(node.op, Slice) or not (update := updates.get(node.args[0])):
            return new
        if node.squeezed_rank == update.squeezed_rank:
            return new
        if node not in ordered(graph.roots, lambda x: x is not update):
            return new  # only the update's own operands need it
        return Node.of(Concat(0), (new,), node.dtype, node.location)

    return graph.rewrite(rule)
