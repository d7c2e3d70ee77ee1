"""Bodies of the normalisations."""

from typing import Any

import ml_dtypes
import numpy as np

import opsmith as ops
from opsmith.errors import InvalidValueError
from opsmith.frontend.array import views
from opsmith.frontend.array.norms import norm_gradients, normalised
from opsmith.frontend.array.windows import split_axis
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import as_dim, from_dim
from opsmith.ir import sizes
from opsmith.library.aten.common import at_least, has_kind, refuse, same_shape, wanted, wide


def _last_axes(x: Any, shape: Any, *parameters: Any) -> tuple[int, ...]:
    has_kind(x, "the input of a normalisation", "f")
    if not 0 < len(shape := views.as_shape(shape)) <= x.ndim:
        raise InvalidValueError(
            f"normalized_shape is {list(shape)}, which a tensor does not end in"
        )
    same_shape(x, (*x.node.shape[: -len(shape)], *shape), "for this normalized_shape, the input")
    for tensor in (tensor for tensor in parameters if tensor is not None):
        same_shape(tensor, shape, "for this normalized_shape, a parameter")
    return tuple(range(-len(shape), 0))


def _like(result: Any, x: Any) -> Any:
    """Casts back to `x`'s dtype, since a weight or a bias may be wider."""
    return result if result.dtype == x.dtype else result.astype(x.dtype)


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: Any, cudnn_enable: bool = False
) -> Any:
    axes = _last_axes(input, normalized_shape, weight, bias)
    return _like(ops.layer_norm(input, weight, bias, axis=axes, eps=eps), input)


