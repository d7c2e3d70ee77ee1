import json
import random
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torchgen
from support import refused
from torchgen.gen import parse_native_yaml
from torchgen.native_function_generation import pre_group_native_functions
from typer.testing import CliRunner

import opsmith as ops
from opsmith.cli.main import app
from opsmith.schema.catalog import Catalog
from opsmith.schema.variants import functional_of, out_of

NATIVE = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"


@pytest.fixture(scope="module")
def functions():
    return parse_native_yaml(str(NATIVE), str(NATIVE.with_name("tags.yaml"))).native_functions


def listing(*arguments):
    result = CliRunner().invoke(app, ["schema", *map(str, arguments), "--json"])
    if result.exception:
        raise result.exception
    return json.loads(result.stdout)


def problems(tmp_path, text, **options):
    path = tmp_path / "ops.yaml"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    with pytest.raises(ops.OpsmithError) as caught:
        Catalog(path, **options).checked()
    return str(caught.value).replace(f"{tmp_path}/", "")


def test_pytorchs_own_file_gives_what_torchgen_gives(functions):
    rows = listing(NATIVE)
    wanted = [(str(f.func), f.func.kind().name, "generated" in f.tags) for f in functions]
    assert sorted((r["schema"], r["kind"], r["generated"]) for r in rows) == sorted(wanted)
    assert (len(rows), sum(row["generated"] for row in rows)) == (2584 + 517, 517)
    groups = defaultdict(set)
    for row in rows:
        groups[row["group"]].add(row["schema"])
    theirs = pre_group_native_functions(functions).values()
    assert set(map(frozenset, groups.values())) == {
        frozenset(str(f.func) for f in group.values()) for group in theirs
    }


def test_built_in_schemas_are_pytorchs(functions):
    known = {str(f.func): f for f in functions}
    ours = {
        re.sub(r"(, \*)?, Scalar seed(?=\))|Scalar seed, ", "", str(s)) for s in ops.aten.schemas
    }
    assert ours <= known.keys()
    core = {text for text, f in known.items() if {"core", "pointwise"} <= f.tags}
    assert core <= ours


def test_any_spacing_parses(functions):
    rng = random.Random(0)
    for function in rng.sample(functions, 600):
        text = str(function.func)
        if re.search("[\"']", text):
            continue
        tokens = re.findall(r"->|-?\d[\d.]*(?:e-\d+)?|\w+|\S", text)
        spaced = "".join(token + rng.choice([" ", "  ", "\n\t"]) for token in tokens)
        assert str(ops.Schema.parse(spaced)) == text
        assert ops.Schema.parse(re.sub(r" ?([,()*]|->) ?", r"\1", text)) == ops.Schema.parse(text)


def test_garbage_is_refused_or_reads_back(functions):
    rng, accepted = random.Random(1), 0
    for _ in range(6000):
        text = list(str(rng.choice(functions).func))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 3)] = rng.choice(["", *"()[]?!*,.=\"'\\ -:a1é\0٣", "->"])
        try:
            schema = ops.Schema.parse("".join(text))
        except ops.OpsmithError:
            continue
        accepted += 1
        assert ops.Schema.parse(str(schema)) == schema
    assert 100 < accepted < 3000


def test_defaults():
    schema = ops.Schema.parse('n::f(Tensor x, str m="a, b", int[2] k=[1, 2], float e=-1e-5) -> ()')
    assert [a.default_value for a in schema.arguments[1:]] == ["a, b", (1, 2), -1e-5]
    assert str(schema) == 'n::f(Tensor x, str m="a, b", int[2] k=[1,2], float e=-1e-5) -> ()'


@pytest.mark.parametrize(
    "text, message",
    [
        ("f(Tensr x) -> Tensor", "Did you mean 'Tensor'"),
        ("f(double x) -> Tensor", "Did you mean 'float'"),
        ("f(Tensor x)", "expected '->'"),
        ("f(Tensor x, int x) -> Tensor", "two arguments"),
        ("f_(Tensor self) -> Tensor", "writes to its first"),
        ("f(Tensor x, *, Tensor(a!) out, int n) -> Tensor(a!)", "come last"),
        ("f(Tensor x) -> Tensor(a!)", "no argument has the alias"),
        ("f(Tensor x, int n=1.5) -> Tensor", "no default for int"),
        ("f(Tensor x, int n=__import__('os')) -> Tensor", "no default for int"),
        ("../f(Tensor x) -> Tensor", "operator's name"),
        ("f(" + "int x, " * 9000, "at most"),
    ],
    ids=range(11),
)
def test_bad_signatures(text, message):
    refused(ValueError, message, lambda: ops.Schema.parse(text))


def test_generated_variants():
    mutable = ops.Schema.parse("n::f.x(Tensor self, Tensor(a!) m) -> (Tensor y, Tensor z)")
    assert str(out_of(mutable)) == (
        "n::f.x_out(Tensor self, Tensor(a!) m, *, Tensor(b!) out0, Tensor(c!) out1) "
        "-> (Tensor(b!), Tensor(c!))"
    )
    assert str(functional_of(mutable)) == (
        "n::f_functional.x(Tensor self, Tensor m) -> (Tensor y, Tensor z, Tensor m_out)"
    )
    mixed = ops.Schema.parse("g(Tensor x) -> (int, Tensor[])")
    assert str(out_of(mixed)) == "g.out(Tensor x, *, Tensor(b!)[] out1) -> int"


