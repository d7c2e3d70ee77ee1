"""Waits for a module to be imported, without importing it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any


class _Finder:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._asking = name, then, False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if self in sys.meta_path:
                    self._then()

            spec.loader.exec_module = exec_module
        return spec


@contextmanager
def when_imported(name: str, then: Callable[[], None]) -> Iterator[None]:
    """Calls `then` now if the module is loaded, or else when the block loads it."""
    if name in sys.modules:
        then()
    sys.meta_path.insert(0, finder := _Finder(name, then))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
