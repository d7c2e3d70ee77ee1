"""PyTorch's entries in the table of what a body may use, and how its tensors are compiled in.

Its modules, and any other Python of its own that is not listed, are traced like the user's.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from opsmith.errors import ArgumentError, TraceError, raise_again, separate_refusals
from opsmith.frameworks.torch import dispatch_keys, tensors
from opsmith.frameworks.torch import functions as autograd
from opsmith.frontend import registry
from opsmith.frontend.autodiff.markers import stop_gradient
from opsmith.frontend.capture import callables, calls, natives, stores, structures
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.rules import rule
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import (
    METHODS,
    Kind,
    classes,
    functions,
    instances,
    members,
    shortcuts,
)
from opsmith.frontend.tracing.callers import SharedDType
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, apply, has_values, lift, values_in

_FACTORIES = "zeros ones empty full arange".split()
_OTHER_FUNCTIONS = "broadcast_shapes meshgrid"
_QUERIES = """is_grad_enabled is_inference_mode_enabled get_default_dtype is_autocast_enabled
    get_autocast_dtype promote_types can_cast finfo iinfo device Generator"""
# These reach a tensor's memory or its place in autograd's graph, which a copy does not share.
OF_MEMORY = """data_ptr storage untyped_storage share_memory_ set_ resize_ resize_as_ backward
    register_hook retain_grad requires_grad_ __dlpack__ __reduce_ex__ __hash__ __sizeof__
    const_data_ptr module_load slice_inverse""".split()
_GENERATOR = Path.root(torch.default_generator, "PyTorch's generator")
_ANY_TENSOR = Path.root((torch.empty(0, device="cpu"),)).item(0, "a tensor")


def copy(tensor: torch.Tensor) -> torch.Tensor:
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        return (
            tensor.detach().clone().requires_grad_(tensor.requires_grad and torch.is_grad_enabled())
        )


def elements(tensor: torch.Tensor) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return tensors.adapter.to_array(tensor.detach())


def description(tensor: torch.Tensor) -> Any:
    return tensor.requires_grad, tensor.device


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_watched(things: Sequence[Any]) -> bool:
    """A transform such as vmap takes a real tensor beside its own, and a DTensor takes others."""
    others = [x for x in things if not tensors.is_sharded(x)]
    return tensors.is_watched(others, dispatch_keys.TRANSFORMED)


def _operand(x: Any) -> Any:
    return x.theirs if isinstance(x, SharedDType) else x


class _NoDraws(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
            if not any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
                raise refusal(
                    f"{name} draws random numbers, but a body runs once. Pass the draw in"
                )
        return operator(*args, **kwargs)


def _on_values(function: Any, args: Any, kwargs: dict[str, Any], writes: bool) -> Any:
    """One of PyTorch's Python functions may order its arguments unlike the operator of its name, or
    branch on the data. It is then traced like the user's."""
    try:
        with separate_refusals():
            return natives.run(function, args, kwargs, writes)
    except (ArgumentError, TraceError) as error:
        if type(function) is not FunctionType or error.is_eager:
            raise_again(error)
    return callables.python_function(function, args, kwargs)


def _makes_a_tensor(name: str, given: Any) -> None:
    """A tensor among NumPy's arrays would follow their rules. A `jit` function that was given no
    array is traced again as PyTorch's, once it has captured one of its tensors."""
    trace = current()
    if trace.ambient.framework != "numpy" or trace.promotion.name == "torch" or trace.elementwise:
        return
    if trace.procedure and not any(x.ndim for x in values_in(given)):
        with suppress(ArgumentError), separate_refusals():
            trace.reads.see(_ANY_TENSOR)
            return
    raise refusal(f"torch.{name} makes a tensor among NumPy's arrays; convert them before the call")


def _function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch hands a call with a traced value back to us, and runs any other now."""
    name, trace = natives.name_of(function), current()
    if name in OF_MEMORY and not trace.foreign:
        return natives.refused(function)
    if name == "is_contiguous" and args and (path := trace.reads.path_of(args[0])):
        if len(args) > 1 or kwargs:
            raise refusal("`is_contiguous` of a captured tensor takes no argument here")
        return trace.reads.fixed(path.apply(function))  # a copy has strides of its own
    args, kwargs = structures.with_leaves(natives.plain_arguments(args, kwargs), _operand)
    is_update = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")
    writes = is_update or not kwargs.keys().isdisjoint(("out", "inplace", "generator"))
    # A trace of PyTorch's shows any draw in its graph.
    if trace.foreign:
        return natives.run(function, args, kwargs, writes)
    if trace.procedure and not any(x.ndim for x in values_in((*args, *kwargs.values()))):
        _makes_a_tensor(name, ())
    if any(isinstance(x, Value) for x in structures.leaves((args, kwargs))):
        return _on_values(function, args, kwargs, writes)
    if state := trace.stores.twins.get(_GENERATOR):  # the body has seeded it
        with _disable_current_modes():
            result, state[:] = natives.run(function, args, kwargs, writes), [torch.get_rng_state()]
        return result
    with _disable_current_modes(), _NoDraws():  # type: ignore[no-untyped-call]
        return natives.run(function, args, kwargs, writes)


def _restore(state: list[torch.Tensor], generator: torch.Generator) -> None:
    generator.set_state(state[0])


def _seed(seed: Any) -> Any:
    """The draws are compiled in. Checking the guard leaves the generator as they would have."""
    trace = current()
    if trace.procedure:
        raise refusal("PyTorch's generator cannot be seeded here")
    stores.refuse_under_branch(trace, "seeds a generator")
    trace.effects.touch(_GENERATOR, _GENERATOR.name)
    with _disable_current_modes():
        state = [torch.default_generator.manual_seed(natives.fixed(seed)).get_state()]
    trace.stores.twins[_GENERATOR] = state
    trace.stores.replay(_GENERATOR.apply(partial(_restore, state)))


def _factory(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch does not hand one of these to its arguments."""
    trace, name = current(), function.__name__
    if trace.foreign or trace.elementwise or not trace.captures.policy.has_effects:
        return _function(function, args, kwargs)
    args, kwargs = natives.plain_arguments(args, kwargs)
    _makes_a_tensor(name, ())
    if name in _FACTORIES[:3] and args and not isinstance(args[0], Sequence):
        args = (args,)
    return registry.METHODS["torch"].call("zeros" if name == "empty" else name, args, kwargs)


