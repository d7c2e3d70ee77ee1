"""What the platform layer does, on whichever system runs this. portable.txt lists it."""

import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support import assert_same, cli, refused, run_python

import opsmith as ops
from opsmith import _core
from opsmith.backends.cpu.compiler import Compiler, in_parallel
from opsmith.numba import njit


def test_callers_share_the_pool_as_it_sleeps_and_wakes():
    formula = ops.ufunc(lambda x: x * 3 + 1)
    x = np.arange(3_000_000)

    def call(turn):
        time.sleep(0.01 * (turn % 3))
        return np.array_equal(formula(x[turn:]), x[turn:] * 3 + 1)

    _core.watch_jobs(jobs := [])
    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(call, range(12)))
    finally:
        _core.watch_jobs(None)
    assert len(jobs) == 12


def test_the_default_count_of_threads(monkeypatch):
    monkeypatch.delenv("OPSMITH_NUM_THREADS")
    assert 1 <= _core.default_threads() <= os.cpu_count()
    assert run_python("print(ops.settings.num_threads())", OMP_NUM_THREADS=1) == "1\n"


def test_functions_of_the_c_library():
    x = np.array([0.5, 3.25, 170.0, 1e22, -0.5])
    got = ops.ufunc(lambda x: (ops.lgamma(x), np.sin(x), np.tan(x), np.fmod(x, 0.3)))(x)
    for own, function in zip(
        got, (math.lgamma, np.sin, np.tan, lambda x: np.fmod(x, 0.3)), strict=True
    ):
        assert_same(own, np.array(list(map(function, x))), ulps=16)


def test_blocks_of_every_kind_are_freed():
    def blocks(n):
        total = 0.0
        for k in range(20):
            total += np.zeros(n + k).sum() + np.sort(-np.arange(n + k) * 1.0)[0]
        return total, np.zeros(n)

    compiled = ops.jit(blocks)
    for n in 3, 5000, 600_000:
        np.testing.assert_equal(compiled(n), blocks(n))


def test_a_recursion_ends_before_a_threads_stack_does():
    @njit
    def count(n):
        return 0 if n == 0 else count(n - 1) ^ n

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count, 5000).result() == 5000
        assert isinstance(pool.submit(count, -1).exception(), RecursionError)


def test_another_process_compiles_nothing(tmp_path):
    (tmp_path / "own.py").write_text("import opsmith\nf = opsmith.compile(lambda x: (x @ x).sum())")
    script = "import own; print(own.f(np.ones((9, 9))))"
    options = {"OPSMITH_CACHE_DIR": tmp_path / "caché", "PYTHONPATH": tmp_path}
    assert run_python(script, **options) == "729.0\n"
    silenced = "import opsmith.backends.cpu.compiler as c; c.Compiler.run = None\n"
    assert run_python(silenced + script, **options) == "729.0\n"
    cli("cache", "clear", env={**os.environ, "OPSMITH_CACHE_DIR": str(tmp_path / "caché")})
    assert not list((tmp_path / "caché").iterdir())


def test_a_compiler_that_is_abandoned_is_killed(tmp_path):
    started, begun = tmp_path / "started", time.monotonic()
    script = "import sys, time; open(sys.argv[1], 'w').close(); time.sleep(200)"
    with in_parallel(Compiler((sys.executable, "-c", script)).run, [str(started)]):
        while not started.exists() and time.monotonic() < begun + 60:
            time.sleep(0.05)
    assert started.exists() and time.monotonic() < begun + 100


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_a_model_is_built_and_loaded(weights, tmp_path):
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(1024, 1100)).astype("f4"), rng.normal(size=(5, 1024)).astype("f4")
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[n, 1024] x) => (float[n, 1100] y)'
        "{ p = MatMul(x, w)\ny = Relu(p) }"
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(proto, tmp_path / "m.onnx")
    dist = tmp_path / "modèle 模型"
    for _ in range(2):  # the second replaces the first
        options = "--target", "native", "--weights", weights
        cli(
            "build",
            tmp_path / "m.onnx",
            *options,
            "-o",
            dist,
            env={**os.environ, "PYTHONUTF8": "1"},
            encoding="utf-8",
        )
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", dist.name}
    built = ops.load(dist)
    for rows in x, x[:1]:
        wanted = np.maximum(rows @ w, 0)
        error = np.linalg.norm(built.forward(rows) - wanted) / np.linalg.norm(wanted)
        assert error < (0.02 if weights == "int8" else 1e-5)
    (tmp_path / "empty").touch()
    refused(
        ValueError, "not a whole weights file", lambda: ops.load(dist, weights=tmp_path / "empty")
    )
    refused(ValueError, "No such file", lambda: ops.load(dist, weights=tmp_path / "none"))
