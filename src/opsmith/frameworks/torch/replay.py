"""PyTorch's spelling of the views that a `jit` function returns."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import _functorch

from opsmith.frameworks.torch import tensors
from opsmith.frontend.tracing.replay import Replay
from opsmith.ir.operation import Op
from opsmith.ir.structural import Slice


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


class TorchReplay(Replay):
    def integer(self, x: torch.Tensor) -> int | None:
        """It has no one value under a tracer, or in a batch of different ones."""
        if not _functorch.is_functorch_wrapped_tensor(x):
            is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
            return None if is_captured or tensors.is_watched([x]) else int(x)
        while _functorch.is_functorch_wrapped_tensor(x):
            x = _functorch.get_unwrapped(x)
        with torch._C._DisableFuncTorch():
            values = set() if tensors.is_watched([x]) else set(x.reshape(-1).tolist())
        return int(values.pop()) if len(values) == 1 else None

    def described(self, step: Op) -> tuple[Any, ...] | None:
        is_flip = isinstance(step, Slice) and min(step.steps, default=1) < 0
        return None if is_flip else super().described(step)

    def sliced(self, x: torch.Tensor, starts: Any, steps: Any, shape: Any) -> torch.Tensor:
        """It asks nothing of a size, which may be symbolic."""
        ends = zip(starts, steps, shape, strict=True)
        return x[tuple(slice(start, start + n * step, step) for start, step, n in ends)]

    def permuted(self, x: torch.Tensor, order: list[int]) -> torch.Tensor:
        return x.permute(order)

    def broadcast(self, x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return x.expand(shape)

    def windowed(self, x: torch.Tensor, spans: Any, steps: Any, shape: Any) -> torch.Tensor:
        if 0 in shape:
            return x.reshape(-1)[:0].reshape(shape)
        rank = x.ndim
        for span, step, n in zip(spans, steps, shape, strict=True):
            for d in span:
                x = x.unfold(d, (n - 1) * step + 1, 1)[..., ::step]
                x = x if d == span[0] else x.diagonal(0, -2, -1)
        return x[(0,) * rank]

    def dense(self, x: torch.Tensor) -> torch.Tensor:
        return x.contiguous()

    def detached(self, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    def untracked(self, x: torch.Tensor) -> torch.Tensor:
        return x.detach() if tensors.adapter.is_plain([x]) else x  # which may have a tangent

    def indexed(self, x: torch.Tensor, pairs: Sequence[tuple[int, Any]]) -> torch.Tensor:
        for axis, index in reversed(pairs):
            at = index if isinstance(index, int) else self.integer(index)
            x = x.select(axis, at) if at is not None else x.movedim(axis, 0)[index[None].long()][0]
        return x

    def with_rule(self, base: torch.Tensor, own: torch.Tensor | None) -> Any:
        if own is None:  # nothing needs a gradient
            return base.view_as(base)
        if not tensors.adapter.is_plain([own]):
            return own  # forward mode would want a view's tangent to be a view
        return _WithGradientOf.apply(own, base.detach())  # type: ignore[no-untyped-call]

    def recording(self, has_gradient: bool) -> AbstractContextManager[Any]:
        return torch.set_grad_enabled(has_gradient)
