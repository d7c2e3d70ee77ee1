"""Guards the settings of a library, where a call during the trace may have read them."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opsmith.frontend.capture import structures
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.state import current


def _of_decimals(_: None) -> str:
    own = sys.modules["decimal"].getcontext()
    return repr((own.prec, own.rounding, own.Emin, own.Emax, own.capitals, own.clamp, own.traps))


def _of_printing(_: None) -> str:
    return repr(np.get_printoptions())


def _of_errors(_: None) -> str:
    return repr(np.geterr())


def _flattened(options: Any) -> tuple[Any, ...]:
    if not isinstance(options, dict):
        return (options,)
    return tuple(x for own in options.values() for x in _flattened(own))


def _of_pandas(_: None) -> tuple[Any, ...]:
    return _flattened(sys.modules["pandas"].options.d)


def guard(arguments: Any, makes_text: bool) -> None:
    trace, decimal = current(), sys.modules.get("decimal")
    classes = set(map(type, structures.leaves(arguments)))
    has_arrays = any(issubclass(cls, np.ndarray | np.generic) for cls in classes)
    packages = {x.__module__.partition(".")[0] for cls in classes for x in cls.__mro__}
    read: dict[Callable[[None], Any], Any] = {
        _of_pandas: "pandas" in packages,
        _of_decimals: decimal and decimal.Decimal in classes,
        _of_printing: has_arrays and makes_text,
        _of_errors: has_arrays and trace.handlers(),  # only a `try` would go on after one
    }
    for function in filter(read.get, read):
        trace.reads.fixed(Path.root(None, "a library's settings").apply(function))
