"""Traces an operator for the dtypes, ranks and sizes of a call."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, cast

from opsmith.errors import NeedsProcedure, TraceError
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing import labels
from opsmith.frontend.tracing.body import as_output, place_of, prepare
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.frontend.tracing.rewrites import apply_rewrites
from opsmith.frontend.tracing.shapes import Shapes
from opsmith.frontend.tracing.trace import Trace, current
from opsmith.frontend.tracing.value import Value, as_tuple
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph, Node, Requirement
from opsmith.ir.leaves import SizeValue
from opsmith.ir.orders import EagerOrders, Order, Ranks, common_order
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.operators.declared_types import Signature
from opsmith.operators.definition import Definition
from opsmith.operators.engine.arguments import Argument, Operand, in_any_layout
from opsmith.operators.engine.inlining import followed_inputs, inline, trace_inputs
from opsmith.operators.engine.retracing import CompiledIn, Concession, Strategies, settled

Sizes = Sequence[tuple[int, ...]]  # of each argument that is not static


class Domain(NamedTuple):
    """The calls whose sizes fit these shapes, and make these guards zero."""

    shapes: list[Shape]
    guards: list[Dim]

    def values(self, shapes: Sizes) -> dict[Symbol, Dim]:
        return sizes.bind(sum(self.shapes, ()), sum(shapes, ()))

    def has(self, shapes: Sizes) -> bool:
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return False
        values = self.values(shapes)
        found = [tuple(sizes.substitute(dim, values) for dim in shape) for shape in self.shapes]
        return found == list(shapes) and not any(sizes.substitute(g, values) for g in self.guards)


@dataclass(frozen=True, eq=False)
class Traced:
    """One trace. It serves every call in its domain."""

    graph: Graph
    arguments: tuple[Argument, ...]
    eager: EagerOrders | None  # None if its results are in C order, whatever their operands'
    # An elementwise trace knows no sizes, and so has none of the rest.
    guards: Mapping[Dim, str] = field(default_factory=dict)  # and what a library says of each
    requirements: tuple[Requirement, ...] = ()
    examples: Sizes = ()  # of the call that was traced
    names: tuple[str, ...] = ()  # of the inputs
    spellings: labels.Spellings = ()
    captured_labels: Mapping[Node, labels.Labels] = field(default_factory=dict)

    @property
    def domain(self) -> Domain:
        return Domain([node.shape for node in self.graph.inputs], list(self.guards))

    def orders(self, ranks: Sequence[Ranks], given: int = 0) -> list[Order]:
        """Those in memory of the inputs and then of the outputs. `ranks` are of the strides of the
        inputs and of the `given` first outputs."""
        inputs, outputs = self.graph.inputs, self.graph.outputs
        known = dict(zip(inputs, ranks, strict=False))
        made = (
            self.eager.of(outputs, lambda x: known.get(x, ()))
            if self.eager
            else [()] * len(outputs)
        )
        arrays = zip_longest(
            (*inputs, *outputs[:given]), ranks[: len(inputs) + given], fillvalue=()
        )
        return [*(common_order([own], len(own)) for _, own in arrays), *made[given:]]


def _unknown_size(count: Dim) -> NeedsProcedure:
    return NeedsProcedure(f"{count} depends on the data, so it cannot be a size here; use @ops.jit")


class _EqualSizes(Concession):
    """The body shows which undeclared sizes are equal. Tracing again makes them one."""

    def __init__(self, shapes: list[Shape], bounded: dict[Symbol, Dim]) -> None:
        self.shapes, self.bounded = shapes, bounded  # it updates both in place

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        if error or trace.reads.is_outgrown or not (known := trace.shapes).solved:
            return False
        self.shapes[:] = (tuple(map(known.resolve, shape)) for shape in self.shapes)
        self.bounded |= {symbol: known.resolve(dim) for symbol, dim in self.bounded.items()}
        return True


def _refuse_counts(trace: Trace, graph: Graph) -> None:
    if not trace.data_sizes.counts:
        return
    dims = [*trace.shapes.requirements]
    for node in graph.nodes():
        dims += (node.op.dim,) if isinstance(node.op, SizeValue) else node.shape
    used = frozenset().union(*map(sizes.symbols, dims))
    for count in trace.data_sizes.counts.values():
        if sizes.symbols(count) <= used:
            raise _unknown_size(count)


class Tracer:
    def __init__(self, definition: Definition, promotion: Promotion, captures: Captures) -> None:
        self.definition, self.promotion = definition, promotion
        self.signature = Signature(definition.name, definition.tensors, definition.annotations)
        self._captures = captures
        self._known: dict[Any, list[Traced]] = {}

    def traced(self, arguments: tuple[Argument, ...], shapes: Sizes = ()) -> Traced:
        """What the body captures, and its version does not fetch, is compiled in."""
        return cast(Traced, self._traced(arguments, shapes, False))

    def outgrows(self, arguments: tuple[Argument, ...], shapes: Sizes) -> bool:
        """Traces the call. If its version should fetch more, this starts one that does."""
        return self._traced(arguments, shapes, True) is None

    def _traced(
        self, arguments: tuple[Argument, ...], shapes: Sizes, may_outgrow: bool
    ) -> Traced | None:
        if self.definition.elementwise:
            return self._for_elements(arguments, may_outgrow)
        parameters = (*self.definition.tensors, *self.definition.keywords)
        named = {n: a for n, a in zip(parameters, arguments, strict=True) if isinstance(a, Operand)}
        given = dict(zip(named, shapes, strict=True))
        tensors = [name for name in self.definition.tensors if name in named]
        self.signature.check_dtypes({name: named[name].dtype for name in tensors})
        self.signature.check_shapes(given)
        earlier = self._known.setdefault((arguments, tuple(map(len, shapes))), [])
        for traced in earlier:
            if traced.domain.has(shapes):
                return traced
        if new := self._trace(arguments, given, may_outgrow):
            earlier.append(new)
        return new

    def _for_elements(self, given: tuple[Argument, ...], may_outgrow: bool) -> Traced | None:
        """One trace serves all shapes and layouts."""
        if (arguments := in_any_layout(given)) not in self._known:
            trace, graph = self._attempt(Shapes, arguments, [], may_outgrow)
            if graph is None:
                return None
            eager, outputs = trace.eager, graph.outputs
            is_c = eager.orders and eager.arrays.isdisjoint(followed_inputs(trace, outputs))
            self._known[arguments] = [Traced(graph, arguments, None if is_c else EagerOrders())]
        return self._known[arguments][0]

    def any_traced(self) -> Traced | None:
        return next((traced for found in self._known.values() for traced in found), None)

    def _trace(
        self,
        arguments: tuple[Argument, ...],
        given: Mapping[str, tuple[int, ...]],
        may_outgrow: bool,
    ) -> Traced | None:
        signature, shapes = self.signature, list[Shape]()
        for name, actual in given.items():
            declared = dict(signature.declared(name, actual)) if name in signature.types else {}
            dims = (
                signature.size(declared[k])
                if k in declared
                else Symbol(f"{name}.shape[{k}]", 0).size
                for k in range(len(actual))
            )
            shapes.append(actual if name in self.definition.fixed else tuple(dims))
        examples = sizes.bind(sum(shapes, ()), sum(given.values(), ()))
        undeclared = frozenset(examples.keys() - signature.symbols.values())
        if self.definition.framework:  # whose tracer must see each size that it asks about
            undeclared = frozenset(examples)
        bounded: dict[Symbol, Dim] = {
            symbol: symbol.size for symbol in examples if symbol in signature.symbols.values()
        }
        known, equal = partial(Shapes, examples, undeclared), _EqualSizes(shapes, bounded)
        trace, graph = self._attempt(known, arguments, shapes, may_outgrow, equal)
        return self._finished(trace, graph, arguments, bounded, given) if graph else None

    def for_any(
        self,
        arguments: tuple[Argument, ...],
        shapes: Mapping[str, Shape],
        examples: Mapping[Symbol, Dim],
    ) -> Traced:
        """A trace for every value of these symbols. Only a body's questions go by the examples."""
        known = partial(Shapes, examples, apart=False)
        trace, graph = self._attempt(known, arguments, list(shapes.values()), False)
        assert graph
        # Arrays have no negative size, but a symbol may stand for another integer.
        bounded = {
            x: x.size for x in sizes.bind(*[list(shapes.values())[-1]] * 2) if x.low > -math.inf
        }
        return self._finished(trace, graph, arguments, bounded, dict.fromkeys(shapes, ()), True)

    def _finished(
        self,
        trace: Trace,
        graph: Graph,
        arguments: tuple[Argument, ...],
        bounded: Mapping[Symbol, Dim],
        given: Mapping[str, tuple[int, ...]],
        signed: bool = False,
    ) -> Traced:
        guards: dict[Dim, str] = {}
        known = trace.shapes
        for symbol, dim in bounded.items():
            # `largest` does not simplify, which would assume the very bounds that are tested.
            if symbol.low or signed:
                guards[sizes.largest(int(symbol.low) - dim, 0)] = (
                    f"{symbol} must be at least {symbol.low}"
                )
            if symbol.high < math.inf:
                guards[sizes.largest(dim - int(symbol.high), 0)] = (
                    f"{symbol} must be at most {symbol.high}"
                )
        if trace.labelling.labels:
            labels.check_graph(
                self.definition.name, graph.roots, trace.labelling.spellings, trace.labelling.labels
            )
        return Traced(
            graph,
            arguments,
            self._eager_orders(trace, graph),
            guards | {guard: f"its trace holds only where {guard} is 0" for guard in known.guards},
            tuple(known.requirements.values()),
            list(given.values()),
            tuple(given),
            trace.labelling.spellings,
            trace.labelling.labels,
        )

    def _eager_orders(self, trace: Trace, graph: Graph) -> EagerOrders | None:
        order, eager = self.definition.result_order, trace.eager
        if order != "all tensors":
            return None if order == "C" else eager.of_orders(self.promotion.name)
        follows = not eager.orders or any(x.shape for x in followed_inputs(trace, graph.outputs))
        return EagerOrders(of_all=graph.inputs) if follows else None

    def _attempt(
        self,
        known: Callable[[], Shapes],
        arguments: tuple[Argument, ...],
        shapes: list[Shape],
        may_outgrow: bool,
        *further: Concession,
    ) -> tuple[Trace, Graph | None]:
        """A trace that outgrows its version has no graph."""
        d = self.definition

        def start() -> BodyTrace:
            trace = prepare(BodyTrace(self.promotion, d.elementwise, known(), self._captures))
            trace.on_gpu, trace.is_bare, trace.reads.may_outgrow = d.on_gpu, d.is_bare, may_outgrow
            return trace

        def run(trace: BodyTrace) -> Graph | None:
            try:
                with trace.active():
                    return self._run(trace, arguments, shapes)
            except Exception as error:
                if trace.reads.is_outgrown and self._may_fail_for_want():
                    return None
                counts = list(trace.data_sizes.counts.values())
                if counts and not (d.elementwise or isinstance(error, NeedsProcedure)):
                    raise _unknown_size(counts[0]) from error
                raise

        strategies = () if d.elementwise else (Strategies(),)
        concessions = *strategies, CompiledIn(d.most_folding), *d.concessions, *further
        trace, graph = settled(d.name, start, run, concessions)
        if trace.reads.is_outgrown:
            self._captures.history.outgrow(self._captures, trace.reads.wanted)
            return trace, None
        return trace, graph

    def _may_fail_for_want(self) -> bool:
        """Whether an outgrown trace lacked its own arguments, or had to guess at an answer."""
        return self._captures.policy.fetches_arguments or not self._captures.has_answers

    def _run(
        self, trace: BodyTrace, arguments: tuple[Argument, ...], shapes: list[Shape]
    ) -> Graph | None:
        definition = self.definition
        inputs, tensors, keywords = trace_inputs(definition, arguments, shapes)
        results = as_tuple(inline(definition, tensors, keywords))
        if trace.reads.is_outgrown:
            return None
        if not definition.elementwise:
            self._check_results(tensors, results)
        graph = Graph(inputs, tuple(map(as_output, results)), trace.checks())
        if not definition.elementwise:
            _refuse_counts(trace, graph := regions.finished(graph))
            graph = apply_rewrites(graph, definition.rewrites)
        checks = trace.checks() if definition.rewrites else graph.checks
        return replace(graph, checks=checks, reached=frozenset(trace.reached))

    def _check_results(self, tensors: list[Any], results: tuple[Value, ...]) -> None:
        definition, trace = self.definition, current()
        wanted = [
            (f"the new {definition.tensors[k]}", tensors[k].node.shape) for k in definition.mutated
        ]
        annotation = definition.annotations.get("return")
        place = f"{place_of(definition.function)}{definition.name}"
        if annotation and not wanted:
            dims = annotation.shape
            batch = (
                results[0].node.shape[: results[0].ndim - len(dims)] if annotation.batched else ()
            )
            known = all(dim.name is None or dim.name in self.signature.symbols for dim in dims)
            wanted = [("the result", (*batch, *map(self.signature.size, dims)))] * known
            sharing = (
                t.type
                for n, t in zip(definition.tensors, tensors, strict=True)
                if n in self.signature.types and self.signature.types[n].dtype is annotation.dtype
            )
            dtype = next(sharing, annotation.dtype)
            if results[0].type not in ((dtype,) if isinstance(dtype, DType) else dtype.dtypes):
                raise TraceError(f"{place}: the result must be {dtype}, but is {results[0].type}")
        for (what, shape), result in zip(wanted, results, strict=False):
            found = result.node.shape
            message = f"{place}: {what} must have shape {trace.shapes.describe(shape)}"
            if len(shape) != len(found) or not all(
                trace.shapes.match(a, b, TraceError, message)
                for a, b in zip(shape, found, strict=True)
            ):
                raise TraceError(f"{message}, but has {trace.shapes.describe(found)}")


def check_inlined(signature: Signature, values: Mapping[str, Value]) -> None:
    """Holds a call from another body to the annotations, as far as its symbols allow."""
    trace = current()
    signature.check_dtypes({name: value.type for name, value in values.items()})
    seen: dict[str, Dim] = {}
    for name in (name for name in values if name in signature.types):
        shape = values[name].node.shape
        for index, dim in signature.declared(name, shape):
            wanted = dim.min if dim.name is None else seen.setdefault(dim.name, shape[index])
            problem = (
                "{}: dimension {} of {} must be {}, but its shape is {}",
                signature.name,
                index,
                name,
                dim,
                shape,
            )
            trace.match(shape[index], wanted, *problem)
            outside = sizes.positive_part(dim.min - shape[index])
            if dim.max < float("inf"):
                outside += sizes.positive_part(shape[index] - int(dim.max))
            trace.require(outside, *problem)
