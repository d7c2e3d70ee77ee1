"""NumPy's functions that make, arrange, contract, sort and count, against NumPy's own."""

import numpy as np
import pytest
from programs import assert_alike, check, eagerly, function_of
from support import interpreted, random_array, scrambled

import opsmith as ops

# Of a float matrix `a`, one with NaN `h`, a vector `v`, integers `i` and a complex matrix `z`.
CALLS = {
    "making": """
        np.zeros(a.shape); np.ones((len(v), 2), int); np.full(v.shape, a[0, 0]); np.eye(len(v), k=1)
        np.identity(len(a)); np.tri(*a.shape, -1); np.zeros_like(i); np.full_like(a, 2, shape=3)
        np.arange(len(v)); np.arange(2, len(v), 2); np.arange(len(v), 0, -3, dtype=np.int32)
        np.linspace(v[0], 3, len(v)); np.linspace(0, 1, len(a), False, dtype=np.float32)
        np.array([v[0], 1]); np.array([[v[0], v[1]], [1, 2]], np.float32); np.asarray(a, complex)
        np.array(v, ndmin=2); np.ascontiguousarray(a.T); np.indices(a.shape); np.mgrid[:len(a), :3]
        np.ogrid[:len(a), :2][0]; np.meshgrid(v, i)[0]; np.meshgrid(v, i, v, indexing="ij")[1]
    """,
    "joining": """
        np.hstack([a, a]); np.hstack((v, 1)); np.vstack([a, v]); np.dstack([a, h]); np.append(a, v)
        np.column_stack([v, i]); np.atleast_2d(v); np.atleast_3d(v); np.flipud(a); np.fliplr(a)
        np.rot90(a, 3); np.roll(a, 2); np.roll(a, (1, -7), (0, 1)); np.roll(v, len(a))
        np.diff(a, 2); np.diff(a > 0, axis=0); np.diff(i, prepend=0, append=i[:2])
        np.repeat(a, 2); np.repeat(a, len(v), 0); np.tile(a, 2); np.tile(v, (2, len(a)))
    """,
    "padding": """
        np.pad(a, 1); np.pad(i, (0, len(a)), constant_values=(1, 2))
        np.pad(a, ((1, 0), (2, 3)), "edge")
        np.pad(a, 7, "wrap"); np.pad(a, (2, 9), "reflect"); np.pad(v, 11, "symmetric")
        np.tril(a); np.triu(a, 1); np.triu(v); np.diagonal(a, 1); a.diagonal(-2); np.diag(v, -1)
        np.diag(v, 2); np.trace(a); np.lib.stride_tricks.sliding_window_view(a, (2, 3)).sum(-1)
        np.lib.stride_tricks.sliding_window_view(a, 2, axis=0)
    """,
    "indexing": """
        a[i % 2, i]; a[:, None][i[:, None] % 3, :, i]; a[1, i]; a[[0, -1], ::2]; a[None, ..., i][0]
        np.take_along_axis(a, np.argsort(a, 0), 0); np.take_along_axis(a, i[None], 1)
        a[np.arange(len(a)), a.argmax(1)]; np.stack([a, h])[[0, 1], :, [1, 2]]
    """,
    "contracting": """
        np.einsum("ij,kj", a, a); np.einsum("ij->j", a); np.einsum("ij,j,ik->k", a, v, a)
        np.einsum("...j,j", a, i); np.einsum("ii->i", a.T @ a); np.einsum("ii", a.T @ a)
        np.einsum("ij,ij->ji", z, a); np.einsum("i,j", i, i); np.einsum("bi,bj,bk->ijk", a, a, a)
        np.tensordot(a, a); np.tensordot(a, z, (0, 0)); np.tensordot(v, i, 0); np.inner(a, a)
        np.dot(a, np.stack([a.T, a.T])); np.vdot(z, z); np.cross(a[:, :3], v[:3])
    """,
    "skipping": """
        np.nansum(h, 0); np.nanprod(h); np.nanmean(h, 1); np.nanmax(h, 0); np.nanmin(h)
        np.nanvar(h, 0, ddof=1); np.nanstd(h); np.nanargmax(h); np.nancumsum(h, 1); np.nanmean(i)
        np.sum(a, where=a > 0); a.mean(0, where=a > 0); np.max(a, 1, where=a < 0, initial=-9)
        np.std(a, where=v > -9); np.all(a > 0, 0, where=a > -1); i.sum(initial=3); np.ptp(a, 0)
    """,
    "measuring": """
        np.linalg.norm(a); np.linalg.norm(z, axis=1); np.linalg.norm(i, 1); np.linalg.norm(v, 3)
        np.linalg.norm(a, np.inf); np.linalg.norm(a, 1, keepdims=True); np.linalg.norm(v, np.inf)
        np.cov(a); np.cov(a, rowvar=False, bias=True); np.cov(v, i); np.cov(z); np.corrcoef(a)
        np.add.outer(v, i); np.less.outer(a, v); np.maximum.reduce(a); np.add.reduce(i > 1)
        np.multiply.accumulate(a); np.minimum.accumulate(h, 1); np.logical_or.accumulate(v > 0)
        np.add(i, i, dtype=np.float32)
    """,
    "ordering": """
        np.sort(h); np.sort(a, 0); np.sort(a > 0, None); np.argsort(h, kind="stable")
        np.argsort(i, stable=True); np.searchsorted(np.sort(h[0]), h)
        np.searchsorted(np.sort(i), i, "right"); np.sort(v).searchsorted(0.5)
        np.histogram(a, len(v))[0]; np.histogram(a, 3)[1]; np.histogram(i, 4, weights=v)[0]
        np.histogram(h, 5, (-1, 1), density=True)[0]; np.histogram(a, [-1, 0, 0.5, 2])[0]
    """,
}


