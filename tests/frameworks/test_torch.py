from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, cli, refused, run, run_python
from torch.testing import assert_close

import opsmith as ops
import opsmith.torch


@ops.ufunc(name="tests::swiglu")
def swiglu(x, gate, *, beta=1.0):
    return x * gate * torch.sigmoid(beta * gate)


@ops.compile(name="tests::dense", static="axis")
def dense(x, w, b=None, *, axis=-1):
    y = F.gelu(x @ w) if b is None else F.gelu(x @ w + b)
    return y.softmax(axis), y.sum(dim=0, keepdim=True)


@ops.ufunc(name="tests::step", mutates=("p", "m"))
def step(p, g, m, *, lr):
    return p - lr * (m + g), m + g


def plain(x, gate, beta=1.0):
    return x * gate * torch.sigmoid(beta * gate)


def randn(*shape, grad=False):
    return torch.randn(
        shape, generator=torch.Generator().manual_seed(sum(shape)), requires_grad=grad
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    x = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype))
    picked = ops.where(torch.tensor([True, False, True]), x.T, x[:, 0])
    assert picked.dtype == x.dtype and picked[1].tolist() == x[[0, 1, 2], [1, 0, 1]].tolist()


def test_promotion_layouts_and_threads():
    whole, x = torch.tensor([1, 2], dtype=torch.int32), randn(300, 400)
    for a, b in (
        (whole, 0.5),
        (whole, whole.half()),
        (x, torch.tensor(2.0).double()),
        (whole, np.float64(2)),
    ):
        assert_close(ops.multiply(a, b), a * b)
    assert ops.multiply(whole.numpy(), 0.5).dtype == np.float64
    assert_close(swiglu(x.T, x.T), plain(x.T, x.T), check_stride=True)
    assert_close(ops.sum(x, axis=0), x.sum(0), rtol=1e-4, atol=1e-4)
    assert_close(ops.aten.add(x[:0], x[0]), x[:0])
    z = torch.complex(x[0], x[1]).conj()
    assert_close(ops.add(z, z.imag), z + z.imag)
    assert len(dense.explain(x, x.T).kernels) > 1


