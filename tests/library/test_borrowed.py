"""The operators that `ops.aten` borrows from PyTorch, through each way in."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import refused, run_python, seeds
from torch.testing import assert_close
from torch.utils import _pytree as trees

import opsmith as ops
from opsmith.build.aten_forms import _borrowed
from opsmith.cli.build import build

pytestmark = pytest.mark.filterwarnings("ignore")
aten, IS_SWEEP = torch.ops.aten, len(seeds(1)) > 1


def agrees(library, name, *args, **kwargs):
    """Ours takes NumPy's arrays."""
    operator, _, overload = name.partition(".")
    wanted = getattr(getattr(aten, operator), overload or "default")(*args, **kwargs)
    args = trees.tree_map_only(torch.Tensor, lambda x: x.numpy(), args)
    args = trees.tree_map_only(torch.dtype, lambda x: np.dtype(str(x)[6:]), args)
    got = library[f"aten::{operator}.{overload or 'default'}"](*args, **kwargs)
    for own, theirs in zip(trees.tree_leaves(got), trees.tree_leaves(wanted), strict=True):
        np.testing.assert_allclose(own, theirs, 1e-4, 1e-4, err_msg=name, strict=True)


def test_direct_calls():
    x, at = torch.randn(3, 4), torch.tensor([3, 1, 1, 2])
    for slope in (0.2, 3):
        agrees(ops.aten, "leaky_relu_backward", x.cos(), x, slope, False)
    agrees(ops.aten, "mse_loss", x, x.cos())
    agrees(ops.aten, "_unique2", at, True, True, True)
    assert_close(ops.aten.repeat_interleave(x, 2, 1), x.repeat_interleave(2, 1))
    y = x.numpy().copy()
    ops.aten.movedim(y, 0, 1)[1] = 0
    assert ops.aten.mish_(y) is y and not y[:, 1].any()
    assert pickle.loads(pickle.dumps(ops.aten.mish.out)) is ops.aten.mish.out
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (ops.aten.selu, F.selu)))
    refused(TypeError, "not supported: aten._linalg_det", lambda: ops.aten.linalg_det(y[:, :3]))
    refused(ValueError, "only of PyTorch's", lambda: ops.aten.view_as_real(y + 1j))
    refused(AttributeError, "no operator mishh", lambda: ops.aten.mishh)


def test_without_pytorch_they_are_missing():
    script = "import sys; sys.modules['torch'] = None; print(hasattr(ops.aten, 'mish'))"
    assert run_python(script) == "False\n"


def calls(shape):
    """Of each operator that has a form, and a few others."""
    x, y, last = torch.randn(shape), torch.rand(shape), len(shape) - 1
    rows, classes = torch.randn(shape[0], 4), torch.randint(4, shape[:1])
    z, image = torch.complex(x, y), torch.randn(2, 4, 5, 4 + shape[0])
    yield "max_pool2d", image, [3, 2], [2, 1], [1, 0]
    yield "leaky_relu_backward", y, x, 0.3, False
    yield "_fft_r2c", x, [last], 1, True
    yield "_log_softmax_backward_data", y, x, 0, torch.float32
    for reduction in (0, 1, 2):
        yield "mse_loss", x, y, reduction
    if not IS_SWEEP:
        return
    for reduction in (0, 1, 2):
        g, total = y if reduction == 0 else y.sum(), torch.tensor(3.0)
        for name in ("l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "kl_div"):
            yield name, x, y, reduction
        yield "binary_cross_entropy", x.sigmoid(), y, y, reduction
        yield "binary_cross_entropy_with_logits", x, y, None, y, reduction
        yield "binary_cross_entropy_backward", g, x.sigmoid(), y, None, reduction
        yield "mse_loss_backward", g, x, y, reduction
        for name in ("nll_loss", "nll_loss_nd", "nll_loss_forward", "cross_entropy_loss"):
            yield name, rows, classes, torch.rand(4), reduction, 1
        g = total if reduction else rows[:, 0]
        yield "nll_loss_backward", g, rows, classes, None, reduction, 1, total
    yield "_softmax_backward_data", y, x, last, torch.float32
    yield from (("std_mean.dim", x, [0], False), ("std_mean.correction", torch.stack([x, y]), [0]))
    yield from ((name, x, [0]) for name in ("nansum", "nanmean", "count_nonzero.dim_IntList"))
    yield from ((name, x, last) for name in ("cummax", "cummin", "argsort"))
    yield from (("aminmax", x), ("linalg_vector_norm", x, 2, [0]), ("one_hot", classes, 4))
    yield from ((name, rows[:, 0], rows[:, 1]) for name in ("dot", "vdot", "outer"))
    yield from (("mv", rows, rows[0]), ("addmv", rows[:, 0], rows, rows[0]))
    yield "baddbmm", rows[:1, :1], image[0], image[1].mT
    yield "prelu", image, rows[0]
    yield "_fft_c2r", z, [0], 2, 2 * shape[0] - 1
    yield "_fft_c2c", z, [last, 0][: len(shape)], 0, False
    yield "_fft_r2c", x, [last, 0][: len(shape)], 2, True


@pytest.mark.slow
def test_bare_names(tmp_path):
    names = {name for name, *_ in calls((2, 3))}
    assert not IS_SWEEP or names >= {name for own, _ in _borrowed() for name in own.split()}
    entries = "".join(f"- op: {name}\n  kernels: []\n" for name in names)
    (tmp_path / "functions.yaml").write_text(entries)
    dtypes = "float32" + ",complex64,int64" * IS_SWEEP
    build(tmp_path / "dist", select=[tmp_path / "functions.yaml"], target="native", dtypes=dtypes)
    built = ops.load(tmp_path / "dist")
    for shape in ((1,), (5,), (2, 1, 3), (7, 2, 2, 18)):
        for call in calls(shape):
            agrees(built, *call)


@pytest.mark.slow
def test_a_recorded_backward_pass_builds(tmp_path):
    x = torch.randn(3, 4, requires_grad=True)
    with ops.record() as recording:
        F.huber_loss(F.leaky_relu(x, 0.2), x.detach().cos(), delta=0.5).backward()
    recording.selection.save(tmp_path / "s.yaml")
    build(tmp_path / "dist", select=[tmp_path / "s.yaml"], target="native")
    built, y = ops.load(tmp_path / "dist"), torch.randn(5, 2)
    agrees(built, "leaky_relu_backward", y, y.cos(), 0.7, False)
    agrees(built, "huber_loss_backward", y.sum(), y, y.cos(), 1, 0.5)


class Model(torch.nn.Module):
    def forward(self, x):
        spectrum = torch.fft.rfft(x).abs().cummax(1).values
        counts = torch.bucketize(x, torch.arange(-1.0, 2)).median(1).values
        return spectrum.kthvalue(2, 1).values + counts + x.erfinv().nan_to_num().sum(1)


@pytest.mark.slow
def test_an_exported_model_and_the_backend(tmp_path):
    sizes = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(Model(), (torch.randn(3, 12),), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "model.pt2")
    build(tmp_path / "dist", [tmp_path / "model.pt2"], target="native")
    x = torch.randn(5, 12)
    np.testing.assert_allclose(ops.load(tmp_path / "dist").forward(x), Model()(x), 1e-4, 1e-4)
    assert_close(torch.compile(Model(), backend="opsmith")(x), Model()(x), rtol=1e-4, atol=1e-4)
