"""A large problem of each kind gives 64 threads even shares, and the bits that one thread gives."""

import numpy as np
import pytest

import opsmith as ops
from opsmith import _core


def convolution(groups):
    return lambda x, w: ops.aten.convolution(
        x, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], groups
    )


def attention(q, k):
    return ops.softmax(q @ k.mT, -1) @ k


PROBLEMS = {
    "map": (lambda x: np.exp(x), (4_000_000,)),
    "transposing map": (lambda x, y: x + y.T, (2000, 2000), (2000, 2000)),
    "whole sum": (lambda x: x.sum(), (8_000_000,)),
    "row sums": (lambda x: x.sum(1), (4000, 2000)),
    "few long rows": (lambda x: x.sum(1), (3, 3_000_000)),
    "column sums": (lambda x: x.sum(0), (4000, 2000)),
    "few long columns": (lambda x: x.sum(0), (1_000_000, 9)),
    "softmax": (lambda x: ops.softmax(x, -1), (4000, 1000)),
    "scan": (lambda x: x.cumsum(1), (4000, 1000)),
    "square product": (np.matmul, (1024, 1024), (1024, 1024)),
    "tall product": (np.matmul, (100_000, 64), (64, 30)),
    "deep product": (np.matmul, (64, 100_000), (100_000, 64)),
    "one row": (np.matmul, (1, 1024), (1024, 8192)),
    "small matrices": (np.matmul, (10_000, 16, 16), (10_000, 16, 16)),
    "attention": (attention, (1, 12, 512, 64), (1, 12, 512, 64)),
    "convolution": (convolution(1), (8, 64, 56, 56), (64, 64, 3, 3)),
    "depthwise": (convolution(128), (8, 128, 56, 56), (128, 1, 3, 3)),
    "image filter": (convolution(1), (1, 1, 2000, 2000), (1, 1, 3, 3)),
    "gather": (lambda x: x[np.arange(8000) % 7], (7, 1000)),
    "sort": (np.sort, (1000, 1000)),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_even_shares(name, set_threads):
    (body, *shapes), rng, jobs = PROBLEMS[name], np.random.default_rng(0), []
    function = ops.compile(lambda a, b=None: body(a) if b is None else body(a, b))
    arrays = [rng.random(shape, np.float32) for shape in shapes]
    set_threads(1)
    alone = function(*arrays)
    set_threads(64)
    _core.watch_jobs(jobs)
    try:
        assert np.array_equal(function(*arrays), alone)
    finally:
        _core.watch_jobs(None)
    _, items, threads = max(jobs)
    assert threads == 64
    assert items / -(-items // 64) >= 0.8 * 64, items


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_deep_product_in_pieces(dtype, set_threads):
    function, rng = ops.compile(lambda a, b, c: ops.relu(a @ b + c)), np.random.default_rng(0)
    for m, k, n in [
        (1, 2048, 256),
        (2, 9001, 3),
        (13, 70_000, 17),
        (45, 4099, 45),
        (192, 2049, 70),
    ]:
        a, b, c = (rng.integers(-2, 3, s).astype(dtype) for s in ((m, k), (k, n), (m, n)))
        for threads, orders in zip((1, 2, 7, 64), ("CCC", "CFF", "FCC", "FFF"), strict=True):
            set_threads(threads)
            arrays = (np.array(x, order=order) for x, order in zip((a, b, c), orders, strict=True))
            assert np.array_equal(function(*arrays), np.maximum(a @ b + c, 0))
