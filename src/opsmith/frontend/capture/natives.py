"""Calls of code that is not traced, and what it may be given.

Such code must find nothing that could change unseen: a captured object comes as a guarded copy,
a function as one that is traced when it is called, and any other object is refused.
"""

import operator
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, OpsmithError
from opsmith.frontend import frames
from opsmith.frontend.capture import (
    calls,
    lookups,
    settings,
    structures,
)
from opsmith.frontend.capture.encoded import Encoded, can_encode, encode, wrapped
from opsmith.frontend.capture.guards import ABSENT, Path
from opsmith.frontend.capture.reads import dtype_of
from opsmith.frontend.capture.standins import Container, Held, Reading, StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import SIMPLE, Kind, is_listed, kind_of
from opsmith.frontend.registry import framework_of
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.memory import graph_limit
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.trace import Frozen, located, refusal
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.constants import FrozenBytes

_FORMATTERS = frozenset("array2string array_repr array_str __str__ __repr__ __format__".split())
_AS_THEY_ARE = (Kind.CONSTANT, Kind.FIXED, Kind.MODE, Kind.OURS)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or f"this {type(function).__name__}"


def is_container(thing: Any) -> bool:
    return kind_of(structures.native_base(type(thing))) is Kind.CONTAINER


def is_opaque(thing: Any) -> bool:
    """Whether it is an object that only Python can work on, such as a sparse matrix."""
    return isinstance(thing, Held | Encoded) or kind_of(type(thing)) is Kind.LIBRARY


def opened(thing: Any) -> Any:
    """A copy of a captured object, which reads all of it."""
    trace = current()
    if (path := trace.reads.path_of(thing)) is None:
        return thing
    return trace.stores.opened(path, thing)


def plain(thing: Any, is_lenient: bool = False, keeps_objects: bool = False) -> Any:
    """Our own functions are `lenient`: they trace any function that they are given, and refuse for
    themselves an object that they cannot take. With `keeps_objects`, a procedure passes a library's
    objects on as they are."""
    if type(thing) in SIMPLE or isinstance(thing, Value | Held | Encoded | type):
        return thing
    trace, kind = current(), kind_of(type(thing))
    if isinstance(thing, Container):
        return FUNCTIONS["as_array"](thing)
    if isinstance(thing, StandIn):
        return plain(thing.concrete(), is_lenient)
    if kind in _AS_THEY_ARE or is_listed(thing):
        return thing
    if kind is Kind.ARRAY:
        return opened(thing)
    if kind is Kind.LIBRARY:
        return thing if keeps_objects and trace.records_statements else opened(thing)
    if kind is Kind.RANDOM and not trace.procedure and trace.effects.is_local(thing):
        return thing
    if is_container(thing) or type(thing) is slice:
        trace.reads.note_order(thing)
        if (like := structures.outline(thing := opened(thing))) is None:  # a view of a dict
            return [plain(item, is_lenient) for item in thing]
        return structures.with_parts(thing, like, lambda x: plain(x, is_lenient, keeps_objects))
    if isinstance(thing, int | float | str | bytes):  # such as an IntEnum
        return thing
    if lookups.class_member(type(thing), "__array__") is not ABSENT:
        if getattr(type(thing), "requires_grad", False):
            raise refusal("a captured tensor is a constant here, so it must not need a gradient")
        return plain(calls.call(calls.call(getattr, thing, "__array__")))
    if is_lenient:
        return thing
    if isinstance(thing, Iterator):
        return _plain_items(calls.call(iter, thing))
    if callable(thing):
        return Callback(thing)
    path, what = trace.reads.path_of(thing), type(thing).__name__
    raise refusal(
        f"{f'`{path}` is' if path else 'this gives'} a {what} to code that cannot be traced; pass "
        "it arrays and numbers"
    )


def _plain_items(iterator: Any) -> Iterator[Any]:
    while (item := calls.call(next, iterator, ABSENT)) is not ABSENT:
        yield plain(item)


class Callback(Frozen):
    """A function, for code that is not traced to call."""

    def __init__(self, function: Any, result: Callable[[Any], Any] = plain) -> None:
        self.function, self._result = function, result

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._result(calls.call(self.function, *args, **kwargs))


def is_traced(thing: Any) -> bool:
    """Whether it is or holds an array or a number that only a call computes."""
    reads = current().reads
    return any(
        isinstance(x, Value) or bool(framework_of(x) and not reads.path_of(x))
        for x in structures.leaves(thing)
    )


def lasting(thing: Any, path: Path) -> Any:
    """What a graph's trace may store in a captured object."""
    trace = current()
    if own := trace.reads.path_of(thing):
        return trace.reads.fetch(own)
    if isinstance(thing, StandIn):
        return thing.number if isinstance(thing, Reading) else thing.concrete()
    if isinstance(thing, Value) and thing.is_size:
        return operator.index(thing)
    is_local = type(thing) is FunctionType and trace.effects.is_local(thing)
    if isinstance(thing, Value | Iterator) or is_local or (trace.foreign and framework_of(thing)):
        if trace.captures.policy.has_effects:
            raise refusal(f"a function that keeps a value in `{path}` {graph_limit()}. Return it")
        raise refusal(
            f"this keeps a value of the trace in `{path}`, but a body runs once. Return it, "
            "or use @ops.jit"
        )
    if like := structures.outline(thing):
        return structures.with_parts(thing, like, lambda part: lasting(part, path))
    return thing


