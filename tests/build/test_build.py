import ctypes
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_same, cli, random_array, refused, run, run_python, scrambled

import opsmith as ops
from opsmith.backends.cpu import targets
from opsmith.operators.modules import run_file

HERE = Path(__file__).parents[1]
SOURCE = (HERE / "built_api.py").read_text()
needs_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 targets")


def build(folder, source, selection=None, *options, name="t", **kwargs):
    (folder / "ops.py").write_text(source)
    if selection is not None:
        selection = (
            selection
            if isinstance(selection, ops.Selection)
            else ops.Selection.from_dict(selection)
        )
        selection.save(folder / "s.yaml")
        options += ("--select", "s.yaml")
    return cli("build", "ops.py", "--name", name, "-o", "dist", *options, cwd=folder, **kwargs)


def keyed(**keys):
    table = {
        name.replace("__", "::").replace("_out", ".out"): found for name, found in keys.items()
    }
    return {
        "operators": {
            n: {"include_all_overloads": False, "is_used_for_training": False} for n in table
        },
        "et_kernel_metadata": table,
    }


API = keyed(opsmith__swiglu=["default"], opsmith__dense=["default"])


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.slow
def test_the_example(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    example = HERE.parent / "examples/deploy"
    said = run(example / "run.sh", tmp_path, env={**os.environ, "PATH": path})
    first, second = re.findall(r"^0\.\d+ .*", said, re.M)
    assert first == second == "0.4234 0.5766 0.3903 0.6097"
    library = tmp_path / "dist/libmylib.so"
    symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
    assert all(s.startswith("mylib_") and "unused" not in s and "sigmoid" not in s for s in symbols)
    needed = re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", library))
    assert set(needed) <= {"libc", "libm", "libpthread"}
    assert "GLIBC" not in run(
        "readelf", "-V", library
    )  # `make test-versions` runs it on an old one


@pytest.mark.slow
def test_cmake_builds_the_sources_and_sanitizers_find_nothing(tmp_path):
    build(tmp_path, SOURCE, API, "--target", "native")
    checks = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    run("cmake", "-S", "dist", "-B", "b", f"-DCMAKE_CXX_FLAGS={checks}", cwd=tmp_path)
    run("cmake", "--build", "b", "--target", "t_static", "-j2", cwd=tmp_path)
    strict = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", *checks.split())
    run("cc", *strict, HERE / "built_api.c", "-Idist", "b/libt.a", "-lm", "-lpthread", cwd=tmp_path)
    assert run(tmp_path / "a.out") == "ok\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m", "all"])
def test_cmake_takes_a_name_that_means_something_else_there(name, tmp_path):
    build(tmp_path, SOURCE, keyed(opsmith__swiglu=["v1/6;0|6;0"]), "--target", "native", name=name)
    run("cmake", "-S", "dist", "-B", "b", cwd=tmp_path)
    run("cmake", "--build", "b", cwd=tmp_path)
    assert getattr(ctypes.CDLL(tmp_path / f"b/lib{name}.so"), f"{name}_abi_version")() == 1


@needs_x86
def test_one_build_runs_on_old_and_new_processors(tmp_path):
    build(tmp_path, SOURCE, API)
    run(
        "cc",
        HERE / "built_api.c",
        "-Idist",
        "-Ldist",
        "-lt",
        "-lm",
        "-Wl,-rpath,dist",
        cwd=tmp_path,
    )
    assert run("./a.out", cwd=tmp_path) == "ok\n"
    assert run("qemu-x86_64", "-cpu", "qemu64", "./a.out", cwd=tmp_path) == "ok\n"
    build(tmp_path, SOURCE, API, "--target", "avx2")
    assert "lacks avx2" in run("qemu-x86_64", "-cpu", "qemu64", "./a.out", cwd=tmp_path, fails=True)


# A cross build comes from zig. Each test links it with the compiler that the target's users have.
CALLER = (HERE / "built_api.c", "-Idist", "-Wl,--fatal-warnings")


@pytest.mark.slow  # zig first builds musl
def test_musl(tmp_path):
    build(tmp_path, SOURCE, API, "--target", "native-musl")
    for link in (["dist/libt.a", "-static"], ["dist/libt.so", "-Wl,-rpath,dist"]):
        run("musl-gcc", *CALLER, *link, "-lm", "-lpthread", cwd=tmp_path)
        assert run("./a.out", cwd=tmp_path) == "ok\n"


