"""Tells recordings of the operators that PyTorch itself runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _python_dispatch as dispatch

from opsmith.errors import OpsmithError
from opsmith.library.binding import Mismatch
from opsmith.library.library import aten
from opsmith.library.names import runner_named
from opsmith.operators.observers import Given, ObservedCall, Observer, Role


def described(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ObservedCall:
    name = ".".join(filter(None, (operator._schema.name, operator._schema.overload_name)))
    if runner := runner_named(aten(), name):
        with suppress(Mismatch, OpsmithError):
            call: ObservedCall = runner.observed(runner.binder.bind(args, kwargs, lenient=True))
            call.engine.graph_for(call.tensors, call.keywords)  # only what could be built
            return call
    values = (*args, *kwargs.values())
    items = (x for value in values for x in (value if isinstance(value, list) else [value]))
    tensors = [x for x in items if isinstance(x, torch.Tensor)]
    return ObservedCall(name, [Given("", Role.TENSOR, tensor) for tensor in tensors])


class _Watcher(dispatch.TorchDispatchMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator.namespace == "aten":
            training = torch._C._current_graph_task_id() != -1
            self._observer(replace(described(operator, args, kwargs or {}), training=training))
        return operator(*args, **(kwargs or {}))


def watching(observer: Observer) -> AbstractContextManager[Any]:
    """PyTorch shows only this thread's calls, and those of the backward passes that it starts."""
    return _Watcher(observer)


@contextmanager
def paused() -> Iterator[None]:
    """What one of our calls asks of PyTorch is no part of the model."""
    if not isinstance(dispatch._get_current_dispatch_mode(), _Watcher):
        yield
        return
    with dispatch._pop_mode_temporarily(), paused():
        yield