def native_layer_norm(input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
    axes = _last_axes(input, normalized_shape, weight, bias)
    result, mean, _, scale = normalised(x := wide(input), axes, weight, bias, eps)
    like = x if current().on_gpu else input if weight is None else weight
    statistics = (_like(ops.stop_gradient(own), like) for own in (mean, scale))
    return views.in_c_order(_like(result, input)), *statistics


def rms_norm(input: Any, normalized_shape: Any, weight: Any, eps: Any) -> Any:
    axes = _last_axes(input, normalized_shape, weight)
    if eps is None:
        eps = float(ml_dtypes.finfo(np.promote_types(input.dtype, "float32")).eps)
    result = _like(ops.rms_norm(input, weight, axis=axes, eps=eps), input)
    return views.ordered_like(result, input)


def _backward(g: Any, x: Any, centre: Any, scale: Any, weight: Any, axes: Any, others: Any) -> Any:
    """`axes` were normalised, and the parameters are the same along the `others`."""
    # Without a weight, the parameters' gradients still have its shape.
    shape = [1 if d in others else n for d, n in enumerate(x.node.shape)]
    axes, bias = views.all_axes(axes, x.ndim), views.filled(shape, 0, x.type)
    to_input, *found = norm_gradients(wide(g), wide(x), centre, scale, weight, bias, axes)
    like = x if weight is None else weight
    return _like(to_input, x), *(_like(term.sum(others), like) for term in found)


def native_layer_norm_backward(
    grad_out: Any,
    input: Any,
    normalized_shape: Any,
    mean: Any,
    rstd: Any,
    weight: Any,
    bias: Any,
    output_mask: Any,
) -> Any:
    axes = _last_axes(input, normalized_shape, weight, bias)
    same_shape(grad_out, input.node.shape, "grad_out")
    shape = (*input.node.shape[: axes[0]], *[1] * len(axes))
    statistics = (wide(views.reshape(x, shape)) for x in (mean, rstd))
    others = tuple(range(input.ndim - len(axes)))
    return wanted(_backward(grad_out, input, *statistics, weight, axes, others), output_mask)  # type: ignore[call-arg]


def _each_channel(x: Any, **vectors: Any) -> list[Any]:
    """Checks that each vector has an element for each channel, and shapes it to broadcast."""
    has_kind(x, "the input of a normalisation", "f")
    if x.ndim < 2:
        raise refuse("the input must have a batch and channels")
    for name, vector in vectors.items():
        if vector is not None:
            same_shape(vector, x.node.shape[1:2], name)
    after = range(1, x.ndim - 1)
    return [None if v is None else views.expand_dims(wide(v), after) for v in vectors.values()]


def _native_batch_norm_legit(
    input: Any,
    weight: Any,
    bias: Any,
    momentum: Any,
    eps: Any,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = False,
) -> Any:
    """The result, the batch's mean and inverse deviation, and any new running statistics."""
    running = [x for x in (running_mean, running_var) if x is not None]
    given = weight
    weight, bias, centre, variance = _each_channel(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    x, axes = wide(input), (0, *range(2, input.ndim))
    if training:
        result, centre, variance, scale = normalised(x, axes, weight, bias, eps)
    elif len(running) < 2:
        raise refuse("outside training, batch_norm needs running_mean and running_var")
    else:  # the two factors are multiplied first, as they have far fewer elements than `x`
        scale = ops.rsqrt(variance + eps)
        result = (x - centre) * (scale if weight is None else scale * weight)
        result = result if bias is None else result + bias
    result = views.ordered_like(_like(result, input), input)
    like = x if current().on_gpu else next(v for v in (given, *running, input) if v is not None)
    if not training:
        return result, *[views.filled(0, 0, like.type)] * 2, *running
    count = from_dim(sizes.product(x.node.shape[d] for d in axes))
    seen = (centre, variance * (astype(count, x.type) / astype(count - 1, x.type)))
    updated = (
        _like(old * (1 - momentum) + ops.stop_gradient(new.reshape(-1)) * momentum, old)
        for old, new in zip(running, seen, strict=False)
    )
    return (
        result,
        *(_like(ops.stop_gradient(v).reshape(-1), like) for v in (centre, scale)),
        *updated,
    )


def _native_batch_norm_legit_no_training(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, momentum: Any, eps: Any
) -> Any:
    return _native_batch_norm_legit(input, weight, bias, momentum, eps, running_mean, running_var)[
        :3
    ]


def batch_norm(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: Any,
    eps: Any,
    cudnn_enabled: bool,
) -> Any:
    running = running_mean, running_var
    if training and any(x is not None for x in running):
        raise refuse("batch_norm cannot update running statistics; use _native_batch_norm_legit")
    return _native_batch_norm_legit(input, weight, bias, momentum, eps, *running, training)[0]


def _groups(x: Any, declared: Any, group: Any) -> tuple[Any, tuple[int, ...]]:
    """What splits the channels of a tensor into groups, and the axes that are then normalised."""
    batch, channels, *places = x.node.shape
    at_least([group := as_dim(group)], 1, "the number of groups")
    current().require(
        channels - group * sizes.floordiv(channels, group), "the groups must divide the channels"
    )
    for own, given in zip((batch, channels, sizes.product(places)), declared, strict=True):
        current().require(
            own - as_dim(given), "N, C and HxW do not suit an input of {}", x.node.shape
        )

    def split(tensor: Any) -> Any:
        return None if tensor is None else split_axis(tensor, tensor.ndim - 1 - len(places), group)

    return split, tuple(range(2, x.ndim + 1))


def native_group_norm(
    input: Any, weight: Any, bias: Any, N: Any, C: Any, HxW: Any, group: Any, eps: Any
) -> Any:
    parameters = _each_channel(input, weight=weight, bias=bias)
    split, axes = _groups(input, (N, C, HxW), group)
    factor, offset = map(split, parameters)
    result, centre, _, scale = normalised(wide(split(input)), axes, factor, offset, eps)
    like = input if weight is None else weight
    statistics = (_like(views.squeeze(v, axes), like) for v in (centre, scale))
    result = views.reshape(_like(result, input), input.node.shape)
    return views.ordered_like(result, input), *statistics


def native_group_norm_backward(
    grad_out: Any,
    input: Any,
    mean: Any,
    rstd: Any,
    weight: Any,
    N: Any,
    C: Any,
    HxW: Any,
    group: Any,
    output_mask: Any,
) -> Any:
    (factor,) = _each_channel(input, weight=weight)
    same_shape(grad_out, input.node.shape, "grad_out")
    split, axes = _groups(input, (N, C, HxW), group)
    statistics = [views.expand_dims(wide(x), axes) for x in (mean, rstd)]
    to_input, *others = _backward(
        split(grad_out),
        split(input),
        statistics[0],
        statistics[1],
        split(factor),
        axes,
        (0, *axes[1:]),
    )
    like = input if weight is None else weight
    found = (
        views.reshape(to_input, input.node.shape),
        *(_like(views.ravel(x), like) for x in others),
    )
    return wanted(found, output_mask)
