"""PyTorch's CUDA tensors."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from numpy.typing import NDArray

from opsmith.backends.cuda.devices import Gpu, Memory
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

    def view(self, owner: torch.Tensor, offset: int, part: Memory) -> torch.Tensor:
        """PyTorch has no negative strides, so such a part is copied."""
        dtype, size = getattr(torch, part.dtype.name), part.dtype.size
        flipped = [d for d, stride in enumerate(part.strides) if stride < 0]
        offset += sum((part.shape[d] - 1) * part.strides[d] for d in flipped)
        start = (int(owner.storage_offset()) * owner.element_size() + offset) // size
        strides = [abs(stride) // size for stride in part.strides]
        if owner.dtype == dtype:  # it shares the owner's version counter
            view = owner.as_strided(part.shape, strides, start)
        else:
            view = owner.new_empty(0, dtype=dtype)
            view.set_(owner.untyped_storage(), start, part.shape, strides)
        return view.flip(flipped) if flipped else view

    def permuted(self, array: torch.Tensor, order: list[int]) -> torch.Tensor:
        return array.permute(order).detach()  # no view, so that it can be written to

    def upload(self, array: NDArray[Any], device: int) -> torch.Tensor:
        # While PyTorch warms a CUDA graph up, this thread's allocations go to the graph's pool,
        # which may hold nothing that outlasts a call.
        with ThreadPoolExecutor(1) as other:
            copy = other.submit(torch.tensor, array, device=torch.device("cuda", device)).result()
        copy.record_stream(torch.cuda.current_stream(device))
        return copy

    def stream(self, device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)
