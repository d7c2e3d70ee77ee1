"""Writes to local arrays in a compiled function: eager code's result, or a refusal."""

import numpy as np
import pytest
import torch
from programs import assert_alike, check, function_of
from support import assert_same, interpreted, refused

import opsmith as ops

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def centre(y):
    y -= y.max(-1, keepdims=True)
    return y


def body(text):
    return function_of("a", f"y = a * 2; {text}", centre=centre)


WRITES = [
    "y += a; y *= y; y /= 2; y -= y[:1]; return y",
    "z = y.copy(); z += 1; return y - z",
    "z = a * 2; z += 1; return y - z",
    "z = y.flatten(); z += 1; return y",
    "z = +y; y += 1; return z",
    "z = y[[0, 1]]; z += 1; return y",
    "z = ops.concat([y]); z += 1; return y",
    "s = y[0, 1]; y -= s; return y + s",
    "s = t = y.sum(); s += y; return s + t",
    "z = y; y += 1; return y.reshape(z.shape)",
    "q, k = np.split(y, 2, axis=1); q *= 3; return q + k, y",
    "q, k = y[:, ::2], y[:, 1::2]; q *= 3; k += q; return q + k",
    "q, k, *_ = y; q *= 3; return q + k",
    "return centre(y)",
    "z = y.astype('float32'); z += 1; return y",
    "m = np.zeros(6, 'float32'); for i in range(3): m[i] = 1;y = y + a * m\n return y",
    "y += a.astype('float64'); return y",
    "y = y.astype('int8'); y += a.astype('int64') * 5; return y",
    "if a.sum() > 0: y += 1\n else: y -= 1\n return y",
    "z = y; z += 1; return y",
    "z = y[0]; z += 1; return y",
    "z = y.T; y *= 2; return z + 1",
    "y = y.copy(); z = np.reshape(y, -1)[2:]; z += 1; return y",
    "y = y.copy(); z = y.T.reshape(-1); z += 1; w = y[:, ::2].ravel(); y[:] = 0; return z, w",
    "z = ops.flip(y); z[0] += 1; return y",
    "for row in y: row /= row.sum()\n return y",
    "q, k = y[1:], y[:-1]; q += k; return k",
    "q, k = y[0], y[:, 0]; q += 1; return k",
    "centre(y); return y",
    "z = y.astype('float32', copy=False); z += 1; return y",
    "z = y; if a.sum() > 100: y[1] += 1\n return z",
    "z = y if a.sum() > 100 else a + 1; z[0] = -1; return z",
    "y[1:-1, ::2] += a[:-2, 1::2]; y[-1] = 7; y[:, 0] = y[:, 1]; y[0][::-1] = y[1]; return y",
    "y[1:] = y[:-1]; y[:, :-1] = y[:, 1:]; return y",
    "y[y > 9] = 0; y[a < 3] += 1; m = y > 2; y[m] = y[m] ** 2 + a[m]; return y",
    "y[a[:, 0] > 5] = a[0]; y[:, a[0] > 2] *= 1; return y",
    "i = a[0].astype(int) % 3; y[i] = a[:1] + i[:, None]; y[:, i[:2]] += 1; return y",
    "i = a[0].astype(int); y[i % 2, i] = -1; y[None, -1, i[::2]] = 3; return y, y[i % 3, i // 2]",
    "i = a.astype(int); np.add.at(y, i[0] % 2, 1); np.maximum.at(y, (0, i % 6), a * 9); return y",
    "np.add(a, 1, out=y); np.exp(a[0] / 9, y[1]); np.sum(a, 0, out=y[2]); return y",
    "np.divide(1, a, out=y, where=a > 0); np.copyto(y, 5, where=a > 20); y[0].fill(2); return y",
    "z = np.zeros((3, 2)); z[0] = a[0, :2]; z += a[1, 1]; z[2, 1] = a.sum(); return z",
    "z = np.zeros(a.shape, int); z[0] = 2.7; z[1, 0] = a[1, 1]; np.fill_diagonal(z, 9); return z",
    "z = y + 1j; z.real[0] = 5; z.imag *= 2; w = z.imag; z += 1j; return z, w",
    "y.sort(0); y[:, ::-1].sort(); return y",
    "z = y.astype('float16'); z[1] = a[0] / 7; z[[0, 0]] += 1; return z",
]


@pytest.mark.parametrize("text", WRITES)
def test_a_write_gives_numpys_result(text):
    function = body(text)
    operator = ops.compile(function)
    check(operator, function, X)
    other = np.arange(18, dtype=np.float32).reshape(3, 6)[:, ::-1] / 2
    check(operator, function, other)
    assert_alike(interpreted(operator, X), function(X))


