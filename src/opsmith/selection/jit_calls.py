"""The calls of `jit` functions in a selection. Each is stored as an example to trace again."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from opsmith.ir.dtypes import as_dtype
from opsmith.operators.definition import Definition
from opsmith.operators.jit.examples import (
    DENSE,
    HAS_ROWS,
    Argument,
    Array,
    Example,
    Number,
    Other,
    Setting,
    serves,
    trace_example,
    without_sizes,
)
from opsmith.operators.jit.procedures import ForLibrary, TracedProcedure
from opsmith.selection.keys import decode_value, encode_value, format_key

EXAMPLE = "@example"
_STRIDES = {"dense": DENSE, "rows": HAS_ROWS, "any": 0}


class DistinctCalls:
    """Finds the calls that no earlier one's trace would serve. The function's own variants cannot
    say that, as one may have been traced for a call that was not recorded."""

    def __init__(self) -> None:
        self._traces: dict[Any, list[TracedProcedure | None]] = defaultdict(list)
        self._lock = threading.RLock()

    def is_new(self, definition: Definition, example: Example, framework: str | None) -> bool:
        with self._lock:
            traces = self._traces[definition.function, framework, without_sizes(example)]
            if any(x is None or serves(x, example) for x in traces):
                return False
            traces.append(_traced(definition, example, framework))
            return True


def _traced(
    definition: Definition, example: Example, framework: str | None
) -> TracedProcedure | None:
    if any(isinstance(x, Other) for x in example.values()):
        return None
    try:
        return trace_example(definition, example, framework, ForLibrary())
    except Exception:  # The program must go on. A build meets the same error, and reports it.
        return None


def _encoded(x: Argument) -> dict[str, Any]:
    if isinstance(x, Array):
        strides = next(name for name, layout in _STRIDES.items() if layout == x.layout)
        return {"array": x.dtype.name, "shape": x.shape, "strides": strides, "shares": x.shares}
    if isinstance(x, Number):
        return {"number": x.dtype.name, "python": x.is_pythons, "value": x.value}
    return {"is": encode_value(x.value)} if isinstance(x, Setting) else {"other": x.kind}


def decoded(x: Mapping[str, Any]) -> Argument:
    """For a damaged one, raises LookupError, TypeError or ValueError."""
    if "array" in x:
        shape = tuple(map(int, x["shape"]))
        return Array(as_dtype(x["array"]), shape, _STRIDES[x["strides"]], str(x["shares"]))
    if "number" in x:
        return Number(as_dtype(x["number"]), bool(x["python"]), int(x["value"]))
    return Setting.of(decode_value(x["is"])) if "is" in x else Other(str(x["other"]))


def described(example: Example, framework: str | None) -> tuple[str, dict[str, Any]]:
    """A call's kernel key and details."""
    arrays = (x for x in example.values() if isinstance(x, Array))
    details: dict[str, Any] = {EXAMPLE: {name: _encoded(x) for name, x in example.items()}}
    if framework:
        details["@promotion"] = framework
    return format_key((x.dtype, range(len(x.shape))) for x in arrays), details
