"""Normalisation, with a gradient that reads its operands twice."""

from typing import Any, NamedTuple

from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.reductions import can_take_one_pass, shifted_moments
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.tracing.conversion import astype, convert
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.primitive_calls import operand_type
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.primitives import Rule


class Normalised(NamedTuple):
    """The statistics keep their axes."""

    result: Value
    mean: Any
    variance: Value
    scale: Value  # the inverse of the deviation


def _moments(x: Value, axes: tuple[int, ...], is_long: bool) -> tuple[Value, Value]:
    if is_long and can_take_one_pass(x):
        mean, squares = shifted_moments(x, axes)
        count = from_dim(sizes.product(x.node.shape[d] for d in axes))
        return astype(mean, x.type), astype(squares / count, x.type)
    mean = fn.mean(x, axes, keepdims=True)
    return mean, fn.mean((x - mean) * (x - mean), axes, keepdims=True)


def _shared_axes(x: Value, axes: tuple[int, ...], *parameters: Any) -> tuple[int, ...]:
    """Those along which no parameter changes."""
    shapes = [lift(own).node.shape for own in parameters if own is not None]
    padded = [(*[1] * (x.ndim - len(shape)), *shape) for shape in shapes]
    return tuple(d for d in axes if all(shape[d] == 1 for shape in padded))


def norm_gradients(
    g: Value, x: Value, mean: Any, scale: Value, weight: Any, bias: Any, axes: tuple[int, ...]
) -> tuple[Value, Value, Value]:
    """Of `x`, the weight and the bias. The last two are still to be summed to their shapes. With no
    `mean`, `x` was not centred."""
    centred, shared = x if mean is None else x - mean, _shared_axes(x, axes, weight, bias)
    # The scale comes in after the sums, so that they can share a sweep with the variance.
    products, to_bias = (fn.sum(term, shared, keepdims=True) for term in (g * centred, g))
    count = from_dim(sizes.product(x.node.shape[d] for d in axes))

    def weighted(term: Value) -> Any:
        return term if weight is None else term * weight

    slope, level = (
        fn.sum(weighted(own), axes, keepdims=True) / count for own in (products, to_bias)
    )
    rest = weighted(g) - centred * (slope * scale * scale)
    return (rest if mean is None else rest - level) * scale, products * scale, to_bias


def normalised(
    x: Value, axes: tuple[int, ...], weight: Any, bias: Any, eps: Any, centres: bool = True
) -> Normalised:
    """For operands of at least 32 bits."""
    axes = views.all_axes(axes, x.ndim)
    # Where the parameters hold for whole planes, the statistics cover more than L1 does.
    is_of_planes = (
        weight is not None and lift(weight).ndim <= x.ndim and bool(_shared_axes(x, axes, weight))
    )
    if centres:
        mean, variance = _moments(x, axes, is_of_planes)
    else:
        mean, variance = None, fn.mean(x * x, axes, keepdims=True)
    centred, scale = x if mean is None else x - mean, fn.rsqrt(variance + eps)
    if is_of_planes:  # the two factors have far fewer elements
        result = centred * (scale * weight)
    else:
        result = centred * scale if weight is None else centred * scale * weight
    result = result if bias is None else result + bias
    given = {k: lift(own) for k, own in enumerate((x, weight, bias)) if own is not None}

    def rule(g: Value) -> list[Value]:
        found = norm_gradients(g, x, mean, scale, weight, bias, axes)
        return [found[k] for k in given]

    if (
        result.node.shape == x.node.shape
        and result.type is x.type
        and x.type.kind == "f"
        and lift(eps).weak
    ):
        (result,) = overridden([result], list(given.values()), rule, elementwise=False)
    return Normalised(result, mean, variance, scale)


def _promoted(x: Any, weight: Any, bias: Any, axis: Any, eps: Any, centres: bool) -> Value:
    dtype = operand_type(Rule.QUOTIENT, [lift(own) for own in (x, weight, bias) if own is not None])
    x = Value(convert(lift(x), dtype.compute))
    return Value(convert(normalised(x, axis, weight, bias, eps, centres).result, dtype))


@traced()
def layer_norm(
    x: Any, /, weight: Any = None, bias: Any = None, *, axis: Any = -1, eps: Any = 1e-5
) -> Value:
    return views.in_c_order(_promoted(x, weight, bias, axis, eps, centres=True))


@traced()
def rms_norm(x: Any, /, weight: Any = None, *, axis: Any = -1, eps: Any = 1e-6) -> Value:
    return _promoted(x, weight, None, axis, eps, centres=False)
