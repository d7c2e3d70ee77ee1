"""Decides which buffers of several models are one buffer of the state."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import numpy as np

from opsmith.errors import InvalidValueError, listing, suggestion
from opsmith.ir.structural import Array
from opsmith.operators.engine.stateful import StateLayout

if TYPE_CHECKING:
    from opsmith.frameworks.torch.program_files import ProgramFile

_LOCK_BYTES = 16  # at the state's end, as native/library/state_lock.h expects


@dataclass(frozen=True)
class Sharing:
    """The names or patterns of `--share` and `--separate`."""

    share: Sequence[str] = ()
    separate: Sequence[str] = ()

    def check(self, written: Sequence[str]) -> None:
        for flag, patterns in (("--share", self.share), ("--separate", self.separate)):
            for pattern in (x for x in patterns if not any(_matches(name, x) for name in written)):
                known = f" They write: {listing(written)}." * bool(written)
                raise InvalidValueError(
                    f"{flag} {pattern}: the models write no such buffer."
                    + (suggestion(pattern, written) or known)
                )

    def is_shared(self, name: str) -> bool | None:
        """None if neither flag says. A full name overrides a pattern."""
        flags = {True: self.share, False: self.separate}
        found = [answer for answer, own in flags.items() if name in own] or [
            answer for answer, own in flags.items() if any(_matches(name, x) for x in own)
        ]
        if len(found) > 1:
            raise InvalidValueError(f"both --share and --separate name the buffer {name}")
        return found[0] if found else None


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _is_same(a: Array, b: Array) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()


def lay_out_state(
    files: Sequence["ProgramFile"], sharing: Sharing
) -> tuple[StateLayout, list[dict[str, int]]]:
    """The state, and for each file the offsets of its buffers there, by name."""
    written = list(dict.fromkeys(name for file in files for name in file.written_buffers))
    sharing.check(written)
    state, offsets = StateLayout(), {file: dict[str, int]() for file in files}
    unclear: dict[str, list[ProgramFile]] = {}
    for name in written:
        is_shared = sharing.is_shared(name)
        starts = {file: file.start_of(name) for file in files if name in file.targets}
        for writer in (file for file in starts if name in file.written_buffers):
            if name in offsets[writer]:
                continue
            alike = [file for file in starts if _is_same(starts[file], starts[writer])]
            writers = [file for file in alike if name in file.written_buffers]
            if is_shared is None and len(writers) > 1:
                unclear[name] = writers
            if is_shared and (other := next((x for x in starts if x not in alike), None)):
                raise InvalidValueError(
                    f"--share: {writer.path} and {other.path} differ in the shape, dtype or "
                    f"values of {name}. Export both with the same, or pass --separate {name}"
                )
            state.add(key := (name, writer), starts[writer])
            for file in [writer] if is_shared is False else alike:
                offsets[file][name] = state.offsets[key]
    if unclear:
        name, (first, second, *_) = next(iter(unclear.items()))
        raise InvalidValueError(
            f"{first.path} and {second.path} both write {listing(unclear)}, with one name and "
            f"exported value. Pass --share {name} if each must see the other's writes, or "
            f"--separate {name} if each has its own. A pattern such as '*' names many"
        )
    if written:
        state.add("lock", np.zeros(_LOCK_BYTES, np.uint8))
    return state, list(offsets.values())
