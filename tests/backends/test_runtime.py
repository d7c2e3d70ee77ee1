"""The cache, the compilers and the threads."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, python_command, run_python, wrapper

import opsmith as ops
from opsmith.backends.cpu import compiler, targets, units
from opsmith.ir.dtypes import FLOAT32

SCRIPT = "print(ops.ufunc(lambda x: x * 3 + 1)(np.arange(19.0)).sum())"


def test_processes_share_the_cache_and_repair_it(tmp_path):
    cache, log = tmp_path / "a café", tmp_path / "log"
    settings = {"OPSMITH_CACHE_DIR": cache, "CXX": wrapper(tmp_path, f"echo >> '{log}'")}
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: run_python(SCRIPT, **settings), range(4))) == {"532.0\n"}
    entry, trace = sorted(cache.iterdir(), key=lambda path: path.suffix == ".trace")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache, entry, trace)]
    assert modes == [0o700, 0o600, 0o600]
    whole = entry.read_bytes()

    def compiles():
        log.write_text("")
        assert run_python(SCRIPT, **settings) == "532.0\n"
        return len(log.read_text())

    assert compiles() == 0
    for damaged in (whole[: len(whole) // 2], b"", whole[:5000] + b"\xff" + whole[5001:]):
        entry.write_bytes(damaged)
        assert (compiles(), entry.read_bytes()) == (1, whole)
    entry.chmod(0o666)  # someone else could have written it
    assert compiles() == 1
    wrapper(tmp_path, f"echo >> '{log}' # another version")
    assert compiles() == 1


def test_a_killed_compile_leaves_no_trouble(tmp_path):
    started, cache = tmp_path / "started", tmp_path / "cache"
    slow = wrapper(tmp_path, f"[ -e '{started}' ] || {{ touch '{started}'; sleep 60; }}")
    settings = {"OPSMITH_CACHE_DIR": str(cache), "CXX": str(slow), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        python_command(SCRIPT), env=os.environ | settings, start_new_session=True
    ) as child:
        while not started.exists() and child.poll() is None:
            time.sleep(0.02)
        os.killpg(child.pid, signal.SIGKILL)
    assert run_python(SCRIPT, **settings) == "532.0\n"


def test_an_unwritable_cache_still_runs(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPSMITH_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert ops.ufunc(lambda x: x + 12345)([1]).tolist() == [12346]


def test_compiler_problems_say_what_to_do(tmp_path, monkeypatch):
    def call():
        ops.ufunc(lambda x: x + 54321)([1])

    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ops.OpsmithError, match=r"CXX is 'no-such-compiler'"):
        call()
    monkeypatch.setenv("CXX", str(wrapper(tmp_path, "echo out of cheese >&2; exit 3")))
    with pytest.raises(RuntimeError, match=r"(?s)status 3.*out of cheese"):
        call()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compiler.find_compiler().is_zig
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(ops.OpsmithError, match=r"Install g\+\+ or clang\+\+, or .*ziglang"):
        call()


def everything(x, n):
    y = x.astype("float16").astype("float64")
    smooth = ops.erf(x) + ops.log(abs(x) + 1) * ops.sin(y) + ops.tanh(x) ** 2 + abs(y) ** x
    return smooth, ops.floor(x) % 3, n // 3 << 2, (x > 0) & (n < 5), ops.sqrt(x + 1j)


@pytest.mark.parametrize("name", ["clang++", "zig"])
def test_other_compilers_give_the_same_bits(name, target, monkeypatch):
    x, n = np.linspace(-3, 3, 67, dtype=np.float32), np.arange(-30, 37, dtype=np.int16)
    wanted = ops.ufunc(everything)(x, n)
    if name != "zig" and not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    monkeypatch.setenv(
        "CXX", compiler.shlex.join(compiler.zig().command) if name == "zig" else name
    )
    for got, same in zip(ops.ufunc(everything)(x, n), wanted, strict=True):
        assert_same(got, same)


@pytest.mark.skipif(targets.host() not in targets.X86, reason="needs an x86-64 compiler")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_source_stands_alone_for_every_x86_target(dtype, tmp_path):
    path = tmp_path / "kernel.cpp"
    path.write_text(ops.ufunc(lambda x: everything(x, x.astype("int16"))).source("cpu", dtype))
    assert "#include" not in path.read_text()
    for target in targets.X86:
        subprocess.run(["g++", "-O2", "-c", *target.flags, path, "-o", os.devnull], check=True)


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang_assembles_arms_dot_product(tmp_path):
    source, code = tmp_path / "kernel.cpp", tmp_path / "kernel.o"
    source.write_text(units.source({"entry": units.Quantised(8, FLOAT32, False, True)}))
    flags = ("--target=aarch64-linux-gnu", *compiler.CODE_FLAGS)
    subprocess.run(["clang++", *flags, "-c", source, "-o", code], check=True)
    words = np.frombuffer(code.read_bytes(), "<u4")
    assert (words & 0xFFE0FC00 == 0x4E809400).any()  # sdot, with any registers


def test_threads_call_one_operator_at_once():
    operator = ops.ufunc(lambda x, *, k: ops.sqrt(x * x) * k)

    def work(k):
        x = np.full(200_000 + k, float(k))
        return all((operator(x, k=k) == k * k).all() for _ in range(40))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))


def test_the_pool_starts_and_survives_fork():
    script = """
        import os
        threads = lambda: len(os.listdir("/proc/self/task"))
        x = np.ones(1 << 21)
        def added_threads():
            before = threads()
            assert (ops.add(x, x) == 2).all()
            return threads() - before
        ops.add(x[:8], x[:8])
        print(added_threads(), flush=True)
        if os.fork() == 0:
            print(added_threads(), flush=True)
            os._exit(0)
        os.wait()
        print(added_threads())
    """
    assert run_python(script, OPSMITH_NUM_THREADS=3).split() == ["2", "2", "0"]


def test_a_bad_thread_count_is_named():
    with pytest.raises(AssertionError, match="OPSMITH_NUM_THREADS must be a whole number"):
        run_python("", OPSMITH_NUM_THREADS="many")


def test_import_is_light():
    heavy = "{'torch', 'typer', 'rich', 'scipy', 'ziglang'}"
    assert run_python(f"import sys; print({heavy} & set(sys.modules))").strip() == "set()"


def test_debug_prints_the_graph_and_the_source(monkeypatch, capsys):
    monkeypatch.setenv("OPSMITH_DEBUG", "1")
    ops.ufunc(lambda x: -x)([1.0])
    printed = capsys.readouterr().err
    assert "negative(%0)" in printed and "opsmith_entry" in printed
