"""Damaged files are either read, or refused with a place."""

import contextlib
import copy
import json
import random
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support import cli, refused, seeds

import opsmith as ops
from opsmith.build.declared import declared_variants
from opsmith.build.exports import choose
from opsmith.frontend.tracing.promotion import NUMPY
from opsmith.operators.modules import run_file
from opsmith.schema.catalog import Catalog

SCHEMAS = """
- func: ns::axpby.out(Tensor x, Tensor y, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
  structured: true
  ufunc_inner_loop: {Generic: "axpby (Floating, Half)", ScalarOnly: axpby (Bool)}
  tags: [core, pointwise]
- func: ns::axpby(Tensor x, Tensor y, *, Scalar alpha=1) -> Tensor
  structured_delegate: axpby.out
- func: ns::fill_(Tensor(a!) self, int[2] k=[1, 2], str m="a, b", float? p=None) -> Tensor(a!)
  dispatch: {"CPU, CUDA": fill_}
  autogen: fill, fill.out
- func: ns::split.out(Tensor self, *, Tensor(a!)[] out) -> ()
  type_alias: {T0: [Float, Double]}
  dim_order_alias: {D0: [[0, 1], [1, 0]]}
  kernels:
  - {arg_meta: {self: [T0, D0]}, kernel_name: split}
  - {arg_meta: null, kernel_name: split_any}
"""
SELECTION = """
operators:
  ns::scale: {is_root_operator: true, include_all_overloads: false, debug_info: [one]}
  aten::add.out: {is_used_for_training: false, name: aten::add.out}
root_operators: [ns::scale]
kernel_metadata: {add_stub: [Float]}
et_kernel_metadata: {ns::scale: ["v1/6;0,1|6;0,1"], aten::add.out: ["v1/6;0|6;0|6;0"]}
custom_classes: [a]
debug_info: [model]
"""
SOURCE = """
import opsmith as ops

@ops.compile(name="ns::scale")
def scale(x, y, *, axes=(0,), by=2.0):
    return (x * y).sum(axes) * by
"""
VALUES = [None, True, -1, 1e999, 2**70, "", " ", "a", "é", "\u0663", "::", "x" * 300, [], [[]], {}]
WORDS = [*"()[]{},.:;|*!?=-&'\"#\\\t\n\0é", "Tensor", "out", "None", "9" * 30, "&a ", "*a", "<<: "]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in list(keys):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def retyped(rng, text):
    pieces = re.findall(r"\w+|.", text, re.S) or [""]
    at = rng.randrange(len(pieces))
    pieces[at : at + rng.randrange(2)] = [rng.choice([*WORDS, "", "", *pieces[:60]])]
    return "".join(pieces)


def damaged(rng, data):
    """Changes that leave it YAML reach the readers behind the parser."""
    text = yaml.safe_dump(
        changed(rng, data), allow_unicode=True, default_flow_style=rng.choice([None, False])
    )
    return retyped(rng, text) if rng.random() < 0.2 else text


