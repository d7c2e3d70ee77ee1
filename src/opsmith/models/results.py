"""Gives a model's results their true sizes, where those depend on the data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opsmith.errors import FileError

_FIRST_ROOM = 256


class Results:
    """`sizes` has the result and the axis of each. The model's last result then has their values.

    If it `has_room`, some have no upper bound. Its last argument is then an empty tensor, and the
    j-th such size of any result is cut to that tensor's size j + 1. A call that needs more is made
    again.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], has_room: bool) -> None:
        self._sizes, self._has_room = sizes, has_room
        self._slots = [sum(own == k for own, _ in sizes[:j]) for j, (k, _) in enumerate(sizes)]
        self._room = self._spread([1] * (max(self._slots, default=0) + 1), _FIRST_ROOM)

    @staticmethod
    def _spread(needed: Sequence[int], factor: int) -> list[int]:
        """Sizes with `factor` times as many elements at most."""
        return [int(n * factor ** (1 / len(needed))) for n in needed]

    def of(self, call: Callable[..., Sequence[Any]]) -> list[Any]:
        results = list(call(*[np.empty((0, *self._room), np.uint8)] * self._has_room))
        if not self._sizes:
            return results
        found = results.pop().tolist()
        ranks = [np.ndim(x) for x in results]
        if len(found) != len(self._sizes) or not all(
            d < sum(ranks[k : k + 1]) for k, d in self._sizes
        ):
            raise FileError("its manifest is damaged: it misdescribes the results' sizes")
        lengths = list(zip(self._sizes, found, strict=True))
        if self._has_room and any(n > results[k].shape[d] for (k, d), n in lengths):
            needed = [0] * len(self._room)
            for slot, n in zip(self._slots, found, strict=True):
                needed[slot] = max(needed[slot], n)
            self._room = self._spread(needed, 2)
            return self.of(call)
        for (k, axis), length in lengths:
            results[k] = results[k][(*[slice(None)] * axis, slice(length))].copy()
        return results
