"""A model's weights file: a header of 64 bytes, and then each constant at a multiple of 64."""

import hashlib
import struct
from pathlib import Path
from typing import Any

import numpy as np

from opsmith.ir.constants import Constant

FORMAT = 1
_HEADER = struct.Struct("<8sQQ32s8x")  # the magic, the version, the file's size, the rest's SHA-256


class Weights:
    def __init__(self) -> None:
        self._offsets: dict[Constant, int] = {}
        self._parts: list[Any] = []
        self._digest = hashlib.sha256()
        self.size = _HEADER.size

    def offset(self, constant: Constant) -> int:
        if constant not in self._offsets:
            self._offsets[constant] = self.size
            content = constant.array.reshape(-1).view(np.uint8)
            for part in (content, bytes(-content.size % 64)):
                self._parts.append(part)
                self._digest.update(part)  # type: ignore[arg-type]
                self.size += len(part)
        return self._offsets[constant]

    def header(self) -> bytes:
        return _HEADER.pack(b"OPSMITHW", FORMAT, self.size, self._digest.digest())

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines([self.header(), *self._parts])
