"""Calls on a GPU: the native path, errors, PyTorch's backend and built libraries."""

import ctypes
import sys

import emulator
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from on_gpu import (
    NEGATIVE_POWER,
    REAL,
    array,
    blank,
    download,
    emulated,
    launched,
    natively,
    on_hardware,
    tensor,
    upload,
)
from support import refused, run_python
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import opsmith as ops
from opsmith.cli.build import build
from opsmith.frameworks.torch.dynamo import compile_module
from opsmith.frameworks.torch.regions import Partition, Region

close = torch.testing.assert_close


def python_calls(call):
    """The Python functions that it runs."""
    seen = []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return set(seen) - {"<lambda>", "_has_tangents"}


def test_no_python_runs_between_a_call_and_its_launch(gpu):
    gate = ops.ufunc(lambda x, y, *, beta=1.0: x * ops.sigmoid(beta * y))
    norm = ops.compile(lambda x, w: ops.softmax(x * w).sum(0))
    x, w = tensor(6, 40), tensor(40)
    with natively(gpu):
        close(gate(x, w, beta=0.5), x * torch.sigmoid(0.5 * w))
        close(norm(x, w), (x * w).softmax(-1).sum(0))
        close(gate(x[:5, :8], w[:8], out=torch.empty_like(x[:5, :8])), x[:5, :8] * w[:8].sigmoid())
        with emulator.silent(gpu):
            assert python_calls(lambda: (gate(x, w, beta=2.0), norm(x, w))) == set()
    assert REAL or gpu.launches[-1].stream == emulator.STREAM


