"""Calls on CuPy's arrays, which follow NumPy's promotion."""

from typing import Any

import cupy  # type: ignore[import-not-found]
from numpy.typing import NDArray

from opsmith.cuda import calls
from opsmith.cuda.calls import Gpu, Memory
from opsmith.errors import ArgumentError
from opsmith.frameworks.adapter import from_tuple, gpu_outputs
from opsmith.frontend.frameworks import framework_of
from opsmith.ir.dtypes import DType
from opsmith.operators.operator import Operator


class CupyAdapter(Gpu):
    def device_of(self, thing: Any) -> int | None:
        return thing.device.id if isinstance(thing, cupy.ndarray) else None

    def memory(self, array: Any) -> Memory:
        return Memory(array.data.ptr, array.itemsize, array.shape, array.strides)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> Any:
        with cupy.cuda.Device(device):
            return cupy.empty(shape, dtype.numpy)

    def upload(self, array: NDArray[Any], device: int) -> Any:
        with cupy.cuda.Device(device):
            return cupy.asarray(array, blocking=True)

    def stream(self, device: int) -> int:
        with cupy.cuda.Device(device):
            return int(cupy.cuda.get_current_stream().ptr)

    def to_array(self, tensor: Any) -> Any:
        return tensor.get()

    def run(
        self,
        operator: Operator,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
    ) -> Any:
        outs = gpu_outputs(operator, options)
        if others := set(map(framework_of, (*tensors, *outs))) - {"cupy", None}:
            raise ArgumentError(
                f"{operator._definition.name}: cannot mix cupy and {others.pop()} arrays"
            )
        return from_tuple(calls.run(operator, self, tensors, keywords, outs))


adapter = CupyAdapter()
