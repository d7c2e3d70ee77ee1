"""Random numbers, and other results that differ from call to call."""

import copy
from functools import partial
from typing import Any

from opsmith.frontend.capture import lookups, natives, outside, stores
from opsmith.frontend.capture.standins import Reading
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.trace import refusal


def _refuse(what: str) -> Exception:
    return refusal(
        f"this draws from {what}, but a body runs once, so every call would get the same draw. "
        "Pass the draw in, or use @ops.jit"
    )


def _on_copy(function: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(copy.deepcopy(generator), *args, **kwargs)


def _shuffled(function: Any, generator: Any, numbers: list[Any]) -> list[Any]:
    function(generator, own := list(numbers))
    return own


def _shuffle_list(function: Any, generator: Any, numbers: list[Any]) -> None:
    trace = current()
    kinds = {(lookups.class_of(x), getattr(x, "ndim", 0)) for x in numbers}
    if (
        trace.reads.path_of(numbers)
        or len(kinds) > 1
        or any(issubclass(cls, str) or rank for cls, rank in kinds)
    ):
        raise refusal("only an array, or the function's own list of like numbers, can be shuffled")
    trace.effects.touch(numbers)
    own = partial(_shuffled, function)
    numbers[:] = outside.pure(
        own, (generator, natives.plain(list(numbers))), {}, partial(_on_copy, own)
    )


def _set_state(twin: Any, generator: Any) -> None:
    if hasattr(twin, "get_state"):
        generator.set_state(twin.get_state(legacy=False))
    else:
        generator.setstate(twin.getstate())


def method(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of a generator."""
    trace, name, (generator, *rest) = current(), function.__name__, args
    if trace.dialect:
        if (found := trace.dialect.drawn(generator, name, rest, kwargs)) is not NotImplemented:
            return found
    if trace.records_statements:
        if (found := FUNCTIONS["drawn"](generator, name, rest, kwargs)) is not NotImplemented:
            return found
    if trace.records_statements and name == "shuffle" and rest and isinstance(rest[0], list):
        return _shuffle_list(function, generator, *rest, **kwargs)
    if name == "shuffle" and rest and isinstance(rest[0], list):
        if trace.reads.path_of(rest[0]):
            raise refusal("only the function's own list can be shuffled")
        trace.effects.touch(rest[0])
    else:
        rest, kwargs = natives.plain_arguments(rest, kwargs)
    if current().records_statements:
        return outside.pure(function, (generator, *rest), kwargs, partial(_on_copy, function))
    if path := trace.reads.path_of(generator):
        twins = trace.stores.twins
        if name == "seed" and any(x is not None for x in (*rest, *kwargs.values())):
            stores.refuse_under_branch(trace, "seeds a generator")
            trace.effects.touch(path, path.name)
            if path not in twins:
                # The draws are compiled in. Checking this guard leaves it as they would have.
                twins[path] = trace.effects.born(copy.deepcopy(generator))
                trace.stores.replay(path.apply(partial(_set_state, twins[path])))
        elif path not in twins:
            raise _refuse(path.name.removesuffix(".__self__"))
        generator = twins[path]
    if name == "seed" and all(x is None for x in (*rest, *kwargs.values())):
        raise _refuse("the system")
    own = rest if name == "shuffle" else natives.fixed(rest)
    return natives.run(function, (generator, *own), natives.fixed(kwargs))


def of_shared(generator: Any, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A function that calls a method of a library's own generator."""
    own = current().reads.adopt(generator, function.__name__)
    return method(getattr(type(generator), name), (own, *args), kwargs)


def noted(generator: Any) -> Any:
    """Leaves room, right after the call that made it, for compiled code to find its stream."""
    recorder = current().staged()
    recorder.made_in[generator] = recorder.add([])
    return generator


def new_generator(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = natives.plain_arguments(args, kwargs)
    if current().records_statements:
        return noted(outside.pure(function, args, kwargs))
    if all(seed is None for seed in (*args, *kwargs.values())):
        raise _refuse("a generator that has no seed")
    return natives.run(function, *natives.fixed((args, kwargs)))


def varying(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A function that only gives a result, but not the same each time, such as the time."""
    if not current().records_statements:
        raise _refuse(natives.name_of(function))
    return outside.pure(function, *natives.plain_arguments(args, kwargs, keeps_objects=True))


def clock(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return (
        varying(function, args, kwargs)
        if current().records_statements
        else Reading(function(*args, **kwargs))
    )
