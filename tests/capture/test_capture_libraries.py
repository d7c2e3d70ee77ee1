"""What a body reads and calls of other libraries' objects."""

import decimal

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import pandas as pd
import pytest
import scipy.interpolate
import scipy.sparse
import scipy.stats
import torch
from torch.testing import assert_close
from worlds import agrees, programs, world

import opsmith as ops
from opsmith.operators.operator import engine_of

IN_TORCH = ops.compile(framework="torch")
BOTH = pytest.mark.parametrize("decorate", [ops.jit, ops.compile])
TENSORS = pytest.mark.parametrize("decorate", [ops.jit, ops.compile, IN_TORCH])


@programs("""
# a loop over a sparse matrix's own arrays
matrix = scipy.sparse.csr_array(np.array([[1.0, 0, 2], [0, 3, 0]]))
def arguments(): return matrix, np.arange(3.0)
def f(m, x):
    y = np.zeros(m.shape[0])
    for i in range(len(y)):
        for k in range(m.indptr[i], m.indptr[i + 1]): y[i] += m.data[k] * x[m.indices[k]]
    return y, m @ x
def change(): matrix.data *= 3

# an interpolator and a distribution
spline, normal = scipy.interpolate.CubicSpline([0, 1, 2.0], [0, 1, 4.0]), scipy.stats.norm(1, 2)
def f(x): return spline(x) + normal.cdf(x) + normal.rvs(size=3)
def change(): spline.c[:] *= 2
""")
def test_scipy(text):
    agrees(text, scipy=scipy)


@TENSORS
@programs("""
# a module's weights are loaded anew
torch.manual_seed(0)
layer = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.GELU(), torch.nn.LayerNorm(4))
layer.requires_grad_(False)
def arguments(): return (torch.arange(6.0).view(2, 3),)
def f(x): return layer(x) + (x @ layer[0].weight.T)
def change():
    layer.load_state_dict({k: v * 2 for k, v in layer.state_dict().items()})
    layer[1] = torch.nn.ReLU()

# values and indices
def arguments(): return (torch.tensor([[1.0, 5], [7, 2]]),)
def f(t): return t.max(0)
""")
def test_torch(text, decorate):
    agrees(text, decorate, torch=torch)


@TENSORS
def test_a_captured_parameter_gets_its_gradient(decorate):
    layer, x = torch.nn.Linear(3, 2), torch.arange(6.0).view(2, 3)
    penalty = lambda: sum((p.T[1:] ** 2).sum() for p in layer.parameters() if p.ndim > 1)
    body = lambda x: layer(x).tanh().sum() * layer.bias.requires_grad + penalty()
    operator, optimiser = decorate(body), torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(3):
        wanted = torch.autograd.grad(body(x), list(layer.parameters()))
        optimiser.zero_grad()
        operator(x).backward()
        assert_close([p.grad for p in layer.parameters()], list(wanted))
        optimiser.step()


@pytest.mark.parametrize("decorate", [ops.jit, ops.compile, ops.ufunc])
def test_a_backward_pass_sees_what_its_forward_pass_saw(decorate):
    state, x = {"k": 2.0, "act": torch.sin}, torch.ones(2, requires_grad=True)
    operator = decorate(lambda x: state["act"](x * state["k"]))
    first = operator(x).sum()
    state.update(k=3.0, act=torch.exp)
    second = operator(x).sum()
    state["k"] = 9.0
    found = [torch.autograd.grad(y, x)[0][0].item() for y in (first, second)]
    assert found == pytest.approx([2 * np.cos(2), 3 * np.exp(3)])


@pytest.mark.slow(every=2)
@TENSORS
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("utils", [torch.nn.utils, torch.nn.utils.parametrizations])
def test_a_weight_that_is_computed_before_each_use(decorate, utils):
    layer, x = utils.weight_norm(torch.nn.Linear(3, 2)), torch.arange(6.0).view(2, 3)
    body = lambda x: layer(x).tanh().sum()
    operator, optimiser = decorate(body), torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(3):
        wanted = torch.autograd.grad(body(x), list(layer.parameters()))
        optimiser.zero_grad()
        operator(x).backward()
        assert_close([p.grad for p in layer.parameters()], list(wanted))
        optimiser.step()
    with torch.no_grad():
        assert_close(operator(x), body(x))


@TENSORS
@pytest.mark.parametrize("make", [torch.nn.Parameter, ops.constant])
def test_an_argument_may_be_a_captured_tensor(decorate, make):
    w = make(torch.ones(2))
    operator = decorate(lambda x: x * 2 if x is w else x * 3)
    assert [operator(x)[0] for x in (w, torch.ones(2), w)] == [2, 3, 2]


def test_identity_with_an_array_that_is_compiled_in_is_refused():
    w = torch.ones(2)
    operator = ops.compile(lambda x: x * 2 if x is w else x * 3, name="tests::identical")
    with pytest.raises(ops.OpsmithError, match="whether `x` is `w`"):
        ops.torch.register(operator)(w)


