"""Reductions, scans, softmax and the norms."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from opsmith.frameworks.onnx import patterns
from opsmith.frameworks.onnx.narrow_types import type_named
from opsmith.frameworks.onnx.operands import (
    ints,
    knowledge,
    made_by,
)
from opsmith.frameworks.onnx.rows.elementwise import divide
from opsmith.frameworks.onnx.table import row
from opsmith.frontend.array import indexing, reductions, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.norms import normalised
from opsmith.frontend.array.windows import padded, part
from opsmith.frontend.tracing.conversion import astype, convert
from opsmith.frontend.tracing.trace import current, refusal
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT64
from opsmith.ir.primitives import ADD, MAXIMUM, MINIMUM, MULTIPLY, Primitive
from opsmith.library.aten import (
    norms,
)
from opsmith.library.aten.common import (
    counted,
    same_shape,
    wide,
)

Axes = tuple[int, ...]


def _fold(primitive: Primitive, x: Value, axes: Axes) -> Value:
    return reductions.folded(primitive, x, axes, True)


def _real(x: Value) -> Value:
    return astype(x, FLOAT64) if x.type.is_integer else x


def _mean(x: Value, axes: Axes) -> Any:
    if not x.type.is_integer:
        return fn.mean(x, axes, keepdims=True)
    count = from_dim(sizes.product(x.node.shape[d] for d in axes))
    return divide(_fold(ADD, x, axes), astype(count, x.type))


_REDUCTIONS: dict[str, Callable[[Value, Axes], Any]] = {
    "Sum": partial(_fold, ADD),
    "Prod": partial(_fold, MULTIPLY),
    "Max": partial(_fold, MAXIMUM),
    "Min": partial(_fold, MINIMUM),
    "Mean": _mean,
    "L1": lambda x, axes: _fold(ADD, abs(x), axes),
    "L2": lambda x, axes: fn.sqrt(_real(_fold(ADD, x * x, axes))),
    "SumSquare": lambda x, axes: _fold(ADD, x * x, axes),
    "LogSum": lambda x, axes: fn.log(_real(_fold(ADD, x, axes))),
    "LogSumExp": lambda x, axes: fn.logsumexp(_real(x), axes, keepdims=True),
}


def _reduce(
    name: str, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    listed = [] if axes is None else ints(axes, "axes")
    own = views.all_axes(listed or ([] if noop_with_empty_axes else None), x.ndim)
    result = Value(convert(_REDUCTIONS[name](wide(x), own), x.type))
    return result if keepdims else views.squeeze(result, own)


def _position(
    name: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    own = indexing.flip(x, axis) if select_last_index else x
    found = getattr(fn, name)(own, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _scan(name: str, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    d = views.one_axis(*ints(axis, "axis"), x.ndim)  # type: ignore[call-arg]
    own = indexing.flip(x, d) if reverse else x
    if exclusive:
        own = part(padded(own, d, 1, 0, int(name == "cumprod")), d, 0, x.node.shape[d])
    result = astype(getattr(fn, name)(own, d), x.type)
    return indexing.flip(result, d) if reverse else result


@row("Softmax")
def _softmax(x: Value, *, axis: int | None = None, version: int = 13) -> Value:
    return fn.softmax(x, patterns.softmax_axes(x, axis, version))


@row("LogSoftmax")
def _log_softmax(x: Value, *, axis: int | None = None, version: int = 13) -> Value:
    """The peak's own term of 1 stays out of the sum, so a probability near 1 keeps its digits."""
    axes = patterns.softmax_axes(x, axis, version)
    shifted = wide(x) - _fold(MAXIMUM, wide(x), axes)
    ties = _fold(ADD, astype(shifted == 0, shifted.type), axes)
    others = _fold(ADD, fn.where(shifted == 0, 0, fn.exp(shifted)), axes)
    return Value(convert(shifted - fn.log1p(others + (ties - 1)), x.type))


for _name in _REDUCTIONS:
    row(f"Reduce{_name}")(partial(_reduce, _name))
for _name in ("ArgMax", "ArgMin"):
    row(_name)(partial(_position, _name.lower()))
for _name in ("CumSum", "CumProd"):
    row(_name)(partial(_scan, _name.lower()))
row("GlobalAveragePool")(lambda x: _reduce("Mean", x, range(2, x.ndim), noop_with_empty_axes=1))
row("GlobalMaxPool")(lambda x: _reduce("Max", x, range(2, x.ndim), noop_with_empty_axes=1))


@row("Hardmax")
def _hardmax(x: Value, *, axis: int | None = None, version: int = 13) -> Value:
    first, *_, end = *(axes := patterns.softmax_axes(x, axis, version)), axes[-1] + 1
    shape = x.node.shape
    flat = views.reshape(
        x, (*shape[:first], length := sizes.product(shape[first:end]), *shape[end:])
    )
    is_first = fn.argmax(flat, first, keepdims=True) == counted(length, x.ndim - end)
    return views.reshape(astype(is_first, x.type), shape)


def _norm(x: Value, axes: Axes, p: int) -> Any:
    return _fold(ADD, abs(wide(x)) ** p, axes) ** (1 / p)


@row("GlobalLpPool")
def _global_norm(x: Value, *, p: int = 2) -> Value:
    return astype(_norm(x, tuple(range(2, x.ndim)), p), x.type)


@row("LpNormalization")
def _lp_normalised(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = _norm(x, (axis,), p)
    return astype(fn.where(norm == 0, 0, wide(x) / norm), x.type)


def _from(x: Value, axis: int) -> Axes:
    return tuple(range(views.one_axis(axis, x.ndim), x.ndim))


@row("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    found = normalised(wide(x), _from(x, axis), wide(scale), bias, epsilon)
    statistics = (astype(own, type_named(stash_type)) for own in (found.mean, found.scale))
    return astype(found.result, x.type), *statistics


@row("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    found = normalised(wide(x), _from(x, axis), wide(scale), None, epsilon, centres=False)
    return astype(found.result, scale.type)


@row("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    vectors = (views.expand_dims(wide(own), range(1, x.ndim - 1)) for own in (scale, bias))
    return astype(
        normalised(wide(x), _from(x, 2), next(vectors), next(vectors), epsilon).result, x.type
    )


@row("BatchNormalization")
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    if training_mode:
        raise refusal("it is in training; export the model for inference")
    conv, vectors = made_by(x, "Conv", "ConvTranspose"), (scale, bias, mean, variance)
    if conv and conv.is_read_once and not current().strict:
        for own in vectors:
            same_shape(own, x.node.shape[1:2], "each vector")
        if (folded := knowledge().folder.batch_norm(x, vectors, epsilon)) is not None:
            return folded
    images = x if x.ndim > 1 else x[:, None]
    result = norms.batch_norm(images, *vectors, False, momentum, epsilon, False)
    return views.reshape(result, x.node.shape)


@row("LRN")
def _local_response(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    squares = padded(wide(x) * wide(x), 1, (size - 1) // 2, size // 2, 0)
    total = reduce(fn.add, (part(squares, 1, k, x.node.shape[1]) for k in range(size)))
    return astype(wide(x) / (bias + alpha / size * total) ** beta, x.type)
