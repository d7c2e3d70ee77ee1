"""Chooses whether a procedure draws a random number itself, or has Python draw it."""

import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np

from opsmith.frontend.capture import calls, distributions, lookups, streams, table
from opsmith.frontend.capture.natives import as_it_is
from opsmith.frontend.capture.standins import Container
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.value import Value, lift

_WHOLE_PARAMETERS = {"integers": ("low", "high"), "randint": ("low", "high"), "binomial": ("n",)}
_SHAPED = ("rand", "randn")  # whose arguments are the size
_SINGLE = ("shuffle", "permutation")  # which take no size


def _suits(name: str, parameter: str, x: Any) -> bool:
    if isinstance(x, Container) or (isinstance(x, Value) and x.ndim):
        return name in _SINGLE or (name == "choice" and getattr(x, "ndim", 1) == 1)
    if x is None:
        return parameter == "high"
    if not (isinstance(x, int | float | np.number) or (isinstance(x, Value) and not x.ndim)):
        return False
    is_whole = parameter in _WHOLE_PARAMETERS.get(name, ()) or name in ("choice", "permutation")
    return lift(x).type.kind in ("i" if is_whole else "biuf") and name != "shuffle"


def bound(own: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any]] | None:
    """The size, and the parameters of one draw. None for a call that has more to it."""
    name, kwargs = own.__name__, dict(kwargs)
    count = own.__code__.co_argcount - 1
    size = kwargs.pop("size", None)
    if len(args) == count + 1 and name not in _SINGLE:
        *args, size = args
    try:
        given = inspect.signature(own).bind(None, *args, **kwargs)
    except TypeError:
        return None
    given.apply_defaults()
    _, *parameters = given.arguments.items()
    if not all(_suits(name, *pair) for pair in parameters) or (
        size is not None and name in _SINGLE
    ):
        return None
    return size, [x for _, x in parameters]


def drawn_by(methods: type, generator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """NotImplemented if only Python can make this call."""
    if name in _SHAPED and not kwargs:
        args = (tuple(args),) if args else ()
    own, trace = getattr(methods, name, None), current()
    if not (isinstance(own, FunctionType) and (found := bound(own, args, kwargs))):
        return NotImplemented
    if (stream := streams.stream_of(generator)) is None:
        return NotImplemented
    (size, parameters), own = found, trace.reads.adopt(own, name)
    parameters = [
        x if not isinstance(x, Container) or name == "shuffle" else calls.call(np.array, x)
        for x in parameters
    ]
    with trace.setting(dialect=None):
        if size is None:
            return calls.call(own, stream, *parameters)
        with trace.staged().scratch():
            dtype = lift(calls.call(own, stream, *parameters)).type.numpy
        repeated = trace.reads.adopt(distributions.repeated, "repeated")
        return calls.call(repeated, own, size, dtype, (stream, *parameters))


@traced()
def drawn(generator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Outside a loop, one call of Python costs no more than finding the generator would."""
    cls, is_list = lookups.class_of(generator), any(isinstance(x, Container) for x in args)
    pays = current().staged().loops or is_list or streams.is_open(generator)
    if cls.__module__.partition(".")[0] != "numpy" or not pays:
        return NotImplemented
    classes = {
        np.random.Generator: distributions.Modern,
        np.random.RandomState: distributions.Legacy,
    }
    return (
        drawn_by(classes[cls], generator, name, args, kwargs) if cls in classes else NotImplemented
    )


table.functions(as_it_is, streams.uniform, streams.draw, streams.swap_spare_normal)
table.all_traced_as_written(distributions)
