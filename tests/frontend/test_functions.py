"""Every elementwise function, in every dtype, against NumPy."""

import itertools
import math

import numpy as np
import pytest
import scipy.special
from support import DTYPES, FLOATS, all_of, assert_same, inf, kind, nan, random_array, specials

import opsmith as ops
from opsmith.ir.dtypes import as_dtype
from opsmith.operators.engine.arguments import Operand
from opsmith.operators.operator import engine_of

EXACT_UNARY = (
    "abs negative positive sign square ceil floor trunc bitwise_invert logical_not isnan isinf "
    "isfinite signbit real imag conj sqrt"
).split()
CLOSE_UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh cbrt"
).split()
EXACT_BINARY = (
    "add subtract multiply divide floor_divide remainder fmod equal not_equal less less_equal "
    "greater greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor "
    "bitwise_left_shift bitwise_right_shift copysign nextafter"
).split()
CLOSE_BINARY = "atan2 hypot logaddexp".split()
COMPLEX = (
    "abs negative positive sign square real imag conj sqrt exp log isnan isinf isfinite".split()
)
COMPLEX += "logical_not add subtract multiply equal not_equal logical_and".split()


def numpy_result(name, *arrays):
    """NumPy's answer, or None if it has none. Half types are computed in float32."""
    dtype = arrays[0].dtype
    halves = dtype.name in ("float16", "bfloat16") and name != "nextafter"
    try:
        with np.errstate(all="ignore"):
            result = getattr(np, name)(*(a.astype(np.float32) if halves else a for a in arrays))
            return result.astype(dtype) if halves and result.dtype == np.float32 else result
    except TypeError:
        return None


