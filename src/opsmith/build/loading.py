"""Calls a built library from Python, through its C API."""

import builtins
import ctypes
import hashlib
import itertools
import operator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from opsmith import _core, system
from opsmith.build.folder import MANIFEST, read_manifest
from opsmith.build.loaded import Code, State, opened_once
from opsmith.build.weights import check_digest
from opsmith.documents import read_bytes
from opsmith.errors import (
    ArgumentError,
    FileError,
    InvalidValueError,
    builtin_kind,
    error_like,
    own_errors,
)
from opsmith.frameworks.adapter import as_numpy
from opsmith.frontend.tracing import labels
from opsmith.ir import dtypes
from opsmith.ir.orders import Order, common_order, picked, ranks_of
from opsmith.library.names import Namespace, Runner
from opsmith.library.patterns import flattened
from opsmith.library.storage import check_storage
from opsmith.models.results import Results
from opsmith.schema.model import Argument, Schema

_ERRORS: dict[int, type[Exception]] = {
    1: ValueError,
    2: TypeError,
    3: ValueError,
    4: ValueError,
    5: MemoryError,
}


_ABI_VERSION, _BAD_DATA = 1, 4
_USUAL_OPTIONS = ("cpu", "strided", "contiguous_format", "preserve_format")
_OPTION_TYPES = ("Device", "Layout", "MemoryFormat")
_PLAIN = {int, float, bool, type(None)}
_DTYPES = {dtype.numpy for dtype in dtypes.ALL}


def _is_describable(array: np.ndarray[Any, Any]) -> bool:
    """Whether DLPack can say how it lies."""
    return array.dtype in _DTYPES and (
        array.flags.forc or not any(stride % array.itemsize for stride in array.strides)
    )


def _are_plain(values: list[Any]) -> bool:
    """Whether all are numbers or arrays that go to C as they are."""
    for x in values:
        if (kind := type(x)) is np.ndarray:
            if not _is_describable(x):
                return False
        elif kind not in _PLAIN and not (kind is list and _are_plain(x)):
            return False
    return True


@lru_cache(maxsize=256)
def _order_of(layouts: tuple[Any, ...], rank: int) -> tuple[Order, Order]:
    """That of arrays with these shapes and strides, and its inverse."""
    order = common_order((ranks_of(*layout) for layout in layouts), rank)
    return order, tuple(map(order.index, range(rank)))


def _passable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_passable, value))
    if not hasattr(value, "__array__") and not isinstance(value, complex):
        return value
    array = as_numpy(value)
    return array if _is_describable(array) else np.array(array, dtypes.as_dtype(array.dtype).numpy)


def _passed(argument: Argument, value: Any) -> Any:
    if argument.type.base not in _OPTION_TYPES or value is None:
        return _passable(value)
    if str(value).removeprefix("torch.") not in _USUAL_OPTIONS:
        raise ArgumentError(f"a built library cannot take {argument.name}={value}")
    return None


