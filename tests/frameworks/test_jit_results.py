"""What a `jit` function returns shares memory and gradients as it does in eager PyTorch."""

import itertools

import numpy as np
import pytest

import opsmith as ops

torch = pytest.importorskip("torch")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def detached(x, k):
    with torch.no_grad():
        rest, whole = x[1:], x[:]
    return x * 2, x.detach(), x.data[1:], x.detach()[1:], rest, whole, Reversed.apply(x)


def views(x, k):
    windows = x.diagonal(1), x.unfold(0, 2, 1), x.unfold(1, 1, 2)[1]
    windows += x.chunk(2, 1)
    return x[k], x[:, -k], x.reshape(-1), x.T.flatten()[1:], x.contiguous(), *windows


def shared(x, k):
    y = x * 2
    y += 1
    return y, y[0], y.detach(), y[k, 1:], y.reshape(-1), Reversed.apply(y), (x * 3)[1]


def parted(x, k):
    y = (x * 2).detach()
    y[0] = 1
    return y, y[1], x.flip(0), x[[0, 1]], x.clone()


def branched(x, k):
    y = x * 2
    if x.sum() > 0:
        a, b, c = x[0], y[1], x.detach()
    else:
        a, b, c = y[k], x[1] * 3, x * 1
    return a, b[1:], c, y


def looped(x, k):
    best, last, h = x[0], x[0] * 2, x
    for i in range(k):
        last, h = x[i].detach(), h * 2
        if x[i].sum() > best.sum():
            best = x[i]
    return best, last, best[1:], h.detach()


def looped_own(x, k):
    y, z = x * 2, x * 3
    row, column, other = y[0], z[0], z[1]
    h = before = same = x * 4
    for i in range(k):
        row, column, other = y[i], z[i], z[1]
        before, h = h.detach(), h * 2
        same = h
        if h.sum() > 200:
            break
    else:
        h = h + 1
    return y, row[1:], column, other, h, before, same


def inputs():
    generator = torch.Generator().manual_seed(0)
    first, second, third = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((3, 4), (3, 5), (6, 8))
    )
    return (first.abs(), 2), (-second.abs().T, 0), (third[1:, ::2], 3), (first, 1)


def observed(function, start, k):
    leaf = start.detach().requires_grad_()
    x = leaf.view_as(leaf)
    results = function(x, k)
    every = x, *results
    storages = [y.untyped_storage().data_ptr() for y in every]
    sharing = [a == b for a, b in itertools.combinations(storages, 2)]
    totals = ((y * y).sum() + leaf.sum() for y in results)
    grads = [torch.autograd.grad(y, leaf, retain_graph=True)[0] for y in totals]
    return sharing, [y.detach() for y in results], grads


@pytest.mark.slow(every=2)
@pytest.mark.parametrize(
    "function", [detached, views, shared, parted, branched, looped, looped_own]
)
def test_results_share_memory_and_gradients_as_eagerly(function):
    compiled = ops.jit(function)
    for start, k in inputs():
        found, wanted = observed(compiled, start, k), observed(function, start, k)
        assert found[0] == wanted[0]
        torch.testing.assert_close(found[1:], wanted[1:])


def test_the_sizes_may_decide_what_is_a_view():
    def function(x):
        return x[0] if len(x) > 2 else x[0] * 2 if len(x) > 1 else x.detach()[0]

    compiled = ops.jit(function)
    for rows in (3, 2, 1, 2, 3):
        start = torch.ones(rows, 2)
        found, wanted = (observed(lambda x, _, f=f: [f(x)], start, 0) for f in (compiled, function))
        torch.testing.assert_close(found, wanted)


def test_a_view_after_a_loop_has_a_second_derivative():
    def function(x):
        for _ in range(len(x)):
            x = x * x
        return x.T[1:]

    def curvature(f):
        x = torch.full((2, 3), 1.5, requires_grad=True)
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    torch.testing.assert_close(curvature(ops.jit(function)), curvature(function))


def test_results_that_a_write_has_parted_are_refused():
    @ops.jit
    def function(x):
        y = x * 2
        kept = y.detach()
        y += 1
        return y, kept

    with pytest.raises(ops.OpsmithError, match=r"test_jit_results.py:\d+.*share updated memory"):
        function(torch.ones(2, requires_grad=True))


