"""Splits a kernel's graph into what the host computes once, and what the device computes.

A number never goes to device memory. All that depends only on numbers is worked out on the host,
and travels as a kernel argument in the type that the device computes in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

from opsmith.errors import TraceError
from opsmith.ir.graph import Check, Graph, Marker, Node
from opsmith.ir.leaves import Const, HostValue, Input, SizeValue
from opsmith.ir.primitives import Primitive
from opsmith.passes.kernels import Access, Kernel, retyped

MAX_VALUES = 64


@dataclass(frozen=True)
class HostSplit:
    graph: Graph  # has a `HostValue` in place of each of the values
    values: tuple[Node, ...]
    prelude: Kernel | None

    @property
    def checks(self) -> tuple[Check, ...]:
        """In the order of their statuses: the host's, and then the device's."""
        return (*(self.prelude.graph.checks if self.prelude else ()), *self.graph.checks)


def host_nodes(graph: Graph, on_host: Sequence[bool]) -> set[Node]:
    """`on_host` has a flag for each of the first inputs."""
    early_nodes = set(compress(graph.inputs, on_host))
    fixed: set[Node] = set()  # these need no input at all
    for node in graph.nodes():
        plain = isinstance(node.op, Const | Primitive | Marker)
        if isinstance(node.op, SizeValue):
            early_nodes.add(node)
        elif plain and all(arg in early_nodes or arg in fixed for arg in node.args):
            (fixed if early_nodes.isdisjoint(node.args) else early_nodes).add(node)
    return early_nodes


def split_host(graph: Graph, on_host: Sequence[bool]) -> HostSplit:
    early_nodes, nodes = host_nodes(graph, on_host), graph.nodes()
    early = tuple(check for check in graph.checks if check.failed in early_nodes)
    graph = replace(graph, checks=tuple(check for check in graph.checks if check not in early))
    used = (*(arg for node in nodes if node not in early_nodes for arg in node.args), *graph.roots)
    values = tuple(dict.fromkeys(node for node in used if node in early_nodes))
    if len(values) > MAX_VALUES:
        raise TraceError(f"a CUDA kernel takes at most {MAX_VALUES} numbers from the host")
    arguments = {node: Node(HostValue(k), (), node.dtype) for k, node in enumerate(values)}
    device = graph.rewrite(lambda node, args: arguments.get(node) or node.with_args(args))
    if not values and not early:
        return HostSplit(device, (), None)

    sources = [node for node in graph.inputs if node in early_nodes]
    inputs = {node: replace(node, op=Input(k)) for k, node in enumerate(sources)}
    widened = (retyped(x, x.dtype.compute) for x in values)
    host = Graph(tuple(inputs.values()), tuple(widened), early)
    host = host.rewrite(lambda node, args: inputs.get(node) or node.with_args(args))
    return HostSplit(device, values, Kernel(host, (Access.SCALAR,) * (len(sources) + len(values))))
