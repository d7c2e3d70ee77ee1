"""Finds bodies by name in Python files, modules and C++ headers."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from opsmith.documents import PathLike, read_bytes
from opsmith.errors import ArgumentError
from opsmith.ir.native import Header
from opsmith.operators.modules import run_file

HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".cc", ".cpp")

Source = PathLike | ModuleType | Mapping[str, Any]
Body = Callable[..., Any] | Header

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*(?:include[ \t]*"([^"\n]+)"|pragma[ \t]+once\b).*$', re.M)
_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"', re.S)


def _header_text(path: Path, seen: set[Path]) -> str:
    """With the headers beside it written in, so that the cache and a build see all of it."""
    seen.add(path.resolve())
    text = read_bytes(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    name = re.sub(r"[^\w.+-]", "_", path.name, flags=re.ASCII)

    def included(match: re.Match[str]) -> str:
        other = path.parent / (match[1] or path.name)
        if not other.is_file():
            return match[0]
        if other.resolve() in seen:
            return ""
        line = text.count("\n", 0, match.start()) + 2
        return f'{_header_text(other, seen)}#line {line} "{name}"'

    return f'#line 1 "{name}"\n{_INCLUDE.sub(included, text)}\n\n'


class Sources:
    def __init__(self, sources: Iterable[Source]) -> None:
        self.bodies: dict[str, Body] = {}
        for source in sources:
            self.bodies = {**self._read(source), **self.bodies}

    @staticmethod
    def _read(source: Source) -> Mapping[str, Body]:
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            if path.suffix in HEADER_SUFFIXES:
                header = Header(_header_text(path, set()))
                code = _NOT_CODE.sub(" ", header.text)
                return dict.fromkeys(re.findall(r"[\w>][\s&]+(\w+)\s*[({]", code), header)
            if path.suffix != ".py":
                raise ArgumentError(f"{path}: a source is a .py file or a C++ header")
            source = run_file(path)
        if not isinstance(source, ModuleType | Mapping):
            raise ArgumentError(f"a source is a path or a module, not {type(source).__name__}")
        names = vars(source) if isinstance(source, ModuleType) else source
        return {name: thing for name, thing in names.items() if callable(thing)}
