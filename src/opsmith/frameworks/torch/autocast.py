"""What autocast does to the operands of a call that PyTorch itself never sees."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value
from opsmith.ir.dtypes import FLOAT32, FLOAT64, as_dtype

_NARROW = """matmul mm bmm addmm baddbmm mv linear vecdot scaled_dot_product_attention conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d _convolution""".split()
_WIDEST = "addcdiv addcmul atan2 cat stack dot".split()  # as promotion gives anyway


@cache
def _widens(name: str, device: str) -> bool:
    """Every other operator that has a rule runs in float32."""
    packet = getattr(torch.ops.aten, name, None)
    names = (getattr(packet, own).name() for own in (packet.overloads() if packet else ()))
    key, known = f"Autocast{device.upper()}", torch._C._dispatch_has_kernel
    return name not in _WIDEST and any(
        known(x) and torch._C._dispatch_has_kernel_for_dispatch_key(x, key) for x in names
    )


def cast(name: str, args: Sequence[Any]) -> Sequence[Any]:
    device = "cuda" if current().on_gpu else "cpu"
    if not torch.is_autocast_enabled(device) or not (name in _NARROW or _widens(name, device)):
        return args
    dtype = as_dtype(torch.get_autocast_dtype(device)) if name in _NARROW else FLOAT32

    def is_eligible(x: Any) -> bool:
        return isinstance(x, Value) and not x.weak and x.type.kind == "f" and x.type is not FLOAT64

    return [x.astype(dtype) if is_eligible(x) else x for x in args]