def test_writing():
    x, out = randn(5), torch.empty(0)
    assert swiglu(x, x, out=out) is out and out.shape == (5,)
    version, wanted = out._version, plain(out, x)
    assert swiglu.inplace(out, x) is out and out._version > version
    assert_close(out, wanted)
    y = torch.arange(1.0, 6)
    ops.multiply(y[:-1], 10, out=y[1:])
    assert y.tolist() == [1, 10, 20, 30, 40] and y._version == 1

    leaf = randn(5, grad=True)
    refused(RuntimeError, "leaf", lambda: swiglu.inplace(leaf[:2], x[:2]))
    refused(RuntimeError, "no gradient", lambda: swiglu(leaf, x, out=out))
    ours = torch.autograd.grad(swiglu.inplace(leaf * 2, leaf).sum(), leaf)
    assert_close(ours, torch.autograd.grad(plain(leaf * 2, leaf).sum(), leaf))
    saved = leaf.exp()
    with torch.no_grad():
        step(saved, x, out, lr=0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        saved.sum().backward()


def test_refusals():
    x = randn(2, 2)
    refused(TypeError, "dense", lambda: swiglu(x.to_sparse(), x))
    refused(TypeError, "different devices", lambda: swiglu(x, x.to("meta")))
    refused(TypeError, "cannot mix torch and numpy", lambda: swiglu(x, x.numpy()))
    refused(TypeError, "must be one too", lambda: swiglu(x, x, out=x.numpy()))
    refused(ValueError, "broadcast", lambda: swiglu(x, randn(3)))
    assert swiglu(x.to("meta"), x.to("meta")).is_meta


def test_function_transforms():
    x, gate = randn(3, 4), randn(4)
    assert_close(torch.vmap(swiglu, (1, None))(x, gate[:3]), plain(x.T, gate[:3]))
    grads = (
        torch.vmap(torch.func.grad(lambda x, f=f: f(x, gate).sum()))(x) for f in (swiglu, plain)
    )
    assert_close(*grads)


@pytest.fixture(scope="module")
def registered():
    for operator in (swiglu, dense, step):
        opsmith.torch.register(operator)
    return torch.ops.tests


@pytest.mark.parametrize("variant", range(7))
def test_opcheck(registered, variant):
    x, gate, w = randn(3, 4, grad=True), randn(4, grad=True), randn(4, 5, grad=True)
    a, b = randn(3, 4), randn(4, 3).T
    torch.library.opcheck(
        *[
            (
                registered.swiglu.default,
                (x.T.contiguous().T.detach().requires_grad_(), gate),
                {"beta": 2.0},
            ),
            (registered.swiglu_.default, (a, b)),
            (registered.swiglu.out, (a, b), {"out": a.clone()}),
            (registered.dense.default, (x, w), {"axis": 0}),
            (registered.dense.out, (a, b.T), {"out0": randn(3, 3), "out1": randn(1, 3)}),
            (registered.step.default, (a, b, a.clone()), {"lr": 0.5}),
            (registered.step_functional.default, (x, b, a), {"lr": 2}),
        ][variant]
    )


@pytest.mark.parametrize("backend", ["aot_eager", "opsmith"])
def test_compile_and_export_over_registered_operators(registered, backend):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            y = registered.swiglu_(swiglu(x, x, beta=2.0), x)
            return registered.dense(y, w)[0] + torch.vmap(registered.swiglu)(x, x).sum()

    compiled = torch.compile(Model(), backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 6):
        inputs = randn(rows, 4, grad=True), randn(4, 5, grad=True)
        ours, wanted = compiled(*inputs), Model()(*inputs)
        assert_close(ours, wanted)
        assert_close(*(torch.autograd.grad(y[0, 0], inputs) for y in (ours, wanted)))
    shapes = ({0: torch.export.Dim("n")}, None)
    exported = torch.export.export(Model(), (randn(3, 4), randn(4, 5)), dynamic_shapes=shapes)
    assert "tests.swiglu.default" in str(exported.graph)
    assert_close(exported.module()(*inputs), wanted)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True)
        self.conv = torch.nn.Conv1d(16, 16, 1)

    def forward(self, x):
        y = self.conv(self.layer(x).transpose(1, 2)).transpose(1, 2)
        a, b = (y * x.shape[1] + torch.arange(x.shape[1])[:, None]).chunk(2, -1)
        return torch.cat([F.silu(a) * b, F.log_softmax(a, 1)], -1).sort().values


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("training", [False, True])
def test_the_backend(training):
    model = Block().train(training)
    compiled = torch.compile(model, backend="opsmith", dynamic=True)
    for shape in ((2, 5, 16), (3, 7, 16)):
        results = []
        for forward in (compiled, model):
            torch.manual_seed(1)
            with torch.set_grad_enabled(training):
                y = forward(randn(*shape))
            grads = (
                torch.autograd.grad(y.square().mean(), list(model.parameters())) if training else ()
            )
            results.append((y, *grads))
        assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_backend_reports():
    def model(x):
        return torch.linalg.inv(F.relu(x @ x + 1)).exp() + torch.rand_like(x)

    report = opsmith.torch.explain(model, randn(4, 4))
    assert report.fused == [
        ["aten.mm.default", "aten.add.Tensor", "aten.relu.default"],
        ["aten.exp.default", "aten.add.Tensor"],
    ]
    assert "aten.linalg_inv_ex.default" in report.left and report.backward is None
    assert "aten.rand_like.default: it draws from PyTorch's generator" in str(report)
    report = opsmith.torch.explain(
        lambda x: torch.special.airy_ai(x.detach()) * x.sin(), randn(4, 4, grad=True)
    )
    assert report.reasons == {"aten.special_airy_ai.default": "opsmith has no such operator"}
    assert "aten.cos.default" in report.backward.fused[-1] and "backward pass" in str(report)


def test_a_body_written_in_torch():
    weight = randn(6, 4)
    N = ops.DimVar("N", max=9)

    def body(x: ops.Tensor([N, 4], "float32"), mask, *, scale=2.0):
        y = F.linear(x, weight).view(x.size(0), 2, -1).transpose(1, 2).var(-1)
        y = y.masked_fill(mask, 0).mul_(scale)
        return (y.tril() if x.shape[0] > 3 else y) + F.mish(x).amax()

    compiled = ops.compile(body, framework="torch")
    for rows in (3, 2, 1, 5):
        x, mask = randn(rows, 4, grad=rows == 5), torch.tensor([True, False, False])
        assert_close(compiled(x, mask, scale=3.0), body(x, mask, scale=3.0))
    assert_close(*(torch.autograd.grad(f(x, mask).sum(), x) for f in (compiled, body)))
    assert isinstance(compiled(x.detach().numpy(), mask.numpy()), np.ndarray)
    refused(ValueError, "at most 9", lambda: compiled(randn(10, 4), mask))
    refused(
        TypeError,
        "aten.special_airy_ai",
        lambda: ops.compile(lambda x: torch.special.airy_ai(x), framework="torch")(x),
    )


