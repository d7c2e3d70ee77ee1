"""CUDA kernels: on a GPU if PyTorch sees one, and else on the emulator."""

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from on_gpu import NEGATIVE_POWER, REAL, array, assert_near, download, results, upload
from support import assert_same, kind, random_array, refused, seeds, specials

import opsmith as ops
from opsmith.backends.cuda import hopper_source
from opsmith.frontend.array.attention import attention
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.ir.primitives import PRIMITIVES, Rule
from opsmith.operators.engine.backward import backward_of
from opsmith.operators.operator import engine_of


@pytest.mark.slow(every=6)
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "uint64", "int64", "float16", "float32", "float64"]
)
def test_every_primitive(gpu, dtype):
    rows = [
        p for p in PRIMITIVES.values() if p.rule is not Rule.INTERNAL and kind(dtype) in p.kinds
    ]
    rows = [p for p in rows if p.name != "nextafter" or dtype != "float16"]

    def each(x, y):
        found = [
            FUNCTIONS[p.name](
                *(x, y & 7 if p.name == "pow" and kind(dtype) != "f" else y)[: p.arity]
            )
            for p in rows
        ]
        return (*found, *(x.astype(t) for t in ("int8", "uint32", "uint64", "float16", "bfloat16")))

    x, y = (grid.ravel().copy() for grid in np.meshgrid(specials(dtype), specials(dtype)))
    for index, (got, wanted) in enumerate(results(ops.ufunc(each), x, y)):
        name = rows[index].name if index < len(rows) else "cast"
        if name == "lgamma":  # Python's own is far off near the roots
            wanted = ops.lgamma(x)
        if name == "hypot" and REAL and dtype == "float64":  # CUDA's rounds the largest float up
            wanted = download(torch.hypot(upload(x), upload(y)))
        assert_same(got, wanted, ulps=16 if "gamma" in name else 4, note=name)


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "complex128"])
def test_layouts(gpu, dtype):
    operator = ops.ufunc(lambda x, y: x * y + x)
    x, big = array(37, 48, dtype=dtype), array(*[3] * 9, dtype=dtype)
    pairs = [
        (x, x),
        (x.ravel()[:1031], x.ravel()[3:1034]),
        (x, x[0]),
        (x[:, :19], x[:, :1]),
        (x.T, x[:, 0]),
    ]
    pairs += [
        (x[::2, ::3], x[0, :1].reshape(())),
        (x[:0], x[0]),
        (big[(slice(0, 3, 2),) * 9], big[0, 0].T[(slice(2),) * 7]),
    ]
    for pair in pairs:
        for got, wanted in results(operator, *pair):
            np.testing.assert_allclose(
                got.astype("c16"), wanted.astype("c16"), 1e-2 if dtype == "bfloat16" else 1e-5, 1e-5
            )


def test_variants_and_numbers(gpu):
    step = ops.ufunc(lambda p, m, k, *, lr, on: (p - lr**2 * k * m, m * on + 1), mutates=("p", "m"))
    p, m = array(50), array(51)[:50]
    device = [upload(p), upload(m)]
    assert step(*device, 3, lr=0.5, on=0) is None
    np.testing.assert_allclose(download(device[0]), p - 0.75 * m, atol=1e-6)
    x, out = upload(np.arange(1.0, 6)), upload(np.zeros(5, "f4"))
    assert ops.subtract(1, x, out=out) is out and download(out).tolist() == [0, -1, -2, -3, -4]
    ops.multiply(x[:-1], 10, out=x[1:])
    assert download(x).tolist() == [1, 10, 20, 30, 40]
    refused(ValueError, "shape", lambda: ops.negative(x, out=x[1:]))
    refused(NEGATIVE_POWER, "negative integer powers", lambda: ops.pow(upload(np.arange(3)), -3))
    refused(TypeError, "different devices|cannot mix", lambda: ops.add(x, np.ones(5)))


SHAPES = [(5, 7), (3, 1000), (300, 64), (2, 40000), (9000, 17), (1, 1), (4, 0)]


