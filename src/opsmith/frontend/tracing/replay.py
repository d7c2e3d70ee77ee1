"""Takes again, on the caller's own arrays, the views that a `jit` function hands to Python. They
then share whatever eager views would: memory, a version counter, a gradient and a class."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opsmith.frontend.registry import REPLAYS, TENSOR_FRAMEWORKS
from opsmith.frontend.tracing.lineage import How
from opsmith.ir.operation import Op
from opsmith.ir.structural import Reshape, Slice, View, Window


class Replay:
    """For NumPy's and CuPy's arrays. A framework overrides what it spells differently."""

    def integer(self, x: Any) -> int | None:
        """None if it has no one value now."""
        return int(x)

    def described(self, step: Op) -> tuple[Any, ...] | None:
        """A method's name and its other arguments. None for a step that it cannot take."""
        match step:
            case Slice(starts, steps, shape):
                return "sliced", starts, steps, shape
            case View(sources, shape):
                return "viewed", sources, shape
            case Window(spans, steps, shape):
                return ("windowed", spans, steps, shape) if hasattr(self, "windowed") else None
            case Reshape(shape):
                return "reshaped", shape
        return "part", step.name

    def sliced(self, x: Any, starts: Any, steps: Any, shape: Any) -> Any:
        def part(start: int, step: int, count: int) -> slice:
            stop = start + count * step
            return slice(start, None if stop < 0 else stop, step) if count else slice(0, 0)

        return x[(*map(part, starts, steps, shape), ...)]

    def viewed(self, x: Any, sources: Any, shape: Any) -> Any:
        kept = [d for d in sources if d is not None]
        x = self.permuted(x, [*kept, *(d for d in range(x.ndim) if d not in kept)])
        x = self.reshaped(x, [1 if d is None else n for d, n in zip(sources, shape, strict=True)])
        return x if tuple(x.shape) == tuple(shape) else self.broadcast(x, shape)

    def permuted(self, x: Any, order: list[int]) -> Any:
        return x.transpose(order)

    def reshaped(self, x: Any, shape: Sequence[int]) -> Any:
        return x.reshape(list(shape))

    def broadcast(self, x: Any, shape: Sequence[int]) -> Any:
        return np.broadcast_to(x, shape)

    def part(self, x: Any, name: str) -> Any:
        """The real or the imaginary one."""
        return getattr(x, name)

    def dense(self, x: Any) -> Any:
        return x if x.flags.c_contiguous else x.copy()

    def detached(self, x: Any) -> Any:
        return np.asarray(x) if isinstance(x, np.ndarray) else x

    def untracked(self, x: Any) -> Any:
        """For a result that autograd follows only because it does the call's others."""
        return self.detached(x)

    def indexed(self, x: Any, pairs: Sequence[tuple[int, Any]]) -> Any:
        for axis, index in reversed(pairs):
            x = x[(*[slice(None)] * axis, int(index), ...)]
        return x

    def with_rule(self, base: Any, own: Any) -> Any:
        """The memory of the first, with the gradient of the second."""
        return base

    def recording(self, has_gradient: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def derived(self, how: How, base: Any, by: Any, has_gradient: bool, own: Any = None) -> Any:
        with self.recording(has_gradient):
            match how:
                case How.STEP:
                    return getattr(self, by[0])(base, *by[1:])
                case How.CALL:
                    return by(base)
                case How.DENSE:
                    return self.dense(base)
                case How.DETACH if by is None or by:
                    return self.detached(base)
                case How.INDEX:
                    return self.indexed(base, by)
                case How.RULE:
                    return self.with_rule(base, own)
        return base


_FOR_ARRAYS = Replay()


def replay_for(framework: str) -> Replay:
    return REPLAYS[framework] if framework in TENSOR_FRAMEWORKS else _FOR_ARRAYS
