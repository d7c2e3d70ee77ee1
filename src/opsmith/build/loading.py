"""`ops.load`: calls a built library from Python, through its C API."""

import ctypes
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from opsmith import _core, settings
from opsmith.build import c_types
from opsmith.build.folder import MANIFEST, read_manifest
from opsmith.documents import PathLike, read_bytes
from opsmith.errors import ArgumentError, FileError, InvalidValueError, error_like
from opsmith.library.kernels import flattened
from opsmith.library.names import Namespace, Overload
from opsmith.runtime.loader import open_library
from opsmith.schema.model import Schema

_ERRORS: dict[int, type[Exception]] = {
    1: ValueError,
    2: TypeError,
    3: ValueError,
    4: ValueError,
    5: MemoryError,
}


class _BuiltOverload(Overload):
    def __init__(self, library: "BuiltLibrary", entry: dict[str, Any]) -> None:
        super().__init__(library, Schema.parse(entry["schema"]))
        found = library._function("find", ctypes.POINTER(c_types.Operator))(entry["name"].encode())
        if not found:
            raise FileError(
                f"{library._folder}: the library lacks {entry['name']}, which its manifest lists"
            )
        self._operator = found.contents
        places = {a.name: index for index, a in enumerate(self.schema.arguments)}
        self._targets = [places.get(result["argument"]) for result in entry["results"]]
        self._layouts = {len(s["outputs"]): s["lists"] for s in entry["signatures"]}
        self._context = c_types.Context(threads=settings.num_threads())

    def _check(self, status: int) -> None:
        if status:
            text = self._library._function("last_error", ctypes.c_char_p)().decode(errors="replace")
            raise error_like(_ERRORS.get(status, RuntimeError), text)

    def _allocated(self, arguments: c_types.Arguments) -> list[Any]:
        """New arrays for the results that are not written to an argument."""
        shapes = (c_types.Shape * self._operator.results)()
        self._check(self._operator.infer(None, *arguments.packed(), shapes, None))
        remaining = iter(shapes)

        def new(wanted: bool) -> Any:
            found = next(remaining)
            code = c_types.INDEX_OF_CODE[found.dtype]
            return _core.empty(tuple(found.shape[: found.ndim]), code) if wanted else None

        lengths = self._layouts[sum(shape.dtype != 0 for shape in shapes)]
        return [
            new(target is None) if length is None else [new(target is None) for _ in range(length)]
            for length, target in zip(lengths, self._targets, strict=True)
        ]

    def _run(self, values: list[Any]) -> Any:
        written = flattened([values[index] for index in self._targets if index is not None])
        for array in written:
            if not isinstance(array, np.ndarray):
                raise ArgumentError(f"{self._name}: an output must be a NumPy array")
            if not (array.flags.writeable and c_types.is_describable(array)):
                raise InvalidValueError(
                    f"{self._name}: an output must be writeable, in native byte order, with "
                    "strides that are whole elements"
                )
        arguments, count = c_types.Arguments(), len(self.schema.inputs)
        for value in values[:count]:
            arguments.add(value)
        results: list[Any] = (
            self._allocated(arguments) if None in self._targets else list(self._targets)
        )
        fresh = [x for x, target in zip(results, self._targets, strict=True) if target is None]
        for value in (*values[count:], *fresh):
            arguments.add(value)
        self._check(self._operator.call(ctypes.byref(self._context), *arguments.packed()))
        return self._returned([x[()] if getattr(x, "ndim", 1) == 0 else x for x in fresh], values)


class BuiltLibrary(Namespace):
    """The operators of a built library. They take NumPy arrays."""

    def __init__(self, folder: Path) -> None:
        self._folder, manifest = folder, read_manifest(folder)
        try:
            self._prefix = manifest["name"]
            if manifest["machine"] != os.uname().machine:
                raise FileError(f"{folder} was built for {manifest['machine']}, not this machine")
            path = folder / Path(manifest["library"]).name
            content = read_bytes(path, 1 << 31)
            if (digest := hashlib.sha256(content).hexdigest()) != manifest["library_sha256"]:
                raise FileError(
                    f"{path} is damaged, or is not the library that its manifest describes"
                )
            self._code = open_library(digest, content)
            if self._function("abi_version", ctypes.c_int)() > c_types.ABI_VERSION:
                raise FileError(f"{path} has a newer C API than this opsmith; upgrade opsmith")
            super().__init__([_BuiltOverload(self, entry) for entry in manifest["operators"]])
        except (KeyError, TypeError, AttributeError) as error:
            raise FileError(f"{folder / MANIFEST} is damaged: {error!r}") from None

    def _function(self, name: str, result: Any) -> Any:
        function = self._code[f"{self._prefix}_{name}"]
        function.restype = result
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self._folder,)


def load(path: PathLike) -> BuiltLibrary:
    """Opens a folder that `opsmith build` wrote. This runs its code, and needs no compiler."""
    return BuiltLibrary(Path(path).absolute())
