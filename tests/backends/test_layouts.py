"""Shapes, strides and alignment, and random programs against the interpreter."""

import itertools

import numpy as np
import pytest
from support import DTYPES, assert_same, guarded, kind, random_array, scrambled, seeds

import opsmith as ops
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.interpret import interpret
from opsmith.ir.printing import printed
from opsmith.operators.engine.arguments import Operand
from opsmith.operators.operator import engine_of

choose = ops.ufunc(lambda c, a, b: (ops.where(c, a, b), b))


def random_shape(rng):
    while True:
        sizes = [1, 2, 3, 4, 7, 16, 17, 33, 64, 100, 257, 1031, 5000]
        shape = tuple(int(size) for size in rng.choice(sizes, rng.integers(0, 5)))
        if np.prod(shape) < 150_000:
            return shape


def broadcastable(rng, shape):
    kept = shape[rng.integers(0, len(shape) + 1) if rng.random() < 0.3 else 0 :]
    return tuple(1 if rng.random() < 0.2 else size for size in kept)


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64", "complex128"])
def test_random_layouts(dtype):
    rng = np.random.default_rng(0)
    for _ in seeds(250):
        shape = random_shape(rng)
        arrays = [random_array(rng, broadcastable(rng, shape), d) for d in ("bool", dtype, dtype)]
        arrays = [scrambled(rng, a) if rng.random() < 0.6 else a for a in arrays]
        outs = None
        if rng.random() < 0.5:
            outs = tuple(scrambled(rng, np.zeros(shape, dtype)) for _ in range(2))
        picked, second = choose(*arrays, out=outs)
        note = str([(a.shape, a.strides) for a in (*arrays, picked)])
        assert np.array_equal(picked, np.broadcast_to(np.where(*arrays), picked.shape)), note
        assert np.array_equal(second, np.broadcast_to(arrays[2], picked.shape)), note


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_transposed_operands_and_outputs(dtype):
    rng = np.random.default_rng(1)
    for rows, cols in [(4, 4), (16, 16), (17, 33), (300, 5), (5, 300), (257, 515)]:
        a, b = random_array(rng, (rows, cols), dtype), random_array(rng, (cols, rows), dtype)
        assert_same(ops.add(a, b.T), a + b.T)
        assert_same(ops.add(a, a, out=np.empty_like(b).T), a + a)


@pytest.mark.parametrize(
    "shapes",
    [((300, 77), (300, 1)), ((333,), (70, 1)), ((9000, 3), (9000, 1)), ((4, 9, 30, 30), (9, 1, 1))],
)
def test_column_broadcasts(shapes):
    operator = ops.ufunc(lambda x, column: x * ops.floor(column) + 1)
    x, column = (np.round(random_array(np.random.default_rng(0), s, "float32")) for s in shapes)
    assert_same(operator(x, column), x * column + 1)
    assert_same(operator(x[..., ::-1], column), x[..., ::-1] * column + 1)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_channels_of_interleaved_data(dtype):
    rng = np.random.default_rng(2)
    for channels, size in itertools.product(range(2, 10), (7, 8, 9, 16, 17, 32, 33, 65, 1000)):
        x = random_array(rng, (size, channels), dtype)
        channel, column = guarded(x[:, 0], at_end=True), guarded(x[:, :1].copy(), at_end=True)
        assert_same(ops.add(channel, channel), channel + channel)
        assert_same(ops.add(x, column), x + column)
        planes, out = guarded(x.T.copy(), at_end=True).T, guarded(np.zeros_like(x), at_end=True)
        assert_same(ops.add(planes, planes, out=out), x + x)
        assert_same(ops.add(x, x, out=planes), x + x)


@pytest.mark.parametrize(("dtype", "count"), [("uint8", 3), ("float16", 2), ("float32", 4)])
def test_pieces_that_alternate_in_memory(dtype, count):
    def body(x):
        return np.stack([x + k for k in range(count)], -1)

    compiled, rng = ops.compile(body), np.random.default_rng(0)
    for shape in [(1, 5), (3, 11), (40, 67), (300, 129)]:
        x = rng.integers(0, 100, shape).astype(dtype)
        for laid_out in (x, x[:, ::2], np.asfortranarray(x)):
            assert_same(compiled(laid_out), body(laid_out))


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64"])
def test_a_short_row_that_repeats(dtype):
    rng = np.random.default_rng(0)
    for rows, cols in itertools.product([63, 64, 79, 81, 1001], [2, 3, 5, 15]):
        x, row = (rng.integers(-50, 50, n).astype(dtype) for n in ((rows, cols), 2 * cols))
        for repeated in (row[:cols], row[::-2]):
            assert_same(ops.add(x, guarded(repeated, at_end=True)), x + repeated)


