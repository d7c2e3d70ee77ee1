"""Products with matrices that an index picks, as in `x @ w[experts]`.

However the gathered matrices were viewed, the product gets one form, which passes/group.py knows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Matmul, Reshape, Take, View

_GROUPING_COST = 512  # for each matrix of the batch, in the elements that could be copied instead


class _Axis(NamedTuple):
    """One of the indices' or of the source's, or else one that a view broadcasts."""

    size: Dim
    of_indices: int | None = None
    of_source: int | None = None


Axes = list[list[_Axis]]  # for each dimension, those that it joins


def _regrouped(axes: Axes, shape: Shape) -> Axes | None:
    """None if the reshape cuts an axis."""
    left, found = [x for own in axes for x in own], Axes()
    for dim in shape:
        ends = (k for k in range(len(left) + 1) if sizes.product(x.size for x in left[:k]) == dim)
        if (end := next(ends, None)) is None:
            return None
        found.append(left[:end])
        del left[:end]
    return None if left else found


def _beneath(node: Node) -> tuple[Node, Axes] | None:
    """The gather that a node is a view of."""
    if isinstance(op := node.op, Take):
        source = [_Axis(n, of_source=d) for d, n in enumerate(node.args[0].shape)]
        source[op.axis : op.axis + 1] = (_Axis(n, d) for d, n in enumerate(node.args[1].shape))
        return node, [[x] * (x.size != 1) for x in source]
    if not isinstance(op, View | Reshape) or not (found := _beneath(node.args[0])):
        return None
    take, axes = found
    if isinstance(op, View):
        pairs = zip(op.sources, op.shape, strict=True)
        return take, [[_Axis(n)] * (n != 1) if d is None else axes[d] for d, n in pairs]
    return None if (own := _regrouped(axes, op.shape)) is None else (take, own)


def is_gathered(x: Value) -> bool:
    """Whether it holds whole matrices of a gather's source, on a target that can group them."""
    trace = current()
    if trace.on_gpu or trace.recorder or not (found := _beneath(x.node)):
        return False
    return sum(axis.of_source is not None for own in found[1] for axis in own) == 2


def _pays(rows: Dim, depth: Dim, cols: Dim) -> bool:
    """Grouping copies the other factor and the result, in place of the matrices."""
    gain, shapes = depth * cols - rows * (depth + cols) - _GROUPING_COST, current().shapes
    return sizes.bounds(gain)[1] >= 0 if shapes.is_declared(gain) else not shapes.is_negative(gain)


def can_group(a: Value, b: Value) -> bool:
    """Each of the last two dimensions of `b` must end in one of the source's."""
    if not is_gathered(b) or not (found := _beneath(b.node)):
        return False
    ends = [own[-1] for own in found[1][-2:] if own and own[-1].of_source is not None]
    return len(ends) == 2 and _pays(a.node.shape[-2], ends[0].size, ends[1].size)


def _shape(axes: Sequence[_Axis]) -> Shape:
    return tuple(x.size for x in axes)


def grouped_product(a: Value, b: Value, dtype: DType) -> Value:
    """For operands of one batch shape. Indices along the depth or the columns join the batch."""
    found = _beneath(b.node)
    assert found and isinstance(found[0].op, Take)
    (source, indices), axis = map(Value, found[0].args), found[0].op.axis
    *outer, (*summed, depth), (*wide, cols) = found[1]
    batch, rows = [x for own in outer for x in own], a.node.shape[-2]
    every, first = [*batch, *summed, *wide], len(batch)
    count, kept = sizes.product(_shape(every)), range(first + len(summed), len(every))

    indices = indexing.checked_index(indices, from_dim(source.node.shape[axis]))
    indices = views.reshape(
        views.view(indices, [x.of_indices for x in every], _shape(every)), count
    )
    source = views.view(source, (axis, depth.of_source, cols.of_source))
    a = views.reshape(a, (*_shape(batch), rows, *_shape(summed), depth.size))
    sources = (*range(first), *range(first + 1, a.ndim - 1), *[None] * len(wide), first, a.ndim - 1)
    a = views.view(a, sources, (*_shape(every), rows, depth.size))
    left = views.reshape(a, (count, rows, depth.size)).node
    right = current().emit(Take(0), (source.node, indices.node), source.type)
    sums = Value(current().emit(Matmul(gathers=True), (left, right), dtype))

    sums = views.reshape(sums, (*_shape(every), rows, cols.size))
    if summed:
        sums = fn.sum(sums, tuple(range(first, first + len(summed))), dtype, keepdims=True)
    sums = views.view(sums, (*range(first), len(every), *kept, len(every) + 1))
    return views.reshape(sums, (*b.node.shape[:-2], rows, b.node.shape[-1]))
