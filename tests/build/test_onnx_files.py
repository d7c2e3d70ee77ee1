"""`opsmith build model.onnx`, and `ops.load` of one."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import assert_agree, expected, floats, model

import opsmith as ops
from opsmith.backends import cache
from opsmith.cli.build import build
from opsmith.frameworks.onnx.table import ROWS

WITHOUT_TORCH = """
import sys
sys.modules["onnxruntime"] = None
import opsmith
opsmith.load("model.onnx")
assert "torch" not in sys.modules
"""


def saved(proto, folder, **options):
    folder.mkdir(exist_ok=True)
    onnx.save(proto, folder / "model.onnx", **options)
    return folder / "model.onnx"


def refusal(path, **options):
    with pytest.raises(ops.OpsmithError) as caught:
        build(path.parent / "dist", [path], target="native", **options)
    assert str(path) in str(caught.value) and not (path.parent / "dist").exists()
    return str(caught.value)


def test_load_builds_once_with_no_pytorch(tmp_path, monkeypatch):
    nodes = "a = Mul(x, w); s = Shape(a); n = Mul(s, times); y = Tile(a, n)"
    proto = model('float["batch size",3] x, int64 times', nodes, w=floats(1, 3))
    path = saved(
        onnx.load_from_string(proto.SerializeToString()),
        tmp_path,
        save_as_external_data=True,
        size_threshold=0,
    )
    monkeypatch.setenv("OPSMITH_CACHE_DIR", str(tmp_path / "cache"))
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    monkeypatch.setenv("CXX", "false")
    library = ops.load(path)
    for x, times in ((floats(2, 3), 1), (floats(9, 3), 40), (floats(1, 3), 0)):
        assert_agree([library.forward(x=x, times=times)], expected(proto, [x, np.array(times)]))
    with pytest.raises(ops.OpsmithError, match="dimension 1 of x must be 3"):
        library.forward(floats(2, 4), 1)
    (entry,) = (x for x in cache.entries() if x.is_dir())
    assert all(x in (entry / "model.h").read_text() for x in ("batch_size", "call again"))
    cache.remove(entry)
    assert not entry.exists()


@pytest.mark.slow
def test_a_wrong_library_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setitem(ROWS, "Sin", ROWS["Cos"])
    path = saved(model("float[n] x", "y = Sin(x)"), tmp_path)
    assert "result 0 differs from ONNX Runtime's" in refusal(path)


def test_all_that_is_lacking_is_listed_by_node(tmp_path):
    branch = "g () => (float[n] p) { [inner] p = Det(x) }"
    nodes = f"""
        [first] a = Det(x); [unused] z = Unheard(x); [odd] b = Relu<leak=1>(a)
        [own] c = ms.Unheard(b); [text] d = Cast<to=8>(c)
        y = If<then_branch = {branch}, else_branch = {branch}>(d)
    """
    assert refusal(saved(model("float[n] x", nodes), tmp_path)).splitlines()[1:] == [
        "  Det, in first, inner",
        "  Relu with the attribute leak, in odd",
        "  com.microsoft.Unheard, in own",
        "  Cast to strings, in text",
    ]


@pytest.mark.parametrize(
    ("inputs", "nodes", "message"),
    [
        ("float[n] x", "[one] a = Add(x, y); [two] y = Relu(a)", "a cycle, through"),
        ("float[n] x", "[one] y = Add(x, lost)", "one (Add): nothing gives lost"),
        ("float[n] x", "y = Relu(x); y = Neg(x)", "two of its nodes give one name"),
        ("float[] x", "y = Relu(x)", "its input x has no rank"),
        ("string[n] x", "y = Identity(x)", "its input x is not of numbers"),
        ("float[n] x, int64[1] at", "[u] y = Unsqueeze(x, at)", "u (Unsqueeze): its axes must be"),
        ("float[2] x, float[3] z", "[sum] y = Add(x, z)", "sum (Add): cannot broadcast"),
        ("float[2] x, int64[2] z", "y = Add(x, z)", "its operands are float32 and int64"),
        ("float[2] x", "[t] y = Transpose<perm=[0,1]>(x)", "t (Transpose): axis 1 is out"),
    ],
)
def test_a_bad_graph_is_refused_with_its_place(tmp_path, inputs, nodes, message):
    assert message in refusal(saved(model(inputs, nodes), tmp_path))


def test_damaged_files_are_refused(tmp_path):
    proto = model("float[n,9] x", "y = MatMul(x, w)", w=floats(9, 9))
    path, content = tmp_path / "model.onnx", proto.SerializeToString()
    for damaged, message in (
        (content[:-200], "damaged or cut short"),
        (b"", "no graph"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ):
        path.write_bytes(damaged)
        assert message in refusal(path)
    proto.graph.initializer[0].dims[0] = 1 << 40
    assert "the tensor w is damaged" in refusal(saved(proto, tmp_path))
    proto.opset_import[0].version = 999
    assert "opset 999, which is newer" in refusal(saved(proto, tmp_path))


def test_external_data_must_be_whole_and_in_the_models_folder(tmp_path):
    proto, folder = model("float[n,9] x", "y = MatMul(x, w)", w=floats(9, 9)), tmp_path / "own"
    path = saved(proto, folder, save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "other").write_bytes(content := (folder / "data").read_bytes())
    (folder / "link").symlink_to(tmp_path / "other")
    (folder / "short").write_bytes(content[:-1])
    proto = onnx.load(path, load_external_data=False)
    outside = dict.fromkeys(("../other", str(tmp_path / "other"), "link"), "outside the model's")
    for location, message in (outside | {"lost": "not beside", "short": "cut short"}).items():
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        assert message in refusal(path)
