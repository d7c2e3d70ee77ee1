"""Operators on JAX's arrays, against the same formulas in jax.numpy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import refused, run_python

import opsmith as ops


def gated(m):
    def body(x, gate, *, beta=1.0):
        return x * gate / (1 + m.exp(-beta * gate))

    return body


def layer(m):
    def body(x, w, b=None, *, axis=(1,)):
        y = m.tanh(x @ w if b is None else x @ w + b)
        return y / (y * y).sum(axis, keepdims=True), y.argmax(1)

    return body


GATED, LAYER = ops.ufunc(gated(np)), ops.compile(layer(np))
RNG = np.random.default_rng(0)
X, W, B = (jnp.asarray(RNG.standard_normal(s, np.float32)) for s in ((4, 3), (3, 3), 3))


def assert_same(got, wanted):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert isinstance(x, jax.Array)
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5, strict=True)


def total(f):
    return lambda *args: jnp.sin(f(*args)).sum()


USES = {
    "eager": lambda f: (f(X, B), f(X[:1], X, beta=2.5), f(np.asarray(X), B), f(X[:0], 2)),
    "jit": lambda f: jax.jit(lambda x, k: f(x.T, 0.5, beta=k) + f(k, x.T))(X, 3.0),
    "grad": lambda f: jax.jit(jax.grad(total(f), (0, 1)))(X, B),
    "grad of numbers": lambda f: (jax.grad(f)(2.0, 3.0), jax.grad(total(f), 1)(X, 3.0)),
    "jvp": lambda f: jax.jvp(f, (X, B), (X + 1, B * 2)),
    "vmap": lambda f: (jax.vmap(f, (1, 0))(X, B), jax.vmap(f, (None, 0))(X, B)),
    "vmap of keywords": lambda f: jax.vmap(lambda k: f(X, X, beta=k))(B),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f, (0, 1)))(B, B + 1),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f, (0, None))), (0, 1))(X, B),
    "hessian": lambda f: jax.hessian(lambda x: f(x, x * x).sum())(B),
    "scan": lambda f: jax.grad(lambda c: jax.lax.scan(lambda c, x: (f(x, c), 0), c, X)[0].sum())(B),
}


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("use", USES)
def test_a_ufunc(use):
    assert_same(USES[use](GATED), USES[use](gated(jnp)))


def test_a_function():
    def uses(f):
        def first(*args):
            return f(*args)[0]

        return (
            *(
                f(X, W),
                jax.jit(lambda x: f(x, W, B, axis=(0,)))(X[:3]),
                jax.vmap(f)(X[None], W[None]),
            ),
            *(jax.grad(total(first), (0, 2))(X, W, B), jax.jvp(first, (X, W), (X, W.T))),
        )

    assert_same(uses(LAYER), uses(layer(jnp)))


def test_complex_gradients_follow_jax():
    def body(z):
        return z * z.conj() * z + z.real

    z = X + 1j * X[::-1]

    def uses(f):
        return jax.jvp(f, (z,), (z * z,)), jax.vjp(f, z)[1](z + 2)

    assert_same(uses(ops.ufunc(body)), uses(body))


def test_a_custom_gradient_and_a_branch_that_is_not_taken():
    rounded = ops.ufunc(lambda x: ops.round(x))
    rounded.defvjp(lambda grad, x: 2 * grad)
    assert_same(jax.grad(lambda x: rounded(x).sum())(B), jnp.full(3, 2, "float32"))
    root = ops.ufunc(lambda x: ops.sqrt(x) if x > 0 else 0 * x)
    x = jnp.array([-1, 4], "float32")
    assert_same(jax.jvp(root, (x,), (x,))[1], jnp.array([0, 1], "float32"))


@pytest.mark.parametrize("x64", [False, True])
def test_dtypes_follow_jax(x64):
    def body(m):
        return lambda a, b: (a * b, a / b, m.exp(a), a + 1, a * 0.5, a.sum(), a.mean(), a * b[0])

    names = ["bool", "uint8", "int32", "uint32", "bfloat16", "float32"] + ["int64", "float64"] * x64
    ours = ops.compile(body(np))
    with jax.enable_x64(x64):
        for pair in itertools.product(names, repeat=2):
            args = [jax.ShapeDtypeStruct((2,), name) for name in pair]
            got, wanted = ([x.dtype for x in jax.eval_shape(f, *args)] for f in (ours, body(jnp)))
            assert got == wanted, pair


def test_other_ways_in():
    assert_same(jax.jit(lambda x: ops.softmax(ops.add(x, 1)))(X), jax.nn.softmax(X))
    assert_same(jax.jit(ops.aten.relu)(X), jax.nn.relu(X))
    assert_same(jax.jit(ops.jit(lambda x: x * B - x.sum(0)))(X), X * B - X.sum(0))
    assert_same(ops.compile(lambda x: x @ W)(X), X @ W)
    out = np.empty((4, 3), np.float32)
    assert ops.add(X, B, out=out) is out and (out == X + B).all()
    with jax.disable_jit(), ops.record("jax") as recording:
        assert_same(jax.grad(total(GATED))(X, B), jax.grad(total(gated(jnp)))(X, B))
    assert recording.selection.is_operator_selected_for_training("opsmith::body")


def test_refusals():
    refused(TypeError, "cannot be written to", lambda: GATED.inplace(X, X))
    refused(ValueError, "broadcast", lambda: GATED(X, X.T))
    refused(
        TypeError,
        "beta gets no gradient",
        lambda: jax.grad(lambda k: GATED(1.0, B[0], beta=k))(1.0),
    )
    refused(TypeError, "exp cannot be used", lambda: ops.compile(lambda x: jnp.exp(x))(X))
    with pytest.raises(Exception, match=r"test_jax.py:\d+: an index is out of"):
        ops.compile(lambda x, i: x[i])(X, jnp.array([9])).block_until_ready()


def test_the_disk_cache_and_subnormals(tmp_path):
    script = """
        import jax
        half = ops.ufunc(lambda x: x / 2)
        x = np.full(1 << 20, 1e-40, np.float32)
        print(np.asarray(jax.jit(half)(x)).all(), half(x).all())
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    assert run_python(script, **cache) == "True True\n" and (first := sorted(tmp_path.iterdir()))
    assert run_python(script, **cache) == "True True\n" and sorted(tmp_path.iterdir()) == first
