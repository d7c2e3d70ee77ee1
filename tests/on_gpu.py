"""Arrays on a GPU if PyTorch sees one, and else on the emulator."""

from contextlib import nullcontext

import emulator
import numpy as np
import pytest
import torch
from support import as_engine, kind, random_array

from opsmith.frontend.tracing.promotion import TORCH
from opsmith.ir.interpret import interpret

REAL = torch.cuda.is_available()
NEGATIVE_POWER = RuntimeError if REAL else ValueError  # PyTorch's error, or CuPy's
emulated = pytest.mark.skipif(REAL, reason="looks inside the emulator")
on_hardware = pytest.mark.skipif(not REAL, reason="needs a GPU")


def upload(x):
    """With the same strides, as far as they are positive."""
    if not isinstance(x, np.ndarray):
        return x
    base = x if x.base is None else x.base
    raw, start = (
        np.frombuffer(base.ravel("K").tobytes(), np.uint8),
        x.ctypes.data - base.ctypes.data,
    )
    if not REAL:
        return emulator.ndarray(
            np.ndarray(x.shape, x.dtype, emulator.asarray(raw)._array, start, x.strides)
        )
    memory = torch.tensor(np.append(raw, np.zeros(16 - raw.size % 16, np.uint8))).cuda()
    strides = [stride // x.itemsize for stride in x.strides]
    return memory.view(getattr(torch, x.dtype.name)).as_strided(
        x.shape, strides, start // x.itemsize
    )


def download(x):
    if not REAL:
        return x.get()
    name = str(x.dtype).removeprefix("torch.")
    return (x.float() if name == "bfloat16" else x).cpu().numpy().astype(name)


def results(operator, *args, **keywords):
    """Each result on the device, beside the interpreter's."""
    own = as_engine(operator).following(TORCH) if REAL else as_engine(operator)
    function = own.on_gpu
    keywords = {**own.definition.defaults, **keywords}
    graph = function.graph_for(list(args), keywords)
    wanted = interpret(graph, function.operands(list(args), keywords))
    got = operator(*map(upload, args), **keywords)
    return zip(map(download, got if isinstance(got, tuple) else (got,)), wanted, strict=True)


def assert_near(operator, *args, **keywords):
    for got, wanted in results(operator, *args, **keywords):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        tolerance = {2: 1e-2, 4: 2e-5, 8: 1e-11}[max(got.itemsize, 2)] * (kind(got.dtype) == "f")
        scale = np.abs(np.nan_to_num(wanted.astype("f8"), posinf=0, neginf=0)).max(initial=0)
        np.testing.assert_allclose(
            got.astype("f8"), wanted.astype("f8"), tolerance, tolerance * scale
        )


def array(*shape, dtype="float32"):
    return random_array(np.random.default_rng(sum(shape)), shape, dtype)


def tensor(*shape, dtype=torch.float32):
    """One that is on the GPU inside `natively`."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
    return values.cuda() if REAL else values


def natively(gpu):
    return nullcontext() if REAL else gpu.posing()


def launched(gpu, call):
    """What the emulator would have run."""
    gpu.launches.clear()
    gpu.runs_kernels = False
    try:
        call()
    finally:
        gpu.runs_kernels = True
    assert {launch.stream for launch in gpu.launches} <= {emulator.STREAM}
    return list(gpu.launches)


def blank(*shape, dtype="float32"):
    """An emulated array whose memory is never touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 256, np.uint8)
    return emulator.ndarray(raw[-raw.ctypes.data % 256 :][:size].view(dtype).reshape(shape))
