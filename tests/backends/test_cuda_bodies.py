"""A C++ body means on CUDA what it means on a CPU."""

import numpy as np
import pytest
import scipy.special
from on_gpu import download, upload
from support import assert_same, inf, nan

import opsmith as ops

UNARY = """abs sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
    tanh asinh acosh atanh floor ceil trunc rint erf erfc lgamma sigmoid rsqrt""".split()
BINARY = "pow atan2 hypot copysign fmod minimum maximum".split()
OTHERS = {
    "lgamma": scipy.special.gammaln,
    "sigmoid": scipy.special.expit,
    "rsqrt": lambda x: x**-0.5,
}


def oracle(name):
    return OTHERS.get(name) or getattr(np, name, None) or getattr(scipy.special, name)


def picked(expressions):
    """An expression that gives the one that `which` numbers."""
    text = "T(0)"
    for index, expression in enumerate(expressions):
        text = f"where(which == T({index}), T({expression}), {text})"
    return text


def quotient(x, y):
    return (x - np.fmod(x, y)) // y


# For each row of the manual's table, C++ expressions and what NumPy makes of them.
ROWS = {
    "functions": [
        *((f"{n}(x)", lambda x, y, n=n: oracle(n)(x)) for n in UNARY),
        *((f"{n}(x, y)", oracle(n)) for n in BINARY),
        ("fma(x, y, x)", lambda x, y: x * y + x),
        ("isnan(x)", lambda x, y: np.isnan(x)),
        (
            "[](T a, T b) { return (a += b, a *= 2, a -= 1, a /= b); }(x, y)",
            lambda x, y: ((x + y) * 2 - 1) / y,
        ),
    ],
    "vectors": [
        ("x % y", np.fmod),
        ("-x + y.sqrt() * 0.5", lambda x, y: -x + np.sqrt(y) / 2),
        (
            "where(x > y && !(x == 2) || x < 0, x, y)",
            lambda x, y: np.where((x > y) & (x != 2) | (x < 0), x, y),
        ),
        ("~(x <= y) ^ (x != 2)", lambda x, y: ~(x <= y) ^ (x != 2)),
    ],
    "integers": [
        ("x / y", quotient),
        ("x % y", np.fmod),
        ("(x & y) | (~x ^ y)", lambda x, y: (x & y) | (~x ^ y)),
        (
            "((x & 15) << (y & 3)) + (x >> (y & 3))",
            lambda x, y: ((x & 15) << (y & 3)) + (x >> (y & 3)),
        ),
        ("abs(x) + maximum(x, y)", lambda x, y: abs(x) + np.maximum(x, y)),
    ],
    "standard": [
        ("std::max(x, T(0))", lambda x, y: np.where(x < 0, 0, x)),
        ("std::min(y, x)", lambda x, y: np.where(x < y, x, y)),
        ("std::clamp(x, T(0), T(1))", lambda x, y: np.clip(x, 0, 1)),
        ("x * M_PI + M_SQRT1_2 * M_2_SQRTPI", lambda x, y: x * np.pi + (2 / np.pi) ** 0.5),
        ("x > 0 ? INFINITY : NAN", lambda x, y: np.where(x > 0, inf, nan)),
        (
            "std::isfinite(x) ? int64_t(x * 4) + std::int32_t(1) : 0",
            lambda x, y: np.where(np.isfinite(x), np.trunc(x * 4) + 1, 0),
        ),
        ("std::numeric_limits<T>::lowest()", lambda x, y: np.finfo(x.dtype).min),
        ("std::numeric_limits<T>::epsilon()", lambda x, y: np.finfo(x.dtype).eps),
        ("-std::numeric_limits<T>::infinity()", lambda x, y: -inf),
        ("std::numeric_limits<int16_t>::min()", lambda x, y: -32768),
        ("std::abs(x) + std::pow(y, 2) + std::sqrt(4)", lambda x, y: abs(x) + y**2 + 2),
        (
            "std::is_same_v<T, float> + std::is_floating_point<T>::value",
            lambda x, y: 1 + (x.dtype == "f4"),
        ),
    ],
    "complex": [
        ("x * y - x / y + -x + 2", lambda x, y: x * y - x / y - x + 2),
        ("x.real() - y.imag()", lambda x, y: x.real - y.imag),
        ("conj(x) + abs(y)", lambda x, y: x.conj() + abs(y)),
        ("exp(x) + log(y)", lambda x, y: np.exp(x) + np.log(y)),
        ("where(x != y, x, T(7))", lambda x, y: np.where(x != y, x, 7)),
    ],
}
TABLE = {name: (picked(text for text, _ in rows), rows) for name, rows in ROWS.items()}


