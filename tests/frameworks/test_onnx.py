"""ONNX's operators at dynamic sizes, against ONNX Runtime. `make onnx` runs all of ONNX's tests."""

import zlib

import ml_dtypes
import numpy as np
import onnx
import onnx_suite
import pytest
from onnx_models import check, compiled, expected, floats, integers, kernels, model, steps

import opsmith as ops

slow = pytest.mark.slow


def test_a_slice_of_onnxs_own_tests():
    names = [x for x in onnx_suite.cases() if zlib.crc32(x.encode()) % 200 == 3]
    cases = [x for x in map(onnx_suite.cases().get, names) if onnx_suite.is_in_scope(x)]
    assert len(cases) > 5
    for case in cases:
        onnx_suite.run(ops.onnx.Backend, case)


BLOCK = """
    s = Shape(x); b = Gather(s, zero); n = Gather(s, one); b1 = Unsqueeze(b, first)
    n1 = Unsqueeze(n, first); split = Concat<axis=0>(b1, n1, heads)
    m = ReduceMean(x, last); d = Sub(x, m); p = Pow(d, two); v = ReduceMean(p, last)
    e = Add(v, eps); r = Sqrt(e); normal = Div(d, r)
    h = MatMul(normal, w); h2 = Div(h, root); h3 = Erf(h2); h4 = Add(h3, unit); h5 = Mul(h, h4)
    parts = Reshape(h5, split); q = Transpose<perm=[0,2,1,3]>(parts)
    k = Transpose<perm=[0,2,3,1]>(parts); scores = MatMul(q, k); scaled = Div(scores, two)
    hidden = Unsqueeze(mask, middle); masked = Where(hidden, lowest, scaled)
    weights = Softmax(masked); y = MatMul(weights, q)
"""


def test_an_exporters_attention_norm_and_gelu_reach_their_kernels():
    numbers = dict(zero=0, one=1, two=2.0, eps=1e-5, root=2**0.5, unit=1.0, lowest=-3e38)
    lists = dict(first=[0], last=[-1], middle=[1, 2], heads=[2, -1])
    proto = model(
        "float[b,n,16] x, bool[b,n] mask", BLOCK, w=floats(16, 32) / 4, **numbers, **lists
    )
    own = check(proto, *((floats(*x, 16), floats(*x) > 0) for x in ((2, 5), (1, 1), (3, 40))))
    assert kernels(own) == ["reduce", "matmul", "map", "attention", "map"]
    assert "attention" not in kernels(compiled(proto, strict=True))


IMAGES = "float[b,4,h,w] x", [floats(2, 4, 9, 12), floats(1, 4, 6, 7)]
ROWS = "float[n,6] x", [floats(5, 6), floats(2, 6), floats(9, 6)]
STEPS = (
    "float[t,b,3] x, int32[b] n",
    [(floats(4, 2, 3), np.int32([4, 2])), (floats(1, 3, 3), np.int32([1, 0, 1]))],
)
TOKENS = "float[b,n,16] x", [floats(2, 5, 16), floats(1, 1, 16)]
VECTORS = dict(scale=floats(4), shift=floats(4), mean=floats(4), var=floats(4) ** 2)
BODY = "g (int64 i, bool go, float[n,6] a) => (bool on, float[n,6] b, float row)"


def recurrent(gates):
    return dict(w=floats(2, 5 * gates, 3), r=floats(2, 5 * gates, 5), b=floats(2, 10 * gates))


