"""Bodies of the operators that PyTorch's graphs may have, and `ops.aten`'s own file does not."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
import torch

from opsmith.frameworks.torch import resizes
from opsmith.frameworks.torch.traced_operators import ATTENTION, CHECKED, CTC
from opsmith.frameworks.torch.transforms import TRANSFORMS
from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.windows import padded, part
from opsmith.frontend.autodiff.loop_gradients import last_state
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.registry import SINGLE_CALLS
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.conversion import astype, from_parts
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT32, INT64
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim
from opsmith.library.aten import arranging, indexed, pooling, resampling
from opsmith.library.aten.common import (
    at_least,
    axis_of,
    counted,
    pulled_back,
    refuse,
    same_shape,
    wide,
    with_dimension,
)
from opsmith.library.aten.linear import scaled_dot_product_attention
from opsmith.library.aten.views import view_as_real

_aten = torch.ops.aten


def _unless(x: Value, failed: Value, message: str) -> Value:
    current().check(failed.node, RuntimeError, message)
    return x


def _angle(x: Value) -> Any:
    """That of a real -0.0 is 0, unlike NumPy's."""
    if x.type.kind == "c":
        return fn.angle(x)
    x = fn.stop_gradient(x * 1.0)
    return fn.where(x != x, x, astype(x < 0, x.type) * math.pi)


def _lgamma(x: Value) -> Value:
    def rule(g: Value) -> list[Value]:
        return [g * SINGLE_CALLS["torch"](torch.digamma, [x], {})]

    return overridden([fn.lgamma(fn.stop_gradient(x))], [x], rule)[0]


def _ranks(rows: Value, values: Value, is_right: bool) -> Any:
    """Searches each of many sorted rows, by counting its elements in a stable merge."""
    length, count = rows.node.shape[-1], values.node.shape[-1]
    order = fn.argsort(views.concat([rows, values] if is_right else [values, rows], -1), -1)
    is_old = order < from_dim(length) if is_right else order >= from_dim(count)
    passed = fn.cumulative_sum(astype(is_old, INT64), axis=-1)
    found = indexed.scatter(fn.zeros_like(passed), -1, order, passed)
    return part(found, found.ndim - 1, length if is_right else 0, count)


