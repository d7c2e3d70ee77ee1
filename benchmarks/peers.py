"""Each library's ways to run a workload. The fastest way counts."""

import inspect
import math
import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from workloads import Workload

Ways = list[Callable[[], Any]]
HALVES = ("float16", "bfloat16")
SHARED = ("exp", "log", "sqrt", "sin", "cos", "asin", "tanh", "where", "sum", "mean", "max")


def namespace(module: Any, **others: Any) -> SimpleNamespace:
    found = {name: getattr(module, name) for name in SHARED if hasattr(module, name)}
    return SimpleNamespace(**{**found, **others})


def bind(formula: Callable[..., Any], m: Any) -> Callable[..., Any]:
    """The formula as a function of its arrays alone, with a code object of its own."""
    names = ", ".join(list(inspect.signature(formula).parameters)[1:])
    scope = {"formula": formula, "m": m}
    exec(f"def {formula.__name__}({names}): return formula(m, {names})", scope)
    return scope[formula.__name__]


def numpy_namespace() -> SimpleNamespace:
    from scipy.special import erf

    return namespace(
        np,
        erf=erf,
        rsqrt=lambda x: 1 / np.sqrt(x),
        sigmoid=lambda x: 1 / (1 + np.exp(-x)),
        relu=lambda x: np.maximum(x, 0),
    )


def with_opsmith(workload: Workload, arrays: list[np.ndarray], threads: int) -> Ways:
    import opsmith as ops
    from opsmith.backends.cpu import targets

    if "BENCHMARK_AVX2" in os.environ:
        targets.runnable = lambda: targets.X86[:2]
    decorate = ops.ufunc if workload.family == "elementwise" else ops.compile
    return [partial(decorate(bind(workload.formula, ops)), *arrays)]


def with_numpy(workload: Workload, arrays: list[np.ndarray], threads: int) -> Ways:
    return [partial(workload.formula, numpy_namespace(), *arrays)]


class Text:
    """Spells a formula out, for the libraries that take source. Shared terms get a name."""

    def __init__(self, text: str, lines: list[str] | None, number: str) -> None:
        self.lines, self.number, self.text = lines, number, text
        if lines is not None and not text.isidentifier():
            self.text = f"t{len(lines)}"
            lines.append(f"{self.text} = {text}")

    def apply(self, *others: Any, template: str) -> "Text":
        rest = (x.text if isinstance(x, Text) else self.number.format(x) for x in others)
        return Text(template.format(self.text, *rest), self.lines, self.number)


for _name, _symbol in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "gt": ">"}.items():
    setattr(Text, f"__{_name}__", lambda a, b, s=_symbol: a.apply(b, template=f"({{0}} {s} {{1}})"))
    setattr(
        Text, f"__r{_name}__", lambda a, b, s=_symbol: a.apply(b, template=f"({{1}} {s} {{0}})")
    )


def spelled(workload: Workload, templates: dict[str, str], lines: Any, number: str) -> tuple:
    names = list(inspect.signature(workload.formula).parameters)[1:]
    m = SimpleNamespace(**{k: partial(Text.apply, template=t) for k, t in templates.items()})
    return names, workload.formula(m, *(Text(name, lines, number) for name in names)).text


def with_numexpr(workload: Workload, arrays: list[np.ndarray], threads: int) -> Ways:
    import re

    import numexpr

    if workload.dtype not in ("float32", "float64"):
        return []
    templates = {name: name + "({0})" for name in ("exp", "log", "sqrt", "sin", "cos", "tanh")}
    templates |= {"asin": "arcsin({0})", "sigmoid": "(1 / (1 + exp(-{0})))"}
    templates |= {"relu": "where({0} > 0, {0}, <0.0>)"}
    try:
        names, text = spelled(workload, templates, None, "<{}>")
    except (AttributeError, TypeError):  # it has no erf, no reductions to speak of, and no matmul
        return []
    # A literal would make it compute in float64, so numbers go in as scalars of the right dtype.
    values = dict(zip(names, arrays, strict=True))
    for index, number in enumerate(set(re.findall("<(.*?)>", text))):
        text = text.replace(f"<{number}>", f"c{index}")
        values[f"c{index}"] = np.array(float(number), workload.dtype)
    signature = [(name, numexpr.necompiler.getType(value)) for name, value in values.items()]
    return [partial(numexpr.NumExpr(text, signature), *values.values(), ex_uses_vml=False)]


