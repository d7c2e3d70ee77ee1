"""A model's weights file: a header of 64 bytes, and then each constant at a multiple of 64."""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opsmith.ir.constants import Constant
from opsmith.operators.stateful import StateLayout
from opsmith.passes.panels import Panels

FORMAT = 1
# The magic, the version, the file's size, the rest's SHA-256, and a digest of how it is read.
_HEADER = struct.Struct("<8sQQ32s8s")
DIGEST = slice(24, 56)


class Share(NamedTuple):
    """The weights of one kind. Errors are root mean squares, relative to the weights'."""

    kind: str
    bytes: int
    error: float
    worst: float  # of any one matrix


class Weights:
    def __init__(self, state: StateLayout) -> None:
        self._offsets: dict[Constant, int] = {}
        self._parts: list[Any] = []
        self._digest, self._reading = hashlib.sha256(), hashlib.sha256()
        self.size, self.state_bytes = _HEADER.size, state.size
        # Where each buffer that does not start as zeros lies in the state and here, and its size.
        self.starts = [(at, self.offset(Constant(x)), x.nbytes) for at, x in state.starts.items()]
        self.is_read_by((state.size, self.starts))

    def offset(self, constant: Constant) -> int:
        if constant not in self._offsets:
            self._offsets[constant] = self.size
            content = constant.array.reshape(-1).view(np.uint8)
            for part in (content, bytes(-content.size % 64)):
                self._parts.append(part)
                self._digest.update(part)  # type: ignore[arg-type]
                self.size += len(part)
        return self._offsets[constant]

    def is_read_by(self, code: object) -> None:
        """Files that the same code reads are fine-tunes of one model."""
        self._reading.update(repr(code).encode())

    def header(self) -> bytes:
        digests = self._digest.digest(), self._reading.digest()
        return _HEADER.pack(b"OPSMITHW", FORMAT, self.size, *digests)

    def parts(self) -> list[Any]:
        return [self.header(), *self._parts]

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.parts())

    def shares(self) -> Iterator[Share]:
        kinds = defaultdict(list)
        for x in self._offsets:
            kinds[str(x.kind if isinstance(x, Panels) else x.array.dtype)].append(x)
        for kind, own in kinds.items():
            rounded = [x for x in own if isinstance(x, Panels) and x.energy]
            error = sum(x.error for x in rounded) / (sum(x.energy for x in rounded) or 1)
            worst = max((x.error / x.energy for x in rounded), default=0)
            yield Share(kind, sum(x.array.nbytes for x in own), math.sqrt(error), math.sqrt(worst))
