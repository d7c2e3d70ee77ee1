"""Convolution's kernels against PyTorch's, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import refused, run_python, seeds

import opsmith as ops


def tensors(rng, *shapes, dtype=torch.float32):
    return [torch.from_numpy(rng.standard_normal(shape)).to(dtype) for shape in shapes]


def assert_near(got, wanted, tolerance=2e-6, note=""):
    assert got.shape == wanted.shape, note
    scale = float(wanted.abs().max()) if wanted.numel() else 0
    torch.testing.assert_close(
        got.double(), wanted, rtol=0, atol=tolerance * scale, msg=lambda text: f"{text}\n{note}"
    )


def drawn(rng):
    """Shapes of an input, a weight and a bias, and the other arguments of `convolution`."""
    count, transposed = int(rng.integers(1, 4)), bool(rng.random() < 0.3)
    groups = int(rng.choice([1, 1, 1, 2, 3, 19, 40]))
    inputs, outputs = (1 if groups > 3 else int(rng.choice([1, 3, 16, 37, 70, 130])) for _ in "io")

    def each(low, high):
        return rng.integers(low, high, count).tolist()

    taps, stride, dilation, padding = each(1, 5 - count // 3), each(1, 4), each(1, 3), each(0, 3)
    more = [int(rng.integers(s)) * transposed for s in stride]
    image = [n + 2 * k + 2 for n, k in zip(each(1, [90, 20, 4][count - 1]), taps, strict=True)]
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = (
        (int(rng.integers(1, 4)), groups * inputs, *image),
        (*weight, *taps),
        (groups * outputs,),
    )
    return shapes, (stride, padding, dilation, transposed, more, groups)


@pytest.mark.parametrize("seed", seeds(3))
def test_drawn_convolutions_and_their_gradients(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        shapes, options = drawn(rng)
        x, w, b = tensors(rng, *shapes)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.5 else x
        wanted = torch.convolution(x.double(), w.double(), b.double(), *options)
        assert_near(ops.aten.convolution(x, w, b, *options), wanted, note=(shapes, options))
        (g,), rest = tensors(rng, wanted.shape), (shapes[2], *options, [True] * 3)
        theirs = torch.ops.aten.convolution_backward(g.double(), x.double(), w.double(), *rest)
        for got, own in zip(ops.aten.convolution_backward(g, x, w, *rest), theirs, strict=True):
            assert_near(got, own, 1e-5, (shapes, options))


@pytest.mark.parametrize(
    ("image", "weights", "stride", "padding", "dilation", "groups"),
    [
        ((2, 1, 70, 601), (1, 1, 7, 7), [1, 1], [3, 3], [1, 1], 1),
        ((3, 3, 33, 37), (3, 1, 5, 4), [2, 3], [2, 9], [1, 2], 3),
        ((1, 70, 9, 17), (7, 70, 3, 3), [1, 1], [1, 1], [2, 1], 1),
        ((2, 6, 20, 300), (74, 3, 3, 1), [1, 1], [1, 0], [1, 1], 2),
        ((2, 8, 2500), (30, 4, 9), [2], [4], [3], 2),
        ((2, 2, 4, 5, 40), (6, 2, 3, 1, 2), [2, 1, 4], [2, 0, 0], [1, 1, 1], 1),
    ],
)
def test_few_outputs_or_few_products(target, image, weights, stride, padding, dilation, groups):
    rng, options = np.random.default_rng(0), (stride, padding, dilation, False, [0], groups)
    x, w, b = tensors(rng, image, weights, weights[:1])
    wanted = torch.convolution(x.double(), w.double(), b.double(), *options)
    residual, mask = tensors(rng, wanted.shape, wanted[:, :1].shape)
    block = ops.compile(lambda x, r, m: (ops.aten.convolution(x, w, b, *options) + r) * m)
    for own in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
        assert_near(block(own, residual, mask), (wanted + residual) * mask)


@pytest.mark.parametrize("seed", seeds(2))
def test_constant_weights_and_an_epilogue(seed):
    rng = np.random.default_rng(100 + seed)
    for _ in range(10):
        shapes, options = drawn(rng)
        x, w, b = tensors(rng, *shapes)
        wanted = torch.convolution(x.double(), w.double(), b.double(), *options)
        (residual,) = tensors(rng, wanted.shape)
        block = ops.compile(lambda x, r: (ops.aten.convolution(x, w, b, *options) + r).relu())  # noqa: B023
        assert_near(block(x, residual), (wanted + residual).relu(), note=(shapes, options))


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(32, 32, 1), (64, 130, 1), (32, 3, 1), (32, 32, 32)]
)
def test_a_result_depends_only_on_its_window(inputs, outputs, groups):
    w = torch.ones(outputs, inputs // groups, 3, 3)

    def body(x):
        return F.conv2d(x, w, padding=1, groups=groups)

    compiled = ops.compile(body)
    for value in (0.1, -1e35, np.inf, np.nan):
        x = torch.zeros(2, inputs, 16, 16)
        x[0, :, 5, 11] = x[1, :, 0, 15] = value
        got, wanted = compiled(x), F.conv2d(x.double(), w.double(), padding=1, groups=groups)
        assert torch.equal(got != 0, wanted != 0)
        torch.testing.assert_close(got, wanted.float(), equal_nan=True, rtol=1e-5, atol=0)


def test_channels_stay_last_between_convolutions():
    rng = np.random.default_rng(0)
    x, first, second = tensors(rng, (2, 3, 20, 20), (24, 3, 3, 3), (24, 1, 3, 3))

    first, second = map(ops.constant, (first, second))

    def body(x, first=first, second=second):
        y = F.max_pool2d(F.conv2d(x, first).relu(), 3, 2, 1)
        return (F.conv2d(F.pad(y, (1, 1, 1, 1)), second, groups=24) + y).mean((2, 3))

    model = ops.compile(lambda x: body(x), framework="torch")
    assert_near(model(x), body(x.double(), first.double(), second.double()))
    of_images = [k.kind for k in model.explain(x).kernels if len(k.loops) == 4]
    assert of_images.count("copy") == 1  # of the input


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_other_dtypes(dtype):
    x, w = (torch.randn(shape, dtype=dtype) for shape in [(2, 6, 9, 8), (20, 3, 3, 2)])
    torch.testing.assert_close(
        ops.aten.conv2d(x, w, None, 2, 1, 1, 2), F.conv2d(x, w, None, 2, 1, 1, 2)
    )


@pytest.mark.slow
def test_bits_do_not_depend_on_threads():
    code = """
        import hashlib, numpy as np, opsmith as ops
        rng, options = np.random.default_rng(0), ([1], [0], [1], False, [0], 1)
        shapes = (8, 32, 30, 30), (70, 32, 3, 3), (8, 70, 28, 28)
        x, w, g = (rng.standard_normal(shape, "f") for shape in shapes)
        grads = ops.aten.convolution_backward(g, x, w, None, *options, [True] * 3)
        found = *grads, ops.aten.conv2d(x, w), ops.compile(lambda x: ops.aten.conv2d(x, w))(x)
        print(hashlib.sha256(b"".join(y.tobytes() for y in found)).hexdigest())
    """
    assert len({run_python(code, OPSMITH_NUM_THREADS=count) for count in (1, 2, 7)}) == 1


def test_infinities_reach_only_their_windows():
    x, w = torch.zeros(1, 2, 5, 5), torch.ones(2, 2, 3, 3)
    x[0, 0, 2, 2] = torch.inf
    got = ops.aten.convolution(x, w, None, [2], [1], [1], True, [0], 1)
    assert torch.equal(got, F.conv_transpose2d(x, w, None, 2, 1))


def test_shapes_that_do_not_fit():
    x, w = np.ones((1, 4, 5, 5), "f"), np.ones((2, 3, 3, 3), "f")
    refused(ValueError, "does not suit an input", lambda: ops.aten.conv2d(x, w))
    ops.aten.conv2d(x[:, :3], w)
    refused(ValueError, "does not fit", lambda: ops.aten.conv2d(x[:, :3, :2], w))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers_wrap(dtype):
    rng = np.random.default_rng(0)
    for _ in range(8):
        shapes, options = drawn(rng)
        x, w = (torch.from_numpy(rng.integers(-99, 99, shape)) for shape in shapes[:2])
        wanted = torch.convolution(x.double(), w.double(), None, *options).long().to(dtype)
        assert torch.equal(ops.aten.convolution(x.to(dtype), w.to(dtype), None, *options), wanted)
