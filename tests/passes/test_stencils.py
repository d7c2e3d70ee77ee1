"""Loops whose borders are split off, and whose inner loops run for many outer trips at once."""

import random

import numpy as np
import pytest
from support import seeds

import opsmith as ops
import opsmith.numba as numba

INDICES = """{j}; {j} + {k}; {j} - {k}; {k}; {j} - 1; ({j} + {k} - 1) % n; ({j} - 1 + n) % n
    min({j} + {k}, n - 1); max({j} - {k}, 0); ({j} - 1 if {j} > 0 else n - 1); 2 * {j} + {k}
    {j} + {k} - w // 2; n - 1 - {j}; ({j} + 1) % len(a); i""".replace("\n", ";").split(";")
TESTS = """0 <= {j} + {k} - 1 < n; {j} - {k} >= 0; {j} + {k} < len(a); {j} != {k}; i * {j} == 0
    {j} == n - 1 or i == 0; {k} < 2; {j} > {k}; {x} > 0; {x} > s; {x} < 0.5 and {j} < n - 2"""
STATEMENTS = [
    *["s += {0}"] * 3,
    *("t = t * 0.5 + {0}", "c += 1", "c += {0} > 0", "s = max(s, {0})", "t, s = s, {0}"),
    *("o[j] += {0}", "g[j, 0] += {0}", "g[j, 1] -= {0}", "g[i, j] += {0}", "c = j + k"),
    *("s += math.sqrt({0} + 3.2)", "t += 1 / (2 + {0} * {0})"),
]
ENDINGS = [
    *("o[j] = s + t", "g[i, j] = s * c", "o[j] -= np.sqrt(abs(t))", "total += s + c"),
    *("if s > total: total = s", "if t > 9: break", "a[j] = s", "o[j - 1] = t", "g[j, 2] = c"),
]


def term(rng):
    def element():
        at = rng.choice(INDICES).strip()
        return rng.choice([f"a[{at}]", f"a[{at}]", f"m[i, {at}]", f"m[{at}, {{k}}]", "a[{k}]"])

    x = rng.choice([element(), f"{element()} * {element()}", f"{element()} - {{j}} * 0.01"])
    return f"({x})".format(j="j", k="k")


def statement(rng):
    line = rng.choice(STATEMENTS).format(term(rng))
    test = rng.choice(TESTS.replace("\n", ";").split(";")).strip().format(j="j", k="k", x=term(rng))
    ways = [line], [line], [f"if {test}: {line}"], [f"if not ({test}): continue", line]
    return rng.choice([*ways, [f"if {test}: {line}", f"else: t -= {term(rng)}"]])


def drawn(seed, path):
    rng = random.Random(seed)
    bounds = rng.choice(["n", "n", "1, n - 1", "len(o) // 3", "n - 1, -1, -1"])
    windows = rng.choice([["k in range(w)"]] * 3 + [["k in range(3)"], ["k in range(-w, w + 1)"]])
    windows = rng.choice([windows, windows, ["_ in range(w)", *windows], ["k in (1,)"]])
    lines = ["import math", "import numpy as np", "def f(a, o, m, g, n, w):", " total = a[0] * 0"]
    lines += [" for i in range(min(n, 3)):", f"  for j in range({bounds}):"]
    lines += [f"   s, t, c = {rng.choice(['a[0] * 0', 'a[j]', 'o[j]'])}, a[0] * 0, 0"]
    lines += rng.choice([[], [], ["   o[j] = 0"]])
    lines += (" " * d + f"for {x}:" for d, x in enumerate(windows, 3))
    body = (x for _ in range(rng.randint(1, 2)) for x in statement(rng))
    lines += (" " * (3 + len(windows)) + x for x in body)
    lines += ("   " + x for x in rng.sample(ENDINGS, 2))
    path.write_text("\n".join([*lines, " return total"]))
    exec(compile(path.read_text(), path, "exec"), names := {})
    return names["f"]


def outcome(function, seed, n, w, way):
    rng, size = np.random.default_rng(seed), n if way == "tight" else 2 * n + 9
    a, o = rng.standard_normal((2, 2 * size))[:, :: 2 if way == "stepped" else 1][:, :size]
    m, g = rng.standard_normal((2, size + 3, size + 3))
    try:
        found = function(a, a if way == "same" else o, m, m if way == "same" else g, n, w)
    except (IndexError, ValueError) as error:
        found = isinstance(error, IndexError)
    return [np.asarray(x).tobytes() for x in (found, a, o, m, g)]


@pytest.mark.parametrize("seed", seeds(12))
def test_a_nest_has_the_bits_and_the_errors_of_python(seed, tmp_path):
    function = drawn(seed, tmp_path / "nest.py")
    jitted, way = ops.jit(function), random.Random(seed).choice(["stepped", "same", "tight"])
    for call in [(n, w, x) for x in ("apart", way) for n, w in ((75, 3), (2, 1), (21, 4), (30, 0))]:
        with np.errstate(all="ignore"):
            assert outcome(jitted, seed, *call) == outcome(function, seed, *call), call


def filtered(x, h):
    y = np.zeros(len(x))
    for i in range(len(x)):
        for k in range(len(h)):
            if i - k >= 0:
                y[i] += h[k] * x[i - k]
    return y


def forces(p):
    found = np.zeros_like(p)
    for i in range(len(p)):
        for j in range(len(p)):
            if i != j:
                x, y = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1]
                found[i, 0] += x / (x * x + y * y)
                found[i, 1] += y / (x * x + y * y)
    return found


def test_a_filters_taps_run_for_many_outputs_at_once():
    jitted, (x, h) = ops.jit(filtered), np.split(np.random.default_rng(0).random(207), [200])
    np.testing.assert_array_equal(jitted(x, h), filtered(x, h))
    assert "nest(col" in jitted.source(x, h)


def test_a_check_that_fails_in_one_lane_raises():
    jitted, p = numba.njit(forces), np.random.default_rng(0).random((99, 2))
    np.testing.assert_array_equal(jitted(p), forces(p))
    assert "nest(col" in jitted.source(p)
    p[90] = p[80]
    with pytest.raises(ZeroDivisionError):
        jitted(p)
