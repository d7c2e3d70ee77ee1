"""Rules for the functions of `torch.nn.functional` that PyTorch cannot trace."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsmith.errors import TraceError
from opsmith.frameworks.torch.rules.table import aten, checked, counted, require, rule, spells
from opsmith.frameworks.torch.traced_operators import CTC, later
from opsmith.frontend.tracing.trace import current

_REDUCTIONS = "none", "mean", "sum"


@spells(F.one_hot, aten.one_hot.default)
def _one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    require(input.dtype is torch.int64, "one_hot takes int64")
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = input.amax().clamp(min=0).item() + 1
        require(num_classes >= 1, "there must be a class")
    is_class = (input >= 0) & (input < num_classes)
    input = checked(input, is_class, "a class must be from 0 to num_classes - 1")
    return (input[..., None] == counted(num_classes, input)).long()


class _CheckingVariance(torch.overrides.TorchFunctionMode):
    """The loss asks whether any variance is negative, which becomes a check of the data."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.any:
            return func(*args, **(kwargs or {}))
        self.negative = args[0]
        return False


@spells(F.gaussian_nll_loss)
def _gaussian_nll_loss(*args: Any, **kwargs: Any) -> Any:
    def check(own: list[Any], negative: Any) -> Any:
        current().check(negative.node, ValueError, "var has negative entry/entries")
        return own

    with _CheckingVariance() as mode:
        loss = torch.overrides.redispatch_function(F.gaussian_nll_loss, (), args, kwargs)  # type: ignore[no-untyped-call]
    return later(check, [loss], mode.negative)[0] if hasattr(mode, "negative") else loss


@spells(F.rrelu, torch.rrelu, aten.rrelu.default)
def _rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    **options: Any,
) -> Any:
    if training:
        return aten.rrelu_with_noise(input, torch.empty_like(input), lower, upper, True)
    require(lower <= upper, "rrelu's lower bound cannot be above its upper one")
    return F.leaky_relu(input, (lower + upper) / 2, options.get("inplace", False))


@rule(aten.embedding_renorm.default, in_backend=False)
def _embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Any:
    rows = weight[at := indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return weight.index_put(
        [at], torch.where(norms > max_norm, rows * max_norm / (norms + 1e-7), rows)
    )


def _fractional_max_pool(
    x: Tensor, kernel_size: Sequence[int], output_size: Sequence[int], samples: Tensor
) -> Any:
    """Each channel's windows start at its own pseudo-random places."""
    rank = len(kernel_size)
    images = x if x.dim() == rank + 2 else x[None]
    samples = samples[: images.shape[0]].flip(-1) if rank == 2 else samples[: images.shape[0]]
    places: Any = 0  # has an axis for each dimension's windows, and then one for each's taps
    for d, size in enumerate(images.shape[2:]):
        taps, count, sample = kernel_size[d], output_size[d], samples[..., d, None]
        require(count + taps - 1 <= size, "the kernel is too large for this output_size")
        steps = counted(count, x)
        stride = torch.full_like(sample, size - taps) / max(count - 1, 1)
        starts = ((steps + sample) * stride).long() - (sample * stride).long()
        starts = torch.where(steps == count - 1, size - taps, starts)
        lengths = [{d: count, rank + d: taps}.get(k, 1) for k in range(2 * rank)]
        places = places * size + (starts[..., None] + counted(taps, x)).view(
            *sample.shape[:2], *lengths
        )
    places, pixels = places.flatten(-rank), images.flatten(2)
    windows = pixels.gather(2, places.flatten(2)).view(places.shape)
    # The last NaN wins, or else the first maximum.
    last_nan = torch.where(windows.isnan(), places, -1).amax(-1)
    first = places.gather(-1, windows.argmax(-1, keepdim=True))[..., 0]
    indices = torch.where(last_nan < 0, first, last_nan)
    both = pixels.gather(2, indices.flatten(2)), indices
    return tuple(own.reshape(*x.shape[:-rank], *output_size) for own in both)


rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default, in_backend=False)(
    _fractional_max_pool
)


@rule(aten._upsample_bicubic2d_aa.default, in_backend=False)
def _antialiased_bicubic(
    x: Tensor, size: Sequence[int], aligned: bool, scales_h: Any = None, scales_w: Any = None
) -> Any:
    """Keys' cubic filter, as wide as four pixels of the coarser image."""
    require(x.is_floating_point(), "antialiased bicubic resizing takes floats here", TraceError)
    y = x.to(dtype := torch.promote_types(x.dtype, torch.float32))
    for new, factor in ((size[1], scales_w), (size[0], scales_h)):
        old, new = int(y.shape[-1]), int(new)
        ratio = 1 / factor if factor else old / new
        ratio = (old - 1) / max(new - 1, 1) * (new > 1) if aligned else ratio
        # There PyTorch copies the axis, and yet filters its gradient.
        is_consistent = old != new or ratio == 1 or old == 1
        require(is_consistent, "a factor other than 1 must change the size here", TraceError)
        if old == new:
            y = y.mT
            continue
        width, centres = max(ratio, 1), ratio * (counted(new, x).to(dtype)[:, None] + 0.5)
        at = (centres - 2 * width + 0.5).long().clamp(min=0) + counted(4 * math.ceil(width) + 1, x)
        is_read = at < (centres + 2 * width + 0.5).long().clamp(max=old)
        t = ((at - centres + 0.5) / width).abs().clamp(max=2)
        weights = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, 2 - ((t - 5) * t + 8) * t / 2)
        weights = weights * is_read / (weights * is_read).sum(1, keepdim=True)
        y = (torch.where(is_read, y[..., at.clamp(max=old - 1)], 0) * weights).sum(-1).mT
    return y.to(x.dtype).contiguous()


def _as_lengths(given: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(given, device=like.device).long().flatten()


@spells(F.ctc_loss, torch.ctc_loss, aten.ctc_loss.Tensor, aten.ctc_loss.IntList)
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: Any = "mean",
    zero_infinity: bool = False,
) -> Any:
    reduction = _REDUCTIONS[reduction] if isinstance(reduction, int) else reduction
    require(reduction in _REDUCTIONS, f"{reduction} is not a reduction", ValueError)
    x = log_probs if log_probs.dim() == 3 else log_probs[:, None]
    lengths, counts = map(partial(_as_lengths, like=x), (input_lengths, target_lengths))
    require(x.dim() == 3 and 0 <= blank < x.shape[2], "blank must be one of the classes")
    require(lengths.shape == counts.shape == x.shape[1:2], "there must be a length for each item")
    is_fit = (
        (lengths >= 0) & (lengths <= x.shape[0]) & (counts >= 0) & (counts <= targets.shape[-1])
    )
    if targets.dim() == 1:  # they are joined. One that is longer than the input has no alignment
        is_fit &= counts.sum() == targets.shape[0]
        width = torch.sym_min(targets.shape[0], x.shape[0] + 1)  # type: ignore[no-untyped-call]
        places = (counts.cumsum(0) - counts)[:, None] + counted(width, x)
        targets = torch.constant_pad_nd(targets, (0, 1))[places.clamp(0, targets.shape[0])]
    counts = checked(counts, is_fit, "the lengths do not suit log_probs and targets")
    loss = CTC(x, targets.long(), lengths, counts.clamp(0, targets.shape[1]), blank)
    loss = torch.where(loss == math.inf, 0, loss) if zero_infinity else loss
    if reduction == "mean":
        return (loss / counts.clamp(min=1)).mean()
    return loss.sum() if reduction == "sum" else loss.view(log_probs.shape[1:-1])
