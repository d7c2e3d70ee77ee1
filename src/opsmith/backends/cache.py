"""The disk cache of compiled code. It is disposable: any trouble with it is a miss."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from opsmith import _core, settings, system

_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}\.(so|dll|trace|tiles|model|.+\.tmp)")
# Nothing in these has a part in a trace, or in its code for a CPU.
_UNUSED_FOLDERS = tuple(
    os.path.normpath(f"/{x}")
    for x in "__pycache__ build cli selection cuda native/extension native/library".split()
)


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()


def _files(folder: str, unused: tuple[str, ...]) -> Iterator[str]:
    for entry in os.scandir(folder):
        if not entry.is_dir():
            yield entry.path
        elif not entry.path.endswith(unused):
            yield from _files(entry.path, unused)


def installation(unused: tuple[str, ...] = (f"{os.sep}__pycache__",)) -> str | None:
    """A digest of opsmith's files, but for those in some folders."""
    with suppress(OSError):
        paths = _core.__file__, *sorted(_files(str(Path(__file__).parents[1]), unused))
        stats = zip(paths, map(os.stat, paths), strict=True)
        return key(*(f"{path} {x.st_size} {x.st_mtime_ns}" for path, x in stats))
    return None


# It stands for the code that this process runs, so it is taken before an upgrade can replace that.
INSTALLATION = installation(_UNUSED_FOLDERS)


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(name: str, suffix: str = "so") -> bytes | None:
    try:
        with open(f"{settings.cache_dir()}/{name}.{suffix}", "rb", buffering=0) as file:
            if not system.is_private(os.fstat(file.fileno())):  # it is code that will run
                return None
            entry = file.read()
    except OSError:
        return None
    content = entry[:-_DIGEST_BYTES]
    return content if entry[-_DIGEST_BYTES:] == _digest(name, content) else None


def write(name: str, content: bytes, suffix: str = "so") -> None:
    folder = settings.cache_dir()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(".tmp", f"{name}.", folder)
        try:
            with open(handle, "wb") as file:
                file.write(content + _digest(name, content))
            os.replace(draft, folder / f"{name}.{suffix}")
        finally:
            Path(draft).unlink(missing_ok=True)


def entries() -> list[Path]:
    """The cache's own files. The folder may hold others."""
    return sorted(path for path in settings.cache_dir().glob("*") if _ENTRY.fullmatch(path.name))


def size_of(entry: Path) -> int:
    """A model's entry is a folder."""
    return sum(x.stat().st_size for x in (entry, *entry.rglob("*")) if x.is_file())


def remove(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink(missing_ok=True)