def _as_tensor(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch does not hand these to a traced value, but reads it as a sequence."""
    args, kwargs = natives.plain_arguments(args, kwargs)
    if not has_values((*args, *kwargs.values())):
        return _function(function, args, kwargs)
    name, trace = function.__name__, current()
    options = dict(zip(("dtype", "device"), args[1:], strict=False)) | kwargs
    if not args or name == "from_numpy" or options.keys() - {"dtype", "device"}:
        raise refusal(f"on traced values, torch.{name} is not supported with these arguments")
    _makes_a_tensor(name, args)
    with trace.following(TORCH):
        x = lift(args[0])
        if name != "tensor" and x is args[0] and not x.weak:
            return registry.METHODS["torch"].call("to", (x,), options)
        numbers = [lift(own) for own in structures.leaves(args[0])]
        is_pythons = all(own.weak for own in numbers)
        dtype = options.get("dtype") or (trace.promotion.default(x.type) if is_pythons else x.type)
        result = apply("array", stop_gradient(x), dtype)
    result = registry.METHODS["torch"].call("to", (result,), options)
    return trace.foreign.converted([result], {})[0][0] if trace.foreign else result


def _operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of `torch.ops`. Another library's may do anything, unless PyTorch is only tracing it."""
    name = getattr(operator, "overloadpacket", operator)._qualified_op_name
    return (_function if name.startswith("aten::") or current().foreign else natives.refused)(
        operator, args, kwargs
    )


def _query(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return natives.pure(function, *structures.with_leaves((args, kwargs), _operand))


def _checkpoint(function: Any, *args: Any, use_reentrant: Any = None, **kwargs: Any) -> Any:
    """A backward pass computes again what it needs in any case."""
    return calls.call(function, *args, **kwargs)


def _size(*dims: Any) -> Any:
    own = natives.plain(dims[0]) if dims else ()
    return tuple(own) if any(isinstance(x, Value) for x in own) else torch.Size(own)


classes(Kind.ARRAY, torch.Tensor, subclasses=True)
classes(
    Kind.CONSTANT,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.finfo,
    torch.iinfo,
)
classes(Kind.CONTAINER, torch.Size)
classes(Kind.OURS, torch.SymInt, torch.SymFloat, torch.SymBool)
classes(Kind.FIXED, torch._ops.OpOverload, torch._ops.OpOverloadPacket, subclasses=True)
classes(
    Kind.MODE,
    *members(torch, "no_grad enable_grad set_grad_enabled inference_mode autocast"),
    subclasses=True,
)
classes(Kind.RANDOM, torch.Generator)
METHODS[torch.Tensor] = _function

for _module, _listed in torch.overrides.get_overridable_functions().items():
    functions(_function, *_listed * (_module is not torch.Tensor))
for _module in (torch._C._nn, torch._C._VariableFunctions):
    functions(_function, *(getattr(_module, x) for x in dir(_module) if not x.startswith("__")))
functions(_function, *members(torch, _OTHER_FUNCTIONS))
functions(_as_tensor, *members(torch, "tensor as_tensor asarray from_numpy"))
functions(_factory, *members(torch, _FACTORIES))
functions(_query, *members(torch, _QUERIES), torch.compiler.is_compiling)
functions(_query, *members(torch.jit, "is_tracing"))
functions(_query, *members(torch._C, "_get_tracing_state _log_api_usage_once"))
functions(
    rule(lambda *_: False),
    *members(
        torch.overrides, "has_torch_function has_torch_function_unary has_torch_function_variadic"
    ),
)
functions(natives.as_it_is, torch._check, *members(torch, "sym_max sym_min sym_int sym_float"))
# These would run fused operators that we lack, and hide their attention from us.
functions(callables.python_function, torch.nn.functional.multi_head_attention_forward)
functions(rule(lambda: False), torch.backends.mha.get_fastpath_enabled)
shortcuts(
    torch.nn.MultiheadAttention.forward, *members(torch.nn.functional, "_in_projection_packed")
)
functions(rule(_checkpoint), torch.utils.checkpoint.checkpoint)
functions(rule(_seed), torch.manual_seed)
functions(rule(_size), torch.Size)
functions(rule(autograd.apply), torch.autograd.Function.apply.__func__)  # type: ignore[attr-defined]
instances(_operator, torch._ops.OpOverload, torch._ops.OpOverloadPacket)
