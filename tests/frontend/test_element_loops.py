"""Loops and tables in elementwise bodies, against the same body on one element at a time."""

import numpy as np
import pytest
import torch
from on_gpu import results
from programs import defined
from support import assert_same, refused

import opsmith as ops
from opsmith.ir.interpret import interpret
from opsmith.operators.operator import engine_of

TABLE = np.arange(10, dtype=np.float32) ** 2
BODIES = {
    "escape time": """
        def f(x, n):
            z, c = 0j, complex(x - 1, n / 20)
            for i in range(100):
                z = z * z + c
                if z.real * z.real + z.imag * z.imag > 4:
                    return i
            return 100
    """,
    "collatz": """
        def f(x, n):
            steps = 0
            while n != 1:  # endless for the zeros in a vector's unused lanes
                n = n // 2 if n % 2 == 0 else 3 * n + 1
                steps += 1
            return steps
    """,
    "only where reached": """
        def f(x, n):
            if x > 0:
                while x < 10:
                    x = x * 2
            return x
    """,
    "bound from the data": """
        def f(x, n):
            total = 0
            for k in range(n, 2, -2):
                if k == 7:
                    continue
                total = total * x + k
            return total
    """,
    "else, and the counter afterwards": """
        def f(x, n):
            for k in range(2, n + 2):
                if n % k == 0 and k < n:
                    break
            else:
                return -1
            return k
    """,
    "nested, with two results": """
        def f(x, n):
            count, best = 0, x
            for i in range(n):
                j = i
                while j > 0:
                    j //= 3
                    count += 1
                    if count > 30:
                        return count, -best
                if i % 4 == 3:
                    best = max(best, x * i)
            return count, best
    """,
    "two in a row, then a branch": """
        def f(x, n):
            a, b = n, n * 7 % 30
            while b:
                a, b = b, a % b
            y = abs(x) + 1
            while True:
                y = y / 2
                if y < 0.01:
                    break
            return y if a > 1 else -y
    """,
    "tables": """
        def f(x, n):
            found = TABLE[n % 10] + TABLE[-(n % 3) - 1] + GRID[n % 2, n % 5] + GRID[1][n % 5]
            k = 0
            while k < 4 and STEPS[k] < n:
                k += 1
            return found + np.take(TABLE, k), FLAGS[n % 3], ROOTS[n % 2]
    """,
}
NAMES = {
    "TABLE": TABLE,
    "GRID": TABLE.reshape(2, 5),
    "STEPS": (2, 5, 9, 14),
    "FLAGS": np.array([True, False, True]),
    "ROOTS": np.array([1j, 2 - 1j]),
}


def operands(count):
    rng = np.random.default_rng(count)
    return rng.uniform(-1, 1, count), rng.integers(1, 20, count)


def one_by_one(function, *arrays):
    found = [function(*row) for row in zip(*arrays, strict=True)]
    return [np.array(x) for x in (zip(*found, strict=True) if type(found[0]) is tuple else [found])]


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("name", BODIES)
def test_each_element_goes_its_own_way(name, target):
    function = defined(BODIES[name], **NAMES)
    operator = ops.ufunc(function, strict=True)
    for count in (1, 5, 203):
        arrays = operands(count)
        wanted = one_by_one(function, *arrays)
        graph = engine_of(operator).graph_for(list(arrays), {})
        for found in (as_list(operator(*arrays)), interpret(graph, arrays)):
            for got, expected in zip(found, wanted, strict=True):
                assert_same(got, expected)


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("name", BODIES)
def test_on_a_gpu(name, gpu):
    function, arrays = defined(BODIES[name], **NAMES), operands(203)
    found = results(ops.ufunc(function, strict=True), *arrays)
    for (got, _), expected in zip(found, one_by_one(function, *arrays), strict=True):
        assert_same(got, expected)


def test_loops_fuse_with_reductions(gpu):
    function = defined(BODIES["collatz"])
    steps = ops.ufunc(function)
    both = ops.compile(lambda n: (steps(0.0, n).sum(1), steps(0.0, n.max(1))))
    n, each = operands(7 * 19)[1].reshape(7, 19), np.vectorize(function)
    wanted = each(0, n).sum(1), each(0, n.max(1))
    for (there, _), here, expected in zip(results(both, n), both(n), wanted, strict=True):
        assert_same(here, expected)
        assert_same(there, expected)


def test_a_keyword_is_a_bound_that_compiles_once():
    @ops.ufunc
    def power(x, *, times=1):
        y = 1.0
        for _ in range(times):
            y = y * x
        return y

    for times in (0, 3, 10):
        assert_same(power(np.array([2.0, -1.0]), times=times), np.array([2.0, -1.0]) ** times)
    assert "while (any(" in power.source(times=3)


def test_errors_inside_a_loop():
    @ops.ufunc
    def walk(n):
        while n < 8:
            if n == 3:
                raise ValueError("three")
            n = n + TABLE[n].astype(np.int64) + 1
        return n

    assert_same(walk(np.array([2, 4, 50])), np.array([57, 21, 50]))
    with pytest.raises(ValueError, match="three"):
        walk(np.array([2, 0]))
    with pytest.raises(IndexError, match="out of bounds"):
        walk(np.array([2, -11]))


def test_gradients_of_loops():
    def bounded(x):
        i = 0
        while i < 20 and x < 5:
            x, i = x * 1.5, i + 1
        return x

    def endless(x):
        while x < 5:
            x = x * 1.5
        return x

    x = torch.tensor([1.0, 4.0], requires_grad=True)
    ops.ufunc(bounded)(x).sum().backward()
    assert x.grad.tolist() == [1.5**4, 1.5]
    refused(TypeError, "bound has no gradient", lambda: ops.ufunc(endless)(x).sum().backward())


def test_a_table_is_read_at_each_call_and_limited():
    table, large = np.arange(4.0), np.zeros(2**16 + 1)
    operator = ops.ufunc(lambda i: ops.take(table, i))
    assert operator(np.int64(2)) == 2
    table[:] = 0
    assert operator(np.int64(2)) == operator(np.int32(3)) == 0
    refused(
        TypeError, "at most 65,536", lambda: ops.ufunc(lambda i: ops.take(large, i))(np.int8(1))
    )
