"""A new process takes a stored trace only where a trace of its own would be the same."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from worlds import EACH, X, assert_equal, world

import opsmith as ops
from opsmith.frontend.tracing.trace import Trace

HELPER = """
import enum, numpy, opsmith
GAIN, TABLE, FROZEN = 2.0, numpy.arange(3.0), opsmith.constant([1.0, 5.0])
class Mode(enum.IntEnum):
    FAST = 1
class Base: bias = 0.5
class Other: bias = 0.25
class Layer(Base):
    def __call__(self, x): return x + self.bias
def make(k): return lambda x: x * k
def helper(x, shift=1.0, *, power=2): return (x + shift) ** power + 10
layer, scaled, twin = Layer(), make(3.0), helper
inner = opsmith.ufunc(lambda x, *, by=4.0: x * by)
"""
MAIN = """
import helper, numpy as np, opsmith as ops
from opsmith.frontend.tracing.trace import Trace
def f(x):
    y = helper.layer(helper.helper(x)) * helper.GAIN + helper.scaled(x) + helper.TABLE[1]
    return helper.inner(y) + helper.FROZEN[1] + helper.Mode.FAST + (helper.twin is helper.helper)
x = np.array([1.5, -2.0, 4.0])
wanted, traces, active = f(x), [], Trace.active
Trace.active = lambda self: traces.append(1) or active(self)
for decorate in (ops.jit, ops.compile, ops.ufunc):
    np.testing.assert_allclose(decorate(f)(x), wanted, 1e-12)
    print("traced" if traces else "warm")
    traces.clear()
"""
WARM, TRACED = ["warm"] * 3, ["traced"] * 3


def start(folder, helper=HELPER):
    if helper:
        (folder / "helper.py").write_text(helper)
        (folder / "main.py").write_text(MAIN)
    own = {"OPSMITH_CACHE_DIR": str(folder / "cache"), "PYTHONHASHSEED": "random"}
    # Python's own cache would miss an edit that keeps the size, within one second.
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    command = [sys.executable, str(folder / "main.py")]
    return subprocess.Popen(command, env=os.environ | own, stdout=subprocess.PIPE, text=True)


def outcome(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed.split()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two processes fill its cache at once."""
    first = start(folder := tmp_path_factory.mktemp("project"))
    second = start(folder, None)
    assert "traced" in outcome(first) + outcome(second)
    return folder


def test_a_new_process_traces_nothing(project):
    assert outcome(start(project)) == WARM


def test_damage_is_a_miss(project):
    outcome(start(project))
    entries = sorted((project / "cache").glob("*.trace"))
    for k, entry in enumerate(entries):
        content = entry.read_bytes()
        entry.write_bytes([content[:-40], content.replace(b"GAIN", b"GONE"), b""][k % 3])
    assert outcome(start(project)) == TRACED
    for library in (project / "cache").glob("*.so"):
        library.unlink()
    assert outcome(start(project)) == TRACED
    assert outcome(start(project)) == WARM


def slow(*edit):
    return pytest.param(*edit, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ 10", "+ 11"),
        ("= 2.0,", "= 2.5,"),
        ("shift=1.0", "shift=1.5"),
        ("bias = 0.5", "bias = 0.75"),
        ("make(3.0)", "make(-3.0)"),
        ("[1.0, 5.0]", "[1.0, 6.0]"),
        slow("power=2", "power=3"),
        slow("Layer(Base)", "Layer(Other)"),
        slow("FAST = 1", "FAST = 2"),
        slow("x * by", "x - by"),
        slow("by=4.0", "by=4.5"),
        slow("make(3.0), helper", "make(3.0), make"),
    ],
)
def test_an_edit_to_another_file_is_seen(project, old, new):
    assert outcome(start(project, HELPER.replace(old, new))) == TRACED


def test_a_captured_array_is_read_again(project):
    """Only a `ufunc` has it compiled in."""
    outcome(start(project))
    edited = HELPER.replace("arange(3.0)", "arange(3.0) * 7")
    assert outcome(start(project, edited)) == ["warm", "warm", "traced"]


@pytest.fixture
def anew(monkeypatch):
    """Runs a program as a new process would: with new objects, from a file of the same name. Gives
    whether it was traced."""
    traces, active = [], Trace.active
    monkeypatch.setattr(Trace, "active", lambda self: traces.append(1) or active(self))

    def outcome(scope):
        args = scope["arguments"]()
        try:
            return scope["f"](*args), args, scope.get("LOG")
        except (KeyError, IndexError) as error:
            return isinstance(error, KeyError) and error.args

    def run(text, decorate=ops.jit):
        file = f"<{os.environ['PYTEST_CURRENT_TEST']} {os.getpid()}>"
        wanted = outcome(world(text))
        traces.clear()
        assert_equal(outcome(world(text, decorate, file)), wanted, decorate is ops.jit)
        return bool(traces)

    return run


