"""Fourier transforms. A last axis of 2 holds the real and the imaginary parts."""

import math
from typing import Any

import numpy as np

from opsmith.frameworks.onnx.narrow_types import type_named
from opsmith.frameworks.onnx.operands import (
    constant,
    dim,
    ints,
)
from opsmith.frameworks.onnx.table import row
from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.fourier import transformed
from opsmith.frontend.array.windows import padded, part, windows
from opsmith.frontend.tracing.conversion import astype, from_parts, parts
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.convolution import Axis
from opsmith.library.aten.common import (
    at_least,
    has_rank,
    wide,
)


def _complex(x: Value) -> Value:
    if x.node.shape[-1] not in (1, 2):
        raise refusal(f"the last size of {x.node.shape} must be 1 or 2")
    real = wide(x[..., 0])
    return from_parts(real, wide(x[..., 1]) if x.node.shape[-1] == 2 else fn.zeros_like(real))


def _spectrum(z: Value, axis: int, onesided: int, like: Value) -> Value:
    count, z = z.node.shape[axis], transformed(z, axis, -1)
    z = part(z, axis, 0, sizes.floordiv(count, 2) + 1) if onesided else z
    return astype(views.stack(parts(z), -1), like.type)


@row("DFT")
def _dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    version: int = 20,
) -> Value:
    (given,) = [1 if version < 20 else -2] if axis is None else ints(axis, "axis")
    z, d = _complex(x), views.one_axis(given, x.ndim)
    size, is_half = z.node.shape[d], bool(inverse and onesided)
    length = dim(dft_length, 0) if dft_length is not None else 2 * size - 2 if is_half else size
    at_least([length], 1, "its length")
    z = padded(z, d, 0, (sizes.floordiv(length, 2) + 1 if is_half else length) - size, 0)
    if not inverse:
        return _spectrum(z, d, onesided, x)
    if is_half:  # the other half is the conjugate of this one, reversed
        rest = indexing.flip(part(z, d, 1, sizes.floordiv(length - 1, 2)), d)
        z = part(views.concat([z, fn.conj(rest)], d), d, 0, length)
    found = [own / from_dim(length) for own in parts(transformed(z, d, 1))]
    return astype(views.stack(found[: 2 - is_half], -1), x.type)


@row("STFT")
def _stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = signal[..., None] if signal.ndim == 2 else signal  # as PyTorch exports a real one
    has_rank(signal, "the signal", 3)
    size, step = signal.node.shape[1], dim(frame_step, 0)
    length = size if window is None else window.node.shape[0]
    length = length if frame_length is None else dim(frame_length, 0)
    at_least([step, length, size - length + 1], 1, "its step, its length and its count of frames")
    count = sizes.positive_part(sizes.floordiv(size - length, step) + 1)
    frames = views.swapaxes(windows(signal, 1, [Axis(length, step, 1, 0)], [count]), 2, 3)
    return _spectrum(
        _complex(frames if window is None else frames * window[:, None]), 2, onesided, signal
    )


@row("MelWeightMatrix")
def _mel_weights(
    bins: Value,
    length: Value,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners are evenly spaced in mels, and rounded down to frequency bins."""
    count, size, hertz, low, high = (
        constant(x, "inputs").item() for x in (bins, length, rate, lowest, highest)
    )
    first, last = (2595 * math.log10(1 + x / 700) for x in (low, high))
    mels = first + np.arange(count + 2) * (last - first) / (count + 2)
    corners = (size + 1) * 700 * (10 ** (mels / 2595) - 1) // hertz
    left, peak, right, at = (
        corners[:-2],
        corners[1:-1],
        corners[2:],
        np.arange(size // 2 + 1)[:, None],
    )
    rising, falling = (
        (at - left) / np.maximum(peak - left, 1),
        (right - at) / np.maximum(right - peak, 1),
    )
    weights = np.where(at == peak, 1, np.where(at < peak, rising, falling).clip(0))
    return lift(weights.astype(type_named(output_datatype)))
