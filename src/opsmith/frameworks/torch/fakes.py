"""Gives the shapes, strides and dtypes of a call's results, for tensors that have no data."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opsmith.backends.cuda.backend import Cuda
from opsmith.errors import error_like
from opsmith.frameworks.adapter import only_tensors
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.ir import sizes
from opsmith.ir.orders import Ranks, common_order, is_c_order, ranks_of
from opsmith.ir.sizes import Dim, Symbol
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.operators.engine.graph_engine import GraphEngine


def hint(number: Any) -> Any:
    """A symbolic number's value in the example, which adds no guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    return 2 if number.node.hint is None else number.node.hint


def example(thing: Any) -> Any:
    if isinstance(thing, torch.Tensor):
        return sizes.Example(tuple(map(hint, thing.shape)), thing.dtype)
    return hint(thing)


def _evaluated(dim: Dim, values: Mapping[Symbol, Any]) -> Any:
    return sizes.evaluate(
        dim, values.__getitem__, torch.sym_max, lambda a, b: a // b if b > 0 else 0
    )


def _function_results(
    function: FunctionEngine, tensors: Sequence[Any], keywords: dict[str, Any], on_gpu: bool
) -> list[Any]:
    """The shape and dtype of each, and its order in memory."""
    function = function.on_gpu if on_gpu else function
    numbers = {k: hint(v) for k, v in keywords.items()}
    traced = function.traced_for(list(map(example, tensors)), numbers)
    declared = [dim for node in traced.graph.inputs for dim in node.shape]
    actual = [size for tensor in only_tensors(tensors) for size in tensor.shape]
    values = sizes.bind(declared, actual)
    assumed = [_evaluated(dim, values) - size for dim, size in zip(declared, actual, strict=True)]
    # Testing each of these makes it a guard of the caller's graph.
    if any(x != 0 for x in (*assumed, *(_evaluated(guard, values) for guard in traced.guards))):
        raise error_like(RuntimeError, f"{function.definition.name}: its sizes depend on the data")
    for requirement in traced.requirements:
        if _evaluated(requirement.violation, values) != 0:
            raise error_like(requirement.kind, requirement.message)
    given = function.operands([*tensors], numbers)
    ranks = tuple(map(_ranks, given))
    orders = traced.orders(ranks)[len(ranks) :]
    if on_gpu and not all(map(is_c_order, orders)):  # some of its kernels write only in C order
        backend = Cuda(tuple(not getattr(x, "is_cuda", False) for x in given))
        plan = function.plan(traced, (), backend, ranks)
        orders = [plan.orders.get(k, ()) for k in range(len(orders))]
    return [
        ([_evaluated(dim, values) for dim in node.shape], node.dtype, order)
        for node, order in zip(traced.graph.outputs, orders, strict=True)
    ]


def _ranks(x: Any) -> Ranks:
    if not isinstance(x, torch.Tensor):
        return ()
    return ranks_of(list(map(hint, x.shape)), list(map(hint, x.stride())))


def fake_results(
    engine: GraphEngine, tensors: Sequence[Any], keywords: dict[str, Any]
) -> list[torch.Tensor]:
    given = sorted(only_tensors(tensors), key=lambda tensor: tensor.is_cpu)  # a GPU's first
    if engine.definition.elementwise:
        numbers = {k: hint(v) for k, v in keywords.items()}
        traced = engine.traced_for(list(map(example, tensors)), numbers)
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in given))  # type: ignore[no-untyped-call]
        order = common_order(map(_ranks, given), len(shape)) if traced.eager else ()
        found = [(shape, x.dtype, order) for x in traced.graph.outputs]
    else:
        found = _function_results(engine.as_function, tensors, keywords, given[0].is_cuda)
    return [
        torch.empty_permuted(
            shape, order or [*range(len(shape))], dtype=DTYPES[dtype], device=given[0].device
        )
        for shape, dtype, order in found
    ]


def memory_order(fake: torch.Tensor) -> list[int]:
    strides = [hint(stride) for stride in fake.stride()]
    return (
        list(range(fake.dim()))
        if fake.is_contiguous()
        else sorted(range(fake.dim()), key=lambda d: -strides[d])
    )
