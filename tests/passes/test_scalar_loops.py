"""Innermost loops whose branches become selects, and whose costly terms run ahead in vectors."""

import math
import random

import numpy as np
import pytest
from support import seeds

import opsmith as ops
import opsmith.numba as numba
from opsmith.backends.cpu import fission
from opsmith.passes import schedule

TERMS = """a[i]; b[i]; o[i]; a[n - 1 - i]; b[k]; m[i, 1]; m[k, i % 3]; i * 0.01; s; t; o[i - 1]
    a[at[i]]; b[i + k]; at[i] * 0.5; math.floor(b[i] * 3)""".replace("\n", ";").split(";")
FUNCTIONS = "np.exp({}); np.sin({}); np.sqrt(abs({})); np.floor({}); {} / 3; np.tanh({}); -{}"
STATEMENTS = [
    *("o[i] = {0}", "o[i] += {0}", "a[i] = {0}", "s += {0}", "s -= {0}", "t = {0}", "c += 1"),
    *("s = s * 0.5 + {0}", "c += at[i]", "c -= {0} > 0", "o[at[i]] = {0}", "b[k] = {0}"),
]


def term(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice(TERMS).strip()
    if rng.random() < 0.5:
        return rng.choice(FUNCTIONS.split("; ")).format(f"({term(rng, depth - 1)})")
    x, y = term(rng, depth - 1), term(rng, depth - 1)
    return rng.choice([f"({x} + {y})", f"({x} * {y})", f"({x} if {y} > 0.1 else 0.25 * {x})"])


def statement(rng, depth=2):
    if not depth or rng.random() < 0.5:
        return [rng.choice(STATEMENTS).format(term(rng))]
    test = rng.choice(["{} > 0", "{} < 0.3 and {} > -1", "{} > 1 or {} < 0"])
    lines = [f"if {test.format(term(rng, 1), term(rng, 1))}:"]
    way_out = [rng.choice(["continue", "if a[i] > 2.5: break"])]
    lines += ("    " + x for x in (way_out if rng.random() < 0.15 else statement(rng, depth - 1)))
    if rng.random() < 0.3:
        lines += ["else:", *("    " + x for x in statement(rng, depth - 1))]
    return lines


def drawn(seed, path):
    rng = random.Random(seed)
    bounds = rng.choice(["n", "1, n", "n - 1, 0, -1", "0, n, 3", "at[0], n"])
    lines = ["import math", "import numpy as np", "def f(a, b, o, m, at, n, k):"]
    lines += ["    s, t, c = a[0] * 0, a[0] * 0, at[0] * 0", f"    for i in range({bounds}):"]
    lines += (" " * 8 + x for _ in range(rng.randint(1, 3)) for x in statement(rng))
    path.write_text("\n".join([*lines, "    return s, t, c"]))
    exec(compile(path.read_text(), path, "exec"), names := {})
    return names["f"]


def outcome(function, seed, n, way):
    rng, dtype = np.random.default_rng(seed), (np.float64, np.float32)[seed % 3 == 0]
    a, b, o = rng.standard_normal((3, 2 * n + 9)).astype(dtype)[:, :: 1 + (way == "stepped")]
    o = a if way == "same" else a[1:] if way == "shifted" else o
    b = b[: n - 3] if way == "short" and n > 9 else b
    try:
        found = function(a, b, o, rng.random((n + 3, 3)), rng.integers(0, n, n), n, 2)
    except (IndexError, OverflowError, ValueError) as error:
        found = [str(error)]
    return [np.asarray(x).tobytes() for x in (*found, a, b, o)]


@pytest.mark.parametrize("seed", seeds(10))
def test_a_loop_has_the_bits_and_the_errors_of_its_plain_form(seed, tmp_path, monkeypatch):
    ways = ["apart", *random.Random(seed).sample(["stepped", "same", "shifted", "short"], 1)]
    calls = [(seed, n, way) for way in ways for n in (200, 1, 65)]
    jitted = ops.jit(drawn(seed, tmp_path / "loop.py"))
    found = [outcome(jitted, *call) for call in calls]
    monkeypatch.setattr(fission, "_MOST_TERMS", 0)
    monkeypatch.setattr(schedule, "convert_branches", lambda x: x)
    plain = ops.jit(drawn(seed, tmp_path / "loop.py"), name="plain")
    for call, own in zip(calls, found, strict=True):
        assert own == outcome(plain, *call), call


def entropy(p):
    total, count = 0.0, 0
    for i in range(len(p)):
        if p[i] > 0:
            total -= p[i] * math.log(p[i])
            count += 1
    return total, count


def test_a_term_under_a_branch_runs_ahead_in_vectors():
    jitted, p = ops.jit(entropy), np.random.default_rng(0).uniform(-1, 1, 1000)
    assert jitted(p) == pytest.approx(entropy(p), 1e-14)
    assert "load_lanes<Memory<f64" in jitted.source(p)


def weighted(x, weights, is_weighted):
    w, total = None, 0.0
    for _ in range(int(is_weighted[0])):
        w = weights * 2
    for i in range(len(x)):
        if w is not None:
            total += np.exp(w[i])
    return total


def test_an_array_that_may_be_none_is_not_read_ahead():
    jitted, x = numba.njit(weighted), np.ones(100)
    for flag in np.arange(2)[:, None]:
        assert jitted(x, x, flag) == pytest.approx(weighted(x, x, flag))


def counted(x, count):
    for v in x:
        if v > 0:
            count += 1
    return count + count


def test_a_count_that_outgrows_its_bits_is_refused_after_its_loop():
    jitted, x = ops.jit(counted), np.arange(-5.0, 100)
    assert jitted(x, 3) == counted(x, 3) and jitted(x, 2**62 - 100) == counted(x, 2**62 - 100)
    with pytest.raises(OverflowError):
        jitted(x, 2**62 - 99)
