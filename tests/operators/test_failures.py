"""Interruptions, full disks, broken compilers, odd paths and leaks."""

import os
import platform
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, cli, python_command, refused, run, run_python, seeds, wrapper

import opsmith as ops
from opsmith.native_tables import NATIVE

SOURCE = (
    "import opsmith as ops\ntwice = ops.ufunc(name='twice', dtypes='float32')(lambda x: x * 2)\n"
)
BUILD = ("build", "ops.py", "--target", "native", "-o", "dist")


def files(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture(scope="module")
def built_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    (folder / "ops.py").write_text(SOURCE)
    cli(*BUILD, cwd=folder)
    return folder


@pytest.fixture
def project(built_once, tmp_path):
    """A folder with an earlier build in it."""
    return shutil.copytree(built_once, tmp_path / "project")


def private(tmp_path, **others):
    (tmp_path / "tmp").mkdir(exist_ok=True)
    folders = {"OPSMITH_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}
    return os.environ | folders | {"PYTHONDONTWRITEBYTECODE": "1"} | others


def interrupted(command, tmp_path, send, **options):
    """Signals the command while its first compiler hangs."""
    started = tmp_path / "started"
    # As a real one does, it has a temporary file and a program of its own.
    hang = f"touch \"$TMPDIR/left.s\" '{started}'; sleep 100"
    slow = wrapper(tmp_path, f"[ -e '{started}' ] || {{ {hang}; }}")
    with subprocess.Popen(
        command,
        env=private(tmp_path, CXX=slow),
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as child:
        while not started.exists() and child.poll() is None:
            time.sleep(0.02)
        send(child.pid)
        said, _ = child.communicate(timeout=60)
    assert not files(tmp_path / "tmp")
    return child.returncode, said


def control_c(pid):
    os.killpg(pid, signal.SIGINT)


def notebook_interrupt(pid):
    os.kill(pid, signal.SIGINT)


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("send", [control_c, notebook_interrupt])
@pytest.mark.parametrize("operator", ["ufunc(lambda x: x + x)", "compile(lambda x: x @ x)"])
def test_an_interrupted_call_can_be_made_again(operator, send, tmp_path):
    script = f"""
        operator, x = ops.{operator}, np.ones((2, 2))
        try:
            operator(x)
        except KeyboardInterrupt:
            print(operator(x).sum())
    """
    assert interrupted(python_command(script), tmp_path, send) == (0, "8.0\n")


@pytest.mark.parametrize("send", [control_c, lambda pid: os.kill(pid, signal.SIGTERM)])
def test_an_interrupted_build_keeps_the_last_one(send, project, tmp_path):
    before, command = files(project), [sys.executable, "-m", "opsmith", *BUILD]
    status, said = interrupted(command, tmp_path, send, cwd=project)
    assert (status, said.strip()) == (130, "interrupted; dist is as it was")
    assert files(project) == before


def file_size_limit(limit):
    """Writes fail as on a full disk, which a test cannot mount."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


@pytest.mark.parametrize("limit", [100, 10_000, 30_000])
def test_a_full_disk_stops_a_build_cleanly(limit, project, tmp_path):
    before, full = files(project), file_size_limit(limit)
    said = cli(*BUILD, cwd=project, env=private(tmp_path), preexec_fn=full, fails=True)
    assert "too large" in said or "size limit" in said
    assert "dist" in said or "g++ failed" in said
    assert files(project) == before and not files(tmp_path / "tmp")


def test_a_full_disk_keeps_the_old_selection(tmp_path):
    ops.Selection.from_names(["aten::add"]).save(tmp_path / "s.yaml")
    before, full = files(tmp_path), file_size_limit(50)
    command = ("select", "merge", "s.yaml", "s.yaml", "-o", "s.yaml")
    assert "s.yaml: File too large" in cli(*command, cwd=tmp_path, preexec_fn=full, fails=True)
    assert files(tmp_path) == before


def test_a_call_works_once_the_disk_has_room(tmp_path):
    script = """
        from resource import RLIM_INFINITY, RLIMIT_FSIZE, setrlimit
        operator = ops.ufunc(lambda x: x + 1)
        for limit in (1000, RLIM_INFINITY):
            setrlimit(RLIMIT_FSIZE, (limit, RLIM_INFINITY))
            try:
                print(operator([1]))
            except ops.OpsmithError as error:
                print(error)
    """
    refusal, result = run_python(script, **private(tmp_path)).splitlines()
    assert f"{tmp_path / 'tmp'}" in refusal and "File too large" in refusal
    assert result == "[2]" and not files(tmp_path / "tmp")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kill -9 $$", "was killed: Killed"),
        ("exit 0", "cannot build a kernel"),
        ('for last; do :; done; echo junk > "$last"; exit 0', "cannot load compiled code"),
        ('for last; do :; done; exec g++ -shared -xc /dev/null -o "$last"', "cannot load compiled"),
    ],
)
def test_a_broken_compiler_leaves_nothing_in_the_cache(fault, message, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSMITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", wrapper(tmp_path, f'[ -z "$BROKEN" ] || {{ {fault}; }}'))
    operator = ops.ufunc(lambda x: x + 1)
    monkeypatch.setenv("BROKEN", "1")
    refused(RuntimeError, message, lambda: operator([1]))
    monkeypatch.delenv("BROKEN")
    assert operator([1]).tolist() == [2]


def test_a_failing_compiler_stops_a_build_cleanly(project, tmp_path):
    before, failing = files(project), wrapper(tmp_path, "echo out of cheese >&2; exit 3")
    said = cli(*BUILD, cwd=project, env=private(tmp_path, CXX=failing), fails=True)
    assert "out of cheese" in said and files(project) == before


def test_paths_stay_paths(tmp_path):
    odd = tmp_path / 'Zoë\'s "café" $HOME; 100% @{x},y'
    odd.mkdir()
    (odd / "-my öps.py").write_text(SOURCE)
    environment, output = private(odd, CXX=wrapper(odd, "")), odd / "@a b"
    options = {"cwd": odd, "env": environment}
    (odd / "rün.py").write_text(SOURCE + "import numpy\ntwice(numpy.ones(3, 'f'))")
    cli("trace", "-o", "é é.yaml", "rün.py", **options)
    cli("build", "./-my öps.py", "--select", "é é.yaml", "-o", output.name, **options)
    assert_same(ops.load(output).twice(np.ones(3, np.float32)), np.full(3, 2, np.float32))


@pytest.mark.skipif(platform.system() != "Linux", reason="reads glibc's counts")
def test_calls_leak_nothing(built_once):
    script = f"""
        import ctypes, gc, sys
        class Counts(ctypes.Structure):
            _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]
        counts = ctypes.CDLL(None).mallinfo2
        counts.restype = Counts
        x, out, large = np.ones((2, 4), "f"), np.ones((2, 4), "f"), np.ones(10_000, "f")
        pair = ops.ufunc(lambda x, *, k=1.0, mode="a": (x * k, x > k))
        dense = ops.compile(lambda x, w: ops.softmax(x @ w.T))
        built, number = ops.load({str(built_once / "dist")!r}), 2.5
        def refused(call, *args):
            try:
                call(*args)
            except ops.OpsmithError:
                return
            raise AssertionError
        def often():
            pair(x), pair(x, k=number, mode="b"), ops.add(x, x, out=out), ops.add.inplace(out, 1)
            dense(x, x), ops.add(large, 1), ops.add(np.float32(1), x), ops.add(x.T, x.T)
        def seldom():
            ops.add([1], x), ops.add.reduce(x), ops.add(x, x, where=x > 0, out=out)
            ops.aten.add(x, x), built.twice(x), ops.add(out[:, 1:], 1, out=out[:, :-1])
            refused(ops.add, x, large), refused(dense, x, large), refused(ops.pow, [2], [-1])
        def state(rounds):
            for round in range(rounds):
                often(), round % 100 or seldom()
            gc.collect(), sys._clear_type_cache()
            held = x, out, large, x.dtype, pair, dense, number, type(x)
            memory = counts().used + counts().mapped
            return memory, sys.getallocatedblocks(), *map(sys.getrefcount, held)
        before = state(5000)
        print(*np.subtract(state({len(seeds(125_000))}), before))
    """
    grown, blocks, *references = map(int, run_python(script).split())
    assert grown < 20_000 and blocks < 200 and not any(references)


def test_thread_sanitizer_finds_no_race_in_the_pool(tmp_path):
    includes = (f"-I{folder}" for folder in NATIVE.iterdir())
    source = Path(__file__).parents[1] / "pool_stress.cpp"
    run("g++", "-O1", "-fsanitize=thread", *includes, source, "-o", tmp_path / "stress")
    # The sanitizer cannot start under the widest address randomisation of recent kernels.
    allowed = subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode == 0
    assert run(*["setarch", "-R"] * allowed, tmp_path / "stress") == "0 wrong\n"


def test_a_daemon_thread_does_not_spoil_the_exit():
    run_python("""
        import threading, time
        ops.exp(x := np.ones(100_000))
        def work():
            while True:
                ops.exp(x)
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
    """)


@pytest.mark.parametrize(
    "body",
    ["np.sin(a[:, None] * a).sum()", "(m := np.broadcast_to(a, (2000, len(a)))) @ m.T"],
)
def test_control_c_stops_a_kernel(body):
    """Either call would outlast the script's time limit on one core."""
    printed = run_python(f"""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        slow, many = ops.compile(lambda a: {body}), np.broadcast_to(1.0, 1 << 22)
        before = slow(many[:4])
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            slow(many)
        except KeyboardInterrupt:
            print(np.array_equal(slow(many[:4]), before))
    """)
    assert printed == "True\n"


def test_fast_math_in_the_compilers_command_is_undone():
    script = "print(ops.ufunc(lambda x: np.isnan(x))(np.float32([np.nan]))[0], 5e-324 * 1.0 > 0)"
    assert run_python(script, CXX="g++ -ffast-math") == "True True\n"
