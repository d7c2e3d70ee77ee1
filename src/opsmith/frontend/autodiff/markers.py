"""Marks values whose gradient is not what their primitives would give."""

from collections.abc import Callable, Sequence
from typing import Any

from opsmith.frontend.tracing.ambient import records_gradients
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, constant, lift
from opsmith.ir.graph import Marker, Override, ordered
from opsmith.ir.structural import beneath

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


def attached(result: Any, operands: Sequence[Value]) -> Any:
    """An operator's result. An operand that it never read, such as an empty one, gets zeros as its
    gradient, as it does from PyTorch, and not None."""
    if not (current().differentiating and type(result) is Value and result.type.kind in "fc"):
        return result
    sources = {beneath(x.node): x for x in operands}
    read = set(ordered([result.node], lambda x: x not in sources))
    unread = [x for node, x in sources.items() if node not in read and x.type.kind in "fc"]
    if not (unread := [x for x in unread if not x.weak]):
        return result
    zeros = [constant(0, x.type.real) for x in unread]
    return overridden([result], [result, *unread], lambda g: (g, *zeros), False)[0]


@traced()
def stop_gradient(x: Any, /) -> Value:
    x = lift(x)
    return x if (node := current().detached(x.node)) is x.node else Value(node, x.weak)
