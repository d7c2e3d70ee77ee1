"""Makes functions from text, with the source that `ops.jit` reads, and compares them with eager."""

import copy
import itertools
import linecache
import math
import textwrap
import warnings
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from support import as_array, as_engine

import opsmith as ops
from opsmith.frontend.capture.passing import Context
from opsmith.ir.interpret import interpret_procedure

_numbers = itertools.count()


def defined(text, **names):
    """The function called `f`."""
    text, file = textwrap.dedent(text).strip() + "\n", f"<program {next(_numbers)}>"
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    scope = {
        "np": np,
        "ops": ops,
        "math": math,
        "itertools": itertools,
        "torch": torch,
        "F": F,
        "__name__": "user",
        **names,
    }
    exec(compile(text, file, "exec"), scope)
    return scope["f"]


def function_of(parameters, statements, **names):
    """`; ` parts the lines."""
    return defined("\n ".join([f"def f({parameters}):", *statements.split("; ")]), **names)


def assert_alike(got, wanted, note=""):
    """Sums may add in another order, and functions differ in the last places."""
    if isinstance(wanted, tuple | list):
        assert len(got) == len(wanted), note
        for k, pair in enumerate(zip(got, wanted, strict=True)):
            assert_alike(*pair, f"{note}[{k}]")
    elif wanted is None or isinstance(wanted, str):
        assert got == wanted, note
    else:
        got, wanted = np.asarray(as_array(got)), np.asarray(as_array(wanted))
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
        if wanted.dtype.kind not in "fc":
            return np.testing.assert_array_equal(got, wanted, note)
        room = 50 * float(np.finfo(wanted.dtype).eps)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, room, room * float(scale), err_msg=note)


def interpreted_jit(jitted):
    """Traces each call, and runs that in the interpreter, which compiles nothing."""

    def call(*args):
        # It has no containers in memory, so the trace must keep Python's own.
        with mock.patch("opsmith.operators.jit.procedures.Lessons", lambda: None):
            traced, _ = as_engine(jitted).traced(args, {})
        things, count = traced.captures.guards.check(args), len(traced.paths)
        return interpret_procedure(traced.procedure, things[:count], Context(things[count:], {}))

    return call


def eagerly(function, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        return function(*args, **kwargs)


def check(operator, function, *args, **kwargs):
    """The results, and the arguments afterwards."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    wanted = eagerly(function, *theirs, **kwargs)
    assert_alike(operator(*ours, **kwargs), wanted, "result")
    assert_alike(ours, theirs, "argument")
