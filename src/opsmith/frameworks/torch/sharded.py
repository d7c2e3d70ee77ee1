"""Calls on DTensors. Each rank runs the operator on its own shards where the graph allows that, and
on gathered tensors where it does not. A backward pass is one more such call."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from opsmith.errors import ArgumentError
from opsmith.frameworks.adapter import only_tensors
from opsmith.frameworks.torch import fakes
from opsmith.frontend.tracing.value import as_tuple
from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Symbol
from opsmith.ir.splitting import Join, Joining, joinings
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.outputs import from_tuple
from opsmith.operators.engine.tracer import Traced

Shapes = tuple[tuple[int, ...], ...]
Placements = tuple[Any, ...]  # one for each dimension of the mesh


def _pieces(length: int, counts: Sequence[int]) -> set[int]:
    """The lengths that ranks hold, after it is split into each count in turn."""
    if not counts:
        return {length}
    most = -(-length // counts[0])
    lengths = {min(most, max(length - k * most, 0)) for k in range(counts[0])}
    return set().union(*(_pieces(own, counts[1:]) for own in lengths))


def _serves_every_rank(
    traced: Traced, values: dict[Symbol, Any], splits: list[tuple[Symbol, int]]
) -> bool:
    """A body may do something else at a shard's sizes. All ranks must decide alike."""
    counts = {symbol: [n for own, n in splits if own == symbol] for symbol, _ in splits}
    graph, assumed = traced.graph, [*traced.guards, *(x.violation for x in traced.requirements)]
    for symbol, own in counts.items():
        # The shards of a merged axis are those of its outer part only if that splits evenly.
        dims = (dim for node in (*graph.inputs, *graph.outputs) for dim in node.shape)
        is_merged = any(dim != symbol.size and symbol in sizes.symbols(dim) for dim in dims)
        if is_merged and values[symbol] % math.prod(own):
            return False
    for lengths in itertools.product(*(_pieces(values[x], own) for x, own in counts.items())):
        local = values | dict(zip(counts, lengths, strict=True))
        if any(sizes.substitute(dim, local) != 0 for dim in assumed):
            return False
    return True


def _placement(joining: Joining) -> Any:
    if isinstance(joining, int):
        return Shard(joining)
    return Partial() if joining is Join.SUM else Replicate()


@lru_cache(maxsize=4096)
def _plan(
    traced: Traced, shapes: Shapes, given: tuple[Placements, ...], mesh: tuple[int, ...]
) -> tuple[list[Placements], list[tuple[Placements, Any]]]:
    """The placements of the inputs, and those of the results with their shapes. The largest input
    that can stay as it is does."""
    graph, values = traced.graph, traced.domain.values(shapes)
    by_size = sorted(range(len(shapes)), key=lambda k: -math.prod(shapes[k]))
    splits: list[tuple[Symbol, int]] = []
    chosen: list[dict[Node, Joining]] = []
    for d, count in enumerate(mesh):
        chosen.append({})
        for k in (k for k in by_size if given[k] and type(given[k][d]) is Shard):
            symbol = sizes.lone_atom(graph.inputs[k].shape[given[k][d].dim])
            if (
                isinstance(symbol, Symbol)
                and (found := joinings(graph, symbol))
                and _serves_every_rank(traced, values, [*splits, (symbol, count)])
            ):
                splits.append((symbol, count))
                chosen[d] = found
                break

    def placements(node: Node) -> Placements:
        return tuple(_placement(own.get(node, Join.SAME)) for own in chosen)

    return list(map(placements, graph.inputs)), [
        (placements(node), tuple(sizes.substitute(dim, values) for dim in node.shape))
        for node in graph.outputs
    ]


def run(engine: GraphEngine, tensors: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A functional call, with no gradient."""
    name, given = engine.definition.name, only_tensors((*tensors, *keywords.values()))
    if any(x.dim() and not isinstance(x, DTensor) for x in given):
        raise ArgumentError(f"{name}: cannot mix DTensors and other tensors; distribute those too")
    mesh, *others = {x.device_mesh for x in given if isinstance(x, DTensor)}
    if others:
        raise ArgumentError(f"{name}: the tensors are on different device meshes")
    function = engine.on_gpu if mesh.device_type == "cuda" else engine.as_function
    numbers = {key: fakes.example(x) for key, x in keywords.items()}
    traced = function.traced_for(list(map(fakes.example, tensors)), numbers)
    operands = function.operands(list(tensors), keywords)
    shapes = tuple(tuple(map(int, getattr(x, "shape", ()))) for x in operands)
    held = tuple(getattr(x, "placements", ()) for x in operands)
    inputs, outputs = _plan(traced, shapes, held, tuple(mesh.shape))
    wanted = iter(inputs)

    def local(x: Any) -> Any:
        own = next(wanted, None) if x is not None else None
        if not isinstance(x, DTensor):
            return x
        x = x.redistribute(placements=own).to_local()
        # The result of a collective may still be on its way.
        return x.wait() if hasattr(x, "wait") else x

    with torch.no_grad():
        shards = list(map(local, tensors))
    results = as_tuple(engine.call(shards, keywords, {}, False, False))
    return from_tuple(
        [
            DTensor.from_local(
                x.contiguous(),
                mesh,
                placements,
                shape=torch.Size(shape),
                stride=torch.empty(shape, device="meta").stride(),
            )
            for x, (placements, shape) in zip(results, outputs, strict=True)
        ]
    )
