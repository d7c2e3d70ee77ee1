"""Annotations, overloads, variants, constants, rewrites and `.explain`."""

import pickle
import tracemalloc

import cloudpickle
import numpy as np
import pytest
from support import assert_same, bfloat16, refused

import opsmith as ops
from opsmith.backends.cpu import backend
from opsmith.operators.operator import engine_of

N, K, M = ops.DimVar("N", min=1, max=100), ops.DimVar("K"), ops.DimVar(32)
T = ops.DTypeVar("T", "float32", "bfloat16")
U = ops.DTypeVar("U", "float32", "float64", "int32")


def make_dense():
    @ops.compile
    def dense(x: ops.Tensor([N, K], T), w: ops.Tensor([K, M], T), b: ops.Tensor([M], T)):
        return ops.relu(x @ w + b)

    return dense


dense = make_dense()


def ones(*shapes, dtype="float32"):
    return [np.ones(shape, dtype) for shape in shapes]


def forbid_compiling(monkeypatch):
    monkeypatch.setattr("opsmith.backends.cpu.compiler.Compiler.shared_library", None)
    monkeypatch.setattr("opsmith.backends.cache.read", lambda name: None)


def test_overloads_are_combinations_of_distinct_variables():
    @ops.compile
    def mix(a: ops.Tensor([N], T), b: ops.Tensor([N], U), c: ops.Tensor([N], T), d):
        return a + b + c + d

    assert len(mix.overloads) == 6 and len(dense.overloads) == 2
    assert all(overload.dtypes["a"] == overload.dtypes["c"] for overload in mix.overloads)
    assert (
        str(dense.overloads[1]) == "dense(x: bfloat16[N, K], w: bfloat16[K, 32], b: bfloat16[32])"
    )
    refused(TypeError, "d has no ops.Tensor annotation", mix.precompile)


def test_one_precompiled_kernel_serves_every_size(monkeypatch):
    function = make_dense()
    function.precompile()
    monkeypatch.setattr(backend, "load", None)
    for dtype in ("float32", bfloat16):
        for n, k in [(1, 0), (1, 1), (3, 7), (100, 64)]:
            got = function(*ones((n, k), (k, 32), 32, dtype=dtype))
            assert_same(got, np.full((n, 32), k + 1, dtype))


def test_precompiled_kernels_serve_transposed_operands(monkeypatch):
    @ops.compile
    def scaled(x: ops.Tensor([N, K], "float32"), gain: ops.Tensor([K], "float32")):
        return ops.softmax(x * gain, axis=-1), (x * 3).sum(axis=0)

    scaled.precompile()
    forbid_compiling(monkeypatch)
    x, gain = ones((4, 7), 4)
    shares, sums = scaled(x.T, gain)
    assert_same(shares, np.full((7, 4), 0.25, np.float32))
    assert_same(sums, np.full(4, 21, np.float32))


def test_batch_dimensions(monkeypatch):
    @ops.compile
    def norm(x: "ops.Tensor([..., K], 'float32')", gain: "ops.Tensor([K], np.float32)"):
        return ops.rms_norm(x, gain, eps=0.0)

    norm.precompile()
    forbid_compiling(monkeypatch)
    for shape in [(4, 5), (2, 3, 5), (0, 1, 2, 5)]:
        assert_same(norm(*ones(shape, 5)), np.ones(shape, np.float32))
    refused(ValueError, r"x must have at least 1 dim", lambda: norm(*ones((), 5)))


def test_string_annotations_see_local_names():
    rows = ops.DimVar(3)

    @ops.compile
    def total(x: "ops.Tensor([rows], 'int64')") -> "ops.Tensor([], 'int64')":
        return x.sum()

    assert total([1, 2, 3]) == 6 and rows.min == 3
    refused(ValueError, "must be 3", lambda: total([1, 2]))
    assert pickle.loads(cloudpickle.dumps(total))([1, 2, 3]) == 6


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 64), (32, 32), 32], "K is 64 in x but 32 in w"),
        ([(2, 4), (4, 33), 32], "dimension 1 of w must be 32, but is 33"),
        ([(0, 4), (4, 32), 32], "dimension 0 of x, N, must be at least 1, but is 0"),
        ([(101, 4), (4, 32), 32], "dimension 0 of x, N, must be at most 100, but is 101"),
        ([(2, 4), (4, 32), (1, 32)], r"b must have 1 dimension\(s\), \[32\], but has rank 2"),
    ],
)
def test_wrong_shapes_are_named_on_warm_calls_too(shapes, message):
    dense(*ones((2, 4), (4, 32), 32))
    refused(ValueError, message, lambda: dense(*ones(*shapes)))


def test_a_wrong_dtype_lists_the_signatures():
    x, w, b = ones((2, 4), (4, 32), 32)
    for arrays in ((x.astype(float), w, b), (x, w.astype(bfloat16), b)):
        refused(
            TypeError, r"(?s)x: float32\[N, K\].*x: bfloat16\[N, K\]", lambda a=arrays: dense(*a)
        )


