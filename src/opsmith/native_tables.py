"""Reads the numbers that Python and C++ share from the headers, so that the two cannot disagree.

They are in native/runtime/tables.h. Those of a contract that must stand alone, such as the kernels'
`abi.h` and a library's `api.h`, are read from that header.
"""

import re
from functools import cache
from pathlib import Path

NATIVE = Path(__file__).parent / "native"


@cache
def header_text(name: str) -> str:
    """Headers include each other by name alone, as a built library has them all in one folder."""
    (path,) = NATIVE.glob(f"*/{name}")
    return path.read_text(encoding="utf-8")


def enumeration(name: str, header: str = "tables.h") -> dict[str, int]:
    """Its members in order, without their prefixes: `kMap` is "Map", and `UPPER_INT` is "INT"."""
    pattern = rf"enum {name}(?: : [\w ]+?)? {{([^}}]*)}}|enum {{([^}}]*)}} {name};"
    ((named, defined),) = re.findall(pattern, header_text(header))
    members = re.sub(r"//.*|/\*(?s:.*?)\*/", "", named or defined)
    found, number = {}, -1
    for member, value in re.findall(r"\b(?:k|UPPER_)(\w+)(?: = (-?\w+))?", members):
        found[member] = number = int(value, 0) if value else number + 1
    return found


def constant(name: str, header: str = "tables.h") -> int:
    (value,) = re.findall(rf"constexpr .*\b{name} = (\d+)[,;]", header_text(header))
    return int(value)
