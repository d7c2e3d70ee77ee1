"""Weights that stay small, and widen in registers."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import refused, run
from torch import nn

import opsmith as ops
from opsmith.cli.build import build
from opsmith.ir.dtypes import FLOAT32
from opsmith.passes.panels import KINDS, make_panels

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
VOCABULARY, WIDTH = 150, 77  # neither fills its last panel or group
MAIN = r"""
#include <stdio.h>
#include "ops.h"
int main(int argc, char** argv) {
  int64_t ids[7] = {0, 149, 17, 3, 64, 99, 5}, shape[2] = {7, 150}, row[2] = {7, 77};
  static float sums[7 * 150], rows[7 * 77];
  DLTensor in = {ids, {kDLCPU}, 1, {kDLInt, 64, 1}, shape};
  DLTensor a = {rows, {kDLCPU}, 2, {kDLFloat, 32, 1}, row}, b = {sums, {kDLCPU}, 2, a.dtype, shape};
  if (ops_load_weights(argv[1]) || ops_forward_out(NULL, &in, &a, &b)) return 1;
  for (int k = 0; k < 7 * 150; k++) printf("%.9g\n", sums[k]);
}
"""


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.bias = nn.Parameter(torch.randn(VOCABULARY))

    def forward(self, ids):
        rows = self.table(ids)
        return rows, nn.functional.linear(rows, self.table.weight, self.bias)


def built_from(model, folder, example, **options):
    dims = [{0: torch.export.Dim("rows")}]
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=dims), folder / "m.pt2")
    build(folder / "dist", [folder / "m.pt2"], **{"target": "native"} | options)
    return folder / "dist"


def rounded_to_bytes(x):
    groups = np.pad(x, ((0, 0), (0, -WIDTH % 32))).reshape(len(x), -1, 32)
    peak = np.abs(groups).max(-1, keepdims=True)
    whole = np.rint(groups * (127 / peak)).astype(np.float64)
    return (whole * peak / 127).reshape(len(x), -1)[:, :WIDTH]


@pytest.mark.slow(every=2)
@pytest.mark.parametrize(
    ("kind", "bits", "error"), [("float16", 16, 3e-4), ("int8", 8.5, 6e-3), ("int4", 4.5, 0.085)]
)
def test_each_kind(kind, bits, error, tmp_path, capsys):
    torch.manual_seed(0)
    model = Tied().requires_grad_(False)
    dist = built_from(model, tmp_path, torch.arange(5), weights=kind)
    assert f"weights in {kind}, off by" in capsys.readouterr().out
    assert (dist / "ops.weights").stat().st_size < 160 * 96 * bits / 8 + 4 * WIDTH + 1000
    forward, exact = ops.load(dist).forward, model.table.weight.numpy()
    table, _ = forward(np.arange(VOCABULARY))
    assert 0 < np.linalg.norm(table - exact) < error * np.linalg.norm(exact)
    left = table if kind == "float16" else rounded_to_bytes(table)
    wanted = left @ table.T.astype(np.float64) + model.bias.numpy()
    for count in (1, 2, 4, 7, 9, 31, 700):
        ids = np.random.default_rng(count).integers(VOCABULARY, size=count)
        np.testing.assert_allclose(forward(ids)[1], wanted[ids], atol=1e-4)
    refused(ValueError, "out of bounds", lambda: forward(np.array([VOCABULARY])))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_other_instructions_give_the_same_sums(kind, tmp_path):
    torch.manual_seed(0)
    model = Tied().requires_grad_(False)
    dist = built_from(model, tmp_path, torch.arange(5), weights=kind)
    table, _ = ops.load(dist).forward(np.arange(VOCABULARY))
    wanted = rounded_to_bytes(table) @ table.T.astype(np.float64) + model.bias.numpy()
    (tmp_path / "main.c").write_text(MAIN)
    arm = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu")
    gcc = ["aarch64-linux-gnu-gcc"]
    targets = {"sse2": (["cc"], [()]), "aarch64": (gcc, [(*arm, "max"), (*arm, "cortex-a53")])}
    for target, (compiler, emulators) in targets.items():
        build(dist, [tmp_path / "m.pt2"], target=target, weights=kind)
        run(*compiler, "main.c", "-Idist", "dist/libops.a", "-lm", "-o", "main", cwd=tmp_path)
        for emulator in emulators:
            printed = np.float32(run(*emulator, tmp_path / "main", dist / "ops.weights").split())
            np.testing.assert_allclose(
                printed, wanted[[0, 149, 17, 3, 64, 99, 5]].ravel(), atol=1e-4
            )


@torch.no_grad()
def test_strides_convolutions_and_values_that_are_not_finite(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 33), nn.Conv1d(5, 20, 3))
    x = torch.randn(3, 5, 40)
    dist = built_from(model, tmp_path, x, weights="int8")
    x[1, 2, 3], x[2] = torch.inf, x[2] * 1e-42
    for given in (x.numpy(), np.asfortranarray(x)):
        got = ops.load(dist).forward(given)
        np.testing.assert_allclose(got[::2], model(x)[::2], atol=0.02)
        assert np.isnan(got[1]).all()
    refused(ValueError, "one of float32", lambda: build(dist, [tmp_path / "m.pt2"], weights="int3"))


@pytest.mark.parametrize(("kind", "odd"), [("int4", np.nan), ("int8", np.inf), ("float16", 1e6)])
def test_weights_that_a_kind_cannot_hold_stay_as_they_are(kind, odd):
    weights = np.zeros((1, 32, 16), np.float32)
    assert make_panels(weights, KINDS[kind], FLOAT32).kind == KINDS[kind]
    weights[0, 3, 4] = odd
    np.testing.assert_array_equal(make_panels(weights, KINDS[kind], FLOAT32).array, weights)


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("q", torch.randint(-128, 128, (64, 90), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(64, 1))

    def forward(self, x):
        return nn.functional.linear(x, self.q.to(x.dtype) * self.scale)


def test_a_model_of_bytes_stays_that_size(tmp_path):
    model, x = Quantised(), torch.randn(9, 90)
    dist = built_from(model, tmp_path, x)
    assert (dist / "ops.weights").stat().st_size < 64 * 90 + 400
    np.testing.assert_allclose(ops.load(dist).forward(x.numpy()), model(x), atol=2e-3)


BODIES = {
    "columns": lambda x, q, s: x @ (q * s[: q.shape[1]]),
    "rows": lambda x, q, s: x @ (s[: q.shape[0], None] * q.astype(x.dtype)),
    "turned": lambda x, q, s: x @ (q.T * s[: q.shape[1], None]).T,
    "one": lambda x, q, s: x @ (q * s[0]),
    "plain": lambda x, q, s: x @ q + s[0],
}


@pytest.mark.parametrize("name", BODIES)
def test_bytes_times_a_scale(name):
    body, random = BODIES[name], np.random.default_rng(0)
    compiled, dtype = ops.compile(body), np.uint8 if name == "one" else np.int8
    for rows, depth, cols in ((1, 300, 530), (5, 9, 3), (7, 300, 70), (70, 530, 41)):
        x, s = random.standard_normal((rows, depth), np.float32), random.random(600, np.float32)
        q = random.integers(256, size=(depth, cols)).astype(dtype)
        for weights in (q, np.asfortranarray(q), np.repeat(q, 2, 1)[:, ::2]):
            np.testing.assert_allclose(compiled(x, weights, s), body(x, q, s), atol=0.01)
    assert compiled.explain(x, q, s).workspace_bytes <= (x.nbytes + 64) * (name == "rows")


@pytest.mark.parametrize("dtype", [np.int8, np.float16, ml_dtypes.bfloat16])
def test_narrow_constants(dtype, target):
    random = np.random.default_rng(0)
    weights = (random.standard_normal((300, 83)) * 30).astype(dtype)
    compiled = ops.compile(lambda x: x @ weights)
    for rows in (1, 2, 8, 45):
        x = random.standard_normal((rows, 300), np.float32)
        np.testing.assert_allclose(compiled(x), x @ weights.astype(np.float64), atol=2e-3)


def relative_error(dist, model, x):
    wanted = model(x).numpy()
    return np.linalg.norm(ops.load(dist).forward(x.numpy()) - wanted) / np.linalg.norm(wanted)


def test_outliers_move_into_the_weights(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Linear(64, 32).requires_grad_(False), torch.randn(40, 64)
    x[:, [5, 40]] *= 1000
    model.weight[:, [5, 40]] /= 1000
    dist = built_from(model, tmp_path, x[:8], weights="int8")
    assert relative_error(dist, model, x[8:]) < 0.02


def test_a_calibration_lets_weights_make_up_for_each_other(tmp_path):
    """The inputs lie near a subspace, so rounding errors can be moved out of it."""
    torch.manual_seed(0)
    model = nn.Linear(77, 40).requires_grad_(False)
    x = torch.randn(2100, 16) @ torch.randn(16, 77) + 0.1 * torch.randn(2100, 77)
    np.savez(tmp_path / "x.npz", input=x[100:].view(4, 500, 77))
    dist = built_from(model, tmp_path, x[:8], weights="int4", calibrate=tmp_path / "x.npz")
    assert relative_error(dist, model, x[:100]) < 0.04  # the nearest levels give 0.08


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 64)
        self.layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(5)))

    def forward(self, ids):
        return self.layers(self.table(ids)) @ self.table.weight.T


@pytest.mark.slow
def test_a_tied_head_and_kept_modules_have_more_bits(tmp_path, capsys):
    built_from(Language(), tmp_path, torch.arange(5), weights="int4", keep=["layers.[3]"])
    sizes = {
        row.split()[3]: row.split()[0]
        for row in capsys.readouterr().out.splitlines()
        if "off by" in row
    }
    assert sizes == {"int4,": f"{4 * 64 * 36:,}", "int8,": f"{(64 + 48) * 68:,}"}
