"""PyTorch's functions and methods on traced values, in any body."""

import operator
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils import _pytree as trees

from opsmith.errors import TraceError
from opsmith.frameworks.torch import autocast
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.frontend.array import writes
from opsmith.frontend.autodiff.markers import stop_gradient
from opsmith.frontend.registry import TRACERS
from opsmith.frontend.tracing.callers import SharedDType
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, handed_over, lift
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
    "relu6": lambda x: call("hardtanh", (x, 0, 6), {}),
    "logsigmoid": lambda x: -call("softplus", (-x, 1, 40), {}),
    "mish": lambda x: x * call("tanh", (call("softplus", (x,), {}),), {}),
}

# These have no operator of ours. PyTorch traces each call, as it would under framework="torch".
_COMPOSITES: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(F, name)
        for name in """pad interpolate group_norm instance_norm normalize cosine_similarity
        pairwise_distance adaptive_avg_pool2d adaptive_avg_pool3d""".split()
    },
    **{
        name: getattr(F, name)
        for kind, rank, suffix in product(("", "adaptive_"), "123", ("", "_with_indices"))
        for name in [f"{kind}max_pool{rank}d{suffix}"]
    },
    **{f"linalg_{name}": getattr(torch.linalg, name) for name in ("norm", "vector_norm")},
    "norm": torch.norm,
    "_weight_norm": torch._weight_norm,
}


def _needs_gradient(x: Value) -> bool:
    trace = current()
    if x.node not in trace.eager.tracked and trace.ambient.tracked and trace.ambient.grad_enabled:
        raise TraceError(located('only an argument knows `requires_grad`; use framework="torch"'))
    return trace.eager.tracked.get(x.node, False)


def _to(x: Value, *targets: Any, device: Any = None, dtype: Any = None) -> Any:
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


_MEMBERS: dict[str, Callable[[Value], Any]] = {
    "data": lambda x: handed_over(stop_gradient(x), x),
    "requires_grad": _needs_gradient,
    "device": _device,
    "is_cuda": lambda x: current().on_gpu,
}


def _own_name(name: str) -> str:
    name = name.removeprefix("special_").replace("log_sigmoid", "logsigmoid")
    return _SPELLINGS.get(name, name)


def _functional(name: str) -> str | None:
    """The name of what an in-place method stores."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    found = is_in_place and _operator(name[:-1])
    return name[:-1] if is_in_place and not (found and found.schemas[0].is_view) else None


def _operator(name: str) -> Any:
    """`as_strided` depends on strides, which a body does not know."""
    is_known = (own := f"aten::{name}") in aten() and not name.startswith("as_strided")
    return aten()[own] if is_known else None


def knows(name: str) -> bool:
    name = _functional(name) or name
    return (
        name in _METHODS
        or name in _CASTS
        or name == "norm"
        or _operator(_own_name(name)) is not None
    )


def member(x: Value, name: str) -> Any:
    """None for one that it lacks."""
    if foreign := current().foreign:
        return (
            getattr(foreign.converted([x], {})[0][0], name) if hasattr(torch.Tensor, name) else None
        )
    if name in _MEMBERS and current().ambient.framework == "torch":
        return _MEMBERS[name](x)
    return (lambda *args, **kwargs: call(name, (x, *args), kwargs, True)) if knows(name) else None


def _operand(x: Any) -> Any:
    if isinstance(x, SharedDType):
        return DTYPES[as_dtype(x)]
    return lift(x) if isinstance(x, torch.Tensor) else x


def _traced_by_torch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch needs an option's value, so the trace fixes a size that is given as one."""
    leaves, structure = trees.tree_flatten((args, kwargs))
    if any(isinstance(x, Value) and x.weak and not x.type.is_integer for x in leaves):
        raise TraceError(
            located(f"{function.__name__} needs fixed options; name them in `static=`")
        )
    leaves = [operator.index(x) if isinstance(x, Value) and x.weak else x for x in leaves]

    def body(*filled: Any) -> Any:
        args, kwargs = trees.tree_unflatten(filled, structure)
        return function(*args, **kwargs)

    body.__name__ = function.__name__
    return handed_over(TRACERS["torch"](body, leaves, {}))


def call(name: str, args: Sequence[Any], kwargs: dict[str, Any], method: bool = False) -> Any:
    """`torch.<name>`, `F.<name>` or `Tensor.<name>` on traced values."""
    if name.startswith("__") and name.endswith("__") and not knows(name):
        name = name[2:-2]
        if name[0] == "r" and knows(name[1:]):
            name, args = name[1:], args[::-1]
    if functional := _functional(name):
        return writes.overwrite(args[0], call(functional, args, kwargs, method))
    if kwargs.get("out") is not None:
        others = {k: x for k, x in kwargs.items() if k != "out"}
        return writes.overwrite(kwargs["out"], call(name, args, others, method))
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
    if name in _COMPOSITES and not current().elementwise:
        function = torch.Tensor.norm if method and name == "norm" else _COMPOSITES[name]
        return _traced_by_torch(function, *args, **kwargs)
    found = _METHODS.get(name) if method or name != "where" else None
    if (found := found or _operator(name)) is None:
        remedy = 'put that part in a function under ops.compile(framework="torch")'
        raise TraceError(located(f"torch's {name} is not supported here; {remedy}"))
    with current().following(TORCH):
        result = found(*args, **kwargs)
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


def viewed(tensor: torch.Tensor, steps: Sequence[Any]) -> torch.Tensor:
    for (name, others), (shape, starts) in steps:
        if name == "slice":
            ends = zip(starts, shape, others, strict=True)
            tensor = tensor[tuple(slice(start, start + n * step, step) for start, n, step in ends)]
        elif name == "view":
            kept = [d for d in others if d is not None]
            tensor = tensor.permute([*kept, *(d for d in range(tensor.ndim) if d not in kept)])
            tensor = tensor.view(
                [1 if d is None else n for d, n in zip(others, shape, strict=True)]
            )
            tensor = tensor.expand(shape)
        else:
            tensor = tensor.reshape(shape)
    return tensor
