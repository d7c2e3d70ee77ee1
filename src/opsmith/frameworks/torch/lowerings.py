"""What PyTorch's operators do to traced values: `ops.aten`, and the views and factories."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

import opsmith as ops
from opsmith.errors import TraceError
from opsmith.frontend import indexing, views
from opsmith.frontend.attention import attention
from opsmith.frontend.body import as_output
from opsmith.frontend.conversion import astype
from opsmith.frontend.elementwise import fn, one_step
from opsmith.frontend.markers import overridden
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, lift
from opsmith.ir.dtypes import INT64
from opsmith.library.library import aten

Lowering = Callable[..., Any]
# By the operator's name, whatever its overload. These two kinds compute nothing.
VIEWS: dict[str, Lowering] = {}
FACTORIES: dict[str, Lowering] = {}
OTHERS: dict[str, Lowering] = {}


def lowers(table: dict[str, Lowering], *aliases: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        table.update(dict.fromkeys((function.__name__.rstrip("_"), *aliases), function))
        return function

    return register


def traced_device() -> str:
    """Where PyTorch takes the body's tensors to be."""
    return "cuda" if current().on_gpu and torch.backends.cuda.is_built() else "cpu"  # type: ignore[no-untyped-call]


def _check_place(device: Any = None, layout: Any = None, **others: Any) -> None:
    kinds = ("cpu", "cuda") if current().on_gpu else ("cpu",)
    if layout not in (None, torch.strided) or torch.device(device or "cpu").type not in kinds:
        raise TraceError("only dense tensors on the device of the arguments are supported")


def _along(x: Value, dim: int, index: Any) -> Any:
    return x[(*[slice(None)] * views.one_axis(dim, x.ndim), index)]


@lowers(VIEWS, "_unsafe_view", "reshape")
def view(x: Value, size: Any) -> Value:
    if isinstance(size, torch.dtype):
        raise TraceError("a view as another dtype is not supported")
    return views.reshape(x, size)


@lowers(VIEWS)
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, last = (views.one_axis(d, max(x.ndim, 1)) for d in (start_dim, end_dim))
    return views.reshape(
        x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
    )


@lowers(VIEWS)
def unflatten(x: Value, dim: int, sizes: Sequence[Any]) -> Value:
    dim = views.one_axis(dim, x.ndim)
    return views.reshape(x, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :]))


@lowers(VIEWS)
def transpose(x: Value, dim0: int, dim1: int) -> Value:
    return views.swapaxes(x, dim0, dim1) if x.ndim else x


@lowers(VIEWS, "broadcast_to")
def expand(x: Value, size: Sequence[Any], implicit: bool = False) -> Value:
    kept = (
        x.shape[d] if isinstance(n, int) and n == -1 else n for d, n in enumerate(size, -len(size))
    )
    return views.broadcast_to(x, tuple(kept))


@lowers(VIEWS)
def squeeze(x: Value, dim: Any = None) -> Value:
    dims = views.all_axes(dim, x.ndim) if x.ndim else ()
    return views.squeeze(x, [d for d in dims if current().shapes.is_zero(x.node.shape[d] - 1)])


