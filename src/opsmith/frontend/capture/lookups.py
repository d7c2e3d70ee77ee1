"""Reads what an object or its class holds, under guards. None of the user's code runs here."""

import gc
from types import (
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

from opsmith.frontend import frames
from opsmith.frontend.capture import structures
from opsmith.frontend.capture.guards import ABSENT, Path
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import SIMPLE, kind_of
from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.special_values import Extreme, Member
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value

NATIVE_METHODS = (MethodDescriptorType, WrapperDescriptorType)


def namespace_of(cls: type) -> Path:
    """The dict behind `vars(cls)`, which is quicker to check than the proxy round it."""
    return Path.root(gc.get_referents(vars(cls))[0], cls.__name__)


def class_member(cls: type, name: str, after: type | None = None) -> Any:
    """What a class has under a name, before any descriptor acts. `after` is as for `super`."""
    stores, classes = current().stores, cls.__mro__
    for base in classes[classes.index(after) + 1 :] if after else classes:
        if structures.is_mutable_class(base) and not kind_of(base):
            path = namespace_of(base)
            found = stores.read(path, name, path.member(name))
        else:
            found = vars(base).get(name, ABSENT)
        if found is not ABSENT:
            return found
    return ABSENT


def field(thing: Any, name: str) -> Any:
    """An attribute that no Python code of the user's computes."""
    trace = current()
    if (path := trace.reads.path_of(thing)) is None:
        found = frames.on_behalf(getattr, thing, name, ABSENT)
        return trace.effects.born(found) if name == "__dict__" else found
    return trace.stores.read(path, name, path.attribute(name))


def class_of(thing: Any) -> type:
    """What `type` would give without opsmith."""
    if isinstance(thing, StandIn):
        return thing.stands_for
    if isinstance(thing, callers.SharedDType):
        return type(thing.theirs)
    if not isinstance(thing, Value):
        if (foreign := current().foreign) and type(thing) is foreign.tensor_class:
            return current().reads.class_of(thing) or foreign.stands_for
        return current().reads.class_of(thing) or type(thing)
    if thing.has_two_types or thing.may_be_none:
        raise refusal("the type of this value depends on the path that the function takes")
    if isinstance(thing, Extreme | Member):
        return thing.cls if isinstance(thing, Member) else tuple
    return current().reads.class_of(thing) or callers.real_type(
        thing.last_node, thing.weak, thing.place
    )


def overrides(thing: Any, name: str) -> bool:
    """Whether Python code that must be traced gives this special method."""
    cls = type(thing)
    if cls in SIMPLE or isinstance(thing, Value | StandIn) or kind_of(cls):
        return False
    member = class_member(cls, name)
    return member is not ABSENT and member is not None and not isinstance(member, NATIVE_METHODS)