def test_many_choices_in_a_row():
    def function(x, k):
        y = x * 2
        best, own = x[0, 0], y[0, 0]
        for i, j in [(i, j) for i in range(3) for j in range(3)]:
            if x[i, j] > best:
                best, own = x[i, j], y[i, j]
        return best, own, y

    start = inputs()[-1][0]
    torch.testing.assert_close(*(observed(f, start, 0) for f in (ops.jit(function), function)))


def test_a_lone_result_keeps_its_rule():
    x = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(ops.jit(lambda x: Reversed.apply(x))(x).sum(), x)[0].sum() == -2
    for is_enabled in (True, False):
        with torch.set_grad_enabled(is_enabled):
            assert not ops.jit(lambda x: x.detach())(x).requires_grad


def test_a_write_through_a_result_reaches_the_argument_and_its_gradient():
    def row(x, k):
        return x[k]

    for k in (0, 1):
        leaf = torch.ones(2, 3, requires_grad=True)
        x = leaf * 1
        ops.jit(row)(x, k).zero_()
        x.sum().backward()
        assert x[k].tolist() == leaf.grad[k].tolist() == [0, 0, 0]
        assert x[1 - k].tolist() == leaf.grad[1 - k].tolist() == [1, 1, 1]


def test_views_under_transforms():
    def function(x, k):
        return x.detach(), x[k], x.reshape(-1)[1:]

    def total(f):
        return lambda x: sum((y * y).sum() for y in f(x, 1))

    x = torch.arange(12.0).reshape(2, 2, 3)
    found, wanted = (
        (
            torch.func.vmap(torch.func.grad(total(f)))(x),
            torch.func.jvp(total(f), (x[0],), (x[1],)),
        )
        for f in (ops.jit(function), function)
    )
    torch.testing.assert_close(found, wanted)


def test_a_loop_that_detaches_an_argument():
    @ops.jit
    def function(x, n):
        for _ in range(n):
            x = x.detach()
        return x

    x = torch.ones(2, requires_grad=True)
    assert function(x, 0) is x
    assert not function(x, 1).requires_grad
    with pytest.raises(ops.OpsmithError, match=r"test_jit_results.py:\d+.*earlier trip's view"):
        function(x, 2)


def test_under_no_grad_a_tensor_still_needs_its_gradient():
    weight = torch.ones(2, requires_grad=True)

    def function(x):
        flags = (y.requires_grad for y in (x, x[1:], x.detach(), x * 2, weight))
        return x.detach(), x[:], tuple(flags)

    compiled = ops.jit(function)
    for first, second in itertools.product((True, False), repeat=2):
        x = torch.ones(2, requires_grad=first)
        weight.requires_grad_(second)
        with torch.no_grad():
            found, wanted = compiled(x), function(x)
        assert found[2] == wanted[2]
        assert found[0] is not x and found[1] is not x and not found[0].requires_grad


def test_captured_tensors_with_none_among_the_arguments():
    held = [torch.ones(2)]
    function = ops.jit(lambda k: held[0] * k)
    for thing in (torch.ones(2), np.ones(2), torch.ones(2), torch.ones(2, requires_grad=True)):
        held[0] = thing
        for k in (2.0, 3.0):
            assert type(found := function(k)) is type(thing) and found.tolist() == [k, k]
    assert torch.autograd.grad(found.sum(), thing)[0].tolist() == [3, 3]
    held[0], other = torch.ones(2), np.ones(2)
    with pytest.raises(ops.OpsmithError, match="cannot mix"):
        ops.jit(lambda: held[0].sum() + other)()


def plain_views(z, k):
    y = z * 2
    own = y, y[1:], y.detach(), y.T.reshape(-1)
    lazy = z.H, z.mH[k % 2], z.conj(), torch.view_as_real(z), z.real
    return z[:], z[k], z[:1].expand(3, -1), z.reshape(-1)[1:], z.T.contiguous(), *lazy, *own


def plain_choices(z, k):
    picked, same = z[0], z
    for i in range(k):
        picked = z[i].detach() if z[i, 0].real > 2 else z[i]
    if z[0, 0].real + k > 1:
        same = z.detach()
    return picked, same


@pytest.mark.parametrize("function", [plain_views, plain_choices])
def test_views_are_pytorchs_own_when_nothing_needs_a_gradient(function):
    def seen(f, k, is_tracked):
        z = (torch.arange(6.0).reshape(3, 2) + 1j).requires_grad_(is_tracked)
        with torch.set_grad_enabled(not is_tracked):
            results = z, *f(z, k)
        flags = [(y is z, y.requires_grad, y._base is z) for y in results]
        for written in results[0], results[-4 if len(results) > 3 else 0]:
            written.detach().mul_(2j)
        return flags, [y._version for y in results], [y.detach().tolist() for y in results]

    compiled = ops.jit(function)
    for case in itertools.product((0, 1, 2), (False, True)):
        assert seen(compiled, *case) == seen(function, *case)