# Each has its inputs with some calls, its nodes, and its weights and options.
DYNAMIC = {
    "a batch norm": (
        IMAGES,
        "c = Conv<auto_pad='SAME_LOWER', strides=[2,3], group=2>(x, w)"
        "; y = BatchNormalization(c, scale, shift, mean, var)",
        dict(w=floats(4, 2, 3, 2), **VECTORS),
    ),
    "a loop that ends early": (
        ROWS,
        f"last, y = Loop<body = {BODY} {{ b = Add(a, a); row = ReduceMax<keepdims=0>(b)"
        "; on = Less(row, limit) }>(most, yes, x)",
        dict(most=9, yes=True, limit=60.0, outputs="last, y"),
    ),
    "a size with no bound": (
        ROWS,
        "s = ReduceL1<keepdims=0>(x); n = Mul(s, many); y = Range(zero, n, one)",
        dict(many=20.0, zero=0.0, one=1.0),
    ),
    "uneven pads": (
        IMAGES,
        "y = Conv<pads=[0,2,3,1], dilations=[2,1]>(x, w, shift)",
        dict(w=floats(4, 4, 2, 3), shift=floats(4)),
    ),
    "a transposed convolution": (
        IMAGES,
        "y = ConvTranspose<strides=[2,3], pads=[1,0,0,2], output_padding=[1,0], group=2>(x, w)",
        dict(w=floats(4, 3, 3, 4)),
    ),
    "pools": (
        IMAGES,
        "y, at = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,0,1], ceil_mode=1>(x)"
        "; z = AveragePool<kernel_shape=[2,3], strides=[2,2], auto_pad='SAME_UPPER'>(x)",
        dict(outputs="y, at, z"),
    ),
    "resizes": (
        IMAGES,
        "y = Resize<mode='linear'>(x, , twice); s = Shape(x); f = Cast<to=1>(s); m = Mul(f, twice)"
        "; low = Floor(m); n = Cast<to=7>(low); z = Resize<nearest_mode='floor'>(x, , , n)",
        dict(twice=np.float32([1, 1, 2, 1.5]), outputs="y, z"),
    ),
    "an inexact scale": (
        IMAGES,
        "y = Resize<mode='cubic', antialias=1>(x, , s)",
        dict(s=np.float32([1, 1, 0.7, 0.6])),
    ),
    "slices and pads": (
        ROWS,
        "a = Slice(x, starts, ends, axes, steps); y = Pad<mode='edge'>(a, pads); z = Pad(x, pads)",
        dict(
            starts=[-1, 1],
            ends=[-(2**63), 2**63 - 1],
            axes=[0, 1],
            steps=[-2, 2],
            pads=[2, -1, 1, 3],
            outputs="y, z",
        ),
    ),
    "a branch on a size": (
        ROWS,
        "n = Size(x); c = Greater(n, limit)"
        "; y = If<then_branch = a () => (float[n,6] p) { p = Neg(x) },"
        " else_branch = b () => (float[m,6] q) { q = Concat<axis=0>(x, x) }>(c)",
        dict(limit=20),
    ),
    "masks": (
        ROWS,
        "c = Greater(x, zero); at = NonZero(c); t = Transpose(at); y = GatherND(x, t)"
        "; e = Exp(y); z = ScatterND(x, t, e)",
        dict(zero=0.0, outputs="y, z"),
    ),
    "LSTM": (
        STEPS,
        "y, h, c = LSTM<hidden_size=5, direction='bidirectional', clip=2.0>(x, w, r, b, n, , , p)",
        dict(**recurrent(4), p=floats(2, 15), outputs="y, h, c"),
    ),
    "GRU": (
        STEPS,
        "y, h = GRU<hidden_size=5, direction='bidirectional'>(x, w, r, b, n)",
        dict(**recurrent(3), outputs="y, h"),
    ),
    "RNN": (
        STEPS,
        "y = RNN<hidden_size=5, direction='bidirectional', activations=['Relu', 'Softsign']>"
        "(x, w, r, b, n)",
        recurrent(1),
    ),
    "STFT": (
        ("float[b,n] x", [floats(2, 100), floats(1, 24)]),
        "y = STFT(x, step, window)",
        dict(step=7, window=floats(24)),
    ),
    "suppression": (
        ("float[1,n,4] x, float[1,3,n] s", [(floats(1, n, 4), floats(1, 3, n)) for n in (40, 3)]),
        "y = NonMaxSuppression(x, s, most, overlap, least)",
        dict(most=[7], overlap=np.float32([0.1]), least=np.float32([-0.5])),
    ),
    "an old opset": (
        IMAGES,
        "u = Upsample(x, s); y = Clip<min=-0.5>(u)",
        dict(opset=9, s=np.float32([1, 1, 2, 2])),
    ),
    "fused norms": (
        TOKENS,
        "g = ms.BiasGelu(x, v); f = ms.FastGelu(g, v); q = ms.QuickGelu(f)"
        "; a, , , total = ms.SkipLayerNormalization(q, x, v, v, v)"
        "; b = ms.SkipSimplifiedLayerNormalization(a, total, v)"
        "; c = SimplifiedLayerNormalization(b, v); y = ms.FusedMatMul<alpha=0.5, transB=1>(c, x)",
        dict(v=floats(16)),
    ),
    "a fused convolution": (
        IMAGES,
        "y = ms.FusedConv<activation='Clip', activation_params=[0.0, 6.0]>(x, w, shift, x)",
        dict(w=floats(4, 4, 1, 1), shift=floats(4)),
    ),
    "a fused encoder": (
        (
            "int32[b,n] ids, int32[b,n] mask",
            [(np.int32([[3, 1, 4], [1, 5, 0]]), np.int32([[1, 1, 1], [1, 1, 0]]))],
        ),
        "e, ends = ms.EmbedLayerNormalization(ids, mask, words, places, words, v, v, mask)"
        "; y = ms.Attention<num_heads=2>(e, w, b, ends)"
        "; z = ms.Attention<num_heads=2, unidirectional=1>(e, w, b, mask)"
        "; m = ms.MultiHeadAttention<num_heads=4>(y, z, e, b, mask)",
        dict(
            words=floats(6, 16),
            places=floats(5, 16),
            v=floats(16),
            w=floats(16, 48) / 4,
            b=floats(48),
            outputs="y, z, m",
        ),
    ),
    "a fused decoder": (
        (
            "float[1,n,64] x, float[1,2,p,16] past, int32[1] last, int32 total",
            [
                (floats(1, n, 64), floats(1, 2, p, 16), np.int32([n + p - 1]), np.int32(n + p))
                for n, p in ((5, 0), (1, 6))
            ],
        ),
        "kv = MatMul(x, w); q = ms.RotaryEmbedding<interleaved=1>(x, start, cos, sin)"
        "; y, k, v = ms.GroupQueryAttention"
        "<num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size=3>"
        "(q, kv, kv, past, past, last, total, cos, sin)",
        dict(
            w=floats(64, 32) / 8, cos=floats(9, 8), sin=floats(9, 8), start=[2], outputs="y, k, v"
        ),
    ),
    "weights of four bits": (
        ("float[n,40] x", [floats(3, 40)]),
        "y = ms.MatMulNBits<K=40, N=24, bits=4, block_size=16>(x, w, s, p)",
        dict(w=integers("u1", 24, 3, 8), s=floats(72), p=integers("u1", 48)),
    ),
}
QUICK = "a batch norm", "a loop that ends early", "a size with no bound"


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=slow) for x in DYNAMIC]
)
def test_dynamic_sizes(name):
    (inputs, calls), nodes, weights = DYNAMIC[name]
    own = check(model(inputs, nodes.replace("'", '"'), **weights), *calls)
    assert name != "a batch norm" or kernels(own).count("map") < 2


