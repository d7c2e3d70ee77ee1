"""Calls on CuPy's arrays, which follow NumPy's promotion."""

from collections.abc import Sequence
from typing import Any

import cupy  # type: ignore[import-not-found]
from numpy.typing import NDArray

from opsmith.backends.cuda.devices import Gpu, Memory
from opsmith.errors import ArgumentError
from opsmith.frontend.registry import framework_of
from opsmith.frontend.tracing.promotion import NUMPY, Promotion
from opsmith.frontend.tracing.value import as_tuple
from opsmith.ir.dtypes import DType
from opsmith.operators.engine import on_gpu
from opsmith.operators.engine.graph_engine import GraphEngine


class CupyAdapter(Gpu):
    def device_of(self, thing: Any) -> int | None:
        return thing.device.id if isinstance(thing, cupy.ndarray) else None

    def placement(self, array: Any) -> tuple[int, tuple[int, ...]]:
        return array.data.ptr, array.strides

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> Any:
        with cupy.cuda.Device(device):
            return cupy.empty(shape, dtype.numpy)

    def view(self, owner: Any, offset: int, part: Memory) -> Any:
        with cupy.cuda.Device(owner.device.id):
            return cupy.ndarray(part.shape, part.dtype.numpy, owner.data + offset, part.strides)

    def upload(self, array: NDArray[Any], device: int) -> Any:
        with cupy.cuda.Device(device):
            return cupy.asarray(array, blocking=True)

    def stream(self, device: int) -> int:
        with cupy.cuda.Device(device):
            return int(cupy.cuda.get_current_stream().ptr)

    def rules_for(self, tensors: Sequence[Any]) -> Promotion:
        return NUMPY

    def to_array(self, tensor: Any) -> Any:
        return tensor.get()

    def run(
        self,
        engine: GraphEngine,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
        may_decline: bool,
    ) -> Any:
        things = (*tensors, *as_tuple(options.get("out")))
        if others := set(map(framework_of, things)) - {"cupy", None}:
            name = engine.definition.name
            raise ArgumentError(f"{name}: cannot mix cupy and {others.pop()} arrays")
        if may_decline and engine.is_outgrown_by(tensors, keywords):
            return NotImplemented
        return on_gpu.run(engine, self, tensors, keywords, options)


adapter = CupyAdapter()