def check_against_numpy(names, arrays):
    if kind(arrays[0].dtype) == "c":
        names = [name for name in names if name in COMPLEX]
    wanted = {name: numpy_result(name, *arrays) for name in names}
    for name in [name for name in names if wanted[name] is None]:
        del wanted[name]
        with pytest.raises(TypeError, match=r"not defined for"):
            getattr(ops, name)(*arrays)
    results = all_of([getattr(ops, name) for name in wanted], len(arrays))(*arrays)
    for name, got in zip(wanted, results, strict=True):
        close = name in CLOSE_UNARY + CLOSE_BINARY or kind(arrays[0].dtype) == "c"
        # ml_dtypes keeps the first zero's sign where C takes the second's.
        assert_same(got, wanted[name], 4 * close, signs=name != "nextafter", note=name)


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("dtype", DTYPES)
def test_unary(dtype, target):
    x = np.concatenate([specials(dtype), random_array(np.random.default_rng(0), 67, dtype)])
    check_against_numpy(EXACT_UNARY + (CLOSE_UNARY if kind(dtype) in "fc" else ["exp"]), [x])


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("dtype", DTYPES)
def test_binary(dtype, target):
    pairs = [grid.ravel() for grid in np.meshgrid(specials(dtype), specials(dtype))]
    check_against_numpy(EXACT_BINARY + CLOSE_BINARY, pairs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pow_minimum_and_maximum_on_special_values(dtype, target):
    x, y = (grid.ravel() for grid in np.meshgrid(specials(dtype), specials(dtype)))
    power, least, greatest = all_of([ops.pow, ops.minimum, ops.maximum], 2)(x, y)
    with np.errstate(all="ignore"):
        assert_same(power, np.power(x, y), 4)
    assert_same(least, np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y)))
    assert_same(greatest, np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_exponents_mean_what_pow_does(dtype):
    exponents = [0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 2.5]
    x = specials(dtype)
    results = all_of([lambda x, e=e: x**e for e in exponents], 1)(x)
    for exponent, got in zip(exponents, results, strict=True):
        with np.errstate(all="ignore"):
            assert_same(got, np.power(x, np.full_like(x, exponent)), 4, note=str(exponent))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_integer_powers_and_divisors(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(specials(dtype), np.arange(70, dtype=dtype)))
    functions = [np.power, np.gcd, lambda x, y: x**5, lambda x, y: x // 7, lambda x, y: x % 10]
    for function, got in zip(functions, all_of(functions, 2)(x, y), strict=True):
        assert_same(got, function(x, y))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_of_random_floats_are_exact(dtype, target):
    rng = np.random.default_rng(1)
    x, y = (rng.standard_normal((2, 5000)) * 10 ** rng.uniform(-6, 6, (2, 5000))).astype(dtype)
    x[:1000] = y[:1000] * rng.integers(1, 1000, 1000)
    check_against_numpy(["fmod", "remainder", "floor_divide"], [x, y])


def test_extras_against_scipy():
    x = np.concatenate([np.linspace(-6, 6, 67), [0.0, -0.0, nan]])
    erf = scipy.special.erf
    cases = {
        ops.erf: erf(x),
        ops.erfc: scipy.special.erfc(x),
        ops.sigmoid: scipy.special.expit(x),
        ops.relu: np.maximum(x, 0),
        ops.silu: x * scipy.special.expit(x),
        ops.softplus: np.log1p(np.exp(x)),
        ops.gelu: 0.5 * x * (1 + erf(x / math.sqrt(2))),
        ops.elu: np.where(x > 0, x, np.expm1(x)),
        ops.leaky_relu: np.where(x > 0, x, 0.01 * x),
        ops.lgamma: scipy.special.gammaln(x),
        ops.round: np.round(x),
    }
    for function, got in zip(cases, all_of(list(cases), 1)(x), strict=True):
        np.testing.assert_allclose(
            got, cases[function], rtol=1e-13, atol=1e-15, err_msg=str(function)
        )
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    np.testing.assert_allclose(
        ops.gelu(x, approximate="tanh"), 0.5 * x * (1 + np.tanh(inner)), atol=1e-14
    )


def test_other_numpy_spellings():
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.array([-2.75, -1, 0, 0.3, 12.5, nan])] * 2))
    unary = [np.fabs, np.rint, np.deg2rad, np.degrees, np.sinc, np.reciprocal, np.angle]
    unary += [lambda x: np.round(x, 1), lambda x: np.modf(x)[0], lambda x: np.clip(x, -1, 1)]
    functions = [lambda x, y, f=f: f(x) for f in unary]
    functions += [np.fmax, np.fmin, np.heaviside, np.logaddexp2, np.float_power]
    for function, got in zip(functions, all_of(functions, 2)(x, y), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, function(x, y), rtol=1e-14, atol=1e-16)


def test_clip():
    x = np.array([0, 5, 200, 255], np.uint8)
    assert_same(ops.clip(x, -1, 300), x)
    assert_same(ops.clip(x, min=5), np.array([5, 5, 200, 255], np.uint8))
    assert_same(ops.clip(x, max=5), np.array([0, 5, 5, 5], np.uint8))
    assert_same(ops.ufunc(lambda x: np.clip(x, -1, 300))(x), x)
    assert_same(ops.clip(np.array([nan, -inf, 0.5]), 0, 1), np.array([nan, 0, 0.5]))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_functions_over_their_range(dtype):
    rng, info = np.random.default_rng(2), np.finfo(dtype)
    sizes = 2 ** rng.uniform(info.minexp - 10, info.maxexp - 1, 500)
    z = np.concatenate([sizes, rng.uniform(0.99, 1.01, 500)]) * np.exp(
        1j * rng.uniform(-4, 4, 1000)
    )
    z = np.concatenate([z, [complex(inf, 1), complex(-inf, 1), complex(1, inf), info.max]]).astype(
        dtype
    )
    root, logarithm, size = all_of([ops.sqrt, ops.log, ops.abs], 1)(z)
    assert_same(root, np.sqrt(z), 4)
    assert_same(logarithm, np.log(z), 8)
    assert_same(size, np.abs(z), 4)
    a, b = random_array(rng, (2, 67), dtype)
    functions = [np.divide, np.power, lambda a, b: a**3, lambda a, b: a * 2j + 1]
    for function, got in zip(functions, all_of(functions, 2)(a, b), strict=True):
        assert_same(got, function(a, b), 32)


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("source", DTYPES)
def test_casts(source, target):
    rng = np.random.default_rng(3)
    x = np.concatenate([random_array(rng, 67, source), specials(source)])
    results = all_of([lambda x, to=to: x.astype(to) for to in DTYPES], 1)(x)
    assert (np.ones(16, np.longdouble) * 2 == 2).all(), "the x87 registers were left in use"
    with np.errstate(all="ignore"):
        for to, got in zip(DTYPES, results, strict=True):
            plain = x.real if kind(source) == "c" and kind(to) not in "cb" else x
            defined = np.ones(x.shape, bool)
            if kind(source) in "fc" and kind(to) in "iu":
                plain = plain.astype(np.float64)
                defined = (plain > np.iinfo(to).min - 1) & (plain < np.iinfo(to).max)
            assert_same(got[defined], plain[defined].astype(to), note=to)


