"""Bodies of the random operators. Element i is Philox4x32-10 of i, keyed by the seed."""

import math
from typing import Any

from opsmith.errors import ArgumentError
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype, from_parts
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, as_dim, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
    as_dtype,
)
from opsmith.library.aten.common import at_least, check_device, counted, has_kind, wide
from opsmith.library.aten.factories import floating

_WORD = 2**32 - 1
_PRECISIONS = {BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}


def _halves(x: Any) -> tuple[Any, Any]:
    return x & _WORD, x >> 32


def philox(size: Any, seed: Value) -> tuple[Value, Value]:
    """Two sets of 64 bits for each element."""
    if seed.type.kind not in "iu":
        raise ArgumentError(located(f"the seed must be an integer, not {seed.type}"))
    at_least(shape := views.as_shape(size), 0, "sizes")
    place: Any = lift(0)
    if shape:  # counting every element would store them all
        rows = views.reshape(counted(sizes.product(shape[:-1])), (*shape[:-1], 1))
        place = rows * from_dim(shape[-1]) + counted(shape[-1])
    a, b = _halves(astype(place, UINT64))
    c, d = [astype(0, UINT64)] * 2
    first, second = _halves(astype(seed, UINT64))
    for _ in range(10):  # only the low half of each counts
        left, right = (a & _WORD) * 0xD2511F53, (c & _WORD) * 0xCD9E8D57
        a, b, c, d = (right >> 32) ^ (b ^ first), right, (left >> 32) ^ (d ^ second), left
        first, second = first + 0x9E3779B9, second + 0xBB67AE85
    return astype(a << 32 | b & _WORD, INT64), astype(c << 32 | d & _WORD, INT64)


def _uniform(bits: Value, dtype: DType) -> Any:
    """From 0 to just under 1, in steps that the dtype holds exactly."""
    precision = _PRECISIONS[dtype]
    # AVX2 converts no integer wider than 32 bits.
    steps = astype(astype(bits, UINT64) >> (64 - precision), INT32 if precision < 32 else INT64)
    return astype(steps, dtype.compute) * 2.0**-precision


def _real_type(dtype: Any, **options: Any) -> tuple[DType, DType]:
    check_device(**options)
    if (dtype := as_dtype(floating(dtype))).kind not in "fc":
        raise ArgumentError(located(f"random {dtype} is not supported"))
    return dtype, dtype.real


def rand(size: Any, dtype: Any, seed: Value, **options: Any) -> Value:
    dtype, real = _real_type(dtype, **options)
    first, second = (_uniform(bits, real) for bits in philox(size, seed))
    return from_parts(first, second) if dtype.kind == "c" else astype(first, dtype)


def randn(size: Any, dtype: Any, seed: Value, **options: Any) -> Value:
    """By the Box-Muller transform."""
    dtype, real = _real_type(dtype, **options)
    first, second = (_uniform(bits, real.compute) for bits in philox(size, seed))
    square, angle = -fn.log(1 - first), 2 * math.pi * second
    if dtype.kind == "c":
        return from_parts(fn.sqrt(square) * fn.cos(angle), fn.sqrt(square) * fn.sin(angle))
    return astype(fn.sqrt(2 * square) * fn.cos(angle), dtype)


def randperm(n: Any, dtype: Any, seed: Value, **options: Any) -> Value:
    check_device(**options)
    return astype(fn.argsort(philox((as_dim(n),), seed)[0]), INT64 if dtype is None else dtype)


def native_dropout(input: Value, p: Any, train: bool | None, seed: Value) -> tuple[Value, Value]:
    has_kind(input, "the input of dropout", "f")
    insist((lift(p) >= 0) & (lift(p) <= 1), located("the probability must be from 0 to 1"))
    if train is False:
        return input, views.filled(input.node.shape, True, BOOL)
    kept = _uniform(philox(input.node.shape, seed)[0], FLOAT64) >= p
    scale = fn.where(lift(p) < 1, 1 / (1 - astype(p, FLOAT64)), 0)
    return astype(wide(input) * kept * astype(scale, input.type.compute), input.type), kept


def dropout(input: Value, p: Any, train: bool) -> Value:
    if train and lift(p).node.number != 0:
        advice = "dropout is only supported outside training; native_dropout takes a seed"
        insist(lift(p) == 0, located(advice))
    return input
