"""Keeps an elementwise operator lazy on Dask arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np


def _one_result(engine: Any, index: int | None, keywords: dict[str, Any], *blocks: Any) -> Any:
    result = engine(*blocks, **keywords)
    return result if index is None else result[index]


def run(engine: Any, tensors: Sequence[Any], keywords: dict[str, Any]) -> Any:
    outputs = engine.graph_for(tensors, keywords).outputs
    results = tuple(
        da.core.elemwise(  # type: ignore[no-untyped-call]
            partial(_one_result, engine, index if len(outputs) > 1 else None, keywords),
            *(x if hasattr(x, "shape") or np.isscalar(x) else np.asarray(x) for x in tensors),
            dtype=node.dtype.numpy,
        )
        for index, node in enumerate(outputs)
    )
    return results if len(results) > 1 else results[0]
