"""A body's calls of NumPy and SciPy, which go to the traced function of the same name."""

import sys
from typing import Any

import numpy as np

from opsmith.errors import Unsupported
from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.spelling import spelled
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, apply, as_tuple, lift, unsupported
from opsmith.ir import dtypes


def is_known(function: Any) -> bool:
    """Another package's function may share a name and mean something else."""
    name = getattr(function, "__name__", "")
    homes = (np, np.linalg, np.lib.stride_tricks, sys.modules.get("scipy.special"))
    # np.linalg's `diagonal`, `trace` and `outer` are not NumPy's own.
    found = next((getattr(home, name) for home in homes if hasattr(home, name)), None)
    return name in FUNCTIONS and found is function


@traced()
def call_library(function: Any, args: Any, kwargs: dict[str, Any], method: str = "") -> Any:
    """A call of NumPy's or SciPy's function, or of a ufunc's method. A procedure leaves it to
    them if it has no rule here."""
    trace = current()
    whole = getattr(function, method) if method else function
    if not trace.records_statements:
        return _call_rule(function, args, kwargs, method)
    try:
        with trace.staged().attempt():
            return _call_rule(function, args, dict(kwargs), method)
    except Unsupported:
        return FUNCTIONS["call_outside"](whole, args, kwargs)


def _call_rule(function: Any, args: Any, kwargs: dict[str, Any], method: str) -> Any:
    name = getattr(function, "__name__", "this")
    if not is_known(function) or (method and f"ufunc_{method}" not in FUNCTIONS):
        raise unsupported(f"{name}{method and '.'}{method} cannot be used in an operator")
    name = "nonzero" if name == "where" and len(args) == 1 else name
    if isinstance(function, np.ufunc) and not method and len(args) > function.nin:
        args, kwargs["out"] = args[: function.nin], tuple(args[function.nin :])
    if (dialect := current().dialect) and isinstance(function, np.ufunc) and not method:
        outs = as_tuple(kwargs.get("out"))
        if kwargs.keys() == {"out"} and len(outs) == 1 and not function.signature:
            if (found := dialect.written(name, outs[0], args)) is not NotImplemented:
                return found
    if method:
        name, args = f"ufunc_{method}", (function, *args)
    elif isinstance(function, np.ufunc) and kwargs:
        if others := kwargs.keys() - (() if current().elementwise else {"out", "where", "dtype"}):
            raise unsupported(f"{name} takes no `{min(others)}` inside an operator")
        if (dtype := kwargs.pop("dtype", None)) is not None:
            given = (lift(x).dtype if not lift(x).weak else np.dtype(dtype) for x in args)
            signature = (*[None] * function.nin, *[np.dtype(dtype)] * function.nout)
            wanted = function.resolve_dtypes((*given, *[None] * function.nout), signature=signature)
            args = [lift(x).astype(t) for x, t in zip(args, wanted, strict=False)]
    is_scipys = isinstance(function, np.ufunc) and getattr(np, function.__name__, 0) is not function
    if is_scipys and not method and callers.framework() == "numpy":
        args = list(map(lift, args))
        if dtypes.BFLOAT16 not in (x.type for x in args):  # SciPy has fewer loops than NumPy
            *wanted, _ = function.resolve_dtypes((*(x.dtype for x in args), None))
            args = [x if x.dtype == t else x.astype(t) for x, t in zip(args, wanted, strict=True)]
    if count := {"broadcast_arrays": len(args), "pad": 1}.get(name):  # they make arrays of numbers
        args = [*(apply("asarray", x) if lift(x).weak else x for x in args[:count]), *args[count:]]
    result = spelled(name, name, args, kwargs)
    if name in ("size", "ndim", "shape"):
        return result
    return tuple(map(_as_numpys, result)) if type(result) is tuple else _as_numpys(result)


def _as_numpys(x: Any) -> Any:
    """NumPy's functions return NumPy's scalars, even when given Python's."""
    return Value(FUNCTIONS["astype"](x, x.type).node) if isinstance(x, Value) and x.weak else x
