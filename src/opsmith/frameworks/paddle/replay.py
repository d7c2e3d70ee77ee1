"""Paddle's spelling of the views that a `jit` function returns."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle

from opsmith.frameworks.paddle.tensors import adapter
from opsmith.frontend.tracing.replay import Replay


class PaddleReplay(Replay):
    def integer(self, x: Any) -> int | None:
        return int(x) if adapter.can_read(x) else None

    def broadcast(self, x: Any, shape: Sequence[int]) -> Any:
        return x.expand(list(shape))

    def part(self, x: Any, name: str) -> Any:
        return getattr(paddle, name)(x)

    def dense(self, x: Any) -> Any:
        return x.contiguous()

    def detached(self, x: Any) -> Any:
        return x.detach()

    def recording(self, has_gradient: bool) -> AbstractContextManager[Any]:
        return paddle.set_grad_enabled(has_gradient)
