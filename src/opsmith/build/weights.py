"""A model's weights file: a header of 64 bytes, each constant at a multiple of 64, a checksum."""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opsmith import system
from opsmith.errors import FileError
from opsmith.ir.constants import Constant
from opsmith.ir.structural import Array
from opsmith.operators.engine.stateful import StateLayout
from opsmith.passes.panels import Panels

FORMAT = 1
# The magic, the version, the file's size, the rest's SHA-256, and a digest of how it is read.
_HEADER = struct.Struct("<8sQQ32s8s")
DIGEST = slice(24, 56)
_CHECKSUM_BYTES = 64
_CHUNK = 1 << 14  # rows of 16 bytes; their running sums stay in cache


class Share(NamedTuple):
    """The weights of one kind. Errors are root mean squares, relative to the weights'."""

    kind: str
    bytes: int
    error: float
    worst: float  # of any one matrix


def _checksum(parts: Iterable[Array]) -> bytes:
    """Fletcher's sums, as native/library/checksum.h takes them."""
    sums, sums_of_sums = np.ones((2, 4), "<u8")
    for rows in (part.view("<u8").reshape(-1, 2) for part in parts):
        for start in range(0, len(rows), _CHUNK):
            words = np.ascontiguousarray(rows[start : start + _CHUNK].T)
            running = np.concatenate([words, words >> 32]).cumsum(1)
            sums_of_sums += running.sum(1) + sums * running.shape[1]
            sums += running[:, -1]
    return bytes(sums) + bytes(sums_of_sums)


def check_digest(path: Path) -> None:
    """For a library that is too old to check its weights itself."""
    try:
        with path.open("rb") as file:
            stated = file.read(_HEADER.size)[DIGEST]
            found = hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    if found != stated:
        raise FileError(f"{path}: is damaged or truncated; download or build it again")


class Weights:
    def __init__(self, state: StateLayout) -> None:
        self._offsets: dict[Constant, int] = {}
        self._parts: list[Array] = []  # of bytes, each a multiple of 64
        self._reading = hashlib.sha256()
        self._end, self.state_bytes = _HEADER.size, state.size
        # Where each buffer that does not start as zeros lies in the state and here, and its size.
        self.starts = [(at, self.offset(Constant(x)), x.nbytes) for at, x in state.starts.items()]
        self.is_read_by((state.size, self.starts))

    def offset(self, constant: Constant) -> int:
        if constant not in self._offsets:
            self._offsets[constant] = self._end
            content = constant.array.reshape(-1).view(np.uint8)
            whole, rest = np.split(content, [content.size // 64 * 64])
            for part in (whole, np.pad(rest, (0, -rest.size % 64))):
                self._parts.append(part)
                self._end += part.size
        return self._offsets[constant]

    @property
    def size(self) -> int:
        return self._end + _CHECKSUM_BYTES

    def is_read_by(self, code: object) -> None:
        """Files that the same code reads are fine-tunes of one model."""
        self._reading.update(repr(code).encode())

    @cached_property
    def _checksum(self) -> bytes:
        return _checksum(self._parts)

    @cached_property
    def header(self) -> bytes:
        """Once every constant has its offset."""
        digest = hashlib.sha256()
        for part in self._parts:
            digest.update(part.data)
        digest.update(self._checksum)
        return _HEADER.pack(b"OPSMITHW", FORMAT, self.size, digest.digest(), self._reading.digest())

    def parts(self) -> list[bytes | memoryview]:
        """The file but for its checksum, which a library that embeds them does not need."""
        return [self.header, *(part.data for part in self._parts)]

    def save(self, path: Path) -> None:
        with path.open("xb") as file:
            file.writelines([*self.parts(), self._checksum])
        system.protect(path)

    def shares(self) -> Iterator[Share]:
        kinds = defaultdict(list)
        for x in self._offsets:
            kinds[str(x.kind if isinstance(x, Panels) else x.array.dtype)].append(x)
        for kind, own in kinds.items():
            rounded = [x for x in own if isinstance(x, Panels) and x.energy]
            error = sum(x.error for x in rounded) / (sum(x.energy for x in rounded) or 1)
            worst = max((x.error / x.energy for x in rounded), default=0)
            yield Share(kind, sum(x.array.nbytes for x in own), math.sqrt(error), math.sqrt(worst))
