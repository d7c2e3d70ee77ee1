"""A body's own errors, and the refusal of what is not known."""

import enum
import time

import numpy as np
import pytest
from worlds import EACH, X, agrees, world

import opsmith as ops


@pytest.mark.parametrize("decorate", [ops.compile, ops.ufunc])
@pytest.mark.parametrize("error", ["Bad(3, 'no')", "Bad(7, f'not {v:.1f}')", "KeyError(v + 1)"])
def test_an_error_keeps_its_class_and_arguments(decorate, error):
    text = f"""
    class Bad(Exception):
        def __init__(self, code, why): super().__init__(why); self.code = code
    def f(x):
        v = x if {decorate is ops.ufunc} else x.min()
        if v < 0: raise {error}
        return x * 2
    """
    ours, errors = world(text, decorate), []
    for function, x in (
        (ours["f"].__wrapped__, X[1]),
        (ours["f"], X),
        (ours["f"].inplace, X.copy()),
    ):
        with pytest.raises((ours["Bad"], KeyError)) as caught:
            function(x)
        errors.append((type(caught.value), caught.value.args, vars(caught.value)))
    assert errors[1:] == errors[:1] * 2


@EACH
@pytest.mark.parametrize(
    "call",
    ["open('file')", "os.getpid()", "eval('1')", "next(STEPS)", "globals()"],
)
def test_what_is_not_known_is_refused_at_its_line(decorate, call):
    text = f"""
    import os
    STEPS = itertools.count()
    def f(x):
        return x + {call}
    """
    with pytest.raises(ops.OpsmithError, match=r">:4: "):
        world(text, decorate)["f"](X)


def test_a_refusal_leaves_the_modes_alone():
    before, text = np.geterr(), "def f(x):\n with np.errstate(all='raise'): return x + open('a')"
    assert not agrees(text, ops.compile, may_refuse=True) and np.geterr() == before


@pytest.mark.slow(every=3)
@EACH
def test_recursion_on_a_number_ends(decorate):
    text = "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\ndef f(x): return x + fib(N)"
    start = time.process_time()
    assert agrees(text, decorate, N=10)
    agrees(text.replace("fib(N)", "fib(27)"), decorate, may_refuse=True, rounds=1)
    assert time.process_time() - start < 60


@pytest.mark.parametrize("result", ["Sign.UP", "Sign.UP if x > 0 else Sign.DOWN", "x, Metres(2)"])
def test_a_subclass_of_a_number_is_no_result_of_a_graph(result):
    text = f"""
    Sign = enum.IntEnum("Sign", "UP DOWN")
    class Metres(float): pass
    def f(x): return {result}
    """
    for decorate in (ops.compile, ops.ufunc):
        with pytest.raises(ops.OpsmithError, match="would be a plain number"):
            world(text, decorate)["f"](np.float64(2))
    np.testing.assert_equal(world(text, ops.ufunc)["f"](X), np.vectorize(world(text)["f"])(X))


def test_an_enumeration_of_the_data_is_checked():
    Numbered, Plain = enum.IntEnum("Numbered", "A B"), enum.Enum("Plain", "A B")
    first = ops.jit(lambda x, cls: cls(int(x[0])))
    assert first(np.array([2]), Numbered) is Numbered.B
    with pytest.raises(ValueError, match="not a valid Numbered"):
        first(np.array([3]), Numbered)
    with pytest.raises(ops.OpsmithError, match="which member of Plain"):
        first(np.array([2]), Plain)
