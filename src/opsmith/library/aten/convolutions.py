"""Bodies of the convolutions. They turn PyTorch's layouts into those of ir/convolution.py."""

from dataclasses import replace
from functools import partial
from typing import Any

from opsmith.frontend.array import views
from opsmith.frontend.array.convolution import convolved, correlated, transposed_weights
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_dim
from opsmith.ir import sizes
from opsmith.ir.convolution import MAX_AXES, Axis, Convolution
from opsmith.ir.sizes import Dim
from opsmith.library.aten.common import (
    at_least,
    at_most,
    each_axis,
    has_kind,
    has_rank,
    same_dtype,
    same_shape,
    wanted,
)


def _channels_last(x: Value) -> Value:
    return views.moveaxis(x, 1, -1)


def _taps_first(weight: Value) -> Value:
    return views.moveaxis(weight, (0, 1), (-1, -2))


def checked_groups(x: Value, weight: Value, transposed: bool, groups: Any) -> Dim:
    has_rank(weight, "weight", *range(3, MAX_AXES + 3))
    has_rank(x, "the input", weight.ndim)
    has_kind(x, "the input", "iufc")
    same_dtype(x, weight=weight)
    first, second, *taps = weight.node.shape
    at_least([groups := as_dim(groups), *taps], 1, "groups and the kernel's sizes")
    problem = (
        "a weight of {} does not suit an input of {} in these groups",
        weight.node.shape,
        x.node.shape,
    )
    current().require(first - groups * sizes.floordiv(first, groups), *problem)
    current().require(x.node.shape[1] - (first if transposed else second * groups), *problem)
    return groups  # type: ignore[no-any-return]


def _operation(x: Value, weight: Value, lists: Any, transposed: bool, groups: Any) -> Convolution:
    """The lists are the stride, the padding, the dilation and the output's padding."""
    groups, taps = checked_groups(x, weight, transposed, groups), weight.node.shape[2:]
    names = "stride", "padding", "dilation", "output_padding"
    columns = [
        each_axis(own or (0,), len(taps), name) for own, name in zip(lists, names, strict=True)
    ]
    for column, name in zip(columns, names, strict=True):
        at_least(column, int("padding" not in name), name)
    axes, places = [], []
    for size, count, stride, padding, dilation, more in zip(
        x.node.shape[2:], taps, *columns, strict=True
    ):
        axes.append(Axis(count, stride, dilation, padding))
        extent = (count - 1) * dilation + 1 - 2 * padding
        if transposed:
            at_most(
                more + 1,
                sizes.maximum(stride, dilation),
                "output_padding must be less than the stride or the dilation",
            )
            places.append((size - 1) * stride + extent + more)
        else:
            places.append(sizes.floordiv(size - extent, stride) + 1)
        at_most(1, places[-1], "a kernel of {} does not fit in {}", tuple(taps), x.node.shape)
    return Convolution(tuple(axes), groups, tuple(map(sizes.positive_part, places)), transposed)


def convolution(
    input: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    transposed: bool = False,
    output_padding: Any = (0,),
    benchmark: bool = False,
    deterministic: bool = False,
    cudnn_enabled: bool = False,
    allow_tf32: bool = False,
) -> Value:
    op = _operation(input, weight, (stride, padding, dilation, output_padding), transposed, groups)
    return applied(op, input, weight, bias)


def applied(op: Convolution, input: Value, weight: Value, bias: Value | None) -> Value:
    w = _taps_first(weight)
    result = convolved(
        op, _channels_last(input), transposed_weights(w, op.groups) if op.transposed else w
    )
    if bias is not None:
        same_dtype(input, bias=bias)
        same_shape(bias, result.node.shape[-1:], "bias")
        result = result + bias
    return views.ordered_like(views.moveaxis(astype(result, input.type), -1, 1), input)


def _conv(
    input: Value,
    weight: Value,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    *,
    count: int,
) -> Value:
    """conv1d, conv2d or conv3d, whose input need not have a batch dimension."""
    has_rank(weight, "weight", count + 2)
    x = views.expand_dims(input, 0) if input.ndim < weight.ndim else input
    result = convolution(x, weight, bias, stride, padding, dilation, groups)
    return result if x is input else views.squeeze(result, 0)


_convolution = convolution
conv1d, conv2d, conv3d = (partial(_conv, count=n) for n in (1, 2, 3))


def convolution_backward(
    grad_output: Value,
    input: Value,
    weight: Value,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
    output_mask: Any,
) -> tuple[Value, ...]:
    op = _operation(input, weight, (stride, padding, dilation, output_padding), transposed, groups)
    has_kind(input, "the input", "f")
    outputs = weight.node.shape[1] * op.groups if transposed else weight.node.shape[0]
    same_shape(grad_output, (input.node.shape[0], outputs, *op.places), "grad_output")
    g, x, w = _channels_last(grad_output), _channels_last(input), _taps_first(weight)
    back = replace(op, places=x.node.shape[1:-1], transposed=not transposed)
    to_input = convolved(back, g, w if transposed else transposed_weights(w, op.groups))
    to_weight = correlated(op, *((g, x) if transposed else (x, g)))
    found = (
        views.ordered_like(views.moveaxis(to_input, -1, 1), input),
        views.moveaxis(to_weight, (-1, -2), (0, 1)),
        fn.sum(g, tuple(range(g.ndim - 1))),
    )
    return wanted([astype(x, input.type) for x in found], output_mask)
