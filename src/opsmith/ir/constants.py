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
    forms: dict[Any, Any] = field(default_factory=dict)  # packed for matmul, or on a GPU

    def __repr__(self) -> str:
        return f"{self.array.nbytes} bytes"


def _content(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.shape, array.dtype, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


class Constants:
    """One operator's copies. Changes to an array between traces are not seen."""

    def __init__(self) -> None:
        self._by_place: dict[Any, tuple[weakref.ref[Any], Constant]] = {}
        self._by_content: dict[Any, Constant] = {}
        self._copies: dict[int, Constant] = {}

    def of(self, array: NDArray[Any], seen: dict[Any, Any]) -> Constant:
        """`seen` has what each array first held in this trace, for the body may write to it."""
        if id(array) in self._copies:
            return self._copies[id(array)]
        # `w.T` is a new object in each trace, but the same memory for as long as `w` lives.
        owner = array.base if isinstance(array.base, np.ndarray) else array
        place = (id(owner), array.ctypes.data, array.shape, array.strides, array.dtype)
        plain = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        content = _content(plain)
        known = place in self._by_place and self._by_place[place][0]() is owner
        if known and seen.setdefault(place, content) == content:
            return self._by_place[place][1]
        if content not in self._by_content:
            copy = plain.copy()
            copy.flags.writeable = False
            self._by_content[content] = self._copies[id(copy)] = Constant(copy)
        if not known:
            self._by_place[place] = weakref.ref(owner), self._by_content[content]
            seen[place] = content
        return self._by_content[content]
