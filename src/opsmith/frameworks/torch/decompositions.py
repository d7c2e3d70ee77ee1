"""Which of PyTorch's operators are first rewritten in terms of those that we have."""

from functools import cache
from typing import Any

import torch

from opsmith.frameworks.torch.importer import lowering, name_of

# Besides the pointwise ones. Others, such as attention, are better left whole.
_NAMES = """native_layer_norm_backward _softmax_backward_data _log_softmax_backward_data mse_loss
    mse_loss_backward gelu_backward silu_backward elu_backward leaky_relu_backward softplus_backward
    hardtanh_backward threshold_backward hardswish_backward mish glu
    hardsigmoid_backward _safe_softmax baddbmm mv dot linalg_vector_norm l1_loss smooth_l1_loss
    huber_loss expand_as repeat_interleave _fused_rms_norm _fused_rms_norm_backward""".split()


@cache
def table() -> dict[Any, Any]:
    return {
        target: function
        for target, function in torch._decomp.decomposition_table.items()
        if isinstance(target, torch._ops.OpOverload)
        and target.namespace == "aten"
        and (name_of(target) in _NAMES or torch.Tag.pointwise in target.tags)
        and not target._schema.is_mutable
        and lowering(target) is None
        and (target in _core() or name_of(target) in _NAMES)
    }


@cache
def _core() -> dict[Any, Any]:
    return torch._decomp._core_aten_decompositions_post_autograd()


def may_serve(name: str) -> bool:
    """Whether PyTorch's tracer may rewrite this function in what we have. A loss or a layer
    counts only if it has a rule here."""
    if name in {name_of(target) for target in table()}:
        return True
    return not hasattr(torch.nn.functional, name) and any(
        torch._C._dispatch_has_kernel(own)
        and torch._C._dispatch_has_kernel_for_dispatch_key(own, "CompositeImplicitAutograd")
        for own in [f"aten::{name}"]
    )
