"""Users' rewrites: a pattern and its replacement, both plain functions."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opsmith.errors import ArgumentError, OpsmithError, TraceError
from opsmith.frontend.array.views import broadcast_to
from opsmith.frontend.capture.state import BodyTrace, current
from opsmith.frontend.tracing.body import place_of, run_body
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.value import Value
from opsmith.ir.dtypes import BOOL, FLOAT32, INT64
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import COMMUTATIVE, CONVERT
from opsmith.ir.structural import View

Binding = dict[int, Node]


@dataclass(frozen=True)
class Rewrite:
    """Wherever a function computes `pattern(...)`, computes `replacement(...)` instead.

    Both take the same tensors by position and return one. The pattern must use each of them.
    """

    pattern: Callable[..., Any]
    replacement: Callable[..., Any]

    def __post_init__(self) -> None:
        if not (callable(self.pattern) and callable(self.replacement)):
            raise ArgumentError("a Rewrite takes two functions")
        if _arity(self.pattern) != _arity(self.replacement):
            raise ArgumentError("a Rewrite's pattern and replacement must take the same arguments")


def _arity(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)


def _bare(node: Node) -> Node:
    """Promotions and views come and go with the operands' dtypes and ranks."""
    while node.op is CONVERT or isinstance(node.op, View):
        node = node.args[0]
    return node


class _Matcher:
    """Finds candidates by the outline of a pattern, and proves one by tracing the pattern on it.

    Equal operations share a node, so the proof is that the very same node comes out.
    """

    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.arity = rewrite, _arity(rewrite.pattern)
        errors = []
        for dtype, rank in itertools.product((FLOAT32, INT64, BOOL), (2, 3, 4)):
            trace = BodyTrace(elementwise=False, captures=current().captures)
            with trace.active():
                inputs = [trace.emit(Input(k, (4,) * rank), (), dtype) for k in range(self.arity)]
                try:
                    self.outline = self._run(rewrite.pattern, inputs).node
                    break
                except OpsmithError as error:
                    errors.append(error)
        else:
            raise errors[0]
        self.open: set[Node] = set()  # the outline's nodes that depend on an argument
        for node in ordered([self.outline]):
            if isinstance(node.op, Input) or self.open.intersection(node.args):
                self.open.add(node)
        if sum(isinstance(node.op, Input) for node in self.open) != self.arity:
            raise TraceError(f"{place_of(rewrite.pattern)}a pattern must use all of its arguments")

    @staticmethod
    def _run(function: Callable[..., Any], nodes: Sequence[Node]) -> Value:
        result = run_body(function, [Value(node) for node in nodes], {}, strict=False)
        if isinstance(result, tuple):
            raise TraceError(f"{place_of(function)}a rewrite's functions must return one value")
        return result

    def _bindings(self, outline: Node, node: Node, bound: Binding) -> Iterator[Binding]:
        outline = _bare(outline)
        if outline not in self.open:
            yield bound
        elif isinstance(outline.op, Input):
            while True:  # the argument is this node, or lies under its promotions and views
                if bound.get(outline.op.index, node) is node:
                    yield {**bound, outline.op.index: node}
                if node is _bare(node):
                    return
                node = node.args[0]
        elif (node := _bare(node)).op.name == outline.op.name and len(node.args) == len(
            outline.args
        ):
            for args in (node.args, node.args[::-1])[: 1 + (node.op in COMMUTATIVE)]:
                found = [bound]
                for pair in zip(outline.args, args, strict=True):
                    found = [more for some in found for more in self._bindings(*pair, some)][:64]
                yield from found

    def apply(self, node: Node) -> Node | None:
        trace = current()
        if isinstance(_bare(self.outline).op, Input) and node.op.name != self.outline.op.name:
            return None
        for bound in self._bindings(self.outline, node, {}):
            arguments = [bound[k] for k in range(self.arity)]
            try:
                with trace.on_trial():
                    proved = self._run(self.rewrite.pattern, arguments).node is node
            except OpsmithError:
                continue
            if proved:
                result = self._run(self.rewrite.replacement, arguments)
                try:
                    return broadcast_to(Value(convert(result, node.dtype)), node.shape).node
                except TraceError:
                    shapes = [trace.shapes.describe(n.shape) for n in (result.node, node)]
                    raise TraceError(
                        f"{place_of(self.rewrite.replacement)}the replacement has shape "
                        f"{shapes[0]}, but its pattern has {shapes[1]}"
                    ) from None
        return None


def apply_rewrites(graph: Graph, rewrites: Sequence[Rewrite]) -> Graph:
    """One pass for each rewrite, in order, inside the trace that made `graph`."""
    trace = current()
    for matcher in map(_Matcher, rewrites):

        def rule(node: Node, args: tuple[Node, ...], matcher: _Matcher = matcher) -> Node:
            if args != node.args:
                node = trace.emit(node.op, args, node.dtype, node.shape, node.location)
            return matcher.apply(node) or node

        graph = graph.rewrite(rule)
    return graph
