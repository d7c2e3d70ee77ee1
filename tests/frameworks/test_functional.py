"""PyTorch's functions that have no operator of ours, in each kind of body."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from programs import interpreted_jit
from refusals import WAYS, check
from special_points import Call
from support import interpreted, refused
from torch.testing import assert_close

import opsmith as ops

pytestmark = pytest.mark.filterwarnings("ignore")
C, T, J = ops.compile, ops.compile(framework="torch"), ops.jit
AT, BAGS = torch.tensor([1, 0, 2, 2]), torch.tensor([0, 1])
TARGETS, LENGTHS = torch.tensor([[1, 1, 2], [3, 2, 0]]), ([5, 4], [3, 2])


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def written_view(x):
    y = x * 1
    y.movedim(0, 2)[1].mul_(3)
    torch.hsplit(y, 2)[1][0] = 5
    return y


def written_copy(x):
    y = x * 1
    F.channel_shuffle(y, 1).zero_()
    return y


def updated_statistics(x):
    mean, variance = torch.zeros_like(x[0, :, 0, 0]), torch.ones_like(x[0, :, 0, 0])
    return F.batch_norm(x, mean, variance, training=True) + (mean + variance)[:, None, None]


BODIES = {
    "pad": lambda x: F.pad(F.pad(x, (1, 2), value=3), (1, 0, 2, 1), mode="circular"),
    "max_pool": lambda x: F.max_pool2d(x, 2) + F.max_pool2d(x, 2, return_indices=True)[1],
    "unpool": lambda x: F.max_unpool2d(
        *F.max_pool2d(x, 2, return_indices=True), 2, None, 0, (5, 7)
    ),
    "fractional": lambda x: F.fractional_max_pool2d(
        x, 2, 3, _random_samples=x.detach()[..., 0, :2] % 1
    ),
    "adaptive": lambda x: sum(F.adaptive_max_pool2d(x.round(), (2, 3), True)),
    "volumes": lambda x: F.adaptive_max_pool3d(F.avg_pool3d(x, 2, 1), 2),
    "lp_pool": lambda x: F.lp_pool3d(x, 2, 2),
    "norms": lambda x: F.group_norm(x, 2) + F.instance_norm(x) + F.local_response_norm(x, 2),
    "statistics": updated_statistics,
    "resize": lambda x: F.interpolate(F.interpolate(x, None, 1.5), x.shape[2:], mode="bicubic"),
    "antialias": lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True),
    "volume": lambda x: F.grid_sample(x[None], x[None, ..., :3], padding_mode="reflection"),
    "bags": lambda x: F.embedding_bag(AT, x[0, 0], BAGS, mode="max"),
    "ctc": lambda x: F.ctc_loss(x[:, 0].transpose(0, 1).log_softmax(2), TARGETS, *LENGTHS),
    "gaussian": lambda x: F.gaussian_nll_loss(x, x.flip(0), x.exp()),
    "same": lambda x: F.conv2d(x, x[..., :2, :3], padding="same"),
    "spectrum": lambda x: torch.stft(x.flatten(1), 67, return_complex=True).abs(),
    "methods": lambda x: x.view_as(x).cummax(1)[0].mT.kthvalue(2).values.nan_to_num_(),
    "shared names": lambda x: x.max(x.flip(0)).diagonal(dim1=0, dim2=2),
    "view": written_view,
    "copy": written_copy,
}


@pytest.mark.slow(every=6)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", BODIES)
def test_in_each_body(name, way):
    body = BODIES[name]
    check(Call(name, lambda x: (body(x),), [random(2, 4, 5, 7).requires_grad_()]), way)


def test_a_ufunc_takes_those_that_are_elementwise():
    def body(x, y):
        return F.selu(x) + F.softshrink(y) * torch.xlogy(x, y.abs()) + F.logsigmoid(x)

    x, y = random(3, 4).requires_grad_(), random(4).requires_grad_()
    found = [(z := f(x, y), torch.autograd.grad(z.sum(), (x, y))) for f in (ops.ufunc(body), body)]
    assert_close(*found)
    for function in (torch.atleast_2d, torch.median, F.normalize):
        refused(TypeError, "not elementwise", lambda: ops.ufunc(lambda x: function(x))(x))  # noqa: B023


def test_numbers_stay_run_time_values_where_pytorch_can_trace_them():
    def body(x, *, value):
        return F.threshold(x, 0.5, value)

    x, operator = random(5), C(body)
    for value in (2.0, -1.5):
        np.testing.assert_allclose(interpreted(operator, x, value=value), body(x, value=value))
    loss = C(lambda x, *, delta: F.huber_loss(x, -x, delta=delta))
    refused(TypeError, "needs fixed options", lambda: interpreted(loss, x, delta=0.5))


def test_what_depends_on_memory_is_refused():
    for body in (
        lambda x: x * x.stride(0),
        lambda x: x * x.is_contiguous(),
        lambda x: (x * 1).unsqueeze_(0),
        lambda x: (x * 1).t_(),
        lambda x: (x * 1).detach_(),
        lambda x: (x * 1).resize_(2),
    ):
        refused(ops.OpsmithError, "test_functional.py", lambda: interpreted(C(body), random(3, 3)))  # noqa: B023


def test_the_data_is_checked():
    one_hot, x = T(lambda at: F.one_hot(at, 2)), random(3)
    refused(RuntimeError, "num_classes", lambda: interpreted(one_hot, AT))
    for decorate in (T, C):
        loss = decorate(lambda x: F.gaussian_nll_loss(x, x, -x.abs()))
        refused(ValueError, "negative", lambda: interpreted(loss, x))  # noqa: B023


def test_sizes_from_the_data_under_jit():
    def body(at):
        values, counts = at.unique(return_counts=True)
        return F.one_hot(values).sum(0) + torch.bincount(at), counts

    compiled = J(body)
    for at in (AT, torch.tensor([7, 7, 3, 0, 7]), torch.tensor([0])):
        assert_close(compiled(at), body(at))


def test_running_statistics_are_updated_under_jit():
    ours, theirs, x = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3), random(4, 3)
    with torch.no_grad():
        step = J(lambda x: ours(x))
        for _ in range(2):
            assert_close((step(x), ours.state_dict()), (theirs(x), theirs.state_dict()))


def test_autocast():
    def body(x):
        return F.conv2d(x, x), F.conv_transpose2d(x, x), F.prelu(x, x[0, 0, 0, :1])

    x = random(2, 2, 3, 3)
    with torch.autocast("cpu"):
        got, wanted = interpreted(C(body), x), body(x)
    assert [x.dtype.name for x in got] == [str(x.dtype)[6:] for x in wanted]


@pytest.mark.parametrize("length", [1, 2, 60, 67, 134, 400, 4099])
def test_fourier_transforms(length):
    def body(x):
        return torch.fft.rfft(x), torch.fft.irfft(torch.fft.fft(x, norm="ortho"), length + 1)

    x = random(2, length).double()
    for got, wanted in zip(interpreted(C(body), x), body(x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-11)


def test_special_functions_over_their_range():
    special, wide = torch.special, torch.logspace(-12, 2.8, 300, dtype=torch.float64)
    reals, unit = torch.cat([-wide, wide]), torch.cat([wide[wide < 1], 1 - wide[wide < 1]])
    for function, x in (
        *((f, reals) for f in (special.i0, special.i0e, special.i1, special.i1e, special.erfcx)),
        (special.digamma, reals),
        (special.log_ndtr, reals),
        (lambda x: special.polygamma(2, x), reals),
        (special.erfinv, torch.cat([-unit, unit])),
        (special.ndtri, torch.cat([unit, wide[:100] ** 25])),
        (lambda x: torch.frexp(x)[0], torch.cat([reals**25, 2 ** reals.round()])),
    ):
        got = interpreted_jit(J(lambda x: function(x)))(x)  # noqa: B023
        np.testing.assert_allclose(got, function(x), 1e-10, 1e-300, err_msg=str(function))


@pytest.mark.parametrize(
    "options",
    [
        {"size": (1, 3), "align_corners": True, "antialias": True},
        {"scale_factor": (1.2, 2.4), "antialias": True},
        {"size": (7, 3), "align_corners": True},
    ],
)
def test_resizing_to_one_pixel_or_to_the_same_size(options):
    def body(x):
        return F.interpolate(x, mode="bilinear", **options)

    x, compiled = random(1, 2, 4, 3).requires_grad_(), C(body)
    cotangent = random(*body(x).shape)
    assert_close(*((y := f(x), *torch.autograd.grad(y, x, cotangent)) for f in (compiled, body)))
    x = x.detach().index_fill(3, torch.tensor([2]), torch.nan)
    assert_close(compiled(x), body(x), equal_nan=True)


def test_a_borrowed_method_loses_no_write_to_a_captured_tensor():
    kept = random(3)
    refused(ops.OpsmithError, "captured tensor", lambda: C(lambda x: kept.ldexp_(x))(random(3)))