@EACH
@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        ("def f(x, *, k=(2, 3)): return x * k[1]", "3)", "4)"),
        ("def f(x): return x * 0.0", "0.0", "-0.0"),
        ("K = 2\ndef f(x): return x * isinstance(K, bool)", "2", "True"),
        ("abs_ = 1\ndef f(x): return abs(x)", "abs_ = 1", "abs = np.negative"),
        (
            "A = object(); B = object()\ndef f(x): return x + {A: 1, B: 2}[A]",
            "B = object()",
            "B = A",
        ),
        ("class A: y = 1\na = A()\ndef f(x): return x + callable(a)", "y = 1", "__call__ = id"),
        ("M = str.upper\ndef f(x): return x + (M('a') == 'A')", "upper", "lower"),
        ("g = functools.cache(lambda: 2)\ndef f(x): return x * g()", "2", "3"),
        ("g = jit(lambda x: x * 2)\ndef f(x): return g(x)", "2", "3"),
        ("P = collections.namedtuple('P', 'a b')\ndef f(x): return P(x, -x)", "'a b'", "'b a'"),
        ("def f(x):\n import math\n return x * math.pi", "pi", "e"),
    ],
)
def test_what_a_trace_assumes_is_checked(anew, decorate, text, old, new):
    edited = text.replace(old, new)
    assert [anew(x, decorate) for x in (text, text, edited, text)] == [True, False, True, False]


@EACH
@pytest.mark.parametrize(
    "body",
    [
        "return x + [*{'a': 1, 'b': 2}.values()][[*{'a', 'b'}].index('a')]",
        "return x + hash('a') % 7",
        "return x + (id(S) == 0)",
        "return x + isinstance(S, Abstract)",
        "return x + len(inspect.signature(change).parameters)",
    ],
)
def test_what_depends_on_the_process_is_not_stored(anew, decorate, body):
    text = f"""
    import abc, inspect
    class Abstract(abc.ABC): pass
    S = types.SimpleNamespace()
    def f(x): {body}
    """
    assert anew(text, decorate) and anew(text, decorate)


@EACH
def test_an_effect_happens_in_each_process(anew, decorate):
    text = "LOG = []\ndef f(x):\n LOG.append(1)\n return x * 2"
    assert anew(text, decorate) and anew(text, decorate) == (decorate is not ops.jit)


@EACH
@pytest.mark.parametrize("error", ["Bad(3)", "Bad(f'not {v:.1f}')"])
def test_errors_are_of_this_process_classes(anew, decorate, error):
    text = f"""
    class Bad(KeyError): pass
    def f(x):
        v = {"x" if decorate is ops.ufunc else "x.min()"}
        if v < 0: raise {error}
        return x
    def arguments(): return (np.float64(-2)[...],)
    """
    assert anew(text, decorate) and not anew(text, decorate)


def test_other_sizes_and_kernels_that_were_left_for_later(anew):
    text = """
    def arguments(): return np.ones((N, 2)), 3
    def f(a, n):
        for _ in range(n): a[:] = np.sqrt(a + 1)
        return dict(total=a.sum() if len(a) > 2 else 0)
    """
    assert anew(text.replace("N", "5")) and not anew(text.replace("N", "20000"))
    text = "def arguments(): return (np.ones(N),)\ndef f(x): return x * 2 if len(x) > 2 else x * 3"
    assert [anew(text.replace("N", n), ops.compile) for n in "5719"] == [True, False, True, False]


def test_a_trial_holds_only_for_its_own_call(anew):
    text = "def arguments(): return np.eye(2), K\ndef f(a, k): return np.linalg.matrix_power(a, k)"
    assert [anew(text.replace("K", k)) for k in "223"] == [True, False, True]


def test_a_warm_operator_still_has_its_schemas():
    make = lambda: ops.compile(lambda a, b: a.reshape(7, 11) @ b, name="warm")
    operators = [make(), make()]
    for operator in operators:
        operator(np.ones(77), np.ones(11))
    assert operators[0].schemas == operators[1].schemas


def test_a_backward_pass_after_a_warm_start(monkeypatch):
    torch = pytest.importorskip("torch")
    for is_warm in (False, True):
        layer, state = torch.nn.Linear(3, 2).double(), {"k": 2.0}
        body = lambda x: (layer(x) * state["k"]).sin().sum()  # noqa: B023
        wanted = torch.autograd.grad(body(torch.tensor(X)), layer.weight)
        with monkeypatch.context() as patch:
            if is_warm:
                patch.setattr(Trace, "active", None)
            result = ops.compile(body, framework="torch")(torch.tensor(X))
        state["k"] = 5.0
        torch.testing.assert_close(torch.autograd.grad(result, layer.weight), wanted)


FOR_NUMBA = """
import sys, numba, numpy as np, opsmith.numba
from opsmith.frontend.tracing.trace import Trace
@numba.njit(error_model=sys.argv[1])
def ratio(a, b): return a / b
@numba.njit
def f(x):
    found = numba.typed.List.empty_list(numba.float64)
    for item in x: found.append(ratio(1.0, item))
    return found[-1]
traces, active = [], Trace.active
Trace.active = lambda self: traces.append(1) or active(self)
try: print(opsmith.numba.njit(f)(np.zeros(2)))
except ZeroDivisionError: print("raised")
print("traced" if traces else "warm")
"""


def test_helpers_that_numba_decorated_are_stored_with_their_options(tmp_path):
    pytest.importorskip("numba")
    (tmp_path / "main.py").write_text(FOR_NUMBA)
    env = os.environ | {"OPSMITH_CACHE_DIR": str(tmp_path / "cache")}
    printed = [
        subprocess.check_output([sys.executable, tmp_path / "main.py", model], env=env, text=True)
        for model in ("numpy", "numpy", "python")
    ]
    assert printed == ["inf\ntraced\n", "inf\nwarm\n", "raised\ntraced\n"]
