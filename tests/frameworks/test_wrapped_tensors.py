"""Tensors whose memory is not their values, through each way to call an operator."""

import pytest
import torch
from support import cli, refused
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import opsmith as ops
from opsmith import _core
from opsmith.frameworks.torch import dispatch_keys


def body(x):
    return x * x + 1


UFUNC = ops.ufunc(body)
CALLS = {
    "ufunc": UFUNC,
    "compile": ops.compile(body),
    "jit": ops.jit(body),
    "registered": ops.torch.register(ops.ufunc(body, name="wrapped::body")),
    "aten": lambda x: ops.aten.add(ops.aten.mul(x, x), 1),
}


def summed(f):
    return lambda x: f(x).sum()


def after_a_write_to_its_base(f, x):
    def run(x):
        x = x.clone()
        view = x[1:]
        x.add_(1)
        return f(view)

    return func.functionalize(run)(x)


def escaped(f, x):
    kept = []
    func.functionalize(lambda x: kept.append(x * 2))(x)
    return torch._from_functional_tensor(f(kept[0]))


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent


def fake(f, x):
    with FakeTensorMode() as mode:
        return list(f(mode.from_tensor(x)).shape)


class Passing(torch.Tensor):
    """A subclass that has its values, and passes each call on."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return super().__torch_dispatch__(operator, types, args, kwargs or {})


WRAPPED = {
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "without views": lambda f, x: func.functionalize(f, remove="mutations_and_views")(x),
    "a stale view": after_a_write_to_its_base,
    "functional subclass": lambda f, x: dispatch_functionalize(f, FunctionalTensorMode())(x),
    "traced": lambda f, x: make_fx(func.functionalize(f))(x * 0)(x),
    "vmap": lambda f, x: func.vmap(f)(x),
    "older vmap": lambda f, x: torch._vmap_internals._vmap(f)(x),
    "grad": lambda f, x: func.grad(summed(f))(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x,)),
    "hessian": lambda f, x: func.hessian(summed(f))(x),
    "functionalized grad": lambda f, x: func.functionalize(func.grad(summed(f)))(x),
    "grad of functionalized": lambda f, x: func.grad(func.functionalize(summed(f)))(x),
    "functionalized vmap": lambda f, x: func.functionalize(func.vmap(f))(x),
    "vmap of functionalized": lambda f, x: func.vmap(func.functionalize(f))(x),
    "escaped from functionalize": escaped,
    "dual": dual,
    "fake": fake,
    "meta": lambda f, x: list(f(x.to("meta")).shape),
    "wrapper subclass": lambda f, x: f(TwoTensor(x, x * 2)).b,
}
READABLE = {
    "zero": lambda f, x: f(torch._efficientzerotensor(x.shape)),
    "negated": lambda f, x: f(torch._neg_view(x)),
    "copy on write": lambda f, x: f(torch._lazy_clone(x)),
}


def outcome(case, function):
    """On a view, since the address of a wrapper's is not even null."""
    return case(lambda x: function(x[1:]), torch.arange(6.0).reshape(3, 2))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", WRAPPED | READABLE)
def test_each_call_gives_what_eager_code_does(name):
    case = (WRAPPED | READABLE)[name]
    for call in CALLS.values():
        call(torch.ones(2, 2))  # so that the native core has code for it
        torch.testing.assert_close(outcome(case, call), outcome(case, body), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["functionalize", "a stale view", "traced", "vmap", "dual"])
def test_writes(name):
    def in_place(x):
        UFUNC.inplace((y := x.clone())[...])
        return y

    torch.testing.assert_close(outcome(WRAPPED[name], in_place), outcome(WRAPPED[name], body))


def test_a_subclass_that_passes_calls_on():
    x = torch.Tensor._make_subclass(Passing, torch.arange(3.0))
    assert UFUNC(x).tolist() == [1, 2, 5]


def test_other_functions_are_still_not_functionalized():
    class Own(torch.autograd.Function):
        forward, setup_context = staticmethod(lambda x: -x), staticmethod(lambda *_: None)

    UFUNC(torch.ones(2))
    with pytest.raises(RuntimeError, match="NYI"):
        func.functionalize(Own.apply)(torch.ones(2))


def test_a_captured_wrapper_is_passed_in():
    def capture(view):
        return ops.compile(lambda x: x * view)(view)

    wrap = WRAPPED["functionalize"]
    torch.testing.assert_close(outcome(wrap, capture), outcome(wrap, lambda view: view * view))
    frozen = lambda view: ops.compile(lambda x: x * len(view.tolist()))(view)
    refused(TypeError, "wrapped by|tolist", lambda: outcome(wrap, frozen))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_built_library_reads_values_or_refuses(tmp_path):
    source = "import opsmith as ops\nf = ops.ufunc(lambda x: x * x + 1, name='f', dtypes='f4')"
    (tmp_path / "ops.py").write_text(source)
    cli("build", "ops.py", "--target", "native", "-o", "dist", cwd=tmp_path)
    library = ops.load(tmp_path / "dist")

    def built(x):
        return torch.from_numpy(library.f(x))

    for name in ("zero", "negated", "copy on write"):
        torch.testing.assert_close(outcome(READABLE[name], built), outcome(READABLE[name], body))
    for case in WRAPPED.values():
        with pytest.raises(ops.OpsmithError, match=r"wrapped by|no gradient"):
            outcome(case, built)


def test_the_core_reads_the_keys_that_pytorch_reports():
    UFUNC(x := torch.ones(2))
    with torch.inference_mode():
        inferred = torch.ones(2)
    others = x.to("meta"), x.to_sparse(), torch._to_functional_tensor(x), torch._neg_view(x)
    for tensor in (x, inferred, torch.nn.Parameter(x), *others):
        keys = _core.dispatch_keys(tensor)
        assert keys == torch._C._dispatch_keys(tensor).raw_repr()
        assert bool(keys & ~dispatch_keys.PLAIN) == any(tensor is other for other in others)
