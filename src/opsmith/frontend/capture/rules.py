"""The rules for Python's own functions that would otherwise reach an object past our hooks."""

import copy
import operator
import sys
import types
import typing
from abc import ABCMeta
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from opsmith.errors import eager, is_refusal
from opsmith.frontend import frames
from opsmith.frontend.array import python_numbers
from opsmith.frontend.capture import (
    attributes,
    calls,
    containers,
    entries,
    growing,
    items,
    iteration,
    lookups,
    natives,
    outside,
    protocols,
    questions,
    special_methods,
    stores,
    structures,
    text,
    times,
)
from opsmith.frontend.capture.encoded import Times
from opsmith.frontend.capture.guards import ABSENT, Path
from opsmith.frontend.capture.reads import is_number
from opsmith.frontend.capture.standins import Container, Range, StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import SIMPLE, Handler, Kind, kind_of
from opsmith.frontend.staging import control, rewriting
from opsmith.frontend.staging.lessons import or_in_memory
from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.special_values import Extreme
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value, has_values, in_dialect

_NO_DEFAULT = object()


def rule(function: Callable[..., Any]) -> Handler:
    """The handler that calls this in place of the real function."""
    return lambda _, args, kwargs: function(*args, **kwargs)


def on_numbers(own: Callable[..., Any], *methods: str) -> Handler:
    """`own` takes traced values. An object may answer with one of these special methods."""

    def handler(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for name in methods if args else ():
            if lookups.overrides(args[0], name):
                return special_methods.special(args[0], name, *args[1:], *kwargs.values())
        args, kwargs = natives.plain_arguments(args, kwargs)
        if function is np.int64 and len(args) == 1 and isinstance(args[0], Times):
            args = (args[0].held,)
        if has_values(args) or has_values(kwargs.values()):
            return own(*args, **kwargs)
        try:
            return natives.pure(function, args, kwargs)
        except (OverflowError, ValueError) as error:  # where a dialect wraps, or gives NaN
            if is_refusal(error) or not current().dialect or not all(map(is_number, args)):
                raise
        return own(*map(in_dialect, args), **kwargs)

    return handler


def index(thing: Any) -> Any:
    """In a procedure, an integer that changes as it runs stays traced."""
    trace = current()
    if lookups.overrides(thing, "__index__"):
        return special_methods.special(thing, "__index__")
    if trace.procedure and isinstance(thing, Value) and thing.is_scalar_index:
        if (dim := trace.procedure.exactly(thing.node)) is None or trace.shapes.is_declared(dim):
            return FUNCTIONS["python_number"](thing)
    return frames.on_behalf(operator.index, natives.plain(thing))


def new_range(*bounds: Any) -> Any:
    bounds = tuple(
        index(x) if lookups.overrides(x, "__index__") else natives.plain(x) for x in bounds
    )
    if current().dialect:  # which takes any number
        bounds = tuple(calls.call(int, x) for x in bounds)
    is_whole = all(
        x.is_scalar_index if isinstance(x, Value) else hasattr(x, "__index__") for x in bounds
    )
    if has_values(bounds) and is_whole and len(bounds) <= 3:
        return Range(*bounds)
    return frames.on_behalf(range, *bounds)


def new_bool(thing: Any = False, /) -> Any:
    if isinstance(thing, Value) and not thing.ndim:
        return python_numbers.rules()[bool](thing)
    return control.truth(thing)


def type_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return questions.exact_class(*args) if len(args) == 1 else natives.refused(function)


def _alternatives(classes: Any) -> Iterator[Any]:
    is_union = isinstance(classes, types.UnionType) or typing.get_origin(classes) is typing.Union
    if is_union or isinstance(classes, tuple):
        for own in typing.get_args(classes) if is_union else classes:
            yield from _alternatives(own)
    else:
        yield classes


def _has_own_test(cls: Any, name: str) -> bool:
    is_usual = type(cls) in (type, ABCMeta) or not isinstance(cls, type)
    return (
        not is_usual
        and type(lookups.class_member(type(cls), name)) is types.FunctionType
        and lookups.class_member(type(cls), name) is not vars(ABCMeta)[name]
    )


def _is_subclass(cls: Any, base: Any) -> bool:
    """No guard sees what is registered with an abstract class, or what its hook asks."""
    found: bool = frames.on_behalf(issubclass, cls, base)
    if isinstance(base, ABCMeta) and base not in cls.__mro__:
        is_settled = base.__module__ in ("numbers", "collections.abc")
        current().captures.is_portable &= is_settled and not structures.is_mutable_class(cls)
    return found


def is_instance(thing: Any, classes: Any, /) -> Any:
    if isinstance(thing, Value) and thing.has_two_types:
        return FUNCTIONS["for_each_type"](lambda x: is_instance(x, classes), [thing])
    return any(_is_of_class(thing, cls) for cls in _alternatives(classes))


def _is_of_class(thing: Any, cls: Any) -> Any:
    own = lookups.class_of(thing)
    if isinstance(cls, type) and own in cls.__mro__[1:]:
        own = questions.exact_class(thing)
    if _has_own_test(cls, "__instancecheck__") and own is not cls:
        return special_methods.truth(special_methods.special(cls, "__instancecheck__", thing))
    return _is_subclass(own, cls)


def is_subclass(cls: Any, classes: Any, /) -> bool:
    return any(
        special_methods.truth(special_methods.special(own, "__subclasscheck__", cls))
        if _has_own_test(own, "__subclasscheck__")
        else _is_subclass(cls, own)
        for own in _alternatives(classes)
    )


def is_callable(thing: Any, /) -> bool:
    if isinstance(thing, StandIn):
        return any("__call__" in vars(cls) for cls in thing.stands_for.__mro__)
    return callable(thing)


def has_attribute(thing: Any, name: Any, /) -> bool:
    if isinstance(thing, Value) or (
        isinstance(thing, StandIn) and kind_of(thing.stands_for) is Kind.CONSTANT
    ):
        return (
            hasattr(lookups.class_of(thing), name := natives.plain(name))
            or questions.own_attribute(thing, name) is not ABSENT
        )
    return get_attribute(thing, name, _NO_DEFAULT, is_test=True) is not _NO_DEFAULT


def get_attribute(
    thing: Any, name: Any, default: Any = _NO_DEFAULT, /, is_test: bool = False
) -> Any:
    name, has_default = natives.plain(name), is_test or default is not _NO_DEFAULT
    if not isinstance(name, str):
        raise eager(TypeError, located("an attribute's name must be a string"))
    if has_default and isinstance(thing, Value) and not has_attribute(thing, name):
        return default
    try:
        return attributes.attribute(thing, name)
    except AttributeError as error:
        if is_refusal(error) or not has_default:
            raise
        return default


def new_super(*args: Any) -> Any:
    if not args:
        for frame in filter(frames.is_traced, frames.outwards(sys._getframe())):
            code = frame.f_code
            if (
                code.co_argcount
                and not rewriting.is_block(code)
                and "__class__" in code.co_freevars
            ):
                args = frame.f_locals["__class__"], frame.f_locals[code.co_varnames[0]]
                break
    return frames.on_behalf(super, *args)


def identity(thing: Any, /) -> int:
    reads = current().reads
    if (path := reads.path_of(thing)) is None:
        raise refusal("only a captured object has the same `id` in each call")
    reads.pin(thing)
    reads.captures.is_portable = False
    return id(reads.fetch(path))


def hash_of(thing: Any, /) -> Any:
    if lookups.overrides(thing, "__hash__"):
        return special_methods.special(thing, "__hash__")
    current().captures.is_portable = False
    if any(items.hashes_by_identity(type(x)) and x is not None for x in structures.leaves(thing)):
        for x in structures.leaves(thing):
            identity(x)
    return frames.on_behalf(hash, items.key_of(thing))


def next_of(iterator: Any, default: Any = _NO_DEFAULT, /) -> Any:
    if isinstance(iterator, Value | StandIn) or not hasattr(iterator, "__next__"):
        raise refusal(f"a {lookups.class_of(iterator).__name__} is no iterator here")
    if (found := iteration.following(iterator)) is ABSENT and default is _NO_DEFAULT:
        frames.on_behalf(next, iter(()))
    return default if found is ABSENT else found


def backwards(thing: Any, /) -> Any:
    if isinstance(thing, StandIn | Value) or kind_of(type(thing)) in (Kind.ARRAY, Kind.CONSTANT):
        return natives.as_it_is(reversed, (natives.plain(thing),), {})
    if (found := special_methods.special(thing, "__reversed__")) is not ABSENT:
        return found
    count = natives.fixed(items.length(thing))
    return calls.born(items.item(thing, k) for k in reversed(range(count)))


def _is_simple(things: list[Any]) -> bool:
    return all(type(x) in SIMPLE and type(x) is not Value for x in things)


def total(things: Any, /, start: Any = 0) -> Any:
    own = [start, *iteration.iterated(things)]
    if _is_simple(own):
        return frames.on_behalf(sum, own[1:], start)
    return reduce(partial(protocols.binary, "add"), own)


def product(things: Any, /, *, start: Any = 1) -> Any:
    return reduce(partial(protocols.binary, "mul"), iteration.iterated(things), start)


def extreme(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`min` and `max`."""
    things = list(iteration.iterated(args[0]) if len(args) == 1 else args)
    are_times = all(map(times.is_time, things)) and len({x.dtype.kind for x in things}) == 1
    if are_times and not kwargs and any(isinstance(x, StandIn) for x in things):
        return times.extreme(function, things)
    are_numbers = all(
        isinstance(x, Value | int | float)
        or kind_of(type(x)) is Kind.ARRAY
        or hasattr(type(x), "dtype")
        for x in things
    )
    if has_values(things) and are_numbers and kwargs.get("key") is None:
        return python_numbers.extreme(function, list(map(natives.plain, things)))
    if kwargs.get("key") is not None or not _is_simple(things):
        kwargs = {**kwargs, "key": partial(containers.Ordered, kwargs.get("key"))}
    return frames.on_behalf(function, things, **kwargs)


def in_order(things: Any, /, **options: Any) -> Any:
    own = growing.made(list, lambda: list(iteration.iterated(things)), entries.in_any_order(things))
    if isinstance(own, Container):
        calls.call(own.method("sort"), **options)
    elif current().procedure and has_values(own) and options.get("key") is None:
        return natives.pure(sorted, (own,), options)
    else:
        with or_in_memory(current().effects.site_of(own)):
            containers.sort(list.sort, (calls.born(own),), options)
    return own


def power(base: Any, exp: Any, mod: Any = None) -> Any:
    return (
        protocols.binary("pow", base, exp)
        if mod is None
        else natives.pure(pow, (base, exp, mod), {})
    )


def accumulate(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) < 2 and kwargs.get("func") is None:
        kwargs = {**kwargs, "func": operator.add}
    return containers.mover("IF iterable=I func=F")(function, args, kwargs)


def group(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    has_key = any(x is not None for x in (*args[1:], kwargs.get("key")))
    return containers.mover("IG iterable=I key=G" if has_key else "V. iterable=V")(
        function, args, kwargs
    )


def spread(function: Any, things: Any, /) -> Any:
    """`itertools.starmap`."""
    each = iteration.iterated(things)
    return calls.born(calls.call(function, *iteration.iterated(args)) for args in each)


def of_partial(own: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    function, first, keywords = (lookups.field(own, x) for x in ("func", "args", "keywords"))
    return calls.call(function, *first, *args, **{**natives.opened(keywords), **kwargs})


def new_getter(cls: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It counts as a constant, so it must hold no traced value."""
    return natives.as_it_is(cls, *natives.fixed(natives.plain_arguments(args, kwargs)))


def of_getter(getter: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An `itemgetter`, an `attrgetter` or a `methodcaller`."""
    (thing,), (make, given) = args, getter.__reduce__()
    reads = current().reads
    given = [x if current().effects.is_local(x) else reads.adopt(x, "a getter") for x in given]
    if isinstance(getter, operator.methodcaller):
        name, *given = list(getattr(make, "args", ())) + given
        keywords = {k: reads.adopt(x, k) for k, x in getattr(make, "keywords", {}).items()}
        return calls.call(attributes.method(thing, name), *given, **keywords)
    if isinstance(getter, operator.itemgetter):
        found = [items.item(thing, key) for key in given]
    else:
        found = [reduce(attributes.attribute, name.split("."), thing) for name in given]
    return tuple(found) if len(found) > 1 else found[0]


def _called_with(args: tuple[Any, ...], kwargs: tuple[Any, ...], function: Any) -> Any:
    return function(*args, **dict(kwargs))


def recalled(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A function that keeps its results. The guard asks it again, as each call would."""
    trace = current()
    args, kwargs = tuple(map(items.key_of, args)), {k: items.key_of(x) for k, x in kwargs.items()}
    if trace.effects.is_local(function):
        trace.effects.touch(function)
        return frames.on_behalf(function, *args, **kwargs)
    trace.reads.pin(function)
    root = Path.root(function, natives.name_of(function))
    is_one = len(args) == 1 and not kwargs and trace.reads.path_of(args[0])
    path = (
        Path.root(args[0], root.name).apply(function)
        if is_one
        else root.apply(_called_with, args, tuple(kwargs.items()))
    )
    with trace.resumed(False):
        if trace.reads.fetch(path) is ABSENT:
            frames.on_behalf(function, *args, **kwargs)  # which raises
    return trace.reads.see(path)


def copied(thing: Any, memo: dict[int, Any] | None) -> Any:
    """With a `memo`, the copy is deep."""
    trace, kind = current(), kind_of(type(thing))
    name = "__copy__" if memo is None else "__deepcopy__"
    key: Any = trace.reads.path_of(thing) or id(thing)
    if memo and key in memo:
        return memo[key][1]
    for earlier, own in memo.values() if memo and trace.reads.is_operand(thing) else ():
        if trace.reads.is_operand(earlier) and protocols.identical(earlier, thing):
            return own
    if isinstance(thing, Container) and memo is None:
        return calls.call(thing.method("copy"))
    if isinstance(thing, Extreme):
        return copied(thing.pair(), memo)
    if isinstance(thing, Value):
        own = frames.on_behalf(copy.copy if memo is None else copy.deepcopy, thing)
    elif lookups.overrides(thing, name):
        own = special_methods.special(thing, name, *[calls.born({})] * (memo is not None))
    elif kind in (Kind.ARRAY, Kind.LIBRARY) or (
        kind is Kind.RANDOM and trace.effects.is_local(thing)
    ):
        own = natives.pure(copy.copy if memo is None else copy.deepcopy, (thing,), {})
    elif (
        kind in (Kind.CONSTANT, Kind.FIXED)
        or isinstance(thing, _UNCOPIED)
        or (isinstance(thing, StandIn) and thing.stands_for in (str, range))
    ):
        return thing
    else:
        custom = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
        is_custom = any(lookups.overrides(thing, x) for x in custom) and not natives.is_container(
            thing
        )
        if is_custom or kind not in (None, Kind.CONTAINER) or not structures.outline(thing):
            raise refusal(
                f"opsmith does not know how a {lookups.class_of(thing).__name__} is copied"
            )
        like, parts = structures.outline(opened := natives.opened(thing)), structures.parts(opened)
        assert like
        own = calls.born(
            structures.build(like, parts if memo is None else [copied(x, memo) for x in parts])
        )
    if memo is not None:
        memo[key] = thing, own
    return own


_UNCOPIED = (type, types.FunctionType, types.BuiltinFunctionType, callers.SharedDType, property)


def reports(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """`print` and its kin, which only tell the user something. A graph does so as it is traced."""
    trace = current()
    function = function if function is print else frames.from_this_line(function)
    if trace.records_statements:
        return outside.effect(function, args, kwargs)
    stores.refuse_under_branch(trace, f"calls {natives.name_of(function)}")
    trace.captures.is_portable = False
    args, kwargs = text.sketch((args, kwargs))
    frames.on_behalf(function, *args, **kwargs)
    return None


def unguarded(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a function that reads what seldom changes within a process, such as a signature."""
    current().captures.is_portable = False
    return natives.as_it_is(function, args, kwargs)


def of_iterator(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A method of a generator."""
    if current().reads.path_of(args[0]):
        iteration.following(args[0])  # which refuses
    current().effects.touch(args[0])
    return natives.as_it_is(function, args, kwargs)


def of_exception(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function.__name__ in ("__str__", "__repr__"):
        return text.formatting(function, args, kwargs)
    if current().reads.path_of(args[0]):
        return natives.refused(function)
    return natives.as_it_is(function, args, kwargs)
