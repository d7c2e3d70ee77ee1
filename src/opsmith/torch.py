"""opsmith in PyTorch."""

from typing import Any

from opsmith.frontend.frameworks import part

__all__ = ["explain", "register"]


def register(operator: Any) -> Any:
    """Defines every variant of an operator under `torch.ops`, and returns its entry there."""
    return part("torch.registration").register(operator)


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `model` through the opsmith backend, and reports what was fused and what was not."""
    return part("torch.backend").explain(model, *args, **kwargs)