def test_a_result_is_laid_out_as_numpy_would():
    c = np.ones((3, 4, 5))
    for a, b in [
        (c, c),
        (c.T, c.T),
        (c.T, c.T.copy()),
        (c.transpose(1, 0, 2), 1.0),
        (c.T, c[:, 0, 0]),
    ]:
        assert ops.add(a, b).strides == np.add(a, b).strides


@pytest.mark.parametrize("rows", [4, 200_000])
def test_negative_strides(rows):
    x = np.arange(2.0 * rows).reshape(rows, 2)[::-1, 1]
    assert_same(ops.add(x, 0.5), x + 0.5)


def test_results_too_large_to_cache():
    x = np.arange(7_000_003, dtype=np.float32)
    assert_same(ops.add(x, x), x + x)
    rows = x[:7_000_000].reshape(-1, 1000)
    assert_same(ops.add(rows, rows[0]), rows + rows[0])
    flipped = rows.reshape(-1, 50, 56)[:, ::-1]
    assert_same(ops.add(flipped, flipped), flipped + flipped)


def test_results_are_ordinary_arrays():
    result = ops.add(np.arange(100_000.0), 1)
    assert result.flags.owndata and result.base is None
    result.resize(200_000, refcheck=False)
    assert result[99_999] == 100_000 and not result[100_000:].any()


def test_empty_scalar_and_python_arguments():
    assert_same(ops.add(np.ones((0, 3)), np.ones(3)), np.ones((0, 3)))
    assert type(ops.add(np.array(1.0), np.array(2.0))) is np.float64
    assert type(ops.add(np.float32(1), 2)) is np.float32
    assert type(ops.add(1, 2)) is np.int64
    assert ops.add([1, 2], (0.5, 0.5)).tolist() == [1.5, 2.5]
    assert ops.add(np.ones(2, ">f4"), np.ones(2, np.longlong)).tolist() == [2, 2]
    assert ops.add(np.ones((1,) * 60), np.ones(3)).shape == (1,) * 59 + (3,)
    assert ops.logical_not(np.array([0, 2], np.uint8).view(bool)).tolist() == [True, False]


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "complex64", "float64"])
def test_no_byte_outside_an_array_is_touched(dtype, target):
    operator, rng = ops.ufunc(lambda x, y: x + y), np.random.default_rng(0)
    for size in (1, 2, 3, 7, 15, 19, 33, 67):
        for at_end in (False, True):
            x, y, out = (guarded(random_array(rng, size, dtype), at_end) for _ in "xyo")
            assert_same(operator(x, y[::-1], out=out), x + y[::-1])


STEPS = [
    *(lambda a, b, f=f: f(a, b) for f in (ops.add, ops.subtract, ops.multiply, ops.divide)),
    *(lambda a, b, f=f: f(a, b) for f in (ops.minimum, ops.maximum, ops.less, ops.equal)),
    *(lambda a, b, f=f: f(a, b) for f in (ops.floor_divide, ops.remainder, ops.bitwise_xor)),
    *(lambda a, b, f=f: f(a) for f in (ops.abs, ops.negative, ops.floor, ops.sqrt, ops.round)),
    *(lambda a, b, to=to: a.astype(to) for to in DTYPES if kind(to) != "c"),
    lambda a, b: ops.bitwise_right_shift(a, b),
    lambda a, b: ops.where(a > 1, a, b),
    lambda a, b: a * 3 + 0.25,
    lambda a, b: ops.logical_and(a, b),
]


def random_body(seed):
    def body(x, y, z):
        rng, values = np.random.default_rng(seed), [x, y, z]
        while len(values) < 24:
            a, b = (values[i] for i in rng.integers(len(values), size=2))
            try:
                values.append(STEPS[rng.integers(len(STEPS))](a, b))
            except TypeError:  # not defined for these dtypes
                continue
        return tuple(values[-12:])

    return body


@pytest.mark.slow(every=4)
# Seed 72 has a mask that GCC 12 cannot compile for SSE2 when it threads jumps.
@pytest.mark.parametrize("seed", sorted({*seeds(12), 72}))
def test_random_programs_match_the_interpreter(seed, target):
    rng = np.random.default_rng(seed)
    types = rng.choice([name for name in DTYPES if kind(name) != "c"], 3)
    shape = (3, 67)
    arrays = [scrambled(rng, random_array(rng, broadcastable(rng, shape), d)) for d in types]
    operator = ops.ufunc(strict=True)(random_body(seed))  # with no fused steps, bits must agree
    graph = engine_of(operator).specialiser.graph(tuple(Operand(as_dtype(name)) for name in types))
    for got, wanted in zip(operator(*arrays), interpret(graph, arrays), strict=True):
        assert_same(got, np.broadcast_to(wanted, got.shape), note=printed(graph))
