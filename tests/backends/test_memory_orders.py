"""A result lies in memory as eager code's does, and is right for operands in any order."""

import itertools

import numpy as np
import pytest

import opsmith as ops


def laid_out(shape, order, seed=0):
    values = np.random.default_rng(seed).standard_normal([shape[d] for d in order], np.float32)
    return values.transpose(np.argsort(order))


def order_of(x):
    strides = x.strides if isinstance(x, np.ndarray) else x.stride()
    return sorted((d for d in range(x.ndim) if x.shape[d] > 1), key=lambda d: -strides[d])


def stencil(a):
    b = np.zeros_like(a)
    b[1:-1] = a[2:] + a[:-2]
    return b


NUMPY_BODIES = {
    "elementwise": lambda a: a * 2 + a[:1],
    "view": lambda a: np.swapaxes(a, 0, 2)[::-1] + 1,
    "sum": lambda a: (a * a).sum(1),
    "argmax and scan": lambda a: (a.cumsum(0), a.argmax(2).astype(np.float32) + a[:, :, 0]),
    "concat": lambda a: np.concatenate([a, a * 2], 1),
    "sort": lambda a: np.sort(a, 1),
    "update": stencil,
    "temporary": lambda a: np.diff(a - a.mean(0), axis=2),
    "C copy": lambda a: a.copy(),
    "C view of a copy": lambda a: np.ascontiguousarray(a.T)[None],
    "Fortran copy": lambda a: a.copy("F"),
    "ravel": lambda a: (a + 1).reshape(a.shape[0], -1).copy(),
}


@pytest.mark.parametrize("decorator", [ops.compile, ops.jit])
@pytest.mark.parametrize("name", NUMPY_BODIES)
def test_results_take_numpys_order(name, decorator):
    body = NUMPY_BODIES[name]
    compiled = decorator(body)
    for shape, order in itertools.product(
        [(5, 6, 7), (19, 3, 33)], [(2, 1, 0), (0, 1, 2), (1, 2, 0)]
    ):
        a = laid_out(shape, order)
        found, wanted = ((x if isinstance(x, tuple) else (x,)) for x in (compiled(a), body(a)))
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
            assert order_of(ours) == order_of(theirs), (shape, order)


def test_an_output_may_lie_in_any_order():
    compiled = ops.compile(lambda a: np.concatenate([np.sort(a, 1), a], 0))
    for inner, outer in itertools.product(
        [(0, 1, 2), (2, 0, 1)], [(0, 1, 2), (2, 1, 0), (2, 0, 1)]
    ):
        a, out = laid_out((3, 4, 5), inner), laid_out((6, 4, 5), outer)
        assert compiled(a, out=out) is out
        np.testing.assert_array_equal(out, np.concatenate([np.sort(a, 1), a], 0))


def test_a_broadcast_operand_has_no_say():
    a, b = np.broadcast_to(np.float32(2), (6, 7)), laid_out((6, 7), (1, 0))
    assert ops.compile(lambda a, b: a * b)(a, b).flags.f_contiguous


TORCH_BODIES = {
    "elementwise": lambda aten, x: x.relu() * x[:, :, :1, :1],
    "transpose": lambda aten, x: x.transpose(2, 3) + 1,
    "contiguous": lambda aten, x: x.transpose(2, 3).contiguous().unsqueeze(0),
    "view's copy": lambda aten, x: aten.permute_copy(x, [0, 3, 2, 1]),
    "sum": lambda aten, x: x.sum(2),
    "softmax": lambda aten, x: x.softmax(1),
    "cat": lambda aten, x: aten.cat([x, x], 1),
    "convolution": lambda aten, x: aten.conv2d(x, x.new_ones(3, 4, 3, 3)),
    "matmul": lambda aten, x: x @ x.mT,
    "triangle": lambda aten, x: aten.tril(x),
    "sort": lambda aten, x: aten.sort(x, 1)[0],
    "group norm": lambda aten, x: aten.group_norm(x, 2),
}


@pytest.mark.parametrize("name", TORCH_BODIES)
def test_results_take_pytorchs_order(name):
    torch = pytest.importorskip("torch")
    body = TORCH_BODIES[name]
    compiled = ops.compile(lambda x: body(ops.aten, x))
    for order in [(0, 2, 3, 1), (0, 1, 2, 3)]:
        x = torch.from_numpy(laid_out((2, 4, 6, 8), order))
        ours, theirs = compiled(x), body(torch.ops.aten, x)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
        assert order_of(ours) == order_of(theirs), order


