"""PyTorch's CUDA tensors."""

from typing import Any

import torch
from numpy.typing import NDArray

from opsmith.backends.cuda.devices import Gpu
from opsmith.ir.dtypes import DType


class TorchGpu(Gpu):
    def device_of(self, thing: Any) -> int | None:
        return thing.device.index if isinstance(thing, torch.Tensor) and thing.is_cuda else None

    def placement(self, array: torch.Tensor) -> tuple[int, tuple[int, ...]]:
        return array.data_ptr(), tuple(s * array.element_size() for s in array.stride())

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> torch.Tensor:
        return torch.empty(
            shape, dtype=getattr(torch, dtype.name), device=torch.device("cuda", device)
        )

    def permuted(self, array: torch.Tensor, order: list[int]) -> torch.Tensor:
        return array.permute(order).detach()  # no view, so that it can be written to

    def upload(self, array: NDArray[Any], device: int) -> torch.Tensor:
        return torch.tensor(array, device=torch.device("cuda", device))

    def stream(self, device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)
