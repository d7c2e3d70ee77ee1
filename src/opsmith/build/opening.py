"""`ops.load`: opens a built library, or first builds a model's into the cache."""

import hashlib
from contextlib import suppress
from pathlib import Path

from opsmith import settings, system
from opsmith.backends import cache
from opsmith.build.loading import BuiltLibrary
from opsmith.documents import PathLike
from opsmith.errors import ArgumentError, FileError


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None


def _cached(path: Path) -> BuiltLibrary:
    """The folder's name stands for the model, its external data, this opsmith and the processor."""
    from opsmith.backends.cpu import targets
    from opsmith.build import builder, models, platforms

    models.need(path, "onnx")
    from opsmith.frameworks.onnx import files

    tensors = files.external_tensors(files.load(path))
    parts = path, *sorted({files.external_file(x, path) for x in tensors})
    name = cache.key(*map(_digest, parts), str(cache.installation()), targets.host().name)
    folder = settings.cache_dir() / f"{name}.model"
    with suppress(FileError, OSError):
        if system.is_private(folder.stat()):
            return BuiltLibrary(folder)
    settings.cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    cache.remove(folder)
    platform = platforms.find_platform("native")
    contents, used = models.choose_models([path], {}, models.Options(), platform.device)
    builder.build("model", platform, contents.exports, folder, lambda *_: None, model=used)
    folder.chmod(0o700)
    return BuiltLibrary(folder)


def load(path: PathLike, *, weights: PathLike | None = None) -> BuiltLibrary:
    """Opens a folder that `opsmith build` wrote. This runs its code, and needs no compiler.
    An `.onnx` file is first built for this machine, into the cache.

    `weights` is the weights file of a fine-tune of the same model, to use in place of its own.
    """
    if (path := Path(path).absolute()).suffix != ".onnx" or path.is_dir():
        return BuiltLibrary(path, None if weights is None else Path(weights).absolute())
    if weights is not None:
        raise ArgumentError(f"{path}: weights= is for a folder that has been built")
    return _cached(path)
