"""Holds a call's arguments, its result and its variables to their declared types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError
from opsmith.frontend.capture import natives
from opsmith.frontend.capture.encoded import Encoded
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, lift, tuple_like
from opsmith.ir.dtypes import as_dtype
from opsmith.numba import types
from opsmith.numba.types import Signature, Type

_EXACT, _PROMOTED, _SAFE, _UNSAFE = range(4)


def _is_number(x: Any) -> bool:
    if isinstance(x, Value):
        return not x.ndim
    return isinstance(x, int | float | complex | np.number | np.bool_)


def _conversion(x: Any, wanted: Type) -> int | None:
    """How it becomes one of this type. None if it cannot."""
    if isinstance(wanted, types.Optional):
        return _EXACT if x is None else _conversion(x, wanted.type)
    if isinstance(x, Encoded | np.datetime64 | np.timedelta64):
        element, rank = (wanted.dtype, wanted.ndim) if type(wanted) is types.Array else (wanted, 0)
        own_rank = len(x.dims) if isinstance(x, Encoded) else 0
        return _EXACT if (element, rank) == (types.from_dtype(x.dtype), own_rank) else None
    if isinstance(wanted, types.Number) and _is_number(x):
        own = lift(x).type.numpy
        if own.kind == "c" and wanted.dtype.kind != "c":
            return None
        if own == wanted.dtype or not np.can_cast(own, wanted.dtype):
            return _EXACT if own == wanted.dtype else _UNSAFE
        return _PROMOTED if own.kind == wanted.dtype.kind else _SAFE
    if isinstance(wanted, types.Array) and isinstance(x := natives.plain(x, True), Value):
        return _EXACT if (x.type.numpy, x.ndim) == (wanted.dtype.dtype, wanted.ndim) else None
    if isinstance(wanted, types.Tuple) and isinstance(x, tuple) and len(x) == len(wanted.types):
        found = list(map(_conversion, x, wanted.types))
        return None if None in found else max(filter(None, found), default=_EXACT)
    is_other = not (_is_number(x) or isinstance(x, Value))
    is_checked = isinstance(wanted, types.Element | types.Array | types.Tuple)
    return _EXACT if is_other and not is_checked else None


def _shown(x: Any) -> str:
    if isinstance(x, Encoded | np.timedelta64):
        return repr(x)
    if isinstance(x, Value) or _is_number(x):
        return f"{lift(x).type}{f'[{lift(x).ndim}d]' * bool(lift(x).ndim)}"
    return type(x).__name__


def cast(what: str, wanted: Type, x: Any) -> Any:
    if _conversion(x, wanted) is None:
        raise ArgumentError(located(f"{what} is declared as {wanted}, but is {_shown(x)}"))
    if isinstance(wanted, types.Optional):
        return x if x is None or getattr(x, "may_be_none", False) else cast(what, wanted.type, x)
    if isinstance(wanted, types.Tuple):
        return tuple_like(x)(cast(what, *pair) for pair in zip(wanted.types, x, strict=True))
    if isinstance(wanted, types.Number) and lift(x).type is not as_dtype(wanted.dtype):
        return astype(Value(lift(x).node), wanted.dtype)
    return x


def _no_match(name: str, signatures: Sequence[Signature], args: Sequence[Any]) -> Exception:
    given, known = ", ".join(map(_shown, args)), "; ".join(map(repr, signatures))
    return ArgumentError(f"{name}: no signature takes ({given}). It has {known}")


def best(name: str, signatures: Sequence[Signature], args: Sequence[Any]) -> Signature:
    """The one with the fewest unsafe conversions, then safe ones, then promotions."""
    ranked: list[tuple[list[int], int, Signature]] = []
    for own in (x for x in signatures if len(x.args) == len(args)):
        if None not in (found := list(map(_conversion, args, own.args))):
            ranked.append(([found.count(x) for x in (_UNSAFE, _SAFE, _PROMOTED)], len(ranked), own))
    if not ranked:
        raise _no_match(name, signatures, args)
    return min(ranked)[2]


def _dtype_or_number(x: Any) -> Any:
    if isinstance(x, Value):
        return x.type.numpy.type(0).item() if x.weak else x.type.numpy
    return getattr(x, "dtype", x)


def first_loop(name: str, signatures: Sequence[Signature], args: Sequence[Any]) -> Signature:
    """As a ufunc picks one: the first that loses nothing. Beside an array of its kind or a higher
    one, Python's number fits any dtype of that kind."""
    given = list(map(_dtype_or_number, args))
    arrays = [x for x in given if isinstance(x, np.dtype)]

    def fits(x: Any, wanted: Any) -> bool:
        dtype = np.dtype(wanted.dtype)
        if not isinstance(x, np.dtype) and any(np.result_type(x, own) == own for own in arrays):
            return bool(np.result_type(x, dtype) == dtype)
        return np.can_cast(np.result_type(x), dtype)

    for own in signatures:
        if all(map(fits, given, own.args)):
            return own
    raise _no_match(name, signatures, args)