def test_results_keep_the_order_of_memory(gpu):
    x, gain = tensor(2, 5, 6, 8).permute(0, 3, 1, 2), tensor(8, 1, 1)
    bodies = [
        lambda x, w: torch.relu(x * w),
        lambda x, w: (x * w).contiguous() + 1,
        lambda x, w: torch.softmax(x, -1),
    ]
    with natively(gpu):
        for body in bodies:
            for framework in (None, "torch"):
                got = ops.compile(body, framework=framework)(x, gain)
                close(got, body(x, gain), check_stride=True)
        close(ops.multiply(x, gain), x * gain, check_stride=True)
    turned = array(8, 3, 4).transpose(1, 2, 0)
    got = ops.exp(upload(turned))
    assert (got.stride() if REAL else tuple(s // 4 for s in got.strides)) == (4, 1, 12)
    np.testing.assert_allclose(download(got), np.exp(turned), 1e-6)


def test_a_keyword_may_be_on_the_gpu(gpu):
    step = ops.ufunc(lambda p, *, rate, on: p - rate**2 * on * p)
    p, rate = tensor(9, dtype=torch.float16), tensor(dtype=torch.float64)
    with natively(gpu):
        for on in (rate > -9, (rate * 0 + 3).int()):
            close(
                step(p, rate=rate, on=on),
                p - rate.item() ** 2 * on.item() * p,
                rtol=4e-3,
                atol=4e-3,
            )
    x = array(5)
    got = download(step(upload(x), rate=upload(np.array(0.5, "f4")), on=1))
    np.testing.assert_allclose(got, 0.75 * x, 1e-6)


def test_an_error_in_the_data_leaves_the_context_working(gpu):
    table, powers = upload(array(4, 8)), upload(np.array([2, -1]))
    lookup = ops.compile(lambda table, at, k: (table[at].sum(0), at**k))
    good = upload(np.array([3, -4]))
    refused(IndexError, "out of bounds", lambda: lookup(table, upload(np.array([1, 4])), 1))
    if not REAL:  # PyTorch gives 0
        refused(ValueError, "negative integer powers", lambda: lookup(table, good, powers))
    refused(NEGATIVE_POWER, "negative integer powers", lambda: lookup(table, good, -1))
    assert download(lookup(table, good, 2)[1]).tolist() == [9, 16]


def test_a_refused_call_writes_nothing(gpu):
    function = ops.compile(lambda x, k: (x @ x, x[0].astype("int32") ** k))
    outs = upload(np.zeros((4, 4), "f4")), upload(np.zeros(4, "i4"))
    refused(NEGATIVE_POWER, "negative", lambda: function(upload(array(4, 4)), -1, out=outs))
    assert not download(outs[0]).any()


@emulated
def test_only_a_call_with_checks_waits_and_in_a_graph_it_traps(gpu):
    waits, bad = gpu.counter("waits"), upload(np.array([5]))
    before = waits.value
    launched(gpu, lambda: ops.compile(lambda x: ops.softmax(x @ x))(blank(512, 512)))
    assert waits.value == before
    gpu.counter("capturing").value = 1
    try:
        refused(RuntimeError, "cuLaunchKernelEx: unspecified", lambda: ops.take(bad, bad))
    finally:
        gpu.counter("capturing").value = 0
    assert (waits.value, gpu.counter("depth").value) == (before, 0)


@emulated
def test_the_launch_plan(gpu):
    def plan(operator, *arrays):
        return [launch[:4] for launch in launched(gpu, lambda: operator(*arrays))]

    huge = emulator.ndarray(np.broadcast_to(emulator.aligned((), "f4"), 1 << 33))
    assert plan(ops.exp, blank(1 << 20)) == [("flat_4", 512, 256, 0)]
    assert plan(ops.softmax, blank(4096, 1024)) == [("resident_4", 2048, 128, 0)]
    assert plan(ops.softmax, blank(256, 32768)) == [("streamed_4", 256, 512, 128 << 10)]
    assert plan(ops.sum, blank(1 << 24)) == [
        ("streamed_4", 1024, 256, 0),
        ("streamed_4", 1, 256, 0),
    ]
    assert plan(ops.sum, huge)[0][0] == "streamed_4_wide"
    assert plan(ops.cumulative_sum, blank(1 << 24)) == [("streamed_4", 4096, 256, 0)]
    product = ops.compile(lambda a, b: a @ b + 0.125)
    few = plan(product, blank(16, 14336, dtype="f2"), blank(14336, 4096, dtype="f2"))
    assert len(few) == 2 and few[0][1] >= 132


def test_the_backend_cuts_regions_by_device():
    def model(x, w, image, kernel, scale):
        y = F.gelu(x @ w) * (scale.exp() + 1)
        options = None, [1], [0], [1], False, [0], 1
        return y.cpu() + 1, torch.convolution(image, kernel, *options).relu()

    with FakeTensorMode():
        shapes = (4, 8), (8, 8), (1, 2, 9), (2, 2, 3)
        args = *(torch.empty(shape, device="cuda") for shape in shapes), torch.empty(())
        graph = make_fx(model)(*args).graph
    steps = list(Partition(graph).steps())
    regions = [[node.name for node in step.nodes] for step in steps if isinstance(step, Region)]
    assert regions == [["exp", "add"], ["mm", "gelu", "mul"], ["add_1"], ["relu"]]


@on_hardware
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backend_trains(dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(50, 64),
        torch.nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True),
        torch.nn.Conv1d(24, 8, 3),
        torch.nn.RMSNorm(62),
        torch.nn.LogSoftmax(-1),
    ).to("cuda", dtype)
    compiled = torch.compile(model, backend=compile_module)
    for batch in (3, 5):
        ids = torch.randint(50, (batch, 24), device="cuda")
        found = []
        for f in (compiled, model):
            y = f(ids)
            found.append((y, *torch.autograd.grad(y.float().square().mean(), model.parameters())))
        scale = max(x.float().norm() for x in found[1][1:])
        for ours, theirs in zip(*found, strict=True):
            error = (ours - theirs).float().norm() / max(theirs.float().norm(), scale / 10)
            assert error < (1e-3 if dtype is torch.float32 else 5e-2)
    report = ops.torch.explain(model, ids)
    assert report.fused and all(any(n in x for x in report.left) for n in ("conv", "attention"))


@on_hardware
def test_streams_graphs_and_autograd():
    function = ops.compile(lambda x, w: ops.softmax(ops.gelu(x @ w)) * x.sum())
    x, w = (torch.randn(256, 256, device="cuda", requires_grad=True) for _ in range(2))
    wanted = torch.nn.functional.gelu(x @ w).softmax(-1) * x.sum()
    grads = (torch.autograd.grad(y.square().sum(), (x, w)) for y in (function(x, w), wanted))
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = function(x, w)
    graph.replay()
    torch.testing.assert_close(captured, wanted, rtol=1e-3, atol=1e-3)


@on_hardware
def test_a_constant_stays_out_of_a_graphs_pool():
    weights = ops.constant(np.linspace(0, 1, 64, dtype="f4"))
    ops.torch.register(ops.compile(lambda x: x * weights, name="pooled::scale"))
    function = torch.compile(lambda x: torch.ops.pooled.scale(x) + 1, mode="reduce-overhead")
    for rows in (3, 3, 3, 3):
        x = tensor(rows, 64)
        close(function(x), x * torch.linspace(0, 1, 64, device="cuda") + 1)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim", "dtype")),
        *((name, ctypes.c_void_p) for name in ("shape", "strides", "byte_offset")),
    )


def described(x, device_type=2):
    shape = (ctypes.c_int64 * x.ndim)(*x.shape)
    address = x.data_ptr() if REAL else x.data.ptr
    tensor = DLTensor(
        address,
        device_type,
        0,
        x.ndim,
        0x12002 if "float" in str(x.dtype) else 0x14000,
        ctypes.addressof(shape),
    )
    tensor.held = x, shape
    return ctypes.pointer(tensor)


