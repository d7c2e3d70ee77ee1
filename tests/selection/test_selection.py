import pickle
import random
import threading

import numpy as np
import pytest
import yaml
from support import cli, refused
from torchgen.selective_build.selector import SelectiveBuilder, combine_selective_builders

import opsmith as ops
from opsmith.cli.build import build
from opsmith.selection.selection import Demand

NAMES = [f"aten::{op}{end}" for op in ("add", "add_", "mul") for end in ("", ".Tensor", ".out")]
TAGS, DTYPES = ["add_stub", "mul_cpu", "other"], ["Float", "Long", "Half"]
KEYS = ["v1/6;0,1|6;0,1", "v1/3;0|3;0", "v1/4;|4;0,"]


def random_dict(rng):
    def some(items):
        return rng.sample(items, rng.randint(0, min(4, len(items))))

    flags = ["is_root_operator", "is_used_for_training", "include_all_overloads"]
    data = {
        "operators": {
            name: {flag: rng.random() < 0.5 for flag in some(flags)}
            | ({"debug_info": some(["m1", "m2"])} if rng.random() < 0.5 else {})
            for name in some(NAMES)
        },
        "include_all_operators": rng.random() < 0.1,
        "include_all_non_op_selectives": rng.random() < 0.2,
        "kernel_metadata": {tag: some(DTYPES) for tag in some(TAGS)},
        "et_kernel_metadata": {name: some(KEYS) for name in some(NAMES)},
        "custom_classes": some(["a", "b"]),
        "build_features": some(["f", "g"]),
        "debug_info": some(["m1", "yes"]),
    }
    return {key: value for key, value in data.items() if rng.random() < 0.85}


def kernels(selection, name, offered):
    try:
        return sorted(selection.et_get_selected_kernels(name, offered))
    except Exception:
        return "no kernel"


def answers(s):
    return {
        "selected": [s.is_operator_selected(name) for name in NAMES],
        "training": [s.is_operator_selected_for_training(name) for name in NAMES],
        "root": [s.is_root_operator(name) for name in NAMES],
        "dtypes": [s.is_kernel_dtype_selected(tag, dtype) for tag in TAGS for dtype in DTYPES],
        "kernels": [
            kernels(s, n, keys) for n in NAMES for keys in (KEYS[:2], [KEYS[0], "default"])
        ],
    }


def test_queries_agree_with_torchgen(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        data = random_dict(rng)
        ours = ops.Selection.from_dict(data)
        assert answers(ours) == answers(SelectiveBuilder.from_yaml_dict(data))
        ours.save(path := tmp_path / "s.yaml")
        assert answers(SelectiveBuilder.from_yaml_path(path)) == answers(ours)
        assert ops.Selection.load(path) == ours == pickle.loads(pickle.dumps(ours))
        assert hash(ops.Selection.load(path)) == hash(ours)


def test_merging_keeps_what_either_side_builds():
    rng = random.Random(1)
    for _ in range(300):
        data = random_dict(rng), random_dict(rng)
        a, b = map(ops.Selection.from_dict, data)
        merged = a | b
        assert merged == b | a and a | a == a and merged | merged == merged
        theirs = combine_selective_builders(*map(SelectiveBuilder.from_yaml_dict, data))
        for query in ("selected", "training", "dtypes"):
            assert answers(merged)[query] == answers(theirs)[query]
        assert merged.custom_classes == theirs.custom_classes
        assert set(merged.debug_info or ()) == set(theirs._debug_info or ())
        for name in NAMES:
            assert {*theirs.et_kernel_metadata.get(name, ())} <= {
                *merged.et_kernel_metadata.get(name, ())
            }
            for side in (side for side in (a, b) if side.is_root_operator(name)):
                assert merged.is_root_operator(name) and Demand(merged).needs(name).covers(
                    Demand(side).needs(name)
                )


def test_the_merges_that_torchgen_narrows():
    narrow = ops.Selection.from_dict(
        {
            "operators": {"aten::mul.out": {}, "aten::add.Tensor": {"is_root_operator": False}},
            "et_kernel_metadata": {"aten::mul.out": [KEYS[0]]},
        }
    )
    merged = narrow | ops.Selection.from_names(["aten::mul.out", "aten::add"])
    assert merged.et_get_selected_kernels("aten::mul.out", KEYS) == KEYS
    assert merged.is_root_operator(ops.aten.add.Tensor.schema)
    assert not merged.is_operator_selected("aten::add_")


@pytest.mark.parametrize(
    "text",
    [
        "aten::add\r\n# a comment\r\n\r\naten::t.out\r\n",
        "\ufeff- aten::add\n- aten::t.out\n",
        "root_operators: {aten::add: 3}\ntraced_operators: [aten::t.out]\nkernel_metadata: []",
        "operators:\n  aten::add:\n  aten::t.out: []\net_kernel_metadata:\ncustom_classes: {}",
    ],
)
def test_file_forms(tmp_path, text):
    (tmp_path / "s").write_bytes(text.encode())
    selection = ops.Selection.load(tmp_path / "s")
    assert list(selection.operators) == ["aten::add", "aten::t.out"]
    assert selection.is_root_operator("aten::add.out")
    assert Demand(selection).needs("aten::add.out").dtypes is None


def test_kernel_tags_narrow_dtypes():
    tags = {"add_stub": ["Int"], "exp_vml_cpu": ["Float"], "addmm_impl_cpu_": ["Double"]}
    selection = ops.Selection.from_dict({"kernel_metadata": tags})
    assert Demand(selection).needs("aten::add_.Tensor").dtypes == {"Int"}
    assert Demand(selection).needs("aten::mul").dtypes == {"Int", "Float", "Double"}


def test_problems_have_a_place(tmp_path):
    path = tmp_path / "s.yaml"
    path.write_text(
        "operators:\n  aten::add:\n    is_root_operatr: true\n    is_used_for_training: 3\n"
        "et_kernel_metadata: {aten::add: [v1/f32]}\nkernel_metadata: {a: [Flaot]}\n"
    )
    for wanted in (
        ":3:5: .*Did you mean 'is_root_operator'",
        ":4:27: .*true or false",
        ":5:34: ",
        "'Float'",
    ):
        refused(ValueError, wanted, lambda: ops.Selection.load(path))
    refused(FileNotFoundError, "nothing", lambda: ops.Selection.load(tmp_path / "nothing"))


def test_damaged_files_never_crash(tmp_path):
    rng, path = random.Random(2), tmp_path / "s.yaml"
    for _ in range(400):
        text = list(yaml.safe_dump(random_dict(rng), default_flow_style=rng.choice([None, False])))
        for _ in range(2):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 5)] = rng.choice(["", *"[]{}:,-&*!\n 1", "<<: ", "~"])
        path.write_text("".join(text))
        try:
            loaded = ops.Selection.load(path)
        except ops.OpsmithError:
            continue
        assert ops.Selection.from_dict(loaded.to_dict()) == loaded


