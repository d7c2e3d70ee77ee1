"""Whole exported models, small and with random weights."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import cli, refused, run, run_python

import opsmith as ops
from opsmith.cli.build import build
from opsmith.operators.modules import run_file

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
SIZES |= {"max_position_embeddings": 40, "bos_token_id": 1, "eos_token_id": 1}
MAIN = Path(__file__).parents[2] / "examples/model/main.c"


def tokens(batch, length):
    ids = torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1:, (length + 1) // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def export(kind, folder):
    torch.manual_seed(0)
    options = {"intermediate_size": 48, "num_key_value_heads": 2, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options, initializer_range=0.2)
    family = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    model = family.from_config(config).eval()
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=40)}
    example = tokens(2, 5)
    program = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(example, dims))
    torch.export.save(program, folder / "model.pt2")
    return model


def assert_same_results(built, model, batch, length):
    given = tokens(batch, length)
    with torch.no_grad():
        wanted = model(**given).to_tuple()
    found = built.forward(**{name: x.numpy() for name, x in given.items()})
    for got, expected in zip(found if isinstance(found, tuple) else [found], wanted, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.skipif("SWEEP" not in os.environ, reason="test_language.py builds them with a cache")
def test_decoders(kind, tmp_path):
    model = export(kind, tmp_path)
    build(tmp_path / "dist", [tmp_path / "model.pt2"], target="native")
    built = ops.load(tmp_path / "dist")
    for sizes in ((1, 1), (3, 7), (2, 40)):
        assert_same_results(built, model, *sizes)


@pytest.mark.slow
def test_an_encoder(tmp_path):
    model, dist = export("bert", tmp_path), tmp_path / "dist"
    cli("build", "model.pt2", "--name", "minilm", "--target", "native", "-o", dist, cwd=tmp_path)
    built = ops.load(dist)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_same_results(built, model, 1 + n % 3, n), range(1, 41, 3)))
    ones = np.ones((1, 3), np.int64)
    for bad in (50, -1):
        refused(
            ValueError,
            "word_embeddings.*out of bounds",
            lambda bad=bad: built.forward(ones * bad, ones),
        )
    refused(ValueError, "do not fit", lambda: built.forward(*[np.ones((1, 41), np.int64)] * 2))
    assert ops.Selection.load(dist / "selected_operators.yaml").is_operator_selected("aten::linear")
    run_python(f"import sys; ops.load({str(dist)!r}); assert 'torch' not in sys.modules")

    run("cc", MAIN, f"-I{dist}", dist / "libminilm.a", "-lm", "-lpthread", "-o", tmp_path / "main")
    printed = run(tmp_path / "main", dist / "minilm.weights", 1, 1, 1).split()
    np.testing.assert_allclose(
        np.float32(printed), built.forward(ones, ones)[0][0, 0, :4], atol=1e-5
    )
    content = (dist / "minilm.weights").read_bytes()
    foreign = content[:30] + bytes(8) + content[38:]
    for wrong, message in (
        (content[:-64], "truncated"),
        (b"", "not a whole"),
        (foreign, "another"),
    ):
        shutil.copytree(dist, other := tmp_path / message)
        (other / "minilm.weights").unlink()
        (other / "minilm.weights").write_bytes(wrong)
        refused(ops.OpsmithError, message, lambda other=other: ops.load(other))
    assert "No such file" in run(tmp_path / "main", tmp_path / "none", 1, fails=True)


def saved(function, folder, *args, **options):
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    torch.export.save(torch.export.export(model, args, **options), folder / "model.pt2")
    return folder / "model.pt2"


def test_own_operators_folding_and_derived_sizes(tmp_path):
    source = "import opsmith as ops\n"
    source += "gate = ops.ufunc(lambda x: x * ops.sigmoid(x), name='in_model::gate')"
    (tmp_path / "own.py").write_text(source)
    gate, weight = ops.torch.register(run_file(tmp_path / "own.py")["gate"]), torch.randn(16, 16)

    def body(x):
        return gate(x.reshape(-1, 16) @ weight.sort().values.T + weight.median(0).values)

    x, rows = torch.randn(6, 8), 2 * torch.export.Dim("half", max=99)
    path = saved(body, tmp_path, torch.randn(8, 8), dynamic_shapes=[{0: rows}])
    build(tmp_path / "dist", [path, tmp_path / "own.py"], target="native")
    built = ops.load(tmp_path / "dist")
    np.testing.assert_allclose(built.forward(x.numpy()), body(x), atol=1e-5)
    refused(ValueError, "size|reshape", lambda: built.forward(x.numpy()[:5]))
    assert (
        sum(
            "sigmoid" in k.read_text() and "Matmul" in k.read_text()
            for k in tmp_path.glob("dist/src/kernels/*")
        )
        == 1
    )


def test_shifts_unpack_half_bytes(tmp_path):
    def body(x):
        return (x >> 4) - (x << 4 >> 4) + (1 << (x & 3))

    x = torch.arange(-128, 128, dtype=torch.int8)
    build(tmp_path / "dist", [saved(body, tmp_path, x)], target="native")
    np.testing.assert_array_equal(ops.load(tmp_path / "dist").forward(x.numpy()), body(x))


@pytest.mark.slow
def test_a_cross_build(tmp_path):
    export("bert", tmp_path)
    for target in ("aarch64", "wasm32"):
        build(tmp_path / target, [tmp_path / "model.pt2"], name="minilm", target=target)
    dist = tmp_path / "aarch64"
    link = (dist / "libminilm.a", "-lm", "-lpthread", "-o", tmp_path / "main")
    run("aarch64-linux-gnu-gcc", MAIN, f"-I{dist}", *link)
    emulator = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    printed = run(*emulator, tmp_path / "main", dist / "minilm.weights", 4, 5, 6).split()
    ids, mask = torch.tensor([[4, 5, 6]] * 2), torch.ones(2, 3, dtype=torch.int64)
    wanted = torch.export.load(tmp_path / "model.pt2").module()(input_ids=ids, attention_mask=mask)
    np.testing.assert_allclose(np.float32(printed), wanted[0][0, 0, :4].detach(), atol=1e-4)


def test_what_cannot_be_built(tmp_path):
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.RReLU())
    torch.export.save(
        torch.export.export(model, (torch.ones(1, 2, 9),)), path := tmp_path / "m.pt2"
    )
    attempt = lambda: build(tmp_path / "dist", [path])
    refused(ops.OpsmithError, r"(?s)dropout.*, in 0\n.*rrelu.*, in 2", attempt)
    path.write_bytes(path.read_bytes()[:999])
    refused(ops.OpsmithError, "m.pt2: cannot load", attempt)
    assert not (tmp_path / "dist").exists()


def test_guards_and_bounds_are_named(tmp_path):
    def body(ids):
        scalar = ids.sum()
        picks = scalar.flip(0), scalar.gather(0, scalar * 0), scalar.index_select(0, scalar * 0)
        return ids * (2 if ids.shape[0] % 2 == 0 else 100) + sum(picks)

    sizes = [{0: torch.export.Dim.AUTO, 1: torch.export.Dim("width", min=3, max=9)}]
    path = saved(body, tmp_path, torch.ones(4, 5, dtype=torch.int64), dynamic_shapes=sizes)
    build(dist := tmp_path / "dist", [path], name="m", target="native")
    forward, ids = ops.load(dist).forward, np.arange(60).reshape(6, 10)
    np.testing.assert_array_equal(forward(ids[:, :3]), body(torch.tensor(ids[:, :3])))
    refused(ValueError, r"x.shape\[0\] % 2", lambda: forward(ids[:3, :3]))
    refused(ValueError, "x_dim1 must be at most 9", lambda: forward(ids))
    refused(ValueError, "x_dim1 must be at least 3", lambda: forward(ids[:, :2]))
    refused(TypeError, "^(?!.*--select).*int64", lambda: forward(ids.astype(np.int32)))
    header, manifest = (dist / "m.h").read_text(), json.loads((dist / "manifest.json").read_text())
    assert "3 <= x_dim1 <= 9" in header and "200 kB" in header
    (given,) = manifest["operators"][0]["signatures"][0]["inputs"]
    sizes = [{"name": "x_dim0", "min": 1, "max": None}, {"name": "x_dim1", "min": 3, "max": 9}]
    assert given == {"name": "x", "dtype": "int64", "shape": sizes}


def test_many_tensors(tmp_path):
    tensors = [torch.full([2], float(k)) for k in range(33)]
    path = saved(lambda xs: [x + 1 for x in xs], tmp_path, tensors)
    build(tmp_path / "dist", [path], target="native")
    found = ops.load(tmp_path / "dist").forward(*(x.numpy() for x in tensors))
    assert [x[0] for x in found] == list(range(1, 34))
    forward, arrays = ops.load(tmp_path / "dist").forward, [x.numpy() for x in tensors[:-1]]
    for last in ([], [np.ones(3, "f4")], [np.ones(2)]):
        with pytest.raises(ops.OpsmithError, match="x_32") as caught:
            forward(*arrays, *last)
        assert len(str(caught.value)) < 900