def written_through_ravel(make):
    def body(a):
        z = make(a)
        z.ravel()[0] = 99
        return z

    return body


DEPEND_ON_ORDER = {
    "write to a pad": written_through_ravel(lambda a: np.pad(a, 1)),
    "write to a split": written_through_ravel(lambda a: a.reshape(2, 2, *a.shape[1:]) + 1),
    "K of an index": lambda a: a[:, [0, 2]].ravel("K"),
    "K of indices": lambda a: np.argsort(a, 1).flatten(order="K"),
    "A of a pad": lambda a: np.reshape(np.pad(a, 1), -1, order="A"),
}


@pytest.mark.parametrize("name", DEPEND_ON_ORDER)
def test_a_guess_at_an_order_changes_no_value(name):
    with pytest.raises(ops.OpsmithError, match="order in memory"):
        ops.jit(DEPEND_ON_ORDER[name])(laid_out((4, 3, 5), (2, 1, 0)))


def test_an_argument_is_read_as_it_lies():
    compiled = ops.jit(lambda a: a.ravel("K") * 2)
    for order in [(2, 1, 0), (0, 1, 2), (1, 2, 0)]:
        a = laid_out((4, 3, 5), order)
        np.testing.assert_array_equal(compiled(a), a.ravel("K") * 2)


def test_a_returned_reshape_is_a_view_where_numpys_is():
    def body(a):
        z = a + 1
        return a.T.ravel(), {"rows": a.reshape(a.shape[0], -1)}, z, z.T.reshape(-1)

    def sharing(function, a):
        flat, named, z, other = function(a)
        pairs = (a, flat), (a, named["rows"]), (z, other)
        return [(np.shares_memory(*pair), pair[1].tolist()) for pair in pairs]

    compiled = ops.jit(body)
    for order, step in itertools.product([(2, 1, 0), (0, 1, 2), (1, 2, 0)], (1, 2)):
        a = laid_out((4, 3, 5), order)[::step]
        assert sharing(compiled, a) == sharing(body, a), (order, step)


PICKS = {
    "pairs": lambda a, i, j: a[i, j],
    "apart": lambda a, i, j: a[i, :, j],
    "last": lambda a, i, j: a[:, i[:, None], j],
    "three": lambda a, i, j: a[j, i, j],
    "of a slice": lambda a, i, j: a[::-1, 1:][i, j],
    "flat": lambda a, i, j: np.take(a, i * 9 + j),
}


@pytest.mark.parametrize("decorator", [ops.compile, ops.jit])
@pytest.mark.parametrize("name", PICKS)
def test_several_indices_pick_from_any_order(name, decorator):
    """Few indices are unravelled, and many read a copy."""
    body, rng = PICKS[name], np.random.default_rng(0)
    compiled = decorator(body)
    for order, count in itertools.product([(2, 1, 0), (0, 1, 2), (1, 0, 2)], (0, 3, 300)):
        a = laid_out((18, 7, 21), order)[:: 1 + count % 2]
        i, j = rng.integers(-6, 6, (2, count))
        np.testing.assert_array_equal(compiled(a, i, j), body(a, i, j))
        if count:
            i[-1] = a.size
            with pytest.raises(IndexError):
                compiled(a, i, j)


def test_a_few_indices_copy_nothing():
    huge = np.lib.stride_tricks.as_strided(np.arange(2**21.0), (2**20, 2**20), (8, 8))
    i, j = np.array([5, -1, 77]), np.array([2**19, -2, 0])
    np.testing.assert_array_equal(ops.compile(lambda a, i, j: a[i, j])(huge, i, j), huge[i, j])


