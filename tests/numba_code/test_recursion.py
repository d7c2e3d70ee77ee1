"""A function may call itself as often as the data says."""

import copy

import numpy as np
import pytest

import opsmith as ops
import opsmith.numba as numba


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def quicksort(x, low=0, high=-1):
    high = len(x) if high < 0 else high
    if high - low < 2:
        return
    at = low
    for i in range(low, high):
        if x[i] <= x[high - 1]:
            x[i], x[at] = x[at], x[i]
            at += 1
    quicksort(x, low, at - 1)
    quicksort(x, at, high=high)


def merged(x):
    if len(x) < 2:
        return x.copy(), 0
    before = x * 2
    (left, a), (right, b) = merged(x[: len(x) // 2]), merged(x[len(x) // 2 :])
    x[0] = -1
    return np.concatenate((right, left)) + before, a + b + 0.5


def is_even(n):
    return True if n == 0 else is_odd(n - 1)


def is_odd(n):
    return False if n == 0 else is_even(n - 1)


def depth_first(children):
    order = []

    def visit(at, depth):
        order.append((at, depth))
        for child in children[at]:
            if child > at:
                visit(child, depth + 1)

    for start in range(2):
        visit(start, 0)
    return order


def cases(rng):
    return {
        fibonacci: [1, 20],
        quicksort: [rng.random(200), rng.random(0)],
        merged: [rng.random(37), rng.random(1)],
        is_even: [0, 301],
        depth_first: [rng.integers(0, 20, (20, 3))],
    }


@pytest.mark.parametrize("decorate", [pytest.param(ops.jit, marks=pytest.mark.slow), numba.njit])
@pytest.mark.parametrize("function", cases(np.random.default_rng(0)))
def test_it_is_as_in_python(function, decorate):
    compiled = decorate(function)
    for x in cases(np.random.default_rng(0))[function]:
        ours, theirs = x, copy.copy(x)
        np.testing.assert_equal((compiled(ours), ours), (function(theirs), theirs))


def test_calls_that_go_too_deep_raise():
    @numba.njit
    def count(n):
        return 0 if n == 0 else count(n - 1) ^ n

    assert count(5000) == 5000
    with pytest.raises(RecursionError, match=r"test_recursion.py:\d+"):
        count(-1)


def test_a_walk_over_pythons_objects_is_inlined():
    def applied(steps, x):
        if not steps:
            return x
        return applied(steps[1:], steps[0](x)) if x < 1e3 else -x

    def function(x):
        return applied((np.exp, np.sqrt, np.exp, np.abs, np.square), x[0])

    compiled = ops.jit(function)
    for x in 0.5, 3.0, 9.0:
        assert compiled(np.array([x])) == pytest.approx(function(np.array([x])), rel=1e-12)