def test_floats_beyond_an_integer_type_saturate(target):
    got = ops.ufunc(lambda x: x.astype("int32"))(np.array([1e30, -1e30, nan, inf], np.float32))
    assert got.tolist() == [2**31 - 1, -(2**31), 0, 2**31 - 1]


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_half_value_converts_and_ties_round_to_even(dtype, target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        assert_same(ops.ufunc(lambda x: x.astype("float32"))(halves), wide)
        ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
        x = np.concatenate(
            [wide, ties, np.nextafter(ties, np.float32(inf)), np.nextafter(ties, -np.float32(inf))]
        )
        narrow = ops.ufunc(lambda x: x.astype(dtype))
        assert_same(narrow(x), x.astype(dtype))
        if dtype == "float16":
            x = ties.astype(np.float64) * (1 + 1e-12)
            assert_same(narrow(x), x.astype(dtype))


@pytest.mark.parametrize("name", ["add", "divide", "pow", "atan2", "less", "bitwise_left_shift"])
def test_promotion_is_numpys(name):
    operator = getattr(ops, name)
    real = [np.ones(1, d) for d in DTYPES if d != "bfloat16" and (kind(d) != "c" or name == "add")]
    others = [*real, 1, 1.0, *([1j] if name == "add" else [])]
    for a, b in itertools.product(real, others):
        weak = not isinstance(b, np.ndarray)
        arguments = (Operand(as_dtype(a.dtype)), Operand(as_dtype(np.asarray(b).dtype), weak, weak))
        try:
            wanted = getattr(np, name)(a, b).dtype
        except TypeError:
            with pytest.raises(TypeError):
                engine_of(operator).specialiser.graph(arguments)
        else:
            assert (
                engine_of(operator).specialiser.graph(arguments).outputs[0].dtype.numpy == wanted
            ), (a, b)


def test_bfloat16_promotion():
    x = np.ones(3, "bfloat16")
    mix = ops.ufunc(lambda x, a, b, c: (x * 0.5, x + a, x + b, x + c))
    results = mix(x, *(x.astype(dtype) for dtype in ("int8", "float16", "int32")))
    assert [r.dtype.name for r in results] == ["bfloat16", "bfloat16", "float32", "float64"]


def test_integers_compare_exactly():
    compare = all_of([ops.less, ops.equal, ops.greater_equal], 2)
    unsigned = np.array([0, 2**63, 2**64 - 1, 2**53 + 1], np.uint64)
    small = np.array([-128, 0, 127], np.int8)
    cases = [(unsigned, np.array([-1, 2**63 - 1, -1, 2**53]))]
    cases += [(x, n) for x in (small, unsigned) for n in (-300, -1, 0, 127, 300, 2**64 - 1)]
    for a, b in cases:
        for got, wanted in zip(compare(a, b), (a < b, a == b, a >= b), strict=True):
            assert_same(got, wanted)
    assert_same(ops.ufunc(lambda x: (x < 300) & (x > -(10**30)))(small), np.ones(3, bool))
