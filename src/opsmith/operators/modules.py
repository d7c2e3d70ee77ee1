"""Runs the Python files that hold users' operators."""

import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from opsmith.errors import InvalidValueError


def run_file(path: Path) -> dict[str, Any]:
    """The file's globals. It can import its neighbours, and is not `__main__`."""
    if not path.is_file():
        raise InvalidValueError(f"{path}: no such file")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = sys.modules[f"<{path}>"] = ModuleType(f"<{path}>")
    module.__file__ = str(path)
    loader = SourceFileLoader(module.__name__, str(path))
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return vars(module)
