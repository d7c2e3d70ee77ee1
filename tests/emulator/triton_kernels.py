"""Runs a kernel in Triton's interpreter, with the arguments that the launcher packed."""

import ctypes
import re
import runpy

import numpy as np
import scipy.special
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

NAMES = {"fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
OTHERS = {"mul_rn": np.multiply, "div_rn": np.divide, "sqrt_rn": np.sqrt, "erf": scipy.special.erf}
OTHERS["fma"] = lambda a, b, c: np.float64(a) * b + c

# Triton's own were defined for its compiler, before the interpreter was switched on.
FOLDS = {
    "max": lambda x, axis: tl.reduce(x, axis, tl.standard._elementwise_max),
    "sum": lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine),
}


class Libdevice:
    """The interpreter has none."""

    def __getattr__(self, name):
        def call(*args):
            data = (OTHERS.get(name) or getattr(np, name))(*(x.handle.data for x in args))
            widest = max(args, key=lambda x: x.handle.data.size)
            scalar = args[0].dtype
            kind = tl.block_type(scalar, list(data.shape)) if widest.type.is_block() else scalar
            return tl.tensor(
                TensorHandle(np.asarray(data, args[0].handle.data.dtype), scalar), kind
            )

        return call


def counted(*bounds, **hints):
    """Under NumPy 2.4 the interpreter cannot loop to a bound that is a tensor."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


def dtype_name(kind):
    letters = kind.lstrip("*").rstrip("0123456789")
    return NAMES[letters] + kind.lstrip("*")[len(letters) :]


def interpret(source, blocks, arguments, folder):
    values = []
    for index, (name, kind, factor) in enumerate(source.signature):
        own = np.dtype("uint64" if kind[0] == "*" else dtype_name(kind))
        value = np.frombuffer(ctypes.string_at(arguments[index], own.itemsize), own)[0].item()
        assert factor == 1 or value % factor == 0, (
            f"{name} is not the multiple that the code assumes"
        )
        if kind[0] == "*":
            memory = (ctypes.c_char * 8).from_address(value or id(kind))
            value = torch.frombuffer(memory, dtype=getattr(torch, dtype_name(kind)), count=1)
        elif kind.startswith("fp"):  # it would stay a Python float
            scalar = getattr(tl, own.name)
            value = tl.tensor(TensorHandle(np.array([value], own), scalar), scalar)
        values.append(value)
    assert not any(ctypes.c_void_p.from_address(arguments[len(values) + k]).value for k in range(2))
    path = folder / f"{hash(source) % 2**63}.py"
    text = source.text.replace("    tl.extra.cuda.gdc_wait()\n", "")
    path.write_text(re.sub(r"tl\.(range|max|sum)\(", r"\1(", text))
    with triton.knobs.runtime.scope(), np.errstate(all="ignore"):
        triton.knobs.runtime.interpret = True
        kernel = runpy.run_path(str(path))[source.name]
        kernel.fn.__globals__.update(libdevice=Libdevice(), range=counted, **FOLDS)
        kernel[(blocks,)](*values)
