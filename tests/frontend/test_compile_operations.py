"""What a compiled function may contain. The oracle is the same function, run by NumPy."""

import itertools
import math

import numpy as np
import pytest
import scipy.special
from support import assert_same, bfloat16, inf, nan, random_array, run_python, scrambled

import opsmith as ops

RNG = np.random.default_rng(0)
X, Y, V = RNG.uniform(-2, 2, (6, 40)), RNG.uniform(-2, 2, (6, 40)), RNG.uniform(-2, 2, 40)
W, INDEX = RNG.uniform(-2, 2, (40, 24)), np.array([[3, -1], [0, 3]])


def layer_norm(x, y, v):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * v + v


def softmax(x, y, v):
    e = np.exp(x - x.max(axis=1)[:, None])
    return e / e.sum(axis=1).reshape(-1, 1)


def rotary(x, y, v):
    half = x.shape[-1] // 2
    return np.concatenate([x[:, :half] * v[:half] - x[:, half:], x[:, half:] + x[:, :half]], -1)


def attention(x, y, v):
    q, k = (t.reshape(t.shape[0], 4, -1).transpose(1, 0, 2) for t in (x, y))
    e = np.exp(q @ k.mT / math.sqrt(q.shape[-1]))
    return (e / e.sum(-1, keepdims=True) @ k).swapaxes(0, 1).reshape(x.shape)


def branch(x, y, v):
    if x.sum() > 0:
        return x * 2
    return y if x.shape[0] > 3 else -y


# Each body, and the number of kernels that it takes.
CASES = {
    "layer norm": (layer_norm, 1),
    "softmax": (softmax, 1),
    "column softmax": (lambda x, y, v: np.exp(x) / np.exp(x).sum(0), 1),
    "whole": (lambda x, y, v: (x - x.mean()) / x.std(), 1),
    "loss": (lambda x, y, v: np.sqrt(((x - y) ** 2).sum()) / x.size, 1),
    "siblings": (lambda x, y, v: (x.sum(1), y.max(1), (x * y).var(1, ddof=1), x + y), 1),
    "two axes": (lambda x, y, v: (x.sum(0), x.sum(1)), 2),
    "chained": (lambda x, y, v: np.tanh(x - x.min(1, keepdims=True)).prod(0), 2),
    "positions": (lambda x, y, v: (x.argmax(1), np.argmin(x + y, axis=1)), 1),
    "flat position": (lambda x, y, v: x.T.argmax(), 1),
    "truth": (lambda x, y, v: ((x > 1.9).any(1), np.all(x > -1.9, 1), (x > y).sum(1)), 1),
    "scan": (lambda x, y, v: np.cumsum(x * y, 1) + v, 1),
    "scan down": (lambda x, y, v: x.cumprod(0), 1),
    "two shapes": (lambda x, y, v: (-v, v * x), 2),
    "transposes": (lambda x, y, v: ((x + v).T * y.T).T + 1, 1),
    "slices": (lambda x, y, v: (x + y)[1:, ::-3] * x[:-1, ::3] - v[3], 1),
    "first row": (lambda x, y, v: x - x[:1] + x[-1] + y[..., 2, None], 1),
    "reshapes": (lambda x, y, v: (np.exp(x) * y).reshape(-1, 8).sum(1), 1),
    "reshaped result": (lambda x, y, v: (x * v).T.reshape(-1), 1),
    "reshaped transpose": (lambda x, y, v: x.T.reshape(-1, 5) * 2, 2),
    "broadcast": (lambda x, y, v: np.broadcast_to(v, x.shape).sum(0) + np.zeros_like(v), 1),
    "views alone": (lambda x, y, v: (np.flip(np.squeeze(x[None], 0), 1), x), 1),
    "concat": (rotary, 2),
    "stack": (lambda x, y, v: np.stack([x, y * 2], 1).sum(1), 2),
    "split": (lambda x, y, v: math.prod(np.split(x, 2, axis=1)), 1),
    "take": (lambda x, y, v: np.take(x, INDEX, axis=1), 1),
    "indexed": (lambda x, y, v: (x[INDEX] + v, y.T[x.argmax(1)], x[None][0, :, [1, 2]]), 5),
    "dense": (lambda x, y, v: np.maximum(x @ W + v[:24], 0), 1),
    "two epilogues": (lambda x, y, v: (x @ y.T, np.tanh(x @ y.T * x[:, :1]) > v[:6]), 1),
    "gated": (lambda x, y, v: np.tanh(x @ W) * (y @ W), 2),
    "mlp": (lambda x, y, v: np.tanh(x @ W) @ W.T + y, 2),
    "matrix vector": (lambda x, y, v: np.exp((x * 0.1) @ v), 1),
    "vector matrix": (lambda x, y, v: v @ y.T + 1, 1),
    "dot": (lambda x, y, v: v @ v + np.dot(v, v), 1),
    "outer": (lambda x, y, v: np.outer(v, x[:, 0]), 1),
    "attention": (attention, 3),
    "branch": (branch, 1),
    "rows": (lambda x, y, v: sum(row * k for k, row in enumerate(x)), 1),
    "complex": (lambda x, y, v: ((x + 1j * y).sum(0), (x + 0j).imag, abs((x + 1j) @ W)), 6),
    "integers": (lambda x, y, v: (x * 9).astype("int32") @ (y.T * 9).astype("int32"), 3),
}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("case", CASES)
def test_values_and_kernel_counts(case):
    body, kernels = CASES[case]
    function, rng = ops.compile(body), np.random.default_rng(1)
    for arrays in ((X, Y, V), [scrambled(rng, a) for a in (-X, Y, V)]):
        for got, wanted in zip(as_tuple(function(*arrays)), as_tuple(body(*arrays)), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(got, wanted, rtol=1e-11, atol=1e-12)
    assert len(function.explain(X, Y, V).kernels) == kernels, function.explain(X, Y, V)


def test_slices_of_every_size():
    ends = (None, -4, -1, 0, 2)
    parts = [slice(a, b, c) for a in ends for b in ends for c in (1, 2, -1, -3)]
    for chunk in range(0, len(parts), 50):
        some = parts[chunk : chunk + 50]
        function = ops.compile(lambda x, *, some: tuple(x[slice(*part)] for part in some))
        for size in range(7):
            x = np.arange(size)
            got = function(x, some=tuple((p.start, p.stop, p.step) for p in some))
            assert [g.tolist() for g in got] == [x[part].tolist() for part in some]


SHAPES = [(1, 1, 1), (5, 3, 2), (3, 1, 67), (2, 300, 19), (700, 2, 5), (3, 2, 9001), (0, 3, 2)]


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), (1, 2), None])
def test_reductions_over_any_axes_and_layouts(axis, target):
    def body(x):
        centred = x - x.mean(axis, keepdims=True)
        return (
            x.sum(axis),
            (centred * centred).sum(axis),
            np.exp(centred) / np.exp(centred).sum(axis, keepdims=True),
        )

    function, rng = ops.compile(body), np.random.default_rng(2)
    for shape in SHAPES:
        x = random_array(rng, shape, "float32")
        exact = body(x.astype(np.float64)) if x.size else function(x)
        for laid_out in (x, *(scrambled(rng, x) for _ in range(3))):
            for got, wanted in zip(function(laid_out), exact, strict=True):
                np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-6 * x.size**0.5)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32"])
