"""Whether eager code's call would give a new object, or the very array that it was given.

A result about which neither is known may be any array whose memory it may share, so that `is`
refuses to compare the two.
"""

from collections.abc import Sequence
from typing import Any

from opsmith.frontend.tracing.memory import Memory
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, values_in

# These give their argument if they have nothing to change.
_SAME = {
    "numpy": frozenset("ascontiguousarray atleast_1d atleast_2d atleast_3d real squeeze".split()),
    "torch": frozenset("contiguous flatten real".split()),
}
_ALWAYS_NEW = """getitem reshape ravel transpose swapaxes view copy copy_in_order add subtract
    multiply divide pow"""
_NEW = {
    "numpy": frozenset(f"{_ALWAYS_NEW} array astype broadcast_to flatten positive".split()),
    "torch": frozenset(f"{_ALWAYS_NEW} clone detach expand permute squeeze t unsqueeze".split()),
}


def settled(name: str, args: Sequence[Any], result: Any) -> Any:
    """The result of the user's call of this function or method."""
    given = [x for x in values_in(args) if x.place]
    framework = current().promotion.name
    for y in values_in([result]):
        if not y.place or any(y is x for x in given):
            continue
        if name in _NEW.get(framework, ()):
            y.is_distinct = True
            continue
        for x in (x for x in given if (x.type, x.ndim) == (y.type, y.ndim)):
            if x.placed().memory is y.place.memory:
                is_whole = y is result and x.last_node.shape == y.last_node.shape
                if is_whole and name in _SAME.get(framework, ()):
                    return x
            elif x.last_node is y.last_node:  # the call had nothing to compute
                y.is_distinct = False
                y.place.memory.twins.append(x.placed().memory)
    return result


def memories(x: Value) -> list[Memory]:
    """Those of all the arrays that it may be."""
    found = [x.placed().memory]
    for memory in () if x.is_distinct else found:
        others = (*memory.twins, *(other for other, _ in memory.doubts))
        found += [other for other in dict.fromkeys(others) if other not in found]
    return found
