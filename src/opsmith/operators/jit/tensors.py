"""A framework's tensors on their way into a procedure, and out of it."""

import copy
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from opsmith.backends.cuda.devices import Device, Memory, device_for
from opsmith.errors import ArgumentError
from opsmith.frontend.capture.structures import leaves
from opsmith.frontend.registry import ADAPTERS, TENSOR_FRAMEWORKS, framework_of, is_on_gpu
from opsmith.frontend.tracing.promotion import NUMPY, Promotion
from opsmith.ir.dtypes import as_dtype

_ELSEWHERE = "runs on a GPU only if all of its arrays are PyTorch's or CuPy's, and on that GPU"


class Tensors:
    """One call's, as NumPy's arrays over the same memory."""

    device: Device | None = None

    def __init__(self, name: str, framework: str | None) -> None:
        self.name, self.framework = name, framework
        self._adapter: Any = framework and ADAPTERS[framework]
        self._pairs: dict[int, tuple[Any, Any]] = {}
        # Set by a tensor that needs a gradient, or is not plain memory. The call then runs as a
        # graph, and this is its `graph_limit`.
        self.obstacle: str | None = None
        # With no array among the arguments, the first that the function captures decides.
        self.is_guess, self.better = False, list[Tensors]()

    def anew(self) -> "Tensors":
        """For another call with arrays of the same kind."""
        own = copy.copy(self)
        Tensors.__init__(own, self.name, self.framework)
        return own

    def rules(self) -> Promotion:
        return self._adapter.rules_for(()) if self.framework else NUMPY

    def unrecorded(self) -> AbstractContextManager[None]:
        return self._adapter.unrecorded() if self.framework else nullcontext()

    def array(self, thing: Any) -> Any:
        """From an obstacle on, it leaves things as they are."""
        if self.obstacle or not (framework_of(thing) or isinstance(thing, np.ndarray)):
            return thing
        if self.is_guess and (framework_of(thing) or thing.ndim):
            own, self.is_guess = tensors_among(self.name, (thing,)), False
            if (own.framework, own.device) != (self.framework, self.device):
                self.obstacle, self.better = "has other arrays", [own]
                return thing
        if id(thing) not in self._pairs:
            if obstacle := self._obstacle_in(thing):
                self.obstacle = obstacle
                return thing
            self._pairs[id(thing)] = thing, self._viewed(thing)
        return self._pairs[id(thing)][1]

    def example(self, thing: Any) -> Any:
        """For a trace, which goes on past an obstacle with zeros in place of each tensor."""
        found = self.array(thing)
        if framework_of(found):
            return np.zeros(tuple(found.shape), as_dtype(found.dtype).numpy)
        return found

    def _viewed(self, thing: Any) -> Any:
        if framework_of(thing):
            return self._adapter.to_array(thing)
        return np.asarray(thing) if type(thing) is np.memmap else thing

    def _obstacle_in(self, thing: Any) -> str | None:
        if (own := framework_of(thing)) and own not in TENSOR_FRAMEWORKS:
            return "cannot run on JAX's arrays" if own == "jax" else _ELSEWHERE
        if own != self.framework and (own or thing.ndim):
            both = f"{self.framework or 'numpy'} and {own or 'numpy'}"
            raise ArgumentError(
                f"{self.name}: cannot mix {both} arrays; convert one before the call"
            )
        return own and (self._why_not_plain(thing) or (_ELSEWHERE if is_on_gpu(thing) else None))

    def _why_not_plain(self, tensor: Any) -> str | None:
        adapter = self._adapter
        if problem := adapter.check(tensor):
            raise ArgumentError(f"{self.name}: {problem}")
        if adapter.needs_gradient(tensor):
            return "has no gradient"
        return None if adapter.is_plain([tensor]) else f"cannot run {adapter.why_not_plain(tensor)}"

    def note_written(self, thing: Any) -> None:
        if framework_of(thing):
            self._adapter.note_written(thing)

    def result(self, x: Any) -> Any:
        for tensor, array in self._pairs.values():
            if x is array:
                return tensor
        if not self.framework or not isinstance(x, np.ndarray | np.generic):
            return x
        is_forward = min(x.strides, default=0) >= 0
        if is_forward and x.size and (owner := self._owner(x)) is not None:
            return self._adapter.view_of(owner, x)
        return self._adapter.from_array(x if is_forward and x.flags.writeable else np.array(x))

    def _owner(self, view: Any) -> Any:
        """The caller's tensor that it lies in, if that has its dtype."""
        base = view.base
        while isinstance(base, np.ndarray):
            base = base.base
        owner = getattr(base, "owner", base)  # as `array_over` keeps it
        return owner if framework_of(owner) and as_dtype(owner.dtype).numpy == view.dtype else None


class GpuTensors(Tensors):
    """One call's on a GPU. NumPy's arrays only describe their memory, and nothing may read them."""

    device: Device

    def __init__(self, name: str, first: Any) -> None:
        super().__init__(name, framework_of(first))
        gpu = self._adapter.gpu if self.framework == "torch" else self._adapter
        self.device = device_for(gpu, gpu.device_of(first))

    def _obstacle_in(self, thing: Any) -> str | None:
        if self.device.gpu.device_of(thing) != self.device.index:
            return _ELSEWHERE
        return self._why_not_plain(thing) if self.framework == "torch" else None

    def _viewed(self, tensor: Any) -> Any:
        if self.framework == "torch":
            self._adapter.resolved(tensor)
        memory = self.device.describe(tensor)
        memory.check_alignment(self.name)
        interface = {
            "version": 3,
            "data": (memory.address or 256, False),  # an empty array may have no address
            "typestr": f"|V{memory.dtype.size}",
            "shape": memory.shape,
            "strides": memory.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(memory.dtype.numpy)

    def note_written(self, thing: Any) -> None:
        if self.framework == "torch":
            super().note_written(thing)

    def result(self, x: Any) -> Any:
        """A scalar that the host holds is NumPy's beside CuPy's arrays, and else a tensor."""
        if self.framework != "torch" or not isinstance(x, np.generic):
            return x
        owner = self.device.gpu.upload(
            np.frombuffer(x.tobytes(), np.uint8).copy(), self.device.index
        )
        return self.device.gpu.view(owner, 0, Memory(0, 0, (), (), as_dtype(x.dtype), None))


def tensors_among(name: str, arguments: tuple[Any, ...]) -> Tensors:
    found = [(own, x) for x in leaves(arguments) if (own := framework_of(x))]
    for own, x in found:
        if own in ("torch", "cupy") and is_on_gpu(x):
            return GpuTensors(name, x)
    return Tensors(name, next((own for own, _ in found if own in TENSOR_FRAMEWORKS), None))
