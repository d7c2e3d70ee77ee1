"""Arguments that change under a call, and sizes that do not fit."""

import threading

import numpy as np
import pytest
import torch
from support import refused

import opsmith as ops
from opsmith.backends.cpu import loader

pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")


def reshaped(x):
    """Frees an array's sizes. NumPy gives that memory to the next arrays of the same rank."""
    x.shape = (1,) * 20 + (x.size,)
    return [np.empty((1, 1)) for _ in range(20)]


@pytest.fixture
def while_compiling(monkeypatch):
    """Takes a function, which another thread runs once, as a call loads its first kernel."""
    pending, find = [], loader.find_compiler

    def found():
        if pending:
            (thread := threading.Thread(target=pending.pop())).start()
            thread.join()
        return find()

    monkeypatch.setattr(loader, "find_compiler", found)
    yield pending.append
    assert not pending


@pytest.mark.parametrize("decorate", [ops.ufunc, ops.compile])
def test_a_shape_is_set_while_a_call_compiles(decorate, while_compiling):
    x, out, kept = np.arange(6.0).reshape(2, 3), np.zeros((2, 3)), []
    while_compiling(lambda: kept.extend([reshaped(x), reshaped(out)]))
    decorate(lambda x: x * 2)(x, out=out)
    assert out.ravel().tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("decorate", [ops.ufunc, ops.compile])
def test_a_tensors_data_is_replaced_while_a_call_compiles(decorate, while_compiling):
    x = torch.ones(10_000_000)  # so large that freeing it unmaps it
    ops.exp(x[:1])
    while_compiling(lambda: setattr(x, "data", torch.arange(3.0)))
    assert decorate(lambda x: x * 2)(x).tolist() == [0, 2, 4]


def test_an_overflow_in_a_size_that_only_a_step_needs_is_refused():
    @ops.compile
    def total(x):
        return np.broadcast_to(x[0], (x.shape[0] * x.shape[0],)).sum()

    assert total(np.ones(5)) == 25
    refused(ValueError, "64 bits", lambda: total(np.broadcast_to(1.0, (2**32,))))


def test_a_stride_that_is_never_taken_may_overflow():
    x = np.arange(12.0).reshape(3, 4)
    assert ops.compile(lambda x: x[:: 2**61] * 2)(x).tolist() == [[0, 2, 4, 6]]
