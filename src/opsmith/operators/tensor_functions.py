"""The functions of `ops` on whole tensors. Each works inside an operator and directly on arrays."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from opsmith import _core
from opsmith.errors import ArgumentError, own_errors
from opsmith.frontend.registry import framework_of
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.value import apply, has_values
from opsmith.operators.definition import define, with_parameters
from opsmith.operators.engine.function_engine import FunctionEngine

__all__ = [
    "all", "any", "argmax", "argmin", "broadcast_arrays", "broadcast_to", "concat",
    "count_nonzero", "cumsum", "cumulative_prod", "cumulative_sum", "expand_dims", "flip",
    "layer_norm", "log_softmax", "logsumexp", "matmul", "matrix_transpose", "max", "mean", "min",
    "moveaxis", "permute_dims", "prod", "reshape", "rms_norm", "softmax", "squeeze", "stack",
    "std", "sum", "take", "transpose", "unstack", "var", "vecdot",
]  # fmt: skip

TENSORS = ("x", "x1", "x2", "weight", "bias", "indices")
_MOST_PIECES = 32
COMPILED: list[str] = []  # the functions that are not views


@lru_cache(maxsize=256)
def engine_for(name: str, count: int) -> FunctionEngine:
    """Runs a traced function on `count` tensors. Its other arguments come as a static keyword."""

    def body(*tensors: Any, settings: tuple[tuple[str, Any], ...]) -> Any:
        args = (tensors,) if name in ("concat", "stack") else tensors
        return FUNCTIONS[name](*args, **dict(settings))

    return FunctionEngine(
        define(with_parameters(body, (f"x{k}" for k in range(count)), ["settings"]), name)
    )


def _public(name: str, direct: Callable[..., Any], summary: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with own_errors(name):
            traced = has_values(args) or has_values(kwargs.values())
            return apply(name, *args, **kwargs) if traced else direct(*args, **kwargs)

    def function(*args: Any, **kwargs: Any) -> Any:
        return _core.call_unwatched(run, args, kwargs)  # or `torch.compile` would trace it

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "opsmith", summary
    function.__wrapped__ = FUNCTIONS[name]  # type: ignore[attr-defined]
    return function


def _compiled(name: str, summary: str) -> Callable[..., Any]:
    COMPILED.append(name)
    signature = inspect.signature(FUNCTIONS[name])
    tensors = [parameter for parameter in signature.parameters if parameter in TENSORS]

    def direct(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        arrays = [given.pop(tensor, None) for tensor in tensors]
        settings = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in given.items())
        return engine_for(name, len(arrays))(*arrays, settings=settings, out=out)

    return _public(name, direct, summary)


def _joined(name: str, summary: str) -> Callable[..., Any]:
    COMPILED.append(name)

    def direct(arrays: Any, /, axis: int | None = 0) -> Any:
        arrays = list(arrays)
        if len(arrays) <= _MOST_PIECES:
            return engine_for(name, len(arrays) or 1)(*arrays, settings=(("axis", axis),))
        batches = (arrays[i : i + _MOST_PIECES] for i in range(0, len(arrays), _MOST_PIECES))
        return concat([direct(batch, axis) for batch in batches], axis)

    return _public(name, direct, summary)


def _view(name: str, direct: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """On an array, a view needs no kernel: it is NumPy's own."""
    on_arrays = direct or getattr(np, name)

    def run(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (framework := framework_of(x)) not in (None, "jax"):
            raise ArgumentError(f"{name}: outside an operator, use {framework}'s own view")
        return on_arrays(x, *args, **kwargs)

    return _public(name, run, f"`{name}` of the Array API. It copies nothing.")


sum = _compiled("sum", "The sum over `axis`, added in blocks and pairs in at least float32.")
prod = _compiled("prod", "The product over `axis`.")
mean = _compiled("mean", "The mean over `axis`.")
var = _compiled("var", "The variance over `axis`, in two passes.")
std = _compiled("std", "The standard deviation over `axis`, in two passes.")
min = _compiled("min", "The least element over `axis`, or NaN if there is one.")
max = _compiled("max", "The greatest element over `axis`, or NaN if there is one.")
argmin = _compiled("argmin", "The index of the first least element, or of the first NaN.")
argmax = _compiled("argmax", "The index of the first greatest element, or of the first NaN.")
any = _compiled("any", "Whether any element over `axis` is true.")
all = _compiled("all", "Whether every element over `axis` is true.")
count_nonzero = _compiled("count_nonzero", "How many elements over `axis` are true.")
cumulative_sum = cumsum = _compiled("cumulative_sum", "The running sum along `axis`.")
cumulative_prod = _compiled("cumulative_prod", "The running product along `axis`.")
softmax = _compiled("softmax", "exp(x) over its sum along `axis`, without overflow.")
log_softmax = _compiled("log_softmax", "The logarithm of softmax, without underflow.")
logsumexp = _compiled("logsumexp", "log(sum(exp(x))) over `axis`, without overflow.")
layer_norm = _compiled("layer_norm", "(x - mean) / sqrt(var + eps) * weight + bias, over `axis`.")
rms_norm = _compiled("rms_norm", "x / sqrt(mean(x * x) + eps) * weight, over `axis`.")
matmul = _compiled("matmul", "The matrix product, `x1 @ x2`.")
vecdot = _compiled("vecdot", "The dot products of the vectors along `axis`.")
take = _compiled("take", "The slices at `indices` along `axis`. One out of range is an error.")
concat = _joined("concat", "Joins tensors along an axis that they have.")
stack = _joined("stack", "Joins tensors along a new axis.")
reshape = _view("reshape")
permute_dims = transpose = _view("permute_dims")
matrix_transpose = _view("matrix_transpose")
moveaxis = _view("moveaxis")
expand_dims = _view("expand_dims", lambda x, /, axis=0: np.expand_dims(x, axis))
squeeze = _view("squeeze")
broadcast_to = _view("broadcast_to")
broadcast_arrays = _view("broadcast_arrays")
flip = _view("flip")
unstack = _view("unstack")
