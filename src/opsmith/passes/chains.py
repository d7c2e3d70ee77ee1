"""Replaces a microcontroller's products of bytes, and the work between them, by chains of layers.

A layer joins the chain of its readers, if they are all in one. Only a chain's result is ever whole
in memory.
"""

from collections import defaultdict
from dataclasses import replace

from opsmith.ir.dtypes import FLOAT32, INT8, UINT8
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.leaves import Captured, Input
from opsmith.ir.primitives import Elementwise
from opsmith.ir.sizes import Shape
from opsmith.ir.structural import Anchor, Reshape, View
from opsmith.passes.byte_panels import CORES, Core
from opsmith.passes.layer_forms import Forms
from opsmith.passes.layers import Convolve, Copy, Given, Layer, Rescale, Total
from opsmith.passes.lines import MAX_INPUTS, scheduled
from opsmith.passes.sink import MAX_SUNK_NODES, sunk


def _transpose_inputs(old: Node, args: tuple[Node, ...]) -> Node:
    """An input is transposed before it is quantised, so that a chain can do both as it reads."""
    node = old.with_args(args)
    if not (isinstance(node.op, View) and node.dtype in (INT8, UINT8)):
        return node
    parts = [x for x in ordered(args, lambda x: isinstance(x.op, Elementwise)) if x.shape]
    is_plain = all(isinstance(x.op, Elementwise | Input) for x in parts)
    return sunk(node, args[0]) if is_plain and len(parts) < MAX_SUNK_NODES // 4 else node


def _reshaped(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else Node.of(Reshape(shape), (node,), node.dtype)


def _ordered(roots: list[Layer]) -> list[Layer]:
    """Operands first."""
    order, stack = dict[Layer, None](), roots[::-1]
    while stack:
        if missing := [x for x in stack[-1].operands if x not in order]:
            stack.append(missing[0])
        else:
            order[stack.pop()] = None
    return list(order)


def _results(graph: Graph, forms: Forms) -> dict[Node, Layer]:
    """The nodes that chains give to other kernels. Those can widen bytes for themselves."""
    needed, found = set(graph.roots), {}
    for node in (x for x in reversed(graph.nodes()) if x in needed):
        layer = forms.layer(node)
        widens = isinstance(layer, Rescale) and all(x.dtype.size == 1 for x in layer.operands)
        if not (layer and layer.follows_product) or (widens and node.dtype is FLOAT32):
            needed.update(node.args)
            continue
        found[node] = layer
        needed.update(x.node for x in _ordered([layer]) if isinstance(x, Given))
    return found


def _chains(results: list[Layer]) -> dict[Layer, list[Layer]]:
    """Each chain's layers in order, by its last one."""
    readers = defaultdict[Layer, set[Layer]](set)  # their chains
    chains, inputs = dict[Layer, list[Layer]](), defaultdict[Layer, set[Layer]](set)
    for layer in reversed(_ordered(results)):
        if isinstance(layer, Given):
            continue
        last = next(iter(readers[layer]), layer)
        has_room = len(inputs[last] - {layer} | {*layer.operands}) <= MAX_INPUTS
        if layer in results or len(readers[layer]) > 1 or not has_room:
            last = layer
        chains.setdefault(last, []).insert(0, layer)
        inputs[last] = inputs[last] - {layer} | {*layer.operands}
        for x in layer.operands:
            readers[x].add(last)
    return chains


def _chain(layers: list[Layer], core: Core) -> tuple[Anchor, Node, list[Layer]]:
    """The operation, its constants and its inputs. It copies each line that comes in, since that
    may have any strides, and needs room for padding."""
    inputs = list(dict.fromkeys(y for x in layers for y in x.operands if y not in layers))
    own: dict[Layer, Layer] = {x: Copy(x.image, x.dtype, (x,)) for x in inputs}
    for x in layers:
        own[x] = replace(x, operands=tuple(own[y] for y in x.operands))
    for old, new in own.items():
        new.fill = old.fill
    stages = list(own.values())
    if isinstance(last := stages[-1], Convolve | Total):  # its lines are not the result's
        stages.append(Copy(last.image, last.dtype, (last,)))
    op, constants = scheduled(stages, inputs, core)
    return op, Node.of(Captured(constants), (), INT8), inputs


def chain_layers(graph: Graph) -> Graph:
    precisions = (x.op.precision for x in graph.nodes() if isinstance(x.op, Anchor))
    if not (core := next((x.core for x in precisions if x and x.core), None)):
        return graph
    graph = graph.rewrite(_transpose_inputs)
    results = _results(graph, Forms(graph.nodes()))
    chains, new, stored = _chains([*results.values()]), dict[Node, Node](), dict[Layer, Node]()

    def store(layer: Layer, user: Node) -> Node:
        if isinstance(layer, Given):
            return _reshaped(new[layer.node], tuple(layer.image))
        if layer not in stored:
            op, constants, inputs = _chain(chains[layer], CORES[core])
            args = constants, *(store(x, user) for x in inputs)
            stored[layer] = Node.of(op, args, layer.dtype, user.location)
        return stored[layer]

    def rule(old: Node, args: tuple[Node, ...]) -> Node:
        is_result = old in results
        new[old] = (
            _reshaped(store(results[old], old), old.shape) if is_result else old.with_args(args)
        )
        return new[old]

    return graph.rewrite(rule)
