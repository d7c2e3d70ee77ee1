"""What a model's build checks before it replaces the earlier one, and what its errors say."""

import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import cli, refused
from test_build import contents
from test_models import saved
from torch import nn
from torch.export import Dim

import opsmith as ops
from opsmith.cli.build import build
from opsmith.frameworks.torch import importer
from opsmith.models.folding import Folder

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
PICTURE, ANY_SIZE = torch.arange(336.0).view(1, 2, 12, 14), [{2: Dim.AUTO, 3: Dim.AUTO}]


def calling(function):
    return type("Model", (nn.Module,), {"forward": lambda self, x: function(x)})()


def exported(module, folder, *example, **options):
    torch.export.save(torch.export.export(module.eval(), example, **options), folder / "model.pt2")
    return folder / "model.pt2"


def built(path, **options):
    build(path.parent / "dist", [path], target="native", **options)
    return ops.load(path.parent / "dist")


def not_built(message, path, **options):
    with pytest.raises(ops.OpsmithError, match=message) as caught:
        built(path, **options)
    assert len(str(caught.value)) < 500 and str(caught.value).startswith((str(path), "--"))


def test_a_decomposition_that_holds_only_for_some_sizes(tmp_path):
    library = torch.library.Library("narrowing", "DEF")
    for name, large in (("branch", lambda x: x * 3), ("shortcut", lambda x: x + x)):
        library.define(f"{name}(Tensor x) -> Tensor")
        body = lambda x, large=large: large(x) if x.shape[0] > 8 else x * 2
        library.impl(name, body, "CompositeImplicitAutograd")
        model = calling(getattr(torch.ops.narrowing, name).default)
        program = torch.export.export(model, (torch.ones(4),), dynamic_shapes=[{0: Dim.AUTO}])
        # As if the guard first arose when we decompose it.
        program._guards_code.clear()
        for symbol, bounds in program.range_constraints.items():
            program.range_constraints[symbol] = type(bounds)(2, 64)
        torch.export.save(program, tmp_path / f"{name}.pt2")
    not_built(r"narrowing.branch.default\) narrows .* x_dim0 = 12", tmp_path / "branch.pt2")
    assert built(tmp_path / "shortcut.pt2").forward(np.ones(50, "f4")).sum() == 100


@pytest.mark.slow
def test_a_scale_factor_serves_every_size_or_is_named(tmp_path):
    def body(x):
        return F.interpolate(x, scale_factor=(0.8, 1.2)).flatten(2)

    forward = built(saved(body, tmp_path, PICTURE, dynamic_shapes=ANY_SIZE)).forward
    for size in ((12, 14), (3, 5), (45, 35), (7, 200)):
        x = torch.randn(1, 2, *size)
        np.testing.assert_array_equal(forward(x.numpy()), body(x))
    # 90 * 0.7 is below 63, so no formula in integers gives this size.
    path = saved(
        partial(F.interpolate, scale_factor=0.7), tmp_path, PICTURE, dynamic_shapes=ANY_SIZE
    )
    not_built(r"upsample_nearest2d.*narrows .*x_dim\d = ", path)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.tanh().sum()
        return self.layers(x)


@pytest.mark.slow
def test_a_wrong_library_does_not_replace_the_earlier_one(tmp_path, monkeypatch):
    torch.manual_seed(0)
    path = exported(Running(), tmp_path, torch.rand(2, 4, 8))
    built(path)
    earlier, fold, lowering = contents(tmp_path), Folder.batch_norm, importer.lowering

    def fold_wrongly(*args):
        return fold(*args) + 0.01

    def lower_wrongly(target):
        return lowering(torch.ops.aten.relu.default if "tanh" in str(target) else target)

    for module, name, wrong, what in (
        (importer, "lowering", lower_wrongly, "the buffer total"),
        (Folder, "batch_norm", fold_wrongly, "result 0"),
    ):
        monkeypatch.undo()
        monkeypatch.setattr(module, name, wrong)
        not_built(f"{what} differs from PyTorch's.*--tolerance", path)
        assert contents(tmp_path) == earlier
    built(path, tolerance=0.1)
    assert contents(tmp_path) != earlier


@pytest.mark.slow
def test_rounding_and_ties_do_not_fail_a_build(tmp_path, capsys):
    def body(x):
        large = x * 1e4 + 0.3
        ties = x.round().topk(9)[1], x.relu().sort(descending=True)[1], (x > 0).int().argsort()
        return (large - large.mean()).sum(), *ties, x.log(), x.log().long()

    torch.manual_seed(0)
    built(saved(body, tmp_path, torch.randn(999)))
    built(saved(lambda x: nn.functional.instance_norm(x), tmp_path, torch.full((1, 3, 900), 255.0)))
    assert capsys.readouterr().err.count("results differ from") == 2


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4)

    def forward(self, ids, mask):
        return self.words(ids) * mask[torch.arange(ids.shape[0])].unsqueeze(-1)


