"""Checks a call's `out` arrays, and fills those that no kernel could write to directly."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opsmith.backends.cuda.devices import Memory
from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.ir.dtypes import DType, as_dtype


def from_tuple(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


def copy_to(out: Any, result: Any) -> None:
    np.copyto(out, result, casting="unsafe")


def _share_memory(a: Any, b: Any) -> bool:
    if isinstance(a, Memory):
        return bool(a.address == b.address and 0 not in (*a.shape, *b.shape))
    return np.shares_memory(a, b)


def check_outputs(name: str, outs: Sequence[Any], count: int, only_some: bool) -> None:
    """What does not depend on the results' shapes and dtypes."""
    if len(outs) != count and not only_some:
        raise InvalidValueError(f"{name} has {count} result(s), but {len(outs)} to write to")
    arrays = [out for out in outs if isinstance(out, np.ndarray | Memory)]
    for index, out in enumerate(arrays):
        repeats = any(n > 1 and not step for n, step in zip(out.shape, out.strides, strict=True))
        if repeats and 0 not in out.shape and _is_writeable(out):
            raise InvalidValueError(f"{name}: an output is broadcast, so it overlaps itself")
        if any(_share_memory(out, other) for other in arrays[:index]):
            raise InvalidValueError(f"{name}: two outputs share memory")


def _is_writeable(out: Any) -> bool:
    return not isinstance(out, np.ndarray) or out.flags.writeable


def check_storable(
    name: str, promotion: Promotion, results: Sequence[Any], outs: Sequence[DType]
) -> None:
    """`results` are nodes or arrays."""
    for result, out in zip((as_dtype(x.dtype) for x in results), outs, strict=False):
        if not promotion.can_store(result, out):
            raise ArgumentError(
                f"{name}: cannot cast a {result} result to {out} with casting rule 'same_kind'"
            )


def write_outputs(
    name: str,
    promotion: Promotion,
    results: Sequence[Any],
    outs: Sequence[Any],
    only_some: bool,
    assign: Callable[[Any, Any], Any],
    resizes: Callable[[Any], bool] = lambda out: False,
) -> Any:
    """The call's result. Writes nothing unless every output can take its own."""
    check_outputs(name, outs, len(results), only_some)
    given = {index: out for index, out in enumerate(outs) if out is not None}
    for index, out in given.items():
        shape = tuple(results[index].shape)
        if not _is_writeable(out):
            raise InvalidValueError(f"{name}: output {index} must be writeable, but is read-only")
        if tuple(out.shape) != shape and not resizes(out):
            raise InvalidValueError(
                f"{name}: output {index} must have shape {shape}, not {tuple(out.shape)}"
            )
        check_storable(name, promotion, [results[index]], [as_dtype(out.dtype)])
    for index, out in given.items():
        assign(out, results[index])
    return from_tuple([given.get(index, result) for index, result in enumerate(results)])
