"""A body on PyTorch's tensors gives eager PyTorch's values and gradients, or is refused."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from support import in_doubles, refused
from torch.testing import assert_close

import opsmith as ops
from opsmith.errors import TraceError

U, C, T = ops.ufunc, ops.compile, ops.compile(framework="torch")
ALL = pytest.mark.parametrize("decorate", [U, C, T], ids="UCT")
TENSORS = pytest.mark.parametrize("decorate", [C, T], ids="CT")
X = torch.tensor([-3.0, -0.4, 0.0, 1.7, 3.0])


def derivatives(function, x, order=1):
    x = x.clone().requires_grad_()
    found = [function(x)]
    for _ in range(order):
        weights = torch.arange(1.0, 1 + found[-1].numel()).reshape(found[-1].shape)
        found += torch.autograd.grad((found[-1] * weights).sum(), x, create_graph=True)
    return found


def agrees(decorate, body, x=X, order=1):
    assert_close(derivatives(decorate(body), x, order), derivatives(body, x, order))


def rounded(x):
    with torch.no_grad():
        error = torch.round(x) - x
    return x + error


@torch.no_grad()
def error_of(x):
    return torch.round(x) - x


def enabled_again(x):
    with torch.no_grad():
        scale = x * 2
        with torch.enable_grad():
            y = x * x
    return y * scale


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x)
        ctx.gain = gain
        return torch.round(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * ctx.gain * (x.abs() < 2), None


@ALL
@pytest.mark.parametrize(
    "body",
    [
        lambda x: rounded(x) + error_of(x) * x + enabled_again(x) + x * x.data + x * x.detach(),
        lambda x: Through.apply(x * 0.9, 3.0) * x,
        lambda x: F.hardswish(x) + F.relu(x) + x.abs() + x.clamp(-3, 3) + F.hardsigmoid(x),
    ],
    ids=["constants", "function", "knees"],
)
def test_gradients(decorate, body):
    agrees(decorate, body)


@pytest.mark.parametrize("fold", [lambda x: x.prod(0), lambda x: x.cumprod(0)])
def test_second_derivatives_of_products_at_zeros(fold):
    operator = C(fold)
    for x in ([0.0, 0, 3], [2.0, 0, 3], [0.0, 0, 0], [1.0, 2, 3]):
        agrees(lambda _: operator, fold, torch.tensor(x), order=2)


@TENSORS
def test_each_mode_has_its_own_trace(decorate):
    def body(x, whole):
        return x @ x, whole / 2, x * (2 if torch.is_grad_enabled() else 3)

    operator, args = decorate(body), (torch.eye(3) * 1.5, torch.arange(3))
    modes = functools.partial(torch.autocast, "cpu"), contextlib.nullcontext, in_doubles
    for mode in (*modes, torch.no_grad) * 2:
        with mode():
            assert_close(operator(*args), body(*args))


@ALL
def test_what_cannot_be_traced(decorate):
    def hooked(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(print)
        return y

    tracked = X.clone().requires_grad_()
    refused(TraceError, r"as_torch.py:\d+", lambda: decorate(hooked)(tracked))
    assert_close(decorate(hooked)(X), X * 2)
    refused(TraceError, r"as_torch.py:\d+", lambda: decorate(lambda x: x + torch.rand(()))(X))


@TENSORS
def test_a_tensor_answers_as_one(decorate):
    def body(x, b):
        answers = isinstance(b, torch.Tensor), torch.is_tensor(b), x.dtype == torch.float32
        answers += x.dtype is torch.float32, x.dtype.is_floating_point, x.size(0) == 2
        number = sum(2**k * int(answer) for k, answer in enumerate(answers))
        values, indices = x.max(1)
        return x.transpose(0, 1) + number, x.var(), x.std(0), values, indices, x.flatten(1)

    operator, x = decorate(body), torch.arange(6.0).reshape(2, 3)
    for args in ((x, x), (x, 2.0), (x.double().T, x)):
        assert_close(operator(*args), body(*args))


@ALL
def test_numbers_are_pythons(decorate):
    body = lambda m, *, beta, step: m / (1 - beta**step)
    for m in (torch.ones(2, dtype=torch.float64), torch.ones(2)):
        wanted = body(m, beta=0.999, step=1)
        assert_close(decorate(body)(m, beta=0.999, step=1), wanted, rtol=1e-12, atol=0)


@TENSORS
def test_pytorchs_dtypes(decorate):
    def body(a, b, half, scalar, large):
        return a.sum() - b.sum(), half >= scalar, torch.std(large, correction=0)

    args = (*torch.tensor([[1], [2]], dtype=torch.uint8), torch.tensor([0.1]).half())
    args += torch.tensor(0.1), torch.tensor([3e19, -3e19])
    assert_close(decorate(body)(*args), body(*args))
    assert ops.sum(args[0]).dtype is torch.int64


@ALL
def test_results_have_eagers_strides(decorate):
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for body in (lambda x: F.relu(x), lambda x: (x * 2).contiguous()):
        operator = decorate(body)
        for x in (image, image.contiguous(), image.permute(3, 2, 1, 0)):
            assert_close(operator(x), body(x), check_stride=True)


def test_attention_and_empty_splits():
    attend = lambda q: F.scaled_dot_product_attention(q, q * 2, q, is_causal=True)
    agrees(T, attend, torch.arange(80.0, dtype=torch.float64).reshape(2, 2, 5, 4).sin())
    split = lambda x: [part + 1 for part in x.split(0)]
    assert_close(torch.compile(split, backend="opsmith")(X[:0]), split(X[:0]))


def test_atens_special_cases():
    x = torch.tensor([-torch.inf, -0.0, 4.0])
    for power in (0.5, -0.5):
        assert_close(ops.aten.pow(x, power), x**power, equal_nan=True)
    ones, nans = torch.ones(2, 2), torch.full((2, 2), torch.nan)
    assert_close(ops.aten.addmm(ones, nans, ones, beta=3, alpha=0), ones * 3)


def test_what_pytorch_decomposes():
    agrees(T, lambda x: F.cross_entropy(x[None], x[None].softmax(1), label_smoothing=0.1), X)
    agrees(T, lambda x: F.pad(x[None].repeat(2, 2), (1, 2), mode="reflect"), X)
    agrees(C, lambda x: F.mse_loss(x, -x), X)
