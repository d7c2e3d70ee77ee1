"""Marks values whose gradient is not what their primitives would give."""

from collections.abc import Callable, Sequence
from typing import Any

from opsmith.frontend.tracing.ambient import records_gradients
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.graph import Marker, Override

Rule = Callable[..., Sequence[Any]]


def overridden(
    results: Sequence[Value], inputs: Sequence[Value], rule: Rule, elementwise: bool = True
) -> list[Value]:
    """`results`, with the gradient that `rule` gives. It costs nothing unless one is wanted."""
    trace = current()
    if not trace.differentiating or not records_gradients():
        return list(results)
    contents = dict(trace.path.contents)

    def as_it_was(*cotangents: Value) -> Sequence[Any]:
        """The rule reads tensors that the body may write to later."""
        now, trace.path.contents = trace.path.contents, contents
        try:
            return rule(*cotangents)
        finally:
            trace.path.contents = now

    override = Override([value.node for value in inputs], as_it_was, elementwise)
    for index, value in enumerate(results):
        override.results.append(trace.emit(Marker(override, index), (value.node,), value.type))
    return [Value(node, value.weak) for node, value in zip(override.results, results, strict=True)]


@traced()
def stop_gradient(x: Any, /) -> Value:
    x = lift(x)
    return x if (node := current().detached(x.node)) is x.node else Value(node, x.weak)
