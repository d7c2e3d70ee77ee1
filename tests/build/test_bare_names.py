"""Libraries that are built from names alone, against PyTorch at any rank and over any axes."""

import numpy as np
import pytest
import torch
from support import cli, refused, scrambled, seeds
from torch.utils import _pytree as trees

import opsmith as ops
from opsmith.build.aten_forms import _borrowed, forms_by_name
from opsmith.build.declared import declared_variants
from opsmith.build.general import forms_of
from opsmith.cli.build import build

NAMES = """_convolution add.Tensor addmm batch_norm dropout hardtanh_ mean.dim t mean.out cumsum_
    permute_copy transpose.int squeeze.dims flatten.using_ints view slice.Tensor cat split.Tensor
    index.Tensor nonzero arange.start_step full.out upsample_nearest2d.vec
    div.Tensor_mode""".split()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    names = [*(f"aten::{name}" for name in NAMES), "prim::Constant"]
    (folder / "names.txt").write_text("\n".join(names))
    options = "--select", "names.txt", "--dtypes", "float32", "--target", "native"
    assert "prim::Constant: skipped" in cli("build", *options, "-o", "dist", cwd=folder)
    return ops.load(folder / "dist")


def agrees(built, name, *args, **kwargs):
    operator, _, overload = name.partition(".")
    theirs = getattr(getattr(torch.ops.aten, operator), overload or "default")
    tensors = trees.tree_map_only(np.ndarray, lambda x: torch.tensor(x.copy()), args)
    wanted = trees.tree_leaves(theirs(*tensors, **kwargs))
    got = trees.tree_leaves(built[f"aten::{operator}.{overload or 'default'}"](*args, **kwargs))
    note = f"{name}{trees.tree_map_only(np.ndarray, np.shape, args)}"
    for own, expected in zip(got, wanted, strict=True):
        np.testing.assert_allclose(own, expected.numpy(), atol=1e-4, strict=True, err_msg=note)


def check_any_rank(built, rng):
    rank = rng.integers(1, 9)
    shape = rng.integers(1, 4, rank).tolist()
    x = scrambled(rng, rng.standard_normal(shape, np.float32))
    order = (rng.permutation(rank) - rank * rng.integers(2, size=rank)).tolist()
    a, b, some = order[0], order[-1], order[: rng.integers(rank + 1)]
    agrees(built, "mean.dim", x, some, bool(rng.integers(2)))
    agrees(built, "permute_copy", x, order)
    agrees(built, "transpose.int", x, a, b)
    agrees(built, "squeeze.dims", x, some)
    agrees(built, "flatten.using_ints", x, *sorted((a % rank, b % rank)))
    agrees(built, "view", np.ascontiguousarray(x), [-1, *shape[2:]])
    agrees(
        built, "slice.Tensor", x, a, int(rng.integers(-4, 4)), 2**63 - 1, int(rng.integers(1, 3))
    )
    agrees(built, "cat", [x, np.repeat(x, 2, a), x][: rng.integers(1, 4)], a)
    agrees(built, "split.Tensor", x, int(rng.integers(1, 3)), a)
    agrees(built, "cumsum_", x.copy(), a)
    agrees(built, "nonzero", np.maximum(x, 0))
    indices = [rng.integers(-n, n, (2,) * rng.integers(1, 3)) for n in shape[:4]]
    agrees(
        built,
        "index.Tensor",
        x,
        [indices[0], *(i if rng.integers(2) else None for i in indices[1:])],
    )
    agrees(built, "index.Tensor", x, [x[(..., *[0] * max(rank - 2, 0))] > 0])


