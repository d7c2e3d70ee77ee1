"""Runs a program twice, with and without opsmith, each in a world of its own, and compares them.

A program defines `f`, and may define `arguments()` and `change()`. Names in capitals are its state.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import linecache
import math
import operator
import random
import sys
import textwrap
import types
import typing
import warnings

import numpy as np
import pytest

import opsmith as ops

_MODULES = collections, copy, dataclasses, enum, functools, itertools, math, operator, random
_numbers = itertools.count()
EACH = pytest.mark.parametrize("decorate", [ops.jit, ops.compile, ops.ufunc])
X = np.array([1.5, -2.0, 4.0])


def programs(text):
    """Each starts with its name, as a comment."""
    parts = [part.partition("\n") for part in text.split("\n# ")[1:]]
    return pytest.mark.parametrize("text", [pytest.param(x, id=name) for name, _, x in parts])


def world(text, decorate=None, file=None, **names):
    text, file = textwrap.dedent(text).strip() + "\n", file or f"<world {next(_numbers)}>"
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    scope = {x.__name__: x for x in (*_MODULES, contextlib, types, typing)}
    scope |= {"np": np, "ops": ops, "__name__": "builtins", **names}
    scope |= {"arguments": lambda: (np.array([1.5, -2.0, 4.0]),), "change": lambda: None}
    scope["jit"] = ops.jit if decorate else lambda function: function
    exec(compile(text, file, "exec"), scope)
    scope["f"] = decorate(scope["f"]) if decorate else scope["f"]
    return scope


def _is_tensor(x):
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def _array(x):
    if _is_tensor(x):
        own = x.detach().resolve_conj().resolve_neg()
        return own.float().numpy() if "bfloat16" in str(x.dtype) else own.numpy()
    return np.asarray(x) if "jax" in type(x).__module__ else x


def _parts(x):
    """None for what has none."""
    if isinstance(x, dict):
        return list(x.items())
    if isinstance(x, tuple | list | collections.deque):
        return list(x)
    if isinstance(x, slice):
        return [x.start, x.stop, x.step]
    if isinstance(x, BaseException):
        return [x.args, vars(x)]
    is_own = type(x).__module__ in ("builtins", "types", "collections") and not callable(x)
    state = is_own and object.__getstate__(x)
    return [state] if state else None


def _arrays(x):
    if isinstance(own := _array(x), np.ndarray):
        return [own]
    return [array for part in _parts(x) or () for array in _arrays(part)]


def assert_equal(got, wanted, exact_types=True, place="result"):
    if exact_types and not (
        isinstance(wanted, tuple) or all(isinstance(x, np.generic) for x in (got, wanted))
    ):
        assert type(got).__name__ == type(wanted).__name__, f"{place}: {got!r} is not {wanted!r}"
    if (parts := _parts(wanted)) is not None:
        own = _parts(got)
        assert len(own) == len(parts), f"{place}: {got!r} is not {wanted!r}"
        for k, pair in enumerate(zip(own, parts, strict=True)):
            assert_equal(*pair, exact_types, f"{place}[{k}]")
    elif isinstance(_array(wanted), np.ndarray | np.number | float | complex) or _is_tensor(got):
        if exact_types and hasattr(wanted, "dtype"):
            assert got.dtype == wanted.dtype, place
        got, wanted = np.asarray(_array(got)), np.asarray(_array(wanted))
        assert got.shape == wanted.shape, place
        if wanted.dtype.kind not in "fc":
            return np.testing.assert_array_equal(got, wanted, place)
        room = 50 * float(max(np.finfo(x.dtype).eps for x in (got, wanted) if x.dtype.kind in "fc"))
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(got, wanted, room, room * scale, err_msg=place)
    elif " at 0x" not in repr(wanted):
        assert repr(got) == repr(wanted) or got == wanted, f"{place}: {got!r} is not {wanted!r}"


def _call(scope, seed, call):
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    args = scope["arguments"]()
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(printed := io.StringIO()),
    ):
        try:
            result = call(scope["f"], *args)
        except Exception as error:
            result = error
    state = {name: x for name, x in scope.items() if name.isupper()}
    draws = random.random(), np.random.random()
    shared = [[np.shares_memory(a, b) for b in _arrays([args, state])] for a in _arrays(result)]
    return result, {"arguments": args, "state": state, "draws": draws}, printed.getvalue(), shared


def agrees(text, decorate=ops.jit, may_refuse=False, rounds=3, call=operator.call, **names):
    """Whether it ran. Under `ufunc` and `compile`, results are new arrays."""
    theirs, ours, is_jit = world(text, **names), world(text, decorate, **names), decorate is ops.jit
    for seed in range(rounds):
        got, effects, *others = _call(ours, seed, call)
        if isinstance(got, ops.OpsmithError) and may_refuse:
            return False
        wanted, *right = _call(theirs, seed, operator.call)
        if isinstance(got, Exception) and not isinstance(wanted, Exception):
            raise got
        if isinstance(got, ops.OpsmithError):
            assert isinstance(got, type(wanted)), f"{got!r} is not {wanted!r}"
        else:
            assert_equal(got, wanted, is_jit or isinstance(wanted, Exception))
        assert_equal(effects, right[0], place="effects")
        assert not is_jit or others == right[1:], "what it prints, or which arrays share memory"
        theirs["change"](), ours["change"]()
    return True
