"""Products of one matrix with vectors on both of its sides."""

import numpy as np
import pytest

import opsmith as ops


def both_sides(m, x, y):
    return y @ m, m @ x


def normal_equations(m, x, y):
    return ((m @ x - y) @ m,)


def transposed(m, x, y):
    return m.T @ y, m @ x, y[None] @ m, m @ x[:, None]


def updates(m, x, y):
    left, right = y.copy(), x.copy()
    left += m @ x
    right += y @ m
    return left, right


def second_reads_the_first(m, x, y):
    y += m @ x
    x += y @ m
    return x, y


def changes_the_matrix(m, x, y):
    y += m @ x
    m[0] = 7
    return y, m[:, 0] @ m


SHAPES = (1, 1), (0, 5), (5, 0), (7, 3), (301, 67), (6, 5001), (3, 20000)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("way", "function"),
    [
        *((ops.compile, x) for x in (both_sides, normal_equations, transposed)),
        *((ops.jit, x) for x in (both_sides, updates, second_reads_the_first, changes_the_matrix)),
    ],
)
def test_paired_products_equal_numpys(way, function, order):
    compiled, rng = way(function), np.random.default_rng(0)
    for rows, cols in (x for x in SHAPES if all(x) or function is not changes_the_matrix):
        arrays = [rng.integers(-3, 4, x).astype(float) for x in ((rows, cols), cols, rows)]
        ours, theirs = ([x.copy(order) for x in arrays] for _ in range(2))
        for found, wanted in zip(compiled(*ours), function(*theirs), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("way", [ops.compile, ops.jit])
@pytest.mark.parametrize("function", [both_sides, normal_equations, transposed, updates])
def test_the_matrix_is_read_once(way, function):
    m = np.ones((400, 500))
    kernels = way(function).explain(m, m[0].copy(), m[:, 0].copy()).kernels
    assert sum(x.bytes_read for x in kernels) < 1.1 * m.nbytes