@pytest.mark.parametrize("axis", [0, 1])
def test_reduction_dtypes_are_numpys(dtype, axis):
    names = ("sum", "max", "min", "argmax", "argmin", "any", "all", "mean", "cumsum")
    function = ops.compile(lambda x: tuple(getattr(x, name)(axis) for name in names))
    for shape in [(3, 67), (300, 9), (1, 5000), (5000, 1)]:
        x = random_array(np.random.default_rng(3), shape, dtype)
        x = np.round(x) if x.dtype.kind == "f" else x
        for name, got in zip(names, function(x), strict=True):
            wide = x.astype(np.float64) if x.dtype.kind == "f" else x
            wanted = getattr(wide, name)(axis).astype(getattr(x, name)(axis).dtype)
            assert_same(got, wanted, ulps=name == "mean", signs=False, note=name)


def test_edge_cases():
    for size in (1, 19, 67):
        x = np.tile([3, nan, 9, nan], size)
        assert ops.argmax(x) == ops.argmin(x) == 1 and np.isnan(ops.max(x))
    assert abs(ops.sum(np.full(100_000, 0.1, np.float32)) - 10000) < 0.01
    assert abs(ops.sum(np.full((100_000, 9), 0.1, np.float32), axis=0) - 10000).max() < 0.01
    assert abs(ops.cumsum(np.full(100_000, 0.1, np.float32))[-1] - 10000) < 0.01
    assert_same(ops.sum(np.ones((3000, 2), np.float16), axis=0), np.full(2, 3000, np.float16))
    assert ops.sum([[4, 6]], axis=0).tolist() == [4, 6]
    assert np.signbit(ops.min(np.array([0.0, -0.0, 0.0])))
    empty = np.zeros((0, 3))
    assert ops.sum(empty, axis=1).shape == ops.max(empty, axis=1).shape == (0,)
    assert ops.sum(empty, axis=0).tolist() == [0, 0, 0] and ops.prod(empty) == 1
    assert ops.softmax(empty, axis=0).shape == (0, 3) and np.isnan(ops.mean(empty))
    assert (empty.T @ empty == ops.matmul(empty.T, empty)).all()
    with pytest.raises(ValueError, match="empty axis"):
        ops.max(empty, axis=0)
    with pytest.raises(IndexError, match="out of bounds"):
        ops.take(X, [0, 6], axis=0)
    with pytest.raises(np.exceptions.AxisError):
        ops.sum(X, axis=2)


def test_indices_are_64_bit():
    assert ops.sum(np.broadcast_to(np.int64(1), 2**32 + 3)) == 4294967299