@pytest.mark.parametrize(
    ("bits", "block", "level", "points"),
    [
        (4, 64, 0, "packed"),
        (4, 32, 4, None),
        (8, 32, 0, None),
        (8, 128, 4, "packed"),
        (2, 32, 1, "floats"),
        (4, 32, 4, "floats"),
    ],
)
def test_weights_in_blocks_keep_their_levels(bits, block, level, points, target):
    rng, (k, n) = np.random.default_rng(bits), (150, 37)
    count, per_byte = -(-k // block), 8 // bits

    def packed(x):
        fields = np.pad(x, ((0, 0), (0, -x.shape[1] % per_byte))).reshape(n, -1, per_byte)
        return (fields << np.arange(0, 8, bits)).sum(-1).astype("u1")

    levels, scales = rng.integers(2**bits, size=(n, count * block)), floats(n, count)
    zeros = rng.integers(2**bits, size=(n, count)) if points else 2 ** (bits - 1)
    given = dict(w=packed(levels).reshape(n, count, -1), s=scales)
    if points:
        zeros = zeros + 0.25 if points == "floats" else zeros
        given["p"] = zeros.astype("f4") if points == "floats" else packed(zeros)
    options = f"K={k}, N={n}, bits={bits}, block_size={block}, accuracy_level={level}"
    call = f"y = ms.MatMulNBits<{options}>(x, {', '.join(given)})"
    own = compiled(model(f"float[m,{k}] x", call, **given))
    wide = (levels.reshape(n, count, block) - np.asarray(zeros)[..., None]) * scales[..., None]
    for m in (1, 15, 40):
        # Rounding to bytes leaves these alone: they are whole, and each group of 32 has a 127.
        x = rng.integers(-127, 128, (m, k)) + (level < 4) * rng.random((m, k))
        x[:, ::32] = 127
        wanted = x.astype("f4") @ wide.reshape(n, -1)[:, :k].T
        (found,) = own.run([x.astype("f4")])
        np.testing.assert_allclose(found, wanted, atol=2e-6 * abs(wanted).max())
    assert [x.kernel.bits for x in steps(own)] == [max(bits, 4)]


@pytest.mark.parametrize(
    ("left", "right"),
    [("u1", "i1"), *(pytest.param(*x, marks=slow) for x in (("u1", "u1"), ("i1", "i1")))],
)
def test_integer_products_are_exact(left, right):
    name = np.dtype(left).name
    weights = dict(w=integers(right, 300, 40), wz=integers(right, 40))
    proto = model(f"{name}[b,n,300] x, {name} z", "y = MatMulInteger(x, w, z, wz)", **weights)
    own = check(proto, *((integers(left, *x, 300), integers(left)) for x in ((2, 19), (1, 1))))
    assert any(getattr(x.kernel, "dots", False) for x in steps(own))


@slow
@pytest.mark.parametrize("point", ["z", "fixed"])
@pytest.mark.parametrize(
    ("shape", "groups"), [((32, 32, 3, 3), 1), ((32, 1, 3, 3), 32), ((3, 32, 3, 3), 1)]
)
def test_integer_convolutions_are_exact(point, shape, groups):
    nodes = f"y = ConvInteger<pads=[1,2,1,0], strides=[2,1], group={groups}>(x, w, {point}, wz)"
    weights = dict(w=integers("u1", *shape), wz=np.uint8(128), fixed=np.uint8(77))
    own = check(
        model("uint8[b,32,h,w] x, uint8 z", nodes, **weights),
        (integers("u1", 2, 32, 7, 9), np.uint8(200)),
    )
    assert any(getattr(x.kernel, "dots", False) for x in steps(own)) == (shape[:2] == (32, 32))


@slow
def test_the_qdq_form_multiplies_bytes():
    nodes = """
        a = DequantizeLinear(x, s, z); b = DequantizeLinear<axis=0>(w, scales)
        c = Conv<pads=[1,1,1,1]>(a, b, bias); f = Flatten(a)
        q = QuantizeLinear(f, s, z); d = DequantizeLinear(q, s, z)
        m = DequantizeLinear<axis=0>(v, scales); y = Gemm<transB=1>(d, m, bias)
    """
    weights = dict(w=integers("i1", 32, 8, 3, 3), v=integers("i1", 32, 200), bias=floats(32))
    scales = dict(s=0.125, z=np.uint8(100), scales=floats(32) ** 2)
    proto = model("uint8[b,8,5,5] x", nodes, outputs="c, y", **weights, **scales)
    own = check(proto, integers("u1", 3, 8, 5, 5))
    assert sum(getattr(x.kernel, "dots", False) for x in steps(own)) == 2


@slow
@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT8E4M3FNUZ", "FLOAT8E5M2FNUZ"])
def test_every_half_rounds_to_float8_as_ml_dtypes_has_it(name):
    number, x = getattr(onnx.TensorProto, name), np.arange(2**16, dtype=np.uint16).view(np.float16)
    proto = model("float16[n] x", f"y = Cast<to={number}, saturate=0>(x)")
    with np.errstate(all="ignore"):
        wanted = x.astype(onnx.helper.tensor_dtype_to_np_dtype(number)).astype(np.float32)
    np.testing.assert_array_equal(compiled(proto).run([x])[0].astype(np.float32), wanted)


@slow
def test_random_operators_follow_the_seed_and_differ_between_nodes_and_trips():
    nodes = """
        a = RandomUniformLike<low=2.0, high=4.0>(x); b = RandomUniformLike<low=2.0, high=4.0>(x)
        y = Loop<body = g (int64 i, bool go) => (bool on, float[n] row) {
            on = Identity(go); row = RandomNormalLike(x)
        }>(two, )
    """
    own, x = compiled(model("float[n] x", nodes, outputs="a, b, y", two=2)), [floats(4000)]
    (a, b, y), again, other = own.run(x, 1), own.run(x, 1), own.run(x, 2)
    assert (y == again[2]).all() and 2 <= a.min() < a.max() < 4
    assert abs(a.mean() - 3) < 0.05 and abs(y.std() - 1) < 0.05
    assert abs(np.corrcoef([a, b, *y, other[0]]) - np.eye(5)).max() < 0.06


def test_the_back_end_compiles_again_for_other_axes():
    prepared = ops.onnx.Backend.prepare(model("float[2,3] x, int64[1] at", "y = Unsqueeze(x, at)"))
    for axis in (0, 2, 0):
        found = prepared.run({"x": (x := floats(2, 3)), "at": np.array([axis])})
        np.testing.assert_array_equal(found["y"], np.expand_dims(x, axis), strict=True)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
def test_a_nearest_pixel_that_is_a_tie(rounding):
    nodes = f't = Shape(like); y = Resize<mode="nearest", nearest_mode="{rounding}">(x, , , t)'
    calls = ((floats(1, a), floats(1, b)) for a, b in ((22, 13), (30, 1), (14, 1), (20, 6), (4, 2)))
    check(model("float[1,w] x, float[1,n] like", nodes), *calls)


def test_a_second_mask_replaces_what_the_first_put_there():
    inputs = "float[1,1,n,4] q, float[1,1,4,n] k, bool[n,n] future, bool[n] padding"
    nodes = "s = MatMul(q, k); t = Where(future, lowest, s); u = Where(padding, lowest, t)"
    proto = model(inputs, f"{nodes}; p = Softmax(u); y = MatMul(p, q)", lowest=-3.4e38)
    masks = np.triu(np.ones((5, 5), bool), 1), np.arange(5) < 2
    assert "attention" in kernels(check(proto, (floats(1, 1, 5, 4), floats(1, 1, 4, 5), *masks)))


def test_nodes_that_a_trace_refuses_are_listed_together():
    nodes = "[sum] a = ReduceSum(x, axes); [next] y = Relu(a); [lift] z = Unsqueeze(x, axes)"
    with pytest.raises(ops.OpsmithError, match=r"(?s)supported:\n  sum .*\n  lift ") as caught:
        compiled(model("float[n,3] x, int64[1] axes", nodes, outputs="y, z"))
    assert "next" not in str(caught.value)


def test_a_shape_from_the_data_may_have_a_0_or_a_minus_1():
    shapes = [3, 4], [3, -1], [-1, 1], [0, 6], [0, -1]
    proto = model("float[n,m] x, int64[2] s", "r = Reshape(x, s); y = CumSum(r, one)", one=1)
    check(proto, *((floats(2, 6), np.int64(x)) for x in shapes))


def test_a_result_of_several_unbounded_sizes_takes_memory_for_itself_alone():
    proto = model("float[n,m] x, int64[5] s", "y = Reshape(x, s)")
    shapes = [0, 0, 1, 1, 1], [1, 1, 1, 1, -1], [-1, 1, 1, 1, 1], [10, 10, -1, 3, 2]
    check(proto, *((floats(60, 100), np.int64(shape)) for shape in shapes))


def test_an_empty_tensor_takes_a_shape_from_the_data():
    proto = model("float[n] x, int64[2] s", "at = NonZero(x); y = Reshape(at, s)")
    check(proto, *((np.float32(x), np.int64([-1, 1])) for x in ([0, 0], [1, 0, 2])))


BYTES = dict(s=0.037, t=0.0113, u=0.0291, p=np.uint8(120), q=np.uint8(9))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ms.QLinearConcat<axis=1>(t, q, x, s, p, x, t, q)",
        "c = Greater(x, p); y = ms.QLinearWhere(c, x, s, p, x, t, q, s, q)",
        "y = ms.QLinearSoftmax<axis=1, opset=13>(x, s, p, level, zero)",
        "y = ms.QLinearSoftmax<axis=2, opset=12>(x, s, p, level, zero)",
        "y = ms.QLinearAveragePool<kernel_shape=[3,2], pads=[1,0,1,0]>(x, s, p, t, p)",
        "y = ms.QLinearAveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1,"
        " count_include_pad=1>(x, s, p, u, p)",
        "y = ms.QLinearSoftmax<axis=1, opset=13>(x, t, p, t, zero)",
        "y = ms.QLinearAveragePool<kernel_shape=[2,2], channels_last=1>(x, s, p, u, p)",
    ],
)
def test_operators_between_levels(nodes):
    proto = model("uint8[b,4,h,w] x", nodes, level=1 / 256, zero=np.uint8(0), **BYTES)
    own = compiled(proto)
    for x in (integers("u1", 2, 4, 5, 6), integers("u1", 1, 4, 3, 2)):
        (got,), (wanted,) = own.run([x]), expected(proto, [x])
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        gaps = abs(got.astype(int) - wanted)  # a tie may round either way
        assert gaps.max() <= 1 and gaps.mean() < 0.2


