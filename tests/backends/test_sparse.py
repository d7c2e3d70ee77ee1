"""Resizes, pools, pads and gathers, which are sparse products, against PyTorch's own."""

import random

import pytest
from support import seeds

import opsmith as ops

torch = pytest.importorskip("torch")


def window(draw, rank):
    taps, stride = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 5))
    return taps, stride, [draw.randint(0, n // 2) for n in taps]


def size(draw, rank):
    return [draw.choice([1, 3, 8, 21, 50]) for _ in range(rank)]


# The rank of its images, and what draws its arguments.
OPERATORS = {
    "avg_pool1d": (1, lambda d: (*window(d, 1), d.random() < 0.5, d.random() < 0.5)),
    "avg_pool2d": (2, lambda d: (*window(d, 2), d.random() < 0.5, d.random() < 0.5)),
    "avg_pool3d": (3, lambda d: window(d, 3)),
    "max_pool2d_with_indices": (2, lambda d: (*window(d, 2), [1, 1], d.random() < 0.5)),
    "max_pool3d_with_indices": (3, lambda d: window(d, 3)),
    "_adaptive_avg_pool2d": (2, lambda d: (size(d, 2),)),
    "upsample_nearest2d.vec": (2, lambda d: (size(d, 2), None)),
    "upsample_bilinear2d.vec": (2, lambda d: (size(d, 2), d.random() < 0.5, None)),
    "_upsample_bilinear2d_aa": (2, lambda d: (size(d, 2), False)),
    "reflection_pad2d": (2, lambda d: ([d.randint(-1, 3) for _ in range(4)],)),
    "replication_pad1d": (1, lambda d: ([d.randint(0, 40) for _ in range(2)],)),
}


def overload(library, name):
    root, _, own = name.partition(".")
    return getattr(getattr(library, root), own or "default")


def image(draw, rank, dtype):
    sizes = [draw.choice([4, 7, 17, 45] if rank < 3 else [4, 9]) for _ in range(rank)]
    x = torch.randn(draw.choice([2, 3]), draw.choice([2, 3, 19, 70]), *sizes).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.random() < 0.5 else x


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("name", OPERATORS)
def test_values_layouts_and_gradients(name, set_threads):
    rank, arguments = OPERATORS[name]
    for seed in seeds(2):
        draw = random.Random(f"{name} {seed}")
        torch.manual_seed(seed)
        given, dtype = arguments(draw), [torch.float32, torch.float64][seed % 2]
        for _ in range(4):
            set_threads(draw.choice([1, 2, 7]))
            x = image(draw, rank, dtype).requires_grad_()
            ours, theirs = (overload(own, name)(x, *given) for own in (ops.aten, torch.ops.aten))
            torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=1e-5)
            assert rank == 1 or first(ours).is_contiguous() == first(theirs).is_contiguous()
            g = torch.randn_like(first(theirs))
            gradients = (torch.autograd.grad(first(own), x, g) for own in (ours, theirs))
            torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_nans_and_infinities(dtype, target):
    def body(aten, x):
        return (
            *aten.max_pool2d_with_indices(x, [3, 3], [2, 2], [1, 1]),
            aten.avg_pool2d(x, [2, 2], [3, 3]),
            aten.reflection_pad2d(x, [2, 1, 0, 3]),
        )

    compiled, draw = ops.compile(lambda x: body(ops.aten, x)), random.Random(0)
    values = torch.tensor([torch.nan, torch.inf, *[-torch.inf, 1, 1, 2] * 8], dtype=dtype)
    for _ in range(8):
        x = image(draw, 2, dtype)
        x[...] = values[torch.randint(len(values), x.shape)]
        wanted = body(torch.ops.aten, x)
        torch.testing.assert_close(compiled(x), wanted, atol=0, rtol=0, equal_nan=True)


def test_the_mean_of_ones_is_one():
    x = torch.ones(2, 3, 21, 21)
    assert (ops.aten.avg_pool2d(x, [7, 3], [2, 2]) == 1).all()
    assert (ops.aten._adaptive_avg_pool2d(x, [4, 3]) == 1).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.complex64])
def test_padding_moves_any_dtype(dtype):
    for shape in [(2, 3, 5, 40), (1, 1, 4, 4)]:
        x = torch.randint(-9, 9, shape).to(dtype)
        rows, cols = ([0] * 2 + [*range(n)] + [n - 1] for n in shape[2:])
        assert torch.equal(ops.aten.replication_pad2d(x, [2, 1, 2, 1]), x[:, :, rows][..., cols])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gathers_and_scatters_along_an_axis(axis, set_threads):
    def body(x, at, rows):
        return (
            x.gather(axis, at),
            x.scatter_add(axis, at, x[:-1, :-1, :-1] * 2),
            x.index_select(axis, rows),
        )

    compiled, _ = ops.compile(body), set_threads(3)
    for shape, order in [((5, 6, 7), (0, 1, 2)), ((40, 3, 500), (2, 0, 1))]:
        x = torch.empty_permuted(shape, order, dtype=torch.float64).normal_().requires_grad_()
        at = torch.randint(shape[axis], [n - 1 for n in shape])
        rows = torch.randint(shape[axis], (9,))
        ours, theirs = compiled(x, at, rows), body(x, at, rows)
        torch.testing.assert_close(ours, theirs)
        g = [torch.randn_like(own) for own in theirs]
        torch.testing.assert_close(*(torch.autograd.grad(own, x, g) for own in (ours, theirs)))
    for wrong in (-1, shape[axis]):
        for call in (ops.aten.gather, lambda *args: ops.aten.scatter(*args, 1.0)):
            with pytest.raises(RuntimeError, match="out of bounds"):
                call(x.detach(), axis, torch.full_like(at, wrong))
