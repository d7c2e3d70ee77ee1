"""CUDA kernels: on a GPU if PyTorch sees one, and else on the emulator."""

import ctypes
import re
import shutil
from pathlib import Path

import emulator
import numpy as np
import pytest
import torch
from support import DTYPES, assert_same, kind, random_array, refused, run, run_python, specials

import opsmith as ops
from opsmith.cli.build import build
from opsmith.cuda import compilers
from opsmith.cuda.calls import as_function, device_program
from opsmith.frontend.promotion import TORCH
from opsmith.frontend.value import FUNCTIONS
from opsmith.ir.interpret import interpret
from opsmith.ir.primitives import PRIMITIVES, Rule
from opsmith.operators.backward import backward_of

REAL = torch.cuda.is_available()
emulated = pytest.mark.skipif(REAL, reason="looks inside the emulator")
on_hardware = pytest.mark.skipif(not REAL, reason="needs a GPU")


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    return None if REAL else emulator.Emulator(tmp_path_factory.mktemp("gpu"))


def upload(x):
    """With the same strides, as far as they are positive."""
    if not isinstance(x, np.ndarray):
        return x
    base = x if x.base is None else x.base
    raw, start = np.frombuffer(base.tobytes("A"), np.uint8), x.ctypes.data - base.ctypes.data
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
    own = operator._following(TORCH) if REAL else operator
    function = as_function(own)
    keywords = {**own._definition.defaults, **keywords}
    graph = function._graph_for(list(args), keywords)
    wanted = interpret(graph, function._operands(list(args), keywords))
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


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "uint64", "int64", "float16", "float32", "float64"]
)
def test_every_primitive(gpu, dtype):
    rows = [
        p for p in PRIMITIVES.values() if p.rule is not Rule.INTERNAL and kind(dtype) in p.kinds
    ]
    rows = [p for p in rows if p.name != "nextafter" or dtype != "float16"]

    def each(x, y):
        found = [
            FUNCTIONS[p.name](
                *(x, y & 7 if p.name == "pow" and kind(dtype) != "f" else y)[: p.arity]
            )
            for p in rows
        ]
        return (*found, *(x.astype(t) for t in ("int8", "uint32", "uint64", "float16", "bfloat16")))

    x, y = (grid.ravel().copy() for grid in np.meshgrid(specials(dtype), specials(dtype)))
    for index, (got, wanted) in enumerate(results(ops.ufunc(each), x, y)):
        name = rows[index].name if index < len(rows) else "cast"
        if name == "lgamma":  # Python's own is far off near the roots
            wanted = ops.lgamma(x)
        assert_same(got, wanted, ulps=16 if "gamma" in name else 4, note=name)


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "complex128"])
def test_layouts(gpu, dtype):
    operator = ops.ufunc(lambda x, y: x * y + x)
    x, big = array(37, 48, dtype=dtype), array(*[3] * 9, dtype=dtype)
    pairs = [
        (x, x),
        (x.ravel()[:1031], x.ravel()[3:1034]),
        (x, x[0]),
        (x[:, :19], x[:, :1]),
        (x.T, x[:, 0]),
    ]
    pairs += [
        (x[::2, ::3], x[0, :1].reshape(())),
        (x[:0], x[0]),
        (big[(slice(0, 3, 2),) * 9], big[0, 0].T[(slice(2),) * 7]),
    ]
    for pair in pairs:
        for got, wanted in results(operator, *pair):
            np.testing.assert_allclose(
                got.astype("c16"), wanted.astype("c16"), 1e-2 if dtype == "bfloat16" else 1e-5, 1e-5
            )


