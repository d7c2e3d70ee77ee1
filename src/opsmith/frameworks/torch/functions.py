"""Gives a body's `torch.autograd.Function` its own backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree as trees

from opsmith.errors import TraceError
from opsmith.frontend.autodiff.markers import overridden, stop_gradient
from opsmith.frontend.capture import attributes, calls, natives
from opsmith.frontend.tracing.body import run_body
from opsmith.frontend.tracing.lineage import How
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, tuple_like


class _Context:
    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_tensor, args))
        self.saved_tensors: tuple[Any, ...] = ()
        self.constants: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.constants = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward mode follows from `backward`."""

    def set_materialize_grads(self, value: bool) -> None:
        """Zeros do for None."""

    def mark_dirty(self, *tensors: Any) -> None:
        raise TraceError(located("an autograd.Function cannot update its input inside an operator"))


def _is_tensor(thing: Any) -> bool:
    return isinstance(thing, torch.Tensor) or (isinstance(thing, Value) and not thing.weak)


def _with_backward(function: Any, args: Sequence[Any], results: list[Any], kept: Any) -> list[Any]:
    """All are traced values here. `kept` has the context's members."""
    elementwise, places = current().elementwise, [k for k, x in enumerate(args) if _is_tensor(x)]
    is_vjp = function.backward is _SingleLevelFunction.backward

    def backward(*grads: Value) -> tuple[Any, ...]:
        found = _call(function, "vjp" if is_vjp else "backward", context, *grads)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(args):
            raise TraceError(f"{function.__name__}.backward must return {len(args)} gradient(s)")
        return tuple(0 if found[k] is None else found[k] for k in places)

    def rule(*grads: Value) -> Any:
        return run_body(backward, grads, {}, False, elementwise)

    marked = overridden(results, [args[k] for k in places], rule, elementwise)
    # A second derivative goes through a saved result.
    new = {old.node: own for old, own in zip(results, marked, strict=True)}
    new |= {args[k].node: args[k] for k in places}
    context = calls.born(_Context(args))
    vars(context).update(trees.tree_map_only(Value, lambda x: new.get(x.node, x), kept))
    constants = {x.node for x in kept["constants"]}
    pairs = zip(results, marked, strict=True)
    return [stop_gradient(old) if old.node in constants else own for old, own in pairs]


def _call(function: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return calls.call(attributes.attribute(function, name), *args, **kwargs)


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A body's call of `function.apply`."""
    args = tuple(natives.plain(x) if isinstance(x, torch.Tensor) else x for x in args)
    context, trace = calls.born(_Context(args)), current()
    with torch.no_grad():
        if function.setup_context is _SingleLevelFunction.setup_context:
            result = _call(function, "forward", context, *args, **kwargs)
        else:
            result = _call(function, "forward", *args, **kwargs)
            _call(function, "setup_context", context, args, result)
    if not (trace.foreign or any(isinstance(x, Value) for x in args)):
        return result
    if not torch.is_grad_enabled() or not any(map(_is_tensor, args)):
        return result
    results = list(result) if isinstance(result, tuple) else [result]

    def packed(marked: list[Any]) -> Any:
        own = [
            new.made(How.RULE, old) if isinstance(old, Value) else new
            for new, old in zip(marked, results, strict=True)
        ]
        return tuple_like(result)(own) if isinstance(result, tuple) else own[0]

    if not trace.differentiating:
        return packed(results)
    if not all(map(_is_tensor, results)):
        raise TraceError(located(f"{function.__name__}.forward must return only tensors here"))

    def mark(results: list[Any], others: Any) -> list[Any]:
        return _with_backward(function, others[0], results, others[1])

    others = args, vars(context)
    marked = trace.foreign.later(mark, results, others) if trace.foreign else mark(results, others)
    return packed(marked)