class _BuiltRunner(Runner):
    def __init__(self, code: Code, entry: dict[str, Any]) -> None:
        super().__init__(Schema.parse(entry["schema"]))
        self._code = code
        found = code.function("find", ctypes.POINTER(ctypes.c_void_p))(entry["name"].encode())
        if not found:
            raise FileError(f"{code.folder}: the library lacks {entry['name']}")
        _, schema, self._call, self._infer = found[:4]
        if ctypes.string_at(schema).decode() != entry["schema"]:
            raise self._damaged()
        places = {a.name: index for index, a in enumerate(self.schema.arguments)}
        self._targets = [places.get(result["argument"]) for result in entry["results"]]
        self._written = [
            k for k, a in enumerate(self.schema.arguments) if a.writes or k in self._targets
        ]
        self._changes_inputs = bool(code.header and self._written)  # as only a model does
        self._is_elementwise = bool(entry["elementwise"])
        self._follows_order = self._is_elementwise or bool(entry.get("takes_any_order"))
        self._input_count, self._is_aten = len(self.schema.inputs), self.name.startswith("aten::")
        self._has_options = any(a.type.base in _OPTION_TYPES for a in self.schema.arguments)
        self._errors = entry.get("errors")  # a `jit` function's: each name's built-in class
        inputs = entry["signatures"][0]["inputs"] if code.header else ()
        self._scalars = {
            places[x["name"]]: dtypes.as_dtype(x["dtype"]).numpy for x in inputs if x["shape"] == []
        }
        self._layouts = {len(s["outputs"]): s["lists"] for s in entry["signatures"]}
        for count, lengths in self._layouts.items():
            flat = sum(1 if length is None else operator.index(length) for length in lengths)
            if flat != count or len(lengths) != len(self._targets):
                raise self._damaged()
        if self._targets.count(None) != sum(not x.writes for x in self.schema.returns):
            raise self._damaged()

    def _damaged(self) -> FileError:
        return FileError(f"{self._code.folder / MANIFEST} is damaged: it misdescribes {self.name}")

    def _enter(self, address: int, values: list[Any]) -> Any:
        try:
            answer = _core.call_built(address, values, address == self._infer)
        except (TypeError, OverflowError, UnicodeError) as error:
            raise error_like(builtin_kind(error), f"{self.name}: {error}") from None
        if isinstance(answer, int) and answer:
            message = self._code.last_error()
            raise error_like(self._kind_of(answer, message), message)
        return answer

    def _kind_of(self, status: int, message: str) -> type[Exception]:
        if status == _BAD_DATA and self._errors:
            name = message.removeprefix(f"{self.name}: ").partition(":")[0]
            kind = getattr(builtins, self._errors.get(name, ""), None)
            if isinstance(kind, type) and issubclass(kind, Exception):
                # These two cannot be made from a message alone.
                return ValueError if issubclass(kind, UnicodeError | ExceptionGroup) else kind
        return _ERRORS.get(status, RuntimeError)

    def _empty(self, shape: tuple[int, ...], code: int, inputs: list[Any]) -> Any:
        """A result lies in memory as its operands do, if its program is as fast that way."""
        like = [x for x in inputs if type(x) is np.ndarray] if self._follows_order else ()
        if all([x.flags.c_contiguous for x in like]):
            return _core.empty(shape, code)
        layouts = ((x.shape, x.strides) for x in like if self._is_elementwise or x.shape == shape)
        order, inverse = _order_of(tuple(layouts), len(shape))
        return _core.empty(picked(shape, order), code).transpose(inverse)

    def _allocated(self, inputs: list[Any]) -> list[Any]:
        """New arrays for the results that are not written to an argument."""
        found, fresh = self._enter(self._infer, inputs), []
        if len(found) not in self._layouts:
            raise self._damaged()
        for length, target in zip(self._layouts[len(found)], self._targets, strict=True):
            own: Any = found.pop(0) if length is None else [found.pop(0) for _ in range(length)]
            if target is None:
                made = [self._empty(x[0], x[1], inputs) for x in ([own] if length is None else own)]
                fresh.append(made[0] if length is None else made)
        return fresh

    def _check_copies(self, values: list[Any]) -> None:
        """An array that C cannot describe is copied, and would then miss the writes to another."""
        written = flattened([values[index] for index in self._written])
        for argument, x in zip(self.schema.arguments, values, strict=True):
            if isinstance(x, np.ndarray) and not _is_describable(x):
                if any(np.may_share_memory(x, other) for other in written):
                    raise InvalidValueError(
                        f"{self.name}: {argument.name} overlaps an array that it writes to"
                    )

    def _check_written(self, values: list[Any]) -> None:
        if self._changes_inputs and any(
            np.may_share_memory(values[k], values[other])
            for k, other in itertools.product(self._written, range(len(values)))
            if k != other
        ):
            raise InvalidValueError(f"{self.name}: an input that it writes to overlaps another")
        for index in self._written:
            own = values[index]
            for array in (own,) if type(own) is np.ndarray else flattened([own]):
                if not isinstance(array, np.ndarray):
                    raise ArgumentError(f"{self._subject(index)} must be a NumPy array")
                if not (array.flags.writeable and _is_describable(array)):
                    raise InvalidValueError(
                        f"{self._subject(index)} must be writeable, in native byte order, with "
                        "strides that are whole elements"
                    )

    def _subject(self, index: int) -> str:
        if self._errors is None:
            return f"{self.name}: an output"
        return f"{self.name}: it writes to {self.schema.arguments[index].name}, which"

    def _converted(self, values: list[Any]) -> list[Any]:
        given = (labels.labels_of(x, self.name) for x in flattened(values))
        if found := [x for x in given if x]:
            labels.check_aligned(self.name, found)
        if self._errors is not None:
            self._check_copies(values)
        return list(map(_passed, self.schema.arguments, values))

    def run(self, values: list[Any]) -> Any:
        for k, dtype in self._scalars.items():  # a model's tensor of rank 0 may come as a number
            if type(values[k]) in (int, float, bool) and np.result_type(dtype, values[k]) == dtype:
                with own_errors(self.name):
                    values[k] = np.array(values[k], dtype)
        if self._written:
            self._check_written(values)
        if self._is_aten:
            check_storage(self.schema, values)
        is_plain = not self._has_options and _are_plain(values)
        passed, fresh = values if is_plain else self._converted(values), []
        if None in self._targets:
            fresh = self._allocated(passed[: self._input_count])
        self._code.select_weights()
        self._enter(self._call, passed + fresh)
        return self._returned([x[()] if getattr(x, "ndim", 1) == 0 else x for x in fresh], values)


