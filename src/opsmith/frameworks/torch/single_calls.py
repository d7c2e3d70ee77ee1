"""A call of PyTorch's that has no operator of ours. PyTorch traces it, for a body of any kind."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as trees

from opsmith.errors import NeedsProcedure, TraceError, separate_refusals
from opsmith.frameworks.torch import elements, importer
from opsmith.frameworks.torch.tracing import TracedBody
from opsmith.frontend.tracing.lineage import How
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value


def _as_known(x: Any) -> Any:
    """A traced number's value, if it has one. The trace fixes a size that is given as an option."""
    if not (isinstance(x, Value) and x.weak):
        return x
    if x.node.number is not None:
        return x.node.number
    if x.type.kind == "b":
        return bool(x)
    with suppress(NeedsProcedure), separate_refusals():
        return operator.index(x) if x.type.is_integer else x
    return x


@dataclass
class _Call:
    operator: Any
    args: Any
    kwargs: Any

    def __call__(self, x: torch.Tensor) -> Any:
        return self.operator(x, *self.args, **self.kwargs)


def _viewed(node: Any, traced: TracedBody) -> Any:
    """Its value as a view of an input, which a write must reach. None if it is no such view."""
    if not isinstance(node, fx.Node) or node.op == "placeholder":
        return traced.known.get(node)
    if not (node.target is operator.getitem or getattr(node.target, "is_view", False)):
        return None
    if (base := _viewed(node.args[0], traced)) is None:
        return None
    if node.target is operator.getitem:
        return base[node.args[1]]
    value = partial(importer.value_of, values=traced.known, symbols=traced.symbols)
    given: Any = fx.node.map_arg((node.args[1:], node.kwargs), value)
    lower: Any = importer.lowering(node.target)
    is_strided = importer.name_of(node.target) == "as_strided"
    result = handed_over(
        traced.known[node] if is_strided else lower(base, *given[0], **given[1]), base
    )
    is_fixed = len(node.all_input_nodes) == 1 and isinstance(result, Value)
    if is_fixed and not (result.place and result.place.lineage):
        return result.made(How.CALL, base, by=_Call(node.target, node.args[1:], node.kwargs))
    return result


def traced_call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    leaves, structure = trees.tree_flatten((args, kwargs))
    leaves, name, structures = list(map(_as_known, leaves)), function.__name__, list[Any]()

    def body(*filled: Any) -> Any:
        args, kwargs = trees.tree_unflatten(filled, structure)
        results, own = trees.tree_flatten(function(*args, **kwargs))
        structures.append(own)
        # Any other answer may be about memory or strides, which a traced tensor does not have.
        if not all(isinstance(x, torch.Tensor | None) for x in results):
            raise TraceError(located(f"torch's {name} is not supported here"))
        return results

    body.__name__ = name
    try:
        with torch.enable_grad():  # `no_grad` acts as the graph is imported, and keeps its views
            traced = TracedBody(body, leaves, {}, passes_numbers=True)
    except (TraceError, TypeError, RuntimeError, IndexError, ValueError) as error:
        if not any(isinstance(x, Value) and x.weak for x in leaves):
            if current().elementwise:  # it was given vectors
                raise elements.refusal(name) from error
            raise
        problem = f"{name} needs fixed options; name them in `static=`, or capture them"
        raise TraceError(located(problem)) from error
    results = traced.imported()
    if not current().elementwise:
        nodes: Any = traced.graph.output_node().args[0]
        for k, (node, same) in enumerate(zip(nodes, traced.returned, strict=True)):
            view = _viewed(node, traced) if same is None else same
            results[k] = handed_over(results[k]) if view is None else view
    return trees.tree_unflatten(results, structures[-1])