def test_recording():
    inner = ops.ufunc(lambda x: ops.aten.neg(x), name="inner")
    outer = ops.ufunc(lambda x, y: inner(x) * y, name="ns::outer")
    x = np.ones((2, 3), np.float32)
    outer(x, x)
    with ops.record() as recording:
        outer(x, x)
        thread = threading.Thread(target=outer.inplace, args=(x.T, np.int8([1, 2])))
        thread.start()
        thread.join()
        ops.aten.add(x, x, out=x)
    outer(x, x, out=x)
    selection = recording.selection
    assert {name: op.is_root_operator for name, op in selection.operators.items()} == {
        "aten::add.out": True,
        "aten::neg": False,
        "ns::outer": True,
        "ns::outer_": True,
        "opsmith::inner": False,
    }
    assert selection.to_dict()["et_kernel_metadata"] == {
        "aten::add.out": ["v1/6;0,1|6;0,1|6;0,1"],
        "ns::outer": ["v1/6;0,1|6;0,1"],
        "ns::outer_": ["v1/6;1,0|1;0"],
    }
    assert not selection.build_features and not selection.is_operator_selected_for_training(
        "ns::outer"
    )


def test_trace_merge_and_explain(tmp_path):
    script = tmp_path / "model.py"
    script.write_text(
        "import sys, numpy as np, opsmith as ops\n"
        "ops.aten.relu(np.ones(2, sys.argv[2]))\nsys.exit(sys.argv[1] != '-o')"
    )
    a, b, both = (tmp_path / f"{name}.yaml" for name in "abc")
    cli("trace", "-o", a, script, "-o", "int8")
    assert (
        "not written" in cli("trace", "-o", b, script, "-x", "int8", fails=True) and not b.exists()
    )
    b.write_text("aten::mul")
    cli("select", "merge", a, b, "-o", both)
    said = cli("select", "explain", both, "aten::relu")
    assert "a root" in said and "model.py" in said and "Char (1-d)" in said
    assert "not selected" in cli("select", "explain", both, "aten::exp")


@pytest.mark.slow
def test_merging_into_a_pipe_and_many_names(tmp_path):
    (few := tmp_path / "few.txt").write_text("aten::add\n")
    assert "aten::add" in cli("select", "merge", few, few, "-o", "/dev/stdout")
    (many := tmp_path / "many.txt").write_text("".join(f"a::op{k}\n" for k in range(70_000)))
    cli("select", "merge", few, many, "-o", tmp_path / "all.yaml")
    assert ops.Selection.load(tmp_path / "all.yaml").is_operator_selected("a::op69999")


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("operators:\n\xa0\xa0aten::add: {}\n", "2:1"),
        ("operators:\n  aten::add:\n    is_root_operator:\xa0true\n    debug_info: []\n", "3:22"),
        ("- aten::add\n-\xa0aten::mul\n- aten::sub\n", "2:2"),
        ("aten::add\naten::mul\u200b\n", "2:10"),
        ("operators:\n\taten::add: {}\n", "2:1"),
    ],
)
def test_a_false_space_is_named(text, place, tmp_path):
    (path := tmp_path / "s.yaml").write_text(text)
    with pytest.raises(
        ops.OpsmithError, match=rf"s.yaml:{place}: .*(space|tab) \(U\+.*plain space"
    ):
        ops.Selection.load(path)
    path.write_text("debug_info: [my\xa0model]  # a\xa0comment\n")
    assert ops.Selection.load(path).debug_info == ("my\xa0model",)


@pytest.mark.parametrize("text", ["", "operators: {aten::add: {is_root_operator: false}}"])
def test_a_selection_of_nothing_is_not_built(text, tmp_path, capsys):
    (path := tmp_path / "s.yaml").write_text(text)
    with pytest.raises(ops.OpsmithError, match=r"s\.yaml: no root operator is selected"):
        build(tmp_path / "dist", select=[path])
    assert ("lists no operator" in capsys.readouterr().err) == (not text)
    assert not (tmp_path / "dist").exists()
