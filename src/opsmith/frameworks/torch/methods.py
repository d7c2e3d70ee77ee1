"""PyTorch's functions and methods on traced values, in any body."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch.utils import _pytree as trees

from opsmith.errors import (
    ArgumentError,
    InvalidValueError,
    TraceError,
    raise_again,
    separate_refusals,
)
from opsmith.frameworks.torch import autocast
from opsmith.frameworks.torch.known import OF_MEMORY
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.frontend.array import writes
from opsmith.frontend.autodiff.markers import stop_gradient
from opsmith.frontend.capture import state as capture
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.registry import SINGLE_CALLS
from opsmith.frontend.tracing import identity
from opsmith.frontend.tracing.callers import SharedDType
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.lineage import How
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.dtypes import as_dtype
from opsmith.library.library import aten

_SPELLINGS = {
    **{"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul"},
    **{"subtract": "sub", "negative": "neg", "clip": "clamp", "concat": "cat", "absolute": "abs"},
    **{"floordiv": "floor_divide", "mod": "remainder", "expit": "sigmoid", "swish": "silu"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
}
_CASTS |= {"bfloat16": "bfloat16", "bool": "bool"}
# These methods also take their sizes one by one.
_SHAPED = "view reshape expand permute flip repeat new_zeros new_ones new_empty".split()
_METHODS: dict[str, Callable[..., Any]] = {
    "to": lambda *args, **kwargs: _to(*args, **kwargs),
    "type_as": lambda x, other: x.astype(other.dtype),
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.size,
    "where": lambda x, condition, other: call("where", (condition, x, other), {}),
    "is_floating_point": lambda x: x.type.kind == "f",
    "is_complex": lambda x: x.type.kind == "c",
    "ndimension": lambda x: x.ndim,
    "nelement": lambda x: x.size,
    "element_size": lambda x: x.type.size,
    "allclose": lambda *args, **kwargs: _by_pytorch(torch.isclose, args, kwargs).all().item(),
    "equal": lambda x, other: x.shape == other.shape and (x == other).all().item(),
    "relu6": lambda x: call("hardtanh", (x, 0, 6), {}),
    "logsigmoid": lambda x: -call("softplus", (-x, 1, 40), {}),
    "mish": lambda x: x * call("tanh", (call("softplus", (x,), {}),), {}),
}


def _is_callers_tracked(x: Value) -> bool:
    """Under `no_grad`, only the caller's tensors and views of them can need a gradient."""
    reads = capture.current().reads

    def is_tracked(path: Path) -> bool:
        return bool(reads.fixed(path.attribute("requires_grad")))

    if not x.place:
        return False
    lineage, memory = x.place.lineage, x.place.memory
    if lineage and lineage.how is How.DETACH and lineage.by is None:
        return False
    if lineage and lineage.bases[0].placed().memory is memory:
        return _is_callers_tracked(lineage.bases[0])
    if path := (reads.origin(x) if reads.is_operand(x) else reads.owner(memory)):
        return is_tracked(path)
    may_be_callers = memory.doubts or (memory.buffer and memory.buffer.sources is not None)
    if may_be_callers and any(map(is_tracked, reads.operand_paths())):
        raise TraceError(located("`requires_grad` depends on which tensor this turns out to be"))
    return False


def _needs_gradient(x: Value) -> bool:
    trace = current()
    if trace.procedure:
        return _is_callers_tracked(x)
    if x.node not in trace.eager.tracked and trace.ambient.tracked and trace.ambient.grad_enabled:
        raise TraceError(located('only an argument knows `requires_grad`; use framework="torch"'))
    return trace.eager.tracked.get(x.node, False)


def _to(x: Value, *targets: Any, device: Any = None, dtype: Any = None, **options: Any) -> Any:
    if options.keys() - {"non_blocking"} or any(isinstance(own, bool) for own in targets):
        raise ArgumentError(located("`to` takes only a dtype and a device here"))
    for target in filter(lambda own: own is not None, (*targets, device, dtype)):
        if not isinstance(target, torch.device | str):
            x = x.astype(target.dtype if isinstance(target, Value) else target)
        elif torch.device(target) != _device(x):
            raise TraceError(located("a body cannot move a tensor to another device"))
    return x


def _device(x: Value) -> torch.device:
    if current().on_gpu:
        raise TraceError(located('one trace serves every GPU; for `device`, use framework="torch"'))
    return torch.device("cpu")


def _conjugated(x: Value) -> Value:
    """PyTorch's is a view, with a flag. Ours is computed, and so a write to either is refused
    where the other could see it."""
    if x.type.kind != "c":
        return x
    result: Value = handed_over(FUNCTIONS["conj"](x), x)
    return result.made(How.CALL, x, by=torch.conj)


_MEMBERS: dict[str, Callable[[Value], Any]] = {
    "data": lambda x: handed_over(stop_gradient(x), x).made(How.DETACH, x),
    "requires_grad": _needs_gradient,
    "device": _device,
    "is_cuda": lambda x: current().on_gpu,
    "is_cpu": lambda x: not current().on_gpu,
    "layout": lambda x: torch.strided,
    **dict.fromkeys(("is_sparse", "is_nested", "is_quantized", "is_meta"), lambda x: False),
    "H": lambda x: _conjugated(x.T),
    "mH": lambda x: _conjugated(x.mT),
}


