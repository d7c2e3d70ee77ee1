"""What the CUDA compilers make of the kernels. None of this needs a GPU."""

import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

import emulator
import numpy as np
import pytest
from on_gpu import array, blank, emulated, launched
from support import DTYPES, refused, run, run_python
from test_cuda_bodies import library

import opsmith as ops
from opsmith.backends.cuda import compilers, nvrtc, schedules
from opsmith.backends.cuda.backend import Cuda
from opsmith.frontend.array.attention import attention
from opsmith.operators.operator import engine_of


def units(function, *args):
    engine = engine_of(function).on_gpu
    backend = Cuda(tuple(not np.ndim(x) for x in args), engine.definition.allow_tf32)
    plan = engine.plan(engine.traced_for(list(args), {}), (), backend)
    return [code.units[0] for code in backend.code(plan)]


def accesses(ptx, kind):
    """The bytes that each load or store of global memory moves."""
    found = re.findall(rf"\b{kind}\.global[.\w]*?(?:\.v(\d))?\.[fubs](\d+)\s", ptx)
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def resources(source, architecture, folder):
    """The registers of a thread, and its bytes of stack, where spills go."""
    (path := folder / "k.cubin").write_bytes(compilers.compile_cuda(source, architecture).image)
    report = run(compilers.triton().knobs.nvidia.cuobjdump.path, "-res-usage", path)
    return tuple(int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK"))


@emulated
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("body", "shapes", "dtype", "reads"),
    [
        (lambda x, y: ops.silu(x) * y, [(512, 4096)] * 2, "bfloat16", 2),
        (lambda x: ops.softmax(x), [(512, 1024)], "bfloat16", 1),
        (lambda x: ops.softmax(x), [(512, 8192)], "float32", 1),
        (lambda x, w: ops.layer_norm(x, w, w), [(512, 768), (768,)], "float32", 2),
        (lambda x, w: ops.rms_norm(x, w), [(512, 4096), (4096,)], "float16", 2),
        (lambda x: x + x.T, [(512, 512)], "float32", 2),
    ],
)
def test_each_element_is_read_once_in_wide_loads(
    gpu, tmp_path, architecture, body, shapes, dtype, reads
):
    arrays = [blank(*shape, dtype=dtype) for shape in shapes]
    (launch,) = launched(gpu, lambda: ops.compile(body)(*arrays))
    ptx = nvrtc.run(launch.source, nvrtc.flags(architecture), "PTX").decode()
    loads, stores = accesses(ptx, "ld"), accesses(ptx, "st")
    written = np.prod(shapes[0]) * arrays[0].itemsize / (launch.blocks * launch.threads)
    assert set(loads + stores) == {16} and (sum(loads), sum(stores)) == (reads * written, written)
    registers, stack = resources(launch.source, architecture, tmp_path)
    assert registers <= 80 and stack == 0


@emulated
def test_odd_sizes_keep_their_wide_loads(gpu):
    for body in (lambda x, b: ops.relu(x + b), lambda x, b: ops.softmax(x + b)):
        function = ops.compile(body)
        (launch,) = launched(gpu, lambda: function(blank(301, 197), blank(197)))  # noqa: B023
        ptx = nvrtc.run(launch.source, nvrtc.flags(90), "PTX").decode()
        assert 16 in accesses(ptx, "ld") and 16 in accesses(ptx, "st")


