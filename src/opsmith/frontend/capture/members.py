"""What a traced value says of itself: what the caller's own array or number would."""

import operator
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np

from opsmith.errors import Unsupported
from opsmith.frontend import frames
from opsmith.frontend.capture import outside
from opsmith.frontend.capture.encoded import Encoded, Records, Times, is_encoded, ticks_of
from opsmith.frontend.capture.standins import Flat
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.special_values import Extreme, Member
from opsmith.frontend.tracing.trace import Frozen, refusal
from opsmith.frontend.tracing.value import Value, apply
from opsmith.ir.dtypes import INT64

# Methods that touch a file or an array's own header, and so cannot run on a procedure's arrays.
IMPURE = frozenset("dump tofile resize setflags".split())
_PUBLIC = frozenset(
    name
    for name, member in vars(Value).items()
    if hasattr(np.ndarray, name) and isinstance(member, property | FunctionType)
) - {"__init__", "__hash__", "__repr__", "__str__", "__format__", "__reduce_ex__"} | {"__rdivmod__"}


def encoded_dtype(args: Any, kwargs: dict[str, Any]) -> np.dtype[Any] | None:
    """Among a call's plain arguments."""
    for x in (kwargs.get("dtype"), *args):
        is_fields = type(x) is list and all(type(y) is tuple and type(y[0]) is str for y in x)
        if isinstance(x, str | np.dtype | type | dict) or is_fields:
            with suppress(TypeError, ValueError):
                if is_encoded(dtype := np.dtype(x)):
                    return dtype
    return None


class _EncodedMethod(Frozen):
    def __init__(self, x: Encoded, name: str) -> None:
        self._x, self.__name__ = x, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        x, name = self._x, self.__name__
        if name == "copy" and not (args or kwargs):
            return x.like(apply("copy", x.held) if x.held.place else x.held)
        if name in ("view", "astype") and isinstance(x, Times) and len(args) == 1 and not kwargs:
            dtype, ticks = np.dtype(args[0]), None
            if dtype == np.int64 or (name == "view" and dtype.kind in "mM"):
                ticks = x.held
            elif dtype.kind in "mM" and np.datetime_data(dtype)[0] != "generic":
                ticks = ticks_of(x, dtype)
            if ticks is not None:
                ticks = apply("copy", ticks) if name == "astype" and x.is_array else ticks
                return Times(ticks, dtype, x.stands_for) if dtype.kind in "mM" else ticks
        return outside.pure(outside.Method(name), (x, *args), kwargs)


def of_encoded(x: Encoded, name: str) -> Any:
    """As in NumPy, an array's own attribute hides a field. In Numba, a record's does not."""
    is_own = hasattr(x.stands_for, name) and (x.is_array or not current().dialect)
    if isinstance(x, Records) and x.has_attribute(name) and not is_own:
        return x[name]
    if (found := x.described(name)) is not None:
        return found
    if name in IMPURE or name in ("base", "data", "flags", "strides", "ctypes") or name[0] == "_":
        raise refusal(f"`{name}` of a value of {x.dtype} is not supported")
    if callable(frames.on_behalf(getattr, x.stands_for, name)):
        return _EncodedMethod(x, name)
    return outside.pure(getattr, (x, name), {})


def assign(x: Encoded, key: Any, value: Any) -> None:
    if not x.assign(key, value):
        outside.pure(operator.setitem, (x, key, value), {})


class _Method(Frozen):
    """In a procedure, one that NumPy or Python runs if it has no rule."""

    def __init__(self, x: Value, name: str) -> None:
        self._x, self.__name__ = x, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        x, name = self._x, self.__name__
        if name in ("view", "astype") and (dtype := encoded_dtype(args, kwargs)) is not None:
            if (
                x.type is INT64
                and dtype.kind in "mM"
                and not x.weak
                and len(args) + len(kwargs) == 1
            ):
                held = apply("copy", x) if name == "astype" and x.place else x
                return Times(held, dtype, np.ndarray if x.place else np.generic)
        elif name in _PUBLIC or (name == "view" and not (args or kwargs)):
            try:
                with current().staged().attempt():
                    return frames.on_behalf(frames.on_behalf(getattr, x, name), *args, **kwargs)
            except Unsupported:
                pass
        return outside.pure(outside.Method(name), (x, *args), kwargs)


def of_value(x: Value, name: str, is_called: bool) -> Any:
    trace = current()
    if isinstance(x, Member) and name[0] != "_":
        if name != "value":
            raise refusal(f"which member this is depends on the data, so its `{name}` is not known")
        return Value(x.node, weak=True)
    if name == "size" and is_called:  # as PyTorch's is
        return lambda dim=None: x.shape if dim is None else x.shape[dim]
    if name == "flat" and not trace.elementwise:
        return Flat(x)
    if trace.procedure and callers.framework() == "numpy" and name[0] != "_" and name not in IMPURE:
        if callable(getattr(callers.real_type(x.last_node, x.weak, x.place), name, None)):
            return _Method(x, name)
    if name in _PUBLIC or (isinstance(x, Extreme) and name in ("values", "indices")):
        return frames.on_behalf(getattr, x, name)
    return frames.on_behalf(x.__getattr__, name)


def store(x: Value, name: str, value: Any) -> None:
    if name == "flat":
        Flat(x)[:] = value
    elif name in ("shape", "real", "imag"):
        frames.on_behalf(setattr, x, name, value)
    else:
        raise refusal(f"a traced value's `{name}` cannot be set")
