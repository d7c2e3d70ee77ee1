"""Arithmetic on sizes stays symbolic, so that its results can shape other tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from opsmith.errors import InvalidValueError, eager
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Node, ordered
from opsmith.ir.leaves import SizeValue
from opsmith.ir.primitives import INVERT
from opsmith.ir.sizes import Dim


def _if_positive(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: function(a, b) if sizes.bounds(b)[1] > 0 <= sizes.bounds(b)[0] else None


def _is_negative(dim: Dim) -> bool | None:
    """None leaves the test of a declared size to the kernel."""
    shapes, (low, high) = current().shapes, sizes.bounds(dim)
    return None if low < 0 <= high and shapes.is_declared(dim) else shapes.is_negative(dim)


def _compare(dim: Dim, equal: bool) -> bool | None:
    shapes, (low, high) = current().shapes, sizes.bounds(dim)
    return None if low <= 0 <= high and shapes.is_declared(dim) else shapes.is_zero(dim) == equal


_RULES: dict[str, Callable[..., Dim | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
    "floor_divide": _if_positive(sizes.floordiv),
    "remainder": _if_positive(lambda a, b: a - b * sizes.floordiv(a, b)),
    "less": lambda a, b: _is_negative(a - b),
    "less_equal": lambda a, b: _is_negative(a - b - 1),
    "equal": lambda a, b: _compare(a - b, True),
    "not_equal": lambda a, b: _compare(a - b, False),
}


def _dim(node: Node) -> Any:
    """A size or a constant, and None for anything else."""
    return node.op.dim if isinstance(node.op, SizeValue) else node.number


def on_sizes(name: str, values: Sequence[Value]) -> Value | None:
    """The result of a primitive on sizes and Python integers, or None for other operands."""
    if name not in _RULES or not any(value.is_size for value in values):
        return None
    dims = [_dim(value.node) for value in values]
    if None in dims or not all(value.weak and value.type.name == "int64" for value in values):
        return None
    result = _RULES[name](*dims)
    return None if result is None else lift(from_dim(result))


def _truth(condition: Node, known: dict[Node, Dim]) -> Dim | None:
    """1 where a test of sizes holds, and 0 elsewhere."""
    name, dims = condition.op.name, list(map(_dim, condition.args))
    if condition.number is not None:
        return int(condition.number)
    if name in TESTS and None not in dims:
        return TESTS[name](dims[1] - dims[0]) if condition.args[0].dtype.is_integer else None
    if name in LOGIC and all(x in known for x in condition.args):
        return LOGIC[name](*map(known.__getitem__, condition.args))
    return None


def _is_positive(dim: Dim) -> Dim:
    return sizes.positive_part(dim) - sizes.positive_part(dim - 1)


TESTS: dict[str, Callable[[Dim], Dim]] = {
    "less": _is_positive,
    "less_equal": lambda gap: _is_positive(gap + 1),
    "equal": lambda gap: _is_positive(gap + 1) - _is_positive(gap),
    "not_equal": lambda gap: 1 - _is_positive(gap + 1) + _is_positive(gap),
}
LOGIC: dict[str, Callable[..., Dim]] = {
    "bitwise_and": operator.mul,
    "bitwise_or": lambda a, b: a + b - a * b,
    "bitwise_invert": lambda a: 1 - a,
    "where": lambda test, yes, no: test * yes + (1 - test) * no,
}


def insist(condition: Any, message: str, kind: type[Exception] = InvalidValueError) -> None:
    """Makes a call fail unless a test holds: before anything runs, if it is a test of sizes."""
    trace, root, known = current(), lift(condition).node, dict[Node, Dim]()
    for node in ordered([root], lambda node: node.op.name in LOGIC):
        if node.dtype is BOOL and (truth := _truth(node, known)) is not None:
            known[node] = truth
    if root not in known or (trace.is_conditional() and root.number is None):
        trace.check(trace.emit(INVERT, (root,), BOOL), kind, message)
    elif not trace.shapes.require(1 - known[root], kind, message):
        raise eager(kind, message)