@pytest.mark.parametrize("fold", [np.sum, np.max, np.all, np.var])
def test_a_fold_whose_axes_a_transposition_parts(fold):
    compiled = ops.compile(lambda a: fold(a, axis=(2, 3)), name="parted")
    for shape in (2, 5, 3, 40), (3, 1, 1, 7), (1, 9, 33, 1):
        a = laid_out(shape, (0, 3, 1, 2))
        np.testing.assert_allclose(compiled(a), fold(a, axis=(2, 3)), atol=1e-5)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_backends_gradients_of_pads_and_pools_take_their_tensors_order(rank):
    torch = pytest.importorskip("torch")
    F = torch.nn.functional

    def body(x):
        x = F.pad(F.pad(x, [2, 1] * rank, "reflect"), [3, -1] * rank, "replicate")
        x = getattr(F, f"avg_pool{rank}d")(x, 3, 2, 1)
        return getattr(F, f"adaptive_avg_pool{rank}d")(x, 3)

    for order in (0, *range(2, rank + 2), 1), range(rank + 2):
        torch.compiler.reset()
        x = torch.from_numpy(laid_out((2, 4, 6, 8, 5)[: rank + 2], order)).requires_grad_()
        g = torch.from_numpy(laid_out((2, 4, 3, 3, 3)[: rank + 2], order))
        ours, theirs = (
            torch.autograd.grad(f(x), x, g)[0]
            for f in (torch.compile(body, backend="opsmith"), body)
        )
        torch.testing.assert_close(ours, theirs)
        assert order_of(ours) == order_of(x)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_gather_across_rows_goes_in_bands(order):
    compiled, rng = ops.compile(lambda a, i: np.take_along_axis(a, i, 0)), np.random.default_rng(0)
    for rows, cols in (3000, 257), (9, 70001), (40, 5):
        a, i = laid_out((rows, cols), order), rng.integers(-rows, rows, (rows // 2, cols))
        np.testing.assert_array_equal(compiled(a, i), np.take_along_axis(a, i, 0))
        i[-1, -1] = rows
        with pytest.raises(IndexError):
            compiled(a, i)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_transposition_of_many_short_axes(dtype):
    compiled = ops.compile(lambda a, b: a + b)
    for order in itertools.islice(itertools.permutations(range(5)), 1, None, 17):
        a, b = (laid_out((41, 3, 2, 7, 2), x).astype(dtype) for x in (order, range(5)))
        np.testing.assert_array_equal(compiled(a, b), a + b)


def test_a_reduction_of_fixed_sizes_runs_across_a_channels_last_image():
    def total(a: ops.Tensor([4, 32, 8, 8], np.float32)):
        return a.sum((0, 2, 3))

    a = laid_out((4, 32, 8, 8), (0, 2, 3, 1))
    # The bits tell which loop ran.
    wanted = ops.compile(lambda x: x.sum(0))(a.transpose(0, 2, 3, 1).reshape(-1, 32))
    np.testing.assert_array_equal(ops.compile(total)(a), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_pools_with_long_windows(dtype):
    torch = pytest.importorskip("torch")
    F = torch.nn.functional

    def body(x):
        peaks = F.max_pool2d(x, (2, 37), (1, 33), (1, 5), return_indices=True)
        return *peaks, F.adaptive_avg_pool1d(x[0], 3), F.avg_pool2d(x, (1, 16), ceil_mode=True)

    compiled = ops.compile(body)
    for width in 50, 203:
        x = torch.from_numpy(laid_out((2, 3, 4, width), range(4))).round().to(getattr(torch, dtype))
        x[1, 2, 1, 44] = torch.nan
        torch.testing.assert_close(compiled(x), body(x), equal_nan=True)


@pytest.mark.parametrize(("mode", "padding"), [(0, 0), (0, 1), (2, 0), (2, 2)])
def test_grid_sampling_in_either_order(mode, padding):
    torch = pytest.importorskip("torch")

    def sampled(x, grid):
        return ops.aten.grid_sampler_2d(x, grid, mode, padding, False)

    def of_many_channels(x: ops.Tensor([2, 21, 5, 7], np.float32), grid):
        return sampled(x, grid)

    for channels, order in (3, (0, 1, 2, 3)), (21, (0, 2, 3, 1)), (21, (0, 1, 2, 3)):
        x = torch.from_numpy(laid_out((2, channels, 5, 7), order))
        grid = torch.from_numpy(laid_out((2, 9, 4, 2), range(4)))
        wanted = torch.grid_sampler_2d(x, grid, mode, padding, False)
        for body in (sampled, of_many_channels)[: 1 + (channels == 21)]:
            torch.testing.assert_close(ops.compile(body)(x, grid), wanted)
