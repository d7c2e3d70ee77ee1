"""opsmith in PyTorch."""

from typing import Any

from opsmith.frontend.registry import importing

__all__ = ["explain", "register"]


def register(operator: Any) -> Any:
    """Defines every variant of an operator under `torch.ops`, and returns its entry there."""
    with importing("torch"):
        from opsmith.frameworks.torch import registration
    return registration.register(operator)


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `model` through the opsmith backend, and reports what was fused and what was not."""
    with importing("torch"):
        from opsmith.frameworks.torch import dynamo
    return dynamo.explain(model, *args, **kwargs)