@lowers(VIEWS)
def slice_(x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return _along(
        x, dim, slice(start, None if isinstance(end, int) and end >= 2**62 else end, step)
    )


@lowers(VIEWS, "split_with_sizes")
def split(x: Value, size: Any, dim: int = 0) -> list[Any]:
    if isinstance(size, Sequence):
        return [_along(x, dim, slice(*ends)) for ends in pairwise(accumulate(size, initial=0))]
    if not isinstance(size, Value) and size == 0:
        current().match(x.node.shape[dim], 0, "only an empty dimension splits into parts of size 0")
        return [x]
    count = range((x.shape[dim] + size - 1) // size)
    return [_along(x, dim, slice(k * size, (k + 1) * size)) for k in count or [0]]


@lowers(VIEWS)
def chunk(x: Value, chunks: int, dim: int = 0) -> list[Any]:
    if current().shapes.is_zero(x.node.shape[dim]):
        return [x] * chunks
    return list(split(x, (x.shape[dim] + chunks - 1) // chunks, dim))


VIEWS.update(
    permute=views.permute_dims,
    t=views.permute_dims,
    unsqueeze=lambda x, dim: views.expand_dims(x, dim),
    select=_along,
    narrow=lambda x, dim, start, length: _along(x, dim, slice(start, None))[
        (*[slice(None)] * (dim % x.ndim), slice(length))
    ],
    unbind=lambda x, dim=0: indexing.unstack(x, axis=dim),
    alias=lift,
    detach=fn.stop_gradient,
)


@lowers(FACTORIES)
def full(size: Sequence[Any], fill_value: Any, dtype: Any = None, **options: Any) -> Value:
    _check_place(**options)
    value = lift(fill_value)
    return views.broadcast_to(
        Value(as_output(value)) if dtype is None else astype(value, dtype), size
    )


@lowers(FACTORIES)
def arange(*bounds: Any, dtype: Any = None, **options: Any) -> Value:
    _check_place(**options)
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = all(lift(x).type.is_integer for x in bounds)
    if isinstance(step, Value) or (not whole and any(isinstance(x, Value) for x in bounds)):
        raise TraceError("arange needs a fixed step, and fixed bounds unless they are integers")
    span = end - start if step > 0 else start - end
    count = (span + abs(step) - 1) // abs(step) if whole else math.ceil(span / abs(step))
    steps = fn.counted(count)
    values = (steps if whole else astype(steps, "float64")) * step + start
    return astype(values, dtype or (INT64 if whole else current().promotion.default_float))


@lowers(FACTORIES)
def full_like(x: Value, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    return full(x.shape, fill_value, dtype or x.type, **options)


@lowers(FACTORIES)
def new_full(x: Value, size: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    return full(size, fill_value, dtype or x.type, **options)


for _name, _fill in (("zeros", 0.0), ("ones", 1.0)):
    for _pattern, _factory in (("{}", full), ("{}_like", full_like), ("new_{}", new_full)):
        FACTORIES[_pattern.format(_name)] = partial(_factory, fill_value=_fill)
FACTORIES["scalar_tensor"] = lambda s, dtype=None, **options: full(
    (), s, dtype or current().promotion.default_float, **options
)


@lowers(OTHERS)
def _to_copy(x: Value, dtype: Any = None, **options: Any) -> Value:
    _check_place(**options)
    if options.get("device") and torch.device(options["device"]).type != traced_device():
        raise TraceError("a tensor cannot move to another device inside an operator")
    return x if dtype is None else astype(x, dtype)


@lowers(OTHERS)
def clone(x: Value, memory_format: Any = None) -> Value:
    return views.in_c_order(x) if memory_format is torch.contiguous_format else x


@lowers(OTHERS)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    given = [(d, at) for d, at in enumerate(indices) if at is not None]
    first, last = given[0][0], given[-1][0]
    if last - first >= len(given):
        raise TraceError("indices with a slice between them are not supported")
    if len(given) == 1:
        return indexing.take(x, given[0][1], first)
    flat: Any = 0
    for d, at in given:
        flat = flat * x.shape[d] + indexing.checked_index(at, x.shape[d])
    return indexing.take(flatten(x, first, last), flat, first)


@lowers(OTHERS)
def gather(x: Value, dim: int, at: Value, sparse_grad: bool = False) -> Any:
    def positions(d: int) -> Value:
        return views.expand_dims(fn.counted(at.shape[d]), range(1, at.ndim - d))

    if not x.ndim or not at.ndim:  # each counts as having one element in one dimension
        return views.reshape(gather(views.ravel(x), dim, views.ravel(at)), at.shape)
    dim = views.one_axis(dim, x.ndim)
    return index(
        x, [indexing.not_negative(at) if d == dim else positions(d) for d in range(x.ndim)]
    )


@lowers(OTHERS)
def embedding(weight: Value, indices: Value, padding_idx: int = -1, *options: Any) -> Any:
    if any(options):
        raise TraceError("scale_grad_by_freq and sparse are not supported")
    rows = indexing.take(weight, indexing.not_negative(indices), 0)
    if padding_idx < 0 or not current().differentiating:
        return rows
    return fn.where(views.expand_dims(indices == padding_idx, -1), fn.stop_gradient(rows), rows)


@lowers(OTHERS)
def dropout(x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise TraceError("dropout is only supported outside training")
    return x


@lowers(OTHERS)
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    result = attention(query, key, value, attn_mask, scale, is_causal, enable_gqa)
    return dropout(result, dropout_p, True)  # type: ignore[no-any-return]


@lowers(OTHERS)
def index_select(x: Value, dim: int, index: Value) -> Value:
    if not x.ndim:
        return views.reshape(index_select(views.ravel(x), dim, index), ())
    return indexing.take(x, indexing.not_negative(views.ravel(index)), dim)


@lowers(OTHERS)
@one_step
def hardsigmoid(x: Value, /) -> Any:
    result = fn.clip(x + 3, 0, 6) / 6
    return overridden([result], [x], lambda g: [fn.where(abs(x) < 3, g / 6, 0)])[0]


@lowers(OTHERS)
@one_step
def hardswish(x: Value, /) -> Any:
    def rule(g: Value) -> list[Value]:
        return [fn.where(x <= -3, 0, fn.where(x < 3, g * (x / 3 + 0.5), g))]

    return overridden([x * fn.clip(x + 3, 0, 6) / 6], [x], rule)[0]


def _triangle(x: Value, diagonal: Any = 0, *, keep: Callable[..., Value]) -> Any:
    rows, cols = views.expand_dims(fn.counted(x.shape[-2]), 1), fn.counted(x.shape[-1])
    return fn.where(keep(cols - rows, diagonal), x, astype(0, x.type))


OTHERS.update(
    contiguous=partial(clone, memory_format=torch.contiguous_format),
    lift_fresh_copy=lift,
    copy=lambda x, source, non_blocking=False: views.broadcast_to(astype(source, x.type), x.shape),
    cat=lambda tensors, dim=0: views.concat(
        [t for t in tensors if t.node.shape != (0,)] or tensors, dim
    ),
    stack=lambda tensors, dim=0: views.stack(tensors, dim),
    flip=lambda x, dims: indexing.flip(x, dims) if x.ndim else x,
    tril=partial(_triangle, keep=fn.less_equal),
    triu=partial(_triangle, keep=fn.greater_equal),
    clamp_min=lambda x, min: ops.aten.clamp(x, min, None),
    clamp_max=lambda x, max: ops.aten.clamp(x, None, max),
    square=lambda x: ops.aten.pow(x, 2),
    **{
        name: getattr(fn, name)
        for name in ("hypot", "logaddexp", "copysign", "floor_divide", "isfinite", "signbit")
    },
    **{f"__{name}__": getattr(fn, f"bitwise_{name}") for name in ("and", "or", "xor")},
)


def by_name(name: str) -> Lowering | None:
    found = VIEWS.get(name) or FACTORIES.get(name) or OTHERS.get(name)
    return found or (aten()[own] if (own := f"aten::{name}") in aten() else None)