def test_every_problem_is_reported_with_its_place(tmp_path):
    report = problems(
        tmp_path,
        """\
- func: f(Tensr x) -> Tensor
- func: g(Tensor x) -> Tensor
  autogne: g.out
- func: "h(Tensor x) -> Tensor"
  autogen: h.otu
- func: g(Tensor y) -> Tensor
- func: k.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)
  ufunc_inner_loop:
    Generic: k (Floating, Flaot)
    CUDAFunctorOnSelf: k (Float)
- op: add.out
- func: v(Tensor(a) self) -> Tensor(a)
  autogen: v.out
""",
    )
    assert "ops.yaml:1:11: unknown type 'Tensr'. Did you mean 'Tensor'?\n" in report
    assert "  - func: f(Tensr x) -> Tensor\n            ^\n" in report
    for wanted in (
        "ops.yaml:3:3: unknown key 'autogne' in an entry. Did you mean 'autogen'?",
        "ops.yaml:5:12: autogen cannot make h.otu: it can be h.out",
        "ops.yaml:6:9: g conflicts with its entry at ops.yaml:2",
        "ops.yaml:9:27: unknown dtype 'Flaot'. Did you mean 'Float'?",
        "ops.yaml:10:24: CUDAFunctorOnSelf is for an operator of two tensors",
        "ops.yaml:11:7: `op:` names an operator of a base file",
        "ops.yaml:13:12: autogen cannot make v.out: it is a view",
        "8 problems",
    ):
        assert wanted in report


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28))


@pytest.mark.parametrize(
    "text, message",
    [
        (BOMB, "more than the limit"),
        ("[" * 500, "nested deeper"),
        ("&a [*a]", "not defined"),
        ("- !!python/object/apply:os.getcwd []", "not allowed"),
        ("#" * (9 << 20), "larger than"),
        ("- func: [", "ops.yaml:2:1: not valid YAML"),
        (b"- func: x\n# caf\xe9\n", "ops.yaml:2: not UTF-8"),
        ("func: f() -> ()", "must be a list"),
        ("- f() -> ()", "must be a mapping"),
    ],
    ids=range(9),
)
def test_hostile_files(tmp_path, text, message):
    assert message in problems(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    path, entry = tmp_path / "ops.yaml", "- func: f(Tensor x) -> Tensor # é\r\n  autogen: f.out\r\n"
    path.write_bytes((entry * 2).encode(encoding))
    assert [(row["kind"], row["generated"], row["group"]) for row in listing(path)] == [
        ("functional", False, "f"),
        ("out", True, "f"),
    ]
    for empty in ("", "# nothing\n", "[]", "---\n"):
        path.write_bytes(empty.encode(encoding))
        assert listing(path) == []


def test_executorchs_dialect(tmp_path):
    base, path = tmp_path / "base.yaml", tmp_path / "ops.yaml"
    base.write_text("- func: f(Tensor self) -> Tensor\n  dispatch: {CPU: f}\n  autogen: f.out\n")
    path.write_text("""\
- op: f.out
  kernels: [{arg_meta: null, kernel_name: a::f_out}]
- op: aten::f.out
  kernels: [{arg_meta: None, kernel_name: a::f_out}]
- func: mine::g.out(Tensor x, Tensor y, *, Tensor(a!) out) -> Tensor(a!)
  type_alias: {T0: [Float, Double], T1: [Int, Long, Char]}
  dim_order_alias: {D0: [[0, 1], [1, 0]]}
  kernels:
    - arg_meta: {x: [T0, D0], y: [T1, D0], out: [T0, D0]}
      kernel_name: g_out
""")
    assert [
        (row["schema"].partition("(")[0], row["generated"]) for row in listing(path, "--base", base)
    ] == [
        ("f.out", True),
        ("mine::g.out", False),
    ]
    first, second = Catalog(path, base).entries.values()
    assert (len(first.kernels), len(second.kernels)) == (1, 12)
    assert "Did you mean 'aten::f.out'" in problems(tmp_path, "- op: f.ot", base=base)


def test_schemas_of_python_operators():
    swiglu = ops.ufunc(lambda x, gate, *, beta=1.0, mode='a"': x * gate, name="swiglu")
    rest = 'Tensor gate, *, float beta=1.0, str mode="a\\""'
    assert list(map(str, swiglu.schemas)) == [
        f"opsmith::swiglu(Tensor x, {rest}) -> Tensor",
        f"opsmith::swiglu_(Tensor(a!) x, {rest}) -> Tensor(a!)",
        f"opsmith::swiglu.out(Tensor x, {rest}, Tensor(a!) out) -> Tensor(a!)",
    ]
    step = ops.ufunc(lambda p, g, m, *, lr: (p - lr * g, m + g), name="n::step", mutates=("p", "m"))
    assert list(map(str, step.schemas)) == [
        "n::step(Tensor(a!) p, Tensor g, Tensor(b!) m, *, Scalar lr) -> ()",
        "n::step_functional(Tensor p, Tensor g, Tensor m, *, Scalar lr) "
        "-> (Tensor p_out, Tensor m_out)",
    ]
    dense = ops.compile(lambda x, w, b=None, *, axis=(0,): (x @ w).sum(axis), name="dense")
    assert [schema.kind for schema in dense.schemas] == ["functional", "out"]
    for schema in (*swiglu.schemas, *step.schemas, *dense.schemas):
        assert ops.Schema.parse(str(schema)) == schema
