"""`jit` functions in built libraries, against the same functions in plain Python."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from jit_programs import PROGRAMS
from programs import check
from support import cli, refused, run, run_python, seeds
from test_build import build, contents
from test_jit_random import CALLS, Writer, arguments, outcome

import opsmith as ops
from opsmith.build.declared import declared_variants
from opsmith.build.exports import choose
from opsmith.frontend.tracing.promotion import NUMPY
from opsmith.operators import observers
from opsmith.operators.modules import run_file
from opsmith.operators.operator import engine_of

HERE = Path(__file__).parents[1]
SOURCE, CALLER = (HERE / "built_jit.py").read_text(), (HERE / "built_jit.c", "-Idist")
HEAD = "import itertools, math, numpy as np, opsmith as ops\nV = ops.Tensor(['N'], 'float64')\n"
NATIVE = ("--target", "native")


def module(folder, text):
    (folder / "ops.py").write_text(HEAD + text)
    return run_file(folder / "ops.py")


def recorded(functions, calls):
    """A selection of these calls. It spares running them, which would compile each twice."""
    with ops.record() as recording:
        for name, args in calls:
            observers.notify(engine_of(functions[name]).observed(args, {}, False))
    return recording.selection


def built(folder, selection, *options):
    build(folder, (folder / "ops.py").read_text(), selection, *NATIVE, *options)
    return ops.load(folder / "dist")


@pytest.mark.slow
def test_the_example(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    said = run(HERE.parent / "examples/solver/run.sh", tmp_path, env={**os.environ, "PATH": path})
    numpys, *_, ours, error = said.splitlines()
    assert numpys == ours and ours.startswith("112 iterations")
    assert error == "opsmith::solve: ArithmeticError: it did not converge"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jit")
    assert "helper is not built: nothing says what x may be" in build(folder, SOURCE, None, *NATIVE)
    return folder


def test_schemas_mark_what_is_written(folder):
    entries = json.loads((folder / "dist/manifest.json").read_text())["operators"]
    assert [x["schema"] for x in entries if "errors" in x] == [
        "opsmith::drain(Tensor(a!) x, float floor) -> (Tensor, int)",
        "opsmith::gather(Tensor a, Tensor rows, Tensor(a!) out) -> Tensor",
        "opsmith::ramp(int n, bool reverse=False) -> Tensor",
        "opsmith::smooth(Tensor(a!) u, int steps=1) -> Tensor(a!)",
    ]


def test_annotations_serve_every_integer(tmp_path):
    text = """TABLE = np.array([1.0, 2.0, 3.0])
@ops.jit
def step(x: V, a: int, b: int):
    if a < b:
        x += 1
    else:
        x[b] -= 1
    return a // 2
@ops.jit
def pick(x: V, k: int):
    return x * TABLE[k]