def test_a_body_that_cannot_hold_fails_at_its_line():
    @ops.compile
    def bad(x: ops.Tensor([N, K], T), y: ops.Tensor([K, N], T)):
        return x + y

    line = bad.__wrapped__.__code__.co_firstlineno + 2
    message = rf"test_compile_types.py:{line}: cannot broadcast \(N, K\) with \(K, N\)"
    refused(ValueError, message, bad.precompile)
    refused(ValueError, message, lambda: bad(*ones((3, 3), (3, 3))))


def test_derived_sizes_are_checked_at_the_call():
    @ops.compile
    def halves(x: ops.Tensor([N, K], "float32")):
        return (x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :]).reshape(-1, 2) - x[:1, :1]

    assert halves(*ones((3, 8))).shape == (6, 2)
    refused(ValueError, "cannot broadcast", lambda: halves(*ones((3, 7))))
    refused(ValueError, "cannot reshape", lambda: halves(*ones((3, 6))))


def test_unannotated_sizes_stay_symbolic(monkeypatch):
    body = lambda a, b: (a * b).sum(-1) / a.shape[-1]
    function = ops.compile(body)
    function(*ones((3, 3), (3, 3)))
    with monkeypatch.context() as patch:
        patch.setattr(backend, "load", None)
        for shape in [(5, 2), (1, 1), (0, 7), (2, 300)]:
            assert_same(function(*ones(shape, shape)), np.ones(shape[0], np.float32))
    for shapes in [((4, 1), (1, 5)), ((1, 5), (4, 5)), ((4, 5), (5,))]:
        assert_same(function(*ones(*shapes)), body(*ones(*shapes)))
    refused(
        ValueError,
        r"cannot broadcast \(4, 5\) with \(4, 3\)",
        lambda: function(*ones((4, 5), (4, 3))),
    )


def test_python_may_branch_on_an_unannotated_size():
    function = ops.compile(lambda x: x[:2] if x.shape[0] > 2 else x * len(x))
    assert [function(np.ones(n)).tolist() for n in (5, 2, 1, 3)] == [[1, 1], [2, 2], [1], [1, 1]]


def test_keywords_none_and_nested_operators():
    leaky = ops.ufunc(lambda x, slope: x if x > 0 else x * slope)

    @ops.compile(static="axis")
    def outer(x, w, b=None, *, axis=-1, slope=0.5):
        hidden = leaky(dense(x, w, ops.sum(w, axis=0)) - 9, slope)
        return (hidden if b is None else hidden + b).sum(axis)

    x, w = ones((2, 4), (4, 32))
    assert outer(x, w, slope=0.25).tolist() == [-8, -8]
    assert outer(x, w, 1.0, axis=0).tolist() == [1] * 32
    refused(ValueError, "dimension 1 of w must be 32", lambda: outer(x, w[:, :5]))


def test_out_and_in_place():
    normalise = ops.compile(lambda x: x / x.sum(-1, keepdims=True))
    x = np.ones((500, 1000))
    normalise.inplace(x.copy())
    tracemalloc.start()
    assert normalise.inplace(x) is x
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and (x == 0.001).all()
    narrow = np.empty((1000, 500), np.float32).T
    assert normalise(x, out=narrow) is narrow and np.allclose(narrow, 0.001)
    refused(ValueError, r"must have shape \(500, 1000\)", lambda: normalise(x, out=x[1:]))
    refused(TypeError, "cannot cast", lambda: normalise(x, out=x.astype(int)))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.T + 1,
        lambda x: x @ x,
        lambda x: x[::-1] * 2,
        lambda x: x - x[0],
        lambda x: x + (x * 2).sum(0)[:, None],
        lambda x: np.concatenate([x[20:], x[:20]]),
        lambda x: x.T.reshape(-1).reshape(x.shape) + x.cumsum(0),
    ],
)
def test_writing_over_an_input_gives_the_result_of_reading_first(body):
    x = np.random.default_rng(0).integers(0, 5, (70, 70)).astype(float)
    wanted = body(x)
    assert_same(ops.compile(body).inplace(x), wanted)


def test_mutates():
    def body(param, grad, average, *, lr=0.5):
        return param - lr * grad / grad.max(), average + param.mean(0), (grad * param).sum()

    step = ops.compile(mutates=("param", "average"))(body)
    param, grad, average = np.arange(12.0).reshape(3, 4), np.full((3, 4), 2.0), np.zeros(4)
    wanted = body(param, grad, average)
    assert step(param, grad, average) == wanted[2]
    assert_same(param, wanted[0])
    assert_same(average, wanted[1])
    shrinks = ops.compile(mutates="x")(lambda x: x.sum(0))
    refused(ValueError, "the new x must have shape", lambda: shrinks(param))


