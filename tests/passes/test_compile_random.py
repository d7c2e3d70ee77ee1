"""Random graphs, and very large ones, against the interpreter."""

import numpy as np
import pytest
from support import assert_same, scrambled, seeds

import opsmith as ops
from opsmith.backends.cpu import targets
from opsmith.frontend.tracing import trace
from opsmith.ir.interpret import interpret
from opsmith.ir.printing import printed
from opsmith.operators.operator import engine_of
from opsmith.passes.contract import contract
from opsmith.passes.sink import sink_views


def axis_of(a, rng):
    return int(rng.integers(a.ndim))


# Each keeps small whole numbers whole, so that any order of summing gives the same bits.
STEPS = [
    lambda a, b, rng: a + b,
    lambda a, b, rng: (a * b) % 7,
    lambda a, b, rng: np.where(a > b, a - 1, b),
    lambda a, b, rng: np.floor(np.sqrt(abs(a) * 8)),
    lambda a, b, rng: a.sum(axis_of(a, rng), keepdims=bool(rng.integers(2))) % 5,
    lambda a, b, rng: a - a.max(axis_of(a, rng), keepdims=True),
    lambda a, b, rng: a.min() + b,
    lambda a, b, rng: a.argmax(axis_of(a, rng)) * 1.0,
    lambda a, b, rng: a.cumsum(axis_of(a, rng)) % 5,
    lambda a, b, rng: a.transpose(tuple(map(int, rng.permutation(a.ndim)))),
    lambda a, b, rng: np.expand_dims(a, int(rng.integers(a.ndim + 1))),
    lambda a, b, rng: np.flip(a, axis_of(a, rng)),
    lambda a, b, rng: a[..., 1:],
    lambda a, b, rng: a[-1],
    lambda a, b, rng: a.reshape(-1, a.shape[-1]),
    lambda a, b, rng: a.reshape(a.shape[0], 2, -1),
    lambda a, b, rng: np.concatenate([a, b], axis_of(a, rng)),
    lambda a, b, rng: np.take(a, [0, -1, 0], axis_of(a, rng)),
    lambda a, b, rng: (a @ b) % 5,
    lambda a, b, rng: (a @ b.mT) % 3,
]


def random_program(seed, arrays):
    """Steps that NumPy accepts for these arrays, as a function."""
    rng, values, chosen = np.random.default_rng(seed), list(arrays), []
    while len(chosen) < 14:
        step, step_seed = STEPS[rng.integers(len(STEPS))], rng.integers(1 << 30)
        a, b = (
            int(rng.integers(max(0, len(values) - 4), len(values))),
            int(rng.integers(len(values))),
        )
        try:
            result = step(values[a], values[b], np.random.default_rng(step_seed))
        except (ValueError, IndexError, AttributeError, TypeError):
            continue
        if 0 < result.size < 20_000 and result.ndim < 5:
            values.append(result)
            chosen.append((step, a, b, step_seed))
    kept = rng.choice(len(values), 2)

    def body(x, y, z):
        values = [x, y, z]
        for step, a, b, step_seed in chosen:
            values.append(step(values[a], values[b], np.random.default_rng(step_seed)))
        return values[-1], values[-2], *(values[index] for index in kept)

    return body


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("seed", seeds(30))
def test_random_graphs(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(targets, "host", lambda: targets.runnable()[seed % len(targets.runnable())])
    n, m = (int(size) for size in rng.choice([1, 2, 6, 18], 2))
    arrays = [rng.integers(-3, 4, shape).astype(float) for shape in ((2, n, m), (m, m), (m,))]
    body = random_program(seed, arrays)
    function, wanted = ops.compile(body), body(*arrays)
    results = [function(*arrays), function(*(scrambled(rng, array) for array in arrays))]
    outs = tuple(scrambled(rng, np.zeros(np.shape(result))) for result in wanted)
    results.append(function(*arrays, out=outs))
    ((variant,),) = engine_of(function).versions[0].tracer._known.values()
    for graph in (variant.graph, contract(variant.graph), sink_views(variant.graph)):
        results.append(interpret(graph, arrays))
    for result in results:
        for got, expected in zip(result, wanted, strict=True):
            assert_same(got, expected, signs=False, note=printed(variant.graph))
    heavy = sum(node.op not in ("input", "const", "view") for node in variant.graph.nodes())
    assert len(function.explain(*arrays).kernels) <= heavy + len(wanted)


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(5000):
            x = (x + 1) * 1
        return x

    function = ops.compile(chain)
    assert len(function.explain(np.zeros(3)).kernels) < 40
    assert function(np.zeros(3)).tolist() == [5000] * 3


def test_more_arrays_and_folds_than_one_kernel_holds():
    def body(x):
        totals = [(x * k).sum(1) for k in range(2, 32)]
        return sum(x[:, k] for k in range(100)) + sum(totals), np.concatenate([x] * 70)

    x = np.arange(300.0).reshape(3, 100)
    for got, wanted in zip(ops.compile(body)(x), body(x), strict=True):
        assert_same(got, wanted)


def test_repeated_stencils_do_not_blow_up():
    def smooth(x):
        for _ in range(40):
            x = x[1:] + x[:-1]
        return x

    x = np.ones(50)
    assert_same(ops.compile(smooth)(x), smooth(x))


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(trace, "MAX_NODES", 2000)
    with pytest.raises(ops.OpsmithError, match="more than 2,000 operations"):
        ops.compile(endless)(np.zeros(3))