def numba_scalar_function(workload: Workload) -> Callable[..., Any]:
    unary = ("exp", "log", "sqrt", "sin", "cos", "asin", "tanh", "erf")
    templates = {name: f"math.{name}({{0}})" for name in unary}
    templates |= {"sigmoid": "T(1) / (T(1) + math.exp(-{0}))", "relu": "max({0}, T(0))"}
    templates |= {"where": "{1} if {0} else {2}"}
    lines: list[str] = []
    names, result = spelled(workload, templates, lines, "T({})")
    scope = {"math": math, "T": np.dtype(workload.dtype).type}
    exec(f"def f({', '.join(names)}): " + "; ".join([*lines, f"return {result}"]), scope)
    return scope["f"]


def with_numba(workload: Workload, arrays: list[np.ndarray], threads: int) -> Ways:
    import numba

    if workload.dtype in HALVES:  # it has neither
        return []
    if workload.family != "elementwise":
        import numba_loops

        loop = getattr(numba_loops, workload.formula.__name__, None)
        jit = numba.njit(fastmath=True, parallel=threads > 1, error_model="numpy")
        return [partial(jit(loop), *arrays)] if loop else []
    signature = f"{workload.dtype}({', '.join([workload.dtype] * len(arrays))})"
    function = numba_scalar_function(workload)
    return [
        partial(numba.vectorize([signature], target=target, fastmath=True)(function), *arrays)
        for target in (("cpu", "parallel") if threads > 1 else ("cpu",))
    ]


def torch_function(workload: Workload) -> Callable[..., Any]:
    import torch

    def over(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, axis, keepdims: function(x, dim=axis, keepdim=keepdims)

    extras = {name: getattr(torch, name) for name in ("erf", "rsqrt", "sigmoid", "relu")}
    folds = {"sum": over(torch.sum), "mean": over(torch.mean), "max": over(torch.amax)}
    return bind(workload.formula, namespace(torch, **extras, **folds))


def torch_ready_made(workload: Workload) -> list[Callable[..., Any]]:
    import torch
    import torch.nn.functional as F

    return {
        "add_alpha": [lambda x, y: torch.add(x, y, alpha=0.5)],
        "gelu_tanh": [lambda x: F.gelu(x, approximate="tanh")],
        "gelu_erf": [lambda x: F.gelu(x)],
        "swiglu": [lambda x, gate: F.silu(gate).mul_(x)],
        "scale_shift_relu": [lambda x, scale, shift: torch.addcmul(shift, x, scale).relu_()],
        "softmax": [lambda x: torch.softmax(x, -1)],
        "layer_norm": [lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias)],
        "squared_error": [lambda x, y: F.mse_loss(x, y, reduction="sum")],
        "rms_norm": [lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5)],
        "log_sum_exp": [lambda x: torch.logsumexp(x, -1, keepdim=True)],
        "softplus": [F.softplus],
        "dense_relu": [lambda x, w, b: torch.addmm(b, x, w).relu_()],
        "dense_gelu": [lambda x, w, b: F.gelu(torch.addmm(b, x, w))],
    }.get(workload.formula.__name__, [])


def with_torch(workload: Workload, arrays: list[np.ndarray], threads: int) -> Ways:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    functions = [torch_function(workload), *torch_ready_made(workload)]
    bits = (torch.from_numpy(array.view(f"i{array.itemsize}")) for array in arrays)
    tensors = [tensor.view(getattr(torch, workload.dtype)) for tensor in bits]
    return [partial(function, *tensors) for function in functions]


def with_inductor(workload: Workload, arrays: list[np.ndarray], threads: int) -> Ways:
    import torch

    torch.compiler.reset()
    formula, *_ = with_torch(workload, arrays, threads)
    return [partial(torch.compile(formula.func, dynamic=False, fullgraph=True), *formula.args)]


def with_jax(workload: Workload, arrays: list[np.ndarray], threads: int) -> Ways:
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    extras = {"erf": jax.lax.erf, "rsqrt": jax.lax.rsqrt}
    m = namespace(jax.numpy, sigmoid=jax.nn.sigmoid, relu=jax.nn.relu, **extras)

    # JAX has no strided arrays: it gets the same memory, and the view as part of its work.
    function = jax.jit(lambda *xs: workload.formula(m, *workload.views(xs)))
    held = [jax.device_put(x) for x in workload.memory()]
    return [lambda: function(*held).block_until_ready()]


LIBRARIES = {
    "opsmith": with_opsmith,
    "numpy": with_numpy,
    "numexpr": with_numexpr,
    "numba": with_numba,
    "torch": with_torch,
    "inductor": with_inductor,
    "jax": with_jax,
}
