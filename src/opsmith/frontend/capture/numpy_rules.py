"""How calls of NumPy and SciPy reach the traced functions, or Python."""

import inspect
import re
from contextlib import suppress
from typing import Any

import numpy as np

from opsmith.errors import OpsmithError
from opsmith.frontend.array.library_calls import call_library, is_known
from opsmith.frontend.capture import (
    attributes,
    calls,
    draws,
    encoded,
    lookups,
    members,
    natives,
    outside,
    structures,
    times,
    trials,
)
from opsmith.frontend.capture.guards import ABSENT
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.registry import TENSOR_FRAMEWORKS
from opsmith.frontend.staging.joins import Unreachable
from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, apply, lift, values_in

_SEEDS = frozenset(("rng", "seed", "random_state"))
# The methods of a library's objects that change them, and those that reach the world outside.
_CHANGING_METHOD = re.compile(
    r"__(set|del|i(?!ter|nv|n[dt]))\w+|set(?!_index|_axis)\w*|resize|insert\w*|update|pop|fill|put|"
    r"sort|partition|add_(?!prefix|suffix)\w+|(eliminate|sum)_(zeros|duplicates)|sort_indices|prune|"
    r"(hard|soft|unshare|shrink)\w*_mask"
)
_IMPURE_METHOD = re.compile(
    r"restart|reset|close|load|dump\w*|tofile|plot|hist|info|"
    r"to_(?!numpy|list|dict|frame|series|records|period|timestamp)\w+"
)


def _values(args: Any, kwargs: dict[str, Any]) -> list[Value]:
    return [x for x in structures.leaves((args, kwargs)) if isinstance(x, Value)]


def _as_numpys(result: Any) -> Any:
    """Beside another framework's arrays, these are NumPy's, and keep its rules."""
    for x in values_in([result]):
        if x.place and not x.place.memory.argument:
            x.place.memory.is_numpys = True
    return result


def function(own: Any, args: Any, kwargs: dict[str, Any], method: str = "") -> Any:
    trace, whole = current(), getattr(own, method) if method else own
    if own is np.copy and len(args) == 1 and not kwargs and isinstance(args[0], encoded.Encoded):
        return encoded.wrapped(apply("copy", args[0].held), args[0].dtype, np.ndarray)
    args, kwargs = natives.plain_arguments(args, kwargs, keeps_objects=True)
    values, leaves = _values(args, kwargs), structures.leaves((args, kwargs))
    has_objects = any(map(natives.is_opaque, leaves))
    are_sizes = all(x.is_size for x in values) and not trace.procedure
    trace.strategy.gave_length |= are_sizes and bool(values)
    if (
        not values
        or not is_known(own)
        or (has_objects and trace.procedure)
        or (are_sizes and trace.strategy.fixes_lengths)
    ):
        if trace.dialect and values and not (method or has_objects):
            return trace.dialect.called(own.__name__, args, lambda x: natives.pure(own, x, kwargs))
        return natives.pure(whole, args, kwargs)
    result = call_library(own, args, kwargs, method)
    return _as_numpys(result) if own.__name__.endswith(("_like", "copy")) else result


def ufunc(own: np.ufunc, args: Any, kwargs: dict[str, Any], method: str = "") -> Any:
    if own.ntypes and all("O" in types for types in own.types):  # as `np.frompyfunc` makes
        return natives.refused(own)
    if times.are_traced(args) and not (kwargs or method):
        if (found := times.computed(own, args)) is not None:
            return found
    return function(own, args, kwargs, method)


