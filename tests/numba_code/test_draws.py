"""A compiled loop draws NumPy's own numbers, and under opsmith.numba Numba's."""

import threading
import warnings

import numpy as np
import pytest

import opsmith as ops
import opsmith.numba as ours


def modern(rng, n):
    found, order = np.zeros((n, 15)), np.arange(2 * n).reshape(n, 2)
    for i in range(n):
        found[i, :5] = (
            rng.random(),
            rng.uniform(1, i + 2),
            rng.normal(i, 2),
            rng.integers(i + 1),
            rng.poisson(i),
        )
        found[i, 5:9] = (
            rng.integers(-5, 2**40),
            rng.binomial(40 * i, 0.3),
            rng.gamma(2.5, 2),
            rng.beta(0.5, 2),
        )
        found[i, 9:11] = rng.exponential(scale=2, size=2)
        found[i, 11:] = (
            rng.choice(order[i]),
            rng.permutation(4)[1],
            rng.geometric(0.1),
            rng.laplace(),
        )
        rng.shuffle(order)
    return found, order, rng.random()


def legacy(seed, n):
    np.random.seed(seed)
    found, items = np.zeros((n, 9)), [0]
    first = np.random.randn()
    for i in range(n):
        found[i, :3] = np.random.random(), np.random.normal(1.0, 2.0), np.random.randint(i + 1)
        found[i, 3:6] = (
            np.random.exponential(2.0),
            np.random.randint(-5, 2**40),
            np.random.choice(9),
        )
        found[i, 6:8] = np.random.randn(2)
        found[i, 8] = np.random.uniform(2.0, 3.0) + np.random.poisson(20.0)
        items.append(np.random.permutation(5)[0])
    return first, found, np.array(items), np.random.randn(3)


def seeded(seed, n):
    total = 0.0
    for k in range(3):
        rng, items = np.random.default_rng(seed + k), list(range(n))
        for _ in range(n):
            total += rng.standard_normal()
        rng.shuffle(items)
        total += items[0]
    return (total,)


def gammas(seed, n):
    np.random.seed(seed)
    found = np.zeros((n, 5))
    for i in range(n):
        found[i, :3] = (
            np.random.gamma(0.5 * i + 0.5, 2.0),
            np.random.beta(0.5, 3.0),
            np.random.f(2.0, 3.0),
        )
        found[i, 3:] = np.random.standard_t(3.0), np.random.negative_binomial(3, 0.5) + 0.0
    return found, np.random.chisquare(3.0, 2)


def assert_same(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12, strict=True)


@pytest.fixture(autouse=True)
def no_python_in_loops():
    with warnings.catch_warnings(action="error", category=ours.PerformanceWarning):
        yield


@pytest.mark.parametrize(
    "bits", [np.random.PCG64, pytest.param(np.random.Philox, marks=pytest.mark.slow)]
)
def test_a_generator_goes_on_as_numpys(bits):
    compiled, ours, theirs = ops.jit(modern), *(np.random.Generator(bits(1)) for _ in "ab")
    for n in 7, 0, 20:
        assert_same(compiled(ours, n), modern(theirs, n))


def test_numpys_own_functions_keep_their_stream():
    compiled = ops.jit(legacy)
    for seed, n in (1, 7), (2, 10):
        assert_same(*((*f(seed, n), np.random.randn(2)) for f in (compiled, legacy)))


def test_a_generator_that_the_function_makes():
    with warnings.catch_warnings(action="ignore"):  # of making it in a loop
        assert_same(ops.jit(seeded)(5, 40), seeded(5, 40))


@pytest.mark.slow
def test_numbas_numbers_leave_numpys_alone():
    theirs, state = pytest.importorskip("numba"), np.random.get_state()[1].copy()
    assert_same(ours.njit(gammas)(3, 9), theirs.njit(gammas)(3, 9))
    found = ours.njit(legacy)(3, 9)
    assert (np.random.get_state()[1] == state).all()
    assert_same(found, legacy(3, 9))


def test_threads_share_a_generator_and_an_error_lets_go_of_it():
    @ops.jit
    def function(rng, out, scale):
        for i in range(len(out)):
            out[i] = rng.random() + 0 * rng.uniform(0, scale)

    rng, out = np.random.default_rng(0), np.zeros((4, 20_000))
    with pytest.raises(ValueError, match="high - low"):
        function(rng, out[0, :0], 1.0), function(np.random.default_rng(), out[0], -1.0)
    threads = [threading.Thread(target=function, args=(rng, row, 1.0)) for row in out]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert sorted(out.flat) == sorted(np.random.default_rng(0).random(2 * out.size)[::2])


def test_a_call_of_python_in_a_loop_warns_once():
    @ops.jit
    def function(rng, n):
        total = 0.0
        for _ in range(n):
            total += rng.zipf(2.0)
        return total

    with pytest.warns(ours.PerformanceWarning, match="zipf runs in Python") as caught:
        function(np.random.default_rng(0), 5), function(np.random.default_rng(0), 6)
    assert [(x.filename, x.lineno) for x in caught] == [
        (__file__, function.py_func.__code__.co_firstlineno + 4)
    ]