@pytest.mark.parametrize("architecture", [80, 90])
def test_triton_kernels(architecture):
    def attend(x, b):
        return attention(x, x, x, None, None, True, False)

    for body, dtype, tf32 in (
        (lambda x, b: ops.relu(x @ x + b), "bfloat16", False),
        (lambda x, b: x @ x * b + x * x, "float32", False),
        (lambda x, b: x @ x + b, "float32", True),
        (lambda x, b: ops.gelu(x @ x + b), "float64", False),
        (attend, "bfloat16", False),
    ):
        x = array(8, 8, dtype=dtype)
        (unit,) = units(ops.compile(body, allow_tf32=tf32), x, x[0])
        source = unit.triton.source(unit.shipped()[0])
        compiled = compilers.run_triton(source, architecture)
        ptx, instruction = compiled.asm["ptx"], "wgmma" if architecture == 90 else "mma.sync"
        assert dtype == "float64" or (instruction in ptx) == (dtype == "bfloat16" or tf32)
        assert "cp.async" in ptx and ".local" not in ptx and ("tf32" in ptx) == tf32
        assert compiled.metadata.enable_fp_fusion is False
        parameters = re.findall(r"\.param .*_param_", ptx.partition(".reqntid")[0])
        assert len(parameters) == len(source.signature) + 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_triton_compiles_attention_for_any_strides(dtype):
    x = array(2, 8, 8, dtype=dtype)
    (unit,) = units(ops.compile(lambda x: attention(x, x, x, x, 0.3, False, False)), x)
    (words,) = unit.codes(unit.shipped(), 86)
    assert words[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("other", ["bool", "float16"])
def test_triton_compiles_float64_beside_narrow_operands(other):
    x, y = array(32, 32, dtype="float64"), array(32, 32, dtype=other)
    masked = lambda x, y: attention(x, x, x, y, None, False, False)
    for body in (lambda x, y: x @ y, *[masked] * (other == "bool")):
        unit = units(ops.compile(body), x, y)[-1]
        assert compilers.compile_triton(unit.triton.source(unit.shipped()[0], 90), 90).image


def test_triton_code_for_one_gpu_is_not_offered_to_others():
    (unit,) = units(ops.compile(lambda x: x @ x), array(8, 8, dtype="float16"))
    source = unit.triton.source(unit.shipped()[-1])
    newest = [compilers.compile_triton(source, own).newest for own in (80, 90, 100, 120)]
    assert newest == [89, 90, 100, 120]


def test_small_tiles_serve_a_gpu_without_tensor_cores():
    x = array(8, 8, dtype="float16")
    for body in (lambda x: x @ x, lambda x: attention(x, x, x, None, None, True, False)):
        (unit,) = units(ops.compile(body), x)
        source = unit.triton.source(unit.shipped()[1], 75)
        assert compilers.run_triton(source, 75).asm["ptx"].count("fma.rn") < 3000


def test_only_the_graph_fuses_products():
    (unit,) = units(ops.ufunc(lambda x, y: x * y + x, strict=True), array(4), array(4))
    text = unit.source().replace("return __fmul_rn(a, b)", "return a * b")
    assert "fma" not in nvrtc.run(text, nvrtc.flags(90), "PTX").decode()


@pytest.mark.slow
@emulated
def test_cuda_12_compiles_and_has_its_own_cache_entries(tmp_path):
    older = metadata.distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")
    script = f"""
        import ctypes, os, sys
        sys.path[:0] = {sys.path!r}
        if os.environ["MAJOR"] == "12":  # as a CUDA 12 build of PyTorch does
            ctypes.CDLL({str(older / "libnvrtc.so.12")!r})
        from opsmith.backends.cuda import compilers, nvrtc, schedules
        from test_cuda_bodies import TABLE, library
        from test_cuda_code import units
        import pathlib
        x = np.ones((4, 4), "f4")
        found = units(ops.compile(lambda x: (ops.softmax(x).cumsum(0), x[x.argmax(0)])), x)
        body = library(pathlib.Path({str(tmp_path)!r}), "ScalarOnly", TABLE["standard"][0])
        found += units(ops.compile(lambda x: body(x, x)), x)
        texts = (schedules.instantiated(unit.text, unit.shipped()[:1]) for unit in found)
        print(nvrtc.version(), {{compilers.compile_cuda(text, 80).cuda_major for text in texts}})
    """
    assert run_python(script, MAJOR=13) == "(13, 0) {13}\n"
    assert run_python(script, MAJOR=12) == "(12, 6) {12}\n"


@pytest.mark.slow
def test_triton_assembles_with_the_cuda_of_nvrtc(tmp_path):
    script = f"""
        import sys
        sys.path[:0] = {sys.path!r}
        from opsmith.backends.cuda import compilers, nvrtc
        from test_cuda_code import units
        (unit,) = units(ops.compile(lambda x: x @ x), np.ones((8, 8), "f4"))
        for major in (13, 12):
            nvrtc.version = lambda: (major, 0)
            compilers._assembler.cache_clear()
            print(compilers.compile_triton(unit.triton.source(unit.shipped()[-1]), 100).cuda_major)
    """
    newer = Path(shutil.which("nvcc") or pytest.skip("needs the CUDA toolkit")).with_name("ptxas")
    if "release 13" not in run(newer, "--version"):
        pytest.skip("needs CUDA 13")
    assert run_python(script, TRITON_PTXAS_BLACKWELL_PATH=newer).split() == ["13", "12"]


def test_an_architecture_that_nvrtc_lacks_is_named():
    refused(RuntimeError, "cannot compile for sm_35", lambda: compilers.compile_cuda("", 35))


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_compiles(dtype):
    function = ops.compile(
        lambda x, y: (x * y + x, (x * y).sum(0, dtype), x.cumsum(1), x[y.real.astype("i4")])
    )
    for unit in units(function, array(4, 4, dtype=dtype), array(4, dtype=dtype)):
        text = schedules.instantiated(unit.text, unit.shipped()[:1])
        assert compilers.compile_cuda(text, 80).image.startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
def test_with_the_toolkit(tmp_path):
    matrix = ops.Tensor([ops.DimVar("N"), 8], "float32")

    def whole(x: matrix):
        return ops.softmax(x @ x.T).sum(0)

    swiglu = ops.ufunc(lambda x, gate, *, beta=1.0: x * gate * ops.sigmoid(beta * gate))
    body = library(tmp_path, "Generic", "std::max(x, T(0)) % y")

    def users(x: matrix):
        return body(x, x)

    for operator in (swiglu, ops.compile(whole), ops.compile(users)):
        (tmp_path / "k.cu").write_text(operator.source("cuda", "float32"))
        run("nvcc", "-c", "k.cu", cwd=tmp_path)
    include = Path(shutil.which("nvcc")).resolve().parent.parent / "include"
    run("nvcc", "-c", "-DWITH_CUDA_H", f"-I{include}", emulator.HERE / "driver.c", cwd=tmp_path)


@emulated
def test_without_a_driver_the_error_says_so():
    script = "from opsmith.backends.cuda import devices\n"
    script += "try: devices.architecture(0)\nexcept ops.OpsmithError as e: print(e)"
    assert re.search("no NVIDIA driver|cuInit", run_python(script))


@pytest.mark.slow
@emulated
def test_the_check_for_a_gpu_runs_on_the_emulator():
    """Of the tests that it starts, one is enough here."""
    settings = f"PYTHON={sys.executable}", "CXXFLAGS=-O0", "PYTEST_XDIST_AUTO_NUM_WORKERS=0"
    script = Path(__file__).parents[2] / "scripts/gpu_check.sh"
    report = run("env", *settings, "PYTEST_ADDOPTS=-k no_python_runs", script, "--emulated")
    assert "1 passed" in report and "a small call" in report and "a geometric mean" in report
