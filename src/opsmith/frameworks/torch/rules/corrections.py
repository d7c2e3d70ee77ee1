"""Rules for the operators whose decomposition in PyTorch differs from its kernel."""

import math
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from opsmith.frameworks.torch.rules.table import RULES, Rule, aten, checked


class _Hinged(torch.overrides.TorchFunctionMode):
    """A margin loss's kernel skips each term that is not positive, so its knee has no gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.clamp_min:
            return torch.where(args[0] > 0, args[0], 0)
        return func(*args, **(kwargs or {}))


def _margin_loss(theirs: Rule, *args: Any, **kwargs: Any) -> Any:
    with _Hinged():
        return theirs(*args, **kwargs)


def _binary_cross_entropy(theirs: Rule, x: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    x, target = (
        checked(p, (p >= 0) & (p <= 1), f"all elements of {name} should be between 0 and 1")
        for name, p in (("input", x), ("target", target))
    )
    return theirs(x, target, *args, **kwargs)


def _nll_loss_backward(theirs: Rule, grad: Any, x: Any, target: Any, *args: Any) -> Any:
    """The other classes get 0, even where the weights add up to 0."""
    axis = int(x.dim() > 1)
    classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.dim() - 1 - axis))
    return torch.where(classes == target.unsqueeze(axis), theirs(grad, x, target, *args), 0)


def _linspace(theirs: Rule, start: Any, end: Any, steps: int, **options: Any) -> Any:
    """For integers, the kernel truncates the ends first."""
    if (dtype := options.get("dtype")) and not (dtype.is_floating_point or dtype.is_complex):
        start, end = (x.long() if torch.is_tensor(x) else math.trunc(x) for x in (start, end))
    return theirs(start, end, steps, **options)


_CORRECTED: dict[Any, Any] = {
    aten.multi_margin_loss.default: _margin_loss,
    aten.multilabel_margin_loss_forward.default: _margin_loss,
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten.linspace.default: _linspace,
    aten.linspace.Tensor_Tensor: _linspace,
    aten.linspace.Tensor_Scalar: _linspace,
    aten.linspace.Scalar_Tensor: _linspace,
}
RULES.update({x: partial(rule, decomposition_table[x]) for x, rule in _CORRECTED.items()})
RULES[aten._embedding_bag_forward_only.default] = aten._embedding_bag.default