@pytest.mark.parametrize("view", [lambda z: z.H, lambda z: z.mH, lambda z: z.conj(), torch.conj])
def test_a_write_that_a_conjugate_view_would_see_is_refused(view):
    def through(z):
        view(z)[0, 0] = 5j

    def beneath(z):
        y = view(z := z * 2)
        z += 1
        return y * 1

    for function in ops.jit(through), ops.jit(beneath), ops.compile(beneath):
        with pytest.raises(ops.OpsmithError, match=r"test_jit_results.py:\d+.*in place"):
            function(torch.ones(2, 2, dtype=torch.cfloat))


def test_a_memmap_keeps_its_class_until_asarray(tmp_path):
    def function(x):
        plain = np.asarray(x)
        classes = [type(y) is np.ndarray for y in (x, x[1:], plain, plain[1:])]
        return plain is x, np.asanyarray(x) is x, classes, [x, x[:], x[1:], plain, plain[1:]]

    def flags(x):
        return x[:2] * (np.asarray(x) is x) + (type(x[1:]) is np.memmap)

    compiled, pure = ops.jit(function), ops.compile(flags)
    for x in np.memmap(tmp_path / "x", float, "w+", shape=3), np.ones(3):
        x[:] = 5
        found, wanted = (
            (*r[:3], [(type(y), y is x) for y in r[3]]) for r in (compiled(x), function(x))
        )
        assert found == wanted
        assert pure(x).tolist() == flags(x).tolist()


@pytest.mark.parametrize("decorate", [ops.jit, ops.compile])
def test_each_framework_keeps_its_rules_in_one_body(decorate):
    def function(t):
        return np.asarray(t).var(), np.asarray(t)[1:] / 3, (np.arange(len(t)) / 3).std(), t / 3

    t = torch.tensor([0, 1, 2**24 + 1])
    for found, wanted in zip(decorate(function)(t), function(t), strict=True):
        np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), rtol=1e-7, strict=True)
    with pytest.raises(ops.OpsmithError, match=r"test_jit_results.py:\d+.*makes a tensor"):
        decorate(lambda x: torch.tensor(x).var())(np.arange(4.0))


def test_a_function_of_numbers_that_makes_tensors_is_pytorchs():
    def function(n):
        return torch.linspace(0, 1, n).var(), torch.arange(n) / 3, torch.arange(n).float().median()

    torch.testing.assert_close(ops.jit(function)(4), function(4))


@pytest.mark.parametrize("decorate", [ops.jit, ops.compile])
def test_a_change_of_the_gradient_mode_that_would_be_lost_is_refused(decorate):
    x = torch.ones(2, requires_grad=True)
    with torch.no_grad(), pytest.raises(ops.OpsmithError, match="turn gradients on"):
        decorate(torch.enable_grad()(lambda x: x * x))(x)
    with pytest.raises(ops.OpsmithError, match="only for a `with`"):
        decorate(lambda x: [torch.set_grad_enabled(False), x * 2][1])(x)
    assert torch.is_grad_enabled()


def test_only_results_that_depend_on_a_tracked_tensor_need_a_gradient():
    function = ops.jit(lambda x, m: (x * 2, m * 2))
    for flags in (True, False), (False, True), (True, True):
        found = function(*(torch.ones(1, requires_grad=flag) for flag in flags))
        assert tuple(y.requires_grad for y in found) == flags


def test_a_read_only_view_stays_so():
    def function(x):
        return np.diag(x), np.lib.stride_tricks.sliding_window_view(x[0], 2), x[0]

    assert [y.flags.writeable for y in ops.jit(function)(np.ones((3, 3)))] == [False, False, True]


def test_a_draw_and_a_captured_numpy_array_are_refused_by_name():
    table, x = np.ones(2, np.float32), torch.ones(2)
    with pytest.raises(ops.OpsmithError, match=r"py:\d+: randn draws random numbers"):
        ops.jit(lambda x: x + torch.randn(len(x)))(x)
    with pytest.raises(ops.OpsmithError, match=r"cannot mix .*`table`, which"):
        ops.jit(lambda x: x * torch.tensor(table))(x)
