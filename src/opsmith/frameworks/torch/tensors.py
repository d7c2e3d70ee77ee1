"""Direct calls on PyTorch's tensors, and their gradients."""

import ctypes
import operator
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch._C._functorch import TransformType
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad

from opsmith import _core
from opsmith.backends.cuda.devices import Device, device_for
from opsmith.errors import ArgumentError
from opsmith.frameworks.adapter import Adapter, array_over, only_tensors, run_backward
from opsmith.frameworks.torch import batching, dispatch_keys, watching
from opsmith.frameworks.torch.gpu import TorchGpu
from opsmith.frontend.registry import TRACKERS
from opsmith.frontend.tracing.ambient import Ambient
from opsmith.frontend.tracing.promotion import Promotion, torch_rules
from opsmith.frontend.tracing.value import as_tuple
from opsmith.ir import dtypes
from opsmith.ir.dtypes import BFLOAT16
from opsmith.operators import observers
from opsmith.operators.engine.backward import forward_of
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.outputs import from_tuple

DTYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_READABLE = dispatch_keys.PLAIN | dispatch_keys.LAZY


def _has_tangents() -> bool:
    return forward_ad._current_level >= 0


# While any of these is true, no call is plain.
_MODES = torch._C._len_torch_dispatch_stack, torch._C._get_tracing_state, _has_tangents


def _autocast() -> tuple[Any, ...]:
    if not torch._C._is_any_autocast_enabled():
        return ()
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return tuple((device, dtypes.as_dtype(torch.get_autocast_dtype(device))) for device in devices)


@cache
def _rules(default: torch.dtype, *others: Any) -> Promotion:
    return torch_rules(Ambient("torch", dtypes.as_dtype(default), *others))


def is_watched(things: Sequence[Any], ignored_keys: int = 0) -> bool:
    """Whether something must see the call as one of PyTorch's operators."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()) or any(
        type(t) not in _PLAIN_TYPES or dispatch_keys.of(t) & ~(_READABLE | ignored_keys)
        for t in only_tensors(things)
    )


def is_sharded(thing: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(thing, getattr(module, "DTensor", ()))


def _dispatched(engine: GraphEngine, tensors: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if any(map(is_sharded, tensors)):
        from opsmith.frameworks.torch import sharded  # which not every build of PyTorch can load

        return sharded.run(engine, tensors, keywords)
    from opsmith.frameworks.torch import registration  # which builds on this module

    return registration.dispatch(engine, tensors, keywords)


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if saved is None else saved for saved, other in pairs]


def _backward(ctx: Any, grads: Sequence[Any]) -> Any:
    needed = ctx.needs_input_grad[2:]
    return None, None, *run_backward(ctx.engine, _saved(ctx), ctx.keywords, needed, grads)


def _is_shared_with_numpy(x: Any) -> bool:
    """For data, such as a buffer that is refilled for each batch. No version shows that write, and
    the backward pass reads inputs that eager code's would not."""
    is_data = type(x) is torch.Tensor and not x.requires_grad and x.is_cpu
    is_plain = is_data and not dispatch_keys.of(x) & ~dispatch_keys.PLAIN
    return is_plain and not x.untyped_storage().resizable() and _are_ordinary([x])


class AutogradCall(torch.autograd.Function):
    @staticmethod
    def forward(engine: GraphEngine, keywords: dict[str, Any], *tensors: Any) -> Any:
        if is_watched(tensors):
            return _dispatched(engine, tensors, keywords)
        return adapter.run_plain(engine, tensors, keywords, {})

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.engine, ctx.keywords, *tensors = inputs
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in tensors]
        copies = {id(x): x.clone() for x in tensors if _is_shared_with_numpy(x)}
        saved = [copies.get(id(x), x) if isinstance(x, torch.Tensor) else None for x in tensors]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _core.call_unwatched(_backward, (ctx, grads), {})

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> Any:
        tangents = {k: x for k, x in enumerate(given[2:]) if x is not None}
        forward = forward_of(ctx.engine, tuple(tangents))
        found = as_tuple(forward(*_saved(ctx), *tangents.values(), **ctx.keywords))
        return from_tuple([x if x.is_floating_point() or x.is_complex() else None for x in found])

    @staticmethod
    def vmap(
        info: Any, dims: tuple[Any, ...], engine: GraphEngine, keywords: Any, *tensors: Any
    ) -> Any:
        return batching.mapped(
            lambda op, xs, kw: op(*xs, **kw), engine, tensors, keywords, dims[2:], info.batch_size
        )


