"""Bodies that look up rows of a table."""

from typing import Any

from opsmith.errors import TraceError
from opsmith.frontend.array import indexing, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.resampling import has_sparse_product, sparse_product
from opsmith.frontend.array.windows import padded, part
from opsmith.frontend.autodiff.gradients import gathered_back
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, as_dim, from_dim
from opsmith.ir.dtypes import FLOAT64, INT64
from opsmith.ir.primitives import ADD, MAXIMUM, MINIMUM
from opsmith.ir.sizes import Dim
from opsmith.ir.sparse import Combine
from opsmith.library.aten.common import (
    DataError,
    at_least,
    counted,
    flag,
    has_kind,
    has_rank,
    refuse,
    same_dtype,
    same_shape,
    wide,
)
from opsmith.library.aten.indexed import gather, positions, runs_ended

_SUM, _MEAN, _MAX = range(3)


def embedding(
    weight: Value, indices: Value, padding_idx: Any, scale_grad_by_freq: bool, sparse: bool
) -> Value:
    has_rank(weight, "weight", 2)
    rows = indexing.take(weight, positions(indices, "indices"), 0)
    if not current().differentiating:
        return rows
    if sparse:
        raise TraceError(located("a sparse gradient is not supported"))

    def rule(g: Value) -> list[Value]:
        count = weight.node.shape[0]
        return [embedding_dense_backward(g, indices, count, padding_idx, scale_grad_by_freq)]

    is_plain = isinstance(padding_idx, int) and padding_idx < 0 and not scale_grad_by_freq
    return rows if is_plain else overridden([rows], [weight], rule, elementwise=False)[0]


def _counts(indices: Value, size: Dim, amounts: Any = 1) -> Value:
    return writes.scattered(views.filled(size, 0, INT64), indices, amounts, 0, ADD)


def embedding_dense_backward(
    grad_output: Value, indices: Value, num_weights: Any, padding_idx: Any, scale_grad_by_freq: bool
) -> Value:
    g, at, count = wide(grad_output), positions(indices, "indices"), as_dim(num_weights)
    if scale_grad_by_freq:
        g = g / views.expand_dims(indexing.take(_counts(at, count), at, 0), -1)
    if not isinstance(padding_idx, int) or padding_idx >= 0:
        g = fn.where(views.expand_dims(indices == padding_idx, -1), 0, g)
    return astype(gathered_back(g, at, 0, (count, g.node.shape[-1])), grad_output.type)


def _embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: Any,
) -> tuple[Value, ...]:
    """The bags, the bag of each index, the size of each bag, and the row of each maximum."""
    has_kind(weight, "weight", "f")
    has_rank(weight, "weight", 2)
    has_rank(indices, "indices", 1)
    has_rank(offsets, "offsets", 1)
    if mode not in (_SUM, _MEAN, _MAX) or (per_sample_weights is not None and mode != _SUM):
        raise refuse("mode is 0, 1 or 2, and must be 0 with per_sample_weights")
    at_least([count := offsets.node.shape[0] - include_last_offset], 0, "the number of bags")
    (length,), ends = indices.node.shape, positions(offsets, "offsets")
    is_wrong = (ends > from_dim(length)) | ((counted(ends.node.shape[0]) == 0) & (ends != 0))
    current().check(is_wrong.node, DataError, "offsets must go from 0 to the indices' count")
    bags = runs_ended(fn.minimum(part(ends, 0, 0, count), from_dim(length)), length) - 1
    kept = indices != padding_idx
    sizes = _counts(bags, count, astype(kept, INT64)) if mode else views.filled(count, 0, INT64)
    if per_sample_weights is not None:
        same_dtype(weight, per_sample_weights=per_sample_weights)
        same_shape(per_sample_weights, (length,), "per_sample_weights")

    def gathered() -> Any:
        rows = wide(embedding(weight, indices, -1, scale_grad_by_freq, sparse))
        return rows if per_sample_weights is None else rows * per_sample_weights[:, None]

    shape, winners = (count, weight.node.shape[1]), sizes
    if mode == _MAX:
        rows = fn.where(kept[:, None], gathered(), -float("inf"))
        lowest = views.filled(shape, -float("inf"), rows.type)
        best = fn.stop_gradient(writes.scattered(lowest, bags, rows, 0, MAXIMUM))
        wins = kept[:, None] & ((rows == indexing.take(best, bags, 0)) | (rows != rows))
        turns = fn.where(wins, counted(length, 1), from_dim(length))
        first = writes.scattered(
            views.filled(shape, from_dim(length), INT64), bags, turns, 0, MINIMUM
        )
        winners = indexing.take(padded(astype(indices, INT64), 0, 0, 1, 0), first, 0)
        result = gather(padded(rows, 0, 0, 1, 0), 0, first)
    elif has_sparse_product(weight) and not current().differentiating:  # it gathers as it adds
        sources = indexing.checked_index(positions(indices, "indices"), weight.shape[0])
        weights = 1 if per_sample_weights is None else per_sample_weights
        weights = indexing.take(sizes, bags, 0) if mode == _MEAN else weights
        matrix = bags, fn.where(kept, sources, -1), weights
        result = sparse_product(
            weight, 0, (count,), [matrix], Combine.MEAN if mode else Combine.SUM
        )
    else:
        result = gathered_back(fn.where(kept[:, None], gathered(), 0), bags, 0, shape)
        result = result / fn.maximum(sizes, 1)[:, None] if mode == _MEAN else result
    # PyTorch's quickest way to sum gives no bag for each index.
    is_quick = mode == _SUM and weight.type is not FLOAT64
    length = length * flag(as_dim(padding_idx) + 1) if is_quick else length
    index_type = indices.type if indices.type is offsets.type else INT64
    others = part(bags, 0, 0, length), sizes, winners
    return astype(result, weight.type), *(astype(x, index_type) for x in others)