def test_variants_and_numbers(gpu):
    step = ops.ufunc(lambda p, m, k, *, lr, on: (p - lr**2 * k * m, m * on + 1), mutates=("p", "m"))
    p, m = array(50), array(51)[:50]
    device = [upload(p), upload(m)]
    assert step(*device, 3, lr=0.5, on=0) is None
    np.testing.assert_allclose(download(device[0]), p - 0.75 * m, atol=1e-6)
    x, out = upload(np.arange(1.0, 6)), upload(np.zeros(5, "f4"))
    assert ops.subtract(1, x, out=out) is out and download(out).tolist() == [0, -1, -2, -3, -4]
    ops.multiply(x[:-1], 10, out=x[1:])
    assert download(x).tolist() == [1, 10, 20, 30, 40]
    refused(ValueError, "shape", lambda: ops.negative(x, out=x[1:]))
    refused(ValueError, "negative integer powers", lambda: ops.pow(upload(np.arange(3)), -3))
    refused(TypeError, "different devices|cannot mix", lambda: ops.add(x, np.ones(5)))


SHAPES = [(5, 7), (3, 1000), (300, 64), (2, 40000), (9000, 17), (1, 1), (4, 0)]


@pytest.mark.parametrize("axis", [0, 1, None])
def test_reductions(gpu, axis):
    def body(x, *, axis):
        centred = x - x.mean(axis, keepdims=True)
        return centred * 2, (centred * centred).sum(axis), (x > 2.9).any(axis)

    extremes = ops.compile(lambda x, *, axis: (x.argmax(axis), x.min(axis)), static="axis")
    function = ops.compile(body, static="axis")
    for shape in SHAPES:
        assert_near(function, array(*shape), axis=axis)
        if 0 not in shape:
            assert_near(extremes, array(*shape[::-1]).T, axis=axis)


def test_softmax_layer_norm_scans_and_take(gpu):
    table = array(11, 6)
    norm = ops.compile(lambda x, w: ops.softmax(ops.layer_norm(x, w, w)))
    assert_near(norm, array(6, 264, dtype="bfloat16"), array(264, dtype="bfloat16"))
    assert REAL or gpu.launches[-2].source != gpu.launches[-1].source
    scans = ops.compile(
        lambda x: (x.cumsum(1) + 1, x.cumsum(0), x.sum((0, 2)), x.T.reshape(-1) * 2)
    )
    assert_near(scans, array(3, 300, 17))
    assert_near(
        ops.compile(lambda at: ops.concat([ops.take(table, at, axis=0), table])),
        np.array([3, -1, 0]),
    )


def test_bits_do_not_depend_on_strides(gpu):
    x = array(3, 5000)
    sums = [download(ops.sum(upload(y), axis=1)) for y in (x, np.asfortranarray(x))]
    assert_same(*sums)


def test_gradients(gpu):
    norm = ops.compile(lambda x, w: ops.rms_norm(x, w) * ops.sigmoid(x))
    assert_near(backward_of(norm, (0, 1), 1), array(20, 48), array(48), array(20, 48)[::1] * 2)


@pytest.mark.parametrize("dtype", ["float32", "float16", *["bfloat16", "float64"] * REAL])
def test_matmul(gpu, dtype):
    def dense(x, w, b, r, *, scale):
        y = x @ w * scale + b
        return ops.gelu(y) * r, y > 0.123

    function = ops.compile(dense)
    for x, w in (
        (array(70, 24, dtype=dtype), array(24, 72, dtype=dtype)),
        (array(2, 24, 16, dtype=dtype).mT, array(2, 72, 24, dtype=dtype).mT),
        (array(2, 3, 5, 33, dtype=dtype), array(3, 33, 3, dtype=dtype)),
    ):
        b, r = array(w.shape[-1], dtype=dtype), array(x.shape[-2], 1, dtype=dtype)
        before = 0 if REAL else len(gpu.launches)
        assert_near(function, x, w, b, r, scale=0.25)
        assert REAL or {launch.name for launch in gpu.launches[before:]} == {"matmul"}


