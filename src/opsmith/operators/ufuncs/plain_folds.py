"""`.reduce`, `.accumulate` and `.at` of a ufunc that is only a sum, a product or an extreme.

Their plain calls run the kernels of `ops.compile`. NumPy would drive the ufunc element by element.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from opsmith.errors import OpsmithError
from opsmith.frontend.array.statistics import ufunc_accumulate, ufunc_reduce
from opsmith.ir.dtypes import as_dtype
from opsmith.operators.definition import define
from opsmith.operators.engine.arguments import Operand
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.operators.engine.specialise import Specialiser
from opsmith.operators.ufuncs.numpy_ufunc import lone_primitive

_WIDENING = (np.add, np.multiply)
_PLAIN: dict[str, np.ufunc] = {x.__name__: x for x in (*_WIDENING, np.minimum, np.maximum)}


def plain_ufunc(specialiser: Specialiser, dtype: np.dtype[Any]) -> np.ufunc | None:
    """NumPy's ufunc that an operator is for two such operands, if its order may change."""
    definition = specialiser.definition
    if len(definition.tensors) != 2 or definition.keywords or definition.mutates:
        return None
    if definition.strict or dtype.kind not in "iuf" or not dtype.isnative:
        return None
    try:
        graph = specialiser.graph((Operand(as_dtype(dtype)),) * 2)
    except OpsmithError:
        return None
    if len(graph.outputs) != 1 or graph.checks or graph.outputs[0].dtype.numpy != dtype:
        return None
    return _PLAIN.get(lone_primitive(graph.outputs[0]) or "")


@lru_cache(maxsize=256)
def _folding(ufunc: np.ufunc, method: str, axis: int | None, keepdims: bool) -> FunctionEngine:
    def body(x: Any) -> Any:
        dtype = x.dtype if ufunc in _WIDENING else None
        if method == "reduce":
            return ufunc_reduce(ufunc, x, axis, dtype, keepdims)
        return ufunc_accumulate(ufunc, x, axis or 0, dtype)

    return FunctionEngine(define(body, method))


def plain_fold(
    ufunc_for: Callable[[np.dtype[Any]], np.ufunc | None],
    method: str,
    dtype: np.dtype[Any],
    rank: int,
    /,
    *args: Any,
    **options: Any,
) -> FunctionEngine | None:
    """What runs a call on an array that is not empty. None if the call is not a plain one."""
    axis, *others = args or [options.pop("axis", 0)]
    keepdims = options.pop("keepdims", None)
    if method != "reduce" and (method != "accumulate" or axis is None or keepdims is not None):
        return None
    is_axis = axis is None or (type(axis) is int and -rank <= axis < rank)
    if others or options or not (is_axis and rank and (ufunc := ufunc_for(dtype))):
        return None
    return _folding(ufunc, method, axis, bool(keepdims))


@lru_cache
def _updating(ufunc: np.ufunc) -> FunctionEngine:
    def body(x: Any, indices: Any, values: Any) -> Any:
        result = x.copy()
        ufunc.at(result, indices, values)
        return result

    return FunctionEngine(define(body, "at"))


def updated(ufunc: np.ufunc, x: Any, indices: Any, values: Any) -> bool:
    """Whether the call was a plain one, and is done."""
    if type(values) in (int, float) and 0 <= values < 128 and values == int(values):
        values = np.array(values, x.dtype) if type(values) is int or x.dtype.kind == "f" else None
    if not (type(indices) is type(values) is np.ndarray and x.ndim and x.flags.writeable):
        return False
    # The kernel may fail, so it works on a copy. That does not pay for a few updates.
    work = indices.size * math.prod(x.shape[1:])
    if indices.dtype != np.int64 or values.dtype != x.dtype or work < max(x.size / 32, 1):
        return False
    if values.shape not in ((), indices.shape + x.shape[1:]):
        return False
    if np.may_share_memory(x, values) or np.may_share_memory(x, indices) or 0 in x.strides:
        return False
    x[...] = _updating(ufunc)(x, indices, values)
    return True
