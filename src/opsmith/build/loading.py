"""`ops.load`: calls a built library from Python, through its C API."""

import ctypes
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from opsmith import _core
from opsmith.backends.cpu.loader import open_library
from opsmith.build.folder import MANIFEST, read_manifest
from opsmith.documents import PathLike, read_bytes
from opsmith.errors import ArgumentError, FileError, InvalidValueError, builtin_kind, error_like
from opsmith.frontend import labels
from opsmith.ir import dtypes
from opsmith.library.names import Namespace, Runner
from opsmith.library.patterns import flattened
from opsmith.library.storage import check_storage
from opsmith.schema.model import Argument, Schema

_ERRORS: dict[int, type[Exception]] = {
    1: ValueError,
    2: TypeError,
    3: ValueError,
    4: ValueError,
    5: MemoryError,
}


_ABI_VERSION = 1
_USUAL_OPTIONS = ("cpu", "strided", "contiguous_format", "preserve_format")
_DTYPES = {dtype.numpy for dtype in dtypes.ALL}


def _is_describable(array: np.ndarray[Any, Any]) -> bool:
    """Whether DLPack can say how it lies."""
    return array.dtype in _DTYPES and (
        array.flags.forc or not any(stride % array.itemsize for stride in array.strides)
    )


def _passable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_passable, value))
    if not hasattr(value, "__array__") and not isinstance(value, complex):
        return value
    array = np.asarray(value)
    return array if _is_describable(array) else np.array(array, dtypes.as_dtype(array.dtype).numpy)


def _passed(argument: Argument, value: Any) -> Any:
    if argument.type.base not in ("Device", "Layout", "MemoryFormat") or value is None:
        return _passable(value)
    if str(value).removeprefix("torch.") not in _USUAL_OPTIONS:
        raise ArgumentError(f"a built library cannot take {argument.name}={value}")
    return None


class _Code:
    """A loaded library's C functions."""

    def __init__(self, folder: Path, prefix: str, library: ctypes.CDLL) -> None:
        self.folder, self._prefix, self._library = folder, prefix, library

    def function(self, name: str, result: Any) -> Any:
        function = self._library[f"{self._prefix}_{name}"]
        function.restype = result
        return function

    def last_error(self) -> str:
        return str(self.function("last_error", ctypes.c_char_p)().decode(errors="replace"))


class _BuiltRunner(Runner):
    def __init__(self, code: _Code, entry: dict[str, Any]) -> None:
        super().__init__(Schema.parse(entry["schema"]))
        self._code = code
        found = code.function("find", ctypes.POINTER(ctypes.c_void_p))(entry["name"].encode())
        if not found:
            raise FileError(f"{code.folder}: the library lacks {entry['name']}")
        _, _, self._call, self._infer = found[:4]
        places = {a.name: index for index, a in enumerate(self.schema.arguments)}
        self._targets = [places.get(result["argument"]) for result in entry["results"]]
        self._layouts = {len(s["outputs"]): s["lists"] for s in entry["signatures"]}

    def _enter(self, address: int, values: list[Any]) -> Any:
        try:
            answer = _core.call_built(address, values, address == self._infer)
        except (TypeError, OverflowError, UnicodeError) as error:
            raise error_like(builtin_kind(error), f"{self.name}: {error}") from None
        if isinstance(answer, int) and answer:
            raise error_like(_ERRORS.get(answer, RuntimeError), self._code.last_error())
        return answer

    def _allocated(self, inputs: list[Any]) -> list[Any]:
        """New arrays for the results that are not written to an argument."""
        found, fresh = self._enter(self._infer, inputs), list[Any]()
        for length, target in zip(self._layouts[len(found)], self._targets, strict=True):
            own = [found.pop(0) for _ in range(1 if length is None else length)]
            if target is None:
                arrays = [_core.empty(*item) for item in own]
                fresh.append(arrays[0] if length is None else arrays)
        return fresh

    def run(self, values: list[Any]) -> Any:
        for array in flattened([values[index] for index in self._targets if index is not None]):
            if not isinstance(array, np.ndarray):
                raise ArgumentError(f"{self.name}: an output must be a NumPy array")
            if not (array.flags.writeable and _is_describable(array)):
                raise InvalidValueError(
                    f"{self.name}: an output must be writeable, in native byte order, with "
                    "strides that are whole elements"
                )
        given = (labels.labels_of(x, self.name) for x in flattened(values))
        if found := [x for x in given if x]:
            labels.check_aligned(self.name, found)
        if self.name.startswith("aten::"):
            check_storage(self.schema, values)
        passed = list(map(_passed, self.schema.arguments, values))
        fresh = self._allocated(passed[: len(self.schema.inputs)]) if None in self._targets else []
        self._enter(self._call, passed + fresh)
        return self._returned([x[()] if getattr(x, "ndim", 1) == 0 else x for x in fresh], values)


class BuiltLibrary(Namespace):
    """The operators of a built library. They take NumPy arrays."""

    def __init__(self, folder: Path) -> None:
        self._folder, manifest = folder, read_manifest(folder)
        try:
            if manifest["machine"] != os.uname().machine:
                raise FileError(f"{folder} was built for {manifest['machine']}, not this machine")
            if manifest["cuda_architectures"]:
                raise FileError(f"{folder} was built for CUDA, so only its C API can call it")
            path = folder / Path(manifest["library"]).name
            content = read_bytes(path, 1 << 31)
            if (digest := hashlib.sha256(content).hexdigest()) != manifest["library_sha256"]:
                raise FileError(
                    f"{path} is damaged, or is not the library that its manifest describes"
                )
            code = _Code(folder, manifest["name"], open_library(digest, content))
            if code.function("abi_version", ctypes.c_int)() > _ABI_VERSION:
                raise FileError(f"{path} has a newer C API than this opsmith; upgrade opsmith")
            if manifest["weights"]:
                weights = os.fsencode(folder / Path(manifest["weights"]).name)
                if code.function("load_weights", ctypes.c_int)(weights):
                    raise FileError(code.last_error())
            super().__init__([_BuiltRunner(code, entry) for entry in manifest["operators"]])
        except (KeyError, TypeError, AttributeError) as error:
            raise FileError(f"{folder / MANIFEST} is damaged: {error!r}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self._folder,)


def load(path: PathLike) -> BuiltLibrary:
    """Opens a folder that `opsmith build` wrote. This runs its code, and needs no compiler."""
    return BuiltLibrary(Path(path).absolute())