"""
    plain = module(tmp_path, text)
    library = built(tmp_path, None)
    for a, b in ((1, 2), (2, 1), (2, -1), (2**40, 0), (-(2**62), 0)):
        x, y = np.ones(2), np.ones(2)
        assert library.step(x, a, b) == plain["step"].py_func(y, a, b)
        assert x.tolist() == y.tolist()
    assert [library.pick(np.ones(1), k)[0] for k in range(-3, 3)] == [1, 2, 3, 1, 2, 3]
    with pytest.raises(IndexError):
        library.pick(np.ones(1), 3)
    with pytest.raises(IndexError):
        library.step(np.ones(2), 9, 2)


def test_annotations_serve_any_sizes_and_numbers(folder):
    library, plain = ops.load(folder / "dist"), run_file(folder / "ops.py")
    for size, n in ((0, 2), (1, 1), (2, -3), (7, 0), (50, 3), (20_000, 2)):
        rng = np.random.default_rng(size)
        x, a, rows = (
            rng.random(size),
            rng.random((size % 99 + 1, 9)),
            rng.permutation(size % 99 + 1),
        )
        calls = {"smooth": (x, n), "drain": (x, 0.5), "gather": (a, rows, a[:, 0] * 0)}
        for name, args in (calls | {"ramp": (size, n > 0)}).items():
            check(library[name], plain[name].py_func, *args)
    assert library.smooth(x) is x and type(library.drain(x, floor=2)[1]) is int
    assert library.double(x[:2]).tolist() == (2 * x[:2]).tolist()


def test_calls_that_do_not_fit_write_nothing(folder):
    library, a, rows = ops.load(folder / "dist"), np.ones((4, 4)), np.arange(4)
    frozen, out = np.broadcast_to(np.ones(4), 4), np.zeros(4)
    for kind, message, call in (
        (ValueError, "it writes to u, which must be writeable", lambda: library.smooth(frozen)),
        (TypeError, "it writes to u, which must be a NumPy", lambda: library.smooth(np.float64(1))),
        (ValueError, "a must be in C order", lambda: library.gather(a.T, rows, out)),
        (ValueError, "out, which overlaps a", lambda: library.gather(a, rows, a[1])),
        (ValueError, "rows overlaps", lambda: library.gather(a, out.view(">i8"), out)),
        (ValueError, r"rows.shape\[0\].*int64\[3\]", lambda: library.gather(a, rows[1:], out)),
        (TypeError, "not built for .*int64", lambda: library.smooth(rows)),
        (TypeError, "steps must be int", lambda: library.smooth(out, 0.5)),
    ):
        refused(kind, message, call)
    assert (a == 1).all() and not out.any()
    refused(IndexError, r"ops.py:\d+: an index", lambda: library.gather(a, rows + 1, out))
    assert out.tolist() == [8, 8, 8, 0]  # as in Python
    refused(ValueError, "Diverged: row", lambda: library.gather(a - rows[:, None], 3 - rows, out))


def test_the_c_api(folder):
    run("cc", *CALLER, "dist/libt.a", "-lm", "-lpthread", cwd=folder)
    assert run(folder / "a.out") == "ok\n"


@pytest.mark.slow
def test_sanitizers_find_no_fault_and_no_leak(folder):
    checks = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    run("cmake", "-S", "dist", "-B", "b", f"-DCMAKE_CXX_FLAGS={checks}", cwd=folder)
    run("cmake", "--build", "b", "--target", "t_static", "-j2", cwd=folder)
    strict = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", *checks.split())
    run("cc", *strict, *CALLER, "b/libt.a", "-lm", "-lpthread", cwd=folder)
    assert run(folder / "a.out") == "ok\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "compiler", "runner"),
    [
        ("x86_64", "cc", "qemu-x86_64 -cpu qemu64"),
        ("aarch64", "aarch64-linux-gnu-gcc -static", "qemu-aarch64"),
        ("native-musl", "musl-gcc -static", "env"),
        (
            "wasm32",
            "clang --target=wasm32-wasi -Wl,-z,stack-size=1048576",
            f"node --no-warnings {HERE / 'run_wasi.mjs'}",
        ),
    ],
)
def test_other_targets(target, compiler, runner, tmp_path):
    build(tmp_path, SOURCE, None, "--target", target)
    run(*compiler.split(), *CALLER, "dist/libt.a", "-lm", "-lpthread", "-o", "a.out", cwd=tmp_path)
    assert run(*runner.split(), "./a.out", cwd=tmp_path) == "ok\n"


RECORDED = """
@ops.jit(static="order", name="own::shift")
def shift(x, y, by, *, order=1, out=None):
    if len(x) > 10:
        y[1:] = x[:-1] ** order + by
    if out is not None:
        out += 1
    return y[::-1]

@ops.jit
def find(x, wanted):
    for i in range(len(x)):
        if x[i] == wanted:
            return x[i:].sum(), i
    return 0, -1

@ops.jit
def turns(x, n):
    first, last, count = x + 1, np.zeros(len(x)), np.zeros(2)
    for _ in range(n):
        before, last = last, first * 2
        first += before
        count += 1
    return first, first[::-1], last, count, first

if __name__ == "__main__":
    x = np.ones(40)
    turns(x, 1)
    for n in range(11, 20):
        shift(x[:n], x[20 : 20 + n], n)
    shift(x[:5], x[5:10], 1)
    shift(x[::2], x[1::2], by=-1, order=2, out=np.zeros(()))
    find(np.ones(3, np.float32), np.float32(1))
