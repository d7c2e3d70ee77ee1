"""Turns source into code that is loaded in this process."""

import ctypes
import sys
import tempfile

from opsmith import _core, settings
from opsmith.backends import cache
from opsmith.backends.cpu import targets
from opsmith.backends.cpu.compiler import find_compiler
from opsmith.errors import CompilerError
from opsmith.ir import dtypes

_core.set_dtypes([dtype.numpy for dtype in dtypes.ALL])
_core.set_threads(settings.num_threads())

_loaded: dict[str, int] = {}


def load(source: str, flags: tuple[str, ...] = ()) -> int:
    """The address of the source's `opsmith_entry`. Code is never unloaded."""
    compiler, target = find_compiler(), targets.host()
    name = cache.key(source, compiler.identity(), target.name, *compiler.flags(target), *flags)
    if name not in _loaded:
        library = cached = cache.read(name)
        if library is None:
            if settings.debug():
                print(f"opsmith: compiling {name} for {target.name}", file=sys.stderr)
            library = compiler.shared_library(source, target, flags)
        try:
            entry = ctypes.c_char.in_dll(open_library(name, library), "opsmith_entry")
        except ValueError as error:
            raise CompilerError(f"cannot load compiled code: {error}") from None
        if cached is None:  # only what loads is worth keeping
            cache.write(name, library)
        _loaded[name] = ctypes.addressof(entry)
    return _loaded[name]


def open_library(name: str, library: bytes) -> ctypes.CDLL:
    """Loads a private copy: were the file cut short while mapped, the process would die."""
    problems = []
    for folder in (None, settings.cache_dir()):  # either may be mounted without execution
        try:
            with tempfile.NamedTemporaryFile(prefix=f"{name}.", suffix=".tmp", dir=folder) as file:
                file.write(library)
                file.flush()
                return ctypes.CDLL(file.name)
        except OSError as error:
            problems.append(str(error))
    raise CompilerError(f"cannot load compiled code: {'; '.join(problems)}")
