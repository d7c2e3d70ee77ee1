"""Arrays that a body captures."""

import hashlib
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class Constant:
    array: NDArray[Any]  # a read-only copy in C order
    packed: dict[Any, "Constant"] = field(default_factory=dict)  # its forms for matmul

    def __repr__(self) -> str:
        return f"{self.array.nbytes} bytes"


class Constants:
    """One operator's copies. An array is copied when it is first seen, and never again."""

    def __init__(self) -> None:
        self._by_place: dict[Any, tuple[weakref.ref[Any], Constant]] = {}
        self._by_content: dict[Any, Constant] = {}

    def of(self, array: NDArray[Any]) -> Constant:
        # `w.T` is a new object in each trace, but the same memory for as long as `w` lives.
        owner = array.base if isinstance(array.base, np.ndarray) else array
        place = (id(owner), array.ctypes.data, array.shape, array.strides, array.dtype)
        if place in self._by_place and self._by_place[place][0]() is owner:
            return self._by_place[place][1]
        copy = np.array(array, array.dtype.newbyteorder("="), order="C")
        copy.flags.writeable = False
        content = (
            copy.shape,
            copy.dtype,
            hashlib.sha256(copy.ravel().view(np.uint8).data).digest(),
        )
        constant = self._by_content.setdefault(content, Constant(copy))
        self._by_place[place] = weakref.ref(owner), constant
        return constant
