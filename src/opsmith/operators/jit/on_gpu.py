"""A `jit` function on CUDA arrays: a program that the host runs, and that launches the kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from opsmith import _core
from opsmith.backends.cuda.backend import Cuda
from opsmith.backends.cuda.devices import Device, Memory
from opsmith.backends.cuda.loop_source import loop_code
from opsmith.backends.procedure_program import HostProgram, encode_procedure, scalar_words
from opsmith.backends.protocol import Compiled, fault
from opsmith.backends.tables import STATUSES
from opsmith.errors import eager
from opsmith.frontend.capture import structures
from opsmith.frontend.capture.passing import Context
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.procedure import Operand, Procedure, PythonCall
from opsmith.operators.jit.calls import JitCall
from opsmith.operators.jit.procedures import TracedProcedure
from opsmith.operators.jit.tensors import Tensors
from opsmith.passes.computes import Computation
from opsmith.passes.gpu_procedures import schedule_for_gpu
from opsmith.passes.schedule import written_operands


def _words_of(operand: Operand, x: Any) -> list[int]:
    if type(x) is np.ndarray:
        return [x.ctypes.data, *x.shape, *x.strides, 0, 0]
    return [0, *([int(x)] if operand.number else []), *scalar_words(x, operand.dtype)]


def _array(device: Device, layout: Layout, words: Iterator[int], owner: Memory) -> Any:
    """The whole of an operand is the caller's own object."""
    address, rank = next(words), len(layout.shape)
    shape, strides = tuple(islice(words, rank)), tuple(islice(words, rank))
    part = Memory(address, 0, shape, strides, layout.dtype, None)
    steps = zip(shape, strides, owner.strides, strict=False)
    is_whole = (shape, layout.dtype) == (owner.shape, owner.dtype) and (
        0 in shape or (address == owner.address and all(n == 1 or a == b for n, a, b in steps))
    )
    return owner.array if is_whole else device.view(owner, part)


@dataclass(frozen=True)
class GpuVariant:
    captures: Captures
    key: bytes
    operands: Sequence[Operand]
    written: set[int]
    rules: Promotion
    device: Device
    host: HostProgram
    compiled: Compiled

    def run(self, tensors: Tensors, arguments: tuple[Any, ...]) -> Any:
        """NotImplemented, with nothing written, if it is for other calls."""
        device, count = self.device, len(self.operands)
        results: list[Any] = [None]
        if tensors.rules() is not self.rules:
            return NotImplemented
        if (things := self.captures.guards.check(arguments)) is None:
            return NotImplemented
        arrays = list(map(tensors.array, things[:count]))
        if tensors.obstacle or _core.describe_operands(arrays) != self.key:
            return NotImplemented
        context = Context(things[count:], {}, tensors.result)

        def call(index: int, words: list[int], owners: list[Memory]) -> None:
            statement = self.host.calls[index]
            parts = statement.operands if isinstance(statement, PythonCall) else statement.results
            assert statement.function
            found = statement.function(self._handed(parts, words, owners), context)
            results[0] = None if isinstance(statement, PythonCall) else found

        words = [x for pair in zip(self.operands, arrays, strict=True) for x in _words_of(*pair)]
        owners = [
            device.describe(x) if type(y) is np.ndarray else None
            for x, y in zip(things, arrays, strict=False)
        ]
        place, status = (device, device.index, device.gpu.stream(device.index)), 0
        try:
            status = _core.run_host_program(
                self.compiled, self.compiled.address, words, owners, call, place
            )
        finally:
            for k in self.written if status != STATUSES["OtherShapes"] else ():
                tensors.note_written(things[k])
        if status and status != STATUSES["OtherShapes"]:
            raise self._error(status)
        return NotImplemented if status else results[0]

    def _handed(self, parts: Sequence[Any], words: list[int], owners: list[Memory]) -> list[Any]:
        rest, memories = iter(words), iter(owners)
        return [
            np.array([*islice(rest, 2)], np.int64).view(x.dtype.numpy)[0]
            if isinstance(x, Node)
            else _array(self.device, x[1], rest, next(memories))
            for x in parts
        ]

    def _error(self, status: int) -> Exception:
        if status < 0:
            return fault(self.compiled.name, status)
        error = self.host.raised.get(status) or eager(*self.compiled.errors[status - 1])
        return structures.remade(error)  # type: ignore[no-any-return]


def scheduled(traced: TracedProcedure) -> Procedure[Computation]:
    return schedule_for_gpu(traced.procedure, traced.examples, lambda own: Cuda(own).policy)


def compiled(call: JitCall, traced: TracedProcedure, tensors: Tensors) -> GpuVariant:
    procedure, tf32, device = scheduled(traced), call.definition.allow_tf32, tensors.device
    assert device
    host = encode_procedure(
        procedure, lambda plan, on_host: Cuda(on_host, tf32).code(plan), loop_code
    )
    return GpuVariant(
        traced.captures,
        traced.key,
        procedure.operands,
        written_operands(traced.procedure),
        tensors.rules(),
        device,
        host,
        Cuda((), tf32, device).link(call.name, host.program),
    )