@pytest.mark.parametrize("has_points", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [("int4", 4), ("uint4", 4), ("u1", 4), ("u1", 8)])
def test_a_table_in_blocks(dtype, bits, has_points):
    def codes(width):
        if dtype == "u1":
            return integers(dtype, 11, -(-width * bits // 8))
        return integers("u1", 11, width).astype(getattr(ml_dtypes, dtype))

    given = dict(s=floats(11, 3)) | (dict(p=codes(3)) if has_points else {})
    call = f"y = ms.GatherBlockQuantized<bits={bits}, block_size=16>(w, i, {', '.join(given)})"
    proto = model("int64[b,n] i", call, w=codes(48), **given)
    check(proto, np.int64([[3, 10, 0], [-1, 7, 7]]), np.int64([[5]]))


@pytest.mark.parametrize("scales", [(2,), (2, 20)])
def test_a_quantised_lstm(scales):
    call = (
        'y, h, c = ms.DynamicQuantizeLSTM<hidden_size=5, direction="bidirectional">'
        "(x, w, r, b, , , , , s, p, s, p)"
    )
    levels = dict(w=integers("i1", 2, 3, 20) // 2, r=integers("i1", 2, 5, 20) // 2)
    given = dict(b=floats(2, 40), s=abs(floats(*scales)) / 64, p=np.zeros(scales, "i1"), **levels)
    own = check(model("float[t,b,3] x", call, outputs="y, h, c", **given), floats(4, 2, 3))
    assert all(x.dtype == np.float32 for x in own.run([floats(1, 3, 3)]))


def test_two_gathers_from_one_table_where_the_second_has_a_size_from_the_first():
    nodes = """flat = Reshape(x, all); a = Gather(flat, i); large = Greater(a, zero)
        at = NonZero(large); y = Gather(flat, at)"""
    proto = model("float[n,m] x, int64[k] i", nodes, all=[-1], zero=0.0)
    check(proto, *((floats(30, 20).T, np.arange(count)) for count in (9, 500)))
