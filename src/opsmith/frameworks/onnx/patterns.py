"""Finds again what an exporter wrote out in small operators, where that has a quicker form.

None of these apply under `strict`, since they round otherwise.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from opsmith.frameworks.onnx.operands import (
    made_by,
    number_or_none,
    scalar,
)
from opsmith.frameworks.onnx.table import MICROSOFT
from opsmith.frontend.array import views
from opsmith.frontend.array.attention import attention
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value
from opsmith.ir.dtypes import BOOL
from opsmith.library.aten.common import (
    wide,
)

_ABSORBING = -1e30  # adding a score to this leaves it as it is


def softmax_axes(x: Value, axis: int | None, version: int) -> tuple[int, ...]:
    """Before version 13, it was over all the axes from this one on."""
    first = views.one_axis((-1 if version >= 13 else 1) if axis is None else axis, x.ndim)
    return (first,) if version >= 13 else tuple(range(first, x.ndim))


def quotient(a: Value, b: Value) -> Any:
    """A norm takes one reciprocal for each row."""
    is_norm = made_by(b, "Sqrt") and b.node.squeezed_rank < a.node.squeezed_rank
    return a * (1 / b) if is_norm and not current().strict else a / b


def _scaled(x: Value) -> tuple[Value, float] | None:
    """If it is a tensor of its own shape, times a constant."""
    if not (call := made_by(x, "Mul", "Div")):
        return None
    for own, other in (call.inputs, call.inputs[::-1])[: 1 + (call.operator == "Mul")]:
        if own.node.shape == x.node.shape and (number := number_or_none(other)):
            factor = number if call.operator == "Mul" else 1 / number
            return (own, factor) if 1e-20 < factor < 1e20 else None
    return None


def without_division(x: Value) -> Any:
    """For GELU's `erf(x / sqrt(2))`."""
    found = None if current().strict or x.type.kind != "f" else _scaled(x)
    return x if found is None else wide(found[0]) * found[1]


class _Scores(NamedTuple):
    """`q @ k * scale`, and then the mask."""

    q: Value
    k: Value
    scale: float = 1.0
    mask: Value | None = None


def _additive(mask: Value, like: Value) -> Value:
    return fn.where(mask, astype(0, like.type), -math.inf) if mask.type is BOOL else mask


def _masked(x: Value) -> Iterator[tuple[Value, Value | None, Value | None]]:
    """Ways to see it as a tensor and a mask: where the tensor is kept, if not everywhere, and what
    is added to it or else takes its place. None stands for -inf."""
    if call := made_by(x, "Add"):
        a, b = call.inputs
        yield from ((a, None, b), (b, None, a))
    elif call := made_by(x, "Where"):
        test, yes, no = call.inputs
        for own, other, is_kept in ((yes, no, test), (no, yes, fn.logical_not(test))):
            if (fill := number_or_none(other)) is not None and fill <= _ABSORBING:
                yield own, is_kept, None if fill == -math.inf else scalar(other)


def _after(earlier: Value | None, is_kept: Value | None, other: Value | None, like: Value) -> Any:
    """The one mask that does what an earlier one does, and then what `_masked` found."""
    if earlier is None and (is_kept is None or other is None):
        return other if is_kept is None else is_kept
    before = astype(0, like.type) if earlier is None else _additive(earlier, like)
    if is_kept is None:
        return before + other
    return fn.where(is_kept, before, -math.inf if other is None else other)


def _scores(x: Value, depth: int = 4) -> _Scores | None:
    if call := made_by(x, "MatMul"):
        return _Scores(*call.inputs) if min(own.ndim for own in call.inputs) > 1 else None
    if call := made_by(x, MICROSOFT + "FusedMatMul"):
        q, k = call.inputs
        q, k = (
            own.mT if call.attributes.get(name) else own
            for own, name in ((q, "transA"), (k, "transB"))
        )
        return _Scores(q, k, call.attributes.get("alpha", 1.0))
    if depth and (scaled := _scaled(x)):
        found = _scores(scaled[0], depth - 1)
        return (
            found._replace(scale=found.scale * scaled[1]) if found and found.mask is None else None
        )
    for own, is_kept, other in _masked(x) if depth else ():
        if own.node.shape == x.node.shape and (found := _scores(own, depth - 1)):
            return found._replace(mask=_after(found.mask, is_kept, other, x))
    return None


def attended(weights: Value, v: Value) -> Value | None:
    """`weights @ v` as one kernel, if the weights are a softmax of products."""
    if current().strict or min(weights.ndim, v.ndim) < 3:
        return None
    if (call := made_by(weights, "Where")) and (test := made_by(call.inputs[0], "IsNaN")):
        # PyTorch writes this for a row that is all masked, which the kernel makes zeros too.
        if test.inputs[0].node is call.inputs[2].node and number_or_none(call.inputs[1]) == 0:
            weights = call.inputs[2]
    if not (call := made_by(weights, "Softmax")):
        return None
    (x,), given = call.inputs, call.attributes
    if softmax_axes(x, given.get("axis"), given["version"]) != (x.ndim - 1,):
        return None
    if not (found := _scores(x)) or found.scale <= 0:
        return None
    q, k, scale = found.q, found.k, found.scale
    if scaled := _scaled(q):
        q, scale = scaled[0], scale * scaled[1]
    if scaled := _scaled(k):
        k, scale = scaled[0], scale * scaled[1]
    return attention(q, views.matrix_transpose(k), v, found.mask, scale, False, False)
