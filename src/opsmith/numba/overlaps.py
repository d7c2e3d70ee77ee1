"""Numba's ufuncs write each element of `out` before they read the next operands. So
`a[1:] += a[:-1]` is a running sum, where NumPy would read all of `a[:-1]` first."""

from collections.abc import Callable, Sequence
from typing import Any

from opsmith.frontend.staging import control, sequences
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, apply, from_dim


def are_met(out: Any, operands: Sequence[Any]) -> bool:
    """Whether a write to one of its elements may change an operand of another."""
    procedure = current().procedure
    if not (procedure and isinstance(out, Value) and out.ndim and out.place):
        return False
    others = (x.place for x in operands if isinstance(x, Value) and x.ndim and x.place)
    return any(x != out.place and procedure.may_overlap(x.memory, out.place.memory) for x in others)


def in_turn(function: Callable[..., Any], out: Value, operands: Sequence[Any]) -> Value:
    """Sets each element to the function of the operands' elements, in C order."""
    shape = out.node.shape
    arrays = [
        apply("broadcast_to", x, out.shape) if isinstance(x, Value) and x.ndim else x
        for x in operands
    ]

    def nest(*index: Any) -> None:
        if len(index) < len(shape):
            items = sequences.Items(shape[len(index)], from_dim)
            return control.for_loop(
                items, False, lambda k: nest(*index, k), None, lambda: 0, (), ()
            )
        elements = (x[index] if isinstance(x, Value) and x.ndim else x for x in arrays)
        out[index] = function(*elements)
        return None

    nest()
    return out
