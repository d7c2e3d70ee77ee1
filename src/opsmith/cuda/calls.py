"""Runs an operator on CUDA arrays, on the caller's device and stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opsmith import _core
from opsmith.codegen.program import Program
from opsmith.cuda import linker
from opsmith.cuda.units import device_plan
from opsmith.errors import ArgumentError, InvalidValueError, error_like
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import UINT8, DType, as_dtype
from opsmith.operators.arguments import Argument, Operand, decode, on_host
from opsmith.operators.definition import define, with_parameters
from opsmith.operators.function import Function
from opsmith.operators.operator import Operator
from opsmith.operators.outputs import check_outputs
from opsmith.operators.tracer import Traced
from opsmith.operators.tracing import check_storable
from opsmith.passes.plan import Plan
from opsmith.runtime.linker import Compiled


class Memory(NamedTuple):
    address: int
    size: int  # of an element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes


class Gpu(ABC):
    """What a framework does for a call on its CUDA arrays."""

    @abstractmethod
    def device_of(self, thing: Any) -> int | None:
        """None for anything that is not on a GPU."""

    @abstractmethod
    def memory(self, array: Any) -> Memory: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> Any: ...

    def permuted(self, array: Any, order: list[int]) -> Any:
        return array.transpose(order)

    @abstractmethod
    def upload(self, array: NDArray[np.uint8], device: int) -> Any: ...

    @abstractmethod
    def stream(self, device: int) -> int: ...


def architecture(device: int) -> int:
    """Such as 90."""
    if isinstance(answer := _core.gpu_architecture(device), str):
        raise error_like(RuntimeError, answer)
    return answer


def as_function(operator: Operator) -> Function:
    """The operator as CUDA traces it. An elementwise one becomes a function of each rank."""
    d = replace(operator._definition, on_gpu=True, recorded=False)
    if isinstance(operator, Function):
        return Function(d, operator._captures)

    def body(*tensors: Any, **keywords: Any) -> Any:
        return operator._inline(list(tensors), keywords)

    own = define(with_parameters(body, d.tensors, d.keywords), d.qualified_name, static=d.static)
    return Function(
        own.unrecorded(promotion=d.promotion, on_gpu=True, result_order="all tensors"),
        operator._captures,
    )


def device_program(
    function: Function, traced: Traced, on_host: Sequence[bool], outs: tuple[DType, ...]
) -> tuple[Plan, Program]:
    plan = device_plan(
        function._final_graph(traced, outs), on_host, function._definition.allow_tf32
    )
    return plan, traced.encoded(plan)


class _Programs:
    """One operator's, each made once."""

    def __init__(self, operator: Operator) -> None:
        self.function = as_function(operator)
        self.traced = lru_cache(256)(self.function._tracer.traced)
        self._linked: dict[tuple[Any, ...], Compiled] = {}
        self._uploaded: dict[tuple[Constant, Gpu, int], Any] = {}

    def linked(
        self,
        traced: Traced,
        on_host: tuple[bool, ...],
        outs: tuple[DType, ...],
        gpu: Gpu,
        device: int,
    ) -> Compiled:
        def upload(constant: Constant) -> tuple[int, Any]:
            if (key := (constant, gpu, device)) not in self._uploaded:
                self._uploaded[key] = gpu.upload(constant.array.ravel().view(np.uint8), device)
            return gpu.memory(self._uploaded[key]).address, self._uploaded[key]

        if (key := (traced, on_host, outs, gpu, device)) not in self._linked:
            plan, program = device_program(self.function, traced, on_host, outs)
            dtypes = [layout.dtype for layout in plan.outputs]
            self._linked[key] = linker.link(self.function._definition.name, program, dtypes, upload)
        return self._linked[key]


def _programs(operator: Operator) -> _Programs:
    if "cuda" not in operator._backends:
        operator._backends["cuda"] = _Programs(operator)
    programs: _Programs = operator._backends["cuda"]
    return programs


def gpu_twin(operator: Operator) -> Function:
    """The function that its calls on a GPU are traced as."""
    return _programs(operator).function


def specialise(
    operator: Operator, gpu: Gpu, device: int, codes: bytes, statics: list[Any], shapes: Any
) -> Compiled:
    """The program for a call that the native core describes."""
    programs, count = _programs(operator), len(operator._definition.signature.parameters)
    arguments, outs = decode(codes, statics, count)
    traced = programs.traced(arguments, tuple(shapes))
    return programs.linked(traced, on_host(codes[:count]), outs, gpu, device)