def check_any_image(built, rng):
    def random(*shape):
        return rng.standard_normal(shape, np.float32)

    count, groups = rng.integers(1, 4, 2).tolist()
    inputs, outputs = (groups * rng.integers(1, 3, 2)).tolist()
    stride, padding, dilation = (rng.integers(low, 3, count).tolist() for low in (1, 0, 1))
    x, taps = random(2, inputs, *rng.integers(6, 9, count)), rng.integers(1, 4, count)
    for transposed, sides in ((False, (outputs, inputs)), (True, (inputs, outputs))):
        weight, bias = random(sides[0], sides[1] // groups, *taps), random(outputs)
        lists = stride, padding, dilation, transposed, [0] * count, groups
        agrees(built, "_convolution", x, weight, bias, *lists, False, False, True, True)
    weight, bias, mean, variance = random(4, inputs) ** 2
    agrees(built, "batch_norm", x, weight, bias, mean, variance, False, 0.1, 1e-5, True)
    image = random(1, 2, 3, rng.choice([4, 130]))
    agrees(built, "upsample_nearest2d.vec", image, None, rng.uniform(1, 3, 2).tolist())
    for shape in ((), (5,), (3, 1), (3, 5)):
        agrees(built, "addmm", random(*shape), random(3, 4), random(4, 5), beta=2)


def test_names_are_enough(built):
    for seed in seeds(30):
        check_any_rank(built, np.random.default_rng(seed))
        check_any_image(built, np.random.default_rng(seed))
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    agrees(built, "t", x), agrees(built, "dropout", x, 0.5, False)
    agrees(built, "mean.dim", x[0, 0, ...], [-1]), agrees(built, "mean.dim", x[:0], [1])
    agrees(built, "arange.start_step", 7, -2, -4), agrees(built, "arange.start_step", 0.5, 2, 0.25)
    agrees(built, "div.Tensor_mode", x, x - 2.5, rounding_mode="floor")
    out = np.zeros((3, 2), np.float32).T
    assert built.full([2, 3], 1.5, out=out) is out and (out == 1.5).all()
    assert built.mean(x, [0], True, out=out[:1]).tolist() == [[1.5, 2.5, 3.5]]

    for message, call in {
        "out of range": lambda: built.mean(x, [2]),
        "given twice": lambda: built.mean(x, [0, -2]),
        "out of range or": lambda: built.mean(x, [0] * 99),
        "another rank": lambda: built.cat([x, x[0]]),
        "has another rank": lambda: built.view(np.ones((2,) * 9, np.float32), [-1]),
        r"must have shape \[3\]": lambda: built.mean(x, [0], out=out),
        "step must be at least 1": lambda: built.slice(x, 0, 0, 1, 0),
        "cannot reshape": lambda: built.view(x, [4]),
        "at least -1": lambda: built.view(x, [-2, -3]),
        "out of bounds": lambda: built.index(x, [np.array([2])]),
        "outside training": lambda: built.dropout(x, 0.5, True),
    }.items():
        refused(ValueError, message, call)
    refused(TypeError, "not built for .self=float64", lambda: built.t(x.astype("f8")))


def test_every_built_in_operator_can_do_without_a_recorded_call():
    declared = declared_variants([], None)
    variants = [item.make(None) for name, item in declared.items() if name.startswith("aten::")]
    bodies = {v.schema.name.root: v.runner.kernels.body() for v in variants if not forms_of(v)}
    assert {name for name, body in bodies.items() if not body.elementwise} == {"mm", "bmm"}
    used = {form for variant in variants for form in forms_of(variant)}
    unused = {name for name, forms in forms_by_name().items() if used.isdisjoint(forms)}
    assert unused == {name for names, _ in _borrowed() for name in names.split()}


@pytest.mark.slow
def test_recorded_calls_of_every_kind(tmp_path):
    x, z = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1 + 2j, 3j], np.complex64)

    def calls(functions, aten):
        return [
            functions.sum(x, axis=0),
            functions.var(x, axis=(0, 1), correction=1, keepdims=True),
            functions.layer_norm(x, None, x[0]),
            functions.concat([x, x], axis=1),
            aten.add(z, z, alpha=2 - 1j),
            aten.add(z, z, alpha=2),
            aten.nonzero(x),
            aten.full([2], 3, dtype=np.int32),
            aten.ones([2]),
            aten.transpose(x, 0, 1),
        ]

    with ops.record() as recording:
        wanted = calls(ops, ops.aten)
    recording.selection.save(tmp_path / "s.yaml")
    build(tmp_path / "dist", select=[tmp_path / "s.yaml"], target="native")
    built = ops.load(tmp_path / "dist")
    for got, expected in zip(calls(built, built), wanted, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)
    np.testing.assert_allclose(wanted[4], z + (2 - 1j) * z)
    np.testing.assert_array_equal(built.sum(x.T, axis=0), x.sum(1))
