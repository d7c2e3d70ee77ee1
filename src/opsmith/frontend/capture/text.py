"""Strings of traced values. They are only formatted when the function prints or raises them."""

import _string  # type: ignore[import-not-found]
import operator
import string
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from opsmith.errors import NeedsProcedure
from opsmith.frontend import frames
from opsmith.frontend.capture import (
    attributes,
    calls,
    iteration,
    lookups,
    natives,
    settings,
    special_methods,
    structures,
)
from opsmith.frontend.capture.standins import Deferred, Reading, StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, as_dim

_METHODS = {
    str: ("__str__", "__repr__"),
    repr: ("__repr__",),
    format: ("__format__", "__str__", "__repr__"),
}


class Text(Deferred):
    stands_for = str

    def concrete(self) -> Any:
        first, *rest = self.args
        for name in _METHODS.get(self.function, ()):
            if lookups.overrides(first, name):
                found = special_methods.special(
                    first, name, *(rest or [""]) * (name == "__format__")
                )
                return natives.plain(found)
        try:
            args, kwargs = natives.fixed(natives.plain_arguments(self.args, self.kwargs))
        except NeedsProcedure as error:
            problem = "a value cannot become text yet: it can only be printed, raised or returned"
            error.args = (located(problem),)
            raise
        settings.guard((args, kwargs), makes_text=True)
        return frames.on_behalf(self.function, *args, **kwargs)


@dataclass(repr=False)
class _Placeholder:
    def __repr__(self) -> str:
        return "<value>"

    def __format__(self, spec: str) -> str:
        return repr(self)


@traced()
def sketch(thing: Any) -> Any:
    """For a graph, which cannot format as it runs: with this call's sizes, and a placeholder for
    any other value."""

    def shown(x: Any) -> Any:
        if isinstance(x, Text):
            args, kwargs = sketch((x.args, x.kwargs))
            with suppress(TypeError, ValueError):
                return x.function(*args, **kwargs)
            return next((arg for arg in args if isinstance(arg, str)), repr(_Placeholder()))
        if (
            isinstance(x, Value)
            and x.is_size
            and (size := current().shapes.example(as_dim(x))) is not None
        ):
            return size
        if isinstance(x, Reading):
            return x.number
        return _Placeholder() if isinstance(x, Value | StandIn) else x

    return structures.with_leaves(thing, shown)


def is_text(thing: Any) -> bool:
    return type(thing) in (str, Text)


def _is_fixed(thing: Any) -> bool:
    if current().reads.path_of(thing):
        return isinstance(thing, type)
    if structures.is_collection(thing) or isinstance(thing, BaseException):
        current().reads.note_order(thing)
        return all(map(_is_fixed, structures.parts(thing)))
    return kind_of(type(thing)) in (
        Kind.CONSTANT,
        Kind.FIXED,
        Kind.ARRAY,
        Kind.OURS,
    ) and not isinstance(thing, StandIn)


def _as_it_is_now(thing: Any) -> Any:
    """The body may change it before the text is used."""
    if isinstance(thing, Value):
        return (
            handed_over(Value(thing.node))
            if thing.ndim
            else thing
            if not thing.place
            else Value(thing.node)
        )
    if current().reads.path_of(thing) or not (like := structures.outline(thing)):
        return thing
    return structures.build(like, list(map(_as_it_is_now, structures.parts(thing))))


def formatting(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The handler of a function that makes a string of its arguments."""
    if all(map(_is_fixed, (*args, *kwargs.values()))):
        settings.guard((args, kwargs), makes_text=True)
        return frames.on_behalf(function, *args, **kwargs)
    return Text(function, *_as_it_is_now((args, kwargs)))


class _Formatter(string.Formatter):
    """It follows a field such as `{0.mode}` through the hooks, which guard each step."""

    def get_field(self, name: str, args: Any, kwargs: Any) -> Any:
        first, steps = _string.formatter_field_name_split(name)
        found = calls.call(operator.getitem, args if isinstance(first, int) else kwargs, first)
        for is_attribute, key in steps:
            found = (
                attributes.attribute(found, key)
                if is_attribute
                else calls.call(operator.getitem, found, key)
            )
        return found, first

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return converted("sra".index(conversion) + 1, value) if conversion else value

    def format_field(self, value: Any, spec: str) -> Any:
        return natives.plain(calls.call(format, value, spec))


def template(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The handler of `str.format` and `format_map`. A class gets no copy that would guard it."""
    if not any(isinstance(x, type) for x in structures.leaves((args, kwargs))):
        return formatting(function, args, kwargs)
    given = (args[1:], kwargs) if function is str.format else ((), args[1])
    return _Formatter().vformat(natives.plain(args[0]), *given)


def join(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return formatting(
        function, (args[0], *(tuple(iteration.iterated(x)) for x in args[1:])), kwargs
    )


def joined(*parts: Any) -> Any:
    return formatting(str.join, ("", parts), {})


def converted(conversion: int, thing: Any) -> Any:
    """An f-string's `!s`, `!r` or `!a`."""
    return calls.call((str, repr, ascii)[conversion - 1], thing)
