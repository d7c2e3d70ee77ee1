"""`--precision`, `--calibrate`, `--keep` and `opsmith profile`."""

import json

import numpy as np
import pytest
import torch
from support import cli, refused, run
from test_small_weights import built_from
from torch import nn

import opsmith as ops
from opsmith.cli.build import build

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
MAIN = r"""
#include <stdio.h>
#include "ops.h"
int main(int argc, char** argv) {
  int64_t shape[4] = {2, 3, 12, 14}, result[3] = {2, 42, 24};
  static float x[2 * 3 * 12 * 14], y[2 * 42 * 24];
  DLTensor in = {x, {kDLCPU}, 4, {kDLFloat, 32, 1}, shape};
  DLTensor out = {y, {kDLCPU}, 3, in.dtype, result};
  if (!fread(x, sizeof x, 1, fopen("x.bin", "rb"))) return 1;
  if (ops_load_weights("dist/ops.weights") || ops_forward_out(NULL, &in, &out)) return 1;
  for (int k = 0; k < 2 * 42 * 24; k++) printf("%.9g\n", y[k]);
}
"""


class Mixed(nn.Module):
    """Padding of a signed image, a depthwise convolution, a skip connection, and attention."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 34, 3, 2, 1), nn.Conv2d(34, 34, 3, 1, 1, groups=34)
        self.project, self.keys, self.head = (
            nn.Conv2d(34, 34, 1),
            nn.Linear(34, 34),
            nn.Linear(34, 24),
        )

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.project(self.depthwise(x))).flatten(2).mT[:, None]
        return self.head(
            nn.functional.scaled_dot_product_attention(x, self.keys(x), x * 2)[:, 0] + x[:, 0]
        )


def error(found, wanted):
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def steps_of(dist):
    steps = json.loads((dist / "steps.json").read_text())["forward"]["steps"].values()
    return {x["module"]: x["factor_bytes"] for x in steps if x["products"]}


def mixed(folder, precision, **options):
    torch.manual_seed(0)
    model, x = Mixed().requires_grad_(False), torch.randn(40, 3, 12, 14) + 1
    np.savez(folder / "x.npz", x=x[8:, None])
    options |= {"precision": precision, "calibrate": folder / "x.npz"}
    return built_from(model, folder, x[:2], **options), x[:8].numpy(), model(x[:8]).numpy(), options


@pytest.mark.slow(every=2)
@pytest.mark.parametrize(
    ("precision", "size", "bound"), [("bfloat16", 2, 2**-8), ("int8", 1, 0.02)]
)
def test_each_precision(precision, size, bound, tmp_path, capsys):
    dist, x, wanted, _ = mixed(tmp_path, precision)
    forward = ops.load(dist).forward
    found = forward(x)
    assert 1e-4 < error(found, wanted) < bound
    np.testing.assert_array_equal(forward(np.asfortranarray(x[5:6])), found[5:6])
    printed = float(capsys.readouterr().err.partition("PyTorch's by ")[2].split()[0])
    seen = np.load(tmp_path / "x.npz")["x"][::4]
    torch.manual_seed(0)
    model = Mixed().requires_grad_(False)
    errors = [error(forward(own), model(torch.from_numpy(own)).numpy()) for own in seen]
    assert printed == pytest.approx(np.mean(errors), rel=0.05)
    sizes = dict.fromkeys(("stem", "project", "keys", "head"), size)
    assert steps_of(dist) == sizes | {"depthwise": 4, "the model": 2}
    if precision == "int8":
        rows = cli("profile", dist, tmp_path / "x.npz", "--seconds", 0).splitlines()
        (stem,) = (row.split() for row in rows if "convolution" in row and row.endswith("stem"))
        assert stem[2:5] == ["convolution,", "int8", "6x7x34x27"] and 0 < int(stem[1][:-1]) < 100


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "bound"), [("bfloat16", 2**-8), ("int8", 0.02)])
def test_other_instruction_sets(precision, bound, tmp_path):
    dist, x, wanted, options = mixed(tmp_path, precision)
    native = ops.load(dist).forward(x[:2])
    x[:2].tofile(tmp_path / "x.bin")
    (tmp_path / "main.c").write_text(MAIN)
    arm = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu")
    targets = {
        "sse2": ("cc", [()]),
        "avx2": ("cc", [(), ("qemu-x86_64", "-cpu", "max")]),  # which has no VNNI
        "aarch64": ("aarch64-linux-gnu-gcc", [(*arm, "max"), (*arm, "cortex-a53")]),
    }
    for target, (compiler, emulators) in targets.items():
        build(dist, [tmp_path / "m.pt2"], **options | {"target": target})
        run(compiler, "main.c", "-Idist", "dist/libops.a", "-lm", "-o", "main", cwd=tmp_path)
        for emulator in emulators:
            found = np.float32(run(*emulator, "./main", cwd=tmp_path).split()).reshape(native.shape)
            assert error(found, wanted[:2]) < bound and error(found, native) < bound / 2


def test_a_channel_of_outliers_and_keeping_a_module(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 16)), torch.randn(300, 64)
    model.requires_grad_(False)
    x[:, 5] = x[:, 5] * 300 + 2000
    model[0].weight[:, 5] /= 2000
    np.savez(tmp_path / "x.npz", input=x[:256].view(4, 64, 64))
    options = {"precision": "int8", "calibrate": tmp_path / "x.npz", "keep": ["1"]}
    dist = built_from(model, tmp_path, x[:2], **options)
    assert steps_of(dist) == {"0": 1, "1": 2}
    assert error(ops.load(dist).forward(x[256:].numpy()), model(x[256:]).numpy()) < 0.03


def test_refusals(tmp_path):
    program = torch.export.export(nn.Sequential(nn.Linear(8, 16)), (torch.ones(2, 8),))
    torch.export.save(program, tmp_path / "m.pt2")
    path = tmp_path / "x.npz"

    def fails(message, **options):
        refused(
            ValueError, message, lambda: build(tmp_path / "dist", [tmp_path / "m.pt2"], **options)
        )

    fails("one of float32, bfloat16, int8", precision="half")
    fails("needs --calibrate", precision="int8")
    fails("does not go with --strict", precision="bfloat16", strict=True)
    fails("does not go with --weights float16", precision="bfloat16", weights="float16")
    fails("goes with a narrow", keep=["0"])
    fails("matches no module that has a product. Those are: 0", precision="bfloat16", keep=["head"])
    fails("No such file", precision="int8", calibrate=path)
    path.write_text("text")
    fails("not a file of arrays", precision="int8", calibrate=path)
    for message, arrays in {
        "no array for the input input, only x": {"x": np.ones((3, 2, 8))},
        "the same number of samples": {"input": np.ones((3, 2, 8)), "x": np.ones(2)},
        "with 3 dimensions": {"input": np.ones((2, 8))},
        "sample 0: .*shapes": {"input": np.ones((3, 2, 9))},
    }.items():
        np.savez(path, **arrays)
        fails(message, precision="int8", calibrate=path)
