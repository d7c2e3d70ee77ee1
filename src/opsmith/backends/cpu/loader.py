"""Turns source into code that is loaded in this process."""

import ctypes
import sys
import tempfile

from opsmith import _core, settings, system
from opsmith.backends import cache
from opsmith.backends.cpu import targets
from opsmith.backends.cpu.compiler import find_compiler
from opsmith.errors import CompilerError
from opsmith.ir import dtypes

_core.set_dtypes([dtype.numpy for dtype in dtypes.ALL])
_core.set_threads(settings.num_threads())

_TUNING = (f"-DOPSMITH_PREFETCHES={_core.prefetch_pays():d}",)
_loaded: dict[str, int] = {}


def toolchain() -> tuple[str, ...]:
    """What compiled code depends on, besides its source."""
    compiler, target = find_compiler(), targets.host()
    return compiler.identity(), target.name, *compiler.flags(target), *_TUNING


def load(source: str, flags: tuple[str, ...] = ()) -> int:
    """The address of the source's `opsmith_entry`. Code is never unloaded."""
    name = cache.key(source, *toolchain(), *flags)
    if (address := load_cached(name)) is None:
        if settings.debug():
            print(f"opsmith: compiling {name} for {targets.host().name}", file=sys.stderr)
        library = find_compiler().shared_library(source, targets.host(), (*_TUNING, *flags))
        address = _entry(name, library)
        cache.write(name, library)  # only what loads is worth keeping
    return address


def load_cached(name: str) -> int | None:
    if name in _loaded:
        return _loaded[name]
    return None if (library := cache.read(name)) is None else _entry(name, library)


def name_at(address: int) -> str:
    """The cache's name for code that is loaded."""
    return next(name for name, own in list(_loaded.items()) if own == address)


def _entry(name: str, library: bytes) -> int:
    try:
        entry = ctypes.c_char.in_dll(open_library(name, library), "opsmith_entry")
    except ValueError as error:
        raise CompilerError(f"cannot load compiled code: {error}") from None
    return _loaded.setdefault(name, ctypes.addressof(entry))


def open_library(name: str, library: bytes) -> ctypes.CDLL:
    # Either may be mounted `noexec`. Windows' copies stay, so they go where they can be cleared.
    folders = (tempfile.gettempdir, settings.cache_dir)[:: -1 if system.NAME == "windows" else 1]
    problems = []
    for folder in folders:
        try:
            return system.load_copy(folder(), name, library)
        except OSError as error:
            problems.append(str(error))
    raise CompilerError(f"cannot load compiled code: {'; '.join(problems)}")