class PlainAutogradCall(torch.autograd.Function):
    """Outside every transform. With a `setup_context`, each call would inspect a signature."""

    @staticmethod
    def forward(ctx: Any, engine: GraphEngine, keywords: dict[str, Any], *tensors: Any) -> Any:
        AutogradCall.setup_context(ctx, (engine, keywords, *tensors), None)
        if (result := engine.try_call(tensors, keywords, False, None, True)) is not NotImplemented:
            return result
        return engine.call(list(tensors), keywords, {}, False, True)

    backward = staticmethod(AutogradCall.backward)


# `Function.apply` only adds what transforms need.
_apply_plainly = vars(torch._C._FunctionBase)["apply"].__get__(None, PlainAutogradCall)


def _are_ordinary(tensors: Sequence[Any]) -> bool:
    """A quick test that passes most plain tensors, and no others."""
    for x in tensors:
        if (keys := _core.dispatch_keys(x)) is None or keys & ~dispatch_keys.PLAIN:
            return False
    return not any(map(operator.call, (*_MODES, torch._C._are_functorch_transforms_active)))


def _tracked(engine: GraphEngine, tensors: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if observers.active or not (_are_ordinary(tensors) and torch.is_grad_enabled()):
        return NotImplemented
    if not (tracked := tuple([k for k, x in enumerate(tensors) if x.requires_grad])):
        return NotImplemented
    return _apply_plainly(engine.following(adapter.rules(tracked)), keywords, *tensors)


TRACKERS.update(dict.fromkeys(_PLAIN_TYPES, _tracked))


def _functionalized(theirs: Any, interpreter: Any, function: Any, *operands: Any) -> Any:
    """PyTorch functionalizes no autograd.Function, since one may write. Ours does not."""
    if function is not AutogradCall:
        return theirs(interpreter, function, *operands)
    level: Any = FunctorchFunctionalizeAPI(interpreter)
    unwrapped = level.unwrap_tensors(operands)
    with level.redispatch_to_next():
        results = AutogradCall.apply(*unwrapped)  # type: ignore[no-untyped-call]
    return level.wrap_tensors(results)


_RULES, _FUNCTIONALIZE = custom_function_call.functorch_table, TransformType.Functionalize
_RULES[_FUNCTIONALIZE] = partial(_functionalized, _RULES[_FUNCTIONALIZE])


class TorchAdapter(Adapter):
    name, gpu = "torch", TorchGpu()
    takes_no_gradient = True

    def check(self, tensor: torch.Tensor) -> str | None:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            kind = (
                "nested"
                if tensor.is_nested
                else "quantized"
                if tensor.is_quantized
                else tensor.layout
            )
            return f"only dense tensors are supported, not {kind} ones; try .to_dense()"
        if tensor.device.type not in ("cpu", "cuda", "meta"):
            return f"a tensor is on device {tensor.device}, but kernels run on CPUs and CUDA"
        return None

    def run(
        self,
        engine: GraphEngine,
        tensors: list[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
        may_decline: bool,
    ) -> Any:
        given = only_tensors((*tensors, *as_tuple(options.get("out"))))
        if len(devices := {str(t.device) for t in given if t.dim() or not t.is_cpu}) > 1:
            raise ArgumentError(
                f"{engine.definition.name}: the tensors are on different devices: "
                + ", ".join(sorted(devices))
            )
        with watching.paused():
            return super().run(engine, tensors, keywords, options, may_decline)

    def unrecorded(self) -> AbstractContextManager[None]:
        return watching.paused()

    def rules(self, tracked: tuple[int, ...]) -> Promotion:
        return _rules(torch.get_default_dtype(), torch.is_grad_enabled(), _autocast(), tracked)

    def rules_for(self, tensors: Sequence[Any]) -> Promotion:
        return self.rules(
            tuple([k for k, x in enumerate(tensors) if getattr(x, "requires_grad", 0)])
        )

    def needs_gradient(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad and torch.is_grad_enabled()

    def has_tangent(self, tensor: torch.Tensor) -> bool:
        return _has_tangents() and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]

    def is_leaf(self, tensor: torch.Tensor) -> bool:
        return (tensor if tensor._base is None else tensor._base).is_leaf

    def is_plain(self, tensors: Sequence[torch.Tensor]) -> bool:
        transformed = torch._C._are_functorch_transforms_active() or _has_tangents()
        return not (
            transformed
            or is_watched(tensors)
            or any(dispatch_keys.of(t) & dispatch_keys.LAZY for t in tensors)
        )

    def outgrows(self, engine: GraphEngine, tensors: list[Any], keywords: dict[str, Any]) -> bool:
        """A trace serves other calls too, so no transform may wrap the tensors that it makes."""
        if not torch._C._are_functorch_transforms_active():
            return engine.is_outgrown_by(tensors, keywords)
        with temporarily_clear_interpreter_stack():
            return engine.is_outgrown_by(tensors, keywords)

    def can_read(self, *tensors: torch.Tensor) -> bool:
        if any([x.is_cuda for x in tensors]) and torch.cuda.is_current_stream_capturing():
            return False
        return _are_ordinary(tensors) or self.is_plain(tensors)

    def why_not_plain(self, tensor: torch.Tensor) -> str:
        if (level := torch._C._functorch.peek_interpreter_stack()) is not None:
            return f"under torch.func.{level.key().name.lower()}"
        if _has_tangents():
            return "under forward-mode differentiation"
        if dispatch_keys.of(tensor) & dispatch_keys.LAZY:
            return "on a lazily conjugated, negated or zero tensor"
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta:
            return f"on a {'meta tensor' if tensor.is_meta else type(tensor).__name__}"
        return "under a dispatch mode or a tracer of PyTorch's"

    def is_resizable(self, out: torch.Tensor) -> bool:
        return bool(out.numel() == 0)

    def apply(self, engine: GraphEngine, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        is_ours = torch._C._are_functorch_transforms_active() or any(map(is_sharded, tensors))
        if is_watched(tensors) and not is_ours:
            return _dispatched(engine, tensors, keywords)
        return AutogradCall.apply(engine, keywords, *tensors)  # type: ignore[no-untyped-call]

    def run_plain(
        self,
        engine: GraphEngine,
        tensors: Sequence[Any],
        keywords: dict[str, Any],
        options: dict[str, Any],
    ) -> Any:
        if options.keys() <= {"out"}:
            result = engine.try_call(tuple(tensors), {**keywords, **options})
            if result is not NotImplemented:
                return result
        return super().run_plain(engine, tensors, keywords, options)

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda

    def resolved(self, tensor: torch.Tensor) -> torch.Tensor:
        if dispatch_keys.of(tensor) & dispatch_keys.LAZY:
            tensor = tensor.clone()
        if not dispatch_keys.holds_its_values(tensor):
            raise ArgumentError(
                "this needs a tensor's values in memory, but it is fake, or is wrapped by a "
                "subclass or a transform such as vmap. Only an operator's arguments may be"
            )
        return tensor

    def to_array(self, tensor: torch.Tensor) -> NDArray[Any]:
        tensor = self.resolved(tensor)
        tensor = tensor if tensor.is_cpu else tensor.cpu()
        return array_over(tensor, tensor.stride())

    def from_array(self, array: NDArray[Any]) -> torch.Tensor:
        if array.dtype == BFLOAT16.numpy:
            return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
        return torch.from_numpy(array)

    def view_of(self, owner: torch.Tensor, part: NDArray[Any]) -> torch.Tensor:
        start = (part.ctypes.data - owner.untyped_storage().data_ptr()) // part.itemsize
        return owner.as_strided(part.shape, [n // part.itemsize for n in part.strides], start)

    def assign(self, out: torch.Tensor, value: torch.Tensor) -> None:
        (out if out.shape == value.shape else out.resize_(value.shape)).copy_(value)

    def note_written(self, out: torch.Tensor) -> None:
        torch._C._increment_version((out,))


adapter = TorchAdapter()


def _addresses(*names: str) -> tuple[int, ...]:
    """Of functions in PyTorch's libraries. All are 0 if one is missing."""
    with suppress(AttributeError):
        library = ctypes.CDLL(torch._C.__file__)
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names)
    return (0,) * len(names)


def _circumstances(tracked: bytes, device: int) -> tuple[Promotion, Device | None]:
    """Of a call that the native core read. `tracked` has the tensors that need a gradient."""
    return adapter.rules(tuple(tracked)), device_for(adapter.gpu, device) if device >= 0 else None


def connect(exchange: Any, allocators: tuple[Any, Any], current_gpu: Any) -> None:
    """Lets the native core read and make tensors. The allocators are the CPU's and a GPU's."""
    _core.set_torch(
        exchange,
        _KEY_OFFSETS,
        dispatch_keys.PLAIN,
        *_PLAIN_TYPES,
        tuple(DTYPES.values()),
        *allocators,
        current_gpu,
        _MODES,
        (torch.is_grad_enabled, torch.get_default_dtype, torch._C._is_any_autocast_enabled),
        lambda: id(_rules(torch.float32, True, _autocast())),  # stands for autocast's settings
        adapter.note_written,
        _circumstances,
        _addresses("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"),
        *_addresses("torch_get_num_threads"),
    )


_quick: Any = torch._C._dynamo.guards
ALLOCATORS = _quick._empty_strided_cpu, _quick._empty_strided_cuda
CURRENT_GPU = getattr(torch._C, "_cuda_getDevice", None)
EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_KEY_OFFSETS = dispatch_keys.offsets()
if EXCHANGE and _KEY_OFFSETS:
    connect(EXCHANGE, ALLOCATORS, CURRENT_GPU)