"""


@pytest.mark.slow
def test_recorded_calls_bring_their_layouts_and_settings(tmp_path):
    plain = module(tmp_path, RECORDED)
    cli("trace", "-o", "s.yaml", "ops.py", cwd=tmp_path)
    selection = ops.Selection.load(tmp_path / "s.yaml")
    assert len(selection.build_features) == 5  # one for each trace
    library = built(tmp_path, selection)

    def outcomes(call):
        found = []
        for function in (library["own::shift"], plain["shift"].py_func):
            x, out = np.arange(60.0), np.zeros(())
            found.append((call(function, x, out).tolist(), x.tolist(), out.item()))
        return found

    for call in (
        lambda f, x, out: f(x[:30], x[30:], 7),
        lambda f, x, out: f(x[:2], x[3:5], 7),
        lambda f, x, out: f(x[:20], x[30:50], -5, order=2, out=out),
        lambda f, x, out: f(x[::-3], x[10:30], -5, order=2, out=out),
    ):
        ours, theirs = outcomes(call)
        assert ours == theirs
    x = np.arange(60.0)
    refused(ValueError, "built for 0 <= by, unlike", lambda: library.shift(x[:30], x[30:], -1))
    refused(TypeError, "not built for .*order=3", lambda: library.shift(x[:30], x[30:], 1, 3))
    for n in (0, 1, 3):
        check(library.turns, plain["turns"].py_func, x, n)
    small = np.float32([3, 1, 2])
    assert library.find(small, np.float32(1)) == (3, 1) and library.find(small, small[0] * 9) == (
        0,
        -1,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x: V):\n  x += 1\n  return np.linalg.det(np.diag(x))", r"ops.py:6: it calls det in Py"),
        ("x: V):\n  print(x)", r"ops.py:5: it calls print"),
        ("x: V):\n  W[0] = x[0]", r"ops.py:5: .*`W`"),
        ("x: V):\n  return {'x': x}", "ops.py:5: .*this dict is none"),
        ("x: V):\n  return (x,)", "two or more"),
        ("x: V):\n  if x[0]:\n    return x", r"1 result\(s\) at .*ops.py:6, and 0 result"),
        ("x: V):\n  if x[0]:\n    return x\n  return x[0]", "float64 of rank 1 .* rank 0"),
        ("x: V):\n  return 2**60 + len(x) if x[0] else 0.5", "may be float64 or int64"),
        ("x: V, y: V):\n  return x is y", "`x is y`, which has no meaning in C"),
        ("x: V):\n  return np.stack([x[k:].sum() for k in list(range(len(x)))])", "to be fixed"),
        ("x: V, n: int):\n  return x.sum(axis=n)", r"This is for \(x=float64\[24\], n=3\)"),
        ("x: V):\n  x[0] = 1\n  raise KeyError('no')", "it never returns: 'no'"),
        ("x: V, g=np.tanh):\n  return g(x)", "g is a ufunc, which C cannot pass"),
        ("x: V, n):\n  return x * n", "nothing says what n may be"),
        ("*xs):\n  return xs[0]", r"cannot pass `\*xs`"),
    ],
)
def test_what_cannot_be_built_is_refused(text, message, tmp_path):
    module(tmp_path, f"@ops.jit\ndef f({text}\nW = np.ones(3)")
    declared = declared_variants([tmp_path / "ops.py"], None)
    refused(
        ValueError,
        f"(?s)f is not built: .*{message}",
        lambda: choose(declared, ops.Selection.all(), False, NUMPY),
    )


def test_helpers_do_not_clash_with_operators(tmp_path):
    text = "def f(x: V):\n  return x\na, b = ops.jit(lambda x: x), ops.jit(lambda x: -x)\n"
    module(tmp_path, text + "c, d = ops.compile(f), ops.jit(lambda x: x, name='f')")
    contents = choose(
        declared_variants([tmp_path / "ops.py"], None), ops.Selection.all(), False, NUMPY
    )
    assert "f_out" in [x.function for x in contents.exports] and len(contents.warnings) == 1


def test_what_a_selection_cannot_build_is_refused(tmp_path):
    functions, x = module(tmp_path, "@ops.jit\ndef f(x, k=1):\n  return x * k"), np.ones(2)
    declared = declared_variants([tmp_path / "ops.py"], None)

    def chosen(selection, device="cpu"):
        return choose(declared, selection, False, NUMPY, device).exports

    one, other = (recorded(functions, [("f", (x, k))]) for k in (1, 0.5))
    refused(ValueError, "k is (int|float) in one call .* Annotate", lambda: chosen(one | other))
    refused(ValueError, "microcontroller", lambda: chosen(one, "bare"))
    refused(ValueError, "on a GPU", lambda: chosen(one, "cuda"))
    refused(ValueError, "x is a list", lambda: chosen(recorded(functions, [("f", ([x], 1))])))
    saved = one.to_dict()
    for old, new, message in (('"k"', '"j"', "other parameters"), ("dense", "?", "damaged")):
        changed = saved | {"build_features": [x.replace(old, new) for x in saved["build_features"]]}
        refused(
            ValueError, message, lambda changed=changed: chosen(ops.Selection.from_dict(changed))
        )
    (export,) = chosen(ops.Selection.from_dict(saved | {"build_features": []}))  # a key alone
    assert str(export.variants[0].schema) == "opsmith::f(Tensor x, int k=1) -> Tensor"


def test_a_call_on_tensors_is_recorded_with_their_rules(tmp_path):
    text = "@ops.jit\ndef f(x, n):\n  for _ in range(n):\n    x.add_(1)\n  return x / 2"
    function, x = module(tmp_path, text)["f"], torch.zeros(3, dtype=torch.int64)
    with ops.record() as recording:
        function(x, 2)
    assert x.tolist() == [2, 2, 2] and list(recording.selection.operators) == ["opsmith::f"]
    declared = declared_variants([tmp_path / "ops.py"], None)
    (export,) = choose(declared, recording.selection, False, NUMPY).exports
    assert export.signatures[0].text.endswith("-> float32")


def test_messages_hold_no_size_of_the_example(tmp_path):
    module(tmp_path, "@ops.jit\ndef f(x: V):\n  assert x[0] > 0, f'one of {len(x)} is {x[0]:.1f}'")
    declared = declared_variants([tmp_path / "ops.py"], None)
    (export,) = choose(declared, ops.Selection.all(), False, NUMPY).exports
    assert "AssertionError: one of <value> is <value>" in export.signatures[0].errors


@pytest.mark.slow
def test_the_same_input_gives_the_same_bytes(folder, tmp_path):
    build(tmp_path, SOURCE, None, *NATIVE, env={**os.environ, "PYTHONHASHSEED": "7"})
    assert contents(tmp_path / "dist") == contents(folder / "dist")


@pytest.mark.slow
def test_pytorch_calls_it(tmp_path):
    source = """
