"""Small `jit` calls, which the native core takes with no Python and no planning."""

import numpy as np
import pytest
import torch
from programs import assert_alike, function_of
from support import as_engine, assert_same, guarded, refused

import opsmith as ops
import opsmith.numba as numba
from opsmith.operators.jit import procedure_engine as engine


def counted(function):
    """Gives its `jit` function, and the list of the calls that went through Python."""
    jitted, slow = ops.jit(function), []
    call_slowly = as_engine(jitted).call_slowly
    as_engine(jitted).call_slowly = lambda *call: slow.append(call) or call_slowly(*call)
    return jitted, slow


def test_a_captured_tensor_that_needs_a_gradient_is_found_once(monkeypatch):
    weight, x = torch.ones(3, requires_grad=True), torch.arange(3.0)
    jitted, traces, trace = ops.jit(lambda x: (x * weight).sum()), [], engine.trace_procedure
    monkeypatch.setattr(
        engine, "trace_procedure", lambda *a, **k: traces.append(a) or trace(*a, **k)
    )
    for _ in range(3):
        jitted(x).backward()
    assert len(traces) == 1 and weight.grad.tolist() == [0, 3, 6]
    with torch.no_grad():
        assert jitted(x) == 3 and len(traces) == 2
    assert jitted(x).requires_grad
    refused(TypeError, "no in-place variant", lambda: jitted.inplace(x))


def test_keywords_in_any_order():
    def f(x, scale=1.0, *, shift=0):
        return x * scale - shift

    (jitted, slow), x = counted(f), np.arange(3.0)
    for k in range(3):
        for keywords in ({"scale": 2.0, "shift": k}, {"shift": 2.0, "scale": k}, {"shift": k}, {}):
            assert_same(jitted(x, **keywords), f(x, **keywords))
        assert_same(jitted(**{"".join("scale"): 0.5, "x": x}), f(x, 0.5))
    assert len(slow) == 5
    refused(TypeError, "unexpected keyword", lambda: jitted(x, shifts=1))


def test_tensors_keep_their_identity_and_their_views():
    def f(x, y, scale):
        x += y * scale
        own = x + 1
        return x, x[1:], own, own[:1], own.sum(), scale * 2

    jitted, slow = counted(f)
    for size in (3, 4, 5000):
        x, y = torch.arange(size * 1.0), torch.ones(size)
        wanted, version = f(x.clone(), y, 2), x._version
        whole, part, own, first, *_ = found = jitted(x, y, 2)
        assert_alike(found, wanted)
        assert whole is x and x._version > version and not y._version
        assert list(map(type, found)) == list(map(type, wanted))
        part[0] = first[0] = -1
        assert x[1] == own[0] == -1
    assert len(slow) == 1
    assert_alike(jitted(y, y, 2), f(*[torch.ones(5000)] * 2, 2))
    assert isinstance(jitted(np.ones(3, "f4"), np.ones(3, "f4"), 2)[2], np.ndarray)


def test_tensors_follow_the_modes_of_each_call():
    def f(x, k):
        return {"half": x / 2 + k, "same": x}

    (jitted, slow), x, k = counted(f), torch.arange(3), torch.tensor(1)
    assert [jitted(x, k)["same"] is x for _ in range(2)] == [True, True] and len(slow) == 1
    torch.set_default_dtype(torch.float64)
    try:
        assert jitted(x, k)["half"].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_alike(jitted(x, k)["half"], f(x, k)["half"])
    weight = torch.ones(3)
    assert not jitted(weight, k)["half"].requires_grad
    assert jitted(weight.requires_grad_(), k)["half"].requires_grad
    with torch.no_grad():
        assert [jitted(weight, k)["half"].requires_grad for _ in range(2)] == [False, False]


def test_a_tensor_that_was_written_before_an_error_says_so():
    jitted, x = ops.jit(function_of("x, i", "x[0] += 1; return x[i[0]]")), torch.zeros(2)
    assert jitted(x, torch.tensor([0])) == 1
    version = x._version
    refused(IndexError, "out of bounds", lambda: jitted(x, torch.tensor([2])))
    assert x[0] == 2 and x._version > version


@pytest.mark.parametrize(
    "text",
    [
        "return (x * y).sum(), x.max(), x.std()",
        "return ops.softmax(x + y), np.argmax(x), np.cumsum(y)",
    ],
)
def test_a_short_row_has_the_bits_of_a_planned_one(text, target):
    """Every other element of a longer array is not a contiguous row, so the driver plans it."""
    jitted, rng = ops.jit(function_of("x, y", text)), np.random.default_rng(0)
    for size in (*range(2, 70), 255, 256, 257):
        apart = rng.normal(size=(2, 2 * size)).astype(np.float32)[:, ::2]
        x, y = (guarded(row.copy(), size % 2) for row in apart)
        for ours, planned in zip(jitted(x, y), jitted(*apart), strict=True):
            assert_same(ours, planned)
    assert_alike(jitted(x[:9], y[:9]), ops.compile(jitted.py_func)(x[:9], y[:9]))


def test_a_parallel_loop_may_be_the_first_to_read_an_outer_counter():
    def last_of_windows(a, width):
        if width < 1:
            raise ValueError("it has no width")
        out = np.empty_like(a)
        for i in range(a.shape[0]):
            for j in range(max(i - width + 1, 0), i + 1):
                out[i] = a[j]
        return out

    @numba.njit
    def of_columns(a, width):
        out = np.empty_like(a)
        for column in range(a.shape[1]):
            out[:, column] = last_of_windows(a[:, column], width)
        return out

    a = np.arange(12.0).reshape(4, 3)
    np.testing.assert_array_equal(of_columns(a, 2), a)