@pytest.mark.slow
def test_a_built_library(gpu, tmp_path):
    (tmp_path / "m.py").write_text("""\
import numpy as np, opsmith as ops
W = np.linspace(-1, 1, 128, dtype="f4").reshape(8, 16)

@ops.ufunc(dtypes="float32")
def gate(x, y, *, beta=1.0):
    return x * ops.sigmoid(beta * beta * y)

@ops.compile
def dense(x: ops.Tensor([ops.DimVar("N"), 8], "float32")):
    return ops.tanh(x @ W).sum(0)

Rows = ops.Tensor([ops.DimVar("N"), ops.DimVar("M")], "float32")

@ops.compile
def picked(x: Rows, at: ops.Tensor([ops.DimVar("K")], "int64")):
    return ops.softmax(x[at]).cumsum(1).T + 0
""")
    target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if REAL else "cuda-sm_90"
    build(tmp_path / "dist", [tmp_path / "m.py"], name="g", target=target)
    library = ctypes.CDLL(tmp_path / "dist/libg.so")
    library.g_last_error.restype = ctypes.c_char_p
    context = (ctypes.c_void_p * 6)(*[None] * 5, None if REAL else emulator.STREAM)
    x, beta = array(1100, 8), ctypes.c_double(0.5)
    given, out, sums = upload(x), upload(x * 0), upload(np.zeros(16, "f4"))
    assert (
        library.g_gate_out(context, described(given), described(given[0]), beta, described(out))
        == 0
    )
    np.testing.assert_allclose(download(out), x / (1 + np.exp(-0.25 * x[0])), 1e-5)

    size = ctypes.c_size_t()
    wanted = np.tanh(x @ np.linspace(-1, 1, 128).reshape(8, 16)).sum(0)
    assert library.g_dense_infer(None, described(given), None, ctypes.byref(size)) == 0
    workspace = upload(np.zeros(size.value, "u1"))
    for own in (None, described(workspace).contents.data):
        context[0], context[1] = own, size.value
        assert library.g_dense_out(context, described(given), described(sums)) == 0
        np.testing.assert_allclose(download(sums), wanted, atol=1e-3)
    assert REAL or (gpu.counter("allocations").value, gpu.launches[-1].stream) == (
        0,
        emulator.STREAM,
    )
    context[1] = 64
    assert library.g_dense_out(context, described(given), described(sums)) == 5
    assert library.g_dense_out(None, described(given, 1), described(sums)) == 1
    assert b"not on a CUDA device" in library.g_last_error()
    assert library.g_dense_out(None, described(given, 13), described(sums)) == 0  # managed
    shifted = described(given)
    shifted.contents.byte_offset = 2
    assert library.g_dense_out(None, shifted, described(sums)) == 1
    assert b"not aligned" in library.g_last_error()

    for width in (64, 37, 9000):
        table, at = array(3, width), np.arange(20 if width < 100 else 2) % 3
        out = upload(np.zeros((width, len(at)), "f4"))
        tensors = [described(x) for x in (upload(table), upload(at), out, upload(at + 2))]
        assert library.g_picked_out(None, *tensors[:3]) == 0
        wanted = torch.tensor(table[at]).softmax(1).cumsum(1).T
        np.testing.assert_allclose(download(out), wanted, 1e-4)
    assert library.g_picked_out(None, tensors[0], tensors[3], tensors[2]) != 0
    assert b"out of bounds" in library.g_last_error()
    refused(ops.OpsmithError, "built for CUDA", lambda: ops.load(tmp_path / "dist"))


ON_THE_EMULATOR = """
    import pathlib, sys, tempfile
    sys.path.insert(0, {!r})
    import emulator
    from opsmith.cli import gpu_trial
    gpu = emulator.Emulator(pathlib.Path(tempfile.mkdtemp(dir={!r})))
    {}
    gpu.counter("version").value = {}
    print(*gpu_trial.report())
"""


@emulated
@pytest.mark.parametrize(
    ("version", "setup", "said"),
    [
        (13000, "", "NVRTC 13.0, test kernel ok True"),
        (12080, "", "NVRTC 12.6, test kernel ok True"),
        (12080, "gpu_trial.nvrtc.version()", "version 580 or later"),  # it loads NVRTC 13
    ],
)
def test_doctor_runs_a_kernel_or_explains_an_old_driver(tmp_path, version, setup, said):
    script = ON_THE_EMULATOR.format(str(emulator.HERE.parent), str(tmp_path), setup, version)
    report = run_python(script)
    assert said in report and f"CUDA {version // 1000}." in report and "sm_90" in report
    assert report.endswith("False\n") == bool(setup)