@pytest.mark.parametrize(
    ("target", "links"),
    [
        ("aarch64-linux-gnu", ["dist/libt.so", "dist/libt.a", "-static dist/libt.a"]),
        # Debian has no musl to cross-link with. The archive asks only for what glibc has too.
        pytest.param("aarch64-musl", ["dist/libt.a"], marks=pytest.mark.slow),
    ],
)
def test_aarch64(target, links, tmp_path):
    build(tmp_path, SOURCE, API, "--target", target)
    emulator = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", "LD_LIBRARY_PATH=dist")
    for link in links:
        run("aarch64-linux-gnu-gcc", *CALLER, *link.split(), "-lm", "-lpthread", cwd=tmp_path)
        assert run(*emulator, "./a.out", cwd=tmp_path) == "ok\n"


@pytest.mark.slow
def test_wasm(tmp_path):
    build(tmp_path, SOURCE, API, "--target", "wasm32")
    stack = "-Wl,-z,stack-size=1048576"
    run(
        "clang", "--target=wasm32-wasi", *CALLER, "dist/libt.a", stack, "-o", "a.wasm", cwd=tmp_path
    )
    assert run("node", "--no-warnings", HERE / "run_wasi.mjs", "a.wasm", cwd=tmp_path) == "ok\n"
    listing = (
        "const {Module} = WebAssembly; Module.exports(new Module(fs.readFileSync('dist/t.wasm')))"
    )
    assert "t_swiglu_out" in run("node", "-p", listing, cwd=tmp_path)
    refused(ValueError, "built for wasm32", lambda: ops.load(tmp_path / "dist"))


RECORDED = """\
import numpy as np, opsmith as ops
weight = np.arange(40 * 37, dtype="f4").reshape(40, 37) % 5

@ops.ufunc(mutates=("p", "m"))
def step(p, g, m, *, lr):
    return p - lr * (m + g), m + g

@ops.ufunc
def half(x, *, default='*/ "??/\\\\'):
    return x * 0.5 + len(default)

@ops.compile
def project(x, bias=None, *, axis=(0,)):
    y = x @ weight
    return (y if bias is None else y + bias).sum(axis), ops.take(x, ops.argmax(y, 0), axis=0)
"""


def calls(m, aten):
    rng = np.random.default_rng(0)
    x, p, n = (scrambled(rng, random_array(rng, (9, 40), "float32")).copy("K") for _ in range(3))
    whole = np.int32([1, 2, 3])
    m.step(p, x, n, lr=0.5)
    return [
        *(p, n, m.half(whole), m.half(x, default="ab"), m.half.inplace(x.copy())),
        *m.project(x),
        *m.project(x[::2], x[:5, :1], axis=(1,)),
        *(aten.add(whole, whole, alpha=2), aten.mul(whole, 2), aten.mul(whole, 0.5)),
        *(aten.add(x, np.array(2.0)), aten.add(x, 2, out=np.empty((9, 40)))),
        *(aten.clamp(x, max=0), aten.softmax(x, 0), aten.sum(x, dtype="float64"), *aten.max(x, 1)),
    ]


def test_whatever_was_recorded_runs_alike(tmp_path):
    (tmp_path / "ops.py").write_text(RECORDED)
    module = type("Module", (), run_file(tmp_path / "ops.py"))
    with ops.record() as recording:
        wanted = calls(module, ops.aten)
    build(tmp_path, RECORDED, recording.selection, "--target", "native")
    built = ops.load(tmp_path / "dist")
    for got, expected in zip(calls(built, built), wanted, strict=True):
        assert_same(got, expected)
    run("cc", "-fsyntax-only", "-Wall", "-Werror", "-trigraphs", "-xc", tmp_path / "dist/t.h")
    x = np.ones((3, 40), "f4")
    assert_same(built.project(x)[0], module.project(x)[0])
    refused(TypeError, r"x=float64\[3, 40\].*opsmith trace", lambda: built.half(x.astype("f8")))
    refused(TypeError, "dim=1", lambda: built.softmax(x, 1))
    refused(ValueError, "do not fit", lambda: built.project(x.T))
    refused(AttributeError, "no operator", lambda: built.exp)
    refused(TypeError, "mask", lambda: built.half(np.ma.masked_equal(x, 1)))
    rows, turned = pd.DataFrame(x), pd.DataFrame(x[:, :1], index=[2, 1, 0])
    refused(TypeError, "labels differ", lambda: built.project(rows, turned, axis=(1,)))