class _SizedRunner(Runner):
    """For a model whose results have sizes that depend on the data. It supplies any `room`."""

    def __init__(self, code: Code, entry: dict[str, Any]) -> None:
        self._inner, has_room = _BuiltRunner(code, entry), bool(entry.get("has_room"))
        sizes = [tuple(map(operator.index, x)) for x in entry["result_sizes"]]
        self._results, schema = Results(sizes, has_room), self._inner.schema
        super().__init__(replace(schema, arguments=schema.arguments[: -has_room or None]))

    def run(self, values: list[Any]) -> Any:
        results = self._results.of(lambda *room: self._inner.run([*values, *room]))
        return results[0] if len(results) == 1 else tuple(results)


def _runner(code: Code, entry: dict[str, Any]) -> Runner:
    return (_SizedRunner if entry.get("result_sizes") else _BuiltRunner)(code, entry)


def _new_state(code: Code) -> State:
    state = State(code)
    state.reset()
    return state


class _StatefulRunner(Runner):
    """C takes a state first, and Python by keyword."""

    def __init__(self, code: Code, entry: dict[str, Any]) -> None:
        self._code, self._inner = code, _runner(code, entry)
        state, *others = self._inner.schema.arguments
        last = replace(state, alias=None, keyword_only=True)
        super().__init__(replace(self._inner.schema, arguments=(*others, last)))

    def run(self, values: list[Any]) -> Any:
        *inputs, state = values
        if not isinstance(state, State) or not state.suits(self._code):
            raise ArgumentError(f"{self.name}: state must come from this library's new_state()")
        return state.lend(lambda block: self._inner.run([block, *inputs]))


class BuiltLibrary(Namespace):
    """The operators of a built library. They take NumPy arrays."""

    def __init__(self, folder: Path, weights: Path | None = None) -> None:
        self._source, manifest = (folder, weights), read_manifest(folder)
        try:
            built_for = manifest["machine"], manifest.get("system", "linux")
            if built_for != (system.MACHINE, system.NAME):
                name = "-".join(filter(None, built_for))
                raise FileError(f"{folder} was built for {name}, not this machine")
            if manifest["cuda_architectures"]:
                raise FileError(f"{folder} was built for CUDA, so only its C API can call it")
            path = folder / Path(manifest["library"]).name
            content = read_bytes(path, 1 << 31)
            if (digest := hashlib.sha256(content).hexdigest()) != manifest["library_sha256"]:
                raise FileError(
                    f"{path} is damaged, or is not the library that its manifest describes"
                )
            code = Code(folder, manifest["name"], opened_once(digest, content))
            if code.function("abi_version", ctypes.c_int)() > _ABI_VERSION:
                raise FileError(f"{path} has a newer C API than this opsmith; upgrade opsmith")
            own = manifest["weights"] and folder / Path(manifest["weights"]).name
            if own and not manifest.get("checks_weights"):
                check_digest(weights or own)
            if expected := manifest.get("weights_sha256"):
                code.open_weights(weights or own, None if weights else expected)
            elif weights:
                raise FileError(
                    f"{folder} takes no other weights: "
                    + ("build it again" if own else "it is not a model")
                )
            elif own:
                code.load_weights(own)
            runners = [
                (_StatefulRunner if entry.get("has_state") else _runner)(code, entry)
                for entry in manifest["operators"]
            ]
            super().__init__(runners)
            if any(isinstance(runner, _StatefulRunner) for runner in runners):
                vars(self)["new_state"] = partial(_new_state, code)
        except (LookupError, TypeError, AttributeError) as error:
            raise FileError(f"{folder / MANIFEST} is damaged: {error!r}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return BuiltLibrary, self._source
