"""Each decomposition that we use gives what eager PyTorch's kernel gives."""

import contextlib
import os
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from special_points import INFINITE, OPERATORS, calls, differentiated
from support import as_array, interpreted, interpreted_gradients, refused, seeds
from torch.testing import assert_close
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import TorchDispatchMode

import opsmith as ops
from opsmith.cli.build import build
from opsmith.frameworks.torch import decompositions, resizes
from opsmith.frameworks.torch.importer import name_of
from opsmith.library.aten.resampling import as_fraction

pytestmark = pytest.mark.filterwarnings("ignore")
aten, IS_SWEEP = torch.ops.aten, "SWEEP" in os.environ
T = ops.compile(framework="torch")
# These need a trace of ours, or leave their elements unset. test_functional.py has the first.
UNCOMPARED = ("ctc_loss", "new_empty_strided")
RULES = {
    x: rule
    for x, rule in decompositions.rules().items()
    if x not in resizes.RULES and name_of(x) not in UNCOMPARED
}
# No CPU has a kernel for these.
ONLY_ON_GPUS = ("cudnn_", "miopen_", "_fused_rms_norm_backward", "baddbmm.dtype")
TIED = ("kthvalue", "mode", "nanmedian")  # the index of any equal element will do
# Samples that reach rules of other names.
INDIRECT = """cdist linalg.cross logsigmoid prelu softmax log_softmax nll_loss cross_entropy
    unique histogramdd bilinear embedding relu narrow pad multilabel_margin_loss
    native_dropout_backward _segment_reduce""".split()


class Comparing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.met, self.differences = set(), []

    def compare(self, func, *args, **kwargs):
        """A rule raises if the kernel does."""
        self.met.add(func)
        try:
            wanted = func(*args, **kwargs)
        except (RuntimeError, IndexError):
            with contextlib.suppress(RuntimeError, IndexError):
                RULES[func](*args, **kwargs)
                self.differences.append(f"{func} raises nothing")
            raise
        try:
            if (got := RULES[func](*args, **kwargs)) is not NotImplemented:
                if name_of(func) in TIED and isinstance(got, tuple):
                    got = got[0], wanted[1]
                if name_of(func) == "polygamma":  # at a pole, PyTorch's rounding gives a number
                    got = torch.where((got == torch.inf) & (wanted > 1e14), wanted, got)
                pairs = zip(trees.tree_leaves(got), trees.tree_leaves(wanted), strict=True)
                for own, theirs in (pair for pair in pairs if pair[1] is not None):
                    assert_close(own, theirs, equal_nan=True)
        except (AssertionError, RuntimeError) as error:
            self.differences.append(f"{func}: {error}")
        return wanted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (partial(self.compare, func) if func in RULES else func)(*args, **(kwargs or {}))


def unsampled():
    """Calls of the operators that PyTorch's own samples never reach."""
    x, row, at = torch.randn(2, 3).double(), torch.rand(3).double(), torch.tensor([1, 0])
    yield aten._fused_rms_norm.default, x, [3], row, 1e-5
    yield aten._batch_norm_no_update.default, x, row, row, row, row, 0.1, 1e-5
    yield aten._weight_norm_interface.default, x, x[:, :1].contiguous()
    yield aten._embedding_bag_forward_only.default, x, at, at.flip(0), False, 1
    for aligned in (False, True):
        yield aten.affine_grid_generator.default, x[None], [1, 1, 3, 4], aligned
        yield aten.hann_window.periodic, 6, aligned
    yield from ((aten.hann_window.default, 6), (aten.eye.default, 3), (aten.eye.m, 2, 3))
    yield from ((target, -1, 2.5, 7) for target in (aten.linspace.default, aten.logspace.default))
    yield from ((aten.isin.Tensor_Scalar, at, 1), (aten.isin.Scalar_Tensor, 2, at))
    yield from ((aten.norm.Scalar, x, 3), (aten.norm.ScalarOpt_dim, x, 0.5, [0], True))
    yield aten._euclidean_dist.default, x, x * 2 + 1
    yield aten._safe_softmax.default, x.index_fill(0, at[:1], -torch.inf), 1
    statistics = row, row, x.mean(0), x.var(0, correction=0).rsqrt()
    yield aten.batch_norm_backward.default, x.cos(), x, row, *statistics, True, 0, [True] * 3, at
    yield aten._reshape_alias.default, x, [3, 2], [2, 1]
    yield aten.resize_as.default, x, x.T.contiguous()
    yield aten._unsafe_index.Tensor, x, [None, at]
    yield aten._unsafe_index_put.default, x, [at], row
    yield aten.unsafe_split_with_sizes.default, x, [1, 2], 1
    for number in (0, 2):
        yield from ((aten.xlogy.Scalar_Other, x, number), (aten.xlogy.Scalar_Self, number, x))
        yield aten.special_xlog1py.other_scalar, x, number
        yield aten.special_xlog1py.self_scalar, number, x
    yield from ((aten.bucketize.Scalar, 0.5, row.sort()[0]), (aten.one_hot.default, at))
    yield from ((aten.rrelu.default, x), (aten.cov.default, x), (aten.corrcoef.default, x))
    yield aten._addmm_activation.default, row, x, x.T @ x
    yield aten.rrelu_with_noise_backward.default, x, x.cos() - 0.5, x, 0.1, 0.3, False, False
    yield aten._batch_norm_with_update_functional.default, x, row, row, row, row, 0.1, 1e-5
    yield aten.embedding_renorm.default, x, at[:1], 0.1, 2.0
    yield aten._histogramdd_from_bin_cts.default, x, [2, 1, 2]
    yield from ((aten._histogramdd_bin_edges.default, x, [2, 1, 2]), (aten.histogram.bin_ct, x, 3))
    yield aten._unique2.default, x.round(), True, True, True
    for aligned, size in ((False, [3, 11]), (True, [4, 2])):
        yield aten._upsample_bicubic2d_aa.default, torch.randn(1, 2, 9, 7).double(), size, aligned
    for shift in (aten.__lshift__, aten.__rshift__):
        yield from ((shift.Tensor, at - 7, at), (shift.Scalar, at - 7, 2))


