"""What Paddle's operations do to traced values. Each takes its operands, then its attributes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

import opsmith as ops
from opsmith.errors import TraceError
from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.dtypes import as_dtype


@dataclass(frozen=True)
class Numbers:
    """A small tensor whose elements are known while tracing. Paddle passes axes and sizes so."""

    items: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: Any


def tensor(x: Any) -> Any:
    if isinstance(x, list):
        return list(map(tensor, x))
    if not isinstance(x, Numbers):
        return x
    items = [astype(item, x.dtype) for item in x.items]
    return views.broadcast_to(items[0], x.shape) if len(items) == 1 else views.stack(items)


def numbers(x: Any) -> tuple[Any, ...]:
    if isinstance(x, list):
        return tuple(item for part in x for item in numbers(part))
    if not isinstance(x, Numbers):
        raise TraceError("an axis or a size cannot depend on the data")
    return x.items


def number(x: Any) -> Any:
    return x.items[0] if isinstance(x, Numbers) else views.reshape(x, ())


def _typed(x: Value, dtype: Any) -> Value:
    return x if dtype.name == "UNDEFINED" else astype(x, dtype)


def _full(shape: Any, value: Any, dtype: Any, **_: Any) -> Any:
    if "INT" in dtype.name:
        value = int(value)
    return Numbers((value,), tuple(shape), dtype)


def _scale(x: Any, scale: Any, bias: float, bias_after_scale: bool, **_: Any) -> Any:
    factor = number(scale)
    if (
        isinstance(x, Numbers)
        and "int" in str(x.dtype).lower()
        and isinstance(factor, float)
        and factor.is_integer()
    ):
        shift = int(bias if bias_after_scale else bias * factor)
        return Numbers(tuple(item * int(factor) + shift for item in x.items), x.shape, x.dtype)
    x = tensor(x)
    if x.type.kind not in "fc":
        factor, bias = astype(factor, x.type), int(bias)
    if bias == 0:
        return x * factor
    return x * factor + bias if bias_after_scale else (x + bias) * factor


def _matmul(x: Value, y: Value, transpose_x: bool, transpose_y: bool, **_: Any) -> Any:
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


def _reduction(name: str) -> Callable[..., Any]:
    def lower(
        x: Any,
        given: Any = None,
        axis: Any = (),
        keepdim: bool = False,
        reduce_all: bool = False,
        dtype: Any = None,
        **_: Any,
    ) -> Any:
        x = tensor(x) if dtype is None else _typed(tensor(x), dtype)
        axes = tuple(axis) if given is None else numbers(given)
        return getattr(fn, name)(
            x, None if reduce_all or not axes or not x.ndim else axes, keepdims=keepdim
        )

    return lower


def _position(name: str) -> Callable[..., Any]:
    def lower(x: Any, axis: Any, keepdims: bool, flatten: bool, **_: Any) -> Any:
        return getattr(fn, name)(
            tensor(x), None if flatten else int(numbers(axis)[0]), keepdims=keepdims
        )

    return lower


def _cumsum(x: Any, axis: Any, flatten: bool, exclusive: bool, reverse: bool, **_: Any) -> Any:
    if exclusive or reverse:
        raise TraceError("an exclusive or reversed cumsum is not supported")
    return fn.cumsum(tensor(x), None if flatten else int(numbers(axis)[0]))


def _indexed(x: Any, parts: dict[int, Any]) -> Any:
    x = tensor(x)
    return x[tuple(parts.get(d, parts.get(d - x.ndim, slice(None))) for d in range(x.ndim))]


def _slice(x: Any, starts: Any, ends: Any, axes: Any, decrease_axis: Any, **_: Any) -> Any:
    parts = dict(zip(axes, map(slice, numbers(starts), numbers(ends)), strict=True))
    if isinstance(x, Numbers) and x.shape == (len(x.items),):
        items = x.items[parts[0]]
        return Numbers(items, () if decrease_axis else (len(items),), x.dtype)
    return _indexed(x, parts | {axis: parts[axis].start for axis in decrease_axis})


def _strided_slice(x: Any, starts: Any, ends: Any, strides: Any, axes: Any, **_: Any) -> Any:
    if min(numbers(strides)) < 1:
        raise TraceError("a slice's step must be positive")
    parts = dict(zip(axes, map(slice, *map(numbers, (starts, ends, strides))), strict=True))
    return _indexed(x, parts)


def _split(x: Any, sections: Any, axis: Any, **_: Any) -> Any:
    x, lengths, axis = tensor(x), numbers(sections), number(axis)
    rest = x.shape[axis] - sum(n for n in lengths if n != -1)
    return indexing.split(x, list(accumulate(rest if n == -1 else n for n in lengths[:-1])), axis)


def _dropout(x: Any, seeds: Any, p: Any, is_test: bool, mode: str, **_: Any) -> Any:
    if not is_test:
        raise TraceError("dropout is only supported outside training")
    return tensor(x) if mode == "upscale_in_train" else tensor(x) * (1 - number(p))


def _assigned(x: Any, shape: Any, dtype: Any, values: Any, **_: Any) -> Any:
    return lift(np.array(values, as_dtype(dtype).numpy).reshape(shape))


def _stack(items: list[Any], axis: int, **_: Any) -> Any:
    if all(isinstance(item, Numbers) and item.shape == () for item in items):
        return Numbers(numbers(items), (len(items),), items[0].dtype)
    return views.stack(tensor(items), axis)


def _reshape(x: Any, shape: Any, **_: Any) -> Any:
    if isinstance(x, Numbers) and len(x.items) == 1 == math.prod(x.shape):
        return Numbers(x.items, (1,) * len(numbers(shape)), x.dtype)
    x = tensor(x)
    return views.reshape(
        x,
        [x.shape[d] if isinstance(n, int) and n == 0 else n for d, n in enumerate(numbers(shape))],
    )


def _expand(x: Any, shape: Any, **_: Any) -> Any:
    x, sizes = tensor(x), numbers(shape)
    return views.broadcast_to(
        x,
        [
            x.shape[d] if isinstance(n, int) and n == -1 else n
            for d, n in enumerate(sizes, -len(sizes))
        ],
    )


def _unsqueeze(x: Any, axes: Any, **_: Any) -> Any:
    x = tensor(x)
    for axis in numbers(axes):
        x = views.expand_dims(x, axis)
    return x


def _squeeze(x: Any, axes: Any, **_: Any) -> Any:
    x = tensor(x)
    return views.squeeze(x, [d for d in numbers(axes) or range(x.ndim) if x.shape[d] == 1])


def _flatten(x: Value, start_axis: int, stop_axis: int, **_: Any) -> Any:
    joined = math.prod(x.shape[start_axis : stop_axis + 1])
    return views.reshape(x, (*x.shape[:start_axis], joined, *x.shape[stop_axis + 1 :]))


def _layer_norm(
    x: Value, scale: Any, bias: Any, epsilon: float, begin_norm_axis: int, **_: Any
) -> Any:
    shape = x.shape[begin_norm_axis:]
    scale, bias = (None if p is None else views.reshape(p, shape) for p in (scale, bias))
    return fn.layer_norm(x, scale, bias, axis=tuple(range(begin_norm_axis, x.ndim)), eps=epsilon)


def _like_batch(
    x: Value, shape: Any, value: float, input_dim_idx: int, output_dim_idx: int, **_: Any
) -> Any:
    sizes = [x.shape[input_dim_idx] if d == output_dim_idx else n for d, n in enumerate(shape)]
    return views.broadcast_to(lift(value), sizes)


def _round(x: Value, decimals: int, **_: Any) -> Any:
    return fn.round(x, decimals)


# These take `Numbers` as they are.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{"full": _full, "scale": _scale, "slice": _slice, "stack": _stack, "reshape": _reshape},
    **{"expand": _expand, "unsqueeze": _unsqueeze, "squeeze": _squeeze, "cumsum": _cumsum},
    **{
        name: _reduction(name)
        for name in ("sum", "mean", "max", "min", "prod", "any", "all", "logsumexp")
    },
    **{"amax": _reduction("max"), "amin": _reduction("min")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    "full_int_array": lambda value, dtype, **_: Numbers(tuple(value), (len(value),), dtype),
    "full_like": lambda x, value, **_: views.broadcast_to(number(value), tensor(x).shape),
    "full_with_tensor": lambda value, shape, **_: views.broadcast_to(number(value), numbers(shape)),
    "shape64": lambda x, **_: Numbers(tensor(x).shape, (tensor(x).ndim,), "int64"),
    "numel": lambda x, **_: Numbers((tensor(x).size,), (), "int64"),
    "clip": lambda x, low, high, **_: fn.clip(tensor(x), number(low), number(high)),
    "concat": lambda items, axis, **_: views.concat(tensor(items), number(axis)),
    "split_with_num": lambda x, axis, num, **_: indexing.split(tensor(x), num, number(axis)),
    **{"strided_slice": _strided_slice, "split_in_sections": _split, "dropout": _dropout},
    "assign_value_": _assigned,
    "combine": lambda *items, **_: list(items),
}

_SAME = """add subtract multiply divide maximum minimum remainder floor_divide atan2 copysign fmax
    fmin abs exp expm1 log log2 log10 log1p sqrt rsqrt square reciprocal sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf floor ceil trunc sign sigmoid relu silu where equal
    not_equal less_equal greater_equal logical_and logical_or logical_xor logical_not bitwise_and
    bitwise_or bitwise_xor isnan isinf isfinite"""
_RENAMED = {
    **{"less_than": "less", "greater_than": "greater", "elementwise_pow": "pow", "swish": "silu"},
    **{"bitwise_not": "bitwise_invert", "assign": "copy", "bmm": "matmul", "mv": "matmul"},
    "share_data_": "stop_gradient",
}


def _plain(name: str) -> Callable[..., Any]:
    return lambda *operands, **_: getattr(fn, name)(*operands)


ON_TENSORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(name) for name in _SAME.split()},
    **{name: _plain(own) for name, own in _RENAMED.items()},
    **{"matmul": _matmul, "flatten": _flatten, "layer_norm": _layer_norm, "round": _round},
    "full_batch_size_like": _like_batch,
    "cast": lambda x, dtype, **_: astype(x, dtype),
    "transpose": lambda x, perm, **_: views.permute_dims(x, perm),
    "expand_as": lambda x, y, **_: views.broadcast_to(x, y.shape),
    "pow": lambda x, y, **_: x ** (y if x.type.kind in "fc" else int(y)),
    "dot": lambda x, y, **_: fn.sum(x * y, -1),
    "addmm": lambda z, x, y, alpha, beta, **_: beta * z + alpha * (x @ y),
    "gelu": lambda x, approximate, **_: fn.gelu(x, approximate="tanh" if approximate else "none"),
    "leaky_relu": lambda x, negative_slope, **_: fn.leaky_relu(x, negative_slope=negative_slope),
    "elu": lambda x, alpha, **_: fn.elu(x, alpha=alpha),
    "softplus": lambda x, beta, threshold, **_: ops.aten.softplus(x, beta, threshold),
    "mish": lambda x, **_: x * fn.tanh(fn.softplus(x)),
    "logsigmoid": lambda x, **_: -fn.softplus(-x),
    "softsign": lambda x, **_: x / (1 + abs(x)),
    "relu6": lambda x, **_: ops.aten.hardtanh(x, 0, 6),
    "hardtanh": lambda x, t_min, t_max, **_: ops.aten.hardtanh(x, t_min, t_max),
    "hardsigmoid": lambda x, slope, offset, **_: fn.clip(x * slope + offset, 0, 1),
    "hardswish": lambda x, **_: fn.where(x <= -3, 0, fn.where(x >= 3, x, x * (x + 3) / 6)),
    "softmax": lambda x, axis, **_: fn.softmax(x, axis),
    "log_softmax": lambda x, axis, **_: fn.log_softmax(x, axis),
    "split": lambda items, **_: tuple(items),
    # Fusion needs no markers here.
    "ap_trivial_fusion_begin": lambda *_, **__: None,
    "ap_trivial_fusion_end": lambda *_, **__: None,
}
