"""Joins the C++ headers that a kernel needs into its source, so that it stands alone."""

import hashlib
from collections.abc import Collection
from functools import cache

from opsmith.backends.cpp import string
from opsmith.ir.constants import Constant
from opsmith.ir.native import Header
from opsmith.native_tables import header_text

Need = str | Header | Constant  # one of our headers, a user's, or a table


@cache
def _read(name: str) -> tuple[list[str], str]:
    lines = header_text(name).splitlines(keepends=True)
    needs = [line.split('"')[1] for line in lines if line.startswith('#include "')]
    return needs, "".join(x for x in lines if not x.startswith(('#include "', "#pragma once")))


def renamed(header: Header, text: str) -> str:
    return (
        f"#define ufunc OPSMITH_JOIN(opsmith, {header.suffix})\n"
        f"namespace ufunc {{ using namespace opsmith::user; }}\n"
        f'{text}#undef ufunc\n#line 1 "<generated>"\n'
    )


def table_name(table: Constant) -> str:
    return f"opsmith_table_{hashlib.sha256(table.array.tobytes()).hexdigest()[:16]}"


def table(constant: Constant, qualifier: str = "") -> str:
    data = string(constant.array.tobytes())
    return f"alignas(8) static {qualifier}const char {table_name(constant)}[] =\n{data};"


def _users(needs: Collection[Need]) -> list[str]:
    tables = {table(need) for need in needs if isinstance(need, Constant)}
    return sorted([*tables, *(renamed(x, x.text) for x in needs if isinstance(x, Header))])


def included(needs: Collection[Need]) -> str:
    names = sorted(need for need in needs if isinstance(need, str))
    return "\n".join([*(f'#include "{name}"' for name in names), *_users(needs), ""])


def joined(needs: Collection[Need]) -> str:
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
