"""What a body may contain. The oracle is the same function, run by Python on each element."""

import functools
import math
from math import exp as plain_exp

import numpy as np
import pytest
import scipy.special
from support import assert_same, nan, run_python

import opsmith as ops
from opsmith.operators.operator import engine_of

X = np.concatenate([np.linspace(-4, 4, 64), [0.0, 1.0, -1.0]])
Y = np.roll(X, 17)


def softer(x, cut=1.0):
    if abs(x) < cut:
        return 0.5 * x * x
    return math.fabs(x) - 0.5


def chain(x, y):
    if x < -1 and y > 0:
        z = math.sin(x)
    elif x > 2 or not y < 1:
        z = min(x, y, 3)
    elif -0.5 < x <= y:
        z = max([x, 2 * y])
    else:
        return plain_exp(y)
    return z + softer(y)


def newton(x, y):
    root = abs(x) + 1
    for _ in range(30):
        root = 0.5 * (root + abs(x) / root)
        if root > y * y + 1:
            root -= 0.125
    return root


def escape(x, y):
    z, c = 0j, complex(x / 2, y / 2)
    for step in range(40):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag > 4:
            return step
    return 40


def with_break(x, y):
    total = 0
    for k in (1, 2, 3, 4):
        if x > k:
            continue
        if y > k:
            break
        total += k * x
    return total


def with_a_list(x, y):
    terms = [x]
    if y > 0:
        terms.append(y)
    if x > 0:
        terms += [1.0]
    return sum(terms) / len(terms)


def with_a_table(x, y):
    index = 0
    if x > 0:
        index = 2
    name = "up" if y > 0 else "down"
    return (1.5, 2.5, 3.5)[index] * {"up": x, "down": y}[name]


def with_a_closure(x, y):
    import math as m

    def shifted():
        return m.cos(x)

    if y > 0:
        x = x + 1
        y = shifted()
    return y + sum(x**k for k in range(3))


def with_a_temporary(x, y):
    if x > y:
        held = x
        x, y = y, held
    return x - 2 * y


class Scaler:
    def apply(self, x):
        return math.tanh(x)