@pytest.mark.slow(every=3)
@pytest.mark.parametrize("axis", [0, 1, None])
def test_reductions(gpu, axis):
    def body(x, *, axis):
        centred = x - x.mean(axis, keepdims=True)
        return centred * 2, (centred * centred).sum(axis), (x > 2.9).any(axis)

    extremes = ops.compile(lambda x, *, axis: (x.argmax(axis), x.min(axis)), static="axis")
    function = ops.compile(body, static="axis")
    for shape in SHAPES:
        assert_near(function, array(*shape), axis=axis)
        if 0 not in shape:
            assert_near(extremes, array(*shape[::-1]).T, axis=axis)


def test_softmax_layer_norm_scans_and_take(gpu):
    table = array(11, 6)
    norm = ops.compile(lambda x, w: ops.softmax(ops.layer_norm(x, w, w)))
    assert_near(norm, array(6, 264, dtype="bfloat16"), array(264, dtype="bfloat16"))
    assert REAL or gpu.launches[-2].source != gpu.launches[-1].source
    scans = ops.compile(
        lambda x: (x.cumsum(1) + 1, x.cumsum(0), x.sum((0, 2)), x.T.reshape(-1) * 2)
    )
    assert_near(scans, array(3, 300, 17))
    assert_near(
        ops.compile(lambda at: ops.concat([ops.take(table, at, axis=0), table])),
        np.array([3, -1, 0]),
    )


def test_bits_do_not_depend_on_strides(gpu):
    x = array(3, 5000)
    sums = [download(ops.sum(upload(y), axis=1)) for y in (x, np.asfortranarray(x))]
    assert_same(*sums)


def test_gelu_is_as_close_as_rounding_its_sum_allows(gpu):
    x = np.append(np.linspace(-7, 7, 4001), [1e-30, -0.0, 1e4, -1e4, 1e38, np.inf, np.nan])
    x = x.astype("f4")
    shifted = download(ops.compile(lambda x: 1 + ops.erf(x))(upload(x)))
    assert REAL or "absolute_erf(v" in gpu.launches[-1].source
    np.testing.assert_allclose(shifted, 1 + scipy.special.erf(x.astype("f8")), 0, 2e-7)
    got = download(ops.compile(lambda x: ops.erf(x) * 2 + 1e-30)(upload(x)))
    np.testing.assert_allclose(got, scipy.special.erf(x.astype("f8")) * 2 + 1e-30, 3e-7, 1e-45)


