"""Random operators. The model takes a seed, which gives each node and each trip its own stream."""

from typing import Any

import numpy as np
from onnx import helper

from opsmith.frameworks.onnx.narrow_types import type_named
from opsmith.frameworks.onnx.operands import (
    knowledge,
)
from opsmith.frameworks.onnx.table import row
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir.dtypes import FLOAT64, INT64
from opsmith.library.aten import (
    random,
)
from opsmith.library.aten.common import (
    has_rank,
)

_ODD = 0x5851F42D4C957F2D  # a multiplier that spreads neighbouring keys apart


def _key(seed: float | None) -> Value:
    known = knowledge()
    known.draws += 1
    own = known.draws if seed is None else int(np.float32(seed).view(np.uint32)) << 24
    key = astype(known.seed(), INT64) * _ODD + own
    for trip in known.trips:
        key = key * _ODD + from_dim(trip)
    return lift(key)


@row("RandomUniform")
def _uniform(
    *, shape: Any, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Any:
    return random.rand(shape, type_named(dtype), _key(seed)) * (high - low) + low


@row("RandomNormal")
def _normal(
    *, shape: Any, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Any:
    return random.randn(shape, type_named(dtype), _key(seed)) * scale + mean


def _number(x: Value, dtype: int) -> int:
    return dtype or helper.np_dtype_to_tensor_dtype(x.type.numpy)


@row("RandomUniformLike")
def _uniform_like(
    x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Any:
    return _uniform(shape=x.shape, dtype=_number(x, dtype), low=low, high=high, seed=seed)


@row("RandomNormalLike")
def _normal_like(
    x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Any:
    return _normal(shape=x.shape, dtype=_number(x, dtype), mean=mean, scale=scale, seed=seed)


@row("Bernoulli")
def _bernoulli(p: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    return astype(random.rand(p.shape, FLOAT64, _key(seed)) < p, type_named(_number(p, dtype)))


@row("Multinomial")
def _multinomial(
    logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    has_rank(logits, "the input", 2)
    ends = fn.cumsum(fn.softmax(astype(logits, FLOAT64), 1), 1)
    draws = random.rand((logits.shape[0], sample_size), FLOAT64, _key(seed)) * ends[:, -1:]
    return astype(fn.sum(ends[:, None] <= draws[..., None], 2), type_named(dtype))
