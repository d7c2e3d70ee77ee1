"""What a tensor is besides its memory. PyTorch gives each wrapper and each lazy state a dispatch
key, so a tensor with a key that is not listed here is never read directly."""

import ctypes
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from opsmith import _core


def _bits(*names: str) -> int:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return reduce(operator.or_, (keys.raw_repr() for keys in sets))


PLAIN = _bits(
    "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"
)
LAZY = _bits("Conjugate", "Negative", "ZeroTensor")  # a copy of such a tensor is plain
TRANSFORMED = _bits("FuncTorchBatched", "FuncTorchGradWrapper", "Functionalize")
_SUBCLASS, _PYTHON = _bits("Python", "PythonTLSSnapshot"), torch._C.DispatchKey.Python
_IMPL_BYTES = 26 * 8  # the most that PyTorch lets a TensorImpl take


def _asked(tensor: torch.Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def of(tensor: torch.Tensor) -> int:
    return _core.dispatch_keys(tensor) or _asked(tensor)


def holds_its_values(tensor: torch.Tensor) -> bool:
    """A subclass does only once its `__torch_dispatch__` has passed a call on to the kernel."""
    others = of(tensor) & ~PLAIN
    return not others or (
        not others & ~_SUBCLASS and torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON)
    )


def _offset(samples: Sequence[tuple[int, int]], size: int) -> int | None:
    """Where each of some objects, given by its address, holds the word that is paired with it."""
    for offset in range(0, size, 8):
        if all(ctypes.c_uint64.from_address(at + offset).value == word for at, word in samples):
            return offset
    return None


def offsets() -> tuple[int, int] | None:
    """Where a tensor points to its TensorImpl, and where that has its keys. Asking PyTorch for
    them takes longer than a small call. No ABI fixes these places, so they are found in samples."""
    guards: Any = torch._C._dynamo.guards  # its allocator passes by any mode or transform
    samples = [guards._empty_strided_cpu((1,), (1,), torch.complex64) for _ in range(2)]
    torch._C._set_conj(samples[1], True)
    impl = _offset([(id(x), x._cdata) for x in samples], torch.Tensor.__basicsize__)
    keys = _offset([(x._cdata, _asked(x)) for x in samples], _IMPL_BYTES)
    return None if impl is None or keys is None else (impl, keys)