def test_an_epilogue_that_triton_lacks_gets_its_own_kernel(gpu):
    x = np.round(array(5, 9))
    assert_near(ops.compile(lambda x: (x @ x.T).astype("int32") // 3), x)
    checked = ops.compile(lambda x, k: x @ x.T + k.sum() ** k[0])
    assert_near(checked, x, np.int32([2, 1]))


def test_inner_loops_and_functors(gpu, tmp_path):
    (tmp_path / "ops.yaml").write_text("""\
- func: n::f(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  ufunc_inner_loop:
    Generic: f (Float, Double)
    CUDAFunctor: Both (Double)
    CUDAFunctorOnSelf: OnSelf (Double)
    CUDAFunctorOnOther: OnOther (Double)
""")
    (tmp_path / "k.h").write_text("""\
#include <cmath>
namespace ufunc {
template <class T> T f(T self, T other, T alpha) { return maximum(self, alpha * other); }
template <class T> struct Both {
  T alpha;
  __device__ Both(T alpha) : alpha(alpha) {}
  __device__ T operator()(T self, T other) const { return 100 + self + alpha * other; }
};
template <class T> struct OnSelf {
  T sum;
  __device__ OnSelf(T other, T alpha) : sum(200 + alpha * other) {}
  __device__ T operator()(T self) const { return sum + self; }
};
template <class T> struct OnOther {
  T self, alpha;
  __device__ OnOther(T self, T alpha) : self(self), alpha(alpha) {}
  __device__ T operator()(T other) const { return 300 + self + alpha * other; }
};
}""")
    f = ops.Library.from_yaml(tmp_path / "ops.yaml", tmp_path / "k.h").f
    one, single = upload(np.ones(1)), upload(np.ones(1, "f4"))
    found = [
        f(single, single, alpha=2),
        f(one, one, alpha=2),
        f(one, 3, alpha=2),
        f(3, one, alpha=2),
    ]
    assert [download(x).item() for x in found] == [2, 103, 207, 305]
    assert f(np.ones(1), np.ones(1), alpha=2) == 2


@emulated
def test_the_launch_plan(gpu):
    def plan(operator, *shapes, dtype="f4"):
        arrays = [
            emulator.ndarray(np.broadcast_to(emulator.aligned((), dtype), s))
            if np.prod(s) > 2**31
            else emulator.ndarray(emulator.aligned(s, dtype))
            for s in shapes
        ]
        gpu.launches.clear()
        operator(*arrays)
        assert {launch.stream for launch in gpu.launches} == {emulator.STREAM}
        return [(launch.name, launch.grid) for launch in gpu.launches]

    gpu.runs_kernels, waits = False, gpu.counter("waits")
    try:
        assert plan(ops.exp, (1 << 20,)) == [("vectors", (1024, 1))]
        assert plan(ops.softmax, (4096, 1024)) == [("vectors", (1024, 1))]
        assert plan(ops.sum, (1 << 24,)) == [("vectors", (1, 1024)), ("vectors", (1, 1))]
        assert plan(ops.sum, (1 << 33,))[0] == ("wide_indices", (1, 1024))
        square, product = [(512, 512)] * 2, ops.compile(lambda a, b: a @ b + 0.125)
        gpu.counter("capturing").value = 1
        assert len(plan(product, *square, dtype="f2")) == 1 and waits.value == 0
        gpu.counter("capturing").value = 0
        plan(product, *square, dtype="f2")
        timed = waits.value
        assert plan(product, *square, dtype="f2") == [("matmul", (8, 1))] and waits.value == timed
    finally:
        gpu.runs_kernels = True
    assert gpu.counter("depth").value == 0
    bad = upload(np.array([5]))
    refused(RuntimeError, "cuLaunchKernel: unspecified", lambda: ops.take(bad, bad))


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


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim", "dtype")),
        *((name, ctypes.c_void_p) for name in ("shape", "strides", "byte_offset")),
    )


def described(x, device_type=2):
    shape = (ctypes.c_int64 * x.ndim)(*x.shape)
    address = x.data_ptr() if REAL else x.data.ptr
    tensor = DLTensor(address, device_type, 0, x.ndim, 0x12002, ctypes.addressof(shape))
    tensor.held = x, shape
    return ctypes.pointer(tensor)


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
    refused(ops.OpsmithError, "built for CUDA", lambda: ops.load(tmp_path / "dist"))


def units(function, *args):
    variant = as_function(function)._traced_for(list(args), {})
    plan, _ = device_program(function, variant, [not np.ndim(x) for x in args], ())
    return [step.kernel for step in plan.steps]


@pytest.mark.parametrize("architecture", [80, 90])
def test_ptx(architecture):
    x, half = array(8, 8), array(8, 8, dtype="bfloat16")
    for function, args in (
        (lambda x, k: ops.gelu(x * k), (x, 0.5)),
        (lambda x, y: ops.silu(x) * y, (half, half)),
        (lambda x, w: ops.layer_norm(x, w, w), (x, x[0])),
        (lambda x: ops.softmax(x), (half,)),
    ):
        (unit,) = units(ops.compile(function), *args)
        ptx = compilers.run_nvrtc(unit.text, architecture, "PTX").decode()
        fast = ptx[ptx.index(".entry vectors") : ptx.index(".entry narrow")]
        assert re.search(r"ld\.global[.\w]*\.v4\.[fub]32", fast) and re.search(
            r"st\.global[.\w]*\.v4\.[fub]32", fast
        )
        assert ".local" not in ptx and ".f64" not in fast
        assert ("shfl.sync" in fast) == bool(unit.folds)

    for dtype, tf32 in (
        ("bfloat16", False),
        ("float32", False),
        ("float32", True),
        ("float64", False),
    ):
        dense = ops.compile(lambda x, b: ops.gelu(x @ x + b), allow_tf32=tf32)
        (unit,) = units(dense, x.astype(dtype), x[0].astype(dtype))
        ptx = compilers.run_triton(
            unit.matmul.source(3 if dtype == "bfloat16" else 1), architecture
        ).asm["ptx"]
        instruction = "wgmma" if architecture == 90 else "mma.sync"
        assert dtype == "float64" or (instruction in ptx) == (dtype == "bfloat16" or tf32)
        assert "cp.async" in ptx and ".local" not in ptx and ("tf32" in ptx) == tf32
        assert (
            len(re.findall(r"\.param .*matmul_param", ptx.partition(".reqntid")[0]))
            == len(unit.matmul.source(1).signature) + 2
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_compiles(dtype):
    function = ops.compile(
        lambda x, y: (x * y + x, (x * y).sum(0, dtype), x.cumsum(1), x[y.real.astype("i4")])
    )
    for unit in units(function, array(4, 4, dtype=dtype), array(4, dtype=dtype)):
        assert compilers.compile_cuda(unit.source(), 80).image.startswith(b"\x7fELF")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
def test_with_the_toolkit(tmp_path):
    matrix = ops.Tensor([ops.DimVar("N"), 8], "float32")

    def whole(x: matrix):
        return ops.softmax(x @ x.T).sum(0)

    swiglu = ops.ufunc(lambda x, gate, *, beta=1.0: x * gate * ops.sigmoid(beta * gate))
    for operator in (swiglu, ops.compile(whole)):
        (tmp_path / "k.cu").write_text(operator.source("cuda", "float32"))
        run("nvcc", "-c", "k.cu", cwd=tmp_path)
    include = Path(shutil.which("nvcc")).resolve().parent.parent / "include"
    run("nvcc", "-c", "-DWITH_CUDA_H", f"-I{include}", emulator.HERE / "driver.c", cwd=tmp_path)


@emulated
def test_without_a_driver_the_error_says_so():
    script = "from opsmith.cuda import calls\n"
    script += "try: calls.architecture(0)\nexcept ops.OpsmithError as e: print(e)"
    assert re.search("no NVIDIA driver|cuInit", run_python(script))