def _device_memory(name: str, gpu: Gpu, array: Any) -> Memory:
    memory = gpu.memory(array)
    unit = as_dtype(array.dtype).real.size
    if memory.address % unit or any(stride % memory.size for stride in memory.strides):
        raise InvalidValueError(f"{name}: a CUDA array's elements must be aligned")
    return memory


def _copy(operator: Operator, gpu: Gpu, source: Any, target: Any) -> None:
    run(_copier()._following(operator._promotion), gpu, [source], {}, (target,))


@cache
def _copier() -> Function:
    return Function(define(lambda x: x, "copy").unrecorded())


def run(
    operator: Operator,
    gpu: Gpu,
    tensors: Sequence[Any],
    keywords: dict[str, Any],
    outs: Sequence[Any],
) -> list[Any]:
    """Tensors that are not on the GPU are numbers or 0-d NumPy arrays. `outs` may have gaps."""
    name = operator._definition.name
    given = [
        x
        for x in (*tensors, *keywords.values(), *outs)
        if isinstance(getattr(x, "shape", None), Sequence)
    ]
    devices = {gpu.device_of(x) for x in given if x.shape or any(x is out for out in outs)}
    devices |= {gpu.device_of(x) for x in given} - {None}
    if len(devices) > 1 or (device := devices.pop()) is None:
        raise ArgumentError(f"{name}: the tensors are on different devices")
    programs = _programs(operator)

    arguments: tuple[Argument, ...] = operator._described(list(tensors), keywords)
    operands = [
        (x, a)
        for x, a in zip((*tensors, *keywords.values()), arguments, strict=True)
        if isinstance(a, Operand)
    ]
    hosted = tuple(gpu.device_of(x) is None for x, _ in operands)
    numbers = [
        np.array(x, a.dtype.numpy) if flag else None
        for (x, a), flag in zip(operands, hosted, strict=True)
    ]
    inputs = [
        _device_memory(name, gpu, x)
        if number is None
        else Memory(number.ctypes.data, number.itemsize, (), ())
        for (x, _), number in zip(operands, numbers, strict=True)
    ]
    traced = programs.traced(arguments, tuple(memory.shape for memory in inputs))
    natural = [node.dtype for node in traced.graph.outputs]
    check_outputs(operator._definition.name, tuple(outs), len(natural), len(outs) < len(natural))
    targets = [*outs, *[None] * (len(natural) - len(outs))]
    dtypes = tuple(
        own if out is None else as_dtype(out.dtype)
        for own, out in zip(natural, targets, strict=False)
    )
    for own, dtype in zip(natural, dtypes, strict=True):
        check_storable(name, operator._promotion, own, dtype)
    compiled = programs.linked(traced, hosted, dtypes, gpu, device)

    def launch(results: list[Any]) -> bool:
        held = []

        def allocate(index: int, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Memory:
            order = sorted(range(len(shape)), key=lambda d: -strides[d] if strides else d)
            dtype = UINT8 if index < 0 else dtypes[index]
            array = gpu.empty(tuple(shape[d] for d in order), dtype, device)
            held.append(gpu.permuted(array, np.argsort(order).tolist()) if strides else array)
            if index >= 0:
                results[index] = held[-1]
            return gpu.memory(held[-1])

        outputs = [None if out is None else _device_memory(name, gpu, out) for out in results]
        return _core.run_on_device(compiled, inputs, outputs, allocate, device, gpu.stream(device))

    results: list[Any] = list(targets[: len(natural)])
    if not launch(results):
        launch(results := [None] * len(natural))
        pairs = [(index, out) for index, out in enumerate(outs) if out is not None]
        for index, out in pairs:
            memory = gpu.memory(out)
            repeats = any(
                n > 1 and not step for n, step in zip(memory.shape, memory.strides, strict=True)
            )
            if memory.shape != tuple(results[index].shape) or (repeats and 0 not in memory.shape):
                wanted = tuple(results[index].shape)
                raise InvalidValueError(
                    f"{name}: output {index} must have shape {wanted}, and not overlap itself"
                )
        for index, out in pairs:
            _copy(operator, gpu, results[index], out)
            results[index] = out
    return results
