"""Reads the numbers that Python and C++ share from the headers, so that the two cannot disagree.

They are in native/runtime/tables.h. Those of a contract that must stand alone, such as the kernels'
`abi.h` and a library's `api.h`, are read from that header.
"""

import re
from functools import cache
from pathlib import Path

NATIVE = Path(__file__).parent / "native"


@cache
def _text(header: str) -> str:
    return (NATIVE / header).read_text(encoding="utf-8")


def enumeration(name: str, header: str = "runtime/tables.h") -> dict[str, int]:
    """Its members in order, without their prefixes: `kMap` is "Map", and `UPPER_INT` is "INT"."""
    pattern = rf"enum {name}(?: : [\w ]+?)? {{([^}}]*)}}|enum {{([^}}]*)}} {name};"
    ((named, defined),) = re.findall(pattern, _text(header))
    members = re.sub(r"//.*|/\*(?s:.*?)\*/", "", named or defined)
    found, number = {}, -1
    for member, value in re.findall(r"\b(?:k|UPPER_)(\w+)(?: = (-?\w+))?", members):
        found[member] = number = int(value, 0) if value else number + 1
    return found


def constant(name: str, header: str = "runtime/tables.h") -> int:
    (value,) = re.findall(rf"constexpr .*\b{name} = (\d+)[,;]", _text(header))
    return int(value)