def is_known_later(things: Any) -> bool:
    """Whether any of these plain things is only known when the function runs."""
    reads = current().reads
    return any(
        isinstance(x, Value | Held | Encoded)
        or (kind_of(type(x)) is Kind.LIBRARY and bool(reads.path_of(x)))
        for x in structures.leaves(things)
    )


def fixed(thing: Any) -> Any:
    """With a number for each traced one. The trace then serves only calls where it is the same."""

    def number(x: Any) -> Any:
        if isinstance(x, Held | Encoded):
            x.concrete()
        if not isinstance(x, Value):
            return x
        if x.ndim or x.place or (x.node.number is None and not x.type.is_integer):
            float(x)  # which says why it cannot
        found = operator.index(x) if x.node.number is None else x.node.number
        return found if x.weak else x.type.numpy.type(found)

    return structures.with_leaves(thing, number)


def traced_array(x: Any, is_constant: bool = False) -> Any:
    """Anything but an array of numbers stays as it is."""
    if isinstance(x, np.ndarray) and can_encode(x) and current().records_statements:
        return wrapped(traced_array(encode(x), is_constant), x.dtype, type(x))
    if not (type(x) is np.ndarray or framework_of(x)) or not dtype_of(x):
        return x
    value = lift(x)
    value.is_boxed = True
    value = handed_over(value)
    if value.place and (is_constant or FrozenBytes.under(x) is not None):
        value.place.memory.argument = "a captured array"
    elif value.place:
        value.place.memory.is_writable = type(x) is not np.ndarray or x.flags.writeable
        value.place.memory.is_numpys = type(x) is np.ndarray and bool(current().procedure)
    return value


def result(thing: Any) -> Any:
    """Of a call that has run now. A procedure's arrays are all traced, so that it can write."""
    trace = current()
    if type(thing) in SIMPLE or isinstance(thing, Value):
        return thing
    if isinstance(thing, Callback):
        return thing.function
    is_staged = trace.records_statements
    return trace.effects.born(structures.with_leaves(thing, traced_array) if is_staged else thing)


def run(function: Any, args: Any, kwargs: dict[str, Any], may_write: bool = True) -> Any:
    """Calls it now, with plain arguments."""
    effects = current().effects
    for x in structures.leaves((args, kwargs)) if may_write else ():
        if kind_of(type(x)) in (Kind.ARRAY, Kind.LIBRARY, Kind.RANDOM):
            if not isinstance(x, np.ndarray) or x.flags.writeable:
                effects.touch(x)
    settings.guard((args, kwargs), name_of(function) in _FORMATTERS)
    try:
        return result(frames.on_behalf(function, *args, **kwargs))
    except ValueError as error:
        is_copy = "read-only" in str(error) or "not writ" in str(error)
        if is_copy and not isinstance(error, OpsmithError):
            raise refusal("this writes to a captured array, which needs @ops.jit") from error
        raise


def plain_arguments(args: Any, kwargs: dict[str, Any], **options: bool) -> tuple[Any, Any]:
    own: Any = partial(plain, **options)
    return tuple(map(own, args)), {name: own(x) for name, x in kwargs.items()}


def pure(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The handler of a function that does nothing but give a result, and write to its arrays."""
    args, kwargs = plain_arguments(args, kwargs, keeps_objects=True)
    if not is_known_later((args, kwargs)):
        return run(function, args, kwargs)
    if current().records_statements:
        return FUNCTIONS["call_outside"](function, args, kwargs)
    try:
        args, kwargs = fixed((args, kwargs))
    except NeedsProcedure as error:
        problem = "cannot be used here on values that are only known when the kernel runs"
        error.args = (located(f"{name_of(function)} {problem}; use @ops.jit"),)
        raise
    return run(function, args, kwargs)


def change_own(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Changes a library's object that a graph's body has made, unless a captured one shares its
    contents."""
    trace = current()
    if trace.procedure or not trace.effects.is_local(args[0]):
        return refused(function)
    args, kwargs = plain_arguments(args, kwargs)
    copies = [x for x in trace.reads.copies() if is_opaque(x)]
    before, found = list(map(pickle.dumps, copies)), pure(function, args, kwargs)
    if list(map(pickle.dumps, copies)) != before:
        raise refusal("this changes a captured object, but a body runs once. Change a copy")
    return found


def ours(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The handler of opsmith's own functions."""
    return run(function, *plain_arguments(args, kwargs, is_lenient=True))


def as_it_is(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The handler of a function that only holds on to its arguments."""
    return current().effects.born(frames.on_behalf(function, *args, **kwargs))


def refused(function: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = getattr(function, "__qualname__", None) or name_of(function)
    name = name_of(args[0]) if name.endswith("__call__") and args else name
    raise refusal(
        f"opsmith does not know what {name} does: it would run once, and not in each "
        "call. Call it outside"
    )
