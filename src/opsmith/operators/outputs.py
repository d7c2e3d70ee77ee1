"""Checks a call's `out` arrays, and fills those that no kernel could write to directly."""

from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frontend.promotion import Promotion
from opsmith.ir.dtypes import as_dtype
from opsmith.operators.tracing import check_storable


def check_outputs(name: str, outs: tuple[Any, ...], count: int, partial: bool) -> None:
    if len(outs) != count and not partial:
        raise InvalidValueError(f"{name} has {count} result(s), but {len(outs)} to write to")
    arrays = [out for out in outs if isinstance(out, np.ndarray)]
    for index, out in enumerate(arrays):
        repeats = any(n > 1 and not step for n, step in zip(out.shape, out.strides, strict=True))
        if out.size and out.flags.writeable and repeats:
            raise InvalidValueError(f"{name}: an output is broadcast, so it overlaps itself")
        if any(np.shares_memory(out, other) for other in arrays[:index]):
            raise InvalidValueError(f"{name}: two outputs share memory")


def copy_to_outputs(
    name: str, promotion: Promotion, results: list[Any], outs: tuple[Any, ...]
) -> Any:
    """Writes nothing unless every output can take its result."""
    given = [(index, target) for index, target in enumerate(outs) if target is not None]
    for index, target in given:
        if not isinstance(target, np.ndarray):
            raise ArgumentError(f"{name}: an output must be an array, not {type(target).__name__}")
        shape = results[index].shape
        if target.shape != shape or not target.flags.writeable:
            fault = "but is read-only" if target.shape == shape else f"not {target.shape}"
            raise InvalidValueError(
                f"{name}: output {index} must be writeable and have shape {shape}, {fault}"
            )
        kinds = as_dtype(results[index].dtype), as_dtype(target.dtype)
        check_storable(name, promotion, *kinds)
    for index, target in given:
        np.copyto(target, results[index], casting="unsafe")
        results[index] = target
    return tuple(results) if len(results) > 1 else results[0]
