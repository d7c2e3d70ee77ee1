"""Libraries that Linux builds for Windows and macOS. `make test-windows` and `make test-cross` run
these. Windows' run under Wine; macOS's are only linked."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support import cli, refused, run
from test_build import API, SOURCE, build, contents

import opsmith as ops
from opsmith.backends.cpu import backend
from opsmith.backends.cpu.compiler import find_compiler
from opsmith.backends.cpu.targets import NEON
from opsmith.numba import njit
from opsmith.operators.modules import run_file

HERE = Path(__file__).parents[1]
WINDOWS, MACOS = "x86_64-windows", "aarch64-macos"
# zig makes the libraries, so MinGW's GCC links Windows' callers.
MINGW = ("x86_64-w64-mingw32-gcc", "-Idist", "-Wl,--fatal-warnings")
MAC_CC = (sys.executable, "-m", "ziglang", "cc", "-target", f"{MACOS}.12.0", "-Idist")


def assert_callers_work(target, name, source, folder, *arguments, prints="ok\n"):
    """With the shared library, and with the static one."""
    if target == MACOS:
        for library in (f"dist/lib{name}.dylib", f"dist/lib{name}.a"):
            run(*MAC_CC, source, library, "-o", "a.out", cwd=folder)
            is_needed = f"@rpath/lib{name}.dylib".encode() in (folder / "a.out").read_bytes()
            assert is_needed == library.endswith(".dylib")
        return
    for library, path in ((f"dist/{name}.lib", "dist"), (f"dist/lib{name}.a", "")):
        run(*MINGW, source, library, "-static", "-o", "a.exe", cwd=folder)
        own = {**os.environ, "WINEPATH": path}
        assert run(os.environ["WINE"], "a.exe", *arguments, cwd=folder, env=own) == prints


@pytest.fixture(params=[WINDOWS, MACOS])
def system(request):
    return request.param


def test_operators(system, tmp_path):
    said = build(tmp_path, SOURCE, API, "--target", system)
    assert "the matmul drivers" in said and "threads" in said
    assert_callers_work(system, "t", HERE / "built_api.c", tmp_path)
    refused(ValueError, f"built for {system}", lambda: ops.load(tmp_path / "dist"))
    (other := tmp_path / "again").mkdir()
    build(other, SOURCE, API, "--target", system)
    assert contents(other / "dist") == contents(tmp_path / "dist")


def test_jit_functions(system, tmp_path):
    build(tmp_path, (HERE / "built_jit.py").read_text(), None, "--target", system)
    assert_callers_work(system, "t", HERE / "built_jit.c", tmp_path)


def test_a_model_with_weights_and_state(system, tmp_path):
    own = run_file(HERE / "released/5cccd2d/export.py")["export"](tmp_path)
    options = "--name", "tally", "--weights", "int8", "-o"
    cli("build", *own, "--target", "native", *options, "linux", cwd=tmp_path)
    here = ops.load(tmp_path / "linux")
    x, state = np.ones((1, 32), "f4"), here.new_state()
    total = [here.add(x, state=state) for _ in range(2)][-1][0]
    cli("build", *own, "--target", system, *options, "dist", cwd=tmp_path)
    (tmp_path / "dist/tally.weights").rename(tmp_path / "tally.weights")
    source = HERE / "released/5cccd2d/main.c"
    assert_callers_work(system, "tally", source, tmp_path, "tally.weights", prints=f"{total:f}\n")


@pytest.mark.parametrize("system", [MACOS])  # under Wine they also run
def test_kernels_link_as_on_that_system(system, monkeypatch):
    """Each source that these calls compile here is linked as it would be there."""
    sources, load = [], backend.load
    monkeypatch.setattr(backend, "load", lambda *job: sources.append(job) or load(*job))

    @njit
    def count(n):
        return 0 if n == 0 else count(n - 1) ^ n

    x = np.ones((40, 40), "f4")
    ops.compile(lambda x: np.sort(ops.softmax(ops.lgamma(np.tan(x)) @ x)))(x), count(3)
    assert len(sources) >= 5
    monkeypatch.setattr(ops.system, "NAME", "macos")
    monkeypatch.setattr(ops.system, "MACHINE", "aarch64")
    monkeypatch.delenv("CXX", raising=False)
    for source, flags in sources:
        library = find_compiler().shared_library(source, NEON, flags)
        assert library.startswith(b"\xcf\xfa\xed\xfe\x0c\0\0\x01") and b"_opsmith_entry" in library
