"""Which of PyTorch's operators are first rewritten in terms of those that we have."""

from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table

from opsmith.frameworks.torch.importer import is_random, lowering, name_of

# PyTorch has rules for these, but leaves them out of its table for Core ATen.
_OTHERS = """native_batch_norm native_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward
    linalg_vector_norm _batch_norm_with_update _batch_norm_no_update batch_norm_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest2d_backward
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d""".split()
# It has no rule for the operators `<<` and `>>`, which are these under other names.
_SHIFTS = {"__lshift__": torch.bitwise_left_shift, "__rshift__": torch.bitwise_right_shift}


def _is_better_whole(target: Any) -> bool:
    """A rule would hold all of attention's scores, or draw other numbers than eager code does."""
    return name_of(target).startswith("_scaled_dot_product") or is_random(target)


@cache
def table() -> dict[Any, Any]:
    rules: dict[Any, Any] = {
        t: rule for t, rule in decomposition_table.items() if name_of(t) in _OTHERS
    }
    rules |= _core_aten_decompositions_post_autograd()
    for name, shift in _SHIFTS.items():
        overloads = getattr(torch.ops.aten, name)
        rules |= dict.fromkeys((overloads.Tensor, overloads.Scalar), shift)
    return {
        target: rule
        for target, rule in rules.items()
        if getattr(target, "namespace", None) == "aten"
        and not (target._schema.is_mutable or _is_better_whole(target) or lowering(target))
    }
