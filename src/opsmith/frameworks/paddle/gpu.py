"""Paddle's CUDA tensors."""

from typing import Any

import paddle
from numpy.typing import NDArray

from opsmith.backends.cuda.devices import Gpu
from opsmith.ir.dtypes import DType, as_dtype


class PaddleGpu(Gpu):
    def device_of(self, thing: Any) -> int | None:
        on_gpu = isinstance(thing, paddle.Tensor) and thing.place.is_gpu_place()
        return thing.place.gpu_device_id() if on_gpu else None

    def placement(self, array: Any) -> tuple[int, tuple[int, ...]]:
        size, address = as_dtype(array.dtype).size, 0 if 0 in array.shape else array.data_ptr()
        return address, tuple(stride * size for stride in array.strides)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> Any:
        return paddle.empty(shape, getattr(paddle, dtype.name), device=paddle.CUDAPlace(device))

    def upload(self, array: NDArray[Any], device: int) -> Any:
        return paddle.to_tensor(array, place=paddle.CUDAPlace(device))

    def stream(self, device: int) -> int:
        stream: Any = paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base
        return int(stream.cuda_stream)
