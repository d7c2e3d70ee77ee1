"""Every public callable of several libraries, and every attribute of an array, is used in a body.

Each gets the first few arguments that Python accepts. The captured state then changes, and the body
is called again. Only Python's result, effects and aliasing will do, or else an OpsmithError. A
seeded slice runs by default, and `make sweep` runs them all.
"""

import builtins
import collections
import copy
import functools
import io
import itertools
import math
import operator
import os
import random
import warnings
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
import torch
from support import interpreted
from worlds import agrees, world

import opsmith as ops

SLICE, FORMS = 60, 2  # of the names, and of the calls of each
# Without opsmith these would read the terminal, write files, or change the process for good.
UNTRIED = """breakpoint copyright credits exit help input license open quit numpy.info numpy.test
    numpy.save numpy.savez numpy.savez_compressed numpy.savetxt numpy.memmap numpy.seterr
    numpy.seterrcall numpy.setbufsize numpy.set_printoptions numpy.show_config numpy.show_runtime
    ndarray.dump ndarray.tofile""".split()
# Their elements are whatever the memory held.
UNSET = """empty empty_like ndarray recarray new new_empty new_empty_strided resize_
    resize_as_ __class__""".split()
# The place of a table that must be sorted. NumPy does not say what any other gives.
TABLES = {"numpy.searchsorted": 0, "ndarray.searchsorted": 0, "numpy.interp": 1}

PROGRAM = """
W, I = array([3.0, 1.0, 2.0]), array([2, 0, 1])
M = array([[2.0, 1.0, 0.5], [1.0, 3.0, 0.0], [0.5, 0.0, 4.0]])
K, S, L, D, T = 2, 0.75, [3.0, 1.0, 2.0], {{"a": 1.0, "b": 2.0}}, "a b"
def g(*args): return S + args[0] if args else S
def arguments():
    return array([0.5, -2.0, 4.0]), array([[1, 2, 3], [6, 5, 4], [7, 9, 8.5]]), 2
def change():
    global K, S, T
    K, S, T = 3 - K, S / 2, T + "c"
    W[:] = array([S, 1.0, K]); M[:] = array([[K, 1, S], [1, 3, 0], [S, 0, 2]])
    I[0] = 2 - I[0]; L[1] += 4; D["a"] += 1
def taken(r):
    return list(itertools.islice(r, 4)) if hasattr(r, "__next__") else r
def f(x, m, n):
{body}
"""
BODIES = {
    "once": " return taken({})",
    "in a loop": " for i in range(n):\n  x[0] += 1\n  r = taken({})\n return r",
}
ARGUMENTS = """x|W|m|M|L|D|x[0]|S|n|K|T|g|x, W|m, M|W, x|m, K|x, n|x, I|x[0], S|S, x[2]|n, K|K, n
    |L, K|L, x[0]|D, 'a'|x, 'shape'|x, float|g, L|g, x|L, L|m, 0, 1|x, I, W|m, 0, I|x, 0, S|x, S, K
    |x, W, W|m, m, M|x > 0, x, W|m, 0, I, M|I|I, I|x > 0|x > 0, S|(n, K)|m, (9,)|float|"""


def _names():
    for module in (builtins, copy, functools, itertools, operator, math, random, collections, np):
        prefix = "" if module is builtins else f"{module.__name__}."
        public = (x for x in dir(module) if not x.startswith("_"))
        yield from (prefix + x for x in public if callable(getattr(module, x)))
    for cls in (np.ndarray, torch.Tensor):
        is_protocol = lambda x: not x.startswith("_") or x.endswith("__")
        yield from (f"{cls.__name__}.{x}" for x in dir(cls) if is_protocol(x))


def _chosen():
    names = [name for name in _names() if name not in UNTRIED]
    return names if {"SWEEP", "EVERY"} & set(os.environ) else random.Random(0).sample(names, SLICE)


def _uses(name):
    """Expressions that may or may not make sense."""
    home, _, member = name.rpartition(".")
    for arguments in map(str.strip, ARGUMENTS.split("|")):
        each = enumerate(arguments.split(", "))
        arguments = ", ".join(f"numpy.sort({x})" if k == TABLES.get(name) else x for k, x in each)
        first, _, rest = arguments.partition(", ")
        if home not in ("ndarray", "Tensor"):
            yield f"{name}({arguments})"
        elif first.removeprefix("numpy.sort(").rstrip(")") in ("x", "W", "m", "M", "I"):
            if member.endswith("_") and first in rest:
                continue  # PyTorch does not say what an update from its own target gives
            is_method = callable(getattr(np.ndarray if home == "ndarray" else torch.Tensor, member))
            yield f"{first}.{member}({rest})" if is_method else f"{first}.{member}"


def _works(text, names):
    scope = world(text, **names)
    with (
        warnings.catch_warnings(action="error"),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        try:
            return scope["f"](*scope["arguments"]()) is not NotImplemented
        except Exception:
            return False


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("name", _chosen())
def test_it_is_pythons_or_refused(name):
    is_torch = name.startswith("Tensor.")
    names = {"numpy": np, "array": torch.tensor if is_torch else np.array}
    program = lambda body, use: PROGRAM.format(body=body.format(use))
    uses = [x for x in dict.fromkeys(_uses(name)) if _works(program(BODIES["once"], x), names)]
    for use in random.Random(name).sample(uses, min(len(uses), FORMS)):
        use = f"{use}.shape" if name.rpartition(".")[2] in UNSET else use
        use = f"{use} == {use}" if name in ("id", "hash") else use  # each world has its own
        print(use)
        for body in BODIES.values():
            agrees(program(body, use), may_refuse=True, **names)
        numeric = program(" return {}", use)
        agrees(numeric, ops.compile, may_refuse=True, call=interpreted, **names)


@pytest.mark.parametrize("name", UNTRIED)
def test_what_reaches_outside_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = f"def f(x): return {name.replace('ndarray', 'x')}('file')"
    for decorate in (ops.jit, ops.compile):
        with pytest.raises(ops.OpsmithError):
            world(text, decorate, numpy=np)["f"](np.ones(3))
    assert not os.listdir()
