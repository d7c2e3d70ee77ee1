"""How an operator runs on another framework's tensors."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from opsmith.backends.cuda.devices import Gpu
from opsmith.errors import ArgumentError, error_like
from opsmith.frontend.registry import ADAPTERS, framework_of
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.frontend.tracing.value import as_tuple
from opsmith.ir.dtypes import BOOL, as_dtype
from opsmith.operators import observers
from opsmith.operators.engine import on_gpu
from opsmith.operators.engine.backward import Unused, backward_of
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.outputs import from_tuple, write_outputs


def only_tensors(things: Iterable[Any]) -> list[Any]:
    return [thing for thing in things if framework_of(thing)]


def array_over(tensor: Any, strides: Sequence[int]) -> NDArray[Any]:
    """A NumPy view of a tensor's memory, which keeps the tensor alive."""
    dtype, shape = as_dtype(tensor.dtype), tuple(tensor.shape)
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if not tensor.data_ptr():
        raise ArgumentError("a tensor has no memory")
    interface = {
        **{"version": 3, "shape": shape, "typestr": f"|V{dtype.size}"},
        **{"data": (tensor.data_ptr(), False), "strides": tuple(s * dtype.size for s in strides)},
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(
        dtype.numpy
    )


def as_numpy(thing: Any) -> NDArray[Any]:
    """For code that takes only NumPy's arrays. PyTorch's own conversion reads a functionalized
    tensor from memory that it does not have."""
    if framework_of(thing) != "torch":
        return np.asarray(thing)
    adapter = cast(Adapter, ADAPTERS["torch"])
    if problem := adapter.check(thing):
        raise ArgumentError(problem)
    if adapter.needs_gradient(thing) or adapter.has_tangent(thing):
        raise error_like(RuntimeError, "this call gives no gradient, but a tensor needs one")
    return adapter.to_array(thing)


def run_backward(
    engine: GraphEngine,
    tensors: Sequence[Any],
    keywords: dict[str, Any],
    needed: Sequence[bool],
    grads: Sequence[Any],
) -> list[Any]:
    """A gradient, or None, for each tensor."""
    observers.notify_training(engine.definition.qualified_name)
    wanted = tuple(itertools.compress(itertools.count(), needed))
    given = only_tensors((*tensors, *grads))
    adapter = cast(Adapter, ADAPTERS[framework_of(given[0]) or ""])
    unused = Unused.ZEROS
    if engine.definition.omits_gradients and adapter.takes_no_gradient:
        unused = Unused.FLAGGED if adapter.can_read(*given) else Unused.MARKED
    backward = backward_of(engine, wanted, len(grads), unused=unused)
    found = as_tuple(backward(*tensors, *grads, **keywords))
    flags = found[len(wanted) :] or [True] * len(wanted)
    pairs = zip(wanted, found, flags, strict=False)
    used = {k: x for k, x, flag in pairs if as_dtype(x.dtype) is not BOOL and flag}
    return list(map(used.get, range(len(needed))))


class Adapter(ABC):
    name: str
    gpu: Gpu
    # Whether a backward pass may give None for a tensor that needs a gradient. Paddle crashes.
    takes_no_gradient = False

    @abstractmethod
    def check(self, tensor: Any) -> str | None:
        """What is wrong with a tensor, if anything."""

    @abstractmethod
    def rules_for(self, tensors: Sequence[Any]) -> Promotion:
        """Those of a call that is made now."""

    @abstractmethod
    def needs_gradient(self, tensor: Any) -> bool: ...

    @abstractmethod
    def is_plain(self, tensors: Sequence[Any]) -> bool:
        """Whether their memory is all that there is to them."""

    @abstractmethod
    def apply(self, engine: GraphEngine, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        """Runs the functional variant as a step that the framework sees."""

    @abstractmethod
    def to_array(self, tensor: Any) -> NDArray[Any]: ...

    @abstractmethod
    def from_array(self, array: NDArray[Any]) -> Any: ...

    @abstractmethod
    def view_of(self, owner: Any, part: NDArray[Any]) -> Any:
        """The framework's own view of a tensor, where this array lies in its memory."""

    @abstractmethod
    def assign(self, out: Any, value: Any) -> None: ...

    @abstractmethod
    def note_written(self, out: Any) -> None: ...

    def unrecorded(self) -> AbstractContextManager[None]:
        """Inside it, a recording does not watch the framework's own operators."""
        return nullcontext()

    def outgrows(self, engine: GraphEngine, tensors: list[Any], keywords: dict[str, Any]) -> bool:
        return engine.is_outgrown_by(tensors, keywords)

    def can_read(self, *tensors: Any) -> bool:
        """Whether Python may branch on their values now."""
        return self.is_plain(tensors)

    def has_tangent(self, tensor: Any) -> bool:
        return False

    def why_not_plain(self, tensor: Any) -> str:
        """As the end of "it cannot run"."""
        return f"under {self.name}'s tracer"

    def is_resizable(self, out: Any) -> bool:
        return False

    def _accepted(self, name: str, thing: Any) -> Any:
        if framework_of(thing) == self.name:
            if problem := self.check(thing):
                raise ArgumentError(f"{name}: {problem}")
        elif isinstance(thing, np.ndarray | np.generic) and not thing.ndim:
            return thing.item()
        elif hasattr(thing, "shape") and not isinstance(thing, type | np.dtype):
            other = framework_of(thing) or type(thing).__module__.partition(".")[0]
            raise ArgumentError(f"{name}: cannot mix {self.name} and {other} arrays; convert one")
        return thing

    def run(
        self,
        engine: GraphEngine,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
        may_decline: bool,
    ) -> Any:
        engine, name = engine.following(self.rules_for(tensors)), engine.definition.name
        outs = as_tuple(options["out"]) if options.get("out") is not None else ()
        if any(out is not None and framework_of(out) != self.name for out in outs):
            raise ArgumentError(f"{name}: with {self.name} tensors, an output must be one too")
        tensors = [self._accepted(name, tensor) for tensor in (*tensors, *outs)][: len(tensors)]
        keywords = {key: self._accepted(name, value) for key, value in keywords.items()}
        for key in (key for key, value in keywords.items() if framework_of(value)):
            if self.needs_gradient(keywords[key]) or self.has_tangent(keywords[key]):
                raise ArgumentError(f"{name}: keyword {key} gets no gradient; make it positional")
            if not self.is_on_gpu(keywords[key]):  # there, reading it would wait for the device
                keywords[key] = keywords[key].item()
            elif key in engine.definition.static:
                raise ArgumentError(f"{name}: keyword {key} is static, so it cannot be on a GPU")
        if may_decline and self.outgrows(engine, tensors, keywords):
            return NotImplemented
        given = only_tensors((*tensors, *outs, *keywords.values()))
        tracked = any(map(self.needs_gradient, given))
        if (
            not tracked
            and self.is_plain(given)
            and not any(map(self.is_resizable, only_tensors(outs)))
        ):
            return self.run_plain(engine, tensors, keywords, options)
        if others := options.keys() - {"out", "partial"}:
            raise ArgumentError(
                f"{name}: `{min(others)}` is only for tensors that need no gradient"
            )
        for out in only_tensors(outs) if tracked else ():
            if not any(out is tensor for tensor in tensors):
                raise error_like(
                    RuntimeError, f"{name}: `out=` gives no gradient, but a tensor needs one"
                )
            if self.needs_gradient(out) and self.is_leaf(out):
                raise error_like(
                    RuntimeError, f"{name}: cannot write to a leaf that needs a gradient"
                )
        # The backward pass reads what the call is about to write over.
        kept = [
            x.clone() if tracked and any(x is out for out in only_tensors(outs)) else x
            for x in tensors
        ]
        keywords = {k: x.clone() if tracked and framework_of(x) else x for k, x in keywords.items()}
        return write_outputs(
            name,
            engine.promotion,
            as_tuple(self.apply(engine, kept, keywords)),
            outs,
            options.get("partial", not outs),
            self.assign,
            lambda out: self.is_resizable(out) and not any(out is x for x in tensors),
        )

    @abstractmethod
    def is_on_gpu(self, tensor: Any) -> bool: ...

    def resolved(self, tensor: Any) -> Any:
        """A tensor whose memory holds its values."""
        return tensor

    def is_leaf(self, tensor: Any) -> bool:
        return bool(tensor.is_leaf)

    def run_plain(
        self,
        engine: GraphEngine,
        tensors: Sequence[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
    ) -> Any:
        outs = as_tuple(options.get("out"))
        if any(map(self.is_on_gpu, only_tensors((*tensors, *keywords.values(), *outs)))):
            ready = [self._for_gpu(x) if framework_of(x) else x for x in tensors]
            result = on_gpu.run(engine, self.gpu, ready, keywords, options)
        else:
            result = self._run_on_cpu(engine, tensors, keywords, options)
        for out in only_tensors(outs):
            self.note_written(out)
        return result

    def _for_gpu(self, tensor: Any) -> Any:
        return self.resolved(tensor) if self.is_on_gpu(tensor) else self.to_array(tensor)

    def _run_on_cpu(
        self,
        engine: GraphEngine,
        tensors: Sequence[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
    ) -> Any:
        def viewed(thing: Any) -> Any:
            if isinstance(thing, tuple):
                return tuple(map(viewed, thing))
            return self.to_array(thing) if framework_of(thing) else thing

        outs = as_tuple(options.get("out"))
        options = {key: viewed(value) for key, value in options.items()}
        results = as_tuple(engine.run(list(map(viewed, tensors)), keywords, options))
        given = dict(enumerate(outs))
        return from_tuple(
            [
                self.from_array(np.asarray(x)) if given.get(k) is None else given[k]
                for k, x in enumerate(results)
            ]
        )
