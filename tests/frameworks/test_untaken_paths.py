"""What a path that a call does not take must leave alone: gradients, identities and types."""

import itertools

import pytest
import torch

import opsmith as ops


def by_data(x, a, b):
    if x.sum() > 0:
        return x * a
    return x + b.exp()


def only_tested(x, a, b):
    return x * 2 if a.sum() > 0 else x.detach() * b


def written(x, a, b):
    y = x.clone()
    if x.sum() > 0:
        y[1:] += a[1:]
    return y * b.detach()


def greater(x, a, b):
    return max(x.sum(), a.sum()) + min(b.sum(), 0.0) + x


def with_zero_gradients(x, a, b):
    return torch.where(x.sum() > 0, x, a) + b**0


def flat(x, a, b):
    return x.sign() + a.floor() + b * 0


def unread(x, a, b):
    return torch.fill(a, 2.0) + torch.cat([x, b[:0]]) + torch.zeros_like(x)


def one_result_used(x, a, b):
    return x * a, b * 2


def repeated(x, a, b, n):
    y = x * 1.5
    for _ in range(n):
        y = torch.tanh(y * a)
    return y


def late(x, a, b, n):
    y, z = x + 1, x + 2
    for _ in range(n):
        y, z = y + z, z * a + b
    return y


def some_trips(x, a, b, n):
    y = x * 1.0
    for i in range(n):
        if x[i] > 0:
            y = y * a
        for _ in range(i):
            y[0] += b[i]
    return y


def _tensors(sign):
    return [torch.tensor([k, -0.5, 2.0]).mul(sign).requires_grad_() for k in (1.0, 0.25, -0.75)]


def _gradients(function, sign, *others):
    result = function(*(tensors := _tensors(sign)), *others)
    (result[0] if isinstance(result, tuple) else result).sum().backward()
    return [x.grad for x in tensors]


@pytest.mark.parametrize(
    "body",
    [by_data, only_tested, written, greater, with_zero_gradients, flat, unread, one_result_used],
)
def test_a_tensor_that_a_call_did_not_use_gets_no_gradient(body):
    for operator, sign in itertools.product((ops.compile(body), ops.jit(body)), (1, -1)):
        torch.testing.assert_close(_gradients(operator, sign), _gradients(body, sign))


@pytest.mark.parametrize("body", [repeated, late, some_trips])
def test_a_tensor_that_no_trip_used_gets_no_gradient(body):
    operator = ops.jit(body)
    for sign, trips in itertools.product((1, -1), (3, 0, 1, 2)):
        torch.testing.assert_close(_gradients(operator, sign, trips), _gradients(body, sign, trips))


def test_an_optimiser_leaves_an_unused_layer_alone():
    layers = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(2))
    before = [x.weight.clone() for x in layers]
    operator = ops.compile(lambda x: layers[0](x) if x.sum() > 0 else layers[1](x))
    operator(torch.ones(2, 3)).sum().backward()
    torch.optim.AdamW(layers.parameters(), weight_decay=0.5).step()
    assert [x.weight.equal(old) for x, old in zip(layers, before, strict=True)] == [False, True]


def test_a_branch_has_second_derivatives_and_runs_under_vmap():
    def second(function):
        x, a, b = _tensors(-1)
        (first,) = torch.autograd.grad(function(x, a, b).sum(), b, create_graph=True)
        return torch.autograd.grad(first.sum(), b)

    operator = ops.compile(by_data)
    torch.testing.assert_close(second(operator), second(by_data))
    x, a, b = _tensors(1)
    torch.vmap(operator, (0, None, None))(torch.stack([x, -x]), a, b).sum().backward()
    torch.testing.assert_close((a.grad, b.grad), (x.detach(), b.detach().exp()))


def stepped(x, a, n):
    for _ in range(n):
        x = x * a
    return x, x.clone()


def swapped(x, a, n):
    for _ in range(n):
        x, a = a, x
    return [x, a * 2]


def clipped(x, a, n):
    if x.sum() > n:
        return x / x.sum(), a
    return x, x


def counted(x, a, n):
    total = 0
    for i in range(n):
        if x[i] > 0:
            total += x[i] * a[i]
    return total, total * 0.5 + 1, total > 1


def averaged(x, a, n):
    total = 0.0
    for i in range(n):
        total = total + x[i]
    total /= n
    return [total]


def floored(x, a, n):
    return [max(x.sum() - n, 0)]


def _outcome(function, sign, n):
    tensors = _tensors(sign)[:2]
    try:
        results = function(*tensors, n)
    except ZeroDivisionError:
        return "division by zero", []
    return [(type(x), [x is y for y in tensors]) for x in results], results


@pytest.mark.parametrize("body", [stepped, swapped, clipped, counted, averaged, floored])
def test_jit_gives_the_argument_or_the_number_that_python_does(body):
    operator = ops.jit(body)
    for sign, n in itertools.product((1, -1), (3, 0, 1, 2)):
        got, wanted = (_outcome(function, sign, n) for function in (operator, body))
        assert got[0] == wanted[0], (sign, n)
        torch.testing.assert_close(got[1], wanted[1])
