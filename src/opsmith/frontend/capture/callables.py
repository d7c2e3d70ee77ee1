"""The handlers for each kind of callable. A Python function that the table lacks is traced."""

import dis
import operator
from contextlib import suppress
from enum import Enum, EnumType
from functools import lru_cache, partial, reduce
from types import CodeType, FunctionType, ModuleType
from typing import Any

from opsmith.errors import NeedsProcedure, TraceError, Undecidable, separate_refusals
from opsmith.frontend import frames
from opsmith.frontend.capture import (
    attributes,
    growing,
    instrument,
    lookups,
    natives,
    rules,
    structures,
    table,
    variables,
)
from opsmith.frontend.capture.calls import born, call
from opsmith.frontend.capture.guards import ABSENT, Path, Test
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import METHODS, Handler, Kind, kind_of
from opsmith.frontend.frames import is_ours
from opsmith.frontend.staging import control, outlining, recursion, rewriting
from opsmith.frontend.staging.branches import explore, merged
from opsmith.frontend.staging.lessons import or_in_memory
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.special_values import Member
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.dtypes import INT64

_DEEPEST = 40  # calls and loops of a procedure, one in another
_RECURSION_COST = 100, 1000  # in steps, in a graph and in a procedure
_GENERATOR = 0x20 | 0x80 | 0x200  # flags of code whose call only makes an object
_CODE = FunctionType.__code__
RECALLED: set[CodeType] = set()  # of functions that only look up what they have kept


class _TooDeep(TraceError):
    pass


@lru_cache(maxsize=4096)
def _has_jumps(code: CodeType) -> bool:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return not set(dis.hasjrel).isdisjoint(code.co_code[::2]) or any(map(_has_jumps, inner))


def traceable(
    function: FunctionType, count: int, is_root: bool = False
) -> tuple[FunctionType, bool]:
    """A copy that can run on traced values, for a call with `count` positional arguments, and
    whether its branches and loops were rewritten."""
    trace = current()
    if trace.dialect:
        trace.dialect.enter(function)
    path = trace.reads.path_of(function) or Path.root(function, function.__name__)
    code = function.__code__
    if not is_root:  # a notebook may reload its code, and a call may bring another closure
        trace.reads.guard(
            path.descriptor(_CODE), Test.IS, code := trace.reads.fetch(path.descriptor(_CODE))
        )
    if path.parent:
        trace.reads.guard(path.attribute("__globals__"), Test.IS, function.__globals__)
    is_staged = bool(trace.procedure) or _has_jumps(code)
    staged = rewriting.staged(code, code.co_filename) if is_staged else None
    scope = variables.Scope(function, control.NAMES)
    own = instrument.instrumented(staged or code, code.co_filename, bool(trace.dialect))
    copy = FunctionType(own, scope, function.__name__, None, variables.closure(function, path))
    if count < code.co_argcount and function.__defaults__:
        copy.__defaults__ = trace.reads.see(path.attribute("__defaults__"))
    if code.co_kwonlyargcount and function.__kwdefaults__ and not is_root:
        copy.__kwdefaults__ = natives.opened(trace.reads.see(path.attribute("__kwdefaults__")))
    elif function.__kwdefaults__:
        copy.__kwdefaults__ = {
            k: trace.reads.adopt(x, k) for k, x in function.__kwdefaults__.items()
        }
    return copy, staged is not None