BODIES = [
    *(chain, newton, escape, with_break, with_a_list, with_a_table, with_a_closure),
    with_a_temporary,
    lambda x, y: (x and y) + (x or 2),
    lambda x, y: math.floor(x) + math.ceil(y) * round(x * y) - int(y),
    lambda x, y: math.hypot(x, y) + math.atan2(x, y) + math.log(abs(x) + 1, 3) + math.pi,
    lambda x, y: np.where(x > y, np.clip(x, -1, 1), np.maximum(y, 0)) + scipy.special.erf(x),
    lambda x, y: float(x > 0) + divmod(x, 1.5)[1] + pow(y, 2) + np.float32(y),
]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__)
def test_body_means_what_python_says(body):
    wanted = [body(x, y) for x, y in zip(X, Y, strict=True)]
    np.testing.assert_allclose(ops.ufunc(body)(X, Y), wanted, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("helper", [Scaler().apply, functools.partial(softer, cut=2.0), math.sin])
def test_helpers_of_other_kinds(helper):
    helpers = [helper]
    operator = ops.ufunc(lambda x: helper(x) + helpers[0](x))
    np.testing.assert_allclose(operator(X), [2 * helper(x) for x in X], rtol=1e-13)


def test_operators_fuse_into_each_other():
    inner = ops.ufunc(lambda x, *, by=2.0: x * by if x > 0 else x)
    outer = ops.ufunc(lambda x: inner(x, by=3.0) * ops.sqrt(4.0))
    x = X.astype(np.float32)
    assert_same(outer(x), np.where(x > 0, x * 3, x) * 2)
    assert not engine_of(inner).specialiser._compiled


def test_python_meanings():
    x = np.array([-1.5, 2.5, 1e30], np.float32)
    assert ops.ufunc(lambda x: math.floor(x))(x[:2]).tolist() == [-2, 2]
    assert ops.ufunc(lambda x: math.floor(x))(x).dtype == np.int64
    assert_same(ops.ufunc(lambda x: x - math.floor(x))(x), np.array([0.5, 0.5, 0], np.float32))
    a, b = np.array([nan, 1.0]), np.array([1.0, nan])
    assert_same(ops.ufunc(lambda a, b: max(a, b))(a, b), np.array([nan, 1.0]))
    assert_same(ops.ufunc(lambda a, b: min(a, b))(a, b), np.array([nan, 1.0]))
    assert ops.ufunc(lambda n: math.sqrt(n))(np.array([2], np.int8)).tolist() == [math.sqrt(2)]


def test_dtypes_and_types_in_a_body():
    @ops.ufunc
    def body(x):
        assert isinstance(2, int) and not isinstance(x, int | str) and x.dtype == np.float32
        return x.astype(np.int16) + np.int16(np.iinfo(np.int8).max), ops.astype(x, float)

    assert [r.dtype for r in body(np.ones(3, np.float32))] == [np.int16, np.float64]


def test_a_choice_between_numbers_keeps_float32():
    operator = ops.ufunc(lambda x: x * (0.1 if x > 0 else 0.2))
    assert operator(X.astype(np.float32)).dtype == np.float32
    assert "float64" not in engine_of(operator).show("kernels", "float32")


def test_a_raise_fails_only_calls_that_reach_it():
    @ops.ufunc
    def root(x):
        if x < 0:
            raise ValueError("no negatives")
        return math.sqrt(x)

    assert_same(root(np.array([4.0, 9.0])), np.array([2.0, 3.0]))
    with pytest.raises(ValueError, match=r"^no negatives$"):
        root(X)


def halving(x):
    while x > 1:
        x = x / 2
    return x


def until(x):
    while True:
        x = x / 2
        if x < 1:
            return x


def counted(x):
    for _ in range(int(x)):
        x += 1
    return x


@pytest.mark.parametrize(("body", "offset"), [(halving, 1), (until, 3), (counted, 1)])
def test_a_loop_on_data_is_refused_at_its_line_where_the_body_sees_tensors(body, offset):
    line = body.__code__.co_firstlineno + offset
    with pytest.raises(
        ops.OpsmithError, match=rf"test_bodies.py:{line}: .*depend.* on the data.*jit"
    ):
        ops.compile(body)(np.float64(3))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: None, "must return a value"),
        (lambda x: (x, x) if x > 0 else x, "same number of values"),
        (lambda x: x + np.ones(3), "cannot use an array"),
        (lambda x: math.frexp(x), "frexp cannot be used"),
        (lambda x: np.unique(x), "unique cannot be used"),
        (lambda x: x << 1, "not defined for float64"),
        (lambda x: x + "one", "expected a number"),
    ],
)
def test_other_refusals_name_the_place(body, message):
    with pytest.raises(TypeError, match=rf"test_bodies.py:\d+: .*{message}") as caught:
        ops.ufunc(body)(X)
    assert isinstance(caught.value, ops.OpsmithError)


def test_a_function_without_source_branches_too():
    script = """
        import math
        @ops.ufunc
        def f(x):
            if x > 0:
                x = math.sqrt(x)
            return x if x > 1 else -x
        print(f([4.0, 0.25, -3.0]).tolist())
    """
    assert run_python(script).strip() == "[2.0, -0.5, 3.0]"


def test_too_many_paths_are_refused_with_a_remedy():
    scope = {}
    exec("def f(x):\n for _ in range(20):\n  x = x * 2 if x < 1 else x / 3\n return x", scope)
    with pytest.raises(ops.OpsmithError, match=r"<string>:3: .*512 paths.*helper"):
        ops.ufunc(scope["f"])(X)


def test_an_edited_source_file_is_not_believed(tmp_path):
    path, scope = tmp_path / "edited.py", {}
    source = "def f(x):\n    if x > 0:\n        x = x + 1\n    return x\n"
    exec(compile(source, str(path), "exec"), scope)
    path.write_text(source.replace("+ 1", "+ 2"))
    assert ops.ufunc(scope["f"])([1.0]).tolist() == [2.0]
