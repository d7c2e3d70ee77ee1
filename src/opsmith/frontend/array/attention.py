"""Scaled dot-product attention, with PyTorch's meaning."""

import math
import operator
from typing import Any

from opsmith.errors import ArgumentError
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.factors import precision_of, unrepeated
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.primitive_calls import operand_type
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL
from opsmith.ir.primitives import Rule
from opsmith.ir.structural import Attention


def _composed(q: Value, k: Value, v: Value, mask: Value | None, scale: float, causal: bool) -> Any:
    """Attention as two matmuls and a softmax, for gradients. It materialises every score."""
    scores = q @ k.mT * scale
    if mask is not None:
        scores = fn.where(mask, scores, -math.inf) if mask.type is BOOL else scores + mask
    if causal:
        visible = fn.counted(k.shape[-2]) <= views.expand_dims(fn.counted(q.shape[-2]), 1)
        scores = fn.where(visible, scores, -math.inf)
    all_masked = fn.all(scores == -math.inf, -1, keepdims=True)
    return fn.where(all_masked, 0, fn.softmax(fn.where(all_masked, 0, scores), -1)) @ v


def attention(q: Any, k: Any, v: Any, mask: Any, scale: Any, causal: bool, grouped: bool) -> Value:
    """If `grouped`, as in grouped-query attention, several query heads share each of k and v."""
    trace, (q, k, v) = current(), map(lift, (q, k, v))
    problem = ("cannot attend with shapes {}, {} and {}", *(x.node.shape for x in (q, k, v)))
    if trace.elementwise or min(q.ndim, k.ndim, v.ndim) < 2 + grouped:
        raise trace.mismatch(*problem)
    trace.match(q.node.shape[-1], k.node.shape[-1], *problem)
    trace.match(k.node.shape[-2], v.node.shape[-2], *problem)
    dtype = operand_type(Rule.QUOTIENT, [q, k, v])
    if dtype.kind == "c":
        raise ArgumentError(located(f"attention is not defined for {dtype}"))
    keys, values = unrepeated(k), unrepeated(v)
    if keys is not k and values is not v and q.ndim > 2 and not (grouped or trace.differentiating):
        pairs = (q, k), (k, v), (keys, values)
        if all(trace.shapes.is_zero(a.node.shape[-3] - b.node.shape[-3]) for a, b in pairs):
            k, v, grouped = keys, values, True
    precision = precision_of(q, k, v)
    # A GPU multiplies half types as they are. The CPU widens keys and values as it reads them.
    q = Value(convert(q, dtype if trace.on_gpu else dtype.compute))
    k, v = (Value(convert(x, q.type if trace.differentiating else dtype)) for x in (k, v))
    if scale is None:
        head_dim = q.shape[-1]
        if (trace.on_gpu or precision) and trace.shapes.example(q.node.shape[-1]) is not None:
            head_dim = operator.index(
                head_dim
            )  # the kernel applies a fixed scale, after the product
        scale = head_dim**-0.5 if isinstance(head_dim, Value) or head_dim else 1.0
    if isinstance(scale, Value):
        q, scale, precision = Value(convert(q * scale, q.type)), 1.0, None

    batches = [(*x.node.shape[:-3], 1) if grouped else x.node.shape[:-2] for x in (k, v)]
    corners = (views.view(lift(0), [None] * len(s), s).node for s in (q.node.shape[:-2], *batches))
    _, batch = trace.broadcast(tuple(corners))
    q = views.broadcast_to(q, (*batch, *q.node.shape[-2:]))
    if mask is not None:
        mask = lift(mask)
        mask = mask if mask.type in (BOOL, q.type) else Value(convert(mask, dtype.compute))
        mask = views.broadcast_to(mask, (*batch, q.node.shape[-2], k.node.shape[-2]))
    inner = batch
    if grouped:
        inner = (*batch[:-1], k.node.shape[-3], sizes.floordiv(batch[-1], k.node.shape[-3]))
        q = views.reshape(q, (*inner, *q.node.shape[-2:]))
        mask = None if mask is None else views.reshape(mask, (*inner, *mask.node.shape[-2:]))
        k, v = (views.expand_dims(x, -3) for x in (k, v))
    k, v = (views.broadcast_to(x, (*inner, *x.node.shape[-2:])) for x in (k, v))

    rows, value_dim = q.node.shape[-2], v.node.shape[-1]
    if trace.differentiating:
        result = views.reshape(_composed(q, k, v, mask, scale, causal), (*batch, rows, value_dim))
    else:
        # Queries come before heads in memory, since models go on to join the heads. A GPU keeps
        # the result's own order, which lets the kernel write to an output.
        at, place = (len(inner), len(batch)) if trace.on_gpu else (int(len(batch) > 1),) * 2
        operands = tuple(x.node for x in (q, k, v, mask) if x is not None)
        op = Attention(float(scale), bool(causal), at, precision)
        whole = Value(trace.emit(op, operands, q.type))
        result = views.moveaxis(
            views.reshape(whole, (*batch[:place], rows, *batch[place:], value_dim)), place, -2
        )
    return Value(convert(result, dtype))
