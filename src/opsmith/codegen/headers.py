"""Joins the C++ headers that a kernel needs into its source, so that it stands alone."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

INCLUDE = Path(__file__).parent / "include"


@cache
def _read(name: str) -> tuple[list[str], str]:
    lines = (INCLUDE / name).read_text(encoding="utf-8").splitlines(keepends=True)
    needs = [line.split('"')[1] for line in lines if line.startswith('#include "')]
    return needs, "".join(x for x in lines if not x.startswith(('#include "', "#pragma once")))


def joined(names: Iterable[str]) -> str:
    texts: dict[str, str] = {}

    def visit(name: str) -> None:
        if name not in texts:
            needs, text = _read(name)
            for need in needs:
                visit(need)
            texts[name] = text

    for name in sorted(names):
        visit(name)
    return "\n".join(texts.values())