def test_gradients(gpu):
    norm = ops.compile(lambda x, w: ops.rms_norm(x, w) * ops.sigmoid(x))
    assert_near(
        backward_of(engine_of(norm), (0, 1), 1), array(20, 48), array(48), array(20, 48)[::1] * 2
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", *["bfloat16", "float64"] * REAL])
def test_matmul(gpu, dtype):
    def dense(x, w, b, r, *, scale):
        y = x @ w * scale + b
        return ops.gelu(y) * r, y > 0.123

    function = ops.compile(dense)
    for x, w in (
        (array(70, 24, dtype=dtype), array(24, 72, dtype=dtype)),
        (array(2, 24, 16, dtype=dtype).mT, array(2, 72, 24, dtype=dtype).mT),
        (array(2, 3, 5, 33, dtype=dtype), array(3, 33, 3, dtype=dtype)),
    ):
        b, r = array(w.shape[-1], dtype=dtype), array(x.shape[-2], 1, dtype=dtype)
        before = 0 if REAL else len(gpu.launches)
        assert_near(function, x, w, b, r, scale=0.25)
        assert REAL or {launch.name for launch in gpu.launches[before:]} <= {
            "matmul",
            "hopper_8",
            "hopper_4",
        }


@pytest.mark.parametrize("dtype", ["float32", "float16", *["bfloat16", "float64"] * REAL])
def test_a_long_depth_is_split(gpu, dtype):
    function = ops.compile(lambda x, w, b: ops.relu(x @ w + b))
    for x, w in ((array(3, 1100), array(1100, 70)), (array(2, 1032, 20).mT, array(2, 1032, 8))):
        x, w, b = (z.astype(dtype) for z in (x / 8, w / 8, w[..., :1, :]))
        assert_near(function, x, w, b)
        assert REAL or "tl.dot" in gpu.launches[-2].source.text
        assert REAL or "tl.dot" not in gpu.launches[-1].source.text


HOPPERS = [(size, tile) for size, tiles in hopper_source.TILES.items() for tile in tiles]


@pytest.mark.slow(every=6)
@pytest.mark.parametrize("index", range(len(HOPPERS)))
def test_hoppers_matmul(gpu, monkeypatch, index):
    """Each tile, on factors that lie each way. A block has several tiles, and the ring wraps."""
    (size, tile), rng = HOPPERS[index], np.random.default_rng(index)
    monkeypatch.setitem(hopper_source.TILES, size, [tile])
    dtype = "float32" if size == 4 else ("bfloat16", "float16")[index % 2]

    def dense(x, w, b, r, *, scale):
        y = x @ w * scale + b
        return ops.tanh(y + index) * r, y.astype("float32")

    function = ops.compile(dense)
    for case in range(index % 3, 16, 3) if REAL else (7 * index % 16,):
        m, k, n = 8 * (rng.integers(9, 250, 3) if REAL else np.array([35, 17, 26]) * 2 // size)
        n -= case & 6 == 6
        x = random_array(rng, (2, k, m) if case & 1 else (2, m, k), dtype)
        w = random_array(rng, (2,) * (case >> 2 & 1) + ((n, k) if case & 2 else (k, n)), dtype)
        x, w = x.mT if case & 1 else x, w.mT if case & 2 else w
        b, r = array(n, dtype=dtype), array(m, n if case & 8 else 1, dtype=dtype)
        assert_near(function, x, w, b, r, scale=1 / 64)
        assert REAL or gpu.launches[-1].name.startswith("hopper")


def test_operands_of_one_size_do_not_share_code(gpu):
    x = array(8, 8)
    for dtype in ("float16", "bfloat16"):
        assert_near(ops.compile(lambda x, b: x @ x + b), x, array(8, dtype=dtype))


def test_only_an_epilogue_that_triton_lacks_gets_its_own_kernel(gpu):
    x = np.round(array(5, 9))
    assert_near(ops.compile(lambda x: ((x @ x.T).astype("int32") // 3, ops.relu(x.T @ x))), x)
    assert REAL or sorted(k.name for k in gpu.launches[-3:]) == ["flat_4", "matmul", "matmul"]
    checked = ops.compile(lambda x, k: x @ x.T + k.sum() ** k[0])
    assert_near(checked, x, np.int32([2, 1]))
    assert_near(ops.compile(lambda x, *, k: x @ x.T * (k // 2)), x, k=5)
    assert REAL or gpu.launches[-1].name == "matmul"


def test_half_products_stay_on_tensor_cores(gpu):
    """A factor that an earlier kernel made is rounded, as in eager code, and so is a gradient."""
    layers = ops.compile(lambda x, w: ops.tanh(x @ w) @ w.T)
    x, w = array(9, 16, dtype="float16"), array(16, 24, dtype="float16") / 8
    before = 0 if REAL else len(gpu.launches)
    assert_near(layers, x, w)
    assert_near(backward_of(engine_of(layers), (0, 1), 1), x, w, x)
    for launch in () if REAL else gpu.launches[before:]:
        assert launch.name != "matmul" or "0.0).to(tl.float16)" in launch.source.text


@pytest.mark.slow(every=3)
@pytest.mark.parametrize("dtype", ["float32", "float16", *["bfloat16", "float64"] * REAL])
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "mask", "causal"),
    [
        (150, 150, 16, None, True),
        (5, 70, 24, "bool", False),
        (40, 33, 7, "same", True),
        (3, 5, 260, None, False),
        (4, 0, 8, None, False),
    ],
)
def test_attention(gpu, dtype, queries, keys, depth, mask, causal):
    q, k = array(1, 4, queries, depth, dtype=dtype) / 2, array(1, 2, keys, depth, dtype=dtype)
    v = array(1, keys, 2, depth + 3, dtype=dtype).swapaxes(1, 2)
    bias = array(queries, keys, dtype=dtype)
    bias[0] = np.finfo("f2").min
    given = {None: None, "bool": bias > 0, "same": bias}[mask]
    function = ops.compile(lambda q, k, v, mask: attention(q, k, v, mask, None, causal, True))
    before = 0 if REAL else len(gpu.launches)
    got = download(function(*map(upload, (q, k, v, given))))
    assert REAL or [launch.name for launch in gpu.launches[before:]] == ["attention"]

    seen = np.tri(queries, keys, dtype=bool) if causal else np.ones((queries, keys), bool)
    seen &= given if mask == "bool" else True
    added = np.where(seen, bias.astype("f8") * (mask == "same"), -np.inf)
    operands = (torch.from_numpy(x.astype("f8")) for x in (q, k, v, added))
    wanted = F.scaled_dot_product_attention(*operands, enable_gqa=True).numpy()
    tolerance = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[dtype]
    assert got.dtype == dtype
    np.testing.assert_allclose(got.astype("f8"), wanted, tolerance, tolerance)


@pytest.mark.parametrize("seed", seeds(16 if REAL else 2))
def test_hoppers_attention(gpu, seed):
    """Grouped heads that lie between the positions, with ragged tiles and narrow heads."""
    rng, causal = np.random.default_rng(seed), seed % 2 == 0
    queries, keys, heads = *rng.integers(65, 900, 2), 24
    if not REAL:
        queries, keys, heads = (260, 300, 1) if causal else (70, 130, 2)
    depth, width = 8 * rng.integers(1, 17 if seed % 4 in (1, 2) else 9, 2)
    dtype = "bfloat16" if seed & 4 else "float16"
    q, k, v = (
        random_array(rng, (1 + REAL, *shape), dtype).swapaxes(1, 2)
        for shape in ((queries, heads, depth), (keys, 1 + REAL, depth), (keys, 1 + REAL, width))
    )
    q[0, 0, 7] *= 2000
    function = ops.compile(lambda q, k, v: attention(q, k, v, None, None, causal, True))
    got = download(function(*map(upload, (q, k, v))))
    assert REAL or gpu.launches[-1].name.startswith("hopper_attention")
    operands = (torch.from_numpy(x.astype("f8")) for x in (q, k, v))
    wanted = F.scaled_dot_product_attention(*operands, is_causal=causal, enable_gqa=True)
    tolerance = 3e-2 if seed & 4 else 4e-3
    np.testing.assert_allclose(got.astype("f8"), wanted, tolerance, tolerance)


def test_work_after_a_concat_joins_its_pieces(gpu):
    def rotated(q, cos, sin):
        return q * cos + ops.concat([-q[..., 8:], q[..., :8]], axis=-1) * sin

    function = ops.compile(rotated)
    for width, kernels in ((16, 1), (19, 2), (16, 1), (5, 1)):
        q, table = array(3, 5, width), array(2, 5, width)
        before = 0 if REAL else len(gpu.launches)
        got = download(function(*map(upload, (q, *table))))
        assert REAL or len(gpu.launches) - before == kernels
        turned = np.concatenate([-q[..., 8:], q[..., :8]], -1)
        np.testing.assert_allclose(got, q * table[0] + turned * table[1], atol=1e-5)


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex128"])
def test_tiles_and_takes(gpu, dtype):
    both = ops.ufunc(lambda x, y, z: x + y + z)
    for shape in ((80, 144), (2, 67, 33)):
        x, y = array(*shape, dtype=dtype), array(*shape[::-1], dtype=dtype).T
        assert_near(both, x, y, y) if kind(dtype) != "c" else assert_same(
            *next(results(both, x, y, y))
        )
        assert REAL or len(shape) > 2 or gpu.launches[-1].name.startswith("tiled")
    table, at = array(9, 48, dtype=dtype), np.array([[8, -9, 3], [0, 0, -1]])
    for source, axis in ((table, 0), (table, 1), (table[:, 1:33], 0)):
        got = download(ops.take(upload(source), upload(at), axis=axis))
        assert_same(got, np.take(source, at, axis))


@pytest.mark.slow(every=6)
@pytest.mark.parametrize("seed", seeds(6 if not REAL else 24))
def test_scatters_give_the_bits_of_numpy(gpu, seed):
    rng = np.random.default_rng(seed)
    dtype = ("float32", "int16", "bool", "complex64", "float64", "float16")[seed % 6]
    kinds = [np.add, *[np.multiply, np.maximum] * (dtype != "complex64")] * (dtype != "float16")

    def body(x, at, values, *, axis):
        key, copies = (*[slice(None)] * axis, at), [x.copy() for _ in range(4)]
        copies[-1][key] = values
        for ufunc, copy in zip(kinds, copies, strict=False):
            ufunc.at(copy, key, values)
        return tuple(copies)

    function = ops.compile(body, static="axis")
    for counts in ((), (1,), (0,), (4, 4), (3, 23), (300,), *[(70001,)] * REAL):
        axis, shape = int(rng.integers(3)), rng.choice([1, 2, 9], 3)
        x = random_array(rng, shape, dtype)
        at = np.array(rng.integers(-shape[axis], shape[axis], counts[::-1])).T
        values = random_array(rng, np.take(x, at, axis).shape[::-1], dtype).T
        got = function(upload(x), upload(at), upload(values), axis=axis)
        with np.errstate(all="ignore"):  # NumPy takes indices in the order of their memory
            for own, wanted in zip(got, body(x, at.copy(), values.copy(), axis=axis), strict=True):
                assert_same(download(own), wanted)
    at.flat[-1] = shape[axis]
    refused(IndexError, "out of bounds", lambda: function(*map(upload, (x, at, values)), axis=axis))


def test_the_gradient_of_a_lookup_touches_only_its_rows(gpu):
    lookup = backward_of(engine_of(ops.compile(lambda table, at: table[at])), (0,), 1)
    table, at, seed = array(5000, 8), np.array([4999, 3, 3, -1, 7]), array(5, 8)
    seed[4, 2] = np.inf
    np.add.at(wanted := np.zeros_like(table), at, seed)
    ((got, _),) = results(lookup, table, at, seed)
    assert_same(got, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(3 if not REAL else 12))
def test_random_rows(gpu, seed):
    """Each schedule and its edges, against NumPy. The bits are the same in any layout."""
    rng = np.random.default_rng(seed)
    dtype = ("float32", "float16", "float64", "int32")[seed % 4]

    def body(x, w, *, axis):
        shifted = x - x.max(axis, keepdims=True)
        return shifted * w - shifted.sum(axis, keepdims=True), x.argmin(axis), x.cumsum(axis)

    function = ops.compile(body, static="axis")
    lengths = [1, 3, 8, 31, 200, 1027, 8200, 17000, *[2048, 70001, 300000] * REAL]
    for length in rng.choice(lengths, 12 if REAL else 3, replace=REAL):
        others = rng.choice([1, 2, 5, 16] if length > 200 else [1, 7, 40], 2)
        others = others if REAL or length < 2000 else np.minimum(others, 2)
        axis = int(rng.integers(3))
        x = random_array(rng, np.insert(others, axis, length), dtype)
        x, w = x if kind(dtype) == "i" else x / 16, random_array(rng, x.shape[-1], dtype)
        found = [
            list(map(download, function(upload(y), upload(w), axis=axis)))
            for y in (x, np.asfortranarray(x))
        ]
        wide = (z.astype("f8") for z in (x, w))
        for got, again, wanted in zip(*found, body(*wide, axis=axis), strict=True):
            assert_same(got, again)
            close = {"float16": 2e-3, "float32": 2e-6}.get(dtype, 1e-13)
            fits = np.abs(wanted) < 6e4
            np.testing.assert_allclose(got[fits], wanted[fits], 0, close * np.abs(wanted).max())


def test_a_row_that_shared_memory_does_not_hold(gpu):
    x = array(128, 60001) if REAL else array(1, 16385, dtype="complex128")
    assert_near(ops.compile(lambda x: abs(x - x.mean(1, keepdims=True))), x)


def test_long_scans(gpu):
    """More chunks than look back at each other directly."""
    shapes = [(1, 5_000_001), (70001, 12)] if REAL else [(1, 21000), (2200, 32)]
    for shape in shapes:
        x, axis = array(*shape, dtype="int32"), int(shape[0] == 1)
        assert_same(download(ops.cumulative_sum(upload(x), axis=axis)), x.cumsum(axis))
