"""What a traced value says of itself: what the caller's own array or number would."""

from types import FunctionType
from typing import Any

import numpy as np

from opsmith.errors import Unsupported
from opsmith.frontend import frames
from opsmith.frontend.capture import outside
from opsmith.frontend.capture.standins import Flat
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.special_values import Extreme, Member
from opsmith.frontend.tracing.trace import Frozen, refusal
from opsmith.frontend.tracing.value import Value

# Methods that touch a file or an array's own header, and so cannot run on a procedure's arrays.
IMPURE = frozenset("dump tofile resize setflags".split())
_PUBLIC = frozenset(
    name
    for name, member in vars(Value).items()
    if hasattr(np.ndarray, name) and isinstance(member, property | FunctionType)
) - {"__init__", "__hash__", "__repr__", "__str__", "__format__", "__reduce_ex__"} | {"__rdivmod__"}


class _Method(Frozen):
    """In a procedure, one that NumPy or Python runs if it has no rule."""

    def __init__(self, x: Value, name: str) -> None:
        self._x, self.__name__ = x, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        x, name = self._x, self.__name__
        if name in _PUBLIC or (name == "view" and not (args or kwargs)):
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