@ops.jit
def decay(x: ops.Tensor(["N"], "float32"), steps: int):
    for _ in range(steps):
        x.mul_(0.5)
    return x.max(dim=0).values, x.numel(), x
@ops.jit
def clear(x: V):
    x.zero_()
"""
    build(tmp_path, HEAD + source, None, "--torch", *NATIVE)
    script = f"""
        import torch
        torch.ops.load_library({str(tmp_path / "dist/libt.so")!r})
        x, y = torch.tensor([8.0, 16.0]), torch.ones(2, dtype=torch.float64)
        print(*(r.tolist() for r in torch.ops.opsmith.decay(x, 2)), x.tolist(), x._version)
        print(torch.ops.opsmith.clear(y), y.tolist())
        print(torch.ops.opsmith.decay(x.to("meta"), 2)[2].shape)
    """
    assert run_python(script).splitlines() == [
        "4.0 2 [2.0, 4.0] [2.0, 4.0] 1",
        "None [0.0, 0.0]",
        "torch.Size([2])",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1))
def test_drawn_programs(seed, tmp_path):
    texts = {
        f"f{k}": Writer(k).text().replace("def f", f"def f{k}")
        for k in range(3 * seed, 3 * seed + 3)
    }
    sources = "".join(f"\n@ops.jit\n{text}\n" for text in texts.values())
    functions = module(tmp_path, f"apart = np.asarray\n{sources}")
    calls = {name: [(k, *how) for k, how in enumerate(CALLS, seed)] for name in texts}
    selection = recorded(
        functions, [(name, arguments(*how)[1]) for name in texts for how in calls[name]]
    )
    library = built(tmp_path, selection)
    functions["apart"] = np.copy
    for name, text in texts.items():
        for how in calls[name]:
            assert outcome(library[name], *how) == outcome(functions[name].py_func, *how), text


# These call Python, or give what C cannot take.
_LEFT_OUT = {"masks", "early returns", "outside calls", "small dtypes", "a number of two types"}
_LEFT_OUT |= {"Python's lists and text", "calls that are picky", "comprehension"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in _LEFT_OUT])
def test_it_does_what_python_does(name, tmp_path):
    text = PROGRAMS[name] if "\n" in PROGRAMS[name] else "\n " + PROGRAMS[name].replace("; ", "\n ")
    functions = module(tmp_path, f"@ops.jit\ndef f(x, a, n):{text}")
    rng, pairs = np.random.default_rng(0), ((9, 3), (37, 2), (4, 0), (1, 1), (0, 2))
    calls = [(rng.normal(size=size), rng.normal(size=(size, size)), n) for size, n in pairs]
    library = built(tmp_path, recorded(functions, [("f", args) for args in calls]))
    for args in calls:
        check(library.f, functions["f"].py_func, *args)
