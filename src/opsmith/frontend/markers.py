"""Marks values whose gradient is not what their primitives would give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, lift, traced
from opsmith.ir.graph import Node

# Takes a cotangent for each result, and returns one, or None, for each input.
Rule = Callable[..., Sequence[Any]]


@dataclass(eq=False, repr=False)
class Override:
    """The `attr` of the "identity" nodes that stand for its results."""

    inputs: Sequence[Node]
    rule: Rule
    elementwise: bool
    results: list[Node] = field(default_factory=list)

    def __repr__(self) -> str:
        return "override"


def overridden(
    results: Sequence[Value], inputs: Sequence[Value], rule: Rule, elementwise: bool = True
) -> list[Value]:
    """`results`, with the gradient that `rule` gives. It costs nothing unless one is wanted."""
    trace = current()
    if not trace.differentiating:
        return list(results)
    override = Override([value.node for value in inputs], rule, elementwise)
    for index, value in enumerate(results):
        override.results.append(
            trace.emit("identity", (value.node,), value.type, (override, index))
        )
    return [Value(node, value.weak) for node, value in zip(override.results, results, strict=True)]


@traced()
def stop_gradient(x: Any, /) -> Value:
    return overridden([lift(x)], [], lambda g: ())[0]