@pytest.mark.slow
def test_every_rule():
    names = {name_of(x).removeprefix("special_").removesuffix("_backward") for x in RULES}
    names |= {"linalg.vector_norm", "batch_norm", *INDIRECT}
    mode, x = Comparing(), torch.randn(2, 3)
    for info in OPERATORS:
        if not {info.name, info.name.rpartition(".")[2]} & names:
            continue
        for dtype in (torch.float64, torch.int64):
            for call in calls(info, 40 if IS_SWEEP else 4, dtype):
                # logit's kernels disagree with each other on the sign of the pole at -0.0.
                left_out = (*INFINITE, *("knees", "equal") * (info.name == "logit"))
                points = [x for x in call.points() if x not in left_out] if IS_SWEEP else ["ties"]
                for tensors in (call.tensors, *map(call.at, points * dtype.is_floating_point)):
                    with mode:
                        differentiated(call.body, tensors)
                assert not mode.differences, call.name
    for target, *args in unsampled():
        mode.compare(target, *args)
    mode.compare(aten.norm.ScalarOpt_dtype, x, 3, dtype=torch.float64)
    mode.compare(aten.norm.ScalarOpt_dim_dtype, x, 1, [1], True, dtype=torch.float64)
    assert not mode.differences
    assert not [x for x in RULES.keys() - mode.met if not str(x)[5:].startswith(ONLY_ON_GPUS)]


def agrees(decorate, body, x):
    operator, wanted = decorate(body), body(x)
    np.testing.assert_allclose(interpreted(operator, x), as_array(wanted), 1e-4, 1e-4, strict=True)
    if x.requires_grad:
        seed = torch.rand_like(wanted)
        (got,) = interpreted_gradients(operator, [x], [seed])
        np.testing.assert_allclose(got, torch.autograd.grad(wanted, x, seed)[0], 1e-4, 1e-4)


MODES = [(mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)]
MODES += [("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2)]
FACTORS = (0.6, 0.7, 0.8, 1, 1.001, 1.1, 1.2, 1.5, 2, 2.002, 2.1, 3)


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_resizes(mode, rank):
    for seed in seeds(2):
        rng = random.Random(f"{mode}{rank}{seed}")
        shape = [rng.choice([2, 3, 4, 5, 10]) for _ in range(rank - 1)] + [rng.choice([4, 7, 130])]
        options = {"scale_factor": tuple(rng.choices(FACTORS, k=rank))}
        options = {"size": rng.choices(range(1, 20), k=rank)} if seed % 3 == 2 else options
        options |= {} if "nearest" in mode else {"align_corners": rng.random() < 0.3}
        x = torch.rand(1, 2, *shape, generator=torch.Generator().manual_seed(seed))
        if seed % 3 == 1 and rank == 2:
            x = (x * 256).byte()
        else:
            x = x.to(rng.choice([torch.float32, torch.float64])).requires_grad_()
        agrees(T, lambda x: F.interpolate(x, mode=mode, **options), x)  # noqa: B023


def test_a_short_fraction_scales_as_its_factor():
    assert as_fraction(0.8) and not as_fraction(0.7)  # 90 * 0.7 is less than 63
    sizes = np.arange(5000)
    for factor in np.arange(1, 400) / 100:
        if fraction := as_fraction(float(factor)):
            scaled = sizes * fraction.numerator // fraction.denominator
            np.testing.assert_array_equal(scaled, np.floor(sizes * factor))


class Resizing(torch.nn.Module):
    def forward(self, x):
        y = F.interpolate(x, scale_factor=(1.2, 1.5))
        return y + F.interpolate(x, scale_factor=(1.2, 1.5), mode="bicubic")


def test_resizes_in_the_backend():
    compiled = torch.compile(Resizing(), backend="opsmith", dynamic=True)
    for shape in ((2, 3, 4, 5), (2, 3, 10, 7)):
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        got, wanted = (differentiated(lambda x, f=f: [f(x)], [x]) for f in (compiled, Resizing()))
        assert_close(got, wanted)


@pytest.mark.slow
def test_resizes_in_a_model(tmp_path):
    dims = {"x": {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}}
    program = torch.export.export(Resizing(), (torch.randn(1, 2, 12, 14),), dynamic_shapes=dims)
    torch.export.save(program, tmp_path / "model.pt2")
    build(tmp_path / "dist", [tmp_path / "model.pt2"], target="native")
    for x in (torch.randn(1, 2, 4, 4), torch.randn(1, 2, 12, 15)):
        got = ops.load(tmp_path / "dist").forward(x.numpy())
        np.testing.assert_allclose(got, Resizing()(x), atol=1e-4)


def test_probabilities_are_checked():
    loss = T(lambda x: F.binary_cross_entropy(x, x.flip(0)))
    refused(RuntimeError, "between 0 and 1", lambda: interpreted(loss, torch.tensor([0.5, 1.5])))


def test_bags_without_gradients():
    indices, offsets = torch.tensor([1, 0, 2, 2]), torch.tensor([0, 1])
    agrees(T, lambda x: F.embedding_bag(indices, x, offsets), torch.randn(3, 4))