def _own_name(name: str) -> str:
    name = name.removeprefix("special_").replace("log_sigmoid", "logsigmoid")
    return _SPELLINGS.get(name, name)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _functional(name: str) -> str | None:
    """The name of what an in-place method stores."""
    if not _is_in_place(name) or ((found := _operator(name[:-1])) and found.schemas[0].is_view):
        return None
    return name[:-1]


def _operator(name: str) -> Any:
    """`as_strided` depends on strides, which a body does not know."""
    is_known = (own := f"aten::{name}") in aten() and not name.startswith("as_strided")
    return aten()[own] if is_known else None


def knows(name: str) -> bool:
    """Whether it needs no trace of PyTorch's."""
    name = _own_name(_functional(name) or name)
    return name in _METHODS or name in _CASTS or _operator(name) is not None


def _is_method(name: str) -> bool:
    """NumPy's arrays get only those of `ops.aten`, as a body may ask what attributes they have."""
    is_theirs = name == "norm" or current().ambient.framework == "torch"
    is_theirs &= name not in (*OF_MEMORY, "numpy", "apply_", "map_", "map2_")
    return knows(name) or (is_theirs and callable(getattr(torch.Tensor, name, None)))


def member(x: Value, name: str) -> Any:
    """None for one that it lacks."""
    if foreign := current().foreign:
        return (
            getattr(foreign.converted([x], {})[0][0], name) if hasattr(torch.Tensor, name) else None
        )
    if name in _MEMBERS and current().ambient.framework == "torch":
        return _MEMBERS[name](x)
    if not _is_method(name):
        return None
    return lambda *args, **kwargs: call(name, (x, *args), kwargs, method=True)


def _operand(x: Any) -> Any:
    if isinstance(x, SharedDType):
        return DTYPES[as_dtype(x)]
    return lift(x) if isinstance(x, torch.Tensor) else x


def _by_pytorch(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = function.__name__.partition(".")[0]
    updates = (_is_in_place(name) or kwargs.get("inplace")) and args
    written = trees.tree_leaves(args[0] if updates else kwargs.get("out"))
    if any(isinstance(x, torch.Tensor) for x in written):  # lifting it would make a copy
        raise TraceError(located(f"{name} cannot update a captured tensor; update a copy"))
    return SINGLE_CALLS["torch"](function, *trees.tree_map(_operand, (args, kwargs)))


def call(
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    function: Any = None,
    method: bool = False,
) -> Any:
    """`torch.<name>`, `F.<name>` or `Tensor.<name>` on traced values. PyTorch traces the call if no
    operator of ours takes it."""
    return identity.settled(name, args, _call(name, args, kwargs, function, method))


def _call(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], function: Any, method: bool
) -> Any:
    function = function or getattr(torch.Tensor, name, None) or getattr(torch, name, None)
    if name.startswith("__") and name.endswith("__") and not knows(name):
        name = name[2:-2]
        if name[0] == "r" and knows(name[1:]):
            name, args = name[1:], args[::-1]
    if isinstance(kwargs.get("out"), Value):
        others = {k: x for k, x in kwargs.items() if k != "out"}
        return writes.overwrite(kwargs["out"], call(name, args, others, function, method))
    if name == "conj" and len(args) == 1 and isinstance(args[0], Value):
        return _conjugated(args[0])
    if not knows(name):
        return _by_pytorch(function, args, kwargs)
    if functional := _functional(name):
        return writes.overwrite(args[0], call(functional, args, kwargs, method=method))
    try:
        with separate_refusals():
            result = _by_operator(name, args, kwargs, method)
        is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        return tuple(result) if type(result) is list and not is_operator else result
    except (ArgumentError, InvalidValueError) as error:
        # A Python function's own source is tried next, which keeps its numbers as they are.
        if function and not (isinstance(error, ArgumentError) and type(function) is FunctionType):
            with suppress(Exception), separate_refusals():
                return _by_pytorch(function, args, kwargs)
        if function in (torch.rand, torch.randn):  # ours of that name take a seed
            problem = f"{name} draws random numbers, but a body runs once. Pass the draw in"
            raise TraceError(located(problem)) from None
        raise_again(error)


def _by_operator(name: str, args: Sequence[Any], kwargs: dict[str, Any], method: bool) -> Any:
    name = _own_name(name)
    in_place = kwargs.get("inplace") and name != "dropout"  # which here changes nothing
    kwargs = {k: v for k, v in kwargs.items() if k not in ("inplace", "_stacklevel")}
    given, kwargs = args, {k: _operand(x) for k, x in kwargs.items()}
    args = autocast.cast(name, list(map(_operand, args)))
    kwargs = dict(zip(kwargs, autocast.cast(name, list(kwargs.values())), strict=True))
    if name == "dropout":
        args, kwargs = [args[0], kwargs.get("p", 0.5), kwargs.get("training", True)], {}
    if name in _CASTS:
        return args[0].astype(_CASTS[name], copy=False)
    if name in _SHAPED and not isinstance(args[-1], Sequence):
        args = [args[0], tuple(args[1:])]
    found = (_METHODS.get(name) if method or name != "where" else None) or _operator(name)
    with current().following(TORCH):
        result = found(*args, **kwargs)
    if name == "dropout" and result.node is args[0].node:
        return given[0]
    if name in ("to", "type_as") and result.type == args[0].type:
        return args[0]
    result = handed_over(result) if name in _METHODS else result
    if in_place:
        return writes.updated_by(given[0], result)
    return (
        getattr(torch.return_types, name)(result)
        if name in ("min", "max", "sort", "topk") and isinstance(result, tuple)
        else result
    )
