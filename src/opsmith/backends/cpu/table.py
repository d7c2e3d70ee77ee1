"""The kernels and constants that a program reaches by address, and their form in the disk cache."""

import zlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from opsmith.backends.cpu import loader, units
from opsmith.ir.constants import Constant

_ALIGNMENT = 64  # of packed weights


def _aligned(content: bytes) -> Any:
    memory = np.empty(len(content) + _ALIGNMENT, np.uint8)
    own = memory[-memory.ctypes.data % _ALIGNMENT :][: len(content)]
    own[:] = np.frombuffer(content, np.uint8)
    return own


class Table:
    """An item is a constant, a unit, or a unit's compressed source. One whose address is 0 is
    compiled when a call first needs it."""

    def __init__(self, items: Sequence[Any], loaded: dict[int, int]) -> None:
        self._items = items
        self.addresses = np.array(
            [
                x.array.ctypes.data if isinstance(x, Constant) else loaded.get(k, 0)
                for k, x in enumerate(items)
            ],
            np.uintp,
        )

    def _source(self, index: int) -> str:
        item = self._items[index]
        return (
            zlib.decompress(item).decode() if type(item) is bytes else units.source({"entry": item})
        )

    def load(self, index: int) -> None:
        self.addresses[index] = loader.load(self._source(index))

    def stored(self) -> list[tuple[str, Any]]:
        return [
            ("constant", item.array.tobytes())
            if isinstance(item, Constant)
            else ("library", loader.name_at(address))
            if address
            else ("source", zlib.compress(self._source(k).encode(), 1))
            for k, (item, address) in enumerate(
                zip(self._items, self.addresses.tolist(), strict=True)
            )
        ]

    @classmethod
    def restored(cls, stored: Sequence[tuple[str, Any]]) -> Self | None:
        """None if the cache has lost one of its libraries."""
        loaded = {}
        for k, name in ((k, x) for k, (kind, x) in enumerate(stored) if kind == "library"):
            if (address := loader.load_cached(name)) is None:
                return None
            loaded[k] = address
        return cls(
            [Constant(_aligned(x)) if kind == "constant" else x for kind, x in stored], loaded
        )