def test_named_compositions():
    x = np.array([[1000.0, 1001.0, -inf], [-3.0, 0.0, 2.0]])
    np.testing.assert_allclose(ops.softmax(x), scipy.special.softmax(x, -1))
    np.testing.assert_allclose(ops.log_softmax(x, axis=1), scipy.special.log_softmax(x, 1))
    np.testing.assert_allclose(ops.logsumexp(x, axis=1), scipy.special.logsumexp(x, 1))
    assert ops.logsumexp(np.array([-inf, -inf])) == -inf
    np.testing.assert_allclose(ops.layer_norm(X, V, V), layer_norm(X, Y, V))
    np.testing.assert_allclose(ops.rms_norm(X, eps=0), X / np.sqrt((X * X).mean(-1, keepdims=True)))
    np.testing.assert_allclose(ops.std(X + 1e6, axis=0, correction=1), X.std(0, ddof=1), rtol=1e-8)
    assert ops.cumulative_sum([1, 2], include_initial=True).tolist() == [0, 1, 3]
    assert_same(ops.concat([X, Y] * 40), np.concatenate([X, Y] * 40))
    assert ops.softmax(X.astype(bfloat16)).dtype == bfloat16


def test_half_types_round_once_even_between_kernels():
    x = np.full((2, 2), 256, bfloat16)
    function = ops.compile(lambda x: ((x + 1).sum(0), ((x + 1).T.reshape(-1) - 256).sum(), x + 1))
    assert function(x)[1] == 4


MATMULS = [(1, 1, 2), (1, 70, 67), (2, 9, 3), (5, 64, 3), (7, 300, 130), (13, 1, 17), (8, 33, 600)]
MATMULS += [(50, 2100, 40), (401, 17, 70), (3, 2100, 21), (30, 64, 1), (0, 4, 4), (4, 0, 4)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_matmul_shapes_and_layouts(dtype, target):
    function = ops.compile(lambda a, b, row, col: ops.relu(a @ b + row) * col)
    rng = np.random.default_rng(4)
    for m, k, n in MATMULS:
        # Small integers add up exactly in any order.
        arrays = [rng.integers(-2, 3, s).astype(dtype) for s in ((m, k), (k, n), (n,), (m, 1))]
        a, b, row, col = (array.astype(np.float64) for array in arrays)
        wanted = (np.maximum(a @ b + row, 0) * col).astype(dtype)
        for orders in itertools.product("CF", repeat=2):
            factors = [np.asarray(x, order=o) for x, o in zip(arrays, orders, strict=False)]
            assert_same(function(*factors, *arrays[2:]), wanted, signs=False, note=f"{m, k, n}")
        out = scrambled(rng, np.zeros((m, n), dtype))
        function(*(scrambled(rng, array) for array in arrays), out=out)
        assert_same(out, wanted, signs=False, note=f"{m, k, n}")


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 3, 7), (7, 20)),
        ((3, 7), (2, 4, 7, 20)),
        ((2, 1, 9, 7), (3, 7, 5)),
        ((7,), (4, 7, 5)),
        ((4, 5, 7), (7,)),
        ((600, 1, 7), (600, 7, 33)),
    ],
)
def test_batched_matmul(shapes):
    rng = np.random.default_rng(5)
    a, b = (random_array(rng, shape, "float64") for shape in shapes)
    for left, right in ((a, b), (scrambled(rng, a), scrambled(rng, b))):
        np.testing.assert_allclose(ops.matmul(left, right), a @ b, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_constant_weights_of_any_shape(dtype, target):
    rng = np.random.default_rng(6)
    for k, n in [(70, 67), (2100, 140)]:
        w = rng.integers(-2, 3, (n, k)).astype(dtype)
        function = ops.compile(_times_transposed(w))
        for m in (1, 2, 40):
            x = rng.integers(-2, 3, (m, k)).astype(dtype)
            assert_same(function(x), (x.astype(float) @ w.T).astype(dtype), signs=False)


def _times_transposed(w):
    return lambda x: x @ w.T


def test_no_thread_count_changes_a_bit():
    script = """
        import hashlib
        x = np.random.default_rng(0).standard_normal((300, 5000), np.float32)
        results = [ops.sum(x), ops.sum(x, axis=0), ops.var(x.reshape(-1, 20), axis=0)]
        results += [ops.softmax(x.reshape(3, -1)), ops.cumsum(x)]
        results += [ops.matmul(x, x.T), ops.matmul(x[:1], x.T)]
        results += [ops.matmul(x[:3, :300], x[:, :n]) for n in (40, 70, 100, 5000)]
        print([hashlib.sha256(np.asarray(r).tobytes()).hexdigest() for r in results])
    """
    assert len({run_python(script, OPSMITH_NUM_THREADS=n) for n in (1, 2, 7)}) == 1


def test_an_axis_may_go_by_position():
    x = np.arange(6.0).reshape(2, 3)
    for function in (ops.softmax, ops.log_softmax, ops.sum, ops.logsumexp, ops.cumsum):
        np.testing.assert_array_equal(ops.compile(lambda x: function(x, 0))(x), function(x, axis=0))  # noqa: B023
