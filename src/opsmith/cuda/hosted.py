"""Splits a kernel's graph into what the host computes once, and what the device computes.

A number never goes to device memory. All that depends only on numbers is worked out on the host,
and travels as a kernel argument in the type that the device computes in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opsmith.errors import TraceError
from opsmith.ir.graph import Check, Graph, Node
from opsmith.ir.primitives import PRIMITIVES
from opsmith.passes.kernels import Access, Kernel

MAX_VALUES = 64


@dataclass(frozen=True)
class Hosted:
    graph: Graph  # has an "argument" node for each value, whose `attr` is its position
    values: tuple[Node, ...]
    prelude: Kernel | None

    @property
    def checks(self) -> tuple[Check, ...]:
        """In the order of their statuses: the host's, and then the device's."""
        return (*(self.prelude.graph.checks if self.prelude else ()), *self.graph.checks)


def host_nodes(graph: Graph, on_host: Sequence[bool]) -> set[Node]:
    """`on_host` has a flag for each input."""
    hosted = {node for node, flag in zip(graph.inputs, on_host, strict=True) if flag}
    fixed: set[Node] = set()  # these need no input at all
    for node in graph.nodes():
        plain = node.op == "const" or (node.op in PRIMITIVES and node.op != "native")
        if node.op == "size":
            hosted.add(node)
        elif plain and all(arg in hosted or arg in fixed for arg in node.args):
            (fixed if hosted.isdisjoint(node.args) else hosted).add(node)
    return hosted


def split_host(graph: Graph, on_host: Sequence[bool]) -> Hosted:
    hosted, nodes = host_nodes(graph, on_host), graph.nodes()
    early = tuple(check for check in graph.checks if check.failed in hosted)
    graph = replace(graph, checks=tuple(check for check in graph.checks if check not in early))
    used = (*(arg for node in nodes if node not in hosted for arg in node.args), *graph.roots)
    values = tuple(dict.fromkeys(node for node in used if node in hosted))
    if len(values) > MAX_VALUES:
        raise TraceError(f"a CUDA kernel takes at most {MAX_VALUES} numbers from the host")
    arguments = {node: Node("argument", (), node.dtype, (), k) for k, node in enumerate(values)}
    device = graph.rewrite(lambda node, args: arguments.get(node) or node.with_args(args))
    if not values and not early:
        return Hosted(device, (), None)

    sources = [node for node in graph.inputs if node in hosted]
    inputs = {node: replace(node, attr=k) for k, node in enumerate(sources)}
    widened = (Node("convert", (x,), x.dtype.compute) if x.dtype.is_half else x for x in values)
    host = Graph(tuple(inputs.values()), tuple(widened), early)
    host = host.rewrite(lambda node, args: inputs.get(node) or node.with_args(args))
    return Hosted(device, values, Kernel(host, (Access.SCALAR,) * (len(sources) + len(values))))
