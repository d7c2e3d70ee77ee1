"""What released commits stored still opens. Each made the samples in its folder of released/."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, run
from test_build import API, HERE, RECORDED, SOURCE, build, needs_x86

import opsmith as ops
from opsmith.cli import build as command
from opsmith.operators.modules import run_file

FIRST, SECOND = (Path(__file__).parents[1] / "released" / name for name in ("9e3c4f2", "5cccd2d"))
TALLIED = np.cos(np.arange(512)).reshape(32, 16).sum(0)  # what a row of ones adds to the state
pytestmark = pytest.mark.filterwarnings("ignore:.*tar archives", "ignore::FutureWarning")


def unpacked(release, folder):
    with tarfile.open(release / "model.tar.xz") as archive:
        archive.extractall(folder)
    return folder


def read_whole(path, folder):
    selection = ops.Selection.load(path)
    selection.save(folder / "again.yaml")
    assert (folder / "again.yaml").read_text() == path.read_text()
    return selection


def test_a_selection_reads_whole_and_builds(tmp_path):
    build(tmp_path, RECORDED, read_whole(FIRST / "selection.yaml", tmp_path), "--target", "native")
    built, x = ops.load(tmp_path / "dist"), np.ones((4, 40), "f4")
    assert_same(built.half(x, default="ab"), x * 2.5)
    assert_same(built.softmax(x, 0), x / 4)
    assert built.project(x, x[:, :1], axis=(1,))[0].shape == (4,)


def test_a_selection_of_built_in_operators(tmp_path):
    read_whole(SECOND / "selection.yaml", tmp_path)
    command.build(tmp_path / "dist", select=[SECOND / "selection.yaml"], target="native")
    built, x = ops.load(tmp_path / "dist"), np.ones((4, 5), "f4")
    assert_same(built.add(x, x, alpha=3), x * 4)
    assert_same(built.cat([x, x], 1), np.ones((4, 10), "f4"))
    assert_same(built.relu(np.array([[-1, 2]])), np.array([[0, 2]]))


@needs_x86
def test_a_state_small_weights_and_a_fine_tune(tmp_path):
    unpacked(SECOND, tmp_path)
    x = np.ones((2, 32), "f4")
    for gain, weights in ((1, None), (2, tmp_path / "tuned.weights")):
        built = ops.load(tmp_path, weights=weights)
        built.add(x, state=(state := built.new_state()))
        np.testing.assert_allclose(built.peek(x, state=state)[0], 2 + 2 * gain * TALLIED, atol=0.1)


def test_a_program_with_state_and_the_old_header_links_to_a_new_library(tmp_path):
    paths = run_file(SECOND / "export.py")["export"](tmp_path)
    command.build(tmp_path / "dist", paths, name="tally", target="native")
    run("cc", SECOND / "main.c", "dist/libtally.a", "-lm", cwd=tmp_path)
    total = float(run("./a.out", "dist/tally.weights", cwd=tmp_path))
    assert total == pytest.approx(1 + 2 * TALLIED[0], abs=1e-4)


@needs_x86
def test_a_manifest_and_its_weights(tmp_path):
    unpacked(FIRST, tmp_path)
    x = np.arange(12, dtype="f4").reshape(4, 3)
    weight = np.arange(48, dtype="f4").reshape(3, 16) / 8
    assert_same(ops.load(tmp_path).forward(x), np.maximum(x @ weight - 1, 0))


def test_a_program_with_the_old_header_links_to_a_new_library(tmp_path):
    build(tmp_path, SOURCE, API, "--target", "native")
    run("cc", HERE / "built_api.c", f"-I{FIRST}", "dist/libt.a", "-lm", cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path) == "ok\n"
