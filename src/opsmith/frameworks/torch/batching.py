"""The rule for `torch.vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opsmith.frontend.tracing.value import as_tuple
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.outputs import from_tuple


def mapped(
    call: Callable[[GraphEngine, Sequence[Any], dict[str, Any]], Any],
    engine: GraphEngine,
    tensors: Sequence[Any],
    keywords: dict[str, Any],
    dims: Sequence[int | None],
    size: int,
) -> tuple[Any, Any]:
    """The results, and where each has its batch dimension."""
    pairs = list(zip(tensors, dims, strict=True))
    # A batch of 0-d tensors would promote as an array does.
    keeps_dtypes = len({x.dtype for x in tensors if isinstance(x, torch.Tensor)}) == 1 or all(
        dim is None or x.dim() > 1 for x, dim in pairs
    )
    if engine.definition.elementwise and keeps_dtypes:
        rank = max(getattr(x, "ndim", 0) - (dim is not None) for x, dim in pairs)
        aligned = (
            x if dim is None else x.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - x.dim()))]
            for x, dim in pairs
        )
        results = as_tuple(call(engine, list(aligned), keywords))
    else:  # a function may use its tensors' axes in any way, so it runs once for each item
        items = ([x if dim is None else x.select(dim, i) for x, dim in pairs] for i in range(size))
        each = [as_tuple(call(engine, item, keywords)) for item in items]
        results = tuple(map(torch.stack, zip(*each, strict=True)))
    return from_tuple(results), from_tuple([0] * len(results))
