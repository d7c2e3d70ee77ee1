"""Arithmetic on sizes stays symbolic, so that its results can shape other tensors."""

import operator
from collections.abc import Callable, Sequence

from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.sizes import Dim


def _if_positive(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: function(a, b) if sizes.bounds(b)[1] > 0 <= sizes.bounds(b)[0] else None


def _negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


_RULES: dict[str, Callable[..., Dim | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
    "floor_divide": _if_positive(sizes.floordiv),
    "remainder": _if_positive(lambda a, b: a - b * sizes.floordiv(a, b)),
    "less": lambda a, b: current().shapes.is_negative(a - b),
    "less_equal": lambda a, b: current().shapes.is_negative(a - b - 1),
    "equal": lambda a, b: current().shapes.is_zero(a - b),
    "not_equal": lambda a, b: _negated(current().shapes.is_zero(a - b)),
}


def on_sizes(name: str, values: Sequence[Value]) -> Value | None:
    """The result of a primitive on sizes and Python integers, or None for other operands."""
    ops = {value.node.op for value in values}
    if "size" not in ops or ops - {"size", "const"} or name not in _RULES:
        return None
    if not all(value.weak and value.type.name == "int64" for value in values):
        return None
    result = _RULES[name](*(value.node.attr for value in values))
    return None if result is None else lift(from_dim(result))
