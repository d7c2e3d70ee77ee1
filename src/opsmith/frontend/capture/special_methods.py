"""Calls an object's special methods as Python does: by its class."""

from typing import Any

from opsmith.errors import eager
from opsmith.frontend import frames
from opsmith.frontend.capture import (
    attributes,
    calls,
    lookups,
)
from opsmith.frontend.capture.guards import ABSENT
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.table import SIMPLE
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value


def special(thing: Any, name: str, *args: Any) -> Any:
    """The result of one of its class's special methods, or ABSENT if it has none."""
    cls = type(thing)
    if (member := lookups.class_member(cls, name)) is ABSENT or member is None:
        return ABSENT
    return calls.call(attributes.bound(member, thing, cls, name), *args)


def truth(thing: Any) -> bool:
    if type(thing) in SIMPLE or isinstance(thing, Value):
        return frames.on_behalf(bool, thing)  # type: ignore[no-any-return]
    if isinstance(thing, StandIn):
        return truth(thing.concrete())
    for name in ("__bool__", "__len__"):
        if (found := special(thing, name)) is not ABSENT:
            return truth(found)
    return True


def unsupported(thing: Any, problem: str) -> Exception:
    return eager(TypeError, located(f"{lookups.class_of(thing).__name__!r} object {problem}"))