MODEL = """\
import opsmith as ops

@ops.ufunc(name="built::gated")
def gated(x, gate, *, beta=1.0):
    return x * ops.sigmoid(beta * gate)

@ops.compile(name="built::total")
def total(x, bias=None, *, axis=(0,), mode="sum"):
    return (x if bias is None else x + bias).sum(axis), x.max()

if __name__ == "__main__":
    import torch
    x = torch.ones(2, 3, requires_grad=True)
    torch.tanh(gated(x, x)).sum().backward()
    with torch.no_grad():
        total(x, x), total(x), gated.inplace(x.clone(), x), torch.softmax(x, 1).add(x, alpha=2)
"""


@pytest.mark.slow
def test_tracing_and_building_for_torch(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    cli("trace", "-o", "s.yaml", "model.py", cwd=tmp_path)
    selection = ops.Selection.load(tmp_path / "s.yaml")
    training = {n for n in selection.operators if selection.is_operator_selected_for_training(n)}
    assert {"built::gated", "aten::tanh_backward"} <= training and "built::total" not in training
    assert selection.et_kernel_metadata["aten::tanh"] == ("v1/6;0,1",)
    ops.Selection.from_names(["aten::mean.dim"], training=False).save(tmp_path / "bare.yaml")
    options = ("--select", "s.yaml", "--torch", "--allow-missing", "--target", "native")
    options += ("--select", "bare.yaml", "--dtypes", "float32")
    cli("build", "model.py", *options, "--name", "m", "-o", "dist", cwd=tmp_path)
    library = tmp_path / "dist/libm.so"
    assert "torch" not in run("readelf", "-d", library) and "built::total_backward" not in ops.load(
        library.parent
    )
    script = f"""
        import torch
        from torch.testing import assert_close
        torch.ops.load_library({str(library)!r})
        built, x = torch.ops.built, torch.randn(300, 400)
        assert_close(built.gated(x.T, x[:, 0], beta=2), x.T * (2 * x[:, 0]).sigmoid())
        assert_close(built.gated_backward(x, x, x)[0], x * x.sigmoid())
        assert_close(built.total(x, x)[0], 2 * built.total(x)[0])
        assert_close(torch.ops.m._softmax(x, 1, False), x.softmax(1))
        assert_close(torch.ops.m.add(x, x, alpha=2), 3 * x)
        y = x.clone()
        assert built.gated_(y, x) is y and torch.equal(y, built.gated(x, x))
        a, b = torch.randn(5, 4, requires_grad=True), torch.randn(4, requires_grad=True)
        losses = built.gated(a, b, beta=2).square().sum(), (a * (2 * b).sigmoid()).square().sum()
        assert_close(*(torch.autograd.grad(loss, (a, b)) for loss in losses))
        assert y._version == 1 and torch.ops.m.mean(x.to("meta"), [0]).shape == (400,)

        class Model(torch.nn.Module):
            def forward(self, x):
                return built.total(built.gated(x, x[0]), x)

        rows = [{{0: torch.export.Dim("rows")}}]
        exported = torch.export.export(Model(), (x,), dynamic_shapes=rows).module()
        assert_close(exported(x[:7]), Model()(x[:7]))
        for call in (lambda: built.total(a)[0].sum().backward(), lambda: built.gated_(a * 1, a)):
            try:
                call()
            except RuntimeError as error:
                print(error)
        try:
            built.gated(x.double(), x)
        except RuntimeError as error:
            print(error)
    """
    untrained, writes, dtype = run_python(script).splitlines()[:3]
    assert "gradient was not built" in untrained and "functional variant" in writes
    assert "not built for (x=float64" in dtype


def test_forward_mode():
    def body(x, y, *, k=2.0):
        return torch.where(x > 0, x.sqrt() * y, y * y * k), x > y

    x, y, t = torch.randn(3, 4), torch.randn(4), torch.randn(3, 4)

    def uses(f):
        with torch.autograd.forward_ad.dual_level():
            dual = f(torch.autograd.forward_ad.make_dual(x, t), y)[0]
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        pushed = torch.func.jvp(lambda x, y: f(x, y, k=3.0)[0], (x, y), (t, t[0]))
        return tangent, pushed, torch.func.hessian(lambda y: f(x.abs() + y * y, y)[0].sum())(y)

    wanted = uses(body)
    torch.testing.assert_close(uses(ops.ufunc(body)), wanted)
    torch.testing.assert_close(uses(ops.compile(body)), wanted)


def test_registering_leaves_other_graphs_in_the_disk_cache():
    from torch._functorch import config
    from torch._functorch._aot_autograd import autograd_cache

    registered = opsmith.torch.register(ops.ufunc(lambda x: x * x, name="uncached::square"))
    assert config.enable_autograd_cache
    for target, is_ours in (
        (torch.ops.aten.sin, False),
        (registered, True),
        (registered.default, True),
    ):
        graph = torch.fx.Graph()
        graph.output(graph.call_function(target, (graph.placeholder("x"),)))
        with pytest.raises(autograd_cache.BypassAOTAutogradCache) if is_ours else nullcontext():
            autograd_cache.check_cacheable(torch.fx.GraphModule({}, graph))


@pytest.mark.slow
def test_the_training_example():
    assert "match" in run_python(
        "import runpy; runpy.run_path('examples/train.py', run_name='__main__')"
    )


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("backend", ["opsmith", "inductor"])
def test_registered_operators_on_related_tensors_with_keywords_and_any_size(backend):
    gate = ops.ufunc(lambda a, b, *, k=1.0: a * ops.sigmoid(b * k), name=f"with_{backend}::gate")
    registered = opsmith.torch.register(gate)

    def loss(a):
        return registered(*a.chunk(2, -1)).sum() + (registered(a, a, k=2.0) * a).sum()

    compiled = torch.compile(loss, backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 5):
        a = torch.randn(rows, 4, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(a), a) for f in (compiled, loss)))