def test_a_constant_is_packed_once():
    w = ops.constant(source := np.ones((8, 64), np.float32))
    function = ops.compile(lambda x: (x @ w, x @ (w * 2)))
    function(*ones((2, 8)))
    source[:] = 5
    for x in (*ones((2, 8), (3, 2, 8)), np.ones((2, 8), np.float16)):
        assert [result.max() for result in function(x)] == [8, 16]
    constants = engine_of(function).captures.history.constants._by_content.values()
    packed = [len(c.cache) for c in constants]
    assert packed == [1, 1]


def test_a_captured_tensor_must_not_need_a_gradient():
    class Parameter:
        requires_grad = True

        def __array__(self):
            return np.ones(3)

    weight = Parameter()
    refused(TypeError, "must not need a gradient", lambda: ops.compile(lambda x: x * weight)([1.0]))


def test_data_errors_and_refusals():
    power = ops.compile(lambda x, y: (x**y).sum())
    assert power([2, 3], [3, 1]) == 11
    refused(ValueError, "negative integer powers", lambda: power([2, 3], [3, -1]))
    out = np.zeros(3, np.uint8)
    shift = ops.compile(lambda x, n: x.T.max(0) + n)
    refused(OverflowError, "out of bounds", lambda: shift(np.ones((3, 2), np.uint8), 300, out=out))
    assert not out.any()
    x = np.ones(3)
    refused(ValueError, "no one truth value", lambda: ops.compile(lambda x: x if x > 0 else -x)(x))
    refused(TypeError, "mask's count .* use @ops.jit", lambda: ops.compile(lambda x: x[x > 0])(x))
    refused(TypeError, "cannot reduce", lambda: ops.ufunc(lambda x: x.sum())(x))
    refused(IndexError, "index 3 is out of bounds", lambda: ops.compile(lambda x: x[3])(x))
    refused(TypeError, "mask", lambda: ops.sum(np.ma.array(x)))


def test_explain():
    @ops.compile
    def block(x, w):
        hidden = ops.relu(x @ w)
        return ops.softmax(hidden)

    plan = block.explain(*ones((10, 20), (20, 30)))
    first, second = plan.kernels
    assert (first.kind, first.bytes_read, first.bytes_written) == ("matmul", 3200, 1200)
    assert (second.kind, second.bytes_read, second.bytes_written) == ("reduce", 1200, 1200)
    assert "hidden = ops.relu(x @ w)" in str(first) and "softmax(hidden)" in str(second)
    assert "reduces axes [1]" in second.reason and second.reason in str(plan)
    assert "opsmith_kernel0" in dense.source("cpu", "bfloat16")


def test_intermediate_buffers_are_reused():
    def chain(x, w):
        for _ in range(10):
            x = ops.tanh(x @ w)
        return x

    plan = ops.compile(chain).explain(*ones((16, 16), (16, 16)))
    assert len(plan.kernels) == 10 and plan.workspace_bytes == 2 * 16 * 16 * 4


def test_rewrites():
    factor = ops.Rewrite(lambda a, b, c: a @ b + a @ c, lambda a, b, c: a @ (b + c))
    undo = ops.Rewrite(lambda x: ops.log(ops.exp(x)), lambda x: x)
    function = ops.compile(rewrites=[factor, undo])(lambda x, p, q: ops.log(ops.exp(x @ q + x @ p)))
    arrays = ones((3, 2, 500), (500, 4), (500, 4))
    assert (function(*arrays) == 1000).all()  # exp would have overflowed
    assert [kernel.kind for kernel in function.explain(*arrays).kernels] == ["map", "matmul"]


def test_a_rewrite_matches_only_its_pattern():
    marked = ops.Rewrite(lambda x: (x * 2).sum(-1), lambda x: x[..., 0] * 0 - 1)
    squared = ops.Rewrite(lambda x: x * ops.sigmoid(x), lambda x: 7.0)

    @ops.compile(rewrites=[marked, squared])
    def function(x, y):
        return (
            (2 * x).sum(1),
            (x * 3).sum(1),
            (x * 2).sum(0),
            ops.sigmoid(y) * y,
            x * ops.sigmoid(y),
        )

    got = function(np.ones((2, 2)), np.zeros((2, 2)))
    assert [result.flat[0] for result in got] == [-1, 6, 4, 7, 0.5]
    wrong = ops.compile(rewrites=[ops.Rewrite(lambda x: x.sum(0), lambda x: x)])(lambda x: x.sum(0))
    refused(ValueError, "the replacement has shape", lambda: wrong(np.ones((2, 3))))
    refused(TypeError, "same arguments", lambda: ops.Rewrite(lambda x: x, lambda x, y: x))


def test_bad_annotations():
    refused(ValueError, "no size fits", lambda: ops.DimVar("N", min=5, max=2))
    refused(ValueError, "no size fits", lambda: ops.DimVar(-1))
    refused(TypeError, "name and dtypes", lambda: ops.DTypeVar("T"))
    refused(ValueError, "first dimension", lambda: ops.Tensor([N, ...], T))
    refused(TypeError, "not supported", lambda: ops.Tensor([N], "real"))
