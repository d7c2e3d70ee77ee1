"""The hook for calls. The table says what each does; a Python function that it lacks is traced."""

import dis
from collections import Counter
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from opsmith.errors import TraceError, Undecidable, eager
from opsmith.frontend import frames
from opsmith.frontend.capture import (
    attributes,
    instrument,
    members,
    natives,
    rules,
    structures,
    table,
    variables,
)
from opsmith.frontend.capture.guards import ABSENT, Path, Test
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import METHODS, Handler, Kind, kind_of
from opsmith.frontend.frames import is_ours
from opsmith.frontend.staging import control, rewriting
from opsmith.frontend.staging.branches import explore, merged
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value

_DEEPEST = 40  # calls and loops of a procedure, one in another
_MOST_STEPS = 3_000_000  # operators, in one trace
_RECURSION_COST = 100, 1000  # in steps, in a graph and in a procedure
_GENERATOR = 0x20 | 0x80 | 0x200  # flags of code whose call only makes an object
_CODE = FunctionType.__code__
RECALLED: set[CodeType] = set()  # of functions that only look up what they have kept


class _TooDeep(TraceError):
    pass


class Budget:
    """Ends a trace that Python's own loops or recursion would keep going for minutes."""

    def __init__(self) -> None:
        self.left = _MOST_STEPS
        self.running: Counter[CodeType] = Counter()

    def spend(self, steps: int = 1) -> None:
        self.left -= steps
        if self.left < 0:
            raise refusal(
                "tracing this takes too long, as each call and each trip of Python's own loops is "
                "followed. Write recursion as a loop, and compute constants outside"
            )


def born(thing: Any) -> Any:
    return current().effects.born(thing)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = function.concrete() if isinstance(function, StandIn) else function
    if handler := table.handler_of(function):
        return handler(function, args, kwargs)
    if isinstance(function, Value) or not callable(function):
        name = members.class_of(function).__name__
        raise eager(TypeError, located(f"{name!r} object is not callable"))
    own = attributes.class_member(type(function), "__call__")
    return call(MethodType(own, function), *args, **kwargs)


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
    own = instrument.instrumented(staged or code, code.co_filename)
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
    if not frames.is_traced_function(function):
        copy, is_staged = traceable(function, len(args))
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
        if procedure or not (is_staged or _has_jumps(code)):
            return copy(*args, **kwargs)
        return merged(partial(copy, *args, **kwargs))
    except _TooDeep as error:
        raise error.with_traceback(None) from None  # which would be of hundreds of frames
    finally:
        budget.running[code] -= 1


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
    return handler(method, args, kwargs)


def bound_method(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner, function = attributes.field(method, "__self__"), attributes.field(method, "__func__")
    if isinstance(owner, Value) and is_ours(function):
        return natives.ours(function, (owner, *args), kwargs)
    is_listed = table.is_listed(function) or not hasattr(function, "__name__")
    if (
        not is_listed
        and not isinstance(owner, Value)
        and (handler := _handler_of_method(function, owner))
    ):
        return handler(function, (owner, *args), kwargs)
    return call(function, owner, *args, **kwargs)


def builtin(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One that the table does not list can only be a method."""
    owner, name = attributes.field(function, "__self__"), attributes.field(function, "__name__")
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


def construct(cls: type, args: Any, kwargs: dict[str, Any]) -> Any:
    if (kind := kind_of(cls)) not in (None, Kind.CONTAINER):
        return METHODS.get((kind, "__new__"), natives.refused)(cls, args, kwargs)
    if type(own := attributes.class_member(type(cls), "__call__")) is FunctionType:
        return call(own, cls, *args, **kwargs)
    return instantiate(cls, args, kwargs)


def instantiate(cls: type, args: Any, kwargs: dict[str, Any]) -> Any:
    """As `type.__call__`."""
    new = attributes.bound(attributes.class_member(cls, "__new__"), ABSENT, cls, "__new__")
    thing = call(new, cls, *args, **kwargs)
    if isinstance(thing, cls):
        initialise = attributes.class_member(type(thing), "__init__")
        if initialise is not object.__init__:
            call(initialise, thing, *args, **kwargs)
        elif new is object.__new__ and (args or kwargs):
            frames.on_behalf(cls, *args, **kwargs)  # which raises
    return thing
