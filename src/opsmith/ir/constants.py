"""Arrays that are compiled in."""

import hashlib
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class Constant:
    array: NDArray[Any]  # a read-only copy in C order
    cache: dict[Any, Any] = field(default_factory=dict)  # its copies: prepacked, or on a GPU

    def __repr__(self) -> str:
        return f"{self.array.nbytes} bytes"


class FrozenBytes(bytes):
    """Memory that NumPy refuses to make writable."""

    @classmethod
    def under(cls, array: Any) -> "FrozenBytes | None":
        while isinstance(array, np.ndarray):
            array = array.base
        return array if isinstance(array, cls) else None


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """In C order. It is a copy, unless the array is frozen already."""
    if FrozenBytes.under(array) is not None and array.flags.c_contiguous:
        return array
    memory = FrozenBytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return np.ndarray(array.shape, array.dtype, memory)


class Constants:
    """One operator's. Equal arrays share a constant, and so its packed copies, while it is used."""

    def __init__(self) -> None:
        self._by_content: weakref.WeakValueDictionary[Any, Constant] = weakref.WeakValueDictionary()
        self._by_id: weakref.WeakValueDictionary[int, Constant] = weakref.WeakValueDictionary()

    def of(self, array: NDArray[Any]) -> Constant:
        if known := self._by_id.get(id(array)):
            return known
        plain = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        digest = hashlib.sha256(plain.reshape(-1).view(np.uint8).data).digest()
        if (constant := self._by_content.get(key := (plain.shape, plain.dtype, digest))) is None:
            constant = self._by_content[key] = Constant(frozen(plain))
            self._by_id[id(constant.array)] = constant
        return constant
