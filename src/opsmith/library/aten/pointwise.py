"""Bodies of the pointwise operators. Each has its schema's name, and PyTorch's promotion."""

import math
from typing import Any

import numpy as np

import opsmith as ops
from opsmith.errors import ArgumentError, InvalidValueError
from opsmith.frontend.array.elementwise import one_step
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.primitive_calls import flat_in

acos, acosh, asin, asinh, atan, atanh = (
    ops.acos,
    ops.acosh,
    ops.asin,
    ops.asinh,
    ops.atan,
    ops.atanh,
)
cos, cosh, sin, sinh, tan, tanh = ops.cos, ops.cosh, ops.sin, ops.sinh, ops.tan, ops.tanh
exp, exp2, expm1, erf, erfc, sigmoid = ops.exp, ops.exp2, ops.expm1, ops.erf, ops.erfc, ops.sigmoid
log, log10, log1p, log2, sqrt = ops.log, ops.log10, ops.log1p, ops.log2, ops.sqrt
abs, ceil, floor, trunc, neg = ops.abs, ops.ceil, ops.floor, ops.trunc, ops.negative
isinf, isnan, relu, silu, gelu = ops.isinf, ops.isnan, ops.relu, ops.silu, ops.gelu
eq, ne, lt, le = ops.equal, ops.not_equal, ops.less, ops.less_equal
gt, ge, maximum, minimum = ops.greater, ops.greater_equal, ops.maximum, ops.minimum
logical_and, logical_or = ops.logical_and, ops.logical_or
logical_xor, logical_not = ops.logical_xor, ops.logical_not
bitwise_and, bitwise_or = ops.bitwise_and, ops.bitwise_or
bitwise_xor, bitwise_not = ops.bitwise_xor, ops.bitwise_invert
bitwise_left_shift, bitwise_right_shift = ops.bitwise_left_shift, ops.bitwise_right_shift
mul, atan2, fmod, remainder = ops.multiply, ops.atan2, ops.fmod, ops.remainder
leaky_relu, floor_divide, hypot, logaddexp = (
    ops.leaky_relu,
    ops.floor_divide,
    ops.hypot,
    ops.logaddexp,
)
copysign, isfinite, signbit = ops.copysign, ops.isfinite, ops.signbit


def _common(*tensors: Any) -> list[Any]:
    dtype = np.result_type(*tensors)
    return [x if x.dtype == dtype else x.astype(dtype) for x in tensors]


def _factor(number: Any, tensor: Any) -> Any:
    """A multiplier such as `alpha`, which never changes the result's dtype."""
    if tensor.dtype.kind == "b" and number.dtype.kind in "bi":
        return number != 0
    if np.result_type(number, tensor) != tensor.dtype:
        raise ArgumentError(f"a {number.dtype} multiplier does not suit {tensor.dtype} tensors")
    return number


def _scaled(number: Any, tensor: Any) -> Any:
    product = _factor(number, tensor) * tensor
    # A complex product with 1 would turn an infinity's other part into NaN.
    return ops.where(number == 1, tensor, product) if tensor.dtype.kind == "c" else product


def add(self: Any, other: Any, alpha: Any) -> Any:
    self, other = _common(self, other)
    return self + _scaled(alpha, other)


def sub(self: Any, other: Any, alpha: Any) -> Any:
    self, other = _common(self, other)
    return self - _scaled(alpha, other)


def rsub(self: Any, other: Any, alpha: Any) -> Any:
    return sub(other, self, alpha)