def _searchsorted(
    rows: Value,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    if side not in (None, "right") and (right or side != "left"):
        raise refuse(f"side is 'left' or 'right', and must agree with `right`, not {side!r}")
    rows = rows if sorter is None else indexed.gather(rows, -1, sorter)
    dtype, is_right = current().promotion.common([rows, lift(values)]), right or side == "right"
    rows, values = (fn.stop_gradient(astype(x, dtype)) for x in (rows, values))
    if rows.ndim == 1:
        found = fn.searchsorted(rows, values, "right" if is_right else "left")
    else:
        same_shape(values, (*rows.node.shape[:-1], *values.node.shape[-1:]), "the input")
        found = _ranks(rows, values, is_right)
    return astype(found, INT32 if out_int32 else INT64)


def _running_extreme(ufunc: np.ufunc, self: Value, dim: int) -> tuple[Value, Value]:
    """The last of equal elements wins, and so does a NaN."""
    x, dim = with_dimension(self), axis_of(self, dim)
    wins = (x == fn.ufunc_accumulate(ufunc, fn.stop_gradient(x), dim)) | (x != x)
    places = fn.where(wins, counted(x.node.shape[dim], x.ndim - 1 - dim), 0)
    indices = fn.ufunc_accumulate(np.maximum, places, dim)
    values = indexed.gather(x, dim, indices)
    return views.reshape(values, self.node.shape), views.reshape(indices, self.node.shape)


def _grid_sampler_3d(x: Value, grid: Value, mode: int, padding_mode: int, aligned: bool) -> Value:
    batch, channels, *volume = x.node.shape
    at_least(volume, 1, "the volume's sizes")
    lengths = list(map(from_dim, volume))
    axes = [
        resampling.grid_taps(wide(grid[..., 2 - d]), length, mode, padding_mode, aligned)
        for d, length in enumerate(lengths)
    ]
    voxels = views.reshape(
        views.moveaxis(wide(x), 1, -1), (batch * sizes.product(volume), channels)
    )

    def term(*taps: Any) -> Any:
        there, place, weight = lift(True), counted(batch, 3), 1
        for (at, own), length in zip(taps, lengths, strict=True):
            there = there & (at >= 0) & (at < length)
            place, weight = place * length + astype(fn.where(there, at, 0), INT64), weight * own
        found = fn.where(there[..., None], indexing.take(voxels, place, 0), 0)
        return found * views.expand_dims(weight, -1)

    total = reduce(fn.add, (term(*taps) for taps in product(*axes)))
    return views.moveaxis(astype(total, x.type), -1, 1)


def _log_sum(*terms: Any) -> Any:
    """Where all are -inf, none gets a gradient."""
    peak = fn.stop_gradient(reduce(fn.maximum, terms))
    peak = fn.where(peak == -math.inf, 0, peak)
    total = reduce(fn.add, (fn.exp(term - peak) for term in terms))
    return fn.where(total == 0, -math.inf, fn.log(total) + peak)


def _ctc(log_probs: Value, targets: Value, lengths: Value, counts: Value, blank: int) -> Any:
    """The forward algorithm, over the labels with a blank before, between and after them."""
    times, batch, _ = log_probs.node.shape
    states = counted(width := 2 * targets.node.shape[1] + 1)
    spread = indexing.take(padded(targets, 1, 0, 1, blank), states // 2, 1)
    labels = fn.where((states % 2 == 1) & (states < 2 * counts[:, None]), spread, blank)
    scores = indexed.gather(wide(log_probs), 2, views.broadcast_to(labels, (times, batch, width)))

    def earlier(x: Value, steps: int, fill: Any = -math.inf) -> Value:
        return part(padded(x, 1, steps, 0, fill), 1, 0, width)

    may_skip, always = labels != earlier(labels, 2, blank), regions.known(True)

    def step(done: Dim, carried: Sequence[Node]) -> list[Node]:
        old = Value(carried[0])
        new = _log_sum(old, earlier(old, 1), fn.where(may_skip, earlier(old, 2), -math.inf))
        new = new + Value(regions.row(scores.node, done))
        return [always, fn.where(lengths[:, None] > from_dim(done), new, old).node]

    start = astype(fn.where(states == 0, 0, -math.inf), scores.type)
    carried = [views.broadcast_to(start, (batch, width)).node]
    if current().procedure or current().on_gpu:  # neither runs the loop of a graph
        for done in range(current().shapes.pinned(times)):
            carried = step(done, carried)[1:]
    else:
        carried = last_state(regions.trips(always, times, carried, step))
    ends = (Value(carried[0]), earlier(Value(carried[0]), 1))
    loss = -_log_sum(*(indexed.gather(x, 1, 2 * counts[:, None])[:, 0] for x in ends))

    def rule(g: Value) -> list[Value]:
        """PyTorch's has this term too, which cancels in the gradient of a log_softmax."""
        is_used = views.expand_dims(counted(times, 1) < lengths, -1)
        return [fn.where(is_used, fn.exp(log_probs) * g[:, None], 0), g]

    return astype(overridden([loss], [log_probs, loss], rule, False)[0], log_probs.type)


def _backward_of(linear: Callable[..., Value]) -> Callable[..., Value]:
    return lambda g, x, *options: pulled_back(lambda own: linear(own, *options), x.node.shape, g)


def _adaptive_backward(g: Value, x: Value) -> Value:
    return _backward_of(pooling._adaptive_avg_pool3d)(g, x, g.node.shape[-3:])


def _primitive(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(fn, name)(*args)


BODIES: dict[Any, Callable[..., Any]] = {
    ATTENTION: scaled_dot_product_attention,
    CHECKED: _unless,
    CTC: _ctc,
    **resizes.LOWERINGS,
    **{
        getattr(_aten, name).default: _primitive(name)
        for name in ("fmax", "fmin", "gcd", "lcm", "nextafter")
    },
    # PyTorch's own rules for these gather each element by a full index.
    **{
        getattr(_aten, f"{name}_backward").default: _backward_of(getattr(arranging, name))
        for name in (f"{x}_pad{n}d" for x in ("reflection", "replication") for n in (1, 2, 3))
    },
    _aten.avg_pool3d_backward.default: _backward_of(pooling.avg_pool3d),
    _aten._adaptive_avg_pool3d_backward.default: _adaptive_backward,
    _aten._conj.default: _primitive("conj"),
    _aten._conj_physical.default: _primitive("conj"),
    _aten._neg_view.default: _primitive("negative"),
    _aten.angle.default: _angle,
    _aten.complex.default: from_parts,
    _aten.view_as_real.default: view_as_real,
    _aten.view_as_complex.default: lambda x: from_parts(x[..., 0], x[..., 1]),
    _aten.lgamma.default: _lgamma,
    _aten.searchsorted.Tensor: _searchsorted,
    _aten.searchsorted.Scalar: _searchsorted,
    _aten.cummax.default: partial(_running_extreme, np.maximum),
    _aten.cummin.default: partial(_running_extreme, np.minimum),
    _aten.grid_sampler_3d.default: _grid_sampler_3d,
    **TRANSFORMS,
}
