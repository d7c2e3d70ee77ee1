"""Helpers that are called from so many places that they become subroutines, against Python."""

import copy
import importlib.util

import numpy as np
import pytest

import opsmith as ops
from opsmith.frontend.staging import outlining

TABLE = np.linspace(0, 1, 5)
STATE = {"scale": 2}


@pytest.fixture
def eagerly(monkeypatch):
    """Each helper's second call is a subroutine's, if it can be."""
    monkeypatch.setattr(outlining, "_MOST_INLINED", 1)
    monkeypatch.setattr(outlining, "_SHORTEST", 1)


def bump(a, t):
    for i in range(len(a)):
        a[i] += t if a[i] < t else -TABLE[i % 5]
    return a[0]


def writes_between_reads(a, b):
    bump(b, 0.5)
    before = a * 2
    total = bump(a, 0.25) + bump(a, b[1]) + bump(a[::2], 0.75) + bump(b[1:], 0.75)
    return before, a + total


def halves(a, k):
    return a[:k] * 2, k + 1, a[k:]


def keeps_earlier_results(a, b):
    (x, i, _), (y, j, view), (z, _, _) = halves(a, 1), halves(a, 2), halves(a, 2)
    for k in range(len(b)):
        w, j, _ = halves(b, k)
        view[0] += w.sum() + halves(a, k % 2)[0].sum()
    y += 1
    return x, y, z, i + j


def scaled(x, y, axis=0):
    return (x * y).sum(axis)


def broadcasts_and_picks_axes(a, b):
    m = np.outer(a, b)
    found = [scaled(m, b), scaled(m, b[:1]), scaled(m, m, axis=1), scaled(m[:1], m)]
    return *found, scaled(m, m[:, :1], 1), scaled(m[1:], b, -1), scaled(m[2:], b, 0)


def push(items, x):
    if x > 0.3:
        items.append(x)
    return len(items)


def shares_lists(a, b):
    low, high = [0.0], [1.0]
    for x in a:
        push(low, x), push(high, x * push(low, 1 - x))
    return np.array(low), np.array(high), push(high, b[0])


def by_state(x):
    return x * STATE["scale"]


def changes_what_a_helper_reads(a, b):
    first = by_state(a) + by_state(b[0]) + by_state(a)
    STATE["scale"] = 3
    second = by_state(a)
    STATE["scale"] = 2
    return first, second


def at(a, k):
    return a[k]


def fails_in_a_helper(a, b):
    a[0] = at(a, 1) + at(a, int(b[0])) + at(a, int(b[1]))
    a[1] = at(a, int(b[2] * 100) + 100)


def in_threads(a, b):
    total = at(a, 0) + at(a, 1)
    for i in ops.prange(len(a)):
        a[i] = at(b, i % len(b)) + at(b, 0)
    return total


def outcome(function, arrays):
    arrays = copy.deepcopy(arrays)
    try:
        return [*(x if isinstance(x := function(*arrays), tuple) else [x]), *arrays]
    except IndexError:
        return ["IndexError", *arrays]


@pytest.mark.parametrize(
    "function",
    [
        writes_between_reads,
        keeps_earlier_results,
        broadcasts_and_picks_axes,
        shares_lists,
        changes_what_a_helper_reads,
        fails_in_a_helper,
        in_threads,
    ],
)
def test_a_subroutine_does_what_its_helper_does(eagerly, function):
    jitted, rng = ops.jit(function), np.random.default_rng(0)
    for m, n in (6, 4), (9, 9), (4, 30):
        arrays = rng.random(m), rng.random(n)
        for found, wanted in zip(outcome(jitted, arrays), outcome(function, arrays), strict=True):
            assert isinstance(found, str) == isinstance(wanted, str)
            assert isinstance(found, str) or np.allclose(found, wanted, 1e-12, 0)
    assert "(i64& budget)" in jitted.source(*arrays)
    assert ("cut.run" in jitted.source(*arrays)) or function is not in_threads


def nested(folder, depth, decorator):
    """Each function calls the one before it twice."""
    lines = ["import opsmith.numba as numba", decorator, "def f0(a, t, k):"]
    lines += ["    for i in range(len(a)):", "        a[i] += -t / 2 if a[i] > t else 0.25"]
    lines += ["    return a[k % len(a)] / 2"]
    for n in range(depth):
        lines += [decorator, f"def f{n + 1}(a, t, k):", f"    u = f{n}(a, t, k)", "    if u > 0.1:"]
        lines += [f"        u -= f{n}(a[1:] if len(a) > 3 else a, u, k + 1)", "    return u + 0.01"]
    (path := folder / f"nested{depth}{bool(decorator)}.py").write_text("\n".join(lines))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return getattr(module, f"f{depth}")


def test_code_grows_with_the_source_and_not_with_the_ways_through_it(tmp_path):
    a, b = np.linspace(0, 1, 9), np.linspace(0, 1, 9)
    jitted = nested(tmp_path, 12, "@numba.njit")
    assert jitted(a, 0.3, 1) == nested(tmp_path, 12, "")(b, 0.3, 1) and (a == b).all()
    deeper = nested(tmp_path, 24, "@numba.njit")
    assert len(deeper.source(a, 0.3, 1)) < 3 * len(jitted.source(a, 0.3, 1))