def outermost(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The call of a body. Whoever runs it joins its branches."""
    if is_ours(function):
        return function(*args, **kwargs)
    function = current().reads.adopt(function, getattr(function, "__name__", "self"))
    if table.handler_of(function) is not python_function or frames.is_traced_function(function):
        return call(function, *args, **kwargs)
    copy, is_staged = traceable(function, len(args), is_root=True)
    run, procedure = partial(copy, *args, **kwargs), current().procedure
    if procedure and is_staged and len(procedure.joins) == 1 and not current().budget.running:
        procedure.joins[0].is_next = True
    return _without_source(run) if procedure and not is_staged else run()


def python_function(function: FunctionType, args: Any, kwargs: dict[str, Any]) -> Any:
    if is_ours(function):
        return natives.ours(function, args, kwargs)
    if function.__code__ in RECALLED:
        return rules.recalled(function, args, kwargs)
    trace, copy, is_staged = current(), function, rewriting.is_staged(function.__code__)
    is_recursive = recursion.is_recursive(function)
    if not frames.is_traced_function(function):
        copy, is_staged = traceable(function, 0 if is_recursive else len(args))
    if is_recursive and is_staged:
        return recursion.call(function, copy, args, kwargs)
    code, budget, procedure = copy.__code__, trace.budget, trace.procedure
    if code.co_flags & _GENERATOR:
        return born(copy(*args, **kwargs))
    budget.spend(_RECURSION_COST[bool(procedure)] if budget.running[code] else 1)
    if procedure and len(procedure.joins) > _DEEPEST:
        raise _TooDeep(located(f"{function.__name__} calls itself; write a loop"))
    budget.running[code] += 1
    try:
        if procedure and not is_staged:
            return _without_source(partial(copy, *args, **kwargs))
        if procedure:
            return outlining.call(function, partial(_inlined, function, copy), args, kwargs)
        if not (is_staged or _has_jumps(code)):
            return copy(*args, **kwargs)
        return merged(partial(copy, *args, **kwargs))
    except _TooDeep as error:
        raise error.with_traceback(None) from None  # which would be of hundreds of frames
    finally:
        budget.running[code] -= 1


def _inlined(function: FunctionType, copy: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    with recursion.entered(function, current().effects.position()):
        return copy(*args, **kwargs)


def _without_source(run: Any) -> Any:
    """In a procedure, such a function's branches on the data can only become selects."""
    trace = current()
    procedure, changes = trace.staged(), trace.effects.changes
    size, mark, contents = len(procedure.block), procedure.mark(), dict(trace.stores.contents)
    try:
        with procedure.attempt(), trace.effects.barrier(False):
            return run()
    except Undecidable:
        if trace.effects.changes != changes:
            raise
    del procedure.block[size:]
    procedure.forget(mark)
    trace.stores.contents = contents
    with trace.effects.barrier(True):
        return explore(run)


def _handler_of_method(function: Any, owner: Any) -> Handler | None:
    cls = (
        owner
        if isinstance(owner, type)
        else owner.stands_for
        if isinstance(owner, StandIn)
        else type(owner)
    )
    name, home, kind = function.__name__, getattr(function, "__objclass__", None), kind_of(cls)
    if home is None and kind in (None, Kind.CONTAINER):
        return None
    homes = [home] if kind is None or home is type else [x for x in cls.__mro__ if x is not object]
    keys = [*((x, name) for x in homes), *homes, kind if home is not type else None]
    keys += (
        [kind_of(home), BaseException if issubclass(home, BaseException) else None] if home else []
    )
    return next((METHODS[key] for key in keys if key in METHODS), natives.refused)


def native_method(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Such as `list.append`, with its object first."""
    current().reads.pin(method)
    if args and isinstance(args[0], Value | StandIn):
        return call(attributes.method(args[0], method.__name__), *args[1:], **kwargs)
    handler = _handler_of_method(method, args[0]) if args else natives.as_it_is
    assert handler
    with or_in_memory(current().effects.site_of(args[0]) if args else None):
        return handler(method, args, kwargs)


def bound_method(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner, function = lookups.field(method, "__self__"), lookups.field(method, "__func__")
    if isinstance(owner, Value) and is_ours(function):
        return natives.ours(function, (owner, *args), kwargs)
    is_listed = table.is_listed(function) or not hasattr(function, "__name__")
    if (
        not is_listed
        and not isinstance(owner, Value)
        and (handler := _handler_of_method(function, owner))
    ):
        with or_in_memory(current().effects.site_of(owner)):
            return handler(function, (owner, *args), kwargs)
    return call(function, owner, *args, **kwargs)


def builtin(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One that the table does not list can only be a method."""
    owner, name = lookups.field(function, "__self__"), lookups.field(function, "__name__")
    if owner is None or isinstance(owner, ModuleType):
        return natives.refused(function)
    if isinstance(owner, Value):
        return call(attributes.method(owner, name), *args, **kwargs)
    if name == "__new__":
        return METHODS.get((owner, name), _allocate)(function, args, kwargs)
    found = (vars(x).get(name) for x in (*getattr(owner, "__mro__", ()), *type(owner).__mro__))
    if (own := next((x for x in found if hasattr(x, "__objclass__")), None)) is None:
        return natives.refused(function)
    return call(own, owner, *args, **kwargs)


def _allocate(new: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base = new.__self__
    if kind_of(base) is Kind.CONSTANT:
        return natives.pure(new, args, kwargs)
    if issubclass(base, BaseException):
        return natives.as_it_is(new, args, kwargs)
    if base in structures.BASES:
        return natives.as_it_is(new, args[:1], {})
    return natives.refused(args[0] if args else new)


def _member(cls: EnumType, x: Value) -> Any:
    """`cls(x)`, in a procedure."""
    with suppress(NeedsProcedure), separate_refusals():
        x = natives.fixed(x)
    if not isinstance(x, Value):
        return call(cls, x)
    has_fallback = any("_missing_" in vars(own) for own in cls.__mro__ if own is not Enum)
    if not issubclass(cls, int) or has_fallback or x.ndim or not x.type.is_integer:
        raise refusal(
            f"which member of {cls.__name__} this is depends on the data. That needs an integer, "
            "and an IntEnum with no `_missing_`"
        )
    x = Value(convert(x, INT64), weak=True)
    is_other = reduce(operator.and_, (x != int(own) for own in cls), lift(True))  # type: ignore[attr-defined]
    current().check(is_other.node, ValueError, located(f"a value is not a valid {cls.__name__}"))
    return Member(x.node, cls)


def construct(cls: type, args: Any, kwargs: dict[str, Any]) -> Any:
    is_of_value = len(args) == 1 and isinstance(args[0], Value) and not kwargs
    if isinstance(cls, EnumType) and is_of_value and current().procedure:
        return _member(cls, args[0])
    if (kind := kind_of(cls)) not in (None, Kind.CONTAINER):
        return METHODS.get((kind, "__new__"), natives.refused)(cls, args, kwargs)
    if type(own := lookups.class_member(type(cls), "__call__")) is FunctionType:
        return call(own, cls, *args, **kwargs)
    if cls in (list, dict, set) and len(args) < 2 and not kwargs:
        return growing.made(cls, partial(instantiate, cls, args, kwargs), (*args, ())[0])
    return instantiate(cls, args, kwargs)


def instantiate(cls: type, args: Any, kwargs: dict[str, Any]) -> Any:
    """As `type.__call__`."""
    new = attributes.bound(lookups.class_member(cls, "__new__"), ABSENT, cls, "__new__")
    thing = call(new, cls, *args, **kwargs)
    if isinstance(thing, cls):
        initialise = lookups.class_member(type(thing), "__init__")
        if initialise is not object.__init__:
            call(initialise, thing, *args, **kwargs)
        elif new is object.__new__ and (args or kwargs):
            frames.on_behalf(cls, *args, **kwargs)  # which raises
    return thing