@pytest.mark.parametrize("name", ["vmap", "functionalize"])
def test_a_refusal_names_the_transform(name):
    @ops.jit
    def double(x):
        x *= 2
        return x

    with pytest.raises(ops.OpsmithError, match=f"writes to `x` cannot run under torch.func.{name}"):
        getattr(torch.func, name)(double)(torch.ones(2, 2))


@pytest.mark.parametrize(
    "use",
    [
        "frame.groupby('g').v.transform(lambda s: s - s.mean()).abs().sum()",
        "frame.loc[1, 'v'] + frame.v.iloc[2] + frame.set_index('g').v.at[1]",
        "pd.concat([frame, frame]).v.ewm(alpha=0.5).mean().sum() + pd.cut(frame.v, 2).cat.codes[2]",
        "frame.v.astype(str).str.len().sum() + pd.to_datetime(frame.g).dt.year[0]",
        "doubled(frame.copy())",
    ],
)
def test_pandas_on_constants(use):
    text = f"""
    frame = pd.DataFrame(dict(g=[0, 0, 1], v=[1.0, 2, 4]))
    def doubled(own):
        own["w"] = own.v * 2; own.loc[0, "w"] = 9
        return own.w.sum()
    def f(x): return x * ({use})
    def change(): frame.loc[1:, "v"] *= 7
    """
    agrees(text, ops.compile, pd=pd)
    for other in ("doubled(frame)", "frame.loc.__setitem__(0, 1)", "pd.Timestamp('now').second"):
        with pytest.raises(ops.OpsmithError):
            world(text.replace(use, other), ops.compile, pd=pd)["f"](np.ones(2))


@TENSORS
def test_results_keep_their_names(decorate):
    operator = decorate(lambda t: t.max(0))
    for needs_gradient in (False, False, True):
        found = operator(torch.tensor([[1.0, 5], [7, 2]], requires_grad=needs_gradient))
        assert (found.values.tolist(), found.indices.tolist()) == ([7, 5], [1, 0])


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_stock_modules(mode):
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    gru, norm, x = torch.nn.GRU(8, 4), torch.nn.BatchNorm1d(3), torch.randn(2, 3, 8)
    body = lambda x: gru(encoder(x))[0]
    with mode():
        assert_close(IN_TORCH(body)(x), body(x))
        with pytest.raises(ops.OpsmithError, match="writes to the captured `norm"):
            IN_TORCH(lambda x: norm(x))(x)


def test_a_vjp_cannot_hide_a_captured_parameter():
    w = torch.ones(2, requires_grad=True)
    operator = ops.compile(lambda x: x * w)
    operator.defvjp(lambda g, x: g)
    with pytest.raises(ops.OpsmithError, match="no gradient to a tensor that it captures"):
        operator(torch.ones(2))


def test_a_wrapper_keeps_its_mode_and_a_result_its_memory():
    target, x = torch.no_grad()(ops.jit(lambda x: x * 2)), torch.ones(3, requires_grad=True)
    ops.jit(lambda x: (x * target(x)).sum())(x).backward()
    assert x.grad.tolist() == [2, 2, 2]
    y = torch.arange(6.0, requires_grad=True).view(2, 3) * 1
    whole, part = ops.jit(lambda y: (y, y.T[1:, 0]))(y)
    part[0] = 9
    assert whole is y and y[0].tolist() == [0, 9, 2]


def test_a_registered_operator_reads_at_each_call():
    w = torch.ones(3)
    registered = ops.torch.register(ops.compile(lambda x: x * w, name="tests::weighted"))
    compiled = torch.compile(lambda x: registered(x) + 1, backend="aot_eager", fullgraph=True)
    for k in (1, 2):
        assert registered(torch.ones(3))[0] == compiled(torch.ones(3))[0] - 1 == k
        w += 1


@BOTH
def test_jax(decorate):
    def body(x):
        h = x * 2
        skip = h
        h *= 3
        return h + skip + state["w"] + state["v"] + jnp.arange(2)[0]

    state, x = {"w": jnp.zeros(2), "v": np.zeros(2, "f4")}, jnp.ones(2)
    operator = decorate(body)
    assert operator(x).tolist() == [8, 8]
    state["w"] += 1
    state["v"] += 1
    assert operator(x).tolist() == [10, 10]
    scaled = lambda w: decorate(lambda x: x * w)(x * 3).sum()
    assert jax.jit(jax.grad(scaled))(x).tolist() == [3, 3]


def test_paddle():
    layer, state, x = paddle.nn.Linear(2, 2), {"k": 2.0}, paddle.ones([1, 2])
    layer.weight.stop_gradient = layer.bias.stop_gradient = True
    body = lambda x: layer(x) * state["k"]
    operator = ops.compile(body, framework="paddle")
    for change in (lambda: layer.bias.set_value(x[0]), lambda: state.update(k=3.0), int):
        np.testing.assert_allclose(operator(x).numpy(), body(x).numpy(), rtol=1e-6)
        change()


def test_a_numba_helper_keeps_its_types():
    @pytest.importorskip("numba").njit
    def total(x):
        s = 0
        for v in x:
            s += v
        return s

    assert ops.jit(lambda x: total(x))(np.uint8([200, 100])) == 300


