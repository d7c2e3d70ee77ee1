"""Branches and loops in the Graph: their verifier, passes and runtime, beside the interpreter."""

import os
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from support import refused, seeds

from opsmith.backends.cpu.backend import CPU
from opsmith.frontend.array import views, writes
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.ceilings import ceiling
from opsmith.ir.graph import Graph
from opsmith.ir.interpret import interpret
from opsmith.ir.printing import printed
from opsmith.ir.regions import Loop, Region
from opsmith.ir.sizes import Symbol
from opsmith.ir.structural import Slice
from opsmith.ir.verify import Malformed, verify
from opsmith.operators.definition import define
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.passes.lower import lower

X, W = np.linspace(-0.7, 1.1, 24).reshape(4, 6), np.linspace(0, 0.3, 256).reshape(16, 16)


@contextmanager
def engine_for(body):
    """Its body calls the front end directly, as an importer does."""
    engine = FunctionEngine(replace(define(lambda x, n: None, "body"), is_users=False))

    def inline(definition, tensors, keywords):
        current().data_sizes.counter = regions.count_of
        return body(*tensors)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opsmith.operators.engine.tracer.inline", inline)
        yield engine


def graph_of(body, x=X):
    with engine_for(body) as engine:
        return engine.graph_for([x, np.array(1)], {})


def count_of(n):
    return sizes.positive_part(regions.size_of(n, "n"))


def scanned(count, state, trip):
    def own(k, nodes):
        return [lift(x).node for x in trip(k, *map(Value, nodes))]

    return tuple(map(Value, regions.scan(count, [x.node for x in state], own)))


def put_row(x, k, row):
    return writes.updated(x, Slice.along(x.node.shape, 0, k, 1), views.expand_dims(row, 0))


def row_of(x, k):
    return Value(regions.row(x.node, k))


def trip_labels(graph):
    """Of the steps before the first trip, and of those in each."""
    (loop,) = (step for step in lower(graph, (), CPU.policy).steps if step.nested)
    return [[step.label for step in plan.steps] for plan in loop.nested.plans]


