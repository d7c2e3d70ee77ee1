"""Holds the rules, and has what they share."""

from collections.abc import Callable
from typing import Any

import torch

from opsmith.frameworks.torch.traced_operators import CHECKED
from opsmith.frameworks.torch.transforms import TRANSFORMS

Rule = Callable[..., Any]
aten = torch.ops.aten
RULES: dict[Any, Rule] = {}
# The backend leaves these, as PyTorch has a kernel made for each, or the data gives a size.
LEFT_TO_PYTORCH: set[Any] = set(TRANSFORMS)
# By the function that a body calls, where PyTorch's tracer would take that apart before any rule.
SPELLED: dict[Any, Rule] = {}


def rule(*targets: Any, in_backend: bool = True) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(targets, function))
        LEFT_TO_PYTORCH.update(() if in_backend else targets)
        return function

    return add


def spells(*functions: Any) -> Callable[[Rule], Rule]:
    """An exported model keeps the operators among them whole, so those get it as a rule too."""
    targets = [x for x in functions if isinstance(x, torch._ops.OpOverload)]

    def add(function: Rule) -> Rule:
        SPELLED.update(dict.fromkeys((*functions, *(x.overloadpacket for x in targets)), function))
        return rule(*targets, in_backend=False)(function)

    return add


def require(holds: Any, message: str, kind: type[Exception] = RuntimeError) -> None:
    """Of sizes and options."""
    torch._check_with(kind, holds, lambda: message)


def checked(x: torch.Tensor, holds: torch.Tensor, message: str) -> Any:
    """`x`, unless a test of the data fails."""
    return CHECKED(x, ~holds, message)


def counted(count: Any, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(count, device=like.device)


def as_rows(x: torch.Tensor, dim: int) -> torch.Tensor:
    """With that dimension last. A scalar counts as having one."""
    return torch.atleast_1d(x).movedim(dim, -1)  # type: ignore[no-untyped-call,no-any-return]
