"""The operators of a mixture of experts, which only exported models have."""

from collections.abc import Callable
from typing import Any

from opsmith.errors import TraceError
from opsmith.frontend.array import indexing, views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value
from opsmith.ir.dtypes import INT64
from opsmith.ir.primitives import ADD


def grouped_mm(
    x: Value, w: Value, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The rows of `x` up to each offset go with one matrix. Those past the last are zeros."""
    if (x.ndim, w.ndim) != (2, 3) or bias is not None or out_dtype not in (None, x.dtype):
        raise TraceError(located("a grouped matmul must be of a matrix and a stack of matrices"))
    groups = fn.searchsorted(astype(offs, INT64), fn.counted(x.shape[0]), "right")
    picked = indexing.take(w, fn.minimum(groups, w.shape[0] - 1), 0)
    product = views.squeeze(fn.matmul(views.expand_dims(x, 1), picked), 1)
    return fn.where(views.expand_dims(groups < w.shape[0], 1), product, 0)


def histc(x: Value, bins: int = 100, min: Any = 0, max: Any = 0) -> Value:
    """Equal limits stand for those of the data."""
    x = views.ravel(x)
    low, high = (fn.min(x), fn.max(x)) if min == max else (min, max)
    if min == max:
        low, high = fn.where(low == high, low - 1, low), fn.where(low == high, high + 1, high)
    is_inside = (x >= low) & (x <= high)
    places = astype(fn.where(is_inside, (x - low) * bins / (high - low), 0), INT64)
    counts = views.filled((bins,), 0, INT64)
    return astype(writes.scattered(counts, fn.minimum(places, bins - 1), is_inside, 0, ADD), x.type)


# By name, since transformers defines its own only once it is imported.
LOWERINGS: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm.default": grouped_mm,
    "aten.histc.default": histc,
    "transformers.grouped_mm_fallback.default": grouped_mm,
}
