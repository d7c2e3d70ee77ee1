"""The state of the caller's framework that can change a result. Each state has its own traces."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from opsmith.frontend.registry import TENSOR_FRAMEWORKS, is_loaded
from opsmith.ir.dtypes import FLOAT32, DType


class Ambient(NamedTuple):
    framework: str = "numpy"
    default_float: DType = FLOAT32
    grad_enabled: bool = True
    autocast: tuple[tuple[str, DType], ...] = ()  # for each kind of device that has it on
    tracked: tuple[int, ...] = ()  # the tensors that need a gradient
    is_guess: bool = False  # it is for no one call, so a call takes its own


def _loaded() -> Iterator[Any]:
    return map(sys.modules.get, filter(is_loaded, TENSOR_FRAMEWORKS))


def records_gradients() -> bool:
    """False inside a body's `no_grad`."""
    return all(module.is_grad_enabled() for module in _loaded())


def any_records_gradients() -> bool:
    """True inside a body's `enable_grad`, which turns on one framework's mode alone."""
    return any(module.is_grad_enabled() for module in _loaded())


@contextmanager
def restored(ambient: Ambient) -> Iterator[None]:
    """A body may be traced later than it was called, as it is for its gradient."""
    with ExitStack() as stack:
        for module in _loaded():
            stack.enter_context(module.set_grad_enabled(ambient.grad_enabled))
            for device in ("cpu", "cuda") if module.__name__ == "torch" else ():
                stack.callback(
                    module.set_autocast_enabled, device, module.is_autocast_enabled(device)
                )
                stack.callback(module.set_autocast_dtype, device, module.get_autocast_dtype(device))
                dtype = dict(ambient.autocast).get(device)
                module.set_autocast_enabled(device, dtype is not None)
                if dtype:
                    module.set_autocast_dtype(device, getattr(module, dtype.name))
        yield
