"""Convolution over images whose channels come last. ir/convolution.py has the layouts."""

import operator
from dataclasses import replace
from functools import reduce

from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.factors import precision_of, sums_type
from opsmith.frontend.array.windows import split_axis
from opsmith.frontend.tracing.conversion import astype, from_parts, parts
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value
from opsmith.ir import sizes
from opsmith.ir.convolution import Convolution, Correlation, Windowed
from opsmith.ir.sizes import Dim

# Split-K for the weights' gradient: a part sums at least this many windows, and there are at most
# this many parts, and elements in all of them.
_PART_WINDOWS, _MOST_PARTS, _MOST_ELEMENTS = 1024, 64, 1 << 19


def _emitted(op: Windowed, a: Value, b: Value) -> Value:
    if a.type.kind == "c":
        (p, q), (r, s) = parts(a), parts(b)
        real = _emitted(op, p, r) - _emitted(op, q, s)
        return from_parts(real, _emitted(op, p, s) + _emitted(op, q, r))
    if isinstance(op, Convolution):
        op = replace(op, precision=precision_of(a, b))
    a, b = (astype(x, sums_type(x.type)) for x in (a, b))
    return Value(current().emit(op, (a.node, b.node), a.type))


def convolved(op: Convolution, x: Value, w: Value) -> Value:
    """A half type's result is not yet rounded."""
    result = _emitted(op, x, w)
    return result if x.type.kind in "fc" else astype(result, x.type)


def transposed_weights(w: Value, groups: Dim) -> Value:
    """Swaps the input and the output channels, within each group."""
    *taps, inputs, outputs = w.node.shape
    if groups == 1:
        return views.matrix_transpose(w)
    moved = views.swapaxes(split_axis(w, len(taps) + 1, groups), -1, -3)
    return views.reshape(moved, (*taps, sizes.floordiv(outputs, groups), groups * inputs))


def correlated(op: Windowed, x: Value, g: Value) -> Value:
    """The gradient of the weights that convolved `x`."""
    taps = [axis.taps for axis in op.axes]
    channels, outputs = x.node.shape[-1], g.node.shape[-1]
    elements = reduce(operator.mul, taps, outputs * sizes.floordiv(channels, op.groups))
    limits = (
        sizes.floordiv(sizes.product(g.node.shape[:-1]), _PART_WINDOWS),
        sizes.floordiv(_MOST_ELEMENTS, sizes.maximum(elements, 1)),
    )
    splits = sizes.maximum(sizes.least((_MOST_PARTS, *limits)), 1)
    result = _emitted(Correlation(op.axes, op.groups, splits), x, g)
    return views.moveaxis(fn.sum(result, 0), 0, -1)
