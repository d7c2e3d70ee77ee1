"""What the bodies share.

They compute with sizes as symbolic `Dim`s, and never branch on one, which would need a guard. So
one trace serves every size, and a built library can take strides and padding as it runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from opsmith.errors import ArgumentError, InvalidValueError, TraceError
from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.autodiff.gradients import gradients
from opsmith.frontend.tracing.ambient import Ambient, records_gradients, restored
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import DETACHED, current, located
from opsmith.frontend.tracing.value import Value
from opsmith.ir import sizes
from opsmith.ir.sizes import Dim, Shape


class DataError(InvalidValueError, RuntimeError):
    """Elements that an operator cannot take. PyTorch raises a RuntimeError for them."""


def axis_of(x: Value, dim: int) -> int:
    """A scalar counts as having one dimension."""
    return views.one_axis(dim, max(x.ndim, 1))


def with_dimension(x: Value) -> Value:
    return x if x.ndim else views.expand_dims(x, 0)


def refuse(problem: str) -> InvalidValueError:
    return InvalidValueError(located(problem))


def at_most(a: Dim, b: Dim, template: str, *details: Any) -> None:
    current().require(sizes.positive_part(a - b), template, *details)


def at_least(dims: Sequence[Dim], least: int, name: str) -> None:
    for dim in dims:
        at_most(least, dim, f"{name} must be at least {least}, not {{}}", tuple(dims))


def same_shape(x: Value, shape: Shape, name: str) -> None:
    problem = (f"{name} must have shape {{}}, not {{}}", shape, x.node.shape)
    if x.ndim != len(shape):
        raise current().mismatch(*problem)
    for own, wanted in zip(x.node.shape, shape, strict=True):
        current().match(wanted, own, *problem)


def has_rank(x: Value, name: str, *ranks: int) -> None:
    if x.ndim not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise refuse(f"{name} must have {allowed} dimension(s), not {x.ndim}")


def has_kind(x: Value, name: str, kinds: str) -> None:
    if x.type.kind not in kinds:
        raise ArgumentError(located(f"{name} cannot be {x.type}"))


def same_dtype(x: Value, **others: Value | None) -> None:
    for name, other in others.items():
        if other is not None and other.type is not x.type and not other.weak:
            raise ArgumentError(located(f"{name} must be {x.type}, not {other.type}"))


def each_axis(given: Sequence[Any], count: int, name: str) -> Shape:
    """A size for each of `count` axes. A single size is repeated."""
    if len(given) not in (1, count):
        raise refuse(f"{name} must have 1 or {count} items, not {len(given)}")
    return views.as_shape(given) * (count // len(given))


def flag(dim: Dim) -> Dim:
    """1 if it is positive, and else 0."""
    return sizes.minimum(sizes.positive_part(dim), 1)


def from_start(index: Dim, size: Dim) -> Dim:
    """Wraps a negative index, without a branch."""
    return index + size * flag(-index)


def counted(count: Dim, after: int = 0) -> Value:
    """0, 1, 2..., with `after` dimensions of size 1 behind them."""
    return views.expand_dims(fn.counted(count), range(1, after + 1))


def wide(x: Value) -> Value:
    """A half type in float32, so that only the result is rounded."""
    return astype(x, x.type.compute)


def pulled_back(linear: Callable[[Value], Value], shape: Shape, g: Value) -> Value:
    """The gradient of a linear function of a tensor of this shape."""
    g = g if records_gradients() else fn.stop_gradient(g)
    with restored(Ambient()):
        # Detached, or these zeros would share a node with padding's, and views would fold past it.
        zeros = views.filled(shape, 0, g.type).node
        x = Value(current().emit(DETACHED, (zeros,), g.type))
        same_shape(g, (result := linear(x)).node.shape, "grad_output")
        return gradients([result], [g], [x])[0]


def check_device(device: Any = None, layout: Any = None, **others: Any) -> None:
    kinds = ("cpu", "cuda") if current().on_gpu else ("cpu",)
    is_dense = layout is None or str(layout).endswith("strided")
    if not is_dense or str(device or "cpu").partition(":")[0] not in kinds:
        raise TraceError(located("only dense tensors on the device of the arguments are supported"))


def in_format(x: Value, memory_format: Any = None, **others: Any) -> Value:
    """Applies `memory_format` to a result that has its operand's memory order so far."""
    if str(memory_format).endswith("contiguous_format"):
        return views.in_c_order(x)
    if memory_format is not None and not str(memory_format).endswith("preserve_format"):
        raise refuse(f"a result is in its input's memory order or in C order, not {memory_format}")
    return x


def wanted(gradients: Sequence[Value], output_mask: Sequence[bool]) -> tuple[Value, ...]:
    """Replaces each gradient that `output_mask` does not ask for by an empty vector."""
    pairs = zip(gradients, output_mask, strict=True)
    return tuple(x if is_wanted else views.filled(0, 0, x.type) for x, is_wanted in pairs)