def library(folder, key, expression):
    (folder / "ops.yaml").write_text(
        "- func: n::f(Tensor x, Tensor y, *, Scalar which=0) -> Tensor\n"
        f"  ufunc_inner_loop: {{{key}: f (AllAndComplex)}}\n"
    )
    (folder / "k.h").write_text(
        "".join(f"#include <{name}>\n" for name in ("algorithm", "cmath", "cstdint", "limits"))
        + "namespace ufunc {\ntemplate <class T> T f(T x, T y, T which) {\n"
        + f"return {expression};\n}}\n}}"
    )
    return ops.Library.from_yaml(folder / "ops.yaml", folder / "k.h").f


@pytest.mark.slow(every=6)
@pytest.mark.parametrize(
    ("row", "key", "dtype"),
    [
        ("functions", "Generic", "float32"),
        ("functions", "ScalarOnly", "float64"),
        ("vectors", "Generic", "float64"),
        ("integers", "Generic", "int8"),
        ("integers", "ScalarOnly", "int64"),
        ("standard", "ScalarOnly", "float32"),
        ("standard", "ScalarOnly", "float64"),
        ("complex", "Generic", "complex64"),
        ("complex", "ScalarOnly", "complex128"),
    ],
)
def test_the_manuals_table(gpu, tmp_path, row, key, dtype):
    expression, rows = TABLE[row]
    f = library(tmp_path, key, expression)
    if row == "integers":
        x, y = np.array([[-100, 7, 0, 127, -9], [7, -2, 3, 2, -9]], dtype)
    elif row == "complex":
        x, y = np.array([[1 + 2j, -0.5j, 3], [2 - 1j, 1 + 1j, 3]], dtype)
    else:
        x, y = np.array([[0.3, -0.6, 2, 7.5, nan], [1.5, 2, 0.25, 3, 1]], dtype)
    for which, (text, formula) in enumerate(rows):
        with np.errstate(all="ignore"):
            wanted = np.broadcast_to(formula(x, y), x.shape).astype(dtype)
        for got in (f(x, y, which=which), download(f(upload(x), upload(y), which=which))):
            assert_same(got, wanted, ulps=16, signs=False, note=text)


def test_inner_loops_and_functors(gpu, tmp_path):
    (tmp_path / "ops.yaml").write_text("""\
- func: n::f(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  ufunc_inner_loop:
    Generic: f (Float, Double)
    CUDAFunctor: Both (Double)
    CUDAFunctorOnSelf: OnSelf (Double)
    CUDAFunctorOnOther: OnOther (Double)
""")
    (tmp_path / "k.h").write_text("""\
#include <cmath>
namespace ufunc {
template <class T> T f(T self, T other, T alpha) { return maximum(self, alpha * other); }
template <class T> struct Both {
  T alpha;
  __device__ Both(T alpha) : alpha(alpha) {}
  __device__ T operator()(T self, T other) const { return 100 + self + alpha * other; }
};
template <class T> struct OnSelf {
  T sum;
  __device__ OnSelf(T other, T alpha) : sum(200 + alpha * other) {}
  __device__ T operator()(T self) const { return sum + self; }
};
template <class T> struct OnOther {
  T self, alpha;
  __device__ OnOther(T self, T alpha) : self(self), alpha(alpha) {}
  __device__ T operator()(T other) const { return 300 + self + alpha * other; }
};
}""")
    f = ops.Library.from_yaml(tmp_path / "ops.yaml", tmp_path / "k.h").f
    one, single = upload(np.ones(1)), upload(np.ones(1, "f4"))
    found = [
        f(single, single, alpha=2),
        f(one, one, alpha=2),
        f(one, 3, alpha=2),
        f(3, one, alpha=2),
    ]
    assert [download(x).item() for x in found] == [2, 103, 207, 305]
    assert f(np.ones(1), np.ones(1), alpha=2) == 2
