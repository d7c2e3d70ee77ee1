"""The discrete Fourier transform, by Cooley and Tukey's splits with a matmul for each factor."""

import math
from typing import Any

from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.windows import padded, part, split_axis
from opsmith.frontend.tracing.conversion import astype, from_parts
from opsmith.frontend.tracing.primitive_calls import unchecked_remainder
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT64
from opsmith.ir.sizes import Dim

_LARGEST_RADIX = 64


def _roots(powers: Any, order: Dim, sign: int, like: Value) -> Value:
    """Powers of a root of unity. They are reduced as integers, so that no angle is large."""
    count = lift(from_dim(order))
    angle = astype(unchecked_remainder(powers, count), FLOAT64) * (2 * math.pi * sign) / count
    return from_parts(*(astype(own(angle), like.type.real) for own in (fn.cos, fn.sin)))


def _table(rows: Dim, cols: Dim, order: Dim, sign: int, like: Value) -> Value:
    return _roots(fn.counted(rows)[:, None] * fn.counted(cols), order, sign, like)


def _by_factors(x: Value, factors: list[Dim], sign: int) -> Value:
    """Along the last axis, whose length is their product."""
    length, first, rest = x.node.shape[-1], factors[0], sizes.product(factors[1:])
    if len(factors) == 1:
        return lift(x @ _table(length, length, length, sign, x))
    columns = views.swapaxes(split_axis(x, x.ndim - 1, first, rest), -1, -2)
    columns = _by_factors(columns, [first], sign) * _table(rest, first, length, sign, x)
    rows = _by_factors(views.swapaxes(columns, -1, -2), factors[1:], sign)
    return views.reshape(views.swapaxes(rows, -1, -2), x.node.shape)


def _by_convolution(x: Value, factors: list[Dim], sign: int) -> Value:
    """Bluestein's method for any length, through transforms that are at least twice as long."""
    length, total, last = x.node.shape[-1], sizes.product(factors), x.ndim - 1
    steps = fn.counted(total)
    distances = fn.minimum(steps, from_dim(total) - steps)
    chirp = _roots(distances * distances, 2 * length, sign, x)
    signal = padded(x * part(chirp, 0, 0, length), last, 0, total - length, 0)
    spectra = (_by_factors(own, factors, -1) for own in (signal, fn.conj(chirp)))
    product = _by_factors(fn.multiply(*spectra), factors, 1)
    return lift(part(product, last, 0, length) * part(chirp, 0, 0, length) / from_dim(total))


def _radices(length: int) -> list[Dim] | None:
    """As few as can be, and as alike. None if it has a large prime factor."""
    if length <= _LARGEST_RADIX:
        return [length]
    even = length ** (1 / math.ceil(math.log(length, _LARGEST_RADIX)))
    divisors = [n for n in range(2, _LARGEST_RADIX + 1) if length % n == 0]
    first = min(divisors, key=lambda n: abs(n - even), default=None)
    rest = first and _radices(length // first)
    return [first, *rest] if first and rest else None


def transformed(x: Value, axis: int, sign: int) -> Value:
    """Of complex numbers, with this sign in the exponent, and not scaled."""
    x = views.moveaxis(x, axis, -1)
    if (length := current().shapes.example(declared := x.node.shape[-1])) is None:
        # A power of two that is near the length's square root, for a trace that serves any length.
        first = 1 + sum(
            2**k * sizes.minimum(sizes.positive_part(declared - 4**k), 1) for k in range(13)
        )
        x = _by_convolution(x, [first, sizes.floordiv(2 * declared + first - 1, first)], sign)
    else:
        x = views.reshape(x, (*x.node.shape[:-1], current().shapes.pinned(declared)))
        if factors := _radices(length):
            x = _by_factors(x, factors, sign)
        else:
            x = _by_convolution(x, _radices(1 << (2 * length).bit_length()) or [], sign)
    return views.moveaxis(x, -1, axis)
