"""Gives a decomposed operator PyTorch's own derivative.

That of its decomposition differs at special points: a norm's would divide by zero at the origin.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import TorchDispatchMode

from opsmith.errors import TraceError, separate_refusals
from opsmith.frameworks.torch.importer import SYMBOLIC
from opsmith.frameworks.torch.traced_operators import later
from opsmith.frontend.autodiff.gradients import needs_gradient
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.registry import TRACERS
from opsmith.frontend.tracing.trace import current, is_tracing
from opsmith.frontend.tracing.value import Value, as_tuple


class _Attached(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Autograd detaches each result that it saves, which would stop a second derivative."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = torch.ops.aten.alias.default if func is torch.ops.aten.detach.default else func
        return func(*args, **(kwargs or {}))


def _by_autograd(target: Any, call: Any, wanted: list[Value], cotangents: Sequence[Value]) -> Any:
    """Imports the graph that PyTorch's backward pass of one call has."""
    given = {x.node: x for x in (*wanted, *trees.tree_leaves(call)) if isinstance(x, Value)}
    is_differentiated_again = current().differentiating > 1

    def backward(*tensors: torch.Tensor) -> Any:
        fakes = dict(zip(given, tensors, strict=False))
        args, kwargs = trees.tree_map_only(Value, lambda x: fakes[x.node], call)
        with torch._C.DisableTorchFunction(), _Attached():  # type: ignore[no-untyped-call]
            for k, tensor in enumerate(tensors):
                tensor.requires_grad_(k < len(wanted))
            pairs = zip(as_tuple(target(*args, **kwargs)), tensors[len(given) :], strict=True)
            results, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            options = {"create_graph": is_differentiated_again, "materialize_grads": True}
            return torch.autograd.grad(results, tensors[: len(wanted)], seeds, **options)

    return as_tuple(TRACERS["torch"](backward, [*given.values(), *cotangents], {}))


def _marked(target: Any, results: list[Value], call: Any) -> list[Value]:
    inputs = list({x.node: x for x in trees.tree_leaves(call) if isinstance(x, Value)}.values())

    def rule(*cotangents: Value) -> list[Value | None]:
        wanted = list(filter(needs_gradient, inputs))
        try:
            with separate_refusals():
                found = _by_autograd(target, call, wanted, cotangents)
        except (TraceError, RuntimeError, ValueError):
            # PyTorch has no derivative, or one with an operator that we lack. The
            # cotangents then go on into the decomposition.
            return [*[None] * len(inputs), *cotangents]
        by_node = {x.node: gradient for x, gradient in zip(wanted, found, strict=True)}
        return [*(by_node.get(x.node) for x in inputs), *[None] * len(results)]

    shapes = {x.node.shape for x in (*inputs, *results)}
    is_elementwise = current().elementwise or (
        torch.Tag.pointwise in target.tags and len(shapes) < 2
    )
    return overridden(results, [*inputs, *results], rule, is_elementwise)


def _views_any(x: torch.Tensor, others: Sequence[Any]) -> bool:
    return any(isinstance(own, torch.Tensor) and torch._C._is_alias_of(x, own) for own in others)  # type: ignore[attr-defined]


def decomposed(target: Any, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `rule` gives. In a body that is being differentiated, it has `target`'s derivative."""
    result = rule(*args, **kwargs)
    if not is_tracing() or result is NotImplemented:
        return result
    leaves = trees.tree_leaves((args, kwargs))
    if not target.is_view and isinstance(result, torch.Tensor) and _views_any(result, leaves):
        result = result.clone()  # the body may write to it
    if not current().differentiating:
        return result
    results, structure = trees.tree_flatten(result)
    # An operator that takes a size only moves elements, so it has no special points.
    if any(isinstance(x, SYMBOLIC) for x in leaves) or target.is_view:
        return result
    if not all(isinstance(x, torch.Tensor) for x in results):
        return result
    return trees.tree_unflatten(later(partial(_marked, target), results, (args, kwargs)), structure)
