"""What a tensor of a `jit` function's graph would be in eager code, where the path decides.

A branch or a loop of a graph gives a new tensor. Eagerly that may be one of the caller's, or a
Python number that no trip has replaced. A traced integer says which, for the call to return.
"""

from collections.abc import Sequence
from typing import Any

from opsmith.frontend.capture.state import current
from opsmith.frontend.registry import TENSOR_FRAMEWORKS
from opsmith.frontend.staging import routes
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.lineage import How, Lineage, lineage_of
from opsmith.frontend.tracing.memory import Memory
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, constant, lift
from opsmith.ir.dtypes import BOOL, INT64
from opsmith.ir.graph import Node

# A positive code is one more than the index of the caller's operand, or is a view's of routes.py.
NEW = 0
NUMBERS: dict[int, type] = {-1: bool, -2: int, -3: float, -4: complex}
_CODES = {"b": -1, "i": -2, "u": -2, "f": -3, "c": -4}


def are_kept() -> bool:
    trace = current()
    is_graph = trace.captures.policy.has_effects and not (trace.recorder or trace.elementwise)
    return is_graph and trace.ambient.framework in TENSOR_FRAMEWORKS


def code(number: int) -> Value:
    return constant(number, INT64)


def of(thing: Any) -> Value | None:
    """None for a tensor that is always new."""
    if not are_kept():
        return None
    x = lift(thing)
    if x.weak:
        return code(_CODES[x.type.kind])
    if not x.place:
        return None
    base, chain = x, list[Lineage]()
    while (lineage := lineage_of(base)) and lineage.how is not How.CHOICE:
        base, chain = lineage.bases[0], [lineage, *chain]
    if chain:
        own = of(base)
        if own is None or (own.node.number is not None and own.node.number <= NEW):
            return None
        current().eager.viewed.add(base.placed().memory)
        return where(own > NEW, routes.encoded(own, chain), code(NEW))
    if lineage and any(side.place == x.place for side in lineage.bases):
        return chosen(lineage.by, *map(of, lineage.bases))
    if (index := operand_of(x)) is not None:
        return code(index + 1)
    if x.place.steps:
        return None
    return (
        routes.born(x.place.memory) if (own := of_content(x.place.memory, x.node)) is None else own
    )


def operand_of(x: Value) -> int | None:
    """Which of the caller's tensors it is, on every path."""
    place, trace = x.placed(), current()
    operands, path = list(trace.captures.operands or ()), trace.reads.owner(place.memory)
    return operands.index(path) if path in operands and not (place.steps or place.lineage) else None


def may_be_callers(x: Value) -> bool:
    """As an operand, or as a result that a loop gives."""
    if current().eager.births is not None:
        return True
    return operand_of(x) is not None or (x.placed().memory.has_origin and of(x) is not None)


def of_content(memory: Memory, content: Node) -> Value | None:
    """A copy has the same node in other memory, and is always new."""
    found = current().eager.origins.get(content) if memory.has_origin else None
    return None if found is None else Value(found)


def note(memory: Memory, content: Node, origin: Value | None) -> None:
    if origin is not None:
        memory.has_origin, current().eager.origins[content] = True, origin.node


def give(x: Value, origin: Value | None) -> Value:
    if x.place:
        note(x.place.memory, x.node, origin)
    return x


def or_new(origin: Value | None) -> Value:
    return code(NEW) if origin is None else origin


def chosen(condition: Value, yes: Value | None, no: Value | None) -> Value | None:
    if yes is None and no is None:
        return None
    return where(condition, or_new(yes), or_new(no))


@traced()
def with_origin(name: str, operands: Sequence[Value], result: Any) -> Any:
    """The result of one of Python's operators is a number if all of its operands are."""
    if not isinstance(result, Value) or result.ndim:
        return result
    if any(x.place and not x.place.memory.has_origin for x in operands):
        return result
    if any(x and x.how is not How.CHOICE for x in map(lineage_of, operands)):
        return result
    codes = [own for x in operands if (own := of(x)) is not None]
    if len(codes) < len(operands):
        return result
    is_number, widest = codes[0] < NEW, code(_CODES["f" if name == "divide" else "i"])
    for own in codes:
        is_number, widest = is_number & (own < NEW), FUNCTIONS["minimum"](widest, own)
    if is_number.node.number == 0 or any((x.node.number or NEW) > NEW for x in codes):
        return result
    if name in ("divide", "floor_divide", "remainder"):
        by_zero = is_number & (operands[1] == 0)
        current().check(by_zero.node, ZeroDivisionError, located("division by zero"))
    own = code(_CODES["b"]) if result.type is BOOL else widest
    return give(result, chosen(is_number, own, None))
