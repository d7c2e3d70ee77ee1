import pickle

import numpy as np
import pytest
import yaml
from support import assert_same, random_array, refused
from test_schema import NATIVE

import opsmith as ops

AXPBY = """\
- func: ns::axpby(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  structured_delegate: axpby.out
- func: ns::axpby_(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)
  structured_delegate: axpby.out
- func: ns::axpby.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
  structured: True
  ufunc_inner_loop:
    Generic: axpby (All, Half)
"""
BODIES = {
    "k.py": "def axpby(x, y, alpha):\n    return alpha * x + y\n",
    "k.h": "#pragma once\nnamespace ufunc {\n"
    "template <class T> T axpby(T self, T other, T alpha) { return alpha * self + other; }\n}",
}


@pytest.fixture
def library(tmp_path):
    def make(schemas, name, body):
        (tmp_path / "ops.yaml").write_text(schemas)
        (tmp_path / name).write_text(body)
        return ops.Library.from_yaml(tmp_path / "ops.yaml", source=tmp_path / name)

    return make


@pytest.mark.parametrize("name", BODIES)
def test_an_inner_loop_gives_every_variant(library, name):
    lib = library(AXPBY, name, BODIES[name])
    a, b, out = np.arange(67, dtype="f4"), np.ones((2, 1), "f4"), np.empty((2, 67), "f4")
    assert_same(lib.axpby(a, b, alpha=2), 2 * a + b)
    assert lib.axpby(a, b, out=out) is out and (out == a + b).all()
    assert lib["ns::axpby.out"](a, b, alpha=3, out=out) is out and (out == 3 * a + b).all()
    assert lib.axpby_(out, a) is out and (out == 4 * a + b).all()
    assert_same(lib.axpby(a.astype("i1"), 1, alpha=2.9), (2 * a + 1).astype("i4").astype("i1"))
    assert_same(lib.axpby(a.astype("f2"), a.astype("f2"), alpha=0.5), (1.5 * a).astype("f2"))
    assert_same(pickle.loads(pickle.dumps(lib.axpby.default))(a, a), 2 * a)
    refused(TypeError, "allowed dtypes: int8", lambda: lib.axpby(a > 0, a > 0))
    refused(TypeError, "Did you mean 'alpha'", lambda: lib.axpby(a, b, alpah=1))
    refused(AttributeError, "Did you mean 'axpby'", lambda: lib.axbpy)
    fused = ops.compile(lambda x: lib.axpby(x, x, alpha=2).sum())
    assert fused(a) == 3 * a.sum() and len(fused.explain(a).kernels) == 1


def test_pytorchs_entries_for_add(library):
    entries = yaml.load(NATIVE.read_text(), yaml.CSafeLoader)
    own = [entry for entry in entries if entry["func"].startswith(("add.", "add_."))]
    body = "namespace ufunc {\ntemplate <class T> T add(T a, T b, T k) { return a + k * b; }\n}"
    with pytest.warns(UserWarning, match="ComplexHalf"):
        lib = library(yaml.dump(own), "add.h", body)
    rng = np.random.default_rng(0)
    for dtype in ("bool", "uint8", "int64", "bfloat16", "float64", "complex64"):
        a, b = (random_array(rng, 19, dtype) for _ in range(2))
        assert_same(lib.add(a, b), a + b)
    assert_same(lib.add(np.int32([1]), 0.5), np.float32([1.5]))


