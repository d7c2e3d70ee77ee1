"""The calls that PyTorch makes of our built-in operators, as it runs its own samples."""

import collections
import contextlib
import functools
import itertools
import warnings
from typing import NamedTuple

import numpy as np
import torch
from support import as_array
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import TorchDispatchMode
from torch_samples import op_db

import opsmith as ops

FUNCTIONAL = {
    s.name.qualified: s for s in ops.aten.schemas if not any(a.writes for a in s.arguments)
}
POINTWISE = {
    entry.name
    for group in ops.aten._catalog.groups
    for entry in group.variants.values()
    if group.has_tag("pointwise")
}
# Their results are not a function of their arguments.
UNCOMPARED = ("rand", "native_dropout", "dropout", "empty", "new_empty")


class Call(NamedTuple):
    name: str
    args: tuple
    kwargs: dict
    wanted: list | None  # None if PyTorch refuses it

    def __str__(self):
        shown = trees.tree_map_only(np.ndarray, lambda x: f"{x.dtype}{list(x.shape)}", self[1:3])
        return f"{self.name}{shown}"

    def overload(self, library=ops.aten):
        return library[self.name if "." in self.name else f"{self.name}.default"]


def _plain(x):
    if isinstance(x, torch.Tensor):
        return as_array(x.detach().resolve_conj().resolve_neg()).copy()
    return np.dtype(str(x).removeprefix("torch.")) if isinstance(x, torch.dtype) else x


def _can_hold(x):
    if isinstance(x, torch.dtype):
        return str(x).removeprefix("torch.") in ("bool", "int32", "int64", "float32", "float64")
    return not isinstance(x, torch.Tensor) or (
        x.layout is torch.strided and x.is_cpu and x.numel() < 20_000
    )


class Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, name, args, kwargs):
        operator, _, overload = name.removeprefix("aten::").partition(".")
        if name not in FUNCTIONAL or name in POINTWISE or operator.startswith(UNCOMPARED):
            return
        if not all(map(_can_hold, trees.tree_leaves((args, kwargs)))):
            return
        if operator.startswith("as_strided"):
            args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        given = trees.tree_map(_plain, (args, kwargs))
        try:
            result = getattr(getattr(torch.ops.aten, operator), overload or "default")(
                *args, **kwargs
            )
            wanted = list(map(_plain, trees.tree_leaves(result, lambda x: x is None)))
        except (RuntimeError, IndexError, ValueError, TypeError):
            wanted = None
        self.calls.append(Call(name, *given, wanted))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, func._schema
        for name in (schema.name, f"{schema.name}_copy"):
            self.note(f"{name}.{schema.overload_name}".rstrip("."), args, kwargs)
        if schema.name == "aten::native_batch_norm" and args[3] is not None:
            self.note("aten::_native_batch_norm_legit_functional", args, kwargs)
            self.note("aten::_native_batch_norm_legit_no_training", args[:5] + args[6:], kwargs)
        with self:
            result = func.decompose(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result


def _run(info, sample):
    """Without autograd, so that operators that are made of others are seen whole, and with it."""
    with contextlib.suppress(Exception), torch.inference_mode():
        info.op(sample.input, *sample.args, **sample.kwargs)
    with contextlib.suppress(Exception):
        results = trees.tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
        if tracked := [x for x in results if getattr(x, "requires_grad", False)]:
            torch.autograd.backward(tracked, [torch.randn_like(x) for x in tracked])


def _is_wanted(info, names):
    """By the last part of its name, as far as that tells."""
    own = (info.aten_name or info.name).rpartition(".")[2].strip("_")
    return any(own in name for name in names) or any(
        word in info.name for word in ("conv", "pad", "pool", "interpolate", "fold", "grid_sample")
    )


def _others():
    """For the operators that no sample reaches by that name."""
    x = torch.randn(2, 4, 5)
    convolved = x, torch.randn(6, 2, 3), None, [2], [1], [1], False, [0], 2, False, False, True
    return [
        ("_convolution", (*convolved, True)),
        ("_convolution.deprecated", convolved),
        ("alias", (x,)),
        ("copy", (x, x[0].long())),
        ("copy", (x, x[1])),
        ("fill.Tensor", (x, x[0, 0, 0])),
        ("split.sizes", (x, [1, 3], 1)),
        ("view_as_real_copy", (x + 2j,)),
        ("zero", (x,)),
    ]


@functools.cache
def calls_by_name(most):
    """From up to `most` samples of each operator in each dtype, and from its samples of errors."""
    names = {name for name in FUNCTIONAL if name not in POINTWISE}
    torch.manual_seed(0)
    found = collections.defaultdict(dict)
    for info in (info for info in op_db if _is_wanted(info, names)):
        with warnings.catch_warnings(action="ignore"):
            samples = (
                [x.sample_input for x in info.error_inputs("cpu")] if info.error_inputs_func else []
            )
            for dtype in {torch.float32, torch.int64} & info.supported_dtypes("cpu"):
                tracked = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
                samples += itertools.islice(
                    info.sample_inputs("cpu", dtype, requires_grad=tracked), most
                )
            with Listener() as listener:
                for sample in samples:
                    _run(info, sample)
        for call in listener.calls:
            found[call.name].setdefault(str(call), call)
    listener = Listener()
    for name, args in _others():
        listener.note(f"aten::{name}", args, {})
    x = torch.ones(2, 2)
    listener.note("aten::scatter.value_reduce", (x, 0, x.long(), 3), {"reduce": "multiply"})
    for call in listener.calls:
        found[call.name].setdefault(str(call), call)
    return {name: list(calls.values()) for name, calls in found.items()}