@pytest.mark.slow
def test_selections_decide_the_dtypes(tmp_path):
    first, second = (keyed(aten__mul_out=[f"v1/{n};0|{n};0|{n};0|{n};0"]) for n in (4, 6))
    tagged = {"operators": {"opsmith::half": {}}, "kernel_metadata": {"other_cpu": ["Int"]}}
    a, b, c = map(ops.Selection.from_dict, (first, second, tagged))
    build(
        tmp_path,
        "import opsmith as ops\nhalf = ops.ufunc(lambda x: x * 0.5, name='half')",
        a | b | c,
        "--target",
        "native",
    )
    shutil.copytree(tmp_path / "dist", tmp_path / "one")
    build(tmp_path, "", b, "--target", "native", name="u")
    script = f"""
        one, other = ops.load({str(tmp_path / "one")!r}), ops.load({str(tmp_path / "dist")!r})
        for lib, dtype in (one, "i8"), (one, "f4"), (other, "f4"), (other, "i8"), (one, "f8"):
            x = np.array([3], dtype)
            try:
                print(lib.mul(x, x, out=x))
            except TypeError:
                print("no")
        print(one.half(np.int32([3])))
    """
    assert run_python(script, CXX="nothing").split() == ["[9]", "[9.]", "[9.]", "no", "no", "[1.5]"]


def test_schema_files_build_with_their_headers(tmp_path):
    (tmp_path / "k.yaml").write_text(
        "- func: n::class(Tensor new, *, Scalar int=2) -> Tensor\n"
        "  ufunc_inner_loop: f (Float, Int)\n"
        "- func: n::both_(Tensor(a!)[] self) -> ()\n  autogen: both\n"
    )
    (tmp_path / "k.h").write_text(
        "namespace ufunc { template <class T> T f(T x, T k) { return x * k; } }"
    )
    (tmp_path / "k.py").write_text("def both(xs): return [x + 1 for x in xs]")
    lib = ops.Library.from_yaml(tmp_path / "k.yaml", [tmp_path / "k.h", tmp_path / "k.py"])
    x, y = np.ones(3), np.ones((2, 2), "i1")
    with ops.record() as recording:
        lib.both_(lib.both([x, y]))
    (recording.selection | ops.Selection.from_names(["n::class"])).save(tmp_path / "s.yaml")
    assert "how many tensors" in cli("build", "k.yaml", "-o", "d", cwd=tmp_path, fails=True)
    cli("build", "k.yaml", "--select", "s.yaml", "--target", "native", "-o", "d", cwd=tmp_path)
    built = ops.load(tmp_path / "d")
    assert built["class"](np.int32([2]), int=4) == 8 and built["n::class"](np.float32([2])) == 4
    built.both_(results := built.both([x, y]))
    assert [result.tolist() for result in results] == [[3] * 3, [[3, 3]] * 2]


def test_what_cannot_be_built_is_named_at_once(tmp_path):
    source = SOURCE + "open_ = ops.compile(lambda x: x.sum(), name='open')\n"
    source += "loop = ops.ufunc(lambda x, *, n: x * n, name='loop', static='n')"
    names = ["opsmith::open", "opsmith::loop", "opsmith::swigul", "quantized::add"]
    said = build(tmp_path, source, ops.Selection.from_names(names), fails=True)
    for wanted in (
        "annotate them",
        "n specialises",
        "Did you mean 'opsmith::swiglu'",
        "quantized::add",
    ):
        assert wanted in said
    assert not (tmp_path / "dist").exists()
    selection = ops.Selection.from_names(["opsmith::swiglu", "aten::nope", "aten::round.decimals"])
    assert "warning" in build(tmp_path, source, selection, "--allow-missing", "--target", "native")
    assert "--name" in build(tmp_path, source, name="../x", fails=True)
    assert "would define X_OK" in build(tmp_path, source, name="x", fails=True)


@pytest.mark.slow
def test_the_folder_is_reproducible_and_replaced_whole(tmp_path):
    one, other = tmp_path / "a", tmp_path / "b é"
    for folder in (one, other):
        folder.mkdir()
        cache = {**os.environ, "OPSMITH_CACHE_DIR": str(folder / "cache")}
        build(folder, SOURCE, None, "--target", targets.runnable()[0].name, env=cache)
    before = contents(one / "dist")
    assert before == contents(other / "dist")
    build(one, SOURCE, fails=True, env={**os.environ, "CXX": "false"})
    assert contents(one / "dist") == before and len(list(one.iterdir())) == 3
    (one / "dist/notes.txt").write_text("mine")
    assert "notes.txt" in build(one, SOURCE, fails=True)

    manifest = json.loads((path := other / "dist/manifest.json").read_text())
    assert manifest["operators"][0]["signatures"][0]["promotion"] == "numpy"
    (other / "dist/libt.so").write_bytes(before[Path("libt.so")][:5000])
    refused(ValueError, "damaged", lambda: ops.load(other / "dist"))
    path.write_text(json.dumps({**manifest, "format_version": 99}))
    refused(ValueError, "newer", lambda: ops.load(other / "dist"))
