"""A built library in this process: its C functions, its weights and its states."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from opsmith import _core
from opsmith.backends.cpu.loader import open_library
from opsmith.build.weights import DIGEST
from opsmith.errors import FileError, error_like
from opsmith.ir import dtypes
from opsmith.ir.structural import Array

_libraries: dict[str, ctypes.CDLL] = {}


def opened_once(digest: str, content: bytes) -> ctypes.CDLL:
    """Each copy would stay for good, with its threads and some of the process's 1,024 keys."""
    if digest not in _libraries:
        _libraries.setdefault(digest, open_library(digest, content))
    return _libraries[digest]


class Code:
    def __init__(self, folder: Path, prefix: str, library: ctypes.CDLL) -> None:
        self.folder, self._prefix, self._library = folder, prefix, library
        self._weights = ctypes.c_void_p()
        self._select = getattr(library, f"{prefix}_select_weights", None)
        self.header = b""  # of its weights
        if hasattr(library, f"{prefix}_set_interrupt"):  # so that Ctrl-C stops its loops
            self.function("set_interrupt", None)(ctypes.c_void_p(_core.signal_poller()))

    def function(self, name: str, result: Any) -> Any:
        function = getattr(self._library, f"{self._prefix}_{name}")
        function.restype = result
        return function

    def last_error(self) -> str:
        return str(self.function("last_error", ctypes.c_char_p)().decode(errors="replace"))

    def load_weights(self, path: Path) -> None:
        """For a library that has one set of them, until the process ends."""
        if self.function("load_weights", ctypes.c_int)(os.fsencode(path)):
            raise FileError(self.last_error())

    def open_weights(self, path: Path, digest: str | None) -> None:
        """Without a digest, they may be any fine-tune's. They go when this object does."""
        opened = ctypes.byref(self._weights)
        if self.function("open_weights", ctypes.c_int)(os.fsencode(path), opened):
            raise FileError(self.last_error())
        weakref.finalize(self, self.function("close_weights", None), self._weights).atexit = False
        self.header = ctypes.string_at(self._weights, 64)
        if digest not in (None, self.header[DIGEST].hex()):
            raise FileError(f"{path}: holds the weights of another build")

    def select_weights(self) -> None:
        # Before each call, as other loads of this library have their own.
        if self._select and self._select(self._weights):
            raise error_like(MemoryError, self.last_error())


class State:
    """The buffers that a model writes, from `new_state()`. `np.asarray` gives their bytes.

    It serves one thread at a time, and the others wait.
    """

    def __init__(self, code: Code) -> None:
        size = code.function("state_bytes", ctypes.c_size_t)()
        self._code, self._bytes = code, _core.empty((size,), dtypes.ALL.index(dtypes.UINT8))
        self.shape, self._lock = (size,), threading.RLock()

    def __repr__(self) -> str:
        return f"<state of {self._code.folder}: {self._bytes.size:,} bytes>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with self._lock:
            return np.array(self._bytes, dtype, copy=copy)

    def reset(self) -> None:
        """Gives each buffer its exported value."""
        self._code.select_weights()
        initialise = self._code.function("state_init", ctypes.c_int)
        with self._lock:
            initialise(ctypes.c_void_p(self._bytes.ctypes.data))

    def copy(self) -> "State":
        """A state that goes its own way."""
        other = State(self._code)
        with self._lock:
            other._bytes[:] = self._bytes
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "State":
        return self.copy()

    def suits(self, code: Code) -> bool:
        return code.header[DIGEST.stop :] == self._code.header[DIGEST.stop :]

    def lend(self, call: Callable[[Array], Any]) -> Any:
        with self._lock:
            return call(self._bytes)