def ufunc_method(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    if name not in ("__call__", "reduce", "accumulate", "reduceat", "outer", "at"):
        return natives.pure(method, args, kwargs)
    return ufunc(args[0], args[1:], kwargs, name.removeprefix("__call__"))


def makes_values(things: Any) -> bool:
    """Whether a new array is traced. If not, NumPy makes it, and fixes any size that it needs."""
    trace, values = current(), _values(things, {})
    if trace.elementwise or trace.foreign:
        return False
    if trace.procedure or trace.strategy.creates_values:
        return True
    trace.strategy.gave_length |= any(x.is_size for x in values)
    return any(not (x.is_size and trace.strategy.fixes_lengths) for x in values)


def _apart_from_tensors(result: Any, given: list[Any]) -> Any:
    """NumPy's view of a tensor follows other rules than that does, and so needs its own memory."""
    memory = result.place.memory if isinstance(result, Value) and result.place else None
    if not memory or memory.is_numpys or callers.framework() not in TENSOR_FRAMEWORKS:
        return result
    is_view = any(x.place and x.place.memory is memory for x in values_in(given))
    return handed_over(Value(result.node), result) if is_view else result


def creator(own: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = natives.plain_arguments(args, kwargs, keeps_objects=True)
    leaves = list(structures.leaves((args, kwargs)))
    is_numeric = not any(natives.is_opaque(x) or times.is_time(x) for x in leaves)
    if (
        current().records_statements
        and (dtype := members.encoded_dtype(args[1:], kwargs)) is not None
    ):
        if own in (np.zeros, np.empty) and args and len(args) + len(kwargs) == 2:
            return encoded.allocated(args[0], dtype)
        return outside.pure(own, args, kwargs)
    if own in (np.array, np.asarray, np.asanyarray) and not _values(args, kwargs):
        is_numeric = False  # NumPy knows best what to make of constants, which may be strings
        if not current().procedure and current().strategy.creates_values:
            return natives.traced_array(natives.pure(own, args, kwargs))
    if is_numeric and makes_values((args, kwargs)):
        found = _as_numpys(_apart_from_tensors(call_library(own, args, kwargs), leaves))
        if own in (np.array, np.asarray) and isinstance(args[0], Value) and args[0].place:
            is_untyped = len(args) == 1 and not kwargs and not args[0].place.steps
            found.placed().memory.is_of_list = is_untyped and args[0].place.memory.is_of_list
        return found
    return natives.pure(own, args, kwargs)


def grid(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`np.mgrid[key]` and `np.ogrid[key]`."""
    own, key = args[0], natives.plain(args[1])
    return (
        apply("mgrid", key, own.sparse) if makes_values(key) else natives.pure(method, args, kwargs)
    )


def of_types(own: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A function that only asks for its arguments' dtypes."""

    def example(x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        zero = x.type.numpy.type(0)
        return zero.item() if x.weak else np.zeros((1,) * x.ndim, zero.dtype) if x.place else zero

    return natives.pure(
        own, *structures.with_leaves(natives.plain_arguments(args, kwargs), example)
    )


def is_iterable(y: Any) -> bool:
    if isinstance(y, Value) or kind_of(type(y)) is Kind.ARRAY:
        return bool(y.ndim if isinstance(y, Value) else attributes.attribute(y, "ndim"))
    cls = lookups.class_of(y)
    return any(
        lookups.class_member(cls, x) is not ABSENT for x in ("__iter__", "__getitem__")
    ) and not issubclass(cls, np.number | np.bool_)


def _draws(own: Any) -> bool:
    with suppress(TypeError, ValueError):
        return own.__name__ == "rvs" or not _SEEDS.isdisjoint(inspect.signature(own).parameters)
    return False


def of_scipy(own: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One that takes a seed may draw from a generator that we do not see."""
    is_seeded = any(type(kwargs.get(name)) is int for name in _SEEDS)
    return (
        draws.varying(own, args, kwargs)
        if _draws(own) and not is_seeded
        else function(own, args, kwargs)
    )


def object_method(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of a library's object."""
    if _IMPURE_METHOD.fullmatch(method.__name__):
        return natives.refused(method)
    if method.__name__ in ("query", "eval") and "@" in repr((args[1:], kwargs)):
        raise refusal("`@name` cannot see a body's variables; put its value in the text")
    if _CHANGING_METHOD.fullmatch(method.__name__) or kwargs.get("inplace"):
        return natives.change_own(method, args, kwargs)
    return of_scipy(method, args, kwargs)


def array_method(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of an array that is not traced. With traced arguments, it becomes so."""
    if method.__name__ in (*members.IMPURE, "__sizeof__", "__dlpack__", "__hash__"):
        return natives.refused(method)
    args, kwargs = natives.plain_arguments(args, kwargs)
    values = _values(args, kwargs)
    if isinstance(args[0], Value) or not all(x.is_size for x in values):
        current().strategy.wants_values = True
        own = (
            args[0]
            if isinstance(args[0], Value)
            else natives.traced_array(args[0], is_constant=True)
        )
        return calls.call(attributes.method(own, method.__name__), *args[1:], **kwargs)
    return natives.run(method, *natives.fixed((args, kwargs)))


def errstate(own: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if current().is_exact and not set(kwargs.values()) <= {"ignore", "warn"}:
        raise refusal("a kernel does not report floating-point errors")
    return natives.pure(own, args, kwargs)


def vectorized(own: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An `np.vectorize` object. Its function is traced for the dtypes, and Python runs it."""
    trace = current()
    pyfunc, otypes, signature = (
        attributes.attribute(own, x) for x in ("pyfunc", "otypes", "signature")
    )
    args, kwargs = natives.plain_arguments(args, kwargs)
    if kwargs or signature is not None or natives.opened(attributes.attribute(own, "excluded")):
        raise refusal("np.vectorize is only compiled for plain positional arguments")
    if not trace.records_statements:
        mediated = np.vectorize(natives.Callback(pyfunc), natives.plain(otypes))
        return natives.run(mediated, natives.fixed(args), {})
    if not trace.reads.path_of(pyfunc):
        raise refusal("np.vectorize needs a function that is defined outside the compiled one")
    types = natives.plain(otypes)
    with trace.staged().scratch(), suppress(*[OpsmithError, Unreachable] * bool(types)):
        elements = [trace.staged().any_number(lift(x).type) for x in args]
        found = calls.call(pyfunc, *elements)
        types = types or [lift(x).dtype for x in (found if isinstance(found, tuple) else [found])]
    cache = natives.plain(attributes.attribute(own, "cache"))

    def run(function: Any, *arrays: Any) -> Any:
        return np.vectorize(function, given, cache=cache)(*arrays)

    def example(function: Any, *arrays: Any) -> Any:
        results = [np.zeros(np.broadcast(*arrays).shape, dtype) for dtype in types]
        return tuple(results) if len(results) > 1 else results[0]

    given, run.__name__ = natives.plain(otypes), natives.name_of(pyfunc)
    return outside.later(
        run, (pyfunc, *args), {}, trials.tried(example, run.__name__, (None, *args), {})
    )
