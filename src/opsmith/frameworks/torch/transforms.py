"""Bodies of PyTorch's three Fourier transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opsmith.frontend.array import fourier, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.windows import padded, part
from opsmith.frontend.tracing.conversion import astype, from_parts, parts
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT64
from opsmith.library.aten.common import at_least, axis_of, counted, has_kind, wide


def _fft_c2c(x: Value, dims: Sequence[int], normalization: Any, forward: bool) -> Any:
    """`normalization` divides by 1, by the square root of the count, or by the count."""
    has_kind(x, "the input", "c")
    lengths = [x.node.shape[dim] for dim in views.all_axes(dims, x.ndim)]
    at_least(lengths, 1, "a transform's lengths")
    for dim in dims:
        x = fourier.transformed(x, dim, -1 if forward else 1)
    count = astype(from_dim(sizes.product(lengths)), FLOAT64)
    scale = astype(count ** (astype(normalization, FLOAT64) / -2), x.type.real)
    return (
        x
        if lift(normalization).node.number == 0
        else from_parts(*(own * scale for own in parts(x)))
    )


def _fft_r2c(x: Value, dims: Sequence[int], normalization: Any, onesided: bool) -> Any:
    has_kind(x, "the input", "f")
    length, x = x.node.shape[last := axis_of(x, dims[-1])], wide(x)
    x = _fft_c2c(from_parts(x, fn.zeros_like(x)), [last], normalization, True)
    x = part(x, last, 0, sizes.floordiv(length, 2) + 1) if onesided else x
    return _fft_c2c(x, dims[:-1], normalization, True)


def _fft_c2r(x: Value, dims: Sequence[int], normalization: Any, last_dim_size: Any) -> Any:
    """Each frequency also stands for its negative, unless they are the same."""
    x, last = _fft_c2c(x, dims[:-1], normalization, False), axis_of(x, dims[-1])
    at_least([length := as_dim(last_dim_size)], 1, "the result's length")
    at_least([x.node.shape[last]], 1, "the count of frequencies")
    twice = 2 * counted(length, x.ndim - 1 - last)
    copies = fn.sign(twice) * fn.sign(from_dim(length) - twice) + 1
    x = padded(x, last, 0, length - x.node.shape[last], 0) * astype(copies, x.type.real)
    return fn.real(_fft_c2c(x, [last], normalization, False))


TRANSFORMS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._fft_c2c.default: _fft_c2c,
    torch.ops.aten._fft_r2c.default: _fft_r2c,
    torch.ops.aten._fft_c2r.default: _fft_c2r,
}