def returning(calls):
    listed = [call.strip() for line in calls.strip().splitlines() for call in line.split("; ")]
    return function_of("a, h, v, i, z", f"return {', '.join(listed)}")


def arguments(rows, cols):
    rng = np.random.default_rng(rows)
    a, v = rng.normal(size=(rows, cols)), rng.normal(size=cols)
    h = np.where(rng.random(a.shape) < 0.3, np.nan, a)
    return a, h, v, rng.integers(0, cols, cols), a + 1j * a[::-1]


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("kind", CALLS)
def test_a_compiled_function_gives_numpys_results(kind):
    function = returning(CALLS[kind])
    operator = ops.compile(function)
    for shape in ((4, 5), (7, 33)):
        check(operator, function, *arguments(*shape))
    given = arguments(3, 6)
    assert_alike(interpreted(operator, *given), eagerly(function, *given))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float32", "float64"])
def test_sorting_and_searching_at_any_length(dtype):
    def f(x):
        ordered = np.sort(x)
        return ordered, np.argsort(x, stable=True), np.searchsorted(ordered[0], x, "right")

    rng, operator = np.random.default_rng(0), ops.compile(f)
    for length in (0, 1, 24, 25, 70, 3000, 40_000):
        x = random_array(rng, (3, length), dtype)
        x[1] = rng.integers(0, 100, length) + (x[1] > 0) * 1e-6  # ties in the leading bits
        for got, wanted in zip(operator(scrambled(rng, x)), f(x), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_a_histogram_puts_elements_at_its_edges_where_numpy_does(dtype):
    def f(x):
        return *np.histogram(x, 30), *np.histogram(x, 70, (0, 0.7))

    operator = ops.compile(f)
    for scale in (0.001, 0.01, 0.1, 3):
        x = (np.arange(901) * scale).astype(dtype)
        for got, wanted in zip(operator(x), f(x), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_scatter_adds_in_numpys_order():
    def f(at, values):
        totals = np.zeros((5, 3), np.float32)
        np.add.at(totals, at, values)
        return totals

    rng = np.random.default_rng(0)
    given = rng.integers(-5, 5, 100_000), rng.normal(size=(100_000, 3)).astype(np.float32)
    np.testing.assert_array_equal(ops.compile(f)(*given), f(*given), strict=True)
