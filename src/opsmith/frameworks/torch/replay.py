"""Takes again, on PyTorch's own tensors, the views that a `jit` function returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _functorch

from opsmith.frameworks.torch import tensors
from opsmith.frontend.tracing.lineage import How
from opsmith.ir.operation import Op
from opsmith.ir.structural import Reshape, Slice, View, Window


def integer(tensor: torch.Tensor) -> int | None:
    """None if it has no one value now, as under a tracer, or in a batch of different ones."""
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        return None if is_captured or tensors.is_watched([tensor]) else int(tensor)
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C._DisableFuncTorch():
        values = set() if tensors.is_watched([tensor]) else set(tensor.reshape(-1).tolist())
    return int(values.pop()) if len(values) == 1 else None


def _sliced(x: torch.Tensor, starts: Any, steps: Any, shape: Any) -> torch.Tensor:
    ends = zip(starts, steps, shape, strict=True)
    return x[tuple(slice(start, start + n * step, step) for start, step, n in ends)]


def _viewed(x: torch.Tensor, sources: Any, shape: Any) -> torch.Tensor:
    kept = [d for d in sources if d is not None]
    x = x.permute([*kept, *(d for d in range(x.ndim) if d not in kept)])
    narrow = [1 if d is None else n for d, n in zip(sources, shape, strict=True)]
    return x.view(narrow).expand(shape)


def _windowed(x: torch.Tensor, spans: Any, steps: Any, shape: Any) -> torch.Tensor:
    if 0 in shape:
        return x.reshape(-1)[:0].reshape(shape)
    rank = x.ndim
    for span, step, n in zip(spans, steps, shape, strict=True):
        for d in span:
            x = x.unfold(d, (n - 1) * step + 1, 1)[..., ::step]
            x = x if d == span[0] else x.diagonal(0, -2, -1)
    return x[(0,) * rank]


def described(step: Op) -> tuple[Any, ...] | None:
    """A function and its other arguments. None for a step that is no view in PyTorch."""
    match step:
        case Slice(starts, steps, shape):
            return (_sliced, starts, steps, shape) if min(steps, default=1) > 0 else None
        case View(sources, shape):
            return _viewed, sources, shape
        case Window(spans, steps, shape):
            return _windowed, spans, steps, shape
        case Reshape(shape):
            return torch.reshape, shape
    return (getattr(torch, step.name),)  # the real or the imaginary part


def _indexed(x: torch.Tensor, pairs: Sequence[tuple[int, Any]]) -> torch.Tensor:
    for axis, index in reversed(pairs):
        at = index if isinstance(index, int) else integer(index)
        x = x.select(axis, at) if at is not None else x.movedim(axis, 0)[index[None].long()][0]
    return x


class _WithGradientOf(torch.autograd.Function):
    """The second tensor's memory, and the first's gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(own: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
        return shared.view_as(shared)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0], None


def derived(how: How, base: torch.Tensor, by: Any, has_gradient: bool, own: Any) -> Any:
    with torch.set_grad_enabled(has_gradient):
        match how:
            case How.STEP:
                return by[0](base, *by[1:])
            case How.CALL:
                return by(base)
            case How.DETACH:
                return base.detach()
            case How.INDEX:
                return _indexed(base, by)
            case How.RULE if not tensors.adapter.is_plain([own]):
                return own  # forward mode would want a view's tangent to be a view
            case How.RULE:
                return _WithGradientOf.apply(own, base.detach())  # type: ignore[no-untyped-call]
    return base