class Drawn:
    """A random program over arrays of one shape. Each use of a seed draws the same."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, x, n):
        self.rng, self.n = np.random.default_rng(self.seed), n
        return tuple(self.block([x, fn.cos(x)], [], 3, 2))

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def block(self, values, counters, results, depth):
        values = list(values)
        for _ in range(self.rng.integers(1, 5)):
            values += self.statement(values, counters, depth)
        return [
            self.pick(values[-4:] if self.rng.random() < 0.7 else values) for _ in range(results)
        ]

    def statement(self, values, counters, depth):
        a, b = self.pick(values), self.pick(values[-3:])
        rows, k = a.node.shape[0], self.pick([*counters, 1])
        at = k - rows * sizes.floordiv(k, rows)
        match self.pick(range(6 + 5 * bool(depth))):
            case 0:
                return [fn.sin(a + b * 0.5 + from_dim(k))]
            case 1:
                return [put_row(b, at, row_of(a, 0) * 0.5 + row_of(b, rows - 1 - at))]
            case 2:
                inner = Slice.along(b.node.shape, 1, 1, sizes.positive_part(b.node.shape[1] - 1))
                return [writes.updated(b, inner, 0.5 * (b[:, :-1] + self.pick([a, b])[:, 1:]))]
            case 3:
                return [a * 0.5 + fn.sum(fn.tanh(b[b > 0.3]))]
            case 4:
                return [fn.tanh(b + fn.sum(a[: from_dim(k)], 0))]
            case 5:
                return [fn.tanh(a @ (b.T @ a))[::-1]]
            case 6:
                sides = [lambda: [x.node for x in self.block(values, counters, 2, depth - 1)]] * 2
                return map(Value, regions.cond((fn.sum(a) > fn.sum(b) + 0.1).node, *sides))
            case 7:

                def until(done, state):
                    new = self.block([*values, *map(Value, state)], [done], 2, depth - 1)
                    return [(self.n > from_dim(done) + 2).node, *(x.node for x in new)]

                return map(Value, regions.loop((self.n > 0).node, None, [a.node, b.node], until))
        stacks = self.rng.integers(3)

        def trip(done, *state):
            return self.block([*values, *state], [*counters, done], 3 + stacks, depth - 1)

        found = scanned(self.pick([count_of(self.n), rows, 2]), [a, b, a], trip)
        return [*found[:3], *(fn.sum(fn.sin(x[::2]), 0) for x in found[3:])]


@pytest.mark.parametrize("seed", seeds(3))
def test_random_programs_agree_with_the_interpreter(seed):
    with engine_for(Drawn(seed)) as engine:
        for x, n in ((X, 3), (X[:3, ::2], 0), (X.T, 4), (X[:2], 1)):
            given = [x, np.array(n)]
            wanted = interpret(engine.graph_for(given, {}), given)
            np.testing.assert_allclose(engine(*given), wanted, rtol=1e-7, atol=1e-9)


def test_a_trip_does_no_invariant_work_and_no_copy():
    def swapping(x, n):
        return scanned(count_of(n), [x, x], lambda k, a, b: [b, a + b * fn.exp(x) / fn.sum(x)])

    def filling(x, n):
        return scanned(x.node.shape[0], [x], lambda k, a: [put_row(a, k, row_of(a, k) * 2)])

    def stacking(x, n):
        return fn.sum(scanned(count_of(n), [x], lambda k, a: [a * a, a])[1], 0)

    def multiplying(x, n):
        return scanned(count_of(n), [x], lambda k, a: [fn.tanh(a @ lift(W).T)])

    assert trip_labels(graph_of(swapping)) == [["reduce"], ["map"]]
    assert trip_labels(graph_of(filling)) == trip_labels(graph_of(stacking)) == [[], ["map"]]
    (product,) = (
        x for x in lower(graph_of(multiplying, W), (), CPU.policy).kernel_steps() if x.whole
    )
    assert product.kernel.b is None  # its weights were packed ahead of time


def test_a_border_is_filled_once_for_each_buffer():
    def body(x, n):
        inner = Slice.along(x.node.shape, 1, 1, sizes.positive_part(x.node.shape[1] - 1))

        def padded(value):
            return writes.updated(fn.full_like(x, 0.25), inner, value)

        def trip(k, old, new, scale):
            inside = padded(fn.sin(old[:, :-1] + from_dim(k)))[:, :-1] * new[:, 1:]
            return [new, padded(inside * scale), scale * 0.25]

        return scanned(count_of(n), [x, x + 1, x[0, 0]], trip)[:2]

    graph = graph_of(body)
    (loop,) = (step for step in lower(graph, (), CPU.policy).steps if step.nested)
    (fill,) = (step for step in loop.nested.plans[1].steps if step.label == "start")
    assert loop.kernel.op.counter in sizes.symbols(fill.shape[-1])  # it is empty after three trips
    with engine_for(body) as engine:
        for n in range(8):
            given = [X * n, np.array(n)]
            np.testing.assert_allclose(engine(*given), interpret(graph, given))


def test_a_region_requires_only_when_it_runs():
    def body(x, n):
        (y,) = scanned(count_of(n), [x[0]], lambda k, a: [a + fn.exp(x[from_dim(k)] + x[3])])
        return y

    with engine_for(body) as engine:
        assert engine(X[:2], np.array(0)).tolist() == X[0].tolist()
        np.testing.assert_allclose(engine(X, np.array(4)), X[0] + np.exp(X + X[3]).sum(0))
        for given in ([X[:2], np.array(1)], [X, np.array(5)]):
            refused(IndexError, "out of bounds", lambda given=given: engine(*given))
            with pytest.raises(IndexError, match="out of bounds"):
                interpret(engine.graph_for(given, {}), given)


def halved(x, n):
    return scanned(count_of(n), [x], lambda k, a: [a * 0.5 + from_dim(k)])


def test_memory_that_cannot_be_had_is_an_error():
    def body(x, n):
        return fn.sum(scanned(count_of(n), [x], lambda k, a: [a, a + 1])[1], 0)

    with engine_for(body) as engine:
        refused(MemoryError, "not enough memory", lambda: engine(X, np.array(2**50)))
        refused(ValueError, "64 bits", lambda: engine(X, np.array(2**62)))
        np.testing.assert_allclose(engine(X, np.array(2)), 2 * X + 2)


def test_an_endless_loop_stops_for_a_signal():
    with engine_for(halved) as engine:
        engine(X, np.array(1))
        # The timer's thread needs the GIL too.
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            engine(X, np.array(2**62))
        assert engine(X, np.array(1))[0, 0] == X[0, 0] * 0.5


def test_the_printer_and_the_verifier():
    graph = graph_of(halved)
    text = printed(graph)
    assert "\n  n = %1\n" in text and "count=max(n, 0))" in text
    assert "\n    graph:\n      %0: float64[x.shape[0], x.shape[1]] = input(0)" in text
    (loop,) = (x for x in graph.nodes() if isinstance(x.op, Loop))
    body = loop.op.body
    assert body == next(x.op.body for x in graph.nodes() if isinstance(x.op, Loop))

    def with_loop(new):
        return graph.rewrite(lambda node, args: new if node is loop else node.with_args(args))

    def with_outputs(*outputs):
        own = Region(replace(body.graph, outputs=outputs), 1, body.counter)
        return with_loop(replace(loop, op=replace(loop.op, body=own)))

    goes_on, state = body.graph.outputs
    for broken, message in (
        (with_outputs(state, state), "ranks disagree"),
        (with_outputs(goes_on, replace(state, op=state.op, args=state.args[:1])), "wrong number"),
        (with_loop(replace(loop, args=(loop.args[0], graph.inputs[1]))), "ranks disagree"),
        (with_loop(replace(loop, args=(graph.inputs[1], *loop.args[1:]))), "not a bool and"),
        (Graph(graph.inputs, (*graph.outputs, *graph.bindings)), "not among its graph.s bindings"),
    ):
        with pytest.raises(Malformed, match=message):
            verify(broken)


@pytest.mark.parametrize("seed", seeds(3))
def test_a_ceiling_is_never_exceeded(seed):
    rng, found = np.random.default_rng(seed), 0
    n, count, item = Symbol("n", 0), Symbol("count", 0), Symbol("item")
    steps = [sizes.minimum, sizes.maximum, lambda a, b: a - b, lambda a, b: a * b + 1]
    steps.append(lambda a, b: sizes.floordiv(a + b, 3))
    for _ in range(60):
        dims = [n.size, count.size, item.size, 2]
        for _ in range(3):
            dims.append(rng.choice(steps)(dims[-1], dims[rng.integers(len(dims))]))
        if (most := ceiling(dims[-1], {count: n.size, item: None})) is not None:
            found += 1
            for size, any_item in rng.integers((0, -20), 20, (20, 2)).tolist():
                own = {n: size, count: int(rng.integers(size + 1)), item: any_item}
                assert sizes.substitute(dims[-1], own) <= sizes.substitute(most, {n: size})
    assert found > 20
