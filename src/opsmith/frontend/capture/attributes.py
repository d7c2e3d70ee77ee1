"""The hooks for attributes. They follow Python's own search, and guard each step of it."""

from functools import cached_property, partial
from types import (
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from opsmith.errors import eager, is_refusal
from opsmith.frontend import frames
from opsmith.frontend.capture import calls, members, natives, outside, questions, structures
from opsmith.frontend.capture.encoded import Encoded, Records
from opsmith.frontend.capture.guards import ABSENT, Path
from opsmith.frontend.capture.lookups import NATIVE_METHODS, class_member, field, namespace_of
from opsmith.frontend.capture.standins import Container, Held, Range, StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value

_FIELDS = (MemberDescriptorType, GetSetDescriptorType)
_DESCRIBING = frozenset("shape dtype ndim size itemsize device is_cuda requires_grad".split())
# A copy of a captured array would answer these for itself.
_OF_MEMORY = frozenset(
    "base ctypes flags strides stride data_ptr storage_offset grad _base".split()
)


def _is_method(member: Any) -> bool:
    is_cythons = type(member).__name__ == "cython_function_or_method"
    return isinstance(member, (FunctionType, *NATIVE_METHODS)) or is_cythons


def _is_field(member: Any) -> bool:
    return isinstance(member, _FIELDS) or type(member).__name__ == "_tuplegetter"


def bound(member: Any, thing: Any, cls: type, name: str) -> Any:
    """A class's member, as its instance has it. With ABSENT for one, as the class has it."""
    if isinstance(member, staticmethod):
        return field(member, "__func__")
    if isinstance(member, classmethod):
        return MethodType(field(member, "__func__"), cls)
    if isinstance(member, ClassMethodDescriptorType):
        return MethodType(member, cls)
    if _is_method(member):
        return member if thing is ABSENT else MethodType(member, thing)
    if _is_field(member) or type(member) in (property, cached_property):
        if thing is ABSENT:
            return member
        if _is_field(member) or (
            type(member) is cached_property and current().reads.path_of(thing)
        ):
            return field(thing, name)
        if type(member) is property:
            return calls.call(field(member, "fget"), thing)
        store_plainly(thing, name, found := calls.call(attribute(member, "func"), thing))
        return found
    if isinstance(member, Value) or (get := class_member(type(member), "__get__")) is ABSENT:
        return member
    if isinstance(member, partial) and _is_method(get) and not isinstance(get, FunctionType):
        return member if thing is ABSENT else MethodType(member, thing)
    if type(member).__name__ == "_lru_cache_wrapper":
        return member if thing is ABSENT else MethodType(member, thing)
    return calls.call(get, member, None if thing is ABSENT else thing, cls)


def _is_data_descriptor(member: Any) -> bool:
    return not isinstance(member, Value) and hasattr(type(member), "__set__")


def _dict_of(thing: Any) -> Any:
    """None if it has none. Only `threading.local` has one that its class does not show."""
    cls = type(thing)
    has_dict = cls.__dictoffset__ or any("__dict__" in vars(x) for x in cls.__mro__)
    if not has_dict and structures.native_base(cls).__name__ != "_local":
        return None
    return field(thing, "__dict__")


def _own(thing: Any, name: str) -> Any:
    """From its dict, or ABSENT."""
    if (own := _dict_of(thing)) is None:
        return ABSENT
    if (path := current().reads.path_of(own)) is None:
        return own.get(name, ABSENT)
    return current().stores.read(path, name, path.member(name))


def _missing(thing: Any, name: str) -> Exception:
    what = (
        f"type object {thing.__name__!r}"
        if isinstance(thing, type)
        else f"{type(thing).__name__!r} object"
    )
    return eager(AttributeError, located(f"{what} has no attribute {name!r}"))


def search(thing: Any, name: str) -> Any:
    """As `object.__getattribute__`."""
    cls, found = type(thing), ABSENT
    member = class_member(cls, name)
    is_kept = type(member) is cached_property and current().reads.path_of(thing)  # by Python
    if not (_is_data_descriptor(member) or is_kept):
        if not isinstance(thing, type):
            found = _own(thing, name)
        elif (found := class_member(thing, name)) is not ABSENT:
            found = bound(found, ABSENT, thing, name)
    if found is ABSENT and member is not ABSENT:
        found = bound(member, thing, cls, name)
    if found is ABSENT and cls is MethodType:
        return attribute(field(thing, "__func__"), name)
    is_native = structures.native_base(cls) not in (*structures.BASES, type)
    if found is ABSENT and is_native and class_member(cls, "__getattr__") is ABSENT:
        found = field(thing, name)  # it may search in a way of its own, as a proxy does
    if found is ABSENT:
        raise _missing(thing, name)
    return found


def _of_module(module: ModuleType, name: str) -> Any:
    trace, path = current(), Path.root(vars(module), module.__name__)
    if name in vars(module):
        found = trace.stores.read(path, name, path.member(name))
    else:  # a module may load its members on first use
        found = trace.reads.see(Path.root(module, module.__name__).attribute(name))
    if found is ABSENT:
        raise eager(
            AttributeError, located(f"module {module.__name__!r} has no attribute {name!r}")
        )
    return found


def _of_known(thing: Any, name: str, kind: Kind) -> Any:
    """For an instance of one of the table's classes."""
    member = class_member(type(thing), name)
    if _is_method(member) and not (hasattr(thing, "__dict__") and name in vars(thing)):
        return MethodType(member, thing)
    if current().reads.path_of(thing) and kind in (
        Kind.ARRAY,
        Kind.LIBRARY,
        Kind.RANDOM,
        Kind.SINK,
    ):
        is_own = member is ABSENT or name in questions.OF_AUTOGRAD
        if kind is not Kind.ARRAY or is_own or name in _DESCRIBING:
            if (found := field(thing, name)) is ABSENT:
                raise _missing(thing, name)
            return found
        if name in _OF_MEMORY or name.startswith("__array_"):
            raise refusal(f"a captured array is a constant here, which has no `{name}` of its own")
        return attribute(natives.opened(thing), name)
    return natives.result(frames.on_behalf(getattr, thing, name))


def attribute(thing: Any, name: str, is_called: bool = False) -> Any:
    cls = type(thing)
    if isinstance(thing, Value) or current().reads.is_operand(thing):
        if name == "__class__":
            return questions.exact_class(thing)
        if (own := questions.own_attribute(thing, name)) is not ABSENT:
            return own
    if isinstance(thing, Value):
        return members.of_value(thing, name, is_called)
    if isinstance(thing, StandIn):
        if name == "__class__":
            return thing.stands_for
        if isinstance(thing, Container):
            return thing.method(name)
        if isinstance(thing, Encoded):
            return members.of_encoded(thing, name)
        if isinstance(thing, Held):
            return outside.member(thing, name)
        is_own = isinstance(thing, Range) and name in ("start", "stop", "step")
        return getattr(thing, name) if is_own else attribute(thing.concrete(), name, is_called)
    if isinstance(thing, ModuleType):
        return _of_module(thing, name)
    if cls is super:
        return _of_super(thing, name)
    if (kind := kind_of(cls)) not in (None, Kind.CONTAINER):
        return _of_known(thing, name, kind)
    try:
        if type(own := class_member(cls, "__getattribute__")) is FunctionType:
            return calls.call(own, thing, name)
        return search(thing, name)
    except AttributeError as error:
        if is_refusal(error) or (fallback := class_member(cls, "__getattr__")) is ABSENT:
            raise
    return calls.call(fallback, thing, name)


method = partial(attribute, is_called=True)


def _of_super(proxy: Any, name: str) -> Any:
    thing, cls = proxy.__self__, proxy.__self_class__
    if (member := class_member(cls, name, proxy.__thisclass__)) is ABSENT:
        raise _missing(proxy, name)
    return bound(member, ABSENT if thing is cls else thing, cls, name)


def imported(module: ModuleType, name: str) -> Any:
    if not hasattr(module, name):
        raise eager(ImportError, located(f"cannot import name {name!r} from {module.__name__!r}"))
    return attribute(module, name)


def store(name: str, is_update: bool, value: Any, thing: Any) -> None:
    if isinstance(thing, Value):
        return members.store(thing, name, value)
    if isinstance(thing, Records) and thing.has_attribute(name):
        return members.assign(thing, name, natives.plain(value))
    kind = kind_of(type(thing))
    if kind is Kind.ARRAY and not current().reads.path_of(thing):
        natives.run(setattr, (thing, name, natives.plain(value)), {})
    elif kind is Kind.LIBRARY and current().effects.is_local(thing):
        natives.change_own(setattr, (thing, name, value), {})
    elif kind not in (None, Kind.CONTAINER) or isinstance(thing, StandIn):
        raise refusal(f"a compiled function cannot set `{name}` of a {type(thing).__name__}")
    elif type(own := class_member(type(thing), "__setattr__")) is FunctionType:
        calls.call(own, thing, name, value)
    else:
        store_plainly(thing, name, value, is_update)


def store_plainly(thing: Any, name: str, value: Any, is_update: bool = False) -> None:
    """As `object.__setattr__`. A value of ABSENT deletes it."""
    trace, member = current(), class_member(type(thing), name)
    args = () if value is ABSENT else (value,)
    if type(member) is property:
        if (own := field(member, "fset" if args else "fdel")) is None:
            raise eager(AttributeError, located(f"the property {name!r} cannot be changed"))
        calls.call(own, thing, *args)
    elif _is_data_descriptor(member) and not _is_field(member):
        calls.call(attribute(member, "__set__" if args else "__delete__"), thing, *args)
    elif (path := trace.reads.path_of(thing)) is None:
        trace.effects.touch(thing)
        frames.on_behalf(object.__setattr__ if args else object.__delattr__, thing, name, *args)
    else:
        inner = path.attribute(name)
        if isinstance(thing, type):
            path = namespace_of(thing)
        elif isinstance(thing, ModuleType):
            path = Path.root(vars(thing), thing.__name__)
        elif not _is_field(member):
            if (own := _dict_of(thing)) is None:
                raise _missing(thing, name)
            path = trace.reads.path_of(own)
        assert path
        base: Any = type if isinstance(thing, type) else object
        change = base.__setattr__ if args else base.__delattr__
        inner = inner if _is_field(member) else path.member(name)
        trace.stores.store(path, name, inner, value, is_update, change, thing, name, *args)


def delete(thing: Any, name: str) -> None:
    if isinstance(thing, Value | StandIn) or kind_of(type(thing)) not in (None, Kind.CONTAINER):
        raise refusal(f"a compiled function cannot delete `{name}` of this")
    if type(own := class_member(type(thing), "__delattr__")) is FunctionType:
        calls.call(own, thing, name)
    else:
        store_plainly(thing, name, ABSENT)