def changed(rng, data):
    data = copy.deepcopy(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        found = list(places(data))
        (parent, key), (other, other_key) = rng.choice(found), rng.choice(found)
        change = rng.randrange(7)
        if change == 0 and len(found) > 1:
            del parent[key]
        elif change == 1:
            parent[key] = copy.deepcopy(rng.choice([rng.choice(VALUES), other[other_key]]))
        elif change == 2 and isinstance(key, str):
            parent[rng.choice([retyped(rng, key), other_key])] = parent.pop(key)
        elif isinstance(parent[key], str):
            parent[key] = retyped(rng, parent[key])
        if not data:
            break
    return data


def outcomes(data, read, path):
    """How many of the damaged files were read."""
    rng, count = random.Random(0), 0
    for _ in seeds(400):
        path.write_text(text := damaged(rng, data), encoding="utf-8")
        try:
            read(path)
            count += 1
        except ops.OpsmithError as error:
            assert re.match(rf"{re.escape(str(path))}:\d+", str(error)), text
        except Exception as error:
            pytest.fail(f"{error!r} for\n{text}")
    return count / len(seeds(400))


def test_a_bad_name_among_the_kernel_keys_has_a_place():
    data = {"et_kernel_metadata": {"aten::(add.out": ["default"]}}
    refused(ValueError, "<dict>:2:3: an operator's name", lambda: ops.Selection.from_dict(data))


def test_schema_files(tmp_path):
    def read(path):
        for entry in Catalog(path).checked().entries.values():
            assert ops.Schema.parse(str(entry.schema)) == entry.schema

    assert 0.1 < outcomes(yaml.safe_load(SCHEMAS), read, tmp_path / "ops.yaml") < 0.9


@pytest.mark.slow
def test_selection_files_as_far_as_choosing_kernels(tmp_path):
    (tmp_path / "source.py").write_text(SOURCE)
    declared, data = declared_variants([tmp_path / "source.py"], None), yaml.safe_load(SELECTION)
    with ops.record() as recording:
        run_file(tmp_path / "source.py")["scale"]([[1.0]], 2, axes=(1,), by=3)
    recorded = recording.selection.to_dict()
    data["build_features"] = recorded["build_features"] * 8
    data["et_kernel_metadata"]["ns::scale"] += recorded["et_kernel_metadata"]["ns::scale"]
    whole = ops.Selection.from_dict(data)

    def read(path):
        selection = ops.Selection.load(path)
        for kept in (selection, selection | whole):
            kept.save(tmp_path / "saved.yaml")
            assert ops.Selection.load(tmp_path / "saved.yaml") == kept
        if not selection.include_all_operators and len(selection.operators) <= 2:
            with contextlib.suppress(ops.OpsmithError):  # it may name what no source has
                choose(declared, selection, True, NUMPY)

    assert 0.1 < outcomes(data, read, tmp_path / "s.yaml") < 0.9


X, WEIGHT = np.arange(12, dtype="f4").reshape(4, 3), np.arange(48, dtype="f4").reshape(3, 16) / 8


@pytest.fixture(scope="module", params=["released", "new"])
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    if request.param == "released":
        with tarfile.open(Path(__file__).parents[1] / "released/9e3c4f2/model.tar.xz") as archive:
            archive.extractall(folder / "dist", filter="data")
    else:
        layer = torch.nn.Linear(3, 16)
        layer.load_state_dict({"weight": torch.tensor(WEIGHT.T), "bias": -torch.ones(16)})
        model = torch.nn.Sequential(layer, torch.nn.ReLU())
        torch.export.save(torch.export.export(model, (torch.tensor(X),)), folder / "m.pt2")
        cli("build", "m.pt2", "--name", "tiny", "--target", "native", "-o", "dist", cwd=folder)
    return folder / "dist"


def share_that_runs(folder, name, damage):
    """A library with one damaged file gives the right answer, or our error."""
    rng, whole, count = random.Random(0), (folder / name).read_bytes(), 0
    try:
        for _ in seeds(300):
            (folder / "next").write_bytes(content := damage(rng, whole))
            (folder / "next").rename(folder / name)  # the last one may still be mapped
            try:
                found = ops.load(folder)["forward"](X)
            except ops.OpsmithError:
                continue
            except Exception as error:
                pytest.fail(f"{error!r} for\n{content[:3000]}")
            assert np.array_equal(found, np.maximum(X @ WEIGHT - 1, 0)), content[:3000]
            count += 1
    finally:
        (folder / "next").write_bytes(whole)
        (folder / "next").rename(folder / name)
    return count / len(seeds(300))


@pytest.mark.slow
def test_manifests(built):
    def damage(rng, whole):
        manifest = json.loads(whole) | {"files": []}
        text = json.dumps(changed(rng, manifest))
        return (retyped(rng, text) if rng.random() < 0.1 else text).encode()

    assert 0.1 < share_that_runs(built, "manifest.json", damage) < 0.9


def test_weights(built):
    """Only the header and the size are checked, as hashing the rest would read every page."""

    def damage(rng, whole):
        content = bytearray(whole)
        if rng.random() < 0.5:
            content[rng.randrange(64)] ^= 1 << rng.randrange(8)
        else:
            at = rng.randrange(len(content))
            content[at : at + rng.choice([0, 9999])] = rng.randbytes(rng.choice([1, 64]))
        return bytes(content) if len(content) != len(whole) or content[64:] == whole[64:] else b""

    assert share_that_runs(built, "tiny.weights", damage) < 0.1
