"""Reads the tables of native/runtime/tables.h, so that Python and C++ cannot disagree on them."""

import re

from opsmith.backends.headers import NATIVE

_TEXT = (NATIVE / "runtime/tables.h").read_text(encoding="utf-8")


def _enumeration(name: str) -> dict[str, int]:
    (members,) = re.findall(rf"enum {name} {{(.*?)}};", _TEXT, re.DOTALL)
    return {key: int(value) for key, value in re.findall(r"\bk(\w+) = (-?\d+),", members)}


STEP_KINDS = {name.lower(): number for name, number in _enumeration("StepKind").items()}
INSTRUCTIONS, STATUSES = _enumeration("Instruction"), _enumeration("Fault")