def test_a_failed_call_names_the_module_the_input_and_the_size(tmp_path):
    ids, length = torch.ones(2, 5, dtype=torch.int64), Dim("length", max=8)
    sizes = [{0: Dim.AUTO, 1: length}] * 2
    path = exported(Lookup(), tmp_path, ids, ids.clone(), dynamic_shapes=sizes)
    not_built("sizes are: ids_dim0, ids_dim1, mask_dim0", path, dim=["length=n"])
    not_built("one name", path, dim=["ids_dim0=n", "mask_dim0=n"])
    forward, ones = built(path, dim=["ids_dim1=length"]).forward, partial(np.ones, dtype="i8")
    for kind, message, *given in (
        (
            ValueError,
            r"index.Tensor, from ids, mask\): an index is out of bounds. Check .*"
            r"\(ids=int64\[4, 5\], mask=int64\[2, 5\]\)",
            *(ones((4, 5)), ones((2, 5))),
        ),
        (ValueError, r": words \(aten.embedding.default, from ids\): an", ones((2, 5)) * 9, ids),
        (ValueError, "length must be at most 8.*export the model again", *[ones((2, 9))] * 2),
        (ValueError, "dimension 1 of mask must be length", ones((2, 4)), ones((2, 5))),
        (TypeError, r"mask must be int64 of rank 2, .* mask=bool\[2, 5\]", ids, ones((2, 5)) > 0),
    ):
        refused(kind, message, partial(forward, *map(np.asarray, given)))


@pytest.mark.slow
def test_each_kind_of_failure_in_a_call_has_its_place(tmp_path):
    def body(x):
        torch._assert_async(x.max() < 5, "too large")
        return x.gather(1, x).squeeze() + x[:, 3:].amax()

    path = exported(
        nn.Sequential(calling(body)),
        tmp_path,
        torch.ones(3, 6, dtype=torch.int64),
        dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}],
    )
    forward = built(path).forward
    for message, x in (
        (r"0 \(aten.gather.default, from input\): an index", np.full((3, 6), -1)),
        (r"0 \(aten.squeeze.*from input\): it was compiled only", np.ones((1, 6), "i8")),
        (r"input\.shape\[1\]|input_dim1", np.ones((3, 3), "i8")),
    ):
        refused(ValueError, message, partial(forward, x))
    refused(ops.OpsmithError, "too large", partial(forward, np.full((3, 6), 5)))


def test_files_that_cannot_be_read(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    content = (path := exported(model, tmp_path, torch.ones(8))).read_bytes()
    weights = model[0].weight.detach().numpy().tobytes()
    (other := tmp_path / "other.pt2").write_bytes(content.replace(weights, bytes(len(weights))))
    not_built("Bad CRC.*download", other)
    not_built("No such file", tmp_path / "absent.pt2")
    torch.save(model, other)
    not_built("write it with torch.export.save", other)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(other, "w") as changed:
        for name in source.namelist():
            changed.writestr(name, source.read(name).replace(b"aten.tanh", b"transformers.experts"))
    not_built("transformers.experts.default, in 1\nReplace them", other)


def test_a_file_of_pytorch_2_7(tmp_path):
    """There, `total += (x @ arange(12).view(3, 4)).sum(0)` from ones, and it returns twice that."""
    build(tmp_path / "dist", [Path(__file__).parents[1] / "torch_2_7.pt2"], target="native")
    model = ops.load(tmp_path / "dist")
    found = model.forward(np.ones((5, 3), "f4"), state=model.new_state())
    assert found.tolist() == [122, 152, 182, 212]


def test_a_command_is_refused_for_what_is_wrong_with_it(tmp_path):
    said = cli("build", "t.gguf", "--weights", "int4", "-o", "dist", cwd=tmp_path, fails=True)
    assert "t.gguf: a source is" in said and "torch.export.save" in said
    for message, source, options in (
        ("--weights is for a model", "a.py", {"weights": "int4"}),
        ("--share is for a model", "a.py", {"share": ["h"]}),
        ("int4, not 'int3'", "a.pt2", {"weights": "int3"}),
        ("does not go with --strict", "a.pt2", {"winograd": True, "strict": True}),
    ):
        refused(ValueError, message, partial(build, tmp_path, [Path(source)], **options))
