"""What commit 9e3c4f2 stored still opens. That commit made each file in released/."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, run
from test_build import API, HERE, RECORDED, SOURCE, build, needs_x86

import opsmith as ops

RELEASED = Path(__file__).parent / "released"


def test_a_selection_reads_whole_and_builds(tmp_path):
    selection = ops.Selection.load(RELEASED / "selection.yaml")
    selection.save(tmp_path / "again.yaml")
    assert (tmp_path / "again.yaml").read_text() == (RELEASED / "selection.yaml").read_text()
    build(tmp_path, RECORDED, selection, "--target", "native")
    built, x = ops.load(tmp_path / "dist"), np.ones((4, 40), "f4")
    assert_same(built.half(x, default="ab"), x * 2.5)
    assert_same(built.softmax(x, 0), x / 4)
    assert built.project(x, x[:, :1], axis=(1,))[0].shape == (4,)


@needs_x86
@pytest.mark.filterwarnings("ignore:.*tar archives")
def test_a_manifest_and_its_weights(tmp_path):
    with tarfile.open(RELEASED / "model.tar.xz") as archive:
        archive.extractall(tmp_path)
    x = np.arange(12, dtype="f4").reshape(4, 3)
    weight = np.arange(48, dtype="f4").reshape(3, 16) / 8
    assert_same(ops.load(tmp_path).forward(x), np.maximum(x @ weight - 1, 0))


def test_a_program_with_the_old_header_links_to_a_new_library(tmp_path):
    build(tmp_path, SOURCE, API, "--target", "native")
    run("cc", HERE / "built_api.c", f"-I{RELEASED}", "dist/libt.a", "-lm", cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path) == "ok\n"
