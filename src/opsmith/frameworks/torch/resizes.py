"""PyTorch's resizes as one operator of ours, since its own decompositions pick other pixels than
its kernels do."""

from functools import partial
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from opsmith.frameworks.torch.traced_operators import defined
from opsmith.library.aten import resampling

_aten = torch.ops.aten
_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}
# `size` is the result's, after the channels. A factor of 0 stands for none.
_SCHEMA = "(Tensor x, SymInt[] size, str name, bool align_corners, float[] factors) -> Tensor"
RESIZE, RESIZE_BACKWARD = defined(f"resize{_SCHEMA}"), defined(f"resize_backward{_SCHEMA}")


def _fake(x: torch.Tensor, size: Any, *_: Any) -> torch.Tensor:
    shape, order = (*x.shape[:2], *size), suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)


def _eager(is_backward: bool, x: Any, size: Any, name: str, aligned: bool, factors: Any) -> Any:
    """For a node that is left to PyTorch."""
    sizes = (x.shape[2:], (*x.shape[:2], *size)) if is_backward else (size,)
    options = [aligned] * ("nearest" not in name) + [factor or None for factor in factors]
    result = getattr(_aten, name + "_backward" * is_backward).default(x, *sizes, *options)
    return result.contiguous(memory_format=suggest_memory_format(x))


for _own in (RESIZE, RESIZE_BACKWARD):
    torch.library.register_kernel(_own, None, partial(_eager, _own is RESIZE_BACKWARD))
    torch.library.register_fake(_own, _fake)


class _Resize(torch.autograd.Function):
    """Each of the two operators is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, own: Any, x: torch.Tensor, size: Any, *options: Any) -> Any:
        ctx.other = RESIZE_BACKWARD if own is RESIZE else RESIZE
        ctx.arguments = x.shape[2:], *options
        return own(x, size, *options)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, _Resize.apply(ctx.other, grad, *ctx.arguments), *[None] * len(ctx.arguments)  # type: ignore[no-untyped-call]


def _lowered(body: Any, x: Any, size: Any, name: str, align_corners: bool, factors: Any) -> Any:
    return body(x, size, _MODES[name], align_corners, [factor or None for factor in factors])


LOWERINGS = {
    RESIZE: partial(_lowered, resampling.resized),
    RESIZE_BACKWARD: partial(_lowered, resampling.resized_backward),
}


def _scaled(size: Any, factor: float) -> Any:
    fraction = resampling.as_fraction(factor)
    if fraction is None:
        return torch.sym_int(size * factor)  # type: ignore[no-untyped-call]
    return size * fraction.numerator // fraction.denominator


def _rule(name: str, overload: Any, *args: Any, **kwargs: Any) -> Any:
    names = [argument.name for argument in overload._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    x, size = given[names[0]], given["output_size"]
    factors = given.get("scale_factors") or [given.get(k) for k in names if k.startswith("scales")]
    factors = [float(factor or 0) for factor in factors or [0] * (x.dim() - 2)]
    size = size or [_scaled(*pair) for pair in zip(x.shape[2:], factors, strict=True)]
    return _Resize.apply(RESIZE, x, size, name, given.get("align_corners", False), factors)  # type: ignore[no-untyped-call]


RULES = {
    overload: partial(_rule, name, overload)
    for name in _MODES
    for overload in (getattr(_aten, name).default, getattr(_aten, name).vec)
}