@pytest.mark.parametrize("decorate", [ops.compile, ops.jit])
def test_a_librarys_settings_are_read_at_each_call(decorate):
    def body(x):
        try:
            k = np.float64(1) / np.float64(0)
        except FloatingPointError:
            k = 5.0
        return (
            x * k,
            x * len(str(decimal.Decimal(1) / 3)),
            x * len(str(np.float64(0.1)) + repr(np.int8(1))),
        )

    function = decorate(body)
    for digits, legacy in ((5, False), (9, "1.25"), (5, False)):
        with (
            decimal.localcontext(prec=digits),
            np.printoptions(legacy=legacy),
            np.errstate(divide="raise" if digits == 5 else "ignore"),
        ):
            np.testing.assert_equal(function(np.ones(2)), body(np.ones(2)))


@pytest.mark.parametrize("decorate", [ops.compile, ops.jit])
def test_values_and_indices_come_in_pytorchs_own_tuple(decorate):
    for body in (lambda x: torch.max(x, 0), lambda x: x.min(1)):
        got, wanted = decorate(body)(torch.eye(3)), body(torch.eye(3))
        assert type(got) is type(wanted) and torch.equal(got.indices, wanted.indices)


def doubled_if_one(x, y):
    return x * y * (2 if x is y else 3)


def test_derivatives_see_that_two_arguments_are_one():
    operator = ops.compile(doubled_if_one)
    x, y = (torch.tensor([1.0, k], requires_grad=True) for k in (2.0, 5.0))
    for other in (x, y, x):
        got, wanted = (
            torch.autograd.grad(f(x, other).sum(), x) for f in (operator, doubled_if_one)
        )
        assert_close(got, wanted)
    for derivative in (jax.grad, jax.hessian):
        got, wanted = (
            derivative(lambda z, f=f: f(z, z).sum())(jnp.arange(3.0))
            for f in (operator, doubled_if_one)
        )
        np.testing.assert_array_equal(got, wanted)


def test_a_registered_operator_cannot_ask_whether_its_arguments_are_one():
    operator, x = ops.compile(doubled_if_one, name="identity::doubled"), torch.ones(2)
    with pytest.raises(ops.OpsmithError, match="whether `x` is `y` is not known"):
        ops.torch.register(operator)(x, x)


def test_attention_may_ask_since_its_numbers_do_not_depend_on_it():
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)
    tokens, x = ops.Tensor([3, 2, 8], "float32"), torch.linspace(-1, 1, 48).view(3, 2, 8)

    @ops.compile(name="identity::attend", framework="torch")
    def attend(q: tokens, k: tokens, v: tokens):
        return layer(q, k, v)[0]

    assert_close(ops.torch.register(attend)(x, x, x), layer(x, x, x)[0])
    plain = ops.compile(lambda q: layer(q, q, q)[0], name="identity::plain", framework="torch")
    for own in (x, x[:2]):
        assert_close(ops.torch.register(plain)(own), layer(own, own, own)[0])


@pytest.mark.parametrize("decorate", [ops.compile, ops.jit])
def test_the_options_of_pandas_are_read_at_each_call(decorate):
    def body(x):
        own = pd.Series([1 / 3])
        return x * len(str(own)) + len(f"{own}") * 100

    function = decorate(body)
    for digits in (2, 9, 2):
        with pd.option_context("display.precision", digits):
            np.testing.assert_equal(function(np.ones(2)), body(np.ones(2)))


@pytest.mark.parametrize("way", ["plain", "out", "list", "gradient", "vmap"])
def test_a_new_rank_may_capture_a_further_tensor(way):
    convert = np.asarray if way in ("plain", "out", "list") else torch.tensor
    weights = [convert(np.full(3, k + 2.0)) for k in range(3)]
    if way == "gradient":
        weights = [x.requires_grad_() for x in weights]
    scaled = ops.compile(lambda x: x * weights[x.ndim])
    for rank in (1, 2, 1):
        x = convert(np.ones((3,) * rank))
        calls = {
            "out": lambda x: scaled(x, out=np.empty_like(x)),
            "list": lambda x: scaled(x.tolist()),
            "vmap": lambda x: torch.vmap(scaled)(x[None])[0],
        }
        found = calls.get(way, scaled)(x)
        assert found.tolist() == (x * weights[rank]).tolist()
        if way == "gradient":
            assert torch.autograd.grad(found.sum(), weights[rank])[0].sum() == 3**rank
    assert len(engine_of(scaled).versions[0].captures.operands) == 2  # neither is compiled in


def test_a_first_call_may_be_under_a_transform():
    weight, x = torch.arange(3.0), torch.ones(3)
    for framework in (None, "torch"):
        scaled = ops.compile(
            lambda x: (x * weight * torch.ones(3).cumsum(0)).sum(), framework=framework
        )
        assert torch.func.grad(scaled)(x).tolist() == [0, 2, 6]
        assert scaled(x) == 8
    own = jnp.arange(3.0)
    scaled = ops.compile(lambda x: (x * own).sum())
    assert jax.jit(jax.grad(scaled))(jnp.ones(3)).tolist() == [0, 1, 2]
