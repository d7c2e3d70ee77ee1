"""The benchmark of operators leaves none out."""

import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import operator_cases


def test_every_built_in_operator_has_a_case():
    assert operator_cases.aten_operators().keys() - operator_cases.aten_rows().keys() == set()


def test_every_numpy_function_with_a_rule_has_a_case():
    assert operator_cases.numpy_functions().keys() - operator_cases.numpy_rows().keys() == set()


@pytest.mark.parametrize("seed", range(3))
def test_each_row_gives_a_formula_that_uses_its_arrays(seed):
    for case in operator_cases.operator_cases(seed):
        used = compile(case.formula, "case", "eval").co_names
        assert set("abcdefgh"[: len(case.arrays)]) <= set(used), case
