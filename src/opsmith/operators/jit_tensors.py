"""A framework's tensors on their way into a procedure, and out of it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, Signal
from opsmith.frontend.capture.structures import leaves
from opsmith.frontend.promotion import NUMPY, Promotion
from opsmith.frontend.registry import ADAPTERS, TENSOR_FRAMEWORKS, framework_of


class NeedsGraph(Signal):
    """A tensor needs a gradient, or is not plain memory on the CPU. Its argument is the
    `graph_limit`."""


def framework_among(arguments: tuple[Any, ...]) -> str | None:
    return next((x for x in map(framework_of, leaves(arguments)) if x in TENSOR_FRAMEWORKS), None)


class Tensors:
    """One call's, as NumPy's arrays over the same memory."""

    def __init__(self, name: str, framework: str | None) -> None:
        self.name, self.framework = name, framework
        self._adapter: Any = framework and ADAPTERS[framework]
        self._pairs: dict[int, tuple[Any, Any]] = {}

    def rules(self) -> Promotion:
        return self._adapter.rules_for(()) if self.framework else NUMPY

    def unrecorded(self) -> AbstractContextManager[None]:
        return self._adapter.unrecorded() if self.framework else nullcontext()

    def array(self, thing: Any) -> Any:
        own = framework_of(thing)
        if not own and not isinstance(thing, np.ndarray):
            return thing
        if own and own not in TENSOR_FRAMEWORKS:
            raise NeedsGraph("cannot run on " + ("JAX's arrays" if own == "jax" else "a GPU"))
        if own != self.framework and (own or thing.ndim):
            both = f"{self.framework or 'numpy'} and {own or 'numpy'}"
            raise ArgumentError(f"{self.name}: cannot mix {both} arrays; convert one")
        if id(thing) not in self._pairs:
            array = np.asarray(thing) if type(thing) is np.memmap else thing
            self._pairs[id(thing)] = thing, self._viewed(thing) if own else array
        return self._pairs[id(thing)][1]

    def _viewed(self, tensor: Any) -> Any:
        adapter = self._adapter
        if problem := adapter.check(tensor):
            raise ArgumentError(f"{self.name}: {problem}")
        if adapter.is_on_gpu(tensor):
            raise NeedsGraph("cannot run on a GPU")
        if adapter.needs_gradient(tensor):
            raise NeedsGraph("has no gradient")
        if not adapter.is_plain([tensor]):
            raise NeedsGraph(f"cannot run {adapter.why_not_plain(tensor)}")
        return adapter.to_array(tensor)

    def note_written(self, thing: Any) -> None:
        if framework_of(thing):
            self._adapter.note_written(thing)

    def result(self, x: Any) -> Any:
        for tensor, array in self._pairs.values():
            if x is array:
                return tensor
        if not self.framework or not isinstance(x, np.ndarray | np.generic):
            return x
        is_fit = x.flags.writeable and min(x.strides, default=0) >= 0
        return self._adapter.from_array(x if is_fit else np.array(x))