def div(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return self / other
    if rounding_mode == "floor":
        return self // other
    if rounding_mode != "trunc":
        raise InvalidValueError(f"rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}")
    self, other = _common(self, other)
    if self.dtype.kind in "iu":
        return (self - ops.fmod(self, other)) // other
    return ops.trunc((self / other).astype(self.dtype))


def reciprocal(self: Any) -> Any:
    return 1 / self


def rsqrt(self: Any) -> Any:
    return 1 / ops.sqrt(self)


def round(self: Any, decimals: int = 0) -> Any:
    return np.round(self, decimals)


def sign(self: Any) -> Any:
    if self.dtype.kind == "b":
        return self
    return flat_in(self, (self > 0).astype(self.dtype) - (self < 0).astype(self.dtype))


def pow(self: Any, exponent: Any) -> Any:
    return self**exponent


def clamp(self: Any, min: Any, max: Any) -> Any:
    if min is None and max is None:
        raise InvalidValueError("clamp needs min or max")
    self, *_ = _common(*(x for x in (self, min, max) if x is not None))
    return ops.clip(self, *(None if x is None else x.astype(self.dtype) for x in (min, max)))


def hardtanh(self: Any, min_val: Any, max_val: Any) -> Any:
    result = clamp(self, min_val.astype(self.dtype), max_val.astype(self.dtype))
    if self.dtype.kind in "biu":
        return result
    # Unlike clamp, it has no gradient at its bounds.
    return ops.where((self > min_val) & (self < max_val), result, ops.stop_gradient(result))


def where(condition: Any, self: Any, other: Any) -> Any:
    return ops.where(condition, self, other)


def masked_fill(self: Any, mask: Any, value: Any) -> Any:
    if mask.dtype.kind != "b":
        raise ArgumentError(f"masked_fill: the mask must be bool, not {mask.dtype}")
    return ops.where(mask, value.astype(self.dtype), self)


def elu(self: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return ops.where(self > 0, self * scale, ops.expm1(self * input_scale) * (alpha * scale))


def softplus(self: Any, beta: Any, threshold: Any) -> Any:
    scaled = self * beta
    return ops.where(scaled > threshold, self, ops.softplus(scaled) / beta)


def lerp(self: Any, end: Any, weight: Any) -> Any:
    # Starting from the nearer end makes both ends exact.
    near = ops.abs(weight) < 0.5
    return ops.where(near, self, end) + ops.where(near, weight, weight - 1) * (end - self)


def addcmul(self: Any, tensor1: Any, tensor2: Any, value: Any) -> Any:
    self, tensor1, tensor2 = _common(self, tensor1, tensor2)
    value = value.astype(self.dtype) if self.dtype.kind in "iu" else _factor(value, self)
    return self + value * tensor1 * tensor2


def addcdiv(self: Any, tensor1: Any, tensor2: Any, value: Any) -> Any:
    if tensor1.dtype.kind in "biu" and tensor2.dtype.kind in "biu":
        raise ArgumentError("addcdiv does not divide integers; use div and add")
    self, tensor1, tensor2 = _common(self, tensor1, tensor2)
    return self + _factor(value, self) * tensor1 / tensor2


def clamp_min(self: Any, min: Any) -> Any:
    return clamp(self, min, None)


def clamp_max(self: Any, max: Any) -> Any:
    return clamp(self, None, max)


def square(self: Any) -> Any:
    return self**2


def logit(self: Any, eps: Any) -> Any:
    x = given = self * 1.0
    if eps is not None:
        x = ops.where(eps < 0, x, ops.where(x < eps, eps, ops.where(x > 1 - eps, 1 - eps, x)))

    def rule(g: Any) -> list[Any]:
        slope = ops.where((given < 0) | (given > 1), math.nan, g / (given * (1 - given)))
        if eps is None:
            return [slope]
        return [ops.where((eps >= 0) & ((given < eps) | (given > 1 - eps)), 0, slope)]

    return overridden([ops.log(x / (1 - x))], [given], rule)[0]


@one_step
def hardsigmoid(self: Any, /) -> Any:
    result = ops.clip(self + 3, 0, 6) / 6
    return overridden([result], [self], lambda g: [ops.where(abs(self) < 3, g / 6, 0)])[0]


@one_step
def hardswish(self: Any, /) -> Any:
    def rule(g: Any) -> list[Any]:
        return [ops.where(self <= -3, 0, ops.where(self < 3, g * (self / 3 + 0.5), g))]

    return overridden([self * ops.clip(self + 3, 0, 6) / 6], [self], rule)[0]