def test_overrides_take_precedence(library, target):
    lib = library(
        """\
- func: f(Tensor x, Tensor y) -> Tensor
  ufunc_inner_loop:
    Generic: plain (All, Bool)
    ScalarOnly: quotient (Int)
    CPUScalar: branchy (Double)
    CPUVector: blended (Float)
""",
        "k.h",
        """#include <cmath>
namespace ufunc {
template <class T> T plain(T x, T y) { return x + y / 2; }
template <class T> T quotient(T x, T y) { return x / y; }
template <class T> T branchy(T x, T y) { return x > 3 ? std::exp(y) : tanh(x); }
template <class T> T blended(T x, T y) {
  return where(x > 3 && y != 0, exp(-y) * 0.1, T(0.5) + x.sqrt());
}
}""",
    )
    x, y = np.arange(19), np.arange(1, 20)
    assert_same(lib.f(x, -y), x - y // 2)
    assert_same(lib.f(x > 3, y > 0), x > 3)
    assert_same(lib.f(np.int32(50 * x), np.int32(y)), np.int32(50 * x // y))
    assert_same(lib.f(x * 1.0, y * 1.0), np.where(x > 3, np.exp(y), np.tanh(x)), ulps=4)
    wanted = np.where(x > 3, np.exp(-y) * 0.1, 0.5 + np.sqrt(x))
    assert_same(lib.f(np.float32(x), np.float32(y)), np.float32(wanted), ulps=4)


def test_what_each_kind_of_t_offers(library):
    unary = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh "
    unary += "tanh asinh atanh sigmoid erf erfc lgamma floor ceil trunc abs rsqrt"
    binary = "pow atan2 hypot copysign fmod minimum maximum"
    terms = [f"{n}(x)" for n in unary.split()] + [f"{n}(x, 0.5)" for n in binary.split()]
    lib = library(
        """\
- func: f(Tensor x) -> Tensor
  ufunc_inner_loop: {Generic: f (Float), ScalarOnly: f (Double)}
- func: z(Tensor x) -> Tensor
  ufunc_inner_loop: {Generic: z (ComplexFloat), ScalarOnly: z (ComplexDouble)}
""",
        "k.h",
        f"namespace ufunc {{ template <class T> T f(T x) {{ return {' + '.join(terms)}; }}\n"
        "template <class T> T z(T x) { return exp(x) / conj(x) - 2 * log(x) + abs(x); } }",
    )
    x = np.linspace(0.1, 0.9, 19)
    wanted = ops.ufunc(
        lambda x: (
            sum(getattr(ops, n)(x) for n in unary.split())
            + sum(getattr(ops, n)(x, 0.5) for n in binary.split())
        )
    )(x)
    z = x + 1j * x[::-1]
    for real, pair in (("f4", "c8"), ("f8", "c16")):
        assert_same(lib.f(x.astype(real)), wanted.astype(real), ulps=16)
        formula = np.exp(z) / np.conj(z) - 2 * np.log(z) + abs(z)
        np.testing.assert_allclose(lib.z(z.astype(pair)), formula, atol=30 * np.finfo(real).eps)


def test_generated_variants_alias_as_promised(library):
    lib = library(
        """\
- func: n::scale_(Tensor(a!) self, float by=2) -> Tensor(a!)
  autogen: scale, scale.out
- func: n::track(Tensor x, Tensor(a!) total, Tensor? weight=None) -> Tensor
  autogen: track_functional, track.out
- func: n::bump_(Tensor(a!)[] self, Tensor?[] by) -> ()
  autogen: bump, bump.out
- func: n::stats(Tensor x, int dim, ScalarType? dtype=None) -> (Tensor, int, Tensor[])
  autogen: stats.out
""",
        "k.py",
        """\
def scale_(self, by):
    return self * by
def track(x, total, weight):
    x = x if weight is None else x * weight
    return x - total, total + x.sum(0)
def bump_(self, by):
    return [x if y is None else x + y for x, y in zip(self, by)]
def stats(x, dim, dtype):
    return x.sum(dim, dtype), x.shape[dim], [x.min(dim), x.max(dim)]
""",
    )
    x, out, total = np.arange(6.0).reshape(2, 3), np.zeros((2, 3)), np.ones(3)
    assert_same(lib.scale(x), 2 * x)
    assert lib.scale(x, 3, out=out) is out and (out == 3 * x).all()
    assert lib.scale_(out) is out and (out == 6 * x).all()

    result, new = lib.track_functional(x, total)
    assert (result == x - 1).all() and (new == [4, 6, 8]).all() and (total == 1).all()
    assert (lib.track(x, total, x) == x * x - 1).all() and (total == [10, 18, 30]).all()
    assert lib.track(x, total, out=out) is out and (out[0] == [-10, -17, -28]).all()
    assert (total == [13, 23, 37]).all()

    a, b, c, d = np.ones(2), np.ones(3), np.zeros(2), np.zeros(3)
    assert [v.tolist() for v in lib.bump([a, b], [a, None])] == [[2, 2], [1, 1, 1]]
    assert lib.bump([a, b], [None, b], out=[c, d]) is None and (c[0], d[0], b[0]) == (1, 2, 1)
    assert lib.bump_([a, b], [a, d]) is None and (a[0], b[0]) == (2, 3)

    sums, count, (low, high) = lib.stats(x, 1, "float32")
    assert (sums.dtype, count, low[1], high[1]) == ("f4", 3, 3, 5) and type(count) is int
    assert lib.stats(x, 1, out0=a, out2=[c, d[:2]]) == 3 and (a[1], c[1], d[1]) == (12, 3, 5)


def test_missing_bodies_are_reported_with_the_rest(library):
    schemas = "- func: foo(Tensor x) -> Tensor\n- func: g(Tensor x) -> Tensor\n- func: h(x) -> ()"
    with pytest.raises(ops.OpsmithError) as caught:
        library(schemas, "k.py", "def fooo(x): ...\ndef g(x, y): ...")
    for wanted in ("1:9: foo: no source defines", "'fooo'", "2:9: g: its body g(x, y)", "3:11:"):
        assert wanted in str(caught.value)


def test_a_default_stays_text(library):
    text = '*/ #error ");__import__(1)'
    lib = library(
        f"- func: |\n    f(Tensor x, str lambda='{text}') -> Tensor",
        "k.py",
        "def f(x, s):\n    return x + len(s)",
    )
    assert lib.f(np.zeros(1)) == len(text)
