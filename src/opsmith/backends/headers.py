"""Joins the C++ headers that a kernel needs into its source, so that it stands alone."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

from opsmith.ir.native import Header

NATIVE = Path(__file__).parent.parent / "native"


@cache
def _read(name: str) -> tuple[list[str], str]:
    lines = (NATIVE / "kernel" / name).read_text(encoding="utf-8").splitlines(keepends=True)
    needs = [line.split('"')[1] for line in lines if line.startswith('#include "')]
    return needs, "".join(x for x in lines if not x.startswith(('#include "', "#pragma once")))


def renamed(header: Header, text: str) -> str:
    return (
        f"#define ufunc OPSMITH_JOIN(opsmith, {header.suffix})\n"
        f"namespace ufunc {{ using namespace opsmith::user; }}\n"
        f'{text}#undef ufunc\n#line 1 "<generated>"\n'
    )


def _users(needs: Collection[str | Header]) -> list[str]:
    return sorted(renamed(need, need.text) for need in needs if isinstance(need, Header))


def included(needs: Collection[str | Header]) -> str:
    names = sorted(need for need in needs if isinstance(need, str))
    return "\n".join([*(f'#include "{name}"' for name in names), *_users(needs), ""])


def joined(needs: Collection[str | Header]) -> str:
    texts: dict[str, str] = {}

    def visit(name: str) -> None:
        if name not in texts:
            needs, text = _read(name)
            for need in needs:
                visit(need)
            texts[name] = text

    for name in sorted(need for need in needs if isinstance(need, str)):
        visit(name)
    return "\n".join([*texts.values(), *_users(needs)])
