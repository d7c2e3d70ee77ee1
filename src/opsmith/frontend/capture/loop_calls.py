"""Spares a compiled loop the calls of Python for which there is another way. Outside a loop, one
such call costs less than compiling that would."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsmith.frontend.capture import calls, foreign, outside, routines, table
from opsmith.frontend.capture.encoded import Times
from opsmith.frontend.capture.natives import as_it_is
from opsmith.frontend.capture.reads import dtype_of
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.value import Value, apply, lift
from opsmith.ir.dtypes import FLOAT64, INT64

_WEAK = {INT64: int, FLOAT64: float}
# Each with the ranks that its operands may have.
_LINEAR_ALGEBRA: dict[Any, tuple[Any, list[tuple[int, ...]]]] = {
    np.linalg.solve: (routines.solve, [(2, 1), (2, 2)]),
    np.linalg.inv: (routines.inv, [(2,)]),
    np.linalg.det: (routines.det, [(2,)]),
    np.linalg.cholesky: (routines.cholesky, [(2,)]),
}


def _run(routine: Any, args: Sequence[Any]) -> Any:
    trace = current()
    with trace.setting(dialect=None):
        return calls.call(trace.reads.adopt(routine, routine.__name__), *args)


def _viewed(x: Value, given: Any) -> Any:
    """As another dtype of the same size."""
    is_class = isinstance(given, type) and issubclass(given, np.ndarray)
    dtype = None if is_class else dtype_of(np.empty(0, given))
    if not dtype or dtype.size != x.type.size or x.weak or dtype.kind == "b":
        return None
    if x.place and (x.place.memory.doubts or x.place.memory.argument):
        return None  # a write to the view would miss their refusals
    recorder, array = current().staged(), x if x.place else apply("full", 1, x)
    layout = recorder.part(array.placed())[1]
    view = recorder.relaid(array.placed(), layout.shape, layout.strides, dtype)
    return view if x.place else view[0]


@traced()
def without_python(function: Any, args: Sequence[Any]) -> Any:
    """None if there is no way."""
    if isinstance(function, outside.Method):
        is_view = function.__name__ == "view" and len(args) == 2 and isinstance(args[0], Value)
        return _viewed(*args) if is_view else None
    if function is np.searchsorted and args[2:] in ((), ("left",), ("right",)):
        a, v = args[:2]
        if isinstance(a, Times) and isinstance(v, Times) and a.dtype == v.dtype:
            if len(a.dims) == 1 and not v.is_array:
                return _run(routines.search_times, (a.held, v.held, args[2:] == ("right",)))
    if not all(isinstance(x, Value | int | float | np.number) for x in args):
        return None
    values = list(map(lift, args))
    ranks, dtypes = tuple(x.ndim for x in values), {x.type for x in values}
    if function is pow and all(x.weak for x in values) and dtypes == {INT64} and len(args) == 3:
        return _run(routines.power_modulo, args)
    routine, allowed = next(
        (x for own, x in _LINEAR_ALGEBRA.items() if own is function), (None, ())
    )
    if ranks in allowed and dtypes == {FLOAT64} and foreign.has_lapack():
        return _run(routine, args)
    is_special = (
        getattr(sys.modules.get("scipy.special"), getattr(function, "__name__", ""), None)
        is function
    )
    if (
        is_special
        and isinstance(function, np.ufunc)
        and len(args) == function.nin
        and not any(ranks)
    ):
        given = (_WEAK.get(x.type, x.type.numpy) if x.weak else x.type.numpy for x in values)
        loop = function.resolve_dtypes((*given, *[None] * function.nout))
        if function.nout == 1 and all(x == np.float64 for x in loop):
            return foreign.special(function.__name__, values)
    return None


table.functions(as_it_is, foreign.lapack)
table.all_traced_as_written(routines)
