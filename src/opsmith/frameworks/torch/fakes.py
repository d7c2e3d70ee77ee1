"""Gives the shapes, strides and dtypes of a call's results, for tensors that have no data."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opsmith.backends.cpu.backend import CPU
from opsmith.backends.cuda.backend import Cuda
from opsmith.backends.protocol import Backend
from opsmith.errors import error_like
from opsmith.frameworks.adapter import only_tensors
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.ir import sizes
from opsmith.ir.sizes import Dim, Symbol
from opsmith.operators.engine.engine import Engine
from opsmith.operators.engine.function_engine import FunctionEngine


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
    """The shape and dtype of each, and the tensors whose order in memory it takes."""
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
    operands, follows = [x for x in tensors if x is not None], traced.follows
    if not all(tensor.is_contiguous() for tensor in only_tensors(tensors)):
        given = function.operands([*tensors], numbers)
        backend: Backend = Cuda(tuple(not getattr(x, "is_cuda", False) for x in given))
        plan = function.plan(traced, (), backend if on_gpu else CPU)
        follows = tuple(bits * (k not in plan.contiguous) for k, bits in enumerate(follows))
    return [
        (
            [_evaluated(dim, values) for dim in node.shape],
            node.dtype,
            [x for k, x in enumerate(operands) if bits >> k & 1],
        )
        for node, bits in zip(traced.graph.outputs, follows, strict=True)
    ]


def _memory_order(tensors: Sequence[torch.Tensor], shape: Sequence[Any]) -> list[int]:
    """Outermost first, as `MemoryOrder` in native/extension/allocate.cpp has it."""
    if all(tensor.is_contiguous() for tensor in tensors):
        return list(range(len(shape)))
    strides = [
        [0] * (len(shape) - t.dim())
        + [0 if n == 1 else s for n, s in zip(t.shape, t.stride(), strict=True)]
        for t in tensors
    ]
    order: list[int] = []
    for d in reversed(range(len(shape))):
        place = len(order)
        for index in reversed(range(len(order))):
            inward = [
                bool(s[d] < s[order[index]]) for s in strides if s[d] != 0 and s[order[index]] != 0
            ]
            if not all(inward):
                break
            place = index if inward else place
        order.insert(place, d)
    return order[::-1]


def fake_results(
    engine: Engine, tensors: Sequence[Any], keywords: dict[str, Any]
) -> list[torch.Tensor]:
    given = sorted(only_tensors(tensors), key=lambda tensor: tensor.is_cpu)  # a GPU's first
    if engine.definition.elementwise:
        numbers = {k: hint(v) for k, v in keywords.items()}
        traced = engine.traced_for(list(map(example, tensors)), numbers)
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in given))  # type: ignore[no-untyped-call]
        found = [(shape, x.dtype, given * any(traced.follows)) for x in traced.graph.outputs]
    else:
        found = _function_results(engine.as_function, tensors, keywords, given[0].is_cuda)
    return [
        torch.empty_permuted(
            shape, _memory_order(followed, shape), dtype=DTYPES[dtype], device=given[0].device
        )
        for shape, dtype, followed in found
    ]


def memory_order(fake: torch.Tensor) -> list[int]:
    strides = [hint(stride) for stride in fake.stride()]
    return (
        list(range(fake.dim()))
        if fake.is_contiguous()
        else sorted(range(fake.dim()), key=lambda d: -strides[d])
    )
