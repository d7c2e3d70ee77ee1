"""Operators on sharded tensors: PyTorch's DTensor, and JAX's `shard_map` and `pmap`."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import interpreted, run_python

import opsmith as ops
from opsmith.ir import sizes
from opsmith.ir.splitting import Join, joinings
from opsmith.operators.operator import engine_of

STEPS = [
    *("x * 2", "x.T", "x[::-1]", "x[1:]", "x[:, 1:]", "x - x.mean(0)", "x / x.sum(1)[:, None]"),
    *("x.sum(0)[None]", "x.max(0)[None]", "np.cumsum(x, 0)", "np.sort(x, 1)", "x @ x.T", "x.T @ x"),
    *("np.concatenate([x, x], 0)", "np.concatenate([x, x], 1)", "x.reshape(-1, 1)", "np.tanh(x)"),
    *("x * x.shape[0]", "x + np.arange(x.shape[1])", "x[:, [0, 0]]", "x + 1", "np.roll(x, 1, 0)"),
    *("ops.softmax(x, axis=1)", "np.where(x > 0, x, 0)", "np.diagonal(x)[None]"),
]


def test_a_graph_that_may_be_split_gives_the_same_in_pieces():
    rng, kinds = np.random.default_rng(0), set()
    pairs = list(itertools.product(STEPS, repeat=2))
    for first, second in pairs[:: 1 if "SWEEP" in os.environ else 3]:
        operator = ops.compile(eval(f"lambda x: (lambda x: {second})({first})"))
        x = rng.standard_normal((7, 7))
        traced = engine_of(operator).traced_for([x], {})
        (source,), (result,) = traced.graph.inputs, traced.graph.outputs
        for axis in (0, 1):
            pieces, symbol = np.split(x, [3], axis), sizes.lone_atom(source.shape[axis])
            found = symbol and joinings(traced.graph, symbol)
            if found and all(traced.domain.has([own.shape]) for own in pieces):
                parts, how = [interpreted(operator, own) for own in pieces], found[result]
                kinds.add(how)
                got = sum(parts) if how is Join.SUM else np.concatenate(parts, how)
                wanted = interpreted(operator, x)
                np.testing.assert_allclose(got, wanted, 1e-9, 1e-9, err_msg=f"{first}; {second}")
    assert kinds == {0, 1, Join.SUM}


@pytest.mark.slow
def test_dtensors(tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "sharded_calls.py", tmp_path / "store"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([*command, str(k)], env=environment) for k in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.slow
def test_jax_on_several_devices():
    script = """
        import jax, jax.numpy as jnp
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

        def bodies(m):
            return lambda x, w, *, k: x * m.tanh(k * w[0]), lambda x, w, *, k: m.sin(x @ w) * k

        def uses(f):
            mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
            own = lambda x, w: f(x, w, k=0.5)
            for check in (True, False):
                specs = {"in_specs": (P("a"), P()), "out_specs": P("a")}
                mapped = jax.shard_map(own, mesh=mesh, check_vma=check, **specs)
                yield jax.jit(jax.value_and_grad(lambda *a: mapped(*a).sum(), (0, 1)))(x, w)
            yield mapped(x, w), jax.jvp(mapped, (x, w), (x, w))
            items = x.reshape(4, 2, 3)
            yield jax.pmap(own, in_axes=(0, None))(items, w)
            step = lambda x: jax.lax.pmean(jax.grad(lambda w: own(x, w).sum())(w), "i")
            yield jax.pmap(step, "i")(items)
            yield jax.jit(own)(jax.device_put(x, NamedSharding(mesh, P("a"))), w)
            with jax.set_mesh(jax.make_mesh((4,), ("a",), (AxisType.Explicit,))):
                for g in (own, jax.shard_map(own, **specs)):
                    both = jax.value_and_grad(lambda *a: g(*a).sum(), (0, 1))
                    yield jax.jit(both)(jax.device_put(x, P("a")), w)

        x, w = (np.random.default_rng(0).random(s, np.float32) for s in ((8, 3), (3, 3)))
        ours = ops.ufunc(lambda x, w, *, k=1.0: x * np.tanh(k * w)), ops.compile(bodies(np)[1])
        ours = lambda x, w, k, f=ours[0]: f(x, w[0], k=k), ours[1]
        for f, g in zip(ours, bodies(jnp)):
            got, wanted = (jax.tree.leaves(list(uses(own))) for own in (f, g))
            for a, b in zip(got, wanted, strict=True):
                np.testing.assert_allclose(a, b, 1e-4, 1e-5)
        print(len(got))
    """
    assert run_python(script, JAX_NUM_CPU_DEVICES=4) == "18\n"
