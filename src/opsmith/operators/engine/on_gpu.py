"""Describes a framework's CUDA arrays to the native core, which runs the call as any other."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from opsmith.backends.cuda.devices import Gpu, Memory, device_for
from opsmith.errors import ArgumentError
from opsmith.frontend.tracing.value import as_tuple
from opsmith.operators.definition import define
from opsmith.operators.engine.arguments import NUMBER, describe_scalar
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.outputs import from_tuple


@cache
def _copier() -> GraphEngine:
    return FunctionEngine(define(lambda x: x, "copy").unrecorded())


def run(
    engine: GraphEngine,
    gpu: Gpu,
    tensors: Sequence[Any],
    keywords: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    """Tensors that are not on the GPU are numbers or 0-d NumPy arrays."""
    name = engine.definition.name
    if others := options.keys() - {"out", "partial"}:
        raise ArgumentError(f"{name}: `{min(others)}` is not supported on CUDA")
    outs = () if options.get("out") is None else as_tuple(options["out"])
    things = (*tensors, *keywords.values(), *outs)
    given = [x for x in things if isinstance(getattr(x, "shape", None), Sequence)]
    indexes = {gpu.device_of(x) for x in given if x.shape or any(x is out for out in outs)}
    indexes |= {gpu.device_of(x) for x in given} - {None}
    if len(indexes) > 1 or (index := indexes.pop()) is None:
        raise ArgumentError(f"{name}: the tensors are on different devices")
    if any(out is not None and gpu.device_of(out) is None for out in outs):
        raise ArgumentError(f"{name}: an output must be an array")
    device = device_for(gpu, index)

    def described(x: Any, is_keyword: bool = False) -> Any:
        if gpu.device_of(x) is None:
            return x
        memory = device.describe(x)
        memory.check_alignment(name)
        is_number = is_keyword and describe_scalar(x).weak
        return memory._replace(code=memory.code | NUMBER * is_number)

    def assign(out: Memory, result: Memory) -> None:
        copier = _copier().following(engine.promotion)
        written = copier.try_call((result,), {"out": out}, False, place)
        assert written is not NotImplemented

    place = device, index, gpu.stream(index)
    results = engine.run_on_memory(
        tuple(map(described, tensors)),
        {key: described(value, True) for key, value in keywords.items()},
        tuple(map(described, outs)),
        options.get("partial", False),
        place,
        assign,
    )
    memories = [results] if isinstance(results, Memory) else results
    return from_tuple([memory.array for memory in memories])
