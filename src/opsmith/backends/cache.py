"""The disk cache of compiled code. It is disposable: any trouble with it is a miss."""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from opsmith import settings

_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}\.(so|tiles|.+\.tmp)")


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(name: str) -> bytes | None:
    try:
        with (settings.cache_dir() / f"{name}.so").open("rb") as file:
            status = os.fstat(file.fileno())
            # An entry is code that will run, so it must be one that only this user could write.
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            entry = file.read()
    except OSError:
        return None
    content = entry[:-_DIGEST_BYTES]
    return content if entry[-_DIGEST_BYTES:] == _digest(name, content) else None


def write(name: str, content: bytes) -> None:
    folder = settings.cache_dir()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(".tmp", f"{name}.", folder)
        try:
            with open(handle, "wb") as file:
                file.write(content + _digest(name, content))
            os.replace(draft, folder / f"{name}.so")
        finally:
            Path(draft).unlink(missing_ok=True)


def entries() -> list[Path]:
    """The cache's own files. The folder may hold others."""
    return sorted(path for path in settings.cache_dir().glob("*") if _ENTRY.fullmatch(path.name))