@pytest.mark.parametrize(
    "call", [lambda m, x: m.std(x * 0), lambda m, x: m.max(x, 1)[0], lambda m, x: m.min(x, 0)[0]]
)
def test_gradients_at_ties(call):
    x = torch.tensor([[0.0, 1, -2, 1], [0, 3, 3, 1]], requires_grad=True)
    found = (torch.autograd.grad(call(m, x).sum(), x) for m in (ops.aten, torch))
    torch.testing.assert_close(*found)


def test_methods_that_numpy_and_pytorch_share():
    def body(x):
        return x.transpose(0, 2).flatten(1).var(1, unbiased=True)

    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(ops.compile(body)(x), body(x))
    swapped = ops.compile(lambda x: x.transpose(0, 1))
    assert swapped(x[0]).shape == (4, 3) and swapped(x[0].numpy()).shape == (3, 4)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_operators_that_are_not_registered_run_inside_torch_compile():
    scale = torch.ones(3)
    scaled, doubled = ops.compile(lambda x: x * scale), ops.ufunc(lambda x: 2 * x)
    summed = ops.jit(lambda x: x + x.sum())

    def model(x):
        return summed(ops.softmax(doubled(scaled(x.sin()))).cos())

    compiled = torch.compile(model, backend="eager")
    for needs_gradient in (False, True):
        x = torch.tensor([1.0, 2.0, 4.0], requires_grad=needs_gradient)
        y = torch.softmax(2 * x.sin() * scale, -1).cos()
        assert_close(compiled(x), y + y.sum())
        scale += 1


@pytest.mark.parametrize("decorate", [ops.compile, ops.jit])
def test_a_numpy_buffer_may_be_refilled_before_the_backward_pass(decorate):
    weight, buffer = torch.ones(2, requires_grad=True), np.zeros(2, "f4")
    loss_of, losses = decorate(lambda x: (weight * (x / 2)).sum()), []
    for value in (2, 4, 6):
        buffer[:] = value
        losses.append(loss_of(torch.from_numpy(buffer)))
    sum(losses).backward()
    assert weight.grad.tolist() == [6, 6]
