"""What operators reach CUDA by: running a call, and showing its source."""

from typing import Any

from opsmith.cuda.bodies import for_nvcc
from opsmith.cuda.calls import as_function, device_program
from opsmith.cuda.calls import run as run
from opsmith.cuda.calls import specialise as specialise
from opsmith.cuda.variants import entry_name
from opsmith.frontend.annotations import DimVar, Tensor
from opsmith.operators.function import Function
from opsmith.operators.operator import Operator


def source(operator: Operator, dtype: Any, keywords: dict[str, Any]) -> str:
    """Several kernels each get a namespace. Triton's come as comments."""
    function = as_function(operator)
    if isinstance(operator, Function):
        traced = function._sample(dtype, keywords)
    else:
        guess = Tensor([DimVar(2)], operator._sample_dtype(dtype))
        traced = next(function._samples(None, {**operator._definition.defaults, **keywords}, guess))
    count = len(operator._definition.tensors)
    on_host = [index >= count for index in range(len(traced.graph.inputs))]
    plan, _ = device_program(function, traced, on_host, ())
    units: list[Any] = [step.kernel for step in plan.steps]
    if len(units) == 1 and not units[0].triton:
        return for_nvcc(units[0].source())
    parts = []
    for index, unit in enumerate(units):
        if unit.triton:
            parts += [f"// {line}".rstrip() for line in unit.source().splitlines()]
        else:
            names = {
                name: f"{name}{index}" for name in ("opsmith", *map(entry_name, unit.shipped()))
            }
            parts += [*(f"#define {old} {new}" for old, new in names.items())]
            parts.append(for_nvcc(unit.source()))
            parts += [f"#undef {old}" for old in names]
    return "\n".join([*parts, ""])
