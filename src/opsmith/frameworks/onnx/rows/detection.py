"""Non-maximum suppression."""

import math
from collections.abc import Sequence
from typing import Any

from opsmith.frameworks.onnx.operands import (
    dim,
    scalar,
)
from opsmith.frameworks.onnx.table import row
from opsmith.frontend.array import reductions, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64
from opsmith.ir.graph import Node
from opsmith.ir.primitives import MAXIMUM, MINIMUM
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Slice
from opsmith.library.aten import (
    indexed,
)
from opsmith.library.aten.common import (
    counted,
    same_shape,
)


def _overlaps(a: Sequence[Value], b: Sequence[Value]) -> Any:
    """The intersection over the union, of boxes that are two low corners and two high ones."""
    sides = [fn.maximum(fn.minimum(a[k + 2], b[k + 2]) - fn.maximum(a[k], b[k]), 0) for k in (0, 1)]
    areas, shared = [(x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)], sides[0] * sides[1]
    return fn.where(shared > 0, shared / (areas[0] + areas[1] - shared), 0)


@row("NonMaxSuppression")
def _suppress(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Each trip takes the best box that is left of every class, and drops those that overlap it."""
    batch, classes, count = scores.node.shape
    same_shape(boxes, (batch, count, 4), "the boxes")
    a, b = boxes[:, None, :, :2], boxes[:, None, :, 2:]
    ends = (a - b / 2, a + b / 2) if center_point_box else (fn.minimum(a, b), fn.maximum(a, b))
    corners = [views.broadcast_to(end[..., k], scores.shape) for end in ends for k in (0, 1)]
    limit = 0 if most is None else dim(fn.minimum(scalar(most), from_dim(count)), 0)
    limit = sizes.minimum(sizes.positive_part(limit), count)
    threshold = 0 if iou_threshold is None else scalar(iou_threshold)

    def trip(done: Dim, state: Sequence[Node]) -> list[Node]:
        is_left, chosen = map(Value, state)
        ranked = fn.where(is_left, scores, -math.inf)
        is_best = is_left & (ranked == reductions.folded(MAXIMUM, ranked, 2, True))
        places = fn.where(is_best, counted(count), from_dim(count))
        best = reductions.folded(MINIMUM, places, 2, True)
        own = [indexed.gather(x, 2, fn.minimum(best, from_dim(count - 1))) for x in corners]
        is_left = is_left & (counted(count) != best) & (_overlaps(own, corners) <= threshold)
        chosen = writes.updated(chosen, Slice.along(chosen.node.shape, 2, done, 1), best)
        return [x.node for x in (fn.any(is_left), is_left, chosen)]

    is_left = scores == scores if score_threshold is None else scores > scalar(score_threshold)
    starts = is_left.node, views.filled((batch, classes, limit), from_dim(count), INT64).node
    chosen = Value(regions.loop(regions.known(True), limit, starts, trip)[1])
    found = indexed.nonzero(chosen < from_dim(count))
    return views.concat([found[:, :2], chosen[found[:, 0], found[:, 1], found[:, 2]][:, None]], 1)
