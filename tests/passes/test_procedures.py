"""A procedure's verifier, printer and interpreter. Every `jit` function is verified too."""

from dataclasses import replace

import numpy as np
import pytest

import opsmith as ops
from opsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from opsmith.ir.graph import Node
from opsmith.ir.interpret import interpret_procedure
from opsmith.ir.leaves import Const
from opsmith.ir.primitives import ADD
from opsmith.ir.procedure import (
    Allocate,
    Bind,
    Buffer,
    If,
    Jump,
    Label,
    Loop,
    Move,
    Procedure,
    Return,
    Store,
    Variable,
)
from opsmith.ir.sizes import Symbol
from opsmith.ir.verify import Malformed, verify

ONE, YES, COUNT = Node(Const(1.0), (), FLOAT64), Node(Const(True), (), BOOL), Symbol("n", 0)
TWO, THREE = Node(ADD, (ONE, ONE), FLOAT64), Node(Const(3), (), INT64)
CELL, OTHER, LABEL = Buffer.dense((), FLOAT64), Buffer.dense((), FLOAT64), Label()
NEW, END = Allocate(ONE, CELL), Return(None, [])


def store(value, layout=CELL.layout):
    return Store(CELL, layout, value, None, ())


def test_a_sound_procedure_passes():
    branch = If(YES, [Bind(COUNT, THREE), Jump(LABEL)], [END])
    loop = Loop([store(TWO)], None, Symbol("i"), COUNT.size)
    assert verify(sound := Procedure((), [NEW, TWO, branch, LABEL, loop, END], (), ())) is sound


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ([NEW, If(YES, [TWO], []), store(TWO), END], "not defined on every path"),
        ([NEW, If(YES, [Jump(LABEL)], []), TWO, LABEL, store(TWO), END], "not defined on every"),
        ([If(YES, [NEW], []), store(ONE), END], "not bound on every path"),
        ([Loop([], None, Symbol("i"), COUNT.size), END], "n is not bound"),
        ([NEW, Allocate(ONE, OTHER), store(ONE, OTHER.layout), END], "not in its buffer"),
        ([NEW, store(THREE), END], "another dtype"),
        ([Move([(Node(Variable(), (), FLOAT32), ONE)]), END], "variable of that dtype"),
        ([If(ONE, [], []), END], "not one bool"),
        ([LABEL, Jump(LABEL)], "does not go forward"),
        ([If(YES, [END], [])], "without a return"),
    ],
)
def test_a_malformed_one_is_found(body, problem):
    with pytest.raises(Malformed, match=problem):
        verify(Procedure((), body, (), ()))


def test_the_interpreter_checks_guards_and_addresses():
    beyond = store(ONE, replace(CELL.layout, address=CELL.layout.address + 8))
    assert interpret_procedure(Procedure((), [NEW, beyond, END], (1,), ()), []) is NotImplemented
    with pytest.raises(Malformed, match="at 8 bytes"):
        interpret_procedure(Procedure((), [NEW, beyond, END], (), ()), [])


def test_debugging_prints_it(monkeypatch, capsys):
    @ops.jit
    def clip(x):
        for i in range(len(x)):
            if x[i] < 0:
                x[i] = 0

    monkeypatch.setenv("OPSMITH_DEBUG", "1")
    clip.explain(np.ones(3))
    lines = capsys.readouterr().err.splitlines()
    assert lines[:2] == ["procedure(x: float64[x.shape[0]]):", "  for i < x.shape[0]:"]
    assert any(line.startswith("      x#") and line.endswith("; []] = 0.0") for line in lines)
