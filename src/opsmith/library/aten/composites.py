"""Bodies of the operators that only put another's arguments or results in order."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opsmith.frontend.array import views
from opsmith.frontend.tracing.value import Value
from opsmith.ir import sizes
from opsmith.library.aten import convolutions, norms, pooling, resampling
from opsmith.library.aten.common import has_rank, refuse

max_pool1d_with_indices = partial(pooling.max_pool2d_with_indices, count=1)
adaptive_avg_pool2d, adaptive_avg_pool3d = (
    partial(pooling.adaptive_avg_pool1d, count=n) for n in (2, 3)
)


def _values_of(pool: Callable[..., Any]) -> Callable[..., Any]:
    def body(
        self: Value, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> Any:
        return pool(self, kernel_size, stride, padding, dilation, ceil_mode)[0]

    return body


max_pool1d = _values_of(max_pool1d_with_indices)
max_pool2d = _values_of(pooling.max_pool2d_with_indices)
max_pool3d = _values_of(pooling.max_pool3d_with_indices)


def _adaptive_max_pool(self: Value, output_size: Any, *, count: int = 2) -> Any:
    if len(output_size) != count:
        raise refuse(f"output_size must have {count} items, not {len(output_size)}")
    return pooling.adaptive_max_pool(self, output_size)


adaptive_max_pool2d, adaptive_max_pool3d = (partial(_adaptive_max_pool, count=n) for n in (2, 3))


def _conv_transpose(
    input: Value,
    weight: Value,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
    *,
    count: int = 2,
) -> Value:
    has_rank(weight, "weight", count + 2)
    x = views.expand_dims(input, 0) if input.ndim < weight.ndim else input
    lists = stride, padding, dilation
    result = convolutions.convolution(x, weight, bias, *lists, groups, True, output_padding)
    return result if x is input else views.squeeze(result, 0)


conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    partial(_conv_transpose, count=n) for n in (1, 2, 3)
)


def group_norm(
    input: Value, num_groups: Any, weight: Any, bias: Any, eps: Any, cudnn_enabled: bool
) -> Any:
    if input.ndim < 2:
        raise refuse("the input must have a batch and channels")
    batch, channels, *places = input.node.shape
    declared = batch, channels, sizes.product(places)
    return norms.native_group_norm(input, weight, bias, *declared, num_groups, eps)[0]


def _upsample(mode: str, count: int) -> Callable[..., Value]:
    def body(
        input: Value, output_size: Any, scale_factors: Any, align_corners: bool = False
    ) -> Value:
        has_rank(input, "the input", count + 2)
        if (output_size is None) == (scale_factors is None):
            raise refuse("give either output_size or scale_factors")
        return resampling.resized(input, output_size, mode, align_corners, scale_factors)

    return body


upsample_nearest1d, upsample_nearest3d = _upsample("nearest", 1), _upsample("nearest", 3)
upsample_linear1d, upsample_trilinear3d = _upsample("linear", 1), _upsample("linear", 3)
upsample_bicubic2d = _upsample("cubic", 2)