@pytest.mark.parametrize(
    "text",
    [
        "z = np.reshape(y, -1)[2:]; z += 1; return y.sum()",
        "z = y.ravel(); y[0] = 1; return z",
        "z = y[a[0, 1].astype(int)]; z += 1; return y",
        "w = a + 1; z = y if a.sum() > 0 else w; z += 1; return y",
    ],
)
def test_a_tensor_that_a_write_may_have_changed_is_refused(text):
    with pytest.raises(ops.OpsmithError, match=r":\d+: this updates a tensor in place"):
        ops.compile(body(text))(X)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("y[4] = 0; return y", IndexError),
        ("y[a[0].astype(int)] = 0; return y", IndexError),
        ("y[a[0] > 0] = 0; return y", IndexError),
        ("y[0] = a; return y", ValueError),
        ("np.broadcast_to(y[0], y.shape)[0] = 1; return y", ValueError),
        ("z = y.astype(int); z[0, 0] = a[0, 0] / a[0, 0]; return z", ValueError),
        ("z = y.astype('int8'); z[0, 0] = a.sum(); return z", OverflowError),
        ("np.add(a, 0.5, out=y.astype(int)); return y", TypeError),
        ("y[0] = 1j; return y", TypeError),
    ],
)
def test_a_write_fails_as_in_numpy(text, kind):
    for function in (body(text), ops.compile(body(text))):
        with pytest.raises(kind), np.errstate(all="ignore"):
            function(X)


def test_a_chain_of_writes_copies_once():
    def f(a):
        y = a * 2
        for i in range(1, 4):
            y[i] += y[i - 1]
        return y.sum()

    x = np.ones((4, 1000))
    assert ops.compile(f).explain(x).workspace_bytes < 2 * x.nbytes
    check(ops.compile(f), f, x)


def test_an_operator_may_only_update_what_it_names():
    inner, x = ops.compile(centre), X.copy()
    line = f"updates.py:{centre.__code__.co_firstlineno + 1}: .*argument `y`.*mutates=.*jit"
    refused(TypeError, line, lambda: inner(x))
    refused(TypeError, line, lambda: ops.compile(lambda a: inner(a * 2))(x))
    assert_same(x, X)
    ops.compile(centre, mutates="y")(x)
    assert_same(x, centre(X.copy()))


TORCH_WRITES = [
    "z = y.clone(); z.view(-1).add_(1).mul_(2); F.relu(z, inplace=True); return z",
    "z = y.float(); z[0].zero_(); z[1].fill_(3); z[:, 1].copy_(a[:, 0]); return y",
    "y.masked_fill_(a > 3, 0).clamp_(min=-4).addcmul_(a, a, value=2); return y",
    "s = y[0, 0]; y += 1; s *= 2; return y, s + 0",
    "i = a[0].long() % 2; return y.index_add_(1, i, a, alpha=2), a.index_fill(0, i, 1.0)",
    "i = a.long() % 3; y.scatter_add_(1, i, a); return y.scatter(0, i[:1], a[:1] ** 2)",
    "i = a[0].long() % 2; y.index_put_((i, i), a[1], accumulate=True); y[i, 2] = 0; return y",
    "y[1:, ::2] *= a[:-1, 1::2]; y[y > 4] = 1; return y * y",
]


@pytest.mark.parametrize("text", TORCH_WRITES)
def test_torchs_writes_and_their_gradients(text):
    function, found = body(text), []
    for run in (function, ops.compile(function)):
        x = torch.from_numpy(X - 9).requires_grad_()
        results = run(x)
        results = results if isinstance(results, tuple) else (results,)
        total = sum((y * torch.arange(y.numel()).reshape(y.shape)).sum() for y in results)
        found.append([y.detach() for y in (*results, *torch.autograd.grad(total, x))])
    assert_alike(found[1], found[0])


def test_the_gradient_of_take_is_a_scatter():
    rng = np.random.default_rng(0)
    table = torch.from_numpy(rng.normal(size=(50_000, 8))).requires_grad_()
    rows = torch.from_numpy(rng.integers(-50, 50, 400_000))  # as a product, this would take 160 GB
    ours, theirs = (
        torch.autograd.grad(take(table, rows).square().sum(), table)[0]
        for take in (ops.compile(lambda t, i: t[i]), lambda t, i: t[i])
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("decorator", [ops.compile, ops.jit])
def test_a_write_to_an_elementwise_operators_result(decorator):
    def f(x):
        y, z = torch.sin(x), ops.cos(x)
        view = y[1:]
        view += 1
        if x.sum() < 0:
            z[0] = 5
        return y + z

    compiled = decorator(f)
    for x in (torch.ones(3), -torch.ones(3)):
        torch.testing.assert_close(compiled(x), f(x))
