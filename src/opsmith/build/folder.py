"""A build's folder: its manifest, and replacing it in one step."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opsmith.documents import read_bytes
from opsmith.errors import FileError, error_like

MANIFEST = "manifest.json"
FORMAT = 1
GENERATOR = "opsmith"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(read_bytes(path, 64 << 20))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FileError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(manifest, dict) or type(manifest.get("format_version")) is not int:
        raise FileError(f"{path}: not the manifest of an opsmith build")
    if manifest["format_version"] > FORMAT:
        raise FileError(
            f"{path}: its format version {manifest['format_version']} is newer than {FORMAT}, the "
            "latest that this opsmith reads. Upgrade opsmith, or build the library again"
        )
    return manifest


def files_in(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FileError(f"{folder} is a file; choose another folder for the build")
    own = []
    if (folder / MANIFEST).exists():
        manifest = read_manifest(folder)
        own = [MANIFEST, *manifest.get("files", [])] * (manifest.get("generator") == GENERATOR)
    if others := sorted(set(files_in(folder)) - set(map(str, own))):
        shown = ", ".join(others[:5]) + ", ..." * (len(others) > 5)
        raise FileError(
            f"{folder} holds files that are not a build's: {shown}. Move them, or choose another "
            "folder"
        )


@contextmanager
def replacing(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Gives a folder to fill and one to work in. The first becomes `folder` if all goes well."""
    folder = folder.resolve()
    check_replaceable(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    new, work, old = staging / "new", staging / "work", staging / "old"
    try:
        new.mkdir()
        work.mkdir()
        yield new, work
        check_replaceable(folder)
        if folder.exists():
            os.rename(folder, old)
        os.rename(new, folder)
    except OSError as error:
        raise error_like(type(error), f"cannot build {folder}: {error}") from None
    finally:
        if old.exists() and not folder.exists():
            os.rename(old, folder)
        shutil.rmtree(staging, ignore_errors=True)
